"""Flash attention's backward pass. One kernel for the queries and one for the keys need no atomics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.attention.plan import plan_attention
from jagged_kernels.attention.tiles import (
    INFINITY,
    LOG2_E,
    Head,
    bias_of,
    claim_tile,
    head_of,
    kept,
    key_range,
    load_tokens,
    query_range,
    score,
    sigmoid,
    store_tokens,
    visible,
)
from jagged_kernels.common.operands import Attention
from jagged_kernels.matmul.dot import dot
from jagged_kernels.runtime.launch import kernel

_SUMS_PER_WARP = 128 * 32


class Notes(NamedTuple):
    """What the backward pass needs to know about each query of a tile."""

    peak: tl.tensor  # to take from prescaled scores
    logarithm: tl.tensor  # of the sum of the weights, to base 2
    mean: tl.tensor  # of the weights' gradients, under the weights
    noise: tl.tensor


@triton.jit
def _store_notes(ptr: tl.tensor, real: tl.tensor, notes: Notes) -> None:
    """Side by side, so that the keys' kernel fetches them as one small tile: four vectors would cost each of its
    threads sixteen copies apiece."""
    noise = notes.noise.to(notes.mean.dtype, bitcast=notes.mean.dtype == tl.float32)
    table = tl.join(tl.join(notes.logarithm, notes.peak), tl.join(notes.mean, noise))
    tl.store(ptr[:, None] + tl.arange(0, 4)[None, :], table.reshape(real.shape[0], 4), real[:, None])


@triton.jit
def _load_notes(ptr: tl.tensor, real: tl.tensor) -> Notes:
    """A missing query's weights stay finite, and meet a gradient of 0."""
    table = tl.load(ptr[:, None] + tl.arange(0, 4)[None, :], real[:, None], 0.0)
    even, odd = tl.split(table.reshape(real.shape[0], 2, 2))
    logarithm, peak = tl.split(even)
    mean, noise = tl.split(odd)
    noise = noise.to(tl.int32, bitcast=noise.dtype == tl.float32)
    return Notes(tl.where(real, peak, INFINITY)[None, :], logarithm[None, :], mean[None, :], noise[None, :])


