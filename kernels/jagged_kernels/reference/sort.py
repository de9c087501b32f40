"""The references for `jagged_kernels.segmented.sort` and `copy.reorder`. An exported program holds these too."""

from typing import Any

import torch

from jagged_kernels.common.tokens import per_token, rows_of, take


def _row_bounds(offsets: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The start and length of these rows. Row B, of the tokens that unchecked offsets leave over, is empty."""
    bounds = torch.cat([offsets, offsets[-1:]]).long()
    return bounds.index_select(0, row), bounds.diff().index_select(0, row)


def sort_fwd(
    values: torch.Tensor, offsets: torch.Tensor, descending: bool, kept: int | None, max_len: int, memo: Any
) -> list[torch.Tensor]:
    """Two sorts of all the values, by value and then by row, whatever the lengths."""
    total = values.size(0)
    row = rows_of(offsets, total)
    # CUDA's sort would put a NaN whose sign bit is set first.
    keys = values.masked_fill(values.isnan(), torch.nan) if values.is_floating_point() and not values.is_cpu else values
    by_value = keys.argsort(dim=0, descending=descending, stable=True)
    tokens = by_value.gather(0, row.int()[by_value].argsort(dim=0, stable=True))
    if kept is None:
        return [values.gather(0, tokens), tokens - per_token(_row_bounds(offsets, row)[0], tokens)]
    starts = offsets[:-1].long()
    ranks = (starts[:, None] + torch.arange(kept, device=values.device)).clamp(0, total - 1)
    tokens = tokens[ranks]
    picked = values.gather(0, tokens.flatten(0, 1)).view(tokens.shape).clone()  # autograd forbids editing such a view
    return [picked, (tokens - per_token(starts, tokens)).contiguous()]


def reorder_fwd(
    values: torch.Tensor, offsets: torch.Tensor, shift: int | None, inverse: torch.Tensor | None
) -> torch.Tensor:
    total = values.size(0)
    start, length = _row_bounds(offsets, rows_of(offsets, total) if inverse is None else inverse)
    position, length = torch.arange(total, device=values.device) - start, length.clamp(min=1)
    source = length - 1 - position if shift is None else (position - shift) % length
    tokens = (start + source).clamp(0, total - 1)
    return values.index_select(0, tokens) if torch.compiler.is_exporting() else take(values, tokens)


def pick_bwd(grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor, total: int | None) -> torch.Tensor:
    """Autograd can follow this, for a second derivative. One more token takes the entries that are dropped."""
    if is_jagged := total is None:
        total = grad.size(0)
    starts = _row_bounds(offsets, rows_of(offsets, total))[0] if is_jagged else offsets[:-1]
    tokens = (positions + per_token(starts, positions)).clamp_(0, total).masked_fill_(positions < 0, total)
    if not is_jagged:
        grad, tokens = grad.flatten(0, 1), tokens.flatten(0, 1)
    return grad.new_zeros(total + 1, *grad.shape[1:]).scatter_(0, tokens, grad)[:total]
