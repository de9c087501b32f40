"""cat along the batch axis, the ragged axis or a feature axis, and stack."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import positive_dim, require_same_device
from jagged._ops import cat as kernels
from jagged._ops.indices import uniform_offsets
from jagged._rules.lowering.broadcasting import align_per_value
from jagged._rules.registry import ANY, MOVES, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import sequences
from jagged._structure.size import larger
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor, wrap_result


@implements("cat concat concatenate", effect=MOVES)
def cat(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Along the batch or the ragged axis, a dense tensor counts as rows of one length."""
    x = tensors[list(map(type, tensors)).index(JaggedTensor)]
    assert isinstance(x, JaggedTensor)
    dim = positive_dim(dim, x.dim(), "cat")
    if dim == x._layout.axes[1] and _differ_only_in_lengths(tensors, x):
        return _cat_ragged(list(tensors), x)
    if len(tensors) == 2 and dim == x._layout.axes[1] and (appended := _appended(x, tensors[1])) is not None:
        return appended
    is_uniform = True
    for tensor in tensors:
        if type(tensor) is not JaggedTensor or tensor._layout is not x._layout:
            is_uniform = False
            if type(tensor) is JaggedTensor and tensor._layout.axes != x._layout.axes:
                return _cat_crossed(func, tensors, dim)
    tensors = _alike(tensors, x, dim)
    if dim == x._layout.axes[1]:
        return _cat_ragged(tensors, x)
    if dim == x._layout.axes[0]:
        return _cat_batch(tensors, x)
    if is_uniform:
        return wrap_result(kernels.cat(list(map(unwrap, tensors)), x._layout.values_dim(dim)), x._layout)  # type: ignore[arg-type]
    return _cat_features(func, tensors, dim)


def _appended(x: JaggedTensor, dense: torch.Tensor) -> JaggedTensor | None:
    """As a step of decoding extends its cache. None unless `dense` is a plain tensor that fits as it is."""
    layout, values = x._layout, x._values
    if not type(dense) is type(values) is torch.Tensor or dense.dim() != values.dim() + 1:
        return None
    rows, count, *features = (dense := layout.standardize(dense)).shape
    if (rows, dense.dtype, dense.device, *features) != (layout.rows, values.dtype, values.device, *values.shape[1:]):
        return None
    offsets = [old := x._offsets, uniform_offsets(old, rows, count)]
    new = _joined_offsets(offsets, offsets_cache.dtype_for(old, values.size(0) + rows * count))
    joined = kernels.cat_rows([unwrap(x), dense.flatten(0, 1)], offsets)
    return wrap_result(joined, sequences(new, rows, layout.max_len + count, layout.axes))


def _differ_only_in_lengths(tensors: Sequence[torch.Tensor], x: JaggedTensor) -> bool:
    """The usual case, which is quicker to see in the values and layouts than in the wrappers."""
    form = _form(x)
    return all(type(tensor) is JaggedTensor and (tensor is x or _form(tensor) == form) for tensor in tensors)


def _form(x: JaggedTensor) -> tuple[Any, ...]:
    values, layout = x._values, x._layout
    return values.dtype, values.device, layout.axes, layout.rows, values.shape[1:]


def _alike(tensors: Sequence[torch.Tensor], x: JaggedTensor, dim: int) -> list[torch.Tensor]:
    """The tensors in one dtype and without placeholders, once they are found to fit together."""
    axes, dtype, device, regular = x._layout.axes, x.dtype, x.device, True
    for tensor in tensors:
        regular = regular and tensor.dtype is dtype and tensor.device == device and tensor.dim() != 1
    if not regular:
        require_same_device("cat", tensors)
        tensors = [tensor for tensor in kernels.promoted(tensors) if not kernels.is_placeholder(tensor)]
    kernels.require_same_sizes(tensors, (dim,) if dim == axes[1] else (dim, *axes))
    return list(tensors)


