"""How a number follows from the lengths of rows. Building a formula reads nothing."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._base.dynamo_private import hint_of
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, Ragged


class Length:
    """The length of each row along one ragged axis. If those are inner rows, `above` has their level's offsets."""

    __slots__ = ("above", "axis", "rows", "version")

    def __init__(self, axis: Ragged, total: int | None, layout: Layout | None = None) -> None:
        offsets = axis.offsets
        level = layout and (layout.outer if axis.parent is None else layout.ragged[axis.parent])
        self.above = None if level is None else level.offsets
        self.axis, self.rows = Ragged(offsets, axis.bound, total, axis.parent), hint_of(offsets.size(0)) - 1
        self.version = None if offsets.is_inference() else torch_private.version_of(offsets)

    def __eq__(self, other: object) -> bool:
        return type(other) is Length and self.axis.offsets is other.axis.offsets and self.version == other.version

    def __hash__(self) -> int:
        return id(self.axis.offsets)

    def is_current(self) -> bool:
        return self.version is None or self.version == torch_private.version_of(self.axis.offsets)

    @property
    def offsets(self) -> torch.Tensor:
        if not self.is_current():
            raise ValueError(
                "this size was read from a JaggedTensor whose offsets were edited since; read it again, or use "
                "x.max_len for the plain bound"
            )
        return self.axis.offsets


class Operation(NamedTuple):
    """Whatever is not linear. An operand is a formula or a number."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    is_float: bool


class Formula(NamedTuple):
    """A constant plus integer multiples of lengths and operations. In this form `T + 1 - 1` is `T` again."""

    terms: tuple[tuple[Length | Operation, int], ...]
    constant: int = 0

    def plus(self, other: "Formula | int") -> "Formula":
        if not isinstance(other, Formula):
            return Formula(self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, factor in other.terms:
            terms[term] = terms.get(term, 0) + factor
        return Formula(tuple(item for item in terms.items() if item[1]), self.constant + other.constant)

    def times(self, factor: int) -> "Formula":
        return Formula(tuple((term, own * factor) for term, own in self.terms if factor), self.constant * factor)

    def over(self, divisor: int) -> "Formula | None":
        """None unless it divides whatever the lengths are."""
        if not divisor or self.constant % divisor or any(factor % divisor for _, factor in self.terms):
            return None
        return Formula(tuple((term, factor // divisor) for term, factor in self.terms), self.constant // divisor)

    @property
    def length(self) -> Length | None:
        """The length that this is, if it is no more than that."""
        (term, factor), *others = self.terms
        return term if type(term) is Length and factor == 1 and not (others or self.constant) else None

    @property
    def is_linear(self) -> bool:
        return all(type(term) is Length for term, _ in self.terms)

    def lengths(self) -> Iterator[Length]:
        for term, _ in self.terms:
            if isinstance(term, Length):
                yield term
            else:
                yield from (own for each in term.operands if isinstance(each, Formula) for own in each.lengths())

    @property
    def rows(self) -> int:
        if len(self.terms) == 1 and type(term := self.terms[0][0]) is Length:
            return term.rows
        counts = {length.rows for length in self.lengths()}
        if len(counts) > 1:
            raise ValueError(
                f"this number was computed from the sizes of batches of {' and '.join(map(str, sorted(counts)))} "
                "rows, so it has no value for each row; use x.max_len or int(T) for the plain bound"
            )
        return counts.pop()

    def grows(self) -> bool:
        """Whether it never falls as a length rises, so that it is largest at the bounds."""
        return all(factor > 0 and (isinstance(term, Length) or _grows(term)) for term, factor in self.terms)

    def evaluate(self, length_of: Callable[[Length], torch.Tensor], float_dtype: torch.dtype) -> torch.Tensor:
        """For each row, given its int64 lengths."""

        def value(term: Length | Operation) -> Any:
            if isinstance(term, Length):
                return length_of(term)
            found = [x.evaluate(length_of, float_dtype) if isinstance(x, Formula) else x for x in term.operands]
            if term.is_float:
                return term.function(*(x.to(float_dtype) if torch.is_tensor(x) else x for x in found))
            return term.function(*found).long()

        first, *others = [value(term) if factor == 1 else value(term) * factor for term, factor in self.terms]
        total = sum(others, first)
        return total + self.constant if self.constant else total

    def on_host(self) -> torch.Tensor:
        """int64 or float64 `[rows]`. Reads the device the first time."""
        _ = self.rows
        return self.evaluate(lambda length: offsets_cache.host_copy(length.offsets).diff(), torch.float64)

    def on_device(self, device: torch.device, float_dtype: torch.dtype) -> torch.Tensor:
        _ = self.rows
        return self.evaluate(lambda length: length.offsets.to(device).diff().long(), float_dtype)

    def offsets(self, device: torch.device) -> torch.Tensor:
        """Those of rows that have these lengths. Reads nothing."""
        lengths = list(self.lengths())

        def combine(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
            own = dict(zip(lengths, parents, strict=True))
            return offsets_cache.running_sums(self.evaluate(lambda length: own[length].diff().long(), torch.float64))

        parents = [offsets_cache.copied(length.offsets, lambda own: own.to(device)) for length in lengths]
        return offsets_cache.derive(combine, parents, torch.int64)

    def total(self) -> int:
        """The sum over all rows. Only an operation needs their lengths."""
        totals = [term.axis.total if isinstance(term, Length) else None for term, _ in self.terms]
        if None in totals:
            return int(self.on_host().sum())
        factors = (factor for _, factor in self.terms)
        return sum(map(operator.mul, totals, factors), self.constant * self.rows)  # type: ignore[no-any-return]


def formula_of(term: Length | Operation) -> Formula:
    return Formula(((term, 1),))


def at_most(values: torch.Tensor, limit: int) -> torch.Tensor:
    return values.clamp(max=limit)


def at_least(values: torch.Tensor, limit: int) -> torch.Tensor:
    return values.clamp(min=limit)


def _grows(operation: Operation) -> bool:
    first, *others = operation.operands
    if not (isinstance(first, Formula) and first.grows()) or any(isinstance(other, Formula) for other in others):
        return False
    if operation.function in (operator.floordiv, operator.truediv, operator.mul):
        return others[0] > 0  # type: ignore[no-any-return]
    return operation.function in (torch.ceil, torch.floor, at_most, at_least)
