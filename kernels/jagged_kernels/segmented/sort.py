"""A stable sort of each row, for each feature: a bitonic network in registers, then merges for the rows that need them.

Both sort integer keys, with a value's position to break ties. A row of one block is done after the first launch. The
blocks of a longer one are merged in pairs, a launch for each doubling, and each launch passes over the finished rows.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo, inverse_key
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import in_range
from jagged_kernels.runtime.row_search import inverse_offsets_fwd, row_bounds
from jagged_kernels.segmented.blocks import count_slots, find_blocks

_INFINITIES = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000, torch.float64: 0x7FF << 52}
_MOST_THREADS = 512
_MOST_SELECTED = 16  # selecting more would cost as much as sorting them all


class Network(NamedTuple):
    """A program sorts `groups * lanes` sequences, each one feature of one block, of `spread * depth` keys."""

    depth: int
    groups: int
    lanes: int  # neighbouring features, which share what they read in the cache
    spread: int  # threads that share a sequence
    ranks: int  # that it gives. If those are fewer than the keys, it selects them one at a time


class Order(NamedTuple):
    infinity: int  # its bits, or 0 for integers
    unsigned: bool
    descending: bool


@triton.constexpr_function
def _log2(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def _highest(like: tl.tensor) -> tl.tensor:
    return tl.full((), (1 << (like.dtype.primitive_bitwidth - 1)) - 1, like.dtype)


@triton.jit
def _keys(bits: tl.tensor, real: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Integers in the wanted order, and the highest where not `real`. As in torch, -0 is 0 and NaN is the largest."""
    highest = _highest(bits)
    if ORDER.infinity:
        magnitude = bits & highest
        bits = tl.where(magnitude > ORDER.infinity, highest, tl.where(bits < 0, -magnitude, magnitude))
    elif ORDER.unsigned:
        bits ^= ~highest
    return tl.where(real, ~bits if ORDER.descending else bits, highest)


@triton.jit
def _partner(pairs: tl.tensor) -> tl.tensor:
    """Swap the two entries along axis 1. The sum wraps, and the compiler cancels it."""
    return tl.sum(pairs, 1, keep_dims=True).to(pairs.dtype) - pairs


@triton.jit
def _exchange(words: tl.tuple, BIT: tl.constexpr) -> tl.tuple:
    """Of each two entries whose indices differ in this bit, put the lesser first. An entry has one word or two."""
    SIZE: tl.constexpr = words[0].numel
    is_second = (tl.arange(0, 2) == 1)[None, :, None]
    high = words[0].reshape(SIZE >> (BIT + 1), 2, 1 << BIT)
    other = _partner(high)
    if len(words) == 1 and high.dtype == tl.int64:  # which has no instruction for a maximum
        return (tl.where((high > other) != is_second, other, high).reshape(SIZE),)
    elif len(words) == 1:
        return (tl.where(is_second, tl.maximum(high, other), tl.minimum(high, other)).reshape(SIZE),)
    else:
        low = words[1].reshape(high.shape)
        other_low = _partner(low)
        swaps = ((high > other) | ((high == other) & (low > other_low))) != is_second
        return tl.where(swaps, other, high).reshape(SIZE), tl.where(swaps, other_low, low).reshape(SIZE)


@triton.constexpr_function
def _index_bit(rank_bit: int, network: Network) -> int:
    """Triton keeps the top bits of an index in registers. Most steps use a rank's low bits, so those go there."""
    depth, groups, lanes, spread, _ = (size.bit_length() - 1 for size in network)
    return groups + lanes + spread + rank_bit if rank_bit < depth else rank_bit - depth


@triton.jit
def _sort_network(words: tl.tuple, NETWORK: tl.constexpr) -> tl.tuple:
    """Sort flattened `[depth, groups, lanes, spread]`, whose ranks count along `spread` and then `depth`.

    A part that must come out falling has its bits inverted for that phase, so every exchange goes the same way.
    """
    PHASES: tl.constexpr = _log2(NETWORK.spread * NETWORK.depth)
    index = tl.arange(0, words[0].numel)
    inverted = index * 0
    for phase in tl.static_range(1, PHASES + 1):
        falls = -(index >> _index_bit(phase, NETWORK) & 1) if phase < PHASES else index * 0
        change, inverted = falls ^ inverted, falls
        words = (words[0] ^ change,) if len(words) == 1 else (words[0] ^ change, words[1] ^ change)
        for step in tl.static_range(phase):
            words = _exchange(words, _index_bit(phase - 1 - step, NETWORK))
    return words


@triton.jit
def _by_rank(words: tl.tensor, NETWORK: tl.constexpr) -> tl.tensor:
    """As `[groups, ranks, lanes]`, flattened."""
    words = words.reshape(NETWORK.depth, NETWORK.groups, NETWORK.lanes, NETWORK.spread)
    return words.permute(1, 3, 0, 2).reshape(words.numel)


