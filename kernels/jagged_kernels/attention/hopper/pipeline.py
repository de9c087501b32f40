"""What the kernels for Hopper share: rings of buffers, and the list of work that their programs take from.

A program has one *producer* warp, which takes the next tile from a counter and has the tensor copy engine fetch its
operands, and two *consumers* of four warps, which each compute 64 of its lines. They meet only at barriers.

A *ring* is some buffers with two barriers each. The producer's n-th use of it waits until every consumer has released
use `n - slots`, and a consumer's until the bytes of use n have come. All count their uses alike, across tiles, so
none can wait for a use that another skips.
"""

import dataclasses
from collections.abc import Mapping

import torch
import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from jagged_kernels.common.operands import Attention
from jagged_kernels.matmul.schedule import schedule, scheduled, start_and_length
from jagged_kernels.runtime.devices import describe_device
from jagged_kernels.runtime.launch import Kernel

LINES = gl.constexpr(64)  # of one consumer
CONSUMERS = gl.constexpr(2)
_REGISTERS = 168  # of each thread at the start, when the producer counts as four warps
_FIELDS = gl.constexpr(8)
_CACHED_BYTES = gl.constexpr(16 << 20)  # of keys and values that may be in use at once, well within the L2 cache
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # of one consumer. Triton 3.7 renamed it


@dataclasses.dataclass(frozen=True)
class Shape:
    """A kernel's constant."""

    size: int  # of a head
    group: int
    causal: str | None
    step: int
    stages: int
    held_slots: int
    stacked: int = 2  # times 64 lines make a tile. With 1, both consumers work on the same


