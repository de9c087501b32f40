"""Reduce each row to one entry: sums, extremes, and the gradient of an operand that a whole row shares."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo
from jagged_kernels.common.reduction_dtypes import result_dtypes
from jagged_kernels.runtime.arithmetic import differentiate
from jagged_kernels.runtime.backward_step import Backward
from jagged_kernels.runtime.devices import can_start_early
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import as_matrix, reach_of
from jagged_kernels.segmented.monoids import (
    Reducer,
    accumulate,
    finish,
    lift,
    plan_reduction,
    reduce_tokens,
    start_accumulating,
)
from jagged_kernels.segmented.partials import allocate_tree, climb_tree, store_root
from jagged_kernels.segmented.segments import (
    SegmentPlan,
    Segments,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    look_up,
    plan_matrix,
    plan_segments,
    program_segments,
    short_segments,
    store_tiles,
    tile_tokens,
)


@triton.jit
def load_later(
    ptr: tl.tensor,
    token: tl.tensor,
    stride: tl.tensor,
    segments: Segments,
    real: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """What follows each token in its row, or 0 after the last."""
    return load_tile(ptr, token + 1, stride, segments, real & (token + 1 < segments.stop), DTYPE, TILE)


@triton.jit
def load_second(
    ptr: tl.tensor,
    token: tl.tensor,
    stride: tl.tensor,
    segments: Segments,
    real: tl.tensor,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The second jagged operand. For "credit" that is a position, which is counted along the walk, from the end."""
    if REDUCER.term == "later":
        return load_later(ptr, token, stride, segments, real, REDUCER.compute, TILE)
    elif REDUCER.monoid == "credit":
        last = tl.expand_dims(segments.stop - segments.start - 1, -1)
        return last - load_tile(ptr, token, stride, segments, real, token.dtype, TILE)
    else:
        return load_tile(ptr, token, stride, segments, real, REDUCER.compute, TILE)


