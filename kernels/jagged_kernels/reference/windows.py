"""The references for `jagged_kernels.layers.windows`. Each step gathers or scatters one tap of every window."""

import torch

from jagged_kernels.common.reduction_dtypes import accumulator_for, extreme_value
from jagged_kernels.common.taps import Taps


def _with_spare(values: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """One more token stands for the padding."""
    return torch.cat([values, values.new_full((1, values.size(1)), fill)])


def _counts(op: str, taps: Taps, first: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
    margin = taps.before if op == "padded_mean" else 0
    return ((first + taps.size).minimum(length + margin) - first.clamp(min=-margin)).clamp(min=1)[:, None]


def _maxima(values: torch.Tensor, taps: Taps) -> list[torch.Tensor]:
    windows, lowest = taps.windows(), extreme_value(values.dtype, False)
    values, maxima = _with_spare(values, lowest), values.new_full((taps.window_total, values.size(1)), lowest)
    first_real = ((-windows[0]).clamp(min=0) + taps.dilation - 1) // taps.dilation
    winners = first_real[:, None].to(taps.tap_dtype()).expand(maxima.shape)
    for tap, tokens in taps.tokens(windows):
        found = values.index_select(0, tokens)
        wins = (found > maxima) | (found != found)  # ONNX has no `isnan` for integers
        maxima, winners = torch.where(wins, found, maxima), winners.masked_fill(wins, tap)
    return [maxima, winners.contiguous()]


def windows_fwd(
    values: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, op: str, taps: Taps
) -> list[torch.Tensor]:
    if op == "max":
        return _maxima(values, taps)
    windows, values, wide = taps.windows(), _with_spare(values), accumulator_for(values.dtype, values.dtype)
    sums = values.new_zeros((taps.window_total, values.size(1)), dtype=wide)
    for tap, tokens in taps.tokens(windows):
        found = values.index_select(0, tokens)
        sums += found if weight is None else found.to(wide) * weight[:, 0, tap]
    if op != "convolve":
        rounding = None if wide is not torch.int64 else "trunc"
        sums = sums.div(_counts(op, taps, windows[0], windows[2]), rounding_mode=rounding)
    return [(sums if bias is None else sums + bias).to(values.dtype)]


def windows_bwd(grad: torch.Tensor, operand: torch.Tensor | None, op: str, taps: Taps) -> torch.Tensor:
    """Autograd can follow this. Within one tap no two windows meet, so the order in which a GPU adds cannot matter."""
    windows, terms = taps.windows(), grad.to(accumulator_for(grad.dtype, grad.dtype))
    sums = terms.new_zeros(taps.total + 1, grad.size(1))
    if operand is None:
        terms = terms / _counts(op, taps, windows[0], windows[2])
    for tap, tokens in taps.tokens(windows):
        if operand is None:
            sums.index_add_(0, tokens, terms)
        else:
            sums.index_add_(0, tokens, terms.where(operand == tap, 0) if op == "max" else terms * operand[:, 0, tap])
    return sums[:-1].to(grad.dtype, copy=True)


def filter_bwd(grad: torch.Tensor, values: torch.Tensor, taps: Taps) -> torch.Tensor:
    """Autograd can follow this too."""
    terms, values = grad.to(accumulator_for(grad.dtype, grad.dtype)), _with_spare(values)
    sums = terms.new_zeros(grad.size(1), taps.size)
    for tap, tokens in taps.tokens():
        sums[:, tap] = (terms * values.index_select(0, tokens)).sum(0)
    return torch.cat([sums.flatten(), terms.sum(0)]).to(grad.dtype)
