"""Convolve one tap of the kernel at a time, for calls whose padding, dilation or stride dwarfs the rows.

Each step gathers one value for every window. No padding is ever stored, so memory follows the values and the windows,
and time the windows times the taps. Nothing reads the device, and every sum has a fixed order.
"""

from typing import Any

import torch
import torch.nn.functional as F

from jagged._ops.function import Function
from jagged._ops.library import on_saved_backend, registered, save, wide_dtype
from jagged_kernels.common.taps import Taps
from jagged_kernels.common.tokens import without_autocast

TAPS_SCHEMA = (
    "Tensor offsets, Tensor window_offsets, SymInt total, SymInt window_total, SymInt max_len, SymInt max_windows, "
    "SymInt size, int stride, int dilation, int before"
)


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return wide_dtype(dtype) if dtype.is_floating_point else dtype


def _convolve(values: torch.Tensor, weight: torch.Tensor, groups: int, taps: Taps) -> torch.Tensor:
    values, weight = F.pad(values, (0, 0, 0, 1)).unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    sums = values.new_zeros((taps.window_total, *weight.shape[:2]), dtype=_accumulator(values.dtype))
    for tap, tokens in taps.tokens():
        sums += torch.einsum("ngi,goi->ngo", values.index_select(0, tokens), weight[..., tap])
    return sums.flatten(1).to(values.dtype)


def _transpose(windows: torch.Tensor, weight: torch.Tensor, groups: int, taps: Taps) -> torch.Tensor:
    """Within one tap no two windows meet at a value, so the order in which a GPU adds cannot matter."""
    windows, weight = windows.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    sums = windows.new_zeros((taps.total + 1, groups * weight.size(2)), dtype=_accumulator(windows.dtype))
    for tap, tokens in taps.tokens():
        sums.index_add_(0, tokens, torch.einsum("ngo,goi->ngi", windows, weight[..., tap]).flatten(1).to(sums.dtype))
    return sums[:-1].to(windows.dtype, copy=True)


def _correlate(windows: torch.Tensor, values: torch.Tensor, groups: int, taps: Taps) -> torch.Tensor:
    windows, values = windows.unflatten(1, (groups, -1)), F.pad(values, (0, 0, 0, 1)).unflatten(1, (groups, -1))
    weight = values.new_zeros((groups, windows.size(2), values.size(2), taps.size))
    for tap, tokens in taps.tokens():
        weight[..., tap] = torch.einsum("ngo,ngi->goi", windows, values.index_select(0, tokens))
    return weight.flatten(0, 1)


def _fake_product(windows: Any, values: Any, weight: Any, groups: int, *geometry: Any) -> torch.Tensor:
    taps = Taps(*geometry)
    if windows is None:
        return values.new_empty((taps.window_total, weight.size(0)))
    if values is None:
        return windows.new_empty((taps.total, groups * weight.size(1)))
    return values.new_empty((windows.size(1), values.size(1) // groups, taps.size))


@registered(
    f"tap_product(Tensor? windows, Tensor? values, Tensor? weight, int groups, {TAPS_SCHEMA}) -> Tensor", _fake_product
)
def _tap_product(windows: Any, values: Any, weight: Any, groups: int, *geometry: Any) -> torch.Tensor:
    taps = Taps(*geometry)
    with without_autocast(taps.offsets.device):
        if windows is None:
            return _convolve(values, weight, groups, taps)
        if values is None:
            return _transpose(windows, weight, groups, taps)
        return _correlate(windows, values, groups, taps)


class _TapProduct(Function):
    @staticmethod
    def forward(ctx: Any, windows: Any, values: Any, weight: Any, groups: int, taps: Taps) -> torch.Tensor:
        save(ctx, windows, values, weight, *taps[:2])
        ctx.groups, ctx.numbers = groups, taps[2:]
        return _tap_product(windows, values, weight, groups, *taps)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        *given, offsets, window_offsets = ctx.saved_tensors
        operands, taps = [grad if x is None else x.conj() for x in given], Taps(offsets, window_offsets, *ctx.numbers)
        grads = [
            _TapProduct.apply(*operands[:place], None, *operands[place + 1 :], ctx.groups, taps) if wanted else None
            for place, wanted in enumerate(ctx.needs_input_grad[:3])
        ]
        return *grads, None, None


def tap_product(
    windows: torch.Tensor | None, values: torch.Tensor | None, weight: torch.Tensor | None, groups: int, taps: Taps
) -> torch.Tensor:
    """Whichever is None of `windows [window_total, O]`, `values [total, I]` and `weight [O, I / groups, size]`.

    That is a convolution, its transpose, or its weight's gradient. Each one's gradients are the other two.
    """
    return _TapProduct.apply(windows, values, weight, groups, taps)
