"""`x[i]`, and indexing and assignment along feature axes."""

import operator
from typing import Any

import torch

from jagged import _offsets, _torch
from jagged._layout import STANDARD_AXES
from jagged._routing import Builtin, implements, unsupported
from jagged._rules.pointwise import pointwise_in_place
from jagged._tensor import JaggedTensor, mutate, unwrap, wrap

_ALL = slice(None)


def _span(x: JaggedTensor, index: int) -> tuple[int, int]:
    """Where row `index` starts and stops. Reads the device only if the offsets have no host copy yet."""
    rows, offsets = x._layout.rows, x._offsets
    if not -rows <= index < rows:
        raise IndexError(f"row {index} is out of range for a JaggedTensor of {rows} rows")
    index %= rows
    start, stop = (offsets if _torch.is_traced(offsets) else _offsets.host_copy(offsets))[index : index + 2].tolist()
    return start, stop


def _in_logical_order(x: JaggedTensor, row: torch.Tensor) -> torch.Tensor:
    batch, ragged = x._layout.axes
    position = ragged - (batch < ragged)
    return row.movedim(0, position) if position else row


def row_of(x: JaggedTensor, index: int) -> torch.Tensor:
    start, stop = _span(x, index)
    return _in_logical_order(x, x.values().narrow(0, start, stop - start))


def rows_of(x: JaggedTensor) -> tuple[torch.Tensor, ...]:
    lengths = _offsets.host_copy(x._offsets).diff().tolist()
    return tuple(_in_logical_order(x, row) for row in x.values().split_with_sizes(lengths)) if lengths else ()


@implements("tolist", dispatch=False)
def tolist(func: Any, x: JaggedTensor) -> list[Any]:
    """One nested list for each row."""
    return [row.tolist() for row in rows_of(x.detach().cpu())]  # type: ignore[arg-type]


@implements("_local_scalar_dense", front=False, derivative=Builtin.ABSENT)
def item(func: Any, x: JaggedTensor) -> Any:
    return x._values.item()


def _is_integer(entry: Any) -> bool:
    if isinstance(entry, torch.Tensor):
        return entry.dim() == 0 and entry.dtype not in (torch.bool, torch.uint8)
    return not isinstance(entry, bool) and hasattr(entry, "__index__") and not getattr(entry, "ndim", 0)


def _is_basic(entry: Any) -> bool:
    return entry is None or isinstance(entry, slice) or _is_integer(entry)


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if _is_basic(entry):
        return 1
    tensor = torch.as_tensor(entry)
    return tensor.dim() if tensor.dtype in (torch.bool, torch.uint8) else 1


def _expand_index(func: Any, x: JaggedTensor, index: Any) -> tuple[list[Any], dict[int, int]]:
    """The index with every axis spelled out, and for each axis the entry that starts at it."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(entry, JaggedTensor) for entry in entries):
        raise unsupported(func, "with a jagged index into a JaggedTensor")
    spare = x.dim() - sum(map(_axes_taken, entries))
    if spare < 0:
        raise IndexError(f"too many indices for a JaggedTensor of shape {list(x.shape)}")
    ellipsis = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[ellipsis : ellipsis + 1] = [_ALL] * spare
    starts, axis = {}, 0
    for place, entry in enumerate(entries):
        if taken := _axes_taken(entry):
            starts[axis] = place
            axis += taken
    return entries, starts


def _row_index(x: JaggedTensor, entries: list[Any], starts: dict[int, int]) -> tuple[int, tuple[Any, ...]] | None:
    """If the index picks one row: that row, and the index into it."""
    place = starts.get(x._layout.axes[0])
    if place is None or not _is_integer(entries[place]):
        return None
    return operator.index(entries[place]), (*entries[:place], *entries[place + 1 :])


def _values_index(func: Any, x: JaggedTensor, entries: list[Any]) -> tuple[Any, ...]:
    """An index with tensors or lists as an index into the values, if the batch and ragged axes stay in front."""
    advanced = [place for place, entry in enumerate(entries) if not _is_basic(entry)]
    between = entries[advanced[0] : advanced[-1]]
    whole_rows = all(isinstance(entry, slice) and entry == _ALL for entry in entries[:2])
    if sorted(x._layout.axes) != list(STANDARD_AXES) or not whole_rows:
        raise unsupported(func, "with an index tensor, list or mask, unless it follows whole batch and ragged axes")
    if any(entry is None or isinstance(entry, slice) for entry in between):
        raise unsupported(func, "with index tensors that a slice separates")
    return tuple(entries[1:])


def _lookup(func: Any, table: torch.Tensor, index: Any) -> JaggedTensor:
    """`table[ids]`, with a dense table and jagged integers."""
    ids, *rest = index if isinstance(index, tuple) else (index,)
    if not isinstance(ids, JaggedTensor) or _axes_taken(ids._values[..., None]) != 1 or not all(map(_is_slice, rest)):
        raise unsupported(func, "as an index, unless it holds integers and comes first, before slices alone")
    return wrap(table[(ids._values, *rest)], ids._layout)


def _is_slice(entry: Any) -> bool:
    return entry is None or entry is Ellipsis or isinstance(entry, slice)


@implements("__getitem__", dispatch=False)
def getitem(func: Any, x: torch.Tensor, index: Any) -> torch.Tensor:
    if not isinstance(x, JaggedTensor):
        return _lookup(func, x, index)
    if type(index) is int and x._layout.axes[0] == 0:
        return row_of(x, index)
    entries, starts = _expand_index(func, x, index)
    if (picked := _row_index(x, entries, starts)) is not None:
        return row_of(x, picked[0])[picked[1]]
    if all(map(_is_basic, entries)):
        return x[index]
    return wrap(unwrap(x)[_values_index(func, x, entries)], x._layout)


@implements("__setitem__", dispatch=False)
def setitem(func: Any, x: torch.Tensor, index: Any, value: Any) -> None:
    if not isinstance(x, JaggedTensor):
        raise unsupported(func, "as the index or the source of an assignment to a dense tensor")
    entries, starts = _expand_index(func, x, index)
    if (picked := _row_index(x, entries, starts)) is not None:
        if isinstance(value, JaggedTensor):
            raise unsupported(func, "as the source for one row")
        span, within = slice(*_span(x, picked[0])), picked[1]
        mutate(x, lambda values: _in_logical_order(x, values[span]).__setitem__(within, value), [value])
    elif all(map(_is_basic, entries)):
        _assign(x[index], value)
    else:
        where = _values_index(func, x, entries)
        picked_values = _assign(wrap(x._values[where], x._layout), value)
        mutate(x, lambda values: values.__setitem__(where, unwrap(picked_values)), [picked_values])


def _assign(target: torch.Tensor, value: Any) -> JaggedTensor:
    edit = torch.Tensor.copy_ if isinstance(value, torch.Tensor) else torch.Tensor.fill_
    return pointwise_in_place(edit, target, value)
