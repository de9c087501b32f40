"""The samplers, on `scores [B, V]`, or on `[total]` with offsets. None of them has a gradient."""

import functools
import math

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.library import ragged, registered
from jagged_kernels.common.operands import LONGEST_DISTRIBUTION, Ragged, Settings
from jagged_kernels.common.serving import empty_results

_FLOAT32 = torch.finfo(torch.float32)

# For a number: what it must be, and the range that it is then clamped to, since kernels round it to 32 bits.
_VALID = {
    "top_k": ("at least 1", lambda k: k >= 1, 1, LONGEST_DISTRIBUTION),
    "top_p": ("above 0", lambda p: p > 0, _FLOAT32.tiny, 1),
    "min_p": ("from 0 to 1", lambda p: 0 <= p <= 1, 0, 1),
    "temperature": ("finite and at least 0", lambda t: 0 <= t < math.inf, 0, _FLOAT32.max),
}
SETTINGS = tuple(_VALID)


@functools.lru_cache(maxsize=256)
def valid_number(number: float, op: str, name: str) -> float:
    expected, is_valid, least, most = _VALID[name]
    if not is_valid(number):
        raise ValueError(f"{op}: {name} must be {expected}, but it is {number}")
    return float(min(max(number, least), most))


def _resolved(by_row: torch.Tensor | None, for_all: float, name: str) -> tuple[torch.Tensor | None, float]:
    """A scalar tensor is on the CPU, and so a number. It is how a NumPy scalar comes through a compiled graph."""
    if by_row is None:
        return None, for_all
    if by_row.dim() == 0:
        return None, valid_number(by_row.item(), "jagged.serving", name)
    if name == "top_k" and by_row.is_floating_point():  # a cast that overflows differs between devices
        return by_row.float().nan_to_num(0).clamp_(0, LONGEST_DISTRIBUTION).int(), for_all
    return by_row.contiguous(), for_all


def _axis(scores: torch.Tensor, offsets: torch.Tensor | None, max_len: int) -> Ragged | None:
    return None if offsets is None else ragged(offsets, scores.size(-1), max_len)


@registered(
    "draw(Tensor scores, Tensor? offsets, SymInt max_len, Tensor uniforms, Tensor?[] by_row, float[] for_all,"
    " bool logits, str mode) -> Tensor[]",
    lambda scores, offsets, max_len, uniforms, by_row, for_all, logits, mode: empty_results(uniforms, mode),
)
def draw(
    scores: torch.Tensor,
    offsets: torch.Tensor | None,
    max_len: int,
    uniforms: torch.Tensor,
    by_row: list[torch.Tensor | None],
    for_all: list[float],
    logits: bool,
    mode: str,
) -> list[torch.Tensor]:
    settings = Settings(list(by_row), list(for_all))
    for place, each in enumerate(by_row):
        if each is not None:
            settings.by_row[place], settings.for_all[place] = _resolved(each, for_all[place], SETTINGS[place])
    return launchers_for(scores).draw_fwd(scores, _axis(scores, offsets, max_len), uniforms, settings, logits, mode)


@registered(
    "truncate(Tensor scores, Tensor? offsets, SymInt max_len, Tensor? by_row, float for_all, str mode) -> Tensor",
    lambda scores, *_: scores.new_empty(scores.shape, dtype=torch.float32),
)
def truncate(
    scores: torch.Tensor,
    offsets: torch.Tensor | None,
    max_len: int,
    by_row: torch.Tensor | None,
    for_all: float,
    mode: str,
) -> torch.Tensor:
    limit = _resolved(by_row, for_all, "top_p" if mode == "top_p" else "top_k")
    return launchers_for(scores).truncate_fwd(scores, _axis(scores, offsets, max_len), *limit, mode)


@registered(
    "verify_chain(Tensor target, Tensor? offsets, SymInt max_len, Tensor draft, Tensor ids, Tensor uniforms) -> Tensor",
    lambda target, offsets, max_len, draft, ids, uniforms: ids.new_empty(uniforms.shape, dtype=torch.int32),
)
def verify_chain(
    target: torch.Tensor,
    offsets: torch.Tensor | None,
    max_len: int,
    draft: torch.Tensor,
    ids: torch.Tensor,
    uniforms: torch.Tensor,
) -> torch.Tensor:
    return launchers_for(target).verify_fwd(draft, ids, uniforms, target, _axis(target, offsets, max_len))
