"""Pass between a JaggedTensor and its values, and carry autograd history across."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from jagged._base import dynamo_private, torch_private
from jagged._ops import rearrange
from jagged._ops.function import Function
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.size import contiguous_strides
from jagged._tensor import copied_views, graph_inputs, shortcut
from jagged._tensor.plain_aliases import Source, hides_history, standing_for_history
from jagged._tensor.wrapper import Wrapper

T = TypeVar("T", bound="Tracked")


class Tracked(Wrapper):
    """What autograd needs of a JaggedTensor: the ways to wrap values, which `tensor.py` offers as functions."""

    _origin: copied_views.ReadOnly | None = None  # set on a slice that had to be copied, and on its views
    _source: Source | None = None
    _shortcut: shortcut.Shortcut | None = None
    _hides_history = False  # set on the base of an alias of values with history, which has none itself

    @classmethod
    def _build(cls: type[T], values: torch.Tensor, layout: Layout, strides: Sequence[int] | None = None) -> T:
        """A wrapper with no history around values with none. Its strides mirror theirs, as if it were padded."""
        if strides is None and layout.form == STANDARD_AXES and type(values) is Tensor and values.is_contiguous():
            shape = [layout.rows, *values.shape]
            shape[1] = layout.max_len
            return cls._around(values, layout, shape, None)
        if not layout.is_sequences:
            return cls._around(values, layout, layout.shape(values.shape[1:]), strides or _strides(values, layout))
        shape = layout.arrange(layout.rows, layout.max_len, values.shape[1:])
        if strides is None and layout.axes == STANDARD_AXES and _is_packed(values):
            return cls._around(values, layout, shape, None)
        if strides is None:
            token_stride, *feature_strides = values.stride()
            strides = layout.arrange(token_stride * layout.max_len, token_stride, feature_strides)
        return cls._around(values, layout, shape, strides)

    @classmethod
    def _wrap(cls: type[T], values: torch.Tensor, layout: Layout) -> T:
        """Wrap values that nobody else holds, with their history."""
        return _apply_wrap(values, layout, cls) if values.requires_grad else cls._build(values, layout)

    @classmethod
    def _wrap_result(cls: type[T], values: torch.Tensor, layout: Layout) -> T:
        """`wrap`, with a shortcut, for a new tensor that the rule uses for nothing else."""
        if not values.requires_grad:
            return cls._build(values, layout)
        x = _apply_wrap(values, layout, cls)
        shortcut.offer(x, values)
        return x

    @classmethod
    def _wrap_alias(cls: type[T], values: torch.Tensor, layout: Layout) -> T:
        """Wrap values that live on elsewhere. If they have history, an edit that it would miss is an error."""
        values = values.resolve_conj().resolve_neg()
        if is_recorded(values) or torch_private.in_forward_ad():
            return cls._wrap_view(values.view_as(values) if type(values) is torch.Tensor else values, layout)
        x = cls._build(Wrapper._plain(values).detach(), layout)
        if x._values.is_inference():
            copied_views.counter_of(x._values).is_exposed = True
        elif values.is_floating_point() or values.is_complex():
            with torch_private.no_torch_function():
                x._source = Source(values)
        return x

    @classmethod
    def _wrap_view(cls: type[T], values: torch.Tensor, layout: Layout) -> T:
        """`wrap_alias`, for a new view with history that is used for nothing else."""
        with torch_private.no_torch_function():
            x = _apply_alias(values, layout, cls)
            if values.requires_grad:
                shortcut.offer(x, values)
        return x

    @classmethod
    def _wrap_gradient(cls: type[T], grad: torch.Tensor, layout: Layout) -> T:
        grad = torch.zeros_like(grad) if torch_private.is_zero_tensor(grad) else grad.resolve_conj().resolve_neg()
        return cls._wrap(grad, layout) if torch.is_grad_enabled() else cls._build(grad, layout)

    @classmethod
    def _gradient_in_form(
        cls: type[T], layout: Layout, shape: torch.Size, dtype: torch.dtype, device: torch.device, grad: Any
    ) -> T:
        if grad is None:
            return cls._build(torch.zeros(shape, dtype=dtype, device=device), layout)
        with torch_private.no_torch_function():
            return cls._wrap_gradient(gradient_values(grad, layout, shape), layout)


def _is_packed(values: torch.Tensor) -> bool:
    return values.is_contiguous() if type(values) is Tensor else dynamo_private.is_packed(values)


def _strides(values: torch.Tensor, layout: Layout) -> list[int]:
    """A merged axis has no true stride, and takes that of its last factor."""
    step, *features = values.stride()
    structural = [step * stride for stride in contiguous_strides([*(layout.groups or (layout.rows,)), *layout.bounds])]
    return [axis[-1] for axis in layout.factors(structural, features)]


def is_recorded(x: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def any_recorded(*arguments: Any) -> bool:
    return any(isinstance(argument, torch.Tensor) and is_recorded(argument) for argument in arguments)


def unwrap(x: Tracked) -> torch.Tensor:
    """The values with `x`'s history, for a rule to read. Neither edit them nor hand out a view of them."""
    if is_dynamo_compiling():
        return unwrap_with_node(x) if is_recorded(x) else x._values
    if x._origin is not None or copied_views.watched or type(x._values) is not Tensor:
        make_current(x)
    elif x._source is not None:
        x._source.require_current()
    if not (x.requires_grad and is_grad_enabled()):
        return x._values
    values = shortcut.take(x)
    return unwrap_with_node(x) if values is None else values


