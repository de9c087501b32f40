"""Merge attention states, in the forms that `jagged_kernels.serving.merge.merge_fwd` lists."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, registered, save
from jagged._ops.serving.overlap import require_apart
from jagged_kernels.common.serving import State, empty_gradients, empty_state

Tensors = list[torch.Tensor]


@registered("merge_states(Tensor[] v, Tensor[] s, Tensor? offsets) -> (Tensor, Tensor)", empty_state)
def _merge(v: Tensors, s: Tensors, offsets: torch.Tensor | None) -> State:
    return launchers_for(v[0]).merge_fwd(v, s, offsets)


@registered(
    "merge_states_backward(Tensor[] v, Tensor[] s, Tensor? offsets, Tensor v_grad, Tensor s_grad) -> (Tensor, Tensor)",
    lambda v, s, *rest: empty_gradients(v, s),
)
def _merge_backward(
    v: Tensors, s: Tensors, offsets: torch.Tensor | None, v_grad: torch.Tensor, s_grad: torch.Tensor
) -> State:
    return launchers_for(v[0]).merge_bwd(v, s, offsets, (v_grad, s_grad))


@registered(
    "merge_state_in_place(Tensor(a!) v, Tensor(b!) s, Tensor v_other, Tensor s_other, Tensor? mask) -> ()",
    lambda *arguments: None,
)
def merge_in_place(
    v: torch.Tensor, s: torch.Tensor, v_other: torch.Tensor, s_other: torch.Tensor, mask: torch.Tensor | None
) -> None:
    require_apart("merge_state_in_place", {"v": v, "s": s}, {"v_other": v_other, "s_other": s_other})
    launchers_for(v).merge_fwd([v, v_other], [s, s_other], None, mask if mask is None else mask.contiguous(), (v, s))


class _Merge(Function):
    @staticmethod
    def forward(ctx: Any, offsets: torch.Tensor | None, *states: torch.Tensor) -> State:
        """`states` are every v, then every s."""
        save(ctx, offsets, *states)
        half = len(states) // 2
        return _merge(list(states[:half]), list(states[half:]), offsets)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, *grads: Any) -> Any:
        offsets, *states = ctx.saved_tensors
        half = len(states) // 2
        v, s = states[:half], states[half:]
        if needs_history(*grads, *states):
            v_grad, s_grad = launchers_for(v[0], has_kernel=False).merge_bwd(v, s, offsets, grads)
        else:
            v_grad, s_grad = _merge_backward(v, s, offsets, *grads)
        return (None, v_grad, s_grad) if half == 1 else (None, *v_grad.unbind(), *s_grad.unbind())


def merge(v: Tensors, s: Tensors, offsets: torch.Tensor | None = None) -> State:
    return _Merge.apply(offsets, *v, *s) if needs_history(*v, *s) else _merge(v, s, offsets)
