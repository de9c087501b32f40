"""The gradient of a mean or an extreme: each row's is shared equally among the values that made the result."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.arithmetic import divide
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import plan_reducer
from jagged_kernels.segmented.segments import (
    Segments,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    plan_segments,
    program_segments,
    short_segments,
    store_tiles,
    tile_tokens,
)


@triton.jit
def _reduce_bwd_segments(
    pointers: tl.tuple,
    segments: Segments,
    width: tl.tensor,
    stride: tl.tensor,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    grad_ptr, values_ptr, extreme_ptr, ties_ptr, out_ptr = pointers
    active, features = (segments.count > 0) & (segments.stop > segments.start), width * TILE.vector
    wanted = active & segments.owned
    grad = load_tile(grad_ptr, segments.row, features, segments, wanted, COMPUTE, TILE)
    extreme = load_tile(extreme_ptr, segments.row, features, segments, wanted, COMPUTE, TILE)
    if values_ptr is None:
        sharers = tl.expand_dims(tl.maximum(segments.stop - segments.start, 1), -1).to(COMPUTE)
    else:
        ties = load_tile(ties_ptr, segments.row, features, segments, wanted, COMPUTE, TILE)
        sharers = tl.where(tl.expand_dims(wanted, -1), ties, 1)
    share = grad * divide(tl.full((), 1, COMPUTE), sharers)
    for done in tl.range(0, longest(segments, active), TILE.tokens, num_stages=TILE.stages):
        token, _, real = tile_tokens(segments, active, done, False, TILE)
        if values_ptr is None:
            found = tl.broadcast_to(share, (TILE.rows, TILE.tokens, TILE.packets, TILE.lanes))
        else:
            values = load_tile(values_ptr, token, stride, segments, real, COMPUTE, TILE)
            found = tl.where(values == extreme, share, share * 0)
        store_tiles((out_ptr,), token, width, segments, real, (found,), TILE)


@kernel()
@triton.jit
def _reduce_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    extreme_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    stride: tl.tensor,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """A contiguous `grad [B, D]` to `out [T, D]`. A program owns segments, and reads nothing for an empty row."""
    pointers = grad_ptr, values_ptr, extreme_ptr, ties_ptr, out_ptr
    if SHORT is not None and is_for_short_rows(shape):
        _reduce_bwd_segments(
            pointers, short_segments(offsets_ptr, shape, TILE, SHORT), shape[2], stride, COMPUTE, SHORT
        )
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if SHORT is None or has_work(segments):
            _reduce_bwd_segments(pointers, segments, shape[2], stride, COMPUTE, TILE)


def reduce_bwd(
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
    reducer, stride = plan_reducer("sum", grad.dtype, grad.dtype, None, False), matrix.stride(0)
    plan = plan_segments("gradient" if extremes else "reduce_bwd", reducer, rows, max_len, matrix, stride)
    _reduce_bwd_kernel.launch(
        plan.programs,
        (grad.contiguous(), values, extreme, ties, plan.chunk_rows(offsets, memo), offsets, out),
        (plan.shape, stride),
        (reducer.compute, plan.tile, plan.short),
        plan.tile.warps,
        extent_of(matrix) | grad.numel(),
    )
    return out
