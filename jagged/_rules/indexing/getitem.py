"""`x[...]`, and assignment to it."""

import numbers
import weakref
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import padding
from jagged._rules.generic import short_rows
from jagged._rules.generic.lengths import ALL
from jagged._rules.indexing import by_axis
from jagged._rules.indexing.index_tensors import AxisIndex, Selection, assign, column, of_tokens, select
from jagged._rules.indexing.masks import coordinates, fitted_mask, marked_tokens
from jagged._rules.indexing.parse import INDEX_DTYPES, Entries, as_entry, entries_of, is_integer, is_mask, one_row
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._rules.shape.slicing import checked_slice, is_whole, linked_rows, slice_axis
from jagged._rules.shape.views import index_features
from jagged._rules.shape.whole_rows import in_logical_order, pick_rows, row_of, span_of
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor import copied_views
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.some_rows import SomeRows
from jagged._tensor.tensor import JaggedTensor


def _apply_views(func: Any, x: torch.Tensor, entries: Entries) -> tuple[torch.Tensor, list[AxisIndex]]:
    """Take the part of an index that gives a view of the features. Return it, and what is left for each axis."""
    structural = x._layout.axes if isinstance(x, JaggedTensor) else ()
    basic: list[Any] = []
    left: list[Any] = []
    masks = {}
    for axis, entry in entries:
        if is_mask(entry):
            masks[len(left)] = entry if entry.dim() else entry[None]  # a lone bool masks a new axis of size 1
            basic += [ALL] * entry.dim() or [None]
            left += [None] * max(entry.dim(), 1)
        elif isinstance(entry, torch.Tensor) or (entry is not None and axis in structural):
            if isinstance(entry, slice) and entry.start is entry.stop is entry.step is None:
                entry = None
            elif isinstance(entry, slice):
                entry = checked_slice(name_of(func), entry)
                entry = None if is_whole(entry, x.size(axis)) else entry
            basic.append(ALL)
            left.append(entry)
        else:
            basic.append(entry)
            left += [] if is_integer(entry) else [None]
    changes_features = any(entry is not ALL for entry in basic)
    takes_view = changes_features or not (masks or any(item is not None for item in left))
    view = index_features(x, basic) if takes_view else x
    for start, mask in masks.items():
        mask = fitted_mask(func, view, mask, start)
        if isinstance(mask, JaggedTensor):
            left[start : start + mask.dim()] = coordinates(name_of(func), mask).unbind(1)
        elif isinstance(view, JaggedTensor) and start == view._layout.axes[1]:
            left[start] = mask
        else:
            left[start : start + mask.dim()] = mask.nonzero().unbind(1)
    return view, left


def _resolve(
    func: Any, x: torch.Tensor, entries: Entries, to_assign: bool
) -> tuple[torch.Tensor, list[AxisIndex] | None]:
    """Take the views and slices of an index. Return the result, and any indices that are left to pick from it."""
    op = name_of(func)
    x, left = _apply_views(func, x, entries)
    if isinstance(x, JaggedTensor):
        batch, ragged = x._layout.axes
        rows, positions = left[batch], left[ragged]
        # Beside positions the slice of rows waits, so that an error can name a row by its number in the whole batch.
        if isinstance(rows, slice) and (positions is None or isinstance(positions, slice) or is_mask(positions)):
            x, left[batch] = linked_rows(op, x, rows) if to_assign else slice_axis(op, x, batch, rows), None
        if isinstance(positions, slice):
            x, left[ragged] = slice_axis(op, x, ragged, positions), None
    return x, left if any(index is not None for index in left) else None


def _selection(func: Any, x: torch.Tensor, indices: list[AxisIndex]) -> Selection:
    if not (isinstance(x, JaggedTensor) and is_mask(mask := indices[x._layout.axes[1]])):
        return select(func, x, indices)
    if sum(index is not None for index in indices) > 1:
        raise unsupported(func, "with a mask of the ragged axis beside other index tensors")
    assert isinstance(mask, torch.Tensor)
    marks = padding.from_dense(mask.to(x.device)[None], x._offsets, x._values.size(0), "column")
    return of_tokens(x, *marked_tokens(name_of(func), x, marks))


