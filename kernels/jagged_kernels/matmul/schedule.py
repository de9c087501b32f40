"""Cut rows into tiles of tokens, one for each program of a matrix kernel, so that the grid follows the real work."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Ragged, RowSlice
from jagged_kernels.copy.copy_rows import slice_rows_fwd
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.row_search import bracket_rows, find_rows, row_bounds


@triton.jit
def start_and_length(offsets_ptr: tl.tensor, row: tl.tensor, total: tl.tensor, max_len: tl.tensor) -> tl.tuple:
    """A row's first token and its length, within the total and the bound whatever the offsets hold."""
    start, stop = row_bounds(offsets_ptr, row, True, total)
    return start, tl.minimum(stop - start, max_len)


@triton.jit
def scheduled(tiles_ptr: tl.tensor, slot: tl.tensor, like: tl.tensor) -> tl.tuple:
    """An entry of `schedule`, in the dtype of `like`."""
    entry = tiles_ptr + 4 * slot.to(like.dtype)
    row, tile, start, length = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    return row.to(like.dtype), tile.to(like.dtype), start.to(like.dtype), length.to(like.dtype)


@kernel()
@triton.jit
def _schedule_kernel(
    offsets_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    max_len: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`firsts [B + 1]`, each row's first slot, to `tiles [slots, 4]`. A program owns BLOCK slots."""
    first = tl.program_id(0).to(slots.dtype) * BLOCK
    slot = first + tl.arange(0, BLOCK)
    low, high = bracket_rows(firsts_ptr, first, first + BLOCK - 1, rows, 64)
    row = tl.minimum(find_rows(firsts_ptr, slot, low, high), rows - 1)
    start, length = start_and_length(offsets_ptr, row, total, max_len)
    tile = slot - tl.load(firsts_ptr + row)
    real = (tile >= 0) & (tile < (length + tokens - 1) // tokens)
    entry = tiles_ptr + 4 * slot
    tl.store(entry, row, mask=slot < slots)
    tl.store(entry + 1, tl.where(real, tile, 0), mask=slot < slots)
    tl.store(entry + 2, start, mask=slot < slots)
    tl.store(entry + 3, tl.where(real, length, 0), mask=slot < slots)


def slot_count(axis: Ragged, tokens: int) -> int:
    """A bound on the number of tiles, from sizes that the host knows."""
    rows = axis.offsets.size(0) - 1
    return min((axis.total + rows * (tokens - 1)) // tokens, rows * tuning.ceil_div(axis.max_len, tokens), axis.total)


def first_slots(axis: Ragged, tokens: int) -> torch.Tensor:
    """The number of tiles before each row, then in all: int64 `[B + 1]`."""
    tile_starts = RowSlice(0, 0, 0, 1, 1, tokens)
    return axis.memo(("first slots", tokens), lambda: slice_rows_fwd(axis.offsets, tile_starts, torch.int64)[0])


def schedule(axis: Ragged, tokens: int) -> torch.Tensor:
    """For each slot: its row, which of the row's tiles it is, and the row's first token and length.

    Spare slots come last, and have length 0. Having all four at hand spares each program a dependent load.
    """

    def build() -> torch.Tensor:
        slots, rows, block = slot_count(axis, tokens), axis.offsets.size(0) - 1, tuning.active.inverse_tile // 4
        tiles = axis.offsets.new_empty((slots, 4), dtype=torch.int64)
        if slots:
            _schedule_kernel.launch(
                tuning.ceil_div(slots, block),
                (axis.offsets, first_slots(axis, tokens), tiles),
                (rows, axis.total, min(axis.max_len, axis.total), slots, tokens),
                (block,),
                tuning.active.warps,
                axis.total | rows | 4 * slots,
            )
        return tiles

    return axis.memo(("schedule", tokens, axis.total, axis.max_len), build)
