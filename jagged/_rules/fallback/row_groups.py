"""Split a batch into dense batches of rows of equal shape, and join what is computed from those.

Nothing is padded. Each direction is one gather, whatever the number of rows or groups, and carries gradients.
"""

import math
from collections.abc import Sequence

import torch

from jagged._base import torch_private
from jagged._structure import levels, offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._structure.layout import Layout
from jagged._structure.offsets_cache import require_readable, upload
from jagged._structure.validation import layout_from_host
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, wrap


class RowGroups:
    """The rows of some operands, grouped so that those of a group agree in the length of every ragged axis.

    The operands need the same number of rows, but not the same lengths. Reads their offsets the first time.
    """

    def __init__(self, op: str, operands: Sequence[JaggedTensor]) -> None:
        self._op, self.rows = op, operands[0]._layout.rows
        for x in operands:
            if x._layout.rows != self.rows:
                raise ValueError(
                    f"{op}: one operand has {self.rows} rows and another {x._layout.rows}; both need the same"
                )
            require_readable(op, x._layout.starts)
        self._axes = [axis for x in operands for axis in _ragged_axes(op, x)]
        self._group_of_row = torch.zeros(self.rows, dtype=torch.int64, device="cpu")
        for axis in self._axes:
            ranks = self._lengths(axis).unique(return_inverse=True)[1]
            self._group_of_row = (self._group_of_row * self.rows + ranks).unique(return_inverse=True)[1]
        self._order = self._group_of_row.argsort(stable=True)
        counts = self._group_of_row.bincount()
        self._first_rows = self._order[counts.cumsum(0) - counts]
        self.counts: list[int] = counts.tolist()  # the rows in each group; shorter rows come first

    def first_row(self, group: int) -> int:
        return int(self._first_rows[group])

    def rows_of(self, group: int) -> list[int]:
        return self._order[self._group_of_row[self._order] == group].tolist()

    def split(self, x: torch.Tensor, batch_dim: int = 0) -> list[torch.Tensor]:
        """A copy of each group's rows, with the axes of `x`. `batch_dim` is that of a dense `x`."""
        if not isinstance(x, JaggedTensor):
            ordered = x.index_select(batch_dim, upload(self._order, x.device))
            return list(ordered.unsafe_split_with_sizes(self.counts, batch_dim))
        lengths = [self._lengths(axis) for axis in _ragged_axes(self._op, x)]
        shapes = list(zip(self.counts, *(each[self._first_rows].tolist() for each in lengths), strict=True))
        with torch_private.no_torch_function():
            values = _reordered(unwrap(x), torch.stack(lengths).prod(0), self._order)
        # Unlike `split`, this gives each part a version counter of its own.
        parts = values.unsafe_split_with_sizes([math.prod(shape) for shape in shapes])
        axes = x._layout.axes
        return [
            part.view(*shape, *values.shape[1:]).movedim(tuple(range(len(axes))), axes).contiguous()
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def join(self, parts: Sequence[torch.Tensor], batch_dim: int, ragged_dims: Sequence[int]) -> torch.Tensor:
        """One tensor from a dense result for each group, with the rows in their first order.

        It is dense if it has no ragged axis. With no rows, pass one part that has none.
        """
        inverse = self._order.argsort()
        # Through these views a gradient comes back contiguous. Torch's for `instance_norm` is wrong on some strides.
        parts = [part.flatten().view(part.shape) if part.requires_grad else part for part in parts]
        if not ragged_dims:
            dense = torch.cat(parts, batch_dim).index_select(batch_dim, upload(inverse, parts[0].device))
            return mark_batch(dense, self.rows, batch_dim, self._axes[0].offsets)
        axes = (batch_dim, *ragged_dims)
        values = torch.cat([part.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1) for part in parts])
        sizes = torch.tensor([[part.size(dim) for part in parts] for dim in ragged_dims], device="cpu")
        lengths = sizes[:, self._group_of_row]
        values = _reordered(values, lengths.prod(0)[self._order], inverse)
        layouts = [self._layout_of(each, values.device) for each in lengths]
        with torch_private.no_torch_function():
            if len(layouts) == 1:
                return wrap(values, layouts[0].moved(*axes))
            return wrap(values, levels.crossing(self._op, layouts, axes))

    def _lengths(self, axis: Layout) -> torch.Tensor:
        return offsets_cache.host_copy(axis.offsets).diff()

    def _layout_of(self, lengths: torch.Tensor, device: torch.device) -> Layout:
        """An operand's if it has these lengths, so that the result shares its offsets and its bound."""
        for axis in self._axes:
            if axis.offsets.device == device and torch.equal(self._lengths(axis), lengths):
                return axis
        host = offsets_cache.running_sums(lengths)
        total = int(host[-1])
        like = self._axes[0].offsets
        layout = layout_from_host(host, total, device, None, "lengths", offsets_cache.dtype_for(like, total))
        offsets_cache.lined_up(layout.offsets, like)
        return layout


def _ragged_axes(op: str, x: JaggedTensor) -> list[Layout]:
    """Each as the layout of a tensor that has only that one, in the order of `x._layout.axes`."""
    layout = x._layout
    if layout.groups or layout.merged or layout.is_nested:
        raise layout.refusal(op)
    layout.require_current(x._values)
    return [levels.only(layout, dim) for dim in layout.ragged_dims]


def _reordered(values: torch.Tensor, lengths: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """A copy of `values`, which are runs of these lengths, with the runs in another order."""
    old, new, total = offsets_cache.running_sums(lengths), offsets_cache.running_sums(lengths[order]), values.size(0)
    if int(old[-1]) != total:
        raise ValueError(f"the offsets end at {int(old[-1])}, but there are {total} values")
    shifts, repeats = (upload(tensor, values.device) for tensor in (old[order] - new[:-1], lengths[order]))
    sources = torch.arange(total, device=values.device) + shifts.repeat_interleave(repeats, output_size=total)
    return values.index_select(0, sources)
