"""2-D pooling with one ragged axis, as 1-D pooling along the width and then along the height.

A maximum, a mean and torch's divisors all factor that way. In that order a tie also goes where torch sends it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._ops.library import wide_dtype
from jagged._rules.generic.dtypes import widened
from jagged._rules.nn.pooling import window_of
from jagged._rules.nn.windows import two_integers
from jagged._rules.registry import implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap

Options = dict[str, Any]


def along_spatial_axis(x: torch.Tensor, dim: int, change: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """Apply a 1-D operator on `[N, C, L]`, which treats channels alike, along any axis but the batch."""
    if not isinstance(x, JaggedTensor):
        moved = x.movedim(dim, -1)
        changed = change(moved.flatten(1, -2) if x.dim() > 2 else moved[:, None])
        return changed.reshape(*moved.shape[:-1], changed.size(-1)).movedim(-1, dim)
    values, layout = unwrap(x), x._layout
    if dim != layout.axes[1]:
        return wrap(along_spatial_axis(values, layout.values_dim(dim), change), layout)
    signals = wrap(values.flatten(1), layout.moved(0, 2))
    with torch_private.torch_function_on():
        changed = change(signals)
    if isinstance(changed, JaggedTensor):
        return wrap(unwrap(changed).unflatten(1, values.shape[1:]), changed._layout.moved(*layout.axes))
    return layout.restore(changed.mT.unflatten(2, values.shape[1:])).contiguous()


def _images(call: Call) -> JaggedTensor:
    x = call["input"]
    if x.dim() not in (3, 4):
        raise ValueError(f"{call.name}: expected 3 or 4 axes, but the shape is {list(x.shape)}")
    if x._layout.axes[0] >= x.dim() - 2:
        raise unsupported(call.func, "along the batch axis")
    if not x.is_floating_point():
        raise unsupported(call.func, f"of {x.dtype}")
    return widened(call.name, x)  # type: ignore[no-any-return]


def _by_axis(x: torch.Tensor, pool: Any, options: Sequence[Options | None]) -> torch.Tensor:
    for dim, own in ((x.dim() - 1, options[1]), (x.dim() - 2, options[0])):
        if own is not None:
            x = along_spatial_axis(x, dim, functools.partial(pool, **own))
    return x


def _windows(call: Call, x: JaggedTensor, pool: Any, **shared: Any) -> list[Options]:
    """The options of the 1-D `pool` along each axis, once every row is known to hold a window."""
    least = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    pairs = {
        name: two_integers(call.func, name, call[name], least[name])
        for name in least
        if call[name] not in (None, [], ())
    }
    options = [{name: pair[axis] for name, pair in pairs.items()} | shared for axis in (0, 1)]
    if (axis := x._layout.axes[1] - x.dim()) >= -2:
        window_of(Call(pool, (), options[axis]))[0].require_one_in_each_row(call.func, x)
    return options


def _converted(x: torch.Tensor, dtype: torch.dtype) -> Any:
    with torch_private.torch_function_on():
        return x.to(dtype)


def _average(call: Call, x: JaggedTensor, with_padding: bool) -> torch.Tensor:
    if call["divisor_override"] is not None:
        raise unsupported(call.func, "with divisor_override")
    options = _windows(call, x, F.avg_pool1d, ceil_mode=call["ceil_mode"], count_include_pad=with_padding)
    return _by_axis(_converted(x, wide_dtype(x.dtype)), F.avg_pool1d, options)


@implements("avg_pool2d")
def avg_pool2d(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = _images(call := Call(func, args, kwargs))
    return _converted(_average(call, x, call["count_include_pad"]), x.dtype)


@implements("max_pool2d")
def max_pool2d(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    x = _images(call := Call(func, args, kwargs))
    return _by_axis(x, F.max_pool1d, _windows(call, x, F.max_pool1d, ceil_mode=call["ceil_mode"]))


@implements("lp_pool2d")
def lp_pool2d(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = _images(call := Call(func, args, kwargs))
    if math.isinf(power := call["norm_type"]):
        raise unsupported(func, "with an infinite norm")
    means: Any = _average(call, wrap(powers := unwrap(x).pow(power), x._layout), with_padding=True)
    sums = unwrap(means) * math.prod(two_integers(func, "kernel_size", call["kernel_size"], 1))
    # As in torch, a window that sums to 0 passes on no gradient.
    return wrap(sums.where(sums != 0, 0).pow(1 / power).to(powers.dtype), means._layout)


def _adaptive(call: Call, x: JaggedTensor, pool: Any) -> torch.Tensor:
    """The result is dense, unless None keeps the ragged axis."""
    given = call["output_size"]
    sizes = given if isinstance(given, (list, tuple)) else (given, given)
    if len(sizes) != 2:
        raise ValueError(f"{call.name}: output_size must be one size or two, but it is {given}")
    if all(size is None for size in sizes):
        return wrap(unwrap(x).clone(), x._layout)
    return _by_axis(x, pool, [None if size is None else {"output_size": size} for size in sizes])


@implements("adaptive_avg_pool2d")
def adaptive_avg_pool2d(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = _images(call := Call(func, args, kwargs))
    return _converted(_adaptive(call, _converted(x, wide_dtype(x.dtype)), F.adaptive_avg_pool1d), x.dtype)


@implements("adaptive_max_pool2d")
def adaptive_max_pool2d(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if func is not F.adaptive_max_pool2d:  # ATen's operator of this name always gives the indices
        raise unsupported(func, "with indices")
    return _adaptive(call := Call(func, args, kwargs), _images(call), F.adaptive_max_pool1d)
