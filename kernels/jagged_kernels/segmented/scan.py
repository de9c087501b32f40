"""Running results along each row: sums, products, extremes, and the linear recurrence behind their gradients."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.common.reduction_dtypes import result_dtypes
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import finish, join, last_token, lift, no_tokens, plan_reducer, scan_tokens
from jagged_kernels.segmented.partials import load_prefix
from jagged_kernels.segmented.reduce import launch_reduce, load_second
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
def _scan_segments(
    values_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    outs: tl.tuple,
    nodes: tl.tuple,
    segments: Segments,
    width: tl.tensor,
    strides: tl.tuple,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    active = segments.count > 0
    if EARLY:
        tl.extra.cuda.gdc_wait()
    carry = no_tokens(width, REDUCER, TILE) if nodes is None else load_prefix(nodes, width, segments, REDUCER, TILE)
    for done in tl.range(0, longest(segments, active), TILE.tokens, num_stages=TILE.stages):
        token, position, real = tile_tokens(segments, active, done, REDUCER.reverse, TILE)
        values = load_tile(values_ptr, token, strides[0], segments, real, REDUCER.compute, TILE)
        factors = load_second(factors_ptr, token, strides[1], segments, real, REDUCER, TILE)
        running = join(carry, scan_tokens(lift(values, factors, position, REDUCER), REDUCER), REDUCER)
        results = finish(running, segments.stop - segments.start, REDUCER)
        if REDUCER.monoid == "credit":
            results = (tl.where(factors == tl.expand_dims(position, -1), results[0], 0),)
        store_tiles(outs, token, width, segments, real, results, TILE)
        carry = last_token(running)


@kernel()
@triton.jit
def _scan_kernel(
    values_ptr: tl.tensor,
    factors_ptr: tl.tensor,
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
    """`values [T, D]` to `outs [T, D]`. A segment starts from the state of those before it, which its row's tree gives.

    Tokens past a segment's end come last, so they reach only results that are not stored.
    """
    if SHORT is not None and is_for_short_rows(shape):
        short = short_segments(offsets_ptr, shape, TILE, SHORT)
        _scan_segments(values_ptr, factors_ptr, outs, None, short, shape[2], strides, REDUCER, SHORT, False)
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if SHORT is None or has_work(segments):
            _scan_segments(values_ptr, factors_ptr, outs, nodes, segments, shape[2], strides, REDUCER, TILE, EARLY)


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
    """Scan each row of `values [T, *F]`, from its end if `reverse`. `common.reduction_dtypes` lists the ops.

    "affine" gives `h[t] = factors[t] * h[t - 1] + values[t]`, from an `h` of 0 before the row. "credit" is the
    gradient of a running extreme, always in reverse: it adds each value at the position that `factors` holds for it.
    """
    rows, shape = offsets.numel() - 1, values.shape
    outs = tuple([values.new_empty(*shape, dtype=kind) for kind in result_dtypes(op, values.dtype, dtype)])
    if rows and values.numel():
        values, factors = as_matrix(values, shape[:1]), None if factors is None else as_matrix(factors, shape[:1])
        strides = values.stride(0), 0 if factors is None else factors.stride(0), 0
        reducer, extent = plan_reducer(op, values.dtype, dtype, None, reverse), extent_of(values, factors) | rows
        plan = plan_segments("scan", reducer, rows, max_len, values, *strides)
        *tree, early = launch_reduce(
            plan, reducer, (values, factors, None, None, None), strides, None, offsets, memo, extent
        )
        pointers = values, factors, outs, *tree, offsets
        _scan_kernel.launch(
            plan.programs,
            pointers,
            (plan.shape, strides),
            (reducer, plan.tile, plan.short, early),
            plan.tile.warps,
            extent,
        )
    return list(outs)
