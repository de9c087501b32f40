"""Register kernels with torch, and call them by the shortest route that is still correct."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged._base import advice, autograd_thread, dynamo_private, torch_private
from jagged._ops import backend
from jagged._ops.export.recorded import stand_in
from jagged._structure import offsets_cache
from jagged_kernels.common.operands import Ragged

_library = torch.library.Library("jagged", "DEF")
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

# What the matrix kernels can compute in, and what the others can. They copy every dtype.
FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
ARITHMETIC_DTYPES = FLOAT_DTYPES | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """For a result that further arithmetic will round only once."""
    return torch.promote_types(dtype, torch.float32)


def _is_unusual(operand: Any) -> bool:
    if type(operand) in _PLAIN:
        return operand.is_conj() or operand.is_neg()
    if type(operand) is not list:
        return operand is not None
    for each in operand:  # noqa: SIM110  (a generator would double the cost)
        if each is not None and _is_unusual(each):
            return True
    return False


def registered(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define `torch.ops.jagged.<name>`, whose shapes `fake` gives, from a function on real tensors.

    The returned function goes through the dispatcher only when a tracer, a mode, a subclass or a lazy
    conjugation needs it to. Otherwise it spares that cost, a fifth of a small call. `export/table.py` must list the op.
    """

    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        name = _library.define(schema)
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"jagged::{name}", fake, lib=_library)
        op = getattr(torch.ops.jagged, name).default
        exported = stand_in(schema, op, run)
        # Offsets are plain whenever the data that they describe is.
        operands = [place for place, name in torch_private.tensor_parameters(op) if place == 0 or name != "offsets"]

        def dispatched(*arguments: Any) -> Any:
            return (exported if torch.compiler.is_exporting() else op)(*arguments)

        @functools.wraps(run)
        def call(*arguments: Any) -> Any:
            if torch_private.in_func_transform():
                raise advice.func_transform_refusal()
            for place in operands:
                operand = arguments[place]
                if (operand.is_conj() or operand.is_neg()) if type(operand) is torch.Tensor else _is_unusual(operand):
                    return dispatched(*arguments)
            return dispatched(*arguments) if torch_private.active_dispatch_modes() else run(*arguments)

        dynamo_private.run_eagerly(call)  # or Dynamo would trace a launcher for a function that it left uncompiled
        return call

    return register


def memo_of(offsets: torch.Tensor) -> Callable[..., torch.Tensor]:
    """For a launcher to keep what it derives from these offsets."""
    return functools.partial(offsets_cache.cached, offsets)


def ragged(offsets: torch.Tensor, total: int, max_len: int) -> Ragged:
    return Ragged(offsets, total, max_len, memo_of(offsets))


def needs_history(*tensors: torch.Tensor) -> bool:
    """Whether autograd must see an operator. Forward mode must, so that it is refused and not dropped."""
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
    return torch_private.in_forward_ad()


def save(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """Save tensors, and the choice of backend, for a backward pass marked `on_saved_backend`."""
    ctx.backend, autograd_thread.is_wanted = backend.requested.get(), True
    ctx.save_for_backward(*tensors)


def on_saved_backend(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd runs CUDA backward passes in its own thread, which does not see the caller's choice."""

    @functools.wraps(backward)
    def run(ctx: Any, *grads: torch.Tensor) -> Any:
        if ctx.backend == backend.requested.get():
            return backward(ctx, *grads)
        with backend.backend(ctx.backend):
            return backward(ctx, *grads)

    return run
