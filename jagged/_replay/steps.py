"""What a recording consists of, and how several recordings give each of its sizes as a formula."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import replay_private
from jagged._tensor import rule_table

# The kinds of symbol: the sizes of a call that change from batch to batch.
ROWS, TOTAL, BOUND = "number of rows", "number of values", "bound"


@dataclasses.dataclass(frozen=True, slots=True)
class Linear:
    """A constant plus multiples of symbols, which are numbered."""

    constant: int
    slopes: tuple[tuple[int, int], ...]

    def at(self, sizes: Sequence[Any]) -> Any:
        """For numbers or tensors."""
        total = self.constant or None
        for symbol, slope in self.slopes:
            term = sizes[symbol] if slope == 1 else sizes[symbol] * slope
            total = term if total is None else total + term
        return total


class Value(NamedTuple):
    """A tensor of a recording. Its views have the same `memory`."""

    name: str
    memory: str
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def varying(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape) if type(size) is Linear]


class Step(NamedTuple):
    """One call of an operator. `arguments` go by the names of its schema, and lists have become tuples."""

    op: Any
    arguments: dict[str, Any]
    results: tuple[Any, ...]  # each a Value, or None

    @property
    def name(self) -> str:
        return rule_table.name_of(self.op)

    @property
    def is_random(self) -> bool:
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())
        return is_seeded and self.arguments.get("dropout_p", 1) != 0 and "backward" not in self.name

    @property
    def operands(self) -> list[tuple[str, Value]]:
        return [(key, value) for key, item in self.arguments.items() for value in found(Value, item)]

    @property
    def targets(self) -> list[Value]:
        return [value for key in written(self.op, self.arguments) for value in found(Value, self.arguments.get(key))]


def written(op: Any, arguments: dict[str, Any]) -> list[str]:
    """The parameters whose tensors a call edits. The schemas of batch norms leave theirs out."""
    if arguments.get("training") and "running_mean" in arguments and not rule_table.name_of(op).endswith("backward"):
        return ["running_mean", "running_var"]
    return replay_private.written_parameters(op) if hasattr(op, "tags") else []


class Refusal(NotImplementedError):
    """`symbols` are those whose filler is in the way, if that is the cause."""

    def __init__(self, what: str, why: str, symbols: Sequence[int] = ()) -> None:
        super().__init__(f"jagged.graphed cannot replay {what}: {why}")
        self.symbols = set(symbols)


class Mismatch(Exception):
    """Two recordings differ in more than their sizes."""


def _parts(item: Any) -> Any:
    return item.values() if type(item) is dict else item


def found(kind: type, item: Any) -> Iterator[Any]:
    """All of this kind among nested tuples and dicts."""
    if type(item) is kind:
        yield item
    elif isinstance(item, (tuple, dict)):
        for part in _parts(item):
            yield from found(kind, part)


def symbols_in(item: Any) -> list[int]:
    return [symbol for size in found(Linear, item) for symbol, _ in size.slopes]


def size_at(size: Any, sizes: Sequence[Any]) -> Any:
    return size.at(sizes) if type(size) is Linear else size


def _like(model: Any, parts: list[Any]) -> Any:
    if type(model) is dict:
        return dict(zip(model, parts, strict=True))
    return tuple(parts) if type(model) is tuple else model._make(parts)


def fixed(item: Any, values: dict[int, int]) -> Any:
    """`item` with these values in the place of their symbols."""
    if type(item) is Linear:
        constant = item.constant + sum(slope * values.get(symbol, 0) for symbol, slope in item.slopes)
        slopes = tuple(term for term in item.slopes if term[0] not in values)
        return Linear(constant, slopes) if slopes else constant
    if isinstance(item, (tuple, dict)):
        return _like(item, [fixed(part, values) for part in _parts(item)])
    return item


def fitted(known: Any, seen: Any, sizes: Sequence[int], moved: tuple[int, int] | None = None) -> Any:
    """`known`, if at these sizes it is what was `seen`.

    `moved` is a symbol that `known` does not have yet, and the size at which it was recorded. Whole numbers that
    differ then gain a slope.
    """
    if type(known) is type(seen) and (known == seen or (known != known and seen != seen)):
        return known
    if isinstance(known, (tuple, dict)):
        if type(seen) is not type(known) or len(seen) != len(known) or (type(known) is dict and [*known] != [*seen]):
            raise Mismatch
        pairs = zip(_parts(known), _parts(seen), strict=True)
        return _like(known, [fitted(own, other, sizes, moved) for own, other in pairs])
    if type(known) not in (int, float, Linear) or type(seen) not in (int, float):
        raise Mismatch
    if (expected := size_at(known, sizes)) == seen:
        return known
    if moved is None or expected % 1 or seen % 1 or (seen - expected) % (step := sizes[moved[0]] - moved[1]):
        raise Mismatch
    slope = int(seen - expected) // step
    constant, slopes = (known.constant, known.slopes) if type(known) is Linear else (int(known), ())
    return Linear(constant - slope * moved[1], (*slopes, (moved[0], slope)))


def flat_results(result: Any) -> list[Any]:
    """What an operator returned, in the order of `Step.results`."""
    parts = result if isinstance(result, (tuple, list)) else [result]
    return [x for part in parts for x in (part if isinstance(part, list) else [part])]
