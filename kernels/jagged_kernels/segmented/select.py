"""Find the key of a given rank in each row, one bit at a time. Unlike a sort, that needs no memory for each value."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.segmented.monoids import plan_reducer
from jagged_kernels.segmented.partials import allocate_tree, climb_tree
from jagged_kernels.segmented.reduce import reduce_segments
from jagged_kernels.segmented.segments import load_tile, plan_segments, program_segments, store_tiles


@kernel()
@triton.jit
def _select_kernel(
    keys_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    found_ptr: tl.tensor,
    nodes: tl.tuple,
    arrivals_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    high_bit: tl.tensor,
    low_bit: tl.tensor,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Raise `found [B, D]` by each of these bits that leaves at most `ranks [B, D]` of `keys [T, D]` below it."""
    width = shape[2]
    stride = width * TILE.vector
    segments = program_segments(offsets_ptr, chunk_rows_ptr, shape, TILE)
    active = segments.count > 0
    rank = load_tile(ranks_ptr, segments.row, stride, segments, active & segments.owned, REDUCER.compute, TILE)
    found = load_tile(found_ptr, segments.row, stride, segments, active & segments.owned, REDUCER.compute, TILE)
    complete = active
    for done in range(high_bit - low_bit + 1):
        trial = found + (tl.full((), 1, tl.int64) << (high_bit - done))
        below = reduce_segments(
            keys_ptr, None, trial, None, None, (stride, stride), width, segments, active, REDUCER, TILE
        )
        if nodes is not None:
            below, complete = climb_tree(below, nodes, arrivals_ptr, width, segments, REDUCER, TILE)
        found = tl.where(below[0] <= rank, trial, found)
    tl.debug_barrier()  # every thread has read what this replaces
    store_tiles((found_ptr,), segments.row, width, segments, complete & segments.owned, (found,), TILE)


def select_fwd(
    keys: torch.Tensor, ranks: torch.Tensor, offsets: torch.Tensor, max_len: int, memo: Memo
) -> torch.Tensor:
    """The signed integer of `keys [T, *F]` that sorting its row would put at `ranks [B, *F]`, which are int64.

    Where a row has no such rank the result is unspecified.
    """
    limits = torch.iinfo(keys.dtype)
    found = keys.new_full(ranks.shape, limits.min)
    if not (found.numel() and keys.numel()):
        return found
    keys, reducer = (
        keys.contiguous().view(keys.size(0), -1),
        plan_reducer("sum", keys.dtype, torch.int64, "below", False),
    )
    plan = plan_segments("select", reducer, found.size(0), max_len, keys)
    tree = allocate_tree(plan, reducer, offsets, memo)
    pointers = keys, ranks.contiguous(), found, *tree, plan.chunk_rows(offsets, memo), offsets
    # Programs that share a row agree on a bit only by the end of a launch.
    step = 1 if plan.chunks else limits.bits
    for bit in range(limits.bits - 1, -1, -step):
        numbers = plan.shape, bit, bit - step + 1
        _select_kernel.launch(
            plan.programs, pointers, numbers, (reducer, plan.tile), plan.tile.warps, keys.numel() | found.numel()
        )
    return found
