"""What a function reads beside its arguments. A recording holds only while all of it stays the same."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jagged._base import replay_private, torch_private
from jagged._replay.reach import ABSENT, SCALARS, Reach, entries_of

_form = operator.attrgetter("requires_grad", "dtype")


def _copy(container: Any) -> Any:
    if isinstance(container, dict):
        return entries_of(container)
    return {*container} if isinstance(container, set) else [*container]


class Attributes:
    """What is within a reach, at one time."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._classes = reach, [*map(type, reach.modules)]
        self._names = [name for name, _ in reach.containers] + [""] * len(reach.modules)
        self._containers = [own for _, own in reach.containers] + [*map(vars, reach.modules)]
        self._copies = [*map(_copy, self._containers)]
        self._values = [read() for _, read in reach.readers]
        self._note_entries()

    def _note_entries(self) -> None:
        """Those that must be the very same objects: what is named, and tensors, which `==` does not tell apart."""
        self._spaces = [space for space, _ in self._reach.spaces]
        self._named, self._lengths = [entries_of(*own) for own in self._reach.spaces], [*map(len, self._spaces)]
        held: list[Any] = [
            (space, *entry) for space, own in zip(self._spaces, self._named, strict=True) for entry in own.items()
        ]
        for own in (own for own in self._containers if not isinstance(own, set)):
            held += [(own, key, x) for key, x in entries_of(own).items() if isinstance(x, torch.Tensor)]
        self._holders, self._keys, self._held = ([entry[at] for entry in held] for at in range(3))

    def change(self) -> str | None:
        """The name of something that has changed. Asked at every call, so the long loops are Python's own."""
        reach = self._reach
        if [*map(type, reach.modules)] != self._classes:
            return "__class__"
        with contextlib.suppress(LookupError, RuntimeError, ValueError):  # as when a number has become a tensor
            if (
                all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._held))
                and [*map(len, self._spaces)] == self._lengths
                and self._containers == self._copies
                and all(map(_same, (read() for _, read in reach.readers), self._values))
            ):
                return None
        if (name := next(self._changes(), None)) is None:
            self._note_entries()  # a variable was bound to an equal number, or another one was added
        return name

    def _changes(self) -> Iterator[str]:
        for name, own, copy in zip(self._names, self._containers, self._copies, strict=True):
            yield from (name or key for key in _differences(entries_of(own), entries_of(copy)))
        for space, old in zip(self._reach.spaces, self._named, strict=True):
            yield from _differences(entries_of(*space), old)
        pairs = zip(self._reach.readers, self._values, strict=True)
        yield from (name for (name, read), old in pairs if not _same(read(), old))

    def restore(self) -> None:
        """Undo what a run on made-up sizes did to the modules, as by growing a cache."""
        if self.change():
            copies = dict(zip(map(id, self._containers), self._copies, strict=True))
            for module in self._reach.modules:
                _refill(vars(module), copies)
                for own in replay_private.members_of(module):
                    _refill(own, copies)


def _refill(own: dict[Any, Any], copies: dict[int, Any]) -> None:
    own.clear()
    own.update(copies[id(own)])


def _differences(new: dict[Any, Any], old: dict[Any, Any]) -> list[Any]:
    return [key for key in new | old if not _same(new.get(key, ABSENT), old.get(key, ABSENT))]


def _same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is tuple and first is not second:
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or (type(first) is type(second) and type(first) in SCALARS and first == second)


class State:
    """Attributes, and the tensors that the function takes from outside. A graph holds their addresses."""

    def __init__(self, attributes: Attributes, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._attributes, self._tensors = attributes, tensors
        self._on_host = [
            x for x in tensors if x.device != device and not x.is_inference()
        ]  # a graph holds their values
        self._facts = self._read()

    def _read(self) -> tuple[Any, ...]:
        with torch_private.without_torch_function():
            versions = [*map(torch_private.version_of, self._on_host)]
            return [*map(torch.Tensor.data_ptr, self._tensors)], [*map(_form, self._tensors)], versions

    def is_current(self) -> bool:
        return self._attributes.change() is None and self._read() == self._facts