@triton.jit
def _least(keys: tl.tensor, step: tl.tensor, count: tl.tensor, NETWORK: tl.constexpr) -> tl.tuple:
    """The first `count` ranks, as `_by_rank` would give them after a sort."""
    step = step.reshape(NETWORK.depth, NETWORK.groups, NETWORK.lanes, NETWORK.spread)
    left = keys.reshape(step.shape).to(tl.int64 if keys.dtype == tl.int64 else tl.int32)
    ranks, taken = tl.arange(0, NETWORK.ranks)[None, :, None], NETWORK.depth * NETWORK.spread
    found_steps = tl.full((NETWORK.groups, NETWORK.ranks, NETWORK.lanes), 0, tl.int32)
    found = found_steps.to(left.dtype)
    for rank in range(count):
        least = tl.min(tl.min(left, 0), 2)
        first = tl.min(tl.min(tl.where(left == least[None, :, :, None], step, taken), 0), 2)
        found = tl.where(ranks == rank, least[:, None, :], found)
        found_steps = tl.where(ranks == rank, first[:, None, :], found_steps)
        is_taken = step == first[None, :, :, None]
        left, step = tl.where(is_taken, _highest(left), left), tl.where(is_taken, taken, step)
    return found.to(keys.dtype).reshape(found.numel), found_steps.reshape(found.numel)


@triton.jit
def _store_results(
    pointers: tl.tuple, place: tl.tuple, rank: tl.tensor, position: tl.tensor, mask: tl.tensor, shape: tl.tuple
) -> None:
    """The values come from the source again, since a key has lost the sign of a zero and the bits of a NaN."""
    values_ptr, sorted_ptr, positions_ptr = pointers
    row, start, length, feature = place
    width, kept, strides = shape[2:]
    mask &= in_range(position, length)
    entry = (tl.where(kept < 0, start, row * kept) + rank) * width + feature
    tl.store(positions_ptr + entry, position, mask=mask)
    source = values_ptr + ((start + position) * strides[0] + feature * strides[1])
    tl.store(sorted_ptr + entry, tl.load(source, mask=mask), mask=mask)


@triton.jit
def _by_sequence(entries: tl.tensor) -> tl.tensor:
    """`[groups, 1, lanes]` as `[1, groups, lanes, 1]`."""
    return entries.permute(0, 2, 1)[None]


