"""1-D pooling. Along the ragged axis no window sees two rows, and indices count from the start of each row."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._base.checks import require_memory_for
from jagged._ops.convolution import as_image, from_image
from jagged._ops.library import wide_dtype
from jagged._ops.taps import Taps, lowest_value, tap_argmax, tap_product
from jagged._rules.generic.lengths import for_each_token, positions_in
from jagged._rules.nn.windows import Window, one_integer
from jagged._rules.registry import implements
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import larger
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap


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
    return unwrap(x) if x.dim() == 3 else unwrap(x).unsqueeze(1)


def _like(values: torch.Tensor, x: JaggedTensor, layout: Layout) -> JaggedTensor:
    return wrap(values if x.dim() == 3 else values.squeeze(1), layout)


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


def _first_taps(window: Window, layout: Layout, total: int) -> torch.Tensor:
    """Where each window starts in its row, which is negative in the padding."""
    return positions_in(layout.offsets, total).clamp(min=0) * window.stride - window.before


@pools("avg_pool1d")
def avg_pool1d(call: Call, x: JaggedTensor) -> JaggedTensor:
    return _average(call, x, with_padding=call["count_include_pad"])


def _average(call: Call, x: JaggedTensor, with_padding: bool) -> JaggedTensor:
    window, size, _ = window_of(call)
    (layout, total), values = window.result(call.func, x), _channels(x)
    taps = window.taps(x, layout, total, 1)
    uniform = not (taps or window.ceil_mode) and (with_padding or not window.before)
    if not uniform and values.is_floating_point():  # sums may overflow half precision where means would not
        values = values.to(wide_dtype(values.dtype))
    if taps:
        pooled = tap_product(None, values, values.new_ones(()).expand(values.size(1), 1, size), values.size(1), taps)
    else:
        line = window.line(x)
        image = as_image(line.lay(values, window.before, size))
        if not uniform and torch.compiler.is_exporting() and values.is_floating_point():
            pooled = F.avg_pool2d(image, (1, size), (1, window.stride)) * size  # ONNX would drop the divisor
        else:
            pooled = F.avg_pool2d(image, (1, size), (1, window.stride), divisor_override=None if uniform else 1)
        pooled = line.pick(from_image(pooled), layout, total)
    if not uniform:
        first, margin = _first_taps(window, layout, total), window.before if with_padding else 0
        ends = for_each_token(F.pad(x.lengths(), (0, 1)), layout.offsets, total) + margin
        counts = (first + size).minimum(ends) - first.clamp(min=-margin)
        pooled = pooled.div(counts[:, None], rounding_mode=None if x.is_floating_point() else "trunc").to(x.dtype)
    return _like(pooled, x, layout)


@pools("max_pool1d", "max_pool1d_with_indices")
def max_pool1d(call: Call, x: JaggedTensor) -> Any:
    maxima, indices = _maximum(call, x, with_indices=call.name.endswith("indices"))
    return maxima if indices is None else (maxima, indices)


def _maximum(call: Call, x: JaggedTensor, with_indices: bool = False) -> tuple[JaggedTensor, JaggedTensor | None]:
    window, size, dilation = window_of(call)
    layout, total = window.result(call.func, x)
    if taps := window.taps(x, layout, total, dilation):
        return _maximum_by_taps(x, layout, taps, with_indices)
    line, lowest = window.line(x), lowest_value(x.dtype)
    laid = line.lay(_channels(x), window.before, window.span)
    if window.before or window.ceil_mode:  # otherwise no window that counts sees a gap
        real = line.lay(laid.new_ones((line.total, 1), dtype=torch.bool), window.before, window.span)
        laid = laid.masked_fill_(~real, lowest)
    image = as_image(laid.detach())
    found = F.max_pool2d(image, (1, size), (1, window.stride), 0, (1, dilation), return_indices=True)
    maxima = line.pick(from_image(found[0]), layout, total)
    if not (with_indices or laid.requires_grad):
        return _like(maxima, x, layout), None
    # Where all of a window is `lowest`, the padding ties with the values, and torch picks the first real one.
    first = _first_taps(window, layout, total)
    origins = line.pick(torch.arange(found[0].size(3), device=x.device), layout, total) * window.stride - first
    first_real = (origins + first.where(first >= 0, first % dilation))[:, None]
    winners = first_real.where(maxima == lowest, line.pick(from_image(found[1]), layout, total))
    indices = _like(winners - origins[:, None], x, layout) if with_indices else None
    return _like(laid.gather(0, winners) if laid.requires_grad else maxima, x, layout), indices


def _maximum_by_taps(
    x: JaggedTensor, layout: Layout, taps: Taps, with_indices: bool
) -> tuple[JaggedTensor, JaggedTensor | None]:
    values = _channels(x)
    winners = tap_argmax(values.detach(), *taps)
    padded = torch.cat([values, values.new_full((1, values.size(1)), lowest_value(x.dtype))])
    maxima = _like(padded.gather(0, winners), x, layout)
    if not with_indices:
        return maxima, None
    # A dilated window can step over its whole row. Torch then gives its first tap that is not before the row.
    first, start, _ = (part[:, None] for part in taps.windows())
    indices = (winners - start).where(winners < taps.total, first.where(first >= 0, first % taps.dilation))
    return maxima, _like(indices, x, layout)


@pools("lp_pool1d")
def lp_pool1d(call: Call, x: JaggedTensor) -> JaggedTensor:
    """The root is taken after the windows across gaps are left out: at 0 its derivative is infinite."""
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
