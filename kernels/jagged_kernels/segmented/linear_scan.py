"""The recurrence `h[t] = a[t] * h[t - 1] + b[t]` along each row, and both its gradients in one walk back."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import join, last_token, no_tokens, plan_reducer, scan_tokens
from jagged_kernels.segmented.partials import load_prefix
from jagged_kernels.segmented.reduce import launch_reduce, load_later
from jagged_kernels.segmented.segments import (
    Segments,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    plan_segments,
    program_segments,
    short_segments,
    store_tiles,
    tile_tokens,
)


@triton.jit
def _recur(
    operands: tl.tuple,
    outs: tl.tuple,
    nodes: tl.tuple,
    segments: Segments,
    width: tl.tensor,
    strides: tl.tuple,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    terms_ptr, a_ptr, states_ptr, initial_ptr = operands
    WIDE: tl.constexpr = REDUCER.compute
    active, features = segments.count > 0, width * TILE.vector
    if EARLY:
        tl.extra.cuda.gdc_wait()
    carry = no_tokens(width, REDUCER, TILE) if nodes is None else load_prefix(nodes, width, segments, REDUCER, TILE)
    initial = load_tile(initial_ptr, segments.row, features, segments, active & segments.owned, WIDE, TILE)
    if initial_ptr is not None and not REDUCER.reverse:
        carry = join((initial, carry[1]), carry, REDUCER)
    for done in tl.range(0, longest(segments, active), TILE.tokens, num_stages=TILE.stages):
        token, _, real = tile_tokens(segments, active, done, REDUCER.reverse, TILE)
        terms = load_tile(terms_ptr, token, strides[0], segments, real, WIDE, TILE)
        if REDUCER.reverse:
            a = load_later(a_ptr, token, strides[1], segments, real, WIDE, TILE)
        else:
            a = load_tile(a_ptr, token, strides[1], segments, real, WIDE, TILE)
        before = load_tile(states_ptr, token - 1, features, segments, real & (token > segments.start), WIDE, TILE)
        running = join(carry, scan_tokens((terms, a), REDUCER), REDUCER)
        if states_ptr is not None and initial_ptr is not None:
            before = tl.where(tl.expand_dims(token > segments.start, -1), before, initial)
        store_tiles(outs, token, width, segments, real, (running[0], running[0] * before), TILE)
        carry = last_token(running)


@kernel()
@triton.jit
def _linear_scan_kernel(
    terms_ptr: tl.tensor,
    a_ptr: tl.tensor,
    states_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    outs: tl.tuple,
    nodes: tl.tuple,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`terms` and `a [T, D]` to `outs [T, D]`, in float32 or wider, and deterministic. Programs are as in `scan.py`.

    Forward, the terms are `b`. In reverse they are the gradient of `h`, and the walk gives that of `b`:
    `g[t] = a[t + 1] * g[t + 1] + terms[t]`. With the `states`, a second result is that of `a`: `g[t] * h[t - 1]`.
    """
    operands = terms_ptr, a_ptr, states_ptr, initial_ptr
    if SHORT is not None and is_for_short_rows(shape):
        short = short_segments(offsets_ptr, shape, TILE, SHORT)
        _recur(operands, outs, None, short, shape[2], strides, REDUCER, SHORT, False)
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if SHORT is None or has_work(segments):
            _recur(operands, outs, nodes, segments, shape[2], strides, REDUCER, TILE, EARLY)


def _launch(
    terms: torch.Tensor,
    a: torch.Tensor,
    states: torch.Tensor | None,
    initial: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    memo: Memo,
    reverse: bool,
) -> list[torch.Tensor]:
    rows, shape = offsets.numel() - 1, terms.shape
    outs = [terms.new_empty(shape) for _ in range(1 if states is None else 2)]
    if rows and terms.numel():
        terms, a = as_matrix(terms, shape[:1]), as_matrix(a, shape[:1])
        states, initial = (None if x is None else x.contiguous() for x in (states, initial))
        strides, extent = (terms.stride(0), a.stride(0), 0), extent_of(terms, a, initial) | rows
        reducer = plan_reducer("affine", terms.dtype, terms.dtype, "later" if reverse else None, reverse)
        plan = plan_segments("linear_scan_bwd" if reverse else "linear_scan", reducer, rows, max_len, terms, *strides)
        *tree, early = launch_reduce(plan, reducer, (terms, a, None, None, None), strides, None, offsets, memo, extent)
        pointers = terms, a, states, initial, tuple(outs), *tree, offsets
        constants = reducer, plan.tile, plan.short, early
        _linear_scan_kernel.launch(plan.programs, pointers, (plan.shape, strides), constants, plan.tile.warps, extent)
    return outs


def linear_scan_fwd(
    a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, offsets: torch.Tensor, max_len: int, memo: Memo
) -> torch.Tensor:
    """The states `h`, for `a` and `b [T, *F]` of one dtype. Each row starts from its `initial [B, *F]`, or from 0."""
    return _launch(b, a, None, initial, offsets, max_len, memo, False)[0]


def linear_scan_bwd(
    grad: torch.Tensor,
    a: torch.Tensor,
    states: torch.Tensor | None,
    initial: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    memo: Memo,
) -> list[torch.Tensor]:
    """The gradient of `b`; then, given the `states` and any `initial` ones, that of `a`."""
    return _launch(grad, a, states, initial, offsets, max_len, memo, True)
