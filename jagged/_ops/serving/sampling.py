"""The samplers, on `scores [B, V]`, or on `[total]` with offsets. None of them has a gradient."""

import torch

from jagged._backend import launchers_for
from jagged._ops.library import ragged, registered
from jagged_kernels.operands import Ragged, Settings
from jagged_kernels.twins.serving.draw import empty_results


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
    settings = Settings([each if each is None else each.contiguous() for each in by_row], for_all)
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
    limits = by_row if by_row is None else by_row.contiguous()
    return launchers_for(scores).truncate_fwd(scores, _axis(scores, offsets, max_len), limits, for_all, mode)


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
