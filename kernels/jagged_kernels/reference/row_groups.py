"""Work along rows, a group of consecutive rows at a time.

On a CPU a group stays in the cache from one step to the next, and its temporaries need no fresh pages. On other
devices, and under offsets that are not valid, all rows are one group.
"""

import functools
import itertools
from typing import Any

import torch

from jagged_kernels.common.reduction_dtypes import HALVES, accumulator_for, extreme_value
from jagged_kernels.common.tokens import add_at, known_valid, per_token, take, token_inverse, widest, width_of

# Measured on one x86 core with 1.25 MiB of L2.
_GROUP_ELEMENTS = 2**17  # for each thread
_LONG_ROW_DIVISOR = 4  # a row is long from a group's tokens divided by this
_FEWEST_GROUPS, _FEWEST_TOKENS = 4, 2**16  # a batch with fewer of both is not worth planning
_MAX_TERMS, _MAX_HALF_TERMS = 32, 2048  # of one running sum in float32, for a result in full or half precision
_NARROW = 16  # torch's scatters treat a token as a vector from this width
_VECTOR_BYTES = 64  # its softmax takes a token of fewer a feature at a time
_LARGE_ROW = 2**11  # elements
_LONGEST_FUSED = 2**12


def is_narrow(values: torch.Tensor) -> bool:
    return width_of(values) < _NARROW


def max_float32_terms(dtype: torch.dtype) -> int:
    """How many tokens may add up one after another in float32, before the error would show in a result of `dtype`."""
    return _MAX_HALF_TERMS if dtype in HALVES else _MAX_TERMS


