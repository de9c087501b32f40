"""Multiply flat square data, an L_i x L_i matrix for each row, by the corner of one shared matrix."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import divmod_block, in_range, load_block, store_block
from jagged_kernels.runtime.row_search import find_rows


@kernel()
@triton.jit
def _square_mul_fwd_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tile_rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    y_shape: tl.tuple,
    y_strides: tl.tuple,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x [count]` times `y [M, N]` to `out [count]`, which is 0 where `y` has no entry.

    A program owns BLOCK consecutive elements. Most tiles lie inside one square that `y` covers, and need
    no mask and no search. In the others each element looks for its square among the few that the tile covers.
    """
    first = tl.program_id(0).to(count.dtype) * BLOCK
    x = load_block(x_ptr, first, count, 1, BLOCK).reshape(BLOCK)
    last_row = rows.to(tl.int32) - 1
    low = tl.minimum(tl.load(tile_rows_ptr + tl.program_id(0)), last_row)
    side = tl.load(lengths_ptr + low).to(count.dtype)
    lead = first - tl.load(offsets_ptr + low).to(count.dtype)
    fits = (side > 0) & (side <= tl.minimum(y_shape[0], y_shape[1])) & (first + BLOCK <= count)
    if fits & (lead >= 0) & (lead <= side * side - BLOCK):
        a, b = divmod_block(lead, side, BLOCK)
        y = tl.load(y_ptr + (a * y_strides[0] + b * y_strides[1]))
        tl.store(out_ptr + first + tl.arange(0, BLOCK), x.to(COMPUTE) * y.to(COMPUTE))
    else:
        high = tl.minimum(tl.load(tile_rows_ptr + tl.program_id(0) + 1), last_row)
        element = first + tl.arange(0, BLOCK)
        row = find_rows(offsets_ptr, element, low, high)
        sides = tl.load(lengths_ptr + row).to(count.dtype)
        within = element - tl.load(offsets_ptr + row).to(count.dtype)
        a = within // tl.maximum(sides, 1)
        b = within - a * sides
        covered = (a < sides) & in_range(a, y_shape[0]) & in_range(b, y_shape[1])
        y = tl.load(y_ptr + (a * y_strides[0] + b * y_strides[1]), mask=covered)
        store_block(out_ptr, first, count, tl.where(covered, x.to(COMPUTE) * y.to(COMPUTE), 0)[:, None], 1, BLOCK)


@kernel()
@triton.jit
def _square_mul_bwd_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    y_shape: tl.tuple,
    groups: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad * x`, both `[count]`, to `partial [groups, M, N]`, whose sum over groups is `y`'s gradient.

    A program owns BLOCK entries of one line of `y` for one group of squares, and takes those largest
    first until they no longer reach it. Accumulates in `partial`'s dtype; deterministic.
    """
    height, width = y_shape
    tile, group = tl.program_id(0) // groups.to(tl.int32), tl.program_id(0) % groups.to(tl.int32)
    tiles = (width + BLOCK - 1) // BLOCK
    a, first = tile // tiles, tile % tiles * BLOCK
    b = first + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK_ROWS, BLOCK), 0, partial_ptr.dtype.element_ty)
    rank = group.to(count.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    reach = tl.maximum(a, first)
    smallest = reach + 1
    while smallest > reach:
        row = tl.load(order_ptr + rank, mask=rank < rows)
        side = tl.load(lengths_ptr + row, mask=rank < rows, other=0).to(count.dtype)
        line = tl.load(offsets_ptr + row, mask=rank < rows).to(count.dtype) + a * side
        usable = tl.where((a < side) & (line >= 0), tl.minimum(side, count - line), 0)
        element, real = line[:, None] + b[None, :], b[None, :] < usable[:, None]
        grad = tl.load(grad_ptr + element, mask=real, other=0)
        sums += grad.to(sums.dtype) * tl.load(x_ptr + element, mask=real, other=0).to(sums.dtype)
        smallest = tl.min(side)
        rank += groups * BLOCK_ROWS
    tl.store(partial_ptr + (group * height + a) * width + b, tl.sum(sums, 0), mask=b < width)


def square_mul_fwd(
    x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor, tile_rows: torch.Tensor, tile: int
) -> torch.Tensor:
    """Each square of `x [count]` times the corner of `y [M, N]`, in `x`'s dtype; 0 outside `y`.

    `tile_rows` is the row of every `tile`-th element, up to the first such element past the end.
    """
    count, rows = x.size(0), lengths.size(0)
    if not (count and rows):
        return x.new_zeros(count)
    out = x.new_empty(count)
    _square_mul_fwd_kernel.launch(
        tuning.ceil_div(count, tile),
        (x.contiguous(), y, lengths, offsets, tile_rows, out),
        (count, rows, tuple(y.shape), y.stride()),
        (compute_type(torch.promote_types(x.dtype, y.dtype)), tile),
        tuning.active.warps,
        count | rows | extent_of(y),
    )
    return out


def square_mul_bwd(
    grad: torch.Tensor,
    x: torch.Tensor,
    lengths: torch.Tensor,
    offsets: torch.Tensor,
    order: torch.Tensor,
    height: int,
    width: int,
) -> torch.Tensor:
    """The sum over rows of `grad_i * x_i`, as `[height, width]` in float32 or wider.

    `order` lists the rows from longest to shortest.
    """
    count, rows = x.size(0), lengths.size(0)
    accumulator = torch.promote_types(x.dtype, torch.float32)
    if not (count and rows and height and width):
        return x.new_zeros((height, width), dtype=accumulator)
    settings = tuning.active
    block, block_rows = settings.square_sum_width, settings.square_sum_rows
    # As many groups of rows, each with its own sum, as keeps those sums small beside the input.
    scratch = max(count // 16, settings.square_sum_scratch)
    groups = max(min(scratch // (height * width), tuning.ceil_div(rows, 4 * block_rows)), 1)
    partials = x.new_empty((groups, height, width), dtype=accumulator)
    _square_mul_bwd_kernel.launch(
        groups * height * tuning.ceil_div(width, block),
        (grad.contiguous(), x.contiguous(), lengths, offsets, order, partials),
        (count, rows, (height, width), groups),
        (block_rows, block),
        settings.square_sum_warps,
        count | rows | partials.numel(),
    )
    return partials.sum(0) if groups > 1 else partials[0]
