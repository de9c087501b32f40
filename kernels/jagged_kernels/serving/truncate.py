"""Find, exactly and without sorting, the cutoff above which lie a row's top k entries, or its top p of the mass.

The search is over keys: integers in the order of the floats. It keeps a bracket, `(low, high]`, such that what lies
above `low` reaches the target, and what lies above `high` does not. Every step but a first guess shrinks the bracket
by a fixed factor, so 32 bits bound every loop.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Ragged
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.serving.groups import (
    MAXIMA,
    SCRATCH,
    SUMS,
    Distributions,
    Row,
    advance,
    columns_of,
    list_live,
    listed,
    load_groups,
    load_summary,
    open_chunk,
    open_row,
    open_stream,
    read_setting,
    read_top_k,
    store_summary,
    sum_above,
    sum_in_threads,
)
from jagged_kernels.serving.lines import dense_lines

_BINADE = tl.constexpr(1 << 23)  # the keys from a float to its double
_BINS = tl.constexpr(4)


@triton.jit
def _mirror(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key_of(value: tl.tensor) -> tl.tensor:
    return _mirror(value.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    return _mirror(key.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _amounts_above(x: tl.tensor, key: tl.tensor, target: tl.tensor) -> tl.tensor:
    """What each entry adds toward the target: 1 if that is a count, and otherwise itself."""
    if target.dtype.is_int():
        return (x > _value_of(key)).to(tl.int32)
    else:
        return tl.where(x > _value_of(key), x, 0.0)


@triton.jit
def _bisect(
    x: tl.tensor,
    beyond: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    enough: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Raise `low` until the bracket has this width, or the amount above it, which is returned too, is `enough`.

    The entries that are not in `x` add `beyond` to every amount.
    """
    reached = beyond + tl.sum(_amounts_above(x, low, target))
    while (high - low > WIDTH) & (reached > enough):
        middle = (low + high) >> 1
        amount = beyond + tl.sum(_amounts_above(x, middle, target))
        if amount >= target:
            low, reached = middle, amount
        else:
            high = middle
    return low, reached


