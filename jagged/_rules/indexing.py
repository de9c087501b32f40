"""`x[...]`, assignment to it, and the operators that spell one such index."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from jagged import _lost_edits, _torch
from jagged._arguments import positive_dim
from jagged._bridge import root_values, unwrap, wrap
from jagged._edits import mutate
from jagged._layout import STANDARD_AXES
from jagged._ops import padding
from jagged._routing import implements, name_of, unsupported
from jagged._rules.axes import DimArgument, one_operand, require_features
from jagged._rules.broadcasting import align, common_layout, per_value, require_only_first
from jagged._rules.masks import coordinates, fitted_mask, marked_tokens
from jagged._rules.rows import in_logical_order, pick_rows, row_of, span_of
from jagged._rules.selection import AxisIndex, Selection, assign, of_tokens, select
from jagged._rules.slicing import checked_slice, is_whole, linked_rows, slice_axis
from jagged._rules.structure import ALL, implements_on_rows
from jagged._rules.views import index_features
from jagged._tensor import JaggedTensor

_INDEX_DTYPES = (torch.int64, torch.int32)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dtype is torch.bool


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, (int, torch.SymInt))


def _as_entry(op: str, x: torch.Tensor, entry: Any) -> Any:
    """One item of an index as None, `...`, a slice, an integer, or a tensor of integers or of bool."""
    if entry is None or entry is Ellipsis or isinstance(entry, (slice, torch.SymInt)) or type(entry) is int:
        return entry
    if not isinstance(entry, torch.Tensor):
        entry = torch.as_tensor(entry.copy() if hasattr(entry, "__array_interface__") else entry, device="cpu")
        entry = entry if entry.numel() or entry.dtype is torch.bool else entry.long()
    if not (entry.is_cpu or entry.device == x.device):
        raise ValueError(f"{op}: the index is on {entry.device}, but must be on the CPU or on {x.device}")
    if entry.dtype in (torch.bool, torch.uint8):
        return entry.bool()
    if entry.is_floating_point() or entry.is_complex():
        raise IndexError(f"{op}: an index must hold integers or bools, not {entry.dtype}")
    if entry.dim() == 0:
        return operator.index(entry)
    return entry if entry.dtype in _INDEX_DTYPES else entry.long()


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.dim() if _is_mask(entry) else 1


def _entries(op: str, x: torch.Tensor, index: Any) -> list[tuple[int, Any]]:
    """The index with every axis spelled out: each entry, after the axis at which it starts."""
    # Torch reads a short list as a tuple if it holds anything but numbers.
    nested = (list, tuple, slice, torch.Tensor, type(None), type(Ellipsis))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(item, nested) for item in index):
        index = tuple(index)
    entries = [_as_entry(op, x, entry) for entry in (index if isinstance(index, tuple) else (index,))]
    spare = x.dim() - sum(map(_axes_taken, entries))
    if spare < 0:
        raise IndexError(f"{op}: too many indices for a tensor of shape {list(x.shape)}")
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if len(ellipses) > 1:
        raise IndexError(f"{op}: an index can have only one `...`")
    entries[ellipses[0] : ellipses[0] + 1] = [ALL] * spare
    placed, axis = [], 0
    for entry in entries:
        placed.append((axis, entry))
        axis += _axes_taken(entry)
    return placed


def _one_row(func: Any, x: torch.Tensor, entries: list[tuple[int, Any]]) -> tuple[int, tuple[Any, ...]] | None:
    """If the index picks one row: that row, and the index into it."""
    batch = x._layout.axes[0] if isinstance(x, JaggedTensor) else None
    for place, (axis, entry) in enumerate(entries):
        if axis == batch and _is_integer(entry):
            within = tuple(item for _, item in (*entries[:place], *entries[place + 1 :]))
            if any(isinstance(item, JaggedTensor) for item in within):
                raise unsupported(func, "as an index into one row")
            return entry, within
    return None


def _apply_views(func: Any, x: torch.Tensor, entries: list[tuple[int, Any]]) -> tuple[torch.Tensor, list[AxisIndex]]:
    """Take the part of an index that gives a view of the features. Return it, and what is left for each axis."""
    structural = x._layout.axes if isinstance(x, JaggedTensor) else ()
    basic: list[Any] = []
    left: list[Any] = []
    masks = {}
    for axis, entry in entries:
        if _is_mask(entry):
            masks[len(left)] = entry if entry.dim() else entry[None]  # a lone bool masks a new axis of size 1
            basic += [ALL] * entry.dim() or [None]
            left += [None] * max(entry.dim(), 1)
        elif isinstance(entry, torch.Tensor) or (entry is not None and axis in structural):
            if isinstance(entry, slice):
                entry = checked_slice(name_of(func), entry)
                entry = None if is_whole(entry, x.size(axis)) else entry
            basic.append(ALL)
            left.append(entry)
        else:
            basic.append(entry)
            left += [] if _is_integer(entry) else [None]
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
    func: Any, x: torch.Tensor, entries: list[tuple[int, Any]], to_assign: bool
) -> tuple[torch.Tensor, list[AxisIndex] | None]:
    """Take the views and slices of an index. Return the result, and any indices that are left to pick from it."""
    op = name_of(func)
    x, left = _apply_views(func, x, entries)
    if isinstance(x, JaggedTensor):
        batch, ragged = x._layout.axes
        rows, positions = left[batch], left[ragged]
        # Beside positions the slice of rows waits, so that an error can name a row by its number in the whole batch.
        if isinstance(rows, slice) and (positions is None or isinstance(positions, slice) or _is_mask(positions)):
            x, left[batch] = linked_rows(op, x, rows) if to_assign else slice_axis(op, x, batch, rows), None
        if isinstance(positions, slice):
            x, left[ragged] = slice_axis(op, x, ragged, positions), None
    return x, left if any(index is not None for index in left) else None


def _selection(func: Any, x: torch.Tensor, indices: list[AxisIndex]) -> Selection:
    if not (isinstance(x, JaggedTensor) and _is_mask(mask := indices[x._layout.axes[1]])):
        return select(func, x, indices)
    if sum(index is not None for index in indices) > 1:
        raise unsupported(func, "with a mask of the ragged axis beside other index tensors")
    assert isinstance(mask, torch.Tensor)
    marks = padding.from_dense(mask.to(x.device)[None], x._offsets, x._values.size(0), "column")
    return of_tokens(x, *marked_tokens(name_of(func), x, marks))


def _masks_values(x: torch.Tensor, index: Any) -> bool:
    """Whether `index` is a jagged mask that can be applied to the values as they lie."""
    if not (isinstance(x, JaggedTensor) and isinstance(index, JaggedTensor) and _is_mask(index)):
        return False
    return x._layout.axes == index._layout.axes == STANDARD_AXES and index.dim() <= x.dim()


def _marks(func: Any, x: JaggedTensor, mask: JaggedTensor) -> torch.Tensor:
    fitted_mask(func, x, mask, 0)
    return unwrap(mask)


@implements("__getitem__", dispatch=False)
def getitem(func: Any, x: torch.Tensor, index: Any) -> torch.Tensor:
    if isinstance(x, JaggedTensor):
        if x._layout.axes[0] == 0:
            if type(index) is int:
                return row_of(x, index)
            if type(index) is torch.Tensor and index.dim() == 1 and index.dtype in _INDEX_DTYPES:
                return pick_rows("__getitem__", x, _as_entry("__getitem__", x, index), wrap_negatives=True)
        if _masks_values(x, index):
            return unwrap(x)[_marks(func, x, index)]
    entries = _entries(name_of(func), x, index)
    if (picked := _one_row(func, x, entries)) is not None:
        return row_of(x, picked[0])[picked[1]]  # type: ignore[arg-type]
    x, indices = _resolve(func, x, entries, to_assign=False)
    if indices is None:
        return x
    if isinstance(x, JaggedTensor) and sum(index is not None for index in indices) == 1:
        rows = indices[x._layout.axes[0]]
        if isinstance(rows, torch.Tensor) and rows.dim() == 1:
            return pick_rows(name_of(func), x, rows, wrap_negatives=True)
    result = _selection(func, x, indices).read(x)
    if isinstance(x, JaggedTensor) and not any(isinstance(index, torch.Tensor) for index in indices):
        return _lost_edits.watch(root_values(x), result)
    return result


@implements("__setitem__", dispatch=False)
def setitem(func: Any, x: torch.Tensor, index: Any, value: Any, accumulate: bool = False) -> None:
    entries = _entries(name_of(func), x, index)
    if not any(isinstance(operand, JaggedTensor) for operand in (x, *(entry for _, entry in entries))):
        raise unsupported(func, "as the source of an assignment to a dense tensor")
    if isinstance(x, JaggedTensor):
        _lost_edits.settle(root_values(x), value)
    if (picked := _one_row(func, x, entries)) is not None:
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


def _mask_for_one_value(func: Any, x: torch.Tensor, entries: list[tuple[int, Any]], value: Any) -> Any:
    """The index, if it is a jagged mask of the leading axes and all that it marks gets the same `value`."""
    mask, *others = (entry for _, entry in entries)
    if not (isinstance(x, JaggedTensor) and isinstance(mask, JaggedTensor) and _is_mask(mask)):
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
    with _torch.torch_function_on():
        mask = mask.to(x.device)[(..., *[None] * (x.dim() - mask.dim()))]
        if isinstance(value, torch.Tensor):
            value = value.to(x.device, x.dtype).expand(x.shape[x.dim() - value.dim() :])
            x.copy_(torch.where(mask, x + value if accumulate else value, x))
        else:
            x.masked_fill_(mask, value)


def _assign_in_row(func: Any, x: JaggedTensor, row: int, within: tuple[Any, ...], value: Any) -> None:
    if isinstance(value, JaggedTensor):
        raise unsupported(func, "as the source for one row")
    if type(value) is torch.Tensor and _torch.share_storage(value, x._values):
        value = value.clone()  # `x[0] += 1` assigns a row to itself, which torch refuses if one stride differs
    span = slice(*span_of(x, row))
    mutate(x, lambda values: in_logical_order(x, values[span]).__setitem__(within, value), [value])


def _as_index(indices: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    return tuple(ALL if index is None else index for index in indices)


@implements("index", dispatch=False)
def index_(func: Any, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    picked = getitem(func, x, _as_index(indices))
    return picked if any(index is not None and index.dim() for index in indices) else picked.clone()


@implements("index_put_", dispatch=False)
def index_put_(func: Any, x: torch.Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    index = _as_index(indices)
    if accumulate and not any(isinstance(item, torch.Tensor) and item.dim() for item in index):
        values, accumulate = getitem(func, x, index) + values, False
    setitem(func, x, index, values, accumulate)
    return x


@implements("index_put", dispatch=False)
def index_put(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return index_put_(func, x.clone(), *args, **kwargs)


@implements("select", dispatch=False)
def select_(func: Any, x: JaggedTensor, dim: int, index: int) -> torch.Tensor:
    axis = positive_dim(dim, x.dim(), "select")
    return getitem(func, x, (*[ALL] * axis, operator.index(index))) if axis in x._layout.axes else func(x, dim, index)


@implements("slice_scatter", dispatch=False)
def slice_scatter(
    func: Any, x: torch.Tensor, src: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> torch.Tensor:
    return _with_assigned(func, x, dim, slice(start, end, step), src)


@implements("select_scatter", dispatch=False)
def select_scatter(func: Any, x: torch.Tensor, src: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    return _with_assigned(func, x, dim, index, src)


def _with_assigned(func: Any, x: torch.Tensor, dim: int, entry: Any, value: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    setitem(func, result, (*[ALL] * positive_dim(dim, x.dim(), name_of(func)), entry), value)
    return result


def _along(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor) -> list[AxisIndex]:
    """The indices of an operator that takes one vector of integers along one axis."""
    require_only_first(func, x, [index], {})
    if index.dim() > 1 or index.dtype not in _INDEX_DTYPES:
        raise IndexError(
            f"{name_of(func)}: the index must be a vector of integers, not {index.dtype} {list(index.shape)}"
        )
    index, dim = _as_entry(name_of(func), x, index.reshape(-1)), dim % x.dim()
    return [index if axis == dim else None for axis in range(x.dim())]


@implements_on_rows("index_select", DimArgument(1), one_operand)
def index_select(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Along the ragged axis every row gives as many values, so the result is dense."""
    indices = _along(func, x, dim, index)
    if isinstance(rows := indices[x._layout.axes[0]], torch.Tensor):
        return pick_rows("index_select", x, rows, wrap_negatives=False)
    return select(func, x, indices, wrap_negatives=False).read(x)


