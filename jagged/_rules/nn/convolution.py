"""Convolutions along the ragged axis. Each row is padded on its own, and no window sees two rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base.checks import require_memory_for
from jagged._ops.convolution import Options, convolve
from jagged._ops.taps import tap_product
from jagged._ops.windows import depthwise, window_launchers
from jagged._rules.generic.dtypes import autocast, autocast_off, is_autocast
from jagged._rules.nn.windows import (
    Line,
    Window,
    is_mostly_gaps,
    one_integer,
    require_long_rows,
    resized,
    taps_between,
    two_integers,
)
from jagged._rules.registry import FUNCTION, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged_kernels import reference
from jagged_kernels.common.taps import Taps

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


def _window(func: Any, span: int, stride: int, padding: Option | str) -> Window:
    if padding != "same":
        width = 0 if padding == "valid" else one_integer(func, "padding", padding, 0)
        return Window(span, stride, width, width)
    if stride != 1:
        raise ValueError(f"{name_of(func)}: padding='same' needs a stride of 1, but it is {stride}")
    return Window(span, 1, (span - 1) // 2, span // 2)


def _checked(func: Any, x: JaggedTensor, weight: torch.Tensor, bias: Any, groups: int, transposed: bool) -> Any:
    """The values, weight and bias after autocast, with the checks that torch's dense operator makes on the line."""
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
    return values, weight, bias


def _by_taps(
    func: Any, x: JaggedTensor, weight: torch.Tensor, bias: Any, groups: int, taps: Taps, transposed: bool
) -> torch.Tensor:
    values, weight, bias = _checked(func, x, weight, bias, groups, transposed)
    windows, source = (values, None) if transposed else (None, values)
    result = tap_product(windows, source, weight, groups, taps)
    return result if bias is None else result + bias


def _has_depthwise_kernel(x: JaggedTensor) -> bool:
    """Elsewhere torch's dense operator is faster than the reference, and is what an exported program should hold."""
    return window_launchers(x._values) is not reference and not torch.compiler.is_exporting()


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
    window = _window(func, span, stride, padding)
    layout, total = window.result(func, x)
    if weight.shape[:2] == (groups, 1) and _has_depthwise_kernel(x):
        values, weight, bias = _checked(func, x, weight, bias, groups, transposed=False)
        return wrap_result(depthwise(values, weight, bias, window.taps(x, layout, total, dilation)), layout)
    if not window.suits_line(x, total):
        taps = window.taps(x, layout, total, dilation)
        return wrap(_by_taps(func, x, weight, bias, groups, taps, transposed=False), layout)
    line, laid = window.lay(x, unwrap(x), weight, dilation)
    laid, weight, bias = autocast(laid, weight, bias)
    outputs = convolve(laid, weight, bias, Options(stride, dilation, groups))
    return wrap_result(line.pick(outputs, layout, total), layout)


@implements("conv2d")
def conv2d(
    func: Any,
    x: JaggedTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    groups: int = 1,
) -> JaggedTensor:
    """The line is one tall image, channels-last, whichever spatial axis is the ragged one."""
    if not isinstance(x, JaggedTensor) or isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise unsupported(func, "as the weight or the bias")
    if x.dim() != 4 or x._layout.axes not in ((0, 2), (0, 3)):
        raise unsupported(func, "other than as [B, C, j, W] or [B, C, H, j]")
    if weight.dim() != 4 or 0 in weight.shape[2:] or x.size(1) != weight.size(1) * groups:
        raise ValueError(f"{name_of(func)}: the weight {list(weight.shape)} does not fit the input {list(x.shape)}")
    dilations, strides = two_integers(func, "dilation", dilation, 1), two_integers(func, "stride", stride, 1)
    paddings = (padding, padding) if isinstance(padding, str) else two_integers(func, "padding", padding, 0)
    spans = [apart * (size - 1) + 1 for apart, size in zip(dilations, weight.shape[2:], strict=True)]
    window, across = (_window(func, spans[axis], strides[axis], paddings[axis]) for axis in (0, 1))
    if x._layout.axes[1] == 3:
        weight, window, across, dilations = weight.mT, across, window, dilations[::-1]
    window.require_one_in_each_row(func, x)
    layout, total = window.result(func, x)
    if not window.suits_line(x, total):
        raise unsupported(func, "when the padding or the stride is far longer than the rows")
    values = unwrap(x).mT
    if across.after != across.before:
        values = F.pad(values, (0, 0, 0, across.after - across.before))
    line, laid = window.lay(x, values, weight, dilations[0])
    options = Options(window.stride, dilations[0], groups, across=(across.stride, across.before, dilations[1]))
    laid, weight, bias = autocast(laid, weight, bias)
    picked = line.pick(convolve(laid, weight, bias, options), layout, total)
    return wrap(picked.mT.contiguous(), layout)  # models go on to merge channels and frequencies with `view`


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
        require_long_rows(func, x, -((growth - 1) // step), f"a padding of {cut}", unless_empty=True)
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
    rank = call["weight"].dim()
    if rank != 3 and (rank != 4 or call["transposed"]):
        raise unsupported(func, "with this many spatial axes")
    operands = [call[name] for name in ("input", "weight", "bias", "stride", "padding")]
    with autocast_off(device := call["weight"].device, not is_autocast("convolution", device)):
        if call["transposed"]:
            return conv_transpose1d(func, *operands, call["output_padding"], call["groups"], call["dilation"])
        return (conv1d if rank == 3 else conv2d)(func, *operands, call["dilation"], call["groups"])


@implements("conv_tbc", route=FUNCTION)
def conv_tbc(func: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, pad: int = 0) -> torch.Tensor:
    return conv1d(func, x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)
