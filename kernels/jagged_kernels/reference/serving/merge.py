"""The reference for `jagged_kernels.serving.merge`. Its backward pass is differentiable."""

import math
from collections.abc import Sequence

import torch

from jagged_kernels.common.serving import State, empty_gradients, empty_state
from jagged_kernels.common.tokens import inverse_offsets_fwd, per_token, sum_at


class _States:
    """States in one tensor, with weights that add up to 1 for each token, and zeros for the v of empty ones."""

    def __init__(self, v: Sequence[torch.Tensor], s: Sequence[torch.Tensor], offsets: torch.Tensor | None) -> None:
        v = [part.to(s[0].dtype) for part in v]
        self.dim, values, scores = (0, torch.stack(v), torch.stack(list(s))) if len(v) == 2 else (1, v[0], s[0])
        self.owner, self.tokens = None, 0 if offsets is None else offsets.size(0) - 1
        if offsets is None:
            top = scores.detach().amax(self.dim)
        else:
            self.owner = inverse_offsets_fwd(offsets, scores.size(0)).long().clamp_(max=self.tokens - 1)
            top = scores.new_full((self.tokens, scores.size(1)), -math.inf)
            top.scatter_reduce_(0, self.owner[:, None].expand_as(scores), scores.detach(), "amax")
        weight = (scores - self.broadcast(top.masked_fill(top == -math.inf, 0))).exp2()
        total = self.sum(weight)
        self.is_empty = scores == -math.inf
        self.v = values.masked_fill(self.is_empty[..., None], 0)
        self.weight = weight / self.broadcast(total.masked_fill(total == 0, 1))
        self.merged_s = top + total.log2()

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        return terms.sum(self.dim) if self.owner is None else sum_at(self.owner, terms, self.tokens)

    def broadcast(self, merged: torch.Tensor) -> torch.Tensor:
        return merged.unsqueeze(self.dim) if self.owner is None else merged[self.owner]


def merge_fwd(
    v: Sequence[torch.Tensor],
    s: Sequence[torch.Tensor],
    offsets: torch.Tensor | None,
    mask: torch.Tensor | None = None,
    out: State | None = None,
) -> State:
    out = out or empty_state(v, s, offsets)
    if not (s[0].numel() and out[1].numel()):
        return out[0].zero_(), out[1].fill_(-math.inf)
    states = _States(v, s, offsets)
    for target, merged in zip(out, (states.sum(states.weight[..., None] * states.v), states.merged_s), strict=True):
        target.copy_(merged if mask is None else torch.where(per_token(mask, target), merged.to(target.dtype), target))
    return out


def merge_bwd(
    v: Sequence[torch.Tensor], s: Sequence[torch.Tensor], offsets: torch.Tensor | None, out_grads: State
) -> State:
    if not (s[0].numel() and out_grads[1].numel()):
        return empty_gradients(v, s)
    states = _States(v, s, offsets)
    v_out_grad, s_out_grad = (states.broadcast(grad.to(s[0].dtype)) for grad in out_grads)
    v_out_grad = torch.where(states.is_empty[..., None], 0, v_out_grad)
    weight_grad = math.log(2) * (states.v * v_out_grad).sum(-1)
    shift = torch.where(states.is_empty, 0, s_out_grad - states.broadcast(states.sum(states.weight * weight_grad)))
    v_grad, s_grad = states.weight[..., None] * v_out_grad, states.weight * (weight_grad + shift)
    return v_grad.to(v[0].dtype).contiguous(), s_grad.contiguous()
