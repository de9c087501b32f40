"""Copy new keys and values to the tails of their requests in a paged cache."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Geometry
from jagged_kernels.common.serving import PageTable
from jagged_kernels.matmul.dot import extent_of_geometry
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import divmod_block, feature_offset, in_range, packet_lanes, plan_walk
from jagged_kernels.runtime.row_search import bracket_rows, find_rows


@triton.jit
def _destination(
    table_ptrs: tl.tuple, token: tl.tensor, first: tl.tensor, last: tl.tensor, shape: tl.tuple, PROBES: tl.constexpr
) -> tl.tuple:
    """The page and slot of each token from `first` to `last`, and whether it has any.

    Counting back from a request's end keeps every term below the sizes of the tensors. An index is tested in its own
    dtype, before narrowing could wrap it into range.
    """
    append_indptr_ptr, indices_ptr, indptr_ptr, last_page_len_ptr = table_ptrs
    total, requests, entries, pages, page_size, _ = shape
    low, high = bracket_rows(append_indptr_ptr, first, last, requests - 1, PROBES)
    request = find_rows(append_indptr_ptr, token, low, high)
    start, stop = tl.load(append_indptr_ptr + request), tl.load(append_indptr_ptr + 1 + request)
    first_entry, end_entry = tl.load(indptr_ptr + request), tl.load(indptr_ptr + 1 + request)
    filled = tl.load(last_page_len_ptr + request)

    later_slots = (stop - 1 - token + page_size - filled).to(total.dtype)
    later_pages = later_slots // page_size
    entry = end_entry.to(total.dtype) - 1 - later_pages
    found = in_range(start, token + 1) & (token < stop) & (stop <= total) & in_range(filled - 1, page_size)
    found &= (first_entry >= 0) & (first_entry <= entry) & in_range(end_entry, entries + 1)
    page = tl.load(indices_ptr + entry, mask=found, other=-1)
    return page.to(total.dtype), (later_pages + 1) * page_size - 1 - later_slots, in_range(page, pages)


@kernel(
    "key_ptr",
    "value_ptr",
    "k_cache_ptr",
    "v_cache_ptr",
    unaligned="append_indptr_ptr indices_ptr indptr_ptr last_page_len_ptr",
)
@triton.jit
def _append_fwd_kernel(
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    append_indptr_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    last_page_len_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    shape: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`key` and `value [T, H, D]` into caches `[N, P, H, D]`. Bit-exact.

    A program owns BLOCK consecutive packets of both. It asks for them first, and finds their slots as they arrive.
    """
    total, width = shape[0], shape[5]
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token, packet = divmod_block(first, width, BLOCK)
    key_strides, value_strides, k_strides, v_strides = strides
    key_at = token * key_strides[0] + feature_offset(packet, sizes, key_strides[1:], RANK)
    value_at = token * value_strides[0] + feature_offset(packet, sizes, value_strides[1:], RANK)
    key = tl.load(packet_lanes(key_ptr, key_at, LANES[0]), mask=(token < total)[:, None])
    value = tl.load(packet_lanes(value_ptr, value_at, LANES[1]), mask=(token < total)[:, None])

    table_ptrs = append_indptr_ptr, indices_ptr, indptr_ptr, last_page_len_ptr
    page, slot, found = _destination(table_ptrs, token, first // width, (first + BLOCK - 1) // width, shape, PROBES)
    k_at = page * k_strides[0] + slot * k_strides[1] + feature_offset(packet, sizes, k_strides[2:], RANK)
    v_at = page * v_strides[0] + slot * v_strides[1] + feature_offset(packet, sizes, v_strides[2:], RANK)
    tl.store(packet_lanes(k_cache_ptr, k_at, VECTOR), key, mask=found[:, None])
    tl.store(packet_lanes(v_cache_ptr, v_at, VECTOR), value, mask=found[:, None])


class Plan(NamedTuple):
    """What a launch takes from the sizes and strides of the data."""

    programs: int
    width: int
    numbers: tuple[Any, ...]
    constants: tuple[Any, ...]
    warps: int
    extent: int


_PROBES, _SECTOR_BYTES = 32, 32


@functools.lru_cache(maxsize=256)
def plan_append(geometries: tuple[Geometry, ...], itemsize: int, settings: tuning.Tuning) -> Plan:
    """For the keys, the values and their two caches."""
    (total, *features), strides = geometries[0][0], [strides for _, strides in geometries]
    walk = plan_walk(tuple(features), itemsize, *[((steps[0] | steps[-3]) & 15, steps[-2:]) for steps in strides])
    steps = tuple((*outer[:-2], *inner) for outer, inner in zip(strides, walk.strides, strict=True))
    block, warps = settings.packets(walk.vector * itemsize) // 2, settings.tile_warps
    if len(walk.sizes) > 1 and features[1] * itemsize % _SECTOR_BYTES:
        # Heads lie apart and end inside a sector. With more tokens to a program, fewer sectors are shared by two.
        block, warps = 4 * block, 2 * warps
    constants = len(walk.sizes), walk.lanes[:2], walk.vector, _PROBES, block
    programs, extent = tuning.ceil_div(total * walk.width, block), extent_of_geometry(*geometries)
    return Plan(programs, walk.width, (walk.sizes, steps), constants, warps, extent)


def append_fwd(
    key: torch.Tensor,
    value: torch.Tensor,
    append_indptr: torch.Tensor,
    table: PageTable,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> None:
    """Make the segments `append_indptr [B + 1]` of `key` and `value [T, H, D]` the last tokens of their requests.

    The caches are `[N, P, H, D]`; data may have any strides. A token is skipped unless the indices give it a slot.
    """
    requests, entries, shape, cache_shape = table.last_page_len.numel(), table.indices.numel(), key.shape, k_cache.shape
    if requests and key.numel() and k_cache.numel():
        sources = (shape, key.stride()), (shape, value.stride())
        caches = (cache_shape, k_cache.stride()), (cache_shape, v_cache.stride())
        plan = plan_append(sources + caches, key.itemsize, tuning.active)
        _append_fwd_kernel.launch(
            plan.programs,
            (key, value, append_indptr, *table, k_cache, v_cache),
            ((shape[0], requests, entries, cache_shape[0], cache_shape[1], plan.width), *plan.numbers),
            plan.constants,
            plan.warps,
            plan.extent | requests | entries,
        )
