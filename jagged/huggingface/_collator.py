"""Batches for transformers' Trainer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jagged._api.constructors import from_dense
from jagged._data.collate import collate
from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._examples import IGNORE_INDEX

_MASK = "attention_mask"


@dataclasses.dataclass
class DataCollator:
    """Joins tokenized samples into a jagged batch, as a Trainer's `data_collator`.

    Every sequence becomes jagged, apart from labels that are floats and equally many in each row, which may be for a
    whole row. A column `label` or `label_ids` is renamed to `labels`, as by transformers' collators.

    Given another `collator`, such as one that masks tokens, it drops the padding from that one's batch.

    >>> batch = DataCollator()([{"input_ids": [4, 8], "label": 1}, {"input_ids": [15], "label": 0}])
    >>> batch["input_ids"].tolist(), batch["labels"]
    ([[4, 8], [15]], tensor([1, 0]))
    """

    collator: Callable[[Any], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not (self.collator is None or callable(self.collator)) or hasattr(self.collator, "pad_token_type_id"):
            raise TypeError(
                f"DataCollator takes another collator or nothing, not a {type(self.collator).__name__}; it does not "
                "pad, so it needs no tokenizer"
            )

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if self.collator is not None:
            return without_padding(self.collator(samples))
        batch = dict(collate([{k: v for k, v in sample.items() if v is not None} for sample in samples], ragged=True))
        name = next((name for name in ("label", "label_ids", "labels") if name in batch), None)
        if name is None:
            return batch
        labels = batch.pop(name)
        if isinstance(labels, JaggedTensor) and labels.is_floating_point():
            labels = collate([{name: sample[name]} for sample in samples])[name]
        return {**batch, "labels": labels}


def without_padding(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Each `<prefix>attention_mask` marks the real tokens of the fields of its shape whose names start alike."""
    result, shapes = dict(batch), {name: x.shape for name, x in batch.items() if type(x) is torch.Tensor}
    prefixes = [name.removesuffix(_MASK) for name, shape in shapes.items() if name.endswith(_MASK) and len(shape) == 2]
    for prefix in prefixes:
        mask = batch[prefix + _MASK].bool()
        kept = from_dense(torch.arange(mask.numel(), device=mask.device).view_as(mask), mask=mask)
        for name, shape in shapes.items():
            owner = max((other for other in prefixes if name.startswith(other)), key=len, default=None)
            if owner == prefix and shape[:2] == mask.shape and _goes_with(name, prefix, mask, batch):
                result[name] = kept.with_values(batch[name].flatten(0, 1)[kept.values()])
    return result


def _goes_with(name: str, prefix: str, mask: torch.Tensor, batch: Mapping[str, Any]) -> bool:
    """A decoder's tokens, labels for each row, or images can start with the shape of the mask by chance."""
    x, field = batch[name], name.removeprefix(prefix)
    has_decoder = any(other.startswith("decoder_") for other in batch)
    if field.startswith("decoder_") or (field == "labels" and (has_decoder or x.is_floating_point())):
        return False
    if field == "inputs_embeds" or (x.dim() == 2 and (field != "labels" or (x[~mask] == IGNORE_INDEX).all())):
        return True
    if (mask[:, 1:] & ~mask[:, :-1]).any():  # left dense, it would give each row its first entries
        fix = f"Set it to {IGNORE_INDEX} there" if field == "labels" else "Leave it out"
        raise ValueError(
            f"cannot tell whether {name} {list(x.shape)} has an entry for each token, and so is padded where "
            f"{prefix}{_MASK} is 0. {fix}, or pad on the right"
        )
    return False
