"""The link from a slice that had to be copied, such as `x[:, 1:]`, back to its base.

On a dense tensor the slice would be a view. So that an in-place edit is not lost, it is repeated on the base.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.function import Function
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout
from jagged._tensor import copied_views
from jagged._tensor.autograd import gradient_values, is_recorded, make_current, unwrap, unwrap_with_node
from jagged._tensor.copied_views import STALE, ReadOnly
from jagged._tensor.inplace import apply_edit, misses_history, rebase, require_editable
from jagged._tensor.tensor import JaggedTensor, wrap_gradient, wrap_result
from jagged._tensor.views import counted

# Each link keeps a whole copy alive, so a loop of `x = x[:, 1:]` must let go at some point.
_LONGEST_CHAIN = 16


class Link(ReadOnly):
    """`values` were copied from the values of `base` at `tokens()`. The copy and all its views share this object."""

    def __init__(self, base: JaggedTensor, values: torch.Tensor, tokens: Callable[[], torch.Tensor]) -> None:
        super().__init__("", base)
        self.base, self.values, self.tokens = base, values, tokens
        self.attached = True  # whether an edit's history reaches the base too
        self.depth: int = base._origin.depth + 1 if isinstance(base._origin, Link) else 1

    def detached(self) -> "Link":
        """It must not keep the base's history alive."""
        detached = copy.copy(self)
        detached.base, detached.attached = self.base.detach(), False  # type: ignore[assignment]
        detached.original = weakref.ref(self.original() or self)
        return detached

    def refresh(self) -> None:
        make_current(self.base)
        if self.is_stale() and self.base.requires_grad:
            raise RuntimeError(STALE)
        if self.is_stale() or getattr(self.counter, "is_exposed", False):
            self.values.copy_(self.base._values.index_select(0, self.tokens()))
            self._note_agreement()

    def can_refresh(self, recorded: bool) -> bool:
        origin = self.base._origin
        is_tracked = self.base.requires_grad or (recorded and self.attached)
        return not is_tracked and (origin is None or origin.can_refresh(recorded and self.attached))

    def _note_agreement(self) -> None:
        self.version = torch_private.version_of(self.counter)
        if (entry := copied_views.entry_of(self.base, self.values)) is not None:
            entry.settle()

    def require_editable(self, x: JaggedTensor, recorded: bool) -> None:
        recorded = recorded and self.attached
        if is_recorded(self.base) and not is_recorded(x):
            raise RuntimeError(
                "this slice was taken without gradients, so its base cannot follow an inplace edit; clone() it first"
            )
        require_editable(self.base, recorded or (self.attached and misses_history(self.base)))

    def write_back(self, x: JaggedTensor, recorded: bool) -> None:
        """After an edit of `x`, which is the copy or a view of it."""
        recorded, whole, tokens = recorded and self.attached, torch_private.view_base(x), self.tokens()
        values = unwrap_with_node(whole) if recorded else self.values
        apply_edit(self.base, lambda base: base.index_put_((tokens,), values), recorded)
        if recorded:
            rebase(_Follow, whole, self.base, tokens)  # type: ignore[arg-type]
        self._note_agreement()


class _Follow(Function):
    """Lead an edited copy's history through its base, as a view's is, so that the base sees its whole gradient."""

    @staticmethod
    def forward(ctx: Any, copy: JaggedTensor, base: JaggedTensor, tokens: torch.Tensor) -> JaggedTensor:
        ctx.mark_dirty(copy)
        ctx.save_for_backward(tokens)
        ctx.form, ctx.base_layout, ctx.base_shape = (copy._layout, copy._values.shape), base._layout, base._values.shape
        return copy

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        values = gradient_values(grad, *ctx.form)
        spread = values.new_zeros(ctx.base_shape).index_put_(ctx.saved_tensors, values)
        return None, wrap_gradient(spread, ctx.base_layout), None


def linked_copy(
    x: JaggedTensor, layout: Layout, copy: Callable[[torch.Tensor], torch.Tensor], tokens: Callable[[], torch.Tensor]
) -> JaggedTensor:
    """`copy` of the values of `x`, which reads each of `tokens()` once, as a tensor whose edits reach `x`."""
    values = unwrap(x)
    with offsets_cache.counting_edits():
        values = copy(values)
    return linked(x, wrap_result(values, layout), tokens)


def linked(x: JaggedTensor, copy: JaggedTensor, tokens: Callable[[], torch.Tensor]) -> JaggedTensor:
    """Link a new copy of the values of `x` at `tokens()` to it."""
    link = Link(x, counted(copy)._values, tokens)
    copy._origin = link if link.depth <= _LONGEST_CHAIN else ReadOnly("it is a slice of too many slices", x)
    return copy
