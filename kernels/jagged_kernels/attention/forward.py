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
    span: tl.tuple,
    scoring: tl.tuple,
    EDGE: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Add a span of keys to the weighted values, the highest scores and the sums of the weights."""
    out, peak, total = state
    query, q, noise = held
    keys, values = streamed
    low, clear, high = span
    row, bias, threshold, scale = scoring
    for first in tl.range(low, high, TILE.step, num_stages=TILE.stages):
        key = first + tl.arange(0, TILE.step)
        k = load_tokens(keys, first, TILE.step, FORM.key_size, FORM.key_width, EDGE)
        scores = score(dot(q, k.T, None, FORM), query, key, row, bias, scale, 1, FORM)
        if EDGE:
            if TILE.split or first >= clear:
                scores = tl.where(
                    visible(query[:, None], key[None, :], row, FORM), scores, 0 if FORM.silu else -INFINITY
                )
        if FORM.silu:
            weights = scores * sigmoid(scores)
        else:
            earlier, peak = peak, tl.maximum(peak, tl.max(scores, 1))
            finite = tl.where(peak == -INFINITY, 0, peak)
            weights = exponential(scores, finite[:, None], scale, FORM)
            decay = exponential(earlier - finite, 0.0, scale, FORM)
            out, total = out * decay[:, None], total * decay + tl.sum(weights, 1)
        if FORM.dropout:
            weights = tl.where(kept(noise[:, None], key[None, :], threshold), weights, 0)
        v = load_tokens(values, first, TILE.step, FORM.value_size, FORM.value_width, EDGE)
        out = dot(weights.to(v.dtype), v, out, FORM)
    return out, peak, total


@kernel()
@triton.jit
def _attention_fwd_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k and v to `out [Tq, H, E]` and `statistics [2, H, Tq]`. A query that sees no key gives 0.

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
    q = load_tokens(queries, first, TILE.lines, FORM.key_size, FORM.key_width, True)
    query = first + tl.arange(0, TILE.lines)
    entry, real = head * tokens + row.query_start + query, query < row.queries
    held = query, q, tl.load(noise_ptr + entry, real) if FORM.dropout else 0
    scoring = row, bias_of(bias_ptr, strides[3], row, head, FORM), options[3], scale

    out = tl.full((TILE.lines, FORM.value_width), 0, FORM.wide)
    state = out, tl.full((TILE.lines,), -INFINITY, FORM.wide), tl.full((TILE.lines,), 0, FORM.wide)
    low, clear, high = key_range(first, row, FORM, TILE)
    if TILE.split:
        state = _attend(state, held, (keys, values), (low, clear, clear), scoring, False, FORM, TILE)
        low = clear
    out, peak, total = _attend(state, held, (keys, values), (low, clear, high), scoring, True, FORM, TILE)

    if FORM.silu:
        out *= gain
    else:
        blind = total == 0
        total = tl.where(blind, 1, total)
        out *= (gain / total)[:, None]
        if FORM.prescaled:  # kept apart, since a peak such as -1e9 would swallow the logarithm
            tl.store(statistics_ptr + heads * tokens + entry, tl.log2(total), mask=real)
        else:
            peak = peak * scale + tl.log(total)
        tl.store(statistics_ptr + entry, tl.where(blind, INFINITY, peak), mask=real)
    store_tokens(out_ptr, heads, head, row.query_start, row.queries, first, out, FORM.value_size)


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
    before = *shared, call.noise, call.keys.offsets
    plan.launch(_attention_fwd_kernel, plan.tiles[0], call.queries, heads, before, (out, statistics))
    return out, statistics
