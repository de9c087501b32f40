"""The masks that transformers makes of an `attention_mask`, beside jagged tokens or a jagged cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from jagged._base import dynamo_private
from jagged._structure import offsets_cache
from jagged._tensor.sizes import RaggedSize
from jagged._tensor.tensor import JaggedTensor

_HIDES_TOKENS = (
    "attention_mask is dense, but the tokens or the cache are jagged and hold no padding, so its zeros would hide the "
    "wrong tokens; leave the mask out, or pass a jagged one"
)


def sdpa(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """One query sees all the keys that a sliding cache has kept. The original makes a mask once the window is full."""
    keys, config, options = options.get("kv_length"), options.get("config"), _checked(options)
    if type(keys) is RaggedSize and options.get("allow_is_causal_skip") and options.get("attention_mask") is None:
        is_window = options.get("local_size") == keys == getattr(config, "sliding_window", None)
        if is_window and options["q_length"] == 1 and getattr(config, "attention_chunk_size", None) is None:
            return None
    return original(*args, **options)


def eager(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return original(*args, **_checked(options))


def recurrent(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The original takes each row's last entries, but in a dense mask a row has the first."""
    mask: Any = options.get("attention_mask")
    tokens = options.get("inputs_embeds")
    if type(tokens) is not JaggedTensor or not _is_dense(mask) or mask.all():
        return original(*args, **options)
    if not _is_for_padding(mask, tokens.lengths().cpu()):
        raise ValueError(_HIDES_TOKENS)
    return None


def call(_: Any, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A model's call. Older models build their own masks, so a padded batch's is replaced before they can read it."""
    for x in (*args, *kwargs.values()):
        if type(x) is JaggedTensor and not torch.compiler.is_compiling():
            names = [*inspect.signature(model.forward).parameters][: len(args)] if args else []
            given = on_rows(dict(zip(names, args, strict=False)) | kwargs)
            args, kwargs = (*map(given.pop, names), *args[len(names) :]), given
            break
    return torch.nn.Module.__call__(model, *args, **kwargs)  # looked up now, since tracers replace it


dynamo_private.run_eagerly(call, recursive=False)  # so that each model's own frame is the one that is compiled


def on_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments, with ones in the place of a dense mask that only marks the padding which is gone."""
    for side in "", "decoder_":
        mask, ids = arguments.get(f"{side}attention_mask"), arguments.get(f"{side}input_ids")
        tokens: Any = arguments.get(f"{side}inputs_embeds") if ids is None else ids
        is_beside_rows = _is_dense(mask) and type(tokens) is JaggedTensor and tokens._layout.is_sequences
        if is_beside_rows and _is_for_padding(mask, tokens.lengths().cpu()):
            arguments = arguments | {f"{side}attention_mask": torch.ones_like(tokens.positions())}
    return arguments


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Drop a mask that hides no token, in which transformers would look up each key."""
    mask: Any = options.get("attention_mask")
    if type(mask) is JaggedTensor and offsets_cache.is_readable(mask._offsets) and mask._values.all():
        return options | {"attention_mask": None}
    # Without a cache, transformers counts the keys by the mask. They may then be an encoder's, so the mask stays.
    has_ragged_keys = type(options.get("kv_length")) is RaggedSize
    length = options.get("kv_length" if has_ragged_keys else "q_length")
    if type(length) is not RaggedSize or not _is_dense(mask):
        return options
    seen = length + options.get("kv_offset", 0)
    if type(seen) is not RaggedSize or not _is_for_padding(mask, seen.formula.on_host()):
        return options
    if (mask[:, 1:] > mask[:, :-1]).any():  # the padding is not all on the right
        raise ValueError(_HIDES_TOKENS)
    return options | {"attention_mask": None} if has_ragged_keys else options


def _is_dense(mask: Any) -> bool:
    return type(mask) is torch.Tensor and mask.dim() == 2 and offsets_cache.is_readable(mask)


def _is_for_padding(mask: Any, lengths: torch.Tensor) -> bool:
    """Whether it has as many ones as each row has tokens."""
    return bool(mask.count_nonzero(1).cpu().equal(lengths))
