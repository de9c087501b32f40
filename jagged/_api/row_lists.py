"""Read rows as people hold them, in lists, tensors, arrays and Series, into one tensor of values.

`torch.tensor` is only ever given a flat list of numbers. Given nested ones, it drops everything after an empty first
list, and follows a list that contains itself until the stack overflows.
"""

import contextlib
import functools
import itertools
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import MAX_DEPTH, as_host_array, is_missing, is_numpy, require_same_device
from jagged._tensor.tensor import JaggedTensor

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself"
_PLAIN_NUMBERS = {bool, int, float, complex}


def join_rows(rows: Sequence[Any], dtype: torch.dtype | None) -> tuple[torch.Tensor, list[int]]:
    """The rows end to end in new memory, and their lengths."""
    rows = [_require_row(index, row) for index, row in enumerate(rows)]
    lengths = [len(row) if isinstance(row, (list, tuple)) else row.shape[0] for row in rows]
    if all(isinstance(row, (list, tuple)) for row in rows):
        with contextlib.suppress(ValueError):  # below, the row at fault is named
            return _stack(list(itertools.chain.from_iterable(rows)), dtype), lengths

    # An empty list says nothing about the dtype or the features.
    parts = {i: _read(i, row, dtype) for i, row in enumerate(rows) if not isinstance(row, (list, tuple)) or row}
    _require_same_features(parts)
    if len({part.dtype for part in parts.values()}) > 1:
        # Nor has any other empty row a say: `torch.tensor([])` is float32 even among ids, which that would round.
        filled = [part for part in parts.values() if part.numel()] or parts.values()
        common = functools.reduce(torch.promote_types, (part.dtype for part in filled))
        parts = {i: part if part.dtype is common else _read(i, rows[i], common) for i, part in parts.items()}
    tensors = [part for i, part in parts.items() if isinstance(rows[i], torch.Tensor)] or list(parts.values())
    require_same_device("from_rows", tensors)
    return torch.cat([part.to(tensors[0].device) for part in parts.values()]), lengths


def as_sequence(item: Any) -> Any:
    """`item` as a list, a tuple, or a tensor or numeric array with at least one axis. None if it is no sequence."""
    if isinstance(item, (list, tuple)):
        return item
    if isinstance(item, torch.Tensor):
        return item if item.dim() else None
    if hasattr(item, "__array__") and hasattr(item, "__len__"):
        return as_host_array(item) if getattr(item, "ndim", 1) else None
    return list(item) if isinstance(item, Sequence) and not isinstance(item, (str, bytes)) else None


def is_number(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return not item.dim()
    return not item.ndim and item.dtype.kind in "biufc" if is_numpy(item) else isinstance(item, numbers.Number)


def _require_row(index: int, row: Any) -> Any:
    if isinstance(row, JaggedTensor):
        raise ValueError(
            f"row {index} is a JaggedTensor, and rows of rows are not supported; torch.cat(rows) joins whole batches"
        )
    if (sequence := as_sequence(row)) is not None:
        return sequence
    if is_missing(row):
        raise ValueError(f"row {index} is missing: it is {row}; drop it, or put [] there for an empty row")
    if is_number(row):
        raise ValueError(f"every row needs at least one axis, but row {index} is a number; wrap it in a list")
    raise ValueError(f"row {index} is a {type(row).__name__}, but a row must be a list, tensor or array of numbers")


def _require_same_features(parts: dict[int, torch.Tensor]) -> None:
    shapes = [(index, part.shape) for index, part in parts.items() if part.shape != (0,)]
    for index, shape in shapes[1:]:
        if shape[1:] != shapes[0][1][1:]:
            raise ValueError(
                f"rows may differ only in their first axis, but row {shapes[0][0]} has shape {list(shapes[0][1])} "
                f"and row {index} has {list(shape)}"
            )


def _read(index: int, row: Any, dtype: torch.dtype | None) -> torch.Tensor:
    try:
        return _stack(row, dtype) if isinstance(row, (list, tuple)) else _from_array(row, dtype)
    except ValueError as error:
        raise ValueError(f"row {index} {error}") from None


def _from_array(array: Any, dtype: torch.dtype | None) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.to(dtype=dtype)
    # Torch takes no array that is read-only, has negative strides or has another byte order.
    return torch.as_tensor(array.astype(array.dtype.newbyteorder("="), order="C"), dtype=dtype)


def _stack(items: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor:
    """Numbers, or sequences of one shape `F`, as `[len(items), *F]`. An error's text goes on from "row 3"."""
    _require_bounded_depth(items)
    shape = [len(items)]
    while not (kinds := set(map(type, items))) <= _PLAIN_NUMBERS:
        if not kinds <= {list, tuple}:
            if all(map(is_number, items)):
                break
            items = [_require_inner_sequence(item, items) for item in items]
            if (stacked := _stack_arrays(items, dtype)) is not None:
                return stacked.unflatten(0, shape)
        if len(sizes := set(map(len, items))) > 1:
            raise ValueError(
                f"has inner lists of {min(sizes)} and of {max(sizes)} items, but rows may differ only in their first "
                "axis: rows of rows are not supported. Pad the inner lists, or make each of them a row"
            )
        shape.append(sizes.pop())
        items = list(itertools.chain.from_iterable(items))
    return _from_numbers(items, kinds, dtype).view(shape)


def _require_bounded_depth(item: Any) -> None:
    """Follows first items only. Any other that goes deeper is found to be uneven."""
    for _ in range(MAX_DEPTH + 1):
        item = as_sequence(item)
        if not (isinstance(item, (list, tuple)) and item):
            return
        item = item[0]
    raise ValueError(TOO_DEEP)


def _require_inner_sequence(item: Any, siblings: Sequence[Any]) -> Any:
    if isinstance(item, JaggedTensor):
        raise ValueError("holds a JaggedTensor, and rows of rows are not supported")
    if (sequence := as_sequence(item)) is not None:
        return sequence
    stray = next((other for other in siblings if not is_number(other) and as_sequence(other) is None), item)
    if is_missing(stray):
        raise ValueError(f"has a missing value, {stray}; replace it with a number, or drop it")
    if is_number(stray):
        raise ValueError("has numbers beside lists, but rows may differ only in their first axis")
    raise ValueError(f"holds a {type(stray).__name__}, but rows must hold numbers")


def _stack_arrays(items: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """None unless all are tensors or arrays, of one shape."""
    if any(isinstance(item, (list, tuple)) or item.shape != items[0].shape for item in items):
        return None
    if all(is_numpy(item) and item.dtype == items[0].dtype for item in items):
        return _from_array(sys.modules["numpy"].stack(items), dtype)
    return torch.stack([_from_array(item, dtype) for item in items])


def _from_numbers(items: Sequence[Any], kinds: set[type], dtype: torch.dtype | None) -> torch.Tensor:
    try:
        if any(issubclass(kind, torch.Tensor) for kind in kinds):  # which may have gradients
            return torch.stack([torch.as_tensor(item, dtype=dtype) for item in items])
        return torch.tensor(items, dtype=dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"has a number that torch cannot hold: {error}") from None
