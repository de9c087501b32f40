"""Twin of `jagged_kernels.padding.dense_grad`."""

import functools
from typing import Any

import torch

from jagged_kernels.common.formulas import differentiate
from jagged_kernels.common.reduction_dtypes import HALVES
from jagged_kernels.common.tokens import add_at, put, token_inverse, widest
from jagged_kernels.reference.padding.from_dense import Entries
from jagged_kernels.reference.padding.to_dense import blank
from jagged_kernels.reference.row_groups import groups_of, pieces, span_for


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
    rows, features = offsets.size(0) - 1, grad.shape[1:]
    entries = Entries(offsets, token_inverse(offsets, grad.size(0), memo), columns, placement)
    values_grad = grad.new_empty(grad.shape) if values_need_grad else None
    wide = torch.float32 if grad.dtype in HALVES else grad.dtype

    def met_grad(part: slice) -> torch.Tensor:
        """Also writes these tokens of `values_grad`."""
        x, target = (None if whole is None else whole[part] for whole in (values, values_grad))
        if op == "mul" and x is not None and dense is not None:  # with no copy, and rounded once even if not widened
            if target is not None:
                torch.mul(grad[part], entries.read(dense, part, target), out=target)
            return grad[part].to(grad.dtype if placement == "right" else wide) * x
        met = None if dense is None else entries.read(dense, part, None)
        for_values, for_dense = differentiate(grad[part].to(wide), x, met, op)
        if target is not None:
            target.copy_(for_values)
        return for_dense

    leading = (1 if placement == "column" else rows, 1 if placement == "row" else columns)
    count = leading[0] * leading[1]
    if entries.has_none:
        met_grad(slice(0, grad.size(0)))
        return values_grad, grad.new_zeros(*leading, *features)
    # One spare entry at the end takes the tokens that have none.
    index = entries.index if entries.missing is None else entries.index.masked_fill(entries.missing, count)
    if placement == "row":
        out = grad.new_zeros(count, *features, dtype=wide)
        for group in groups_of(grad, offsets, grad.dtype, memo):
            if parts := group.pieces(grad):
                out[group.rows] = functools.reduce(torch.Tensor.add_, (group.sum(met_grad(part)) for part in parts))
    elif placement == "column":
        sums = grad.new_zeros(count + 1, *features, dtype=wide)
        sums = sums if rows <= span_for(grad.dtype) else widest(sums)
        for part in pieces(grad):
            add_at(sums, index[part], met_grad(part).to(sums.dtype))
        out = sums.to(wide)
    else:
        out = blank(grad, offsets, columns, placement, 0, entries.missing is None)
        for part in pieces(grad):
            put(out, index[part], met_grad(part).to(grad.dtype))
    return values_grad, out.to(grad.dtype).resize_(*leading, *features)
