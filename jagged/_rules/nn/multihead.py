"""`nn.MultiheadAttention`, and through it the Transformer classes.

Torch's own spelling merges the batch axis with the heads, and sizes its masks by the bound.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._rules.generic.dtypes import autocast, widened_dtype
from jagged._rules.lowering.batch import as_features
from jagged._rules.nn.attention import HEADS_FIRST
from jagged._rules.nn.attention_shapes import (
    NAMES,
    Tokens,
    has_two_ragged_axes,
    require_operands,
    shapes_of,
    token_values,
)
from jagged._rules.nn.attention_unfused import attend_unfused
from jagged._rules.registry import FUNCTION, RAGGED_AXES, implements
from jagged._structure import offsets_cache
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged_kernels.common.operands import Weighting

OP = "multi_head_attention_forward"
_TOKENS_FIRST = (1, 0)  # the batch and ragged axes of [j, B, C]


@implements(OP, route=FUNCTION, takes=RAGGED_AXES)
def multi_head_attention(
    func: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: torch.Tensor | None,
    in_proj_bias: torch.Tensor | None,
    bias_k: torch.Tensor | None,
    bias_v: torch.Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: torch.Tensor,
    out_proj_bias: torch.Tensor | None,
    training: bool = True,
    key_padding_mask: torch.Tensor | None = None,
    need_weights: bool = True,
    attn_mask: torch.Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: torch.Tensor | None = None,
    k_proj_weight: torch.Tensor | None = None,
    v_proj_weight: torch.Tensor | None = None,
    static_k: torch.Tensor | None = None,
    static_v: torch.Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    inputs: Sequence[torch.Tensor] = query, key, value
    _require_inputs(func, inputs, embed_dim_to_check, num_heads)
    if static_k is not None or static_v is not None:
        raise unsupported(
            func, "with static_k or static_v", "Project the query, and call F.scaled_dot_product_attention."
        )
    if (bias_k is None) != (bias_v is None):
        raise ValueError(f"{OP}: pass both bias_k and bias_v, or neither")
    if is_causal and attn_mask is None:
        raise ValueError(f"{OP}: is_causal is a hint about attn_mask, so it needs one, as it does on dense input")
    is_hinted, is_causal = is_causal, is_causal and key_padding_mask is None and not need_weights

    if isinstance(key, JaggedTensor) != isinstance(value, JaggedTensor):
        inputs = query, *_both_jagged(func, key, value)
    weights = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight
    q, k, v = _project(inputs, weights, in_proj_bias, num_heads)
    masks = _masks(None if is_causal else attn_mask, key_padding_mask, q, k)
    extra = (bias_k is not None) + add_zero_attn
    if extra and any(has_two_ragged_axes(mask) for mask in masks):
        raise unsupported(func, "with add_bias_kv or add_zero_attn, and a mask that has two ragged axes")
    if len(masks) == 2 and not (extra or need_weights) and _is_causal_mask(masks[0], q, k, is_hinted):
        is_causal, masks = True, masks[1:]

    with torch_private.torch_function_on():
        if extra:
            # Torch appends them. In front they are at one place in every row, which a dense mask needs.
            k, v = (_with_extra(x, bias, add_zero_attn, not masks) for x, bias in ((k, bias_k), (v, bias_v)))
            masks = [F.pad(mask, (extra, 0)) for mask in masks]
        dropout = dropout_p if training else 0.0
        if need_weights or len(masks) > 1:
            mixed, attention = _unfused(func, (q, k, v), masks, dropout, need_weights)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, masks[0] if masks else None, dropout, is_causal)
        if need_weights:
            dtype = widened_dtype("softmax", mixed.dtype, mixed.device)
            attention = (attention.mean(1) if average_attn_weights else attention).to(dtype)
            attention = attention.roll(-extra, -1) if extra and masks else attention
    return _project_out(mixed, out_proj_weight, out_proj_bias), attention if need_weights else None


def _require_inputs(func: Any, inputs: Sequence[torch.Tensor], width: int, heads: int) -> None:
    query = inputs[0]
    if not any(isinstance(x, JaggedTensor) for x in inputs):
        raise unsupported(func, "as a weight")
    for name, x in zip(NAMES, inputs, strict=True):
        if x.dim() != 3 or (isinstance(x, JaggedTensor) and x._layout.axes != _TOKENS_FIRST):
            raise ValueError(
                f"{OP}: {name} must be [B, j, C] with batch_first=True, and [j, B, C] without; transpose it, or "
                f"change batch_first. It arrived here, where the batch comes second, as {list(x.shape)}"
            )
        if x.size(1) != query.size(1):
            raise ValueError(f"{OP}: query has batch size {query.size(1)} but {name} {x.size(1)}; both need the same")
    if query.size(2) != width or width % heads:
        raise ValueError(f"{OP}: query has {query.size(2)} features, but needs embed_dim, {width}, in {heads} heads")


def _both_jagged(func: Any, key: Any, value: Any) -> list[torch.Tensor]:
    x = key if isinstance(key, JaggedTensor) else value
    tokens = Tokens(x._layout, x._values.size(0))
    return [y if y is x else wrap(token_values(func, y, tokens, False, 3), x._layout) for y in (key, value)]


def _project(inputs: Sequence[torch.Tensor], weights: Any, bias: torch.Tensor | None, heads: int) -> list[torch.Tensor]:
    """Query, key and value as `[B, H, j, D]`. Inputs that are one tensor share a matrix product."""
    query, key, value = inputs
    width, is_packed = query.size(2), isinstance(weights, torch.Tensor)
    if is_packed and query is key is value:
        return _heads(query, weights, bias, 3, heads)
    if not is_packed and (weights is None or any(weight is None for weight in weights)):
        raise ValueError(f"{OP}: pass in_proj_weight, or all three weights and use_separate_proj_weight=True")
    counts = [1, 2] if is_packed and key is value else [1, 1, 1]
    sizes = [count * width for count in counts]
    biases = [None] * len(counts) if bias is None else bias.split(sizes)
    parts = zip(inputs, weights.split(sizes) if is_packed else weights, biases, counts, strict=False)
    return [x for part in parts for x in _heads(*part, heads)]


def _heads(x: torch.Tensor, weight: torch.Tensor, bias: Any, count: int, heads: int) -> list[torch.Tensor]:
    if x.size(2) != weight.size(1):
        raise ValueError(f"{OP}: key or value has {x.size(2)} features, but its projection takes {weight.size(1)}")
    split = count, heads, weight.size(0) // (count * heads)
    if not isinstance(x, JaggedTensor):
        return list(F.linear(x, weight, bias).unflatten(2, split).permute(2, 1, 3, 0, 4).unbind())
    layout = x._layout.moved(*HEADS_FIRST)
    return [wrap_result(part, layout) for part in F.linear(unwrap(x), weight, bias).unflatten(1, split).unbind(1)]


def _project_out(mixed: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(mixed, JaggedTensor):
        return wrap_result(F.linear(unwrap(mixed).flatten(1), weight, bias), mixed._layout.moved(*_TOKENS_FIRST))
    return F.linear(mixed.permute(2, 0, 1, 3).flatten(2), weight, bias)


def _masks(attn_mask: Any, key_padding_mask: Any, q: torch.Tensor, k: torch.Tensor) -> list[torch.Tensor]:
    """Each as a bias `[B or 1, H or 1, queries or 1, keys]`. Their sum could have the padded size."""
    masks, (rows, heads, *_) = [], q.shape
    with torch_private.torch_function_on():
        if attn_mask is not None:
            is_jagged = isinstance(attn_mask, JaggedTensor)
            stacks = [[rows], [rows * heads]] if is_jagged else [[], [rows * heads]]
            _require_mask("attn_mask", attn_mask, stacks, (q, k), "[L, S], [B * num_heads, L, S] or jagged [B, j, k]")
            if is_jagged and attn_mask.size(0) == rows:
                masks.append(attn_mask.unsqueeze(1))
            elif is_jagged:
                grouped = attn_mask.unflatten(0, (rows, heads))
                with torch_private.no_torch_function():
                    masks.append(as_features(OP, grouped, [1]))
            else:
                masks.append(attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask.unflatten(0, (rows, heads)))
        if key_padding_mask is not None:
            _require_mask("key_padding_mask", key_padding_mask, [[rows]], (k,), "[B, S]")
            if isinstance(key_padding_mask, JaggedTensor) and isinstance(k, JaggedTensor):
                k._layout.require_same_rows(key_padding_mask._layout, f"{OP}, comparing key and key_padding_mask")
            masks.append(key_padding_mask[:, None, None])
        masks = [
            torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask, -math.inf) if mask.dtype is torch.bool else mask
            for mask in masks
        ]
    if len(masks) == 2 and masks[0].size(0) == rows and not any(isinstance(mask, JaggedTensor) for mask in masks):
        width = torch.sym_min(masks[0].size(3), masks[1].size(3))
        return [masks[0][..., :width] + masks[1][..., :width]]  # no larger than what the caller made
    return masks


def _require_mask(name: str, mask: Any, stacks: list[list[int]], sides: Sequence[torch.Tensor], form: str) -> None:
    """`stacks` are the sizes that may come before those of the sides, along which torch does not broadcast."""
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise ValueError(f"{OP}: {name} must be bool or floating point, not {mask.dtype}")
    first = mask.dim() - len(sides)
    ragged = mask._layout.axes[1:] if isinstance(mask, JaggedTensor) else ()
    fits = first >= 0 and list(mask.shape[:first]) in stacks
    for dim, x in enumerate(sides, first):
        if fits and dim not in ragged:
            fits = mask.size(dim) >= x.size(2) if isinstance(x, JaggedTensor) else mask.size(dim) == x.size(2)
    if not fits:
        raise ValueError(
            f"{OP}: {name} must be {form}, but it is {list(mask.shape)} for {sides[0].size(0)} rows of "
            f"{sides[0].size(1)} heads and length {' by '.join(str(x.size(2)) for x in sides)}; along a ragged axis "
            "it may be longer"
        )


def _is_causal_mask(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor, is_hinted: bool) -> bool:
    """Reads the device. Beside a padding mask torch ignores the hint, so a wrong one must not go unnoticed."""
    if isinstance(mask, JaggedTensor) or is_recorded(mask):
        return False
    corner = mask[:, :, : q.size(2), : k.size(2)]
    matches = (corner == torch.full_like(corner, -math.inf).triu_(1)).all()
    if offsets_cache.is_readable(mask):
        return bool(matches)
    if is_hinted:
        torch_private.assert_on_device(matches, f"{OP}: is_causal is set, but attn_mask is not the causal mask")
    return is_hinted


def _with_extra(x: torch.Tensor, bias: torch.Tensor | None, add_zeros: bool, at_the_end: bool) -> torch.Tensor:
    rows, heads, _, size = x.shape
    extras = [] if bias is None else [bias.view(1, heads, 1, size).to(x.dtype)]
    extras += [torch.zeros(1, heads, 1, size, dtype=x.dtype, device=x.device)] * add_zeros
    extra = torch.cat(extras, 2).expand(rows, -1, -1, -1)
    return torch.cat([x, extra] if at_the_end else [extra, x], 2)


def _unfused(
    func: Any, operands: Sequence[torch.Tensor], masks: Sequence[torch.Tensor], dropout: float, need_weights: bool
) -> Any:
    """Torch computes the weights that it returns in the operands' dtype, and others as its fused kernels do."""
    with torch_private.no_torch_function():
        operands, masks = autocast(*operands), autocast(*masks)
        require_operands(operands, masks)
        shapes = shapes_of(func, operands, masks, False)
        weighting = Weighting(operands[0].size(3) ** -0.5, None, dropout)
        return attend_unfused(func, shapes, operands, masks, weighting, widens=not need_weights)
