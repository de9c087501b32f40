"""RMS normalisation of `x [..., d]`, alone or after adding a residual."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, registered, save
from jagged._ops.serving.overlap import require_apart


@registered("rmsnorm(Tensor x, Tensor weight, float eps) -> Tensor", lambda x, weight, eps: x.new_empty(x.shape))
def _rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    launchers_for(x).rmsnorm_fwd(x, weight, None, out, None, eps)
    return out


@registered(
    "rmsnorm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda grad, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
)
def _rmsnorm_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return launchers_for(x).rmsnorm_bwd(grad, x, weight, eps)


@registered(
    "add_rmsnorm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
def add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    launchers_for(x).rmsnorm_fwd(x, weight, residual, out, total, eps)
    return out, total


@registered("add_rmsnorm_(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps) -> ()", lambda *_: None)
def add_rmsnorm_(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    require_apart("fused_add_rmsnorm", {"input": x, "residual": residual}, {"weight": weight})
    launchers_for(x).rmsnorm_fwd(x, weight, residual, x, residual, eps)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        save(ctx, x, weight)
        ctx.eps = eps
        return _rmsnorm(x, weight, eps)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        gradients = (
            launchers_for(x, has_kernel=False).rmsnorm_bwd if needs_history(grad, x, weight) else _rmsnorm_backward
        )
        return *gradients(grad, x, weight, ctx.eps), None


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return _RmsNorm.apply(x, weight, eps) if needs_history(x, weight) else _rmsnorm(x, weight, eps)
