"""Notice edits that would go wrong between wrappers that share memory at the edges of a compiled graph.

The compiler takes wrappers for independent, even if one is a view or a slice of the other, as after a graph break.
"""

import weakref
from typing import Any

import torch

from jagged import _compiler, _torch

# For each compilation, the wrappers that have entered its graph, with the version of their values on entry.
_entered: weakref.WeakKeyDictionary[object, list[tuple[weakref.ref[Any], int]]] = weakref.WeakKeyDictionary()
# Memory that a graph has left with several wrappers, each with a history that knows nothing of the others.
_shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def enter(wrapper: Any) -> None:
    values = wrapper._values
    wrapper._has_entered = True
    if (compilation := _compiler.compilation_of(values)) is not None and not values.is_inference():
        _entered.setdefault(compilation, []).append((weakref.ref(wrapper), _torch.version_of(values)))


def require_current(values: torch.Tensor, is_slice: bool = False) -> None:
    """Before a reading of a compiler's stand-in. Any input may be the base of one that `is_slice`."""
    compilation, edited = _compiler.compilation_of(values), []
    entered = () if compilation is None else _entered.get(compilation, ())
    if entered and torch.compiler.is_exporting():
        raise NotImplementedError(
            "torch.export cannot take a JaggedTensor as an input; pass its values and offsets, and build it inside"
        )
    for reference, version in entered:
        if (wrapper := reference()) is not None and (is_slice or _torch.share_storage(wrapper._values, values)):
            edited.append(_torch.version_of(wrapper._values) != version)
    if len(edited) > 1 and any(edited):
        # To torch.compile this error is a graph break, after which the real tensors agree.
        raise NotImplementedError(
            "a compiled graph cannot edit one JaggedTensor that it was given and then read another that may be a view "
            "or a slice of it; take the view inside the graph, or compile without fullgraph"
        )


def is_cut_off(wrapper: Any) -> bool:
    """Whether this is a view of an input that its graph has edited, which the graph would return as a copy."""
    if not _compiler.was_edited_in_graph(wrapper._values):
        return False
    with _torch.no_torch_function():
        return hasattr(wrapper._base, "_has_entered")


def memory_of(wrapper: Any) -> tuple[type, int]:
    """Between wrappers of two classes, eager code cannot pass an edit on either."""
    return type(wrapper), id(wrapper._values.untyped_storage())


def leave(wrapper: Any, memories: set[tuple[type, int]]) -> None:
    """`memories` are those of the graph's inputs and earlier outputs."""
    if (memory := memory_of(wrapper)) in memories:
        _shared.add(wrapper._values.untyped_storage())
    memories.add(memory)


def require_editable(values: torch.Tensor) -> None:
    """Before an edit that autograd is to record."""
    if (compilation := _compiler.compilation_of(values)) is not None:
        inputs = (reference() for reference, _ in _entered.get(compilation, ()))
        if any(wrapper is not None and _torch.share_storage(wrapper._values, values) for wrapper in inputs):
            # Torch would expect a padded gradient for it, or leave the edit out of its history. This breaks the graph.
            raise NotImplementedError(
                "a compiled graph cannot edit a JaggedTensor that it was given if autograd must follow the edit; "
                "use the out-of-place operator, or compile without fullgraph"
            )
    elif _shared and type(values) is torch.Tensor and values.untyped_storage() in _shared:
        raise RuntimeError(
            "a compiled graph returned a view of this JaggedTensor, or it is such a view, and autograd cannot pass an "
            "inplace edit from one to the other; clone() it first, or use the out-of-place operator"
        )
