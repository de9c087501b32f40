"""Reference for `segmented.scan`. A scan of all tokens at once, less each row's start, would lose precision."""

from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.common.reduction_dtypes import MINIMA, accumulator_for
from jagged_kernels.common.tokens import per_token, token_positions
from jagged_kernels.reference.segmented.cumsum import cumsum_by_length, repays_sorting

State = list[torch.Tensor]


def _extreme(beats: Callable[..., torch.Tensor]) -> Callable[[State, State], State]:
    def join(earlier: State, later: State) -> State:
        later_wins = beats(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(later_wins, new, old) for new, old in zip(later, earlier, strict=True)]

    return join


def _compose(earlier: State, later: State) -> State:
    carried = (later[1] * earlier[0]).masked_fill_(earlier[0] == 0, 0)  # the scale may have overflowed
    return [carried.add_(later[0]), earlier[1] * later[1]]


_JOINS: dict[str, Callable[[State, State], State]] = {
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
        joined = _JOINS[op]([part[earlier] for part in state], [part[later] for part in state])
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
    if op == "sum" and repays_sorting(values, offsets, max_len):
        return [cumsum_by_length(values, offsets, reverse, dtype)]
    _, position, remaining = token_positions(offsets, values.size(0), memo)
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
