"""Summarise distributions in groups of entries, so that a sampler reads most of a row only once.

A launch that fills the device writes a summary: each group's sum and maximum. One program then holds a row's summary in
registers. A draw reads just one group again, and a question about the entries above some cutoff reads just the "live"
groups, whose maximum is above it. Every sum has a fixed order, so all results are deterministic.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Geometry, Ragged
from jagged_kernels.matmul.dot import alignment, extent_of_geometry, multiple
from jagged_kernels.matmul.schedule import schedule, scheduled, slot_count, start_and_length
from jagged_kernels.runtime.devices import can_start_early
from jagged_kernels.runtime.launch import Kernel, kernel

# The summary of a row is four fields of float32, each with an entry for every group.
SUMS, MAXIMA, LIVE_LIST, SCRATCH = map(tl.constexpr, range(4))
_FIELDS = tl.constexpr(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's constant: how rows are divided into groups, and groups among programs."""

    logits: bool  # the entries are logits, and not probabilities
    floor: float  # an entry that is not above this has no weight
    filtered: bool  # groups will be skipped
    vector: int  # entries in one access
    group: int  # entries in a group
    groups: int  # at least as many as a row has
    chunk: int  # groups for each program of a kernel that divides a row among programs
    step: int  # groups that the one program of a row holds at a time
    threads: int  # of that program


_shared_plan = functools.cache(Plan)


