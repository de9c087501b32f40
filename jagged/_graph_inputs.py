"""Notice when a compiled graph edits one input and then reads another that should show the edit.

The compiler takes wrappers for independent, even if one is a view or a slice of the other, as after a graph break.
"""

import weakref
from typing import Any

import torch

from jagged import _compiler, _torch

# For each compilation, the wrappers that have entered its graph, with the version of their values on entry.
_entered: weakref.WeakKeyDictionary[object, list[tuple[weakref.ref[Any], int]]] = weakref.WeakKeyDictionary()


def enter(wrapper: Any) -> None:
    values = wrapper._values
    if (compilation := _compiler.compilation_of(values)) is not None and not values.is_inference():
        _entered.setdefault(compilation, []).append((weakref.ref(wrapper), _torch.version_of(values)))


def require_current(values: torch.Tensor, is_slice: bool = False) -> None:
    """Before a reading of a compiler's stand-in. Any input may be the base of one that `is_slice`."""
    compilation, edited = _compiler.compilation_of(values), []
    for reference, version in () if compilation is None else _entered.get(compilation, ()):
        if (wrapper := reference()) is not None and (is_slice or _torch.share_storage(wrapper._values, values)):
            edited.append(_torch.version_of(wrapper._values) != version)
    if len(edited) > 1 and any(edited):
        # To torch.compile this error is a graph break, after which the real tensors agree.
        raise NotImplementedError(
            "a compiled graph cannot edit one JaggedTensor that it was given and then read another that may be a view "
            "or a slice of it; take the view inside the graph, or compile without fullgraph"
        )
