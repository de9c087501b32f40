"""Launch settings, chosen by rule from sizes that the host knows. Swept on an H100 80GB and an H200.

Here and in every plan a warp is 32 threads. `Device.num_warps` converts that for a card whose warps have 64.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple


class Tile(NamedTuple):
    """The lines and columns of the result that one program of a matrix kernel computes, and its summing loop."""

    lines: int
    columns: int  # 0 in attention, where a program takes a whole head
    step: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that more programs share a multiprocessor
    split: bool = False  # attention's steps that need no mask get a loop of their own

    def leaner(self) -> "Tile | None":
        """The same lines and columns in less shared memory."""
        if self.stages > 2 or (self.stages == 2 and self.step == 16):
            return self._replace(stages=self.stages - 1)
        return self._replace(step=self.step // 2) if self.step > 16 else None

    def shorter(self) -> "Tile | None":
        """Half the lines, which needs another grid."""
        return self._replace(lines=self.lines // 2) if self.lines > 16 else None


class SamplerTile(NamedTuple):
    """The size of the one program that finishes a long row for a sampler."""

    groups: int  # the most that the row is cut into
    warps: int
    step: int  # entries that each thread holds at a time


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of cached plans
class Tuning:
    """Tile sizes are in packets, the up to 16 bytes that a thread moves at once."""

    narrow_index_limit: int = 1 << 30  # half of int32's range, which leaves room for sums of indices
    warps: int = 4
    tile_warps: int = 2  # for the kernels that tile the tokens
    tile_bytes: int = 4096
    tile_packets: int = 512
    search_token_bytes: int = 16  # tokens this small find their row in the offsets rather than read it
    dense_tile_packets: int = 256
    run_tile_packets: int = 256
    inverse_tile: int = 1024
    square_tile: int = 1024
    whole_token_lanes: int = 7  # a token of up to this many elements, if no wide packet divides it, is one packet
    interleaved_row_bytes: int = 4 << 20  # rows this long on average would push a shared table out of the cache
    short_row: int = 10  # a mean length below which most rows would leave a tile along rows idle
    min_segment_chunk: int = 64  # tokens in a chunk of `segmented/segments.py`
    max_segment_tile_tokens: int = 1024
    fan_in: int = 16
    sort_blocks: tuple[int, int] = (16, 4096)  # the fewest and the most keys that one network sorts
    sort_depth: int = 16  # of those, how many a thread holds
    column_sum_width: int = 32
    table_rows: int = 32  # a group of rows that sums a table's gradient has a multiple of this
    table_padding: int = 64  # if padding would multiply the tokens by more, the rows are sorted for those sums
    table_lead: int = 32  # narrow tokens are fetched into the cache this many groups ahead
    table_scratch: int = 4 << 20  # bytes for those sums; more if that is under 8 for each token
    square_sum_warps: int = 2
    square_sum_rows: int = 16
    square_sum_width: int = 64
    square_sum_scratch: int = 1 << 22  # elements; more if the input is over 16 times as large
    min_chunk_tokens: int = 512  # a product that sums over a row cuts it no finer
    narrow_product_tokens: int = 256
    long_keys: int = 512  # rows with so many keys and few queries are divided among programs
    hopper_row: int = 512  # rows with so many queries and keys go to the kernels of `attention/hopper/`
    hopper_work: int = 1 << 36  # if pairs times features reach this: their launch takes the host longer
    summed_mask: int = 128  # a mask is summed up if the bounds of both sides reach this
    summed_work: int = 1 << 30  # and pairs times features this; below it the host loses more than the device gains
    mask_strip: int = 2  # blocks for one program of that summary
    mask_registers: int = 128  # or the rare mixed block would leave room for too few programs to keep memory busy
    mask_chunk: int = 128  # blocks that one step of the scan for a mask's runs takes
    merge_tile: Tile = Tile(1, 0, 16, 1, 1)  # noqa: RUF009  (for every 16 lines of a decoding tile)
    large_tile: Tile = Tile(128, 256, 64, 8, 4)  # noqa: RUF009  (it is immutable)
    sampler_group: int = 32  # the fewest entries in a group: one cache line, in float32
    sampler_chunk: int = 2048  # entries for one program of a kernel that shares rows among programs
    # For rows of which no group is skipped, few are live, or many.
    sampler_tiles: tuple[SamplerTile, SamplerTile, SamplerTile] = (
        SamplerTile(512, 4, 16),
        SamplerTile(2048, 4, 32),
        SamplerTile(4096, 16, 16),
    )
    # In the place of the rules in `matmul/tiles.py`.
    product_tile: Tile | None = None
    attention_tiles: tuple[Tile, Tile, Tile] | None = None  # forward, queries' gradient, keys' gradient
    decode_tile: tuple[Tile, int] | None = None  # and its programs for each multiprocessor

    def packets(self, packet_bytes: int) -> int:
        """How many packets one program of a token-driven kernel moves."""
        return min(self.tile_bytes // packet_bytes, self.tile_packets)

    def paired_packets(self, packet_bytes: int) -> int:
        """The same for a kernel that holds packets of two operands at once."""
        return self.packets(2 * packet_bytes)


active = Tuning()


@contextlib.contextmanager
def forced(**settings: Any) -> Iterator[None]:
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