@triton.jit
def _narrow(
    row: Row,
    count: tl.tensor,
    beyond: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    middle: tl.tensor,
    width: tl.tensor,
    target: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """Read the listed groups, split the bracket into bins of this width around `middle`, and keep the cutoff's bin.

    The outer bins take what is left. Each group gets a bit for every bin in which it has an entry, so that
    the next step can skip the others. Returns the bin's bit, its bracket, and the amounts above its two ends.
    """
    edges, amounts = (low,), (tl.full((PLAN.threads,), 0, target.dtype),)
    for index in tl.static_range(1, _BINS):
        edges += (tl.minimum(tl.maximum(middle + width * (index - _BINS // 2), low), high),)  # type: ignore[assignment]
        amounts += (amounts[0],)  # type: ignore[assignment]
    stream = open_stream(row, count, PLAN)
    for first in range(0, count, PLAN.step):
        group, x, stream = advance(row, stream, first, count, PLAN)
        x = tl.where((x > _value_of(low)) & (x <= _value_of(high)), x, PLAN.floor)
        # Selections issue at half the rate of multiplications, so the bit is summed in the low end of a float.
        bits, added = tl.full(x.shape, 1 << 23, tl.float32), ()
        for index in tl.static_range(_BINS):
            passes = (x > _value_of(edges[index])).to(tl.float32)
            bits += passes * ((1 << index) - (1 << index) // 2)
            amount = passes if target.dtype.is_int() else passes * x
            added += (amounts[index] + sum_in_threads(amount, PLAN).to(target.dtype),)  # type: ignore[assignment]
        amounts = added  # type: ignore[assignment]
        store_summary(
            row, SCRATCH, group, tl.reduce_or(bits.to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
        )

    bit, bin_low, bin_high = tl.full((), 1, tl.int32), low, high
    reached, bin_beyond = beyond + tl.sum(amounts[0]), beyond
    for index in tl.static_range(1, _BINS):
        edge, amount = edges[index], beyond + tl.sum(amounts[index])
        if amount >= target:
            bit, bin_low, reached = bit * 2, edge, amount
        elif edge < bin_high:
            bin_high, bin_beyond = edge, amount
    tl.debug_barrier()
    return bit, bin_low, bin_high, reached, bin_beyond


@triton.jit
def _guess_cutoff(row: Row, low: tl.tensor, high: tl.tensor, spare: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The key up to which the entries hold the mass `spare`, judging by evenly spaced groups.

    That is a sum of many small terms, so a sample estimates it well, as it would not the mass above.
    """
    spacing = tl.cdiv(row.groups, PLAN.step)
    x = load_groups(row.data, row, tl.arange(0, PLAN.step) * spacing, PLAN).reshape(PLAN.step * PLAN.group)
    target = tl.sum(tl.where(x > 0, x, 0.0)) - spare / spacing
    return _bisect(x, tl.zeros_like(target), low, high, target, target, _BINADE // 16)[0]


@triton.jit
def find_cutoff(row: Row, maxima: tl.tensor, target: tl.tensor, spare: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """A cutoff, and the amount above it. An entry is above the cutoff if the amount above that entry is under `target`.

    The target is positive: a count; or a mass, beyond which the row holds a positive `spare`.
    """
    high, beyond = _key_of(tl.max(maxima)), tl.zeros_like(target)
    # The maxima are some of the entries, so their own cutoff is a bound, and for a peaked row a close one.
    if spare is None:
        low = _key_of(tl.full((), PLAN.floor, tl.float32))
        low, reached = _bisect(maxima, beyond, low, high, target, tl.maximum(target + target // 8, PLAN.step), 1)
    else:
        low = tl.minimum(_key_of(0.99 * spare / row.length), high - 1)  # entries up to this hold less than `spare`
        low, reached = _bisect(maxima, beyond, low, high, target, target, _BINADE // 8)
    live, width = maxima > _value_of(low), tl.cdiv(high - low, _BINS)
    middle, count = low + width * (_BINS // 2), list_live(row, live, PLAN)
    if spare is not None:
        if count > PLAN.step:
            width = tl.minimum(width, tl.where(reached < target, _BINADE // 3, _BINADE))
            middle = _guess_cutoff(row, low, high, spare, PLAN) if reached < target else low + width * (_BINS // 2)

    undecided = count > 0
    while undecided & (count > PLAN.step):
        bit, low, high, reached, beyond = _narrow(row, count, beyond, low, high, middle, width, target, PLAN)
        bins = load_summary(row, SCRATCH, tl.arange(0, PLAN.groups), live, 0.0).to(tl.int32, bitcast=True)
        live, width = (bins & bit) != 0, tl.cdiv(high - low, _BINS)
        middle, count = low + width * (_BINS // 2), list_live(row, live, PLAN)
        undecided = (high - low > 1) & (reached > target)
    if undecided:
        x = load_groups(row.data, row, listed(row, 0, count, PLAN.step), PLAN)
        x = tl.where(x <= _value_of(high), x, PLAN.floor).reshape(x.numel)
        low, reached = _bisect(x, beyond, low, high, target, target, 1)
    return _value_of(low), reached


@triton.jit
def find_top_k_cutoff(row: Row, maxima: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    cutoff = tl.where(k > 0, PLAN.floor, float("inf")).to(tl.float32)
    if (k > 0) & (k < row.length):
        cutoff, _ = find_cutoff(row, maxima, k, None, PLAN)
    return cutoff


@kernel(unaligned="limit_ptr")
@triton.jit
def _cutoff_kernel(
    limit_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    limit: tl.tensor,
    BY_MASS: tl.constexpr,
    EARLY: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`cutoffs [B, 2]`: each row's cutoff, and the divisor of the probabilities above it. A program owns a row."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row, every = open_row(scores_ptr, offsets_ptr, summary_ptr, shape, PLAN), tl.arange(0, PLAN.groups)
    maxima = load_summary(row, MAXIMA, every, True, PLAN.floor)
    if BY_MASS:
        top_p = read_setting(limit_ptr, limit, row, tl.float32)
        divisor = tl.sum(load_summary(row, SUMS, every, True, 0.0))
        cutoff = tl.where(top_p > 0, 0.0, float("inf")).to(tl.float32)
        if (top_p > 0) & (top_p < 1) & (top_p < divisor):
            cutoff, divisor = find_cutoff(row, maxima, top_p, divisor - top_p, PLAN)
    else:
        k = read_top_k(limit_ptr, limit, row)
        cutoff, divisor = find_top_k_cutoff(row, maxima, k, PLAN), tl.full((), 1, tl.float32)
        if not PLAN.logits:
            if k < row.length:
                sums, count = sum_above(row, maxima > cutoff, cutoff, None, None, PLAN)
                divisor = tl.where(count >= k, tl.sum(sums), divisor)
    tl.store(cutoffs_ptr + 2 * row.index, cutoff)
    tl.store(cutoffs_ptr + 2 * row.index + 1, divisor)


@kernel()
@triton.jit
def _truncate_kernel(
    cutoffs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    EARLY: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Write a chunk of the float32 result, reading only its live groups."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row, group = open_chunk(scores_ptr, chunks_ptr, summary_ptr, shape, PLAN)
    cutoff, divisor = tl.load(cutoffs_ptr + 2 * row.index), tl.load(cutoffs_ptr + 2 * row.index + 1)
    live = load_summary(row, MAXIMA, group, True, PLAN.floor) > cutoff
    x = load_groups(row.data, row, tl.where(live, group, row.groups), PLAN)
    kept = x > cutoff
    if not PLAN.logits:
        x = tl.div_rn(tl.where(kept, x, divisor), divisor)  # a numerator of 0 would take the slow path
    column = columns_of(group, PLAN)
    tl.store(out_ptr + row.start + column, tl.where(kept, x, PLAN.floor), mask=column < row.length)


def truncate_fwd(
    scores: torch.Tensor, axis: Ragged | None, limits: torch.Tensor | None, limit: float, mode: str
) -> torch.Tensor:
    """Keep the top of each row of `scores [B, V]`, or of `[total]` on a ragged axis, as contiguous float32.

    The modes "top_p" and "top_k" renormalise probabilities; "logits" is top-k, and leaves what it keeps unchanged.
    The contiguous `limits [B]`, if given, replace `limit`.
    """
    out = scores.new_empty(scores.shape, dtype=torch.float32)
    if out.numel():
        rows = Distributions(dense_lines(scores), axis, mode == "logits", "many" if mode == "top_p" else "few")
        cutoffs = out.new_empty(rows.count, 2)
        rows.summarize()
        rows.launch_rows(_cutoff_kernel, (limits, cutoffs), (limit,), mode == "top_p")
        rows.launch_chunks(_truncate_kernel, (cutoffs, out), ())
    return out
