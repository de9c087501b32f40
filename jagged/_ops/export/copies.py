"""Decompositions of the ops that move tokens. Each is one gather, which holds for any size, be it 0."""

import torch
import torch.nn.functional as F

from jagged_kernels import reference
from jagged_kernels.common.precision import widest_float
from jagged_kernels.common.tokens import per_token, rows_of


def take(source: torch.Tensor, index: torch.Tensor, exists: torch.Tensor, fill: complex = 0) -> torch.Tensor:
    """`source[index]` where that `exists`, and `fill` elsewhere."""
    padded = torch.cat([source.new_full((1, *source.shape[1:]), fill), source])
    return padded.index_select(0, ((index + 1) * exists).flatten()).view(*index.shape, *source.shape[1:])


def locate(offsets: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's row, and its position there."""
    row = rows_of(offsets, total)
    return row, torch.arange(total, device=row.device) - offsets.index_select(0, row)


def of_row(per_row: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    """Each token's entry of `per_row [B]`, or 0 past the last row."""
    return F.pad(per_row.long(), (0, 1)).index_select(0, row)


def quotient(x: torch.Tensor, y: torch.Tensor, rounding_mode: str = "floor") -> torch.Tensor:
    """An exact `div` of integers, as int64. Core ATen's reaches ONNX as a division in float32."""
    x, y, wide = x.long(), y.long(), widest_float(x.device)
    rest = x.remainder(y)
    guess = (x.to(wide) / y.to(wide) * (1 - torch.finfo(wide).eps)).long()  # which must not round up to 2^63
    floor = guess + (((x - guess * y).to(wide) - rest.to(wide)) / y.to(wide)).round().long()
    return floor if rounding_mode == "floor" else floor + ((floor < 0) & (rest != 0))


def inverse_offsets(offsets: torch.Tensor, count: int, step: int) -> torch.Tensor:
    return rows_of(offsets if step == 1 else -quotient(-offsets, offsets.new_full((), step)), count).int()


def to_dense(values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex) -> torch.Tensor:
    starts, ends = offsets[:-1, None], offsets[1:, None]
    token = (ends - columns if placement == "left" else starts) + torch.arange(columns, device=values.device)
    return take(values, token, (token >= starts) & (token < ends), fill)


def from_dense(
    dense: torch.Tensor, offsets: torch.Tensor, total: int, placement: str, inverse: torch.Tensor | None = None
) -> torch.Tensor:
    (row, column), columns = locate(offsets, total), dense.size(1)
    if placement == "left":
        column = column + columns - of_row(offsets.diff(), row)
    elif placement == "row":
        column = torch.zeros_like(column)
    exists = (row < offsets.size(0) - 1) & (column >= 0) & (column < columns)
    return take(dense.flatten(0, 1), column if placement == "column" else row * columns + column, exists)


def combine(
    values: torch.Tensor, dense: torch.Tensor, offsets: torch.Tensor, op: str, placement: str, dtype: torch.dtype
) -> torch.Tensor:
    return reference.formulas.OPERATIONS[op](
        values.to(dtype), from_dense(dense, offsets, values.size(0), placement).to(dtype)
    )


def square_mul(x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    (row, within), (height, width) = locate(offsets, x.size(0)), y.shape
    side = of_row(lengths, row).clamp(min=1)
    line, column = quotient(within, side), within % side
    exists = (line < height) & (column < width)
    return (x * take(y.flatten(), line * width + column, exists)).to(x.dtype).masked_fill(~exists, 0)


def copy_runs(
    source: torch.Tensor, total: int, offsets: torch.Tensor, starts: torch.Tensor, limits: torch.Tensor | None
) -> torch.Tensor:
    row, position = locate(offsets, total)
    token = of_row(starts, row) + position
    exists = (row < offsets.size(0) - 1) & (token >= 0) & (token < source.size(0))
    if limits is not None:
        exists = exists & (token >= of_row(limits[:-1], row)) & (token < of_row(limits[1:], row))
    return take(source, token, exists)


def cat_rows(parts: list[torch.Tensor], offsets: list[torch.Tensor]) -> torch.Tensor:
    cursor, places = torch.stack([each[:-1].long() for each in offsets]).sum(0), []
    for part, own in zip(parts, offsets, strict=True):
        row, position = locate(own, part.size(0))
        places.append(of_row(cursor, row) + position)
        cursor = cursor + own.diff()
    joined = torch.cat(parts)
    return joined.scatter(0, per_token(torch.cat(places), joined).expand_as(joined), joined)


def checked(x: torch.Tensor, conditions: list[torch.Tensor]) -> torch.Tensor:
    """`x`, if all the conditions hold. ONNX has no assertion, but an index out of range is an error there."""
    failures = sum((each.logical_not().long().view(1) for each in conditions), x.new_zeros(1, dtype=torch.int64))
    return x[None].index_select(0, failures)[0]
