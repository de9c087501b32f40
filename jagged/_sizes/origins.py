"""Note where the dense tensors of watched calls come from: from the rows, or from nothing that has a batch axis."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import one_list
from jagged._sizes.follow import follow
from jagged._sizes.forms import Form, Step
from jagged._sizes.uses import as_number, form_of
from jagged._structure import row_order
from jagged._structure.ambiguity import Batch, origin_of, set_origin
from jagged._tensor import rule_table, watch
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.sizes import BatchSize, replaced
from jagged._tensor.tables import Axes
from jagged._tensor.tensor import JaggedTensor

_ONLY_FIRST = ("to", "type_as")  # the other operand gives a dtype or a device
_REORDERINGS = ("__getitem__", "index_select", "gather", "take_along_dim", "flip", "roll")


def remember(func: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any], result: Any) -> None:
    """For a call with no ragged size, which gave a plain tensor or a tuple."""
    name, tensors = rule_table.name_of(func), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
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
        elif name in _REORDERINGS and (axes := _reordered(step, x)):
            set_origin(x, axes)
        elif axes := follow(step, x.shape):
            set_origin(
                x, axes if len(axes) == 1 and all(x.size(dim) == own.size for dim, own in axes.items()) else None
            )
        elif any(x is operand for operand in tensors[:1]):
            set_origin(x, None)


def _reordered(step: Step, result: torch.Tensor) -> Axes | None:
    """The batch axis, if the call picks as many rows of a dense tensor as it has."""
    source, kwargs = step.leaves[0], step.kwargs
    if type(source) is not Form or type(source.tensor) is not torch.Tensor or len(source.axes) != 1 or not step.args:
        return None
    ((dim, label),) = source.axes.items()
    if not label.orders or label.size != label.rows or result.shape[dim : dim + 1] != (label.rows,):
        return None
    func, shape, device = step.func, source.shape, result.device
    args, kwargs = replaced(step.args[1:], _unformed), {key: replaced(own, _unformed) for key, own in kwargs.items()}
    if step.name == "__getitem__":
        index = args[0][0] if type(args[0]) is tuple and args[0] else args[0]
        is_along = dim == 0 and (type(index) is list or (type(index) is torch.Tensor and index.dim() == 1))
    else:
        dims = dim_parameter(func).given(step.args, step.kwargs)
        is_along = dims is not None and dim in [own % len(shape) for own in one_list(dims)]
    if not is_along or any(form.axes and form.axes[min(form.axes)].holds_row_numbers for form in step.forms[1:]):
        return None

    def arrange(numbers: torch.Tensor) -> torch.Tensor:
        spread = numbers.to(device).view(-1, *[1] * (len(shape) - 1 - dim)).expand(shape)
        return func(spread, *args, **kwargs).movedim(dim, 0).reshape(label.rows, -1)[:, 0].cpu()  # type: ignore[no-any-return]

    return (
        {dim: Batch(label.rows, label.rows, False, row_order.picked(arrange, label.orders))} if result.numel() else None
    )


def _unformed(leaf: Any) -> Any:
    return leaf.tensor if type(leaf) is Form else as_number(leaf)


def may_have_batch(tensor: torch.Tensor, rows: int) -> bool:
    """Whether nothing is known of a plain tensor but that its first size is the number of rows."""
    if type(tensor) is not torch.Tensor or origin_of(tensor) is not None or tensor.shape[:1] != (rows,) or rows == 1:
        return False
    watch.current_pass()
    watch.share_buffers()
    return origin_of(tensor) is None
