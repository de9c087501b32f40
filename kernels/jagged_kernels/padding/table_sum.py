"""The gradient of a table that all rows share, from the rows in their own order.

Each group of consecutive rows makes a table of sums, and a second launch adds those. That needs no index, and
neighbouring rows meet in the cache. It suits all but very uneven lengths, which `column_sum.py` sorts.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.tuning import ceil_div
from jagged_kernels.runtime.backward_step import Backward, backward_step
from jagged_kernels.runtime.devices import can_start_early
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import PACKET_BYTES, load_packets, split_packets, store_packets
from jagged_kernels.runtime.row_search import row_bounds

_SCAN = tl.constexpr(32)  # rows whose bounds a warp holds
_BLOCK, _LONG_BLOCK, _WARPS = 64, 512, 2
_ENOUGH_PROGRAMS = 1000
_LARGEST_PREFETCHING_TABLE = 1 << 24  # `_prefetch` steps by up to 32 times this many elements, in 32 bits


@triton.jit
def _take(items: tl.tensor, ranks: tl.tensor, done: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The items of the COUNT ranks after `done`, or 0. One at a time, each is a single instruction for a warp."""
    taken = tl.full((COUNT,), 0, items.dtype)
    for place in tl.static_range(COUNT):
        taken = tl.where(tl.arange(0, COUNT) == place, tl.sum(tl.where(ranks == done + place + 1, items, 0)), taken)
    return taken


@triton.jit
def _prefetch(ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.tensor) -> None:
    """Start one of several parts of a range on its way to the cache, without registers to wait in."""
    if ptr is not None:
        CACHE_LINE: tl.constexpr = 512 // ptr.dtype.element_ty.primitive_bitwidth  # one access of the memory
        for first in range(begin + part * 64 * CACHE_LINE, end, parts * 64 * CACHE_LINE):
            address = ptr + tl.minimum(first + tl.arange(0, 64) * CACHE_LINE, end - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [address], tl.int32, False, 1)


