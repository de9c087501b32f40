"""Group normalisation over each row, which with a group for each channel is instance normalisation.

A program owns a few whole groups of one block of a row (`segmented/blocks.py`), and reads it again from the cache for
each pass. If some rows have several blocks, a first launch leaves each of those blocks' sums for the second to add.
Sums are in float32 or wider, and in a fixed order. An empty row has a mean and a variance of 0.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.runtime.launch import CannotRun, extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix, common_vector
from jagged_kernels.segmented.blocks import count_slots, find_blocks, slot_of

_WIDEST_GROUP = 1 << 14  # channels, which one program must hold


class GroupTile(NamedTuple):
    tokens: int
    groups: int
    lanes: int  # `members`, rounded up to a power of two
    members: int  # channels in a group
    channels: int
    vector: int  # divides every stride
    warps: int


class _Place(NamedTuple):
    """What a program owns. The last four have an entry for each channel."""

    slot: tl.tensor
    row: tl.tensor
    start: tl.tensor  # of the row
    length: tl.tensor
    begin: tl.tensor  # of the block
    count: tl.tensor
    channel: tl.tensor
    owned: tl.tensor
    group: tl.tensor
    leads: tl.tensor  # whether it is the first of its group


@triton.jit
def _find_place(offsets_ptr: tl.tensor, shape: tl.tuple, LONG: tl.constexpr, TILE: tl.constexpr) -> _Place:
    total, rows, size = shape
    TILES: tl.constexpr = (TILE.channels // TILE.members + TILE.groups - 1) // TILE.groups
    slot, first_group = tl.program_id(0).to(total.dtype) // TILES, tl.program_id(0) % TILES * TILE.groups
    row, start, length, first, count = find_blocks(offsets_ptr, slot, rows, total, size, LONG)
    lane = tl.arange(0, TILE.groups * TILE.lanes)
    group, member = first_group + lane // TILE.lanes, lane % TILE.lanes
    if TILE.lanes == TILE.members:
        channel = first_group * TILE.members + lane
        owned = channel < TILE.channels
    else:
        channel = group * TILE.members + member
        owned = (channel < TILE.channels) & (member < TILE.members)
    group = tl.minimum(group, TILE.channels // TILE.members - 1)
    return _Place(slot, row, start, length, start + first, count, channel, owned, group, owned & (member == 0))


@triton.jit
def _entries(stride: tl.tensor, place: _Place, done: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The tile that follows the first `done` tokens of the block, and its mask."""
    step = done + tl.arange(0, TILE.tokens)[:, None]
    entry = (place.begin + step) * (stride // TILE.vector) * TILE.vector + place.channel[None, :]
    return entry, (step < place.count) & place.owned[None, :]


@triton.jit
def _load(
    ptr: tl.tensor, stride: tl.tensor, place: _Place, done: tl.tensor, COMPUTE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    entry, real = _entries(stride, place, done, TILE)
    return tl.load(ptr + entry, mask=real, other=0).to(COMPUTE)


@triton.jit
def _per_channel(ptr: tl.tensor, place: _Place, ABSENT: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    return ABSENT if ptr is None else tl.load(ptr + place.channel, mask=place.owned, other=0).to(COMPUTE)


@triton.jit
def _group_means(sums: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From each channel's sum over `count` tokens to its group's mean."""
    sums = sums.reshape(TILE.groups, TILE.lanes)
    sums = tl.broadcast_to(tl.sum(sums, 1, keep_dims=True), sums.shape).reshape(sums.numel)
    return sums / (tl.maximum(count, 1).to(sums.dtype) * TILE.members)


@triton.jit
def _block_moments(
    values_ptr: tl.tensor, stride: tl.tensor, place: _Place, COMPUTE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Two passes, since the mean of squares less the square of the mean cancels."""
    sums = tl.full((TILE.tokens, TILE.groups * TILE.lanes), 0, COMPUTE)
    for done in range(0, place.count, TILE.tokens):
        sums += _load(values_ptr, stride, place, done, COMPUTE, TILE)
    mean, squares = _group_means(tl.sum(sums, 0), place.count, TILE), tl.zeros_like(sums)
    for done in range(0, place.count, TILE.tokens):
        deviation = _load(values_ptr, stride, place, done, COMPUTE, TILE) - mean[None, :]
        squares += tl.where(_entries(stride, place, done, TILE)[1], deviation * deviation, 0)
    return mean, _group_means(tl.sum(squares, 0), place.count, TILE)


@triton.jit
def _load_partials(
    partials_ptr: tl.tensor, place: _Place, done: tl.tensor, shape: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """Both entries of `partials [slots, 2, C]` for the row's blocks after the first `done`, and their token counts."""
    _, rows, size = shape
    block = done + tl.arange(0, TILE.tokens)[:, None]
    count = tl.minimum(tl.maximum(place.length - block * size, 0), size)
    source = partials_ptr + slot_of(place.row, place.start, block, rows, size) * (2 * TILE.channels) + place.channel
    real = (count > 0) & place.owned[None, :]
    return tl.load(source, mask=real, other=0), tl.load(source + TILE.channels, mask=real, other=0), count


@triton.jit
def _store_partials(partials_ptr: tl.tensor, place: _Place, pair: tl.tuple, TILE: tl.constexpr) -> None:
    target = partials_ptr + place.slot * (2 * TILE.channels) + place.channel
    tl.store(target, pair[0], mask=place.owned)
    tl.store(target + TILE.channels, pair[1], mask=place.owned)


@triton.jit
def _row_moments(partials_ptr: tl.tensor, place: _Place, shape: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    mean = tl.full((TILE.groups * TILE.lanes,), 0, partials_ptr.dtype.element_ty)
    variance, blocks = mean, tl.cdiv(place.length, shape[2])
    for done in range(0, blocks, TILE.tokens):
        means, _variances, count = _load_partials(partials_ptr, place, done, shape, TILE)
        mean += tl.sum(means * count, 0)
    mean /= place.length
    for done in range(0, blocks, TILE.tokens):
        means, variances, count = _load_partials(partials_ptr, place, done, shape, TILE)
        variance += tl.sum((variances + (means - mean) * (means - mean)) * count, 0)
    return mean, variance / place.length


@kernel()
@triton.jit
def _group_norm_fwd_kernel(
    values_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    stride: tl.tensor,
    eps: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`values [T, C]` to `out [T, C]` and `moments [B, G, 2]`. Without `out`, only to the long rows' `partials`."""
    COMPUTE: tl.constexpr = moments_ptr.dtype.element_ty
    place = _find_place(offsets_ptr, shape, partials_ptr is not None, TILE)
    if out_ptr is None:
        if (place.length > shape[2]) & (place.count > 0):
            _store_partials(partials_ptr, place, _block_moments(values_ptr, stride, place, COMPUTE, TILE), TILE)
    elif (place.count > 0) | (place.slot < shape[1]):
        if partials_ptr is not None and place.length > shape[2]:
            mean, variance = _row_moments(partials_ptr, place, shape, TILE)
        else:
            mean, variance = _block_moments(values_ptr, stride, place, COMPUTE, TILE)
        target = moments_ptr + (place.row * (TILE.channels // TILE.members) + place.group) * 2
        tl.store(target, mean, mask=place.leads & (place.slot < shape[1]))
        tl.store(target + 1, variance, mask=place.leads & (place.slot < shape[1]))
        scale = _per_channel(weight_ptr, place, 1, COMPUTE) / tl.sqrt(variance + eps.to(COMPUTE))
        bias = _per_channel(bias_ptr, place, 0, COMPUTE)
        for done in range(0, place.count, TILE.tokens):
            entry, real = _entries(TILE.channels, place, done, TILE)
            deviation = _load(values_ptr, stride, place, done, COMPUTE, TILE) - mean
            tl.store(out_ptr + entry, deviation * scale + bias, mask=real)


@kernel()
@triton.jit
def _group_norm_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    eps: tl.tensor,
    LONG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`grad [T, C]` to `out [T, C]`, and each block's part of the weight's and the bias's gradients to `partials`.

    Without `out`, only the parts of the long rows, which the launch with it then reads.
    """
    COMPUTE: tl.constexpr = moments_ptr.dtype.element_ty
    place = _find_place(offsets_ptr, shape, LONG, TILE)
    source = moments_ptr + (place.row * (TILE.channels // TILE.members) + place.group) * 2
    mean, scale = tl.load(source), 1 / tl.sqrt(tl.load(source + 1) + eps.to(COMPUTE))
    weighted, plain = tl.zeros_like(mean), tl.zeros_like(mean)
    is_long = place.length > shape[2]
    if not LONG or is_long == (out_ptr is None):
        products = tl.full((TILE.tokens, TILE.groups * TILE.lanes), 0, COMPUTE)
        grads = products
        for done in range(0, place.count, TILE.tokens):
            grad = _load(grad_ptr, strides[0], place, done, COMPUTE, TILE)
            products += grad * ((_load(values_ptr, strides[1], place, done, COMPUTE, TILE) - mean) * scale)
            grads += grad
        weighted, plain = tl.sum(products, 0), tl.sum(grads, 0)
        _store_partials(partials_ptr, place, (weighted, plain), TILE)
    if out_ptr is not None and place.count > 0:
        if LONG and is_long:
            for done in range(0, tl.cdiv(place.length, shape[2]), TILE.tokens):
                parts = _load_partials(partials_ptr, place, done, shape, TILE)
                weighted += tl.sum(parts[0], 0)
                plain += tl.sum(parts[1], 0)
        weight = _per_channel(weight_ptr, place, 1, COMPUTE)
        slope = _group_means(weighted * weight, place.length, TILE) * scale
        shift = _group_means(plain * weight, place.length, TILE)
        for done in range(0, place.count, TILE.tokens):
            entry, real = _entries(TILE.channels, place, done, TILE)
            found = _load(grad_ptr, strides[0], place, done, COMPUTE, TILE) * weight - shift
            found -= (_load(values_ptr, strides[1], place, done, COMPUTE, TILE) - mean) * slope
            tl.store(out_ptr + entry, found * scale, mask=real)


@functools.lru_cache(maxsize=256)
def _tile(channels: int, groups: int, itemsize: int, vector: int, most_tokens: int) -> GroupTile:
    """At least 128 bytes of a token, where it has them, and two packets for each thread."""
    members = channels // groups
    if members > _WIDEST_GROUP:
        raise CannotRun(f"group_norm has no kernel for groups of more than {_WIDEST_GROUP} channels")
    lanes = power_of_two(members, _WIDEST_GROUP)
    together = power_of_two(groups, max(128 // (lanes * itemsize), 1))
    tokens = min(max(2048 // (together * lanes), 1), most_tokens)
    warps = min(max(tokens * together * lanes // 512, 1), 16)
    return GroupTile(tokens, together, lanes, members, channels, vector, warps)


def _plan(values: torch.Tensor, rows: int, groups: int, max_len: int, stride: int) -> tuple:
    """The slots, programs, `shape` and tile. Each block reads all its row's partials, so long rows get long blocks."""
    (total, channels), settings = values.shape, tuning.active
    size = max(4 * settings.min_segment_chunk, 2 * math.isqrt(max_len))
    vector = common_vector(values.itemsize, channels, values.stride(0), stride)
    most_tokens = min(32 if total < 256 * rows else 256, settings.max_segment_tile_tokens)
    tile, slots = _tile(channels, groups, values.itemsize, vector, most_tokens), count_slots(rows, total, max_len, size)
    return slots, slots * ceil_div(groups, tile.groups), (total, rows, size), tile


def group_norm_fwd(
    values: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    groups: int,
    eps: float,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """Normalise `values [T, C]`, as `dtype`. Also the mean and the variance of each row's groups, `[B, G, 2]`."""
    rows, out = offsets.numel() - 1, values.new_empty(values.shape, dtype=dtype)
    moments = values.new_empty(rows, groups, 2, dtype=torch.promote_types(values.dtype, torch.float32))
    if not (rows and out.numel()):
        return [out, moments.zero_()]
    values = as_matrix(values, values.shape[:1])
    slots, programs, shape, tile = _plan(values, rows, groups, max_len, 0)
    partials = moments.new_empty(slots, 2, tile.channels) if slots > rows else None
    weight, bias = (None if operand is None else operand.contiguous() for operand in (weight, bias))
    numbers, extent = (shape, values.stride(0), float(eps)), extent_of(values) | 2 * slots * tile.channels
    for target in (out,) if partials is None else (None, out):
        pointers = values, weight, bias, target, partials, moments, offsets
        _group_norm_fwd_kernel.launch(programs, pointers, numbers, (tile,), tile.warps, extent)
    return [out, moments]


def group_norm_bwd(
    grad: torch.Tensor,
    values: torch.Tensor,
    weight: torch.Tensor | None,
    moments: torch.Tensor,
    offsets: torch.Tensor,
    max_len: int,
    eps: float,
) -> list[torch.Tensor]:
    """The values' gradient; and the weight's and the bias's as `[2, C]`, in the dtype of the moments."""
    (rows, groups, _), out = moments.shape, values.new_empty(values.shape)
    if not (rows and out.numel()):
        return [out, moments.new_zeros(2, values.size(1))]
    grad, values = as_matrix(grad, values.shape[:1]), as_matrix(values, values.shape[:1])
    slots, programs, shape, tile = _plan(values, rows, groups, max_len, grad.stride(0))
    partials, weight = moments.new_empty(slots, 2, tile.channels), None if weight is None else weight.contiguous()
    numbers, extent = (shape, (grad.stride(0), values.stride(0)), float(eps)), extent_of(grad, values, partials)
    for target in (out,) if slots == rows else (None, out):
        pointers = grad, values, weight, moments, target, partials, offsets
        _group_norm_bwd_kernel.launch(programs, pointers, numbers, (slots > rows, tile), tile.warps, extent)
    return [out, partials.sum(0)]
