"""The references for `jagged_kernels.segmented.scan` and `linear_scan`.

It scans each row in a binary tree, since one scan of all tokens, less each row's start, would lose precision. For
large running sums on a CPU, torch's own scan of a few padded rows beats the many steps of that tree.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.common.reduction_dtypes import MINIMA, accumulator_for
from jagged_kernels.common.tokens import as_words, per_token, token_positions, widest, width_of
from jagged_kernels.reference.row_groups import group_tokens, min_long_row, worth_planning

# Measured on one x86 core.
_CLASSES_PER_DOUBLING = 3
_SHORT_ROW = 8  # a tree over such rows has few steps
_PLAN_COST = 4  # as a multiple of a plan of groups
_LARGE_STEP = 2048  # elements at the average position


def worth_sorting(values: torch.Tensor, offsets: torch.Tensor, max_len: int) -> bool:
    return max_len > _SHORT_ROW and worth_planning(values, offsets, _PLAN_COST)


def _scan_one_row(values: torch.Tensor, out: torch.Tensor, reverse: bool, wide: torch.dtype) -> None:
    """A chunk at a time, since torch walks down one feature after another."""
    room, carry = group_tokens(values) // 2 + 1, None
    double = torch.promote_types(wide, torch.float64) if wide.is_floating_point or wide.is_complex else wide
    for chunk, target in list(zip(values.split(room), out.split(room), strict=True))[:: -1 if reverse else 1]:
        sums = (chunk.flip(0) if reverse else chunk).to(wide).to(double, copy=True).cumsum_(0)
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
    alone = (lengths >= min_long_row(values)) | (lengths > neighbours)  # few rows outweigh all their neighbours
    for row in alone.nonzero().view(-1).tolist():
        bounds = 0, int(starts[row]), int(lengths[row])
        _scan_one_row(values.narrow(*bounds), out.narrow(*bounds), reverse, wide)

    # Class 0 has the rows that need no more work.
    classes = lengths.float().log2_().mul_(_CLASSES_PER_DOUBLING).ceil_().add_(1).clamp_(min=0).byte()
    counts, order = classes.masked_fill_(alone, 0).bincount().tolist(), classes.argsort(stable=True)
    starts, lengths = starts.index_select(0, order), lengths.index_select(0, order)
    for first, stop in itertools.pairwise(itertools.accumulate(counts)):
        while first < stop:
            batch = slice(first, min(first + group_tokens(values) // int(lengths[first]), stop))
            _scan_similar_rows(values, out, starts[batch], lengths[batch], reverse, wide)
            first = batch.stop
    return out


State = list[torch.Tensor]


def _extreme(beats: Callable[..., torch.Tensor]) -> Callable[[State, State], State]:
    def join(earlier: State, later: State) -> State:
        later_wins = beats(later[0], earlier[0]) | (later[0] != later[0])  # ONNX has no `isnan` for integers
        return [torch.where(later_wins, new, old) for new, old in zip(later, earlier, strict=True)]

    return join


def _compose(earlier: State, later: State) -> State:
    carried = (later[1] * earlier[0]).masked_fill_(earlier[0] == 0, 0)  # the scale may have overflowed
    return [carried.add_(later[0]), earlier[1] * later[1]]


JOINS: dict[str, Callable[[State, State], State]] = {
    "sum": lambda earlier, later: [earlier[0] + later[0]],
    "prod": lambda earlier, later: [earlier[0] * later[0]],
    "logsumexp": lambda earlier, later: [torch.logaddexp(earlier[0], later[0])],
    "argmax": _extreme(torch.ge),
    "argmin": _extreme(torch.le),
    "affine": _compose,
}


def scan_in_place(state: State, position: torch.Tensor, op: str, max_len: int) -> None:
    """Sweep up a binary tree over each row, then down: twice the work of one pass, in `2 log max_len` steps.

    The tree is laid over all the tokens, so that a step is one strided operation; it never joins across a row's start.
    """
    total, position = position.size(0), per_token(position, state[0])

    def step(first: int, distance: int) -> None:
        later, earlier = slice(first, total, 2 * distance), slice(first - distance, total - distance, 2 * distance)
        joined = JOINS[op]([part[earlier] for part in state], [part[later] for part in state])
        same_row = position[later] >= distance
        for part, new in zip(state, joined, strict=True):
            torch.where(same_row, new, part[later], out=part[later])

    distances = [1 << level for level in range(max(min(max_len, total) - 1, 0).bit_length())]
    for distance in distances:
        step(2 * distance - 1, distance)
    for distance in reversed(distances):
        step(3 * distance - 1, distance)


def scan_fwd(
    values: torch.Tensor,
    factors: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    reverse: bool,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> list[torch.Tensor]:
    if op == "sum" and worth_sorting(values, offsets, max_len):
        return [cumsum_by_length(values, offsets, reverse, dtype)]
    _, position, remaining = token_positions(offsets, values.size(0), memo)
    if op == "credit":
        starts = torch.arange(values.size(0), device=values.device) - position
        tokens, terms = (factors + per_token(starts, values)).clamp_(0, values.size(0) - 1), widest(values)  # type: ignore[operator]
        return [terms.new_zeros(terms.shape).scatter_add_(0, tokens, terms).to(dtype)]
    is_extreme = op in ("argmax", *MINIMA)
    wide = values.dtype if is_extreme else accumulator_for(values.dtype, dtype)
    state = [part.to(wide) for part in (values, factors) if part is not None]
    if is_extreme:
        state.append(per_token(position, values).expand(values.shape))
    state = [
        part.flip(0).contiguous() if reverse else part.clone(memory_format=torch.contiguous_format) for part in state
    ]
    scan_in_place(state, remaining.flip(0) if reverse else position, op, max_len)
    results = [state[0].to(dtype), *state[1 : 1 + is_extreme]]
    return [part.flip(0) for part in results] if reverse else results


def _recur(
    terms: torch.Tensor, gates: torch.Tensor, offsets: torch.Tensor, reverse: bool, max_len: int, memo: Any
) -> torch.Tensor:
    """In the accumulator's dtype. Where a position has many values, a loop over positions beats the tree on a CPU."""
    wide = accumulator_for(terms.dtype, terms.dtype)
    if not (worth_planning(terms, offsets) and terms.numel() >= _LARGE_STEP * max_len):
        return scan_fwd(terms, gates, offsets, "affine", reverse, wide, max_len, memo)[0]
    lengths, order = offsets.diff().sort(descending=True)
    token = (offsets[1:] - 1 if reverse else offsets[:-1]).long().index_select(0, order)
    out, state = terms.new_empty(terms.shape, dtype=wide), None
    for count in (lengths.size(0) - lengths.bincount().cumsum(0))[:-1].tolist():  # the rows that reach each position
        token = token[:count]
        step = terms.index_select(0, token).to(wide)
        state = step if state is None else step.addcmul_(gates.index_select(0, token), state[:count])
        out.index_copy_(0, token, state)
        token += -1 if reverse else 1
    return out


