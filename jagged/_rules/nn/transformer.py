"""The fast paths of the Transformer classes, in eval mode without gradients.

Torch does not take them for a tensor that has a `__torch_function__`, but its compiler overlooks that. So they are
spelled here in the operators of the usual path.
"""

from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._rules.registry import ANY, FUNCTION, implements

_PADDING_MASK = 1  # the `mask_type` of a mask `[B, S]`; any other is `[L, S]` or `[B, H, L, S]`


@implements("_nested_tensor_from_mask_left_aligned", route=FUNCTION, takes=ANY)
def declines_nesting(func: Any, src: torch.Tensor, mask: torch.Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it looks at the type of its input."""
    return False


@implements("_native_multi_head_attention", route=FUNCTION, takes=ANY)
def native_attention(
    func: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    proj_weight: torch.Tensor,
    proj_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    with torch_private.torch_function_on():
        first = query.transpose(0, 1)
        second, third = (first if x is query else x.transpose(0, 1) for x in (key, value))
        padding, mask = (mask, None) if mask_type == _PADDING_MASK else (None, mask)
        out, weights = F.multi_head_attention_forward(
            *(first, second, third, embed_dim, num_head, qkv_weight, qkv_bias),
            bias_k=None,
            bias_v=None,
            add_zero_attn=False,
            dropout_p=0.0,
            out_proj_weight=proj_weight,
            out_proj_bias=proj_bias,
            key_padding_mask=padding,
            need_weights=need_weights,
            attn_mask=mask.flatten(0, 1) if mask is not None and mask.dim() == 4 else mask,
            average_attn_weights=average_attn_weights,
        )
        return out.transpose(0, 1), weights


@implements("_transformer_encoder_layer_fwd", route=FUNCTION, takes=ANY)
def encoder_layer(
    func: Any,
    src: torch.Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    proj_weight: torch.Tensor,
    proj_bias: torch.Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: torch.Tensor,
    norm_bias_1: torch.Tensor,
    norm_weight_2: torch.Tensor,
    norm_bias_2: torch.Tensor,
    ffn_weight_1: torch.Tensor,
    ffn_bias_1: torch.Tensor,
    ffn_weight_2: torch.Tensor,
    ffn_bias_2: torch.Tensor,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> torch.Tensor:
    def attend(x: torch.Tensor) -> torch.Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return torch_private.native_attention(x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    with torch_private.torch_function_on():
        for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
            out = block(F.layer_norm(x, (embed_dim,), weight, bias, eps) if norm_first else x)
            x = (x + out).to(out.dtype)  # torch adds in place, which shows under autocast
            x = x if norm_first else F.layer_norm(x, (embed_dim,), weight, bias, eps)
    return x
