"""The "jagged" entry of transformers' attention and mask interfaces, for rows that lie end to end in a batch of one."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from jagged._api.attention import scoring_of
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
    window: int | None = None  # in the place of `allowed`, for a causal sliding window


def configured_for(config: Any, rows: JaggedTensor) -> Any:
    """A stand-in for `config`, under which a model's tokens attend within these rows."""
    return stand_in(config, _attn_implementation_internal=_NAME, jagged_rows=rows)


def _make_mask(*, config: Any, allow_is_causal_skip: bool = True, **options: Any) -> RowMask:
    """Ask for the mask of one row of the greatest length. That of a shorter row is its top-left corner."""
    rows = config.jagged_rows
    # A mask that may be skipped has no overlays, so its local size is either a sliding window or a chunk.
    is_sliding = allow_is_causal_skip and getattr(config, "attention_chunk_size", None) is None
    if is_sliding and (window := options.get("local_size")) and window == getattr(config, "sliding_window", None):
        return RowMask(rows, True, None, window)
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
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `[1, H, total, D]` to `[1, total, H, E]`. Keys and values may have fewer heads. `s_aux` are sinks."""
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
    rows, scoring = mask.rows, (mask.window, softcap, s_aux)
    out = _fused(
        q,
        k,
        v,
        rows.offsets(),
        rows.size(1),
        mask.allowed,
        mask.is_causal,
        scale,
        0.0 if dropout == 1 else dropout,
        scoring,
    )
    return (out * 0 if dropout == 1 else out).unsqueeze(0), None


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
    options: tuple[int | None, float | None, torch.Tensor | None],
) -> torch.Tensor:
    """`options` are the window, the soft cap and the sinks."""
    q, k, v = autocast(q, k, v)
    weighting = Weighting(float(scale), "start" if is_causal else None, float(dropout))
    setup = fused.set_up(q, offsets, offsets, max_len, max_len, weighting, allowed)
    if all(option is None for option in options):
        return fused.attention(q, k, v, setup)
    scoring = scoring_of("attention", q, offsets.size(0) - 1, is_causal, *options, None)
    return fused.attention_state(q, k, v, scoring, setup)  # type: ignore[no-any-return]


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_mask)
