"""The tile and the length of a chunk for each kernel that works along rows, by rule. Swept on an H100 80GB."""

import dataclasses
import functools
from typing import NamedTuple

from jagged_kernels.common.tuning import Tuning, ceil_div, power_of_two


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of every launch
class SegmentTile:
    """What a program takes at one step. `segment_tile` makes each one once."""

    rows: int
    tokens: int
    packets: int
    vector: int  # elements in a packet
    warps: int
    stages: int  # of the pipeline that loads tiles ahead
    fan_in: int  # children of a node in the tree of partial results
    depth: int  # tokens of one row that a thread holds
    once: bool  # nothing that it reads is read again
    twice: bool  # it reads its rows a second time, and nothing reads them after that
    mark: int  # the tokens between marks, or 0 if there are none

    @property
    def lanes(self) -> int:
        return power_of_two(self.vector, 16)


segment_tile = functools.cache(SegmentTile)


class _Choice(NamedTuple):
    packets: int  # at most
    tokens: int  # at most; a larger tile takes several rows
    warps: int
    loads: int  # for each thread and step
    stages: int
    programs: int  # about how many the chunks should make
    once: bool = False
    twice: bool = False


# By kind of kernel, then by packet: 16 bytes; 16 bytes of tokens that straddle the memory's 64-byte accesses, which
# call for a wider tile; 8 bytes; fewer, of which a token has many; fewer, of a narrow token; and a whole token of odd
# width. A pipeline pays only for wide packets. A scan across warps would pass through shared memory. A softmax likes
# few, large programs, whose rows stay in cache.
_CHOICES = {
    "reduce": {
        "wide": _Choice(8, 32, 1, 4, 3, 3200),
        "straddling": _Choice(8, 32, 1, 4, 3, 3200),
        "half": _Choice(32, 32, 4, 8, 1, 2000),
        "unaligned": _Choice(32, 64, 2, 8, 1, 2000),
        "narrow": _Choice(32, 64, 2, 8, 1, 2000),
        "odd": _Choice(1, 64, 2, 4, 1, 2000),
    },
    "gradient": {
        "wide": _Choice(16, 32, 2, 4, 3, 2400),
        "straddling": _Choice(32, 32, 4, 4, 1, 2400),
        "half": _Choice(32, 32, 4, 8, 1, 2000),
        "unaligned": _Choice(128, 16, 4, 16, 1, 4000),
        "narrow": _Choice(32, 32, 2, 4, 1, 4000),
        "odd": _Choice(1, 32, 2, 1, 1, 4000),
    },
    "softmax": {
        "wide": _Choice(8, 32, 2, 4, 3, 6000),
        "straddling": _Choice(32, 32, 4, 4, 1, 4000),
        "half": _Choice(32, 32, 4, 8, 1, 4000),
        "unaligned": _Choice(128, 16, 4, 16, 1, 4000),
        "narrow": _Choice(32, 32, 1, 8, 1, 8000),
        "odd": _Choice(1, 32, 1, 4, 1, 8000),
    },
    "softmax_bwd": {
        "wide": _Choice(8, 64, 4, 4, 3, 6000),
        "straddling": _Choice(32, 32, 8, 4, 1, 4000),
        "half": _Choice(32, 32, 4, 8, 1, 4000),
        "unaligned": _Choice(128, 16, 4, 16, 1, 4000),
        "narrow": _Choice(32, 32, 2, 4, 1, 4000),
        "odd": _Choice(1, 32, 2, 1, 1, 4000),
    },
    "scan": {
        "wide": _Choice(8, 32, 1, 4, 3, 6000),
        "straddling": _Choice(32, 32, 1, 4, 3, 6000),
        "half": _Choice(32, 32, 1, 4, 3, 6000),
        "unaligned": _Choice(256, 4, 2, 16, 1, 8000),
        "narrow": _Choice(32, 32, 2, 4, 1, 2000),
        "odd": _Choice(1, 32, 2, 1, 1, 4000),
    },
    "columns": {
        "wide": _Choice(16, 32, 2, 4, 1, 8000),
        "straddling": _Choice(32, 32, 1, 4, 1, 8000),
        "half": _Choice(32, 32, 1, 8, 1, 8000),
        "unaligned": _Choice(32, 32, 1, 16, 1, 8000),
        "narrow": _Choice(32, 32, 1, 16, 1, 8000),
        "odd": _Choice(32, 32, 2, 4, 1, 8000),
    },
    "real entries": {"odd": _Choice(1, 64, 1, 2, 1, 4000)},
}
_CHOICES["fused"] = _CHOICES["gradient"]
_CHOICES["select"] = _CHOICES["reduce"]
_CHOICES["linear_scan"] = _CHOICES["linear_scan_bwd"] = _CHOICES["scan"]
_CHOICES["reduce_bwd"] = _CHOICES["gradient"] | {  # it only writes
    "wide": _Choice(32, 32, 2, 4, 1, 50000),
    "straddling": _Choice(32, 32, 8, 4, 1, 2400),
    "unaligned": _Choice(256, 4, 2, 16, 1, 16000),
    "odd": _Choice(1, 32, 4, 1, 1, 4000),
}
_UNMARKED = "columns", "real entries", "select"  # their kernels have one tile
_NARROW = "narrow", "odd"
_SMALL_PACKETS = *_NARROW, "unaligned"
_SOFTMAXES = "softmax", "softmax_bwd"
_SCANS = "scan", "linear_scan", "linear_scan_bwd"
_READ_TWICE = *_SOFTMAXES, *_SCANS  # where programs share a row
_MEDIUM_ROW, _LONG_ROW, _VERY_LONG_ROW = 64, 512, 2048  # mean lengths; few classes, since each is a compilation
_LONGEST_MARK = 32
_MULTIPROCESSORS, _CACHE_BYTES = 132, 50 << 20
_ENOUGH_PROGRAMS = 1000  # of a few warps, to keep the memory busy


