"""Gated activations, as `a * sigmoid(z) * b`, and their gradient."""

import torch

from jagged_kernels.common.serving import GELU_CUBIC, GELU_LINEAR


def _halves_and_gate(x: torch.Tensor, activation: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    a, b = x.to(torch.promote_types(x.dtype, torch.float32)).tensor_split(2, -1)
    return a, b, torch.sigmoid(a if activation == "silu" else a * (a * a * GELU_CUBIC + GELU_LINEAR))


def gated_fwd(x: torch.Tensor, out: torch.Tensor, activation: str) -> None:
    a, b, gate = _halves_and_gate(x, activation)
    out.copy_(a * gate * b)


def gated_bwd(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    """Differentiable, so it also serves second derivatives."""
    a, b, gate = _halves_and_gate(x, activation)
    bend = a * gate * (1 - gate)
    if activation != "silu":
        bend = bend * a * a * (3 * GELU_CUBIC) + bend * GELU_LINEAR
    return torch.cat([grad * b * (gate + bend), grad * (a * gate)], -1).to(x.dtype).contiguous()
