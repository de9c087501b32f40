"""Attention. The Triton kernels read nothing from the device; their twin reads the lengths, but not on meta tensors."""

import torch.nn.functional as F

from tests.cases._case import Case, each


def heads(x, count=1):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


sdpa = F.scaled_dot_product_attention
ATTENTION = "nn.MultiheadAttention(6, 1, batch_first=True)"

CASES = [
    *each("""
        F.scaled_dot_product_attention(heads(x), heads(z), heads(z), scale=0.3)
        aten.scaled_dot_product_attention(x, x, x * 2, is_causal=True); sdpa(c, x, x); sdpa(query=x, key=m, value=m)
    """),
    Case("sdpa(x, z, z, y[..., :1])", reads="lengths", pairs=True),
    Case("sdpa(x, z, z, (x @ z.mT).detach())", reads="lengths", pairs=True),
    Case("net(x, z, z, need_weights=False)[0]", net=ATTENTION, min_len=1),
    Case("net(x, x, x)", net=ATTENTION, min_len=1, reads="lengths", pairs=True),
    Case(
        "net.eval()(x, src_key_padding_mask=x[..., 0].detach() * 0)",
        net="nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 4, batch_first=True), 1)",
        min_len=1,
    ),
]
