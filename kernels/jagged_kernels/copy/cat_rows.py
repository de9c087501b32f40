"""Join row i of several ragged inputs into one row, and split such rows again."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix, as_words, common_vector, in_range, packet_lanes, split_packets
from jagged_kernels.runtime.row_search import token_rows

MOST_SLOTS = 4


@kernel("parts_ptr", "joined_ptr")
@triton.jit
def _cat_rows_kernel(
    offsets_ptr: tl.tuple,
    inverses_ptr: tl.tuple,
    others_ptr: tl.tensor,
    parts_ptr: tl.tuple,
    joined_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    totals: tl.tuple,
    joined_total: tl.tensor,
    strides: tl.tuple,
    joined_stride: tl.tensor,
    SPLIT: tl.constexpr,
    SCALAR: tl.constexpr,
    SEARCH: tl.constexpr,
    SLOTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy `count` parts `[T_k, D]` into `joined [sum T_k, D]`, or back if SPLIT; `width` is in packets.

    A token moves up by the tokens that the other parts put before it: through its own row for earlier
    parts, and up to that row for later ones. `others [B]` holds that count for parts outside this launch.
    A program owns the same BLOCK packets of every part, so that a row's halves are written close in time.
    """
    first = tl.program_id(0).to(width.dtype) * BLOCK
    token, packet = split_packets(first, width, SCALAR, BLOCK)
    first_token, last_token = first // width, (first + BLOCK - 1) // width
    EAGER: tl.constexpr = not SPLIT and not SEARCH  # a search needs the registers
    loaded: tl.tuple = ()
    for slot in tl.static_range(SLOTS if EAGER else 0):
        source = packet_lanes(parts_ptr[slot], token * strides[slot] + packet * VECTOR, VECTOR)
        loaded += (tl.load(source, mask=(token < totals[slot])[:, None]),)
    for slot in tl.static_range(SLOTS):
        if first < totals[slot] * width:
            inside = token < totals[slot]
            part = packet_lanes(parts_ptr[slot], token * strides[slot] + packet * VECTOR, VECTOR)
            if EAGER:
                data = loaded[slot]
            elif not SPLIT:
                data = tl.load(part, mask=inside[:, None])
            row = token_rows(
                inverses_ptr[slot], offsets_ptr[slot], token, first_token, last_token, totals[slot], rows, SEARCH
            )
            row = tl.minimum(row.to(tl.uint32), (rows - 1).to(tl.uint32)).to(tl.int32)
            moved = token
            if others_ptr is not None:
                moved += tl.load(others_ptr + row).to(width.dtype)
            for other in tl.static_range(SLOTS):
                if other != slot:
                    if other < count:
                        moved += tl.load(offsets_ptr[other] + (1 if other < slot else 0) + row).to(width.dtype)
            lands = (inside & in_range(moved, joined_total))[:, None]
            joined = packet_lanes(joined_ptr, moved * joined_stride + packet * VECTOR, VECTOR)
            if SPLIT:
                tl.store(part, tl.load(joined, mask=lands, other=0), mask=inside[:, None])
            else:
                tl.store(joined, data, mask=lands)


def cat_rows_fwd(
    parts: Sequence[torch.Tensor], offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Values whose row i is row i of every part `[T_k, *F]` in turn. Offsets share a dtype. Bit-exact."""
    _, *features = parts[0].shape
    joined = parts[0].new_empty(sum([inverse.numel() for inverse in inverses]), *features)
    _move(parts, joined, offsets, inverses, split=False)
    return joined


def cat_rows_bwd(
    joined: torch.Tensor, offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The parts that `cat_rows_fwd` would join into `joined`."""
    parts = [joined.new_empty((inverse.size(0), *joined.shape[1:])) for inverse in inverses]
    _move(parts, joined, offsets, inverses, split=True)
    return parts


def _move(
    parts: Sequence[torch.Tensor],
    joined: torch.Tensor,
    offsets: Sequence[torch.Tensor],
    inverses: Sequence[torch.Tensor],
    split: bool,
) -> None:
    rows, settings, count = offsets[0].numel() - 1, tuning.active, joined.numel()
    if not (count and rows):
        return
    if joined.dtype is torch.complex128:
        return _move(list(map(as_words, parts)), as_words(joined), offsets, inverses, split)
    features, extent = count // joined.shape[0], count | rows
    tensors, forms = [], []
    for tensor in (*parts, joined):
        total, stride = tensor.shape[0], features
        if not tensor.is_contiguous():
            tensor = as_matrix(tensor, (total,))
            stride, extent = tensor.stride(0), extent | extent_of(tensor)
        tensors.append(tensor)
        forms.append((total, stride))
    running = torch.stack(list(offsets)).cumsum(0) if len(parts) > MOST_SLOTS else None

    for group, pick, programs, numbers, constants in _plan(tuple(forms), rows, features, joined.itemsize, settings):
        others = None
        if running is not None:
            others = (running[-1] - running[group[-1]])[:-1] + (running[group[0] - 1, 1:] if group[0] else 0)
        pointers = pick(offsets), pick(inverses), others, pick(tensors), tensors[-1]
        _cat_rows_kernel.launch(programs, pointers, numbers, (split, *constants), settings.tile_warps, extent)


@functools.lru_cache(maxsize=256)
def _plan(
    forms: tuple[tuple[int, int], ...], rows: int, features: int, itemsize: int, settings: tuning.Tuning
) -> list[tuple[Any, ...]]:
    """For each launch: its parts, a getter of their slots, and its program count, integers and constants.

    `forms` holds the token count and stride of each part, then of the joined values.
    """
    (*totals, joined_total), (*strides, joined_stride) = zip(*forms, strict=True)
    vector = common_vector(itemsize, features, joined_stride, *strides)
    width, block = features // vector, settings.paired_packets(vector * itemsize)
    slots = 2 if len(totals) <= 2 else MOST_SLOTS
    constants = width == 1, features * itemsize <= settings.search_token_bytes, slots, vector, block
    launches = []
    for begin in range(0, len(totals), slots):
        group = range(begin, min(begin + slots, len(totals)))
        spare = slots - len(group)
        pick = operator.itemgetter(*group, *[begin] * spare)
        counts = (*[totals[part] for part in group], *[0] * spare)
        if any(counts):
            numbers = len(group), rows, width, counts, joined_total, pick(strides), joined_stride
            launches.append((group, pick, tuning.ceil_div(max(counts) * width, block), numbers, constants))
    return launches
