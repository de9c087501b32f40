"""cat along the batch axis, the ragged axis or a feature axis, and stack."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jagged import _offsets
from jagged._arguments import positive_dim, require_same_device
from jagged._layout import Layout, larger
from jagged._ops import cat as kernels
from jagged._ops.indices import uniform_offsets
from jagged._routing import implements, unsupported
from jagged._rules.broadcasting import common_layout, gather_dense
from jagged._tensor import JaggedTensor, unwrap, wrap

_INT32_LIMIT = 2**31


@implements("cat", "concat", "concatenate")
def cat(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0, axis: int | None = None) -> torch.Tensor:
    """Along the batch or the ragged axis, a dense tensor counts as rows of one length."""
    require_same_device("cat", tensors)
    x = next(tensor for tensor in tensors if isinstance(tensor, JaggedTensor))
    layout, dim = x._layout, positive_dim(dim if axis is None else axis, x.dim(), "cat")
    tensors = [tensor for tensor in kernels.promoted(tensors) if not kernels.is_placeholder(tensor)]
    if any(isinstance(tensor, JaggedTensor) and tensor._layout.axes != layout.axes for tensor in tensors):
        raise ValueError("cat: the tensors have their batch and ragged axes in different places; transpose them alike")
    batch, ragged = layout.axes
    free_dims = (ragged,) if dim == ragged else (dim, ragged, batch)
    kernels.require_same_sizes(tensors, free_dims)
    if dim not in layout.axes:
        return _cat_features(func, tensors, dim)

    parts, offsets = zip(*(_as_rows(tensor, x) for tensor in tensors), strict=True)
    totals, bounds = [part.size(0) for part in parts], [tensor.size(ragged) for tensor in tensors]
    narrow = x._offsets.dtype is torch.int32 and sum(totals) < _INT32_LIMIT
    dtype = torch.int32 if narrow else torch.int64
    if dim == ragged:
        joined = _offsets.derive(_add_offsets, offsets, dtype)
        return wrap(kernels.cat_rows(list(parts), list(offsets)), Layout(joined, layout.rows, sum(bounds), layout.axes))
    appended = _offsets.derive(functools.partial(_append_offsets, totals), offsets, dtype)
    rows = sum(tensor.size(batch) for tensor in tensors)
    return wrap(kernels.cat(list(parts), 0), Layout(appended, rows, functools.reduce(larger, bounds), layout.axes))


def _cat_features(func: Any, tensors: Sequence[torch.Tensor], dim: int) -> JaggedTensor:
    x, layout, rank = common_layout(func, tensors)
    parts = []
    for tensor in tensors:
        if isinstance(tensor, JaggedTensor):
            parts.append(unwrap(tensor))
        else:
            part = gather_dense(func, tensor, x, layout, rank)
            parts.append(part.expand(x._values.size(0), *part.shape[1:]))
    return wrap(kernels.cat(parts, layout.values_dim(dim)), layout)


def _as_rows(tensor: torch.Tensor, x: JaggedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and offsets."""
    if isinstance(tensor, JaggedTensor):
        return unwrap(tensor), tensor._offsets
    dense = x._layout.standardize(tensor)
    return dense.flatten(0, 1), uniform_offsets(x._offsets, dense.size(0), dense.size(1))


def _add_offsets(offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    if len(offsets) == 2 and offsets[0].dtype is offsets[1].dtype is dtype:
        return offsets[0] + offsets[1]
    return torch.stack(list(offsets)).sum(0, dtype=dtype)


def _append_offsets(totals: Sequence[int], offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    shifts = itertools.accumulate(totals)
    later = [part[1:].to(dtype) + shift for part, shift in zip(offsets[1:], shifts, strict=False)]
    return torch.cat([offsets[0].to(dtype), *later])


@implements("stack")
def stack(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0, axis: int | None = None) -> torch.Tensor:
    """The new axis is a feature axis, wherever it stands."""
    dim = dim if axis is None else axis
    if not any(isinstance(tensor, JaggedTensor) for tensor in tensors):
        return torch.stack(list(tensors), dim)
    if len({tensor.dim() for tensor in tensors}) != 1:
        raise unsupported(func, "and tensors of another rank")
    return cat(func, [tensor.unsqueeze(dim) for tensor in tensors], dim)
