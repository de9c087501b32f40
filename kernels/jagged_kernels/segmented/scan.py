"""Running results along each row: sums, products, extremes, and the linear recurrence behind their gradients."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.common.reduction_dtypes import result_dtypes
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import finish, join, last_token, lift, no_tokens, plan_fold, scan_tokens
from jagged_kernels.segmented.partials import load_prefix
from jagged_kernels.segmented.reduce import launch_reduce
from jagged_kernels.segmented.segments import (
    Spans,
    has_work,
    is_for_short_rows,
    load_tile,
    longest,
    plan_spans,
    program_spans,
    short_spans,
    store_tiles,
    tile_tokens,
)


@triton.jit
def _scan_spans(
    values_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    outs: tl.tuple,
    nodes: tl.tuple,
    spans: Spans,
    width: tl.tensor,
    strides: tl.tuple,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    active = spans.count > 0
    if EARLY:
        tl.extra.cuda.gdc_wait()
    carry = no_tokens(width, FOLD, TILE) if nodes is None else load_prefix(nodes, width, spans, FOLD, TILE)
    for done in tl.range(0, longest(spans, active), TILE.tokens, num_stages=TILE.stages):
        token, position, real = tile_tokens(spans, active, done, FOLD.reverse, TILE)
        values = load_tile(values_ptr, token, strides[0], spans, real, FOLD.compute, TILE)
        factors = load_tile(factors_ptr, token, strides[1], spans, real, FOLD.compute, TILE)
        running = join(carry, scan_tokens(lift(values, factors, position, FOLD), FOLD), FOLD)
        store_tiles(outs, token, width, spans, real, finish(running, spans.stop - spans.start, FOLD), TILE)
        carry = last_token(running)


@kernel()
@triton.jit
def _scan_kernel(
    values_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    outs: tl.tuple,
    nodes: tl.tuple,
    piece_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`values [T, D]` to `outs [T, D]`. A span starts from the state of those before it, which its row's tree gives.

    Tokens past a span's end come last, so they reach only results that are not stored.
    """
    if SHORT is not None and is_for_short_rows(shape):
        short = short_spans(offsets_ptr, shape, TILE, SHORT)
        _scan_spans(values_ptr, factors_ptr, outs, None, short, shape[2], strides, FOLD, SHORT, False)
    else:
        spans = program_spans(offsets_ptr, piece_rows_ptr, shape, TILE)
        if SHORT is None or has_work(spans):
            _scan_spans(values_ptr, factors_ptr, outs, nodes, spans, shape[2], strides, FOLD, TILE, EARLY)


def scan_fwd(
    values: torch.Tensor,
    factors: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    reverse: bool,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> list[torch.Tensor]:
    """Scan each row of `values [T, *F]`, from its end if `reverse`. `twins.monoids` lists the ops and their results.

    "affine" gives `h[t] = factors[t] * h[t - 1] + values[t]`, from an `h` of 0 before the row.
    """
    rows, shape = offsets.numel() - 1, values.shape
    outs = tuple([values.new_empty(*shape, dtype=kind) for kind in result_dtypes(op, values.dtype, dtype)])
    if rows and values.numel():
        values, factors = as_matrix(values, shape[:1]), None if factors is None else as_matrix(factors, shape[:1])
        strides = values.stride(0), 0 if factors is None else factors.stride(0), 0
        fold, extent = plan_fold(op, values.dtype, dtype, None, reverse), extent_of(values, factors) | rows
        plan = plan_spans("scan", fold, rows, max_len, values, *strides)
        *tree, early = launch_reduce(
            plan, fold, (values, factors, None, None, None), strides, None, offsets, memo, extent
        )
        pointers = values, factors, outs, *tree, offsets
        _scan_kernel.launch(
            plan.programs,
            pointers,
            (plan.shape, strides),
            (fold, plan.tile, plan.short, early),
            plan.tile.warps,
            extent,
        )
    return list(outs)
