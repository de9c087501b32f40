"""Layouts with several ragged axes, and their views as one level, on which the kernels for sequences run.

Level k has an item for each position along the first k + 1 ragged axes. Whether axes lie side by side or are nested,
each level then has offsets of its own, which divide it among the items of the level before.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, export_private, torch_private
from jagged._base.checks import require_same_device
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout, Ragged, sequences
from jagged_kernels.common.tokens import rows_of


def with_ragged(op: str, layout: Layout, ragged: Sequence[Ragged], dims: Sequence[int]) -> Layout:
    """The batch of `layout` around these ragged axes, which stand at `dims`.

    The number of values of several depends on the lengths. So this reads their offsets the first time, and cannot be
    captured. A compiled graph has that number as a size that depends on data.
    """
    axes = (*layout.batch_dims, *dims)
    if len(ragged) == 1:
        return layout.replace(ragged=(Ragged(*ragged[0][:2]),), axes=axes, count=0)
    require_same_device(op, [axis.offsets for axis in ragged])
    for axis in ragged:
        if axis.parent is None and (rows := axis.offsets.size(0) - 1) != layout.rows:
            raise ValueError(f"{op}: the left has {layout.rows} rows and the right {rows}; both need the same")
    if any(not torch_private.is_traced(axis.offsets) and torch_private.is_capturing(axis.offsets) for axis in ragged):
        raise NotImplementedError(
            f"{op} cannot give a JaggedTensor two ragged axes inside a captured graph, as the number of its values "
            "depends on data; call it outside"
        )
    ragged = tuple(map(_checked, ragged))
    starts, count = _counted(ragged)
    return layout.replace(ragged=ragged, axes=axes, starts=starts, count=count)


def crossing(op: str, layouts: Sequence[Layout], axes: Sequence[int] | None = None) -> Layout:
    """The layout in which each value of a row meets each value of that row in the other layouts of sequences."""
    batch, *dims = axes or range(len(layouts) + 1)
    return with_ragged(op, layouts[0].moved(batch, dims[0]), [layout.ragged[0] for layout in layouts], dims)


def _checked(axis: Ragged) -> Ragged:
    if torch_private.is_traced(axis.offsets):
        return counted_axis(axis, _traced_total(axis.offsets, axis.total))
    knowledge = offsets_cache.track(axis.offsets)
    total = offsets_cache.summarize(axis.offsets, "offsets", knowledge)[0]
    offsets_cache.check_rows(axis.offsets, total, axis.bound, "offsets", knowledge)
    return counted_axis(axis, total)


def counted_axis(axis: Ragged, total: int) -> Ragged:
    blank = offsets_cache.cached(axis.offsets, ("blank", str(total)), lambda: axis.offsets.new_empty((total, 0)))
    version = None if torch_private.is_traced(axis.offsets) else torch_private.version_of(axis.offsets)
    return axis._replace(total=total, version=version, blank=blank)


def _divide(
    ragged: Sequence[Ragged], counts: Sequence[int | None], offsets: Sequence[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    """The offsets of each level, from those of the axes on any device. With `counts` of the levels it reads nothing."""
    levels = [offsets[0].to(dtype)]
    for axis, own, count in zip(ragged[1:], offsets[1:], counts, strict=False):
        if beside := levels[0 if axis.parent is None else axis.parent + 1 :]:
            own = offsets_cache.running_sums(_repeated(own.diff(), _composed(beside), count))
        levels.append(own.to(dtype))
    return levels


def _repeated(lengths: torch.Tensor, offsets: torch.Tensor, count: int | None) -> torch.Tensor:
    """Each row's length, for each of its items."""
    if torch.compiler.is_exporting():  # the ONNX form of `repeat_interleave` takes rows times items
        return lengths.index_select(
            0, rows_of(offsets, dynamo_private.read_size(offsets[-1]) if count is None else count)
        )
    return lengths.repeat_interleave(offsets.diff(), output_size=count)


def _starts(ragged: Sequence[Ragged], offsets: Sequence[torch.Tensor]) -> torch.Tensor:
    """Where each row starts in the values, from the int64 offsets of the axes."""
    if all(axis.parent is None for axis in ragged):
        return offsets_cache.running_sums(functools.reduce(torch.mul, (own.diff() for own in offsets)))
    return _composed(_divide(ragged, [None] * len(ragged), offsets, torch.int64))


