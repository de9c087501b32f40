"""Running sums on a CPU, where torch's own scan of a few padded rows beats the many steps of a tree."""

import itertools

import torch

from jagged_kernels.common.reduction_dtypes import accumulator_for
from jagged_kernels.common.tokens import as_words, width_of
from jagged_kernels.reference.row_groups import repays_planning, room_for, small_for

# Measured on one x86 core.
_CLASSES_PER_DOUBLING = 3
_SHORT_ROW = 8  # a tree over such rows has few steps
_PLAN_COST = 4  # as a multiple of a plan of groups


def repays_sorting(values: torch.Tensor, offsets: torch.Tensor, max_len: int) -> bool:
    return max_len > _SHORT_ROW and repays_planning(values, offsets, _PLAN_COST)


def _scan_one_row(values: torch.Tensor, out: torch.Tensor, reverse: bool, wide: torch.dtype) -> None:
    """A piece at a time, since torch walks down one feature after another."""
    room, carry = room_for(values) // 2 + 1, None
    double = torch.promote_types(wide, torch.float64) if wide.is_floating_point or wide.is_complex else wide
    for piece, target in list(zip(values.split(room), out.split(room), strict=True))[:: -1 if reverse else 1]:
        sums = (piece.flip(0) if reverse else piece).to(wide).to(double, copy=True).cumsum_(0)
        if carry is not None:
            sums += carry
        carry = sums[-1]
        target.copy_(sums.flip(0) if reverse else sums)


def _windows(values: torch.Tensor, size: int) -> torch.Tensor:
    """Each run of `size` tokens of contiguous values, flattened, as a view."""
    width = width_of(values)
    return values.view(-1).unfold(0, size * width, width)


def _scan_similar_rows(
    values: torch.Tensor,
    out: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
    reverse: bool,
    wide: torch.dtype,
) -> None:
    """A row's neighbours pad it, on the side that the scan meets last. No token needs an index of its own."""
    (shortest, longest), count = map(int, lengths.aminmax()), starts.size(0)
    origins = starts + lengths - longest if reverse else starts
    block = _windows(values, longest).index_select(0, origins).view(count, longest, -1).to(wide)
    block = block.flip(1).cumsum_(1).flip(1) if reverse else block.cumsum_(1)
    out, block = as_words(out, block.to(out.dtype).flatten(0, 1))
    # Each row is written as two windows, which may overlap: the part that all rows have, and its other end.
    rest = longest - shortest
    common = block.view(count, longest, -1).narrow(1, rest * reverse, shortest)
    _windows(out, shortest).index_copy_(0, origins + rest * reverse, common.flatten(1))
    if rest:
        ends = starts if reverse else starts + lengths - rest
        sources = torch.arange(0, block.size(0), longest, device="cpu").add_(ends - origins)
        _windows(out, rest).index_copy_(0, ends, _windows(block, rest).index_select(0, sources))


def cumsum_by_length(values: torch.Tensor, offsets: torch.Tensor, reverse: bool, dtype: torch.dtype) -> torch.Tensor:
    values, out = values.contiguous(), values.new_empty(values.shape, dtype=dtype)
    starts, lengths, wide = offsets[:-1].long(), offsets.diff().long(), accumulator_for(values.dtype, dtype)
    neighbours = starts if reverse else values.size(0) - offsets[1:]
    alone = (lengths >= small_for(values)) | (lengths > neighbours)  # few rows outweigh all their neighbours
    for row in alone.nonzero().view(-1).tolist():
        span = 0, int(starts[row]), int(lengths[row])
        _scan_one_row(values.narrow(*span), out.narrow(*span), reverse, wide)

    # Class 0 has the rows that need no more work.
    classes = lengths.float().log2_().mul_(_CLASSES_PER_DOUBLING).ceil_().add_(1).clamp_(min=0).byte()
    counts, order = classes.masked_fill_(alone, 0).bincount().tolist(), classes.argsort(stable=True)
    starts, lengths = starts.index_select(0, order), lengths.index_select(0, order)
    for first, stop in itertools.pairwise(itertools.accumulate(counts)):
        while first < stop:
            batch = slice(first, min(first + room_for(values) // int(lengths[first]), stop))
            _scan_similar_rows(values, out, starts[batch], lengths[batch], reverse, wide)
            first = batch.stop
    return out
