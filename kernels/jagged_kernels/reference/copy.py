"""References for the kernels that copy whole tokens, in `jagged_kernels.copy`."""

from collections.abc import Iterator, Sequence

import torch

from jagged_kernels.common.operands import RowSlice
from jagged_kernels.common.tokens import (
    as_bits,
    can_use_run_tokens,
    index_dtype,
    inverse_offsets_fwd,
    known_all,
    per_token,
    put,
    run_tokens,
    take,
)


def cat_fwd(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat(list(tensors), dim).contiguous()


def _destinations(offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """For each part, where its tokens stand in the joined values."""
    last = sum(inverse.size(0) for inverse in inverses) - 1
    row_cursor = torch.stack(list(offsets)).sum(0)
    for part_offsets, inverse in zip(offsets, inverses, strict=True):
        if can_use_run_tokens(part_offsets, inverse.size(0)):
            yield run_tokens(row_cursor[:-1], part_offsets, inverse.size(0)).clamp_(0, last)
        else:
            moved = (row_cursor - part_offsets).index_select(0, inverse)
            yield moved.add_(torch.arange(inverse.size(0), device=inverse.device)).clamp_(0, last)
        row_cursor[:-1] += part_offsets.diff()


def cat_rows_fwd(
    parts: Sequence[torch.Tensor], offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> torch.Tensor:
    joined = parts[0].new_empty((sum(part.size(0) for part in parts), *parts[0].shape[1:]))
    for part, destination in zip(parts, _destinations(offsets, inverses), strict=True):
        put(joined, destination, part)
    return joined


def cat_rows_bwd(
    joined: torch.Tensor, offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return [take(joined, source) for source in _destinations(offsets, inverses)]


def copy_rows_fwd(
    source: torch.Tensor,
    starts: torch.Tensor,
    limits: torch.Tensor | None,
    offsets: torch.Tensor,
    total: int,
    inverse: torch.Tensor | None,
) -> torch.Tensor:
    rows = offsets.size(0) - 1
    if not (source.numel() and rows):
        return source.new_zeros((total, *source.shape[1:]))
    if can_use_run_tokens(offsets, total):
        lengths = offsets.diff().long()
        inside = (starts >= 0) & (starts <= source.size(0) - lengths)
        if limits is not None:
            inside &= (limits[:-1] <= starts) & (starts + lengths <= limits[1:])
        if known_all(inside | (lengths == 0)):
            return take(source, run_tokens(starts, offsets, total, index_dtype(source.size(0))))
    inverse = inverse_offsets_fwd(offsets, total) if inverse is None else inverse
    row = inverse.clamp(0, rows - 1)
    wanted = torch.arange(total, device=source.device).add_((starts - offsets[:-1]).index_select(0, row))
    origin = wanted.clamp(0, source.size(0) - 1)
    exists = (origin == wanted).logical_and_(row == inverse)
    if limits is not None:
        exists &= (limits.index_select(0, row) <= wanted) & (wanted < limits[1:].index_select(0, row))
    out = take(source, origin)
    if not known_all(exists):
        as_bits(out).masked_fill_(per_token(~exists, out), 0)
    return out


def pick_rows_fwd(
    offsets: torch.Tensor, index: torch.Tensor, wrap: bool, with_takers: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    rows, count = offsets.size(0) - 1, index.size(0)
    row = index.long()
    row = torch.where(row < 0, row + rows * wrap, row)
    missing = (row < 0) | (row >= rows)
    row = row.masked_fill(missing, rows)  # an empty row past the last
    starts, stops = (offsets.index_select(0, end).long() for end in (row, (row + 1).clamp(max=rows)))
    tally = starts.new_zeros(count + 3)
    tally[1:-2], tally[-2] = stops - starts, missing.any()
    if not with_takers:
        return tally, starts, None
    picks = torch.arange(count, device=index.device)
    takers = starts.new_full((rows + 1,), count).scatter_(0, row, picks)
    tally[-1] = ((takers.index_select(0, row) != picks) & ~missing).any()
    return tally, starts, takers[:rows]


def slice_rows_fwd(offsets: torch.Tensor, where: RowSlice, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    old = offsets.long()
    lengths = old.diff()
    first, last = (lengths * from_end + end for end, from_end in (where[:2], where[2:4]))
    if where.clamps:
        first, last = first.clamp(min=0).minimum(lengths), last.clamp(min=0).minimum(lengths)
    counts = (last - first).clamp(min=0)
    counts = counts if where.step == 1 else (counts + (where.step - 1)) // where.step
    sliced = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return sliced.to(dtype), torch.stack([old[:-1] + first, sliced[:-1] - first])
