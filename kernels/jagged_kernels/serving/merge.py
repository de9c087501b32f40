"""Merge attention states: average outputs `v` under the weights `2^s`, and add those weights.

Both kernels work on tiles `[heads, states, features]`, in which the heads of all tokens form one range. A pair of
states is a stack of two that lie in different tensors, which only `_starts` needs to know.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Geometry
from jagged_kernels.common.serving import State, empty_gradients, empty_state
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.matmul.dot import extent_of_geometry, multiple
from jagged_kernels.runtime.devices import describe_device
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import common_vector, divmod_block
from jagged_kernels.runtime.row_search import row_bounds

_EMPTY = tl.constexpr(-math.inf)
_LN_2 = tl.constexpr(math.log(2))


class Block(NamedTuple):
    """A kernel's constant: the tile, and what the compiler may assume."""

    heads: int
    states: int
    features: int
    size: int  # of a head, or of one of its parts
    vector: int  # divides the strides of v, whose features are adjacent; 0 if they are not
    is_pair: bool
    parts: int = 1  # a head counts as this many narrower ones, if a tile of its size would have idle lanes


class Heads(NamedTuple):
    """A program's heads, each field `[heads, 1]`, and the states that they merge."""

    token: tl.tensor
    head: tl.tensor
    part: tl.tensor
    exists: tl.tensor
    first_state: tl.tensor
    states: tl.tensor
    most_states: tl.tensor  # a scalar


@triton.jit
def _owned_heads(offsets_ptr: tl.tensor, mask_ptr: tl.tensor, shape: tl.tuple, BLOCK: tl.constexpr) -> Heads:
    tokens, states, heads = shape
    token, head = divmod_block(tl.program_id(0).to(tokens.dtype) * BLOCK.heads, heads * BLOCK.parts, BLOCK.heads)
    token, head, part = token[:, None], head[:, None] // BLOCK.parts, head[:, None] % BLOCK.parts
    exists = token < tokens
    if mask_ptr is not None:
        exists &= tl.load(mask_ptr + token, mask=exists, other=0) != 0
    if offsets_ptr is not None:
        start, stop = row_bounds(offsets_ptr, token, exists, states)
        return Heads(token, head, part, exists, start, stop - start, tl.max(stop - start))
    else:
        return Heads(token, head, part, exists, token * 0, tl.where(exists, states, 0), 2 if BLOCK.is_pair else states)


