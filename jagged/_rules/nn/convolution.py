"""1-D convolutions along the ragged axis. Each row is padded on its own, and no window sees two rows."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import require_memory_for
from jagged._ops.convolution import Options, convolve
from jagged._ops.library import needs_history
from jagged._ops.taps import Taps, tap_product
from jagged._rules.generic.dtypes import autocast, autocast_off, is_autocast
from jagged._rules.nn.windows import Line, Window, is_mostly_gaps, one_integer, resized, taps_between
from jagged._rules.registry import FUNCTION, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap

Option = int | Sequence[int]


def _require_signals(func: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, channels: int) -> None:
    if not isinstance(x, JaggedTensor) or isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise unsupported(func, "as the weight or the bias")
    if x.dim() != 3 or x._layout.axes != (0, 2):
        raise ValueError(
            f"{name_of(func)}: expected [B, C, j] with the ragged axis last, but in {list(x.shape)} the batch and "
            f"ragged axes are {x._layout.axes}; from [B, j, C], use x.transpose(1, 2)"
        )
    if weight.dim() != 3 or weight.size(2) == 0 or x.size(1) != channels:
        raise ValueError(f"{name_of(func)}: the weight {list(weight.shape)} does not fit the input {list(x.shape)}")


def _span(func: Any, weight: torch.Tensor, dilation: Option) -> tuple[int, int]:
    """How many places the kernel covers, and the dilation."""
    dilation = one_integer(func, "dilation", dilation, 1)
    return dilation * (weight.size(2) - 1) + 1, dilation


def _by_taps(
    func: Any, x: JaggedTensor, weight: torch.Tensor, bias: Any, groups: int, taps: Taps, transposed: bool
) -> torch.Tensor:
    """The values of the result, with the checks that torch's dense operator makes on the line."""
    values, weight, bias = autocast(unwrap(x), weight, bias)
    channels = weight.size(1) * groups if transposed else weight.size(0)
    if groups < 1 or weight.size(0) % groups:
        raise ValueError(f"{name_of(func)}: {groups} groups do not divide the weight {list(weight.shape)}")
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{name_of(func)}: the bias must be [{channels}], but it is {list(bias.shape)}")
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None and (operand.dtype, operand.device) != (values.dtype, values.device):
            raise ValueError(
                f"{name_of(func)}: the input is {values.dtype} on {values.device}, "
                f"but the {name} is {operand.dtype} on {operand.device}"
            )
    windows, source = (values, None) if transposed else (None, values)
    result = tap_product(windows, source, weight, groups, taps)
    return result if bias is None else result + bias


@implements("conv1d")
def conv1d(
    func: Any,
    x: JaggedTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    groups: int = 1,
) -> JaggedTensor:
    _require_signals(func, x, weight, bias, weight.shape[1:2].numel() * groups)
    (span, dilation), stride = _span(func, weight, dilation), one_integer(func, "stride", stride, 1)
    if padding == "same":
        if stride != 1:
            raise ValueError(f"{name_of(func)}: padding='same' needs a stride of 1, but it is {stride}")
        window = Window(span, 1, (span - 1) // 2, span // 2)
    else:
        width = 0 if padding == "valid" else one_integer(func, "padding", padding, 0)
        window = Window(span, stride, width, width)
    layout, total = window.result(func, x)
    if taps := window.taps(x, layout, total, dilation):
        return wrap(_by_taps(func, x, weight, bias, groups, taps, transposed=False), layout)
    line, values = window.line(x), unwrap(x)
    if needs_history(weight) and not window.covers_all(dilation):
        # The windows that are left out have a gradient of 0, which times a NaN would still reach the weight.
        values = values.masked_fill(window.uncovered(x, dilation)[:, None], 0)
    laid, weight, bias = autocast(line.lay(values, window.before, span), weight, bias)
    outputs = convolve(laid, weight, bias, Options(stride, dilation, groups))
    return wrap(line.pick(outputs, layout, total), layout)


@implements("conv_transpose1d")
def conv_transpose1d(
    func: Any,
    x: JaggedTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Option = 1,
    padding: Option = 0,
    output_padding: Option = 0,
    groups: int = 1,
    dilation: Option = 1,
) -> JaggedTensor:
    """Here the gaps keep apart what the rows write. An empty row stays empty."""
    _require_signals(func, x, weight, bias, weight.shape[:1].numel())
    (span, dilation), step = _span(func, weight, dilation), one_integer(func, "stride", stride, 1)
    cut, extra = one_integer(func, "padding", padding, 0), one_integer(func, "output_padding", output_padding, 0)
    growth = span + extra - 2 * cut - step

    def lengths(old: torch.Tensor) -> torch.Tensor:
        return (old * step + growth).clamp(min=0) * (old > 0)

    if step == 1 and growth == 0:
        layout, total = x._layout, x._values.size(0)
    else:
        layout, total = resized(func, x, lengths, x.max_len * step + growth)
    gap = (span + extra - 1) // step
    # The last value of a row fills a whole stride of the line, which is a gap too if the kernel is shorter.
    if is_mostly_gaps(x, total, gap, max(span, step), step):
        if extra >= max(step, dilation):
            raise ValueError(f"{name_of(func)}: output_padding must be below the stride or dilation, but it is {extra}")
        require_memory_for(total, x._values)
        taps = taps_between((layout, total), (x._layout, x._values.size(0)), weight.size(2), step, dilation, cut)
        return wrap(_by_taps(func, x, weight, bias, groups, taps, transposed=True), layout)
    line = Line(x, gap)
    laid, weight, bias = autocast(line.lay(unwrap(x), 0, 1), weight, bias)
    outputs = convolve(laid, weight, bias, Options(step, dilation, groups, True, extra))
    return wrap(line.pick(outputs, layout, total, step, cut), layout)


@implements("convolution")
def convolution(func: Any, *args: Any, **kwargs: Any) -> JaggedTensor:
    call = Call(func, args, kwargs)
    if call["weight"].dim() != 3:
        raise unsupported(func, "with more than one spatial axis")
    operands = [call[name] for name in ("input", "weight", "bias", "stride", "padding")]
    with autocast_off(device := call["weight"].device, not is_autocast("convolution", device)):
        if call["transposed"]:
            return conv_transpose1d(func, *operands, call["output_padding"], call["groups"], call["dilation"])
        return conv1d(func, *operands, call["dilation"], call["groups"])


@implements("conv_tbc", route=FUNCTION)
def conv_tbc(func: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, pad: int = 0) -> torch.Tensor:
    return conv1d(func, x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)
