"""Distributions as dense float32 matrices. Jagged ones go in batches of similar lengths, which reads their offsets."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from jagged_kernels.common.operands import Ragged
from jagged_kernels.reference.buckets import host_offsets


class Batch(NamedTuple):
    rows: torch.Tensor | slice
    lengths: torch.Tensor  # [rows, 1]
    places: torch.Tensor | None = None  # [rows, width], in the jagged values; the padding is at the total

    def read(self, scores: torch.Tensor, floor: float) -> torch.Tensor:
        """`[rows, *, width]` from `[B, *, V]` or `[*, total]`, with the floor for padding."""
        if self.places is None:
            return scores.float()
        part = scores[..., self.places.clamp(max=scores.size(-1) - 1)].float()
        return part.where(self.places < scores.size(-1), floor).movedim(-2, 0)

    def setting(self, by_row: torch.Tensor | None, for_all: float, dtype: torch.dtype) -> torch.Tensor:
        """`[rows, 1]`."""
        if by_row is not None:
            return by_row[self.rows, None].to(dtype)
        return torch.full_like(self.lengths, for_all, dtype=dtype)


def batches(scores: torch.Tensor, axis: Ragged | None) -> Iterator[Batch]:
    """Every row that has entries, in a batch that is less than twice as wide."""
    if not scores.numel():
        return
    if axis is None:
        yield Batch(slice(None), scores.new_full((scores.size(0), 1), scores.size(-1), dtype=torch.int64))
        return
    offsets = host_offsets(axis)
    lengths = offsets.diff()
    classes = lengths.float().frexp().exponent
    for size in classes[lengths > 0].unique():
        rows = (classes == size).nonzero()[:, 0]
        column = torch.arange(int(lengths[rows].max()), device=scores.device)
        rows, starts, sizes = (part.to(scores.device) for part in (rows, offsets[rows, None], lengths[rows, None]))
        yield Batch(rows, sizes, (starts + column).where(column < sizes, axis.total))


def at_least(x: torch.Tensor, floor: float) -> torch.Tensor:
    """Unlike `clamp`, this replaces NaN."""
    return x.where(x > floor, floor)


def locate(weights: torch.Tensor, point: torch.Tensor) -> torch.Tensor:
    """The first positive weight at which the running sum exceeds `point`; else the last positive one; else 0."""
    positive = weights > 0
    hits = positive & (weights.cumsum(1) > point)
    last = (positive * torch.arange(weights.size(1), device=weights.device)).amax(1, keepdim=True)
    found, first = hits.max(1, keepdim=True)
    return first.where(found, last)
