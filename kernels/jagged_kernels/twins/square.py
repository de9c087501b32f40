"""Twin of `jagged_kernels.square`."""

import torch

from jagged_kernels.twins.inverse import inverse_offsets_fwd
from jagged_kernels.twins.tokens import sum_at


def _entries(count: int, lengths: torch.Tensor, offsets: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """For each element, its flat index in a `[height, width]` matrix, or one past the end if it has none."""
    row = inverse_offsets_fwd(offsets, count).long()
    side = torch.nn.functional.pad(lengths.long(), (0, 1))[row]
    within = torch.arange(count, device=offsets.device) - offsets.long()[row]
    a = within // side.clamp(min=1)
    b = within - a * side
    covered = (within >= 0) & (a < side.clamp(max=height)) & (b < width)
    return torch.where(covered, a * width + b, height * width)


def square_mul_fwd(
    x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor, tile_rows: torch.Tensor, tile: int
) -> torch.Tensor:
    if not y.numel():
        return x.new_zeros(x.shape)
    height, width = y.shape
    entry = _entries(x.size(0), lengths, offsets, height, width)
    inside = entry.clamp(max=y.numel() - 1)
    return (x * y[inside // width, inside % width]).to(x.dtype).masked_fill_(entry != inside, 0)


def square_mul_bwd(
    grad: torch.Tensor,
    x: torch.Tensor,
    lengths: torch.Tensor,
    offsets: torch.Tensor,
    order: torch.Tensor,
    height: int,
    width: int,
) -> torch.Tensor:
    products = grad.to(torch.promote_types(x.dtype, torch.float32)) * x
    entry = _entries(x.size(0), lengths, offsets, height, width)
    return sum_at(entry, products, height * width).resize_(height, width)