def _masks_values(x: torch.Tensor, index: Any) -> bool:
    """Whether `index` is a jagged mask that can be applied to the values as they lie."""
    if not (isinstance(x, JaggedTensor) and isinstance(index, JaggedTensor) and is_mask(index)):
        return False
    return x._layout.axes == index._layout.axes == STANDARD_AXES and not index._layout.merged and index.dim() <= x.dim()


def _marks(func: Any, x: JaggedTensor, mask: JaggedTensor) -> torch.Tensor:
    fitted_mask(func, x, mask, 0)
    return unwrap(mask)


@implements("__getitem__", route=FUNCTION, takes=ANY)
def getitem(func: Any, x: torch.Tensor, index: Any) -> torch.Tensor:
    if isinstance(x, JaggedTensor) and x._layout.is_sequences:
        if x._layout.axes[0] == 0:
            if type(index) is int and x._origin is None:
                return row_of(x, index)
            if type(index) is torch.Tensor and index.dim() == 1 and index.dtype in INDEX_DTYPES:
                return pick_rows("__getitem__", x, as_entry("__getitem__", x, index), wrap_negatives=True)
            if type(index) is tuple and (where := _slice_of_each_row(x, index)) is not None:
                return slice_axis("__getitem__", x, 1, where)
        if _masks_values(x, index):
            return unwrap(x)[_marks(func, x, index)]
    entries = entries_of(name_of(func), x, index)
    if not _are_sequences(x, entries):
        return taken_by(x, entries, by_axis.getitem(func, x, entries, _pick))
    try:
        result = _read(func, x, entries)
    except IndexError as error:
        if (chunk := short_rows.read_chunk(*_resolve(func, x, entries, to_assign=False), str(error))) is None:
            raise
        return chunk
    is_basic = not any(isinstance(entry, torch.Tensor) for _, entry in entries)
    if is_basic and isinstance(x, JaggedTensor) and not isinstance(result, JaggedTensor):
        if one_row(func, x, entries) is None:
            kept = [axis for axis, entry in entries if not is_integer(entry)]
            dim = sum(axis <= x._layout.axes[0] for axis in kept) - 1
            offsets = x._offsets if result.size(dim) == x._layout.rows else None
            result = mark_batch(copied_views.watch(x, result), result.size(dim), dim, offsets)
        return taken_by(x, entries, result)
    return result


def _slice_of_each_row(x: JaggedTensor, index: tuple[Any, ...]) -> slice | None:
    """As in `x[:, 1:]`, which is common enough to spare it the parsing."""
    if len(index) != 2 or not type(index[0]) is type(index[1]) is slice or x._layout.axes != STANDARD_AXES:
        return None
    rows, positions = index
    positions = checked_slice("__getitem__", positions)
    return positions if rows.start is rows.stop is rows.step is None and not is_whole(positions, x.max_len) else None


def _are_sequences(x: torch.Tensor, entries: Entries) -> bool:
    for _, item in ((0, x), *entries):  # noqa: SIM110  (a generator would double the cost)
        if type(item) is JaggedTensor and not item._layout.is_sequences:
            return False
    return True


def _pick(func: Any, x: torch.Tensor, index: Any) -> torch.Tensor:
    return _read(func, x, entries_of(name_of(func), x, index))


def _read(func: Any, x: torch.Tensor, entries: Entries) -> torch.Tensor:
    if (picked := one_row(func, x, entries)) is not None:
        return row_of(x, picked[0])[picked[1]]  # type: ignore[arg-type]
    part, indices = _resolve(func, x, entries, to_assign=False)
    if indices is None:
        return part
    if isinstance(part, JaggedTensor) and sum(index is not None for index in indices) == 1:
        rows = indices[part._layout.axes[0]]
        if isinstance(rows, torch.Tensor) and rows.dim() == 1:
            return pick_rows(name_of(func), part, rows, wrap_negatives=True)
        position = indices[part._layout.axes[1]]
        if type(position) is int and is_recorded(part) and not offsets_cache.is_measured_in_graph(part._values):
            return column(name_of(func), part, position)
    return _selection(func, part, indices).read(part)


def taken_by(x: torch.Tensor, entries: Entries, part: torch.Tensor) -> torch.Tensor:
    """Note the index that gave `part`, if that is a plain copy which stands for a view."""
    copy = copied_views.entry_of(x, part)
    if copy is not None and not any(isinstance(entry, torch.Tensor) for _, entry in entries):
        copy.source, copy.index = weakref.ref(x), tuple(entry for _, entry in entries)
    return part


