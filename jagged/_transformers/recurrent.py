"""The prefill of a model with a recurrent state: a dense call for each distinct length, and one cache made of theirs.

Such layers loop over time or over chunks, often in kernels of their own, and their last state is each row's only if
all rows end together.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._api.constructors import from_lengths
from jagged._base import torch_private
from jagged._transformers import caches
from jagged._transformers.prompts import ROW_BY_ROW

_JOINED = re.compile(r"(LinearAttention(And(Full|SlidingWindow)Attention)?|Dynamic(SlidingWindow)?|Dummy)Layer")


def prefill(model: torch.nn.Module, run: Callable[[torch.Tensor, Any], Any], lengths: torch.Tensor, cache: Any) -> Any:
    """Fill the empty `cache`. `run` gives the model's output for these rows and a cache of their own."""
    if unknown := [name for layer in cache.layers if not _JOINED.fullmatch(name := type(layer).__name__)]:
        raise _refusal(f"the cache has a {unknown[0]}, whose rows cannot be joined")
    groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    parts = [copy.deepcopy(cache) for _ in groups]
    before = _attributes(model)
    outputs = [run(rows, part) for rows, part in zip(groups, parts, strict=True)]
    if len(groups) > 1 and _attributes(model).keys() != before.keys():
        raise _refusal("the model keeps a state in its modules, and not in the cache")
    places = [(group, place) for group, rows in enumerate(groups) for place in range(len(rows))]
    places = [places[row] for row in torch.cat(groups).argsort().tolist()]

    def joined(name: Any, found: Sequence[Any]) -> Any:
        first = found[0]
        if isinstance(first, dict):
            return {key: joined(name, [each[key] for each in found]) for key in first}
        if not torch.is_tensor(first):
            return _shared(name, found)
        if first.dim() == 0:  # a count of tokens, or a setting
            return first if name.startswith("_") else torch.stack([found[group] for group, _ in places])
        rows = [found[group][place] for group, place in places]
        if name not in ("keys", "values"):
            return torch.stack(rows)
        tokens = torch.cat([row.transpose(0, 1) for row in rows])
        return from_lengths(tokens, [row.size(1) for row in rows]).transpose(1, 2)

    for layer, *own in zip(cache.layers, *(part.layers for part in parts), strict=True):
        for name in vars(own[0]).keys() - {"cumulative_length"}:
            setattr(layer, name, joined(name, [vars(each).pop(name) for each in own]))
        if getattr(own[0], "cumulative_length", 0):
            caches.count_rows(layer, caches.size_of_rows(lengths, 0, layer.keys.device))
    for name in vars(parts[0]).keys() - {"layers"}:
        setattr(cache, name, _shared(name, [getattr(part, name) for part in parts]))
    kept = {name: cache for name, x in outputs[0].items() if x is parts[0]}
    return type(outputs[0])(logits=joined("logits", [each.logits[:, -1:] for each in outputs]), **kept)


def _shared(name: str, found: Sequence[Any]) -> Any:
    if any(map(torch.is_tensor, torch_private.tree_leaves(found))) or any(each != found[0] for each in found):
        raise _refusal(f"the form of the cache's {name} goes by the length of a prompt")
    return found[0]


def _attributes(model: torch.nn.Module) -> dict[int, torch.Tensor]:
    """The tensors that its modules hold, apart from parameters and buffers."""
    return {id(x): x for module in model.modules() for x in vars(module).values() if torch.is_tensor(x)}


def _refusal(cause: str) -> NotImplementedError:
    return NotImplementedError(f"generate cannot serve ragged prompts, as {cause}. Pad them on the left. {ROW_BY_ROW}")
