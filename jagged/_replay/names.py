"""The names and numbers in the Python code that a function runs, which tell what it can depend on."""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

# These hold no settings of a model.
_LIBRARIES = {"torch", "triton", "sympy", "numpy", "jagged", "jagged_kernels", *sys.stdlib_module_names} - {"__main__"}


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class Names:
    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.words: set[str] = set()  # attributes, variables, functions and strings
        self.numbers: set[int] = set()
        self.variables: dict[int, tuple[dict[str, Any], set[str]]] = {}  # each file's globals, and which are read
        self.imports: set[str] = set()

    def note(self, frame: FrameType, *_: Any) -> None:
        if is_library((space := frame.f_globals).get("__name__")):
            return
        self.codes.add(code := frame.f_code)
        variables, imports, constants = _contents(code)
        self.variables.setdefault(id(space), (space, set()))[1].update(variables)
        self.imports |= imports
        self.words.update((code.co_name, *code.co_names), (own for own in constants if type(own) is str))
        self.numbers.update(own for own in constants if type(own) is int)


@contextlib.contextmanager
def noting() -> Iterator[Names]:
    names, before = Names(), sys.gettrace()
    sys.settrace(names.note)
    try:
        yield names
    finally:
        sys.settrace(before)


@functools.lru_cache(4096)
def _contents(code: CodeType) -> tuple[set[str], set[str], list[Any]]:
    """The globals that it reads, what it imports, and its constants."""
    instructions = [*dis.get_instructions(code)]
    variables = {own.argval for own in instructions if own.opname == "LOAD_GLOBAL"}
    imports = {own.argval for own in instructions if own.opname == "IMPORT_NAME"}
    constants = [own.argval for own in instructions if own.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    constants += [part for own in constants if type(own) in (tuple, frozenset) for part in own]
    return variables, imports, constants
