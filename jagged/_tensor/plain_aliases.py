"""Plain tensors that share a JaggedTensor's memory while there is no history to connect them.

Autograd takes the two for unrelated, so the history that an edit gives to one would be missing from the other.
"""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jagged._base import torch_private
from jagged._tensor import copied_views

_handed_out = WeakIdKeyDictionary()  # the base of each alias, and weakly the tensor whose history it stands for


def hides_history(x: torch.Tensor) -> bool:
    """Whether `x` is an alias of values with history, or a view of one. Taken without gradients, it shows none."""
    source = getattr(x, "_source", None)
    return getattr(torch_private.view_base(x), "_hides_history", False) or bool(source and source.is_tracked())


def standing_for_history(alias: torch.Tensor) -> torch.Tensor:
    """The base of a view that a Function returns, so that a view of that taken without gradients refuses edits too."""
    if not (torch_private.is_traced(copied_views.values_of(alias)) or alias.is_inference()):
        with torch_private.no_torch_function():
            alias.requires_grad_()._hides_history = True  # type: ignore[attr-defined]
    return alias


def hand_out(x: Any, alias: torch.Tensor) -> torch.Tensor:
    """A view of `alias`, a new detached alias of the values of `x`, as a dense view taken without gradients is."""
    if alias.is_inference():
        copied_views.counter_of(x._values).is_exposed = True
        return alias
    if x.requires_grad or hides_history(x):
        alias.requires_grad_()  # so that torch refuses an edit with gradients on
    elif alias.is_floating_point() or alias.is_complex():
        _handed_out[alias] = weakref.ref(_owner(x))
    with torch.no_grad():
        return torch.ops.aten.alias.default(alias)


def _owner(x: Any) -> torch.Tensor:
    """What holds the history of `x`. Several JaggedTensors may be built on the same values."""
    return torch_private.view_base(x) if x._source is None else x._source.base


def require_none_handed_out(x: torch.Tensor) -> None:
    """Before an edit gives `x` its first history."""
    base = _owner(x)
    if any(owner() is base for owner in list(_handed_out.values())):
        raise NotImplementedError(
            "this inplace edit gives a JaggedTensor history, which a row, values() or a flattened view that was taken "
            "earlier and is still alive would miss; take that afterwards, clone() it, or use the out-of-place operator"
        )


class Source:
    """The values that a JaggedTensor was built on without taking history from them. Its views share this object."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values, self.base = values, torch_private.view_base(values)
        self.node = self.base.grad_fn  # only an edit changes it
        self.follows = False  # its history is that of the JaggedTensor

    def require_current(self) -> None:
        if self.base.grad_fn is not self.node:
            raise RuntimeError(
                "the values that this JaggedTensor was built on have gained history from an inplace edit since; "
                "build it after the edit, or edit the JaggedTensor itself"
            )

    def is_tracked(self) -> bool:
        """Whether it has history of its own."""
        return (self.base.requires_grad or self.values.requires_grad) and not self.follows

    def can_follow(self) -> bool:
        return not (self.is_tracked() or torch_private.refuses_edits(self.values))

    def follow(self, edited: torch.Tensor) -> None:
        """Take the history of `edited`, the same memory, as the base of a dense view would."""
        with torch_private.keeping_versions(self.values):
            self.values.copy_(edited)
        self.node, self.follows = self.base.grad_fn, True
