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
    Fold,
    accumulate,
    finish,
    lift,
    plan_fold,
    reduce_tokens,
    start_accumulating,
)
from jagged_kernels.segmented.partials import allocate_tree, climb_tree, store_root
from jagged_kernels.segmented.segments import (
    SpanPlan,
    Spans,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    look_up,
    plan_matrix,
    plan_spans,
    program_spans,
    short_spans,
    store_tiles,
    tile_tokens,
)


@triton.jit
def fold_spans(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    d: tl.tensor,
    values_grad_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    spans: Spans,
    active: tl.tensor,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The state of each active span, from `x` and `y`, which are jagged, and `d`, which a row shares.

    `strides` are those of `x`, `y` and `d`, then the packets in a token. `column_sum.py` explains the runs.
    """
    running = start_accumulating(width, FOLD, TILE)
    for done in tl.range(0, longest(spans, active), TILE.tokens, num_stages=TILE.stages):
        token, position, real = tile_tokens(spans, active, done, FOLD.reverse, TILE)
        if runs_ptr is not None:
            columns = width // strides[3]
            token = look_up(runs_ptr, 2 * position, real, width.dtype, TILE) + spans.row * columns
            stop = look_up(runs_ptr + 1, 2 * position, real, width.dtype, TILE)
            real &= spans.packet < tl.minimum(stop - token, columns) * strides[3]
        term = load_tile(x_ptr, token, strides[0], spans, real, FOLD.compute, TILE)
        y = load_tile(y_ptr, token, strides[1], spans, real, FOLD.compute, TILE)
        if FOLD.term == "deviation":
            term = (term - d) * (term - d)
        elif FOLD.term == "below":
            term = (term < d).to(term.dtype)
        elif FOLD.term is not None:
            OP: tl.constexpr = FOLD.term
            values_grad, term = differentiate(term, y, d, OP)
            if values_grad_ptr is not None:
                store_tiles((values_grad_ptr,), token, strides[3], spans, real, (values_grad,), TILE)
        running = accumulate(running, lift(term, y, position, FOLD), real, FOLD, TILE)
    return reduce_tokens(running, FOLD)


@triton.jit
def _reduce_spans(
    operands: tl.tuple,
    outs: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    spans: Spans,
    width: tl.tensor,
    strides: tl.tuple,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    x_ptr, y_ptr, dense_ptr, values_grad_ptr, runs_ptr = operands
    active = spans.count > (1 if outs is None else 0)
    has_values = active & spans.owned & (spans.stop > spans.start)
    d = load_tile(dense_ptr, spans.row, strides[2], spans, has_values, FOLD.compute, TILE)
    state = fold_spans(x_ptr, y_ptr, d, values_grad_ptr, runs_ptr, strides, width, spans, active, FOLD, TILE)
    complete = active
    if nodes is not None:
        state, complete = climb_tree(state, nodes, arrivals_ptr, width, spans, FOLD, TILE)
    if outs is None:
        store_root(state, nodes, complete & active, width, spans, TILE)
    else:
        results = finish(state, spans.stop - spans.start, FOLD)
        store_tiles(outs, spans.row, width, spans, complete & spans.owned, results, TILE)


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
    piece_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    LEADS: tl.constexpr,
) -> None:
    """`x [T, D]` to `outs [B, D]`; an empty row gives the identity.

    Without `outs`, it only builds the trees of the rows that have several spans, for the next launch to read. If it
    LEADS, that launch may start beside it, and so finds its spans while the last trees are being joined.
    """
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    operands = x_ptr, y_ptr, dense_ptr, values_grad_ptr, runs_ptr
    if SHORT is not None and is_for_short_rows(shape):
        short = short_spans(offsets_ptr, shape, TILE, SHORT)
        _reduce_spans(operands, outs, None, None, short, shape[2], strides, FOLD, SHORT)
    else:
        spans = program_spans(offsets_ptr, piece_rows_ptr, shape, TILE)
        if not TILE.mark or has_work(spans):
            _reduce_spans(operands, outs, nodes, arrivals_ptr, spans, shape[2], strides, FOLD, TILE)


def launch_reduce(
    plan: SpanPlan,
    fold: Fold,
    operands: tuple[torch.Tensor | None, ...],
    strides: tuple[int, ...],
    outs: tuple[torch.Tensor, ...] | None,
    offsets: torch.Tensor,
    memo: Memo,
    extent: int,
    token_packets: int = 0,
) -> tuple[tuple[torch.Tensor, ...] | None, torch.Tensor | None, bool]:
    """`operands` are the kernel's first five. Returns the trees' nodes, the row of each cut or mark, and LEADS."""
    nodes = arrivals = piece_rows = None
    if plan.cut_programs:
        (nodes, arrivals), piece_rows = allocate_tree(plan, fold, offsets, memo), plan.piece_rows(offsets, memo)
    leads = outs is None and nodes is not None and can_start_early(offsets.device)
    tree_programs = plan.cut_programs if plan.pieces else 0
    if programs := plan.programs if outs else tree_programs:
        pointers = *operands, outs, nodes, arrivals, piece_rows, offsets
        numbers = plan.shape, (*strides, token_packets or plan.shape[2])
        constants = fold, plan.tile, plan.short if outs else None, leads
        _reduce_kernel.launch(programs, pointers, numbers, constants, plan.tile.warps, extent)
    return nodes, piece_rows, leads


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
    """Reduce each row of `values [T, *F]` to `[B, *F]`. `twins.monoids` lists the ops and their results.

    The term "deviation" squares each value's distance from `center [B, *F]`, or from 0; "below" is 1 under it.
    """
    shape, stride = values.shape, None
    if not values.is_contiguous():
        values = as_matrix(values, shape[:1])
        stride = values.stride(0)
    sizes = shape, stride, offsets.numel() - 1, max_len
    out_shape, dtypes, fold, plan, strides, extent = _plan(*sizes, values.dtype, dtype, op, term, tuning.active)
    outs = [values.new_empty(*out_shape, dtype=kind) for kind in dtypes]
    if plan:
        operands = values, None, None if center is None else center.contiguous(), None, None
        launch_reduce(plan, fold, operands, strides, tuple(outs), offsets, memo, extent)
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
    # Walking backwards, the last position of an extreme is its first, which is the one that torch reports.
    fold, plan = plan_fold(op, source, dtype, term, op in ("argmax", "argmin")), None
    if rows and features:
        plan = plan_matrix("reduce", fold, rows, max_len, (shape[0], features), source.itemsize, strides, settings)
    extent = reach_of((shape[0], features), (strides[0], 1)) | rows * features
    return (rows, *shape[1:]), result_dtypes(op, source, dtype), fold, plan, strides, extent


def row_sum_bwd(job: Backward, memo: Memo, dense_grad: torch.Tensor, max_len: int) -> None:
    """Fill the contiguous `dense_grad [B, 1, *F]`, and the values' gradient."""
    grad, values, dense, offsets = job.inputs
    fold = plan_fold("sum", grad.dtype, grad.dtype, job.constants[0], False)
    kind = "reduce" if job.values_grad is None else "gradient"
    plan = plan_spans(kind, fold, job.rows, max_len, grad, *job.strides[:3])
    operands = grad, values, dense, job.values_grad, None
    launch_reduce(plan, fold, operands, job.strides[:3], (dense_grad,), offsets, memo, job.extent)
