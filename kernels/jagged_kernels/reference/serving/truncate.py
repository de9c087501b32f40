"""The top of each row. A CPU sorts; other devices bisect, which takes less of their time and memory."""

import math

import torch

from jagged_kernels.common.operands import Ragged
from jagged_kernels.reference.serving.groups import at_least, batches


def _mirror(bits: torch.Tensor) -> torch.Tensor:
    """Between the bits of a float32 and an integer in the same order."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _least_by_bisection(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    amounts = x if target.is_floating_point() else 1
    low, high = (_mirror(end.view(torch.int32)).long() for end in x.aminmax(dim=1, keepdim=True))
    for _ in range(32):
        middle = (low + high) >> 1
        is_kept = torch.where(x > _mirror(middle.int()).view(x.dtype), amounts, 0).sum(1, keepdim=True) < target
        low, high = low.where(is_kept, middle + 1), middle.where(is_kept, high)
    return _mirror(high.int()).view(x.dtype)


def _least_by_sorting(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if target.is_floating_point():
        ordered = x.sort(1, descending=True).values
        rank = (ordered.cumsum(1) < target).sum(1, keepdim=True)
    else:
        ordered, rank = x.topk(int(target.max().clamp(1, x.size(1)))).values, target - 1
    return ordered.gather(1, rank.clamp(0, ordered.size(1) - 1))


def top_of(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Whether the amount above each entry is under `target [B, 1]`: a count if it is an integer, else a mass."""
    return (x >= (_least_by_sorting if x.is_cpu else _least_by_bisection)(x, target)) & (target > 0)


def top_k_divisor(kept: torch.Tensor, k: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The sum of the kept probabilities, or 1 where k removed nothing."""
    return kept.sum(1, keepdim=True).where((k < lengths) & ((kept > 0).sum(1, keepdim=True) >= k), 1)


def truncate_fwd(
    scores: torch.Tensor, axis: Ragged | None, limits: torch.Tensor | None, limit: float, mode: str
) -> torch.Tensor:
    floor = -math.inf if mode == "logits" else 0.0
    out = scores.new_empty(scores.shape if axis is None else axis.total + 1, dtype=torch.float32)
    for batch in batches(scores, axis):
        x = at_least(batch.read(scores, floor), floor)
        target = batch.setting(limits, limit, torch.float32 if mode == "top_p" else torch.int64)
        x = x.where(top_of(x, target) | (target >= (1 if mode == "top_p" else batch.lengths)), floor)
        if mode != "logits":
            divisor = x.sum(1, keepdim=True) if mode == "top_p" else top_k_divisor(x, target, batch.lengths)
            x = (x / divisor).where(x > 0, 0)
        out[slice(None) if batch.places is None else batch.places] = x
    return out if axis is None else out[:-1].clone()
