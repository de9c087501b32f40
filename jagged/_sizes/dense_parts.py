"""Parts of a dense tensor by a ragged size, such as `cache[:, T : T + 1]`: copies, where a dense batch has views.

Each keeps the mode on for as long as both memories are. So every edit of either is seen, and is
repeated on the other or refused.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._sizes.forms import is_edit
from jagged._sizes.uses import Use, call_again
from jagged._tensor import rule_table, watch
from jagged._tensor.copied_views import Memory, memory_of
from jagged._tensor.sizes import leaves_of
from jagged._tensor.tensor import JaggedTensor


class _Part(NamedTuple):
    """Its references are weak, since the history of the base may come to hold the copy."""

    memories: Sequence[Memory]  # of the copy and of the base
    tensors: Sequence[weakref.ref[torch.Tensor]]  # the two, if an index leads from one to the other
    index: Any
    lease: watch.Lease


parts: dict[int, _Part] = {}


def linked(use: Use, copy: Any) -> torch.Tensor:
    """Watch the result of a view operator or of indexing, unless that copies on a dense batch too."""
    base, index = use.args[0] if use.args else None, use.args[1] if use.name == "__getitem__" else None
    if not _has_memory(base) or len(use.tensors) > 1 or list in map(type, index if type(index) is tuple else [index]):
        return copy
    if type(copy) is JaggedTensor and copy._origin is not None:
        copy._origin.on_plain_copy = functools.partial(_link, memory_of(base), (), None)
    elif type(copy) is torch.Tensor:
        _link(memory_of(base), () if index is None else (weakref.ref(copy), weakref.ref(base)), index, copy)
    return copy


def _link(base: Memory, tensors: Sequence[Any], index: Any, copy: torch.Tensor) -> None:
    if (storage := base()) is not None:
        key = id(own := copy.untyped_storage())
        memories = [weakref.ref(each, lambda _: parts.pop(key, None)) for each in (own, storage)]
        parts[key] = _Part(memories, tensors, index, watch.held() or watch.lease())


def passing_edits_on(run: Callable[[], Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call, and repeat what it does to a part or to its base on the other."""
    name = rule_table.name_of(func)
    with torch_private.no_torch_function():
        edits = is_edit(name, kwargs) and not torch_private.edits_form(name)
        targets = leaves_of([kwargs.get("out"), *(args or [*kwargs.values()])[: int(edits)]])
        edited = {id(x.untyped_storage()) for x in targets if _has_memory(x)}
    met = [(key, part) for key, part in [*parts.items()] if any(id(own()) in edited for own in part.memories)]
    for _, part in met:
        if not part.tensors or any(tensor() is None for tensor in part.tensors):
            raise NotImplementedError(
                f"{name}: a part of a dense tensor that was taken by the size of a ragged axis is a copy, and here one "
                "of the two would miss an edit of the other; assign to the base, as in cache[:, T] = 0, and clone() "
                "the part where you take it"
            )
    result = run()
    for key, part in met:
        copy, base = (tensor() for tensor in part.tensors)
        del parts[key]  # so that the edit does not come back
        try:
            if key in edited:
                call_again(torch.Tensor.__setitem__, base, part.index, copy)
            else:
                call_again(torch.Tensor.copy_, copy, call_again(torch.Tensor.__getitem__, base, part.index))
        finally:
            parts[key] = part
    return result


def _has_memory(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
