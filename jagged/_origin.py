"""The link from a slice that had to be copied, such as `x[:, 1:]`, back to its base.

On a dense tensor the slice would be a view. So that an in-place edit is not lost, it is repeated on the base.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged import _lost_edits, _offsets, _torch
from jagged._bridge import (
    any_recorded,
    cross,
    gradient_values,
    is_recorded,
    root_values,
    unwrap,
    wrap,
    wrap_gradient,
)
from jagged._edits import is_editable, mutate, mutate_values, rebase, require_editable
from jagged._function import Function
from jagged._layout import Layout
from jagged._tensor import JaggedTensor
from jagged._unreachable import Unreachable

# Each link keeps a whole copy alive, so a loop of `x = x[:, 1:]` must let go at some point.
_LONGEST_CHAIN = 16
_STALE = "this slice is a copy, and its base has had an inplace edit since; slice again, or clone() it first"


@dataclasses.dataclass
class _Agreement:
    """The versions of a base's values and of its copy when they last agreed. An inference tensor has none."""

    base: int | None
    copy: int


class Origin:
    """`values` were copied from the values of `base` at `tokens()`. The copy and all its views share this object."""

    def __init__(
        self, base: JaggedTensor, values: torch.Tensor, tokens: Callable[[], torch.Tensor], attached: bool = True
    ) -> None:
        self.base, self.values, self.tokens = base, values, tokens
        self.attached = attached  # whether an edit's history reaches the base too
        self.depth: int = base._origin.depth + 1 if isinstance(base._origin, Origin) else 1
        self.followed = self._base_version()  # when the copy's history last led to the base's
        self.agreed = _Agreement(self.followed, _torch.version_of(values))

    def _base_version(self) -> int | None:
        base = self.base._values
        return None if base.is_inference() else _torch.version_of(base)

    def _note_agreement(self) -> None:
        self.agreed.base, self.agreed.copy = self._base_version(), _torch.version_of(self.values)
        if not self.base.requires_grad:
            self.followed = self.agreed.base

    def detached(self) -> "Origin":
        """The link for a detached alias, which must not keep the base's history alive."""
        twin = Origin(self.base.detach(), self.values, self.tokens, attached=False)  # type: ignore[arg-type]
        twin.agreed = self.agreed
        return twin

    def require_passable(self, x: JaggedTensor, recorded: bool) -> None:
        """Refuse an edit of `x` that some link up the chain would refuse, before it has changed anything."""
        # A piece that was split off without gradients is no view of the copy, as autograd sees it.
        is_cut_off = recorded and self.attached and JaggedTensor._plain(_torch.view_base(x)) is not self.values
        if (is_recorded(self.base) and not is_recorded(x)) or (is_cut_off and is_editable(x)):
            raise RuntimeError(
                "this slice was taken without gradients, so its base cannot follow an inplace edit; clone() it first"
            )
        if recorded and self.attached:
            require_editable(self.base)
            self._require_current_history()
        if self.base._origin is not None:
            self.base._origin.require_passable(self.base, recorded and self.attached)

    def edit(self, x: JaggedTensor, edit: Callable[[torch.Tensor], object], operands: Sequence[Any]) -> JaggedTensor:
        """Edit `x`, which is the copy or a view of it, and write the copy back."""
        recorded = any_recorded(x, *operands)
        self.require_passable(x, recorded)
        self._catch_up()
        was_following = self.followed == self._base_version()
        mutate_values(x, edit, operands)
        _lost_edits.settle(root_values(self.base), self.values)
        with torch.set_grad_enabled(recorded and self.attached):
            whole: Any = _torch.view_base(x)
            values, tokens = cross(whole) if torch.is_grad_enabled() else self.values, self.tokens()
            mutate(self.base, lambda base: base.index_put_((tokens,), values), [values])
            if torch.is_grad_enabled():
                rebase(_Follow, whole, self.base, tokens)
        self._note_agreement()
        if was_following:
            self.followed = self.agreed.base
        return x

    def refresh(self) -> None:
        """Before a reading, take in edits that the base is known to have had."""
        if self.base._origin is not None:
            self.base._origin.refresh()
        self._require_current_history()
        if self._base_version() != self.agreed.base:
            self._catch_up()

    def _require_current_history(self) -> None:
        if self.followed != self._base_version() and self.base.requires_grad:
            raise RuntimeError(_STALE)

    def _catch_up(self, if_unknown: bool = True) -> None:
        """Take in edits that the base has had since, which writing back would otherwise undo.

        With `if_unknown`, a base that counts no edits is taken to have had some.
        """
        is_edited = _torch.version_of(self.values) != self.agreed.copy
        if isinstance(self.base._origin, Origin):
            self.base._origin._catch_up(if_unknown and not is_edited)
        version = self._base_version()
        if is_edited and version != self.agreed.base:
            raise RuntimeError(_STALE)
        if not is_edited and (version != self.agreed.base or (version is None and if_unknown)):
            self.values.copy_(self.base._values.index_select(0, self.tokens()))
            _lost_edits.settle(root_values(self.base), self.values)
            self._note_agreement()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A deep copy of a slice stands alone."""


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
    with _offsets.counting_edits():
        values = copy(values)
    result = wrap(values, layout)
    origin = Origin(x, result._values, tokens)
    result._origin = origin if origin.depth <= _LONGEST_CHAIN else Unreachable("it is a slice of too many slices")
    return result
