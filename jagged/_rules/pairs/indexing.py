"""`x[...]`, assignment to it, and diagonals, on two ragged axes.

Feature axes and single rows give views. Any other part is a copy, which refuses the edits that a view would pass on.
"""

import operator
from typing import Any, cast

import torch

from jagged._base.checks import positive_dim
from jagged._ops import pairs
from jagged._rules.generic.lengths import ALL, require_lengths, require_readable
from jagged._rules.indexing import getitem as one_axis
from jagged._rules.indexing.parse import Entries, entries_of, one_row
from jagged._rules.pairs import views
from jagged._rules.pairs.pointwise import pointwise_in_place
from jagged._rules.shape.slicing import checked_slice, is_whole
from jagged._rules.shape.views import feature_dim
from jagged._structure import offsets_cache
from jagged._structure.pairs_layout import PAIR_AXES, Axis
from jagged._tensor import copied_views
from jagged._tensor.autograd import build, read_only, unwrap, wrap
from jagged._tensor.inplace import mutate
from jagged._tensor.pairs import (
    PairLayout,
    PairTensor,
    implements_on_pairs,
    pair_layout,
    require_same_pairs,
    unsupported_on_pairs,
    values_in,
    wrap_pairs,
)
from jagged._tensor.rule_table import name_of
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper


def _featureless(axis: Axis) -> JaggedTensor:
    """A tensor without memory, to learn what an operator on one ragged axis makes of these rows."""
    return build(axis.blank, axis.layout())


def _indexed(func: Any, x: JaggedTensor, index: Any) -> JaggedTensor:
    return cast(JaggedTensor, one_axis.getitem(func, x, index))


