"""Find the modules, variables and settings that a function can read beside its arguments."""

import contextvars
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import torch
from torch import nn

from jagged._base import replay_private, torch_private
from jagged._replay.names import Names, is_library
from jagged._replay.steps import Refusal

ABSENT = object()
_MOST_ENTRIES = 100_000  # of one container, since each call compares them
SCALARS = (int, float, str, bytes, type(None))
# What else a callable leads to.
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget",),
}


class Reach:
    """All that the code which ran can reach by its names, from its globals and from `roots`."""

    def __init__(self, roots: Iterable[Any], names: Names) -> None:
        self._names, self._words = names, names.words | {"__wrapped__"}
        self.modules: list[nn.Module] = []
        self.containers: list[tuple[str, Any]] = []  # of which all entries count
        self.spaces: list[tuple[Mapping[str, Any], Set[str]]] = []  # of which only these names count
        self.readers: list[tuple[str, Callable[[], Any]]] = []
        self.numbers = {*names.numbers}
        waiting = [("an argument", root) for root in roots]
        waiting += [("a hook", hooks) for hooks in torch_private.GLOBAL_MODULE_HOOKS]
        waiting += [(name, sys.modules.get(name)) for name in names.imports]
        waiting += [entry for space, read in names.variables.values() for entry in self._named(space, read)]
        if not self._words.isdisjoint(("environ", "getenv")):
            self.readers += [(key, functools.partial(os.getenv, key)) for key in filter(str.isupper, self._words)]
        seen = {}
        while waiting:
            name, held = waiting.pop()
            if type(held) is int:
                self.numbers.add(held)
            elif not (isinstance(held, (*SCALARS, torch.Tensor)) or id(held) in seen):
                seen[id(held)] = held
                waiting += self._parts(name, held)

    def _named(self, space: Mapping[str, Any], words: Set[str]) -> Iterable[tuple[str, Any]]:
        self.spaces.append((space, words))
        return entries_of(space, words).items()

    def _read(self, name: str, read: Callable[[], Any]) -> tuple[str, Any]:
        self.readers.append((name, read))
        return name, read()

    def _parts(self, name: str, held: Any) -> Iterator[tuple[str, Any]]:
        kind, words = type(held), self._words
        if issubclass(kind, (type, types.ModuleType)):
            if not is_library(held.__module__ if issubclass(kind, type) else held.__name__):
                yield from self._named(vars(held), words)
            yield from ((name, base) for base in (held.__bases__ if issubclass(kind, type) else ()))
            return
        yield name, kind
        yield from ((name, getattr(held, part)) for part in _PARTS.get(kind, ()))
        if issubclass(kind, (dict, list, set, tuple)):
            _require_small(name, len(held))
            if not issubclass(kind, tuple):
                self.containers.append((name, held))
            yield from ((name, own) for own in entries_of(held).values())
        elif kind.__module__ == "numpy" and hasattr(held, "tobytes"):
            _require_small(name, held.size)
            yield self._read(name, held.tobytes)
        elif kind is contextvars.ContextVar:
            yield self._read(name, functools.partial(held.get, ABSENT))
        elif kind is types.FunctionType and held.__code__ in self._names.codes:
            yield name, (held.__defaults__, held.__kwdefaults__)
            for free, cell in zip(held.__code__.co_freevars, held.__closure__ or (), strict=True):
                yield self._read(free, functools.partial(_attribute, cell, "cell_contents"))
        if issubclass(kind, nn.Module):
            self.modules.append(held)
            yield from ((name, own) for own in replay_private.members_of(held))
            yield from entries_of(vars(held), words).items()
        elif type(space := getattr(held, "__dict__", None)) is dict:
            yield from self._named(space, words)
        for slot in words.intersection(key for own in kind.__mro__ for key in vars(own).get("__slots__", ())):
            yield self._read(slot, functools.partial(_attribute, held, slot))


def _require_small(name: str, size: int) -> None:
    if size > _MOST_ENTRIES:
        raise Refusal(
            f"a function that can read `{name}`",
            f"each call would have to check its {size:,} entries for changes. Keep them in a tensor",
        )


def _attribute(held: Any, name: str) -> Any:
    try:
        return getattr(held, name)
    except (AttributeError, ValueError):  # a slot or a cell that is not assigned yet
        return ABSENT


def entries_of(held: Any, words: Set[str] | None = None) -> dict[Any, Any]:
    if words is not None:
        return {word: held[word] for word in sorted(words & held.keys())}
    if isinstance(held, dict):
        return dict(dict.items(held))  # a subclass might make a new entry each time
    return {own: own for own in held} if isinstance(held, set) else dict(enumerate(held))
