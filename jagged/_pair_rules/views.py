"""Views of a tensor with two ragged axes. As with one, those with a single output go through dispatch."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged import _offsets, _torch
from jagged._arguments import one_list, positive_dim
from jagged._layout import contiguous_strides, resolve_sizes
from jagged._pairs import PairLayout, PairTensor, borrow_pairs, build_pairs, implements_on_pairs, unsupported_on_pairs
from jagged._routing import Builtin, name_of
from jagged._rules.structure import missing_row, require_readable
from jagged._tensor import JaggedTensor, is_recorded, unwrap

view_rule = functools.partial(implements_on_pairs, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements_on_pairs, dispatch=False)


def view_of(
    x: PairTensor, values: torch.Tensor, layout: PairLayout | None = None, strides: Sequence[int] | None = None
) -> PairTensor:
    # Torch makes a view share its base's version counter, which an inference tensor cannot.
    with _offsets.counting_edits(not x.is_inference()):
        view = build_pairs(values, layout or x._layout, strides)
    if x._origin is not None:
        view._origin = x._origin
    return view


def feature_dim(func: Any, x: PairTensor, dim: int) -> tuple[int, int]:
    """A feature axis as a logical position and as an axis of the values."""
    dim, layout = positive_dim(dim, x.dim(), name_of(func)), x._layout
    if dim in layout.axes:
        raise unsupported_on_pairs(func, f"along {'the batch axis' if dim == layout.axes[0] else 'one of them'}")
    return dim, layout.values_dim(dim)


@view_rule("alias")
def alias(func: Any, x: PairTensor) -> PairTensor:
    return view_of(x, x._values, strides=x.stride())


@view_rule("detach", derivative=Builtin.ABSENT)
def detach(func: Any, x: PairTensor) -> PairTensor:
    # Autograd adopts a gradient that nobody else holds, but cannot see that other wrappers share its values.
    return view_of(x, x._values.clone() if _torch.is_accumulating() else x._values.detach(), strides=x.stride())


@view_rule("view_as_real", "view_as_complex")
def reinterpret(func: Any, x: PairTensor) -> PairTensor:
    if name_of(func) == "view_as_complex":
        feature_dim(func, x, -1)
    return view_of(x, func(x._values))


@view_rule("permute")
def permute(func: Any, x: PairTensor, dims: Sequence[int]) -> PairTensor:
    layout, order = x._layout, [positive_dim(dim, x.dim(), "permute") for dim in dims]
    if sorted(order) != list(range(x.dim())):
        raise ValueError(f"permute: {list(dims)} must name each of the {x.dim()} axes once")
    values = x._values.permute([0, *(layout.values_dim(dim) for dim in order if dim not in layout.axes)])
    return view_of(x, values, layout.moved(*map(order.index, layout.axes)), [x.stride(dim) for dim in order])


@view_rule("transpose")
def transpose(func: Any, x: PairTensor, dim0: int, dim1: int) -> PairTensor:
    order = list(range(x.dim()))
    dim0, dim1 = (positive_dim(dim, x.dim(), "transpose") for dim in (dim0, dim1))
    order[dim0], order[dim1] = dim1, dim0
    return permute(func, x, order)


@view_rule("unsqueeze")
def unsqueeze(func: Any, x: PairTensor, dim: int) -> PairTensor:
    dim = positive_dim(dim, x.dim() + 1, "unsqueeze")
    layout, strides = x._layout.inserting(dim), list(x.stride())
    strides.insert(dim, x.size(dim) * strides[dim] if dim < x.dim() else 1)
    return view_of(x, x._values.unsqueeze(layout.values_dim(dim)), layout, strides)


def _squeezed_dims(x: PairTensor, dims: int | Sequence[int] | None) -> list[int]:
    named = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    return [axis for axis in (positive_dim(axis, x.dim(), "squeeze") for axis in named) if x.size(axis) == 1]


@view_rule("squeeze")
def squeeze(func: Any, x: PairTensor, dim: int | Sequence[int] | None = None) -> PairTensor:
    layout = x._layout
    dims = [axis for axis in _squeezed_dims(x, dim) if axis not in layout.axes]
    strides = [stride for axis, stride in enumerate(x.stride()) if axis not in dims]
    return view_of(x, x._values.squeeze([layout.values_dim(axis) for axis in dims]), layout.removing(dims), strides)


@front_rule("squeeze")
def squeeze_features(func: Any, x: PairTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """The batch and ragged axes go only if they are named."""
    given = one_list(*listed, *named.values()) if listed or named else None
    dims = [dim for dim in _squeezed_dims(x, given) if given is not None or dim not in x._layout.axes]
    if not any(dim in x._layout.axes for dim in dims):
        return torch.ops.aten.squeeze.dims(x, dims)
    with _torch.torch_function_on():
        return x[tuple(0 if dim in dims else slice(None) for dim in range(x.dim()))]


@view_rule("expand")
def expand(func: Any, x: PairTensor, size: Sequence[int], implicit: bool = False) -> PairTensor:
    extra = len(size) - x.dim()
    layout = x._layout.inserting(0, extra)
    if extra < 0 or any(size[axis] not in (-1, x.size(axis - extra)) for axis in layout.axes):
        raise ValueError(f"expand: {list(x.shape)} cannot become {list(size)}; only feature axes broadcast")
    values = x._values[(slice(None), *[None] * extra)].expand(-1, *layout.features(size))
    return view_of(x, values, layout, x.stride() if values.shape == x._values.shape else None)


@view_rule("slice")
def slice_(
    func: Any, x: PairTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> PairTensor:
    if step == 1 and start in (None, 0) and (end is None or end >= x.size(dim)):
        return alias(func, x)
    return view_of(x, func(x._values, feature_dim(func, x, dim)[1], start, end, step))


@view_rule("select")
def select(func: Any, x: PairTensor, dim: int, index: int) -> PairTensor:
    dim, values_dim = feature_dim(func, x, dim)
    return view_of(x, x._values.select(values_dim, index), x._layout.removing([dim]))


@view_rule("slice_backward", "select_backward")
def scatter_into_zeros(func: Any, grad: PairTensor, sizes: Sequence[int], dim: int, *where: int) -> torch.Tensor:
    dim %= len(sizes)
    layout = grad._layout.inserting(dim, len(sizes) - grad.dim())
    if dim in layout.axes:  # only a slice of the whole axis gets this far
        return grad.clone()
    values_sizes = [layout.count, *layout.features(sizes)]
    return build_pairs(func(grad._values, values_sizes, layout.values_dim(dim), *where), layout)


def _reshaped(func: Any, x: PairTensor, shape: Sequence[int]) -> tuple[PairLayout, list[int]]:
    """The layout and feature sizes under which `shape` keeps the batch and ragged axes whole.

    Plain integers cannot tell an axis of size 1 from its neighbours of size 1. Such an axis keeps its place
    counted from the left if it can, and else from the right.
    """
    layout, old, shift = x._layout, x.shape, len(shape) - x.dim()
    places = sorted(layout.axes)

    def between(sizes: Sequence[int], cuts: Sequence[int]) -> list[Sequence[int]]:
        return [sizes[start + 1 : stop] for start, stop in itertools.pairwise((-1, *cuts, len(sizes)))]

    groups = [math.prod(sizes) for sizes in between(old, places)]
    preferred = [(*places[:kept], *(place + shift for place in places[kept:])) for kept in (3, 2, 1, 0)]
    for new in (*preferred, *itertools.combinations(range(len(shape)), 3)):
        fits = 0 <= new[0] < new[1] < new[2] < len(shape)
        if fits and all(shape[now] in (-1, old[before]) for now, before in zip(new, places, strict=True)):
            parts = list(map(resolve_sizes, between(shape, new), groups))
            if all(part is not None for part in parts):
                features = [size for part in parts for size in part or ()]
                return layout.moved(*(new[places.index(axis)] for axis in layout.axes)), features
    if resolve_sizes(shape, x.numel()) is None:
        raise ValueError(f"{name_of(func)}: shape {list(shape)} is invalid for a tensor of shape {list(old)}")
    raise unsupported_on_pairs(
        func, f"from {list(old)} to {list(shape)}, which mixes the batch or a ragged axis with others"
    )


@view_rule("view", "_unsafe_view", "_reshape_alias")
def view(func: Any, x: PairTensor, shape: Any, strides: Any = None) -> PairTensor:
    if isinstance(shape, torch.dtype):
        if shape.itemsize != x.itemsize:
            feature_dim(func, x, -1)
        return view_of(x, x._values.view(shape))
    layout, features = _reshaped(func, x, shape)
    values = x._values.view(layout.count, *features)
    return view_of(x, values, layout, contiguous_strides(layout.shape(features)) if x.is_contiguous() else None)


@front_rule("view", "reshape")
def reshape(func: Any, x: PairTensor, *listed: Any, **named: Any) -> torch.Tensor:
    shape = one_list(*listed, *named.values())
    if shape and isinstance(shape[0], torch.dtype):
        return torch.ops.aten.view.dtype(x, *shape)
    if shape.count(-1) > 1:
        raise ValueError(f"{name_of(func)}: only one size can be -1, but the shape is {list(shape)}")
    layout, features = _reshaped(func, x, shape)
    return x.reshape(layout.shape(features)) if name_of(func) == "reshape" else x.view(layout.shape(features))


@front_rule("view_as", "reshape_as")
def reshape_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if not isinstance(source, PairTensor):
        raise unsupported_on_pairs(func, "as the model for another tensor")
    return reshape(torch.Tensor.view if name_of(func) == "view_as" else torch.Tensor.reshape, source, other.shape)


@front_rule("flatten")
def flatten(func: Any, x: PairTensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    start, end = (positive_dim(dim, x.dim(), "flatten") for dim in (start_dim, end_dim))
    merged = [dim for dim in range(start, end + 1) if dim not in x._layout.axes]
    if start >= end or len(merged) > end - start:
        return x.flatten(start, end)
    if len(merged) == end - start and all(x.size(dim) == 1 for dim in merged):
        return torch.ops.aten.squeeze.dims(x, merged)
    raise unsupported_on_pairs(func, "when it merges the batch or a ragged axis with others")


def pieces_of(x: PairTensor, values: Sequence[torch.Tensor], layout: PairLayout) -> list[PairTensor]:
    if is_recorded(x):
        pieces = [borrow_pairs(piece, layout) for piece in values]
        for piece in pieces:
            piece._origin = x._origin
        return pieces
    pieces = [view_of(x, piece, layout) for piece in values]
    if not torch.is_grad_enabled():
        return pieces
    # As views made without gradients they refuse an edit that needs them, which `x` would not learn of.
    with torch.no_grad():
        return [torch.ops.aten.alias.default(piece) for piece in pieces]


@front_rule("split", "split_with_sizes", "chunk", "tensor_split")
def split(func: Any, x: PairTensor, *args: Any, **kwargs: Any) -> Any:
    """At the front because an unused piece would get a padded gradient of zeros."""
    dim = args[1] if len(args) > 1 else kwargs.pop("dim", 0)
    pieces = func(unwrap(x), *args[:1], **kwargs, dim=feature_dim(func, x, dim)[1])
    return type(pieces)(pieces_of(x, pieces, x._layout))


def _host_offsets(op: str, layout: PairLayout) -> list[torch.Tensor]:
    offsets = layout.pair_offsets, layout.lines.offsets, layout.columns.offsets
    return [_offsets.host_copy(require_readable(op, part)) for part in offsets]


def _as_matrix(layout: PairLayout, values: torch.Tensor, height: int, width: int) -> torch.Tensor:
    batch, line, column = layout.axes
    return values.unflatten(0, (height, width)).movedim((0, 1), (line - (batch < line), column - (batch < column)))


def matrix_in(op: str, values: torch.Tensor, layout: PairLayout, index: int) -> torch.Tensor:
    """Row `index`, as a view of `values`."""
    if not -layout.rows <= index < layout.rows:
        raise missing_row(op, index, layout.rows)
    pairs, lines, columns = (host[index % layout.rows :][:2].tolist() for host in _host_offsets(op, layout))
    return _as_matrix(layout, values[slice(*pairs)], lines[1] - lines[0], columns[1] - columns[0])


@front_rule("unbind")
def unbind(func: Any, x: PairTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    layout = x._layout
    if positive_dim(dim, x.dim(), "unbind") != layout.axes[0]:
        dim, values_dim = feature_dim(func, x, dim)
        return tuple(pieces_of(x, unwrap(x).unbind(values_dim), layout.removing([dim])))
    counts, heights, widths = (host.diff().tolist() for host in _host_offsets("unbind", layout))
    rows = JaggedTensor.values(x).split_with_sizes(counts) if counts else ()
    return tuple(map(functools.partial(_as_matrix, layout), rows, heights, widths))


@front_rule("tolist")
def tolist(func: Any, x: PairTensor) -> list[Any]:
    """One nested list for each row."""
    on_host: Any = x.detach().cpu()
    return [row.tolist() for row in unbind(func, on_host, x._layout.axes[0])]
