"""The reference for `jagged_kernels.serving.paged`, and for attention to such a cache."""

import torch

from jagged_kernels.common.operands import Attention, Ragged
from jagged_kernels.common.serving import PageTable, find_segments
from jagged_kernels.common.tokens import as_bits, known_all, per_token
from jagged_kernels.reference.attention import attention_fwd


def append_fwd(
    key: torch.Tensor,
    value: torch.Tensor,
    append_indptr: torch.Tensor,
    table: PageTable,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> None:
    if not (table.last_page_len.numel() and table.indices.numel() and key.numel() and k_cache.numel()):
        return
    total, entries, (pages, page_size) = key.size(0), table.indices.size(0), k_cache.shape[:2]
    token, (request, found) = torch.arange(total, device=key.device), find_segments(append_indptr, total)
    stop, first_entry, end_entry, filled = (
        index[request].long() for index in (append_indptr[1:], table.indptr, table.indptr[1:], table.last_page_len)
    )
    later_slots = stop - 1 - token + page_size - filled
    entry, slot = end_entry - 1 - later_slots // page_size, page_size - 1 - later_slots % page_size
    page = table.indices[entry.clamp(0, entries - 1)].long()
    found &= (filled >= 1) & (filled <= page_size) & (page >= 0) & (page < pages)
    found &= (first_entry >= 0) & (first_entry <= entry) & (entry < end_entry) & (end_entry <= entries)

    skips = not known_all(found)
    if skips:
        # Dropping a token would take a read. It repeats another's write, or if all are skipped leaves a slot as it is.
        token = torch.where(found, token, found.byte().argmax())
        page, slot, found = page[token].clamp_(0, pages - 1), slot[token], per_token(found[token], key)
    for new, cache in (as_bits(key), as_bits(k_cache)), (as_bits(value), as_bits(v_cache)):
        cache[page, slot] = torch.where(found, new[token], cache[page, slot]) if skips else new


def paged_attention_fwd(call: Attention, table: PageTable) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies the requests' keys and values out of their pages, which reads their number from the device."""
    (pages, page_size), device = call.k.shape[:2], call.q.device
    indptr = table.indptr.long().clamp(0, table.indices.size(0)).cummax(0).values
    lengths = ((indptr.diff() - 1) * page_size + table.last_page_len.clamp(0, page_size)).clamp_(min=0) * (pages > 0)
    offsets, request = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    position = torch.arange(request.size(0), device=device) - offsets[request]
    page = table.indices[indptr[request] + position // max(page_size, 1)].long()
    is_stray = ((page < 0) | (page >= pages))[:, None, None]
    k, v = (x[page.clamp(0, pages - 1), position % max(page_size, 1)].masked_fill_(is_stray, 0) for x in call[1:3])
    keys, queries = Ragged(offsets, k.size(0), k.size(0), lambda _, build: build()), call.queries
    if queries.offsets is None:
        queries = Ragged(torch.arange(queries.total + 1, device=device), queries.total, 1, keys.memo)
    return attention_fwd(call._replace(k=k, v=v, queries=queries, keys=keys))
