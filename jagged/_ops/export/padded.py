"""Decompositions of attention and of products for each row. Core ATen has only dense products, so these pad.

They pad to the longest row of each batch, and not to the bound.
"""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F

from jagged._base import dynamo_private
from jagged._ops.export.copies import from_dense, locate, of_row, quotient, to_dense
from jagged_kernels import reference
from jagged_kernels.common.operands import Pairs, Product, Scoring, Weighting


class _Padded:
    """A ragged axis, padded to at least one column, so that every reduction along it is defined."""

    def __init__(self, offsets: torch.Tensor, total: int, max_len: int) -> None:
        self.offsets, self.total, self.lengths = offsets, total, offsets.diff().long()
        self.width = dynamo_private.read_size(F.pad(self.lengths, (0, 1)).amax(0).clamp(max=max_len).clamp(min=1))
        dynamo_private.assume(self.width >= 1)
        self.positions = torch.arange(self.width, device=offsets.device)

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        """From `[total, H, D]` to `[B, H, width, D]`."""
        return to_dense(values, self.offsets, self.width, "right", 0).transpose(1, 2)

    def unpad(self, dense: torch.Tensor) -> torch.Tensor:
        return from_dense(dense.transpose(1, 2), self.offsets, self.total, "right")


def _pad_matrix(data: torch.Tensor, lines: _Padded | None, columns: _Padded | None, pairs: Pairs | None) -> Any:
    """An operand of a product as `[B, G, lines, columns]`."""
    if lines is None or columns is None:
        return lines.pad(data) if lines else columns.pad(data).mT if columns else data
    assert pairs is not None
    line, column = lines.positions[:, None], columns.positions
    height, width = lines.lengths[:, None, None], columns.lengths[:, None, None]
    place = column * height + line if pairs.transposed else line * width + column
    exists = (line < height) & (column < width)
    groups = F.pad(data.t(), (1, 0)).index_select(1, ((pairs.offsets[:-1, None, None] + place + 1) * exists).flatten())
    return groups.unflatten(1, exists.shape).transpose(0, 1)


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    index: torch.Tensor | None,
    offsets: list[torch.Tensor],
    sizes: list[int],
    form: str,
) -> torch.Tensor:
    parts = Product.restored(offsets, sizes, form, _Padded)
    m, k, n = cast("list[_Padded | None]", parts[:3])
    b = b if index is None else b.index_select(0, index)
    dense = _pad_matrix(a, m, k, parts.a_pairs) @ _pad_matrix(b, k, n, parts.b_pairs)
    if m is None or n is None:
        return m.unpad(dense) if m else n.unpad(dense.mT) if n else dense
    assert parts.out_pairs is not None
    row, within = locate(parts.out_pairs.offsets, parts.out_pairs.count)
    width = of_row(n.lengths, row).clamp(min=1)
    line, column = quotient(within, width), within % width
    place = (row * m.width + line) * n.width + column
    return dense.transpose(0, 1).flatten(1).index_select(1, place).t()


def _bias(bias: torch.Tensor, tokens: str | None, queries: _Padded, keys: _Padded) -> torch.Tensor:
    """The entries that the padded scores meet."""
    for dim, name, side in ((2, "queries", queries), (3, "keys", keys)):
        if tokens != name:
            bias = bias.index_select(dim, side.positions.clamp(max=bias.size(dim) - 1))  # a size of 1 broadcasts
    if tokens == "queries":
        return queries.pad(bias[0].transpose(0, 1))
    return keys.pad(bias[0].permute(2, 0, 1)).mT if tokens == "keys" else bias


def attention_state(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return attention(q, k, v, *rest[5:], scoring=Scoring(*rest[:5]))


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *setup: Any, scoring: Scoring | None = None) -> Any:
    """The statistics that serve only the backward pass are left at 0."""
    offsets, key_offsets, bias, _, targets, max_queries, max_keys = setup[:7]
    weighting, wide, (total, heads, _) = Weighting(*setup[7:]), torch.promote_types(q.dtype, torch.float32), q.shape
    queries, keys = _Padded(offsets, total, max_queries), _Padded(key_offsets, k.size(0), max_keys)
    k, v = (x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    scores = queries.pad(q.to(wide) * weighting.scale) @ keys.pad(k.to(wide)).mT
    query, key, lengths = queries.positions[:, None], keys.positions, keys.lengths[:, None, None, None]
    statistics = scores.new_zeros(2, heads, total)
    if weighting.silu_scale is not None:
        seen = reference.formulas.hstu_mask(weighting, query, key, lengths, targets)
        weights = F.silu(scores.masked_fill(~seen, 0)) * weighting.silu_scale
    else:
        seen = key < lengths
        surplus = 0 if weighting.causal == "start" else lengths - queries.lengths[:, None, None, None]
        if weighting.causal:
            seen = seen & (key <= query + surplus)
        if scoring is not None:
            scores = (scores / scoring.softcap).tanh() * scoring.softcap if scoring.softcap else scores
            scores = reference.formulas.by_distance(scores, key - query - surplus, scoring)
        if bias is not None:
            bias = _bias(bias, weighting.bias_tokens, queries, keys)
            seen, scores = (seen & bias, scores) if bias.dtype is torch.bool else (seen, scores + bias.to(wide))
        scores = scores.masked_fill(~seen, -math.inf)
        if scoring is None:
            sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
            weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        else:
            weights, lse = reference.formulas.softmax_with_sinks(scores, scoring.sinks)
            statistics = torch.cat([statistics, queries.unpad(lse[..., None]).reshape(1, heads, total)])
    if weighting.dropout:
        weights = F.dropout(weights, weighting.dropout)
    return queries.unpad(weights @ keys.pad(v.to(wide))).to(q.dtype), statistics
