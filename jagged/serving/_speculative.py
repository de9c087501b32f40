"""Verify the tokens of a draft model against the target model."""

import torch

from jagged._base.checks import require_same_device
from jagged._ops.library import FLOAT_DTYPES
from jagged._ops.serving.sampling import verify_chain
from jagged._structure.offsets_cache import OFFSET_DTYPES
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor
from jagged.serving._distributions import of_length
from jagged.serving._operands import dense, entry, require_same_rows

_OP = "chain_speculative_sampling"


def _planes(probs: torch.Tensor, name: str) -> torch.Tensor:
    """Dense `[B, n, V]` as it is, and jagged `[B, n, j]` as `[n, total]`."""
    is_jagged = type(probs) is JaggedTensor
    values = dense(unwrap(probs) if is_jagged else probs, _OP, name, FLOAT_DTYPES)  # type: ignore[arg-type]
    if probs.dim() != 3 or (is_jagged and probs._layout.axes != (0, 2)):  # type: ignore[attr-defined]
        raise ValueError(
            f"{_OP}: {name} must be [B, tokens, V], where only V may be ragged, but its shape is {list(probs.shape)}"
        )
    return values.detach().t() if is_jagged else values.detach()


@entry()
def chain_speculative_sampling(
    draft_probs: torch.Tensor,
    draft_token_ids: torch.Tensor,
    uniform_samples: torch.Tensor,
    target_probs: torch.Tensor,
    deterministic: bool = True,
) -> torch.Tensor:
    """Accept draft tokens up to the first rejection, then draw one more, so that all follow the target's distribution.

    The shapes are `[B, n, V]`, `[B, n]`, `[B, n + 1]` and `[B, n + 1, V]`; V may be a ragged axis. The result is int32
    `[B, n + 1]`, with -1 after the drawn token. An id outside its distribution is rejected.

    >>> draft, target = torch.tensor([[[0.5, 0.5]]]), torch.tensor([[[0.25, 0.75], [1.0, 0.0]]])
    >>> chain_speculative_sampling(draft, torch.tensor([[0]]), torch.tensor([[0.5, 0.5]]), target).tolist()
    [[1, -1]]
    """
    draft, target = _planes(draft_probs, "draft_probs"), _planes(target_probs, "target_probs")
    require_same_rows(_OP, draft_probs=draft_probs, target_probs=target_probs)
    ids = dense(draft_token_ids, _OP, "draft_token_ids", OFFSET_DTYPES)
    offsets = target_probs._offsets if isinstance(target_probs, JaggedTensor) else None
    count, links, width = draft_probs.shape
    if target_probs.shape[:2] != (count, links + 1) or (offsets is None and target_probs.size(2) != width):
        raise ValueError(
            f"{_OP}: target_probs must be {[count, links + 1, width]}, one token longer than draft_probs, "
            f"but its shape is {list(target_probs.shape)}"
        )
    if ids.shape != (count, links):
        raise ValueError(f"{_OP}: draft_token_ids must be {[count, links]}, but its shape is {list(ids.shape)}")
    require_same_device(_OP, (target, draft, ids))
    rows = of_length(target, offsets, target_probs.size(2), _OP)
    uniforms = rows.uniforms(uniform_samples, _OP, f"[B, {links + 1}]", count, links + 1)
    return verify_chain(*rows, draft, ids, uniforms)
