"""Attention with every option, on one row, straight from its definition."""

import math

import torch


def attend(q, k, v, scale, causal=None, mask=None, left=-1, right=-1, softcap=0.0, slopes=None, sinks=None):
    """From `[L, H, D]` and `[S, Hk, D]` to `[L, H, E]`, and the log-sum-exp `[L, H]` in base 2."""
    (height, heads, _), width = q.shape, k.size(0)
    k, v = (x.repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("ahd,bhd->hab", q, k) * scale
    own = torch.arange(height, device=q.device)[:, None] + (0 if causal == "start" else width - height)
    ahead = torch.arange(width, device=q.device) - own
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    hidden = ((ahead > 0) & bool(causal)) | ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    if mask is not None:
        mask = mask[..., :height, :width]
        scores, hidden = (scores, hidden | ~mask) if mask.dtype is torch.bool else (scores + mask, hidden)
    extra = q.new_full((heads,), -math.inf) if sinks is None else sinks
    scores = torch.cat([scores.masked_fill(hidden, -math.inf), extra[:, None, None].expand(-1, height, 1)], 2)
    is_blind = (scores == -math.inf).all(2, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    weights = scores.softmax(2).masked_fill(is_blind, 0)[..., :width]
    lse = scores.logsumexp(2, keepdim=True).masked_fill(is_blind, -math.inf) / math.log(2)
    return torch.einsum("hab,bhe->ahe", weights, v), lse[..., 0].T
