"""Join the partial results of a row that has several segments, within the launch that makes them.

They form a tree of fixed shape. The last program to finish among siblings joins them all, in their order, so the
result does not depend on timing, and no program waits. A node is stored in the slot of its last segment, over its own
last child, which no prefix needs. So the tree also gives the state before any segment, from a few nodes of each level.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.packets import any_of
from jagged_kernels.segmented.monoids import (
    Reducer,
    accumulate,
    join,
    no_tokens,
    reduce_tokens,
    select,
    start_accumulating,
)
from jagged_kernels.segmented.segments import SegmentPlan, Segments, load_at, load_tile, store_tiles


def allocate_tree(
    plan: SegmentPlan, reducer: Reducer, offsets: torch.Tensor, memo: Memo
) -> tuple[tuple[torch.Tensor, ...] | None, torch.Tensor | None]:
    """Room for the nodes, and counters of finished siblings, which a launch finds at 0 and leaves so.

    Bad offsets could leave a counter raised. The counters therefore belong to the offsets.
    """
    if not plan.chunks:
        return None, None
    size, counters = plan.chunks * plan.shape[2] * plan.tile.vector, plan.chunks * plan.feature_tiles
    nodes = tuple([offsets.new_empty(size, dtype=dtype) for dtype in reducer.dtypes])
    return nodes, memo(("arrivals", counters), lambda: offsets.new_zeros(counters, dtype=torch.int32))


@triton.jit
def _slot_of(node: tl.tensor, reach: tl.tensor, segments: Segments) -> tl.tensor:
    """Where a node is stored, on the level whose nodes cover `reach` segments each."""
    return segments.first_slot + tl.minimum((node + 1) * reach, segments.count) - 1


@triton.jit
def _load_nodes(
    nodes: tl.tuple, slot: tl.tensor, width: tl.tensor, segments: Segments, mask: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    stride = width * TILE.vector
    first = load_tile(nodes[0], slot, stride, segments, mask, nodes[0].dtype.element_ty, TILE, FRESH=True)
    if len(nodes) == 1:
        return (first,)
    else:
        SECOND: tl.constexpr = slot.dtype if nodes[1].dtype.element_ty.is_int() else nodes[1].dtype.element_ty
        state: tl.tuple = first, load_tile(nodes[1], slot, stride, segments, mask, SECOND, TILE, FRESH=True)
        if len(nodes) == 3:  # a count, which is the same in every lane
            state += (
                load_at(nodes[2], slot * stride + segments.packet * TILE.vector, mask, SECOND, 1, TILE, True, False),
            )
        return state


@triton.jit
def _join_siblings(
    nodes: tl.tuple,
    first_sibling: tl.tensor,
    count: tl.tensor,
    reach: tl.tensor,
    width: tl.tensor,
    segments: Segments,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    running = start_accumulating(width, REDUCER, TILE)
    for done in range(0, tl.max(count), TILE.tokens):
        step = tl.arange(0, TILE.tokens)[None, :, None]
        real = step < tl.where(segments.owned, count, 0) - done  # in this form for the reason given in `tile_tokens`
        loaded = _load_nodes(nodes, _slot_of(first_sibling + done + step, reach, segments), width, segments, real, TILE)
        running = accumulate(running, loaded, real, REDUCER, TILE)
    return reduce_tokens(running, REDUCER)


@triton.jit
def climb_tree(
    state: tl.tuple,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    width: tl.tensor,
    segments: Segments,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Add each segment's state to its row's tree. Returns states, and which of them are those of a whole row."""
    tiles = (width + TILE.packets - 1) // TILE.packets
    arrivals_ptr += tl.program_id(0) % tiles
    complete, climbing, reach = segments.count == 1, segments.count > 1, tl.full((), 1, width.dtype)
    while any_of(climbing):
        node = segments.index // reach
        first_sibling = node // TILE.fan_in * TILE.fan_in
        siblings = tl.minimum((segments.count + reach - 1) // reach - first_sibling, TILE.fan_in)
        counter, shared = arrivals_ptr + _slot_of(first_sibling, reach, segments) * tiles, climbing & (siblings > 1)

        store_tiles(nodes, _slot_of(node, reach, segments), width, segments, climbing & segments.owned, state, TILE)
        tl.debug_barrier()  # one thread releases the stores of all
        arrived = tl.atomic_add(counter, 1, mask=shared, sem="acq_rel")
        climbing &= ~shared | (arrived == siblings - 1)
        if any_of(climbing):
            tl.debug_barrier()  # and acquires for all
            tl.store(counter, 0, mask=climbing & shared)
            parent = _join_siblings(
                nodes, first_sibling, tl.where(climbing, siblings, 0), reach, width, segments, REDUCER, TILE
            )
            state = select(climbing, parent, state)
            tl.debug_barrier()  # the parent will replace its last child
        reach *= TILE.fan_in
        complete |= climbing & (reach >= segments.count)
        climbing &= reach < segments.count
    return state, complete


@triton.jit
def store_root(
    state: tl.tuple, nodes: tl.tuple, complete: tl.tensor, width: tl.tensor, segments: Segments, TILE: tl.constexpr
) -> None:
    store_tiles(
        nodes, segments.first_slot + segments.count - 1, width, segments, complete & segments.owned, state, TILE
    )


@triton.jit
def load_root(nodes: tl.tuple, width: tl.tensor, segments: Segments, TILE: tl.constexpr) -> tl.tuple:
    """The state of the whole row, for segments of a row that has several."""
    return _load_nodes(
        nodes, segments.first_slot + segments.count - 1, width, segments, (segments.count > 1) & segments.owned, TILE
    )


@triton.jit
def load_prefix(
    nodes: tl.tuple, width: tl.tensor, segments: Segments, REDUCER: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The state of all that precedes each segment in its row."""
    prefix, reach = no_tokens(width, REDUCER, TILE), tl.full((), 1, width.dtype)
    preceding = tl.where(segments.count > 1, segments.index, 0)
    while reach <= tl.max(preceding):
        node = preceding // reach
        earlier_siblings = node % TILE.fan_in
        prefix = join(
            _join_siblings(nodes, node - earlier_siblings, earlier_siblings, reach, width, segments, REDUCER, TILE),
            prefix,
            REDUCER,
        )
        reach *= TILE.fan_in
    return prefix
