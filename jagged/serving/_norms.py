"""RMS normalisation."""

import torch

from jagged._base.checks import require_same_device
from jagged._ops.serving import norms
from jagged.serving._checks import features_of, require_real
from jagged.serving._operands import dense, edit_in_place, entry, like, require_same_rows, values_of


@entry()
def rmsnorm(input: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`input * weight / sqrt(mean(input^2) + eps)`, with the mean over the last axis.

    `input` is `[..., d]`, or jagged `[B, j, ..., d]`, and `weight [d]` has its dtype. The result has the form of
    `input`, and is rounded once. Both operands get gradients.

    >>> from jagged import serving
    >>> serving.rmsnorm(torch.tensor([[3.0, 4.0]]), torch.tensor([1.0, 2.0]))
    tensor([[0.8485, 2.2627]])
    """
    x = _checked("rmsnorm", input, weight)
    return like(input, norms.rmsnorm(x, weight, require_real("rmsnorm", "eps", eps, positive=False)))


@entry()
def fused_add_rmsnorm(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> None:
    """In place: `residual` becomes `input + residual`, and `input` becomes `rmsnorm` of that sum before rounding.

    `input` and `residual` are both `[..., d]`, or both jagged `[B, j, ..., d]`, and must not overlap. `weight` is
    `[d]`. All have one dtype. There is no gradient.

    >>> from jagged import serving
    >>> x, residual = torch.tensor([[1.0, 1.0]]), torch.tensor([[2.0, 3.0]])
    >>> serving.fused_add_rmsnorm(x, residual, torch.tensor([1.0, 2.0]))
    >>> x, residual
    (tensor([[0.8485, 2.2627]]), tensor([[3., 4.]]))
    """
    op = "fused_add_rmsnorm"
    x, other = _checked(op, input, weight), values_of(residual, op, "residual")
    require_same_rows(op, input=input, residual=residual)
    if other.shape != x.shape or other.dtype != x.dtype:
        raise ValueError(
            f"{op}: residual must match input, which is {x.dtype} {list(input.shape)}, "
            f"but it is {other.dtype} {list(residual.shape)}"
        )
    require_same_device(op, (x, other))
    eps = require_real(op, "eps", eps, positive=False)
    edit_in_place(
        op,
        (input, residual),
        (weight,),
        lambda *targets: norms.add_rmsnorm_(*targets, weight, eps),
        lambda: norms.add_rmsnorm(x, other, weight, eps),
    )


def _checked(op: str, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The values of `input`, if `weight` suits them."""
    x = features_of(input, op, "input")
    if dense(weight, op, "weight").shape != x.shape[-1:] or weight.dtype != x.dtype:
        raise ValueError(
            f"{op}: weight must be {x.dtype} [{x.size(-1)}], like the last axis of input, "
            f"but it is {weight.dtype} {list(weight.shape)}"
        )
    require_same_device(op, (x, weight))
    return x
