"""Attention. The kernels read nothing from the device; their reference reads the lengths, but not on meta tensors."""

import torch
import torch.nn.functional as F

from tests.rules.cases._case import Case, each


def heads(x, count=1):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def fast_path(layer, x):
    """What an encoder layer calls under torch.compile, in eval mode and without gradients."""
    attention = layer.self_attn.parameters()
    rest = [p for name in ("norm1", "norm2", "linear1", "linear2") for p in getattr(layer, name).parameters()]
    return torch._transformer_encoder_layer_fwd(x, 6, 2, *attention, False, False, 1e-5, *rest)


sdpa = F.scaled_dot_product_attention
ATTENTION = "nn.MultiheadAttention(6, 1, batch_first=True)"
LAYER = "nn.TransformerEncoderLayer(6, 2, 4, 0.0, batch_first=True)"

CASES = [
    *each("""
        F.scaled_dot_product_attention(heads(x), heads(z), heads(z), scale=0.3)
        aten.scaled_dot_product_attention(x, x, x * 2, is_causal=True); sdpa(c, x, x); sdpa(query=x, key=m, value=m)
    """),
    Case("sdpa(x, z, z, y[..., :1])", reads="lengths", pairs=True),
    Case("sdpa(x, z, z, (x @ z.mT).detach())", reads="lengths", pairs=True),
    Case("net(x, z, z, need_weights=False)[0]", net=ATTENTION, min_len=1),
    Case("net(x, x, x)", net=ATTENTION, min_len=1, reads="lengths", pairs=True),
    Case("fast_path(net, x)", "[net(row) for row in x]", net=LAYER, min_len=1),
    Case(
        "net.eval()(x, src_key_padding_mask=x[..., 0].detach() * 0)",
        net=f"nn.TransformerEncoder({LAYER}, 1)",
        min_len=1,
    ),
]
