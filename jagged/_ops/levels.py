"""Move plain values to, from and within several ragged axes, differentiably, on the kernels for sequences."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import padding
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import needs_history, on_saved_backend, save
from jagged._ops.square import square_mul
from jagged._structure import nesting, offsets_cache
from jagged._structure.layout import Layout
from jagged._structure.levels import along, count_at, offsets_of, segments


def coordinates(layout: Layout, level: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """For each item of a level, its row and its position along each ragged axis up to there, as int64."""
    found: list[torch.Tensor] = []
    for k in range(level + 1):
        offsets, count = offsets_of(layout, k), count_at(layout, k)
        parents = inverse_offsets(offsets, count).long()
        positions = torch.arange(count, device=parents.device) - offsets[parents]
        found = [*(each[parents] for each in found), positions] if found else [parents, positions]
    return found[0], found[1:]


def _sources(source: Layout, target: Layout) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Where each innermost segment of `target` starts in the values of `source`, and its step there."""
    rows, positions = coordinates(target, len(target.ragged) - 2)
    starts, stride, step = source.starts[rows].long(), 1, 0
    for axis, dim in zip(source.ragged[::-1], source.ragged_dims[::-1], strict=True):
        if dim == target.axes[-1]:
            step = stride
        else:
            starts = starts + positions[target.ragged_dims.index(dim)] * stride
        stride = stride if dim == source.ragged_dims[0] else axis.offsets.diff()[rows] * stride  # type: ignore[assignment]
    return starts, step


