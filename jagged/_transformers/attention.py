"""A shorter way through transformers' `"sdpa"` attention for a step of decoding, where the host sets the pace."""

from collections.abc import Callable
from typing import Any

import torch

from jagged._tensor.tensor import JaggedTensor

# With one query and no mask, only the first of these has an effect. Any other option must be off.
_KNOWN = frozenset("scaling is_causal sliding_window position_ids cache_position use_cache return_dict".split())


def attend(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The original reads the cache's size several times, and enters the mode for each."""
    if len(args) != 5 or type(args[2]) is not JaggedTensor:
        return original(*args, **options)
    _, query, key, value, mask = args
    is_plain = all(name in _KNOWN or not (torch.is_tensor(x) or x) for name, x in options.items())
    if not (is_plain and mask is None and type(query) is torch.Tensor and query.size(2) == 1):
        return original(*args, **options)
    scale = options.get("scaling")
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True)
    return output.transpose(1, 2), None
