"""Both gradients of `combine_fwd`, from one read of the incoming gradient.

The dense operand's gradient is padded ("right"), summed over each row ("row"), or summed over the
rows at each position ("column"). Sums accumulate in float32 or wider, without atomics, and so are
deterministic.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.arithmetic import compute_type, differentiate
from jagged_kernels.launch import kernel
from jagged_kernels.packets import as_matrix, common_vector, packet_lanes, split_packets
from jagged_kernels.to_dense import dense_tile, plan_dense_tiles, row_bounds
from jagged_kernels.tuning import ceil_div, power_of_two


@triton.jit
def _load_packets(ptr, offset, mask, COMPUTE: tl.constexpr, VECTOR: tl.constexpr):
    """Load packets, or stand in for an operand that the derivative does not use."""
    if ptr is None:
        return tl.full((), 0, COMPUTE)
    else:
        return tl.load(packet_lanes(ptr, offset, VECTOR), mask=tl.expand_dims(mask, -1), other=0).to(COMPUTE)


@triton.jit
def _backward_step(
    grad_ptr,
    values_ptr,
    d,
    values_grad_ptr,
    token,
    packet,
    real,
    width,
    strides,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store the gradient of some tokens, and return what they add to the dense operand's."""
    grad = _load_packets(grad_ptr, token * strides[0] + packet * VECTOR, real, COMPUTE, VECTOR)
    x = _load_packets(values_ptr, token * strides[1] + packet * VECTOR, real, COMPUTE, VECTOR)
    values_grad, dense_grad = differentiate(grad, x, d, OP)
    mask = tl.expand_dims(real, -1)
    if values_grad_ptr is not None:
        tl.store(packet_lanes(values_grad_ptr, (token * width + packet) * VECTOR, VECTOR), values_grad, mask=mask)
    return tl.where(mask, dense_grad, 0)


