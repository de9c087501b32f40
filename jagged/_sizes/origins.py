"""Note where the dense tensors of watched calls come from: from the rows, or from nothing that has a batch axis."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._sizes.follow import follow
from jagged._sizes.forms import Step
from jagged._sizes.uses import form_of
from jagged._structure.ambiguity import origin_of, set_origin
from jagged._tensor import rule_table, watch
from jagged._tensor.sizes import BatchSize
from jagged._tensor.tensor import JaggedTensor

_ONLY_FIRST = ("to", "type_as")  # the other operand gives a dtype or a device
_COPY = "_jagged_copy"  # an attribute
_AUGMENTED = ("add_", "sub_", "mul_", "div_")  # an assignment follows, as in `x[:, T] += 1`


def _is_lost(name: str) -> bool:
    return name == "__setitem__" or not (name.endswith("__") or name in (*_AUGMENTED, "requires_grad_"))


def marked_as_copy(copy: Any) -> Any:
    """Mark a plain copy, where a dense batch gives a view."""
    if type(copy) is torch.Tensor:
        vars(copy)[_COPY] = True
    return copy


def remember(func: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any], result: Any) -> None:
    """For a call with no ragged size, which gave a plain tensor or a tuple."""
    name, tensors = rule_table.name_of(func), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if tensors and name.endswith("_") and _COPY in vars(tensors[0]) and _is_lost(name):
        raise NotImplementedError(
            f"{name}: this tensor was indexed by the size of a ragged axis, so it is a copy and its base would miss "
            "the edit; assign instead, as in x[:, T // 2] = 0, or clone() it first"
        )
    tensors = [] if name.startswith("new_") else tensors[:1] if name in _ONLY_FIRST else tensors
    origins = [{} if type(x) is torch.nn.Parameter else isinstance(x, JaggedTensor) or origin_of(x) for x in tensors]
    if None in origins and watch.share_buffers():
        origins = [origin_of(x) if own is None else own for x, own in zip(tensors, origins, strict=True)]
    step = Step(func, name, args, kwargs, form_of) if any(origins) or BatchSize in map(type, leaves) else None
    for x in result if isinstance(result, tuple) else (result,):
        if type(x) is not torch.Tensor:
            continue
        if step is None:
            set_origin(x, None if None in origins else {})
        elif axes := follow(step, x.shape):
            set_origin(
                x, axes if len(axes) == 1 and all(x.size(dim) == own.size for dim, own in axes.items()) else None
            )
        elif any(x is operand for operand in tensors[:1]):
            set_origin(x, None)


def may_have_batch(tensor: torch.Tensor, rows: int) -> bool:
    """Whether nothing is known of a plain tensor but that its first size is the number of rows."""
    if type(tensor) is not torch.Tensor or origin_of(tensor) is not None or tensor.shape[:1] != (rows,) or rows == 1:
        return False
    watch.current_pass()
    watch.share_buffers()
    return origin_of(tensor) is None
