"""Attention. The Triton kernels read nothing from the device; their twin reads the lengths, but not on meta tensors."""

import torch.nn.functional as F

from tests.cases._case import each


def heads(x, count=1):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


sdpa = F.scaled_dot_product_attention

CASES = [
    *each("""
        F.scaled_dot_product_attention(heads(x), heads(z), heads(z), scale=0.3)
        aten.scaled_dot_product_attention(x, x, x * 2, is_causal=True); sdpa(c, x, x); sdpa(query=x, key=m, value=m)
    """),
]
