"""`flex_attention`. Its `score_mod` and `mask_mod` see the row as the batch index, and positions within the row.

By the time its operator gets here, Dynamo has traced both functions, and the tensors that they close over are their
last arguments; only a frame that Dynamo has given up passes them untraced.

As in torch, a compiled graph gets a fused kernel, and an eager call writes the scores out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from jagged._base import dynamo_private, torch_private
from jagged._ops.indices import inverse_offsets, uniform_offsets
from jagged._ops.library import wide_dtype
from jagged._rules.generic.dtypes import autocast_off
from jagged._rules.nn.attention import HEADS_FIRST
from jagged._rules.registry import FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import sequences
from jagged._tensor import watch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tables import PerRow
from jagged._tensor.tensor import JaggedTensor, build, wrap

_OP = "flex_attention"
_BLOCK, _NO_MASK = 128, 1 << 30  # torch's usual block size, and the one that stands for no block mask
_PARTIAL, _FULL = 1, 2

Mod = Callable[..., torch.Tensor]


@implements(_OP, route=FUNCTION)
def flex_attention(
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Mod,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """The result, then each query's log-sum-exp and highest score, both in base 2."""
    if any(isinstance(x, JaggedTensor) for x in (*score_buffers, *mask_buffers)):
        raise unsupported(func, "that score_mod or mask_mod indexes", "Index its to_dense() there instead")
    if any(isinstance(x, JaggedTensor) and x._layout.axes != HEADS_FIRST for x in (query, key, value)):
        raise ValueError(f"{_OP}: jagged operands must be [B, H, j, D]; transpose axes 1 and 2 of [B, j, H, D]")
    if isinstance(key, JaggedTensor) != isinstance(value, JaggedTensor):
        raise ValueError(f"{_OP}: key and value must both be jagged, or both dense")
    heads = [x.size(1) for x in (query, key, value)]
    if any(count == 0 or heads[0] % count for count in heads[1:]):
        raise ValueError(f"{_OP}: query, key and value have {heads} heads; the last two must divide the first")
    like = query if isinstance(query, JaggedTensor) else key
    q, k, v = (_as_rows(x, like) for x in (query, key, value))
    k._layout.require_same_rows(v._layout, f"{_OP}, comparing key and value")
    if not (q._values.numel() and k._values.numel()):
        results = _without_scores(q, v)
    elif torch_private.is_traced(q._values):
        results = _in_blocks(func, (q, k, v), score_mod, block_mask, scale, kernel_options, score_buffers, mask_buffers)
    else:
        results = _written_out(q, k, v, _bound(score_mod, score_buffers), _bound(block_mask[-1], mask_buffers), scale)
    if query is q:
        return tuple(wrap(x, q._layout) for x in results)
    return tuple(x.unflatten(0, (q._layout.rows, query.size(2))).transpose(1, 2) for x in results)


def _as_rows(x: Any, like: JaggedTensor) -> JaggedTensor:
    rows = like._layout.rows
    if x.size(0) != rows and (isinstance(x, JaggedTensor) or x.size(0) != 1):
        raise ValueError(f"{_OP}: one operand has {rows} rows, and another {x.size(0)}; both need the same")
    if isinstance(x, JaggedTensor):
        return x
    layout = sequences(uniform_offsets(like._offsets, rows, x.size(2)), rows, x.size(2), HEADS_FIRST)
    return wrap(x.expand(rows, -1, -1, -1).transpose(1, 2).flatten(0, 1), layout)


def _bound(mod: Mod, buffers: Sequence[Any]) -> Mod:
    return lambda *indices: mod(*indices, *buffers)


def _without_scores(q: JaggedTensor, v: JaggedTensor) -> tuple[torch.Tensor, ...]:
    out = unwrap(q)[..., :0] @ unwrap(v).new_zeros(0, v.size(3))
    return out, *(out.new_full(out.shape[:2], -math.inf, dtype=wide_dtype(out.dtype)) for _ in range(2))


