"""The reference for `jagged_kernels.serving.segments`."""

import torch

from jagged_kernels.common.serving import unclaimed


def clear_unclaimed_fwd(out: torch.Tensor, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> None:
    out.masked_fill_(unclaimed(out.size(0), indptr, index, matrices), 0)
