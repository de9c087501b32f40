"""Views. None copies; a transpose moves only the logical position of an axis.

A view with one output goes through dispatch, so that autograd knows it for a view of the wrapper and follows
in-place edits through it. A view whose built-in derivative would allocate a padded tensor is taken at the front.
The rules that touch only feature axes serve two ragged axes too: see `_pair_rules/views.py`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged import _offsets, _shortcut, _torch
from jagged._arguments import one_list, positive_dim
from jagged._bridge import borrow_alias, build, is_recorded, unwrap, view_with_shortcut
from jagged._layout import Layout
from jagged._pairs_routing import unsupported_on_pairs
from jagged._routing import Builtin, front_rules, implements, name_of, serves_shortcut, unsupported
from jagged._rules.axes import axis_name
from jagged._rules.rows import row_of, rows_of
from jagged._rules.structure import require_lengths
from jagged._tensor import JaggedTensor

view_rule = functools.partial(implements, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements, dispatch=False)


def view_of(
    x: JaggedTensor, values: torch.Tensor, layout: Layout | None = None, strides: Sequence[int] | None = None
) -> JaggedTensor:
    if torch.is_inference_mode_enabled() and not x.is_inference():
        # Torch makes a view share its base's version counter, which an inference tensor cannot.
        with _offsets.counting_edits():
            return view_of(x, values, layout, strides)
    view = build(values, layout or x._layout, strides)
    if x._origin is not None:
        view._origin = x._origin
    return view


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
    adopted = _torch.is_accumulating()
    view = view_of(x, x._values.clone() if adopted else x._values.detach(), strides=x.stride())
    if x._origin is not None:
        view._origin = None if adopted else x._origin.detached()
    return view


@view_rule("view_as_real", "view_as_complex")
def reinterpret(func: Any, x: JaggedTensor) -> JaggedTensor:
    if name_of(func) == "view_as_complex":
        feature_dim(func, x, -1)
    return view_of(x, func(x._values))


def _order(func: Any, rank: int, *args: Any, **kwargs: Any) -> tuple[int, ...]:
    """The old position of each axis after a transpose or a permute."""
    if (name := name_of(func)) == "permute":
        dims = one_list(*args, *kwargs.values())
        order = [positive_dim(dim, rank, name) for dim in dims]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"permute: {dims} must name each of the {rank} axes once")
    else:
        if name == "t" and rank != 2:
            raise ValueError(f"t: expected 2 axes, but there are {rank}; use transpose")
        first, second = (0, 1) if name == "t" else (*args, *kwargs.values())
        order, first, second = list(range(rank)), positive_dim(first, rank, name), positive_dim(second, rank, name)
        order[first], order[second] = second, first
    return tuple(order)


@functools.cache
def _reordered(axes: tuple[int, ...], order: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where the batch and ragged axes go, and the order of the values' axes."""
    features = [dim for dim in order if dim not in axes]
    return tuple(map(order.index, axes)), (0, *(sorted(features).index(dim) + 1 for dim in features))


@view_rule("permute", "transpose", "t")
def permute(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    layout, strides = x._layout, x.stride()
    order = _order(func, len(strides), *args, **kwargs)
    axes, values_order = _reordered(layout.axes, order)
    # The compiler keeps a permutation that moves nothing, and then cannot cancel the views on either side of it.
    values = x._values if values_order == tuple(range(len(values_order))) else x._values.permute(values_order)
    return view_of(x, values, layout.moved(*axes), [strides[dim] for dim in order])


@serves_shortcut("permute", "transpose")
def permute_with_shortcut(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    if x._origin is not None or (values := _shortcut.take(x)) is None:
        return func(x, *args, **kwargs)
    order = _order(func, values.dim() + 1, *args, **kwargs)
    axes, values_order = _reordered(x._layout.axes, order)
    return view_with_shortcut(x, values.permute(values_order), x._layout.moved(*axes), torch.Tensor.permute, order)


@view_rule("unsqueeze")
def unsqueeze(func: Any, x: JaggedTensor, dim: int) -> JaggedTensor:
    dim = positive_dim(dim, x.dim() + 1, "unsqueeze")
    layout, strides = x._layout.inserting(dim), list(x.stride())
    strides.insert(dim, x.size(dim) * strides[dim] if dim < x.dim() else 1)
    return view_of(x, x._values.unsqueeze(layout.values_dim(dim)), layout, strides)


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


@view_rule("expand")
def expand(func: Any, x: JaggedTensor, size: Sequence[int], implicit: bool = False) -> JaggedTensor:
    extra = len(size) - x.dim()
    layout = x._layout.inserting(0, extra)
    if extra < 0 or any(size[axis] not in (-1, x.size(axis - extra)) for axis in layout.axes):
        raise ValueError(f"expand: {list(x.shape)} cannot become {list(size)}; only feature axes broadcast")
    values = x._values[(slice(None), *[None] * extra)].expand(-1, *layout.features(size))
    same = values.shape == x._values.shape
    return view_of(x, values, layout, x.stride() if same else None)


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
        return row_of(x, index)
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


def pieces_of(x: JaggedTensor, values: Sequence[torch.Tensor], layout: Layout) -> list[JaggedTensor]:
    if is_recorded(x):
        pieces = [borrow_alias(piece, layout) for piece in values]
        for piece in pieces:
            piece._origin = x._origin
        return pieces
    pieces = [view_of(x, piece, layout) for piece in values]
    if not torch.is_grad_enabled():
        return pieces
    # As views made without gradients they refuse an edit that needs them, which `x` would not learn of.
    with torch.no_grad():
        return [torch.ops.aten.alias.default(piece) for piece in pieces]


def split_features(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """At the front because an unused piece would get a padded gradient of zeros."""
    dim = args[1] if len(args) > 1 else kwargs.pop("dim", 0)
    pieces = func(unwrap(x), *args[:1], **kwargs, dim=feature_dim(func, x, dim)[1])
    return type(pieces)(pieces_of(x, pieces, x._layout))


@implements("unbind")
def unbind(func: Any, x: JaggedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    if positive_dim(dim, x.dim(), "unbind") == x._layout.axes[0]:
        return rows_of(x)
    dim, values_dim = feature_dim(func, x, dim)
    return tuple(pieces_of(x, unwrap(x).unbind(values_dim), x._layout.removing([dim])))


def unfold_features(func: Any, x: JaggedTensor, dimension: int, size: int, step: int) -> JaggedTensor:
    return pieces_of(x, [unwrap(x).unfold(feature_dim(func, x, dimension)[1], size, step)], x._layout)[0]


@implements("diagonal")
def diagonal(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> JaggedTensor:
    dims, values_dims = zip(*(feature_dim(func, x, dim) for dim in (dim1, dim2)), strict=True)
    return pieces_of(x, [unwrap(x).diagonal(offset, *values_dims)], x._layout.removing(dims))[0]
