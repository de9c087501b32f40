"""Edit a JaggedTensor in place, so that autograd and its linked copies learn of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged import _advice, _graph_inputs, _torch
from jagged._bridge import any_recorded, cross, gradient_values
from jagged._function import Function
from jagged._tensor import JaggedTensor


def mutate(x: JaggedTensor, edit: Callable[[torch.Tensor], object], operands: Sequence[Any] = ()) -> JaggedTensor:
    """Run `edit` in place on the values, and move `x`'s history and version along as torch would."""
    if _torch.in_func_transform():
        raise _advice.func_transform_refusal()
    return mutate_values(x, edit, operands) if x._origin is None else x._origin.edit(x, edit, operands)


def mutate_values(x: JaggedTensor, edit: Callable[[torch.Tensor], object], operands: Sequence[Any]) -> JaggedTensor:
    """`mutate`, without regard for a base that `x` was copied from."""
    if not any_recorded(x, *operands):
        edit(x._values)
        torch.autograd.graph.increment_version(x)
        return x
    require_editable(x)
    values = cross(x)
    edit(values)
    rebase(_Rebase, x, values)
    return x


def rebase(function: type[Function], x: JaggedTensor, *sources: torch.Tensor) -> None:
    """Give `x` another history, through a Function that marks it dirty."""
    retained = _torch.stored_grad(x) if x.retains_grad else None
    function.apply(x, *sources)
    if retained is not None:  # which torch drops after a Function's edit, but not after an operator's
        x.grad = retained


def is_editable(x: JaggedTensor) -> bool:
    """Whether autograd could follow an edit."""
    return not (_torch.refuses_edits(x) or (x.requires_grad and _torch.view_base(x).is_leaf))


def require_editable(x: JaggedTensor) -> None:
    """Refuse an edit that is to be recorded, if autograd could not follow it."""
    if _torch.refuses_edits(x):
        raise RuntimeError(
            "this JaggedTensor is a view of values that autograd cannot follow through an inplace edit; "
            "clone() it first, or use the out-of-place operator"
        )
    if not is_editable(x):
        raise RuntimeError("a leaf JaggedTensor that requires grad, or a view of one, is used in an in-place operation")
    _graph_inputs.require_editable(x._values)


class _Rebase(Function):
    """Make the history of `x`'s edited values the history of `x`."""

    @staticmethod
    def forward(ctx: Any, x: JaggedTensor, values: torch.Tensor) -> JaggedTensor:
        ctx.mark_dirty(x)
        ctx.form, ctx.is_view = (x._layout, values.shape), _torch.view_base(x) is not x
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # The old contents get their gradient through `values`; in a view's base that part must be cleared.
        return torch.zeros_like(grad) if ctx.is_view else None, gradient_values(grad, *ctx.form)
