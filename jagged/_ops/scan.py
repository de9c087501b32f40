"""Running results along each row of `values [T, *F]`.

The gradient of each is a linear recurrence in the other direction, and so is the gradient of that recurrence. No
formula divides, so zeros need no special case, and derivatives of every order are exact.
"""

from typing import Any

import torch

from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import needs_history, on_saved_backend, save, wide_dtype
from jagged._ops.segmented import Rows, run_scan
from jagged_kernels.common.tokens import per_token


def previous(values: torch.Tensor, rows: Rows, reverse: bool, fill: float) -> torch.Tensor:
    """For each value, the one that a scan meets before it, or `fill` where the scan of a row begins."""
    row, step = inverse_offsets(rows.offsets, values.size(0)), -1 if reverse else 1
    beyond = row.new_full((1,), -1)
    neighbour = torch.cat([row, beyond])[1:] if reverse else torch.cat([beyond, row])[:-1]
    return values.roll(step, 0).masked_fill(per_token(neighbour != row, values), fill)


class _Recur(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, factors: torch.Tensor, offsets: torch.Tensor, max_len: int, reverse: bool
    ) -> torch.Tensor:
        (result,) = run_scan(values, factors, offsets, max_len, "affine", reverse, values.dtype)
        save(ctx, factors, result, offsets)
        ctx.arguments = max_len, reverse
        return result

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (factors, result, offsets), (max_len, reverse) = ctx.saved_tensors, ctx.arguments
        rows = Rows(offsets, max_len)
        total = carry_back(grad, factors, rows, reverse)
        factors_grad = total * previous(result, rows, reverse, 0).conj() if ctx.needs_input_grad[1] else None
        return total, factors_grad, None, None, None


def carry_back(grad: torch.Tensor, factors: torch.Tensor, rows: Rows, reverse: bool) -> torch.Tensor:
    """The whole gradient of each result of a scan in which result t has the slope `factors[t]` in the one before."""
    slopes = previous(factors, rows, not reverse, 0).conj().resolve_conj()
    return _Recur.apply(grad.to(slopes.dtype), slopes, *rows, not reverse)


class _Scan(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, max_len: int, op: str, reverse: bool, dtype: torch.dtype
    ) -> Any:
        results = run_scan(values, None, offsets, max_len, op, reverse, dtype)
        ctx.arguments = max_len, op, reverse, values.dtype
        ctx.mark_non_differentiable(*results[1:])
        save(ctx, offsets, *([] if op == "sum" else results[1:] or [values, *results]))
        return tuple(results)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor, *_: torch.Tensor) -> Any:
        (offsets, *saved), (max_len, op, reverse, dtype) = ctx.saved_tensors, ctx.arguments
        rows, wide = Rows(offsets, max_len), wide_dtype(grad.dtype)
        if op == "sum":
            found = scan(grad, rows, "sum", dtype, not reverse)[0]
        elif op == "prod":
            values, result = (part.to(wide) for part in saved)
            found = carry_back(grad, values, rows, reverse) * previous(result, rows, reverse, 1).conj()
        elif op == "logsumexp":
            values, result = (part.to(wide) for part in saved)
            kept = _fraction(previous(result, rows, reverse, -torch.inf), result)
            found = carry_back(grad, kept, rows, reverse) * _fraction(values, result).conj()
        else:
            is_new = saved[0] != previous(saved[0], rows, reverse, -1)
            found = carry_back(grad, (~is_new).to(wide), rows, reverse).masked_fill(~is_new, 0)
        return found.to(dtype), *[None] * 5


def _fraction(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`exp(part - whole)`, and 0 while the running sum is still empty, as under a mask of -inf."""
    return (part - whole).masked_fill(whole == -torch.inf, -torch.inf).exp()


def scan(values: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype, reverse: bool = False) -> Any:
    """The running "sum", "prod" or "logsumexp"; or the running "argmax" or "argmin" and its position. A sequence."""
    if values.is_complex() and op == "sum":
        pairs = scan(torch.view_as_real(values.resolve_conj()), rows, op, dtype.to_real(), reverse)[0]
        return [torch.view_as_complex(pairs)]
    if not needs_history(values):
        return run_scan(values, None, *rows, op, reverse, dtype)
    if op in ("prod", "logsumexp"):  # their gradients read the result
        return [_Scan.apply(values, *rows, op, reverse, wide_dtype(dtype))[0].to(dtype)]
    return _Scan.apply(values, *rows, op, reverse, dtype)
