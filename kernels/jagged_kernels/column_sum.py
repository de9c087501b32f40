"""The gradient of a table that all rows share: a sum over the rows at each position."""

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.backward_step import Backward, backward_step
from jagged_kernels.launch import kernel
from jagged_kernels.packets import load_packets, packet_lanes, split_packets
from jagged_kernels.spans import Memo
from jagged_kernels.to_dense import row_bounds
from jagged_kernels.tuning import ceil_div


@kernel()
@triton.jit
def _column_sum_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    shape: tl.tuple,
    groups: tl.tensor,
    strides: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad [T, D]` to `partial [groups, S, D]`, whose sum over groups is the table's gradient.

    A program owns BLOCK packets of the table for one group of rows. It takes them longest first and
    stops at the first that falls short of its tile, so the work follows the number of values.
    """
    total, rows, columns, width = shape
    first = (tl.program_id(0) // groups.to(tl.int32)).to(total.dtype) * BLOCK
    group = (tl.program_id(0) % groups.to(tl.int32)).to(total.dtype)
    column, packet = split_packets(first, width, SCALAR, BLOCK)
    owned = column < columns
    d = load_packets(dense_ptr, (column * strides[3] + packet * VECTOR)[None, :], owned[None, :], COMPUTE, VECTOR)
    sums = tl.full((BLOCK_ROWS, BLOCK, VECTOR), 0, COMPUTE)
    first_column = first // width
    rank = group * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    shortest = first_column + 1
    while shortest > first_column:
        start, stop = row_bounds(offsets_ptr, tl.load(order_ptr + rank, mask=rank < rows), rank < rows, total)
        real = owned[None, :] & (column[None, :] < (stop - start)[:, None])
        token = start[:, None] + column[None, :]
        sums += backward_step(
            grad_ptr, values_ptr, d, values_grad_ptr, token, packet[None, :], real, width, strides, OP, COMPUTE, VECTOR
        )
        shortest = tl.min(stop - start)
        rank += groups * BLOCK_ROWS
    target = group * columns * width + first + tl.arange(0, BLOCK)
    tl.store(packet_lanes(partial_ptr, target * VECTOR, VECTOR), tl.sum(sums, 0), mask=owned[:, None])


def row_groups(count: int, table_size: int, rows: int, block_rows: int) -> int:
    """How many groups of rows sum into tables of their own: as many as keep those small beside `count` inputs."""
    scratch = max(count // 16, tuning.active.column_sum_scratch)
    return max(min(scratch // table_size, ceil_div(rows, 4 * block_rows)), 1)


def longest_first(offsets: torch.Tensor, memo: Memo) -> torch.Tensor:
    return memo("longest first", lambda: offsets.diff().argsort(descending=True, stable=True))


def column_sum_bwd(job: Backward, memo: Memo, dense_grad: torch.Tensor, max_len: int) -> None:
    """Fill the contiguous `dense_grad [1, S, *F]`."""
    order = longest_first(job.inputs[-1], memo)
    settings, features = tuning.active, job.width * job.vector
    block, block_rows = settings.column_sum_width, settings.column_sum_rows * (1 if job.vector > 1 else 4)
    columns = max(min(dense_grad.size(1), max_len), 1)
    reached = dense_grad[:, :columns]
    dense_grad[:, columns:].zero_()
    groups = row_groups(job.total * features, columns * features, job.rows, block_rows)
    partials = reached.new_empty((groups, *reached.shape), dtype=job.accumulator) if groups > 1 else reached
    _column_sum_bwd_kernel.launch(
        groups * ceil_div(columns * job.width, block),
        (*job.inputs, order, job.values_grad, partials),
        ((job.total, job.rows, columns, job.width), groups, job.strides),
        (*job.constants, job.width == 1, block_rows, block),
        settings.column_sum_warps,
        job.extent,
    )
    if groups > 1:
        reached.copy_(partials.sum(0))
