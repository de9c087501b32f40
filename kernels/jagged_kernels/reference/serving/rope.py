"""Rotary position embedding of queries and keys."""

import math

import torch

from jagged_kernels.common.precision import widest_float
from jagged_kernels.common.serving import Frequencies, find_segments


def _positions(indptr: torch.Tensor, starts: torch.Tensor, total: int) -> torch.Tensor:
    """0 outside every row."""
    row, is_inside = find_segments(indptr, total)
    return torch.where(is_inside, torch.arange(total, device=indptr.device) - indptr[row] + starts[row], 0)


def _frequencies(size: int, frequencies: Frequencies, device: torch.device | str) -> torch.Tensor:
    theta, slope, shift, slow, fast = frequencies
    frequency = theta ** (torch.arange(0, size, 2, dtype=torch.float64, device=device) / -size)
    return frequency * (slow + (frequency * slope - shift).clamp(0, 1) * (fast - slow))


def _angles(position: torch.Tensor, size: int, frequencies: Frequencies) -> torch.Tensor:
    """Never a product in float32, which is 0.003 out at position 2^17."""
    if widest_float(position.device) is torch.float64:
        return position * _frequencies(size, frequencies, position.device)
    # In fixed point, where 2^64 is one turn, whole turns drop out as the product wraps.
    turns = _frequencies(size, frequencies, "cpu") / math.tau
    steps = (turns.frac() * 2.0**63).long() * 2
    return (position * steps.to(position.device)).float() * (math.tau / 2**64)


def rope_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    starts: torch.Tensor,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    interleave: bool,
    frequencies: Frequencies,
    rotary_dim: int,
) -> None:
    size = rotary_dim or q.size(2)
    position = (starts.long() if indptr is None else _positions(indptr, starts, q.size(0)))[:, None, None]
    angle, moves = _angles(position, size, frequencies), position != 0
    cos, sin = (part.to(torch.promote_types(q.dtype, torch.float32)) for part in (angle.cos(), angle.sin()))

    first, second = (slice(0, size, 2), slice(1, size, 2)) if interleave else (slice(size // 2), slice(size // 2, size))
    for data, out in ((q, q_out), (k, k_out)):
        if rotary_dim and out is not data:
            out[..., size:] = data[..., size:]
        x, y = data[..., first], data[..., second]
        out[..., first], out[..., second] = (
            torch.where(moves, (x * cos - y * sin).to(x.dtype), x),
            torch.where(moves, (y * cos + x * sin).to(y.dtype), y),
        )
