"""Take the arguments of a call apart into plain tensors, sizes and the rest; and put results together again."""

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._ops import backend
from jagged._replay.steps import BOUND, ROWS, TOTAL, Linear, Refusal, Value, size_at
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._tensor.autograd import unwrap
from jagged._tensor.flattened import as_plain
from jagged._tensor.sizes import BatchSize, ValueCount
from jagged._tensor.tables import Table
from jagged._tensor.tensor import JaggedTensor, wrap_alias, wrap_result

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_BY_IDENTITY = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, torch.nn.Module)
_DEEPEST = 4  # objects within objects, which may also refer back


class Rows(NamedTuple):
    """A JaggedTensor among the arguments or results: its two tensors, or where they are, and the rest of it."""

    values: Any
    offsets: Any
    bound: Any
    axes: tuple[int, ...]


class Call:
    """`tensors` are plain. `sizes` has a value for each symbol, and `key` is all else that a recording depends on."""

    def __init__(self, leaves: Sequence[Any], spec: Any, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[int] = []
        self.kinds: list[str] = []
        self.layouts: dict[int, Layout] = {}  # by the place of their offsets in `tensors`
        self._symbols: dict[tuple[Any, ...], int] = {}
        self.reads: list[Any] = []  # what the function reads from tensors, in symbols
        self.forms = [*map(self._taken, leaves)]
        is_recorded = torch.is_grad_enabled()
        kinds = [(x.dtype, x.device, x.dim(), is_recorded and x.requires_grad) for x in self.tensors]
        self.key = self.forms, kinds, self.spec, is_recorded, _settings(self.device)

    def _symbol(self, kind: str, size: int, place: int = 0) -> int:
        """Batches of as many rows are taken to have as many always."""
        if (symbol := self._symbols.setdefault((kind, size, place), len(self.sizes))) == len(self.sizes):
            self.sizes.append(size)
            self.kinds.append(kind)
        return symbol

    def add_read(self, number: Any) -> None:
        """One that equals a size is taken to be that size. Each call checks that."""
        if type(number) is not bool and number > 1:
            equal = [symbol for symbol, size in enumerate(self.sizes) if size == number]
            symbol = min(equal, key=lambda own: self.kinds[own] != TOTAL) if equal else self._symbol(TOTAL, number, -1)
            number = Linear(0, ((symbol, 1),))
        self.reads.append(number)

    def forget_reads(self, count: int) -> None:
        """`count` symbols come from the arguments."""
        self.sizes, self.kinds, self.reads = self.sizes[:count], self.kinds[:count], []
        self._symbols = {key: symbol for key, symbol in self._symbols.items() if symbol < count}

    def _taken(self, leaf: Any) -> Any:
        """What stands for an argument in the key."""
        if type(leaf) is JaggedTensor:
            return self._rows(leaf)
        if type(leaf := as_plain(leaf)) in _PLAIN:
            self.tensors.append(leaf)
            return len(self.tensors) - 1
        if type(leaf) in _SCALARS or isinstance(leaf, _BY_IDENTITY):
            return type(leaf), leaf
        if type(leaf) in (BatchSize, ValueCount):
            return int, int(leaf)
        raise Refusal(
            f"a call with an argument of type {type(leaf).__name__}",
            "it could hold tensors or change unseen. Pass tensors, numbers and strings, alone or in tuples, lists and "
            "dicts; unpack a tokenizer's batch with **",
        )

    def _rows(self, x: JaggedTensor) -> tuple[Rows, int, int]:
        if not (layout := x._layout).is_sequences or layout.outer is not None:
            raise Refusal("a call on this JaggedTensor", "it takes only those with one batch axis and one ragged axis")
        with torch_private.no_torch_function():
            values = unwrap(x)
        offsets, total = layout.current_offsets(x._values), values.size(0)
        for place, other in self.layouts.items():
            if other.offsets is offsets or ((TOTAL, total, place) in self._symbols and _equal(other.offsets, offsets)):
                break
        else:
            self.layouts[place := len(self.tensors)] = layout
            self.tensors.append(offsets)
        self.tensors.append(values)
        rows, total = self._symbol(ROWS, layout.rows), self._symbol(TOTAL, total, place)
        bound = self._symbol(BOUND, layout.max_len, place)
        return Rows(len(self.tensors) - 1, place, bound, layout.axes), rows, total

    def shapes(self) -> list[list[Any]]:
        """Those of `tensors`, in symbols. A dense size that equals one by chance costs a recording, and no more."""
        shapes: list[list[Any]] = [[*x.shape] for x in self.tensors]
        for form in self.forms:
            if type(form) is int:
                for dim, size in enumerate(shapes[form]):
                    kinds = (BOUND,) if dim else (ROWS, TOTAL, BOUND)
                    equal = [
                        own
                        for kind in kinds
                        for key, own in self._symbols.items()
                        if key[:2] == (kind, size) and key[2] >= 0
                    ]
                    shapes[form][dim] = Linear(0, ((equal[0], 1),)) if equal else size
            elif type(form[0]) is Rows:
                x, rows, total = form
                shapes[x.offsets][0], shapes[x.values][0] = Linear(1, ((rows, 1),)), Linear(0, ((total, 1),))
        return shapes

    def resized(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """New tensors with these sizes, and repeats of this call's entries. In made-up rows most values lie in none."""
        tensors = []
        for x, shape in zip(self.tensors, self.shapes(), strict=True):
            own = x.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
            for dim, size in enumerate(size_at(size, sizes) for size in shape):
                if size != x.size(dim):
                    own = own.index_select(dim, torch.arange(size, device=own.device) % x.size(dim))
            tensors.append(own.requires_grad_(x.requires_grad and torch.is_grad_enabled()))
        for form in self.forms if sizes != self.sizes else ():
            if type(form) is tuple and type(form[0]) is Rows:
                x, rows, total = form
                offsets, length = tensors[x.offsets], int(sizes[total] >= sizes[rows])
                evenly = torch.arange(sizes[rows] + 1, dtype=offsets.dtype, device=offsets.device) * length
                tensors[x.offsets] = evenly
        return tensors

    def arguments(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
        """`args` and `kwargs` around other tensors."""

        def built(form: Any) -> Any:
            if type(form) is int:
                return tensors[form]
            if type(x := form[0]) is not Rows:
                return form[1]
            offsets_cache.track(offsets := tensors[x.offsets]).trusted = True
            return wrap_alias(tensors[x.values], sequences(offsets, sizes[form[1]], sizes[x.bound], x.axes))

        return torch_private.tree_unflatten([*map(built, self.forms)], self.spec)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Reads offsets that the host has no copy of, as any operator on both would."""
    if first.shape != second.shape or first.device != second.device:
        return False
    if offsets_cache.known(first).serial == offsets_cache.known(second).serial:
        return True
    return torch.equal(offsets_cache.host_copy(first), offsets_cache.host_copy(second))


def _settings(device: torch.device) -> tuple[Any, ...]:
    """What decides an operator's dtype or kernel."""
    kind = device.type
    return (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.get_default_dtype(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        backend.requested.get(),
    )


class Instance(NamedTuple):
    """A plain object among the results, such as a dataclass or a model's cache, as its attributes."""

    kind: type
    leaves: tuple[Any, ...]
    spec: Any


def taken_apart(result: Any, take: Callable[[torch.Tensor], Any], depth: int = 0) -> tuple[tuple[Any, ...], Any]:
    """The leaves of a function's result, with `take` of each plain tensor, and their tree."""

    def described(leaf: Any) -> Any:
        if type(leaf) is JaggedTensor and leaf._layout.is_sequences:
            return Rows(take(leaf.values()), take(leaf.offsets()), leaf.max_len, leaf._layout.axes)
        if type(leaf := leaf._dense if type(leaf) is Table else as_plain(leaf)) in _PLAIN:
            return take(leaf)
        if type(leaf) in _SCALARS or isinstance(leaf, _BY_IDENTITY):
            return leaf
        if type(leaf) in (BatchSize, ValueCount):
            return int(leaf)
        has_slots = any(vars(own).get("__slots__") for own in type(leaf).__mro__)
        if type(leaf).__new__ is object.__new__ and hasattr(leaf, "__dict__") and not has_slots and depth < _DEEPEST:
            return Instance(type(leaf), *taken_apart(vars(leaf), take, depth + 1))
        raise Refusal(
            f"a function that returns this {type(leaf).__name__}",
            "it can return tensors, jagged ones with one batch axis and one ragged axis, and numbers, alone or in "
            "tuples, lists, dicts and plain objects",
        )

    leaves, spec = torch_private.tree_flatten(result)
    return tuple(map(described, leaves)), spec


def put_together(leaves: Sequence[Any], spec: Any, tensors: dict[str, torch.Tensor], sizes: Sequence[int]) -> Any:
    """The inverse of `taken_apart`, with new tensors for the names of its values."""

    def built(leaf: Any) -> Any:
        if type(leaf) is Rows:
            offsets_cache.track(offsets := tensors[leaf.offsets.name])
            layout = sequences(offsets, offsets.size(0) - 1, size_at(leaf.bound, sizes), leaf.axes)
            with torch_private.no_torch_function():
                return wrap_result(tensors[leaf.values.name], layout)
        if type(leaf) is Instance:
            instance: Any = object.__new__(leaf.kind)
            vars(instance).update(put_together(leaf.leaves, leaf.spec, tensors, sizes))
            return instance
        return tensors[leaf.name] if type(leaf) is Value else size_at(leaf, sizes)

    return torch_private.tree_unflatten([*map(built, leaves)], spec)
