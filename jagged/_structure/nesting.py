"""Put rows into rows, take the levels apart again, and pick rows of any structure. No value moves."""

import math
from collections.abc import Sequence

import torch

from jagged._structure import levels, offsets_cache
from jagged._structure.layout import Layout, Ragged, sequences


def nested(outer: Layout, inner: Layout, count: int) -> Layout:
    """Rows of rows: each item of the sequences `outer` is a row of `inner`, which has `count` values. Reads nothing.

    The axes of both already stand where they do in the result, in which the batch axis of `inner` is the outer level.
    """
    totals = [count] if len(inner.ragged) == 1 else [axis.total for axis in inner.ragged]
    ragged = (
        levels.counted_axis(outer.ragged[0], inner.rows),
        *(
            levels.counted_axis(axis, total)._replace(parent=0 if axis.parent is None else axis.parent + 1)  # type: ignore[arg-type]
            for axis, total in zip(inner.ragged, totals, strict=True)
        ),
    )
    starts = offsets_cache.derive(_starts, [outer.offsets, inner.starts], torch.int64)
    return Layout(outer.rows, ragged, (*outer.axes, *inner.ragged_dims), starts=starts, count=count)


def _starts(offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return offsets[1][offsets[0]].to(dtype)


def inner(layout: Layout) -> Layout:
    """The inner rows of rows of rows as a batch, along what was the outermost level. No axis changes its position."""
    ragged = tuple(axis._replace(parent=axis.parent - 1 if axis.parent else None) for axis in layout.ragged[1:])
    rows = levels.count_at(layout, 0)
    if len(ragged) == 1:
        return Layout(rows, (Ragged(*ragged[0][:2]),), layout.ragged_dims)
    starts = levels.offsets_of(layout, 1, len(ragged))
    return Layout(rows, ragged, layout.ragged_dims, starts=starts, count=layout.count)


def outer(layout: Layout, count: int = 1) -> Layout:
    """The batch with only its `count` outermost ragged axes. No axis changes its position."""
    axes = (*layout.batch_dims, *layout.ragged_dims[:count])
    if count == 1:
        return layout.replace(ragged=(Ragged(*layout.ragged[0][:2]),), axes=axes, count=0)
    starts, total = levels.offsets_of(layout, 0, count - 1), levels.count_at(layout, count - 1)
    return layout.replace(ragged=layout.ragged[:count], axes=axes, starts=starts, count=total)


def as_outer(level: Layout, count: int, above: Layout | None) -> Layout:
    """The sequences `level`, which have `count` items, in the form that `Layout.within` takes."""
    own = sequences(level.offsets, level.rows, level.max_len).within(above)
    own.blank = level.offsets.new_empty((level.max_len, count, 0))
    return own


def with_levels_merged(layout: Layout, start: int, end: int) -> Layout | None:
    """Rows of rows with the axes from `start` to `end` as one, if those are successive levels, or the batch and some.

    None otherwise, and if no ragged axis would be left.
    """
    count, depth = end - start, len(layout.outer_dims) + 1
    # An innermost axis can join its level only if it is alone: the lines of an image need their common width.
    chain = layout.axes[: depth + (depth == len(layout.ragged))]
    if layout.groups or layout.merged or start not in chain:
        return None
    first = chain.index(start)
    if chain[first : first + count + 1] != tuple(range(start, end + 1)) or count == len(layout.ragged):
        return None
    parts = [layout]  # each level as the batch of the next
    while parts[-1].is_nested:
        parts.append(inner(parts[-1]))
    last = first + count
    if first == 0:
        above = layout.outer
        for part in parts[:last]:
            above = as_outer(outer(part), levels.count_at(part, 0), above)
        return parts[last].removing(range(start, end)).within(above)
    offsets, bound = levels.offsets_of(layout, first - 1, last - 1), math.prod(layout.bounds[first - 1 : last])
    result = sequences(offsets, parts[first - 1].rows, bound, (chain[first - 1], end))
    result = nested(result, parts[last], layout.count) if last < len(parts) else result
    for part in reversed(parts[: first - 1]):
        result = nested(outer(part), result, layout.count)
    return result.removing(range(start, end))


def picked(op: str, layouts: Sequence[Layout], numbers: torch.Tensor) -> Layout:
    """The rows with these `numbers [K]`, which are on the host and count through layouts of one structure."""
    first, items, ragged = layouts[0], [numbers], []  # the chosen rows, and then their items at each outer level
    for axes in zip(*(layout.ragged for layout in layouts), strict=True):
        old, parent = joined_offsets([axis.offsets for axis in axes]), axes[0].parent
        chosen = items[0 if parent is None else parent + 1]
        lengths = old[chosen + 1] - old[chosen]
        new = offsets_cache.running_sums(lengths)
        if len(items) <= len(first.outer_dims):
            items.append((old[chosen] - new[:-1]).repeat_interleave(lengths) + torch.arange(int(new[-1]), device="cpu"))
        offsets = offsets_cache.from_host(new, first.starts.device)
        ragged.append(Ragged(offsets, max(axis.bound for axis in axes), parent=parent))
    return levels.with_ragged(op, first.replace(rows=len(numbers)), ragged, first.ragged_dims)


def joined_offsets(offsets: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the host, the offsets of all these rows end to end."""
    hosts = list(map(offsets_cache.host_copy, offsets))
    return hosts[0] if len(hosts) == 1 else offsets_cache.running_sums(torch.cat([host.diff() for host in hosts]))
