"""The tile and the length of a piece for each kernel that works along rows, by rule. Swept on an H100 80GB."""

import dataclasses
import functools
from typing import NamedTuple

from jagged_kernels.tuning import Tuning, ceil_div, power_of_two


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of every launch
class SpanTile:
    """What a program takes at one step. `span_tile` makes each one once."""

    rows: int
    tokens: int
    packets: int
    vector: int  # elements in a packet
    warps: int
    stages: int  # of the pipeline that loads tiles ahead
    fan_in: int  # children of a node in the tree of partial results
    depth: int  # tokens of one row that a thread holds

    @property
    def lanes(self) -> int:
        return power_of_two(self.vector, 16)


span_tile = functools.cache(SpanTile)


class _Choice(NamedTuple):
    packets: int  # at most
    warps: int
    loads: int  # for each thread and step
    stages: int
    programs: int  # about how many the pieces should make


# For packets of 16 bytes, of 8, and of fewer. Only the widest gain from a pipeline. A scan across warps would pass
# through shared memory. A softmax likes few, large programs, whose rows stay in cache for the second read.
_CHOICES = {
    "reduce": (_Choice(8, 1, 4, 3, 3200), _Choice(32, 4, 8, 1, 2000), _Choice(32, 2, 8, 1, 2000)),
    "gradient": (_Choice(16, 2, 4, 3, 2400), _Choice(32, 4, 8, 1, 2000), _Choice(32, 2, 4, 1, 4000)),
    "softmax": (_Choice(8, 2, 4, 3, 2000), _Choice(32, 4, 8, 1, 2000), _Choice(32, 1, 8, 1, 2000)),
    "softmax_bwd": (_Choice(8, 4, 4, 3, 1600), _Choice(32, 4, 8, 1, 2000), _Choice(32, 2, 4, 1, 2000)),
    "scan": (_Choice(8, 1, 4, 3, 3200), _Choice(32, 1, 4, 3, 3200), _Choice(32, 1, 8, 1, 3200)),
    "columns": (_Choice(16, 1, 4, 1, 8000), _Choice(32, 1, 8, 1, 8000), _Choice(32, 1, 16, 1, 8000)),
}
_READ_TWICE = ("softmax", "softmax_bwd", "scan")  # if their row is cut
_SHORT_ROW, _LONG_ROW = 10, 1024  # mean lengths; few classes, since each is a compilation
_RESIDENT_GIANTS = 264  # programs of 32 warps that fill the chip


def choose_spans(
    kind: str, rows: int, total: int, max_len: int, width: int, vector: int, itemsize: int, settings: Tuning
) -> tuple[SpanTile, int]:
    """The tile, and the length of a piece or else 0 to leave every row whole. `width` counts packets."""
    packet_bytes = vector * itemsize
    limit, warps, loads, stages, programs = _CHOICES[kind][0 if packet_bytes >= 16 else 1 if packet_bytes >= 8 else 2]
    packets = power_of_two(width, limit)
    tiles = ceil_div(width, packets)
    if vector & (vector - 1):  # each element is a load of its own
        warps, loads, stages = 2, 2 if kind != "columns" else 8, 1

    is_even = max_len * _RESIDENT_GIANTS <= total * tiles
    if kind == "softmax_bwd" and packet_bytes == 16 and packets == 8 and total >= rows * _LONG_ROW and is_even:
        return span_tile(1, 512, packets, vector, 32, 1, settings.fan_in, 4), 0

    if total < rows * _SHORT_ROW and kind != "columns":
        most, warps, loads, stages = 4, 2, min(loads, 4 if packet_bytes < 8 else 2), 1
    else:
        most = 64 if packets == 8 and warps == 4 else 32
        if packet_bytes >= 8:  # narrower tiles take fewer threads, or else several rows
            loads = max(min(loads, most * packets // 32), 2)
            warps = max(min(warps, most * packets // (32 * loads)), 1)
    capacity = 32 * warps * loads // packets
    tokens = min(capacity, most, settings.max_span_tokens)
    block_rows = capacity // tokens
    # A scan passes a value between threads for each one that they hold, unless they hold a whole tile of one row.
    depth = 1 if kind == "scan" and loads < tokens and block_rows > 1 else min(loads, tokens)
    tile = span_tile(block_rows, tokens, packets, vector, warps, stages, max(settings.fan_in, tokens // 2), depth)

    shortest = settings.min_piece * (1 if kind == "columns" else 8 if packet_bytes < 8 else 4 if warps > 1 else 2)
    piece = max(total * tiles // (programs * block_rows), shortest)
    return tile, piece if max_len > piece * (2 if kind in _READ_TWICE else 1.5) else 0
