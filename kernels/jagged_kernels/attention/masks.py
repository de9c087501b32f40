"""Skip what a dense mask hides.

Two small kernels sum a mask up, in blocks of 64 by 64 entries, for a kernel that holds one side and streams the other:

    bits [planes, blocks, positions]   for each held position, which of a block's 64 streamed positions it sees
    runs [planes, tiles, blocks + 1, 8]   for each held tile and from each block on, where these next come:
        0, 1   the start and the end of a run of blocks that are not wholly hidden
        2, 3   the start and the end of a run of blocks that hide nothing and add nothing
        4      a block that adds something other than 0 or -inf

A plane is the mask of one row and head, or of all that share it. Attention then walks the runs, and reads the mask
itself only in those of the last kind.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.attention.tiles import INFINITY, Row
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention
from jagged_kernels.matmul.dot import alignment, multiple
from jagged_kernels.runtime.launch import extent_of, kernel

BLOCK = 64
_BLOCK, _FIELDS = tl.constexpr(BLOCK), tl.constexpr(8)
_HIDES, _SHOWS, _ADDS = map(tl.constexpr, (1, 2, 4))  # what the entries of a block do
_NEGLIGIBLE = tl.constexpr(2.0**29)  # float32 scores large enough to make up for this have no digits left


@kernel()
@triton.jit
def _mask_bits_kernel(
    mask_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    OF_KEYS: tl.constexpr,
    SEES_ITSELF: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """`mask [B, H, queries, keys]` to `bits`, and `flags [planes, held blocks, blocks]`. A program owns one block.

    If each query SEES_ITSELF, an entry such as `finfo.min` hides too, unless the query's own is as low. An ALIGN above
    0 says that the keys lie side by side, and divides the other strides and the number of keys.
    """
    heads, queries, keys, query_blocks, key_blocks = shape
    program = tl.program_id(0).to(heads.dtype)
    plane, query_block, key_block = (
        program // (key_blocks * query_blocks),
        program // key_blocks % query_blocks,
        program % key_blocks,
    )
    place = tl.arange(0, _BLOCK)
    query, key = query_block * _BLOCK + place[:, None], key_block * _BLOCK + place[None, :]
    line = plane // heads * strides[0] + plane % heads * strides[1] + query * strides[2]
    if ALIGN > 0:
        real = (query < queries) & (key < multiple(keys, ALIGN))
        entries = tl.load(mask_ptr + multiple(line, ALIGN) + key, real, 0)
    else:
        real = (query < queries) & (key < keys)
        entries = tl.load(mask_ptr + line + key * strides[3], real, 0)
    if entries.dtype.is_int():
        shown = entries != 0
        kinds = shown.to(tl.int32)
    else:
        shown = entries != -INFINITY
        if SEES_ITSELF:
            own = tl.load(mask_ptr + line + query * strides[3], query < tl.minimum(queries, keys), 0)
            WIDE: tl.constexpr = tl.float64 if entries.dtype == tl.float64 else tl.float32
            shown &= ~(own.to(WIDE) - entries.to(WIDE) > _NEGLIGIBLE)
        kinds = tl.where(shown & real, 1 + (entries != 0).to(tl.int32), 0)
    least, most = tl.min(tl.where(real, kinds, 1)), tl.max(kinds)
    flags = tl.where(least == 0, _HIDES, 0) | tl.where(most > 0, _SHOWS, 0) | tl.where(most > 1, _ADDS, 0)
    powers = tl.full((_BLOCK,), 1, tl.int64) << place.to(tl.int64)
    if OF_KEYS:
        words = tl.sum(tl.where(shown, powers[:, None], 0), 0)
        held, held_blocks, block, blocks = key_block, key_blocks, query_block, query_blocks
    else:
        words = tl.sum(tl.where(shown, powers[None, :], 0), 1)
        held, held_blocks, block, blocks = query_block, query_blocks, key_block, key_blocks
    tl.store(bits_ptr + ((plane * blocks + block) * held_blocks + held) * _BLOCK + place, words)
    tl.store(flags_ptr + (plane * held_blocks + held) * blocks + block, flags)


@triton.jit
def _least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@kernel()
@triton.jit
def _mask_runs_kernel(
    flags_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    held_blocks: tl.tensor,
    blocks: tl.tensor,
    HEIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`flags` to `runs`. A program owns one tile, of HEIGHT held blocks, and scans the others from the last."""
    program, tiles = tl.program_id(0).to(blocks.dtype), tl.cdiv(held_blocks, HEIGHT)
    plane, top = program // tiles, program % tiles * HEIGHT
    field = tl.arange(0, _FIELDS)[None, :]
    later = tl.full((1, _FIELDS), 0, blocks.dtype) + blocks
    for done in range(0, blocks + 1, CHUNK):
        block = blocks - done - tl.arange(0, CHUNK)[:, None]
        here, after = tl.full((CHUNK, 1), 0, tl.int32), tl.full((CHUNK, 1), 0, tl.int32)
        for line in tl.static_range(HEIGHT):
            ptr = flags_ptr + (plane * held_blocks + tl.minimum(top + line, held_blocks - 1)) * blocks + block
            here |= tl.load(ptr, (block >= 0) & (block < blocks), 0)
            after |= tl.load(ptr + 1, (block >= 0) & (block + 1 < blocks), 0)
        is_in = tl.where(field < 2, (here & _SHOWS) != 0, tl.where(field < 4, here == _SHOWS, (here & _ADDS) != 0))
        goes_on = tl.where(field < 2, (after & _SHOWS) != 0, after == _SHOWS)
        is_end = field % 2
        found = tl.where(is_in & ~(goes_on & (is_end != 0)), block + is_end, later)
        found = tl.associative_scan(found, 0, _least)
        tl.store(runs_ptr + (program * (blocks + 1) + block) * _FIELDS + field, found * _BLOCK, block >= 0)
        later = tl.min(found, 0, keep_dims=True)


