"""Comparisons of ragged sizes. They go by the bounds, except in code that is run under `rows_must_agree`."""

import contextlib
import dis
import operator
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from jagged._structure import offsets_cache
from jagged._tensor.shapes import is_model
from jagged._tensor.sizes import RaggedSize

_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)
_noted: ContextVar[list[int | None] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[int | None]]:
    """Collect the comparisons that no two trials at other sizes would show: for equality, or of two batches' sizes.

    Each is how far a size was from the number that it met, or None if it met another size.
    """
    noted: list[int | None] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _note(noted: list[int | None], name: str, size: RaggedSize, other: Any) -> None:
    if type(other) is RaggedSize and {*other.formula.lengths()} != {*size.formula.lengths()}:
        noted.append(None)
    elif type(other) is int and name in ("__eq__", "__ne__"):
        noted.append(other - size.value)


@contextlib.contextmanager
def rows_must_agree(refusal: str) -> Iterator[None]:
    """Within, a comparison gives the answer that all rows give, or raises with this message."""
    token = _refusal.set(refusal)
    try:
        yield
    finally:
        _refusal.reset(token)


def _is_in_min_or_max(caller: FrameType) -> bool:
    """These compare from within a call, where a branch has an instruction of its own."""
    code = caller.f_code
    is_named = "min" in code.co_names or "max" in code.co_names
    return is_named and "CALL" in dis.opname[code.co_code[caller.f_lasti]] and is_model(code)


def _note_minimum(size: RaggedSize, limit: int) -> None:
    if (length := size.formula.length) is not None:
        knowledge = offsets_cache.known(length.axis.offsets)
        knowledge.minima = (*{*knowledge.minima, limit},)


def _define(name: str) -> None:
    at_bounds, compare = getattr(RaggedSize, name), getattr(operator, name)

    def method(size: RaggedSize, other: Any) -> Any:
        if (noted := _noted.get()) is not None and is_model(sys._getframe(1).f_code):
            _note(noted, name, size, other)
        is_within = name in ("__lt__", "__gt__") and type(other) is int and 1 < other <= size.value
        if is_within and _is_in_min_or_max(sys._getframe(1)):
            if other == size.value and size.formula.grows():  # a tie, in which T is the smaller for every row
                return name == "__lt__"
            _note_minimum(size, other)
        if _refusal.get() is None or not isinstance(other, (int, float)) or not is_model(sys._getframe(1).f_code):
            is_with_0 = size.value == 0 and type(other) is int and other == 0  # as in `if padding > 0`
            return at_bounds(int(bool(size)) if is_with_0 else size, other)
        answers = compare(size.formula.on_host(), other.formula.on_host() if type(other) is RaggedSize else other)
        if answers.any() and not answers.all():
            raise ValueError(_refusal.get())
        return bool(answers.any())

    setattr(RaggedSize, name, method)


for _name in "eq ne lt le gt ge".split():
    _define(f"__{_name}__")