def _at(x: PairTensor, rows: torch.Tensor, lines: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    layout = x._layout
    return unwrap(x).index_select(0, layout.pair_offsets[rows] + lines * layout.columns.offsets.diff()[rows] + columns)


def _standing_for_view(x: PairTensor, copy: JaggedTensor) -> JaggedTensor:
    return read_only(copy, x, "it is a copy of a part of a tensor with two ragged axes")


def _pick_rows(func: Any, x: PairTensor, where: slice | torch.Tensor) -> PairTensor:
    layout = x._layout
    where = torch.arange(layout.rows, device="cpu")[where] if isinstance(where, slice) else where
    parts = _featureless(layout.lines), _featureless(layout.columns), wrap(unwrap(x), layout.by_matrix())
    lines, columns, matrices = (_indexed(func, part, where) for part in parts)
    return wrap_pairs(unwrap(matrices), pair_layout(name_of(func), lines._layout, columns._layout, layout.axes))


def _slice_ragged(func: Any, x: PairTensor, dim: int, where: slice) -> PairTensor:
    layout = x._layout.running_along(dim)
    parts = _featureless(layout.columns), wrap(values_in(x, layout), layout.by_line())
    columns, lines = (_indexed(func, part, (ALL, where)) for part in parts)
    return wrap_pairs(unwrap(lines), pair_layout(name_of(func), layout.lines.layout(), columns._layout, layout.axes))


def _select_ragged(func: Any, x: PairTensor, dim: int, index: int) -> JaggedTensor:
    layout = x._layout.running_along(dim)
    least = index + 1 if index >= 0 else -index
    require_lengths(name_of(func), _featureless(layout.columns), least, f"index {index} along axis {dim}")
    rows, kept = pairs.rows_and_positions(layout.lines)
    picked = torch.full_like(kept, index) if index >= 0 else layout.columns.offsets.diff()[rows] + index
    values = _at(x, rows, kept, picked) if layout is x._layout else _at(x, rows, picked, kept)
    batch, line, _ = layout.removing([dim]).axes
    return wrap(values, layout.lines.layout((batch, line)))


def _apply_views(func: Any, x: PairTensor, entries: Entries) -> tuple[PairTensor, dict[int, Any]]:
    """Take the part of an index that gives a view of the features. Return it, and what is left, by axis."""
    basic: list[Any] = []
    left: dict[int, Any] = {}
    dim = 0
    for axis, entry in entries:
        if isinstance(entry, torch.Tensor):
            if isinstance(entry, Wrapper) or entry.dim() != 1 or axis in x._layout.axes[1:]:
                raise unsupported_on_pairs(func, "with a tensor index, other than a vector for the batch or a feature")
            left[dim] = entry
        elif entry is not None and axis in x._layout.axes:
            where = checked_slice(name_of(func), entry) if isinstance(entry, slice) else entry
            if not (isinstance(where, slice) and is_whole(where, x.size(axis))):
                left[dim] = where
        basic.append(ALL if dim in left or (entry is not None and axis in x._layout.axes) else entry)
        dim += basic[-1] is None or isinstance(basic[-1], slice)
    if sum(isinstance(entry, torch.Tensor) for entry in left.values()) > 1:
        raise unsupported_on_pairs(func, "with several tensor indices")
    return x[tuple(basic)], left  # type: ignore[return-value]


def _look_up(func: Any, table: torch.Tensor, entries: Entries) -> PairTensor:
    """A dense table at integers with two ragged axes, as in `bias[distance]` or `bias[:, distance]`."""
    picks = [(axis, entry) for axis, entry in entries if not isinstance(entry, slice)]
    axis, ids = picks[0]
    if isinstance(table, JaggedTensor) or len(picks) > 1 or not isinstance(ids, PairTensor) or ids.dtype is torch.bool:
        raise unsupported_on_pairs(func, "as an index, other than one of integers into a dense tensor, beside slices")
    found = table[tuple(unwrap(ids) if entry is ids else entry for _, entry in entries)]
    return wrap_pairs(found.movedim(axis, 0), ids._layout.inserting(0, axis))


def _masks_values(x: torch.Tensor, index: Any) -> bool:
    return isinstance(x, PairTensor) and isinstance(index, PairTensor) and index.dtype is torch.bool


def _require_fit(func: Any, x: PairTensor, mask: PairTensor) -> None:
    layout, sizes = x._layout, mask._layout.features(mask.shape)
    if mask._layout.axes not in (layout.axes, layout.swapped().axes) or sizes != layout.features(x.shape)[: len(sizes)]:
        raise IndexError(f"{name_of(func)}: the mask {list(mask.shape)} does not match {list(x.shape)}")
    require_same_pairs(name_of(func), layout, mask._layout)


@implements_on_pairs("__getitem__", dispatch=False)
def getitem(func: Any, x: Any, index: Any) -> torch.Tensor:
    if _masks_values(x, index):
        _require_fit(func, x, index)
        if PAIR_AXES not in (x._layout.axes, x._layout.swapped().axes):
            raise unsupported_on_pairs(func, "with a mask, unless the batch axis and those two come first")
        return x.values()[index.values()]
    entries = entries_of(name_of(func), x, index)
    if not isinstance(x, PairTensor):
        return _look_up(func, x, entries)
    if (picked := one_row(func, x, entries)) is not None:
        return views.matrix_in(name_of(func), JaggedTensor.values(x), x._layout, picked[0])[picked[1]]
    part: Any
    part, left = _apply_views(func, x, entries)
    if not left:
        return part
    layout: PairLayout = part._layout
    stands_for_view = not any(isinstance(entry, torch.Tensor) for entry in left.values())
    positions = {dim: entry for dim, entry in left.items() if not isinstance(entry, (slice, torch.Tensor))}
    for dim, entry in sorted(left.items(), key=lambda item: item[0] != layout.axes[0]):
        if dim == layout.axes[0]:
            part = _pick_rows(func, part, entry)
        elif dim not in layout.axes:
            part = wrap_pairs(unwrap(part)[(*[ALL] * layout.values_dim(dim), entry)], part._layout)
        elif dim not in positions:
            part = _slice_ragged(func, part, dim, entry)
    for dim in sorted(positions, reverse=True):
        if isinstance(part, PairTensor):
            part = _select_ragged(func, part, dim, positions[dim])
        else:
            column = copied_views.watch(x, one_axis.getitem(func, part, (*[ALL] * dim, positions[dim])))
            return one_axis.taken_by(x, entries, column)
    return _standing_for_view(x, part) if stands_for_view else part


@implements_on_pairs("__setitem__", dispatch=False)
def setitem(func: Any, x: Any, index: Any, value: Any) -> None:
    if not isinstance(x, PairTensor):
        raise unsupported_on_pairs(func, "in an assignment to a tensor with fewer")
    if _masks_values(x, index) and not (isinstance(value, torch.Tensor) and value.dim()):
        _require_fit(func, x, index)
        pointwise_in_place(torch.Tensor.masked_fill_, x, index[(..., *[None] * (x.dim() - index.dim()))], value)
        return
    entries = entries_of(name_of(func), x, index)
    if (picked := one_row(func, x, entries)) is not None and not isinstance(value, JaggedTensor):
        row, within = picked
        mutate(
            x, lambda values: views.matrix_in(name_of(func), values, x._layout, row).__setitem__(within, value), [value]
        )
        return
    part, left = _apply_views(func, x, entries)
    if left:
        raise unsupported_on_pairs(func, "for a part other than one row or a slice of the features")
    pointwise_in_place(torch.Tensor.copy_ if isinstance(value, torch.Tensor) else torch.Tensor.fill_, part, value)


@implements_on_pairs("select", dispatch=False)
def select(func: Any, x: PairTensor, dim: int, index: int) -> torch.Tensor:
    return getitem(func, x, (*[ALL] * positive_dim(dim, x.dim(), "select"), operator.index(index)))


@implements_on_pairs("narrow", dispatch=False)
def narrow(func: Any, x: PairTensor, dim: int, start: int, length: int) -> torch.Tensor:
    feature_dim(func, x, dim)
    return func(x, dim, start, length)


@implements_on_pairs("diagonal", dispatch=False)
def diagonal(func: Any, x: PairTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> JaggedTensor:
    layout, dims = x._layout, tuple(positive_dim(dim, x.dim(), "diagonal") for dim in (dim1, dim2))
    if sorted(dims) != sorted(layout.axes[1:]):
        raise unsupported_on_pairs(func, "unless dim1 and dim2 are those two")
    offset = offset if dims == layout.axes[1:] else -offset
    skips, axes = (max(-offset, 0), max(offset, 0)), (layout.lines, layout.columns)
    bound = max(min(axis.max_len - skip for axis, skip in zip(axes, skips, strict=True)), 0)
    if offset == 0 and pairs.is_square(layout):
        along = layout.lines._replace(max_len=bound)
    else:
        heights, widths = (offsets_cache.host_copy(require_readable("diagonal", axis.offsets)).diff() for axis in axes)
        host = offsets_cache.running_sums((heights - skips[0]).minimum(widths - skips[1]).clamp(min=0))
        along = Axis.of(offsets_cache.from_host(host, x.device), int(host[-1]), bound)
    rows, positions = pairs.rows_and_positions(along)
    values = _at(x, rows, positions + skips[0], positions + skips[1])
    return _standing_for_view(x, wrap(values, along.layout((layout.removing(dims).axes[0], x.dim() - 2))))
