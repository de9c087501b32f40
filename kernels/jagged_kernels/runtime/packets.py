"""Walk a token's features in packets: runs of up to 16 bytes that one thread moves at once.

A kernel numbers its work as one flat range of packets, so no lane idles whatever the feature width.
`plan_walk` is the host's half, and the `triton.jit` functions are the device's.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning

PACKET_BYTES = 16

# The low four bits of a tensor's leading strides, or-ed together, and its feature strides.
# Whole leading strides would change with every batch, and defeat the caching of plans.
Operand = tuple[int, tuple[int, ...]]


class Walk(NamedTuple):
    """How to visit the features of several operands together."""

    vector: int  # elements in a packet
    width: int  # packets in a token
    sizes: tuple[int, ...]  # merged feature axes; the last counts packets
    strides: tuple[tuple[int, ...], ...]  # for each operand, in elements
    lanes: tuple[int, ...]  # for each operand, the elements it holds of a packet: 1 where it broadcasts


@functools.lru_cache(maxsize=4096)
def plan_walk(features: tuple[int, ...], itemsize: int, *operands: Operand) -> Walk:
    """Merge feature axes where every operand allows it, and find the widest packet."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(features):
        steps = [strides[axis] for _, strides in operands]
        if axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size != 1:
            axes.append((size, steps))
    inner_size, inner_steps = axes.pop() if axes else (1, [1] * len(operands))

    vector = math.gcd(PACKET_BYTES // itemsize, inner_size)
    for index, (leading_bits, _) in enumerate(operands):
        if inner_steps[index] == 1:
            vector = math.gcd(vector, leading_bits, *(steps[index] for _, steps in axes))
        elif inner_steps[index] != 0:
            vector = 1
    axes.append((inner_size // vector, [step * vector for step in inner_steps]))

    sizes, steps_by_axis = zip(*axes, strict=True)
    lanes = tuple(vector if step else 1 for step in inner_steps)
    return Walk(vector, math.prod(sizes), sizes, tuple(zip(*steps_by_axis, strict=True)), lanes)


def common_vector(itemsize: int, *counts: int) -> int:
    """The most elements per packet that divide all these widths and strides."""
    return math.gcd(PACKET_BYTES // itemsize, *counts)


def packet_vector(itemsize: int, features: int, *strides: int) -> int:
    """As `common_vector`; or all the features, for kernels on `load_packets`, if they are a few and odd."""
    vector = common_vector(itemsize, features, *strides)
    is_odd = vector * itemsize < 8 and features & (features - 1) and features <= tuning.active.whole_token_lanes
    return features if is_odd else vector


def reach_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """As `launch.extent_of`, for a plan to keep."""
    last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size])
    return max(math.prod(shape), last, *shape, *strides)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """View complex128, which no integer can hold, as pairs of 8-byte words."""
    return torch.view_as_real(tensor) if tensor.dtype is torch.complex128 else tensor


def as_matrix(tensor: torch.Tensor, leading: tuple[int, ...]) -> torch.Tensor:
    """Reshape to `[*leading, width]` words with unit stride along the width; copies if the strides demand it."""
    if tensor.shape[:-1] != leading or tensor.dtype is torch.complex128:
        tensor = as_words(tensor).reshape(*leading, -1 if tensor.numel() else 0)
    return tensor if tensor.stride()[-1] == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


@triton.jit
def in_range(index: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`0 <= index < limit`, by one unsigned comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 or limit.dtype == tl.int64 else tl.uint32
    return index.to(UNSIGNED) < limit.to(UNSIGNED)


@triton.jit
def any_of(conditions: tl.tensor) -> tl.tensor:
    return tl.max(conditions.to(tl.int32)) > 0


@triton.jit
def divmod_block(first: tl.tensor, divisor: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Quotients and remainders of `first + arange(BLOCK)`, for one true division per program.

    Within a block the quotient grows by less than BLOCK, so the growth fits a 32-bit multiplication
    by the reciprocal. A divisor above BLOCK is crossed at most once, and is treated as BLOCK.
    """
    base = first // divisor
    rest = first - base * divisor
    period = tl.minimum(divisor, BLOCK)
    phase = tl.maximum(period - (divisor - rest), 0).to(tl.uint32)
    reciprocal = tl.full((), 1 << 31, tl.uint32) // period.to(tl.uint32) + 1
    lane = tl.arange(0, BLOCK)
    growth = tl.umulhi((phase + lane.to(tl.uint32)) * 2, reciprocal).to(first.dtype)
    return base + growth, rest + lane - growth * divisor


@triton.jit
def split_packets(first: tl.tensor, width: tl.tensor, SCALAR: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The token, and the packet within it, of each of BLOCK packets. SCALAR promises a width of 1."""
    if SCALAR:
        token = first + tl.arange(0, BLOCK)
        packet = tl.full((BLOCK,), 0, first.dtype)
    else:
        token, packet = divmod_block(first, width, BLOCK)
    return token, packet


@triton.jit
def feature_offset(packet: tl.tensor, sizes: tl.tuple, strides: tl.tuple, RANK: tl.constexpr) -> tl.tensor:
    """The distance, in elements, from a token's start to one of its packets."""
    offset = packet * 0
    for axis in tl.static_range(RANK - 1, 0, -1):
        outer = packet // sizes[axis]
        offset += (packet - outer * sizes[axis]) * strides[axis]
        packet = outer
    return offset + packet * strides[0]


@triton.jit
def load_block(
    ptr: tl.tensor, first: tl.tensor, count: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """BLOCK packets of a contiguous array of `count`. Whole blocks go unmasked, which vectorises them."""
    packet = first + tl.arange(0, BLOCK)
    if _padded(VECTOR) == VECTOR and first + BLOCK <= count:
        data = tl.load(packet_lanes(ptr, packet * VECTOR, VECTOR))
    else:
        data = load_packets(ptr, packet * VECTOR, packet < count, ptr.dtype.element_ty, VECTOR)
    return data


@triton.jit
def store_block(
    ptr: tl.tensor, first: tl.tensor, count: tl.tensor, data: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The counterpart of `load_block`."""
    packet = first + tl.arange(0, BLOCK)
    if _padded(VECTOR) == VECTOR and first + BLOCK <= count:
        tl.store(packet_lanes(ptr, packet * VECTOR, VECTOR), data)
    else:
        store_packets(ptr, packet * VECTOR, packet < count, data, VECTOR)


@triton.jit
def packet_lanes(ptr: tl.tensor, offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Pointers to the packets at `offset`, along a new last axis."""
    # The rounding changes nothing; it proves to the compiler that one wide access is aligned.
    return ptr + tl.expand_dims(offset // LANES * LANES, -1) + tl.arange(0, LANES)


@triton.constexpr_function
def _padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


@triton.jit
def _flat_pointers(ptr: tl.tensor, offset: tl.tensor, mask: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Triton distributes threads along the axes that it can prove contiguous, and then along the first ones.

    That would scatter a warp over the rows of a tile. Along one flat axis, neighbouring threads take neighbouring
    packets, and reshaping the data back costs nothing. If LANES is no power of two, no wide access is aligned. The
    lanes then come first, which still gives a thread a whole packet for one address.
    """
    offset, mask = offset.reshape(offset.numel), mask.reshape(offset.numel)
    if _padded(LANES) == LANES:
        return packet_lanes(ptr, offset, LANES), mask[:, None]
    else:
        lane = tl.arange(0, _padded(LANES))[:, None]
        pointers = (ptr + offset)[None, :] + lane
        return pointers.reshape(pointers.numel), (mask[None, :] & (lane < LANES)).reshape(pointers.numel)


@triton.jit
def load_packets(
    ptr: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    FRESH: tl.constexpr = False,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """A tile of packets, with a new last axis, and 0 where masked. An operand that is None reads as one 0.

    FRESH bypasses L1, which does not see what other multiprocessors store during the launch. What is read ONCE
    makes room in the cache at its own expense, so that fewer modified lines are written back meanwhile.
    """
    if ptr is None:
        return tl.full((), 0, DTYPE)
    else:
        offset, mask = tl.broadcast(offset, mask)
        source, real = _flat_pointers(ptr, offset, mask, LANES)
        EVICTION: tl.constexpr = "evict_first" if ONCE and not FRESH else ""
        data = tl.load(source, mask=real, other=0, cache_modifier=".cg" if FRESH else "", eviction_policy=EVICTION)
        if _padded(LANES) != LANES:
            data = data.reshape(_padded(LANES), offset.numel).permute(1, 0)
        return data.reshape((tl.expand_dims(offset, -1) + tl.arange(0, _padded(LANES))).shape).to(DTYPE)


@triton.jit
def store_packets(ptr: tl.tensor, offset: tl.tensor, mask: tl.tensor, data: tl.tensor, LANES: tl.constexpr) -> None:
    """The counterpart of `load_packets`."""
    offset, mask = tl.broadcast(offset, mask)
    target, real = _flat_pointers(ptr, offset, mask, LANES)
    data = tl.broadcast(data, tl.expand_dims(offset, -1) + tl.arange(0, _padded(LANES)))[0]
    data = data.reshape(offset.numel, _padded(LANES))
    if _padded(LANES) != LANES:
        data = data.permute(1, 0).reshape(target.shape)
    tl.store(target, data, mask=real)