def summary(
    call: Attention, mask: torch.Tensor, sees_itself: bool, of_keys: bool, lines: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The runs and the bits of the call's bias, in the form `mask`, for tiles of so many queries or keys."""
    memo = call.bias_memo or (lambda key, build: build())
    rows, heads = (size if stride else 1 for size, stride in zip(mask.shape[:2], mask.stride(), strict=False))
    counts = [tuning.ceil_div(min(side.max_len, side.total), BLOCK) for side in (call.queries, call.keys)]
    (held_blocks, blocks), height = counts[:: -1 if of_keys else 1], max(lines // BLOCK, 1)
    flag_count = rows * heads * held_blocks * blocks
    extent = extent_of(mask) | flag_count * 2 * BLOCK

    def pack() -> torch.Tensor:
        packed = mask.new_empty(flag_count * (BLOCK + 1), dtype=torch.int64)
        queries, keys = (min(size, count * BLOCK) for size, count in zip(mask.shape[2:], counts, strict=True))
        strides = mask.stride(0) * (rows > 1), mask.stride(1) * (heads > 1), *mask.stride()[2:]
        align = alignment(strides[0] | strides[1] | strides[2] | keys, mask.itemsize) if strides[3] == 1 else 0
        _mask_bits_kernel.launch(
            flag_count,
            (mask, packed, flags_in(packed)),
            ((heads, queries, keys, *counts), strides),
            (
                of_keys,
                sees_itself and mask.is_floating_point(),
                align if align * mask.itemsize == 16 else min(align, 1),
            ),
            tuning.active.tile_warps,
            extent,
        )
        return packed

    def flags_in(packed: torch.Tensor) -> torch.Tensor:
        return packed[flag_count * BLOCK :].view(torch.int32)

    def scan() -> torch.Tensor:
        programs, chunk = rows * heads * tuning.ceil_div(held_blocks, height), tuning.active.mask_chunk
        runs = mask.new_empty((programs, blocks + 1, _FIELDS.value), dtype=torch.int64)
        _mask_runs_kernel.launch(programs, (flags_in(bits), runs), (held_blocks, blocks), (height, chunk), 4, extent)
        return runs

    bits = memo(("bits", rows, heads, *counts, sees_itself, of_keys), pack)
    return memo(("runs", rows, heads, *counts, sees_itself, of_keys, height), scan), bits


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
        held, blocks = shape[4 if OF_KEYS else 2], tl.cdiv(shape[2 if OF_KEYS else 4], _BLOCK)
        has_rows, has_heads = strides[3][0] != 0, strides[3][1] != 0
        plane = tl.where(has_rows, row.index, 0) * tl.where(has_heads, shape[0], 1) + tl.where(has_heads, head, 0)
        HEIGHT: tl.constexpr = max(LINES, _BLOCK)
        tile, positions = plane.to(tl.int64) * tl.cdiv(held, HEIGHT) + first // HEIGHT, tl.cdiv(held, _BLOCK) * _BLOCK
        position = tl.minimum(first + tl.arange(0, LINES), positions - 1)
        bits = summary_ptrs[1] + plane.to(tl.int64) * blocks * positions, position, positions.to(tl.int64)
        return summary_ptrs[0] + tile * (blocks + 1) * _FIELDS, bits


@triton.jit
def bits_allow(bits: tl.tuple, first: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """`[lines, STEP]`: which of the positions from `first` on the mask shows."""
    ptr, position, stride = bits
    words = tl.load((ptr + first // _BLOCK * stride) + position[:, None])
    if STEP < _BLOCK:
        words >>= first - first // _BLOCK * _BLOCK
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
            entry = runs_ptr + low // _BLOCK * _FIELDS
            start, stop = tl.maximum(tl.load(entry).to(low.dtype), low), tl.load(entry + 1).to(low.dtype)
            clear = tl.load(entry + 2).to(low.dtype), tl.load(entry + 3).to(low.dtype)
            low = tl.load(runs_ptr + stop // _BLOCK * _FIELDS).to(low.dtype)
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