def _plan(longest: int, vector: int, logits: bool, live: str | None, settings: tuning.Tuning) -> Plan:
    """Short rows come in sizes a factor of four apart, which spares compilations."""
    length = tuning.power_of_two(longest, 1 << 62)
    groups, warps, each = settings.sampler_tiles[(None, "few", "many").index(live)]
    group = max(length // groups, settings.sampler_group)
    while groups >= 256 and groups * group >= 4 * length:
        groups, warps = groups // 4, warps // 2
    threads = 32 * min(max(warps, group // 512, 1), 16)
    tiles = settings.sampler_chunk, each * threads
    chunk, step = (min(max(entries // group, 1), groups) for entries in tiles)
    return _shared_plan(logits, -math.inf if logits else 0.0, bool(live), vector, group, groups, chunk, step, threads)


class _Sizes(NamedTuple):
    plan: Plan
    shape: tuple[int, int, int]  # the total, the longest row, and the stride of dense rows
    summary: int
    chunk_warps: int
    extent: int


@functools.lru_cache(maxsize=1024)
def _measure(
    geometries: tuple[Geometry, ...],
    itemsize: int,
    rows: int,
    max_len: int | None,
    logits: bool,
    live: str | None,
    settings: tuning.Tuning,
) -> _Sizes:
    """`max_len` is None for dense rows."""
    shape, strides = geometries[0]
    if max_len is None:
        total, longest = rows * shape[-1], shape[-1]
        bits = functools.reduce(operator.or_, [step for _, steps in geometries for step in steps[:-1]], longest)
    else:
        total, longest, bits = shape[-1], min(max_len, shape[-1]), 1
    plan = _plan(longest, alignment(bits, itemsize), logits, live, settings)
    summary = _FIELDS.value * (total // plan.group + rows)
    warps = min(max(plan.chunk * plan.group // 1024, settings.warps), 16)
    return _Sizes(plan, (total, longest, strides[0]), summary, warps, extent_of_geometry(*geometries) | total | summary)


class Row(NamedTuple):
    index: tl.tensor
    start: tl.tensor  # in a contiguous tensor of all rows
    length: tl.tensor
    groups: tl.tensor
    data: tl.tensor
    summary: tl.tensor


class Distributions:
    """The host's half: `scores [B, V]`, or `[total]` on a ragged axis, with room for their summaries.

    `live` says whether "few" or "many" groups are expected to be live, or is None if no group is ever skipped. A
    `partner` has the same rows, and then both have an axis of tokens before the last, which has unit stride.
    """

    def __init__(
        self,
        scores: torch.Tensor,
        axis: Ragged | None,
        logits: bool,
        live: str | None,
        partner: torch.Tensor | None = None,
    ) -> None:
        own = shape, _ = scores.shape, scores.stride()
        geometries = (own,) if partner is None else (own, (partner.shape, partner.stride()))
        self.count, max_len = (shape[0], None) if axis is None else (axis.offsets.shape[0] - 1, axis.max_len)
        self._sizes = sizes = _measure(geometries, scores.itemsize, self.count, max_len, logits, live, tuning.active)
        self._constants = can_start_early(scores.device), sizes.plan
        summary, chunk = scores.new_empty(sizes.summary, dtype=torch.float32), sizes.plan.chunk * sizes.plan.group
        if axis is None:
            offsets = chunks = None
            self._programs = self.count * tuning.ceil_div(sizes.shape[1], chunk)
        else:
            offsets, chunks, self._programs = axis.offsets, schedule(axis, chunk), slot_count(axis, chunk)
        self._by_row, self._by_chunk = (scores, offsets, summary), (scores, chunks, summary)

    def launch_chunks(self, job: Kernel, pointers: tuple[Any, ...], numbers: tuple[Any, ...]) -> None:
        """Run a kernel that calls `open_chunk`. Its pointers end with the scores, the schedule and the summaries."""
        if self._programs:
            _, shape, _, warps, extent = self._sizes
            job.launch(self._programs, pointers + self._by_chunk, (shape, *numbers), self._constants, warps, extent)

    def launch_rows(self, job: Kernel, pointers: tuple[Any, ...], numbers: tuple[Any, ...], *constants: Any) -> None:
        """Run a kernel that calls `open_row`. Its pointers end with the scores, the offsets and the summaries."""
        plan, shape, _, _, extent = self._sizes
        constants += self._constants
        job.launch(self.count, pointers + self._by_row, (shape, *numbers), constants, plan.threads // 32, extent)

    def summarize(self, temperatures: torch.Tensor | None = None, temperature: float = 1.0) -> None:
        self.launch_chunks(_summary_kernel, (temperatures,), (temperature,))


@triton.jit
def read_setting(setting_ptr: tl.tensor, number: tl.tensor, row: Row, DTYPE: tl.constexpr) -> tl.tensor:
    if setting_ptr is None:
        return number.to(DTYPE)
    else:
        return tl.load(setting_ptr + row.index).to(DTYPE)


@triton.jit
def read_top_k(top_k_ptr: tl.tensor, number: tl.tensor, row: Row) -> tl.tensor:
    """As int32, between 0 and one more than the row's length."""
    return tl.minimum(tl.maximum(read_setting(top_k_ptr, number, row, tl.int64), 0), row.length + 1).to(tl.int32)


@triton.jit
def read_logit_scale(temperature_ptr: tl.tensor, number: tl.tensor, row: Row) -> tl.tensor:
    """log2(e) over the temperature. It is infinite only for a greedy row; and never 0, which would meet -inf."""
    temperature = read_setting(temperature_ptr, number, row, tl.float32)
    return tl.where(
        temperature > 0, tl.minimum(tl.maximum(1.4426950408889634 / temperature, 1e-37), 3e38), float("inf")
    )


@triton.jit
def _row_at(
    index: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    address: tl.tensor,
    scores_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    PLAN: tl.constexpr,
) -> Row:
    summary = summary_ptr + (start // PLAN.group + index) * _FIELDS
    start, length = multiple(start, PLAN.vector), multiple(length.to(tl.int32), PLAN.vector)
    groups = (length + PLAN.group - 1) // PLAN.group
    return Row(index, start, length, groups, scores_ptr + multiple(address, PLAN.vector), summary)


@triton.jit
def open_row(
    scores_ptr: tl.tensor, offsets_ptr: tl.tensor, summary_ptr: tl.tensor, shape: tl.tuple, PLAN: tl.constexpr
) -> Row:
    """The row that this program owns."""
    total, longest, stride = shape
    index = tl.program_id(0).to(total.dtype)
    if offsets_ptr is None:
        return _row_at(index, index * longest, longest, index * stride, scores_ptr, summary_ptr, PLAN)
    else:
        start, length = start_and_length(offsets_ptr, index, total, longest)
        return _row_at(index, start, tl.maximum(length, 0), start, scores_ptr, summary_ptr, PLAN)


@triton.jit
def open_chunk(
    scores_ptr: tl.tensor, chunks_ptr: tl.tensor, summary_ptr: tl.tensor, shape: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """The row of this program's chunk, and the groups in that chunk."""
    total, longest, stride = shape
    if chunks_ptr is None:
        chunks = tl.cdiv(longest.to(tl.int32), PLAN.chunk * PLAN.group)
        index, chunk = (tl.program_id(0) // chunks).to(total.dtype), tl.program_id(0) % chunks
        row = _row_at(index, index * longest, longest, index * stride, scores_ptr, summary_ptr, PLAN)
    else:
        index, chunk, start, length = scheduled(chunks_ptr, tl.program_id(0), total)
        row = _row_at(index, start, length, start, scores_ptr, summary_ptr, PLAN)
    return row, chunk.to(tl.int32) * PLAN.chunk + tl.arange(0, PLAN.chunk)


@triton.jit
def columns_of(group: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(group * PLAN.group, -1) + tl.arange(0, PLAN.group)


@triton.jit
def load_groups(data: tl.tensor, row: Row, group: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The entries of these groups along a new last axis, with the floor past the row's end."""
    column = columns_of(group, PLAN)
    return tl.load(data + column, mask=column < row.length, other=PLAN.floor).to(tl.float32)


@triton.jit
def load_summary(row: Row, FIELD: tl.constexpr, group: tl.tensor, wanted: tl.tensor, other: tl.constexpr) -> tl.tensor:
    return tl.load(row.summary + row.groups * FIELD + group, mask=wanted & (group < row.groups), other=other)


@triton.jit
def store_summary(row: Row, FIELD: tl.constexpr, group: tl.tensor, summary: tl.tensor) -> None:
    tl.store(row.summary + row.groups * FIELD + group, summary, mask=group < row.groups)


@triton.jit
def weigh(x: tl.tensor, top: tl.tensor, logit_scale: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A probability is its own weight. That of a logit is relative to the largest, `top`, which may be infinite."""
    if PLAN.logits:
        return tl.where(x == top, 1.0, tl.exp2((x - top) * logit_scale))
    else:
        return x


@kernel(unaligned="temperature_ptr")
@triton.jit
def _summary_kernel(
    temperature_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    temperature: tl.tensor,
    LEADS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Store the sum and maximum of a chunk's groups, in float32. Logits are weighed against their group's maximum."""
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    row, group = open_chunk(scores_ptr, chunks_ptr, summary_ptr, shape, PLAN)
    x = load_groups(row.data, row, group, PLAN)
    x = tl.where(x > PLAN.floor, x, PLAN.floor)
    if PLAN.logits or PLAN.filtered:
        maxima = tl.max(x, 1)
        store_summary(row, MAXIMA, group, maxima)
        x = weigh(x, maxima[:, None], read_logit_scale(temperature_ptr, temperature, row), PLAN)
    store_summary(row, SUMS, group, tl.sum(x, 1))


@triton.jit
def list_live(row: Row, live: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Store the numbers of the live groups, in order, for `listed`. Returns their number."""
    ones = live.to(tl.int32)
    place = tl.where(live, tl.cumsum(ones) - 1, row.groups)
    tl.debug_barrier()  # every thread has read the last list
    store_summary(row, LIVE_LIST, place, tl.arange(0, PLAN.groups).to(tl.float32, bitcast=True))
    count = tl.sum(ones)
    tl.debug_barrier()
    return count


@triton.jit
def listed(row: Row, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE groups of the list. Past its end comes a group beyond the row."""
    place = first + tl.arange(0, SIZE)
    group = load_summary(row, LIVE_LIST, place, place < count, 1.0).to(tl.uint32, bitcast=True)
    return tl.minimum(group, row.groups.to(tl.uint32)).to(tl.int32)  # bad offsets let the summaries of rows overlap


@triton.jit
def open_stream(row: Row, count: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Start to read the listed groups. Their entries are asked for one step early, and the list two."""
    group, coming = listed(row, 0, count, PLAN.step), listed(row, PLAN.step, count, PLAN.step)
    return group, load_groups(row.data, row, group, PLAN), coming


@triton.jit
def advance(row: Row, stream: tl.tuple, first: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The step's groups from `first` on, their entries, and the stream after them."""
    group, x, coming = stream
    later = listed(row, first + 2 * PLAN.step, count, PLAN.step)
    return group, x, (coming, load_groups(row.data, row, coming, PLAN), later)


@triton.jit
def sum_in_threads(tile: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """What each thread holds of `PLAN.step` groups, added up. That takes no exchange between threads."""
    ROUND: tl.constexpr = PLAN.threads * PLAN.vector
    if tile.numel < ROUND:
        return tl.full((PLAN.threads,), 0, tile.dtype) + tl.where(tl.arange(0, PLAN.threads) == 0, tl.sum(tile), 0)
    else:
        return tl.sum(tl.sum(tile.reshape(tile.numel // ROUND, PLAN.threads, PLAN.vector), 2), 0)


@triton.jit
def sum_above(
    row: Row, live: tl.tensor, cutoff: tl.tensor, top: tl.tensor, logit_scale: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Of the entries above `cutoff`, which all lie in live groups: the weight in each group, and their number."""
    count = list_live(row, live, PLAN)
    entries = tl.full((PLAN.threads,), 0, tl.int32)
    stream = open_stream(row, count, PLAN)
    for first in range(0, count, PLAN.step):
        group, x, stream = advance(row, stream, first, count, PLAN)
        store_summary(row, SCRATCH, group, tl.sum(tl.where(x > cutoff, weigh(x, top, logit_scale, PLAN), 0.0), 1))
        entries += sum_in_threads((x > cutoff).to(tl.int32), PLAN)
    tl.debug_barrier()
    return load_summary(row, SCRATCH, tl.arange(0, PLAN.groups), live, 0.0), tl.sum(entries)


@triton.jit
def locate(weights: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The first positive weight at which the running sum exceeds `point`; else the last positive one; else 0."""
    place, mirror = tl.arange(0, weights.shape[0]), tl.full((), 2 * weights.shape[0] - 1, tl.int32)
    # One minimum ranks the hits in rising order, and after them the misses in falling order.
    rank = tl.where(tl.cumsum(weights) > point, place, mirror - place)
    rank = tl.min(tl.where(weights > 0, rank, mirror))
    return tl.minimum(rank, mirror - rank)


@triton.jit
def locate_group(sums: tl.tensor, point: tl.tensor) -> tl.tuple:
    """The group in which `point` falls, and the point within it."""
    group = locate(sums, point)
    return group, point - tl.sum(tl.where(tl.arange(0, sums.shape[0]) < group, sums, 0.0))
