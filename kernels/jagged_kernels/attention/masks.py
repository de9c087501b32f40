"""Skip what a dense mask hides: walk the runs of its summary, and read the mask only in those that add something."""

import triton
import triton.language as tl

from jagged_kernels.attention.summary import BLOCK, FIELDS
from jagged_kernels.attention.tiles import Row


@triton.jit
def mask_of(
    summary_ptrs: tl.tuple,
    row: Row,
    head: tl.tensor,
    first: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    OF_KEYS: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tuple:
    """The runs and the bits of the tile that starts at `first`; or no items, without a summary."""
    if summary_ptrs is None:
        return ()
    else:
        held, blocks = shape[4 if OF_KEYS else 2], tl.cdiv(shape[2 if OF_KEYS else 4], BLOCK)
        has_rows, has_heads = strides[3][0] != 0, strides[3][1] != 0
        plane = tl.where(has_rows, row.index, 0) * tl.where(has_heads, shape[0], 1) + tl.where(has_heads, head, 0)
        HEIGHT: tl.constexpr = max(LINES, BLOCK)
        tile, positions = plane.to(tl.int64) * tl.cdiv(held, HEIGHT) + first // HEIGHT, tl.cdiv(held, BLOCK) * BLOCK
        position = tl.minimum(first + tl.arange(0, LINES), positions - 1)
        bits = summary_ptrs[1] + plane.to(tl.int64) * blocks * positions, position, positions.to(tl.int64)
        return summary_ptrs[0] + tile * (blocks + 1) * FIELDS, bits


@triton.jit
def bits_allow(bits: tl.tuple, first: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """`[lines, STEP]`: which of the positions from `first` on the mask shows."""
    ptr, position, stride = bits
    words = tl.load((ptr + first // BLOCK * stride) + position[:, None])
    if STEP < BLOCK:
        words >>= first - first // BLOCK * BLOCK
    place = tl.arange(0, STEP)[None, :]
    return ((tl.where(place < 32, words.to(tl.int32), (words >> 32).to(tl.int32)) >> (place % 32)) & 1) != 0


@triton.jit
def walk(
    LOOP: tl.constexpr,
    state: tl.tuple,
    operands: tl.tuple,
    bounds: tl.tuple,
    scoring: tl.tuple,
    mask: tl.tuple,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Run a kernel's LOOP over each run of the mask within `bounds`, or without a summary over all of them."""
    if len(mask) == 0:
        state = LOOP(state, operands, bounds, scoring, True, CONFIG, TILE)
    else:
        low, clear_start, clear_stop, high = bounds
        runs_ptr, bits = mask
        row, bias, _, scalars = scoring
        while low < high:
            entry = runs_ptr + low // BLOCK * FIELDS
            start, stop = tl.maximum(tl.load(entry).to(low.dtype), low), tl.load(entry + 1).to(low.dtype)
            clear = tl.load(entry + 2).to(low.dtype), tl.load(entry + 3).to(low.dtype)
            low = tl.load(runs_ptr + stop // BLOCK * FIELDS).to(low.dtype)
            stop = tl.minimum(stop, high)
            run = start, tl.maximum(clear[0], clear_start), tl.minimum(clear[1], clear_stop), stop
            if not bias[
                0
            ].dtype.element_ty.is_int():  # one loop stays empty: in two branches their buffers would add up
                adds = tl.load(entry + 4) < stop
                whole = start, clear_start, clear_stop, tl.where(adds, stop, start)
                state = LOOP(state, operands, whole, scoring, True, CONFIG, TILE)
                run = run[0], run[1], run[2], tl.where(adds, start, stop)
            state = LOOP(state, operands, run, (row, (), bits, scalars), True, CONFIG, TILE)
    return state