@implements_on_rows("index_fill", DimArgument(1), one_operand)
def index_fill(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    require_only_first(func, x, [value], {})
    tokens: Any = select(func, x, _along(func, x, dim, index)).where[0]
    return wrap(func(unwrap(x), 0, tokens.flatten(), value), x._layout)


def _update_features(
    _: DimArgument, func: Any, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The index is shared by all values, so it must not be aligned with the rows."""
    if isinstance(index, JaggedTensor):
        raise unsupported(func, "as the index")
    model, layout, rank = common_layout(func, (x, source))
    (values_dim,) = require_features(func, layout, [positive_dim(dim, rank, name_of(func))])
    values, source = (per_value(operand, model, rank) for operand in align(func, (x, source))[1])
    return wrap(func(values, values_dim, index, source, *args, **kwargs), layout)


@implements_on_rows("index_add index_copy index_reduce", DimArgument(1), _update_features)
def index_update(
    func: Any, x: JaggedTensor, dim: int, index: torch.Tensor, source: Any, *args: Any, **kwargs: Any
) -> Any:
    selection = select(func, x, _along(func, x, dim, index), wrap_negatives=False)
    tokens: Any = selection.where[0]
    terms = selection.spread(func, x, source).flatten(0, tokens.dim() - 1)
    return wrap(func(unwrap(x), 0, tokens.flatten(), terms, *args, **kwargs), x._layout)
