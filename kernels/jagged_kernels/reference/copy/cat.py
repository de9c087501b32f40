"""Twin of `jagged_kernels.copy.cat`."""

from collections.abc import Sequence

import torch


def cat_fwd(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat(list(tensors), dim).contiguous()
