"""The "jagged" entry of transformers' attention and mask interfaces, for rows that lie end to end in a batch of one."""

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from jagged._ops import attention as fused
from jagged._rules.generic.dtypes import autocast
from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._stand_ins import stand_in
from jagged_kernels.common.operands import Weighting

_NAME = "jagged"

# Models hand these on to every attention function. A window is in the mask already, and token types come here only
# from a model that has no use for them.
_IGNORED = frozenset(
    "deterministic output_attentions output_hidden_states output_router_logits position_ids sliding_window "
    "token_type_ids use_cache".split()
)


@dataclasses.dataclass(frozen=True)
class RowMask:
    """Takes the place of a model's attention mask. It is no tensor, so any other attention function fails on it."""

    rows: JaggedTensor
    is_causal: bool
    allowed: torch.Tensor | None  # bool [1, 1, max_len, max_len], by position in the row


def configured_for(config: Any, rows: JaggedTensor) -> Any:
    """A stand-in for `config`, under which a model's tokens attend within these rows."""
    return stand_in(config, _attn_implementation_internal=_NAME, jagged_rows=rows)


def _make_mask(*, config: Any, allow_is_causal_skip: bool = True, **options: Any) -> RowMask:
    """Ask for the mask of one row of the greatest length. That of a shorter row is its top-left corner."""
    rows = config.jagged_rows
    options.update(batch_size=1, q_length=rows.size(1), kv_length=rows.size(1), attention_mask=None)
    return RowMask(rows, allow_is_causal_skip, sdpa_mask(allow_is_causal_skip=allow_is_causal_skip, **options))


def _refusal(name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"unpadded cannot serve {name}: {reason}. Give the JaggedTensor to the model itself")


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: RowMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `[1, H, total, D]` to `[1, total, H, E]`. Keys and values may have fewer heads."""
    name, mask = type(module).__name__, attention_mask
    if unknown := [option for option, given in options.items() if given is not None and option not in _IGNORED]:
        raise _refusal(name, f"its attention takes {', '.join(unknown)}")
    if not isinstance(mask, RowMask):
        raise _refusal(name, "it does not pass on the model's attention mask")
    # Without padding transformers goes by one or the other, depending on the attention function.
    if mask.allowed is None and mask.is_causal != (module.is_causal if is_causal is None else is_causal):
        raise _refusal(name, "it disagrees with the model's mask on being causal, which `config.is_causal` sets")

    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    scale = q.size(2) ** -0.5 if scaling is None else scaling
    if softcap is None and dropout < 1:
        out = _fused(q, k, v, mask.rows.offsets(), mask.rows.size(1), mask.allowed, mask.is_causal, scale, dropout)
    else:
        out = _written_out(q, k, v, mask, scale, dropout, softcap)
    return out.unsqueeze(0), None


@torch.compiler.allow_in_graph
def _fused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    max_len: int,
    allowed: torch.Tensor | None,
    is_causal: bool,
    scale: float,
    dropout: float,
) -> torch.Tensor:
    q, k, v = autocast(q, k, v)
    weighting = Weighting(float(scale), "start" if is_causal else None, float(dropout))
    return fused.attention(q, k, v, fused.set_up(q, offsets, offsets, max_len, max_len, weighting, allowed))


@torch.compiler.disable(reason="the number of scores depends on the lengths")
def _written_out(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: RowMask,
    scale: float,
    dropout: float,
    softcap: float | None,
) -> torch.Tensor:
    """For what the kernel lacks. Holds a score for each pair of tokens that share a row."""
    rows, allowed, group = mask.rows, mask.allowed, q.size(1) // k.size(1)
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    query, key, value = (rows.with_values(x).transpose(1, 2) for x in (q, k, v))
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if allowed is None and mask.is_causal:
        positions = rows.positions()[:, None, :, None]
        allowed = positions.mT <= positions
    if allowed is not None:
        scores = torch.where(allowed, scores, -math.inf)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(v.dtype)
    return (F.dropout(weights, dropout) @ value).values()


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_mask)
