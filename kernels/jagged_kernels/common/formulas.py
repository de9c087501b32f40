"""Elementwise formulas in plain PyTorch. The references compute with them, and second derivatives go through them."""

from collections.abc import Callable
from typing import Any

import torch

# The ops of `row_map_fwd`: functions of a token's `x` and `y`, and of its row's statistics `a` and `b`. For the first
# four the launcher computes those statistics itself.
ROW_MAPS: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x, y, a, b: (x - a).exp() * b,  # the maximum, and 1 / the sum of exponentials
    "log_softmax": lambda x, y, a, b: x - a - b,  # the maximum, and the log of that sum
    "softmax_bwd": lambda x, y, a, b: y * (x - a),  # x is the gradient and y the result; the sum of x * y
    "log_softmax_bwd": lambda x, y, a, b: x - y.exp() * a,  # likewise; the sum of x
    "logsumexp_bwd": lambda x, y, a, b: (x - a).exp().conj() * b,  # the result, and its gradient
    "extreme_bwd": lambda x, y, a, b: (x == a) * b,  # the extreme, and each tie's share of its gradient
    "deviation_bwd": lambda x, y, a, b: (x - a) * b,  # the center, and twice the gradient
}


def differentiate(grad: torch.Tensor, x: Any, d: Any, op: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of an op of `combine_fwd` for the values `x` and the dense operand `d`, token by token."""
    if op in ("add", "sub", "rsub"):
        return -grad if op == "rsub" else grad, -grad if op == "sub" else grad
    if op == "mul":
        return grad * d, grad * x
    if op == "div":
        return grad / d, -grad * (x / d / d)
    return -grad * (d / x / x), grad / x
