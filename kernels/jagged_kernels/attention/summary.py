"""Sum a dense mask up, in blocks of 64 by 64 entries, for a kernel that holds one side and streams the other.

    bits [planes, blocks, positions]   for each held position, which of a block's 64 streamed positions it sees
    runs [planes, tiles, blocks + 1, 8]   for each held tile and from each block on, where these next come:
        0, 1   the start and the end of a run of blocks that are not wholly hidden
        2, 3   the start and the end of a run of blocks that hide nothing and add nothing
        4      a block that adds something other than 0 or -inf

A plane is the mask of one row and head, or of all that share it. No summary is kept for a later call, as torch does not
count every edit of a mask: those through `.data`, a pointer or a collective leave no trace.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.attention.tiles import INFINITY
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention, Geometry
from jagged_kernels.matmul.dot import alignment, extent_of_geometry, multiple
from jagged_kernels.matmul.schedule import start_and_length
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import PACKET_BYTES, any_of

BLOCK, FIELDS = tl.constexpr(64), tl.constexpr(8)
_HIDES, _SHOWS, _ADDS = map(tl.constexpr, (1, 2, 4))  # what the entries of a block do
_NEGLIGIBLE = tl.constexpr(2.0**29)  # float32 scores large enough to make up for this have no digits left
_PACKET, _NAN = tl.constexpr(PACKET_BYTES), tl.constexpr(float("nan"))


@triton.jit
def _shown(entries: tl.tensor, own: tl.tensor) -> tl.tensor:
    """An entry such as `finfo.min` hides too, if it is far below `own`, its query's entry for itself."""
    if entries.dtype.is_int():
        return entries != 0
    else:
        WIDE: tl.constexpr = tl.float64 if entries.dtype == tl.float64 else tl.float32
        return (entries != -INFINITY) & ~(own.to(WIDE) - entries.to(WIDE) > _NEGLIGIBLE)


@triton.jit
def _adds(entries: tl.tensor) -> tl.tensor:
    return (entries != 0) & (not entries.dtype.is_int())


@triton.jit
def _words_at(packet: tl.tensor) -> tl.tensor:
    return tl.multiple_of((packet * _PACKET).to(tl.pointer_type(tl.uint64)), (_PACKET, _PACKET))


