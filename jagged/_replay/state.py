"""What a function reads beside its arguments. A recording holds only while all of it stays the same."""

import dis
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import torch
from torch import nn

from jagged._base import replay_private, torch_private

_form = operator.attrgetter("requires_grad", "dtype")
_ABSENT = object()
_LONGEST_LIST = 256  # a longer one holds data, not settings
_SCALARS = (int, float, str, bytes, type(None))
_DATA = (*_SCALARS, list, dict, types.MemberDescriptorType)  # in a class, unlike its methods and properties
_LIBRARIES = {"torch", "jagged", "numpy", *sys.stdlib_module_names}


class Attributes:
    """The attributes of some modules and their parts, and the variables that a function names, at one time."""

    def __init__(self, function: Any, modules: Iterable[nn.Module]) -> None:
        functions: set[int] = set()
        self._variables = [*_variables_of(function, functions)]
        named = [read() for _, read in self._variables]
        roots = [own for own in (function, *modules, *named) if isinstance(own, nn.Module)]
        self.modules = [*{id(own): own for root in roots for own in root.modules()}.values()]
        seen: dict[int, set[str]] = {}
        for own in self.modules:
            self._variables += _settings_of(own, _words_of_class(type(own)), seen)  # type: ignore[arg-type]
            if _words_of_class(type(own)):  # type: ignore[arg-type]
                found = _variables_of(inspect.unwrap(type(own).forward), functions)
                self._variables += [(name, read) for name, read in found if not _is_code(read())]
        self._dicts = [each for own in self.modules for each in (vars(own), *replay_private.members_of(own))]
        self._dicts += replay_private.HOOKS_OF_ALL_MODULES
        self._copies, self._classes = [*map(dict, self._dicts)], [*map(type, self.modules)]
        held: list[Any] = [
            (own, key, x) for own in self._dicts for key, x in own.items() if isinstance(x, torch.Tensor)
        ]
        self._holders, self._keys, self._tensors = ([entry[at] for entry in held] for at in range(3))
        self._values = [read() for _, read in self._variables]

    def are_current(self) -> bool:
        """Asked at every call, so the loops over modules are Python's own."""
        if not all(map(operator.is_, map(dict.get, self._holders, self._keys), self._tensors)):
            return False
        if [*map(type, self.modules)] != self._classes:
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
    return first is second or (type(first) is type(second) and type(first) in _SCALARS and first == second)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType)


def _variables_of(function: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The name and a reader of each variable, and of each attribute or entry of one that the function's code names."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound, function = [*bound, *function.args, *function.keywords.values()], function.func
    if isinstance(function, nn.Module):
        function = function.forward
    elif inspect.ismethod(function := function if inspect.isroutine(function) else function.__call__):
        bound.append(function.__self__)
    function = getattr(function, "__func__", function)
    if type(function) is not types.FunctionType or id(function) in seen:
        return
    seen.add(id(function))
    codes = [*_codes_in(function.__code__)]
    loaded = {own.argval for code in codes for own in dis.get_instructions(code) if own.opname == "LOAD_GLOBAL"}
    loaded &= function.__globals__.keys()  # the rest are builtins
    readers: dict[str, Any] = {name: functools.partial(function.__globals__.get, name) for name in sorted(loaded)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        readers[name] = functools.partial(_contents, cell)
    words = _words_in(function.__code__) | {"__call__"}
    bound += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    yield from _settings_of(tuple(bound), words, {})
    for name, read in readers.items():
        yield name, read
        if type(held := read()) is types.FunctionType:
            if held.__globals__ is function.__globals__ or hasattr(function, "__wrapped__"):
                yield from _variables_of(held, seen)
        else:
            yield from _settings_of(held, words, {})


def _settings_of(held: Any, words: Set[str], seen: dict[int, set[str]]) -> Iterator[tuple[str, Any]]:
    """What can be reached from `held` by these names, such as `model.config.scale`, or through short containers."""
    if isinstance(held, (*_SCALARS, types.FunctionType, torch.Tensor)) or words <= seen.setdefault(id(held), set()):
        return
    words = {*words, *_words_of_class(type(held), frozenset(words))}  # type: ignore[arg-type]
    new, seen[id(held)] = words - seen[id(held)], seen[id(held)] | words
    if type(held).__module__ == "numpy" and getattr(held, "size", math.inf) <= _LONGEST_LIST:
        yield "an array", held.tobytes
    if isinstance(held, (list, tuple, set)) and len(held) <= _LONGEST_LIST:
        end = len(held) if "append" in words else None  # what the function itself appends is no setting
        yield from () if isinstance(held, tuple) else [("a list", lambda: tuple(held)[:end])]
        for entry in held:
            yield from _settings_of(entry, words, seen)
    if isinstance(held, dict):
        keys, is_walked = sorted(new & held.keys()), not words.isdisjoint(("items", "values"))
        if (is_walked or words.isdisjoint(held)) and len(held) <= _LONGEST_LIST:
            keys = [*held]
            yield from [("a dict", held.__len__)] if is_walked else ()
        for key in keys:
            yield str(key), functools.partial(dict.get, held, key)  # a subclass might make a new one each time
            yield from _settings_of(dict.get(held, key), words, seen)
    elif not (isinstance(held, types.ModuleType) and _is_library(held.__name__)):
        is_module, is_class = isinstance(held, nn.Module), isinstance(held, type)
        own = {} if is_class else getattr(held, "__dict__", {}) | dict(held.named_children() if is_module else ())
        for word in sorted(new & {*own, *dir(held if is_class else type(held))}):
            if word in own or isinstance(inspect.getattr_static(held, word, _ABSENT), _DATA):
                read = functools.partial(getattr, held, word, _ABSENT)
                yield from () if is_module and word in own else [(word, read)]  # those are compared all at once
                yield from _settings_of(read(), words, seen)


@functools.lru_cache(4096)
def _words_of_class(kind: Any, methods: frozenset[str] = frozenset({"forward"})) -> frozenset[str]:
    """The names in these methods or properties, and in those that they lead to."""
    words: set[str] = set()
    waiting = [*methods]
    while waiting:
        method: Any = inspect.getattr_static(kind, waiting.pop(), None)
        method = method.fget if isinstance(method, property) else method
        if type(method) is types.FunctionType and type(method := inspect.unwrap(method)) is types.FunctionType:
            new = set() if _is_library(method.__module__) else _words_in(method.__code__) - words
            words |= new
            waiting += new
    return frozenset(words)


def _is_library(module: str | None) -> bool:
    """One that holds no settings."""
    return (module or "").partition(".")[0] in _LIBRARIES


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
