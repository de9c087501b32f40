"""Flash attention over rows of any lengths: the forward pass."""

import torch
import triton
import triton.language as tl

from jagged_kernels.attention.plan import plan_attention
from jagged_kernels.attention.tiles import (
    INFINITY,
    bias_of,
    claim_tile,
    exponential,
    head_of,
    kept,
    key_range,
    load_tokens,
    score,
    sigmoid,
    store_tokens,
    visible,
)
from jagged_kernels.attention.torch_kernel import suits_torch, torch_attention_fwd
from jagged_kernels.common.operands import Attention
from jagged_kernels.matmul.dot import dot
from jagged_kernels.runtime.launch import kernel


@triton.jit
def _attend(
    state: tl.tuple,
    held: tl.tuple,
    streamed: tl.tuple,
    bounds: tl.tuple,
    scoring: tl.tuple,
    EDGE: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Add a range of keys to the weighted values, the highest scores and the sums of the weights."""
    out, max_score, total = state
    query, q, seeds = held
    keys, values = streamed
    low, unmasked, high = bounds
    row, bias, threshold, scale = scoring
    for first in tl.range(low, high, TILE.step, num_stages=TILE.stages):
        key = first + tl.arange(0, TILE.step)
        k = load_tokens(keys, first, TILE.step, CONFIG.key_size, CONFIG.key_width, EDGE)
        scores = score(dot(q, k.T, None, CONFIG), query, key, row, bias, scale, 1, CONFIG)
        if EDGE:
            if TILE.split or first >= unmasked:
                scores = tl.where(
                    visible(query[:, None], key[None, :], row, CONFIG), scores, 0 if CONFIG.silu else -INFINITY
                )
        if CONFIG.silu:
            weights = scores * sigmoid(scores)
        else:
            earlier, max_score = max_score, tl.maximum(max_score, tl.max(scores, 1))
            finite = tl.where(max_score == -INFINITY, 0, max_score)
            weights = exponential(scores, finite[:, None], scale, CONFIG)
            decay = exponential(earlier - finite, 0.0, scale, CONFIG)
            out, total = out * decay[:, None], total * decay + tl.sum(weights, 1)
        if CONFIG.dropout:
            weights = tl.where(kept(seeds[:, None], key[None, :], threshold), weights, 0)
        v = load_tokens(values, first, TILE.step, CONFIG.value_size, CONFIG.value_width, EDGE)
        out = dot(weights.to(v.dtype), v, out, CONFIG)
    return out, max_score, total


@kernel()
@triton.jit
def _attention_fwd_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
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
    """`inputs` q, k and v to `out [Tq, H, E]` and `statistics [2, H, Tq]`. A query that sees no key gives 0.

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
    q = load_tokens(queries, first, TILE.lines, CONFIG.key_size, CONFIG.key_width, True)
    query = first + tl.arange(0, TILE.lines)
    entry, real = head * tokens + row.query_start + query, query < row.queries
    held = query, q, tl.load(seeds_ptr + entry, real) if CONFIG.dropout else 0
    scoring = row, bias_of(bias_ptr, strides[3], row, head, CONFIG), options[3], scale

    out = tl.full((TILE.lines, CONFIG.value_width), 0, CONFIG.wide)
    state = out, tl.full((TILE.lines,), -INFINITY, CONFIG.wide), tl.full((TILE.lines,), 0, CONFIG.wide)
    low, unmasked, high = key_range(first, row, CONFIG, TILE)
    if TILE.split:
        state = _attend(state, held, (keys, values), (low, unmasked, unmasked), scoring, False, CONFIG, TILE)
        low = unmasked
    out, max_score, total = _attend(state, held, (keys, values), (low, unmasked, high), scoring, True, CONFIG, TILE)

    if CONFIG.silu:
        out *= gain
    else:
        sees_no_key = total == 0
        total = tl.where(sees_no_key, 1, total)
        out *= (gain / total)[:, None]
        if CONFIG.prescaled:  # kept apart, since a maximum such as -1e9 would swallow the logarithm
            tl.store(statistics_ptr + heads * tokens + entry, tl.log2(total), mask=real)
        else:
            max_score = max_score * scale + tl.log(total)
        tl.store(statistics_ptr + entry, tl.where(sees_no_key, INFINITY, max_score), mask=real)
    store_tokens(out_ptr, heads, head, row.query_start, row.queries, first, out, CONFIG.value_size)


def attention_fwd(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted values `[Tq, H, E]`, and the statistics `[2, H, Tq]` from which `attention_bwd` gets the weights."""
    if suits_torch(call):
        return torch_attention_fwd(call)
    tokens, heads, _ = call.q.shape
    out = call.q.new_empty((tokens, heads, call.v.size(2)))
    statistics = out.new_empty((2, heads, tokens), dtype=torch.promote_types(out.dtype, torch.float32))
    if not (out.numel() and call.k.size(0)):
        return out.zero_(), statistics
    shared, plan = plan_attention(call)
    before = *shared, call.seeds, call.keys.offsets
    plan.launch(_attention_fwd_kernel, plan.tiles[0], call.queries, heads, before, (out, statistics))
    return out, statistics
