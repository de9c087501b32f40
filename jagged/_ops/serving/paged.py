"""Append tokens to a paged cache, in place; and attend to one."""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.attention import SCORING, takes_heads
from jagged._ops.backend import launchers_for
from jagged._ops.library import ragged, registered, wide_dtype
from jagged._ops.serving.overlap import require_apart
from jagged._ops.serving.segments import require_segments
from jagged_kernels.common.operands import Attention, Scoring, Weighting
from jagged_kernels.common.serving import PageTable

OP = "append_paged_kv_cache"


@registered("opaque_copy(Tensor x) -> Tensor", torch.empty_like)
def opaque_copy(x: torch.Tensor) -> torch.Tensor:
    """A `clone` that Inductor cannot drop."""
    return x.clone()


@registered(
    f"{OP}(Tensor key, Tensor value, Tensor append_indptr, Tensor kv_indices, Tensor kv_indptr, "
    "Tensor kv_last_page_len, bool heads_first, Tensor(a!) cache, Tensor(b!)? v_cache) -> ()",
    lambda *arguments: None,
)
def append(
    key: torch.Tensor,
    value: torch.Tensor,
    append_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    heads_first: bool,
    cache: torch.Tensor,
    v_cache: torch.Tensor | None,
) -> None:
    """Without `v_cache`, `cache` holds both. It is taken apart only here, so that a compiler sees one plain edit."""
    require_apart(OP, {"paged_kv_cache": cache} if v_cache is None else {"k_cache": cache, "v_cache": v_cache}, {})
    k_cache, v_cache = _as_pages(cache, v_cache, heads_first)
    key, value = (
        x.clone() if torch_private.share_storage(x, k_cache) or torch_private.share_storage(x, v_cache) else x
        for x in (key, value)
    )
    table = PageTable(kv_indices.contiguous(), kv_indptr.contiguous(), kv_last_page_len.contiguous())
    require_segments(OP, "append_indptr", append_indptr, key.size(0))
    require_segments(OP, "kv_indptr", kv_indptr, kv_indices.size(0))
    if key.is_cpu:
        _require_slots(OP, append_indptr.long().diff(), table, *k_cache.shape[:2])
    launchers_for(key).append_fwd(key, value, append_indptr.contiguous(), table, k_cache, v_cache)


def _fake_attend(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty((3, q.size(1), q.size(0)), dtype=wide_dtype(q.dtype))


@registered(
    "paged_attention(Tensor q, Tensor? qo_indptr, Tensor kv_indices, Tensor kv_indptr, Tensor kv_last_page_len, "
    f"bool heads_first, Tensor cache, Tensor? v_cache, float scale, bool causal, {SCORING}) -> (Tensor, Tensor)",
    _fake_attend,
)
def attend(
    q: torch.Tensor,
    qo_indptr: torch.Tensor | None,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    heads_first: bool,
    cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    scale: float,
    causal: bool,
    *scoring: Any,
) -> Any:
    """The results of `attention_fwd`. Without `qo_indptr`, each request has one query."""
    op, (k_cache, v_cache) = "paged_attention", _as_pages(cache, v_cache, heads_first)
    table = PageTable(kv_indices.contiguous(), kv_indptr.contiguous(), kv_last_page_len.contiguous())
    (total, _, size), entries, (pages, page_size) = q.shape, kv_indices.size(0), k_cache.shape[:2]
    if qo_indptr is not None:
        require_segments(op, "qo_indptr", qo_indptr := qo_indptr.contiguous(), total)
    require_segments(op, "kv_indptr", kv_indptr, entries)
    if q.is_cpu:
        _require_slots(op, None, table, pages, page_size)
    queries = ragged(qo_indptr, total, 1 if qo_indptr is None else total)  # type: ignore[arg-type]
    keys, weighting = ragged(table.indptr, entries, entries * page_size), Weighting(scale, "end" if causal else None)
    call = Attention(q, k_cache, v_cache, queries, keys, weighting, scoring=Scoring(*scoring))
    return launchers_for(q, takes_heads(size, size)).paged_attention_fwd(call, table)


def _as_pages(cache: torch.Tensor, v_cache: torch.Tensor | None, heads_first: bool) -> tuple[torch.Tensor, ...]:
    """The keys and the values as `[N, P, H, D]`."""
    if cache.dim() - (v_cache is None) == 3:
        cache, v_cache = cache.unsqueeze(-3), v_cache if v_cache is None else v_cache.unsqueeze(-3)
    elif heads_first:
        cache, v_cache = cache.transpose(-3, -2), v_cache if v_cache is None else v_cache.transpose(-3, -2)
    return cache.unbind(1) if v_cache is None else (cache, v_cache)


def _require_slots(op: str, counts: torch.Tensor | None, table: PageTable, pages: int, page_size: int) -> None:
    """Raise unless the last `counts` tokens of each request, or all, have slots. Other entries may hold anything."""
    filled, ends = table.last_page_len.long(), table.indptr[1:].long()
    lengths = ((table.indptr.diff().long() - 1) * page_size + filled).clamp_(min=0)
    is_used, counts = (table.indptr.diff() > 0, lengths) if counts is None else (counts > 0, counts)
    if (request := _first(is_used & ((filled < 1) | (filled > page_size)))) is not None:
        raise ValueError(
            f"{op}: kv_last_page_len must lie in [1, {page_size}], but it is {filled[request]} for request {request}"
        )
    if (request := _first(counts > lengths)) is not None:
        raise ValueError(
            f"{op}: request {request} appends {counts[request]} tokens, but its pages hold {lengths[request]}; "
            "the page table must describe the cache after the append"
        )
    is_stray = (table.indices < 0) | (table.indices >= pages)
    strays = torch.nn.functional.pad(is_stray.cumsum(0), (1, 0))
    starts = torch.where(counts > 0, ends - 1 - (counts - 1 + page_size - filled) // max(page_size, 1), ends)
    if (request := _first(strays[ends] > strays[starts])) is not None:
        page = table.indices[is_stray][strays[starts[request]]]
        raise IndexError(f"{op}: page {page} of request {request} is out of range for a cache of {pages} pages")


def _first(flags: torch.Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None
