"""Twin of `jagged_kernels.serving.segments`."""

import torch


def find_segments(indptr: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of `total` tokens, one of the B > 0 segments, and whether that holds it and lies within the tokens."""
    token, indptr = torch.arange(total, device=indptr.device), indptr.long()
    segment = torch.searchsorted(indptr[1:-1], token, right=True)
    start, stop = indptr[segment], indptr[1:][segment]
    return segment, (start >= 0) & (start <= token) & (token < stop) & (stop <= total)
