"""Attention on buckets of rows of similar lengths, which is the CPU path.

A bucket goes to torch's CPU flash kernel where that applies, and otherwise to plain matrix products. Either way a
mask or the weights exist for one block of queries at a time, so memory follows the number of tokens.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from jagged_kernels.common.operands import (
    DROPOUT_STEP,
    MIX,
    Attention,
    Scoring,
    Weighting,
    deltas,
    dropout_threshold,
    log_sum_exp,
    without_keys,
)
from jagged_kernels.common.tokens import without_autocast
from jagged_kernels.reference.buckets import Bucket, Plan, plan_buckets

_flash_fwd = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_bwd = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_BLOCK_SCORES, _LEAST_BLOCK = 2**18, 64
_LARGEST_STATISTIC = 1000


class _Block(NamedTuple):
    """Some queries of a bucket, and the range of its keys that they can see."""

    queries: slice
    keys: slice
    mask: torch.Tensor | None  # added to the scores; under SiLU, bool to keep
    is_causal: bool = False  # left to the flash kernel


def attention_fwd(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    """The statistics hold, token after token, the flash kernel's log of the sum of each query's exponentials."""
    (total, heads, _), flash, plan = call.q.shape, _takes_flash(call), _plan(call)
    out = _with_spare(call.q, call.v.size(2), plan.has_all_queries)
    statistics = call.q.new_zeros(2 if call.scoring is None else 3, heads, total, dtype=_wide(call.q.dtype))
    if call.scoring is not None:
        lse = F.pad(log_sum_exp(without_keys(call, out, statistics)[1]), (0, 0, 0, 1))
    with without_autocast(call.q.device):
        for bucket in plan.buckets:
            q, k, v = _operands(call, bucket, flash)
            results = []
            for block in _blocks(call, bucket, flash):
                parts = q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys]
                if flash:
                    options = {"attn_mask": block.mask, "scale": call.weighting.scale}
                    results.append(_flash_fwd(*parts, 0.0, block.is_causal, **options))
                else:
                    results.append(_plain_fwd(call, bucket, block, *parts))
            out = bucket.queries.written(out, _joined([result[0] for result in results]))
            if flash:
                bucket.queries.write(statistics.view(-1, heads), _joined([result[1] for result in results]))
            elif call.scoring is not None:
                bucket.queries.write(lse, _joined([result[1] for result in results]))
    if call.scoring is not None:
        log_sum_exp(statistics).copy_(lse[:total])
    return _without_spare(out, call.q), statistics


def attention_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return _gradients(call, out, statistics, grad, None)


def attention_state_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor, lse_grad: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    return *_gradients(call, out, statistics, grad, lse_grad), deltas(out, grad, lse_grad)


def _gradients(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor, lse_grad: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    plan, flash = _plan(call), _takes_flash(call)
    if flash and call.bias is not None and statistics.numel():
        # Beside a bias such as -1e9 on all of a query's keys, the logarithm of their sum was lost to rounding.
        flash = not (statistics.view(-1, call.q.size(1))[: call.q.size(0)].abs() > _LARGEST_STATISTIC).any()
    dq = _with_spare(call.q, call.q.size(2), plan.has_all_queries)
    dk, dv = (_with_spare(x, x.size(2), plan.has_all_keys) for x in (call.k, call.v))
    with without_autocast(call.q.device):
        for bucket in plan.buckets:
            q, k, v = _operands(call, bucket, flash)
            upstream = bucket.queries.read(grad).to(q.dtype)
            saved = [bucket.queries.read(x) for x in (out, statistics.view(-1, q.size(1)))] if flash else []
            lse_upstream = None if lse_grad is None else bucket.queries.read(lse_grad[..., None])
            dq_blocks, sums = [], None
            for block in _blocks(call, bucket, flash):
                parts = upstream[:, :, block.queries], q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys]
                if flash:
                    options = {"attn_mask": block.mask, "scale": call.weighting.scale}
                    own = (x[:, :, block.queries] for x in saved)
                    dq_block, *terms = _flash_bwd(*parts, *own, 0.0, block.is_causal, **options)
                else:
                    dq_block, *terms = _plain_bwd(call, bucket, block, lse_upstream, *parts)
                dq_blocks.append(dq_block)
                if dq_block.size(2) == q.size(2) and terms[0].size(2) == k.size(2):
                    sums = terms
                    continue
                sums = sums or [torch.zeros_like(x, dtype=_wide(x.dtype)) for x in (k, v)]
                for running, term in zip(sums, terms, strict=True):
                    running[:, :, block.keys] += term
            assert sums is not None
            dq = bucket.queries.written(dq, _joined(dq_blocks))
            dk, dv = (bucket.keys.written(x, _shared(part, x.size(1))) for x, part in zip((dk, dv), sums, strict=True))
    return _without_spare(dq, call.q), _without_spare(dk, call.k), _without_spare(dv, call.v)


def attention_joined_bwd(
    call: Attention, out: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    return torch.cat(attention_bwd(call, out, statistics, grad), 1)


def _takes_flash(call: Attention) -> bool:
    """That kernel scales the scores after it has hidden some as -inf, so it needs a positive scale."""
    weighting = call.weighting
    is_plain = weighting.silu_scale is None and not weighting.dropout and weighting.scale > 1e-30
    return is_plain and call.scoring is None and call.q.is_cpu and call.q.size(2) == call.v.size(2) != 0


def _plan(call: Attention) -> Plan:
    is_square = call.weighting.causal != "end" or call.queries.total == call.keys.total
    return plan_buckets(call, _takes_flash(call) and call.bias is None and is_square)


def _shared(grads: torch.Tensor, heads: int) -> torch.Tensor:
    """Summed over the query heads that share each of `heads`."""
    return grads if grads.size(1) == heads else grads.unflatten(1, (heads, -1)).sum(2)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _with_spare(like: torch.Tensor, size: int, gets_written: bool) -> torch.Tensor:
    """Room for a result, and for the one more token that `Side.write` needs."""
    return (like.new_empty if gets_written else like.new_zeros)(like.size(0) + 1, like.size(1), size)


def _without_spare(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values[: like.size(0)].detach()  # autograd restricts a result that it knows to be a view


def _joined(blocks: Any) -> torch.Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 2)


def _operands(call: Attention, bucket: Bucket, flash: bool) -> list[torch.Tensor]:
    q, k, v = bucket.queries.read(call.q), bucket.keys.read(call.k), bucket.keys.read(call.v)
    if flash:
        return [q, k, v]
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return [x.to(_wide(x.dtype)).contiguous() for x in (q, k, v)]


def _blocks(call: Attention, bucket: Bucket, flash: bool) -> Iterator[_Block]:
    weighting, height, width = call.weighting, bucket.queries.width, bucket.keys.width
    causal = "start" if weighting.silu_scale is not None else weighting.causal
    if causal == "end" and bucket.least_surplus == bucket.most_surplus == 0:
        causal = "start"
    if flash and causal != "end" and (call.bias is None or call.bias.size(2) == 1):
        everything = slice(0, height), slice(0, width)
        # Under a causal mask a query reaches the padding only if its row has too few keys.
        has_gaps = not bucket.keys.is_full and not (causal and bucket.least_surplus >= 0)
        yield _Block(*everything, _score_mask(call, bucket, *everything, None, has_gaps), causal is not None)
        return
    scores = _BLOCK_SCORES * torch.get_num_threads()
    step = max(scores // (bucket.queries.rows * call.q.size(1) * width), _LEAST_BLOCK)
    for start in range(0, height, step):
        queries, reach = slice(start, min(start + step, height)), width
        if causal and start >= weighting.context:
            reach = queries.stop + (bucket.most_surplus if causal == "end" else 0)
        keys = _within_window(call, bucket, queries, min(max(reach, 1), width))
        if weighting.silu_scale is None:
            yield _Block(queries, keys, _score_mask(call, bucket, queries, keys, causal, not bucket.keys.is_full))
        else:
            yield _Block(queries, keys, _hstu_mask(call, bucket, queries, keys))


def _within_window(call: Attention, bucket: Bucket, queries: slice, stop: int) -> slice:
    """Those of the keys before `stop` that these queries may see; at least one."""
    if call.scoring is None:
        return slice(0, stop)
    least, most = (0, 0) if call.weighting.causal == "start" else (bucket.least_surplus, bucket.most_surplus)
    if call.scoring.right >= 0:
        stop = min(max(queries.stop + most + call.scoring.right, 1), stop)
    return slice(0 if call.scoring.left < 0 else min(max(queries.start + least - call.scoring.left, 0), stop - 1), stop)


def _positions(queries: slice, keys: slice, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    query, key = (torch.arange(part.start, part.stop, device=device) for part in (queries, keys))
    return query[:, None], key


def _score_mask(
    call: Attention, bucket: Bucket, queries: slice, keys: slice, causal: str | None, has_gaps: bool
) -> torch.Tensor | None:
    """The bias, and -inf for a key that is padding or in the future; with four axes that broadcast."""
    if call.bias is None and call.scoring is None and not (causal or has_gaps):
        return None
    query, key = _positions(queries, keys, call.q.device)
    limit = bucket.keys.lengths if has_gaps else None
    if causal:
        after = query + 1 + (bucket.keys.lengths - bucket.queries.lengths if causal == "end" else 0)
        limit = after if limit is None else torch.minimum(after, limit)
    seen = None if limit is None else key < limit
    bias = None if call.bias is None else _bias_of(call, call.bias, bucket, queries, keys)
    if bias is not None and bias.dtype is torch.bool:
        seen, bias = bias if seen is None else bias & seen, None
    elif bias is not None and not bucket.queries.is_full and bias.size(2) > 1:
        # What the bias holds for a query that is padding, be it NaN, must not reach the keys' gradients.
        bias = bias.masked_fill(query >= bucket.queries.lengths, 0)
    wide = _wide(call.q.dtype)
    mask = call.q.new_zeros((), dtype=wide) if bias is None else bias.to(wide)
    if call.scoring is not None:
        slopes, diagonal = call.scoring.slopes, (bucket.keys.lengths - bucket.queries.lengths) * (causal != "start")
        own = slopes if slopes is None or slopes.size(0) == 1 else slopes[bucket.rows.to(slopes.device)]
        mask = by_distance(mask, key - query - diagonal, call.scoring._replace(slopes=own))
    mask = mask if seen is None else torch.where(seen, mask, -math.inf)
    return mask[(None,) * (4 - mask.dim())].contiguous()


def by_distance(scores: torch.Tensor, ahead: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """Apply ALiBi and the window, to keys that lie `ahead [B, 1, L, S]` of each query's own."""
    if scoring.slopes is not None:
        scores = scores - scoring.slopes[:, :, None, None] * ahead.abs()
    if scoring.left >= 0:
        scores = torch.where(ahead < -scoring.left, -math.inf, scores)
    return torch.where(ahead > scoring.right, -math.inf, scores) if scoring.right >= 0 else scores


