"""Copies that stand where a dense tensor gives a view, such as `x[:, 1:]` and `x[:, 0]`.

A jagged one has an `_origin`, which its operators consult. No code of ours runs when a plain one is used, so that is
watched from the other side: an edit of its base refills it, and a reading of its base reports an edit of it.
Memory is the key on both sides, which covers every view of the copy and of the base.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache

Memory = weakref.ref[torch.UntypedStorage]
STALE = "this JaggedTensor is a copy, and its base has had an inplace edit since; take it again, or clone() it first"


def _gone() -> None:
    """A weak reference to nothing."""


class _Counter:
    """Stands in for the version counter that an inference tensor lacks. It sees only a JaggedTensor's edits."""

    _version = 0
    is_exposed = False  # a plain alias has been handed out


_counters: weakref.WeakKeyDictionary[torch.UntypedStorage, _Counter] = weakref.WeakKeyDictionary()


def counter_of(values: torch.Tensor) -> Any:
    """What counts the edits of `values`, as `version_of` reads them, without keeping their memory alive."""
    if values.is_inference():
        return _counters.setdefault(values.untyped_storage(), _Counter())
    return values if torch_private.is_traced(values) else torch_private.version_probe(values)


def count_edit(values: torch.Tensor) -> None:
    if _counters and (counter := _counters.get(values.untyped_storage())) is not None:
        counter._version += 1


def memory_of(x: Any) -> Memory:
    """The memory that a tensor would share if it were dense."""
    origin = getattr(x, "_origin", None)
    return (origin and origin.memory) or weakref.ref(values_of(x).untyped_storage())


def values_of(x: Any) -> torch.Tensor:
    return vars(x).get("_values", x)


class ReadOnly:
    """The origin of a jagged copy that refuses edits, and refuses to be read once `base` has had one."""

    memory: Memory | None = None
    original: Callable[[], "ReadOnly | None"] = staticmethod(_gone)  # weakly, the one that this was detached from
    on_plain_copy: Callable[[torch.Tensor], None] | None = None  # for a dense base, whose uses pass no rule

    def __init__(self, reason: str, base: torch.Tensor | None = None) -> None:
        self.reason = reason
        if base is not None:
            origin = getattr(base, "_origin", None)
            self.counter: Any = origin.counter if origin and origin.memory else counter_of(values_of(base))
            self.memory, self.version = memory_of(base), torch_private.version_of(self.counter)
            hash(self.memory)  # which it can no longer compute once the base is freed

    def is_stale(self) -> bool:
        return self.memory is not None and torch_private.version_of(self.counter) != self.version

    def refresh(self) -> None:
        """Before a reading."""
        if self.is_stale():
            raise RuntimeError(STALE)

    def can_refresh(self, recorded: bool) -> bool:
        """Whether `refresh` will take in an edit of the base, which autograd records or not."""
        return False

    def require_editable(self, x: Any, recorded: bool) -> None:
        # To torch.compile this error is a graph break, after which the real slice takes the edit.
        raise NotImplementedError(
            f"this JaggedTensor cannot pass an in-place edit on, as {self.reason}; "
            "clone() it first, or assign to the base"
        )

    def detached(self) -> "ReadOnly":
        """The origin of a detached alias."""
        return self


OUTSIDE_GRAPH = ReadOnly("it is a copy whose base is outside the compiled graph")


@dataclasses.dataclass
class PlainCopy:
    """A column, or the values of a jagged copy that have been handed out. Its references are weak."""

    counter: Any
    version: int  # the last that the base has taken in
    column: Callable[[], torch.Tensor | None] = _gone
    origin: Callable[[], ReadOnly | None] = _gone  # of the jagged copy
    source: Callable[[], Any] = _gone  # the JaggedTensor that gave it last, at `index`
    index: tuple[Any, ...] = ()

    def settle(self) -> None:
        self.version = torch_private.version_of(self.counter)

    def refiller(self, recorded: bool) -> Callable[[], None] | None:
        """What brings it up to date after an edit of its base, or None if nothing can."""
        column, source = self.column(), self.source()
        origin = self.origin() if column is None else source is not None and source._origin
        if origin and not origin.can_refresh(recorded):
            return None
        if column is None or source is None:
            return origin.refresh if origin else None
        if recorded and torch_private.refuses_edits(source):  # such a view cannot be read after the edit
            return None

        def take_again() -> None:
            with torch_private.torch_function_on(), torch.set_grad_enabled(recorded):
                column.copy_(source[self.index])
            self.settle()

        return take_again


