"""Move values within their rows: all features alike for flip and roll, and each on its own for a sort's gradient."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import (
    as_matrix,
    common_vector,
    in_range,
    packet_lanes,
    split_packets,
    store_block,
)
from jagged_kernels.runtime.row_search import row_bounds, token_rows


@kernel("values_ptr", "out_ptr", "shift")
@triton.jit
def _reorder_fwd_kernel(
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    shift: tl.tensor,
    FLIP: tl.constexpr,
    SCALAR: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`values [T, D]` to a contiguous `out [T, D]`. A program owns BLOCK consecutive packets of the output."""
    total, rows, width, stride = shape
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token, packet = split_packets(first, width, SCALAR, BLOCK)
    row = token_rows(inverse_ptr, offsets_ptr, token, first // width, (first + BLOCK - 1) // width, total, rows, SCALAR)
    start, stop = row_bounds(offsets_ptr, row, (token < total) & in_range(row, rows), total)
    length, position = stop - start, token - start
    if FLIP:
        source = length - 1 - position
    else:
        if tl.abs(shift) < total:  # which spares a division of 64 bits
            source = position - shift.to(total.dtype) % tl.maximum(length, 1)
        else:
            source = position - (shift % tl.maximum(length, 1)).to(total.dtype)
        source += tl.where(source < 0, length, tl.where(source >= length, -length, 0))
    entry = (start + source) * stride + packet * VECTOR
    data = tl.load(packet_lanes(values_ptr, entry, VECTOR), mask=in_range(source, length)[:, None], other=0)
    store_block(out_ptr, first, total * width, data, VECTOR, BLOCK)


def reorder_fwd(
    values: torch.Tensor, offsets: torch.Tensor, shift: int | None, inverse: torch.Tensor | None
) -> torch.Tensor:
    """Each row of `values [T, *F]` rolled by `shift`, or flipped if that is None. Bit-exact."""
    out, total, rows = values.new_empty(values.shape), values.size(0), offsets.numel() - 1
    if out.numel():
        source, settings = as_matrix(values, (total,)), tuning.active
        vector = common_vector(source.itemsize, source.size(1), source.stride(0))
        width, block = source.size(1) // vector, settings.packets(vector * source.itemsize)
        _reorder_fwd_kernel.launch(
            tuning.ceil_div(total * width, block),
            (source, offsets, inverse, out if out.dtype is source.dtype else as_matrix(out, (total,))),
            ((total, rows, width, source.stride(0)), shift or 0),
            (shift is None, width == 1, vector, block),
            settings.tile_warps,
            extent_of(source) | rows,
        )
    return out


@kernel("grad_ptr", "out_ptr")
@triton.jit
def _pick_bwd_kernel(
    grad_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    DENSE: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Contiguous `grad [N, D]` and `positions [N, D]` to `out [T, D]`. A program owns BLOCK elements of `grad`."""
    total, rows, width, count, kept = shape
    first = tl.program_id(0).to(total.dtype) * BLOCK
    pick, feature = split_packets(first, width, SCALAR, BLOCK)
    element, exists = first + tl.arange(0, BLOCK), pick < count
    position, grad = tl.load(positions_ptr + element, mask=exists), tl.load(grad_ptr + element, mask=exists)
    if DENSE:
        row = pick // kept
    else:
        row = token_rows(None, offsets_ptr, pick, first // width, (first + BLOCK - 1) // width, total, rows, True)
    start, stop = row_bounds(offsets_ptr, row, exists & in_range(row, rows), total)
    target = (start + position.to(total.dtype)) * width + feature
    tl.store(out_ptr + target, grad, mask=in_range(position, stop - start))


def pick_bwd(grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor, total: int | None) -> torch.Tensor:
    """Return each entry of `grad` to its place in its row, which `positions` gives, and no two share.

    Both are `[T, *F]`; or `[B, K, *F]`, and then the result has this `total`, with 0 where nothing goes. A position
    of -1 drops its entry.
    """
    out = grad.new_empty(grad.shape) if total is None else grad.new_zeros(total, *grad.shape[2:])
    if grad.numel() and out.numel():
        rows, width, block = offsets.numel() - 1, out.numel() // out.size(0), tuning.active.square_tile
        _pick_bwd_kernel.launch(
            tuning.ceil_div(grad.numel(), block),
            (grad.contiguous(), positions.contiguous(), offsets, out),
            ((out.size(0), rows, width, grad.numel() // width, 1 if total is None else grad.size(1)),),
            (total is not None, width == 1, block),
            tuning.active.warps,
            grad.numel() | out.numel() | rows,
        )
    return out
