"""The forward pass. As in FlashAttention 3, one step's softmax runs while the tensor cores multiply for another."""

import torch
import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from jagged_kernels.attention.hopper import pipeline
from jagged_kernels.attention.hopper.pipeline import CONSUMERS, LINES, acquire, product_layout, release
from jagged_kernels.attention.tiles import INFINITY, LOG2_E
from jagged_kernels.common.operands import Attention
from jagged_kernels.runtime.launch import kernel


@gluon.jit
def _produce(tiles: gl.tuple, shared: gl.tuple, work: gl.tuple, strides: gl.tuple, SHAPE: gl.constexpr) -> None:
    """A tile's keys go from the last to the first, so that the steps with a mask come first. It has one at least."""
    q_ring, k_ring, v_ring, notes = shared[:4]
    held, use, is_open = strides[0] * 0, strides[0] * 0, strides[0] >= 0
    while is_open:
        start, queries, key_start, keys, head, first, is_open = pipeline.next_tile(work, True, SHAPE)
        if is_open:
            shift = keys - queries if SHAPE.causal == "end" else keys * 0
            steps = gl.maximum(pipeline.key_steps(first + LINES * CONSUMERS, queries, keys, shift, SHAPE), 1)
            place = key_start, keys, (steps - 1) * SHAPE.step, head // SHAPE.group
            pipeline.fill(k_ring, pipeline.reserve(k_ring, use), tiles[1:2], strides[1:2], place)
            note = queries, start, keys, head, first, shift, steps
            pipeline.hold(q_ring, held, notes, note, tiles[:1], strides[:1], (start, queries, first, head))
            for _ in range(steps):
                earlier = place[0], place[1], place[2] - SHAPE.step, place[3]
                if place[2] > 0:
                    pipeline.fill(k_ring, pipeline.reserve(k_ring, use + 1), tiles[1:2], strides[1:2], earlier)
                pipeline.fill(v_ring, pipeline.reserve(v_ring, use), tiles[2:], strides[2:], place)
                place, use = earlier, use + 1
            held += 1
    pipeline.close(q_ring, held, notes)


@gluon.jit
def _scores(q: gl.tensor, k_ring: gl.tuple, use: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    k = k_ring[0].index(acquire(k_ring, use))
    unused = gl.full([LINES, SHAPE.step], 0, gl.float32, product_layout(SHAPE.step))
    return warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    scores: gl.tensor, earlier: gl.tensor, room: gl.tensor, factor: gl.tensor, MASKED: gl.constexpr
) -> gl.tuple:
    """The weights, the highest scores, and the decay of what came before. Under a mask a line sees `room` keys."""
    if MASKED:
        scores = gl.where(pipeline.is_before(room, scores), scores, -INFINITY)
    max_score = gl.maximum(earlier, gl.max(scores, 1))
    finite = gl.where(max_score == -INFINITY, 0, max_score) * factor
    return gl.exp2(scores * factor - finite[:, None]), max_score, gl.exp2(earlier * factor - finite)


