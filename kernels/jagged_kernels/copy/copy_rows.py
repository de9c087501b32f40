"""Copy one run of consecutive tokens into each row, and plan the runs that pick whole rows or slice them."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import RowSlice
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import (
    as_words,
    feature_offset,
    in_range,
    packet_lanes,
    plan_walk,
    split_packets,
    store_block,
)
from jagged_kernels.runtime.row_search import token_rows

_PICKS_PER_PROGRAM = 256
_SLICE_TILES = (1024, 8), (4096, 32)  # rows at a step, and warps


@kernel("source_ptr", "out_ptr")
@triton.jit
def _copy_rows_fwd_kernel(
    source_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    RANK: tl.constexpr,
    SCALAR: tl.constexpr,
    SEARCH: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`source [N, *F]` to a contiguous `out [T, *F]`, as `copy_rows_fwd` describes. Deterministic.

    A program owns BLOCK consecutive packets of the output, so row lengths do not affect the balance.
    """
    total, rows, source_total, width = shape
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token, packet = split_packets(first, width, SCALAR, BLOCK)
    row = token_rows(inverse_ptr, offsets_ptr, token, first // width, (first + BLOCK - 1) // width, total, rows, SEARCH)
    found = (token < total) & in_range(row, rows)

    shift = tl.load(starts_ptr + row, mask=found) - tl.load(offsets_ptr + row, mask=found)
    origin = token + shift.to(total.dtype)
    if limits_ptr is not None:
        low, high = tl.load(limits_ptr + row, mask=found), tl.load(limits_ptr + 1 + row, mask=found)
        found &= (low.to(total.dtype) <= origin) & (origin < high.to(total.dtype))
    found &= in_range(origin, source_total)

    entry = origin * strides[0] + feature_offset(packet, sizes, strides[1:], RANK)
    data = tl.load(packet_lanes(source_ptr, entry, LANES), mask=found[:, None], other=0)
    store_block(out_ptr, first, total * width, data, VECTOR, BLOCK)


def copy_rows_fwd(
    source: torch.Tensor,
    starts: torch.Tensor,
    limits: torch.Tensor | None,
    offsets: torch.Tensor,
    total: int,
    inverse: torch.Tensor | None,
) -> torch.Tensor:
    """Values `[total, *F]` on `offsets [B + 1]` whose token p of row i is `source[starts[i] + p]`. Bit-exact.

    A token is 0 if that lies outside the source or, given `limits [B + 1]`, outside `limits[i] : limits[i + 1]`.
    An `inverse` makes the kernel a little faster, but not by as much as it costs to build one.
    """
    out = source.new_empty(total, *source.shape[1:])
    if out.numel():
        words, rows, settings = as_words(source), offsets.numel() - 1, tuning.active
        target = as_words(out)
        programs, numbers, constants = _plan(total, rows, words.shape, words.stride(), words.itemsize, settings)
        pointers = words, starts, limits, offsets, inverse, target
        extent = target.numel() | rows | extent_of(words)
        _copy_rows_fwd_kernel.launch(programs, pointers, numbers, constants, settings.tile_warps, extent)
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    total: int, rows: int, shape: torch.Size, strides: tuple[int, ...], itemsize: int, settings: tuning.Tuning
) -> tuple[int, tuple[Any, ...], tuple[Any, ...]]:
    """The program count, integers and constants, for a source of this shape and these strides."""
    vector, width, sizes, (steps,), (lanes,) = plan_walk(shape[1:], itemsize, (strides[0] & 15, strides[1:]))
    block, search = settings.packets(vector * itemsize), width * vector * itemsize <= settings.search_token_bytes
    return (
        tuning.ceil_div(total * width, block),
        ((total, rows, shape[0], width), sizes, (strides[0], *steps)),
        (len(sizes), width == 1, search, lanes, vector, block),
    )


