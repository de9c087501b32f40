"""Rotate `q [T, Hq, D]` and `k [T, Hk, D]`, where row b of `indptr` begins at position `starts[b]`.

Without `indptr`, each token is a row. A `rotary_dim` of 0 stands for D.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, registered, save
from jagged._ops.serving.overlap import require_apart
from jagged_kernels.common.serving import Frequencies

Pair = tuple[torch.Tensor, torch.Tensor]

_SETTINGS = "Tensor? indptr, Tensor starts, bool interleave, float[] frequencies"


def _new_pair(q: torch.Tensor, k: torch.Tensor, *settings: Any) -> Pair:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@registered(f"rope(Tensor q, Tensor k, {_SETTINGS}, int rotary_dim=0) -> (Tensor, Tensor)", _new_pair)
def _rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    starts: torch.Tensor,
    interleave: bool,
    frequencies: Sequence[float],
    rotary_dim: int = 0,
) -> Pair:
    q_out, k_out = _new_pair(q, k)
    if not starts.numel():
        return q_out.copy_(q), k_out.copy_(k)
    launchers_for(q).rope_fwd(q, k, indptr, starts, q_out, k_out, interleave, frequencies, rotary_dim)
    return q_out, k_out


@registered(f"rope_(Tensor(a!) q, Tensor(b!) k, {_SETTINGS}, str op, int rotary_dim=0) -> ()", lambda *_: None)
def rope_(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    starts: torch.Tensor,
    interleave: bool,
    frequencies: Sequence[float],
    op: str,
    rotary_dim: int = 0,
) -> None:
    require_apart(op, {"q": q, "k": k}, {})
    if starts.numel():
        launchers_for(q).rope_fwd(q, k, indptr, starts, q, k, interleave, frequencies, rotary_dim)


class _Rope(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        indptr: torch.Tensor | None,
        starts: torch.Tensor,
        interleave: bool,
        frequencies: Frequencies,
        rotary_dim: int,
    ) -> Pair:
        save(ctx, indptr, starts)
        ctx.back = interleave, frequencies.reversed(), rotary_dim
        results = _rope(q, k, indptr, starts, interleave, frequencies, rotary_dim)
        ctx.mark_non_differentiable(*(results[place] for place in (0, 1) if not ctx.needs_input_grad[place]))
        return results

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, q_grad: torch.Tensor, k_grad: torch.Tensor) -> Any:
        return *rope(q_grad, k_grad, *ctx.saved_tensors, *ctx.back), *[None] * 5


def rope(q: torch.Tensor, k: torch.Tensor, *settings: Any) -> Pair:
    """The settings are `indptr, starts, interleave`, a `Frequencies` and `rotary_dim`."""
    return _Rope.apply(q, k, *settings) if needs_history(q, k) else _rope(q, k, *settings)