@triton.jit
def _uniform_flags(
    mask_ptr: tl.tensor, corner: tl.tensor, lines: tl.tensor, own: tl.tensor, keys: tl.tensor, MOST: tl.constexpr
) -> tl.tensor:
    """The flags of a strip whose entries are equal and do the same for every query, or whose corner adds; or else 0.

    The lines of a mask `[L, L]` start anywhere, so this compares the aligned packets that cover them. To say that a
    block adds is never wrong, as attention then reads the mask itself.
    """
    entry = tl.load(mask_ptr + corner)
    BITS: tl.constexpr = entry.dtype.primitive_bitwidth
    start = (mask_ptr + lines).to(tl.int64)[:, None]
    first, last = start // _PACKET, (start + keys * (BITS // 8) - 1) // _PACKET
    word = tl.arange(0, MOST * BITS // 64)[None, :]
    before_last = word < (last - first).to(tl.int32) * 2
    body, tail = tl.load(_words_at(first) + word, before_last), tl.load(_words_at(last) + tl.arange(0, 2)[None, :])
    repeated = entry.to(tl.core.get_int_dtype(BITS, False), bitcast=True).to(tl.uint64) * ((2**64 - 1) // (2**BITS - 1))
    differs = any_of(before_last & (body != repeated)) | any_of(tail != repeated)

    shown = tl.sum(_shown(tl.broadcast_to(entry, BLOCK), own).to(tl.int32))
    flags = tl.where(~differs & (shown % BLOCK == 0), tl.where(shown == 0, _HIDES, _SHOWS), 0)
    return tl.where(_adds(entry) & (shown > 0), _SHOWS | _ADDS, flags)


@triton.jit
def _packed(entries: tl.tensor, own: tl.tensor, counts: tl.tuple, OF_KEYS: tl.constexpr) -> tl.tuple:
    """The bits and the flags of a block, of which `counts` queries and keys are real.

    A matrix product gathers 16 bits at a time, where a sum would pass every entry between threads. An entry that adds
    goes in as NaN: nothing reads the bits of its block.
    """
    place, part = tl.arange(0, BLOCK), tl.arange(0, 16)[None, :]
    digits = tl.where(_shown(entries, own[:, None]), tl.where(_adds(entries), _NAN, 1.0), 0.0).to(tl.float16)
    powers = tl.where(place[:, None] // 16 == part, 1 << (place[:, None] % 16), 0).to(tl.float16)
    parts = tl.dot(digits.T if OF_KEYS else digits, powers)
    held, streamed = counts[1 if OF_KEYS else 0], counts[0 if OF_KEYS else 1]
    whole = ~(tl.full((), -2, tl.int64) << (tl.minimum(streamed, BLOCK) - 1))
    words = tl.sum(tl.where(parts == parts, parts, 0).to(tl.int32).to(tl.int64) << (part % 4 * 16), 1) & whole
    flags = tl.where(any_of((words != whole) & (place < held)), _HIDES, 0) | tl.where(any_of(words != 0), _SHOWS, 0)
    if not entries.dtype.is_int():
        flags |= tl.where(any_of(parts != parts), _SHOWS | _ADDS, 0)
    return words, flags


@kernel(unaligned="offsets_ptrs")
@triton.jit
def _mask_bits_kernel(
    mask_ptr: tl.tensor,
    offsets_ptrs: tl.tuple,
    bits_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    last_entry: tl.tensor,
    totals: tl.tuple,
    OF_KEYS: tl.constexpr,
    SEES_ITSELF: tl.constexpr,
    ALIGN: tl.constexpr,
    STRIP: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    REGISTERS: tl.constexpr,
) -> None:
    """`mask [B, H, queries, keys]` to `bits`, and `flags [planes, held blocks, blocks]`.

    A program owns a STRIP of blocks along the keys. Most strips hold one value, and need only a comparison. With
    offsets each row has its own planes. An ALIGN above 0 says that the keys lie side by side, and divides the other
    strides and the number of keys. Bits that nothing will read are left unwritten: beyond a row, in a strip that
    adds, and in a hidden strip if it spans WHOLE_TILES, so that no neighbour draws it into a run.
    """
    heads, queries, keys, query_blocks, key_blocks = shape
    program, strips = tl.program_id(0).to(heads.dtype), tl.cdiv(key_blocks, STRIP)
    plane, query_block = program // (strips * query_blocks), program // strips % query_blocks
    first_block, row, place = program % strips * STRIP, plane // heads, tl.arange(0, BLOCK)
    first_query, first_key = query_block * BLOCK, first_block * BLOCK
    bits_ptr += (plane * query_blocks * key_blocks + query_block * (key_blocks if OF_KEYS else 1)) * BLOCK
    flags_ptr += plane * query_blocks * key_blocks + query_block * (1 if OF_KEYS else key_blocks)
    bits_step, flags_step = (1 if OF_KEYS else query_blocks) * BLOCK, query_blocks if OF_KEYS else 1
    blocks = first_block + tl.arange(0, STRIP)

    row_keys = keys  # `keys` itself must stay a multiple of ALIGN
    if offsets_ptrs is not None:
        queries = start_and_length(offsets_ptrs[0], row, totals[0], queries)[1]
        row_keys = start_and_length(offsets_ptrs[1], row, totals[1], keys)[1]
    if (first_query >= queries) | (first_key >= row_keys):
        tl.store(flags_ptr + blocks * flags_step, 0, blocks < key_blocks)
        return

    origin, query = row * strides[0] + plane % heads * strides[1], tl.minimum(first_query + place, queries - 1)
    lines = origin + query * strides[2]
    own = tl.full((BLOCK,), -INFINITY, tl.float32)
    if SEES_ITSELF:
        own = tl.load(mask_ptr + lines + query * strides[3], query < keys, 0)
    if ALIGN > 0:
        corner, width = origin + first_query * strides[2] + first_key, tl.minimum(keys - first_key, STRIP * BLOCK)
        end = corner + (tl.minimum(queries - first_query, BLOCK) - 1) * strides[2] + width
        if (corner >= _PACKET) & (end + _PACKET <= last_entry):  # so that no packet reaches out of the mask
            flags = _uniform_flags(mask_ptr, corner, lines + first_key, own, width, STRIP * BLOCK)
            if flags != 0:
                if flags == _SHOWS or (not WHOLE_TILES and flags == _HIDES):
                    ptrs = bits_ptr + blocks[:, None] * bits_step + place[None, :]
                    tl.store(ptrs, tl.where(flags == _HIDES, 0, -1), blocks[:, None] < key_blocks)
                tl.store(flags_ptr + blocks * flags_step, flags, blocks < key_blocks)
                return
    HIDDEN: tl.constexpr = 0 if mask_ptr.dtype.element_ty.is_int() else -INFINITY
    for block in tl.range(first_block, tl.minimum(first_block + STRIP, key_blocks), num_stages=1):
        key, left = block * BLOCK, keys - block * BLOCK
        if ALIGN > 0:
            at, real = multiple(lines + key, ALIGN)[:, None] + place[None, :], place < multiple(left, ALIGN)
        else:
            at, real = lines[:, None] + (key + place[None, :]) * strides[3], place < left
        entries = tl.load(mask_ptr + at, real[None, :], HIDDEN)
        words, mixed = _packed(entries, own, (queries - first_query, left), OF_KEYS)
        tl.store(bits_ptr + block * bits_step + place, words)
        tl.store(flags_ptr + block * flags_step, mixed)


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
    field = tl.arange(0, FIELDS)[None, :]
    later = tl.full((1, FIELDS), 0, blocks.dtype) + blocks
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
        tl.store(runs_ptr + (program * (blocks + 1) + block) * FIELDS + field, found * BLOCK, block >= 0)
        later = tl.min(found, 0, keep_dims=True)


class _Plan(NamedTuple):
    programs: int
    numbers: tuple[Any, ...]
    constants: tuple[Any, ...]
    extent: int
    by_row: bool
    runs_shape: tuple[int, int, int]
    counts: tuple[int, int]  # of held blocks, and of streamed ones
    flags: int


@functools.lru_cache(maxsize=64)  # the layers of a model ask the same
def _plan(
    mask: Geometry,
    dtype: torch.dtype,
    bounds: tuple[int, int],
    sees_itself: bool,
    of_keys: bool,
    height: int,
    settings: tuning.Tuning,
) -> _Plan:
    (sizes, strides), block, strip = mask, BLOCK.value, settings.mask_strip
    rows, heads = (sizes[axis] if strides[axis] else 1 for axis in (0, 1))
    strides = strides[0] * (rows > 1), strides[1] * (heads > 1), *strides[2:]
    query_blocks, key_blocks = (tuning.ceil_div(bound, block) for bound in bounds)
    queries, keys = min(sizes[2], query_blocks * block), min(sizes[3], key_blocks * block)
    last_entry = sum((size - 1) * stride for size, stride in zip((rows, heads, queries, keys), strides, strict=True))
    align = alignment(strides[0] | strides[1] | strides[2] | keys, dtype.itemsize) if strides[3] == 1 else 0
    align = align if align * dtype.itemsize == PACKET_BYTES else min(align, 1)
    held_blocks, blocks = (key_blocks, query_blocks) if of_keys else (query_blocks, key_blocks)
    flags, has_whole_tiles = rows * heads * held_blocks * blocks, (strip if of_keys else 1) % height == 0
    return _Plan(
        rows * heads * query_blocks * tuning.ceil_div(key_blocks, strip),
        ((heads, queries, keys, query_blocks, key_blocks), strides, last_entry),
        (of_keys, sees_itself and dtype.is_floating_point, align, strip, has_whole_tiles, settings.mask_registers),
        extent_of_geometry(mask) | flags * 2 * block,
        rows > 1,
        (rows * heads * tuning.ceil_div(held_blocks, height), blocks + 1, FIELDS.value),
        (held_blocks, blocks),
        flags,
    )


def summarise(
    call: Attention, mask: torch.Tensor, sees_itself: bool, of_keys: bool, lines: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The runs and the bits of the call's bias, in the form `mask`, for tiles of so many queries or keys."""
    queries, keys, settings, height = call.queries, call.keys, tuning.active, max(lines // BLOCK.value, 1)
    bounds = min(queries.max_len, queries.total), min(keys.max_len, keys.total)
    plan = _plan((mask.shape, mask.stride()), mask.dtype, bounds, sees_itself, of_keys, height, settings)
    offsets, extent = (queries.offsets, keys.offsets) if plan.by_row else None, plan.extent | queries.total | keys.total
    flags = mask.new_empty(plan.flags, dtype=torch.int32)
    bits = mask.new_empty(plan.flags * BLOCK.value, dtype=torch.int64)
    numbers, warps = (*plan.numbers, (queries.total, keys.total)), settings.tile_warps
    _mask_bits_kernel.launch(plan.programs, (mask, offsets, bits, flags), numbers, plan.constants, warps, extent)
    runs = bits.new_empty(plan.runs_shape)
    _mask_runs_kernel.launch(plan.runs_shape[0], (flags, runs), plan.counts, (height, settings.mask_chunk), 4, extent)
    return runs, bits