@kernel()
@triton.jit
def _pick_rows_fwd_kernel(
    offsets_ptr: tl.tensor,
    index_ptr: tl.tensor,
    takers_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    wrap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns BLOCK of the `count` picks. `tally` arrives as zeros and `takers` filled with `count`.

    Only which pick a repeated row records as its taker depends on timing, and then no caller uses the takers.
    """
    pick = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    inside = pick < count
    row = tl.load(index_ptr + pick, mask=inside, other=0).to(tl.int64)
    row = tl.where(row < 0, row + wrap, row)
    found = inside & in_range(row, rows)
    start = tl.load(offsets_ptr + row, mask=found, other=0).to(tl.int64)
    stop = tl.load(offsets_ptr + 1 + row, mask=found, other=0).to(tl.int64)
    tl.store(starts_ptr + pick, start, mask=inside)
    tl.store(tally_ptr + 1 + pick, stop - start, mask=inside)
    tl.store(tally_ptr + 1 + count, 1, mask=tl.max((inside & ~found).to(tl.int32)) > 0)
    if takers_ptr is not None:
        earlier = tl.atomic_xchg(takers_ptr + row, pick.to(tl.int64), mask=found, sem="relaxed")
        tl.store(tally_ptr + 2 + count, 1, mask=tl.max((found & (earlier != count)).to(tl.int32)) > 0)


def pick_rows_fwd(
    offsets: torch.Tensor, index: torch.Tensor, wrap: bool, with_takers: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Look up the rows `index [K]`, in which negative numbers count from the end if `wrap`. All results are int64.

    `tally [K + 3]` holds a 0, the K lengths, a flag for an index out of range, and one for a repeated row. So one
    running sum gives the new offsets, and its last three entries all that the host must read. `starts [K]` says
    where each pick begins. `takers [B]` says which pick took each row, or K; repeats are sought only with it.
    """
    rows, count = offsets.numel() - 1, index.numel()
    tally, starts = offsets.new_zeros(count + 3, dtype=torch.int64), offsets.new_empty(count, dtype=torch.int64)
    takers = starts.new_full((rows,), count) if with_takers else None
    if count:
        _pick_rows_fwd_kernel.launch(
            tuning.ceil_div(count, _PICKS_PER_PROGRAM),
            (offsets, index.contiguous(), takers, starts, tally),
            (rows, count, rows * wrap),
            (_PICKS_PER_PROGRAM,),
            tuning.active.warps,
            rows | count,
        )
    return tally, starts, takers


@kernel("where", unaligned="offsets_ptr")
@triton.jit
def _slice_rows_fwd_kernel(
    offsets_ptr: tl.tensor,
    sliced_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    rows: tl.tensor,
    where: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program walks all rows, since at usual batch sizes a second launch would take longer. Deterministic."""
    start, start_from_end, stop, stop_from_end, clamps, step = where
    before = tl.zeros((), tl.int64)
    tl.store(sliced_ptr, 0)
    for done in range(0, rows, BLOCK):
        row = done + tl.arange(0, BLOCK)
        inside = row < rows
        old = tl.load(offsets_ptr + row, mask=inside, other=0).to(tl.int64)
        length = tl.load(offsets_ptr + 1 + row, mask=inside, other=0).to(tl.int64) - old
        first, last = start + start_from_end * length, stop + stop_from_end * length
        if clamps:
            first, last = tl.minimum(tl.maximum(first, 0), length), tl.minimum(tl.maximum(last, 0), length)
        count = tl.where(inside, tl.maximum(last - first, 0), 0)
        if step > 1:
            count = (count + step - 1) // step
        end = before + tl.cumsum(count, 0)
        tl.store(sliced_ptr + 1 + row, end, mask=inside)
        tl.store(starts_ptr + row, old + first, mask=inside)
        tl.store(starts_ptr + rows + row, end - count - first, mask=inside)
        before += tl.sum(count)


def slice_rows_fwd(offsets: torch.Tensor, where: RowSlice, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The offsets of the sliced rows, of `dtype`; and int64 `[2, B]`, the starts of the runs there and back."""
    rows = offsets.numel() - 1
    sliced, starts = offsets.new_empty(rows + 1, dtype=dtype), offsets.new_empty(2, rows, dtype=torch.int64)
    block, warps = _SLICE_TILES[rows > _SLICE_TILES[0][0]]
    _slice_rows_fwd_kernel.launch(1, (offsets, sliced, starts), (rows, tuple(where)), (block,), warps, 2 * rows)
    return sliced, starts
