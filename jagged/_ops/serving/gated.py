"""Gated activations of `x [..., 2 * d]`. The activation is "silu" or "gelu_tanh"."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, registered, save
from jagged._ops.serving.overlap import require_apart


def _new_half(x: torch.Tensor, activation: str) -> torch.Tensor:
    *leading, width = x.shape
    return x.new_empty((*leading, width // 2))


@registered("gated(Tensor x, str activation) -> Tensor", _new_half)
def _gated(x: torch.Tensor, activation: str) -> torch.Tensor:
    out = _new_half(x, activation)
    launchers_for(x).gated_fwd(x, out, activation)
    return out


@registered("gated_into(Tensor x, Tensor(a!) out, str activation) -> ()", lambda *_: None)
def gated_into(x: torch.Tensor, out: torch.Tensor, activation: str) -> None:
    require_apart(f"{activation}_and_mul", {"out": out}, {"input": x})
    launchers_for(x).gated_fwd(x, out, activation)


@registered(
    "gated_backward(Tensor grad, Tensor x, str activation) -> Tensor", lambda grad, x, activation: x.new_empty(x.shape)
)
def _gated_backward(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    return launchers_for(x).gated_bwd(grad, x, activation)


class _Gated(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, activation: str) -> torch.Tensor:
        save(ctx, x)
        ctx.activation = activation
        return _gated(x, activation)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (x,) = ctx.saved_tensors
        gradient = launchers_for(x, has_kernel=False).gated_bwd if needs_history(grad, x) else _gated_backward
        return gradient(grad, x, ctx.activation), None


def gated(x: torch.Tensor, activation: str) -> torch.Tensor:
    return _Gated.apply(x, activation) if needs_history(x) else _gated(x, activation)