def _packet_class(width: int, vector: int, itemsize: int) -> str:
    if vector & (vector - 1):
        return "odd"
    if vector * itemsize == 16:
        return "straddling" if width > 16 and width % 4 else "wide"
    if vector * itemsize == 8:
        return "half"
    return "unaligned" if width > 32 else "narrow"


def _tile(choice: _Choice, kind: str, vector: int, settings: Tuning, is_marked: bool = False) -> SegmentTile:
    capacity = 32 * choice.warps * choice.loads // choice.packets
    tokens = min(capacity, choice.tokens, settings.max_segment_tile_tokens)
    rows = capacity // tokens
    # Threads pass a scan to each other for every token that they hold, unless each holds a row's whole tile.
    depth = 1 if kind in _SCANS and choice.loads < tokens and rows > 1 else min(choice.loads, tokens)
    shape, reads = (rows, tokens, choice.packets, vector), (choice.once, choice.twice)
    return segment_tile(*shape, choice.warps, choice.stages, settings.fan_in, depth, *reads, tokens * is_marked)


def _for_mean_length(choice: _Choice, kind: str, size: str, mean: int, settings: Tuning) -> _Choice:
    """Fit a choice to the length of a typical row."""
    if mean < settings.short_row:
        loads = min(choice.loads, 4 if size in _SMALL_PACKETS else 2)
        return choice._replace(packets=min(choice.packets, 32), tokens=4, warps=2, loads=loads, stages=1)
    if size not in _NARROW:  # a narrower tile takes fewer threads before it takes more rows
        slots = choice.tokens * choice.packets // 32
        loads = max(min(choice.loads, slots), 2)
        return choice._replace(loads=loads, warps=max(min(choice.warps, slots // loads), 1))
    if mean >= _LONG_ROW:
        if size == "odd" and kind in ("gradient", "fused", "reduce_bwd"):
            return choice._replace(tokens=128, warps=4)
        return choice if kind in (*_SCANS, "columns") else choice._replace(tokens=128, loads=max(choice.loads, 4))
    if mean >= _MEDIUM_ROW and (size, choice.packets) == ("narrow", 1) and kind in ("gradient", "fused", *_READ_TWICE):
        return choice._replace(tokens=64, warps=1)
    if (size, choice.packets, kind) == ("narrow", 1, "fused"):
        return choice._replace(warps=1)
    return choice


def _shortest_chunk(kind: str, size: str, warps: int) -> int:
    """In multiples of `Tuning.min_segment_chunk`."""
    if kind == "columns":
        return 1
    if size in _NARROW:
        return 8
    if kind in _READ_TWICE:
        return 3 if size == "wide" and kind != "softmax_bwd" else 2
    return warps + 1


def choose_segments(
    kind: str, rows: int, total: int, max_len: int, width: int, vector: int, itemsize: int, settings: Tuning
) -> tuple[SegmentTile, SegmentTile | None, int, int]:
    """The tile, and any for short rows; a chunk's length, or 0 to leave rows whole; the most cuts in a whole row."""
    size, mean = _packet_class(width, vector, itemsize), total // rows
    choice = _CHOICES[kind][size]
    choice = choice._replace(packets=power_of_two(width, choice.packets))

    if kind in _SOFTMAXES and size == "wide" and mean >= _VERY_LONG_ROW:
        for packets in (8, 4):  # one program for each multiprocessor, so that what they all hold fits the cache
            if width >= packets and total * ceil_div(width, packets) >= max_len * _MULTIPROCESSORS:
                return _tile(_Choice(packets, 1024, 32, 4, 1, 0, twice=True), kind, vector, settings), None, 0, 1

    # Sparing the cache saves a few microseconds at any size. A pipeline's loads cannot, yet it wins on large data.
    if kind == "reduce" and size != "odd" and total * width * vector * itemsize <= 1.5 * _CACHE_BYTES:
        choice = choice._replace(stages=1, once=True)

    short = None
    if (
        mean < settings.short_row
        and max_len > min(_LONGEST_MARK, settings.max_segment_tile_tokens)
        and kind not in _UNMARKED
    ):
        loads, stages = 8 if size in ("narrow", "unaligned") else 4, min(choice.stages, 2)
        choice = _Choice(power_of_two(width, 16), _LONGEST_MARK, 2, loads, stages, choice.programs, choice.once)
        short = _tile(choice._replace(tokens=4, loads=4, stages=1), kind, vector, settings)
    else:
        choice = _for_mean_length(choice, kind, size, mean, settings)
    tile = _tile(choice, kind, vector, settings, short is not None)

    work = total * ceil_div(width, tile.packets) // tile.rows
    chunk = max(work // choice.programs, _shortest_chunk(kind, size, tile.warps) * settings.min_segment_chunk)
    if short:
        chunk = ceil_div(chunk, tile.mark) * tile.mark
    if kind not in _READ_TWICE:
        return tile, short, chunk if 2 * max_len > 3 * chunk else 0, 1
    if max_len <= 3 * chunk or work >= max_len * _ENOUGH_PROGRAMS:
        if kind in _SOFTMAXES and size not in _SMALL_PACKETS:  # for those it is slower
            tile = _tile(choice._replace(twice=True), kind, vector, settings, short is not None)
        return tile, short, 0, 1
    if kind in _SOFTMAXES and size == "wide" and not short:  # a chunk is too short to be worth a reduction across warps
        warps = 1 if 2 * max_len > total else max(tile.warps // 2, 1)
        tile = _tile(choice._replace(warps=warps), kind, vector, settings)
    return tile, short, chunk, 2
