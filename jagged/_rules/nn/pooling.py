"""1-D pooling. Along the ragged axis no window sees two rows, and indices count from the start of each row."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._base.checks import require_memory_for
from jagged._ops.windows import pool
from jagged._rules.generic.lengths import for_each_token, positions_in
from jagged._rules.nn.windows import Window, one_integer
from jagged._rules.registry import implements
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import larger
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result


def pools(*names: str) -> Any:
    """Register a rule that pools along the ragged axis. Along a feature axis, torch's operator runs on the values."""

    def register(along_rows: Any) -> Rule:
        @functools.wraps(along_rows)
        def rule(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
            if x.dim() > 3:
                raise ValueError(f"{name_of(func)}: expected 2 or 3 axes, but the shape is {list(x.shape)}")
            if x._layout.axes[0] == x.dim() - 1:
                raise unsupported(func, "along the batch axis")
            if x._layout.axes[1] == x.dim() - 1:
                return along_rows(Call(func, (x, *args), kwargs), x)
            pooled = func(unwrap(x).unsqueeze(1), *args, **kwargs)
            if isinstance(pooled, tuple):
                return tuple(wrap(part.squeeze(1), x._layout) for part in pooled)
            return wrap(pooled.squeeze(1), x._layout)

        return implements(*names)(rule)

    return register


def _channels(x: JaggedTensor) -> torch.Tensor:
    """The values as `[total, C]`."""
    if x.is_complex() or x.dtype is torch.bool:
        raise RuntimeError(f"pooling is not defined for {x.dtype}")
    return unwrap(x) if x.dim() == 3 else unwrap(x).unsqueeze(1)


def _like(values: torch.Tensor, x: JaggedTensor, layout: Layout) -> JaggedTensor:
    return wrap_result(values if x.dim() == 3 else values.squeeze(1), layout)


def window_of(call: Call) -> tuple[Window, int, int]:
    """The window, its number of taps and their dilation."""
    size = one_integer(call.func, "kernel_size", call["kernel_size"], 1)
    stride = size if call["stride"] in (None, [], ()) else one_integer(call.func, "stride", call["stride"], 1)
    padding = one_integer(call.func, "padding", call["padding"] or 0, 0)
    dilation = 1 if call["dilation"] is None else one_integer(call.func, "dilation", call["dilation"], 1)
    if padding > size // 2:
        raise ValueError(f"{call.name}: padding must be at most half of kernel_size, {size}, but it is {padding}")
    span = dilation * (size - 1) + 1
    return Window(span, stride, padding, padding, call["ceil_mode"], skips_empty_rows=True), size, dilation


@pools("avg_pool1d")
def avg_pool1d(call: Call, x: JaggedTensor) -> JaggedTensor:
    return _average(call, x, with_padding=call["count_include_pad"])


def _average(call: Call, x: JaggedTensor, with_padding: bool) -> JaggedTensor:
    window = window_of(call)[0]
    layout, total = window.result(call.func, x)
    (means,) = pool(_channels(x), "padded_mean" if with_padding else "mean", window.taps(x, layout, total, 1))
    return _like(means, x, layout)


@pools("max_pool1d", "max_pool1d_with_indices")
def max_pool1d(call: Call, x: JaggedTensor) -> Any:
    maxima, indices = _maximum(call, x, with_indices=call.name.endswith("indices"))
    return maxima if indices is None else (maxima, indices)


def _maximum(call: Call, x: JaggedTensor, with_indices: bool = False) -> tuple[JaggedTensor, JaggedTensor | None]:
    window, _, dilation = window_of(call)
    layout, total = window.result(call.func, x)
    maxima, taps = pool(_channels(x), "max", window.taps(x, layout, total, dilation))
    if not with_indices:
        return _like(maxima, x, layout), None
    first = positions_in(layout.offsets, total)[:, None] * window.stride - window.before
    return _like(maxima, x, layout), _like(first.add(taps, alpha=dilation), x, layout)


@pools("lp_pool1d")
def lp_pool1d(call: Call, x: JaggedTensor) -> JaggedTensor:
    power = call["norm_type"]
    if math.isinf(power):
        sign = math.copysign(1, power)
        largest = _maximum(call, wrap(unwrap(x).abs() * sign, x._layout))[0]
        return wrap(unwrap(largest) * sign, largest._layout)
    means = _average(call, wrap(unwrap(x).pow(power), x._layout), with_padding=True)
    sums = unwrap(means) * window_of(call)[1]
    # As in torch, a window that sums to 0 passes on no gradient.
    return wrap(sums.where(sums != 0, 0).pow(1 / power), means._layout)


def _adaptive_windows(call: Call, x: JaggedTensor) -> tuple[JaggedTensor, torch.Tensor]:
    """The windows as rows `[B * n + 1, j, C]`, and where each starts in its row, `[B, n]`.

    Neighbouring windows share at most one value. A last row takes what is left of that bound, which spares a read.
    """
    count = one_integer(call.func, "output_size", call["output_size"], 1)
    values, source, rows = _channels(x), x._offsets, x._layout.rows
    total = values.size(0)
    require_memory_for(rows * count, values)
    spare = rows * (count - 1) if total else 0

    def edges(offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled = offsets.diff()[:, None] * torch.arange(count + 1, device=offsets.device)
        return scaled[:, :-1] // count, (scaled[:, 1:] + count - 1) // count

    def running_sums(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        first, end = edges(parents[0])
        return torch.cat([offsets_cache.running_sums((end - first).flatten()), first.new_full((1,), total + spare)])

    first = edges(source)[0]
    if count == 1:
        return wrap(values, x._layout.moved(0, 1)), first
    offsets = offsets_cache.derive(running_sums, [source], torch.int64)
    # Tokens past the last row, which only unchecked offsets leave, need a start too.
    starts = F.pad((source[:-1, None] + first).flatten(), (0, 2))
    places = (for_each_token(starts, offsets, total + spare) + positions_in(offsets, total + spare)).clamp(0, total - 1)
    return wrap(values.index_select(0, places), sequences(offsets, rows * count + 1, larger(x.max_len, spare))), first


def _by_row(pooled: torch.Tensor, x: JaggedTensor, first: torch.Tensor) -> torch.Tensor:
    """`[windows, C]` as a dense tensor with the axes of `x`."""
    pooled = pooled[: first.numel()].unflatten(0, first.shape)
    return x._layout.restore(pooled if x.dim() == 3 else pooled.squeeze(2)).contiguous()


@pools("adaptive_avg_pool1d")
def adaptive_avg_pool1d(call: Call, x: JaggedTensor) -> torch.Tensor:
    """The result is dense. An empty row gives NaN, as its mean does."""
    windows, first = _adaptive_windows(call, x)
    with torch_private.torch_function_on():
        return _by_row(windows.mean(1), x, first)


@pools("adaptive_max_pool1d", "adaptive_max_pool1d_with_indices")
def adaptive_max_pool1d(call: Call, x: JaggedTensor) -> Any:
    """The result is dense. An empty row gives the lowest value at index -1, as its maximum does."""
    windows, first = _adaptive_windows(call, x)
    with torch_private.torch_function_on():
        maxima, indices = windows.max(1)
    if call.func is F.adaptive_max_pool1d:  # ATen's operator of this name always gives the indices
        return _by_row(maxima, x, first)
    return _by_row(maxima, x, first), _by_row(indices[: first.numel()] + first.reshape(-1, 1), x, first)
