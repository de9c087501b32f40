"""Flash attention over rows of any lengths: the forward pass."""

import torch
import triton
import triton.language as tl

from jagged_kernels.attention import hopper
from jagged_kernels.attention.decode import decode
from jagged_kernels.attention.masks import mask_of, walk
from jagged_kernels.attention.plan import plan_attention
from jagged_kernels.attention.scores import (
    add_values,
    finish,
    initial_state,
    kept,
    score,
    scoring_of,
    seen_in,
    sigmoid,
    softmax_step,
)
from jagged_kernels.attention.tiles import (
    INFINITY,
    claim_tile,
    head_of,
    key_range,
    load_tokens,
    needs_mask,
    store_tokens,
)
from jagged_kernels.common.operands import Attention, empty_attention, without_keys
from jagged_kernels.matmul.dot import dot
from jagged_kernels.runtime.launch import kernel


@triton.jit
def _attend(
    state: tl.tuple,
    operands: tl.tuple,
    bounds: tl.tuple,
    scoring: tl.tuple,
    EDGE: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Add a range of keys to the weighted values, the highest scores and the sums of the weights."""
    query, q, seeds, keys, values = operands
    for first in tl.range(bounds[0], bounds[3], TILE.step, num_stages=TILE.stages):
        key = first + tl.arange(0, TILE.step)
        k = load_tokens(keys, first, TILE.step, CONFIG.key_size, CONFIG.key_width, EDGE)
        scores = score(dot(q, k.T, None, CONFIG), query, key, scoring, 1, CONFIG)[0]
        if EDGE:
            if TILE.split or needs_mask(first, bounds, 1, CONFIG):
                scores = tl.where(
                    seen_in(query, key, first, scoring, 1, CONFIG), scores, 0 if CONFIG.silu else -INFINITY
                )
        if CONFIG.silu:
            weights = scores * sigmoid(scores)
        else:
            weights, state = softmax_step(state, scores, scoring[3][0], CONFIG)
        if CONFIG.dropout:
            weights = tl.where(kept(seeds[:, None], key[None, :], scoring), weights, 0)
        v = load_tokens(values, first, TILE.step, CONFIG.value_size, CONFIG.value_width, EDGE)
        state = add_values(state, weights, v, CONFIG)
    return state


@kernel()
@triton.jit
def _attention_fwd_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
    summary_ptrs: tl.tuple,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k and v to the results of `attention_fwd`. A query that sees no key gives 0.

    A program owns one head of a tile of queries. Accumulates in float32 or wider; deterministic.
    """
    row, head, first, exists = claim_tile(
        tiles_ptr, key_offsets_ptr, targets_ptr, shape, options, False, CONFIG, TILE.lines
    )
    if not exists:
        return
    heads, tokens = shape[0], shape[1]
    queries = head_of(inputs[0], strides[0], row.query_start, row.queries, head, CONFIG)
    keys = head_of(inputs[1], strides[1], row.key_start, row.keys, head // CONFIG.group, CONFIG)
    values = head_of(inputs[2], strides[2], row.key_start, row.keys, head // CONFIG.group, CONFIG)
    q = load_tokens(queries, first, TILE.lines, CONFIG.key_size, CONFIG.key_width, True)
    query = first + tl.arange(0, TILE.lines)
    token, real = row.query_start + query, query < row.queries
    operands = query, q, tl.load(seeds_ptr + head * tokens + token, real) if CONFIG.dropout else 0, keys, values
    scoring = scoring_of(bias_ptr, slopes_ptr, row, head, (options, factors, strides), CONFIG)
    mask = mask_of(summary_ptrs, row, head, first, shape, strides, False, TILE.lines)

    state = initial_state(sinks_ptr, head, True, scoring[3][0], TILE.lines, CONFIG)
    low, clear_start, clear_stop, high = key_range(first, first + TILE.lines, row, CONFIG, TILE)
    if TILE.split:
        state = _attend(state, operands, (low, low, clear_stop, clear_stop), scoring, False, CONFIG, TILE)
        low = clear_stop
    state = walk(_attend, state, operands, (low, clear_start, clear_stop, high), scoring, mask, CONFIG, TILE)
    if CONFIG.silu:
        out = state[0] * factors[1].to(CONFIG.wide)
    else:
        out = finish(state, statistics_ptr, (token, head, real), shape, factors, CONFIG)
    store_tokens(out_ptr, heads, head, row.query_start, row.queries, first, out, CONFIG.value_size)


def attention_fwd(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted values `[Tq, H, E]`, and the statistics `[2, H, Tq]` from which `attention_bwd` gets the weights.

    With a `Scoring` the statistics have a third plane: the log-sum-exp in base 2, which lies in it as `[Tq, H]`.
    """
    results = empty_attention(call)
    if not (results[0].numel() and call.k.size(0)):
        return without_keys(call, *results)
    shared, plan = plan_attention(call)
    if plan.shares:
        decode(call, shared, plan, results, None)
    elif not (plan.suits_hopper and hopper.has_run("forward.fwd", (*shared[0], results[0]), call, results[1])):
        before = *shared, call.scoring and call.scoring.sinks, call.seeds, call.keys.offsets
        plan.launch(_attention_fwd_kernel, plan.tiles[0], call, False, before, results)
    return results
