"""The types, constants and result shapes that the serving ops, their launchers and their references share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

# For tanh-GELU, z = GELU_LINEAR * a + GELU_CUBIC * a^3. For SiLU, z = a.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

LEAST_UNIFORM = 2.0**-25  # half the step between two of torch's, for `sample` to use in the place of 0
_RESULTS = {"plain": (torch.int32,), "sample": (torch.int64,)}


def empty_results(uniforms: torch.Tensor, mode: str) -> list[torch.Tensor]:
    return [
        uniforms.new_empty(uniforms.shape[-1], dtype=dtype) for dtype in _RESULTS.get(mode, (torch.int32, torch.bool))
    ]


class PageTable(NamedTuple):
    """Where B requests keep their tokens. Each tensor is contiguous, and int32 or int64."""

    indices: torch.Tensor  # page numbers, request after request
    indptr: torch.Tensor  # [B + 1], cuts them into requests
    last_page_len: torch.Tensor  # [B], the filled slots of each request's last page


class Frequencies(NamedTuple):
    """With `f = theta^(-2j / size)`, pair j turns by `f * lerp(slow, fast, clamp(f * slope - shift, 0, 1))` a token."""

    theta: float
    slope: float
    shift: float
    slow: float
    fast: float

    def reversed(self) -> "Frequencies":
        """The rotation that undoes this one, and so carries its gradient back."""
        return self._replace(slow=-self.slow, fast=-self.fast)


State = tuple[torch.Tensor, torch.Tensor]  # v and s


def empty_state(v: Sequence[torch.Tensor], s: Sequence[torch.Tensor], offsets: torch.Tensor | None) -> State:
    shape = v[0].shape
    tokens = shape[0] if offsets is None else offsets.shape[0] - 1
    return v[0].new_empty(tokens, shape[-2], shape[-1]), s[0].new_empty(tokens, shape[-2])


def empty_gradients(v: Sequence[torch.Tensor], s: Sequence[torch.Tensor]) -> State:
    pair = (2,) if len(v) == 2 else ()
    return v[0].new_empty(*pair, *v[0].shape), s[0].new_empty(*pair, *s[0].shape)


def find_segments(indptr: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of `total` tokens, one of the B > 0 segments, and whether that holds it and lies within the tokens."""
    token, indptr = torch.arange(total, device=indptr.device), indptr.long()
    segment = torch.searchsorted(indptr[1:-1], token, right=True)
    start, stop = indptr[segment], indptr[1:][segment]
    return segment, (start >= 0) & (start <= token) & (token < stop) & (stop <= total)


def unclaimed(total: int, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> torch.Tensor:
    """Bool `[total, 1]`: the rows that `clear_unclaimed_fwd` clears."""
    segment, claimed = find_segments(indptr, total)
    if index is not None:
        claimed = claimed & ((index >= 0) & (index < matrices))[segment]
    return ~claimed[:, None]
