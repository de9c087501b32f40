"""Views. None copies; a transpose moves only the logical position of an axis.

A view with one output has a rule in dispatch, so that autograd knows it for a view of the wrapper and can replay it
after an in-place edit. The common ones are also made directly at the front, which is faster and keeps the shortcut.
A view whose built-in derivative would allocate a padded tensor is always taken there.
The rules that touch only feature axes serve two ragged axes too: see `_pair_rules/views.py`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._rules.generic.dims import axis_name
from jagged._rules.generic.lengths import require_lengths
from jagged._rules.shape.whole_rows import row_of, rows_of
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout
from jagged._tensor.autograd import build, direct_view, is_recorded, unwrap, viewable_values, wrap_view
from jagged._tensor.pairs_routing import unsupported_on_pairs
from jagged._tensor.rule_table import Builtin, front_rules, implements, name_of, serves_shortcut, unsupported
from jagged._tensor.tensor import JaggedTensor

view_rule = functools.partial(implements, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements, dispatch=False)

_Parts = tuple[torch.Tensor, Layout, Sequence[int] | None]  # of a view: its values, its layout, and any strides
_Plan = Callable[..., _Parts]
_ADJOINING_SPLITS = frozenset({torch.split, torch.chunk, torch.Tensor.split, torch.Tensor.chunk})


def view_of(
    x: JaggedTensor, values: torch.Tensor, layout: Layout | None = None, strides: Sequence[int] | None = None
) -> JaggedTensor:
    if torch.is_inference_mode_enabled() and not x.is_inference():
        # Torch makes a view share its base's version counter, which an inference tensor cannot.
        with offsets_cache.counting_edits():
            return view_of(x, values, layout, strides)
    view = build(values, layout or x._layout, strides)
    view._origin, view._source = x._origin, x._source
    return view


def _directly(plan: _Plan, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    if kwargs or (values := viewable_values(x)) is None:
        return func(x, *args, **kwargs)
    viewed, layout, _ = plan(func, x, values, *args)
    return direct_view(values[...] if viewed is values else viewed, layout, x, func, *args)


def on_both_routes(*names: str, front: Callable[..., JaggedTensor] = _directly) -> Callable[[_Plan], _Plan]:
    """Register a view, given as a function of `(func, x, values, *arguments)` that views these values of `x`."""

    def register(plan: _Plan) -> _Plan:
        @view_rule(*names)
        def in_dispatch(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
            return view_of(x, *plan(func, x, x._values, *args, **kwargs))

        serves_shortcut(*names)(functools.partial(front, plan))
        return plan

    return register


def feature_dim(func: Any, x: JaggedTensor, dim: int) -> tuple[int, int]:
    """A feature axis as a logical position and as an axis of the values."""
    dim, layout = positive_dim(dim, x.dim(), name_of(func)), x._layout
    if dim not in layout.axes:
        return dim, layout.values_dim(dim)
    if type(layout) is Layout:
        raise unsupported(func, axis_name(layout, [dim]))
    raise unsupported_on_pairs(func, f"along {'the batch axis' if dim == layout.axes[0] else 'one of them'}")


@view_rule("alias")
def alias(func: Any, x: JaggedTensor) -> JaggedTensor:
    return view_of(x, x._values, strides=x.stride())


@view_rule("detach", derivative=Builtin.ABSENT)
def detach(func: Any, x: JaggedTensor) -> JaggedTensor:
    # Autograd adopts a gradient that nobody else holds, but cannot see that other wrappers share its values.
    adopted = torch_private.is_accumulating()
    view = view_of(x, x._values.clone() if adopted else x._values.detach(), strides=x.stride())
    view._source = None
    if x._origin is not None:
        view._origin = None if adopted else x._origin.detached()
    return view


@view_rule("view_as_real", "view_as_complex")
def reinterpret(func: Any, x: JaggedTensor) -> JaggedTensor:
    if name_of(func) == "view_as_complex":
        feature_dim(func, x, -1)
    return view_of(x, func(x._values))


class _Reordering(NamedTuple):
    order: tuple[int, ...]  # the old position of each axis
    axes: tuple[int, ...]  # where the batch and ragged axes go
    values_order: tuple[int, ...] | None  # None if the values' axes stay


@functools.lru_cache(maxsize=256)
def _reordering(name: str, rank: int, axes: tuple[int, ...], *dims: int) -> _Reordering:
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
    features = [dim for dim in order if dim not in axes]
    kept = sorted(features)
    values_order = None if features == kept else (0, *(kept.index(dim) + 1 for dim in features))
    return _Reordering(tuple(order), tuple(map(order.index, axes)), values_order)


@on_both_routes("permute", "transpose", "t")
def permute(func: Any, x: JaggedTensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> _Parts:
    layout, strides, dims = x._layout, x.stride(), map(operator.index, one_list(*args, *kwargs.values()))
    order, axes, values_order = _reordering(name_of(func), len(strides), layout.axes, *dims)
    # The compiler keeps a permutation that moves nothing, and then cannot cancel the views on either side of it.
    values = values if values_order is None else values.permute(values_order)
    return values, layout.moved(*axes), [strides[dim] for dim in order]


@on_both_routes("unsqueeze")
def unsqueeze(func: Any, x: JaggedTensor, values: torch.Tensor, dim: int) -> _Parts:
    dim = positive_dim(dim, x.dim() + 1, "unsqueeze")
    layout, strides = x._layout.inserting(dim), list(x.stride())
    strides.insert(dim, x.size(dim) * strides[dim] if dim < x.dim() else 1)
    return values.unsqueeze(layout.values_dim(dim)), layout, strides


def squeezed_dims(x: JaggedTensor, dim: int | Sequence[int] | None) -> list[int]:
    named = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis for axis in (positive_dim(axis, x.dim(), "squeeze") for axis in named) if x.size(axis) == 1]


@view_rule("squeeze")
def squeeze(func: Any, x: JaggedTensor, dim: int | Sequence[int] | None = None) -> JaggedTensor:
    layout = x._layout
    dims = [axis for axis in squeezed_dims(x, dim) if axis not in layout.axes]
    strides = [stride for axis, stride in enumerate(x.stride()) if axis not in dims]
    return view_of(x, x._values.squeeze([layout.values_dim(axis) for axis in dims]), layout.removing(dims), strides)


@front_rule("squeeze")
def squeeze_features(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """The batch and ragged axes go only if they are named."""
    dim = one_list(*listed, *named.values()) if listed or named else None
    dims = squeezed_dims(x, dim)
    features = [axis for axis in dims if axis not in x._layout.axes]
    squeezed: Any = torch.ops.aten.squeeze.dims(x, features)
    drops_batch, drops_ragged = (dim is not None and axis in dims for axis in x._layout.axes)
    if not drops_ragged:
        return row_of(squeezed, 0) if drops_batch else squeezed
    require_lengths("squeeze", x, 1, "position 0 of the ragged axis")
    batch, ragged = squeezed._layout.axes
    column = front_rules["select"](torch.select, squeezed, ragged, 0)
    return column.squeeze(batch - (ragged < batch)) if drops_batch else column


def _expand_at_front(plan: _Plan, func: Any, x: Any, *args: Any, **kwargs: Any) -> JaggedTensor:
    """Torch's derivative drops new leading axes by a view, which may mistake a batch or ragged axis of size 1."""
    extra = len(kwargs.get("size") or one_list(*args)) - x.dim()
    if extra > 0 and any(x.size(axis) == 1 for axis in x._layout.axes):
        x = x[(None,) * extra]
    return _directly(plan, func, x, *args, **kwargs)


