"""Add, subtract, multiply or divide values and a dense operand, without gathering the operand first."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import ARITHMETIC_DTYPES, needs_history, on_saved_backend, registered, save
from jagged._ops.padding import combine_bwd, from_dense, to_dense
from jagged_kernels.common.formulas import differentiate

_LINEAR = ("add", "sub", "rsub")


def fused_dtype(dtype: torch.dtype, other: torch.dtype, op: str) -> torch.dtype | None:
    """The result's dtype, or None if the kernel does not compute this case."""
    if dtype is not other:
        if op in ("sub", "rsub") and torch.bool in (dtype, other):
            return None
        if not {dtype, other} - {torch.bool} <= ARITHMETIC_DTYPES:
            return None
        dtype = torch.promote_types(dtype, other)
    if dtype not in ARITHMETIC_DTYPES:
        return None
    return torch.get_default_dtype() if op in ("div", "rdiv") and not dtype.is_floating_point else dtype


@registered(
    "combine(Tensor values, Tensor dense, Tensor offsets, str op, str placement, ScalarType dtype) -> Tensor",
    lambda values, dense, offsets, op, placement, dtype: values.new_empty(values.shape, dtype=dtype),
)
def _combine(
    values: torch.Tensor, dense: torch.Tensor, offsets: torch.Tensor, op: str, placement: str, dtype: torch.dtype
) -> torch.Tensor:
    inverse = inverse_offsets(offsets, values.shape[0])
    return launchers_for(values).combine_fwd(values, dense, offsets, inverse, op, placement, dtype)


class _Combine(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        dense: torch.Tensor,
        offsets: torch.Tensor,
        op: str,
        placement: str,
        dtype: torch.dtype,
        max_len: int,
    ) -> torch.Tensor:
        needs_values = op == "rdiv" or (op not in _LINEAR and ctx.needs_input_grad[1])
        save(ctx, values if needs_values else None, None if op in _LINEAR else dense, offsets)
        ctx.arguments = op, placement, max_len, dense.shape
        return _combine(values, dense, offsets, op, placement, dtype)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        values, dense, offsets = ctx.saved_tensors
        op, placement, max_len, dense_shape = ctx.arguments
        values_need_grad, dense_needs_grad = ctx.needs_input_grad[:2]
        total, columns, features = grad.size(0), dense_shape[1], dense_shape[2:]

        if not dense_needs_grad and op != "rdiv":
            if op in _LINEAR:
                return -grad if op == "rsub" else grad, *[None] * 6
            return combine(grad, dense, offsets, op, placement, grad.dtype, max_len), *[None] * 6

        if dense_needs_grad and features == grad.shape[1:] and not torch.is_grad_enabled():
            computed = values_need_grad and op not in ("add", "sub")
            grads = combine_bwd(grad, values, dense, offsets, op, placement, max_len, columns, computed)
            return grads[1] if computed else grad, grads[0], *[None] * 5

        # Differentiable steps serve a second derivative, and an operand that broadcasts over features.
        gathered = None if dense is None else from_dense(dense, offsets, total, placement, max_len)
        values_grad, gathered_grad = differentiate(grad, values, gathered, op)
        if not dense_needs_grad:
            return values_grad, *[None] * 6
        gathered_grad = gathered_grad.sum_to_size(total, *features)
        return values_grad, to_dense(gathered_grad, offsets, columns, placement, max_len), *[None] * 5


def combine(
    values: torch.Tensor,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    dtype: torch.dtype,
    max_len: int,
) -> torch.Tensor:
    """`values [T, *F]` and `dense [B, S, *F]` under `op`; the dense operand's features may broadcast."""
    if needs_history(values, dense):
        return _Combine.apply(values, dense, offsets, op, placement, dtype, max_len)
    return _combine(values, dense, offsets, op, placement, dtype)
