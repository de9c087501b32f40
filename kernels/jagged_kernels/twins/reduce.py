"""Twin of `jagged_kernels.reduce`."""

from typing import Any

import torch

from jagged_kernels.twins.monoids import MINIMA, accumulator_for, extreme_value, result_dtypes
from jagged_kernels.twins.scan import scan_fwd
from jagged_kernels.twins.tokens import per_token, sum_at, token_positions, token_rows


def extreme_at(row: torch.Tensor, terms: torch.Tensor, rows: int, smallest: bool) -> torch.Tensor:
    """The extreme of `terms [T, *F]` in each of `rows` rows. A row number of `rows` drops its term."""
    out = terms.new_full((rows + 1, *terms.shape[1:]), extreme_value(terms.dtype, smallest))
    index, how = per_token(row, terms).expand(terms.shape), "amin" if smallest else "amax"
    if terms.dtype is torch.bool:  # which CUDA's scatter lacks
        out.view(torch.uint8).scatter_reduce_(0, index, terms.view(torch.uint8), how)
    else:
        out.scatter_reduce_(0, index, terms, how)
    return out.resize_(rows, *terms.shape[1:])


def at_tokens(per_row: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    """Each token's entry of `per_row [B, *F]`, for a B that is not 0."""
    return per_row.index_select(0, row.clamp(max=per_row.size(0) - 1))


def reduce_fwd(
    values: torch.Tensor,
    center: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    term: str | None,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> list[torch.Tensor]:
    rows, total, dtypes = offsets.size(0) - 1, values.size(0), result_dtypes(op, values.dtype, dtype)
    if not rows:
        return [values.new_empty((0, *values.shape[1:]), dtype=kind) for kind in dtypes]
    row, wide = token_rows(offsets, total, memo), accumulator_for(values.dtype, dtype)
    if op in ("sum", "mean"):
        terms = values.to(wide)
        if term is not None:
            terms = (terms if center is None else terms - at_tokens(center, row)).square()
        sums = sum_at(row, terms, rows)
        results = [sums.div_(per_token(offsets.diff(), sums)) if op == "mean" else sums]
    elif op == "prod":
        (running,) = scan_fwd(values, None, offsets, op, False, wide, max_len, memo)
        last = torch.where(offsets.diff() > 0, offsets[1:] - 1, total).clamp_(0, total)
        results = [torch.cat([running, running.new_ones(1, *running.shape[1:])]).index_select(0, last)]
    elif op == "logsumexp":
        terms = values.to(wide)
        top = extreme_at(row, terms.real if terms.is_complex() else terms, rows, False).nan_to_num_(0, 0, 0)
        results = [sum_at(row, (terms - at_tokens(top, row)).exp_(), rows).log_().add_(top)]
    else:
        results = [extreme_at(row, values, rows, op in MINIMA)]
        if op.endswith("ties"):
            results.append(sum_at(row, (values == at_tokens(results[0], row)).to(wide), rows))
        elif op.startswith("arg"):
            is_extreme = (values == at_tokens(results[0], row)) | values.isnan()
            position = per_token(token_positions(offsets, total, memo)[1], values)
            first = extreme_at(row, torch.where(is_extreme, position, total), rows, True)
            results.append(first.masked_fill_(first >= total, -1))
    return [result.to(kind).contiguous() for result, kind in zip(results, dtypes, strict=True)]