def _gather(values: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    (starts, step), offsets = _sources(source, target), segments(target).offsets
    if not isinstance(step, torch.Tensor):
        return (
            read_segments(values, starts, target) if step else repeat(values.index_select(0, starts)[:, None], target)
        )
    dtype = torch.int64 if torch_private.is_traced(offsets) or max(target.count, len(values)) >= 2**31 else torch.int32
    segment = inverse_offsets(offsets, target.count)

    def per_value(per_segment: torch.Tensor) -> torch.Tensor:
        return per_segment.to(dtype).index_select(0, segment)

    index = torch.arange(target.count, dtype=dtype, device=values.device).sub_(per_value(offsets))
    return values.index_select(0, index.mul_(per_value(step)).add_(per_value(starts)))


class _Reorder(Function):
    """The gradient is the reordering back, so the index need not be kept."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
        save(ctx)
        ctx.layouts = target, source
        return _gather(values, source, target)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.layouts[0].require_current(grad)
        return spread(grad, *ctx.layouts), None, None


def spread(values: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """The values of `source` for each value of `target`, which has at least its ragged axes, in any order."""
    own, dims = source.ragged_dims, target.ragged_dims
    if own == dims:
        return values
    if own == dims[: len(own)]:
        inner = segments(target, len(dims) - len(own))
        return padding.from_dense(values.unsqueeze(1), inner.offsets, target.count, "row", inner.max_len)
    if target.is_nested:
        if source.outer_dims != target.outer_dims:
            raise target.refusal("this call", "unless each operand has the outer levels of rows of rows")
        return spread(values, nesting.inner(source), nesting.inner(target))
    if len(own) == len(dims) and needs_history(values):
        return _Reorder.apply(values, source, target)
    return _gather(values, source, target)


def repeat(dense: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Each value's entry of `dense [segments, S, *F]`, where S is 1 or reaches the innermost bound."""
    inner = segments(layout)
    placement = "row" if dense.size(1) == 1 else "right"
    return padding.from_dense(dense, inner.offsets, layout.count, placement, inner.max_len)


def spread_dense_axis(values: torch.Tensor, dim: int, layout: Layout) -> torch.Tensor:
    """For two ragged axes: each value's entry of `values [total, S, *F]`, which are ragged along `dim` alone."""
    (other,) = set(layout.ragged_dims) - {dim}
    if values.size(1) == 1:
        source = Layout(layout.rows, (layout.axis_at(dim),), (layout.axes[0], dim))
        return spread(values.squeeze(1), source, layout)
    ordered = along(layout, other)
    return spread(repeat(values, ordered), ordered, layout)


def read_segments(source: torch.Tensor, starts: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Fill each innermost segment with consecutive entries of `source`, from its own entry of `starts` on."""
    return copy_runs(source, Runs(layout.count, segments(layout).offsets, starts), None)


def from_dense(dense: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Each value's entry of `dense [rows, *ragged, *F]`, or `[1, *F]` if they all share one.

    Each of those sizes is 1, or else reaches its bound.
    """
    count = len(layout.ragged)
    rows, *sizes = dense.shape[: count + 1]
    if all(size == 1 for size in sizes):
        if rows == 1:
            return dense.flatten(0, count)
        whole = segments(layout, count)
        return padding.from_dense(dense.flatten(1, count), whole.offsets, layout.count, "row", whole.max_len)
    if rows == 1 and all(size == 1 for size in sizes[:-1]):
        inner = segments(layout)
        return padding.from_dense(dense.flatten(0, count - 1), inner.offsets, layout.count, "column", inner.max_len)
    if count == 2 and not layout.is_nested:
        return _from_dense_matrices(dense, layout)
    row, positions = coordinates(layout, count - 1)
    return dense[tuple(index * (size != 1) for index, size in zip((row, *positions), dense.shape, strict=False))]


def _from_dense_matrices(dense: torch.Tensor, layout: Layout) -> torch.Tensor:
    """With no index for each value, and without padding either axis."""
    (rows, height, width), (outer, inner) = dense.shape[:3], layout.ragged

    def along_axis(k: int, table: torch.Tensor) -> torch.Tensor:
        offsets, bound, total, *_ = layout.ragged[k]
        placement = "right" if rows == layout.rows else "column"
        values = padding.from_dense(table, offsets, total, placement, bound)  # type: ignore[arg-type]
        return spread_dense_axis(values, layout.ragged_dims[k], layout)

    if height == 1:
        return along_axis(1, dense.transpose(1, 2))
    if width == 1 or rows != 1:
        return along_axis(0, dense if width == 1 else dense[:, :, : inner.bound])
    corner, features = dense[0, : outer.bound, : inner.bound], dense.shape[3:]
    if math.prod(features) == 1 and dense.is_floating_point() and dense.itemsize > 1 and is_square(layout):
        # This kernel's gradient sums over the rows without an index for each value.
        met = times_matrix(corner.new_ones(layout.count), corner.reshape(corner.shape[:2]), layout)
        return met.view(layout.count, *features)
    if math.prod(features) == 1 and dense.dtype is torch.bool and type(dense) is torch.Tensor and is_square(layout):
        met = times_matrix(corner.new_ones(layout.count, dtype=torch.uint8), corner.reshape(corner.shape[:2]), layout)
        return met.view(torch.bool).view(layout.count, *features)  # in a third of the launches
    return read_segments(corner.flatten(0, 1), coordinates(layout, 0)[1][0] * inner.bound, layout)


def is_square(layout: Layout) -> bool:
    """Whether the host knows that every row is a square matrix."""
    if len(layout.ragged) != 2 or layout.is_nested:
        return False
    outer, inner = layout.ragged
    if outer.offsets is inner.offsets or not offsets_cache.is_readable(outer.offsets):
        return outer.offsets is inner.offsets
    return outer.total == inner.total and torch.equal(*(offsets_cache.host_copy(axis[0]) for axis in layout.ragged))


def times_matrix(values: torch.Tensor, matrix: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Square matrices, `values [count]`, times the corner of `matrix`, in the values' dtype."""
    offsets = layout.ragged[0].offsets
    lengths = offsets_cache.cached(offsets, ("lengths", torch.int64), lambda: offsets.diff().long())
    return square_mul(values, matrix, lengths, layout.starts)


def to_dense(values: torch.Tensor, layout: Layout, sizes: Sequence[int], side: str, fill: complex) -> torch.Tensor:
    """Pad to `[rows, *sizes, *F]`."""
    for level in reversed(range(len(sizes))):
        values = padding.to_dense(values, offsets_of(layout, level), sizes[level], side, 0, fill)
    return values


def unpadded(dense: torch.Tensor, layout: Layout, side: str) -> torch.Tensor:
    """The inverse of `to_dense`, for several ragged axes."""
    for level in range(len(layout.ragged)):
        dense = padding.from_dense(dense, offsets_of(layout, level), count_at(layout, level), side)
    return dense
