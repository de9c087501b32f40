"""Depthwise convolution and pooling of `values [T, C]`, on the windows that `Taps` describes."""

from types import ModuleType
from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import FLOAT_DTYPES, needs_history, on_saved_backend, registered, save
from jagged._ops.taps import TAPS_SCHEMA
from jagged_kernels import reference
from jagged_kernels.common.taps import Taps


def window_launchers(values: torch.Tensor) -> ModuleType:
    return launchers_for(values, values.dtype in FLOAT_DTYPES)


def _fake_windows(values: torch.Tensor, weight: Any, bias: Any, op: str, *geometry: Any) -> list[torch.Tensor]:
    taps = Taps(*geometry)
    dtypes = [values.dtype, taps.tap_dtype()] if op == "max" else [values.dtype]
    return [values.new_empty((taps.window_total, values.size(1)), dtype=dtype) for dtype in dtypes]


@registered(f"windows(Tensor values, Tensor? weight, Tensor? bias, str op, {TAPS_SCHEMA}) -> Tensor[]", _fake_windows)
def _windows(values: torch.Tensor, weight: Any, bias: Any, op: str, *geometry: Any) -> Any:
    return window_launchers(values).windows_fwd(values, weight, bias, op, Taps(*geometry))


@registered(
    f"windows_bwd(Tensor grad, Tensor? operand, str op, {TAPS_SCHEMA}) -> Tensor",
    lambda grad, operand, op, *geometry: grad.new_empty((Taps(*geometry).total, grad.size(1))),
)
def _windows_bwd(grad: torch.Tensor, operand: torch.Tensor | None, op: str, *geometry: Any) -> torch.Tensor:
    return window_launchers(grad).windows_bwd(grad, operand, op, Taps(*geometry))


@registered(
    f"filter_bwd(Tensor grad, Tensor values, {TAPS_SCHEMA}) -> Tensor",
    lambda grad, values, *geometry: grad.new_empty(grad.size(1) * (Taps(*geometry).size + 1)),
)
def _filter_bwd(grad: torch.Tensor, values: torch.Tensor, *geometry: Any) -> torch.Tensor:
    return window_launchers(grad).filter_bwd(grad, values, Taps(*geometry))


def _values_grad(grad: torch.Tensor, operand: torch.Tensor | None, op: str, taps: Taps) -> torch.Tensor:
    if needs_history(grad) or (operand is not None and needs_history(operand)):
        return reference.windows_bwd(grad, operand, op, taps)
    return _windows_bwd(grad, operand, op, *taps)


class _Pool(Function):
    """Gives history to the first of `results`."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, results: list[torch.Tensor], op: str, taps: Taps) -> torch.Tensor:
        save(ctx, results[1] if op == "max" else None, *taps[:2])
        ctx.op, ctx.numbers = op, taps[2:]
        return results[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        winners, *offsets = ctx.saved_tensors
        return _values_grad(grad, winners, ctx.op, Taps(*offsets, *ctx.numbers)), None, None, None


def pool(values: torch.Tensor, op: str, taps: Taps) -> list[torch.Tensor]:
    """The "mean" or "padded_mean" of each window; or its "max", and the tap that holds it."""
    results = _windows(values.detach(), None, None, op, *taps)
    return [_Pool.apply(values, results, op, taps), *results[1:]] if needs_history(values) else results


class _Depthwise(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor, bias: Any, taps: Taps) -> torch.Tensor:
        save(ctx, values, weight, *taps[:2])
        ctx.numbers = taps[2:]
        return _windows(values, weight, bias, "convolve", *taps)[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (values, weight, *offsets), wanted = ctx.saved_tensors, ctx.needs_input_grad
        taps, weight_grad, bias_grad = Taps(*offsets, *ctx.numbers), None, None
        if wanted[1] or wanted[2]:
            is_recorded = needs_history(grad, values)
            both = reference.filter_bwd(grad, values, taps) if is_recorded else _filter_bwd(grad, values, *taps)
            weight_grad, bias_grad = both.split_with_sizes([weight.numel(), weight.size(0)])
            weight_grad, bias_grad = weight_grad.view(weight.shape), bias_grad if wanted[2] else None
        return _values_grad(grad, weight, "convolve", taps) if wanted[0] else None, weight_grad, bias_grad, None


def depthwise(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, taps: Taps) -> torch.Tensor:
    """Convolve each real channel with its own filter of `weight [C, 1, size]`. The operands have one dtype."""
    if needs_history(values, weight) or (bias is not None and needs_history(bias)):
        return _Depthwise.apply(values, weight, bias, taps)
    return _windows(values, weight, bias, "convolve", *taps)[0]
