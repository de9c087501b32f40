"""Twin of `jagged_kernels.from_dense`."""

from collections.abc import Callable

import torch

from jagged_kernels.twins.tokens import as_bits, known_all, locate_tokens, per_token

OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "rsub": lambda x, d, **out: torch.sub(d, x, **out),
    "mul": torch.mul,
    "div": torch.div,
    "rdiv": lambda x, d, **out: torch.div(d, x, **out),
}


def from_dense_fwd(dense: torch.Tensor, offsets: torch.Tensor, inverse: torch.Tensor, placement: str) -> torch.Tensor:
    if not dense.numel() or offsets.size(0) == 1:
        return dense.new_zeros((inverse.size(0), *dense.shape[2:]))
    rows, columns = dense.shape[:2]
    row, column, exists = locate_tokens(offsets, inverse, columns, placement)
    bits = as_bits(dense)
    if 1 in (rows, columns) or bits.stride(0) == columns * bits.stride(1):
        out = bits.flatten(0, 1).index_select(0, column.add_(row, alpha=columns))
    else:
        out = bits[row, column].contiguous()
    if not known_all(exists):
        out.masked_fill_(per_token(~exists, out), 0)
    return out.view(dense.dtype)


def combine_fwd(
    values: torch.Tensor,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    op: str,
    placement: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    met = from_dense_fwd(dense, offsets, inverse, placement).to(dtype)
    return OPERATIONS[op](values.to(dtype), met, out=met if met.shape == values.shape else None).contiguous()