def _cat_crossed(func: Any, tensors: Sequence[torch.Tensor], dim: int) -> JaggedTensor:
    """Along a feature axis, tensors whose ragged axes stand in different places give one that has both."""
    layouts = [tensor._layout for tensor in tensors if isinstance(tensor, JaggedTensor)]
    if len({layout.axes[0] for layout in layouts}) > 1 or any(dim in layout.axes for layout in layouts):
        raise ValueError("cat: the tensors have their batch and ragged axes in different places; transpose alike")
    if len({tensor.dim() for tensor in tensors}) > 1:
        raise ValueError(f"cat: the tensors need one rank, not {[list(tensor.shape) for tensor in tensors]}")
    return _cat_features(func, kernels.promoted(tensors), dim)


def _cat_features(func: Any, tensors: Sequence[torch.Tensor], dim: int) -> JaggedTensor:
    layout, parts = align_per_value(func, tensors)
    return wrap_result(kernels.cat(parts, layout.values_dim(dim)), layout)


def _cat_ragged(tensors: list[torch.Tensor], x: JaggedTensor) -> JaggedTensor:
    parts, offsets, dtype = _as_rows(tensors, x)
    bound = sum([tensor.shape[x._layout.axes[1]] for tensor in tensors])
    layout = sequences(_joined_offsets(offsets, dtype), x._layout.rows, bound, x._layout.axes)
    return wrap_result(kernels.cat_rows(parts, offsets), layout)


def _cat_batch(tensors: list[torch.Tensor], x: JaggedTensor) -> JaggedTensor:
    parts, offsets, dtype = _as_rows(tensors, x)
    rows, bounds = ([tensor.shape[axis] for tensor in tensors] for axis in x._layout.axes)
    appended = offsets_cache.derive(
        functools.partial(_append_offsets, [part.shape[0] for part in parts]), offsets, dtype
    )
    offsets_cache.rearranged(appended, lambda *numbers: torch.cat(numbers), *offsets)
    return wrap_result(
        kernels.cat(parts, 0), sequences(appended, sum(rows), functools.reduce(larger, bounds), x._layout.axes)
    )


def _as_rows(
    tensors: list[torch.Tensor], x: JaggedTensor
) -> tuple[list[torch.Tensor], list[torch.Tensor], torch.dtype]:
    """Each tensor's values and offsets, and a dtype for the result's offsets: `x`'s if the total fits it."""
    parts, offsets, like = [], [], x._layout.offsets
    for tensor in tensors:
        if type(tensor) is JaggedTensor:
            parts.append(unwrap(tensor))
            offsets.append(tensor._offsets)
        else:
            dense = x._layout.standardize(tensor)
            parts.append(dense.flatten(0, 1))
            offsets.append(uniform_offsets(like, dense.size(0), dense.size(1)))
    return parts, offsets, offsets_cache.dtype_for(like, sum([part.shape[0] for part in parts]))


def _joined_offsets(offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return offsets_cache.shared(offsets, ("cat", dtype), lambda: offsets_cache.derive(_add_offsets, offsets, dtype))


def _add_offsets(offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    if len(offsets) == 2 and offsets[0].dtype is offsets[1].dtype is dtype:
        return offsets[0] + offsets[1]
    return torch.stack(list(offsets)).sum(0, dtype=dtype)


def _append_offsets(totals: Sequence[int], offsets: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    shifts = itertools.accumulate(totals)
    later = [part[1:].to(dtype) + shift for part, shift in zip(offsets[1:], shifts, strict=False)]
    return torch.cat([offsets[0].to(dtype), *later])


@implements("stack", takes=ANY)
def stack(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """The new axis is a feature axis, wherever it stands."""
    if not any(isinstance(tensor, JaggedTensor) for tensor in tensors):
        return torch.stack(list(tensors), dim)
    if len({tensor.dim() for tensor in tensors}) != 1:
        raise unsupported(func, "and tensors of another rank")
    return dispatch.call(torch.cat, [tensor.unsqueeze(dim) for tensor in tensors], dim)  # type: ignore[no-any-return]
