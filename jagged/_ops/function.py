"""The base of our autograd Functions, which pass on the absence of a gradient as torch's own operators do."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged._base import advice, dynamo_private, torch_private


class Function(torch.autograd.Function):
    """If no output has a gradient then no input gets one, and `backward` is not called.

    DistributedDataParallel leaves it out for each output that the loss does not use. Torch would put zeros in its
    place, of the padded size for a JaggedTensor, and an optimiser would then decay parameters that it should skip.
    """

    declines_zeros = False  # its `forward` does so itself, which spares a frame, and has one output

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and not cls.declines_zeros:
            cls.forward = staticmethod(_declining_zeros(cls.forward))  # type: ignore[method-assign]
        if "backward" in vars(cls):
            cls.backward = staticmethod(_unless_absent(cls.backward))  # type: ignore[method-assign]

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if torch_private.in_func_transform():  # torch's own error would ask the user for a `setup_context`
            raise advice.func_transform_refusal()
        return super(torch_private.FunctionBase, cls).apply(*arguments)  # what lies between serves only that


# After a graph break Dynamo would compile this frame by itself, and in torch 2.11 it fails on the `super()`.
dynamo_private.run_eagerly(vars(Function)["apply"].__func__)


def _declining_zeros(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(ctx: Any, *arguments: Any) -> Any:
        ctx.materialize_grads = False
        result = forward(ctx, *arguments)
        if isinstance(result, tuple):
            ctx.output_forms = [(output.shape, output.dtype, output.device) for output in result]
        return result

    return run


def _unless_absent(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def run(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if len(grads) == 1 and grads[0] is not None:
            return backward(ctx, *grads)
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        filled = (
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, ctx.output_forms, strict=True)
        )
        return backward(ctx, *filled)

    dynamo_private.run_eagerly(run)  # a compiled function may call `backward()`
    return run