def make_current(x: Tracked, forget: bool = True) -> None:
    """Before a reading: take in, or else refuse, an edit that a dense tensor would show through shared memory."""
    if is_dynamo_compiling():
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
    if not isinstance(grad, Tracked):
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


class Wrapping(Function):
    """A node from values to their wrapper. Its `forward` keeps their layout and shape as `ctx.form`."""

    declines_zeros = True

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return gradient_values(grad, *ctx.form), None, None


class _Wrap(Wrapping):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout, kind: type[T]) -> T:
        ctx.materialize_grads, ctx.form = False, (layout, values.shape)
        return kind._build(values.detach(), layout)


class _WrapAlias(Wrapping):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout, kind: type[Tracked]) -> torch.Tensor:
        ctx.materialize_grads, ctx.form = False, (layout, values.shape)
        plain = Wrapper._plain(values).detach()
        whole, base = kind._build(plain, layout), torch_private.view_base(values)
        # torch refuses to edit a view that was made inside a Function, or to use one whose base has had an edit.
        # A leaf is only ever edited without history, by an optimiser, and that does no harm.
        if not ((base.is_leaf and base.requires_grad and not hides_history(base)) or torch_private.is_traced(plain)):
            whole = torch_private.with_versions_of(plain, whole)
        whole._hides_history = ctx.needs_input_grad[0]
        if type(values) is not torch.Tensor:  # a compiler must see it
            return torch.ops.aten.alias.default(whole)
        view = torch_private.view_without_dispatch(whole)
        view._values, view._layout = whole._values, layout
        return view


class _Unwrap(Function):
    @staticmethod
    def forward(ctx: Any, x: Tracked) -> torch.Tensor:
        ctx.kind, ctx.layout = type(x), x._layout
        return x._values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.kind._wrap_gradient(grad, ctx.layout)


class UnwrapView(_Unwrap):
    """For values that a user gets: torch refuses to edit a view that was made inside a Function."""

    @staticmethod
    def forward(ctx: Any, x: Tracked) -> torch.Tensor:
        ctx.kind, ctx.layout = type(x), x._layout
        return torch.ops.aten.alias.default(standing_for_history(x._values.detach()))


_apply_wrap, _apply_alias = map(torch_private.direct_apply, (_Wrap, _WrapAlias))
unwrap_with_node = torch_private.direct_apply(_Unwrap)  # `unwrap` through a node of its own, never by the shortcut
