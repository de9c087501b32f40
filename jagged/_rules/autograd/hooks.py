"""Watch the gradient of a JaggedTensor whose node later operators may pass by, as `shortcut.py` explains.

Before an operator has taken the shortcut it is simply closed, and torch does the rest. After that, the gradient is
read from the values.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from jagged._base import torch_private
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._tensor.autograd import gradient_values
from jagged._tensor.shortcut import Shortcut
from jagged._tensor.tensor import JaggedTensor, wrap_gradient

Hook = Callable[[Any], torch.Tensor | None]


def taken_shortcut(x: torch.Tensor) -> Shortcut | None:
    """The shortcut of `x`, if part of its gradient goes that way."""
    shortcut = x._shortcut if type(x) is JaggedTensor else None
    return shortcut if shortcut and shortcut.is_taken and x.grad_fn is shortcut.node else None


def gradient_edge(x: torch.Tensor) -> GradientEdge:
    """Where the whole gradient of `x` arrives; past a taken shortcut, as plain values."""
    if (shortcut := taken_shortcut(x)) is not None:
        return torch_private.first_input_edge(shortcut.node)
    if x.requires_grad and x.is_leaf:  # torch would find its node through a view in dispatch, at twice the cost
        with torch.inference_mode(False):
            return torch_private.first_input_edge(torch_private.view_without_dispatch(x).grad_fn)
    return get_gradient_edge(x)


def _close_unless_taken(x: JaggedTensor) -> Shortcut | None:
    if x._shortcut is not None:
        x._shortcut = taken_shortcut(x)
    return x._shortcut


def _hook_values(name: str, shortcut: Shortcut, hook: Hook) -> RemovableHandle:
    values, (layout, shape) = shortcut.values, shortcut.node.form
    if values.grad_fn is not torch_private.first_input_edge(shortcut.node).node:
        # Torch gives an edited view a new node, which the gradient would not reach.
        raise RuntimeError(
            f"{name} was called on a JaggedTensor after an operator had used it, and it was also edited in place; "
            f"call {name} before the tensor is used"
        )

    def on_values(grad: torch.Tensor | None) -> torch.Tensor | None:
        with torch_private.no_torch_function():
            wrapped = None if grad is None else wrap_gradient(grad, layout)
        changed = hook(wrapped)
        with torch_private.no_torch_function():
            return None if changed is None else gradient_values(changed, layout, shape)

    return values.register_hook(on_values)


@implements("register_hook", route=FUNCTION, takes=ANY)
def register_hook(func: Any, x: JaggedTensor, hook: Hook) -> Any:
    if (shortcut := _close_unless_taken(x)) is None:
        return func(x, hook)
    handle = _hook_values("register_hook", shortcut, hook)
    if shortcut.retainer is not None:
        _retain_last(x, shortcut)
    return handle


def _retain_last(x: JaggedTensor, shortcut: Shortcut) -> None:
    """Add the values' gradient to `x.grad`, after all the hooks so far, which may change it."""
    reference = weakref.ref(x)

    def keep(grad: torch.Tensor | None) -> None:
        with torch_private.no_torch_function():
            if (x := reference()) is None or grad is None or taken_shortcut(x) is None:
                return
            earlier = torch_private.stored_grad(x)
        x.grad = grad.clone() if earlier is None else earlier + grad

    if shortcut.retainer is not None:
        shortcut.retainer.remove()
    shortcut.retainer = _hook_values("retain_grad", shortcut, keep)


@implements("retain_grad", route=FUNCTION, takes=ANY)
def retain_grad(func: Any, x: JaggedTensor) -> None:
    """Torch retains too, to take over once an edit gives `x` a new node. What it keeps at this one is undone."""
    if (shortcut := _close_unless_taken(x)) is not None and not x.retains_grad:
        _retain_last(x, shortcut)
        reference, earlier = weakref.ref(x), []

        def before(_: Any) -> None:
            if (x := reference()) is not None:
                earlier.append(torch_private.stored_grad(x))

        def after(_: Any) -> None:
            if (x := reference()) is not None:
                x.grad = earlier.pop()

        x.register_hook(before)
        shortcut.node.register_prehook(after)
    func(x)


@implements("detach_", route=FUNCTION, takes=ANY)
def detach_in_place(func: Any, x: JaggedTensor) -> Any:
    """Above autograd, since autograd does not pass it on to dispatch."""
    func(x)
    x._shortcut = None  # which would keep the history alive
    return x


@implements("grad_fn.__get__", route=FUNCTION, takes=ANY)
def grad_fn(func: Any, x: JaggedTensor) -> Any:
    """A node that the whole gradient reaches, since the caller may hook it or ask for its input."""
    return func(x) if _close_unless_taken(x) is None else gradient_edge(x).node


@implements("output_nr.__get__", route=FUNCTION, takes=ANY)
def output_nr(func: Any, x: JaggedTensor) -> int:
    return func(x) if _close_unless_taken(x) is None else gradient_edge(x).output_nr
