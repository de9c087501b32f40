"""Shorter ways through transformers' `"sdpa"` attention, above all for decoding, where the host sets the pace."""

from collections.abc import Callable
from typing import Any

import torch

from jagged._structure import offsets_cache
from jagged._tensor.sizes import RaggedSize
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


def mask(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A tokenizer's mask of ones hides nothing, and one query sees all the keys that a sliding cache has kept. The
    original looks each key up in the first, and makes a mask once the window is full.
    """
    given = options.get("attention_mask")
    if type(given) is JaggedTensor and offsets_cache.is_readable(given._offsets) and given._values.all():
        options["attention_mask"] = None
    keys, config = options.get("kv_length"), options.get("config")
    if type(keys) is RaggedSize and options.get("allow_is_causal_skip") and options.get("attention_mask") is None:
        is_window = options.get("local_size") == keys == getattr(config, "sliding_window", None)
        if is_window and options["q_length"] == 1 and getattr(config, "attention_chunk_size", None) is None:
            return None
    return original(*args, **options)