def _composed(levels: Sequence[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(lambda outer, inner: inner[outer], levels)


class _Counted(NamedTuple):
    starts: torch.Tensor
    total: int
    stamp: tuple[int, ...]
    watchers: list[Any]


# An entry goes with the first of its offsets to die: fixed queries may meet new keys at every step.
_counts: dict[tuple[Any, ...], _Counted] = {}


@torch.library.custom_op("jagged_structure::count_values", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _count_values(offsets: Sequence[torch.Tensor]) -> torch.Tensor:
    """An empty `[count, 0]`, for ragged axes that lie side by side. Unlike `item()`, it can use the host's copies."""
    lengths = [offsets_cache.host_copy(own).diff() for own in offsets]
    return offsets[0].new_empty(int(functools.reduce(torch.mul, lengths).sum()), 0)


_count_values.register_fake(lambda offsets: offsets[0].new_empty(dynamo_private.new_size(offsets[0]), 0))


def _traced_total(offsets: torch.Tensor, known: int | None = None, sides: Sequence[torch.Tensor] = ()) -> int:
    """The last of these offsets, as one size for the whole trace. They may be the starts of these `sides`."""
    if known is not None or torch.compiler.is_exporting():
        return export_private.end_of(offsets, known)
    return export_private.once(
        "end", [offsets], lambda: dynamo_private.hidden_size(_count_values(sides or [offsets]).size(0))
    )


def _counted(ragged: Sequence[Ragged]) -> tuple[torch.Tensor, int]:
    first, forget = ragged[0].offsets, _counts.pop
    if torch_private.is_traced(first):
        offsets, parents = [axis.offsets for axis in ragged], tuple(axis.parent for axis in ragged)
        starts = export_private.once(parents, offsets, lambda: _starts(ragged, [own.long() for own in offsets]))
        return starts, _traced_total(starts, None, offsets if all(parent is None for parent in parents) else ())
    key = torch_private.stream_of(first), *((id(axis.offsets), axis.parent) for axis in ragged)
    serials = tuple(offsets_cache.known(axis.offsets).serial for axis in ragged)
    entry = _counts.get(key)
    if entry is None or entry.stamp != serials:
        host = _starts(ragged, [offsets_cache.host_copy(axis.offsets) for axis in ragged])
        watchers = [weakref.ref(axis.offsets, lambda _: forget(key, None)) for axis in ragged]
        entry = _counts[key] = _Counted(offsets_cache.from_host(host, first.device), int(host[-1]), serials, watchers)
    return entry.starts, entry.total


def count_at(layout: Layout, level: int) -> int:
    """How many items a level of several has."""
    axis = layout.ragged[level]
    if level == len(layout.ragged) - 1:
        return layout.count
    if axis.total is not None and (level == 0 or axis.parent == level - 1):
        return axis.total
    return _counted(layout.ragged[: level + 1])[1]


def offsets_of(layout: Layout, first: int, last: int | None = None) -> torch.Tensor:
    """What divides the items of level `last`, by default `first`, among those of the level before `first`."""
    last, ragged = first if last is None else last, layout.ragged
    if first == last and (first == 0 or ragged[first].parent == first - 1):
        return ragged[first].offsets
    if (first, last) == (0, len(ragged) - 1):
        return layout.starts
    forms = [axis._replace(offsets=None) for axis in ragged[: last + 1]]  # type: ignore[arg-type]  # held for long
    counts = [count_at(layout, level) for level in range(last)]

    def combine(offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return _composed(_divide(forms, counts, offsets, dtype)[first:])

    def build() -> torch.Tensor:
        return offsets_cache.derive(combine, [axis.offsets for axis in ragged[: last + 1]], torch.int64)

    serials = [offsets_cache.known(axis.offsets).serial for axis in ragged[: last + 1]]
    return offsets_cache.cached(layout.starts, ("level", first, *serials), build)


def segments(layout: Layout, inner: int = 1, axes: tuple[int, ...] = STANDARD_AXES) -> Layout:
    """The same values as sequences, each of which covers the `inner` innermost ragged axes."""
    first = len(layout.ragged) - inner
    rows = count_at(layout, first - 1) if first else layout.rows
    bound = math.prod(layout.bounds[first + 1 :], start=layout.bounds[first])
    return sequences(offsets_of(layout, first, len(layout.ragged) - 1), rows, bound, axes)


def only(layout: Layout, dim: int, axes: tuple[int, ...] = STANDARD_AXES) -> Layout:
    """Sequences that have only the ragged axis at `dim`, with a row for each of its lengths."""
    axis = layout.axis_at(dim)
    return sequences(axis.offsets, layout.rows if axis.parent is None else axis.offsets.size(0) - 1, axis.bound, axes)


def in_order(layout: Layout, dims: Sequence[int]) -> Layout:
    """The same shape, stored with the ragged axes at `dims` in this order, outermost first."""
    if tuple(dims) == layout.ragged_dims:
        return layout
    if tuple(dims[: len(outer := layout.outer_dims)]) != outer:
        raise layout.refusal("this call", "along an outer level, or with an inner level in front of it")
    return layout.replace(ragged=tuple(map(layout.axis_at, dims)), axes=(*layout.batch_dims, *dims))


def along(layout: Layout, *dims: int) -> Layout:
    """The same shape, stored with these ragged axes innermost."""
    return in_order(layout, sorted(layout.ragged_dims, key=dims.__contains__))


def with_offsets(layout: Layout, copy: Callable[[torch.Tensor], torch.Tensor]) -> Layout:
    """The same layout on a `copy` of each of its offsets tensors."""
    tensors = {id(offsets): offsets for offsets in (layout.starts, *(axis.offsets for axis in layout.ragged))}
    copies = {key: copy(offsets) for key, offsets in tensors.items()}

    def copied(axis: Ragged) -> Ragged:
        axis = axis._replace(offsets=copies[id(axis.offsets)])
        return axis if axis.total is None else counted_axis(axis, axis.total)

    return layout.replace(ragged=tuple(map(copied, layout.ragged)), starts=copies[id(layout.starts)])
