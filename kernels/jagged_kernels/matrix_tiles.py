"""The tiles of attention and of matrix products, chosen by rule from sizes that the host knows."""

import torch

from jagged_kernels import tuning
from jagged_kernels.operands import Ragged
from jagged_kernels.tuning import Tile


def typical_length(axis: Ragged) -> int:
    """About the length of the row that a token finds itself in: the mean, unless one row holds most tokens."""
    longest = min(axis.max_len, axis.total)
    return max(axis.total // (axis.offsets.size(0) - 1), longest * longest // axis.total)


def attention_tiles(
    q: torch.Tensor, width: int, queries: int, keys: int
) -> tuple[Tile, Tile, Tile]:
    if tuning.active.attention_tiles:
        return tuning.active.attention_tiles
    tile = Tile(64, 0, 64, 4, 2) if q.itemsize == 2 and width <= 128 else Tile(32, 0, 16, 4, 1)
    return tile, tile, tile


def product_tile(a: torch.Tensor, lines: int, depth: int, columns: int) -> Tile:
    if tuning.active.product_tile:
        return tuning.active.product_tile
    return Tile(64, 64, 32, 4, 3) if a.itemsize == 2 else Tile(32, 32, 16, 4, 2)
