"""The rows of a layout as dense views of its values."""

from collections.abc import Sequence

import torch

from jagged._structure import offsets_cache
from jagged._structure.layout import Layout


def dense_rows(values: torch.Tensor, layout: Layout, which: Sequence[int]) -> list[torch.Tensor]:
    """These rows, counted in memory order, each with its ragged axes first in that order. Reads the first time."""
    if layout.is_nested:
        raise layout.refusal("taking a row as a dense tensor")
    starts = offsets_cache.host_copy(layout.starts)
    if which == range(layout.rows):  # one split has one node in the graph
        blocks = values.split_with_sizes(starts.diff().tolist()) if layout.rows else ()
    else:
        blocks = tuple(values[slice(*starts[row : row + 2].tolist())] for row in which)
    if len(layout.ragged) == 1:
        return list(blocks)
    lengths = torch.stack([offsets_cache.host_copy(axis.offsets).diff() for axis in layout.ragged], 1)
    return [block.unflatten(0, sizes) for block, sizes in zip(blocks, lengths[list(which)].tolist(), strict=True)]


def without_batch(row: torch.Tensor, layout: Layout) -> torch.Tensor:
    """One of `dense_rows` with its axes in logical order, for a layout with no merged axes."""
    places = [dim - sum(batch < dim for batch in layout.batch_dims) for dim in layout.ragged_dims]
    return row if places == [0] else row.movedim(list(range(len(places))), places)
