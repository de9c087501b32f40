"""The rows of a layout as views of its values."""

from collections.abc import Sequence

import torch

from jagged._structure import nesting, offsets_cache
from jagged._structure.layout import Layout


def _blocks(values: torch.Tensor, layout: Layout, which: Sequence[int]) -> Sequence[torch.Tensor]:
    starts = offsets_cache.host_copy(layout.starts)
    if which == range(layout.rows):  # one split has one node in the graph
        return values.split_with_sizes(starts.diff().tolist()) if layout.rows else ()
    return [values[slice(*starts[row : row + 2].tolist())] for row in which]


def dense_rows(values: torch.Tensor, layout: Layout, which: Sequence[int]) -> list[torch.Tensor]:
    """These rows, counted in memory order, each with its ragged axes first in that order. Reads the first time."""
    if layout.is_nested:
        raise layout.refusal("taking a row as a dense tensor")
    blocks = _blocks(values, layout, which)
    if len(layout.ragged) == 1:
        return list(blocks)
    lengths = torch.stack([offsets_cache.host_copy(axis.offsets).diff() for axis in layout.ragged], 1)
    return [block.unflatten(0, sizes) for block, sizes in zip(blocks, lengths[list(which)].tolist(), strict=True)]


def jagged_rows(values: torch.Tensor, layout: Layout, which: Sequence[int]) -> list[tuple[torch.Tensor, Layout]]:
    """For rows of rows with no merged axes: the values and the layout of these rows, each a batch of its inner rows."""
    inner, ends = nesting.inner(layout).removing(layout.batch_dims), offsets_cache.host_copy(layout.ragged[0].offsets)
    return [
        (block, nesting.picked("unbind", [inner], torch.arange(*ends[row : row + 2].tolist(), device="cpu")))
        for row, block in zip(which, _blocks(values, layout, which), strict=True)
    ]


def without_batch(row: torch.Tensor, layout: Layout) -> torch.Tensor:
    """One of `dense_rows` with its axes in logical order, for a layout with no merged axes."""
    places = [dim - sum(batch < dim for batch in layout.batch_dims) for dim in layout.ragged_dims]
    return row if places == [0] else row.movedim(list(range(len(places))), places)