def shape_of(call: Attention, by_size: Mapping[int, tuple[int, ...]]) -> Shape:
    _, heads, size = call.q.shape
    return Shape(size, heads // call.k.size(1), call.weighting.causal, *by_size[size])


def _descriptor(x: torch.Tensor, tokens: int) -> TensorDescriptor:
    """For tiles of one head of `x [T, H, D]`. Past a row's end, reading gives zeros and writing does nothing."""
    total, heads, size = x.shape
    flat = x.as_strided((total, (heads - 1) * x.stride(1) + size), (x.stride(0), 1))
    return create_ragged_descriptor(flat, [tokens, size])


def launch(
    kernel: Kernel,
    shape: Shape,
    call: Attention,
    of_keys: bool,
    tiled: tuple[tuple[torch.Tensor, ...], ...],
    pointers: tuple[torch.Tensor, ...],
) -> None:
    """`tiled` are the tensors that the kernel holds, those that it streams, and its results, whose heads are dense."""
    held, other = (call.keys, call.queries) if of_keys else (call.queries, call.keys)
    tiles, heads = schedule(held, LINES.value * shape.stacked), tiled[0][0].size(1)
    heights = LINES.value, shape.step, LINES.value
    descriptors = [_descriptor(x, height) for part, height in zip(tiled, heights, strict=True) for x in part]
    sizes = heads, tiles.size(0), other.total, min(other.max_len, other.total)
    kernel.launch(
        min(describe_device(tiles.get_device()).processors, tiles.size(0) * heads),
        (*descriptors, *pointers, other.offsets, tiles, tiles.new_zeros(1, dtype=torch.int32)),
        (sizes, tuple([x.stride(1) for x in tiled[0] + tiled[1]]), call.q.size(0), float(call.weighting.scale)),
        (shape, _REGISTERS),
        4,
        None,
    )


@gluon.jit
def _consumer(CONSUME: gl.constexpr, arguments: gl.tuple, OWN: gl.constexpr, SHAPE: gl.constexpr) -> None:
    CONSUME(arguments[0], arguments[1], arguments[2], OWN, SHAPE)


@gluon.jit
def _producer(PRODUCE: gl.constexpr, arguments: gl.tuple, SHAPE: gl.constexpr) -> None:
    PRODUCE(arguments[0], arguments[1], arguments[2], arguments[3], SHAPE)


@gluon.jit
def specialize(
    CONSUME: gl.constexpr, consumed: gl.tuple, PRODUCE: gl.constexpr, produced: gl.tuple, SHAPE: gl.constexpr
) -> None:
    """Run both on their arguments. The producer gives nearly all its registers to the consumers."""
    gl.warp_specialize(
        [
            (_consumer, (CONSUME, consumed, 0, SHAPE)),
            (_consumer, (CONSUME, consumed, 1, SHAPE)),
            (_producer, (PRODUCE, produced, SHAPE)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), ARRIVALS)
    return barriers


@gluon.jit
def make_buffers(tiles: tma.tensor_descriptor, COUNT: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    return gl.allocate_shared_memory(tiles.dtype, [COUNT, tiles.block_shape[2], SHAPE.size], LAYOUT)


@gluon.jit
def make_ring(tiles: tma.tensor_descriptor, SLOTS: gl.constexpr, PARTS: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """A slot has PARTS buffers for one of these tiles each. The barriers say that it is full, and that it is empty."""
    buffers = make_buffers(tiles, SLOTS * PARTS, SHAPE)
    return buffers, make_barriers(SLOTS, 1), make_barriers(SLOTS, CONSUMERS)


@gluon.jit
def reserve(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    """For the producer: the slot, once it is empty. A fresh barrier counts as having just left phase 1."""
    SLOTS: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[2].index(use % SLOTS), (use // SLOTS & 1) ^ 1)
    return use % SLOTS


@gluon.jit
def acquire(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    """For a consumer: the slot, once it is full."""
    SLOTS: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(use % SLOTS), use // SLOTS & 1)
    return use % SLOTS


@gluon.jit
def release(ring: gl.tuple, use: gl.tensor) -> None:
    """One thread arrives for the consumer, so all its warps must be done."""
    sync_warps()
    mbarrier.arrive(ring[2].index(use % ring[2].shape[0]))


@gluon.jit
def wait_after(product: gl.tensor, result: gl.tensor, ring: gl.tuple, use: gl.tensor) -> gl.tuple:
    """Wait for all products, but only once `result` is computed.

    ptxas would hoist the wait, though not across a loop. Acquiring a slot that is held is one that ends at once.
    """
    acquire(ring, use)
    return warpgroup_mma_wait(0, [product, result])


@gluon.jit
def _fetch(
    tiles: gl.tuple, strides: gl.tuple, place: gl.tuple, barrier: gl.tensor, buffers: gl.tensor, first: gl.tensor
) -> None:
    """A tile of each tensor into consecutive buffers. `place` is the row's start and length, a position and a head."""
    outer, inner, line = to_ragged_indices(place[0], place[1], place[2])
    for part in gl.static_range(len(tiles)):
        coordinates = [outer, inner, line, place[3] * strides[part]]
        tma.async_copy_global_to_shared(tiles[part], coordinates, barrier, buffers.index(first + part))


@gluon.jit
def fill(ring: gl.tuple, slot: gl.tensor, tiles: gl.tuple, strides: gl.tuple, place: gl.tuple) -> None:
    mbarrier.expect(ring[1].index(slot), tiles[0].block_type.nbytes * len(tiles))
    _fetch(tiles, strides, place, ring[1].index(slot), ring[0], slot * len(tiles))


@gluon.jit
def hold(
    ring: gl.tuple,
    use: gl.tensor,
    notes: gl.shared_memory_descriptor,
    note: gl.tuple,
    tiles: gl.tuple,
    strides: gl.tuple,
    place: gl.tuple,
) -> None:
    """Hand the consumers the next tile, and a note whose first number is above 0."""
    STACKED: gl.constexpr = ring[0].shape[0] // (ring[1].shape[0] * len(tiles))
    slot = reserve(ring, use)
    _write_note(notes.index(slot), note)
    mbarrier.expect(ring[1].index(slot), tiles[0].block_type.nbytes * len(tiles) * STACKED)
    for own in gl.static_range(STACKED):
        lines = place[0], place[1], place[2] + own * LINES, place[3]
        _fetch(tiles, strides, lines, ring[1].index(slot), ring[0], (slot * STACKED + own) * len(tiles))


@gluon.jit
def close(ring: gl.tuple, use: gl.tensor, notes: gl.shared_memory_descriptor) -> None:
    """Tell the consumers that no tile follows."""
    slot = reserve(ring, use)
    _write_note(notes.index(slot), (0,))
    mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def store(tiles: tma.tensor_descriptor, place: gl.tuple, buffer: gl.tensor, result: gl.tensor) -> None:
    """Through a buffer that the consumer has done reading. It is busy until `tma.store_wait`."""
    sync_warps()
    buffer.store(result.to(tiles.dtype))
    fence_async_shared()
    sync_warps()
    outer, inner, line = to_ragged_indices(place[0], place[1], place[2])
    tma.async_copy_shared_to_global(tiles, [outer, inner, line, place[3] * buffer.shape[1]], buffer)


@gluon.jit
def next_tile(work: gl.tuple, REVERSED: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """The start and length of its row on both sides, its head and first position. Then whether there is one.

    A row's heads go in sections whose other side fits the cache. Within one, the longest tiles of all heads come first,
    so that the kernel ends on short ones.
    """
    other_offsets_ptr, tiles_ptr, counter_ptr, sizes = work
    heads, slots, other_total, other_bound = sizes
    number = gl.atomic_add(counter_ptr, 1, sem="relaxed")
    slot = number // heads
    row, tile, start, length = scheduled(tiles_ptr, gl.minimum(slot, slots - 1), heads)
    other_start, other_length = start_and_length(other_offsets_ptr, row, other_total, other_bound)
    HEIGHT: gl.constexpr = LINES * SHAPE.stacked
    tiles, rank = gl.maximum(gl.cdiv(length, HEIGHT), 1), tile * heads + number % heads
    section = gl.minimum(gl.maximum(_CACHED_BYTES // (4 * SHAPE.size) // gl.maximum(other_length, 1), 1), heads)
    head = rank // (section * tiles) * section
    rank, section = rank - head * tiles, gl.minimum(section, heads - head)
    tile = tiles - 1 - rank // section if REVERSED else rank // section
    return start, length, other_start, other_length, head + rank % section, tile * HEIGHT, (slot < slots) & (length > 0)


@gluon.jit
def key_steps(stop: gl.tensor, queries: gl.tensor, keys: gl.tensor, shift: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """How many steps of keys the queries before `stop` see."""
    if SHAPE.causal is not None:
        keys = gl.maximum(gl.minimum(gl.minimum(stop, queries) + shift, keys), 0)
    return gl.cdiv(keys, SHAPE.step)


@gluon.jit
def keys_seen(query: gl.tensor, first: gl.tensor, keys: gl.tensor, shift: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """How many keys each query sees, and how many they all do."""
    if SHAPE.causal is None:
        return query * 0 + keys, keys
    else:
        return gl.minimum(query + shift + 1, keys), gl.maximum(gl.minimum(first + shift + 1, keys), 0)


@gluon.jit
def make_notes(SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Beside each slot of the held tiles, the producer notes which tile it is."""
    return gl.allocate_shared_memory(gl.int32, [SLOTS, _FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _write_note(note: gl.shared_memory_descriptor, numbers: gl.tuple) -> None:
    field = gl.arange(0, _FIELDS, gl.BlockedLayout([_FIELDS], [32], [1], [0]))
    entries = field * 0
    for place in gl.static_range(len(numbers)):
        entries = gl.where(field == place, numbers[place], entries)
    note.store(entries)
    sync_warps()


@gluon.jit
def read_note(note: gl.shared_memory_descriptor) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.BlockedLayout([_FIELDS], [32], [4], [0])
    field, entries, numbers = gl.arange(0, _FIELDS, LAYOUT), note.load(LAYOUT), ()
    for place in gl.static_range(_FIELDS):
        numbers += (gl.sum(gl.where(field == place, entries, 0), 0),)  # type: ignore[assignment]
    return numbers


@gluon.jit
def is_before(limits: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Whether each column of a product is below its line's limit.

    A thread's columns differ from constants only in the bits 6. Comparing the constants spares a register for each.
    """
    column = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return (column & ~6) < limits[:, None] - (column & 6)


@gluon.jit
def as_operand(x: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """As the left operand of a product with so many columns. Nothing moves."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, product_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def pack(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round neighbours into one word. A loop would carry two halves apart, and shuffle them at both its ends."""
    low, high = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(words.shape[0], 2 * words.shape[1])
    return as_operand(halves.to(DTYPE, bitcast=True), DTYPE, COLUMNS)