def _with_initial(
    states: torch.Tensor, initial: torch.Tensor, row: torch.Tensor, position: torch.Tensor
) -> torch.Tensor:
    """`states`, with each row's entry of `initial` at its first token."""
    return initial.index_select(0, row.clamp(max=initial.size(0) - 1)).where(per_token(position == 0, states), states)


def linear_scan_fwd(
    a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, offsets: torch.Tensor, max_len: int, memo: Any
) -> torch.Tensor:
    dtype, wide = b.dtype, accumulator_for(b.dtype, b.dtype)
    a, b = a.to(wide), b.to(wide)
    if initial is not None and initial.size(0):
        row, position, _ = token_positions(offsets, b.size(0), memo)
        b = _compose([_with_initial(b.new_zeros(()).expand_as(b), initial.to(wide), row, position), a], [b, a])[0]
    return _recur(b, a, offsets, False, max_len, memo).to(dtype).contiguous()


def linear_scan_bwd(
    grad: torch.Tensor,
    a: torch.Tensor,
    states: torch.Tensor | None,
    initial: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    memo: Any,
) -> list[torch.Tensor]:
    row, position, remaining = token_positions(offsets, grad.size(0), memo)
    later = a.roll(-1, 0).masked_fill_(per_token(remaining == 0, a), 0).conj().resolve_conj()
    total = _recur(grad, later, offsets, True, max_len, memo)
    grads = [total]
    if states is not None:
        before = states.roll(1, 0).masked_fill_(per_token(position == 0, states), 0)
        if initial is not None and initial.size(0):
            before = _with_initial(before, initial, row, position)
        grads.append(total * before.conj())
    return [part.to(grad.dtype).contiguous() for part in grads]
