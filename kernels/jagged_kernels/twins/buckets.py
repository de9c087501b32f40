"""Group rows of similar lengths, so that a dense attention kernel can take each group in one call."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from jagged_kernels.operands import Attention, Ragged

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
        self._run = slice(int(starts), int(starts) + self.width) if self.rows == 1 else None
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
        if self._run is None:
            values.index_copy_(0, self._targets, part.to(values.dtype))
        else:
            values[self._run] = part


class Bucket(NamedTuple):
    rows: torch.Tensor
    queries: Side
    keys: Side
    least_surplus: int  # the range of a row's keys minus its queries
    most_surplus: int


def buckets_of(call: Attention) -> Iterator[Bucket]:
    """Every row that has both queries and keys, once. Reads the offsets, the first time."""
    (_, heads, size), device = call.q.shape, call.q.device
    if call.q.is_meta or not (call.q.numel() and call.v.numel()):
        return
    is_self = call.queries.offsets is call.keys.offsets and call.queries.total == call.keys.total
    query_offsets, key_offsets = _host_offsets(call.queries), _host_offsets(call.keys)
    table = torch.stack([query_offsets[:-1], query_offsets.diff(), key_offsets[:-1], key_offsets.diff()])
    rows = (table[1] * table[3]).nonzero().view(-1)
    classes = table[1::2, rows].float().log2_().mul_(_CLASSES_PER_DOUBLING).ceil_().long()
    classes, order = (classes[0] * 1024 + classes[1]).sort(stable=True)
    rows = rows[order]
    table = table[:, rows]
    room = _BUCKET_ELEMENTS * torch.get_num_threads() // (heads * size)
    spare_pairs = _CALL_COST // (heads * (size + call.v.size(2) + 32))  # a weight costs about 32 more
    for first, stop, width in _merged(classes, table[1::2], spare_pairs):
        step = room // width if room >= _FEWEST_ROWS * width else 1
        for start in range(first, stop, step):
            part = slice(start, min(start + step, stop))
            query_starts, query_lengths, key_starts, key_lengths = table[:, part]
            queries = Side(query_starts, query_lengths, call.queries.total, device)
            if is_self:
                yield Bucket(rows[part], queries, queries, 0, 0)
            else:
                keys = Side(key_starts, key_lengths, call.keys.total, device)
                yield Bucket(rows[part], queries, keys, *map(int, (key_lengths - query_lengths).aminmax()))


def _host_offsets(axis: Ragged) -> torch.Tensor:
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