@triton.jit
def reduce_segments(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    d: tl.tensor,
    values_grad_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    segments: Segments,
    active: tl.tensor,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The state of each active segment, from `x` and `y`, which are jagged, and `d`, which a row shares.

    `strides` are those of `x`, `y` and `d`, then the packets in a token. `padding/column_sum.py` explains `runs`.
    """
    running = start_accumulating(width, REDUCER, TILE)
    for done in tl.range(0, longest(segments, active), TILE.tokens, num_stages=TILE.stages):
        token, position, real = tile_tokens(segments, active, done, REDUCER.reverse, TILE)
        if runs_ptr is not None:
            columns = width // strides[3]
            token = look_up(runs_ptr, 2 * position, real, width.dtype, TILE) + segments.row * columns
            stop = look_up(runs_ptr + 1, 2 * position, real, width.dtype, TILE)
            real &= segments.packet < tl.minimum(stop - token, columns) * strides[3]
        term = load_tile(x_ptr, token, strides[0], segments, real, REDUCER.compute, TILE)
        y = load_second(y_ptr, token, strides[1], segments, real, REDUCER, TILE)
        if REDUCER.term == "deviation":
            term = (term - d) * (term - d)
        elif REDUCER.term == "below":
            term = (term < d).to(term.dtype)
        elif REDUCER.term is not None and REDUCER.term != "later":
            OP: tl.constexpr = REDUCER.term
            values_grad, term = differentiate(term, y, d, OP)
            if values_grad_ptr is not None:
                store_tiles((values_grad_ptr,), token, strides[3], segments, real, (values_grad,), TILE)
        running = accumulate(running, lift(term, y, position, REDUCER), real, REDUCER, TILE)
    return reduce_tokens(running, REDUCER)


@triton.jit
def _reduce_and_store(
    operands: tl.tuple,
    outs: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    segments: Segments,
    width: tl.tensor,
    strides: tl.tuple,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    x_ptr, y_ptr, dense_ptr, values_grad_ptr, runs_ptr = operands
    active = segments.count > (1 if outs is None else 0)
    has_values = active & segments.owned & (segments.stop > segments.start)
    d = load_tile(dense_ptr, segments.row, strides[2], segments, has_values, REDUCER.compute, TILE)
    state = reduce_segments(x_ptr, y_ptr, d, values_grad_ptr, runs_ptr, strides, width, segments, active, REDUCER, TILE)
    complete = active
    if nodes is not None:
        state, complete = climb_tree(state, nodes, arrivals_ptr, width, segments, REDUCER, TILE)
    if outs is None:
        store_root(state, nodes, complete & active, width, segments, TILE)
    else:
        results = finish(state, segments.stop - segments.start, REDUCER)
        store_tiles(outs, segments.row, width, segments, complete & segments.owned, results, TILE)


@kernel()
@triton.jit
def _reduce_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    outs: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    LEADS: tl.constexpr,
) -> None:
    """`x [T, D]` to `outs [B, D]`; an empty row gives the identity.

    Without `outs`, it only builds the trees of the rows that have several segments, for the next launch to read. If it
    LEADS, that launch may start beside it, and so finds its segments while the last trees are being joined.
    """
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    operands = x_ptr, y_ptr, dense_ptr, values_grad_ptr, runs_ptr
    if SHORT is not None and is_for_short_rows(shape):
        short = short_segments(offsets_ptr, shape, TILE, SHORT)
        _reduce_and_store(operands, outs, None, None, short, shape[2], strides, REDUCER, SHORT)
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if not TILE.mark or has_work(segments):
            _reduce_and_store(operands, outs, nodes, arrivals_ptr, segments, shape[2], strides, REDUCER, TILE)


def launch_reduce(
    plan: SegmentPlan,
    reducer: Reducer,
    operands: tuple[torch.Tensor | None, ...],
    strides: tuple[int, ...],
    outs: tuple[torch.Tensor, ...] | None,
    offsets: torch.Tensor,
    memo: Memo,
    extent: int,
    token_packets: int = 0,
) -> tuple[tuple[torch.Tensor, ...] | None, torch.Tensor | None, bool]:
    """`operands` are the kernel's first five. Returns the trees' nodes, the row of each cut or mark, and LEADS."""
    nodes = arrivals = chunk_rows = None
    if plan.cut_programs:
        (nodes, arrivals), chunk_rows = allocate_tree(plan, reducer, offsets, memo), plan.chunk_rows(offsets, memo)
    leads = outs is None and nodes is not None and can_start_early(offsets.device)
    tree_programs = plan.cut_programs if plan.chunks else 0
    if programs := plan.programs if outs else tree_programs:
        pointers = *operands, outs, nodes, arrivals, chunk_rows, offsets
        numbers = plan.shape, (*strides, token_packets or plan.shape[2])
        constants = reducer, plan.tile, plan.short if outs else None, leads
        _reduce_kernel.launch(programs, pointers, numbers, constants, plan.tile.warps, extent)
    return nodes, chunk_rows, leads


def reduce_fwd(
    values: torch.Tensor,
    center: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    term: str | None,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> list[torch.Tensor]:
    """Reduce each row of `values [T, *F]` to `[B, *F]`. `common.reduction_dtypes` lists the ops and their results.

    The term "deviation" squares each value's distance from `center [B, *F]`, or from 0; "below" is 1 under it.
    """
    shape, stride = values.shape, None
    if not values.is_contiguous():
        values = as_matrix(values, shape[:1])
        stride = values.stride(0)
    sizes = shape, stride, offsets.numel() - 1, max_len
    out_shape, dtypes, reducer, plan, strides, extent = _plan(*sizes, values.dtype, dtype, op, term, tuning.active)
    outs = [values.new_empty(*out_shape, dtype=kind) for kind in dtypes]
    if plan:
        operands = values, None, None if center is None else center.contiguous(), None, None
        launch_reduce(plan, reducer, operands, strides, tuple(outs), offsets, memo, extent)
    return outs


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    stride: int | None,
    rows: int,
    max_len: int,
    source: torch.dtype,
    dtype: torch.dtype,
    op: str,
    term: str | None,
    settings: tuning.Tuning,
) -> tuple[Any, ...]:
    """All that follows from sizes, for values whose tokens lie `stride` apart, or None if they are contiguous."""
    features = math.prod(shape[1:])
    strides = features if stride is None else stride, 0, features
    reducer, plan = plan_reduction(op, source, dtype, term), None
    if rows and features:
        plan = plan_matrix("reduce", reducer, rows, max_len, (shape[0], features), source.itemsize, strides, settings)
    extent = reach_of((shape[0], features), (strides[0], 1)) | rows * features
    return (rows, *shape[1:]), result_dtypes(op, source, dtype), reducer, plan, strides, extent


def row_sum_bwd(job: Backward, memo: Memo, dense_grad: torch.Tensor, max_len: int) -> None:
    """Fill the contiguous `dense_grad [B, 1, *F]`, and the values' gradient."""
    grad, values, dense, offsets = job.inputs
    reducer = plan_reduction("sum", grad.dtype, grad.dtype, job.constants[0])
    kind = "reduce" if job.values_grad is None else "gradient"
    plan = plan_segments(kind, reducer, job.rows, max_len, grad, *job.strides[:3])
    operands = grad, values, dense, job.values_grad, None
    launch_reduce(plan, reducer, operands, job.strides[:3], (dense_grad,), offsets, memo, job.extent)