@triton.jit
def _states(owned: Heads, done: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The next states, and which of them exist."""
    state = done + tl.arange(0, BLOCK.states)[None, :]
    return owned.first_state + state, state < owned.states


@triton.jit
def _starts(ptrs: tl.tuple, strides: tl.tuple, owned: Heads, state: tl.tensor, VECTOR: tl.constexpr = 1) -> tl.tensor:
    """Where these states of each head lie, in a stack `[n, K, H, ...]` or in a pair of tensors."""
    for index in tl.static_range(len(ptrs)):
        steps = strides[index]
        own = ptrs[index] + multiple(owned.token * steps[0] + state * steps[1] + owned.head * steps[2], VECTOR)
        if index == 0:
            starts = own
        else:
            starts = tl.where(state == index, own, starts)
    return starts


@triton.jit
def _window(
    ptrs: tl.tuple,
    strides: tl.tuple,
    owned: Heads,
    state: tl.tensor,
    first: tl.tensor,
    real: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The addresses of a tile of v from the feature `first` on, and which of them exist."""
    feature = first + tl.arange(0, BLOCK.features)[None, None, :]
    exists = real[:, :, None] & (feature < BLOCK.size)
    if not BLOCK.vector:
        feature *= tl.where(state == 0, strides[0][3], strides[len(ptrs) - 1][3])[:, :, None]
    starts = _starts(ptrs, strides, owned, state, max(BLOCK.vector, 1)) + owned.part * BLOCK.size
    return starts[:, :, None] + feature, exists


@triton.jit
def _include(s: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Add states to a total of weights relative to the largest. Also their weights, and the earlier ones' decay."""
    new_top = tl.max(tl.maximum(s, top[:, None]), 1)  # Triton 3.6 fails to compile `maximum(top, max(s))` in a loop
    base = tl.where(new_top == _EMPTY, 0, new_top)
    weight, decay = tl.exp2(s - base[:, None]), tl.exp2(top - base)
    return new_top, total * decay + tl.sum(weight, 1), weight, decay


@triton.jit
def _weighted(v: tl.tensor, weight: tl.tensor, s: tl.tensor) -> tl.tensor:
    """For an empty state this is 0, where a weight of 0 would let NaN through."""
    return tl.where((s == _EMPTY)[:, :, None], 0, weight[:, :, None] * v.to(weight.dtype))


@kernel(unaligned="s_ptrs offsets_ptr mask_ptr s_out_ptr")
@triton.jit
def _merge_fwd_kernel(
    v_ptrs: tl.tuple,
    s_ptrs: tl.tuple,
    offsets_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    s_out_ptr: tl.tensor,
    shape: tl.tuple,
    v_strides: tl.tuple,
    s_strides: tl.tuple,
    v_out_strides: tl.tuple,
    s_out_strides: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """`v [n, K, H, D]` and `s [n, K, H]` to `v_out [n, H, D]` and `s_out [n, H]`, which may be the first state.

    A program owns heads or their parts, and reads each v once. Accumulates in the dtype of `s`; deterministic.
    Without a state that has weight the result is (0, -inf).
    """
    WIDE: tl.constexpr = s_out_ptr.dtype.element_ty
    owned, only = _owned_heads(offsets_ptr, mask_ptr, shape, BLOCK), tl.full((1, 1), 0, tl.int32)
    for first in range(0, max(BLOCK.size, 1), BLOCK.features):
        top, total = tl.full((BLOCK.heads,), _EMPTY, WIDE), tl.full((BLOCK.heads,), 0, WIDE)
        sums = tl.full((BLOCK.heads, 1, BLOCK.features), 0, WIDE)
        for done in range(0, owned.most_states, BLOCK.states):
            state, real = _states(owned, done, BLOCK)
            v = tl.load(*_window(v_ptrs, v_strides, owned, state, first, real, BLOCK))
            s = tl.load(_starts(s_ptrs, s_strides, owned, state), real, _EMPTY)
            top, total, weight, decay = _include(s, top, total)
            sums = sums * decay[:, None, None] + tl.sum(_weighted(v, weight, s), 1, keep_dims=True)

        tl.debug_barrier()  # other warps may not yet have read what these stores overwrite
        v_at, exists = _window((v_out_ptr,), v_out_strides, owned, only, first, owned.exists, BLOCK)
        tl.store(v_at, sums * tl.where(total == 0, 0, 1 / total)[:, None, None], exists)
        s_at = _starts((s_out_ptr,), s_out_strides, owned, only)
        is_last = (owned.part == BLOCK.parts - 1) & (first + BLOCK.features >= BLOCK.size)
        tl.store(s_at, (top + tl.log2(total))[:, None], owned.exists & is_last)


@kernel()
@triton.jit
def _merge_bwd_kernel(
    v_ptrs: tl.tuple,
    s_ptrs: tl.tuple,
    offsets_ptr: tl.tensor,
    v_out_grad_ptr: tl.tensor,
    s_out_grad_ptr: tl.tensor,
    v_grad_ptr: tl.tensor,
    s_grad_ptr: tl.tensor,
    shape: tl.tuple,
    v_strides: tl.tuple,
    s_strides: tl.tuple,
    v_out_strides: tl.tuple,
    s_out_strides: tl.tuple,
    v_grad_strides: tl.tuple,
    s_grad_strides: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """With weights w that add up to 1 and `p = ln 2 * v . v_out_grad`, the gradient of v is `w * v_out_grad` and that
    of s is `w * (p - sum(w * p) + s_out_grad)`. Both are 0 for an empty state.

    A program owns whole heads, and reads each v once. It does not use the rounded results. Deterministic.
    """
    WIDE: tl.constexpr = s_grad_ptr.dtype.element_ty
    owned, only = _owned_heads(offsets_ptr, None, shape, BLOCK), tl.full((1, 1), 0, tl.int32)
    shift = tl.load(_starts((s_out_grad_ptr,), s_out_strides, owned, only), owned.exists)
    top, total = tl.full((BLOCK.heads,), _EMPTY, WIDE), tl.full((BLOCK.heads,), 0, WIDE)
    for done in range(0, owned.most_states, BLOCK.states):
        state, real = _states(owned, done, BLOCK)
        top, total, _, _ = _include(tl.load(_starts(s_ptrs, s_strides, owned, state), real, _EMPTY), top, total)

    for done in range(0, owned.most_states, BLOCK.states):
        state, real = _states(owned, done, BLOCK)
        s = tl.load(_starts(s_ptrs, s_strides, owned, state), real, _EMPTY)
        weight, weight_grad = tl.exp2(s - top[:, None]) / total[:, None], tl.full(s.shape, 0, WIDE)
        for first in range(0, BLOCK.size, BLOCK.features):
            v = tl.load(*_window(v_ptrs, v_strides, owned, state, first, real, BLOCK), 0)
            grad = tl.load(*_window((v_out_grad_ptr,), v_out_strides, owned, only, first, owned.exists, BLOCK), 0)
            weight_grad += _LN_2 * tl.sum(v.to(WIDE) * grad.to(WIDE), 2)
            v_at, exists = _window((v_grad_ptr,), v_grad_strides, owned, state, first, real, BLOCK)
            tl.store(v_at, _weighted(grad, weight, s), exists)
        shift -= tl.sum(tl.where(s == _EMPTY, 0, weight * weight_grad), 1, keep_dims=True)
        tl.store(_starts((s_grad_ptr,), s_grad_strides, owned, state), weight_grad, real)

    # Each p has waited in the place of its gradient until their mean was known.
    for done in range(0, owned.most_states, BLOCK.states):
        state, real = _states(owned, done, BLOCK)
        s = tl.load(_starts(s_ptrs, s_strides, owned, state), real, _EMPTY)
        s_at = _starts((s_grad_ptr,), s_grad_strides, owned, state)
        tl.debug_barrier()
        weight_grad = tl.load(s_at, real)
        tl.debug_barrier()
        tl.store(
            s_at, tl.where(s == _EMPTY, 0, tl.exp2(s - top[:, None]) / total[:, None] * (weight_grad + shift)), real
        )


_WARPS, _MAX_WARPS = 4, 8
_MOST_LOADS = 8  # that a thread has in flight
_LEAST_BYTES = 64  # in those loads, which must repay the thread's arithmetic on addresses and weights
_BUSY_THREADS = 128  # on each multiprocessor


def choose_block(
    heads: int, states: int, size: int, vector: int, itemsize: int, is_pair: bool, processors: int, widest: int
) -> tuple[Block, int]:
    """The tile and the warps, for this many heads in all, which typically merge this many states. Swept on an H100.

    A thread walks through the states of its own features. Only if there are too few heads to keep the device busy does
    a program take one head and divide its states among threads, as their sums must then cross threads at every step.
    """
    lanes = max(vector, 1)
    packets, depth = power_of_two(ceil_div(size, lanes), widest), power_of_two(max(states, 2), _MOST_LOADS)
    # Narrow heads split no further than wide ones, which bounds the size of the code.
    split = power_of_two(ceil_div(states, depth), max(32 * _MAX_WARPS // max(packets, 16), 1))
    if split > 1 and heads * packets < processors * _BUSY_THREADS:
        return Block(1, split * depth, packets * lanes, size, vector, is_pair), ceil_div(split * packets, 32)
    if depth < states < 3 * depth and -states % depth >= depth // 2:  # the last of a few steps would be half idle
        depth //= 2
    loads, warps = max(depth, min(_LEAST_BYTES // (lanes * itemsize), _MOST_LOADS)), max(_WARPS, packets // 32)
    return Block(32 * warps * loads // (depth * packets), depth, packets * lanes, size, vector, is_pair), warps


class Plan(NamedTuple):
    """What a launch takes from sizes and strides alone."""

    programs: int
    numbers: tuple[Any, ...]
    constants: tuple[Block]
    warps: int
    extent: int


@functools.lru_cache(maxsize=256)
def _plan(
    operands: tuple[tuple[Geometry, ...], ...], is_ragged: bool, itemsize: int, device: int, settings: tuning.Tuning
) -> Plan:
    """`operands` are v and s, each of one tensor or a pair; their merged forms; and any gradients of the first two."""
    (v_shape, _), ((tokens, heads, size), _), is_pair = operands[0][0], operands[2][0], len(operands[0]) == 2
    states = 2 if is_pair else v_shape[-3]

    def stacked(place: int, steps: tuple[int, ...]) -> tuple[int, ...]:
        """Strides for the token, state, head and any feature. Ragged states all count from the first token's."""
        if place in (2, 3) or (is_pair and place < 2):
            return steps[0], 0, *steps[1:]
        return (steps[1], steps[0], *steps[2:]) if is_pair else (0, *steps) if is_ragged else steps

    strides = [tuple(stacked(place, steps) for _, steps in operand) for place, operand in enumerate(operands)]
    of_v = [steps for operand in strides[::2] for steps in operand]
    vector = min(common_vector(itemsize, size, *steps[:3]) if steps[3] == 1 else 0 for steps in of_v)
    typical, processors = ceil_div(states, tokens) if is_ragged else states, describe_device(device).processors
    widest = settings.run_tile_packets
    block, warps = choose_block(tokens * heads, typical, size, vector, itemsize, is_pair, processors, widest)
    # A pair may be merged in place, and the gradient of s sums over a head, so neither can divide one among programs.
    if len(operands) == 4 and not is_pair and block.heads > 1 and vector * itemsize == 16 and size < block.features:
        block = block._replace(heads=32 * warps, features=vector, size=vector, parts=size // vector)
    extent = extent_of_geometry(*[geometry for operand in operands for geometry in operand])
    extent |= max(math.prod(shape) for operand in operands for shape, _ in operand)
    return Plan(
        ceil_div(tokens * heads * block.parts, block.heads),
        ((tokens, states, heads), *strides),
        (block,),
        warps,
        extent,
    )


def _plan_for(v: Sequence[torch.Tensor], s: Sequence[torch.Tensor], is_ragged: bool, *others: torch.Tensor) -> Plan:
    operands = [tuple([(part.shape, part.stride()) for part in parts]) for parts in (v, s, *zip(others))]
    return _plan(tuple(operands), is_ragged, v[0].itemsize, v[0].get_device(), tuning.active)


def merge_fwd(
    v: Sequence[torch.Tensor],
    s: Sequence[torch.Tensor],
    offsets: torch.Tensor | None,
    mask: torch.Tensor | None = None,
    out: State | None = None,
) -> State:
    """The merged `v [n, H, D]` and `s [n, H]`. Data may have any strides; `s` is float32, or float64 with such a `v`.

    `v` holds two tensors `[n, H, D]`; or one `[n, K, H, D]`; or one `[T, H, D]`, which `offsets [n + 1]` cut into each
    token's states. `out` may be the first of a pair; its tokens at which a contiguous `mask [n]` is false are kept.
    """
    out = out or empty_state(v, s, offsets)
    if out[1].numel():
        plan = _plan_for(v, s, offsets is not None, *out)
        _merge_fwd_kernel.launch(plan.programs, (tuple(v), tuple(s), offsets, mask, *out), *plan[1:])
    return out


def merge_bwd(
    v: Sequence[torch.Tensor], s: Sequence[torch.Tensor], offsets: torch.Tensor | None, out_grads: State
) -> State:
    """The gradients of `v` and `s`. Those of a pair are stacked on a new first axis."""
    grads = empty_gradients(v, s)
    if grads[1].numel() and out_grads[1].numel():
        out_grads = out_grads[0].contiguous(), out_grads[1]  # that of a sum is expanded, and would narrow every access
        plan = _plan_for(v, s, offsets is not None, *out_grads, *grads)
        _merge_bwd_kernel.launch(plan.programs, (tuple(v), tuple(s), offsets, *out_grads, *grads), *plan[1:])
    return grads
