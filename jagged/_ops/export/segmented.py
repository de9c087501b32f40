"""Decompositions of the ops that work along rows. The formulas are the references', on sums and extremes that trace."""

from typing import Any

import torch

from jagged._base import dynamo_private
from jagged._ops.export.copies import locate, of_row, take
from jagged_kernels import reference
from jagged_kernels.common.reduction_dtypes import MINIMA, accumulator_for, extreme_value, result_dtypes
from jagged_kernels.common.tokens import per_token, rows_of, widest

State = reference.formulas.State

_LONGEST_ROW = 2**31  # for a bound that is dynamic, and has no limit


class _AllRows(reference.formulas.Group):
    """One more row takes the tokens that have none."""

    def __init__(self, offsets: torch.Tensor, total: int) -> None:
        super().__init__(slice(0, offsets.size(0) - 1), slice(0, total), offsets)
        self._row = rows_of(offsets, total)

    def _scatter(self, terms: torch.Tensor, how: str, identity: float) -> torch.Tensor:
        out = terms.new_full((self._count + 1, *terms.shape[1:]), identity)
        return out.scatter_reduce(0, per_token(self._row, terms).expand_as(terms), terms, how)[:-1]

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        return self._scatter(widest(terms), "sum", 0)

    def extreme(self, terms: torch.Tensor, smallest: bool) -> torch.Tensor:
        wide = terms.to(accumulator_for(terms.dtype, terms.dtype))
        found = self._scatter(wide, "amin" if smallest else "amax", extreme_value(terms.dtype, smallest))
        if terms.is_floating_point():  # ONNX Runtime's scatter passes over NaN
            found = found.masked_fill(self.sum(wide.isnan().int()) > 0, torch.nan)
        return found.to(terms.dtype)

    def repeat(self, per_row: torch.Tensor) -> torch.Tensor:
        return take(per_row, self._row, self._row < self._count)


def reduce(
    values: torch.Tensor,
    center: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    term: str | None,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    if op == "prod":
        return [take(scan(values, None, offsets, max_len, op, False, dtype)[0], offsets[1:] - 1, offsets.diff() > 0, 1)]
    wide = accumulator_for(values.dtype, dtype)
    results = reference.formulas.reduce_group(_AllRows(offsets, values.size(0)), values, center, op, term, wide)
    if op == "mean":
        results[0] = results[0] / per_token(offsets.diff(), values)
    elif op.startswith("arg"):
        results[1] = (results[1] - per_token(offsets[:-1], values)).masked_fill(
            results[1] == reference.formulas.NO_TOKEN, -1
        )
    return [result.to(kind) for result, kind in zip(results, result_dtypes(op, values.dtype, dtype), strict=True)]


def row_map(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    wide = accumulator_for(x.dtype, dtype)
    return reference.formulas.map_group(
        _AllRows(offsets, x.size(0)), x.to(wide), y if y is None else y.to(wide), statistics, op
    ).to(dtype)


def softmax_lines(x: torch.Tensor, y: torch.Tensor | None, *others: Any) -> torch.Tensor:
    return row_map(x.T, None if y is None else y.T, [], *others).T.contiguous()


def _log_add_exp(earlier: State, later: State) -> State:
    """The ONNX form of `torch.logaddexp` overflows."""
    top = earlier[0].maximum(later[0]).nan_to_num(0, 0, 0)
    return [((earlier[0] - top).exp() + (later[0] - top).exp()).log() + top]


def scan(
    values: torch.Tensor,
    factors: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    reverse: bool,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """Each step doubles the tokens that a result covers. In one `cumsum` a large row would spoil those after it."""
    total, is_extreme = values.size(0), op in ("argmax", *MINIMA)
    (row, position), token = locate(offsets, total), torch.arange(total, device=values.device)
    passed = of_row(offsets.diff(), row) - 1 - position if reverse else position
    state = [part.to(accumulator_for(values.dtype, dtype)) for part in (values, factors) if part is not None]
    state += [per_token(position, values).expand_as(values)] * is_extreme
    join, distance = _log_add_exp if op == "logsumexp" else reference.formulas.JOINS[op], 1
    while distance < _LONGEST_ROW and not dynamo_private.is_known(max_len <= distance):
        reaches = passed >= distance
        partner = token + reaches * (distance if reverse else -distance)
        joined = join([part.index_select(0, partner) for part in state], state)
        state = [new.where(per_token(reaches, new), old) for new, old in zip(joined, state, strict=True)]
        distance *= 2
    return [state[0].to(dtype), *state[1 : 1 + is_extreme]]


def linear_scan(
    a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, offsets: torch.Tensor, max_len: int
) -> torch.Tensor:
    dtype, wide = b.dtype, accumulator_for(b.dtype, b.dtype)
    if initial is not None:
        row, position = locate(offsets, b.size(0))
        before = take(initial, row, (position == 0) & (row < initial.size(0))).to(wide)
        b = reference.formulas.JOINS["affine"]([before, a], [b.to(wide), a.to(wide)])[0]
    return scan(b, a, offsets, max_len, "affine", False, dtype)[0]


def select(keys: torch.Tensor, ranks: torch.Tensor, offsets: torch.Tensor, max_len: int) -> torch.Tensor:
    """Core ATen has no stable sort, so the second sort's keys hold the order of the first."""
    total = keys.size(0)
    keys = torch.cat([keys, keys.new_zeros(1, *keys.shape[1:])])  # past the last row, for an empty row to find
    keys, order = keys.sort(0)
    rank = per_token(torch.arange(total + 1, device=keys.device), keys)
    by_row = (rows_of(offsets, total + 1)[order] * (total + 1) + rank).sort(0).indices
    return keys.gather(0, by_row.gather(0, (per_token(offsets[:-1], ranks) + ranks).clamp(0, total)))
