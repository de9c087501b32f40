"""Operators that act on feature axes alone, and so run on the values unchanged."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice
from jagged._base.checks import positive_dim
from jagged._rules.generic.broadcasting import align, require_only_first, wrap_all
from jagged._rules.generic.dims import DimArgument, implements_along, one_operand, several_operands
from jagged._tensor.autograd import unwrap, wrap, wrap_result
from jagged._tensor.rule_table import implements, unsupported
from jagged._tensor.tensor import JaggedTensor

_FFTS = " ".join(f"fft_{name}" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
_ALONG = [
    (one_operand, DimArgument(1, -1), "glu"),
    (one_operand, DimArgument(2, -1), _FFTS),
    (one_operand, DimArgument(2, (-2, -1)), "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2"),
    (one_operand, DimArgument(2), "fft_fftn fft_ifftn fft_rfftn fft_irfftn"),
    (several_operands, DimArgument(2), "cross"),
    (several_operands, DimArgument(2, -1), "linalg_cross"),
]
for _rule, _dim, _names in _ALONG:
    implements_along(_names)(functools.partial(_rule, _dim))


def trailing_features(x: JaggedTensor) -> int:
    """How many of the last axes are feature axes."""
    return x._values.dim() - max(x._layout.axes)


def last_axes_advice(x: JaggedTensor, count: int) -> str:
    return advice.MOVE_BATCH if x._layout.axes[0] >= x.dim() - count else advice.EACH_ROW


def last_axes(count: int, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """An operator that reads the last `count` axes, and may replace them."""
    require_only_first(func, x, args, kwargs)
    if count > trailing_features(x):
        raise unsupported(
            func,
            "when the last axes, on which it acts, include the batch or the ragged axis",
            last_axes_advice(x, count),
        )
    return wrap_all(func(unwrap(x), *args, **kwargs), x._layout)


for _count, _names in ((0, "one_hot bucketize isin"), (2, "tril triu")):
    implements(*_names.split())(functools.partial(last_axes, _count))


@implements("diag_embed")
def diag_embed(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    dims = [positive_dim(dim, x.dim() + 1, "diag_embed") for dim in (dim1, dim2)]
    if min(dims) <= max(x._layout.axes):
        raise unsupported(func, "unless dim1 and dim2 follow the batch and ragged axes")
    return last_axes(1, func, x, offset, *(dim - x.dim() - 1 for dim in dims))


@implements("linalg_vander", dispatch=False)
def vander(func: Any, x: JaggedTensor, *, N: int | None = None) -> Any:
    """`N` is by default the size of the last axis, which along the ragged one differs by row."""
    if N is None and not trailing_features(x):
        raise unsupported(func, "without N when the last axis is the batch or the ragged axis", "Give N.")
    return wrap(func(unwrap(x), N=N), x._layout)


@implements("embedding")
def embedding(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`F.embedding` takes the indices first, and ATen the table."""
    if func is torch.nn.functional.embedding:
        return last_axes(0, func, *args, **kwargs)
    weight, *rest = args
    ids = rest.pop(0) if rest else kwargs.pop("indices")
    require_only_first(func, ids, [weight], kwargs)
    return wrap(func(weight, unwrap(ids), *rest, **kwargs), ids._layout)


@implements("pad", "constant_pad_nd", front=False)
def pad_features(func: Any, x: JaggedTensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    pad = list(pad)
    while len(pad) > 2 and pad[-2:] == [0, 0]:
        del pad[-2:]
    return last_axes(len(pad) // 2, func, x, pad, *args, **kwargs)


@implements("bilinear", dispatch=False)
def bilinear(func: Any, first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not all(isinstance(x, JaggedTensor) and trailing_features(x) for x in (first, second)):
        raise unsupported(func, "unless both inputs are jagged, with features last")
    layout, operands = align(func, (first, second))
    return wrap_result(func(*operands, *args, **kwargs), layout)
