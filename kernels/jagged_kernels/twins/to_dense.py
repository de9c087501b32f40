"""Twin of `jagged_kernels.to_dense`."""

import torch

from jagged_kernels.twins.inverse import inverse_offsets_fwd
from jagged_kernels.twins.tokens import as_bits, locate_tokens


def to_dense_fwd(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex
) -> torch.Tensor:
    rows, features = offsets.size(0) - 1, values.shape[1:]
    # One spare entry at the end takes the tokens that have no column.
    entries = rows * columns
    out = values.new_full((entries + 1, *features), fill)
    if entries:
        row, column, exists = locate_tokens(offsets, inverse_offsets_fwd(offsets, values.size(0)), columns, placement)
        as_bits(out).index_copy_(0, column.add_(row, alpha=columns).masked_fill_(~exists, entries), as_bits(values))
    return out.resize_(rows, columns, *features)
