"""Launch settings, chosen by rule from sizes that the host knows. Swept on an H100 80GB and an H200."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple


class RowSumTile(NamedTuple):
    rows: int
    tokens: int
    packets: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of cached plans
class Tuning:
    """Tile sizes are in packets, the up to 16 bytes that a thread moves at once."""

    narrow_index_limit: int = 1 << 30  # half of int32's range, which leaves room for sums of indices
    warps: int = 4
    tile_warps: int = 2  # for the kernels that tile the tokens
    tile_bytes: int = 4096
    tile_packets: int = 512
    search_token_bytes: int = 16  # tokens this small find their row in the offsets rather than read it
    dense_tile_packets: int = 512
    run_tile_packets: int = 256
    inverse_tile: int = 1024
    square_tile: int = 1024
    row_sum_pieces: int = 8192
    row_sum_min_piece: int = 128
    merge_fan_in: int = 32
    column_sum_warps: int = 2
    column_sum_rows: int = 2
    column_sum_width: int = 64
    column_sum_scratch: int = 1 << 22  # elements; more if the input is over 16 times as large

    def packets(self, packet_bytes: int) -> int:
        """How many packets one program of a token-driven kernel moves."""
        return min(self.tile_bytes // packet_bytes, self.tile_packets)

    def row_sum_tile(self, width: int, packet_bytes: int) -> RowSumTile:
        """Wide packets stream through a pipeline, one for each thread; narrow ones are loaded many at a time."""
        if packet_bytes < 8:
            packets = power_of_two(width, 32)
            tokens = min(256 // packets, 64)
            return RowSumTile(256 // (tokens * packets), tokens, packets, warps=1, stages=1)
        packets = power_of_two(width, 256 // packet_bytes)
        warps = 1 if packets <= 8 else 2
        return RowSumTile(1, 32 * warps // packets, packets, warps, stages=4 if packets == 16 else 5)


active = Tuning()


@contextlib.contextmanager
def forced(**settings: int) -> Iterator[None]:
    """Override settings, to sweep them or to reach every branch of a kernel with small data."""
    global active
    before, active = active, dataclasses.replace(active, **settings)
    try:
        yield
    finally:
        active = before


def power_of_two(at_least: int, limit: int) -> int:
    """The first power of two that reaches `at_least`, but no more than `limit`."""
    return min(1 << max(at_least - 1, 0).bit_length(), limit)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
