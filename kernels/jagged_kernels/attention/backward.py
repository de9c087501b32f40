"""Flash attention's backward pass. One kernel for the queries and one for the keys need no atomics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.attention import hopper
from jagged_kernels.attention.masks import mask_of, walk
from jagged_kernels.attention.plan import plan_attention
from jagged_kernels.attention.scores import kept, score, scoring_of, seen_in, sigmoid
from jagged_kernels.attention.tiles import (
    INFINITY,
    LOG2_E,
    Head,
    claim_tile,
    head_of,
    key_range,
    load_tokens,
    needs_mask,
    query_range,
    store_tokens,
)
from jagged_kernels.common.operands import Attention, deltas
from jagged_kernels.matmul.dot import dot
from jagged_kernels.runtime.launch import kernel

_SUMS_PER_WARP = 128 * 32


class QueryStats(NamedTuple):
    """What the backward pass needs to know about each query of a tile."""

    max_score: tl.tensor  # to subtract from prescaled scores
    log_sum: tl.tensor  # log2 of the sum of the weights
    delta: tl.tensor  # FlashAttention's D: the weighted mean of the weights' gradients
    seeds: tl.tensor


@triton.jit
def _store_stats(ptr: tl.tensor, real: tl.tensor, query_stats: QueryStats) -> None:
    """Side by side, so that the keys' kernel fetches them as one small tile: four vectors would cost each of its
    threads sixteen copies apiece."""
    seeds = query_stats.seeds.to(query_stats.delta.dtype, bitcast=query_stats.delta.dtype == tl.float32)
    table = tl.join(tl.join(query_stats.log_sum, query_stats.max_score), tl.join(query_stats.delta, seeds))
    tl.store(ptr[:, None] + tl.arange(0, 4)[None, :], table.reshape(real.shape[0], 4), real[:, None])


@triton.jit
def _load_stats(ptr: tl.tensor, real: tl.tensor) -> QueryStats:
    """A missing query's weights stay finite, and meet a gradient of 0."""
    table = tl.load(ptr[:, None] + tl.arange(0, 4)[None, :], real[:, None], 0.0)
    even, odd = tl.split(table.reshape(real.shape[0], 2, 2))
    log_sum, max_score = tl.split(even)
    delta, seeds = tl.split(odd)
    seeds = seeds.to(tl.int32, bitcast=seeds.dtype == tl.float32)
    return QueryStats(tl.where(real, max_score, INFINITY)[None, :], log_sum[None, :], delta[None, :], seeds[None, :])


