"""What the twins share: where tokens stand in a dense tensor, and indexing that takes every dtype."""

from typing import Any

import torch

from jagged_kernels.twins.inverse import inverse_offsets_fwd

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View as integers of the same size, since indexing is missing for float8 and unsigned dtypes."""
    return tensor.view(_WORDS.get(tensor.itemsize, tensor.dtype))


def per_token(flags: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Shape `flags [T]` to broadcast against `values [T, *F]`."""
    return flags.view(-1, *[1] * (values.dim() - 1))


def locate_tokens(
    offsets: torch.Tensor, inverse: torch.Tensor, columns: int, placement: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The row and column of `dense [B, S]` that each token meets, and whether that entry exists.

    Both indices are in range either way, provided that B and S are not 0.
    """
    row = inverse.clamp(0, offsets.size(0) - 2).long()
    exists = row == inverse
    if placement == "row":
        return row, torch.zeros_like(row), exists
    origins = offsets[1:].long() - columns if placement == "left" else offsets.long()
    wanted = torch.arange(inverse.size(0), device=inverse.device).sub_(origins.index_select(0, row))
    column = wanted.clamp(0, columns - 1)
    return torch.zeros_like(row) if placement == "column" else row, column, exists.logical_and_(column == wanted)


def token_rows(offsets: torch.Tensor, total: int, memo: Any) -> torch.Tensor:
    """The row of each token as int64, or B if it has none."""
    return memo(("inverse", total, 1), lambda: inverse_offsets_fwd(offsets, total)).long()


def token_positions(offsets: torch.Tensor, total: int, memo: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's row, and how many tokens of that row precede it and follow it."""
    row, token = token_rows(offsets, total, memo), torch.arange(total, device=offsets.device)
    return row, token - offsets[row], offsets[(row + 1).clamp_(max=offsets.size(0) - 1)] - 1 - token


def sum_at(index: torch.Tensor, terms: torch.Tensor, entries: int) -> torch.Tensor:
    """The sums of `terms [T, *F]` by `index [T]`, as `[entries, *F]`. An index of `entries` drops its term.

    They add one after another, so rounding errors grow with the count: hence double precision where it exists.
    """
    is_inexact = terms.is_floating_point() or terms.is_complex()
    wide = terms.to(torch.promote_types(terms.dtype, torch.float64)) if is_inexact and not terms.is_mps else terms
    sums = wide.new_zeros(entries + 1, *terms.shape[1:]).index_add_(0, index, wide)
    return sums[:entries].to(terms.dtype, copy=True)


def known_all(flags: torch.Tensor) -> bool:
    """Whether every flag is set, where finding out costs no device read."""
    return flags.is_cpu and bool(flags.all())