def _places(x: JaggedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The row of each token, and its position there."""
    offsets, total = x._offsets, x._values.size(0)
    row = inverse_offsets(offsets, total).clamp(max=x._layout.rows - 1)
    return row, (torch.arange(total, device=offsets.device) - offsets[row]).int()


def _written_out(
    q: JaggedTensor, k: JaggedTensor, v: JaggedTensor, score_mod: Mod, mask_mod: Mod, scale: float
) -> tuple[torch.Tensor, ...]:
    """With a score for each real pair of query and key."""

    def modify(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        with watch.restored():  # an untraced function may close over a ragged size
            is_seen, modified = mask_mod(*indices), score_mod(score, *indices)
        if isinstance(is_seen, PerRow) or isinstance(modified, PerRow):
            raise NotImplementedError(
                f"{_OP}: score_mod or mask_mod uses the size of a ragged axis, which differs from row to row; "
                "take lengths = x.lengths() outside it, and lengths[row] within"
            )
        return torch.where(is_seen, modified, -math.inf).to(score.dtype)

    (row, position), heads, dtype = _places(q), q.size(1), q.dtype
    row, position = (build(x[:, None, None], q._layout) for x in (row, position))
    key_position = build(_places(k)[1][:, None, None], k._layout)
    with torch_private.torch_function_on(), autocast_off(q.device):
        key, value = (x.to(wide_dtype(dtype)).repeat_interleave(heads // x.size(1), 1) for x in (k, v))
        scores: Any = q.to(wide_dtype(dtype)) @ key.mT * scale
        b, a, c = (x.values()[:, 0] for x in torch.broadcast_tensors(row, position, key_position.mT))
        head = torch.arange(heads, dtype=torch.int32, device=q.device)
        with torch_private.scalar_indexing():
            each_pair = torch.vmap(torch.vmap(modify, (0, None, 0, None, None)), (0, 0, None, 0, 0))
            modified = each_pair(scores.values(), b, head, a, c)
        scores = scores.with_values(modified)
        is_blind = ~(scores != -math.inf).any(-1, keepdim=True)
        finite = scores.masked_fill(is_blind, 0)
        out = (finite.softmax(-1).masked_fill(is_blind, 0) @ value).to(dtype)
        statistics = (
            x.masked_fill(is_blind, -math.inf)[..., 0] / math.log(2)
            for x in (finite.logsumexp(-1, keepdim=True), finite.detach().amax(-1, keepdim=True))
        )
        return tuple(x.values() for x in (out, *statistics))


class _Blocks(NamedTuple):
    """One side's tokens with each row starting a new block. In a shared one, a weight of 0 would not stop a NaN."""

    first: torch.Tensor  # [B]: each row's first block
    lengths: torch.Tensor  # [B]
    row: torch.Tensor  # [blocks], and
    rank: torch.Tensor  # which of that row's it is
    slot: torch.Tensor  # [total]: where each token goes
    length: torch.Tensor  # [blocks]: of the row
    size: int
    most: int  # blocks in a row

    @classmethod
    def of(cls, x: JaggedTensor, size: int) -> "_Blocks":
        rows, lengths, most = x._layout.rows, x._offsets.diff(), (x._layout.max_len + size - 1) // size
        starts = offsets_cache.running_sums((lengths + size - 1) // size)
        # Two at least, or the compiler would specialise on a small batch.
        count = torch.sym_min((x._values.size(0) + rows * (size - 1)) // size, rows * most) + 1
        row, (token_row, position) = inverse_offsets(starts, count).clamp(max=rows - 1), _places(x)
        index = torch.arange(count, device=x.device) - starts[row]
        slot = starts[token_row] * size + position
        return cls(starts[:-1], lengths, row, index.int(), slot, lengths[row].int(), size, most)

    def spread(self, x: JaggedTensor) -> torch.Tensor:
        """`[1, H, blocks * size, D]`, with zeros between the rows."""
        values = unwrap(x)
        zeros = values.new_zeros(self.row.size(0) * self.size, *values.shape[1:])
        return zeros.index_copy(0, self.slot, values).transpose(0, 1)[None]

    def per_slot(self) -> tuple[torch.Tensor, ...]:
        """The row, the position and whether it is real. Between rows it repeats the last, which a table can look up."""
        position = self.rank[:, None] * self.size + torch.arange(self.size, dtype=torch.int32, device=self.row.device)
        last = self.length[:, None] - 1
        found = self.row[:, None].expand_as(position), position.minimum(last.clamp(min=0)), position <= last
        return tuple(x.flatten() for x in found)


def _kinds(block_mask: Sequence[Any], queries: _Blocks, keys: _Blocks) -> torch.Tensor:
    """`[B or 1, H or 1, query blocks, key blocks]`: 0 for a block that the mask skips, and else its kind."""
    if block_mask[-2] == _NO_MASK:
        return queries.rank.new_full((1, 1, queries.most, keys.most), _FULL)
    width = (block_mask[1] + keys.size - 1) // keys.size
    kinds = block_mask[3].new_zeros(*block_mask[3].shape[:3], width + 1)
    for kind, (counts, indices) in ((_PARTIAL, block_mask[2:4]), (_FULL, block_mask[4:6])):
        if counts is not None:
            is_listed = torch.arange(indices.size(3), device=indices.device) < counts[..., None]
            kinds = kinds.scatter(3, indices.long().where(is_listed, width), kind)
    return kinds[..., :width]


def _lists(kinds: torch.Tensor, held: _Blocks, other: _Blocks, of_keys: bool) -> list[torch.Tensor]:
    """For each held block, the number and the list of the other side's partial blocks; then the same for full ones."""
    index, other_length = torch.arange(other.most, device=kinds.device), other.lengths[held.row][:, None]
    own, others = (held.rank[:, None], held.length[:, None], held.size), (index, other_length, other.size)
    (a, queries, height), (b, keys, width) = (others, own) if of_keys else (own, others)
    row = held.row[:, None].clamp(max=kinds.size(0) - 1)
    found = kinds[row, :, a.clamp(max=kinds.size(2) - 1), b.clamp(max=kinds.size(3) - 1)].permute(2, 0, 1)
    found = found.where((b + 1) * width <= keys, found.clamp(max=_PARTIAL))
    found = found.where((a * height < queries) & (b * width < keys), 0)[None]
    blocks, results = (other.first[held.row][:, None] + index).clamp(max=other.row.size(0) - 1).int(), []
    for kind in (_PARTIAL, _FULL):
        ranks = (found == kind).cumsum(3)
        places = (ranks - 1).where(found == kind, other.most)
        listed = F.pad(torch.zeros_like(found), (0, 1)).scatter(3, places, blocks.expand_as(found))
        results += [ranks[..., -1].int().contiguous(), listed.contiguous()]
    return results


def _lacks_kernel(values: torch.Tensor) -> bool:
    """Other backends multiply all blocks, which mixes the rows. The CPU's kernel cannot take our tables."""
    return dynamo_private.is_lowered(values) and (values.is_cpu or not dynamo_private.is_inductor_asking())


def _in_blocks(
    func: Any,
    operands: Sequence[JaggedTensor],
    score_mod: Mod,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: Sequence[Any],
    mask_buffers: Sequence[Any],
) -> tuple[torch.Tensor, ...]:
    """Torch's kernel on all rows as one, under a block mask that has each row's corner of the given one."""
    q, k, v = operands
    if _lacks_kernel(q._values):
        raise NotImplementedError(
            f"{_OP} on a JaggedTensor compiles only on a GPU and with the default backend; elsewhere call it eagerly, "
            "or pass backend='eager'"
        )
    sizes, mask_mod = [_BLOCK if size == _NO_MASK else size for size in block_mask[-3:-1]], block_mask[-1]
    queries, keys = _Blocks.of(q, sizes[0]), _Blocks.of(k, sizes[1])
    (row, position, _), (key_row, key_position, is_key) = queries.per_slot(), keys.per_slot()
    key_row = key_row.where(is_key, -1)

    def in_row(score: Any, _: Any, head: Any, a: Any, b: Any, row: Any, queries: Any, keys: Any, *own: Any) -> Any:
        return score_mod(score, row[a], head, queries[a], keys[b], *own)

    def is_seen(_: Any, head: Any, a: Any, b: Any, row: Any, queries: Any, keys: Any, key_row: Any, *own: Any) -> Any:
        return mask_mod(row[a], head, queries[a], keys[b], *own) & (key_row[b] == row[a])

    kinds, places = _kinds(block_mask, queries, keys), (row, position, key_position)
    lists = *_lists(kinds, queries, keys, False), *_lists(kinds, keys, queries, True)
    blocks = row.size(0), is_key.size(0), *lists, *[None] * (len(block_mask) - 13), *sizes, is_seen
    # The caller's promises are about its own mask, and do not cover the slots between rows.
    options = {**kernel_options, "ROWS_GUARANTEED_SAFE": False, "BLOCKS_ARE_CONTIGUOUS": False}
    spread = queries.spread(q), keys.spread(k), keys.spread(v)
    results = func(
        *spread, in_row, blocks, scale, options, (*places, *score_buffers), (*places, key_row, *mask_buffers)
    )
    return tuple(x[0].transpose(0, 1)[queries.slot] for x in results)
