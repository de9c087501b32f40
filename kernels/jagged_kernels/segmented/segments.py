"""Divide rows among programs in segments, so that none has much more work than another.

    chunk      the batch's tokens are divided into chunks of one length, without regard to rows
    cut        the first token of a chunk
    segment    consecutive tokens of one row, which one program takes
    slot       the number of a cut, under which its segment can leave a partial result

A row that holds no cut is one segment. Any other has a segment for each cut, from it to the next cut or the row's end;
the first also takes the tokens before it. So a segment is shorter than two chunks. Where dividing a row costs a second
read, a row with only two cuts is left whole, as the segment of its first.

A program owns a tile of features for a few segments. Those with cuts come first, since they are the longest.

Where most rows are short or empty, no one tile suits them and the few long ones. Every `TILE.mark`-th token, far more
than the cuts, is then a mark that finds the long rows: each belongs to the program of its first mark, or to those of
its cuts if it is divided. The last programs have a tile of their own, for rows no longer than `TILE.mark`.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo, inverse_key
from jagged_kernels.common.tuning import ceil_div
from jagged_kernels.runtime.packets import in_range, load_packets, packet_vector, store_packets
from jagged_kernels.runtime.row_search import inverse_offsets_fwd, row_bounds
from jagged_kernels.segmented.monoids import Reducer
from jagged_kernels.segmented.tiles import SegmentTile, choose_segments


class SegmentPlan(NamedTuple):
    # Tokens, rows, packets in a token, tokens in a chunk, chunks, cuts in a whole row, and `cut_programs`.
    shape: tuple[int, ...]
    cut_programs: int  # how many programs reach the segments with cuts or marks
    programs: int
    tile: SegmentTile
    short: SegmentTile | None  # the tile for short rows, if there are marks
    feature_tiles: int

    @property
    def chunks(self) -> int:
        """0 if every row is one segment."""
        return self.shape[4]

    def chunk_rows(self, offsets: torch.Tensor, memo: Memo) -> torch.Tensor | None:
        """The row that holds each mark, or else each cut."""
        mark = self.tile.mark
        chunk, chunks = (mark, ceil_div(self.shape[0], mark)) if mark else self.shape[3:5]
        return memo(inverse_key(chunks, chunk), lambda: inverse_offsets_fwd(offsets, chunks, chunk)) if chunks else None


def plan_segments(
    kind: str, reducer: Reducer, rows: int, max_len: int, matrix: torch.Tensor, *strides: int
) -> SegmentPlan:
    """For operands shaped like `matrix`, with these leading strides. `tiles.py` lists the kinds."""
    return plan_matrix(kind, reducer, rows, max_len, matrix.shape, matrix.itemsize, strides, tuning.active)


@functools.lru_cache(maxsize=256)
def plan_matrix(
    kind: str,
    reducer: Reducer,
    rows: int,
    max_len: int,
    shape: tuple[int, ...],
    itemsize: int,
    strides: tuple[int, ...],
    settings: tuning.Tuning,
) -> SegmentPlan:
    itemsize = max(itemsize, reducer.dtypes[0].itemsize // 2)  # bounds the registers that a packet's state takes
    vector = packet_vector(itemsize, shape[1], *strides)
    return plan_packets(kind, rows, shape[0], max_len, shape[1] // vector, vector, itemsize, settings)


@functools.lru_cache(maxsize=256)
def plan_packets(
    kind: str, rows: int, total: int, max_len: int, width: int, vector: int, itemsize: int, settings: tuning.Tuning
) -> SegmentPlan:
    tile, short, chunk, whole_cuts = choose_segments(kind, rows, total, max_len, width, vector, itemsize, settings)
    tiles, chunks = ceil_div(width, tile.packets), ceil_div(total, chunk) if chunk else 0
    if short:
        cut_programs = ceil_div(total, tile.mark * tile.rows) * tiles
        programs = cut_programs + ceil_div(rows, short.rows) * ceil_div(width, short.packets)
    else:
        programs, cut_programs = (ceil_div(segments, tile.rows) * tiles for segments in (chunks + rows, chunks))
    shape = total, rows, width, chunk, chunks, whole_cuts, cut_programs
    return SegmentPlan(shape, cut_programs, programs, tile, short, tiles)


class Segments(NamedTuple):
    """The segments that a program owns. Each field but the last two is `[segments, 1, 1]`."""

    row: tl.tensor
    start: tl.tensor  # of the row
    stop: tl.tensor
    begin: tl.tensor  # of the segment
    end: tl.tensor
    first_slot: tl.tensor  # of the row
    index: tl.tensor  # of the segment within its row
    count: tl.tensor  # of the row's segments; 0 where there is no work
    packet: tl.tensor  # [1, 1, packets]
    owned: tl.tensor  # [1, 1, packets]: whether the packet exists


@triton.jit
def _place(program: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's slots and packets."""
    tiles = ((width + TILE.packets - 1) // TILE.packets).to(tl.int32)
    slot = (program // tiles).to(width.dtype) * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    return slot, (program % tiles).to(width.dtype) * TILE.packets + tl.arange(0, TILE.packets)[None, None, :]


@triton.jit
def program_segments(
    offsets_ptr: tl.tensor, chunk_rows_ptr: tl.tensor, shape: tl.tuple, TILE: tl.constexpr
) -> Segments:
    total, rows, width, chunk, chunks, whole_cuts, _ = shape
    slot, packet = _place(tl.program_id(0), width, TILE)
    if chunk_rows_ptr is None:
        start, stop = row_bounds(offsets_ptr, slot, slot < rows, total)
        count = (slot < rows).to(total.dtype)
        return Segments(slot, start, stop, start, stop, slot * 0, slot * 0, count, packet, packet < width)
    elif TILE.mark:
        mark = slot * TILE.mark
        row = tl.load(chunk_rows_ptr + slot, mask=mark < total, other=-1).to(total.dtype)
        start, stop = row_bounds(offsets_ptr, row, in_range(row, rows), total)
        is_long = stop - start > TILE.mark
        count = (is_long & (mark - start < TILE.mark)).to(total.dtype)
        first_slot, index, begin, end = slot * 0, slot * 0, start, stop
        if chunks > 0:
            first_slot = (start + chunk - 1) // chunk
            cuts = (stop + chunk - 1) // chunk - first_slot
            shared = cuts > whole_cuts
            index = tl.where(shared, mark // chunk - first_slot, 0)
            count = tl.where(shared, tl.where((mark % chunk == 0) & in_range(index, cuts), cuts, 0), count)
            begin = tl.where(index == 0, start, mark)
            end = tl.where(index + 1 < count, mark + chunk, stop)
        return Segments(row, start, stop, begin, end, first_slot, index, count, packet, packet < width)
    else:
        has_cut = slot < chunks
        row = tl.where(has_cut, tl.load(chunk_rows_ptr + slot, mask=has_cut), slot - chunks)
        start, stop = row_bounds(offsets_ptr, row, in_range(row, rows), total)
        first_slot = (start + chunk - 1) // chunk
        cuts = (stop + chunk - 1) // chunk - first_slot
        cuts = tl.where(cuts <= whole_cuts, tl.minimum(cuts, 1), cuts)
        index = tl.where(has_cut, slot - first_slot, 0)
        count = tl.where(has_cut, tl.where(in_range(index, cuts), cuts, 0), (cuts == 0) & (row < rows))
        begin = tl.where(index == 0, start, slot * chunk)
        end = tl.where(index + 1 < count, (slot + 1) * chunk, stop)
        return Segments(row, start, stop, begin, end, first_slot, index, count, packet, packet < width)


@triton.jit
def is_for_short_rows(shape: tl.tuple) -> tl.tensor:
    """Whether this program, of a launch with marks, takes `short_segments`."""
    return tl.program_id(0) >= shape[6]


@triton.jit
def short_segments(offsets_ptr: tl.tensor, shape: tl.tuple, TILE: tl.constexpr, SHORT: tl.constexpr) -> Segments:
    total, rows, width = shape[:3]
    row, packet = _place(tl.program_id(0) - shape[6].to(tl.int32), width, SHORT)
    start, stop = row_bounds(offsets_ptr, row, row < rows, total)
    count = ((row < rows) & (stop - start <= TILE.mark)).to(total.dtype)
    return Segments(row, start, stop, start, stop, row * 0, row * 0, count, packet, packet < width)


@triton.jit
def has_work(segments: Segments) -> tl.tensor:
    """The first program never idles, so a launch that starts early waits for the one before it, and ends after it."""
    return (tl.max(segments.count) > 0) | (tl.program_id(0) == 0)


@triton.jit
def longest(segments: Segments, active: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(active, segments.end - segments.begin, 0))


@triton.jit
def tile_tokens(
    segments: Segments, active: tl.tensor, done: tl.tensor, REVERSE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The tokens that follow the first `done` of each segment, how far each is into the walk of its row, and a mask."""
    step, first = tl.arange(0, TILE.tokens)[None, :, None], segments.begin + done
    # `done` stays out of the choice. LLVM would copy the caller's loop for the idle threads, and ptxas 12.8 to 13.1,
    # in dropping that copy, can send them into the other one, where they store.
    real = step < tl.where(active & segments.owned, segments.end - segments.begin, 0) - done
    position = first - segments.start + step
    return segments.stop - 1 - position if REVERSE else first + step, position, real


@triton.jit
def _thread_order(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`[rows, tokens, packets]` as `[depth, rows, rest]`. Threads run along the last axes, so each stays in one row."""
    if tile.shape[1] == 1 or TILE.depth == 1:
        return tile
    else:
        return tile.reshape(TILE.rows, TILE.depth, TILE.tokens // TILE.depth * TILE.packets).permute(1, 0, 2)


@triton.jit
def load_tile(
    ptr: tl.tensor,
    at: tl.tensor,
    stride: tl.tensor,
    segments: Segments,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    FRESH: tl.constexpr = False,
    LAST: tl.constexpr = False,
) -> tl.tensor:
    """This program's packets of the entries `at` of a matrix, as `load_packets` gives them.

    A LAST read gives up its place in the cache.
    """
    offset = at * stride + segments.packet * TILE.vector
    return load_at(ptr, offset, mask, DTYPE, TILE.vector, TILE, FRESH, TILE.once or LAST)


@triton.jit
def load_at(
    ptr: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    FRESH: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """`load_packets` for a tile, or for one token of each of its rows, with the threads that the tile gives them."""
    offset, mask = tl.broadcast(offset, mask)
    data = load_packets(ptr, _thread_order(offset, TILE), _thread_order(mask, TILE), DTYPE, LANES, FRESH, ONCE)
    if ptr is not None and offset.shape[1] > 1 and TILE.depth > 1:
        data = data.permute(1, 0, 2, 3).reshape(TILE.rows, TILE.tokens, TILE.packets, data.shape[3])
    return data


@triton.jit
def look_up(table_ptr: tl.tensor, at: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """An entry for each packet of a tile. Every thread reads its own, which is cheaper than passing them around."""
    at, mask = tl.broadcast(at, mask)
    entries = load_packets(table_ptr, _thread_order(at, TILE), _thread_order(mask, TILE), DTYPE, 1)
    if TILE.tokens > 1 and TILE.depth > 1:
        entries = entries.permute(1, 0, 2, 3)
    return entries.reshape(TILE.rows, TILE.tokens, TILE.packets)


@triton.jit
def store_tiles(
    ptrs: tl.tuple,
    at: tl.tensor,
    width: tl.tensor,
    segments: Segments,
    mask: tl.tensor,
    tiles: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    """Store a tile in each of several contiguous matrices."""
    offset, mask = tl.broadcast((at * width + segments.packet) * TILE.vector, mask)
    for part in tl.static_range(len(ptrs)):
        data = tiles[part]
        if offset.shape[1] > 1 and TILE.depth > 1:
            data = data.reshape(TILE.rows, TILE.depth, TILE.tokens // TILE.depth * TILE.packets, TILE.lanes)
            data = data.permute(1, 0, 2, 3)
        store_packets(ptrs[part], _thread_order(offset, TILE), _thread_order(mask, TILE), data, TILE.vector)
