"""Reshapes that change a ragged axis: split it into patches, or merge it with features or with another one."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops import levels as level_ops
from jagged._ops.rearrange import AsRows
from jagged._structure import levels, offsets_cache
from jagged._structure.factors import FEATURE, Factor, factors_of, with_factors
from jagged._structure.layout import Layout, Ragged
from jagged._structure.size import resolve_sizes
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor

Reshaped = tuple[torch.Tensor, Layout]


class _Block(NamedTuple):
    """A ragged axis, and the sizes of the feature axes that adjoin it."""

    before: Sequence[int]
    bound: int
    after: Sequence[int]


def regroup_ragged(op: str, x: JaggedTensor, shape: Sequence[int], marks: tuple[int, ...]) -> Reshaped | None:
    """The result, if `shape` regroups one ragged axis and the feature axes that adjoin it, and keeps all else."""
    layout, old = x._layout, list(x.shape)
    for dim in layout.ragged_dims:
        start = 1 + max((axis for axis in layout.axes if axis < dim), default=-1)
        stop = min((axis for axis in layout.axes if axis > dim), default=len(old))
        end = stop + len(shape) - len(old)
        kept = [(axis, axis if axis < start else axis + end - stop) for axis in (*range(start), *range(stop, len(old)))]
        if end <= start or not all(shape[now] in (-1, old[before]) for before, now in kept):
            continue
        inside = [mark - start for mark in marks if start <= mark < end]
        is_elsewhere = any(shape[now] == -1 and before in layout.ragged_dims for before, now in kept)
        if len(inside) > 1 or (is_elsewhere and not inside):
            continue
        source = _Block(old[start:dim], old[dim], old[dim + 1 : stop])
        if (target := _block_in(source, shape[start:end], inside)) is not None:
            return _regrouped(op, x, dim, source, target)
    return None


def _block_in(source: _Block, sizes: Sequence[int], marks: Sequence[int]) -> _Block | None:
    """Which of `sizes` is the ragged axis must be plain to see: it came from one, or it is the -1."""
    before, after = math.prod(source.before), math.prod(source.after)
    elements = before * source.bound * after

    def reading(place: int) -> _Block | None:
        known = sizes if -1 not in sizes or sizes[place] == -1 else resolve_sizes(sizes, elements)
        if known is None or 0 in (outer := math.prod(known[:place]), inner := math.prod(known[place + 1 :])):
            return None
        # Features that cross the ragged axis would come from other positions, as in `view(B, C, T)` of `[B, T, C]`.
        stays = outer == before or inner == after or before == after == 1 or outer == inner == 1
        bound = elements // (outer * inner)
        return _Block(known[:place], bound, known[place + 1 :]) if stays and known[place] in (-1, bound) else None

    if marks:
        return reading(marks[0])
    if -1 in sizes and (found := reading(list(sizes).index(-1))) is not None:
        return found
    # With plain sizes alone, only whole feature axes can join the ragged one.
    for found in map(reading, range(len(sizes))):
        if (
            found is not None
            and _is_prefix(found.before, source.before)
            and _is_prefix(found.after[::-1], source.after[::-1])
        ):
            return found
    return None


def _is_prefix(sizes: Sequence[int], others: Sequence[int]) -> bool:
    return list(sizes) == list(others[: len(sizes)])


def _regrouped(op: str, x: JaggedTensor, dim: int, source: _Block, target: _Block) -> Reshaped:
    before, after, outer, inner = map(math.prod, (source.before, source.after, target.before, target.after))
    start, old = dim - len(source.before), levels.along(x._layout, dim)
    axis = _scaled(op, old.ragged[-1], before * after, outer * inner, target.bound)
    new = levels.with_ragged(op, old, (*old.ragged[:-1], axis), old.ragged_dims)
    values = level_ops.spread(unwrap(x), x._layout, old)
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
        return offsets_cache.derive(scale, [axis.offsets], torch.int32 if is_narrow else torch.int64)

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
