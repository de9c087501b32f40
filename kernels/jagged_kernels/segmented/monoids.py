"""What a reduction or a scan computes: a term for each value, an associative way to join terms, and a finish.

A state is a tuple of up to three tensors `[rows, tokens, packets, lanes]`.

    Monoid       State                      Joins to
    "sum"        (x,)
    "prod"       (x,)
    "max"        (x,)                       the largest; NaN beats all, as in torch
    "argmax"     (x, position)              the largest, and the last position that holds it
    "ties"       (x, count)                 the largest, and how many equal it
    "credit"     (x, position)              the sum of the terms that have the last position, and that position
    "logsumexp"  (m, s)                     log(s) + m, with m the largest term so that s cannot overflow
    "moments"    (sum, squares, count)      squares: of the distances from the mean; `count` has a single lane
    "affine"     (shift, scale)             the map h -> scale * h + shift; the one monoid whose order matters
"""

import dataclasses
import functools
import math
import types
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common.reduction_dtypes import MINIMA, accumulator_for, extreme_value
from jagged_kernels.runtime.arithmetic import divide, exp
from jagged_kernels.runtime.launch import TRITON_DTYPES


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of every launch
class Reducer:
    """A kernel's constant: the monoid, with what is done before and after it. `plan_reducer` makes each one once."""

    monoid: str
    identity: tuple[float, ...]
    dtypes: tuple[torch.dtype, ...]  # of the state
    compute: tl.dtype
    # "deviation"; "below"; "later", where each factor is the next token's; "prologue"; or an operation whose
    # derivative for its dense operand is the term.
    term: str | None
    negated: bool  # a minimum, found as the maximum of the values in reverse order
    averaged: bool
    logarithmic: bool  # a logsumexp is finished; else it gives its state
    reverse: bool  # walk each row from its end

    @property
    def ignores_zeros(self) -> bool:
        """Whether operands of 0 give the identity, so that masked loads need no further care."""
        return self.monoid == "sum" and self.term in (None, "add", "sub", "rsub", "mul")

    @property
    def has_positions(self) -> bool:
        return self.monoid in _WITH_POSITIONS


_WITH_POSITIONS = "argmax", "credit"
_MONOIDS = {"mean": "sum", "min": "max", "argmin": "argmax", "max_ties": "ties", "min_ties": "ties"}
_MONOIDS["exponentials"] = "logsumexp"


@functools.cache
def plan_reducer(op: str, source: torch.dtype, result: torch.dtype, term: str | None, reverse: bool) -> Reducer:
    """`op` is a monoid, or one of the variants that `_MONOIDS` lists."""
    monoid, negated, wide = _MONOIDS.get(op, op), op in MINIMA, accumulator_for(source, result)
    lowest = -math.inf
    if not wide.is_floating_point:
        lowest = ~int(extreme_value(source, True)) if negated else int(extreme_value(source, False))
    identity = {
        "sum": (0,),
        "prod": (1,),
        "max": (lowest,),
        "argmax": (lowest, -1),
        "ties": (lowest, 0),
        "credit": (0, -1),
        "logsumexp": (lowest, 0),
        "moments": (0, 0, 0),
        "affine": (0, 1),
    }[monoid]
    dtypes = (wide, torch.int64 if monoid in _WITH_POSITIONS else wide, wide)[: len(identity)]
    finishes = op in ("mean", "moments"), op == "logsumexp"
    return Reducer(monoid, identity, dtypes, TRITON_DTYPES[wide], term, negated, *finishes, reverse)


def plan_reduction(op: str, source: torch.dtype, result: torch.dtype, term: str | None) -> Reducer:
    """Counted from the row's end, the last position of an extreme is its first, which is the one that torch reports."""
    return plan_reducer(op, source, result, term, op in ("argmax", "argmin"))


@triton.jit
def _add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left + right


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left * right


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _last_largest(left: tl.tensor, left_at: tl.tensor, right: tl.tensor, right_at: tl.tensor) -> tl.tuple:
    left_nan, right_nan = left != left, right != right
    tied = (left == right) | (left_nan & right_nan)
    left_wins = tl.where(tied, left_at > right_at, (left > right) | left_nan)
    return tl.where(left_wins, left, right), tl.where(left_wins, left_at, right_at)


