"""The tiles of attention and of matrix products, chosen by rule from sizes that the host knows."""

import torch

from jagged_kernels import tuning
from jagged_kernels.tuning import Tile


def attention_tiles(
    q: torch.Tensor, width: int, queries: int, keys: int, bias_axes: tuple[bool, bool]
) -> tuple[Tile, Tile, Tile]:
    if tuning.active.attention_tiles:
        return tuning.active.attention_tiles
    tile = Tile(64, 0, 64, 4, 2) if q.itemsize == 2 and width <= 128 else Tile(32, 0, 16, 4, 1)
    return tile, tile, tile


def product_tile(a: torch.Tensor, lines: int, depth: int, columns: int) -> Tile:
    if tuning.active.product_tile:
        return tuning.active.product_tile
    return Tile(64, 64, 32, 4, 3) if a.itemsize == 2 else Tile(32, 32, 16, 4, 2)
