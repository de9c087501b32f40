"""Join the partial results of a row that has several spans, within the launch that makes them.

They form a tree of fixed shape. The last program to finish among siblings joins them all, in their order, so the
result does not depend on timing, and no program waits. A node is stored in the slot of its last span, over its own
last child, which no prefix needs. So the tree also gives the state before any span, from a few nodes of each level.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.segmented.monoids import (
    Fold,
    accumulate,
    join,
    no_tokens,
    reduce_tokens,
    select,
    start_accumulating,
)
from jagged_kernels.segmented.segments import SpanPlan, Spans, load_tile, store_tiles


def allocate_tree(
    plan: SpanPlan, fold: Fold, offsets: torch.Tensor, memo: Memo
) -> tuple[tuple[torch.Tensor, ...] | None, torch.Tensor | None]:
    """Room for the nodes, and counters of finished siblings, which a launch finds at 0 and leaves so.

    Bad offsets could leave a counter raised. The counters therefore belong to the offsets.
    """
    if not plan.pieces:
        return None, None
    size, counters = plan.pieces * plan.shape[2] * plan.tile.vector, plan.pieces * plan.feature_tiles
    nodes = tuple([offsets.new_empty(size, dtype=dtype) for dtype in fold.dtypes])
    return nodes, memo(("arrivals", counters), lambda: offsets.new_zeros(counters, dtype=torch.int32))


@triton.jit
def _slot_of(node: tl.tensor, reach: tl.tensor, spans: Spans) -> tl.tensor:
    """Where a node is stored, on the level whose nodes cover `reach` spans each."""
    return spans.first_slot + tl.minimum((node + 1) * reach, spans.count) - 1


@triton.jit
def _load_nodes(
    nodes: tl.tuple, slot: tl.tensor, width: tl.tensor, spans: Spans, mask: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    stride = width * TILE.vector
    first = load_tile(nodes[0], slot, stride, spans, mask, nodes[0].dtype.element_ty, TILE, FRESH=True)
    if len(nodes) == 1:
        return (first,)
    else:
        SECOND: tl.constexpr = slot.dtype if nodes[1].dtype.element_ty.is_int() else nodes[1].dtype.element_ty
        return first, load_tile(nodes[1], slot, stride, spans, mask, SECOND, TILE, FRESH=True)


@triton.jit
def _join_siblings(
    nodes: tl.tuple,
    eldest: tl.tensor,
    count: tl.tensor,
    reach: tl.tensor,
    width: tl.tensor,
    spans: Spans,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    running = start_accumulating(width, FOLD, TILE)
    for done in range(0, tl.max(count), TILE.tokens):
        step = tl.arange(0, TILE.tokens)[None, :, None]
        real = step < tl.where(spans.owned, count, 0) - done  # in this form for the reason given in `tile_tokens`
        loaded = _load_nodes(nodes, _slot_of(eldest + done + step, reach, spans), width, spans, real, TILE)
        running = accumulate(running, loaded, real, FOLD, TILE)
    return reduce_tokens(running, FOLD)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def climb_tree(
    state: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    width: tl.tensor,
    spans: Spans,
    FOLD: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Add each span's state to its row's tree. Returns states, and which of them are those of a whole row."""
    tiles = (width + TILE.packets - 1) // TILE.packets
    arrivals_ptr += tl.program_id(0) % tiles
    complete, climbing, reach = spans.count == 1, spans.count > 1, tl.full((), 1, width.dtype)
    while _any(climbing):
        node = spans.index // reach
        eldest = node // TILE.fan_in * TILE.fan_in
        siblings = tl.minimum((spans.count + reach - 1) // reach - eldest, TILE.fan_in)
        counter, shared = arrivals_ptr + _slot_of(eldest, reach, spans) * tiles, climbing & (siblings > 1)

        store_tiles(nodes, _slot_of(node, reach, spans), width, spans, climbing & spans.owned, state, TILE)
        tl.debug_barrier()  # one thread releases the stores of all
        arrived = tl.atomic_add(counter, 1, mask=shared, sem="acq_rel")
        climbing &= ~shared | (arrived == siblings - 1)
        if _any(climbing):
            tl.debug_barrier()  # and acquires for all
            tl.store(counter, 0, mask=climbing & shared)
            parent = _join_siblings(nodes, eldest, tl.where(climbing, siblings, 0), reach, width, spans, FOLD, TILE)
            state = select(climbing, parent, state)
            tl.debug_barrier()  # the parent will replace its last child
        reach *= TILE.fan_in
        complete |= climbing & (reach >= spans.count)
        climbing &= reach < spans.count
    return state, complete


@triton.jit
def store_root(
    state: tl.tuple, nodes: tl.tuple, complete: tl.tensor, width: tl.tensor, spans: Spans, TILE: tl.constexpr
) -> None:
    store_tiles(nodes, spans.first_slot + spans.count - 1, width, spans, complete & spans.owned, state, TILE)


@triton.jit
def load_root(nodes: tl.tuple, width: tl.tensor, spans: Spans, TILE: tl.constexpr) -> tl.tuple:
    """The state of the whole row, for spans that share theirs."""
    return _load_nodes(nodes, spans.first_slot + spans.count - 1, width, spans, (spans.count > 1) & spans.owned, TILE)


@triton.jit
def load_prefix(nodes: tl.tuple, width: tl.tensor, spans: Spans, FOLD: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The state of all that precedes each span in its row."""
    prefix, reach = no_tokens(width, FOLD, TILE), tl.full((), 1, width.dtype)
    preceding = tl.where(spans.count > 1, spans.index, 0)
    while reach <= tl.max(preceding):
        node = preceding // reach
        elders = node % TILE.fan_in
        prefix = join(_join_siblings(nodes, node - elders, elders, reach, width, spans, FOLD, TILE), prefix, FOLD)
        reach *= TILE.fan_in
    return prefix
