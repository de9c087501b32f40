"""Join the rows of one field of a batch quickly, and in a DataLoader's worker straight into shared memory."""

import array
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from jagged._api.row_lists import Name, join_rows, require_row
from jagged._base import torch_private
from jagged._base.checks import is_numpy


def lengths_of(rows: Sequence[Any]) -> list[int]:
    """A tensor's `len` runs in Python, and takes several times as long as its shape."""
    return [row.shape[0] if type(row) is torch.Tensor else len(row) for row in rows]


def end_to_end(rows: Sequence[Any], dtype: torch.dtype | None, name: Name) -> tuple[torch.Tensor, list[int]]:
    """`join_rows`. The usual kinds of rows get into their values with one copy."""
    rows = [row if type(row) is list else require_row(index, row, name) for index, row in enumerate(rows)]
    lengths = lengths_of(rows)
    # Empty rows have no say in the dtype, as `np.array([])` is float64 even among ids.
    filled = list(itertools.compress(rows, lengths))
    telling = filled or [row for row in rows if hasattr(row, "dtype")]
    if not telling:  # nothing but empty lists; an integer dtype at least changes no later promotion
        return torch.empty(0, dtype=dtype or torch.int64, device="cpu"), lengths
    values = _python_integers(telling, dtype) if isinstance(telling[0], list) else _alike_arrays(telling, dtype)
    if values is not None:
        return values, lengths
    return join_rows([row if len(row) or not filled else [] for row in rows], dtype, name)


def _python_integers(rows: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """Token ids, which `array` reads several times as fast as `torch.tensor` does."""
    if type(rows[0][0]) is not int or dtype not in (None, torch.int64):
        return None
    numbers = array.array("q")
    try:
        for row in rows:
            numbers.fromlist(row)
    except (TypeError, OverflowError):
        return None
    return _new_values([len(numbers)], torch.int64).copy_(torch.frombuffer(numbers, dtype=torch.int64))


def _alike_arrays(rows: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """Plain CPU tensors, or NumPy arrays, of one dtype and one shape of features."""
    first = rows[0]
    are_tensors = all(type(row) is torch.Tensor and row.is_cpu and not row.requires_grad for row in rows)
    if not (are_tensors or all(map(is_numpy, rows))) or len({(row.dtype, row.shape[1:]) for row in rows}) > 1:
        return None
    own = first.dtype if are_tensors else torch.from_numpy(first[:0].astype(first.dtype.newbyteorder("="))).dtype
    if dtype not in (None, own):
        return None
    values = _new_values([sum(lengths_of(rows)), *first.shape[1:]], own)
    if are_tensors:
        return torch.cat(list(rows), out=values)
    sys.modules["numpy"].concatenate(rows, out=values.numpy())
    return values


def _new_values(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In a worker this is shared memory, into which the queue would otherwise copy them again."""
    if get_worker_info() is not None and all(shape):
        return torch_private.empty_shared(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")
