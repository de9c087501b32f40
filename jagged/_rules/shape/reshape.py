"""`view`, `reshape` and their kin: regroup the features, fold the rows into one axis, or lengthen them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._rules.generic.lengths import derived_layout
from jagged._rules.shape.views import aliases_of, feature_dim, front_rule, view_of, view_rule
from jagged._structure.layout import STANDARD_AXES, Layout, contiguous_strides, resolve_sizes
from jagged._tensor.autograd import direct_view, is_recorded, unwrap, viewable_values, wrap, wrap_alias
from jagged._tensor.dispatch import pass_through
from jagged._tensor.flattened import flatten_rows
from jagged._tensor.pairs_routing import implements_on_pairs, unsupported_on_pairs
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor


def regrouped(x: JaggedTensor, shape: Sequence[int]) -> tuple[Layout, Sequence[int]] | None:
    """The layout and feature sizes under which `shape` keeps the batch and ragged axes whole, if there are any."""
    layout, sizes = x._layout, (*x.shape, *shape)
    is_symbolic = torch.SymInt in map(type, sizes)
    found = (_regroup if is_symbolic else _cached_regroup)(layout.axes, len(sizes) - len(shape), sizes)
    return found and (layout.moved(*found[0]), found[1])


def _regroup(axes: tuple[int, ...], rank: int, sizes: Sequence[int]) -> tuple[tuple[int, ...], Sequence[int]] | None:
    """`sizes` are the old shape, of this rank, and then the new one.

    Plain integers cannot tell an axis of size 1 from its neighbours of size 1. Such an axis keeps its place
    counted from the left if it can, and else from the right. Two ragged axes move together if they can.
    """
    places, old, shape = sorted(axes), sizes[:rank], sizes[rank:]

    def between(sizes: Sequence[int], cuts: Sequence[int]) -> list[Sequence[int]]:
        return [sizes[start + 1 : stop] for start, stop in itertools.pairwise((-1, *cuts, len(sizes)))]

    groups, shift = [math.prod(sizes) for sizes in between(old, places)], len(shape) - rank
    preferred = [(*places[:kept], *(place + shift for place in places[kept:])) for kept in (len(axes), 1, 2, 0)]
    for new in (*preferred, *itertools.combinations(range(len(shape)), len(axes))):
        in_order = all(left < right for left, right in itertools.pairwise((-1, *new, len(shape))))
        if in_order and all(shape[now] in (-1, old[before]) for now, before in zip(new, places, strict=True)):
            parts = list(map(resolve_sizes, between(shape, new), groups))
            if all(part is not None for part in parts):
                features = tuple(size for part in parts for size in part or ())
                return tuple(new[places.index(axis)] for axis in axes), features
    return None


_cached_regroup = functools.lru_cache(maxsize=256, typed=True)(_regroup)  # the layers of a model ask the same


def has_unit_axis(x: JaggedTensor) -> bool:
    """Whether the batch or a ragged axis has size 1, and so could be mistaken for a neighbour."""
    return any(x.size(axis) == 1 for axis in x._layout.axes)


def reshape_features(x: JaggedTensor, axes: Sequence[int], features: Sequence[int], copy: bool) -> torch.Tensor:
    """Reshape with the batch and ragged axes in front, where neither it nor its derivative can mistake them."""
    front = tuple(range(len(axes)))
    moved = x.movedim(x._layout.axes, front)
    shape = *moved.shape[: len(axes)], *features
    return (moved.reshape(shape) if copy else moved.view(shape)).movedim(front, tuple(axes))


def _flattened(x: JaggedTensor, shape: Sequence[int], copy: bool) -> torch.Tensor | None:
    """The real values, if `shape` merges the batch and ragged axes into its first."""
    layout, (total, *features) = x._layout, x._values.shape
    if not shape or (sorted(layout.axes) != [0, 1] and len(shape) > 1):
        return None
    width, slots, rest = math.prod(features), layout.rows * layout.max_len, math.prod(shape[1:])
    sizes, entries = resolve_sizes(shape[1:], width), 1
    if sizes is None or shape[0] not in (-1, slots):
        if sorted(layout.axes) != [0, 1] or rest <= 0 or width % rest or shape[0] not in (-1, slots * width // rest):
            return None
        sizes, entries = list(shape[1:]), width // rest
    values = x.values()
    return flatten_rows(x, (values.reshape if copy else values.view)(total * entries, *sizes), entries)


def _require_one_reading(func: Any, x: JaggedTensor, shape: Sequence[int]) -> None:
    """At a bound of 1 the number of rows is also `B * T`, and flattening would drop the empty ones."""
    layout = x._layout
    if layout.max_len == 1 and shape[0] == layout.rows and x._values.size(0) != layout.rows:
        raise ValueError(
            f"{name_of(func)}: at a bound of 1, {shape[0]} in {list(shape)} could count the rows or all their values, "
            "and some rows are empty; write flatten(1) to keep the rows, or flatten(0, 1) for the values"
        )


def _lengthened(x: JaggedTensor, shape: Sequence[int], copy: bool) -> JaggedTensor | None:
    """Longer rows, if `shape` merges the first feature axes of `[B, j, *F]` into the ragged axis.

    Any other regrouping could as well mean that the ragged axis moves, as in `view(B, C, T)`.
    """
    layout, features = x._layout, x.shape[2:]
    for count in range(1, len(features) + 1) if layout.axes == STANDARD_AXES else ():
        times, kept = math.prod(features[:count]), features[count:]
        merged = layout.rows, layout.max_len * times, *kept
        if len(shape) == len(merged) and all(size in (-1, own) for size, own in zip(shape, merged, strict=True)):
            values, total = unwrap(x), x._values.size(0) * times
            rows = derived_layout(x, functools.partial(torch.mul, other=times), total, merged[1])
            longer = (values.reshape if copy else values.view)(total, *kept)
            return (
                aliases_of(x, [longer], rows)[0] if torch_private.share_storage(longer, values) else wrap(longer, rows)
            )
    return None


def _cannot_reshape(func: Any, x: JaggedTensor, shape: Sequence[int]) -> Exception:
    if resolve_sizes(shape, x.numel()) is None:
        return ValueError(f"{name_of(func)}: shape {list(shape)} is invalid for a tensor of shape {list(x.shape)}")
    return unsupported(func, f"from {list(x.shape)} to {list(shape)}, which mixes the batch or ragged axis with others")


@view_rule("view", "_unsafe_view", "_reshape_alias")
def view(func: Any, x: JaggedTensor, shape: Any, strides: Any = None) -> torch.Tensor:
    if isinstance(shape, torch.dtype):
        if shape.itemsize != x.itemsize:
            feature_dim(func, x, -1)
        return view_of(x, x._values.view(shape))
    if (reshaped := regrouped(x, shape)) is not None:
        layout, features = reshaped
        values = x._values.view(x._values.size(0), *features)
        shape = layout.arrange(layout.rows, layout.max_len, features)
        return view_of(x, values, layout, contiguous_strides(shape) if x.is_contiguous() else None)
    # No flattening here: a composite operator that asks for it goes on to count with the padded sizes.
    raise _cannot_reshape(func, x, shape)


def _view_directly(
    x: JaggedTensor, layout: Layout, features: Sequence[int], shape: Sequence[int]
) -> JaggedTensor | None:
    if (values := viewable_values(x)) is None:
        return None
    try:
        return direct_view(values.view(values.size(0), *features), layout, x, torch.Tensor.view, *shape)
    except RuntimeError:  # the strides allow no view, or there are no elements to infer a size from
        return None


def given_shape(func: Any, *arguments: Any) -> list[Any]:
    """The sizes that `view` or `reshape` was given, or else its one dtype."""
    shape = one_list(*arguments)
    if shape.count(-1) > 1:
        raise ValueError(f"{name_of(func)}: only one size can be -1, but the shape is {shape}")
    return shape


@front_rule("view", "reshape")
def reshape(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """Flattening is taken here, since its result is shorter than the built-in derivative expects."""
    shape = given_shape(func, *listed, *named.values())
    if shape and isinstance(shape[0], torch.dtype):
        return torch.ops.aten.view.dtype(x, *shape)
    reshaped, copy = regrouped(x, shape), name_of(func) == "reshape"
    may_fold = reshaped is None or (shape[0] == -1 and len(shape) < x.dim())
    if may_fold and (flattened := _flattened(x, shape, copy)) is not None:
        _require_one_reading(func, x, shape)
        return flattened
    if reshaped is None:
        if (lengthened := _lengthened(x, shape, copy)) is not None:
            return lengthened
        raise _cannot_reshape(func, x, shape)
    layout, features = reshaped
    if (direct := _view_directly(x, layout, features, shape)) is not None:
        return direct
    shape = layout.arrange(layout.rows, layout.max_len, features)
    if x._layout.axes != STANDARD_AXES and is_recorded(x) and has_unit_axis(x):
        return reshape_features(x, layout.axes, features, copy)
    return x.reshape(shape) if copy else x.view(shape)


@front_rule("flatten", "ravel")
def flatten(func: Any, x: JaggedTensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    start, end = (positive_dim(dim, x.dim(), "flatten") for dim in (start_dim, end_dim))
    merged = [axis for axis in x._layout.axes if start <= axis <= end]
    if start >= end:
        return x.flatten(start, end)
    shape = [*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]]
    if not merged:
        layout = x._layout.removing(range(start, end))
        if start < max(layout.axes) and has_unit_axis(x):
            return reshape_features(x, layout.axes, layout.features(shape), copy=True)
        direct = _view_directly(x, layout, layout.features(shape), shape)
        return x.flatten(start, end) if direct is None else direct
    if len(merged) == 2 and start == 0:
        if (flattened := _flattened(x, shape, copy=True)) is not None:
            return flattened
    elif len(merged) == 1 and math.prod(x.shape[dim] for dim in range(start, end + 1) if dim not in merged) == 1:
        return torch.ops.aten.squeeze.dims(x, [dim for dim in range(start, end + 1) if dim not in merged])
    elif start == 1 and (lengthened := _lengthened(x, shape, copy=True)) is not None:
        return lengthened
    raise _cannot_reshape(func, x, shape)


@implements_on_pairs("unflatten", dispatch=False)
@front_rule("unflatten")
def unflatten(func: Any, x: JaggedTensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    """`dim` says where the new axes go, which a view would have to guess beside an axis of size 1."""
    layout, dim = x._layout, positive_dim(dim, x.dim(), "unflatten")
    if dim not in layout.axes:
        values_dim, split = layout.values_dim(dim), layout.inserting(dim, len(sizes) - 1)
        if dim < max(layout.axes) and has_unit_axis(x):
            return reshape_features(x, split.axes, x._values.unflatten(values_dim, sizes).shape[1:], copy=False)
        if (values := viewable_values(x)) is not None:
            return direct_view(values.unflatten(values_dim, sizes), split, x, func, dim, sizes)
    return pass_through(func, (x, dim, sizes), {}, unsupported if type(layout) is Layout else unsupported_on_pairs)


@front_rule("view_as", "reshape_as")
def reshape_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A dense source with one element for each of `other`'s real ones turns jagged."""
    reshaper = torch.Tensor.view if name_of(func) == "view_as" else torch.Tensor.reshape
    if isinstance(source, JaggedTensor):
        if source.shape == other.shape:
            return torch.ops.aten.alias.default(source)
        return reshape(reshaper, source, other.shape)
    assert isinstance(other, JaggedTensor)
    if source.numel() == other._values.numel() and sorted(other._layout.axes) == [0, 1] and source.shape != other.shape:
        return wrap_alias(reshaper(source, other._values.shape), other._layout)
    return reshaper(source, other.shape)
