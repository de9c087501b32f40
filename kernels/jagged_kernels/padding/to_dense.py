"""Write a padded tensor in one pass: real values and padding by the same store."""

import functools

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import (
    PACKET_BYTES,
    as_words,
    feature_offset,
    in_range,
    packet_lanes,
    plan_walk,
    split_packets,
)
from jagged_kernels.runtime.row_search import row_bounds


@triton.jit
def dense_tile(rows: tl.tensor, row_packets: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's tile of `[B, row_packets]`: its rows, its first packet, flat indices and a mask."""
    tiles = ((row_packets + BLOCK - 1) // BLOCK).to(tl.int32)
    row = (tl.program_id(0) // tiles).to(rows.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first = (tl.program_id(0) % tiles).to(rows.dtype) * BLOCK
    along = first + tl.arange(0, BLOCK)
    inside = (row < rows)[:, None] & (along < row_packets)[None, :]
    return row, first, (row * row_packets)[:, None] + along[None, :], inside


def plan_dense_tiles(rows: int, row_packets: int, packet_bytes: int) -> tuple[int, int, int]:
    """The program count, BLOCK_ROWS and BLOCK for `dense_tile`.

    Short rows take one of a few narrower tiles, so that a new padded length seldom compiles.
    """
    block = tuning.active.dense_tile_packets * (2 if packet_bytes == 8 else 1)
    packets = block * (4 if packet_bytes < 8 else 1)
    while block >= 4 and row_packets <= block // 4:
        block //= 4
    block_rows = packets // block
    return tuning.ceil_div(rows, block_rows) * tuning.ceil_div(row_packets, block), block_rows, block


@kernel("values_ptr", "out_ptr", "fill_words")
@triton.jit
def _to_dense_fwd_kernel(
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    sizes: tl.tuple,
    token_stride: tl.tensor,
    feature_strides: tl.tuple,
    fill_words: tl.tuple,
    LEFT: tl.constexpr,
    RANK: tl.constexpr,
    SCALAR: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`values [T, *F]` to a contiguous `out [B, S, *F]`. An empty row is all padding.

    A program owns a tile of the output. An address is a term for the row plus a term for the column,
    so the work for each packet is an addition and a comparison.
    """
    total, rows, columns, width = shape
    row, first, flat, inside = dense_tile(rows, columns * width, BLOCK_ROWS, BLOCK)
    start, stop = row_bounds(offsets_ptr, row, row < rows, total)
    target = packet_lanes(out_ptr, flat * VECTOR, VECTOR)
    fill = tl.where(tl.arange(0, VECTOR) % 2 == 0, fill_words[0], fill_words[1]).to(out_ptr.dtype.element_ty)
    # How many packets lie between this tile and the edge at which the values are aligned.
    gap = columns * width - (first + BLOCK) if LEFT else first
    if tl.max(stop - start) * width <= gap:
        tl.store(target, fill[None, None, :], mask=inside[:, :, None])
    else:
        column, packet = split_packets(first, width, SCALAR, BLOCK)
        if LEFT:
            origin = stop - columns
            real = inside & (column[None, :] >= (start - origin)[:, None])
        else:
            origin = start
            real = inside & (column[None, :] < (stop - origin)[:, None])
        along = column * token_stride + feature_offset(packet, sizes, feature_strides, RANK)
        source = (origin * token_stride)[:, None] + along[None, :]
        data = tl.load(packet_lanes(values_ptr, source, LANES), mask=real[:, :, None])
        tl.store(target, tl.where(real[:, :, None], data, fill[None, None, :]), mask=inside[:, :, None])


@kernel("values_ptr", "out_ptr", "fill_word")
@triton.jit
def _to_dense_runs_fwd_kernel(
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    fill_word: tl.tensor,
    LEFT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `_to_dense_fwd_kernel`, for contiguous `values [T, width]` whose width allows no wide packet.

    A row is then one run of elements on both sides. A program owns BLOCK whole packets of the output, which
    it fills element by element. A padded row holds at least one packet, so a packet meets at most two rows.
    """
    total, rows, columns, width = shape
    pitch = columns * width
    first = tl.program_id(0).to(total.dtype) * BLOCK
    row = (first + tl.arange(0, BLOCK)) * VECTOR // pitch
    along = (first + tl.arange(0, BLOCK)) * VECTOR - row * pitch
    data = tl.full((BLOCK, VECTOR), 0, out_ptr.dtype.element_ty) + fill_word.to(out_ptr.dtype.element_ty)
    lane = tl.arange(0, VECTOR)[None, :]
    for later in tl.static_range(2):
        start, stop = row_bounds(
            offsets_ptr, row + later, (row + later < rows) & (along + VECTOR > later * pitch), total
        )
        run = tl.minimum(stop - start, columns) * width
        # The lane at which the row's run begins, and the run's first element.
        lead = later * pitch - along + (pitch - run if LEFT else 0)
        source = (stop * width - run if LEFT else start * width) - lead
        data = tl.load(
            (values_ptr + source)[:, None] + lane, mask=in_range(lane - lead[:, None], run[:, None]), other=data
        )
    element = (first + tl.arange(0, BLOCK))[:, None] * VECTOR + lane
    whole = rows * pitch // VECTOR * VECTOR  # as a bound, this lets the store be vectorised
    tl.store(out_ptr + element, data, mask=element < whole)
    if (first + BLOCK) * VECTOR > whole:
        tl.store(out_ptr + element, data, mask=(element >= whole) & (element < rows * pitch))


def to_dense_fwd(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex
) -> torch.Tensor:
    """Pad `values [T, *F]` to `[B, columns, *F]`. A long row loses tokens on the padding's side. Bit-exact."""
    rows = offsets.numel() - 1
    out = values.new_empty(rows, columns, *values.shape[1:])
    count = out.numel()
    if not count:
        return out
    # The repr keeps 0.0 and -0.0 apart in the cache.
    fill_words = _words_of(fill, repr(fill), values.dtype)
    values, left, settings = as_words(values), placement == "left", tuning.active
    shape, strides, itemsize = tuple(values.shape), values.stride(), values.itemsize
    vector, width, sizes, feature_strides, lanes = plan_walk(shape[1:], itemsize, (strides[0] & 15, strides[1:]))
    pointers = values, offsets, as_words(out)
    extent = rows * columns * width * vector | extent_of(values)

    if vector * itemsize < 8 and columns * width * vector * itemsize >= PACKET_BYTES and values.is_contiguous():
        whole, block = PACKET_BYTES // itemsize, settings.run_tile_packets
        _to_dense_runs_fwd_kernel.launch(
            tuning.ceil_div(count, whole * block),
            pointers,
            ((shape[0], rows, columns, width * vector), fill_words[0]),
            (left, whole, block),
            settings.warps,
            extent,
        )
        return out

    programs, block_rows, block = plan_dense_tiles(rows, columns * width, vector * itemsize)
    _to_dense_fwd_kernel.launch(
        programs,
        pointers,
        ((shape[0], rows, columns, width), sizes, strides[0], feature_strides[0], fill_words),
        (left, len(sizes), width == 1, lanes[0], vector, block_rows, block),
        settings.warps,
        extent,
    )
    return out


@functools.lru_cache(maxsize=256)
def _words_of(fill: complex, _text: str, dtype: torch.dtype) -> tuple[int, int]:
    """The bits of `fill` for even and for odd words; they differ only in complex128."""
    data = bytes(torch.full((1,), fill, dtype=dtype, device="cpu").view(torch.uint8).tolist())
    return int.from_bytes(data[:8], "little", signed=True), int.from_bytes(data[-8:], "little", signed=True)
