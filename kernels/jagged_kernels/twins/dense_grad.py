"""Twin of `jagged_kernels.dense_grad`."""

from typing import Any

import torch

from jagged_kernels.twins.from_dense import from_dense_fwd
from jagged_kernels.twins.inverse import inverse_offsets_fwd
from jagged_kernels.twins.to_dense import to_dense_fwd
from jagged_kernels.twins.tokens import locate_tokens, sum_at


def differentiate(grad: torch.Tensor, x: Any, d: Any, op: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of one fused operation for `x` and for `d`, token by token."""
    if op in ("add", "sub", "rsub"):
        return -grad if op == "rsub" else grad, -grad if op == "sub" else grad
    if op == "mul":
        return grad * d, grad * x
    if op == "div":
        return grad / d, -grad * (x / d / d)
    return -grad * (d / x / x), grad / x


def combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
    memo: Any,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    inverse = memo(("inverse", grad.size(0), 1), lambda: inverse_offsets_fwd(offsets, grad.size(0)))
    met = None if dense is None else from_dense_fwd(dense, offsets, inverse, placement)
    wide = grad.float() if grad.dtype in (torch.float16, torch.bfloat16) else grad
    values_grad, met_grad = differentiate(wide, values, met, op)
    if placement == "right":
        dense_grad = to_dense_fwd(met_grad.to(grad.dtype), offsets, columns, placement, 0)
    else:
        rows = offsets.size(0) - 1
        leading = (1, columns) if placement == "column" else (rows, 1)
        entries = leading[0] * leading[1]
        if rows and columns:
            row, column, exists = locate_tokens(offsets, inverse, columns, placement)
            sums = sum_at(column.add_(row).masked_fill_(~exists, entries), met_grad, entries)
        else:
            sums = met_grad.new_zeros(entries, *grad.shape[1:])
        dense_grad = sums.to(grad.dtype).resize_(*leading, *grad.shape[1:])
    return values_grad.to(grad.dtype).contiguous() if values_need_grad else None, dense_grad
