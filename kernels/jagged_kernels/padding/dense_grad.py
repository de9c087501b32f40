"""Both gradients of `combine_fwd`, from one read of the incoming gradient.

The dense operand's gradient is padded ("right"), summed over each row ("row"), or summed over the
rows at each position ("column"). Sums accumulate in float32 or wider, and in a fixed order.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo
from jagged_kernels.padding.column_sum import column_sum_bwd
from jagged_kernels.padding.table_sum import table_sum_bwd
from jagged_kernels.padding.to_dense import dense_tile, plan_dense_tiles
from jagged_kernels.runtime.arithmetic import compute_type, differentiate
from jagged_kernels.runtime.backward_step import Backward, backward_step
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix, load_packets, packet_vector, split_packets, store_packets
from jagged_kernels.runtime.row_search import row_bounds
from jagged_kernels.segmented.reduce import row_sum_bwd
from jagged_kernels.segmented.segments import (
    load_tile,
    longest,
    plan_packets,
    program_segments,
    store_tiles,
    tile_tokens,
)


@kernel()
@triton.jit
def _padded_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    dense_grad_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad [T, D]` to `dense_grad [B, S, D]`, which is 0 in the padding. A program owns a tile of that."""
    total, rows, columns, width = shape
    row, first, flat, inside = dense_tile(rows, columns * width, BLOCK_ROWS, BLOCK)
    start, stop = row_bounds(offsets_ptr, row, row < rows, total)
    if tl.max(stop - start) * width <= first:
        store_packets(dense_grad_ptr, flat * VECTOR, inside, tl.full((), 0, COMPUTE), VECTOR)
    else:
        column, packet = split_packets(first, width, SCALAR, BLOCK)
        real = inside & (column[None, :] < (stop - start)[:, None])
        entry = (row * strides[2])[:, None] + (column * strides[3] + packet * VECTOR)[None, :]
        d = load_packets(dense_ptr, entry, real, COMPUTE, VECTOR)
        token = start[:, None] + column[None, :]
        dense_grad = backward_step(
            grad_ptr, values_ptr, d, values_grad_ptr, token, packet, real, width, strides, OP, COMPUTE, VECTOR
        )
        store_packets(dense_grad_ptr, flat * VECTOR, inside, dense_grad, VECTOR)


@kernel()
@triton.jit
def _real_entries_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    dense_grad_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    columns: tl.tensor,
    strides: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """As `_padded_bwd_kernel`, but it leaves the padding alone. A program owns segments of tokens."""
    width = shape[2]
    segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
    active = segments.count > 0
    for done in range(0, longest(segments, active), TILE.tokens):
        token, column, real = tile_tokens(segments, active, done, False, TILE)
        real &= column < columns
        grad = load_tile(grad_ptr, token, strides[0], segments, real, COMPUTE, TILE)
        x = load_tile(values_ptr, token, strides[1], segments, real, COMPUTE, TILE)
        d = load_tile(dense_ptr, segments.row * strides[2] + column * strides[3], 1, segments, real, COMPUTE, TILE)
        values_grad, dense_grad = differentiate(grad, x, d, OP)
        if values_grad_ptr is not None:
            store_tiles((values_grad_ptr,), token, width, segments, real, (values_grad,), TILE)
        store_tiles((dense_grad_ptr,), segments.row * columns + column, width, segments, real, (dense_grad,), TILE)


def _real_entries_bwd(job: Backward, memo: Memo, dense_grad: torch.Tensor) -> None:
    """For tokens of an odd width, whose padding a fill writes several times faster than their own narrow stores."""
    *operands, offsets = job.inputs
    columns, itemsize = dense_grad.size(1), dense_grad.itemsize
    dense_grad.zero_()
    plan = plan_packets("real entries", job.rows, job.total, columns, job.width, job.vector, itemsize, tuning.active)
    _real_entries_bwd_kernel.launch(
        plan.programs,
        (*operands, job.values_grad, dense_grad, plan.chunk_rows(offsets, memo), offsets),
        (plan.shape, columns, job.strides),
        (*job.constants[:2], plan.tile),
        plan.tile.warps,
        job.extent,
    )


def _padded_bwd(job: Backward, dense_grad: torch.Tensor) -> None:
    columns = dense_grad.size(1)
    programs, block_rows, block = plan_dense_tiles(job.rows, columns * job.width, job.vector * dense_grad.itemsize)
    _padded_bwd_kernel.launch(
        programs,
        (*job.inputs, job.values_grad, dense_grad),
        ((job.total, job.rows, columns, job.width), job.strides),
        (*job.constants, job.width == 1, block_rows, block),
        tuning.active.warps,
        job.extent,
    )


def combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
    memo: Memo,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The gradients of `combine_fwd` for `values [T, *F]`, if asked, and for `dense [B, columns, *F]`.

    All tensors have `grad`'s dtype and features; an operand that the derivative does not use is None.
    """
    total, rows = grad.size(0), offsets.size(0) - 1
    values_grad = grad.new_empty(grad.shape) if values_need_grad else None
    dense_shape = (1 if placement == "column" else rows, columns, *grad.shape[1:])
    if not grad.numel() or 0 in dense_shape:
        return values_grad, grad.new_zeros(dense_shape)

    grad = as_matrix(grad, (total,))
    values = None if values is None else as_matrix(values, (total,))
    dense = None if dense is None else as_matrix(dense, dense.shape[:2])
    strides = (
        grad.stride(0),
        0 if values is None else values.stride(0),
        *((0, 0) if dense is None else dense.stride()[:2]),
    )
    vector = packet_vector(grad.itemsize, grad.size(1), *strides)
    dense_grad = grad.new_empty(dense_shape)
    job = Backward(
        inputs=(grad, values, dense, offsets),
        values_grad=values_grad,
        strides=strides,
        constants=(op, compute_type(grad.dtype), vector),
        total=total,
        rows=rows,
        width=grad.size(1) // vector,
        vector=vector,
        extent=extent_of(grad, values, dense, dense_grad, offsets),
    )
    if placement == "right" and vector & (vector - 1):
        _real_entries_bwd(job, memo, dense_grad)
    elif placement == "right":
        _padded_bwd(job, dense_grad)
    elif placement == "row":
        row_sum_bwd(job, memo, dense_grad, max_len)
    elif not table_sum_bwd(job, dense_grad, reached := max(min(columns, max_len), 1)):
        column_sum_bwd(job, memo, dense_grad, reached)
    return values_grad, dense_grad
