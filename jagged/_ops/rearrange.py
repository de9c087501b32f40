"""Copy values between layouts of one logical tensor, such as heads that are features and heads that are rows."""

import functools
import math
from collections.abc import Collection, Sequence

import torch

from jagged._base import torch_private
from jagged._ops import levels, padding
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._structure import nesting, offsets_cache
from jagged._structure.factors import BATCH, FEATURE, Factor, factors_of, with_factors
from jagged._structure.layout import Layout, Ragged, require_same_lengths
from jagged._structure.levels import in_order, with_ragged


class AsRows:
    """The layout in which each of the logical `dims` is one batch factor, and those lie in memory in logical order.

    `dims` include all that hold batch factors. A row is repeated for each entry of the features among them.
    """

    def __init__(self, op: str, layout: Layout, shape: Sequence[int], dims: Collection[int] = ()) -> None:
        self.source, self.shape, dims = layout, shape, sorted({*dims, *layout.batch_dims})
        batch = layout.groups or (layout.rows,)
        # Numbers below 0 name the batch factors, and the others the axes of the values.
        axes = layout.factors([*range(-len(batch), 0), *[0] * len(layout.ragged)], range(1, len(shape)))
        logical = [k for dim in dims for k in axes[dim]]
        self.moving = [k for k in logical if k > 0]
        stored = [*self.moving, *range(-len(batch), 0)]
        self.sizes = [shape[k] if k > 0 else batch[k] for k in stored]
        self.order = list(map(stored.index, logical))
        self.times = math.prod(self.sizes[: len(self.moving)])
        varying = [place for place in self.order if self.sizes[place] != 1]
        self.keeps_order = varying == sorted(varying)

        rows = layout.replace(rows=layout.rows * self.times)
        if self.times != 1 or not self.keeps_order:
            if layout.is_nested:
                offsets_cache.require_readable(op, layout.starts)
                numbers = torch.arange(layout.rows, device="cpu").view(batch).expand(self.sizes)
                rows = nesting.picked(op, [layout], numbers.permute(self.order).flatten())
            else:
                rows = with_ragged(op, rows, list(map(self._repeated, layout.ragged)), layout.ragged_dims)
        factors = factors_of(layout, shape[1:])
        for dim in dims:
            factors[dim] = [Factor(BATCH, math.prod(factor.size for factor in factors[dim]), (dim,))]
        self.layout, self.features = with_factors(rows, factors)

    def _repeated(self, axis: Ragged) -> Ragged:
        arrange = functools.partial(_repeated_offsets, self.sizes, len(self.moving), self.order)
        key = "as rows", *map(str, self.sizes), len(self.moving), *self.order

        def build() -> torch.Tensor:
            return offsets_cache.derive(arrange, [axis.offsets], torch.int64)

        return Ragged(offsets_cache.cached(axis.offsets, key, build), axis.bound)

    def _runs(self) -> tuple[Runs, Runs]:
        """From the values with the moving features in front to the new rows, and back."""
        old = offsets_cache.running_sums(self.source.starts.diff().repeat(self.times))
        new, total = self.layout.starts, self.shape[0] * self.times
        there = old[:-1].view(self.sizes).permute(self.order).flatten()
        arranged = new[:-1].view([self.sizes[place] for place in self.order])
        return Runs(total, new, there), Runs(
            total, old, arranged.movedim(list(range(arranged.dim())), self.order).flatten()
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.moving:
            values = values.movedim(self.moving, list(range(len(self.moving))))
            values = values.reshape(self.shape[0] * self.times, *self.features)
        return values if self.keeps_order else copy_runs(values, *self._runs())

    def backward(self, values: torch.Tensor) -> torch.Tensor:
        values = values if self.keeps_order else copy_runs(values, *self._runs()[::-1])
        if not self.moving:
            return values
        values = values.reshape(*self.sizes[: len(self.moving)], self.shape[0], *self.features)
        return values.movedim(list(range(len(self.moving))), self.moving).contiguous()


def _repeated_offsets(
    sizes: Sequence[int], repeats: int, order: list[int], parents: Sequence[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    lengths = parents[0].diff().view(sizes[repeats:]).expand(sizes)
    return offsets_cache.running_sums(lengths.permute(order).flatten()).to(dtype)


def in_logical_order(op: str, values: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, Layout]:
    """With no merged axes, and the batch factors and the ragged axes stored in the order of the shape."""
    if layout.groups or layout.merged:
        rows = AsRows(op, layout, values.shape)
        values, layout = rows.forward(values), rows.layout
    ordered = in_order(layout, sorted(layout.ragged_dims))
    return levels.spread(values, layout, ordered), ordered


def converted(op: str, values: torch.Tensor, source: Layout, target: Layout, shape: Sequence[int]) -> torch.Tensor:
    """The values of `source` as the values of `shape` that `target` needs. Raises unless the lengths agree."""
    if len(source.ragged) != len(target.ragged):
        raise ValueError(f"{op}: one tensor has {len(target.ragged)} ragged axes, and the other {len(source.ragged)}")
    back = None
    # Undoing a reshape may put a batch or ragged axis of size 1 on a neighbour of size 1.
    if batch_form(source) != batch_form(target) and not source.rows == target.rows == 1:
        rows = AsRows(op, source, values.shape, target.batch_dims)
        back = AsRows(op, target, shape, source.batch_dims)
        values, source, target = rows.forward(values), rows.layout, back.layout
    own, dims = sorted(source.ragged_dims), sorted(target.ragged_dims)
    if own != dims and 1 not in target.bounds:
        raise ValueError(f"{op}: the ragged axes are {dims} in one tensor, but {own} in the other")
    source = source.moved(
        *target.batch_dims[:1] * len(source.batch_dims), *(dims[own.index(d)] for d in source.ragged_dims)
    )
    for dim in dims:
        require_same_lengths(f"{op} along axis {dim}", target.axis_at(dim), source.axis_at(dim))
    values = levels.spread(values, source, target)
    return values.reshape(shape) if back is None else back.backward(values)


def batch_form(layout: Layout) -> tuple[object, ...]:
    return layout.batch_dims, layout.groups, layout.merged, layout.rows


def as_features(op: str, values: torch.Tensor, layout: Layout, dims: Collection[int]) -> tuple[torch.Tensor, Layout]:
    """Make features of the batch factors at these logical `dims`. Rows that differ only there need equal lengths."""
    gone = [k for k, dim in enumerate(layout.batch_dims) if dim in dims]
    if not gone:
        return values, layout
    if len(gone) == len(layout.batch_dims) or layout.is_nested:
        raise layout.refusal(op, "when the operands' batch axes do not line up")
    times = math.prod(layout.groups[k] for k in gone)
    first = tuple(slice(1) if k in gone else slice(None) for k in range(len(layout.groups)))
    ragged = [_of_first_rows(op, axis, layout.groups, first) for axis in layout.ragged]
    rows = with_ragged(op, layout.replace(rows=layout.rows // times), ragged, layout.ragged_dims)
    axes = [
        [Factor(FEATURE, f.size) if dim in dims and f.kind == BATCH else f for f in axis]
        for dim, axis in enumerate(factors_of(layout, values.shape[1:]))
    ]
    # Factor by factor, so that the features beside these stay where they are.
    apart, features = with_factors(rows, [[factor] for axis in axes for factor in axis])
    count = values.size(0) // times
    values = converted(op, values, layout.unmerged(values.dim() - 1), apart, [count, *features])
    target, features = with_factors(rows, axes)
    return values.reshape(count, *features), target


def _of_first_rows(op: str, axis: Ragged, groups: tuple[int, ...], first: tuple[slice, ...]) -> Ragged:
    def combine(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return offsets_cache.running_sums(parents[0].diff().view(groups)[first].flatten()).to(dtype)

    def build() -> torch.Tensor:
        is_readable = offsets_cache.is_readable(axis.offsets)
        lengths = (offsets_cache.host_copy(axis.offsets) if is_readable else axis.offsets).diff().view(groups)
        differs = lengths != lengths[first]
        if not is_readable:
            torch_private.assert_on_device(~differs.any(), f"{op}: the rows of a group differ in length")
        elif differs.any():
            row = tuple(differs.nonzero()[0].tolist())
            raise ValueError(
                f"{op}: row {row} has length {int(lengths[row])}, but the first of its group has "
                f"{int(lengths[first].expand(groups)[row])}; along an axis of groups, all rows need the same length"
            )
        return offsets_cache.derive(combine, [axis.offsets], axis.offsets.dtype)

    key = "first rows", *map(str, groups), *map(str, first)
    return Ragged(offsets_cache.cached(axis.offsets, key, build), axis.bound)


def from_padded(dense: torch.Tensor, layout: Layout, shape: Sequence[int], side: str = "right") -> torch.Tensor:
    """The values of `shape` that `layout` takes from a dense tensor with its axes."""
    dense = layout.standardize(dense, shape[1:])
    if len(layout.ragged) == 1:
        return padding.from_dense(dense, layout.starts, shape[0], side)
    return levels.from_dense(dense, layout).expand(shape)


def take_rows(
    op: str, parts: Sequence[tuple[torch.Tensor, Layout]], numbers: torch.Tensor, may_view: bool = False
) -> tuple[torch.Tensor, Layout, Runs | None]:
    """The rows with these `numbers [K]`, which are on the host and count through all the `parts`.

    Also the runs that copied them, or None if they are a view. The caller gives the layout its batch axes.
    """
    first = parts[0][1]
    offsets_cache.require_readable(op, first.starts)
    features = [list(values.shape[1:]) for values, _ in parts]
    if any(sorted(own.ragged_dims) != sorted(first.ragged_dims) for _, own in parts) or features != features[:1] * len(
        parts
    ):
        raise ValueError(f"{op}: the tensors need their ragged axes in the same places, and the same features")
    if any(own.outer_dims != first.outer_dims for _, own in parts):
        raise ValueError(f"{op}: the tensors need the same levels of rows within rows, in the same places")
    layouts = [in_order(layout, first.ragged_dims) for _, layout in parts]
    values = [levels.spread(own, layout, ordered) for (own, layout), ordered in zip(parts, layouts, strict=True)]
    rows = nesting.picked(op, layouts, numbers)
    starts = nesting.joined_offsets([layout.starts for layout in layouts])[numbers]
    total = int(offsets_cache.host_copy(rows.starts)[-1])
    if may_view and bool((numbers.diff() == 1).all()):
        return values[0].narrow(0, int(starts[0]) if len(starts) else 0, total), rows, None
    runs = Runs(total, rows.starts, offsets_cache.upload(starts, first.starts.device))
    return copy_runs(values[0] if len(values) == 1 else torch.cat(values), runs, None), rows, runs
