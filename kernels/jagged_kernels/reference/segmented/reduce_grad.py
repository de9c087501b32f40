"""Twin of `jagged_kernels.segmented.reduce_grad`."""

from typing import Any

import torch

from jagged_kernels.common.tokens import per_token, token_inverse
from jagged_kernels.reference.padding.from_dense import from_dense_fwd
from jagged_kernels.reference.segmented.row_map import spread_fwd


def share_bwd(
    grad: torch.Tensor,
    extremes: list[torch.Tensor],
    offsets: torch.Tensor,
    total: int,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> torch.Tensor:
    if extremes:
        values, extreme, ties = extremes
        return spread_fwd(values, None, [extreme, grad / ties], offsets, "extreme_bwd", dtype, max_len, memo)
    lengths = offsets.diff().to(torch.promote_types(grad.dtype, torch.float32))  # half precision cannot count
    shares = torch.div(grad, per_token(lengths, grad), out=grad.new_empty(grad.shape, dtype=dtype))
    return from_dense_fwd(shares.unsqueeze(1), offsets, token_inverse(offsets, total, memo), "row")