@triton.jit
def _count_largest(left: tl.tensor, left_count: tl.tensor, right: tl.tensor, right_count: tl.tensor) -> tl.tuple:
    top = _larger(left, right)
    return top, tl.where(left == top, left_count, 0) + tl.where(right == top, right_count, 0)


@triton.jit
def _add_last(left: tl.tensor, left_at: tl.tensor, right: tl.tensor, right_at: tl.tensor) -> tl.tuple:
    return tl.where(left_at < right_at, 0, left) + tl.where(right_at < left_at, 0, right), tl.maximum(left_at, right_at)


@triton.jit
def _add_exponentials(left: tl.tensor, left_sum: tl.tensor, right: tl.tensor, right_sum: tl.tensor) -> tl.tuple:
    """The larger side keeps its scale, so one exponential does. Equal infinities must not be subtracted."""
    shrink = exp(tl.where(left == right, 0, tl.abs(left - right)) * -1)
    return _larger(left, right), tl.where(left > right, right_sum * shrink + left_sum, left_sum * shrink + right_sum)


@triton.jit
def _pool_moments(
    left: tl.tensor,
    left_squares: tl.tensor,
    left_count: tl.tensor,
    right: tl.tensor,
    right_squares: tl.tensor,
    right_count: tl.tensor,
) -> tl.tuple:
    """Chan's update, which unlike a sum of plain squares does not cancel."""
    count = left_count + right_count
    gap = right * (1 / tl.maximum(right_count, 1)) - left * (1 / tl.maximum(left_count, 1))
    weight = left_count * right_count * (1 / tl.maximum(count, 1))
    return left + right, left_squares + right_squares + gap * weight * gap, count


@triton.jit
def _compose(shift: tl.tensor, scale: tl.tensor, later_shift: tl.tensor, later_scale: tl.tensor) -> tl.tuple:
    """A product of scales may overflow where the recurrence, which would apply them to 0, does not."""
    return later_shift + tl.where(shift == 0, 0, later_scale * shift), scale * later_scale


@triton.constexpr_function
def _monoid(reducer: Reducer) -> Any:
    """Triton takes a function from an attribute, but not from a constant. Named here, each is in its cache key."""
    joins = {
        "sum": _add,
        "prod": _multiply,
        "max": _larger,
        "argmax": _last_largest,
        "ties": _count_largest,
        "credit": _add_last,
        "logsumexp": _add_exponentials,
        "moments": _pool_moments,
        "affine": _compose,
    }
    return types.SimpleNamespace(join=joins[reducer.monoid])


@triton.jit
def join(earlier: tl.tuple, later: tl.tuple, REDUCER: tl.constexpr) -> tl.tuple:
    if len(earlier) == 1:
        return (_monoid(REDUCER).join(earlier[0], later[0]),)
    elif len(earlier) == 2:
        return _monoid(REDUCER).join(earlier[0], earlier[1], later[0], later[1])
    else:
        return _monoid(REDUCER).join(earlier[0], earlier[1], earlier[2], later[0], later[1], later[2])


@triton.jit
def identity(like: tl.tensor, REDUCER: tl.constexpr) -> tl.tuple:
    """The state of no values, in the shape of `like`, whose dtype is that of positions."""
    first = tl.full(like.shape, REDUCER.identity[0], REDUCER.compute)
    if len(REDUCER.identity) == 1:
        return (first,)
    elif REDUCER.monoid == "moments":
        return first, first, tl.full((like.shape[0], like.shape[1], like.shape[2], 1), 0, REDUCER.compute)
    else:
        return first, tl.full(like.shape, REDUCER.identity[1], like.dtype if REDUCER.has_positions else REDUCER.compute)