watched: dict[Memory, dict[Memory, PlainCopy]] = {}


def watch(x: Any, column: torch.Tensor) -> torch.Tensor:
    """`column`, a copy of a part of the JaggedTensor `x`, in a form that counts its edits."""
    with offsets_cache.counting_edits():
        # Views of it keep it alive only if it is no view itself.
        column = column.clone() if column.is_inference() or torch_private.view_base(column) is not column else column
    _enter(x, column).column = weakref.ref(column)
    return column


def watch_values(x: Any) -> None:
    """Before the values of a jagged copy are handed out."""
    _enter(x, x._values).origin = weakref.ref(x._origin.original() or x._origin)


def _enter(x: Any, copy: torch.Tensor) -> PlainCopy:
    with offsets_cache.counting_edits():
        # The first trace has reported any lost edit. Later ones free what is not used again, as eager code does.
        counter: Any = _Counter() if torch_private.is_functional(copy) else counter_of(copy)
    if x._origin is not None and x._origin.on_plain_copy is not None:
        x._origin.on_plain_copy(copy)
    entry = PlainCopy(counter, torch_private.version_of(counter))
    # A read-only result may lie in its base's own memory, and then needs no watching.
    if (storage := memory_of(x)()) is None or storage is copy.untyped_storage():
        return entry
    return watched.setdefault(weakref.ref(storage, _forget), {}).setdefault(weakref.ref(copy.untyped_storage()), entry)


def _forget(memory: Memory) -> None:
    watched.pop(memory, None)


def entry_of(x: Any, copy: Any) -> PlainCopy | None:
    """The entry of `copy`, if it is a plain copy of a part of `x` or a view of one."""
    if (
        not watched
        or type(copy) not in (torch.Tensor, *torch_private.TRACING_TENSORS)
        or copy.layout is not torch.strided
    ):
        return None
    return watched.get(memory_of(x), {}).get(weakref.ref(copy.untyped_storage()))


def require_no_lost_edit(x: Any, forget: bool = True) -> None:
    """With `forget`, a lost edit is reported only once."""
    if (memory := memory_of(x)) in watched:
        _require_no_lost_edit(memory, forget)


def _require_no_lost_edit(memory: Memory, forget: bool) -> None:
    copies = watched.get(memory, {})
    for key, entry in list(copies.items()):
        is_freed = key() is None  # asked first, so that its version is final
        if entry.counter._version != entry.version:
            if forget:
                entry.settle()
            raise RuntimeError(
                "an earlier inplace edit did not reach this JaggedTensor, as a column such as x[:, 0], or a row or the "
                "values of x[:, 1:], is a copy; assign instead, as in x[:, 0] = 0, or clone() it before editing it"
            )
        if is_freed:
            copies.pop(key, None)
        elif key in watched:
            _require_no_lost_edit(key, forget)
    if not copies:
        _forget(memory)


def _live_copies(memory: Memory) -> Iterator[tuple[Memory, PlainCopy]]:
    """Each comes before the copies of any JaggedTensor that was built on it."""
    for key, entry in list(watched.get(memory, {}).items()):
        if key() is not None:
            yield key, entry
            yield from _live_copies(key)


def refillers(x: Any, recorded: bool) -> list[Callable[[], None]]:
    """Before an edit of `x`: what will show it in the plain copies that are alive. Raises if one would miss it."""
    own, memory = weakref.ref(x._values.untyped_storage()), memory_of(x)
    copies = {key: entry for key, entry in _live_copies(memory) if key != own}
    found = [refill for entry in copies.values() if (refill := entry.refiller(recorded)) is not None]
    # A JaggedTensor cannot follow the history of the copy that it was built on.
    if len(found) < len(copies) or (recorded and any(key not in watched[memory] for key in copies)):
        raise NotImplementedError(
            "this JaggedTensor cannot be edited in place while a plain copy that stands for a view of it is alive, "
            "such as a row or the values of x[:, 1:]; clone() that where you take it, or use the out-of-place operator"
        )
    return found
