"""Attention written out, for what the fused kernel lacks. It holds a weight for each real pair of query and key."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._ops import padding
from jagged._ops.library import wide_dtype
from jagged._rules.generic.dtypes import autocast_off
from jagged._rules.nn.attention_shapes import Shapes, Tokens, padded_shape, token_values
from jagged._tensor.tensor import JaggedTensor, build, wrap
from jagged_kernels.common.operands import Weighting


def attend_unfused(
    func: Any,
    shapes: Shapes,
    operands: Sequence[torch.Tensor],
    masks: Sequence[torch.Tensor],
    weighting: Weighting,
    widens: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result in the operands' dtype, and the weights: in float32 or wider if it `widens`."""
    sides, dtype = (shapes.queries, shapes.keys, shapes.keys), operands[0].dtype
    on_rows = [_on_rows(func, x, side, shapes) for x, side in zip(operands, sides, strict=True)]
    with torch_private.torch_function_on(), autocast_off(operands[0].device):
        query, key, value = (_with_all_heads(x.to(wide_dtype(dtype)) if widens else x, shapes) for x in on_rows)
        scores = (query * weighting.scale) @ key.transpose(-2, -1)
        if weighting.causal is not None:
            masks = [*masks, _causal_mask(shapes, query, key, weighting.causal)]
        for mask in (_cut_to(scores, mask) for mask in masks):
            scores = (
                torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else (scores + mask).to(scores.dtype)
            )
        weights = torch_private.safe_softmax(scores, -1) if masks else scores.softmax(-1)
        if weighting.dropout:
            weights = F.dropout(weights, weighting.dropout)
        return (weights @ value).to(dtype), weights


def _on_rows(func: Any, x: torch.Tensor, side: Tokens | None, shapes: Shapes) -> torch.Tensor:
    """An operand with every axis, and jagged if its side is."""
    if side is None:
        return x.view(padded_shape(x.shape, shapes.rank))
    if isinstance(x, JaggedTensor) and x._layout is side.layout:
        return x
    return wrap(token_values(func, x, side, False, shapes.rank), side.layout)


def _with_all_heads(x: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    """Repeat grouped heads. Others broadcast."""
    own, heads = x.size(-3), shapes.leading[-1]
    return x if own == 1 or own == heads else x.repeat_interleave(heads // own, -3)


def _cut_to(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A mask with one ragged axis may exceed the bound along the other, as a dense one may."""
    if not isinstance(mask, JaggedTensor):
        return mask[(None,) * (scores.dim() - mask.dim())]
    if not mask._layout.is_sequences:
        return mask
    dim = -2 if mask._layout.axes[1] == mask.dim() - 1 else -1
    return mask.narrow(dim, 0, scores.size(dim)) if mask.size(dim) > scores.size(dim) else mask


def _causal_mask(shapes: Shapes, query: torch.Tensor, key: torch.Tensor, causal: str) -> torch.Tensor:
    query_places, key_places = (
        _places(x, side, shapes.rank, causal == "end") for x, side in ((query, shapes.queries), (key, shapes.keys))
    )
    return key_places.mT <= query_places


def _places(x: torch.Tensor, side: Tokens | None, rank: int, from_the_end: bool) -> torch.Tensor:
    """Each token's position, counted from the start or the end of its row, along the last axis but one."""
    places = torch.arange(x.size(-2), device=x.device)
    if side is None:
        return (places - x.size(-2) if from_the_end else places)[:, None]
    layout, total = side
    placement, table = ("left", places - x.size(-2)) if from_the_end else ("right", places)
    values = padding.from_dense(table.expand(layout.rows, -1), layout.offsets, total, placement)
    return build(values.view(total, *[1] * (rank - 2)), layout)
