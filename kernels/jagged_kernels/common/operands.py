"""The operands of matrix products, attention and sampling, as their launchers and references take them.

A row is one item of the batch, so the two axes of a matrix are called its lines and its columns.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

# Keeps the tensor that a function builds, under a key, for as long as the offsets last; one for each stream.
Memo = Callable[[Hashable, Callable[[], torch.Tensor]], torch.Tensor]

Geometry = tuple[torch.Size, tuple[int, ...]]  # a tensor's shape and strides, as part of the key of a cached plan

LONGEST_DISTRIBUTION = 1 << 26  # a program holds one summary for each group of a row, and the whole of one group


def inverse_key(count: int, step: int = 1) -> Hashable:
    """The memo's key for the rows of `count` tokens that lie `step` apart, so that all operators share them."""
    return "inverse", count, step


class Ragged(NamedTuple):
    """An axis whose size differs from row to row."""

    offsets: torch.Tensor
    total: int
    max_len: int
    memo: Memo


class Pairs(NamedTuple):
    """Where a matrix with two ragged axes lies in `[count, G]`: row i's starts at `offsets[i]`, line after line."""

    offsets: torch.Tensor
    count: int  # type: ignore[assignment]
    transposed: bool = False  # it lies column after column


class Product(NamedTuple):
    """`out[m, n] = sum over k of a[m, k] * b[k, n]`, for each row and each of G groups, such as heads.

    An axis is `Ragged`, or None if it has one size for all rows; at least one is ragged. A matrix is stored as

        no ragged axis     [B, G, lines, columns]; or [W, G, lines, columns], if an index names one for each row
        one                [total, G, size of the other axis], whichever of its two axes is the ragged one
        two                [count, G], as its `Pairs` say

    Operands may have any strides, and share one dtype with the result, whose `Pairs` are never transposed.
    """

    m: Ragged | None
    k: Ragged | None
    n: Ragged | None
    a_pairs: Pairs | None = None
    b_pairs: Pairs | None = None
    out_pairs: Pairs | None = None

    @classmethod
    def restored(
        cls, offsets: Sequence[torch.Tensor], sizes: Sequence[int], form: str, axis: Callable[..., Any]
    ) -> "Product":
        """From the arguments of the registered op. `axis` makes a ragged axis of its offsets, total and bound."""
        tensors, numbers = iter(offsets), iter(sizes)
        parts: list[Any] = [None] * len(form)
        for place, letter in enumerate(form):
            if letter == "r":
                parts[place] = axis(next(tensors), next(numbers), next(numbers))
            elif letter != "-":
                parts[place] = Pairs(next(tensors), next(numbers), letter == "t")
        return cls(*parts)


class Weighting(NamedTuple):
    """How attention turns `scale * q . k` into weights."""

    scale: float
    causal: str | None = None  # "start": query a sees keys up to a; "end": the last query sees the last key
    dropout: float = 0.0  # below 1
    bias_tokens: str | None = None  # "queries" or "keys": that axis of the bias runs over all rows' tokens
    silu_scale: float | None = None  # the weights are `silu_scale * silu(score)` under HSTU's mask, not a softmax
    window: int = 0  # HSTU's max_attn_len,
    context: int = 0  # contextual_seq_len
    full: int = 0  # and min_full_attn_seq_len


class Scoring(NamedTuple):
    """More ways to shape a softmax. Distances count from a query's own key, and the last query's is the last key."""

    sinks: torch.Tensor | None = None  # [H]: the score of one more key, whose value is 0
    slopes: torch.Tensor | None = None  # ALiBi's [B or 1, H]. Both are contiguous, and in float32 or wider
    left: int = -1  # unless it is negative, how many keys before its own a query sees
    right: int = -1  # and after it
    softcap: float = 0.0  # unless it is 0, a score becomes `softcap * tanh(score / softcap)` before any bias


