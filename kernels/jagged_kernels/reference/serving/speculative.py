"""The reference for `jagged_kernels.serving.speculative`."""

import torch

from jagged_kernels.common.operands import Ragged
from jagged_kernels.reference.serving.groups import at_least, batches, locate


def _verify(draft: torch.Tensor, ids: torch.Tensor, uniforms: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    (rows, drafts), width = ids.shape, target.size(2)
    columns = ids.clamp(0, width - 1)
    drafted, targeted = (probs[:, :drafts].gather(2, columns[..., None])[..., 0] for probs in (draft, target))
    passes = (columns == ids) & (uniforms[:, :drafts] * drafted < targeted) & (targeted > 0)
    accepted = passes.cumprod(1).sum(1, keepdim=True)

    each = torch.arange(rows, device=ids.device)
    weights = at_least(target[each, accepted[:, 0]], 0)
    if drafts:
        excess = at_least(weights - draft[each, accepted[:, 0].clamp(max=drafts - 1)], 0).where(weights > 0, 0)
        weights = excess.where((accepted < drafts) & (excess.sum(1, keepdim=True) > 0), weights)
    drawn = locate(weights, uniforms.gather(1, (accepted + 1).clamp(max=drafts)) * weights.sum(1, keepdim=True))
    position = torch.arange(drafts + 1, device=ids.device)
    return torch.cat([ids, drawn], 1).where(position < accepted, drawn.where(position == accepted, -1))


def verify_fwd(
    draft: torch.Tensor, ids: torch.Tensor, uniforms: torch.Tensor, target: torch.Tensor, axis: Ragged | None
) -> torch.Tensor:
    out = ids.new_full(uniforms.shape, -1, dtype=torch.int32)
    out[:, 0] = 0
    for batch in batches(target, axis):
        chosen = ids[batch.rows].long(), uniforms[batch.rows].float()
        out[batch.rows] = _verify(batch.read(draft, 0), *chosen, batch.read(target, 0)).int()
    return out
