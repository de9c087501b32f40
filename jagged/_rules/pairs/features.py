"""Operators on the last axes, and joins along a feature axis, of a tensor with two ragged axes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base.checks import positive_dim
from jagged._ops import pairs
from jagged._rules.generic.features import last_axes_advice
from jagged._rules.pairs.broadcasting import common_pairs, for_each_pair, require_only_first, wrap_all
from jagged._rules.pairs.pointwise import pointwise
from jagged._tensor.autograd import unwrap
from jagged._tensor.pairs import PairTensor, implements_on_pairs, unsupported_on_pairs, wrap_pairs
from jagged._tensor.rule_table import name_of


def last_axes(count: int, func: Any, x: PairTensor, /, *args: Any, **kwargs: Any) -> Any:
    """An operator that reads the last `count` axes, and may replace them."""
    require_only_first(func, x, args, kwargs)
    if max(x._layout.axes) >= x.dim() - count:
        raise unsupported_on_pairs(
            func, "when the last axes, on which it acts, include the batch or a ragged axis", last_axes_advice(x, count)
        )
    return wrap_all(func(unwrap(x), *args, **kwargs), x._layout)


implements_on_pairs("one_hot", "bucketize", "isin")(functools.partial(last_axes, 0))


@implements_on_pairs("layer_norm", "rms_norm")
def layer_norm(func: Any, x: PairTensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return last_axes(len(normalized_shape), func, x, normalized_shape, *args, **kwargs)


@implements_on_pairs("embedding")
def embedding(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`F.embedding` takes the indices first, and ATen the table."""
    if func is F.embedding:
        return last_axes(0, func, *args, **kwargs)
    weight, *rest = args
    ids = rest.pop(0) if rest else kwargs.pop("indices")
    require_only_first(func, ids, [weight], kwargs)
    return wrap_pairs(func(weight, unwrap(ids), *rest, **kwargs), ids._layout)


@implements_on_pairs("tril", "triu")
def triangle(func: Any, x: PairTensor, diagonal: int = 0) -> Any:
    layout, last_two = x._layout, (x.dim() - 2, x.dim() - 1)
    if max(layout.axes) < last_two[0] or layout.axes[0] in last_two:
        return last_axes(2, func, x, diagonal)
    if min(layout.axes[1:]) < last_two[0]:
        kept = func(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
        return pointwise(torch.Tensor.masked_fill, x, ~kept, 0)
    # Each line's marks are a window of one step function, which spares a position for each pair.
    keeps_first = (name_of(func) == "tril") != layout.is_transposed
    width, positions = layout.columns.max_len, pairs.rows_and_positions(layout.lines)[1]
    step_at = positions + ((-diagonal if layout.is_transposed else diagonal) + keeps_first)
    place = torch.arange(2 * width, device=x.device)
    step = place >= width if keeps_first else place < width
    dropped = pairs.read_lines(step, width - step_at.clamp(0, width), layout)
    values = unwrap(x)
    return wrap_pairs(values.masked_fill(dropped.view(layout.count, *[1] * (values.dim() - 1)), 0), layout)


@implements_on_pairs("cat", "concat", "concatenate")
def cat(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> PairTensor:
    layout, rank = common_pairs(func, tensors)
    dim = positive_dim(dim, rank, name_of(func))
    if dim == layout.axes[0]:
        raise unsupported_on_pairs(func, "along the batch axis", "Join the tensors that they were computed from.")
    if dim in layout.axes:
        raise unsupported_on_pairs(func, "along one of them")
    if any(tensor.dim() != rank for tensor in tensors):
        raise ValueError(f"{name_of(func)}: the tensors need one rank, not {[list(x.shape) for x in tensors]}")
    parts = [for_each_pair(func, tensor, layout, rank) for tensor in tensors]
    return wrap_pairs(torch.cat(parts, layout.values_dim(dim)), layout)


@implements_on_pairs("stack")
def stack(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> PairTensor:
    """The new axis is a feature axis, wherever it stands."""
    return cat(func, [tensor.unsqueeze(dim) for tensor in tensors], dim)
