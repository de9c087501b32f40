"""Calls on a dense batch in which some rows have no value. They may keep rows apart, or write the other rows back."""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._sizes.follow import follow
from jagged._sizes.uses import Use, as_number
from jagged._structure.ambiguity import set_origin
from jagged._tensor import dispatch
from jagged._tensor.some_rows import Missing, SomeRows, can_change_kind, without_rows
from jagged._tensor.tensor import JaggedTensor

_SIZES = ("size", "numel", "nelement", "__len__")
_OVERWRITES = ("copy_", "zero_", "fill_")


def resolve(use: Use) -> Any:
    partial = [x for x in use.tensors if type(x) is SomeRows]
    if not partial:
        return NotImplemented
    if use.name in _SIZES:
        return use.run(as_number)
    target = use.args[0] if use.is_edit else None
    if use.name == "__setitem__" and isinstance(target, JaggedTensor) and use.tensors[1:] == [use.args[2]]:
        return dispatch.call(use.func, *use.args)
    refusal = partial[0]._missing.error(use.name)
    is_dense = all(type(x) in (SomeRows, torch.Tensor, torch.nn.Parameter) for x in use.tensors)
    if not is_dense or use.numbers or "out" in use.kwargs or torch_private.edits_form(use.name):
        raise refusal
    if target is not None and type(target) is not SomeRows and not can_change_kind(target):
        raise refusal
    read = [x for x in partial if x is not target or use.name not in _OVERWRITES]
    rows = frozenset().union(*(x._missing.rows for x in read))
    missing = Missing(rows, read[0]._missing.cause) if read else None
    if type(target) is SomeRows and rows > target._missing.rows and torch_private.has_aliases(target):
        raise refusal

    def labelled(x: Any) -> torch.Tensor:
        axes = follow(use.step, x.shape) if isinstance(x, torch.Tensor) else None
        if missing is not None:
            if not axes or len(axes) > 1 or any(x.size(dim) != label.size for dim, label in axes.items()):
                raise refusal
            set_origin(x, axes)
        return without_rows(x, missing)

    if target is not None:
        labelled(target)
        return use.run(as_number)
    result = use.run(as_number)
    return type(result)(map(labelled, result)) if type(result) is tuple else labelled(result)