@kernel()
@triton.jit
def _table_sum_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    values_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    lead: tl.tensor,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FLAT: tl.constexpr,
    PREFETCH: tl.constexpr,
    LEADS: tl.constexpr,
) -> None:
    """`grad [T, D]` to `sums [groups, columns, D]`, which is 0 past the columns that rows have `reached`.

    A program owns BLOCK packets of one group's table, and takes the rows that reach them BLOCK_ROWS at a time.
    Accumulates in float32 or wider; deterministic.
    """
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    total, rows, group_rows, reached, columns, width = shape
    tiles = ((columns * width + BLOCK - 1) // BLOCK).to(tl.int32)
    group, first = (tl.program_id(0) // tiles).to(total.dtype), (tl.program_id(0) % tiles).to(total.dtype) * BLOCK
    end = tl.where(first < reached * width, tl.minimum((group + 1) * group_rows, rows), 0)
    if FLAT:  # one address then serves three tensors
        strides = width * VECTOR, width * VECTOR, strides[2], strides[3]
    if PREFETCH:
        coming = (group + lead) * group_rows
        begin, _ = row_bounds(offsets_ptr, coming, coming < rows, total)
        _, finish = row_bounds(offsets_ptr, tl.minimum(coming + group_rows, rows) - 1, coming < rows, total)
        _prefetch(grad_ptr, begin * strides[0], finish * strides[0], tl.program_id(0) % tiles, tiles)
        _prefetch(values_ptr, begin * strides[1], finish * strides[1], tl.program_id(0) % tiles, tiles)
    column, packet = split_packets(first, width, SCALAR, BLOCK)
    d = load_packets(dense_ptr, column[None, :] * strides[3] + packet * VECTOR, column < reached, COMPUTE, VECTOR)
    sums = tl.full((BLOCK, VECTOR), 0, COMPUTE)
    for scanned in range(group * group_rows, end, _SCAN):
        row = scanned + tl.arange(0, _SCAN)
        start, stop = row_bounds(offsets_ptr, row, row < end, total)
        length = tl.minimum(stop - start, reached)
        reaches = (length * width > first).to(tl.int32)
        ranks = tl.cumsum(reaches, 0) * reaches
        for done in range(0, tl.sum(reaches), BLOCK_ROWS):
            token = _take(start, ranks, done, BLOCK_ROWS)[:, None] + column[None, :]
            real = column[None, :] < _take(length, ranks, done, BLOCK_ROWS)[:, None]
            terms = backward_step(
                grad_ptr, values_ptr, d, values_grad_ptr, token, packet, real, width, strides, OP, COMPUTE, VECTOR
            )
            sums += tl.sum(terms, 0)
    along = first + tl.arange(0, BLOCK)
    store_packets(sums_ptr, (group * columns * width + along) * VECTOR, along < columns * width, sums, VECTOR)


@kernel()
@triton.jit
def _add_tables_kernel(
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`sums [groups, size]` to `out [count]`, which is 0 from `size` on. A program owns BLOCK entries of that."""
    first = tl.program_id(0).to(size.dtype) * BLOCK
    along = first + tl.arange(0, BLOCK)
    running = tl.full((BLOCK_GROUPS, BLOCK), 0, sums_ptr.dtype.element_ty)
    if first < size:
        if EARLY:
            tl.extra.cuda.gdc_wait()
        for done in range(0, groups, BLOCK_GROUPS):
            group = done + tl.arange(0, BLOCK_GROUPS)[:, None]
            running += tl.load(sums_ptr + group * size + along, mask=(group < groups) & (along < size), other=0)
    tl.store(out_ptr + along, tl.sum(running, 0), mask=along < count)


class Plan(NamedTuple):
    groups: int
    size: int  # of one group's table, in elements
    programs: int
    shape: tuple[int, ...]
    constants: tuple[Any, ...]


def _tile(depth: int, packets: int, packet_bytes: int) -> tuple[int, int]:
    """The rows and packets that a program takes at one step, if `depth` rows reach each of `packets` on average."""
    if depth < 4 and packets >= _LONG_BLOCK * _ENOUGH_PROGRAMS:
        return 1, _LONG_BLOCK
    return 4 if depth < 8 else 8 if depth < 32 or packet_bytes < 8 else 16, _BLOCK


@functools.lru_cache(maxsize=256)
def _plan(
    total: int,
    rows: int,
    reached: int,
    columns: int,
    features: int,
    vector: int,
    itemsize: int,
    settings: tuning.Tuning,
) -> Plan | None:
    if vector & (vector - 1):  # neighbouring threads then store neighbouring elements
        vector = 1
    width, scratch = features // vector, max(8 * total, settings.table_scratch)
    most_groups = max(scratch // (reached * features * max(itemsize, 4)), 1)
    group_rows = max(ceil_div(rows, most_groups * settings.table_rows), 2) * settings.table_rows
    # A program must not outlast the others, and it looks at every row of its group, whether or not that reaches it.
    longest = max(4 * settings.table_rows, total * width // (_BLOCK * _ENOUGH_PROGRAMS))
    if min(group_rows, rows) > longest or rows * reached > settings.table_padding * total:
        return None
    groups, (height, block) = ceil_div(rows, group_rows), _tile(total // reached, reached * width, vector * itemsize)
    columns = reached if groups > 1 else columns
    return Plan(
        groups,
        columns * features,
        groups * ceil_div(columns * width, block),
        (total, rows, group_rows, reached, columns, width),
        (vector, width == 1, height, block),
    )


def table_sum_bwd(job: Backward, dense_grad: torch.Tensor, reached: int) -> bool:
    """Fill the contiguous `dense_grad [1, S, *F]` and the values' gradient, unless the lengths are too uneven."""
    grad = job.inputs[0]
    sizes = job.total, job.rows, reached, dense_grad.size(1), grad.size(1)
    plan = _plan(*sizes, job.vector, grad.itemsize, tuning.active) if grad.is_floating_point() else None
    if plan is None:
        return False
    sums, leads = dense_grad, plan.groups > 1 and can_start_early(grad.device)
    if plan.groups > 1:
        sums = grad.new_empty(plan.groups * plan.size, dtype=torch.promote_types(grad.dtype, torch.float32))
    is_flat = job.strides[0] == grad.size(1) and (job.inputs[1] is None or job.strides[1] == grad.size(1))
    # Short rows of narrow tokens fill few of the loads that a thread has in flight.
    wants_prefetch = is_flat and grad.size(1) * grad.itemsize < PACKET_BYTES and plan.size <= _LARGEST_PREFETCHING_TABLE
    prefetch = wants_prefetch and leads  # it is written in PTX, and only NVIDIA's GPUs have dependent launch
    extent = job.extent | sums.numel()
    _table_sum_bwd_kernel.launch(
        plan.programs,
        (*job.inputs, job.values_grad, sums),
        (plan.shape, job.strides, min(tuning.active.table_lead, plan.groups)),
        (*job.constants[:2], *plan.constants, is_flat, prefetch, leads),
        _WARPS,
        extent,
    )
    if plan.groups > 1:
        _add_tables(sums, dense_grad, plan, leads, extent)
    return True


def _add_tables(sums: torch.Tensor, out: torch.Tensor, plan: Plan, early: bool, extent: int) -> None:
    """A program takes all groups in a step or two, since nothing else is left to hide its waits."""
    groups, count = plan.groups, out.numel()
    height, block, warps = (32, 128, 4) if groups <= 64 else (256, 32, 8) if groups <= 512 else (2048, 8, 16)
    numbers = groups, plan.size, count
    _add_tables_kernel.launch(ceil_div(count, block), (sums, out), numbers, (height, block, early), warps, extent)
