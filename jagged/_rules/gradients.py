"""Watch the gradient of a JaggedTensor whose node later operators may pass by, as `_shortcut.py` explains.

Before an operator has taken the shortcut it is simply closed, and torch does the rest. After that, the gradient is
read from the values.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from jagged import _torch
from jagged._routing import serves_shortcut
from jagged._shortcut import Shortcut
from jagged._tensor import JaggedTensor, gradient_values, wrap_gradient


def taken_shortcut(x: torch.Tensor) -> Shortcut | None:
    """The shortcut of `x`, if part of its gradient goes that way."""
    shortcut = x._shortcut if type(x) is JaggedTensor else None
    return shortcut if shortcut and shortcut.is_taken and x.grad_fn is shortcut.node else None


def gradient_edge(x: torch.Tensor) -> GradientEdge:
    """Where the whole gradient of `x` arrives; past a taken shortcut, as plain values."""
    if (shortcut := taken_shortcut(x)) is not None:
        return _torch.first_input_edge(shortcut.node)
    if x.requires_grad and x.is_leaf:  # torch would find its node through a view in dispatch, at twice the cost
        with torch.inference_mode(False):
            return _torch.first_input_edge(_torch.view_without_dispatch(x).grad_fn)
    return get_gradient_edge(x)


def _close_unless_taken(x: JaggedTensor) -> Shortcut | None:
    if x._shortcut is not None:
        x._shortcut = taken_shortcut(x)
    return x._shortcut


def _too_late(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} was called on a JaggedTensor after an operator had used it, and it was also edited in place; "
        f"call {name} before the tensor is used"
    )


@serves_shortcut("register_hook")
def register_hook(func: Any, x: JaggedTensor, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
    if (shortcut := _close_unless_taken(x)) is None:
        return func(x, hook)
    if _torch.version_of(shortcut.values) != shortcut.version:
        raise _too_late("register_hook")
    layout, shape = x._layout, x._values.shape

    def on_values(grad: torch.Tensor) -> torch.Tensor | None:
        with _torch.no_torch_function():
            wrapped = wrap_gradient(grad, layout)
        changed = hook(wrapped)
        with _torch.no_torch_function():
            return None if changed is None else gradient_values(changed, layout, shape)

    return shortcut.values.register_hook(on_values)


@serves_shortcut("retain_grad")
def retain_grad(func: Any, x: JaggedTensor) -> None:
    if _close_unless_taken(x) is None:
        return func(x)
    if x._retains_late:
        return None
    x._retains_late, reference, edge = True, weakref.ref(x), gradient_edge(x)
    place = edge.output_nr

    def keep(grads: tuple[torch.Tensor | None, ...]) -> None:
        x, grad = reference(), grads[place]
        if x is not None and grad is not None:
            with _torch.no_torch_function():
                if taken_shortcut(x) is None:
                    raise _too_late("retain_grad")
                earlier, kept = _torch.stored_grad(x), wrap_gradient(grad.clone(), x._layout)
            x.grad = kept if earlier is None else earlier + kept

    edge.node.register_prehook(keep)  # which runs after the hooks that may change the gradient
    return None


@serves_shortcut("retains_grad.__get__")
def retains_grad(func: Any, x: JaggedTensor) -> bool:
    return x._retains_late or func(x)


@serves_shortcut("grad_fn.__get__")
def grad_fn(func: Any, x: JaggedTensor) -> Any:
    """A node that the whole gradient reaches, since the caller may hook it or ask for its input."""
    return func(x) if _close_unless_taken(x) is None else gradient_edge(x).node


@serves_shortcut("output_nr.__get__")
def output_nr(func: Any, x: JaggedTensor) -> int:
    return func(x) if _close_unless_taken(x) is None else gradient_edge(x).output_nr
