"""Wrap values that are a view of another JaggedTensor's, or a copy that stands for one."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout
from jagged._tensor import copied_views, shortcut
from jagged._tensor.autograd import Wrapping, is_recorded
from jagged._tensor.tensor import JaggedTensor, build, wrap_view


class _View(Wrapping):
    """To torch a view like any other, which edits pass through; but its gradient goes to the values' view."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout, call: tuple[Any, ...]) -> JaggedTensor:
        ctx.materialize_grads, ctx.form = False, (layout, values.shape)
        view = torch_private.view_without_dispatch(*call)
        view._values, view._layout = values.detach(), layout
        return view


_apply_view = torch_private.direct_apply(_View)


def viewable_values(x: JaggedTensor) -> torch.Tensor | None:
    """The values to take a view of for `direct_view`, or None if a view of `x` must go through dispatch."""
    if x._origin is not None or type(x._values) is not torch.Tensor:
        return None
    if x.requires_grad:
        return shortcut.take(x)
    return None if torch.compiler.is_dynamo_compiling() else x._values


def direct_view(values: torch.Tensor, layout: Layout, *call: Any, editable: bool = True) -> JaggedTensor:
    """The view that `call` makes: a tensor, a method and its arguments. `values` are that view of `viewable_values`."""
    if not values.requires_grad:
        view = torch_private.view_without_dispatch(*call)
        view._values, view._layout, view._source = values, layout, call[0]._source
        if not editable:
            torch_private.ban_edits(view)
        return view
    view = _apply_view(values, layout, call)
    if editable:
        torch_private.allow_edits_like(view, call[0])
    shortcut.offer(view, values)
    return view


def view_of(
    x: JaggedTensor, values: torch.Tensor, layout: Layout | None = None, strides: Sequence[int] | None = None
) -> JaggedTensor:
    if torch.is_inference_mode_enabled() and not x.is_inference():
        # Torch makes a view share its base's version counter, which an inference tensor cannot.
        with offsets_cache.counting_edits():
            return view_of(x, values, layout, strides)
    view = build(values, layout or x._layout, strides)
    view._origin, view._source = x._origin, x._source
    return view


def aliases_of(x: JaggedTensor, values: Sequence[torch.Tensor], layout: Layout) -> list[JaggedTensor]:
    """Wrap views of the values of `x` that torch cannot replay, and which therefore refuse an edit with history."""
    if is_recorded(x):
        aliases = [wrap_view(alias, layout) for alias in values]
        for alias in aliases:
            alias._origin = x._origin
        return aliases
    aliases = [view_of(x, alias, layout) for alias in values]
    if torch_private.is_below_autograd():
        return aliases
    # An edit that needs gradients must be refused, since autograd cannot follow it between `x` and an alias.
    if type(x._values) is torch.Tensor and not (x.is_inference() or torch.compiler.is_dynamo_compiling()):
        views = [torch_private.as_view_of(x, alias) for alias in aliases]
        return list(map(torch_private.ban_edits, views)) if torch.is_grad_enabled() else views
    with torch.no_grad():
        return [torch.ops.aten.alias.default(alias) for alias in aliases]


def read_only(copy: JaggedTensor, base: torch.Tensor, reason: str) -> JaggedTensor:
    """Mark a new copy that stands for a view of `base`, and that can neither pass edits on nor take them in."""
    counted(copy)._origin = copied_views.ReadOnly(reason, base)
    return copy


def counted(copy: JaggedTensor) -> JaggedTensor:
    """A new copy, with values that count their edits even in inference mode."""
    if copy._values.is_inference():
        with offsets_cache.counting_edits():
            copy._values = copy._values.clone()
    return copy
