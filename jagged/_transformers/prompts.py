"""Ragged prompts in the form that `generate` keeps its books in, which is padded on the left, and the way back."""

from collections.abc import Callable
from typing import Any

import torch

from jagged._api.constructors import from_dense, from_lengths
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

ROW_BY_ROW = "Or generate from each row alone: [model.generate(row[None], ...) for row in ids]."
_FOR_EACH_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "mm_token_type_ids")


def repeated(values: torch.Tensor, rows: int) -> torch.Tensor:
    """One entry for each prompt as one for each of its beams or samples."""
    return values if rows == len(values) else values.repeat_interleave(rows // len(values), 0)


class Prompts:
    """`lengths` and `pads` are on the host. `pads` counts the columns before each row's ids, of which there are none
    if only embeddings are given.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
        given = [x for x in (self.ids, embeds) if x is not None]
        if not all(isinstance(x, JaggedTensor) and x._layout.is_sequences and x._layout.axes == (0, 1) for x in given):
            raise ValueError("generate: input_ids must be jagged [B, j], and inputs_embeds jagged [B, j, C]")
        self.lengths = _lengths_of(given[0])
        if not len(self.lengths) or not self.lengths.all():
            raise ValueError("generate: it needs at least one prompt, and a token in each; start with the BOS token")
        self.width = int(self.lengths.max())
        self.pads = (self.width - self.lengths) * (self.ids is not None)
        self.ids_width = self.width * (self.ids is not None)
        self._like = from_lengths(given[0].values().new_ones(len(given[0].values()), dtype=torch.int64), self.lengths)
        self.names = {*_FOR_EACH_TOKEN}

    def padded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `generate` that have an entry for each token."""
        found = {}
        for name, x in arguments.items():
            is_like = isinstance(x, JaggedTensor) and x._layout.is_sequences and _lengths_of(x).equal(self.lengths)
            if x is None or not (is_like or name in (*_FOR_EACH_TOKEN, "attention_mask")):
                continue
            x = x if is_like else self._like.to(x.device, x.dtype) * x
            if name == "attention_mask" and not x.values().all():
                raise ValueError(
                    "generate: the attention_mask of ragged prompts must hide no token; "
                    "drop those with jagged.keep_where(ids, mask.bool())"
                )
            # A row's first id adds no token to those that the row has, so a repetition penalty sees no padding.
            found[name] = x.to_dense(x[:, 0, None] if name == "input_ids" else 0, self.width, padding_side="left")
        self.names |= found.keys() - {"attention_mask"}
        return found | {"attention_mask": self._like.to_dense(0, self.width, padding_side="left")}

    def lengths_in(self, ids: torch.Tensor) -> torch.Tensor:
        """Of the rows of padded ids, which may have grown."""
        return ids.size(1) - repeated(self.pads, len(ids))

    def rows_in(self, ids: torch.Tensor) -> JaggedTensor:
        return from_dense(ids, self.lengths_in(ids), padding_side="left")

    def unpadded(self, inputs: dict[str, Any], is_real: torch.Tensor, columns: slice = slice(None)) -> dict[str, Any]:
        """The model's inputs with the tokens that `is_real`, on the host, marks in these columns."""
        tokens = torch.arange(is_real.numel(), device="cpu").view_as(is_real)[:, columns][is_real[:, columns]]
        rows: dict[torch.device, JaggedTensor] = {}

        def unpad(x: torch.Tensor) -> torch.Tensor:
            if x.shape[:2] != is_real.shape:
                raise NotImplementedError(
                    f"generate: the model prepared an input of shape {list(x.shape)} for {list(is_real.shape)} tokens, "
                    f"which cannot be cut into rows. Pad the prompts on the left. {ROW_BY_ROW}"
                )
            if x.device not in rows:
                rows[x.device] = from_lengths(tokens.to(x.device), is_real[:, columns].sum(1))
            return rows[x.device].with_values(x.flatten(0, 1)[rows[x.device].values()])

        return self.for_each_token(inputs, unpad)

    def for_each_token(self, inputs: dict[str, Any], change: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
        """The model's inputs, with those changed that have an entry for each token. They come as `[B, S, ...]`."""
        changed = {}
        for name in self.names:
            if (x := inputs.get(name)) is not None:
                has_several = name == "position_ids" and x.dim() == 3  # as for time, height and width
                changed[name] = change(x.movedim(0, -1)).movedim(-1, 0) if has_several else change(x)
        return inputs | changed


def _lengths_of(x: JaggedTensor) -> torch.Tensor:
    return offsets_cache.host_copy(x._offsets).diff()
