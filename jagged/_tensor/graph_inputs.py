"""Follow the edits that a graph makes to the wrappers it was given, while the compiler traces it."""

import weakref
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private

# For each compilation, the wrappers that have entered its graph.
_entered: weakref.WeakKeyDictionary[object, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def inner_tensors(wrapper: Any) -> list[Any]:
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def enter(wrapper: Any) -> None:
    if (compilation := dynamo_private.compilation_of(wrapper._values)) is None:
        return
    _entered.setdefault(compilation, []).append(weakref.ref(wrapper))
    editable = (inner for inner in inner_tensors(wrapper) if not inner.is_inference())
    _versions_on_entry(compilation).extend((inner, torch_private.version_of(inner)) for inner in editable)


def _versions_on_entry(compilation: object) -> list[tuple[torch.Tensor, int]]:
    """Kept on the compilation, since its fake tensors would keep it alive as a key."""
    return vars(compilation).setdefault("_jagged_versions_on_entry", [])  # type: ignore[no-any-return]


def was_edited(inner: torch.Tensor) -> bool:
    """Of an input's fake inner tensor. If the input has history, that is an alias of what entered."""
    entries = _versions_on_entry(dynamo_private.compilation_of(inner))
    return any(
        torch_private.version_of(x) != version and torch_private.share_storage(x, inner) for x, version in entries
    )


def refuse_export(values: torch.Tensor) -> None:
    """Call before reading values. When a wrapper enters, torch does not yet say that it is exporting."""
    compilation = dynamo_private.compilation_of(values)
    if compilation is not None and compilation in _entered and torch.compiler.is_exporting():
        raise NotImplementedError(
            "torch.export cannot take a JaggedTensor as an input; pass its values and offsets, and build it inside"
        )


def require_editable(values: torch.Tensor) -> None:
    """Call before an edit that autograd is to record."""
    compilation = dynamo_private.compilation_of(values)
    inputs = () if compilation is None else (reference() for reference in _entered.get(compilation, ()))
    if any(wrapper is not None and torch_private.share_storage(wrapper._values, values) for wrapper in inputs):
        # Torch would expect a padded gradient for it, or leave the edit out of its history. This breaks the graph.
        raise NotImplementedError(
            "a compiled graph cannot edit a JaggedTensor that it was given if autograd must follow the edit; "
            "use the out-of-place operator, or compile without fullgraph"
        )
