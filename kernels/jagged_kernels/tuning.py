"""Launch settings, chosen by rule from sizes that the host knows. Measured on an H100 80GB HBM3."""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of cached plans
class Tuning:
    """Tile sizes are in packets, the up to 16 bytes that a thread moves at once."""

    narrow_index_limit: int = 1 << 30  # half of int32's range, which leaves room for sums of indices
    warps: int = 4
    tile_bytes: int = 4096
    tile_packets: int = 512
    search_width: int = 1  # tokens of this many packets or fewer look up their row rather than read it
    dense_tile_packets: int = 512
    run_tile_packets: int = 256
    inverse_tile: int = 1024
    square_tile: int = 1024
    row_sum_warps: int = 2
    row_sum_packets: int = 64
    row_sum_width: int = 16
    row_sum_depth: int = 32
    row_sum_stages: int = 4
    row_sum_pieces: int = 8192
    row_sum_min_piece: int = 128
    merge_fan_in: int = 32
    column_sum_warps: int = 2
    column_sum_rows: int = 2
    column_sum_width: int = 64
    column_sum_scratch: int = 1 << 21  # elements; more if the input is over 16 times as large

    def packets(self, packet_bytes: int) -> int:
        """How many packets one program of a token-driven kernel moves."""
        return min(self.tile_bytes // packet_bytes, self.tile_packets)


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
