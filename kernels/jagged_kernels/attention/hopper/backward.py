"""The backward pass. As in the general one, two kernels need no atomics.

Each step has three or four products and little else, so one consumer's products cover the rest of the other's step.
"""

import torch
import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jagged_kernels.attention.hopper import pipeline
from jagged_kernels.attention.hopper.pipeline import LINES, acquire, as_operand, product_layout, release
from jagged_kernels.attention.tiles import INFINITY, LOG2_E
from jagged_kernels.common.operands import Attention
from jagged_kernels.runtime.launch import kernel

_STATS = gl.constexpr(4)  # numbers for each query, as `backward.py` lays them out: first the log-sum, then D


@gluon.jit
def _product(a: gl.tensor, b: gl.shared_memory_descriptor, SHAPE: gl.constexpr) -> gl.tensor:
    """Start `a @ b.T`."""
    unused = gl.full([LINES, SHAPE.step], 0, gl.float32, product_layout(SHAPE.step))
    return warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _skip(ring: gl.tuple, use: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """Pass over steps that only the other consumer needs."""
    for step in range(steps):
        acquire(ring, use + step)
        release(ring, use + step)
    return use + steps


@gluon.jit
def _produce_for_queries(
    tiles: gl.tuple, shared: gl.tuple, work: gl.tuple, strides: gl.tuple, SHAPE: gl.constexpr
) -> None:
    """`tiles` and `strides` are of q, the result's gradient, the result, k and v."""
    held_ring, ring, notes = shared[:3]
    held, use, is_open = strides[0] * 0, strides[0] * 0, strides[0] >= 0
    while is_open:
        start, queries, key_start, keys, head, first, is_open = pipeline.next_tile(work, True, SHAPE)
        if is_open:
            shift = keys - queries if SHAPE.causal == "end" else keys * 0
            steps = pipeline.key_steps(first + 2 * LINES, queries, keys, shift, SHAPE)
            note = queries, start, keys, head, first, shift, steps
            pipeline.hold(held_ring, held, notes, note, tiles[:3], strides[:3], (start, queries, first, head))
            for step in range(steps):
                place = key_start, keys, step * SHAPE.step, head // SHAPE.group
                pipeline.fill(ring, pipeline.reserve(ring, use + step), tiles[3:], strides[3:5], place)
            held, use = held + 1, use + steps
    pipeline.close(held_ring, held, notes)


@gluon.jit
def _sum_over_keys(
    dq: gl.tensor,
    held: gl.tuple,
    ring: gl.tuple,
    use: gl.tensor,
    room: gl.tensor,
    MASKED: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    q, grad, log_sum, delta, factor = held
    slot = acquire(ring, use)
    k = ring[0].index(2 * slot)
    scores = _product(q, k, SHAPE)
    weight_grads = _product(grad, ring[0].index(2 * slot + 1), SHAPE)
    weights = gl.exp2(warpgroup_mma_wait(1, [scores]) * factor - log_sum[:, None])
    if MASKED:
        weights = gl.where(pipeline.is_before(room, weights), weights, 0)
    weight_grads, weights = pipeline.wait_after(weight_grads, weights, ring, use)
    dq = warpgroup_mma(as_operand(weights * (weight_grads - delta[:, None]), k.dtype, SHAPE.size), k, dq, is_async=True)
    dq = warpgroup_mma_wait(0, [dq])
    release(ring, use)
    return dq


@gluon.jit
def _consume_queries(
    results: gl.tuple, shared: gl.tuple, numbers: gl.tuple, OWN: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """The held tiles move into registers, so that the next ones can come at once."""
    dq_tiles, statistics_ptr, query_stats_ptr = results
    held_ring, ring, notes, staging = shared
    tokens, scale = numbers
    LINE: gl.constexpr = gl.SliceLayout(1, product_layout(SHAPE.step))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(SHAPE.step), 2)
    held, use = tokens * 0, tokens * 0
    note = pipeline.read_note(notes.index(acquire(held_ring, held)))
    while note[0] > 0:
        queries, start, keys, head, top, shift, steps = note[:7]
        first = top + OWN * LINES
        query = first + gl.arange(0, LINES, LINE)
        entry, real = head.to(gl.int64) * tokens + start + query, query < queries
        log_sum = gl.load(statistics_ptr + entry, real, INFINITY) * LOG2_E
        q, grad = held_ring[0].index(3 * OWN).load(OPERAND), held_ring[0].index(3 * OWN + 1).load(OPERAND)
        terms = held_ring[0].index(3 * OWN + 2).load(OPERAND).to(gl.float32) * grad.to(gl.float32)
        delta = gl.convert_layout(gl.sum(gl.convert_layout(terms, product_layout(SHAPE.size)), 1), LINE)
        fence_async_shared()
        release(held_ring, held)
        gl.store(query_stats_ptr + _STATS * entry, log_sum, real)
        gl.store(query_stats_ptr + _STATS * entry + 1, delta, real)

        reach, clear = pipeline.keys_seen(query, first, keys, shift, SHAPE)
        own_steps = gl.where(first < queries, pipeline.key_steps(first + LINES, queries, keys, shift, SHAPE), 0)
        clear_steps = gl.minimum(clear // SHAPE.step, own_steps)
        operands = q, grad, log_sum, delta, scale * LOG2_E
        dq = gl.full([LINES, SHAPE.size], 0, gl.float32, product_layout(SHAPE.size))
        for step in range(clear_steps):
            dq = _sum_over_keys(dq, operands, ring, use + step, reach, False, SHAPE)
        for step in range(clear_steps, own_steps):
            dq = _sum_over_keys(dq, operands, ring, use + step, reach - step * SHAPE.step, True, SHAPE)
        tma.store_wait(0)
        pipeline.store(dq_tiles, (start, queries, first, head), staging.index(OWN), dq * scale)
        held, use = held + 1, _skip(ring, use + own_steps, steps - own_steps)
        note = pipeline.read_note(notes.index(acquire(held_ring, held)))
    tma.store_wait(0)


@kernel(unaligned="other_offsets_ptr")
@gluon.jit
def _hopper_bwd_queries_kernel(
    q_tiles: tma.tensor_descriptor,
    grad_tiles: tma.tensor_descriptor,
    out_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    dq_tiles: tma.tensor_descriptor,
    statistics_ptr: gl.tensor,
    query_stats_ptr: gl.tensor,
    other_offsets_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    counter_ptr: gl.tensor,
    sizes: gl.tuple,
    head_strides: gl.tuple,
    tokens: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """To dq, and `query_stats [H, Tq, 4]` for the next kernel. Accumulates in float32; deterministic."""
    shared = (
        pipeline.make_ring(q_tiles, 1, 6, SHAPE),
        pipeline.make_ring(k_tiles, SHAPE.stages, 2, SHAPE),
        pipeline.make_notes(1),
        pipeline.make_buffers(dq_tiles, 2, SHAPE),
    )
    results, numbers = (dq_tiles, statistics_ptr, query_stats_ptr), (tokens, scale.to(gl.float32))
    tiles, work = (q_tiles, grad_tiles, out_tiles, k_tiles, v_tiles), (other_offsets_ptr, tiles_ptr, counter_ptr, sizes)
    pipeline.specialize(
        _consume_queries, (results, shared, numbers), _produce_for_queries, (tiles, shared, work, head_strides), SHAPE
    )


@gluon.jit
def _first_step(first: gl.tensor, steps: gl.tensor, shift: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """The first step of queries that sees the key `first`."""
    return steps * 0 if SHAPE.causal is None else gl.minimum(gl.maximum(first - shift, 0) // SHAPE.step, steps)


@gluon.jit
def _produce_for_keys(
    sources: gl.tuple, shared: gl.tuple, work: gl.tuple, strides: gl.tuple, SHAPE: gl.constexpr
) -> None:
    """`sources` and `strides` are of k, v, q and the result's gradient. A missing query's weights meet only zeros."""
    tiles, query_stats_ptr, tokens = sources
    held_ring, ring, notes, stats = shared[:4]
    line = gl.arange(0, SHAPE.step, gl.BlockedLayout([1], [32], [1], [0]))
    held, use, is_open = tokens * 0, tokens * 0, tokens > 0
    while is_open:
        start, keys, query_start, queries, key_head, first, is_open = pipeline.next_tile(work, False, SHAPE)
        if is_open:
            shift, steps = keys - queries if SHAPE.causal == "end" else keys * 0, gl.cdiv(queries, SHAPE.step)
            note = keys, start, key_head, first, shift, steps
            pipeline.hold(held_ring, held, notes, note, tiles[:2], strides[:2], (start, keys, first, key_head))
            for head in range(key_head * SHAPE.group, (key_head + 1) * SHAPE.group):
                for top in range(_first_step(first, steps, shift, SHAPE) * SHAPE.step, queries, SHAPE.step):
                    entries = (
                        query_stats_ptr + _STATS * (head * tokens + query_start + top).to(gl.int64) + _STATS * line
                    )
                    slot = pipeline.reserve(ring, use)
                    async_copy.async_copy_global_to_shared(stats.index(2 * slot), entries, line < queries - top)
                    async_copy.async_copy_global_to_shared(stats.index(2 * slot + 1), entries + 1, line < queries - top)
                    async_copy.mbarrier_arrive(ring[1].index(slot))  # each thread holds the slot back for its copies
                    pipeline.sync_warps()
                    pipeline.fill(ring, slot, tiles[2:], strides[2:4], (query_start, queries, top, head))
                    use += 1
            held += 1
    pipeline.close(held_ring, held, notes)


@gluon.jit
def _sum_over_queries(
    state: gl.tuple,
    held: gl.tuple,
    shared: gl.tuple,
    hidden: gl.tensor,
    MASKED: gl.constexpr,
    OWN: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """The scores are transposed here. Under a mask, so many first queries are `hidden` from each key."""
    dk, dv, use = state
    k, v, factor = held
    ring, stats = shared[1], shared[3]
    COLUMN: gl.constexpr = gl.SliceLayout(0, product_layout(SHAPE.step))
    slot = acquire(ring, use)
    q, grad = ring[0].index(2 * slot), ring[0].index(2 * slot + 1)
    scores = _product(k, q, SHAPE)
    HAS_DK: gl.constexpr = SHAPE.stacked == 2 or OWN == 1
    if HAS_DK:
        weight_grads = _product(v, grad, SHAPE)
    log_sum = stats.index(2 * slot).load(COLUMN)
    weights = gl.exp2(warpgroup_mma_wait(1 if HAS_DK else 0, [scores]) * factor - log_sum[None, :])
    if MASKED:
        weights = gl.where(pipeline.is_before(hidden, weights), 0, weights)
    if HAS_DK:
        delta = stats.index(2 * slot + 1).load(COLUMN)
        weight_grads, weights = pipeline.wait_after(weight_grads, weights, ring, use)
        score_grads = as_operand(weights * (weight_grads - delta[None, :]), q.dtype, SHAPE.size)
    if SHAPE.stacked == 2:
        product = warpgroup_mma(as_operand(weights, q.dtype, SHAPE.size), grad, dv, is_async=True)
        dk, dv = warpgroup_mma_wait(0, [warpgroup_mma(score_grads, q, dk, is_async=True), product])
    elif HAS_DK:
        dk = warpgroup_mma(score_grads, q, dk)
    else:
        dv = warpgroup_mma(as_operand(weights, q.dtype, SHAPE.size), grad, dv)
    release(ring, use)
    return dk, dv, use + 1


@gluon.jit
def _consume_keys(
    results: gl.tuple, shared: gl.tuple, numbers: gl.tuple, OWN: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    """The gradients leave through the buffers of the keys and the values.

    Two sums of 256 exceed a thread's registers. The consumers then share their keys: one sums dv, and the other dk.
    """
    held_ring, ring, notes = shared[:3]
    tokens, scale = numbers
    PART: gl.constexpr = OWN % SHAPE.stacked
    held, use = tokens * 0, tokens * 0
    note = pipeline.read_note(notes.index(acquire(held_ring, held)))
    while note[0] > 0:
        keys, start, key_head, top, shift, steps = note[:6]
        first, buffer = top + PART * LINES, (held % SHAPE.held_slots * SHAPE.stacked + PART) * 2
        operands = held_ring[0].index(buffer), held_ring[0].index(buffer + 1), scale * LOG2_E
        hidden = first - shift + gl.arange(0, LINES, gl.SliceLayout(1, product_layout(SHAPE.step)))
        low = gl.where(first < keys, _first_step(first, steps, shift, SHAPE), steps)
        clear = gl.maximum(_first_step(first + LINES + SHAPE.step - 2, steps, shift, SHAPE), low)
        dk = gl.full([LINES, SHAPE.size], 0, gl.float32, product_layout(SHAPE.size))
        state = dk, dk, use
        for _member in range(SHAPE.group):
            state = state[0], state[1], _skip(ring, state[2], low - _first_step(top, steps, shift, SHAPE))
            if SHAPE.causal is not None:
                for step in range(low, clear):
                    state = _sum_over_queries(state, operands, shared, hidden - step * SHAPE.step, True, OWN, SHAPE)
            for _ in range(clear, steps):
                state = _sum_over_queries(state, operands, shared, hidden, False, OWN, SHAPE)
        if SHAPE.stacked == 1:  # the other consumer may still be reading both buffers
            pipeline.sync_warps()
            mbarrier.arrive(shared[4].index(0))
            mbarrier.wait(shared[4].index(0), held & 1)
        if SHAPE.stacked == 2 or OWN == 1:
            pipeline.store(results[0], (start, keys, first, key_head), operands[0], state[0] * scale)
        if SHAPE.stacked == 2 or OWN == 0:
            pipeline.store(results[1], (start, keys, first, key_head), operands[1], state[1])
        tma.store_wait(0)
        release(held_ring, held)
        held, use = held + 1, state[2]
        note = pipeline.read_note(notes.index(acquire(held_ring, held)))


@kernel(unaligned="other_offsets_ptr")
@gluon.jit
def _hopper_bwd_keys_kernel(
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    q_tiles: tma.tensor_descriptor,
    grad_tiles: tma.tensor_descriptor,
    dk_tiles: tma.tensor_descriptor,
    dv_tiles: tma.tensor_descriptor,
    query_stats_ptr: gl.tensor,
    other_offsets_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    counter_ptr: gl.tensor,
    sizes: gl.tuple,
    head_strides: gl.tuple,
    tokens: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """To dk and dv. A tile of keys visits each query head of its group. Accumulates in float32; deterministic."""
    shared = (
        pipeline.make_ring(k_tiles, SHAPE.held_slots, 2 * SHAPE.stacked, SHAPE),
        pipeline.make_ring(q_tiles, SHAPE.stages, 2, SHAPE),
        pipeline.make_notes(SHAPE.held_slots),
        gl.allocate_shared_memory(gl.float32, [2 * SHAPE.stages, SHAPE.step], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        pipeline.make_barriers(1, 2),
    )
    consumed = (dk_tiles, dv_tiles), shared, (tokens, scale.to(gl.float32))
    sources = (k_tiles, v_tiles, q_tiles, grad_tiles), query_stats_ptr, tokens
    work = other_offsets_ptr, tiles_ptr, counter_ptr, sizes
    pipeline.specialize(_consume_keys, consumed, _produce_for_keys, (sources, shared, work, head_strides), SHAPE)


# By the size of a head: the step, the stages, the held slots and the height. Swept on an H200.
_OF_QUERIES = {64: (128, 4, 1), 128: (64, 3, 1)}
_OF_KEYS = {64: (64, 4, 2), 128: (64, 3, 2), 256: (64, 2, 1, 1)}


def queries_bwd(
    operands: tuple[torch.Tensor, ...], call: Attention, statistics: torch.Tensor, query_stats: torch.Tensor
) -> None:
    """`operands` are q, k, v, the result's gradient, the result, and dq, which this fills. For heads of up to 128."""
    q, k, v, grad, out, dq = operands
    shape, tiles = pipeline.shape_of(call, _OF_QUERIES), ((q, grad, out), (k, v), (dq,))
    pipeline.launch(_hopper_bwd_queries_kernel, shape, call, False, tiles, (statistics, query_stats))


def keys_bwd(operands: tuple[torch.Tensor, ...], call: Attention, query_stats: torch.Tensor) -> None:
    """`operands` are q, k, v and the result's gradient; then dk and dv, which this fills."""
    q, k, v, grad, dk, dv = operands
    shape, tiles = pipeline.shape_of(call, _OF_KEYS), ((k, v), (q, grad), (dk, dv))
    pipeline.launch(_hopper_bwd_keys_kernel, shape, call, True, tiles, (query_stats,))
