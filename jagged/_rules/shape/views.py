"""Views. None copies; a transpose moves only the logical position of an axis.

A view with one output has a rule in dispatch, so that autograd knows it for a view of the wrapper and can replay it
after an in-place edit. The common ones are also made directly above autograd, which is faster and keeps the shortcut.
A view whose built-in derivative would allocate a padded tensor is always taken there.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._ops import levels as level_ops
from jagged._rules.generic.dims import axis_name
from jagged._rules.generic.lengths import for_each_token, only_axis, positions_in, require_lengths
from jagged._rules.lowering.batch import as_rows
from jagged._rules.lowering.results import standing_for_view
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, SOUND, implements
from jagged._rules.shape.whole_rows import row_of, rows_of
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import Layout, Ragged
from jagged._structure.offsets_cache import require_readable
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Builtin, Rule, name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, build, wrap
from jagged._tensor.views import aliases_of, direct_view, read_only, view_of, viewable_values

_Parts = tuple[torch.Tensor, Layout, Sequence[int] | None]  # of a view: its values, its layout, and any strides
_Plan = Callable[..., _Parts]  # of `(func, x, values, *arguments)`: views these values of `x`
_ADJOINING_SPLITS = frozenset({torch.split, torch.chunk, torch.Tensor.split, torch.Tensor.chunk})


def _directly(plan: _Plan, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    if kwargs or (values := viewable_values(x)) is None:
        return func(x, *args, **kwargs)
    viewed, layout, _ = plan(func, x, values, *args)
    return direct_view(values[...] if viewed is values else viewed, layout, x, func, *args)


def _in_dispatch(plan: _Plan, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    return view_of(x, *plan(func, x, x._values, *args, **kwargs))


def feature_dim(func: Any, x: JaggedTensor, dim: int) -> tuple[int, int]:
    """A feature axis as a logical position and as an axis of the values."""
    dim, layout = positive_dim(dim, x.dim(), name_of(func)), x._layout
    if dim not in layout.axes:
        return dim, layout.values_dim(dim)
    case = axis_name(layout, [dim])
    raise unsupported(func, case) if layout.is_sequences else layout.refusal(name_of(func), case)


@implements("alias", route=DISPATCH, derivative=SOUND, takes=ANY)
def alias(func: Any, x: JaggedTensor) -> JaggedTensor:
    return view_of(x, x._values, strides=x.stride())


@implements("detach", route=DISPATCH, derivative=Builtin.ABSENT, takes=ANY)
def detach(func: Any, x: JaggedTensor) -> JaggedTensor:
    # Autograd adopts a gradient that nobody else holds, but cannot see that other wrappers share its values.
    adopted = torch_private.is_accumulating()
    view = view_of(x, x._values.clone() if adopted else x._values.detach(), strides=x.stride())
    view._source = None
    if x._origin is not None:
        view._origin = None if adopted else x._origin.detached()
    return view


@implements("view_as_real", "view_as_complex", route=DISPATCH, derivative=SOUND, takes=ANY)
def reinterpret(func: Any, x: JaggedTensor) -> JaggedTensor:
    if name_of(func) == "view_as_complex":
        feature_dim(func, x, -1)
    return view_of(x, func(x._values))


class _Reordering(NamedTuple):
    order: tuple[int, ...]  # the old position of each axis
    axes: tuple[int, ...]  # where the batch and ragged axes go
    values_order: tuple[int, ...] | None  # None if the values' axes stay


@functools.lru_cache(maxsize=256)
def _reordering(name: str, rank: int, axes: tuple[int, ...], merged: Any, *dims: int) -> _Reordering:
    if name == "permute":
        order = [positive_dim(dim, rank, name) for dim in dims]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"permute: {list(dims)} must name each of the {rank} axes once")
    else:
        if name == "t" and rank != 2:
            raise ValueError(f"t: expected 2 axes, but there are {rank}; use transpose")
        first, second = (0, 1) if name == "t" else (positive_dim(dim, rank, name) for dim in dims)
        order = list(range(rank))
        order[first], order[second] = second, first
    counts = dict.fromkeys(axes, 0) | {axes[next(k for k in own if k is not None)]: own.count(None) for own in merged}
    features = [(dim, k) for dim in order for k in range(counts.get(dim, 1))]
    kept = sorted(features)
    values_order = None if features == kept else (0, *(kept.index(dim) + 1 for dim in features))
    return _Reordering(tuple(order), tuple(map(order.index, axes)), values_order)


def permute(func: Any, x: JaggedTensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> _Parts:
    layout, strides, dims = x._layout, x.stride(), map(operator.index, one_list(*args, *kwargs.values()))
    order, axes, values_order = _reordering(name_of(func), len(strides), layout.axes, layout.merged, *dims)
    # The compiler keeps a permutation that moves nothing, and then cannot cancel the views on either side of it.
    values = values if values_order is None else values.permute(values_order)
    return values, layout.moved(*axes), [strides[dim] for dim in order]


def _by_integers(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """Specialize a permutation whose axes are given one by one."""
    if kwargs or any(type(dim) is not int for dim in args[1:]):
        return rule
    reordering = functools.cache(functools.partial(_reordering, name_of(func), args[0].dim(), args[0]._layout.axes, ()))

    def run(func: Any, x: JaggedTensor, /, *dims: int) -> JaggedTensor:
        if (values := viewable_values(x)) is None:
            return func(x, *dims)
        _, axes, order = reordering(*dims)
        values = values[...] if order is None else values.permute(order)
        return direct_view(values, x._layout.moved(*axes), x, func, *dims)

    return run


def unsqueeze(func: Any, x: JaggedTensor, values: torch.Tensor, dim: int) -> _Parts:
    dim = positive_dim(dim, x.dim() + 1, "unsqueeze")
    layout, strides = x._layout.inserting(dim), list(x.stride())
    strides.insert(dim, x.size(dim) * strides[dim] if dim < x.dim() else 1)
    return values.unsqueeze(layout.values_dim(dim)), layout, strides


def squeezed_dims(x: JaggedTensor, dim: int | Sequence[int] | None) -> list[int]:
    named = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis for axis in (positive_dim(axis, x.dim(), "squeeze") for axis in named) if x.size(axis) == 1]


@implements("squeeze", route=DISPATCH, derivative=SOUND, takes=ANY)
def squeeze(func: Any, x: JaggedTensor, dim: int | Sequence[int] | None = None) -> JaggedTensor:
    layout = x._layout
    dims = [axis for axis in squeezed_dims(x, dim) if axis not in layout.axes]
    strides = [stride for axis, stride in enumerate(x.stride()) if axis not in dims]
    return view_of(x, x._values.squeeze([layout.values_dim(axis) for axis in dims]), layout.removing(dims), strides)


@implements("squeeze", route=FUNCTION, takes=ANY)
def squeeze_features(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """The batch and ragged axes go only if they are named."""
    dim = one_list(*listed, *named.values()) if listed or named else None
    dims = squeezed_dims(x, dim)
    features = [axis for axis in dims if axis not in x._layout.axes]
    squeezed: Any = torch.ops.aten.squeeze.dims(x, features)
    structural = [
        axis - sum(other < axis for other in features) for axis in dims if dim is not None and axis not in features
    ]
    if not structural:
        return squeezed  # type: ignore[no-any-return]
    for axis in set(structural) & set(squeezed._layout.ragged_dims):
        require_lengths("squeeze", only_axis(squeezed, axis), 1, "position 0 of the ragged axis")
    index = tuple(0 if axis in structural else slice(None) for axis in range(squeezed.dim()))
    return dispatch.call(torch.Tensor.__getitem__, squeezed, index)  # type: ignore[no-any-return]


def _expand_directly(plan: _Plan, func: Any, x: Any, *args: Any, **kwargs: Any) -> JaggedTensor:
    """Torch's derivative drops new leading axes by a view, which may mistake a batch or ragged axis of size 1."""
    extra = len(kwargs.get("size") or one_list(*args)) - x.dim()
    if extra > 0 and any(x.size(axis) == 1 for axis in x._layout.axes):
        x = x[(None,) * extra]
    return _directly(plan, func, x, *args, **kwargs)


