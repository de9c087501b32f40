"""Pass between a JaggedTensor and its values, and carry autograd history across."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops import rearrange
from jagged._ops.function import Function
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.size import contiguous_strides
from jagged._tensor import copied_views, graph_inputs, shortcut
from jagged._tensor.plain_aliases import Source
from jagged._tensor.wrapper import Wrapper

if TYPE_CHECKING:
    from jagged._tensor.tensor import JaggedTensor


_kind: type[JaggedTensor]  # set by `serve`, since the class builds on this module


def serve(kind: type[JaggedTensor]) -> None:
    global _kind
    _kind = kind


def build(values: torch.Tensor, layout: Layout, strides: Sequence[int] | None = None) -> JaggedTensor:
    """A wrapper with no history around values with none. Its strides mirror theirs, as if it were padded."""
    if not layout.is_sequences:
        return _kind._around(values, layout, layout.shape(values.shape[1:]), strides or _strides(values, layout))
    if layout.axes == STANDARD_AXES:
        shape = [layout.rows, layout.max_len, *values.shape[1:]]
        if strides is None and (
            values.is_contiguous() if type(values) is torch.Tensor else dynamo_private.is_packed(values)
        ):
            return _kind._around(values, layout, shape, None)
    else:
        shape = layout.arrange(layout.rows, layout.max_len, values.shape[1:])
    if strides is None:
        token_stride, *feature_strides = values.stride()
        strides = layout.arrange(token_stride * layout.max_len, token_stride, feature_strides)
    return _kind._around(values, layout, shape, strides)


def _strides(values: torch.Tensor, layout: Layout) -> list[int]:
    """A merged axis has no true stride, and takes that of its last factor."""
    step, *features = values.stride()
    structural = [step * stride for stride in contiguous_strides([*(layout.groups or (layout.rows,)), *layout.bounds])]
    return [axis[-1] for axis in layout.factors(structural, features)]


def is_recorded(x: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def any_recorded(*arguments: Any) -> bool:
    return any(isinstance(argument, torch.Tensor) and is_recorded(argument) for argument in arguments)


def wrap(values: torch.Tensor, layout: Layout) -> JaggedTensor:
    """Wrap values that nobody else holds, with their history."""
    return _apply_wrap(values, layout) if values.requires_grad else build(values, layout)


def wrap_result(values: torch.Tensor, layout: Layout) -> JaggedTensor:
    """`wrap`, with a shortcut, for a new tensor that the rule uses for nothing else."""
    if not values.requires_grad:
        return build(values, layout)
    x = _apply_wrap(values, layout)
    shortcut.offer(x, values)
    return x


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


def wrap_gradient(grad: torch.Tensor, layout: Layout) -> JaggedTensor:
    grad = torch.zeros_like(grad) if torch_private.is_zero_tensor(grad) else grad.resolve_conj().resolve_neg()
    return wrap(grad, layout) if torch.is_grad_enabled() else build(grad, layout)


def wrap_alias(values: torch.Tensor, layout: Layout) -> JaggedTensor:
    """Wrap values that live on elsewhere. If they have history, an edit that it would miss is an error."""
    values = values.resolve_conj().resolve_neg()
    if is_recorded(values) or torch_private.in_forward_ad():
        return wrap_view(values.view_as(values) if type(values) is torch.Tensor else values, layout)
    x = build(Wrapper._plain(values).detach(), layout)
    if x._values.is_inference():
        copied_views.counter_of(x._values).is_exposed = True
    elif values.is_floating_point() or values.is_complex():
        with torch_private.no_torch_function():
            x._source = Source(values)
    return x


def wrap_view(values: torch.Tensor, layout: Layout) -> JaggedTensor:
    """`wrap_alias`, for a new view with history that is used for nothing else."""
    with torch_private.no_torch_function():
        x = _apply_alias(values, layout)
        if values.requires_grad:
            shortcut.offer(x, values)
    return x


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


def unwrap(x: JaggedTensor) -> torch.Tensor:
    """The values with `x`'s history, for a rule to read. Neither edit them nor hand out a view of them."""
    make_current(x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x._values
    values = shortcut.take(x)
    return unwrap_with_node(x) if values is None else values


def make_current(x: JaggedTensor, forget: bool = True) -> None:
    """Before a reading: take in, or else refuse, an edit that a dense tensor would show through shared memory."""
    if torch.compiler.is_dynamo_compiling():
        return
    if x._source is not None:
        x._source.require_current()
    if x._origin is None and not copied_views.watched and type(x._values) is torch.Tensor:
        return
    with torch_private.no_torch_function():
        graph_inputs.refuse_export(x._values)
        copied_views.require_no_lost_edit(x, forget)
        if x._origin is not None:
            x._origin.refresh()


def gradient_values(grad: torch.Tensor, layout: Layout, shape: torch.Size) -> torch.Tensor:
    """A gradient for a tensor of this layout, jagged or padded, as values of `shape`."""
    if not isinstance(grad, _kind):
        return rearrange.from_padded(grad, layout, shape)
    if grad._layout is layout:
        return unwrap(grad)
    if not (layout.is_sequences and grad._layout.is_sequences and grad._layout.rows == layout.rows):
        return rearrange.converted("backward", unwrap(grad), grad._layout, layout, shape)
    layout.require_same_rows(grad._layout, "backward")
    # Undoing a reshape may put a batch or ragged axis of size 1 on a neighbour of size 1.
    if grad._layout.axes != layout.axes and 1 not in (layout.rows, layout.max_len):
        raise ValueError(
            f"backward: the batch and ragged axes are {layout.axes}, but {grad._layout.axes} in the gradient"
        )
    values = unwrap(grad)
    return values if values.shape == shape else values.reshape(shape)


def gradient_in_form(
    layout: Layout, shape: torch.Size, dtype: torch.dtype, device: torch.device, grad: Any
) -> JaggedTensor:
    if grad is None:
        return build(torch.zeros(shape, dtype=dtype, device=device), layout)
    with torch_private.no_torch_function():
        return wrap_gradient(gradient_values(grad, layout, shape), layout)


class _Wrap(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout) -> JaggedTensor:
        ctx.form = layout, values.shape
        return build(values.detach(), layout)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return gradient_values(grad, *ctx.form), None


class _View(Function):
    """To torch a view like any other, which edits pass through; but its gradient goes to the values' view."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout, call: tuple[Any, ...]) -> JaggedTensor:
        ctx.form = layout, values.shape
        view = torch_private.view_without_dispatch(*call)
        view._values, view._layout = values.detach(), layout
        return view

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return gradient_values(grad, *ctx.form), None, None


class _WrapAlias(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout) -> torch.Tensor:
        ctx.form, plain = (layout, values.shape), Wrapper._plain(values).detach()
        whole, base = build(plain, layout), torch_private.view_base(values)
        # torch refuses to edit a view that was made inside a Function, or to use one whose base has had an edit.
        # A leaf is only ever edited without history, by an optimiser, and that does no harm.
        if not ((base.is_leaf and base.requires_grad) or torch_private.is_traced(plain)):
            whole = torch_private.with_versions_of(plain, whole)
        if type(values) is not torch.Tensor:  # a compiler must see it
            return torch.ops.aten.alias.default(whole)
        view = torch_private.view_without_dispatch(whole)
        view._values, view._layout = whole._values, layout
        return view

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return gradient_values(grad, *ctx.form), None


class _Unwrap(Function):
    @staticmethod
    def forward(ctx: Any, x: JaggedTensor) -> torch.Tensor:
        ctx.layout = x._layout
        return x._values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return wrap_gradient(grad, ctx.layout)


class UnwrapView(_Unwrap):
    """For values that a user gets: torch refuses to edit a view that was made inside a Function."""

    @staticmethod
    def forward(ctx: Any, x: JaggedTensor) -> torch.Tensor:
        ctx.layout = x._layout
        return x._values.view_as(x._values)


_apply_wrap, _apply_view, _apply_alias = map(torch_private.direct_apply, (_Wrap, _View, _WrapAlias))
unwrap_with_node = torch_private.direct_apply(_Unwrap)  # `unwrap` through a node of its own, never by the shortcut

# Dynamo comes upon these if a function that it left uncompiled builds a tensor, and fails on a half-made wrapper.
dynamo_private.run_eagerly(build)
dynamo_private.run_eagerly(wrap_alias)
