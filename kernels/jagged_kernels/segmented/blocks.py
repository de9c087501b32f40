"""Divide each row into blocks of one size, counted from the row's start, with no index to build first.

Slot i below B is the first block of row i. Each later slot stands for `size` consecutive tokens of the batch, and
takes the block that starts among them, unless that is a row's first. There is at most one, as such starts lie `size`
or more apart. So a batch has B + T / size slots, or just B if no row is longer than a block.
"""

import triton
import triton.language as tl

from jagged_kernels.common.tuning import ceil_div
from jagged_kernels.runtime.row_search import find_rows, row_bounds


def count_slots(rows: int, total: int, max_len: int, size: int) -> int:
    return rows + (ceil_div(total, size) if max_len > size else 0)


@triton.jit
def find_blocks(
    offsets_ptr: tl.tensor, slot: tl.tensor, rows: tl.tensor, total: tl.tensor, size: tl.tensor, LONG: tl.constexpr
) -> tl.tuple:
    """Each slot's row, that row's start and length, and the block's first position and count, which may be 0.

    LONG says that there are slots past B.
    """
    row, exists = slot, slot < rows
    if LONG:
        cut = (slot - rows) * size
        row = tl.where(exists, slot, find_rows(offsets_ptr, cut, 0, (rows - 1).to(tl.int32)).to(slot.dtype))
        start, stop = row_bounds(offsets_ptr, row, cut < total, total)
        first = tl.where(exists, 0, (cut - start + size - 1) // size * size)
        exists |= first > 0
    else:
        start, stop = row_bounds(offsets_ptr, row, exists, total)
        first = start * 0
    return row, start, stop - start, first, tl.where(exists, tl.minimum(tl.maximum(stop - start - first, 0), size), 0)


@triton.jit
def slot_of(row: tl.tensor, start: tl.tensor, block: tl.tensor, rows: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The slot of the block with this number in its row."""
    return tl.where(block == 0, row, rows + start // size + block)