@triton.jit
def _flat(tile: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.broadcast(tile, like)[0].reshape(like.numel)


@kernel("values_ptr", "sorted_ptr", "keys_ptr")
@triton.jit
def _sort_fwd_kernel(
    values_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    places_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    ORDER: tl.constexpr,
    NETWORK: tl.constexpr,
) -> None:
    """Sort blocks of `values [T, D]`. Those of longer rows go to `keys [D, T]` and `places [D, T]`, to be merged."""
    total, rows, width, kept, strides = shape
    SIZE: tl.constexpr = NETWORK.spread * NETWORK.depth
    group = tl.program_id(0).to(total.dtype) * NETWORK.groups + tl.arange(0, NETWORK.groups)
    sequence = group[:, None, None] * NETWORK.lanes + tl.arange(0, NETWORK.lanes)[None, None, :]
    feature = sequence % width
    row, start, length, first, count = find_blocks(
        offsets_ptr, sequence // width, rows, total, SIZE, keys_ptr is not None
    )
    if tl.max(count) > 0:
        step = tl.arange(0, NETWORK.depth)[:, None, None, None] * NETWORK.spread
        step += tl.arange(0, NETWORK.spread)[None, None, None, :]
        entry = (_by_sequence(start + first) + step) * strides[0] + _by_sequence(feature) * strides[1]
        real, step = _flat(step < _by_sequence(count), entry), _flat(step, entry)
        keys = _keys(tl.load(values_ptr + _flat(entry, entry), mask=real, other=0), real, ORDER)
        BITS: tl.constexpr = keys.dtype.primitive_bitwidth
        if NETWORK.ranks < SIZE:
            keys, step = _least(keys, step, kept, NETWORK)
        elif BITS == 64:
            words = _sort_network((keys, step), NETWORK)
            keys, step = _by_rank(words[0], NETWORK), _by_rank(words[1], NETWORK)
        else:
            packed = keys.to(tl.int64 if BITS == 32 else tl.int32) << 16 | step
            packed = _by_rank(_sort_network((packed,), NETWORK)[0], NETWORK)
            keys, step = (packed >> 16).to(keys.dtype), (packed & 0xFFFF).to(tl.int32)

        ranks = tl.arange(0, NETWORK.ranks)[None, :, None]
        wanted = ranks < tl.where(kept < 0, count, tl.minimum(count, kept))
        place = _flat(row, wanted), _flat(start, wanted), _flat(length, wanted), _flat(feature, wanted)
        is_final = _flat(wanted & (length <= SIZE), wanted)
        _store_results((values_ptr, sorted_ptr, positions_ptr), place, _flat(ranks, wanted), step, is_final, shape)
        if keys_ptr is not None:
            target, goes_on = _flat(feature * total + start + first + ranks, wanted), _flat(wanted, wanted) & ~is_final
            tl.store(keys_ptr + target, keys, mask=goes_on)
            tl.store(places_ptr + target, _flat(first, wanted) + step, mask=goes_on)


@kernel("values_ptr", "sorted_ptr", "keys_ptr")
@triton.jit
def _merge_blocks_kernel(
    values_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    places_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shape: tl.tuple,
    size: tl.tensor,
    halves: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """Merge pairs of sorted blocks of `size`, a power of two, from one half of `keys` and `places` into the other.

    A program owns one feature of BLOCK tokens. Each key's new rank is its old one, plus the number of keys that
    precede it in the other block, which a binary search counts.
    """
    total, rows, width, kept, _ = shape
    program = tl.program_id(0).to(total.dtype)
    feature, token = program % width, program // width * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(inverse_ptr + token, mask=token < total, other=-1).to(total.dtype)
    start, stop = row_bounds(offsets_ptr, row, in_range(row, rows), total)
    length, position, limit = stop - start, token - start, tl.where(kept < 0, total, kept)
    rank = position & (size - 1)
    active = (length > size) & in_range(position, length) & (rank < limit)
    if tl.max(active.to(tl.int32)) > 0:
        source, target = halves[0] + feature * total, halves[1] + feature * total
        key = tl.load(keys_ptr + (source + token), mask=active)
        other = (position - rank) ^ size
        count = tl.where(active, tl.minimum(tl.minimum(length - other, size), limit), 0)
        is_later, others_ptr = other < position, keys_ptr + (source + start + other - 1)
        before, reach = rank * 0, size
        while reach > 0:
            if reach <= limit:
                exists = before + reach <= count
                probe = tl.load(others_ptr + (before + reach), mask=exists)
                before += tl.where(exists & ((probe < key) | (is_later & (probe == key))), reach, 0)
            reach //= 2
        rank += before
        active &= rank < limit
        place, is_final = tl.load(places_ptr + (source + token), mask=active), length - size <= size
        pointers = values_ptr, sorted_ptr, positions_ptr
        _store_results(pointers, (row, start, length, feature), rank, place, active & is_final, shape)
        target += start + (position & -(2 * size)) + rank
        tl.store(keys_ptr + target, key, mask=active & ~is_final)
        tl.store(places_ptr + target, place, mask=active & ~is_final)


@functools.lru_cache(maxsize=256)
def _network(mean: int, max_len: int, width: int, kept: int | None, settings: tuning.Tuning) -> Network:
    """One block for each row, unless the typical row would leave most of it empty."""
    least, most = settings.sort_blocks
    if kept is not None and kept <= _MOST_SELECTED and width > 2:  # merging a few is cheap, and more lanes fit
        most = min(most, 1024)
    size = power_of_two(max_len, most)
    size = max(size if size <= 4 * mean else power_of_two(2 * mean, size), least)
    spread = size // (depth := min(size, settings.sort_depth))
    lanes, selected = min(1 << width.bit_length() - 1, 8, _MOST_THREADS // spread), min(size // 8, _MOST_SELECTED)
    ranks = size if kept is None or kept > selected else selected
    return Network(depth, max(128 // (spread * lanes), 1), lanes, spread, ranks)


def sort_fwd(
    values: torch.Tensor, offsets: torch.Tensor, descending: bool, kept: int | None, max_len: int, memo: Memo
) -> list[torch.Tensor]:
    """Each row of `values [T, *F]` in order, and the int64 position that each value came from. Deterministic.

    With `kept`, only so many of each row, as `[B, kept, *F]`; what a shorter row lacks is unspecified.
    """
    (total, *features), rows = values.shape, offsets.numel() - 1
    shape = (total, *features) if kept is None else (rows, kept, *features)
    results = [values.new_empty(shape), values.new_empty(shape, dtype=torch.int64)]
    if not (rows and total and results[0].numel()):
        return results
    if len(features) > 1:
        values = values.flatten(1)
    width, strides = (values.size(1), values.stride()) if features else (1, (values.stride(0), 0))
    network = _network(total // rows, max_len, width, kept, tuning.active)
    size = network.spread * network.depth
    sequences = count_slots(rows, total, max_len, size) * width
    order = Order(_INFINITIES.get(values.dtype, 0), values.dtype is torch.uint8, descending)
    numbers = total, rows, width, -1 if kept is None else kept, strides
    extent = extent_of(values) | 2 * total * width | results[0].numel() | sequences
    keys = places = None
    if max_len > size:
        keys = values.new_empty((1 + (max_len > 2 * size)) * total * width)
        places = torch.empty_like(keys, dtype=torch.int32 if total < 2**31 else torch.int64)
    pointers, per_program = (values, *results, keys, places), network.groups * network.lanes
    warps = per_program * network.spread // 32
    _sort_fwd_kernel.launch(
        ceil_div(sequences, per_program), (*pointers, offsets), (numbers,), (order, network), warps, extent
    )
    halves, block = (0, total * width), tuning.active.run_tile_packets
    while size < min(max_len, total):
        inverse = memo(inverse_key(total), lambda: inverse_offsets_fwd(offsets, total))
        programs = ceil_div(total, block) * width
        _merge_blocks_kernel.launch(
            programs, (*pointers, inverse, offsets), (numbers, size, halves), (block,), 2, extent
        )
        size, halves = 2 * size, halves[::-1]
    return results
