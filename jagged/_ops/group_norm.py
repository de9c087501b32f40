"""Normalise groups of the channels of `values [T, C]` over each row."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, registered, save, wide_dtype
from jagged._ops.segmented import Rows
from jagged_kernels import reference


@registered(
    "group_norm(Tensor values, Tensor? weight, Tensor? bias, Tensor offsets, SymInt max_len, int groups, float eps, "
    "ScalarType dtype) -> Tensor[]",
    lambda values, weight, bias, offsets, max_len, groups, eps, dtype: [
        values.new_empty(values.shape, dtype=dtype),
        values.new_empty((offsets.size(0) - 1, groups, 2), dtype=wide_dtype(values.dtype)),
    ],
)
def _group_norm(values: torch.Tensor, *others: Any) -> Any:
    return launchers_for(values).group_norm_fwd(values, *others)


@registered(
    "group_norm_bwd(Tensor grad, Tensor values, Tensor? weight, Tensor moments, Tensor offsets, SymInt max_len, "
    "float eps) -> Tensor[]",
    lambda grad, values, weight, moments, *_: [values.new_empty(values.shape), moments.new_empty((2, values.size(1)))],
)
def _group_norm_bwd(grad: torch.Tensor, *others: Any) -> Any:
    return launchers_for(grad).group_norm_bwd(grad, *others)


class _GroupNorm(Function):
    """Also leaves the moments in `found`. As a second output they would get a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: Any, bias: Any, options: Any, found: list[torch.Tensor]) -> Any:
        out, moments = _group_norm(values, weight, bias, *options)
        found.append(moments)
        offsets, max_len, _, eps, _ = options
        save(ctx, values, weight, moments, offsets)
        ctx.numbers = max_len, eps
        return out

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        values, weight, *others = ctx.saved_tensors
        is_recorded = needs_history(grad, values) or (weight is not None and needs_history(weight))
        run = reference.group_norm_bwd if is_recorded else _group_norm_bwd
        values_grad, sums = run(grad, values, weight, *others, *ctx.numbers)
        grads = values_grad, *sums.unbind()  # autograd rounds each to its operand's dtype
        return *(own if wanted else None for own, wanted in zip(grads, ctx.needs_input_grad, strict=False)), None, None


def group_norm(
    values: torch.Tensor, weight: Any, bias: Any, rows: Rows, groups: int, eps: float, dtype: torch.dtype
) -> list[torch.Tensor]:
    """The result; and with no history, the mean and variance of each row's groups, `[B, G, 2]`."""
    options, found = (*rows, groups, eps, dtype), list[torch.Tensor]()
    if not needs_history(*(operand for operand in (values, weight, bias) if operand is not None)):
        return _group_norm(values, weight, bias, *options)
    return [_GroupNorm.apply(values, weight, bias, options, found), *found]
