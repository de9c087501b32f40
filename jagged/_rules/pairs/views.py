"""Views of a tensor with two ragged axes. As with one, those with a single output go through dispatch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._rules.generic.lengths import missing_row, require_readable
from jagged._rules.shape import reshape as reshaping
from jagged._rules.shape import views as one_axis
from jagged._structure import offsets_cache
from jagged._structure.layout import contiguous_strides, resolve_sizes
from jagged._tensor import rule_table
from jagged._tensor.pairs import PairLayout, PairTensor, implements_on_pairs, unsupported_on_pairs
from jagged._tensor.rule_table import Builtin, name_of
from jagged._tensor.tensor import JaggedTensor

view_rule = functools.partial(implements_on_pairs, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements_on_pairs, dispatch=False)


for _name in """
    alias view_as_real view_as_complex permute transpose unsqueeze squeeze expand slice select slice_backward
    select_backward
""".split():
    view_rule(_name)(rule_table.dispatch_rules[_name].rule)
view_rule("detach", derivative=Builtin.ABSENT)(one_axis.detach)
front_rule("expand")(rule_table.front_rules["expand"])
front_rule("broadcast_to")(one_axis.broadcast_to)
front_rule("split", "split_with_sizes", "chunk", "tensor_split")(one_axis.split_features)


@front_rule("squeeze")
def squeeze_features(func: Any, x: PairTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """The batch and ragged axes go only if they are named."""
    given = one_list(*listed, *named.values()) if listed or named else None
    dims = [dim for dim in one_axis.squeezed_dims(x, given) if given is not None or dim not in x._layout.axes]
    if not any(dim in x._layout.axes for dim in dims):
        return torch.ops.aten.squeeze.dims(x, dims)
    with torch_private.torch_function_on():
        return x[tuple(0 if dim in dims else slice(None) for dim in range(x.dim()))]


def _reshaped(func: Any, x: PairTensor, shape: Sequence[int]) -> tuple[PairLayout, Sequence[int]]:
    if (reshaped := reshaping.regrouped(x, shape)) is not None:
        return cast(Any, reshaped)
    old = x.shape
    if resolve_sizes(shape, x.numel()) is None:
        raise ValueError(f"{name_of(func)}: shape {list(shape)} is invalid for a tensor of shape {list(old)}")
    raise unsupported_on_pairs(
        func, f"from {list(old)} to {list(shape)}, which mixes the batch or a ragged axis with others"
    )


@view_rule("view", "_unsafe_view", "_reshape_alias")
def view(func: Any, x: PairTensor, shape: Any, strides: Any = None) -> torch.Tensor:
    if isinstance(shape, torch.dtype):
        return reshaping.view(func, x, shape)
    layout, features = _reshaped(func, x, shape)
    values = x._values.view(layout.count, *features)
    strides = contiguous_strides(layout.shape(features)) if x.is_contiguous() else None
    return one_axis.view_of(x, values, cast(Any, layout), strides)


@front_rule("view", "reshape")
def reshape(func: Any, x: PairTensor, *listed: Any, **named: Any) -> torch.Tensor:
    shape = reshaping.given_shape(func, *listed, *named.values())
    if shape and isinstance(shape[0], torch.dtype):
        return torch.ops.aten.view.dtype(x, *shape)
    layout, features = _reshaped(func, x, shape)
    copy = name_of(func) == "reshape"
    if reshaping.has_unit_axis(x):
        return reshaping.reshape_features(x, layout.axes, features, copy)
    return x.reshape(layout.shape(features)) if copy else x.view(layout.shape(features))


@front_rule("view_as", "reshape_as")
def reshape_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if not isinstance(source, PairTensor):
        raise unsupported_on_pairs(func, "as the model for another tensor")
    return reshape(torch.Tensor.view if name_of(func) == "view_as" else torch.Tensor.reshape, source, other.shape)


@front_rule("flatten")
def flatten(func: Any, x: PairTensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    start, end = (positive_dim(dim, x.dim(), "flatten") for dim in (start_dim, end_dim))
    merged = [dim for dim in range(start, end + 1) if dim not in x._layout.axes]
    if start >= end:
        return x.flatten(start, end)
    if len(merged) > end - start:
        # A view would have to guess where a batch or ragged axis of size 1 goes.
        layout = x._layout.removing(range(start, end))
        shape = [*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]]
        return reshaping.reshape_features(x, layout.axes, layout.features(shape), copy=True)
    if len(merged) == end - start and all(x.size(dim) == 1 for dim in merged):
        return torch.ops.aten.squeeze.dims(x, merged)
    raise unsupported_on_pairs(func, "when it merges the batch or a ragged axis with others")


def _host_offsets(op: str, layout: PairLayout) -> list[torch.Tensor]:
    offsets = layout.pair_offsets, layout.lines.offsets, layout.columns.offsets
    return [offsets_cache.host_copy(require_readable(op, part)) for part in offsets]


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
        return one_axis.unbind(func, x, dim)
    counts, heights, widths = (host.diff().tolist() for host in _host_offsets("unbind", layout))
    rows = JaggedTensor.values(x).split_with_sizes(counts) if counts else ()
    return tuple(map(functools.partial(_as_matrix, layout), rows, heights, widths))


@front_rule("tolist")
def tolist(func: Any, x: PairTensor) -> list[Any]:
    """One nested list for each row."""
    on_host: Any = x.detach().cpu()
    return [row.tolist() for row in unbind(func, on_host, x._layout.axes[0])]
