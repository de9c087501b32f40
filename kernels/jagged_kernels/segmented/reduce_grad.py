"""The gradient of a mean or an extreme: each row's is shared equally among the values that made the result."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.arithmetic import divide
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import plan_fold
from jagged_kernels.segmented.segments import (
    Spans,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    plan_spans,
    program_spans,
    short_spans,
    store_tiles,
    tile_tokens,
)


@triton.jit
def _share_spans(
    pointers: tl.tuple, spans: Spans, width: tl.tensor, stride: tl.tensor, COMPUTE: tl.constexpr, TILE: tl.constexpr
) -> None:
    grad_ptr, values_ptr, extreme_ptr, ties_ptr, out_ptr = pointers
    active, features = (spans.count > 0) & (spans.stop > spans.start), width * TILE.vector
    wanted = active & spans.owned
    grad = load_tile(grad_ptr, spans.row, features, spans, wanted, COMPUTE, TILE)
    extreme = load_tile(extreme_ptr, spans.row, features, spans, wanted, COMPUTE, TILE)
    if values_ptr is None:
        sharers = tl.expand_dims(tl.maximum(spans.stop - spans.start, 1), -1).to(COMPUTE)
    else:
        ties = load_tile(ties_ptr, spans.row, features, spans, wanted, COMPUTE, TILE)
        sharers = tl.where(tl.expand_dims(wanted, -1), ties, 1)
    share = grad * divide(tl.full((), 1, COMPUTE), sharers)
    for done in tl.range(0, longest(spans, active), TILE.tokens, num_stages=TILE.stages):
        token, _, real = tile_tokens(spans, active, done, False, TILE)
        if values_ptr is None:
            found = tl.broadcast_to(share, (TILE.rows, TILE.tokens, TILE.packets, TILE.lanes))
        else:
            values = load_tile(values_ptr, token, stride, spans, real, COMPUTE, TILE)
            found = tl.where(values == extreme, share, share * 0)
        store_tiles((out_ptr,), token, width, spans, real, (found,), TILE)


@kernel()
@triton.jit
def _share_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    extreme_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    piece_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    stride: tl.tensor,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """A contiguous `grad [B, D]` to `out [T, D]`. A program owns spans, and reads nothing for an empty row."""
    pointers = grad_ptr, values_ptr, extreme_ptr, ties_ptr, out_ptr
    if SHORT is not None and is_for_short_rows(shape):
        _share_spans(pointers, short_spans(offsets_ptr, shape, TILE, SHORT), shape[2], stride, COMPUTE, SHORT)
    else:
        spans = program_spans(offsets_ptr, piece_rows_ptr, shape, TILE)
        if SHORT is None or has_work(spans):
            _share_spans(pointers, spans, shape[2], stride, COMPUTE, TILE)


def share_bwd(
    grad: torch.Tensor,
    extremes: list[torch.Tensor],
    offsets: torch.Tensor,
    total: int,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> torch.Tensor:
    """Divide `grad [B, *F]` among each row's values, as `[T, *F]` of `dtype`.

    `extremes` is empty; or it holds the values, each row's extreme, and how many equal it, which alone get a share.
    """
    out, rows = grad.new_empty((total, *grad.shape[1:]), dtype=dtype), offsets.numel() - 1
    if not (rows and out.numel()):
        return out
    values, extreme, ties = extremes or (None, None, None)
    matrix = as_matrix(out if values is None else values, (total,))
    if extreme is not None and ties is not None:
        values, extreme, ties = matrix, extreme.contiguous(), ties.contiguous()
    fold, stride = plan_fold("sum", grad.dtype, grad.dtype, None, False), matrix.stride(0)
    plan = plan_spans("gradient" if extremes else "share", fold, rows, max_len, matrix, stride)
    _share_bwd_kernel.launch(
        plan.programs,
        (grad.contiguous(), values, extreme, ties, plan.piece_rows(offsets, memo), offsets, out),
        (plan.shape, stride),
        (fold.compute, plan.tile, plan.short),
        plan.tile.warps,
        extent_of(matrix) | grad.numel(),
    )
    return out