@kernel()
@triton.jit
def _padded_bwd_kernel(
    grad_ptr,
    values_ptr,
    dense_ptr,
    offsets_ptr,
    values_grad_ptr,
    dense_grad_ptr,
    shape,
    strides,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`grad [T, D]` to `dense_grad [B, S, D]`, which is 0 in the padding. A program owns a tile of that."""
    total, rows, columns, width = shape
    row, first, flat, inside = dense_tile(rows, columns * width, BLOCK_ROWS, BLOCK)
    start, stop = row_bounds(offsets_ptr, row, row < rows, total)
    target = packet_lanes(dense_grad_ptr, flat * VECTOR, VECTOR)
    if tl.max(stop - start) * width <= first:
        tl.store(target, 0, mask=inside[:, :, None])
    else:
        column, packet = split_packets(first, width, SCALAR, BLOCK)
        real = inside & (column[None, :] < (stop - start)[:, None])
        entry = (row * strides[2])[:, None] + (column * strides[3] + packet * VECTOR)[None, :]
        d = _load_packets(dense_ptr, entry, real, COMPUTE, VECTOR)
        token = start[:, None] + column[None, :]
        dense_grad = _backward_step(
            grad_ptr, values_ptr, d, values_grad_ptr, token, packet, real, width, strides, OP, COMPUTE, VECTOR
        )
        tl.store(target, dense_grad, mask=inside[:, :, None])


@triton.jit
def _head_pieces(start, piece):
    """A row's head runs to the first multiple of `piece` that is a whole piece past its start."""
    return (start + 2 * piece - 1) // piece


@kernel()
@triton.jit
def _row_sum_bwd_kernel(
    grad_ptr,
    values_ptr,
    dense_ptr,
    offsets_ptr,
    inverse_ptr,
    values_grad_ptr,
    dense_grad_ptr,
    partial_ptr,
    shape,
    strides,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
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
    d = _load_packets(dense_ptr, entry, owned[:, None, :], COMPUTE, VECTOR)
    sums = tl.full((BLOCK_ROWS, BLOCK_TOKENS, BLOCK, VECTOR), 0, COMPUTE)
    for done in tl.range(0, tl.max(tl.where(exists, stop - start, 0)), BLOCK_TOKENS, num_stages=STAGES):
        token = start[:, None, None] + (done + tl.arange(0, BLOCK_TOKENS))[None, :, None]
        real = owned[:, None, :] & (token < stop[:, None, None])
        sums += _backward_step(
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
    offsets_ptr,
    inverse_ptr,
    partial_ptr,
    dense_grad_ptr,
    shape,
    gap,
    VECTOR: tl.constexpr,
    FAN_IN: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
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


@kernel()
@triton.jit
def _column_sum_bwd_kernel(
    grad_ptr,
    values_ptr,
    dense_ptr,
    offsets_ptr,
    order_ptr,
    values_grad_ptr,
    partial_ptr,
    shape,
    groups,
    strides,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`grad [T, D]` to `partial [groups, S, D]`, whose sum over groups is the table's gradient.

    A program owns BLOCK packets of the table for one group of rows. It takes them longest first and
    stops at the first that falls short of its tile, so the work follows the number of values.
    """
    total, rows, columns, width = shape
    first = (tl.program_id(0) // groups.to(tl.int32)).to(total.dtype) * BLOCK
    group = (tl.program_id(0) % groups.to(tl.int32)).to(total.dtype)
    column, packet = split_packets(first, width, SCALAR, BLOCK)
    owned = column < columns
    d = _load_packets(dense_ptr, (column * strides[3] + packet * VECTOR)[None, :], owned[None, :], COMPUTE, VECTOR)
    sums = tl.full((BLOCK_ROWS, BLOCK, VECTOR), 0, COMPUTE)
    first_column = first // width
    rank = group * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    shortest = first_column + 1
    while shortest > first_column:
        start, stop = row_bounds(offsets_ptr, tl.load(order_ptr + rank, mask=rank < rows), rank < rows, total)
        real = owned[None, :] & (column[None, :] < (stop - start)[:, None])
        token = start[:, None] + column[None, :]
        sums += _backward_step(
            grad_ptr, values_ptr, d, values_grad_ptr, token, packet[None, :], real, width, strides, OP, COMPUTE, VECTOR
        )
        shortest = tl.min(stop - start)
        rank += groups * BLOCK_ROWS
    target = group * columns * width + first + tl.arange(0, BLOCK)
    tl.store(packet_lanes(partial_ptr, target * VECTOR, VECTOR), tl.sum(sums, 0), mask=owned[:, None])


def row_groups(count: int, table_size: int, rows: int, block_rows: int) -> int:
    """How many groups of rows sum into tables of their own: as many as keep those small beside the input."""
    return max(min(count // (table_size * tuning.active.column_sum_min_depth), ceil_div(rows, block_rows)), 1)


def combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    row_index: torch.Tensor | None,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The gradients of `combine_fwd` for `values [T, *F]`, if asked, and for `dense [B, columns, *F]`.

    All tensors have `grad`'s dtype and features; an operand that the derivative does not use is None.
    `row_index` is the inverse offsets for "row", and the rows from longest to shortest for "column".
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
    vector = common_vector(grad.itemsize, grad.size(1), *strides)
    width = grad.size(1) // vector
    inputs, constants = (grad, values, dense, offsets), (op, compute_type(grad.dtype), vector)
    accumulator = torch.promote_types(grad.dtype, torch.float32)
    settings = tuning.active

    if placement == "column":
        block, block_rows = settings.column_sum_width, settings.column_sum_rows * (1 if vector > 1 else 4)
        groups = row_groups(total, columns, rows, block_rows)
        partials = grad.new_empty((groups, *dense_shape), dtype=accumulator if groups > 1 else grad.dtype)
        _column_sum_bwd_kernel.launch(
            groups * ceil_div(columns * width, block),
            (*inputs, row_index, values_grad, partials),
            ((total, rows, columns, width), groups, strides),
            (*constants, width == 1, block_rows, block),
            settings.warps,
        )
        return values_grad, partials.sum(0).to(grad.dtype) if groups > 1 else partials[0]

    dense_grad = grad.new_empty(dense_shape)
    if placement == "right":
        programs, block_rows, block = plan_dense_tiles(rows, columns * width, vector * grad.itemsize)
        _padded_bwd_kernel.launch(
            programs,
            (*inputs, values_grad, dense_grad),
            ((total, rows, columns, width), strides),
            (*constants, width == 1, block_rows, block),
            settings.warps,
        )
        return values_grad, dense_grad

    block = power_of_two(width, settings.row_sum_width)
    block_tokens = min(settings.row_sum_packets // block, settings.row_sum_depth)
    block_rows = settings.row_sum_packets // (block * block_tokens)
    tiles = ceil_div(width, block)
    piece = max(total * tiles // settings.row_sum_pieces, settings.row_sum_min_piece)
    pieces = ceil_div(total, piece) if max_len > piece else 0
    partial = grad.new_empty((pieces, grad.size(1)), dtype=accumulator) if pieces else None
    shape = (total, rows, width, piece, pieces)
    _row_sum_bwd_kernel.launch(
        ceil_div(rows + pieces, block_rows) * tiles,
        (*inputs, row_index, values_grad, dense_grad, partial),
        (shape, strides),
        (*constants, block_rows, block_tokens, block, settings.row_sum_stages),
        settings.row_sum_warps,
    )
    gap, vector = 1, common_vector(accumulator.itemsize, grad.size(1))
    width = grad.size(1) // vector
    block = power_of_two(width, 32)
    while gap * piece < min(max_len, total):
        _merge_partials_kernel.launch(
            pieces * ceil_div(width, block),
            (offsets, row_index, partial, dense_grad),
            ((total, rows, width, piece), gap),
            (vector, settings.merge_fan_in, min(256 // block, 32), block),
            1,
        )
        gap *= settings.merge_fan_in
    return values_grad, dense_grad
