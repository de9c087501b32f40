"""Arithmetic on plain and symbolic sizes, and the mark by which a reshape knows a ragged one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private


class Bound(int):
    """The bound of a ragged axis, or an integer computed from one, as rules see it. A user gets a `RaggedSize`."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _marking(operation: Callable[..., Any]) -> Callable[..., Any]:
    def run(*operands: Any) -> Any:
        result = operation(*operands)
        return result if result is NotImplemented else Bound(result)

    return run


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv"):
    setattr(Bound, f"__{_name}__", _marking(getattr(int, f"__{_name}__")))


def ragged_places(shape: Sequence[int], bounds: Sequence[int]) -> tuple[int, ...]:
    """Which of these sizes came from a ragged axis. In a compiled graph they share a symbol with one of `bounds`."""
    return tuple(
        place
        for place, size in enumerate(shape)
        if type(size) is Bound or (type(size) is torch.SymInt and torch_private.shares_symbol(size, bounds))
    )


def larger(first: int, second: int) -> int:
    """`max`, without fixing the order of two symbolic sizes."""
    return max(first, second) if type(first) is type(second) is int else torch.sym_max(first, second)


def smaller(first: int, second: int) -> int:
    return min(first, second) if type(first) is type(second) is int else torch.sym_min(first, second)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * larger(size, 1))
    return strides[::-1]


def resolve_sizes(sizes: Sequence[int], count: int) -> list[int] | None:
    """`sizes`, with any -1 worked out, if they can hold exactly `count` elements."""
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and known != 0 and count % known == 0:
        return [count // known if size == -1 else size for size in sizes]
    return list(sizes) if -1 not in sizes and known == count else None