@gluon.jit
def _scaled(out: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return out * gl.convert_layout(factors, gl.SliceLayout(1, out.type.layout))[:, None]


@gluon.jit
def _step(
    state: gl.tuple,
    q: gl.tensor,
    shared: gl.tuple,
    factor: gl.tensor,
    OWN: gl.constexpr,
    MASKED: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """Score the next keys, and add the values of those before.

    The consumers start their products in turn, so that each one's softmax falls beside the products of another.
    """
    out, packed, max_score, total, room, use, turn = state
    weights = pipeline.unpack(packed, q.dtype, SHAPE.size)
    _, k_ring, v_ring, _, turns = shared
    mbarrier.wait(turns.index(OWN), (turn & 1) ^ (1 - OWN))
    scores = _scores(q, k_ring, use + 1, SHAPE)
    product = warpgroup_mma(weights, v_ring[0].index(acquire(v_ring, use)), out, is_async=True)
    mbarrier.arrive(turns.index(1 - OWN))
    scores = warpgroup_mma_wait(1, [scores])
    release(k_ring, use + 1)
    room += SHAPE.step
    exact, max_score, decay = _softmax(scores, max_score, room, factor, MASKED)
    total = total * decay + gl.sum(exact, 1)
    out, exact = pipeline.wait_after(product, exact, v_ring, use)
    release(v_ring, use)
    return _scaled(out, decay), pipeline.pack(exact, q.dtype), max_score, total, room, use + 1, turn + 1


@gluon.jit
def _consume(results: gl.tuple, shared: gl.tuple, numbers: gl.tuple, OWN: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """The result leaves through the queries' buffer. With a second one, that is released a step into the next tile."""
    out_tiles, statistics_ptr = results
    q_ring, k_ring, v_ring, notes = shared[:4]
    tokens, scale = numbers
    LINE: gl.constexpr = gl.SliceLayout(1, product_layout(SHAPE.step))
    held, use, turn, factor = tokens * 0, tokens * 0, tokens * 0, scale * LOG2_E
    note = pipeline.read_note(notes.index(acquire(q_ring, held)))
    while note[0] > 0:
        queries, start, keys, head, top, shift, steps = note[:7]
        q, first = q_ring[0].index(held % SHAPE.held_slots * CONSUMERS + OWN), top + OWN * LINES
        scores = _scores(q, k_ring, use, SHAPE)
        query = first + gl.arange(0, LINES, LINE)
        reach, clear = pipeline.keys_seen(query, first, keys, shift, SHAPE)
        room, masked = reach - (steps - 1) * SHAPE.step, gl.maximum(steps - clear // SHAPE.step, 1)
        scores = warpgroup_mma_wait(0, [scores])
        release(k_ring, use)
        exact, max_score = _softmax(scores, gl.full([LINES], -INFINITY, gl.float32, LINE), room, factor, True)[:2]
        if SHAPE.held_slots > 1:
            if held > 0:
                tma.store_wait(0)
                release(q_ring, held - 1)

        out = gl.full([LINES, SHAPE.size], 0, gl.float32, product_layout(SHAPE.size))
        state = out, pipeline.pack(exact, q.dtype), max_score, gl.sum(exact, 1), room, use, turn
        if SHAPE.causal is not None:
            for _ in range(1, masked):
                state = _step(state, q, shared, factor, OWN, True, SHAPE)
        for _ in range(masked, steps):
            state = _step(state, q, shared, factor, OWN, False, SHAPE)
        out, packed, max_score, total, room, use, turn = state
        weights = pipeline.unpack(packed, q.dtype, SHAPE.size)
        product = warpgroup_mma(weights, v_ring[0].index(acquire(v_ring, use)), out, is_async=True)
        lse = gl.where(total == 0, INFINITY, max_score * scale + gl.log(total))
        gl.store(statistics_ptr + (head.to(gl.int64) * tokens + start) + query, lse, query < queries)
        inverse = gl.where(total == 0, 0, 1 / total)
        out = warpgroup_mma_wait(0, [product])
        release(v_ring, use)
        pipeline.store(out_tiles, (start, queries, first, head), q, _scaled(out, inverse))
        if SHAPE.held_slots == 1:
            tma.store_wait(0)
            release(q_ring, held)
        held, use = held + 1, use + 1
        note = pipeline.read_note(notes.index(acquire(q_ring, held)))
    tma.store_wait(0)


@kernel(unaligned="other_offsets_ptr")
@gluon.jit
def _hopper_fwd_kernel(
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    out_tiles: tma.tensor_descriptor,
    statistics_ptr: gl.tensor,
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
    """q, k and v to the results of `attention_fwd`. A query that sees no key gives 0.

    Programs take one head of a tile of queries at a time. Accumulates in float32; deterministic, whichever takes it.
    """
    shared = (
        pipeline.make_ring(q_tiles, SHAPE.held_slots, CONSUMERS, SHAPE),
        pipeline.make_ring(k_tiles, SHAPE.stages, 1, SHAPE),
        pipeline.make_ring(v_tiles, SHAPE.stages, 1, SHAPE),
        pipeline.make_notes(SHAPE.held_slots),
        pipeline.make_barriers(CONSUMERS, 1),
    )
    consumed = (out_tiles, statistics_ptr), shared, (tokens, scale.to(gl.float32))
    produced = (q_tiles, k_tiles, v_tiles), shared, (other_offsets_ptr, tiles_ptr, counter_ptr, sizes), head_strides
    pipeline.specialize(_consume, consumed, _produce, produced, SHAPE)


# By the size of a head: the step, the stages and the slots for queries. Swept on an H200.
_SHAPES = {64: (128, 3, 2), 128: (128, 2, 2), 256: (64, 2, 1)}


def fwd(operands: tuple[torch.Tensor, ...], call: Attention, statistics: torch.Tensor) -> None:
    """`operands` are q, k, v and the result, which this fills."""
    q, k, v, out = operands
    shape = pipeline.shape_of(call, _SHAPES)
    pipeline.launch(_hopper_fwd_kernel, shape, call, False, ((q,), (k, v), (out,)), (statistics,))