@triton.jit
def _weigh(scores: tl.tensor, notes: Notes, scale: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The weights, and the slope of each in its own score if the others' sum stood still."""
    if FORM.silu:
        gate = sigmoid(scores)
        weights = scores * gate
        return weights, gate + weights * (1 - gate)
    else:
        if FORM.prescaled:
            weights = tl.exp2((scores - notes.peak) * LOG2_E - notes.logarithm)
        else:
            weights = tl.exp2(scores * (scale * LOG2_E) - notes.logarithm)
        return weights, weights


@triton.jit
def _sum_over_keys(
    dq: tl.tensor,
    held: tl.tuple,
    streamed: tl.tuple,
    span: tl.tuple,
    scoring: tl.tuple,
    EDGE: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    query, q, grad, notes = held
    keys, values = streamed
    low, clear, high = span
    row, bias, threshold, scale = scoring
    for first in tl.range(low, high, TILE.step, num_stages=TILE.stages):
        key = first + tl.arange(0, TILE.step)
        k = load_tokens(keys, first, TILE.step, FORM.key_size, FORM.key_width, EDGE)
        v = load_tokens(values, first, TILE.step, FORM.value_size, FORM.value_width, EDGE)
        scores = score(dot(q, k.T, None, FORM), query, key, row, bias, scale, 1, FORM)
        weight_grads = dot(grad, v.T, None, FORM)
        _, slopes = _weigh(scores, notes, scale, FORM)
        if EDGE:
            if TILE.split or first >= clear:
                slopes = tl.where(visible(query[:, None], key[None, :], row, FORM), slopes, 0)
        if FORM.dropout:
            weight_grads = tl.where(kept(notes.noise, key[None, :], threshold), weight_grads, 0)
        dq = dot((slopes * (weight_grads if FORM.silu else weight_grads - notes.mean)).to(k.dtype), k, dq, FORM)
    return dq


@kernel()
@triton.jit
def _attention_bwd_queries_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    out_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k, v and the result's gradient to `dq [Tq, H, D]`, and to `notes [H, Tq, 4]` for the keys' kernel.

    A program owns one head of a tile of queries. Accumulates in float32 or wider; deterministic.
    """
    row, head, first, exists = claim_tile(
        tiles_ptr, key_offsets_ptr, targets_ptr, shape, options, False, FORM, TILE.lines
    )
    if not exists:
        return
    heads, tokens = shape[0], shape[1]
    scale, gain = factors[0].to(FORM.wide), factors[1].to(FORM.wide)
    queries = head_of(inputs[0], strides[0], row.query_start, row.queries, head, FORM)
    keys = head_of(inputs[1], strides[1], row.key_start, row.keys, head // FORM.group, FORM)
    values = head_of(inputs[2], strides[2], row.key_start, row.keys, head // FORM.group, FORM)
    grads = head_of(inputs[3], strides[4], row.query_start, row.queries, head, FORM)
    q = load_tokens(queries, first, TILE.lines, FORM.key_size, FORM.key_width, True)
    grad = load_tokens(grads, first, TILE.lines, FORM.value_size, FORM.value_width, True)
    query = first + tl.arange(0, TILE.lines)
    entry, real = head * tokens + row.query_start + query, query < row.queries
    zeros = tl.full((TILE.lines,), 0, FORM.wide)
    peak, logarithm, mean = zeros, zeros, zeros
    if not FORM.silu:
        if FORM.prescaled:
            peak = tl.load(statistics_ptr + entry, real)
            logarithm = tl.load(statistics_ptr + heads * tokens + entry, real)
        else:
            logarithm = tl.load(statistics_ptr + entry, real) * LOG2_E
        outs = Head(out_ptr + (row.query_start * heads + head) * FORM.value_size, heads * FORM.value_size, row.queries)
        out = load_tokens(outs, first, TILE.lines, FORM.value_size, FORM.value_width, True)
        mean = tl.sum(out.to(FORM.wide) * grad.to(FORM.wide), 1) / gain
    noise = tl.load(noise_ptr + entry, real) if FORM.dropout else tl.full((TILE.lines,), 0, tl.int32)
    _store_notes(notes_ptr + 4 * entry, real, Notes(peak, logarithm, mean, noise))
    scoring = row, bias_of(bias_ptr, strides[3], row, head, FORM), options[3], scale

    dq = tl.full((TILE.lines, FORM.key_width), 0, FORM.wide)
    held = query, q, grad, Notes(peak[:, None], logarithm[:, None], mean[:, None], noise[:, None])
    low, clear, high = key_range(first, row, FORM, TILE)
    if TILE.split:
        dq = _sum_over_keys(dq, held, (keys, values), (low, clear, clear), scoring, False, FORM, TILE)
        low = clear
    dq = _sum_over_keys(dq, held, (keys, values), (low, clear, high), scoring, True, FORM, TILE)
    if FORM.joined:
        heads += 2 * (heads // FORM.group)
    store_tokens(dq_ptr, heads, head, row.query_start, row.queries, first, dq * (scale * gain), FORM.key_size)


@triton.jit
def _sum_over_queries(
    state: tl.tuple,
    held: tl.tuple,
    streamed: tl.tuple,
    span: tl.tuple,
    scoring: tl.tuple,
    MASKED: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The scores are transposed here, so that they enter both products from registers."""
    dk, dv = state
    key, k, v = held
    queries, grads, notes_ptr = streamed
    low, clear, high = span
    row, bias, threshold, scale = scoring
    for first in tl.range(low, high, TILE.step, num_stages=TILE.stages):
        query = first + tl.arange(0, TILE.step)
        q = load_tokens(queries, first, TILE.step, FORM.key_size, FORM.key_width, True)
        grad = load_tokens(grads, first, TILE.step, FORM.value_size, FORM.value_width, True)
        notes = _load_notes(notes_ptr + 4 * query, query < row.queries)
        scores = score(dot(k, q.T, None, FORM), query, key, row, bias, scale, 0, FORM)
        weight_grads = dot(v, grad.T, None, FORM)
        weights, slopes = _weigh(scores, notes, scale, FORM)
        if MASKED:
            if TILE.split or first < clear:
                seen = visible(query[None, :], key[:, None], row, FORM)
                weights = tl.where(seen, weights, 0)
                if FORM.silu:
                    slopes = tl.where(seen, slopes, 0)
            if not FORM.silu:
                slopes = weights
        if FORM.dropout:
            stays = kept(notes.noise, key[:, None], threshold)
            weights, weight_grads = tl.where(stays, weights, 0), tl.where(stays, weight_grads, 0)
        dv = dot(weights.to(grad.dtype), grad, dv, FORM)
        dk = dot((slopes * (weight_grads if FORM.silu else weight_grads - notes.mean)).to(q.dtype), q, dk, FORM)
    return dk, dv


@kernel()
@triton.jit
def _attention_bwd_keys_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    query_offsets_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k, v and the result's gradient to `dk [Tk, Hk, D]` and `dv [Tk, Hk, E]`, or to one of them.

    A program owns one head of a tile of keys, and visits each query head of its group. Accumulates in float32 or
    wider; deterministic.
    """
    row, key_head, first, exists = claim_tile(
        tiles_ptr, query_offsets_ptr, targets_ptr, shape, options, True, FORM, TILE.lines
    )
    if not exists:
        return
    heads, tokens = shape[0], shape[1]
    scale, gain = factors[0].to(FORM.wide), factors[1].to(FORM.wide)
    keys = head_of(inputs[1], strides[1], row.key_start, row.keys, key_head, FORM)
    values = head_of(inputs[2], strides[2], row.key_start, row.keys, key_head, FORM)
    k = load_tokens(keys, first, TILE.lines, FORM.key_size, FORM.key_width, True)
    v = load_tokens(values, first, TILE.lines, FORM.value_size, FORM.value_width, True)
    held = first + tl.arange(0, TILE.lines), k, v

    state = tl.full(k.shape, 0, FORM.wide), tl.full(v.shape, 0, FORM.wide)
    low, clear, high = query_range(first, row, FORM, TILE)
    for member in range(FORM.group):
        head = key_head * FORM.group + member
        queries = head_of(inputs[0], strides[0], row.query_start, row.queries, head, FORM)
        grads = head_of(inputs[3], strides[4], row.query_start, row.queries, head, FORM)
        streamed = queries, grads, notes_ptr + 4 * (head * tokens + row.query_start)
        scoring = row, bias_of(bias_ptr, strides[3], row, head, FORM), options[3], scale
        if FORM.causal is None:  # keys past the row's end need no mask, as their sums are never stored
            state = _sum_over_queries(state, held, streamed, (low, clear, high), scoring, False, FORM, TILE)
        elif TILE.split:
            state = _sum_over_queries(state, held, streamed, (low, clear, clear), scoring, True, FORM, TILE)
            state = _sum_over_queries(state, held, streamed, (clear, clear, high), scoring, False, FORM, TILE)
        else:
            state = _sum_over_queries(state, held, streamed, (low, clear, high), scoring, True, FORM, TILE)
    heads = heads + 2 * (heads // FORM.group) if FORM.joined else heads // FORM.group
    if dk_ptr is not None:
        store_tokens(dk_ptr, heads, key_head, row.key_start, row.keys, first, state[0] * (scale * gain), FORM.key_size)
    if dv_ptr is not None:
        store_tokens(dv_ptr, heads, key_head, row.key_start, row.keys, first, state[1] * gain, FORM.value_size)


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


def _fill(
    gradients: Sequence[torch.Tensor],
    call: Attention,
    out: torch.Tensor,
    statistics: torch.Tensor,
    grad: torch.Tensor,
    joined: bool,
) -> None:
    dq, dk, dv = gradients
    if not (out.numel() and dk.size(0)):
        for gradient in gradients:
            gradient.zero_()
        return
    (shared, plan), notes = plan_attention(call, grad, joined=joined), statistics.new_empty((*statistics.shape[1:], 4))
    _, query_tile, key_tile = plan.tiles
    before, after = (*shared, call.keys.offsets), (call.noise, statistics, out.contiguous(), notes, dq)
    plan.launch(_attention_bwd_queries_kernel, query_tile, call.queries, dq.size(1), before, after)
    # Two sums this large would not fit a thread's registers, and computing the scores twice costs less.
    one_by_one = key_tile.lines * (plan.form.key_width + plan.form.value_width) > _SUMS_PER_WARP * key_tile.warps
    for results in ((dk, None), (None, dv)) if one_by_one else ((dk, dv),):
        before = *shared, call.queries.offsets, notes, *results
        plan.launch(_attention_bwd_keys_kernel, key_tile, call.keys, dk.size(1), before, ())