@triton.jit
def _weigh(scores: tl.tensor, query_stats: QueryStats, scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The weights, and the slope of each in its own score if the others' sum stood still."""
    if CONFIG.silu:
        gate = sigmoid(scores)
        weights = scores * gate
        return weights, gate + weights * (1 - gate)
    else:
        if CONFIG.prescaled:
            weights = tl.exp2((scores - query_stats.max_score) * LOG2_E - query_stats.log_sum)
        else:
            weights = tl.exp2(scores * (scale * LOG2_E) - query_stats.log_sum)
        return weights, weights


@triton.jit
def _sum_over_keys(
    dq: tl.tensor,
    operands: tl.tuple,
    bounds: tl.tuple,
    scoring: tl.tuple,
    EDGE: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    query, q, grad, query_stats, keys, values = operands
    for first in tl.range(bounds[0], bounds[3], TILE.step, num_stages=TILE.stages):
        key = first + tl.arange(0, TILE.step)
        k = load_tokens(keys, first, TILE.step, CONFIG.key_size, CONFIG.key_width, EDGE)
        v = load_tokens(values, first, TILE.step, CONFIG.value_size, CONFIG.value_width, EDGE)
        scores, cap_slopes = score(dot(q, k.T, None, CONFIG), query, key, scoring, 1, CONFIG)
        weight_grads = dot(grad, v.T, None, CONFIG)
        _, slopes = _weigh(scores, query_stats, scoring[3][0], CONFIG)
        if EDGE:
            if TILE.split or needs_mask(first, bounds, 1, CONFIG):
                slopes = tl.where(seen_in(query, key, first, scoring, 1, CONFIG), slopes, 0)
        if CONFIG.capped:
            slopes *= cap_slopes
        if CONFIG.dropout:
            weight_grads = tl.where(kept(query_stats.seeds, key[None, :], scoring), weight_grads, 0)
        dq = dot(
            (slopes * (weight_grads if CONFIG.silu else weight_grads - query_stats.delta)).to(k.dtype), k, dq, CONFIG
        )
    return dq


@kernel()
@triton.jit
def _attention_bwd_queries_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
    summary_ptrs: tl.tuple,
    tiles_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_grad_ptr: tl.tensor,
    query_stats_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k, v and the result's gradient to `dq [Tq, H, D]`, and `query_stats [H, Tq, 4]` for the next kernel.

    A program owns one head of a tile of queries. Accumulates in float32 or wider; deterministic.
    """
    row, head, first, exists = claim_tile(
        tiles_ptr, key_offsets_ptr, targets_ptr, shape, options, False, CONFIG, TILE.lines
    )
    if not exists:
        return
    heads, tokens = shape[0], shape[1]
    scale, gain = factors[0].to(CONFIG.wide), factors[1].to(CONFIG.wide)
    queries = head_of(inputs[0], strides[0], row.query_start, row.queries, head, CONFIG)
    keys = head_of(inputs[1], strides[1], row.key_start, row.keys, head // CONFIG.group, CONFIG)
    values = head_of(inputs[2], strides[2], row.key_start, row.keys, head // CONFIG.group, CONFIG)
    grads = head_of(inputs[3], strides[4], row.query_start, row.queries, head, CONFIG)
    q = load_tokens(queries, first, TILE.lines, CONFIG.key_size, CONFIG.key_width, True)
    grad = load_tokens(grads, first, TILE.lines, CONFIG.value_size, CONFIG.value_width, True)
    query = first + tl.arange(0, TILE.lines)
    entry, real = head * tokens + row.query_start + query, query < row.queries
    zeros = tl.full((TILE.lines,), 0, CONFIG.wide)
    max_score, log_sum, delta = zeros, zeros, zeros
    if not CONFIG.silu:
        if CONFIG.prescaled:
            max_score = tl.load(statistics_ptr + entry, real)
            log_sum = tl.load(statistics_ptr + heads * tokens + entry, real)
        else:
            log_sum = tl.load(statistics_ptr + entry, real) * LOG2_E
        outs = Head(
            out_ptr + (row.query_start * heads + head) * CONFIG.value_size, heads * CONFIG.value_size, row.queries
        )
        out = load_tokens(outs, first, TILE.lines, CONFIG.value_size, CONFIG.value_width, True)
        delta = tl.sum(out.to(CONFIG.wide) * grad.to(CONFIG.wide), 1) / gain
        if lse_grad_ptr is not None:
            delta -= tl.load(lse_grad_ptr + (row.query_start + query) * heads + head, real, 0.0) * LOG2_E / gain
    seeds = tl.load(seeds_ptr + entry, real) if CONFIG.dropout else tl.full((TILE.lines,), 0, tl.int32)
    _store_stats(query_stats_ptr + 4 * entry, real, QueryStats(max_score, log_sum, delta, seeds))
    scoring = scoring_of(bias_ptr, slopes_ptr, row, head, (options, factors, strides), CONFIG)
    mask = mask_of(summary_ptrs, row, head, first, shape, strides, False, TILE.lines)

    dq = tl.full((TILE.lines, CONFIG.key_width), 0, CONFIG.wide)
    query_stats = QueryStats(max_score[:, None], log_sum[:, None], delta[:, None], seeds[:, None])
    operands = query, q, grad, query_stats, keys, values
    low, clear_start, clear_stop, high = key_range(first, first + TILE.lines, row, CONFIG, TILE)
    if TILE.split:
        dq = _sum_over_keys(dq, operands, (low, low, clear_stop, clear_stop), scoring, False, CONFIG, TILE)
        low = clear_stop
    dq = walk(_sum_over_keys, dq, operands, (low, clear_start, clear_stop, high), scoring, mask, CONFIG, TILE)
    if CONFIG.joined:
        heads += 2 * (heads // CONFIG.group)
    store_tokens(dq_ptr, heads, head, row.query_start, row.queries, first, dq * (scale * gain), CONFIG.key_size)


@triton.jit
def _sum_over_queries(
    state: tl.tuple,
    operands: tl.tuple,
    bounds: tl.tuple,
    scoring: tl.tuple,
    MASKED: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The scores are transposed here, so that they enter both products from registers."""
    dk, dv = state
    key, k, v, queries, grads, query_stats_ptr = operands
    for first in tl.range(bounds[0], bounds[3], TILE.step, num_stages=TILE.stages):
        query = first + tl.arange(0, TILE.step)
        q = load_tokens(queries, first, TILE.step, CONFIG.key_size, CONFIG.key_width, True)
        grad = load_tokens(grads, first, TILE.step, CONFIG.value_size, CONFIG.value_width, True)
        query_stats = _load_stats(query_stats_ptr + 4 * query, query < queries.length)
        scores, cap_slopes = score(dot(k, q.T, None, CONFIG), query, key, scoring, 0, CONFIG)
        weight_grads = dot(v, grad.T, None, CONFIG)
        weights, slopes = _weigh(scores, query_stats, scoring[3][0], CONFIG)
        if MASKED:
            if TILE.split or needs_mask(first, bounds, 0, CONFIG):
                seen = seen_in(query, key, first, scoring, 0, CONFIG)
                weights = tl.where(seen, weights, 0)
                if CONFIG.silu:
                    slopes = tl.where(seen, slopes, 0)
            if not CONFIG.silu:
                slopes = weights
        if CONFIG.capped:
            slopes *= cap_slopes
        if CONFIG.dropout:
            stays = kept(query_stats.seeds, key[:, None], scoring)
            weights, weight_grads = tl.where(stays, weights, 0), tl.where(stays, weight_grads, 0)
        dv = dot(weights.to(grad.dtype), grad, dv, CONFIG)
        dk = dot(
            (slopes * (weight_grads if CONFIG.silu else weight_grads - query_stats.delta)).to(q.dtype), q, dk, CONFIG
        )
    return dk, dv


@kernel()
@triton.jit
def _attention_bwd_keys_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    query_offsets_ptr: tl.tensor,
    query_stats_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    summary_ptrs: tl.tuple,
    tiles_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k, v and the result's gradient to `dk [Tk, Hk, D]` and `dv [Tk, Hk, E]`, or to one of them.

    A program owns one head of a tile of keys, and visits each query head of its group. Accumulates in float32 or
    wider; deterministic.
    """
    row, key_head, first, exists = claim_tile(
        tiles_ptr, query_offsets_ptr, targets_ptr, shape, options, True, CONFIG, TILE.lines
    )
    if not exists:
        return
    heads, tokens = shape[0], shape[1]
    scale, gain = factors[0].to(CONFIG.wide), factors[1].to(CONFIG.wide)
    keys = head_of(inputs[1], strides[1], row.key_start, row.keys, key_head, CONFIG)
    values = head_of(inputs[2], strides[2], row.key_start, row.keys, key_head, CONFIG)
    k = load_tokens(keys, first, TILE.lines, CONFIG.key_size, CONFIG.key_width, True)
    v = load_tokens(values, first, TILE.lines, CONFIG.value_size, CONFIG.value_width, True)
    key = first + tl.arange(0, TILE.lines)

    state = tl.full(k.shape, 0, CONFIG.wide), tl.full(v.shape, 0, CONFIG.wide)
    low, clear_start, clear_stop, high = query_range(first, row, CONFIG, TILE)
    for member in range(CONFIG.group):
        head = key_head * CONFIG.group + member
        queries = head_of(inputs[0], strides[0], row.query_start, row.queries, head, CONFIG)
        grads = head_of(inputs[3], strides[4], row.query_start, row.queries, head, CONFIG)
        operands = key, k, v, queries, grads, query_stats_ptr + 4 * (head * tokens + row.query_start)
        scoring = scoring_of(bias_ptr, slopes_ptr, row, head, (options, factors, strides), CONFIG)
        mask = mask_of(summary_ptrs, row, head, first, shape, strides, True, TILE.lines)
        bounds = low, clear_start, clear_stop, high
        if CONFIG.causal is None and not CONFIG.sparse:
            state = _sum_over_queries(state, operands, bounds, scoring, False, CONFIG, TILE)
        elif TILE.split:
            state = _sum_over_queries(state, operands, (low, low, low, clear_start), scoring, True, CONFIG, TILE)
            state = _sum_over_queries(state, operands, (clear_start, low, high, high), scoring, False, CONFIG, TILE)
        else:
            state = walk(_sum_over_queries, state, operands, bounds, scoring, mask, CONFIG, TILE)
    heads = heads + 2 * (heads // CONFIG.group) if CONFIG.joined else heads // CONFIG.group
    if dk_ptr is not None:
        store_tokens(
            dk_ptr, heads, key_head, row.key_start, row.keys, first, state[0] * (scale * gain), CONFIG.key_size
        )
    if dv_ptr is not None:
        store_tokens(dv_ptr, heads, key_head, row.key_start, row.keys, first, state[1] * gain, CONFIG.value_size)


def attention_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of q, k and v, from the results of `attention_fwd` and the first one's gradient."""
    results = out.new_empty(*call.q.shape), out.new_empty(*call.k.shape), out.new_empty(*call.v.shape)
    _fill(results, call, out, statistics, grad, joined=False)
    return results


def attention_joined_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    """Those gradients side by side, `[T, H + 2 * Hk, D]`, for operands of one length and head size."""
    heads = [x.size(1) for x in (call.q, call.k, call.v)]
    result = out.new_empty((out.size(0), sum(heads), out.size(2)))
    _fill(result.split_with_sizes(heads, 1), call, out, statistics, grad, joined=True)
    return result


def attention_state_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor, lse_grad: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Those gradients where the log-sum-exp has one too; and FlashAttention's D, `[H, Tq]`, for that of the sinks."""
    results = out.new_empty(*call.q.shape), out.new_empty(*call.k.shape), out.new_empty(*call.v.shape)
    query_stats = _fill(results, call, out, statistics, grad, joined=False, lse_grad=lse_grad)
    if query_stats is None:
        return *results, deltas(out, grad, lse_grad)
    return *results, query_stats[..., 1] / (1 - call.weighting.dropout)


def _fill(
    gradients: Sequence[torch.Tensor],
    call: Attention,
    out: torch.Tensor,
    statistics: torch.Tensor,
    grad: torch.Tensor,
    joined: bool,
    lse_grad: torch.Tensor | None = None,
) -> torch.Tensor | None:
    dq, dk, dv = gradients
    if not (out.numel() and dk.size(0)):
        for gradient in gradients:
            gradient.zero_()
        return None
    (shared, plan), query_stats = (
        plan_attention(call, grad, joined=joined),
        statistics.new_empty((*statistics.shape[1:], 4)),
    )
    out, (_, query_tile, key_tile) = out.contiguous(), plan.tiles
    fits = plan.suits_hopper and dq.size(2) <= 128  # that kernel holds its queries in registers
    if not (fits and hopper.has_run("backward.queries_bwd", (*shared[0], out, dq), call, statistics, query_stats)):
        after = call.seeds, statistics, out, lse_grad if lse_grad is None else lse_grad.contiguous(), query_stats, dq
        plan.launch(_attention_bwd_queries_kernel, query_tile, call, False, (*shared, call.keys.offsets), after)
    if plan.suits_hopper and hopper.has_run("backward.keys_bwd", (*shared[0], dk, dv), call, query_stats):
        return query_stats
    # Two sums this large would not fit a thread's registers, and computing the scores twice costs less.
    one_by_one = key_tile.lines * (plan.config.key_width + plan.config.value_width) > _SUMS_PER_WARP * key_tile.warps
    for results in ((dk, None), (None, dv)) if one_by_one else ((dk, dv),):
        before = *shared, call.queries.offsets, query_stats, *results
        plan.launch(_attention_bwd_keys_kernel, key_tile, call, True, before, ())
    return query_stats
