"""Reshapes that change a ragged axis: split it into patches, or merge it with features or with another one."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops import levels as level_ops
from jagged._ops.rearrange import AsRows
from jagged._rules.shape.reshape_plan import Marks
from jagged._structure import levels, offsets_cache
from jagged._structure.factors import FEATURE, Factor, factors_of, with_factors
from jagged._structure.layout import Layout, Ragged
from jagged._structure.size import resolve_sizes
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, wrap

Reshaped = tuple[torch.Tensor, Layout]


class _Block(NamedTuple):
    """A ragged axis, and the sizes of the feature axes that adjoin it."""

    before: Sequence[int]
    bound: int
    after: Sequence[int]


class Change(NamedTuple):
    """The ragged axis at `dim` and the features that adjoin it give way to `target`, which is at `place`."""

    dim: int
    source: _Block
    target: _Block
    place: int


def plan_change(x: JaggedTensor, shape: Sequence[int], marks: Marks) -> Change | None:
    """The change that gives one ragged axis its size in `shape`. It counts the factors of merged axes as axes."""
    layout = x._layout.unmerged(x._values.dim() - 1)
    old, dims = layout.shape(x._values.shape[1:]), sorted(layout.ragged_dims)
    if len(marks) < len(dims) and -1 in shape:
        marks = tuple(sorted({*marks, list(shape).index(-1)}))
    if len(marks) > len(dims):
        return None
    unknown = [place for place, size in enumerate(shape) if size == -1 and place not in marks]
    if unknown and (shape := resolve_sizes(shape, math.prod(old)) or []) == []:
        return None
    # With plain sizes alone, only whole feature axes can join the ragged one.
    for dim, place in zip(dims, marks, strict=True) if len(marks) == len(dims) else _guesses(dims, shape, marks):
        start = 1 + max((axis for axis in layout.axes if axis < dim), default=-1)
        stop = min((axis for axis in layout.axes if axis > dim), default=len(old))
        outer, inner = _beyond(shape[:place], old[:start]), _beyond(shape[:place:-1], old[: stop - 1 : -1])
        if outer is None or inner is None:
            continue
        source = _Block(old[start:dim], old[dim], old[dim + 1 : stop])
        before, after = math.prod(source.before), math.prod(source.after)
        # Features that cross the ragged axis would come from other positions, as in `view(B, C, T)` of `[B, T, C]`.
        stays = (outer == before) != (inner == after) or (before * after == 1) != (outer * inner == 1)
        is_whole = place in marks or (_is_prefix(outer, source.before) and _is_prefix(inner, source.after[::-1]))
        bound = before * source.bound * after // (outer * inner)
        if stays and is_whole and shape[place] in (-1, bound):
            return Change(dim, source, _Block([outer], bound, [inner]), place)
    return None


def _guesses(dims: Sequence[int], shape: Sequence[int], marks: Marks) -> list[tuple[int, int]]:
    return [(dim, place) for dim in dims for place in range(len(shape)) if not marks or place in marks]


def _beyond(sizes: Sequence[int], kept: Sequence[int]) -> int | None:
    """By what factor `sizes` exceed the axes that are `kept`."""
    if -1 in sizes:  # another ragged axis
        return None
    size, least = math.prod(sizes), math.prod(kept)
    if least == 0:  # products say nothing, so those axes must stand as they are
        size, least = math.prod(sizes[len(kept) :]) * (list(sizes[: len(kept)]) == list(kept)), 1
    return size // least if size != 0 and size % least == 0 else None


def _is_prefix(size: int, sizes: Sequence[int]) -> bool:
    return any(size == math.prod(sizes[:count]) for count in range(len(sizes) + 1))


def changed(op: str, x: JaggedTensor, change: Change) -> Reshaped:
    """`x` after the change, with one feature axis on either side of that ragged axis, and no merged axes."""
    (dim, source, target, _), layout = change, x._layout.unmerged(x._values.dim() - 1)
    before, after, outer, inner = map(math.prod, (source.before, source.after, target.before, target.after))
    start, old = dim - len(source.before), levels.along(layout, dim)
    axis = _scaled(op, old.ragged[-1], before * after, outer * inner, target.bound)
    new = levels.with_ragged(op, old, (*old.ragged[:-1], axis), old.ragged_dims)
    values = level_ops.spread(unwrap(x), layout, old)
    first = 1 + len(old.features(range(start)))
    lead, trail = (
        math.prod(values.shape[1:first]),
        math.prod(values.shape[first + len(source.before) + len(source.after) :]),
    )
    axes = factors_of(old, values.shape[1:])
    values = values.reshape(values.size(0), lead, before, after, trail)
    if outer == before:
        values = _regroup_after(values, inner)
    else:  # by way of rows that lie in their logical order
        values = AsRows(op, _behind_features(old), (values := values.transpose(1, 2)).shape, [1]).forward(values)
        values = _regroup_after(values.unsqueeze(2), inner).squeeze(2)
        shape = [values.size(0) // outer, outer, *values.shape[1:]]
        dynamo_private.assume_equal(shape[0] * outer, values.size(0))
        values = AsRows(op, _behind_features(new), shape, [1]).backward(values).transpose(1, 2)
    features = [[[Factor(FEATURE, size)] for size in sizes] for sizes in (target.before, target.after)]
    axes[start : dim + 1 + len(source.after)] = [*features[0], axes[dim], *features[1]]
    layout, sizes = with_factors(new, axes)
    return values.reshape(values.size(0), *sizes), layout


def _behind_features(layout: Layout) -> Layout:
    """The innermost ragged axis as sequences `[rows, features, j, ...]`."""
    return levels.segments(layout, 1, (0, 2))


def _regroup_after(values: torch.Tensor, size: int) -> torch.Tensor:
    """Values `[count, lead, before, after, trail]` with `size` in the place of `after`, and a count to match."""
    count, lead, before, after, trail = values.shape
    common = after if size % after == 0 else size if after % size == 0 else math.gcd(after, size)
    old, new = after // common, size // common
    dynamo_private.assume_equal(count * old // new * new, count * old)
    values = values.reshape(count, lead, before, old, common, trail).movedim(3, 1)
    values = values.reshape(count * old // new, new, lead, before, common, trail).movedim(1, 3)
    return values.reshape(count * old // new, lead, before, size, trail)


def _scaled(op: str, axis: Ragged, times: int, parts: int, bound: int) -> Ragged:
    """The axis whose lengths are those of `axis` times `times / parts`, which must be whole."""
    if times == parts:
        return axis

    def build() -> torch.Tensor:
        if times % parts:
            _require_multiples(op, axis.offsets, times, parts)
        scale = functools.partial(_scale, times, parts)
        is_narrow = parts >= times and axis.offsets.dtype is torch.int32
        scaled = offsets_cache.derive(scale, [axis.offsets], torch.int32 if is_narrow else torch.int64)
        offsets_cache.known(scaled).counts_chunks = bool(times % parts)
        return scaled

    dynamo_private.fix_if_tiny(bound)
    return Ragged(
        offsets_cache.cached(axis.offsets, ("scaled", str(times), str(parts)), build), bound, None, axis.parent
    )


def _scale(times: int, parts: int, parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return (parents[0].long() * times // parts).to(dtype)


def _require_multiples(op: str, offsets: torch.Tensor, times: int, parts: int) -> None:
    """Reads the device the first time."""
    if not offsets_cache.is_readable(offsets):
        torch_private.assert_on_device(
            (offsets.long() * times % parts == 0).all(), f"{op}: a row's length does not divide"
        )
    elif (rest := (lengths := offsets_cache.host_copy(offsets).diff()) * times % parts).any():
        row, size = int(rest.nonzero()[0]), parts // math.gcd(times, parts)
        raise ValueError(
            f"{op}: row {row} has length {int(lengths[row])}, but this shape needs a multiple of {size} in every row; "
            "pad or cut the rows first"
        )


def merge_ragged(x: JaggedTensor) -> Reshaped | None:
    """`x` with one ragged axis in the place of its several, if those are neighbours."""
    layout, dims = x._layout, sorted(x._layout.ragged_dims)
    if len(dims) == 1 or dims != list(range(dims[0], dims[-1] + 1)):
        return None
    ordered = levels.in_order(layout, dims)
    merged = ordered.replace(ragged=levels.segments(ordered, len(dims)).ragged, axes=(*layout.batch_dims, dims[0]))
    return level_ops.spread(unwrap(x), layout, ordered), merged.removing(dims[1:])


def recut(op: str, x: JaggedTensor, axes: Sequence[Ragged]) -> JaggedTensor:
    """The inverse of `merge_ragged`: `x` with these ragged axes in the place of its one, which is their product."""
    (dim,), old = x._layout.ragged_dims, x._layout
    layout = levels.with_ragged(op, old.inserting(dim + 1, len(axes) - 1), axes, range(dim, dim + len(axes)))
    offsets_cache.require_equal(old.starts, layout.starts, op)
    return wrap(unwrap(x), layout)
