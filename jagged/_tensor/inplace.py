"""Edit a JaggedTensor in place, so that autograd and whatever stands for a view of it learn of the edit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._ops.function import Function
from jagged._tensor import copied_views, graph_inputs, plain_aliases
from jagged._tensor.autograd import any_recorded, gradient_values, make_current, unwrap_with_node
from jagged._tensor.tensor import JaggedTensor

Edit = Callable[[torch.Tensor], object]


def mutate(x: JaggedTensor, edit: Edit, operands: Sequence[Any] = ()) -> JaggedTensor:
    """Run `edit` in place on the values, and move `x`'s history and version along as torch would."""
    if torch_private.in_func_transform():
        raise advice.func_transform_refusal()
    make_current(x)
    recorded = any_recorded(x, *operands) or misses_history(x)
    require_editable(x, recorded)
    refillers = copied_views.refillers(x, recorded) if copied_views.watched else ()
    apply_edit(x, edit, recorded)
    for refill in refillers:
        refill()
    return x


@contextlib.contextmanager
def unseen_edit(targets: Sequence[Any]) -> Iterator[None]:
    """Around an edit without history that goes past `mutate`, as a kernel's or a compiled graph's does."""
    refillers = []
    with torch_private.no_torch_function():
        for x in targets if copied_views.watched else ():
            copied_views.require_no_lost_edit(x)
            refillers += copied_views.refillers(x, recorded=False)
    yield
    with torch_private.no_torch_function():
        for x in targets:
            copied_views.count_edit(x._values)
        for refill in refillers:
            refill()


def misses_history(x: JaggedTensor) -> bool:
    """Whether an edit would be recorded, had `x` not been taken without gradients from memory that has history."""
    return torch.is_grad_enabled() and plain_aliases.hides_history(x)


def apply_edit(x: JaggedTensor, edit: Edit, recorded: bool) -> None:
    """`mutate`, after its checks."""
    if recorded:
        values = unwrap_with_node(x)
        edit(values)
        rebase(_Rebase, x, values)
        if x._source is not None:
            x._source.follow(unwrap_with_node(whole := torch_private.view_base(x)))
            # So that they see the whole gradient, as a view's base does.
            rebase(_Rebase, whole, x._source.values)  # type: ignore[arg-type]
    else:
        edit(x._values)
        torch.autograd.graph.increment_version(x)
        copied_views.count_edit(x._values)
    if x._origin is not None:
        x._origin.write_back(x, recorded)  # type: ignore[attr-defined]


def rebase(function: type[Function], x: JaggedTensor, *sources: torch.Tensor) -> None:
    """Give `x` another history, through a Function that marks it dirty."""
    retained = torch_private.stored_grad(x) if x.retains_grad else None
    function.apply(x, *sources)
    if retained is not None:  # which torch drops after a Function's edit, but not after an operator's
        x.grad = retained


def is_editable(x: JaggedTensor) -> bool:
    """Whether autograd could follow an edit."""
    return not (_is_cut_off(x) or (x.requires_grad and torch_private.view_base(x).is_leaf))


def _is_cut_off(x: JaggedTensor) -> bool:
    return torch_private.refuses_edits(x) or not (x._source is None or x._source.can_follow())


def require_editable(x: JaggedTensor, recorded: bool) -> None:
    """Refuse an edit that autograd or the base of a slice could not follow, before it has changed anything."""
    if x._origin is not None:
        x._origin.require_editable(x, recorded)
    if not recorded:
        return
    if _is_cut_off(x):
        raise RuntimeError(
            "this JaggedTensor is a view of values that autograd cannot follow through an inplace edit; "
            "clone() it first, or use the out-of-place operator"
        )
    if not is_editable(x):
        raise RuntimeError("a leaf JaggedTensor that requires grad, or a view of one, is used in an in-place operation")
    if not x.requires_grad:
        plain_aliases.require_none_handed_out(x)
    graph_inputs.require_editable(x._values)


class _Rebase(Function):
    """Make the history of `x`'s edited values the history of `x`."""

    @staticmethod
    def forward(ctx: Any, x: JaggedTensor, values: torch.Tensor) -> JaggedTensor:
        ctx.mark_dirty(x)
        ctx.form, ctx.is_view = (x._layout, values.shape), torch_private.view_base(x) is not x
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # The old contents get their gradient through `values`; in a view's base that part must be cleared.
        return torch.zeros_like(grad) if ctx.is_view else None, gradient_values(grad, *ctx.form)
