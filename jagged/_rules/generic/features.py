"""Operators that act on feature axes alone, and so run on the values unchanged."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice
from jagged._base.checks import positive_dim
from jagged._ops import levels as level_ops
from jagged._rules.generic.dims import one_operand, several_operands
from jagged._rules.lowering.broadcasting import align, require_only_first, wrap_all
from jagged._rules.registry import DISPATCH, FUNCTION, RAGGED_AXES, SOUND, implements
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result

_FFTS = " ".join(f"fft_{name}" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
implements(
    "glu",
    _FFTS,
    "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2",
    "fft_fftn fft_ifftn fft_rfftn fft_irfftn",
    derivative=SOUND,
    takes=RAGGED_AXES,
)(one_operand)
implements("cross linalg_cross", derivative=SOUND, takes=RAGGED_AXES)(several_operands)


def trailing_features(x: JaggedTensor) -> int:
    """How many of the last axes are feature axes."""
    return x.dim() - 1 - max(x._layout.axes)


def last_axes_advice(x: JaggedTensor, count: int) -> str:
    return advice.MOVE_BATCH if x._layout.axes[0] >= x.dim() - count else advice.EACH_ROW


def last_axes(count: int, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """An operator that reads the last `count` axes, and may replace them."""
    require_only_first(func, x, args, kwargs)
    if count > trailing_features(x):
        case = "when the last axes, on which it acts, include the batch or the ragged axis"
        raise unsupported(func, case, last_axes_advice(x, count))
    return wrap_all(func(unwrap(x), *args, **kwargs), x._layout)


def on_first_values(func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> JaggedTensor:
    return wrap_result(func(unwrap(x), *args, **kwargs), x._layout)


def is_only_first(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return type(args[0]) is JaggedTensor and JaggedTensor not in map(type, (*args[1:], *kwargs.values()))


def last_axis(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """Specialize an operator that reads the last axis of its first operand."""
    return on_first_values if is_only_first(args, kwargs) and trailing_features(args[0]) else rule


implements("one_hot bucketize isin", takes=RAGGED_AXES, acts_on=0)(functools.partial(last_axes, 0))


@implements("tril triu", takes=RAGGED_AXES, acts_on=2, in_place=True)
def triangle(func: Any, x: JaggedTensor, diagonal: int = 0) -> Any:
    layout, last_two = x._layout, (x.dim() - 2, x.dim() - 1)
    if len(layout.ragged) != 2 or layout.is_nested or max(layout.axes) < last_two[0] or layout.axes[0] in last_two:
        return last_axes(2, func, x, diagonal)
    if min(layout.ragged_dims) < last_two[0]:
        kept = func(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
        return dispatch.call(torch.Tensor.masked_fill, x, ~kept, 0)
    # Each segment's marks are a window of one step function, which spares a position for each value.
    is_transposed = layout.axes[1] > layout.axes[2]
    keeps_first = (name_of(func) == "tril") != is_transposed
    width, (positions,) = layout.bounds[1], level_ops.coordinates(layout, 0)[1]
    step_at = positions + ((-diagonal if is_transposed else diagonal) + keeps_first)
    place = torch.arange(2 * width, device=x.device)
    dropped = level_ops.read_segments(
        place >= width if keeps_first else place < width, width - step_at.clamp(0, width), layout
    )
    values = unwrap(x)
    return wrap(values.masked_fill(dropped.view(layout.count, *[1] * (values.dim() - 1)), 0), layout)


@implements("diag_embed", takes=RAGGED_AXES)
def diag_embed(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    dims = [positive_dim(dim, x.dim() + 1, "diag_embed") for dim in (dim1, dim2)]
    if min(dims) <= max(x._layout.axes):
        raise unsupported(func, "unless dim1 and dim2 follow the batch and ragged axes")
    return last_axes(1, func, x, offset, *(dim - x.dim() - 1 for dim in dims))


@implements("linalg_vander", route=FUNCTION)
def vander(func: Any, x: JaggedTensor, *, N: int | None = None) -> Any:
    """`N` is by default the size of the last axis, which along the ragged one differs by row."""
    if N is None and not trailing_features(x):
        raise unsupported(func, "without N when the last axis is the batch or the ragged axis", "Give N.")
    return wrap(func(unwrap(x), N=N), x._layout)


@implements("embedding", takes=RAGGED_AXES, acts_on=0)
def embedding(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`F.embedding` takes the indices first, and ATen the table."""
    if func is torch.nn.functional.embedding:
        return last_axes(0, func, *args, **kwargs)
    weight, *rest = args
    ids = rest.pop(0) if rest else kwargs.pop("indices")
    require_only_first(func, ids, [weight], kwargs)
    return wrap(func(weight, unwrap(ids), *rest, **kwargs), ids._layout)


@implements("pad constant_pad_nd", route=DISPATCH, takes=RAGGED_AXES, acts_on=lambda call: len(call["pad"]) // 2)
def pad_features(func: Any, x: JaggedTensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    pad = list(pad)
    while len(pad) > 2 and pad[-2:] == [0, 0]:
        del pad[-2:]
    return last_axes(len(pad) // 2, func, x, pad, *args, **kwargs)


@implements("bilinear", route=FUNCTION, takes=RAGGED_AXES, acts_on=1)
def bilinear(func: Any, first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not all(isinstance(x, JaggedTensor) and trailing_features(x) for x in (first, second)):
        raise unsupported(func, "unless both inputs are jagged, with features last")
    layout, operands = align(func, (first, second))
    return wrap_result(func(*operands, *args, **kwargs), layout)