@on_both_routes("expand", front=_expand_at_front)
def expand(func: Any, x: JaggedTensor, values: torch.Tensor, *listed: Any, implicit: bool = False) -> _Parts:
    size = one_list(*listed)
    extra = len(size) - x.dim()
    layout = x._layout.inserting(0, extra)
    if extra < 0 or any(size[axis] not in (-1, x.size(axis - extra)) for axis in layout.axes):
        raise ValueError(f"expand: {list(x.shape)} cannot become {size}; only feature axes broadcast")
    expanded = values[(slice(None), *[None] * extra)].expand(-1, *layout.features(size))
    return expanded, layout, x.stride() if expanded.shape == values.shape else None


@front_rule("broadcast_to")
def broadcast_to(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    return front_rules["expand"](torch.Tensor.expand, x, *args, **kwargs)


def index_features(x: torch.Tensor, index: Sequence[int | slice | None]) -> torch.Tensor:
    """`x[index]`, for an index that names every axis, and takes the whole of the batch and ragged axes."""
    if type(x) is not JaggedTensor or (values := viewable_values(x)) is None:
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


@view_rule("slice")
def slice_(
    func: Any, x: JaggedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> JaggedTensor:
    if step == 1 and start in (None, 0) and (end is None or end >= x.size(dim)):
        return alias(func, x)
    return view_of(x, func(x._values, feature_dim(func, x, dim)[1], start, end, step))


@view_rule("select")
def select(func: Any, x: JaggedTensor, dim: int, index: int) -> torch.Tensor:
    if positive_dim(dim, x.dim(), "select") == x._layout.axes[0] and type(x) is JaggedTensor:
        # Torch is about to make this a view of `x`, so it must not be one of the values already.
        return row_of(x, index).data
    dim, values_dim = feature_dim(func, x, dim)
    return view_of(x, x._values.select(values_dim, index), x._layout.removing([dim]))


@view_rule("slice_backward", "select_backward")
def scatter_into_zeros(func: Any, grad: JaggedTensor, sizes: Sequence[int], dim: int, *where: int) -> JaggedTensor:
    dim %= len(sizes)
    layout = grad._layout.inserting(dim, len(sizes) - grad.dim())
    if dim in layout.axes:  # only a slice of the whole axis gets this far
        return grad.clone()  # type: ignore[return-value]
    values_sizes = [grad._values.size(0), *layout.features(sizes)]
    return build(func(grad._values, values_sizes, layout.values_dim(dim), *where), layout)


def aliases_of(x: JaggedTensor, values: Sequence[torch.Tensor], layout: Layout) -> list[JaggedTensor]:
    if is_recorded(x):
        pieces = [wrap_view(piece, layout) for piece in values]
        for piece in pieces:
            piece._origin = x._origin
        return pieces
    pieces = [view_of(x, piece, layout) for piece in values]
    if torch_private.is_below_autograd():
        return pieces
    # An edit that needs gradients must be refused, since autograd cannot follow it between `x` and a piece.
    if type(x._values) is torch.Tensor and not (x.is_inference() or torch.compiler.is_dynamo_compiling()):
        views = [torch_private.as_view_of(x, piece) for piece in pieces]
        return list(map(torch_private.ban_edits, views)) if torch.is_grad_enabled() else views
    with torch.no_grad():
        return [torch.ops.aten.alias.default(piece) for piece in pieces]


def split_features(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """At the front because an unused piece would get a padded gradient of zeros."""
    dim = args[1] if len(args) > 1 else kwargs.pop("dim", 0)
    (dim, values_dim), layout = feature_dim(func, x, dim), x._layout
    values = viewable_values(x) if func in _ADJOINING_SPLITS else None
    if values is None:
        pieces = func(unwrap(x), *args[:1], **kwargs, dim=values_dim)
        return type(pieces)(aliases_of(x, pieces, layout))
    views, start = [], 0
    for piece in func(values, *args[:1], **kwargs, dim=values_dim):
        size = piece.size(values_dim)
        views.append(direct_view(piece, layout, x, torch.Tensor.narrow, dim, start, size, editable=False))
        start += size
    return tuple(views)


@implements("unbind")
def unbind(func: Any, x: JaggedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    if positive_dim(dim, x.dim(), "unbind") == x._layout.axes[0]:
        return rows_of(x)
    dim, values_dim = feature_dim(func, x, dim)
    return tuple(aliases_of(x, unwrap(x).unbind(values_dim), x._layout.removing([dim])))


def unfold_features(func: Any, x: JaggedTensor, dimension: int, size: int, step: int) -> JaggedTensor:
    return aliases_of(x, [unwrap(x).unfold(feature_dim(func, x, dimension)[1], size, step)], x._layout)[0]


@implements("diagonal")
def diagonal(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> JaggedTensor:
    dims, values_dims = zip(*(feature_dim(func, x, dim) for dim in (dim1, dim2)), strict=True)
    return aliases_of(x, [unwrap(x).diagonal(offset, *values_dims)], x._layout.removing(dims))[0]
