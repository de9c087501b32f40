"""Twin of `jagged_kernels.padding.square`."""

import torch

from jagged_kernels.common.tokens import (
    index_dtype,
    inverse_offsets_fwd,
    known_all,
    run_tokens,
    suit_runs,
    sum_at,
    take,
)

_LARGE_SQUARE = 2**12  # the elements that repay a call of their own


def _entries_by_line(count: int, lengths: torch.Tensor, side: int) -> torch.Tensor:
    """For each element of squares that fit, its flat index in a matrix of `side` columns. A line is a run there."""
    lengths = lengths.long()
    sizes = lengths.repeat_interleave(lengths)
    first_lines, line_offsets = (torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (lengths, sizes))
    lines = run_tokens(torch.zeros_like(lengths), first_lines, sizes.size(0))
    return run_tokens(lines * side, line_offsets, count, index_dtype(side * side))


def _known_to_fit(count: int, lengths: torch.Tensor, offsets: torch.Tensor, side: int) -> bool:
    return suit_runs(offsets, count) and known_all(
        (lengths >= 0) & (lengths <= min(side, count)) & (lengths.long().square() == offsets.diff())
    )


def _entries(count: int, lengths: torch.Tensor, offsets: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """For each element, its flat index in a `[height, width]` matrix, or one past the end if it has none."""
    if _known_to_fit(count, lengths, offsets, min(height, width)):
        return _entries_by_line(count, lengths, width)
    row = inverse_offsets_fwd(offsets, count).long()
    side = torch.nn.functional.pad(lengths.long(), (0, 1))[row]
    within = torch.arange(count, device=offsets.device) - offsets.long()[row]
    a = within // side.clamp(min=1)
    b = within - a * side
    covered = (within >= 0) & (a < side.clamp(max=height)) & (b < width)
    return torch.where(covered, a * width + b, height * width)


def _square_by_square(x: torch.Tensor, y: torch.Tensor, sides: list[int]) -> torch.Tensor:
    out, sizes = x.new_empty(x.shape, dtype=torch.result_type(x, y)), [side * side for side in sides]
    for side, square, target in zip(sides, x.split(sizes), out.split(sizes), strict=True):
        torch.mul(square.view(side, side), y[:side, :side], out=target.view(side, side))
    return out.to(x.dtype)


def square_mul_fwd(
    x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor, tile_rows: torch.Tensor, tile: int
) -> torch.Tensor:
    if not y.numel():
        return x.new_zeros(x.shape)
    height, width = y.shape
    if _known_to_fit(x.size(0), lengths, offsets, min(height, width)):
        if x.size(0) >= _LARGE_SQUARE * lengths.size(0):
            return _square_by_square(x, y, lengths.tolist())
        side = int(lengths.max())
        return (x * take(y[:side, :side].flatten(), _entries_by_line(x.size(0), lengths, side))).to(x.dtype)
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
