"""The tiles of attention and of matrix products, chosen by rule from sizes that the host knows. Swept on an H100."""

from jagged_kernels.common import tuning
from jagged_kernels.common.tuning import Tile, power_of_two
from jagged_kernels.runtime.devices import describe_device

_TINY_ROW, _SHORT_ROW, _LONG_ROW = 24, 256, 1024
_ROOMY = 200 << 10  # bytes of shared memory, which the tiles for long rows need


def _tile(lines: int, step: int, warps: int, stages: int, registers: int | None = None, split: bool = False) -> Tile:
    return Tile(lines, 0, step, warps, stages, registers, split)


# By the size of an element and the widest head: the tiles for short rows, and for long ones. Each entry has one for
# the forward kernel, the queries' gradient and the keys' gradient.
_ATTENTION = {
    (2, 64): (
        (_tile(64, 32, 4, 3),) * 3,
        (_tile(64, 64, 4, 3), _tile(64, 64, 4, 3), _tile(64, 64, 4, 3, split=True)),
    ),
    (2, 128): (
        (_tile(64, 64, 4, 3), _tile(64, 32, 4, 3), _tile(64, 32, 4, 3, split=True)),
        (_tile(128, 64, 8, 2, 128, True), _tile(128, 64, 8, 3, split=True), _tile(128, 64, 8, 3, split=True)),
    ),
    (2, 256): (
        (_tile(64, 16, 4, 3), _tile(64, 16, 4, 3), _tile(32, 32, 4, 3)),
        (_tile(128, 64, 8, 2), _tile(128, 32, 8, 3), _tile(128, 32, 8, 3, split=True)),
    ),
    (4, 64): ((_tile(32, 32, 2, 2), _tile(32, 32, 2, 2), _tile(32, 32, 4, 2)),) * 2,
    (4, 128): ((_tile(32, 16, 4, 2), _tile(32, 32, 4, 2), _tile(32, 32, 4, 2)),) * 2,
    (4, 256): ((_tile(16, 16, 4, 2),) * 3,) * 2,
    (8, 64): ((_tile(32, 16, 4, 2),) * 3,) * 2,
    (8, 128): ((_tile(16, 16, 4, 2),) * 3,) * 2,
    (8, 256): ((_tile(16, 16, 4, 1),) * 3,) * 2,
}


def typical_length(rows: int, total: int, longest: int) -> int:
    """About the length of the row that a token finds itself in: the mean, unless one row holds most tokens."""
    return max(total // rows, longest * longest // total)


def _tile_itemsize(device: int, itemsize: int) -> int:
    """The size of element to choose tiles for. Without tensor cores, large ones spill and take minutes to compile."""
    return itemsize if describe_device(device).has_tensor_cores else 8


def _for_tiny_rows(others: int) -> Tile:
    """For a side with a handful of tokens in a row, by how many it meets."""
    if others <= _TINY_ROW:
        return _tile(16, 16, 1, 2)
    return _tile(16, 32, 1, 3) if others < _SHORT_ROW else _tile(16, 64, 4, 3)


def attention_tiles(
    device: int, itemsize: int, width: int, queries: int, keys: int, has_extras: bool
) -> tuple[Tile, ...]:
    """For heads of this width, and rows that typically have this many queries and keys.

    The extras are a bias or dropout, for which a head of 128 leaves few registers.
    """
    itemsize, is_crowded = _tile_itemsize(device, itemsize), has_extras and width == 128
    is_long = min(queries, keys) >= _LONG_ROW and describe_device(device).shared_memory >= _ROOMY and not is_crowded
    forward, of_queries, of_keys = _ATTENTION[itemsize, max(width, 64)][is_long]
    if itemsize == 2 and width <= 128:
        if queries <= _TINY_ROW:
            forward = of_queries = _for_tiny_rows(keys)
        elif width == 128 and keys < _SHORT_ROW and not has_extras:
            forward = _tile(64, 32, 4, 3, 128)
        if keys <= _TINY_ROW:
            of_keys = _for_tiny_rows(queries)
    return forward, of_queries, of_keys


def banded_tiles(device: int, itemsize: int, width: int, usual: tuple[Tile, ...], adds: bool) -> tuple[Tile, ...]:
    """In the place of the `usual` tiles, under a window or a summed-up mask, whose edges waste more of a tall tile."""
    if _tile_itemsize(device, itemsize) != 2 or width != 128:
        return usual
    forward, *backward = _ATTENTION[2, 128][0] if usual[0].lines > 64 else usual
    return forward._replace(
        step=32
    ) if adds else forward, *backward  # a mask that adds has two loops, which would spill


def decode_tile(device: int, itemsize: int, width: int, lines: int, is_paged: bool) -> tuple[Tile, int]:
    """For rows with about so many queries for each key head; and how many programs a multiprocessor gets."""
    itemsize = _tile_itemsize(device, itemsize)
    step = min(max((16 << 10) // (width * itemsize), 16), 64)
    # A page's number takes stages of its own, ahead of its keys.
    return _tile(64 if lines > 16 and itemsize == 2 else 16, step, 4, 5 if is_paged else 3), 2


def is_large(lines: int, depth: int, columns: int) -> bool:
    """Whether a row's product is bound by arithmetic, and fills the largest tile."""
    tile = tuning.active.large_tile
    return lines >= tile.lines and columns >= tile.columns and depth >= 8 * tile.step


def product_tile(device: int, itemsize: int, has_pairs: bool, lines: int, depth: int, columns: int) -> Tile:
    """For typical sizes of a row's matrices. Pairs are not aligned, so each of their elements needs an address."""
    itemsize, registers = _tile_itemsize(device, itemsize), None
    if itemsize > 2 or has_pairs:
        limits = 64, 64 // itemsize, 64
    elif is_large(lines, depth, columns):
        return tuning.active.large_tile._replace(stages=3)
    elif max(lines, columns) <= 16:  # only the sum can be divided among warps
        step = max(power_of_two(depth, 128), 16)
        return Tile(16, 16, step, 4 if step == 128 else 1, 3)
    elif depth <= 128 and columns > 64:  # it ends before a deep pipeline fills, so programs must share a multiprocessor
        limits, registers = (64, 32, 128), 128
    else:
        limits = 128, 64, 128
    lines, step, columns = (max(power_of_two(*pair), 16) for pair in zip((lines, depth, columns), limits, strict=True))
    return Tile(lines, columns, step, max(min(lines * columns // 512, 4), 1), 3, registers)