def _settled(x: torch.Tensor, entries: Entries, value: Any) -> Any:
    """`x[:, 0] += 1` edits a plain copy, and then assigns it to where it came from. That edit is not lost."""
    copy = copied_views.entry_of(x, value)
    if copy is None or any(isinstance(entry, torch.Tensor) for _, entry in entries):
        return value
    if copy.source() is x and copy.index == tuple(entry for _, entry in entries):
        copy.settle()
    return value.clone()  # a reading may refill the copy


@implements("__setitem__", route=FUNCTION, takes=ANY)
def setitem(func: Any, x: torch.Tensor, index: Any, value: Any, accumulate: bool = False) -> None:
    entries = entries_of(name_of(func), x, index)
    if not any(isinstance(operand, JaggedTensor) for operand in (x, *(entry for _, entry in entries))):
        raise unsupported(func, "as the source of an assignment to a dense tensor")
    value = _settled(x, entries, value)
    if type(value) is SomeRows:
        short_rows.write_chunk(*_resolve(func, x, entries, to_assign=True), value)
    elif not _are_sequences(x, entries):
        if not isinstance(x, JaggedTensor) or x._layout.is_sequences:
            raise unsupported(func, "as an index whose structure the target lacks")
        by_axis.setitem(func, x, entries, value, accumulate)
    elif (picked := one_row(func, x, entries)) is not None:
        if accumulate:
            raise unsupported(func, "with `accumulate` and a 0-D index of rows")
        _assign_in_row(func, x, *picked, value)  # type: ignore[arg-type]
    elif (mask := _mask_for_one_value(func, x, entries, value)) is not None:
        _assign_where(x, mask, value, accumulate)
    else:
        x, indices = _resolve(func, x, entries, to_assign=True)
        if indices is not None:
            _selection(func, x, indices).write(func, x, value, accumulate)
        else:
            assign(x, value)


def _mask_for_one_value(func: Any, x: torch.Tensor, entries: Entries, value: Any) -> Any:
    """The index, if it is a jagged mask of the leading axes and all that it marks gets the same `value`."""
    mask, *others = (entry for _, entry in entries)
    if not (isinstance(x, JaggedTensor) and isinstance(mask, JaggedTensor) and is_mask(mask)):
        return None
    if any(entry is not ALL for entry in others) or isinstance(value, JaggedTensor):
        return None
    is_shared = value.dim() <= len(others) if isinstance(value, torch.Tensor) else isinstance(value, numbers.Number)
    return fitted_mask(func, x, mask, 0) if is_shared else None


def _assign_where(x: Any, mask: torch.Tensor, value: Any, accumulate: bool) -> None:
    """Needs no count of the marks, and so no read."""
    if isinstance(value, torch.Tensor) and value.numel() > 1 and value.dtype != x.dtype:
        raise RuntimeError(f"an assignment through a mask needs a source of dtype {x.dtype}, not {value.dtype}")
    if x.dtype is torch.float16 and isinstance(value, (int, float)) and abs(value) > torch.finfo(x.dtype).max:
        value = torch.full((), value, dtype=torch.float32, device=x.device)  # rounds, where `masked_fill_` refuses
    with torch_private.torch_function_on():
        mask = mask.to(x.device)[(..., *[None] * (x.dim() - mask.dim()))]
        if isinstance(value, torch.Tensor):
            value = value.to(x.device, x.dtype).expand(x.shape[x.dim() - value.dim() :])
            x.copy_(torch.where(mask, x + value if accumulate else value, x))
        else:
            x.masked_fill_(mask, value)


def _assign_in_row(func: Any, x: JaggedTensor, row: int, within: tuple[Any, ...], value: Any) -> None:
    if isinstance(value, JaggedTensor):
        raise unsupported(func, "as the source for one row")
    if type(value) is torch.Tensor and torch_private.share_storage(value, x._values):
        value = value.clone()  # `x[0] += 1` assigns a row to itself, which torch refuses if one stride differs
    span = slice(*span_of(x, row))
    mutate(x, lambda values: in_logical_order(x, values[span]).__setitem__(within, value), [value])
