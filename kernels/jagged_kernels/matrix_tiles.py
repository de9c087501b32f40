"""The tiles of attention and of matrix products, chosen by rule from sizes that the host knows. Swept on an H100."""

import torch

from jagged_kernels import tuning
from jagged_kernels.launch import describe_device
from jagged_kernels.operands import Ragged
from jagged_kernels.tuning import Tile, power_of_two

_TINY_ROW, _LONG_ROW = 24, 1024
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
        (_tile(128, 64, 8, 2), _tile(128, 32, 8, 3), _tile(128, 32, 8, 3)),
    ),
    (4, 64): ((_tile(32, 32, 2, 2), _tile(32, 32, 2, 2), _tile(32, 32, 4, 2)),) * 2,
    (4, 128): ((_tile(32, 32, 4, 2),) * 3,) * 2,
    (4, 256): ((_tile(16, 16, 4, 2),) * 3,) * 2,
    (8, 64): ((_tile(32, 16, 4, 2),) * 3,) * 2,
    (8, 128): ((_tile(16, 16, 4, 2),) * 3,) * 2,
    (8, 256): ((_tile(16, 16, 4, 1),) * 3,) * 2,
}
_TINY, _FEW_AMONG_MANY = _tile(16, 16, 1, 2), _tile(16, 64, 4, 3)


def typical_length(axis: Ragged) -> int:
    """About the length of the row that a token finds itself in: the mean, unless one row holds most tokens."""
    longest = min(axis.max_len, axis.total)
    return max(axis.total // (axis.offsets.size(0) - 1), longest * longest // axis.total)


def attention_tiles(q: torch.Tensor, width: int, queries: int, keys: int, is_busy: bool) -> tuple[Tile, ...]:
    """For heads of this width, and rows that typically have this many queries and keys.

    A kernel is busy if it also has a bias or dropout, for which the largest tiles leave no registers.
    """
    if tuning.active.attention_tiles:
        return tuning.active.attention_tiles
    is_long = min(queries, keys) >= _LONG_ROW and describe_device(q.get_device()).shared_memory >= _ROOMY
    forward, of_queries, of_keys = _ATTENTION[q.itemsize, max(width, 64)][is_long and not (is_busy and width == 128)]
    if q.itemsize == 2 and width <= 128:
        small = _TINY if max(queries, keys) <= _TINY_ROW else _FEW_AMONG_MANY
        if queries <= _TINY_ROW:
            forward = of_queries = small
        if keys <= _TINY_ROW:
            of_keys = small
    return forward, of_queries, of_keys


def is_large(lines: int, depth: int, columns: int) -> bool:
    """Whether a row's product is bound by arithmetic, and fills the largest tile."""
    tile = tuning.active.large_tile
    return lines >= tile.lines and columns >= tile.columns and depth >= 8 * tile.step


def product_tile(itemsize: int, has_pairs: bool, lines: int, depth: int, columns: int) -> Tile:
    """For typical sizes of a row's matrices. Pairs are not aligned, so each of their elements needs an address."""
    if tuning.active.product_tile:
        return tuning.active.product_tile
    if itemsize == 2 and not has_pairs and is_large(lines, depth, columns):
        return tuning.active.large_tile._replace(stages=3)
    side, step = (128, 64) if itemsize == 2 and not has_pairs else (64, 64 // itemsize)
    lines, columns, step = (max(power_of_two(*pair), 16) for pair in ((lines, side), (columns, side), (depth, step)))
    return Tile(lines, columns, step, max(min(lines * columns // 512, 4), 1), 3)
