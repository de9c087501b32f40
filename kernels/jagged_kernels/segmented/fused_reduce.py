"""Reduce each row of values that are never stored: a prologue computes them from its operands, tile by tile."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo
from jagged_kernels.common.prologue import decode
from jagged_kernels.common.reduction_dtypes import result_dtypes
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import feature_offset, in_range, packet_vector, plan_walk, reach_of
from jagged_kernels.segmented import generated
from jagged_kernels.segmented.monoids import (
    Reducer,
    accumulate,
    finish,
    lift,
    plan_reduction,
    reduce_tokens,
    start_accumulating,
)
from jagged_kernels.segmented.partials import climb_tree
from jagged_kernels.segmented.segments import (
    Segments,
    has_work,
    is_for_short_rows,
    load_at,
    longest,
    plan_packets,
    program_segments,
    short_segments,
    store_tiles,
    tile_tokens,
)

_SPARE = tl.constexpr(256)  # programs for each tile of features


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, as part of the key of every launch
class _Fusion:
    """The kernel's constant. Triton's cache goes by its `repr`, which therefore holds the prologue's source."""

    source: str
    function: Any
    placements: tuple[str, ...]  # and "shared", for an operand that is the same at every token
    lanes: tuple[int, ...]  # for each operand, the elements that it holds of a packet
    dtypes: tuple[torch.dtype, ...]  # of the operands and the results
    rank: int  # of the merged feature axes
    reducers: tuple[Reducer, ...]
    first_nodes: tuple[int, ...]  # where each reducer's part of `nodes` begins, and where the last ends
    first_outs: tuple[int, ...]  # the same for `outs`; the stores follow


_fusion = functools.cache(_Fusion)


@triton.constexpr_function
def _reducer(fusion: _Fusion, place: int) -> Reducer:
    """As a constant. Triton 3.6 cannot pass on a plain item of a tuple."""
    return fusion.reducers[place]