class Attention(NamedTuple):
    """The operands of attention. Tensors may have any strides.

    Dropout keeps the weight of key b, counted from its row's start, if `mix(seed + b * DROPOUT_STEP)` is at least
    `dropout_threshold(dropout)`. In unsigned 32-bit arithmetic `mix` is: x ^= x >> 16; x *= MIX[0]; x ^= x >> 15;
    x *= MIX[1]. A query that sees no key gives 0.
    """

    q: torch.Tensor  # [queries.total, H, D]
    k: torch.Tensor  # [keys.total, H / group, D]: query head h meets head h // group
    v: torch.Tensor  # [keys.total, H / group, E]
    queries: Ragged
    keys: Ragged
    weighting: Weighting
    bias: torch.Tensor | None = None  # [B, H, queries, keys], any of them 1; added to the scores, or bool to keep
    seeds: torch.Tensor | None = None  # with dropout: random int32 [H, queries.total], contiguous
    targets: torch.Tensor | None = None  # HSTU's num_targets [B], contiguous
    scoring: Scoring | None = None


def empty_attention(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the results of `attention_fwd`."""
    (tokens, heads, _), wide = call.q.shape, torch.promote_types(call.q.dtype, torch.float32)
    planes = 2 if call.scoring is None else 3
    return call.q.new_empty((tokens, heads, call.v.size(-1))), call.q.new_empty((planes, heads, tokens), dtype=wide)


def without_keys(call: Attention, out: torch.Tensor, statistics: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fill those results as for queries that see no key."""
    if call.scoring is not None:
        sinks = call.scoring.sinks
        log_sum_exp(statistics)[:] = -math.inf if sinks is None else sinks * math.log2(math.e)
    return out.zero_(), statistics


def log_sum_exp(statistics: torch.Tensor) -> torch.Tensor:
    """`[Tq, H]`, in base 2, from the statistics of a call with a `Scoring`."""
    return statistics[2].view(statistics.size(2), statistics.size(1))


def deltas(out: torch.Tensor, grad: torch.Tensor, lse_grad: torch.Tensor | None) -> torch.Tensor:
    """`[H, Tq]`: a score's gradient is its weight times the difference of that weight's gradient and this."""
    wide = torch.promote_types(out.dtype, torch.float32)
    delta = (out.to(wide) * grad).sum(2)
    return (delta if lse_grad is None else delta - lse_grad * math.log2(math.e)).T.contiguous()


class Settings(NamedTuple):
    """A sampler's top_k, top_p, min_p and temperature. Each is in `by_row`, as a contiguous `[B]`, or in `for_all`."""

    by_row: list[torch.Tensor | None]
    for_all: list[float]

    @property
    def has_top_k(self) -> bool:
        return self.by_row[0] is not None or self.for_all[0] < LONGEST_DISTRIBUTION

    @property
    def can_reject(self) -> bool:
        (_, top_p_by_row, min_p_by_row, _), (_, top_p, min_p, _) = self
        return top_p < 1 or min_p > 0 or top_p_by_row is not None or min_p_by_row is not None or self.has_top_k


DROPOUT_STEP = 0x9E3779B9
MIX = (0x7FEB352D, 0x846CA68B)


def dropout_threshold(dropout: float) -> int:
    return int(dropout * 2**32)


def empty_result(a: torch.Tensor, b: torch.Tensor, product: Product) -> torch.Tensor:
    m, k, n, groups = product.m, product.k, product.n, a.size(1)
    if product.out_pairs:
        return a.new_empty(groups, product.out_pairs.count).T
    if m:
        return a.new_empty(m.total, groups, b.size(-1))
    if n:
        return a.new_empty(n.total, groups, a.size(2))
    assert k is not None
    return a.new_empty(k.offsets.size(0) - 1, groups, a.size(2), b.size(2))


class RowSlice(NamedTuple):
    """The same positions of every row. Each end is a number, to which a flag of 1 adds the row's length."""

    start: int
    start_from_end: int
    stop: int
    stop_from_end: int
    clamps: int  # 1 keeps both ends within the row, as a slice does; 0 lets them overhang, as padding does
    step: int = 1  # only the new offsets go by it
