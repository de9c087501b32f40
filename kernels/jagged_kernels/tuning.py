"""Launch settings, chosen by rule from sizes that the host knows. Swept on an H100 80GB and an H200."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of every launch
class SpanTile:
    """What a program of `jagged_kernels.spans` takes at a step. `span_tile` makes each one once."""

    rows: int
    tokens: int
    packets: int
    vector: int  # elements in a packet
    warps: int
    stages: int  # of the pipeline that loads tiles ahead
    fan_in: int  # children of a node in the tree of partial results
    depth: int = 1  # tokens that each thread takes
    stream: bool = False


span_tile = functools.cache(SpanTile)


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
    span_programs: int = 4096
    min_piece: int = 128
    max_span_tokens: int = 1024
    fan_in_tiles: int = 2
    column_sum_width: int = 32
    square_sum_warps: int = 2
    square_sum_rows: int = 16
    square_sum_width: int = 64
    square_sum_scratch: int = 1 << 22  # elements; more if the input is over 16 times as large

    def packets(self, packet_bytes: int) -> int:
        """How many packets one program of a token-driven kernel moves."""
        return min(self.tile_bytes // packet_bytes, self.tile_packets)

    def spans(
        self, kind: str, rows: int, total: int, max_len: int, features: int, vector: int, itemsize: int
    ) -> tuple[SpanTile, int]:
        """The tile, and the length of a piece, or 0 to leave rows whole."""
        width = features // vector
        if vector * itemsize < 8:
            packets = power_of_two(width, 32)
            tokens = min(256 // packets, 64, self.max_span_tokens)
            block_rows, warps, stages = 256 // (tokens * packets), 1, 1
        else:
            packets = power_of_two(width, 256 // (vector * itemsize))
            block_rows, warps, stages = 1, 1 if packets <= 8 else 2, 4
            tokens = min(64 * warps // packets, self.max_span_tokens)
        tile = span_tile(
            block_rows, tokens, packets, vector, warps, stages, max(tokens * self.fan_in_tiles, 2), min(tokens, 2)
        )
        piece = max(total * ceil_div(width, packets) // (self.span_programs * block_rows), self.min_piece)
        return tile, piece if max_len > piece else 0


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
