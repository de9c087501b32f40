"""Move plain values to, from and within the pairs of a `PairLayout`, differentiably, on the kernels for one axis."""

import math
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import padding
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import needs_history, on_saved_backend, save
from jagged._ops.square import square_mul
from jagged._structure import offsets_cache
from jagged._structure.pairs_layout import Axis, PairLayout


def rows_and_positions(axis: Axis) -> tuple[torch.Tensor, torch.Tensor]:
    """For each value along `axis`, its row and its position in that row, as int64."""
    rows = inverse_offsets(axis.offsets, axis.total).long()
    return rows, torch.arange(axis.total, device=rows.device) - axis.offsets[rows]


def _swap(values: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    starts, (rows, positions) = layout.swapped().line_starts(), rows_and_positions(layout.columns)
    dtype = torch.int64 if torch_private.is_traced(starts) or layout.count >= 2**31 else torch.int32
    column = inverse_offsets(starts, layout.count)

    def per_pair(per_column: torch.Tensor) -> torch.Tensor:
        return per_column.to(dtype).index_select(0, column)

    source = torch.arange(layout.count, dtype=dtype, device=values.device).sub_(per_pair(starts))
    source.mul_(per_pair(layout.columns.offsets.diff()[rows])).add_(per_pair(layout.pair_offsets[rows] + positions))
    return values.index_select(0, source)


class _Swap(Function):
    """The gradient is the swap back, so the index need not be kept."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: PairLayout) -> torch.Tensor:
        save(ctx)
        ctx.layout = layout
        return _swap(values, layout)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.layout.require_current()
        return swap(grad, ctx.layout.swapped()), None


def swap(values: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """A copy of the values of `layout`, in the order of `layout.swapped()`."""
    return _Swap.apply(values, layout) if needs_history(values) else _swap(values, layout)


def from_lines(per_line: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """Each pair's entry of `per_line [lines.total, S, *F]`, where S is 1 or reaches the bound of the columns."""
    placement = "row" if per_line.size(1) == 1 else "right"
    return padding.from_dense(per_line, layout.line_starts(), layout.count, placement, layout.columns.max_len)


def from_columns(per_column: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """Each pair's entry of `per_column [columns.total, S, *F]`, where S is 1 or reaches the bound of the lines."""
    if per_column.size(1) != 1:
        return swap(from_lines(per_column, layout.swapped()), layout.swapped())
    starts = layout.columns.offsets.index_select(0, inverse_offsets(layout.lines.offsets, layout.lines.total))
    return read_lines(per_column.squeeze(1), starts.long(), layout)


def read_lines(source: torch.Tensor, starts: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """Fill each line with consecutive entries of `source`, from its own entry of `starts` on."""
    return copy_runs(source, Runs(layout.count, layout.line_starts(), starts), None)


def from_dense(dense: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """Each pair's entry of `dense [B, lines, columns, *F]`, or `[1, *F]` if they all share one.

    Each of the first three sizes is 1, or else reaches its bound.
    """
    (rows, height, width), lines, columns = dense.shape[:3], layout.lines, layout.columns

    def along(axis: Axis, table: torch.Tensor) -> torch.Tensor:
        placement = "right" if rows == layout.rows else "column"
        return padding.from_dense(table, axis.offsets, axis.total, placement, axis.max_len)

    if height == 1 and width == 1:
        if rows == 1:
            return dense.flatten(0, 2)
        return padding.from_dense(
            dense.squeeze(2), layout.pair_offsets, layout.count, "row", layout.by_matrix().max_len
        )
    if height == 1 and rows == 1:
        return padding.from_dense(dense.squeeze(0), layout.line_starts(), layout.count, "column", columns.max_len)
    if height == 1:
        return from_columns(along(columns, dense.transpose(1, 2)), layout)
    if width == 1 or rows != 1:
        return from_lines(along(lines, dense if width == 1 else dense[:, :, : columns.max_len]), layout)
    # Taking its line for each line first, as above, would pad the columns of every row.
    corner, features = dense[0, : lines.max_len, : columns.max_len], dense.shape[3:]
    if math.prod(features) == 1 and dense.is_floating_point() and dense.itemsize > 1 and is_square(layout):
        # This kernel's gradient sums over the rows without an index for each pair.
        met = times_matrix(corner.new_ones(layout.count), corner.reshape(corner.shape[:2]), layout)
        return met.view(layout.count, *features)
    return read_lines(corner.flatten(0, 1), rows_and_positions(lines)[1] * columns.max_len, layout)


def is_square(layout: PairLayout) -> bool:
    """Whether the host knows that every matrix is."""
    lines, columns = layout.lines.offsets, layout.columns.offsets
    if lines is columns or not offsets_cache.is_readable(lines):
        return lines is columns
    return layout.lines.total == layout.columns.total and torch.equal(*map(offsets_cache.host_copy, (lines, columns)))


def times_matrix(values: torch.Tensor, matrix: torch.Tensor, layout: PairLayout) -> torch.Tensor:
    """Square matrices, `values [count]`, times the corner of `matrix [lines, columns]`, in the values' dtype."""
    offsets = layout.lines.offsets
    lengths = offsets_cache.cached(offsets, ("lengths", torch.int64), lambda: offsets.diff().long())
    return square_mul(values, matrix, lengths, layout.pair_offsets)


def to_dense(
    values: torch.Tensor, layout: PairLayout, height: int, width: int, side: str, fill: complex
) -> torch.Tensor:
    """Pad to `[B, height, width, *F]`."""
    lines = padding.to_dense(values, layout.line_starts(), width, side, 0, fill)
    return padding.to_dense(lines, layout.lines.offsets, height, side, 0, fill)
