"""Start a backward pass from JaggedTensors.

Left alone, these functions would run the whole pass with `__torch_function__` off, and a checkpoint would
recompute by another route than it first took. They are called again on values and gradient edges instead.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.autograd.hooks import gradient_edge, retain_grad, taken_shortcut
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._tensor.autograd import gradient_values, unwrap
from jagged._tensor.tensor import JaggedTensor, wrap_gradient


def _listed(items: Any) -> list[Any]:
    if isinstance(items, dict):
        return list(items.values())
    return list(items) if type(items) in (list, tuple) else [items]


def _on_values(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    outputs = _listed(outputs)
    grads = [None] * len(outputs) if grads is None else _listed(grads)
    for index, (output, grad) in enumerate(zip(outputs, grads, strict=True)):
        if isinstance(output, JaggedTensor):
            with torch.enable_grad():
                outputs[index] = unwrap(output)
                if grad is not None:
                    _require_fit(output, grad)
                    grads[index] = gradient_values(grad, output._layout, output._values.shape)
        elif isinstance(grad, JaggedTensor):
            raise ValueError("backward: the gradient of a dense output must be dense, not a JaggedTensor")
    return outputs, grads


def _require_fit(output: JaggedTensor, grad: torch.Tensor) -> None:
    shape = list(grad.shape)
    if isinstance(grad, JaggedTensor):
        if len(grad._layout.ragged) != len(output._layout.ragged):
            raise ValueError("backward: the output and its gradient differ in their number of ragged axes")
        for dim in grad._layout.ragged_dims if len(shape) == output.dim() else ():
            shape[dim] = output.size(dim)
    if shape != list(output.shape) or grad.device != output.device:
        raise ValueError(
            f"backward: the output is {list(output.shape)} on {output.device}, "
            f"but its gradient is {list(grad.shape)} on {grad.device}"
        )


def _edges(inputs: Sequence[Any]) -> list[Any]:
    return [gradient_edge(tensor) if isinstance(tensor, JaggedTensor) else tensor for tensor in inputs]


@implements("backward", route=FUNCTION, takes=ANY)
def backward(func: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
    """`Tensor.backward` and `torch.autograd.backward`."""
    grads = args[0] if args else kwargs.pop("gradient", kwargs.pop("grad_tensors", None))
    outputs, grads = _on_values(outputs, grads)
    if kwargs.get("inputs") is not None:
        inputs = _listed(kwargs["inputs"])
        for tensor in inputs:
            if isinstance(tensor, JaggedTensor):
                retain_grad(torch.Tensor.retain_grad, tensor)
        kwargs["inputs"] = _edges(inputs)
    with torch_private.torch_function_on():
        torch.autograd.backward(outputs, grads, *args[1:], **kwargs)


@implements("grad", route=FUNCTION, takes=ANY)
def grad(
    func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, materialize_grads: bool = False, **kwargs: Any
) -> Any:
    """`torch.autograd.grad`."""
    outputs, grads = _on_values(outputs, grad_outputs)
    tensors = _listed(inputs)
    edges = _edges(tensors)
    as_values = [taken_shortcut(tensor) is not None for tensor in tensors]  # the pass itself may take more
    with torch_private.torch_function_on():
        found = func(outputs, edges, grads, **kwargs)
    found = tuple(
        wrap_gradient(gradient, tensor._layout) if gradient is not None and is_plain else gradient
        for tensor, gradient, is_plain in zip(tensors, found, as_values, strict=True)
    )
    if materialize_grads:
        found = tuple(
            torch.zeros_like(tensor, requires_grad=kwargs.get("create_graph", False)) if gradient is None else gradient
            for tensor, gradient in zip(tensors, found, strict=True)
        )
    return dict(zip(inputs, found, strict=True)) if isinstance(inputs, dict) else found
