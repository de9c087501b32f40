"""The link from a slice that had to be copied, such as `x[:, 1:]`, back to its base.

On a dense tensor the slice would be a view. So that an in-place edit is not lost, it is repeated on the base.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged import _lost_edits, _offsets, _torch
from jagged._bridge import any_recorded, build, is_recorded, root_values, unwrap, wrap
from jagged._edits import mutate, mutate_values, require_editable
from jagged._layout import Layout
from jagged._tensor import JaggedTensor
from jagged._unreachable import Unreachable

# Each link keeps a whole copy alive, so a loop of `x = x[:, 1:]` must let go at some point.
_LONGEST_CHAIN = 16


class Origin:
    """`values` were copied from the values of `base` at `tokens()`. The copy and all its views share this object."""

    def __init__(
        self, base: JaggedTensor, values: torch.Tensor, tokens: Callable[[], torch.Tensor], attached: bool = True
    ) -> None:
        self.base, self.values, self.tokens = base, values, tokens
        self.attached = attached  # whether an edit's history reaches the base too
        self.depth: int = base._origin.depth + 1 if isinstance(base._origin, Origin) else 1
        self.versions = self._current_versions()

    def _current_versions(self) -> tuple[int | None, int]:
        base = self.base._values
        return None if base.is_inference() else _torch.version_of(base), _torch.version_of(self.values)

    def detached(self) -> "Origin":
        """The link for a detached alias, which must not keep the base's history alive."""
        with _offsets.counting_edits(not self.base.is_inference()):
            base = build(self.base._values, self.base._layout)
        base._origin = self.base._origin and self.base._origin.detached()
        twin = Origin(base, self.values, self.tokens, attached=False)
        twin.versions = self.versions
        return twin

    def edit(self, x: JaggedTensor, edit: Callable[[torch.Tensor], object], operands: Sequence[Any]) -> JaggedTensor:
        """Edit `x`, which is the copy or a view of it, and write the copy back."""
        recorded = any_recorded(x, *operands)
        if is_recorded(self.base) and not is_recorded(x):
            raise RuntimeError(
                "this slice was taken without gradients, so its base cannot follow an inplace edit; clone() it first"
            )
        if recorded and self.attached:
            require_editable(self.base)
        self._catch_up(recorded)
        mutate_values(x, edit, operands)
        _lost_edits.settle(root_values(self.base), self.values)
        with torch.set_grad_enabled(recorded and self.attached):
            whole: Any = _torch.view_base(x)
            values, tokens = unwrap(whole) if torch.is_grad_enabled() else self.values, self.tokens()
            mutate(self.base, lambda base: base.index_put_((tokens,), values), [values])
        self.versions = self._current_versions()
        return x

    def refresh(self) -> None:
        """Before a reading, take in edits that the base is known to have had."""
        if self.base._origin is not None:
            self.base._origin.refresh()
        if self._current_versions()[0] != self.versions[0]:
            self._catch_up(self.base.requires_grad)

    def _catch_up(self, recorded: bool) -> None:
        """Take in edits that the base has had since, which writing back would otherwise undo."""
        if isinstance(self.base._origin, Origin):
            self.base._origin._catch_up(recorded)
        (base_before, own_before), (base_now, own_now) = self.versions, self._current_versions()
        if base_now != base_before and (recorded or own_now != own_before):
            raise RuntimeError(
                "this slice is a copy, and its base has had an inplace edit since; slice again, or clone() it first"
            )
        if own_now == own_before and (base_now != base_before or base_now is None):
            self.values.copy_(self.base._values.index_select(0, self.tokens()))
            _lost_edits.settle(root_values(self.base), self.values)
            self.versions = self._current_versions()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A deep copy of a slice stands alone."""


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