@triton.jit
def select(mask: tl.tensor, chosen: tl.tuple, other: tl.tuple) -> tl.tuple:
    """`tl.where` on states. The mask has no axis for lanes."""
    mask = tl.expand_dims(mask, -1)
    state: tl.tuple = ()
    for part in tl.static_range(len(chosen)):
        state += (tl.where(mask, chosen[part], other[part]),)
    return state


@triton.jit
def _reverse_order(x: tl.tensor) -> tl.tensor:
    """Its own inverse, and exact: `-x` would overflow an integer, and Triton's loses the sign of a zero."""
    return x * -1 if x.dtype.is_floating() else ~x


@triton.jit
def lift(term: tl.tensor, factor: tl.tensor, position: tl.tensor, REDUCER: tl.constexpr) -> tl.tuple:
    """The state of single values. Of moments it is only the sum, which `accumulate` completes."""
    if REDUCER.negated:
        term = _reverse_order(term)
    if len(REDUCER.identity) == 1 or REDUCER.monoid == "moments":
        return (term,)
    elif REDUCER.monoid == "argmax":
        return tl.broadcast(term, tl.expand_dims(position, -1))
    elif REDUCER.monoid == "affine" or REDUCER.monoid == "credit":
        return term, factor
    else:
        return term, tl.full(term.shape, 1, term.dtype)


@triton.jit
def finish(state: tl.tuple, length: tl.tensor, REDUCER: tl.constexpr) -> tl.tuple:
    """The results that a state stands for, in a row of `length` values."""
    value, length = state[0], tl.expand_dims(length, -1)
    if REDUCER.negated:
        value = _reverse_order(value)
    if REDUCER.averaged:
        empty = length == 0  # 0 / 0 would take the slow path of a division
        value = tl.where(empty, float("nan"), divide(tl.where(empty, 1, value), tl.maximum(length, 1).to(value.dtype)))
    if REDUCER.logarithmic:
        return (value + tl.log(state[1]),)
    elif REDUCER.monoid == "logsumexp":
        return value, state[1] + (value - value)
    elif REDUCER.monoid == "argmax" and REDUCER.reverse:
        return value, tl.where(state[1] < 0, -1, length - 1 - state[1])
    elif REDUCER.monoid == "argmax" or REDUCER.monoid == "ties" or REDUCER.monoid == "moments":
        return value, state[1]
    else:
        return (value,)


@triton.jit
def scan_tokens(state: tl.tuple, REDUCER: tl.constexpr) -> tl.tuple:
    if state[0].shape[1] == 1:
        return state
    else:
        return tl.associative_scan(state, 1, _monoid(REDUCER).join)


@triton.jit
def _last(tile: tl.tensor) -> tl.tensor:
    """A sum of bits and zeros is exact, and costs nothing where a thread holds all the tokens."""
    BITS: tl.constexpr = tl.int64 if tile.dtype.primitive_bitwidth == 64 else tl.int32
    is_last = (tl.arange(0, tile.shape[1]) == tile.shape[1] - 1)[None, :, None, None]
    return tl.sum(tl.where(is_last, tile.to(BITS, bitcast=True), 0), 1, keep_dims=True).to(tile.dtype, bitcast=True)


@triton.jit
def last_token(state: tl.tuple) -> tl.tuple:
    if len(state) == 1:
        return (_last(state[0]),)
    else:
        return _last(state[0]), _last(state[1])


