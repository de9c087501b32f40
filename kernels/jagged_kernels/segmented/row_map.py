"""Map each value with statistics of its row: softmax, its gradient, and the gradients of some reductions."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.arithmetic import exp
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix
from jagged_kernels.segmented.monoids import plan_fold, select
from jagged_kernels.segmented.partials import load_root
from jagged_kernels.segmented.reduce import fold_spans, launch_reduce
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

# The maps that find their own statistics: the monoid and its term.
_STATISTICS = {
    "softmax": ("logsumexp", None),
    "log_softmax": ("logsumexp", None),
    "softmax_bwd": ("sum", "mul"),
    "log_softmax_bwd": ("sum", None),
}


@triton.jit
def _prepare(state: tl.tuple, MAP: tl.constexpr) -> tl.tuple:
    """Work that a row needs once."""
    if len(state) == 1:
        return state[0], state[0]
    else:
        top, total = state
        total += top - top  # an infinite maximum makes the whole row NaN, as in torch
        return top, 1 / total if MAP == "softmax" else tl.log(total)


@triton.jit
def _apply(x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """`twins.spread.MAPS` says what these are."""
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
def _spread_spans(
    pointers: tl.tuple,
    statistics: tl.tuple,
    nodes: tl.tuple,
    spans: Spans,
    width: tl.tensor,
    strides: tl.tuple,
    MAP: tl.constexpr,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    x_ptr, y_ptr, out_ptr = pointers
    active = (spans.count > 0) & (spans.stop > spans.start)
    if statistics is None:
        zero = tl.full((), 0, FOLD.compute)
        state = fold_spans(x_ptr, y_ptr, zero, None, None, strides, width, spans, spans.count == 1, FOLD, TILE)
        if EARLY:
            tl.extra.cuda.gdc_wait()
        if nodes is not None:
            state = select(spans.count > 1, load_root(nodes, width, spans, TILE), state)
        a, b = _prepare(state, MAP)
    else:
        a = load_tile(statistics[0], spans.row, width * TILE.vector, spans, active & spans.owned, FOLD.compute, TILE)
        b = load_tile(statistics[1], spans.row, width * TILE.vector, spans, active & spans.owned, FOLD.compute, TILE)

    steps = (longest(spans, active) + TILE.tokens - 1) // TILE.tokens
    for step in tl.range(0, steps, num_stages=1 if TILE.twice else TILE.stages):  # a pipeline ignores LAST
        token, _, real = tile_tokens(spans, active, (steps - 1 - step) * TILE.tokens, False, TILE)
        x = load_tile(x_ptr, token, strides[0], spans, real, FOLD.compute, TILE, LAST=TILE.twice)
        y = load_tile(y_ptr, token, strides[1], spans, real, FOLD.compute, TILE, LAST=TILE.twice)
        store_tiles((out_ptr,), token, width, spans, real, (_apply(x, y, a, b, MAP),), TILE)


@kernel()
@triton.jit
def _spread_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics: tl.tuple,
    out_ptr: tl.tensor,
    nodes: tl.tuple,
    piece_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    MAP: tl.constexpr,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`x [T, D]` and `y [T, D]` to `out [T, D]`, given two contiguous `statistics [B, D]` or else finding them.

    A program finds those of a row that it has to itself, then maps the row from its end, which is still in cache.
    Those of a shared row are the root of its tree.
    """
    pointers = x_ptr, y_ptr, out_ptr
    if SHORT is not None and is_for_short_rows(shape):
        short = short_spans(offsets_ptr, shape, TILE, SHORT)
        if longest(short, short.count > 0) > 0:
            _spread_spans(pointers, statistics, None, short, shape[2], strides, MAP, FOLD, SHORT, False)
    else:
        spans = program_spans(offsets_ptr, piece_rows_ptr, shape, TILE)
        if SHORT is None or has_work(spans):
            _spread_spans(pointers, statistics, nodes, spans, shape[2], strides, MAP, FOLD, TILE, EARLY)


def spread_fwd(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    op: str,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> torch.Tensor:
    """One of `twins.spread.MAPS` but "extreme_bwd" on `x [T, *F]`, as a contiguous tensor of `dtype`."""
    out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    rows, leading = offsets.numel() - 1, x.shape[:1]
    if not (rows and out.numel()):
        return out
    x, y = as_matrix(x, leading), None if y is None else as_matrix(y, leading)
    strides, extent = (x.stride(0), 0 if y is None else y.stride(0), 0), extent_of(x, y) | rows * x.size(1)
    monoid, term = _STATISTICS.get(op, ("sum", None))
    fold = plan_fold(monoid, x.dtype, dtype, term, False)
    kind = "gradient" if statistics else "softmax" if y is None else "softmax_bwd"
    plan = plan_spans(kind, fold, rows, max_len, x, *strides)
    given = tuple([part.contiguous() for part in statistics]) or None
    if given:
        nodes, piece_rows, early = None, plan.piece_rows(offsets, memo), False
    else:
        operands = x, y if term else None, None, None, None
        nodes, piece_rows, early = launch_reduce(plan, fold, operands, strides, None, offsets, memo, extent)
    _spread_kernel.launch(
        plan.programs,
        (x, y, given, out, nodes, piece_rows, offsets),
        (plan.shape, strides),
        (op, fold, plan.tile, plan.short, early),
        plan.tile.warps,
        extent,
    )
    return out
