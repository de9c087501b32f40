"""Group rows of similar lengths, so that a dense attention kernel can take each group in one call."""

import operator
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jagged_kernels.common.operands import Attention, Ragged
from jagged_kernels.common.tokens import put

# Measured on one x86 core with AVX2.
_CLASSES_PER_DOUBLING = 6
_CALL_COST = 2**21  # the multiply-adds that take as long as setting up one more bucket
_BUCKET_ELEMENTS = 2**18  # of one operand, for each thread: a bucket stays in the cache between its copy and its use
_FEWEST_ROWS = 4  # rows so long that fewer fit are worth a call each, which needs no copy


class Side:
    """The queries or the keys of a bucket: each row padded with zeros to `width`, the longest of them."""

    def __init__(self, starts: torch.Tensor, lengths: torch.Tensor, total: int, device: torch.device) -> None:
        shortest, self.width = map(int, lengths.aminmax())
        self.is_full, self.rows = shortest == self.width, lengths.size(0)
        self.lengths = lengths.to(device).view(-1, 1, 1, 1)
        places = torch.arange(self.width, device=device)
        self.tokens = (starts.to(device)[:, None] + places).view(-1)
        is_run = self.is_full and (self.rows == 1 or bool((starts.diff() == self.width).all()))
        self._run = slice(int(starts[0]), int(starts[-1]) + self.width) if is_run else None
        self._is_all = self._run == slice(0, total)
        self._targets = self.tokens
        if not self.is_full:
            self._gaps = (places >= self.lengths).view(-1).nonzero().view(-1)
            self._targets = self.tokens.index_fill(0, self._gaps, total)
            self.tokens.index_fill_(0, self._gaps, 0)

    def read(self, values: torch.Tensor) -> torch.Tensor:
        """From `[total, H, *F]` to `[rows, H, width, *F]`, in strides that a matrix product can take."""
        part = values.index_select(0, self.tokens) if self._run is None else values[self._run]
        if not self.is_full:
            part.index_fill_(0, self._gaps, 0)
        if part.stride(-1) != 1 or part.stride(0) < part.size(-1):
            part = part.clone(memory_format=torch.contiguous_format)
        return part.view(self.rows, self.width, *part.shape[1:]).transpose(1, 2)

    def write(self, values: torch.Tensor, part: torch.Tensor) -> None:
        """The inverse of `read`. `values` has one spare token, which takes the padding."""
        part = part.transpose(1, 2).flatten(0, 1)
        if self._run is not None:
            values[self._run] = part
            return
        put(values, self._targets, part.to(values.dtype))

    def written(self, values: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """`values` after `write`; or, if `part` is all of them, that with no copy."""
        if self._is_all:
            return part.transpose(1, 2).flatten(0, 1).to(values.dtype).contiguous()
        self.write(values, part)
        return values


class Bucket(NamedTuple):
    rows: torch.Tensor
    queries: Side
    keys: Side
    least_surplus: int  # the range of a row's keys minus its queries
    most_surplus: int


class Plan(NamedTuple):
    """Every row that has both queries and keys is in one bucket."""

    buckets: list[Bucket]
    has_all_queries: bool = False
    has_all_keys: bool = False


# The latest plan for some keys, which every layer and the backward pass ask for again.
_plans = WeakIdKeyDictionary()


def plan_buckets(call: Attention, in_one_block: bool) -> Plan:
    """Reads the offsets, the first time. `in_one_block` says that a bucket needs no scores or mask of its own."""
    (_, heads, size), device = call.q.shape, call.q.device
    if call.q.is_meta or not (heads and call.queries.total and call.v.numel()):
        return Plan([])
    queries, keys = host_offsets(call.queries), host_offsets(call.keys)
    room = _BUCKET_ELEMENTS * torch.get_num_threads() // (heads * max(size, 1))
    spare_pairs = _CALL_COST // (heads * (size + call.v.size(2) + 32))  # a weight costs about 32 more
    asked = room, spare_pairs, in_one_block
    made_for, limits, plan = _plans.get(keys, (None, None, None))
    if limits != asked or made_for() is not queries:
        totals = call.queries.total, call.keys.total
        if in_one_block and all(map(_is_even, (queries, keys), totals)):
            room = _FEWEST_ROWS * max(totals)  # a dense batch is used where it lies
        table = torch.stack([queries[:-1], queries.diff(), keys[:-1], keys.diff()])
        rows = (table[1] * table[3]).nonzero().view(-1)
        found = list(_buckets(table, rows, totals, queries is keys, room, spare_pairs, device))
        plan = Plan(found, *map(operator.eq, table[1::2, rows].sum(1).tolist(), totals))
        _plans[keys] = weakref.ref(queries), asked, plan
    return plan


def _is_even(offsets: torch.Tensor, total: int) -> bool:
    return bool((offsets.diff() * (offsets.size(0) - 1) == total).all())


def _buckets(
    table: torch.Tensor,
    rows: torch.Tensor,
    totals: tuple[int, int],
    is_self: bool,
    room: int,
    spare_pairs: int,
    device: torch.device,
) -> Iterator[Bucket]:
    """`table [4, B]` has the starts and lengths of the queries, then of the keys. `room` is a bucket's, in tokens."""
    classes = table[1::2, rows].float().log2_().mul_(_CLASSES_PER_DOUBLING).ceil_().long()
    classes, order = (classes[0] * 1024 + classes[1]).sort(stable=True)
    rows = rows[order]
    for first, stop, width in _merged(classes, table[1::2, rows], spare_pairs):
        for members in rows[first:stop].split(room // width if room >= _FEWEST_ROWS * width else 1):
            query_starts, query_lengths, key_starts, key_lengths = table[:, members]
            queries = Side(query_starts, query_lengths, totals[0], device)
            if is_self:
                yield Bucket(members, queries, queries, 0, 0)
            else:
                keys = Side(key_starts, key_lengths, totals[1], device)
                yield Bucket(members, queries, keys, *map(int, (key_lengths - query_lengths).aminmax()))


def host_offsets(axis: Ragged) -> torch.Tensor:
    """Made valid, since nobody may have checked them."""
    return axis.memo(
        ("valid on the host", axis.total), lambda: axis.offsets.cpu().long().clamp(0, axis.total).cummax(0).values
    )


def _merged(classes: torch.Tensor, lengths: torch.Tensor, spare_pairs: int) -> Iterator[tuple[int, int, int]]:
    """Runs of sorted `classes`, each with its longest side. Neighbours join if that pads less than a call costs."""

    def cost(rows: int, queries: int, keys: int) -> int:
        return rows * (queries + 8) * (keys + 8)  # copying a token takes about as long as 8 pairs

    _, run, counts = classes.unique_consecutive(return_inverse=True, return_counts=True)
    longest = lengths.new_zeros(2, counts.size(0)).scatter_reduce_(1, run.expand(2, -1), lengths, "amax")
    first = rows = queries = keys = 0
    for count, next_queries, next_keys in zip(counts.tolist(), *longest.tolist(), strict=True):
        joined = rows + count, max(queries, next_queries), max(keys, next_keys)
        if rows and cost(*joined) > cost(rows, queries, keys) + cost(count, next_queries, next_keys) + spare_pairs:
            yield first, first + rows, max(queries, keys)
            first, joined = first + rows, (count, next_queries, next_keys)
        rows, queries, keys = joined
    if rows:
        yield first, first + rows, max(queries, keys)
