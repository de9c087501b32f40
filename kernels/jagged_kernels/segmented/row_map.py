"""Map each value with statistics of its row: softmax, its gradient, and the gradients of some reductions."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.arithmetic import exp
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import plan_reducer, select
from jagged_kernels.segmented.partials import load_root
from jagged_kernels.segmented.reduce import launch_reduce, reduce_segments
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

# The maps whose statistics the kernel computes itself: the monoid and its term.
_STATISTICS = {
    "softmax": ("logsumexp", None),
    "log_softmax": ("logsumexp", None),
    "softmax_bwd": ("sum", "mul"),
    "log_softmax_bwd": ("sum", None),
}


@triton.jit
def prepare_map(state: tl.tuple, MAP: tl.constexpr) -> tl.tuple:
    """Work that a row needs once."""
    if len(state) == 1:
        return state[0], state[0]
    else:
        top, total = state
        total += top - top  # an infinite maximum makes the whole row NaN, as in torch
        return top, 1 / total if MAP == "softmax" else tl.log(total)


@triton.jit
def apply_map(x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """`common.formulas.ROW_MAPS` says what these are."""
    if MAP == "softmax" or MAP == "logsumexp_bwd":
        return exp(x - a) * b
    elif MAP == "log_softmax":
        return x - a - b
    elif MAP == "softmax_bwd":
        return y * (x - a)
    elif MAP == "log_softmax_bwd":
        return x - exp(y) * a
    else:
        tl.static_assert(MAP == "deviation_bwd")
        return (x - a) * b


@triton.jit
def _map_segments(
    pointers: tl.tuple,
    statistics: tl.tuple,
    nodes: tl.tuple,
    segments: Segments,
    width: tl.tensor,
    strides: tl.tuple,
    MAP: tl.constexpr,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    x_ptr, y_ptr, out_ptr = pointers
    active = (segments.count > 0) & (segments.stop > segments.start)
    if statistics is None:
        zero = tl.full((), 0, REDUCER.compute)
        state = reduce_segments(
            x_ptr, y_ptr, zero, None, None, strides, width, segments, segments.count == 1, REDUCER, TILE
        )
        if EARLY:
            tl.extra.cuda.gdc_wait()
        if nodes is not None:
            state = select(segments.count > 1, load_root(nodes, width, segments, TILE), state)
        a, b = prepare_map(state, MAP)
    else:
        a = load_tile(
            statistics[0], segments.row, width * TILE.vector, segments, active & segments.owned, REDUCER.compute, TILE
        )
        b = load_tile(
            statistics[1], segments.row, width * TILE.vector, segments, active & segments.owned, REDUCER.compute, TILE
        )

    steps = (longest(segments, active) + TILE.tokens - 1) // TILE.tokens
    for step in tl.range(0, steps, num_stages=1 if TILE.twice else TILE.stages):  # a pipeline ignores LAST
        token, _, real = tile_tokens(segments, active, (steps - 1 - step) * TILE.tokens, False, TILE)
        x = load_tile(x_ptr, token, strides[0], segments, real, REDUCER.compute, TILE, LAST=TILE.twice)
        y = load_tile(y_ptr, token, strides[1], segments, real, REDUCER.compute, TILE, LAST=TILE.twice)
        store_tiles((out_ptr,), token, width, segments, real, (apply_map(x, y, a, b, MAP),), TILE)


@kernel()
@triton.jit
def _row_map_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics: tl.tuple,
    out_ptr: tl.tensor,
    nodes: tl.tuple,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    MAP: tl.constexpr,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`x [T, D]` and `y [T, D]` to `out [T, D]`, given two contiguous `statistics [B, D]` or else finding them.

    A program finds those of a row that it has to itself, then maps the row from its end, which is still in cache.
    Those of a row of several segments are the root of its tree.
    """
    pointers = x_ptr, y_ptr, out_ptr
    if SHORT is not None and is_for_short_rows(shape):
        short = short_segments(offsets_ptr, shape, TILE, SHORT)
        if longest(short, short.count > 0) > 0:
            _map_segments(pointers, statistics, None, short, shape[2], strides, MAP, REDUCER, SHORT, False)
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if SHORT is None or has_work(segments):
            _map_segments(pointers, statistics, nodes, segments, shape[2], strides, MAP, REDUCER, TILE, EARLY)


def row_map_fwd(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    op: str,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> torch.Tensor:
    """One of `common.formulas.ROW_MAPS` but "extreme_bwd" on `x [T, *F]`, as a contiguous tensor of `dtype`."""
    out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    rows, leading = offsets.numel() - 1, x.shape[:1]
    if not (rows and out.numel()):
        return out
    x, y = as_matrix(x, leading), None if y is None else as_matrix(y, leading)
    strides, extent = (x.stride(0), 0 if y is None else y.stride(0), 0), extent_of(x, y) | rows * x.size(1)
    monoid, term = _STATISTICS.get(op, ("sum", None))
    reducer = plan_reducer(monoid, x.dtype, dtype, term, False)
    kind = "gradient" if statistics else "softmax" if y is None else "softmax_bwd"
    plan = plan_segments(kind, reducer, rows, max_len, x, *strides)
    given = tuple([part.contiguous() for part in statistics]) or None
    if given:
        nodes, chunk_rows, early = None, plan.chunk_rows(offsets, memo), False
    else:
        operands = x, y if term else None, None, None, None
        nodes, chunk_rows, early = launch_reduce(plan, reducer, operands, strides, None, offsets, memo, extent)
    _row_map_kernel.launch(
        plan.programs,
        (x, y, given, out, nodes, chunk_rows, offsets),
        (plan.shape, strides),
        (op, reducer, plan.tile, plan.short, early),
        plan.tile.warps,
        extent,
    )
    return out
