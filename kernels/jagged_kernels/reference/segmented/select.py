"""Twin of `jagged_kernels.segmented.select`."""

from typing import Any

import torch

from jagged_kernels.common.tokens import per_token, token_rows


def select_fwd(keys: torch.Tensor, ranks: torch.Tensor, offsets: torch.Tensor, max_len: int, memo: Any) -> torch.Tensor:
    total = keys.size(0)
    if not total:
        return keys.new_zeros(ranks.shape)
    keys, order = keys.sort(dim=0)
    by_row = token_rows(offsets, total, memo)[order].argsort(dim=0, stable=True)
    place = (per_token(offsets[:-1], ranks) + ranks).clamp_(0, total - 1)
    return keys.gather(0, by_row.gather(0, place)).contiguous()
