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

    def shifted(tokens: torch.Tensor, beyond: int) -> torch.Tensor:
        """Not `roll`, which cannot be traced if the total depends on data."""
        end = tokens.new_full((1, *tokens.shape[1:]), beyond)
        return torch.cat([tokens, end] if reverse else [end, tokens]).narrow(0, int(reverse), tokens.size(0))

    row = inverse_offsets(rows.offsets, values.size(0))
    return shifted(values, 0).masked_fill(per_token(shifted(row, -1) != row, values), fill)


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
        (result,) = run_scan(values, None, offsets, max_len, op, reverse, dtype)
        ctx.arguments = max_len, op, reverse, values.dtype
        save(ctx, offsets, *([] if op == "sum" else [values, result]))
        return result

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (offsets, *saved), (max_len, op, reverse, dtype) = ctx.saved_tensors, ctx.arguments
        rows, wide = Rows(offsets, max_len), wide_dtype(grad.dtype)
        if op == "sum":
            found = scan(grad, rows, "sum", dtype, not reverse)
        elif op == "prod":
            values, result = (part.to(wide) for part in saved)
            found = carry_back(grad, values, rows, reverse) * previous(result, rows, reverse, 1).conj()
        else:
            values, result = (part.to(wide) for part in saved)
            kept = _fraction(previous(result, rows, reverse, -torch.inf), result)
            found = carry_back(grad, kept, rows, reverse) * _fraction(values, result).conj()
        return found.to(dtype), *[None] * 5


class _RunningExtreme(Function):
    """Gives history to the first of `results`. As a second output, the positions would get a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, results: list[torch.Tensor], rows: Rows) -> torch.Tensor:
        save(ctx, results[1], rows.offsets)
        ctx.max_len = rows.max_len
        return results[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        positions, offsets = ctx.saved_tensors
        if not needs_history(grad):
            return run_scan(grad, positions, offsets, ctx.max_len, "credit", True, grad.dtype)[0], None, None
        rows = Rows(offsets, ctx.max_len)
        is_kept = positions == previous(positions, rows, False, -1)
        found = carry_back(grad, is_kept.to(wide_dtype(grad.dtype)), rows, False)
        return found.masked_fill(is_kept, 0).to(grad.dtype), None, None


def running_extreme(values: torch.Tensor, rows: Rows, op: str) -> list[torch.Tensor]:
    """For "argmax" or "argmin", the running extreme and its last position, which alone gets the gradient."""
    results = run_scan(values.detach(), None, *rows, op, False, values.dtype)
    return [_RunningExtreme.apply(values, results, rows), results[1]] if needs_history(values) else results


def _fraction(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`exp(part - whole)`, and 0 while the running sum is still empty, as under a mask of -inf."""
    return (part - whole).masked_fill(whole == -torch.inf, -torch.inf).exp()


def scan(values: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype, reverse: bool = False) -> torch.Tensor:
    """The running "sum", "prod" or "logsumexp"."""
    if values.is_complex() and op == "sum":
        return torch.view_as_complex(
            scan(torch.view_as_real(values.resolve_conj()), rows, op, dtype.to_real(), reverse)
        )
    if not needs_history(values):
        return run_scan(values, None, *rows, op, reverse, dtype)[0]
    if op != "sum":  # their gradients read the result
        return _Scan.apply(values, *rows, op, reverse, wide_dtype(dtype)).to(dtype)
    return _Scan.apply(values, *rows, op, reverse, dtype)