@triton.jit
def _load_operand(
    operands: tl.tuple,
    numbers: tl.tuple,
    token: tl.tensor,
    real: tl.tensor,
    segments: Segments,
    PLACE: tl.constexpr,
    FUSION: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`numbers` are the feature sizes; then for each operand two leading strides, its columns and feature strides."""
    RANK: tl.constexpr = FUSION.rank
    FIRST: tl.constexpr = RANK + PLACE * (RANK + 3)
    PLACEMENT: tl.constexpr = FUSION.placements[PLACE]
    offset = feature_offset(segments.packet, numbers[:RANK], numbers[FIRST + 3 : FIRST + 3 + RANK], RANK)
    offset += (token if PLACEMENT == "token" else segments.row) * numbers[FIRST]
    if PLACEMENT != "token" and PLACEMENT != "shared":
        real &= segments.row >= 0
    if PLACEMENT == "left" or PLACEMENT == "right" or PLACEMENT == "column":
        column = token - (segments.stop - numbers[FIRST + 2] if PLACEMENT == "left" else segments.start)
        real &= in_range(column, numbers[FIRST + 2])
        offset += column * numbers[FIRST + 1]
    ptr = operands[PLACE]
    ONCE: tl.constexpr = TILE.once and (PLACEMENT == "token" or PLACEMENT == "left" or PLACEMENT == "right")
    return load_at(ptr, offset, real, ptr.dtype.element_ty, FUSION.lanes[PLACE], TILE, False, ONCE)


@triton.jit
def _take_tile(
    running: tl.tuple,
    per_row: tl.tuple,
    pointers: tl.tuple,
    numbers: tl.tuple,
    width: tl.tensor,
    segments: Segments,
    done: tl.tensor,
    FUSION: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The states after one more tile."""
    operands, outs = pointers
    token, _, real = tile_tokens(segments, segments.count > 0, done, False, TILE)
    position = segments.stop - 1 - token  # from the row's end, as `plan_reduction` has it
    loaded: tl.tuple = ()
    for place in tl.static_range(len(operands)):
        if FUSION.placements[place] == "row" or FUSION.placements[place] == "shared":
            loaded += (per_row[place],)
        else:
            loaded += (_load_operand(operands, numbers, token, real, segments, place, FUSION, TILE),)
    values = FUSION.function(loaded)
    states: tl.tuple = ()
    for place in tl.static_range(len(values)):
        value = tl.broadcast_to(values[place], (TILE.rows, TILE.tokens, TILE.packets, TILE.lanes))
        if place < len(running):
            later = lift(value.to(_reducer(FUSION, place).compute), value, position, _reducer(FUSION, place))
            states += (accumulate(running[place], later, real, _reducer(FUSION, place), TILE),)
        else:
            store_tiles((outs[len(outs) - len(values) + place],), token, width, segments, real, (value,), TILE)
    return states


@triton.jit
def _reduce_and_store(
    pointers: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    segments: Segments,
    shape: tl.tuple,
    numbers: tl.tuple,
    FUSION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    operands, outs = pointers
    width, active = shape[2], segments.count > 0
    has_values = active & segments.owned & (segments.stop > segments.start)
    per_row: tl.tuple = ()
    running: tl.tuple = ()
    for place in tl.static_range(len(operands)):
        if FUSION.placements[place] == "row" or FUSION.placements[place] == "shared":
            per_row += (_load_operand(operands, numbers, segments.start, has_values, segments, place, FUSION, TILE),)
        else:
            per_row += (width,)  # only holds the place
    for place in tl.static_range(len(FUSION.reducers)):
        running += (start_accumulating(width, _reducer(FUSION, place), TILE),)

    for done in tl.range(0, longest(segments, active), TILE.tokens, num_stages=TILE.stages):
        running = _take_tile(running, per_row, pointers, numbers, width, segments, done, FUSION, TILE)

    counters = shape[4] * ((width + TILE.packets - 1) // TILE.packets)
    for place in tl.static_range(len(FUSION.reducers)):
        state, complete = reduce_tokens(running[place], _reducer(FUSION, place)), active
        if nodes is not None:
            tree = nodes[FUSION.first_nodes[place] : FUSION.first_nodes[place + 1]]
            counters_ptr = arrivals_ptr + place * counters
            state, complete = climb_tree(state, tree, counters_ptr, width, segments, _reducer(FUSION, place), TILE)
        results = finish(state, segments.stop - segments.start, _reducer(FUSION, place))
        targets = outs[FUSION.first_outs[place] : FUSION.first_outs[place + 1]]
        store_tiles(
            targets, segments.row, width, segments, complete & (segments.row >= 0) & segments.owned, results, TILE
        )


@triton.jit
def _or_spare(
    segments: Segments, spare: tl.tensor, offsets_ptr: tl.tensor, shape: tl.tuple, TILE: tl.constexpr
) -> Segments:
    """The `spare` programs, which count from 0, share the tokens past the last row. To them that is row -1."""
    total, rows, width = shape[:3]
    first = tl.minimum(tl.maximum(tl.load(offsets_ptr + rows).to(total.dtype), 0), total)
    length = (total - first + _SPARE * TILE.rows - 1) // (_SPARE * TILE.rows)
    slot = spare // ((width + TILE.packets - 1) // TILE.packets) * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    begin = tl.minimum(first + tl.maximum(slot, 0) * length, total)
    end, is_spare = tl.minimum(begin + length, total), spare >= 0
    return Segments(
        tl.where(is_spare, -1, segments.row),
        tl.where(is_spare, begin, segments.start),
        tl.where(is_spare, end, segments.stop),
        tl.where(is_spare, begin, segments.begin),
        tl.where(is_spare, end, segments.end),
        segments.first_slot,
        segments.index,
        tl.where(is_spare, (end > begin).to(total.dtype), segments.count),
        segments.packet,
        segments.owned,
    )


@kernel()
@triton.jit
def _fused_reduce_fwd_kernel(
    operands: tl.tuple,
    outs: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    numbers: tl.tuple,
    first_spare: tl.tensor,
    FUSION: tl.constexpr,
    TILE: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """Strided `operands` to contiguous `outs`: `[B, D]` for each reduction, then `[T, D]` for each store.

    Work is divided as in `reduce.py`, with a tree for each reduction, so results are deterministic. A store is an
    ordinary tensor to its readers, so it also covers any tokens past the last row, which meet 0 in a dense operand.
    """
    spare = tl.program_id(0) - first_spare
    if SHORT is not None and is_for_short_rows(shape) & (spare < 0):
        short = short_segments(offsets_ptr, shape, TILE, SHORT)
        _reduce_and_store((operands, outs), None, None, short, shape, numbers, FUSION, SHORT)
    else:
        segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
        if FUSION.first_outs[len(FUSION.reducers)] < len(outs):
            segments = _or_spare(segments, spare, offsets_ptr, shape, TILE)
        if not TILE.mark or has_work(segments):
            _reduce_and_store((operands, outs), nodes, arrivals_ptr, segments, shape, numbers, FUSION, TILE)


def fused_reduce_fwd(
    operands: list[torch.Tensor], offsets: torch.Tensor, text: str, shape: tuple[int, ...], max_len: int, memo: Memo
) -> list[torch.Tensor]:
    """The results of the reductions of a prologue, whose values have `shape` `[T, *F]`; then its stores."""
    forms = tuple([(x.shape, x.stride(), x.dtype) for x in operands])
    results, fusion, plan, numbers, extent = _plan(text, forms, shape, offsets.numel() - 1, max_len, tuning.active)
    outs = [offsets.new_empty(size, dtype=dtype) for size, dtype in results]
    if plan:
        nodes = arrivals = None
        if plan.chunks and fusion.reducers:
            size, reducers = plan.chunks * math.prod(shape[1:]), fusion.reducers
            nodes = tuple([offsets.new_empty(size, dtype=dtype) for reducer in reducers for dtype in reducer.dtypes])
            counters = plan.chunks * plan.feature_tiles * len(reducers)
            arrivals = memo(("arrivals", counters), lambda: offsets.new_zeros(counters, dtype=torch.int32))
        pointers = tuple(operands), tuple(outs), nodes, arrivals, plan.chunk_rows(offsets, memo), offsets
        constants = fusion, plan.tile, plan.short
        programs = plan.programs + (fusion.first_outs[-1] < len(outs)) * _SPARE.value * plan.feature_tiles
        numbers = plan.shape, numbers, plan.programs
        _fused_reduce_fwd_kernel.launch(programs, pointers, numbers, constants, plan.tile.warps, extent)
    return outs


def _addressing(placement: str, shape: torch.Size, strides: tuple[int, ...], rank: int) -> tuple[str, list[int]]:
    """An operand's placement and its `numbers`, beside values of this rank. What broadcasts has a stride of 0."""
    steps = [step * (size != 1) for step, size in zip(strides, shape, strict=True)]
    if placement != "token":
        return placement, [steps[0] * (placement != "column"), steps[1], shape[1], *steps[2:]]
    steps = [0] * (rank - len(steps)) + steps
    return "token" if steps[0] else "shared", [steps[0], 0, 0, *steps[1:]]


@functools.lru_cache(maxsize=256)
def _plan(
    text: str,
    forms: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype], ...],
    shape: tuple[int, ...],
    rows: int,
    max_len: int,
    settings: tuning.Tuning,
) -> tuple[Any, ...]:
    """All that follows from the operands' sizes, strides and dtypes."""
    prologue, (total, *features) = decode(text), shape
    kinds = [result_dtypes(op, source, dtype) for op, _, source, dtype in prologue.reductions]
    results = [((rows, *features), dtype) for dtypes in kinds for dtype in dtypes]
    results += [(shape, dtype) for _, dtype in prologue.stores]
    if not ((rows or total) and math.prod(features)):
        return results, None, None, (), 0

    places = [_addressing(way, *form[:2], len(shape)) for way, form in zip(prologue.placements, forms, strict=True)]
    reducers = tuple([plan_reduction(op, source, dtype, "prologue") for op, _, source, dtype in prologue.reductions])
    moved = [dtype for _, dtype in prologue.stores]  # for each value of each token
    for (way, own), (_, _, dtype) in zip(places, forms, strict=True):
        moved += [dtype] * (way not in ("row", "shared") and any(own[3:] or [1]))
    itemsize = max(*[reducer.dtypes[0].itemsize // 2 for reducer in reducers], *[kind.itemsize for kind in moved], 1)
    walked = [((own[0] | own[1]) & 15, tuple(own[3:])) for _, own in places]
    vector, width, sizes, strides, lanes = plan_walk(tuple(features), itemsize, *walked)
    whole = packet_vector(itemsize, vector * width, vector)
    if whole > vector and len(sizes) == 1 and all(steps[0] in (0, vector) for steps in strides):
        vector, width, sizes, lanes = whole, 1, (1,), tuple([whole if steps[0] else 1 for steps in strides])

    kind = "fused" if prologue.stores else "reduce"
    plan = plan_packets(kind, max(rows, 1), total, max_len, width, vector, itemsize, settings)
    plan = plan._replace(shape=(total, rows, *plan.shape[2:]))
    source = generated.source_of(prologue)
    fusion = _fusion(
        source,
        generated.jit(source),
        tuple([way for way, _ in places]),
        lanes,
        (*[form[2] for form in forms], *[dtype for _, dtype in results]),
        len(sizes),
        reducers,
        (0, *itertools.accumulate(len(reducer.dtypes) for reducer in reducers)),
        (0, *itertools.accumulate(map(len, kinds))),
    )
    numbers = *sizes, *[each for (_, own), steps in zip(places, strides, strict=True) for each in (*own[:3], *steps)]
    extent = max(max(total, rows) * math.prod(features), 1, *[reach_of(*form[:2]) for form in forms if form[0]])
    extent |= (plan.programs + _SPARE.value) * plan.tile.rows * plan.tile.mark  # the marks that spare programs skip
    return results, fusion, plan, numbers, extent