def softmax_with_sinks(scores: torch.Tensor, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights of `scores [B, H, L, S]`, which are 0 where all are hidden, and the log-sum-exp in base 2."""
    top = scores.amax(-1, keepdim=True)
    top = top if sinks is None else torch.maximum(top, sinks[:, None, None])
    top = top.masked_fill(top == -math.inf, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if sinks is None else total + (sinks[:, None, None] - top).exp()
    return weights / total.masked_fill(total == 0, 1), ((top + total.log()) * math.log2(math.e)).squeeze(-1)


def _bias_of(call: Attention, bias: torch.Tensor, bucket: Bucket, queries: slice, keys: slice) -> torch.Tensor:
    """The entries that a block meets."""
    along_tokens = None
    for dim, name, side, part in ((2, "queries", bucket.queries, queries), (3, "keys", bucket.keys, keys)):
        if call.weighting.bias_tokens == name and bias.size(dim) > 1:
            along_tokens = dim, side.tokens.view(side.rows, -1)[:, part]
        elif bias.size(dim) >= part.stop:
            bias = bias.narrow(dim, part.start, part.stop - part.start)
        elif bias.size(dim) > 1:  # unchecked offsets have a row beyond the bound
            bias = bias.narrow(dim, 0, 1)
    rows = bucket.rows.to(bias.device)
    if along_tokens is None:
        return bias.index_select(0, rows) if bias.size(0) > 1 else bias
    dim, tokens = along_tokens
    return bias.movedim(dim, 1)[rows[:, None].clamp(max=bias.size(0) - 1), tokens].movedim(1, dim)


def _hstu_mask(call: Attention, bucket: Bucket, queries: slice, keys: slice) -> torch.Tensor:
    targets = None if call.targets is None else call.targets[bucket.rows.to(call.q.device)]
    return hstu_mask(call.weighting, *_positions(queries, keys, call.q.device), bucket.keys.lengths, targets)


def hstu_mask(
    weighting: Weighting, query: torch.Tensor, key: torch.Tensor, lengths: torch.Tensor, targets: torch.Tensor | None
) -> torch.Tensor:
    """Which `key [S]` each `query [L, 1]` sees, in rows with `lengths [B, 1, 1, 1]` and `targets [B]`."""
    if targets is None and not (weighting.window or weighting.context):
        return key <= query
    shift = max(weighting.context - 1, 0)
    history = lengths - shift
    if targets is not None:
        history = history - targets.view_as(lengths).clamp(min=0)
    query_rank, key_rank = (torch.minimum((place - shift).clamp(min=0), history) for place in (query, key))
    seen = (query == key) | (query_rank > key_rank)
    if weighting.window:
        near = query_rank - weighting.window <= key_rank
        seen &= near | (query_rank >= history - weighting.full) if weighting.full else near
    if weighting.context:
        seen |= (query_rank == 0) & (key_rank < history)
    return seen


def _signed(word: int) -> int:
    return word - 2**32 * (word >= 2**31)


def _dropped(call: Attention, bucket: Bucket, block: _Block) -> torch.Tensor | None:
    """The hash that `Attention` describes. int32 wraps as unsigned does, but shifts and compares with its sign."""
    if call.seeds is None or not call.weighting.dropout:
        return None
    key = torch.arange(block.keys.start, block.keys.stop, dtype=torch.int32, device=call.q.device)
    x = bucket.queries.read(call.seeds.T)[:, :, block.queries, None].contiguous() + key * _signed(DROPOUT_STEP)
    for shift, factor in zip((16, 15), MIX, strict=True):
        x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(_signed(factor))
    return x.bitwise_xor_(-(2**31)) < dropout_threshold(call.weighting.dropout) - 2**31


def _gain(call: Attention) -> float:
    weighting = call.weighting
    return (1.0 if weighting.silu_scale is None else weighting.silu_scale) / (1 - weighting.dropout)


def _weights(call: Attention, block: _Block, q: torch.Tensor, k: torch.Tensor) -> tuple[Any, ...]:
    """The scores, and the weights before dropout and `_gain`. With a `Scoring`, then the log-sum-exp."""
    scores = (q * call.weighting.scale) @ k.mT
    if call.scoring is not None:
        assert block.mask is not None
        if cap := call.scoring.softcap:
            scores.div_(cap).tanh_().mul_(cap)
        return scores, *softmax_with_sinks(scores + block.mask, call.scoring.sinks)
    if block.mask is None:
        return scores, scores.softmax(-1)
    if call.weighting.silu_scale is not None:
        return scores, F.silu(scores.masked_fill_(~block.mask, 0))
    weights = scores.add_(block.mask).softmax(-1)
    sees_nothing = block.mask.amax(-1, keepdim=True) == -math.inf
    return scores, weights.masked_fill_(sees_nothing, 0) if not q.is_cpu or sees_nothing.any() else weights


def _plain_fwd(
    call: Attention, bucket: Bucket, block: _Block, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    (_, weights, *lse), dropped = _weights(call, block, q, k), _dropped(call, bucket, block)
    return ((weights if dropped is None else weights.masked_fill_(dropped, 0)) @ v).mul_(_gain(call)), *lse


def _plain_bwd(
    call: Attention, bucket: Bucket, block: _Block, lse_grad: torch.Tensor | None, *operands: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    grad, q, k, v = operands
    (scores, weights, *_), dropped = _weights(call, block, q, k), _dropped(call, bucket, block)
    grad = grad * _gain(call)
    slopes = grad @ v.mT
    if dropped is not None:
        slopes.masked_fill_(dropped, 0)
    if block.mask is not None and call.weighting.silu_scale is not None:
        slopes = torch.ops.aten.silu_backward(slopes.masked_fill_(~block.mask, 0), scores)
    else:
        slopes = torch.ops.aten._softmax_backward_data(slopes, weights, -1, weights.dtype)
    if lse_grad is not None:
        slopes.addcmul_(weights, lse_grad[:, :, block.queries], value=math.log2(math.e))
    if call.scoring is not None and call.scoring.softcap:
        slopes *= 1 - (scores / call.scoring.softcap).square()
    if dropped is not None:
        weights.masked_fill_(dropped, 0)
    return (slopes @ k).mul_(call.weighting.scale), slopes.mT @ (q * call.weighting.scale), weights.mT @ grad
