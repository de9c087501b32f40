"""The prefill of a model with a recurrent state: a dense call for each distinct length, and one cache made of theirs.

Such layers loop over time or over chunks, often in kernels of their own, and their last state is each row's only if
all rows end together.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._api.constructors import from_lengths
from jagged._base import torch_private
from jagged._transformers import caches
from jagged._transformers.prompts import ROW_BY_ROW


def prefill(run: Callable[[torch.Tensor, Any], Any], lengths: torch.Tensor, cache: Any) -> Any:
    """Fill the empty `cache`. `run` gives the model's output for these rows and a cache of their own."""
    groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    parts = [copy.deepcopy(cache) for _ in groups]
    outputs = [run(rows, part) for rows, part in zip(groups, parts, strict=True)]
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
        raise NotImplementedError(
            f"generate: the cache's {name} differs with the length of a prompt, and has no batch axis. "
            f"Pad the prompts on the left. {ROW_BY_ROW}"
        )
    return found[0]
