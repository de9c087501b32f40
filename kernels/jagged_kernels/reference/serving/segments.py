"""Twin of `jagged_kernels.serving.segments`."""

import torch


def find_segments(indptr: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of `total` tokens, one of the B > 0 segments, and whether that holds it and lies within the tokens."""
    token, indptr = torch.arange(total, device=indptr.device), indptr.long()
    segment = torch.searchsorted(indptr[1:-1], token, right=True)
    start, stop = indptr[segment], indptr[1:][segment]
    return segment, (start >= 0) & (start <= token) & (token < stop) & (stop <= total)


def unclaimed(total: int, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> torch.Tensor:
    """Bool `[total, 1]`: the rows that `clear_unclaimed_fwd` clears."""
    segment, claimed = find_segments(indptr, total)
    if index is not None:
        claimed = claimed & ((index >= 0) & (index < matrices))[segment]
    return ~claimed[:, None]


def clear_unclaimed_fwd(out: torch.Tensor, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> None:
    out.masked_fill_(unclaimed(out.size(0), indptr, index, matrices), 0)