@triton.jit
def _by_thread(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Give the tokens that one thread holds an axis of their own, the second."""
    return tile.reshape(TILE.rows, TILE.depth, TILE.tokens // TILE.depth, TILE.packets, tile.shape[3])


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from terms whose maximum is `top`. An infinity would give NaN."""
    return tl.where(tl.abs(top) == float("inf"), 0, top)


@triton.jit
def _add_many_exponentials(running: tl.tuple, tops: tl.tensor, sums: tl.tensor) -> tl.tuple:
    """Finding the new maximum first spares each term the comparisons of `_add_exponentials`."""
    top = _larger(running[0], tl.reduce(tops, 1, _larger))
    origin = finite(top)
    return top, running[1] * exp(running[0] - origin) + tl.sum(sums * exp(tops - tl.expand_dims(origin, 1)), 1)


@triton.jit
def _pool_many_moments(sums: tl.tensor, squares: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Along axis 1, in two passes. With a single lane of counts, a packet shares its divisions."""
    total, count = tl.sum(sums, 1), tl.sum(counts, 1)
    gaps = sums * (1 / tl.maximum(counts, 1)) - tl.expand_dims(total * (1 / tl.maximum(count, 1)), 1)
    return total, tl.sum(gaps * counts * gaps + squares, 1), count


@triton.jit
def _moments_by_thread(later: tl.tuple, real: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Of the states that each thread holds, or of its single values. What is not real must be 0."""
    sums = _by_thread(later[0], TILE)
    if len(later) == 1:
        counts = _by_thread(tl.expand_dims(real, -1), TILE).to(sums.dtype)
        total, count = tl.sum(sums, 1), tl.sum(counts, 1)
        gaps = sums - counts * tl.expand_dims(total * (1 / tl.maximum(count, 1)), 1)
        return total, tl.sum(gaps * gaps, 1), count
    else:
        return _pool_many_moments(sums, _by_thread(later[1], TILE), _by_thread(later[2], TILE))


@triton.jit
def accumulate(
    running: tl.tuple, later: tl.tuple, real: tl.tensor, REDUCER: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Take in a tile, whose other tokens were read as 0. Threads keep their own states, unless the order matters."""
    if REDUCER.monoid == "logsumexp" and TILE.depth > 1:
        tops = tl.where(tl.expand_dims(real, -1), later[0], REDUCER.identity[0])
        return _add_many_exponentials(running, _by_thread(tops, TILE), _by_thread(later[1], TILE))
    elif REDUCER.monoid == "moments":
        if REDUCER.term is not None and len(later) == 1:
            later = (tl.where(tl.expand_dims(real, -1), later[0], 0),)
        return join(running, _moments_by_thread(later, real, TILE), REDUCER)
    else:
        if not REDUCER.ignores_zeros:
            later = select(real, later, identity(later[len(later) - 1], REDUCER))
        if REDUCER.monoid == "affine":
            later = last_token(scan_tokens(later, REDUCER))
        elif TILE.depth > 1 and len(later) == 1:
            later = (tl.reduce(_by_thread(later[0], TILE), 1, _monoid(REDUCER).join),)
        elif TILE.depth > 1:
            later = tl.reduce((_by_thread(later[0], TILE), _by_thread(later[1], TILE)), 1, _monoid(REDUCER).join)
        return join(running, later, REDUCER)


@triton.jit
def start_accumulating(index: tl.tensor, REDUCER: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """An empty state for `accumulate`. `index` gives the dtype of positions."""
    TOKENS: tl.constexpr = 1 if REDUCER.monoid == "affine" else TILE.tokens // TILE.depth
    return identity(tl.full((TILE.rows, TOKENS, TILE.packets, TILE.lanes), 0, index.dtype), REDUCER)


@triton.jit
def no_tokens(index: tl.tensor, REDUCER: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The identity, once for each row of a tile."""
    return identity(tl.full((TILE.rows, 1, TILE.packets, TILE.lanes), 0, index.dtype), REDUCER)


@triton.jit
def reduce_tokens(running: tl.tuple, REDUCER: tl.constexpr) -> tl.tuple:
    """Join all that `accumulate` took in."""
    if running[0].shape[1] == 1:
        return running
    elif REDUCER.monoid == "moments":
        total, squares, count = _pool_many_moments(running[0], running[1], running[2])
        return tl.expand_dims(total, 1), tl.expand_dims(squares, 1), tl.expand_dims(count, 1)
    elif REDUCER.monoid == "logsumexp":
        top = tl.reduce(running[0], 1, _larger, keep_dims=True)
        return top, tl.sum(running[1] * exp(running[0] - finite(top)), 1, keep_dims=True)
    else:
        return tl.reduce(running, 1, _monoid(REDUCER).join, keep_dims=True)
