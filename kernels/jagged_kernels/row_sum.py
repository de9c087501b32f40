"""The gradient of an operand that a whole row shares: a sum over each row, balanced however long one is."""

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.backward_step import Backward, backward_step, load_packets
from jagged_kernels.launch import kernel
from jagged_kernels.packets import common_vector, packet_lanes
from jagged_kernels.to_dense import row_bounds
from jagged_kernels.tuning import ceil_div, power_of_two


@triton.jit
def _head_pieces(start: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """A row's head runs to the first multiple of `piece` that is a whole piece past its start."""
    return (start + 2 * piece - 1) // piece


@kernel()
@triton.jit
def _row_sum_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    dense_grad_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`grad [T, D]` to `dense_grad [B, D]`; an empty row gives 0.

    A program owns BLOCK packets of BLOCK_ROWS spans. The first B spans are the rows' heads. The rest
    are the aligned pieces of the tokens, each idle unless it lies past its row's head. So no span is
    longer than two pieces. A row of several spans leaves consecutive sums in `partial [pieces, D]`.
    """
    total, rows, width, piece, pieces = shape
    tiles = ((width + BLOCK - 1) // BLOCK).to(tl.int32)
    packet = (tl.program_id(0) % tiles).to(total.dtype) * BLOCK + tl.arange(0, BLOCK)
    span = (tl.program_id(0) // tiles).to(total.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    head = span < rows
    slot = span - rows
    row = tl.where(head, span, tl.load(inverse_ptr + slot * piece, mask=~head & (slot < pieces), other=-1))
    exists = (row >= 0) & (row < rows)
    start, stop = row_bounds(offsets_ptr, row, exists, total)
    whole = exists
    if partial_ptr is not None:
        head_pieces = _head_pieces(start, piece)
        whole = head & (stop <= head_pieces * piece)
        exists &= head | (slot >= head_pieces)
        slot = tl.where(head, head_pieces - 1, slot)
        start = tl.where(head, start, slot * piece)
        stop = tl.minimum(stop, (slot + 1) * piece)

    owned = exists[:, None] & (packet < width)[None, :]
    entry = (row * strides[2])[:, None, None] + (packet * VECTOR)[None, None, :]
    d = load_packets(dense_ptr, entry, owned[:, None, :], COMPUTE, VECTOR)
    sums = tl.full((BLOCK_ROWS, BLOCK_TOKENS, BLOCK, VECTOR), 0, COMPUTE)
    for done in tl.range(0, tl.max(tl.where(exists, stop - start, 0)), BLOCK_TOKENS, num_stages=STAGES):
        token = start[:, None, None] + (done + tl.arange(0, BLOCK_TOKENS))[None, :, None]
        real = owned[:, None, :] & (token < stop[:, None, None])
        sums += backward_step(
            grad_ptr, values_ptr, d, values_grad_ptr, token, packet, real, width, strides, OP, COMPUTE, VECTOR
        )

    result = tl.sum(sums, 1)
    target = packet_lanes(dense_grad_ptr, (row[:, None] * width + packet) * VECTOR, VECTOR)
    tl.store(target, result, mask=(owned & whole[:, None])[:, :, None])
    if partial_ptr is not None:
        scratch = packet_lanes(partial_ptr, (slot[:, None] * width + packet) * VECTOR, VECTOR)
        tl.store(scratch, result, mask=(owned & ~whole[:, None])[:, :, None])


@kernel()
@triton.jit
def _merge_partials_kernel(
    offsets_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    dense_grad_ptr: tl.tensor,
    shape: tl.tuple,
    gap: tl.tensor,
    VECTOR: tl.constexpr,
    FAN_IN: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One level of a tree sum over each row's entries of `partial`, which stand `gap` apart.

    A program owns one entry, and adds FAN_IN into it if it leads them. A row's last sum goes to `dense_grad`.
    """
    total, rows, width, piece = shape
    tiles = ((width + BLOCK - 1) // BLOCK).to(tl.int32)
    slot = (tl.program_id(0) // tiles).to(total.dtype)
    row = tl.load(inverse_ptr + slot * piece).to(total.dtype)
    start, stop = row_bounds(offsets_ptr, row, (row >= 0) & (row < rows), total)
    first = _head_pieces(start, piece) - 1
    count = (stop + piece - 1) // piece - first
    if (count > gap) & (slot >= first) & ((slot - first) % (gap * FAN_IN) == 0):
        packet = (tl.program_id(0) % tiles).to(total.dtype) * BLOCK + tl.arange(0, BLOCK)
        owned = (packet < width)[:, None]
        end = tl.minimum(first + count, slot + gap * FAN_IN)
        result = tl.full((BLOCK, VECTOR), 0, partial_ptr.dtype.element_ty)
        for lead in range(slot, end, gap * BLOCK_TERMS):
            term = (lead + tl.arange(0, BLOCK_TERMS) * gap)[:, None]
            terms = packet_lanes(partial_ptr, (term * width + packet) * VECTOR, VECTOR)
            result += tl.sum(tl.load(terms, mask=(term < end)[:, :, None] & owned, other=0), 0)
        if count <= gap * FAN_IN:
            tl.store(packet_lanes(dense_grad_ptr, (row * width + packet) * VECTOR, VECTOR), result, mask=owned)
        else:
            tl.store(packet_lanes(partial_ptr, (slot * width + packet) * VECTOR, VECTOR), result, mask=owned)


def row_sum_bwd(job: Backward, inverse: torch.Tensor, dense_grad: torch.Tensor, max_len: int) -> None:
    """Fill the contiguous `dense_grad [B, 1, *F]`. No row may be longer than `max_len`."""
    settings = tuning.active
    block_rows, block_tokens, block, warps, stages = settings.row_sum_tile(job.width, job.vector * dense_grad.itemsize)
    tiles, features = ceil_div(job.width, block), job.width * job.vector
    piece = max(job.total * tiles // settings.row_sum_pieces, settings.row_sum_min_piece)
    pieces = ceil_div(job.total, piece) if max_len > piece else 0
    partial = dense_grad.new_empty((pieces, features), dtype=job.accumulator) if pieces else None
    _row_sum_bwd_kernel.launch(
        ceil_div(job.rows + pieces, block_rows) * tiles,
        (*job.inputs, inverse, job.values_grad, partial, dense_grad),
        ((job.total, job.rows, job.width, piece, pieces), job.strides),
        (*job.constants, block_rows, block_tokens, block, stages),
        warps,
        job.extent,
    )

    vector = common_vector(job.accumulator.itemsize, features)
    width = features // vector
    gap, block = 1, power_of_two(width, 32)
    while pieces and gap * piece < min(max_len, job.total):
        _merge_partials_kernel.launch(
            pieces * ceil_div(width, block),
            (job.inputs[-1], inverse, partial, dense_grad),
            ((job.total, job.rows, width, piece), gap),
            (vector, settings.merge_fan_in, min(256 // block, 32), block),
            1,
            job.extent,
        )
        gap *= settings.merge_fan_in
