"""Read rows as people hold them, in lists, tensors, arrays and Series, into one tensor of values.

`torch.tensor` is only ever given a flat list of numbers. Given nested ones, it drops everything after an empty first
list, and follows a list that contains itself until the stack overflows.
"""

import contextlib
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base.checks import MAX_DEPTH, as_host_array, is_missing, is_numpy, require_same_device
from jagged._tensor.tensor import JaggedTensor

Name = Callable[[int], str]  # what an error calls the row of this index

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself"
_PLAIN_NUMBERS = {bool, int, float, complex}


def join_rows(rows: Sequence[Any], dtype: torch.dtype | None, name: Name = str) -> tuple[torch.Tensor, list[int]]:
    """The rows end to end in new memory, and their lengths."""
    rows = [require_row(index, row, name) for index, row in enumerate(rows)]
    lengths = [len(row) if isinstance(row, (list, tuple)) else row.shape[0] for row in rows]
    if all(isinstance(row, (list, tuple)) for row in rows):
        with contextlib.suppress(ValueError):  # below, the row at fault is named
            return _stack(list(itertools.chain.from_iterable(rows)), dtype), lengths
    parts = read_rows(rows, dtype, name)
    _require_same_features(parts, name)
    return torch.cat(list(parts.values())), lengths


def read_rows(rows: Sequence[Any], dtype: torch.dtype | None, name: Name) -> dict[int, torch.Tensor]:
    """By index, in one dtype and on one device. An empty list says nothing about either, and is left out."""
    parts = {i: _read(i, row, dtype, name) for i, row in enumerate(rows) if not isinstance(row, (list, tuple)) or row}
    if len({part.dtype for part in parts.values()}) > 1:
        # Nor has any other empty row a say: `torch.tensor([])` is float32 even among ids, which that would round.
        filled = [part for part in parts.values() if part.numel()] or parts.values()
        common = functools.reduce(torch.promote_types, (part.dtype for part in filled))
        parts = {i: part if part.dtype is common else _read(i, rows[i], common, name) for i, part in parts.items()}
    if tensors := [part for i, part in parts.items() if isinstance(rows[i], torch.Tensor)]:
        require_same_device("from_rows", tensors)
    return {i: part.to(tensors[0].device) for i, part in parts.items()} if tensors else parts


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


def require_row(index: int, row: Any, name: Name) -> Any:
    if isinstance(row, JaggedTensor):
        raise ValueError(
            f"row {name(index)} is a JaggedTensor; pass a larger depth for rows of rows, or join whole batches with "
            "torch.cat"
        )
    if (sequence := as_sequence(row)) is not None:
        return sequence
    if is_missing(row):
        raise ValueError(f"row {name(index)} is missing: it is {row}; drop it, or put [] there for an empty row")
    if is_number(row):
        advice = "wrap it in a list" + ("" if name is str else ", or pass a smaller depth")
        raise ValueError(f"every row needs at least one axis, but row {name(index)} is a number; {advice}")
    raise ValueError(
        f"row {name(index)} is a {type(row).__name__}, but a row must be a list, tensor or array of numbers"
    )


def _require_same_features(parts: dict[int, torch.Tensor], name: Name) -> None:
    shapes = [(index, part.shape) for index, part in parts.items() if part.shape != (0,)]
    for index, shape in shapes[1:]:
        if shape[1:] != shapes[0][1][1:]:
            raise ValueError(
                f"rows may differ only in their first axis, but row {name(shapes[0][0])} has shape "
                f"{list(shapes[0][1])} and row {name(index)} has {list(shape)}. Name the axes that vary in "
                "ragged_dims, or pass a larger depth for rows of rows"
            )


def _read(index: int, row: Any, dtype: torch.dtype | None, name: Name) -> torch.Tensor:
    try:
        return _stack(row, dtype) if isinstance(row, (list, tuple)) else _from_array(row, dtype)
    except ValueError as error:
        raise ValueError(f"row {name(index)} {error}") from None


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
                f"has inner lists of {min(sizes)} and of {max(sizes)} items, but those are features and need one "
                "size; pass a larger depth for rows of rows, as in depth=2"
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
        raise ValueError("holds a JaggedTensor; pass a larger depth for rows of rows")
    if (sequence := as_sequence(item)) is not None:
        return sequence
    stray = next((other for other in siblings if not is_number(other) and as_sequence(other) is None), item)
    if is_missing(stray):
        raise ValueError(f"has a missing value, {stray}; replace it with a number, or drop it")
    if is_number(stray):
        raise ValueError("has numbers beside lists, but rows may differ only in their first axis")
    advice = "; jagged.collate joins lists of dicts" if isinstance(stray, dict) else ""
    raise ValueError(f"holds a {type(stray).__name__}, but rows must hold numbers{advice}")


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
