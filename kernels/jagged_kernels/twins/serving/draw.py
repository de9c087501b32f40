import math

import torch

from jagged_kernels.operands import Filters, Ragged
from jagged_kernels.twins.serving.cuts import top_k_divisor, top_of
from jagged_kernels.twins.serving.groups import Batch, at_least, batches, locate


def _draw(
    batch: Batch, scores: torch.Tensor, uniforms: torch.Tensor, filters: Filters, logits: bool, mode: str
) -> tuple[torch.Tensor, torch.Tensor]:
    floor = -math.inf if logits else 0.0
    x, uniforms = at_least(batch.read(scores, floor), floor), uniforms[:, batch.rows, None].float()
    k = batch.setting(filters.top_k, torch.int64)
    top_p, min_p, temperature = (batch.setting(setting, torch.float32) for setting in filters[1:])
    weights, top = x, x.amax(1, keepdim=True)
    if logits:
        tempered = ((x - top) / temperature.clamp(max=1e37)).exp().where(temperature > 0, 0)
        weights = tempered.where(x != top, 1).where(x > floor, 0)
    if mode == "sample":
        k, uniforms = k.where(k > 0, batch.lengths), uniforms.where(temperature > 0, 0)
    mass = torch.ones_like(top)
    if mode != "joint" and filters.uses("top_k"):
        first_k = k.where(k > 0, batch.lengths)
        weights = weights.where(top_of(x, first_k), 0)
        mass, k = top_k_divisor(weights, first_k, batch.lengths), batch.lengths.where(k > 0, 0)
    if logits:
        mass = weights.sum(1, keepdim=True)
    mass_limit, least_weight = top_p * mass, min_p * weights.amax(1, keepdim=True)

    token, accepted, searching = torch.zeros_like(k), torch.zeros_like(k, dtype=torch.bool), top > floor
    if not filters.can_reject:
        return locate(weights, uniforms[0] * mass), searching
    for uniform in uniforms:
        if x.is_cpu and not searching.any():
            break
        token = locate(weights, uniform * mass).where(searching, token)
        is_likely = (weights.gather(1, token) >= least_weight) | (min_p <= 0)
        cut = x.gather(1, token)
        weights = weights.where(x > cut, 0)
        mass, count = weights.sum(1, keepdim=True), (x > cut).sum(1, keepdim=True)
        accepted |= searching & is_likely & ((mass < mass_limit) | (top_p >= 1)) & (count < k)
        searching &= ~accepted & (cut < top)
    return token, accepted


def draw_fwd(
    scores: torch.Tensor, axis: Ragged | None, uniforms: torch.Tensor, filters: Filters, logits: bool, mode: str
) -> tuple[torch.Tensor, torch.Tensor]:
    success = scores.new_zeros(uniforms.size(1), dtype=torch.bool)
    tokens = torch.full_like(success, -1, dtype=torch.int64) if mode == "sample" else success.int()
    for batch in batches(scores, axis):
        token, accepted = _draw(batch, scores, uniforms, filters, logits, mode)
        tokens[batch.rows], success[batch.rows] = token[:, 0].to(tokens.dtype), accepted[:, 0]
    return tokens, success
