"""Rotary position embedding of queries and keys."""

from typing import NamedTuple

import torch

from jagged_kernels.twins.serving.segments import find_segments


class Spectrum(NamedTuple):
    """With `f = theta^(-2j / size)`, pair j turns by `f * lerp(slow, fast, clamp(f * slope - shift, 0, 1))` a token."""

    theta: float
    slope: float
    shift: float
    slow: float
    fast: float

    def reversed(self) -> "Spectrum":
        """The rotation that undoes this one, and so carries its gradient back."""
        return self._replace(slow=-self.slow, fast=-self.fast)


def _positions(indptr: torch.Tensor, starts: torch.Tensor, total: int) -> torch.Tensor:
    """0 outside every row."""
    row, is_inside = find_segments(indptr, total)
    return torch.where(is_inside, torch.arange(total, device=indptr.device) - indptr[row] + starts[row], 0)


def rope_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    starts: torch.Tensor,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    interleave: bool,
    spectrum: Spectrum,
) -> None:
    (total, _, size), (theta, slope, shift, slow, fast) = q.shape, spectrum
    frequency = theta ** (torch.arange(0, size, 2, dtype=torch.float64, device=q.device) / -size)
    blend = (frequency * slope - shift).clamp(0, 1)
    position = _positions(indptr, starts, total)[:, None, None]
    angle, moves = position * (frequency * (slow + blend * (fast - slow))), position != 0
    cos, sin = (part.to(torch.promote_types(q.dtype, torch.float32)) for part in (angle.cos(), angle.sin()))

    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleave else (slice(size // 2), slice(size // 2, None))
    for data, out in ((q, q_out), (k, k_out)):
        x, y = data[..., first], data[..., second]
        out[..., first], out[..., second] = (
            torch.where(moves, (x * cos - y * sin).to(x.dtype), x),
            torch.where(moves, (y * cos + x * sin).to(y.dtype), y),
        )