def expand(func: Any, x: JaggedTensor, values: torch.Tensor, *listed: Any, implicit: bool = False) -> _Parts:
    size = one_list(*listed)
    extra = len(size) - x.dim()
    layout = x._layout.inserting(0, extra)
    if extra < 0 or any(size[axis] not in (-1, x.size(axis - extra)) for axis in layout.axes):
        raise ValueError(f"expand: {list(x.shape)} cannot become {size}; only feature axes broadcast")
    expanded = values[(slice(None), *[None] * extra)].expand(-1, *layout.features(size, -1))
    return expanded, layout, x.stride() if expanded.shape == values.shape else None


for _names, _plan, _direct in [
    ("permute transpose t", permute, _directly),
    ("unsqueeze", unsqueeze, _directly),
    ("expand", expand, _expand_directly),
]:
    implements(_names, route=DISPATCH, derivative=SOUND, takes=ANY)(functools.partial(_in_dispatch, _plan))  # type: ignore[arg-type]
    _specialize = _by_integers if _plan is permute else None
    implements(_names, route=FUNCTION, takes=ANY, specialize=_specialize)(functools.partial(_direct, _plan))  # type: ignore[arg-type]


@implements("broadcast_to", route=FUNCTION, takes=ANY)
def broadcast_to(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    return dispatch.call(torch.Tensor.expand, x, *args, **kwargs)


def index_features(x: torch.Tensor, index: Sequence[int | slice | None]) -> torch.Tensor:
    """`x[index]`, for an index that names every axis, and takes the whole of the batch and ragged axes."""
    if type(x) is not JaggedTensor or x._layout.merged or (values := viewable_values(x)) is None:
        return x[tuple(index)]
    layout, within, places, old, new = x._layout, [], {}, 0, 0
    for entry in index:
        if entry is not None and old in layout.axes:
            places[old] = new
        else:
            within.append(entry)
        old += entry is not None
        new += entry is None or isinstance(entry, slice)
    layout = layout.moved(*map(places.__getitem__, layout.axes))
    return direct_view(values[(slice(None), *within)], layout, x, operator.getitem, tuple(index))


@implements("slice", route=DISPATCH, derivative=SOUND, takes=ANY)
def slice_(
    func: Any, x: JaggedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> JaggedTensor:
    if step == 1 and start in (None, 0) and (end is None or end >= x.size(dim)):
        return alias(func, x)
    return view_of(x, func(x._values, feature_dim(func, x, dim)[1], start, end, step))


@implements("select", route=DISPATCH, derivative=SOUND, takes=ANY)
def select(func: Any, x: JaggedTensor, dim: int, index: int) -> torch.Tensor:
    if positive_dim(dim, x.dim(), "select") == x._layout.axes[0] and x._layout.is_sequences:
        # Torch is about to make this a view of `x`, so it must not be one of the values already.
        return row_of(x, index).data
    dim, values_dim = feature_dim(func, x, dim)
    return view_of(x, x._values.select(values_dim, index), x._layout.removing([dim]))


@implements("slice_backward", "select_backward", route=DISPATCH, derivative=SOUND, takes=ANY)
def scatter_into_zeros(func: Any, grad: JaggedTensor, sizes: Sequence[int], dim: int, *where: int) -> JaggedTensor:
    dim %= len(sizes)
    layout = grad._layout.inserting(dim, len(sizes) - grad.dim())
    if dim in layout.axes:  # only a slice of the whole axis gets this far
        return grad.clone()  # type: ignore[return-value]
    values_sizes, values_dim = list(grad._values.shape), layout.values_dim(dim)
    values_sizes[values_dim : values_dim + 1 + grad.dim() - len(sizes)] = [sizes[dim]]
    return build(func(grad._values, values_sizes, values_dim, *where), layout)


def split_features(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """Above autograd, because an unused chunk would get a padded gradient of zeros."""
    dim = args[1] if len(args) > 1 else kwargs.pop("dim", 0)
    (dim, values_dim), layout = feature_dim(func, x, dim), x._layout
    values = viewable_values(x) if func in _ADJOINING_SPLITS else None
    if values is None:
        chunks = func(unwrap(x), *args[:1], **kwargs, dim=values_dim)
        return type(chunks)(aliases_of(x, chunks, layout))
    views, start = [], 0
    for chunk in func(values, *args[:1], **kwargs, dim=values_dim):
        size = chunk.size(values_dim)
        views.append(direct_view(chunk, layout, x, torch.Tensor.narrow, dim, start, size, editable=False))
        start += size
    return tuple(views)


@implements("unbind", takes=ANY)
def unbind(func: Any, x: JaggedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    layout, dim = x._layout, positive_dim(dim, x.dim(), "unbind")
    if layout.batch_dims == (dim,) and not layout.merged:
        return rows_of(x)
    if set(layout.batch_dims) == {dim}:
        return tuple(standing_for_view(x, row) for row in rows_of(as_rows("unbind", x)))
    if dim in layout.batch_dims:
        return tuple(dispatch.call(torch.select, x, dim, index) for index in range(x.size(dim)))
    dim, values_dim = feature_dim(func, x, dim)
    return tuple(aliases_of(x, unwrap(x).unbind(values_dim), x._layout.removing([dim])))


def unfold_features(func: Any, x: JaggedTensor, dimension: int, size: int, step: int) -> JaggedTensor:
    return aliases_of(x, [unwrap(x).unfold(feature_dim(func, x, dimension)[1], size, step)], x._layout)[0]


@implements("diagonal", takes=ANY)
def diagonal(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> JaggedTensor:
    layout, dims = x._layout, [positive_dim(dim, x.dim(), "diagonal") for dim in (dim1, dim2)]
    if sorted(dims) == sorted(layout.ragged_dims) and not layout.is_nested:
        layout.require_current(x._values)
        return _diagonal_of_matrices(x, offset if tuple(dims) == layout.ragged_dims else -offset)
    values_dims = [feature_dim(func, x, dim)[1] for dim in dims]
    return aliases_of(x, [unwrap(x).diagonal(offset, *values_dims)], layout.removing(dims))[0]


def _diagonal_of_matrices(x: JaggedTensor, offset: int) -> JaggedTensor:
    """`offset` counts along the inner ragged axis."""
    layout, skips = x._layout, (max(-offset, 0), max(offset, 0))
    outer, inner = layout.ragged
    bound = max(min(outer.bound - skips[0], inner.bound - skips[1]), 0)
    offsets, total = outer.offsets, levels.count_at(layout, 0)
    if offset or not level_ops.is_square(layout):
        heights, widths = (
            offsets_cache.host_copy(require_readable("diagonal", a.offsets)).diff() for a in layout.ragged
        )
        host = offsets_cache.running_sums((heights - skips[0]).minimum(widths - skips[1]).clamp(min=0))
        offsets, total = offsets_cache.from_host(host, x.device), int(host[-1])
    starts, width = (for_each_token(each, offsets, total) for each in (layout.starts, inner.offsets.diff()))
    positions = positions_in(offsets, total)
    values = unwrap(x).index_select(0, starts + (positions + skips[0]) * width + positions + skips[1])
    rows = levels.with_ragged("diagonal", layout.removing(layout.ragged_dims), [Ragged(offsets, bound)], [x.dim() - 2])
    return read_only(wrap(values, rows), x, "it is a copy of a diagonal")
