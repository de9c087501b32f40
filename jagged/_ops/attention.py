"""Fused attention on `q [Tq, H, D]`, `k [Tk, H / group, D]` and `v [Tk, H / group, E]`.

`jagged_kernels.common.operands` explains the arguments. They travel as flat tuples, as a small step waits for the host.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, ragged, registered, save, wide_dtype
from jagged_kernels.common.operands import Attention, Scoring, Weighting, log_sum_exp

MAX_HEAD_SIZE = 256

_SETUP = (
    "Tensor offsets, Tensor key_offsets, Tensor? bias, Tensor? seeds, Tensor? targets, SymInt max_queries, "
    "SymInt max_keys, float scale, str? causal, float dropout, str? bias_tokens, float? silu_scale, int window, "
    "int context, int full"
)
SCORING = "Tensor? sinks, Tensor? slopes, SymInt left, SymInt right, float softcap"


class Setup(NamedTuple):
    """The arguments that get no gradient, in the order of the schemas."""

    tensors: tuple[torch.Tensor | None, ...]
    numbers: tuple[Any, ...]


def takes_heads(size: int, value_size: int) -> bool:
    """Whether the kernels have a tile for heads of these sizes."""
    return 0 < size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE


def set_up(
    q: torch.Tensor,
    offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    max_queries: int,
    max_keys: int,
    weighting: Weighting,
    bias: torch.Tensor | None = None,
    targets: torch.Tensor | None = None,
) -> Setup:
    """Dropout draws from torch's generator here, so seeds, checkpoints and CUDA graphs treat it as torch's own."""
    seeds = None
    if weighting.dropout:
        seeds = torch.randint(-(2**31), 2**31, (q.size(1), q.size(0)), dtype=torch.int32, device=q.device)
    return Setup((offsets, key_offsets, bias, seeds, targets), (max_queries, max_keys, *weighting))


def _describe(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, setup: tuple[Any, ...], scoring: Scoring | None = None
) -> tuple[ModuleType, Attention]:
    offsets, key_offsets, bias, seeds, targets, max_queries, max_keys = setup[:7]
    (total, _, size), (key_total, _, value_size) = q.shape, v.shape
    queries = keys = ragged(offsets, total, max_queries)
    if key_offsets is not offsets or key_total != total or max_keys != max_queries:
        keys = ragged(key_offsets, key_total, max_keys)
    launchers = launchers_for(q, takes_heads(size, value_size))
    return launchers, Attention(q, k, v, queries, keys, Weighting._make(setup[7:]), bias, seeds, targets, scoring)


def _fake_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *setup: Any, planes: int = 2) -> Any:
    total, heads, _ = q.shape
    return q.new_empty((total, heads, v.size(2))), q.new_empty((planes, heads, total), dtype=wide_dtype(q.dtype))


@registered(f"attention(Tensor q, Tensor k, Tensor v, {_SETUP}) -> (Tensor, Tensor)", _fake_forward)
def run_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *setup: Any) -> Any:
    launchers, call = _describe(q, k, v, setup)
    return launchers.attention_fwd(call)


def _backward_op(name: str, results: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """An op for the launcher of this name."""
    saved = "Tensor q, Tensor k, Tensor v, Tensor out, Tensor statistics"

    @registered(f"{name}(Tensor grad, {saved}, {_SETUP}) -> {results}", fake)
    def run(grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Any:
        launchers, call = _describe(q, k, v, rest[2:])
        return getattr(launchers, name)(call, *rest[:2], grad)

    return run


_run_backward = _backward_op(
    "attention_bwd",
    "(Tensor, Tensor, Tensor)",
    lambda grad, q, k, v, *rest: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
_run_joined_backward = _backward_op(
    "attention_joined_bwd",
    "Tensor",
    lambda grad, q, k, v, *rest: q.new_empty((q.size(0), q.size(1) + 2 * k.size(1), q.size(2))),
)


@registered(
    f"attention_state(Tensor q, Tensor k, Tensor v, {SCORING}, {_SETUP}) -> (Tensor, Tensor)",
    functools.partial(_fake_forward, planes=3),
)
def _run_state(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Any:
    launchers, call = _describe(q, k, v, rest[5:], Scoring(*rest[:5]))
    return launchers.attention_fwd(call)


def _fake_state_backward(grad: torch.Tensor, lse_grad: torch.Tensor | None, *saved: Any) -> Any:
    return *(x.new_empty(x.shape) for x in saved[:3]), saved[4].new_empty(saved[4].shape[1:])


@registered(
    "attention_state_bwd(Tensor grad, Tensor? lse_grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor statistics, "
    f"{SCORING}, {_SETUP}) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_state_backward,
)
def _run_state_backward(grad: torch.Tensor, lse_grad: torch.Tensor | None, *saved: Any) -> Any:
    q, k, v, out, statistics = saved[:5]
    launchers, call = _describe(q, k, v, saved[10:], Scoring(*saved[5:10]))
    return launchers.attention_state_bwd(call, out, statistics, grad, lse_grad)


def _traced_backward(grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Any:
    """If q, k and v are slices of one projection, so are their gradients, and the compiler drops their `cat`."""
    operands = q, k, v
    widths = [x.size(1) * x.size(2) for x in operands]
    forms = [(x.size(0), x.size(2), x.stride(0)) for x in operands]
    if not all(dynamo_private.known_equal(form, (q.size(0), q.size(2), sum(widths))) for form in forms):
        return _run_backward(grad, *operands, *rest)
    parts = _run_joined_backward(grad, *operands, *rest).flatten(1).split_with_sizes(widths, 1)
    return [part.view(x.shape) for part, x in zip(parts, operands, strict=True)]


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, setup: Setup) -> Any:
        tensors, ctx.numbers = setup
        out, statistics = run_forward(q, k, v, *tensors, *ctx.numbers)
        save(ctx, q, k, v, out, statistics, *tensors)
        return out

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            return *_Gradients.apply(_run_backward, grad, *ctx.saved_tensors, *ctx.numbers), None
        run = _traced_backward if torch_private.is_traced(grad) else _run_backward
        return *run(grad, *ctx.saved_tensors, *ctx.numbers), None


class _State(Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, sinks: Any, scoring: Scoring, setup: Setup, with_lse: bool) -> Any:
        out, statistics = _run_state(q, k, v, *scoring, *setup.tensors, *setup.numbers)
        ctx.numbers = scoring[2:], setup.numbers
        save(ctx, q, k, v, out, statistics, sinks, scoring.slopes, *setup.tensors)
        return (out, log_sum_exp(statistics).clone()) if with_lse else out

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor, lse_grad: torch.Tensor | None = None) -> Any:
        saved = ctx.saved_tensors
        statistics, sinks = saved[4:6]
        run = (
            functools.partial(_Gradients.apply, _run_state_backward) if torch.is_grad_enabled() else _run_state_backward
        )
        *grads, deltas = run(grad, lse_grad, *saved[:7], *ctx.numbers[0], *saved[7:], *ctx.numbers[1])
        sinks_grad = None
        if ctx.needs_input_grad[3]:  # as for a key whose value is 0
            weights = (sinks * math.log2(math.e) - log_sum_exp(statistics)).exp2().masked_fill(sinks == -math.inf, 0)
            sinks_grad = -(weights * deltas.T).sum(0)
        return *grads, sinks_grad, None, None, None


class _Gradients(Function):
    """Unlike `once_differentiable`, this also refuses when only the operands have history, and not `grad`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise NotImplementedError(
            "fused attention on jagged rows has no second derivative; write it out, as in "
            "(q @ k.mT * scale).softmax(-1) @ v on JaggedTensors, which has one"
        )


_apply = torch_private.direct_apply(_Attention)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, setup: Setup) -> torch.Tensor:
    """`[Tq, H, E]`."""
    if needs_history(q, k, v):
        return _apply(q, k, v, setup)
    return run_forward(q, k, v, *setup.tensors, *setup.numbers)[0]


def attention_state(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring, setup: Setup, with_lse: bool = False
) -> Any:
    """`attention` under a `Scoring`; or if asked, a pair of that and the log-sum-exp `[Tq, H]` in base 2."""
    if needs_history(q, k, v, q if scoring.sinks is None else scoring.sinks):
        return _State.apply(q, k, v, scoring.sinks, scoring, setup, with_lse)
    out, statistics = _run_state(q, k, v, *scoring, *setup.tensors, *setup.numbers)
    return (out, log_sum_exp(statistics).clone()) if with_lse else out
