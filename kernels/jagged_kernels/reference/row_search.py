"""Twin of `jagged_kernels.runtime.row_search`."""

import torch


def inverse_offsets_fwd(offsets: torch.Tensor, count: int, step: int = 1) -> torch.Tensor:
    first_entries = ((offsets[1:].long() + (step - 1)) // step).clamp_(0, count)
    row_starts = offsets.new_zeros(count + 1, dtype=torch.int32)
    row_starts.index_add_(0, first_entries, row_starts.new_ones(1).expand_as(first_entries))
    return row_starts[:count].cumsum(0, dtype=torch.int32)