def bag_sums(terms: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """The sums from each start to the next, kept in float32. Not for bfloat16, whose ties it rounds away from zero."""
    table = terms.detach().reshape(terms.size(0), -1).contiguous()
    sums = torch.embedding_bag(table, torch.arange(terms.size(0), device="cpu"), starts.long())[0]
    return sums.view(-1, *terms.shape[1:])


def group_tokens(values: torch.Tensor) -> int:
    """The tokens of `values [T, *F]` to take at a time."""
    if not values.is_cpu:
        return max(values.size(0), 1)
    return max(_GROUP_ELEMENTS * torch.get_num_threads() // max(width_of(values), 1), 1)


def min_long_row(values: torch.Tensor) -> int:
    """The length from which a row is worth calls of its own."""
    return max(group_tokens(values) // _LONG_ROW_DIVISOR, 1)


def worth_planning(values: torch.Tensor, offsets: torch.Tensor, times: int = 1) -> bool:
    """Whether the rows are known to be valid, and are enough for a plan that costs `times` as much as the groups'."""
    total = values.size(0)
    is_large = total >= min(times * _FEWEST_GROUPS * group_tokens(values), _FEWEST_TOKENS)
    return is_large and values.numel() > 0 and known_valid(offsets, total)


def chunks(values: torch.Tensor, first: int = 0, stop: int | None = None) -> list[slice]:
    """Slices of the tokens for pointwise steps, which make no float64 copy and so take twice a group's tokens."""
    room, stop = 2 * group_tokens(values), values.size(0) if stop is None else stop
    return [slice(start, min(start + room, stop)) for start in range(first, stop, room)]


class Group:
    """Any rows. The methods take `terms [tokens, *F]` or `per_row [rows, *F]` of this group alone."""

    def __init__(self, rows: slice, tokens: slice, inverse: torch.Tensor) -> None:
        self.rows, self.tokens, self._inverse = rows, tokens, inverse
        self._count = rows.stop - rows.start

    @functools.cached_property
    def _row(self) -> torch.Tensor:
        """A token that has no row gets one past the last."""
        row = self._inverse[self.tokens].long()
        return row.sub_(self.rows.start) if self.rows.start else row

    def chunks(self, values: torch.Tensor) -> list[slice]:
        """Slices of the batch's tokens whose sums add up to this group's."""
        return [self.tokens] if self.tokens.stop > self.tokens.start else []

    def lengths_if_large(self, values: torch.Tensor) -> list[int] | None:
        """The rows' lengths, if one of torch's fused kernels for each row beats several steps over them all."""
        return None

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        """In float32 or wider."""
        terms = widest(terms)
        return add_at(terms.new_zeros(self._count + 1, *terms.shape[1:]), self._row, terms)[:-1]

    def extreme(self, terms: torch.Tensor, smallest: bool) -> torch.Tensor:
        out = terms.new_full((self._count + 1, *terms.shape[1:]), extreme_value(terms.dtype, smallest))
        index, how = per_token(self._row, terms).expand(terms.shape), "amin" if smallest else "amax"
        if terms.dtype is torch.bool:  # which CUDA's scatter lacks
            out.view(torch.uint8).scatter_reduce_(0, index, terms.view(torch.uint8), how)
        else:
            out.scatter_reduce_(0, index, terms, how)
        return out.resize_(self._count, *terms.shape[1:])

    def repeat(self, per_row: torch.Tensor) -> torch.Tensor:
        """Each token's entry, or something that broadcasts to that."""
        return take(per_row, self._row.clamp(max=self._count - 1))


class _NarrowRows(Group):
    """Valid rows of a few floats each, which a loop over each row reduces faster than a scatter."""

    def __init__(self, rows: slice, tokens: slice, inverse: torch.Tensor, offsets: torch.Tensor) -> None:
        super().__init__(rows, tokens, inverse)
        self._offsets = offsets[rows.start : rows.stop + 1] - tokens.start

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        if not terms.is_floating_point():
            return super().sum(terms)
        return torch.segment_reduce(widest(terms), "sum", offsets=self._offsets, unsafe=True)

    def extreme(self, terms: torch.Tensor, smallest: bool) -> torch.Tensor:
        if not terms.is_floating_point():
            return super().extreme(terms, smallest)
        how, identity = "min" if smallest else "max", extreme_value(terms.dtype, smallest)
        return torch.segment_reduce(terms, how, offsets=self._offsets, unsafe=True, initial=identity)


class _WideRows(Group):
    """Valid rows of many floats each. Widening them all to float64 would take as long as torch's whole dense sum."""

    def __init__(
        self, rows: slice, tokens: slice, inverse: torch.Tensor, offsets: torch.Tensor, max_terms: int
    ) -> None:
        super().__init__(rows, tokens, inverse)
        self._offsets, self._max_terms = offsets[rows.start : rows.stop + 1] - tokens.start, max_terms

    def lengths_if_large(self, values: torch.Tensor) -> list[int] | None:
        elements = (self.tokens.stop - self.tokens.start) * width_of(values)
        return _if_fused(self._offsets.diff().tolist(), values) if elements >= self._count * _LARGE_ROW else None

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        if not (terms.is_floating_point() and terms.itemsize <= 4 and terms.numel()):
            return super().sum(terms)
        if self._offsets.diff().max() <= self._max_terms:
            return bag_sums(terms.float(), self._offsets[:-1])
        cuts = torch.arange(0, terms.size(0), self._max_terms, device="cpu")
        starts = torch.cat([self._offsets[:-1].clamp(max=terms.size(0) - 1), cuts]).sort().values
        partials = bag_sums(terms.float(), starts).double()
        return add_at(partials.new_zeros(self._count, *terms.shape[1:]), self._row[starts], partials)


class _OneRow(Group):
    """A long row, which dense operators take where it lies."""

    def chunks(self, values: torch.Tensor) -> list[slice]:
        return chunks(values, self.tokens.start, self.tokens.stop)

    def lengths_if_large(self, values: torch.Tensor) -> list[int] | None:
        """Those kernels walk down a few features at a time, which on a long row only pays if it saves widening it."""
        return _if_fused([self.tokens.stop - self.tokens.start], values) if values.dtype in HALVES else None

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        wide = accumulator_for(terms.dtype, terms.dtype)  # torch sums in a cascade, which keeps the error small
        sums = (widest(chunk.sum(0, keepdim=True, dtype=wide)) for chunk in terms.split(group_tokens(terms)))
        return functools.reduce(torch.Tensor.add_, sums)

    def extreme(self, terms: torch.Tensor, smallest: bool) -> torch.Tensor:
        return terms.amin(0, keepdim=True) if smallest else terms.amax(0, keepdim=True)

    def repeat(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row


def _if_fused(lengths: list[int], values: torch.Tensor) -> list[int] | None:
    """The kernels keep one running sum for each feature, so a very long row would drift."""
    return lengths if width_of(values) * values.itemsize >= _VECTOR_BYTES and max(lengths) <= _LONGEST_FUSED else None


def groups_of(
    values: torch.Tensor, offsets: torch.Tensor, dtype: torch.dtype, memo: Any, in_cache: bool = True
) -> list[Group]:
    """In order. Each of the rows, which are at least one, and each token is in one group.

    Sums are precise enough for a result of `dtype`. Work of a single step gains nothing by staying `in_cache`, and then
    takes the largest groups.
    """
    rows, total = offsets.size(0) - 1, values.size(0)
    inverse = token_inverse(offsets, total, memo)
    if not worth_planning(values, offsets):
        return [Group(slice(0, rows), slice(0, total), inverse)]
    room, least = (group_tokens(values), min_long_row(values)) if in_cache else (total, total // _LONG_ROW_DIVISOR + 1)
    long = (offsets.diff() >= least).nonzero().view(-1)
    edges = sorted({0, rows, *torch.cat([inverse[room::room], long, long + 1]).tolist()})
    groups: list[Group] = []
    for (first, start), (last, stop) in itertools.pairwise(zip(edges, offsets[edges].tolist(), strict=True)):
        place = slice(first, last), slice(start, stop), inverse
        if last - first == 1 and stop > start:
            groups.append(_OneRow(*place))
        elif is_narrow(values):
            groups.append(_NarrowRows(*place, offsets))
        else:
            groups.append(_WideRows(*place, offsets, max_float32_terms(dtype)))
    return groups
