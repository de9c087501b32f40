"""Gated activations."""

import torch

from jagged._base.checks import require_same_device
from jagged._ops.serving import gated
from jagged.serving._checks import features_of
from jagged.serving._operands import edit_in_place, entry, like, require_same_rows, values_of


@entry()
def silu_and_mul(input: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`silu(a) * b`, where `a` is the first half of the last axis and `b` the second.

    `input` is `[..., 2 * d]`, or jagged `[B, j, ..., 2 * d]`, and the result `[..., d]` has its form and dtype.
    If `out` is given, it is written and returned, and there is no gradient.

    >>> from jagged import serving
    >>> serving.silu_and_mul(torch.tensor([1.0, -2.0, 3.0, 0.5]))
    tensor([ 2.1932, -0.1192])
    """
    return _activate("silu_and_mul", "silu", input, out)


@entry()
def gelu_tanh_and_mul(input: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`gelu(a, approximate="tanh") * b`, where `a` is the first half of the last axis and `b` the second.

    `input` is `[..., 2 * d]`, or jagged `[B, j, ..., 2 * d]`, and the result `[..., d]` has its form and dtype.
    If `out` is given, it is written and returned, and there is no gradient.

    >>> from jagged import serving
    >>> serving.gelu_tanh_and_mul(torch.tensor([1.0, -2.0, 3.0, 0.5]))
    tensor([ 2.5236, -0.0227])
    """
    return _activate("gelu_tanh_and_mul", "gelu_tanh", input, out)


def _activate(op: str, activation: str, input: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    x = features_of(input, op, "input")
    *leading, width = x.shape
    if width % 2:
        raise ValueError(f"{op}: the last axis of input must hold two equal halves, but its size is {width}")
    if out is None:
        return like(input, gated.gated(x, activation))

    target = values_of(out, op, "out")
    require_same_rows(op, input=input, out=out)
    if target.shape != (*leading, width // 2) or target.dtype != x.dtype:
        raise ValueError(
            f"{op}: out must be {x.dtype} {[*input.shape[:-1], width // 2]}, but it is {out.dtype} {list(out.shape)}"
        )
    require_same_device(op, (x, target))
    edit_in_place(
        op, (out,), (x,), lambda values: gated.gated_into(x, values, activation), lambda: [gated.gated(x, activation)]
    )
    return out
