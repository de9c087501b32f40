"""What a function reads beside its arguments. A recording holds only while all of it stays the same."""

import dis
import functools
import inspect
import operator
import types
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import torch
from torch import nn

from jagged._base import replay_private, torch_private

_form = operator.attrgetter("requires_grad", "dtype")
_ABSENT = object()
_LONGEST_LIST = 256  # a longer one holds data, not settings


class Attributes:
    """The attributes of some modules and their parts, and the variables that a function names, at one time."""

    def __init__(self, function: Any, modules: Iterable[nn.Module]) -> None:
        self._variables = [*_variables_of(function, set())]
        named = [read() for _, read in self._variables]
        roots = [own for own in (function, *modules, *named) if isinstance(own, nn.Module)]
        self.modules = [*{id(own): own for root in roots for own in root.modules()}.values()]
        seen: set[tuple[int, str]] = set()
        for own in self.modules:
            self._variables += _settings_of(own, _words_of_class(type(own)), seen)  # type: ignore[arg-type]
        self._dicts = [each for own in self.modules for each in (vars(own), *replay_private.members_of(own))]
        self._copies = [*map(dict, self._dicts)]
        held: list[Any] = [
            (own, key, x) for own in self._dicts for key, x in own.items() if isinstance(x, torch.Tensor)
        ]
        self._holders, self._keys, self._tensors = ([entry[at] for entry in held] for at in range(3))
        self._values = [read() for _, read in self._variables]

    def are_current(self) -> bool:
        """Asked at every call, so the loops over modules are Python's own."""
        if not all(map(operator.is_, map(dict.get, self._holders, self._keys), self._tensors)):
            return False
        try:
            return self._dicts == self._copies and all(
                map(_same, (read() for _, read in self._variables), self._values)
            )
        except (RuntimeError, ValueError):  # a number became a tensor or an array
            return False

    def changed(self) -> Iterator[str]:
        for own, copy in zip(self._dicts, self._copies, strict=True) if not self.are_current() else ():
            yield from (str(key) for key in {*own, *copy} if not _same(own.get(key, _ABSENT), copy.get(key, _ABSENT)))
        pairs = zip(self._variables, self._values, strict=True)
        yield from (name for (name, read), old in pairs if not _same(read(), old))

    def restore(self) -> None:
        """Undo what a run on made-up sizes did to the modules, as by growing a cache."""
        for own, copy in zip(self._dicts, self._copies, strict=True) if not self.are_current() else ():
            own.clear()
            own.update(copy)


def _same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is tuple and first is not second:
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)


def _variables_of(function: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The name and a reader of each variable, and of each attribute or entry of one that the function's code names."""
    if isinstance(function, functools.partial):
        yield from _variables_of(function.func, seen)
    owner = getattr(function, "__self__", None)
    function = getattr(function.forward if isinstance(function, nn.Module) else function, "__func__", function)
    if type(function) is not types.FunctionType or id(function) in seen:
        return
    seen.add(id(function))
    codes = [*_codes_in(function.__code__)]
    loaded = {own.argval for code in codes for own in dis.get_instructions(code) if own.opname == "LOAD_GLOBAL"}
    readers: dict[str, Any] = {name: functools.partial(function.__globals__.get, name) for name in sorted(loaded)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        readers[name] = functools.partial(_contents, cell)
    words = _words_in(function.__code__)
    for name, read in {**readers, "self": lambda: owner}.items():
        yield name, read
        if type(held := read()) is types.FunctionType:
            if held.__globals__ is function.__globals__ or hasattr(function, "__wrapped__"):
                yield from _variables_of(held, seen)
        else:
            yield from _settings_of(held, words, set())


def _settings_of(held: Any, words: Set[str], seen: set[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    """What can be reached from `held` by these names, such as `model.config.scale`."""
    if isinstance(held, (types.ModuleType, types.FunctionType, type, torch.Tensor)):
        return
    entries = held if type(held) is dict else getattr(held, "__dict__", {})
    is_module = isinstance(held, nn.Module)  # whose own attributes are compared all at once
    entries = entries | dict(held.named_children()) if is_module else entries
    for word in sorted(words & entries.keys()):
        if (id(held), word) not in seen:
            seen.add((id(held), word))
            yield from () if is_module else [(word, functools.partial(entries.get, word))]
            if type(entries[word]) is list and len(entries[word]) <= _LONGEST_LIST:
                yield word, functools.partial(tuple, entries[word])
            yield from _settings_of(entries[word], words, seen)


@functools.cache
def _words_of_class(kind: Any) -> frozenset[str]:
    """The names in a module's `forward`, and in the methods that those lead to. Torch's own hold no settings."""
    words: set[str] = set()
    waiting = ["forward"]
    while waiting:
        method = inspect.unwrap(inspect.getattr_static(kind, waiting.pop(), None))  # type: ignore[arg-type]
        if type(method) is types.FunctionType and not method.__module__.startswith(("torch.", "jagged.")):
            new = _words_in(method.__code__) - words
            words |= new
            waiting += new
    return frozenset(words)


def _words_in(code: types.CodeType) -> set[str]:
    return {word for own in _codes_in(code) for word in (*own.co_names, *own.co_consts) if type(word) is str}


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes_in(inner) if type(inner) is types.CodeType else ()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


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
        return self._attributes.are_current() and self._read() == self._facts
