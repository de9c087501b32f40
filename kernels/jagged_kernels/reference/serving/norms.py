"""RMS normalisation over the last axis, and its gradients."""

import torch


def _inverse_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    mean = x.square().mean(-1, keepdim=True) + eps
    return mean.masked_fill(mean == 0, torch.inf).rsqrt()


def rmsnorm_fwd(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    total: torch.Tensor | None,
    eps: float,
) -> None:
    z = x.to(torch.promote_types(x.dtype, torch.float32))
    if residual is not None and total is not None:
        z = z + residual
        total.copy_(z)
    out.copy_(z * _inverse_rms(z, eps) * weight)


def rmsnorm_bwd(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Differentiable, so it also serves second derivatives."""
    wide = torch.promote_types(x.dtype, torch.float32)
    grad, x = grad.to(wide), x.to(wide)
    scale = _inverse_rms(x, eps)
    normal, weighted = x * scale, grad * weight
    x_grad = (weighted - normal * (weighted * normal).mean(-1, keepdim=True)) * scale
    return x_grad.to(weight.dtype).contiguous(), (grad * normal).sum_to_size(weight.shape).to(weight.dtype)
