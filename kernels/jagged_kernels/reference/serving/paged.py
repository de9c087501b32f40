"""The reference for `jagged_kernels.serving.paged`."""

import torch

from jagged_kernels.common.serving import PageTable, find_segments
from jagged_kernels.common.tokens import as_bits, known_all, per_token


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
