"""The reference for `jagged_kernels.serving.draw`."""

import math

import torch

from jagged_kernels.common.operands import Ragged, Settings
from jagged_kernels.common.serving import LEAST_UNIFORM, empty_results
from jagged_kernels.reference.serving.groups import Batch, at_least, batches, locate
from jagged_kernels.reference.serving.truncate import top_k_divisor, top_of


def _draw(
    batch: Batch, scores: torch.Tensor, uniforms: torch.Tensor, settings: Settings, logits: bool, mode: str
) -> tuple[torch.Tensor, torch.Tensor]:
    floor = -math.inf if logits else 0.0
    x, uniforms = at_least(batch.read(scores, floor), floor), uniforms[:, batch.rows, None].float()
    k, top_p, min_p, temperature = map(batch.setting, *settings, [torch.int64] + [torch.float32] * 3)
    weights, top = x, x.amax(1, keepdim=True)
    if logits:
        tempered = ((x - top) / temperature.clamp(max=1e37)).exp().where(temperature > 0, 0)
        weights = tempered.where(x != top, 1).where(x > floor, 0)
    if mode == "sample":
        k, uniforms = (
            k.where(k > 0, batch.lengths),
            uniforms.where(uniforms > 0, LEAST_UNIFORM).where(temperature > 0, 0),
        )
    mass = torch.ones_like(top)
    if mode != "joint" and settings.has_top_k:
        first_k = k.where(k > 0, batch.lengths)
        weights = weights.where(top_of(x, first_k), 0)
        mass, k = top_k_divisor(weights, first_k, batch.lengths), batch.lengths.where(k > 0, 0)
    if logits:
        mass = weights.sum(1, keepdim=True)
    mass_limit, least_weight = top_p * mass, min_p * weights.amax(1, keepdim=True)

    token, accepted, searching = torch.zeros_like(k), torch.zeros_like(k, dtype=torch.bool), top > floor
    if not settings.can_reject:
        return locate(weights, uniforms[0] * mass), searching
    for uniform in uniforms:
        if x.is_cpu and not searching.any():
            break
        token = locate(weights, uniform * mass).where(searching, token)
        is_likely = (weights.gather(1, token) >= least_weight) | (min_p <= 0)
        cutoff = x.gather(1, token)
        weights = weights.where(x > cutoff, 0)
        mass, count = weights.sum(1, keepdim=True), (x > cutoff).sum(1, keepdim=True)
        accepted |= searching & is_likely & ((mass < mass_limit) | (top_p >= 1)) & (count < k)
        searching &= ~accepted & (cutoff < top)
    return token, accepted


def draw_fwd(
    scores: torch.Tensor, axis: Ragged | None, uniforms: torch.Tensor, settings: Settings, logits: bool, mode: str
) -> list[torch.Tensor]:
    results = [result.fill_(-1 if mode == "sample" else 0) for result in empty_results(uniforms, mode)]
    for batch in batches(scores, axis):
        found = _draw(batch, scores, torch.atleast_2d(uniforms), settings, logits, mode)
        for result, part in zip(results, found, strict=False):
            result[batch.rows] = part[:, 0].to(result.dtype)
    return results
