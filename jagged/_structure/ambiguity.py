"""Remember which axis of a dense tensor is the batch, since a size that equals the number of rows proves nothing.

`x.mean(1)` has an entry for each row, and `pos[:T]` one for each position, but both broadcast along the ragged axis.
"""

import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch

from jagged._structure import offsets_cache
from jagged._structure.row_order import Orders


class Batch(NamedTuple):
    """Labels an axis that has `size // rows` entries for each row."""

    size: int
    rows: int
    holds_row_numbers: bool = False  # the tensor came from `arange(B)`
    orders: Orders = frozenset()  # how the rows are arranged, if that is known


class _Shared(threading.local):
    def __init__(self) -> None:
        self.tensors: dict[int, weakref.ref[torch.Tensor]] = {}


_batches: dict[int, tuple[dict[int, Any], weakref.ref[torch.Tensor]]] = {}
_shared = _Shared()


def origin_of(tensor: torch.Tensor) -> dict[int, Any] | None:
    """Its batch axis with a label; empty if it is known to have none; None if nothing is known."""
    entry = _batches.get(key := id(tensor))
    return entry[0] if entry is not None else {} if key in _shared.tensors else None


def set_origin(tensor: torch.Tensor, axes: dict[int, Any] | None) -> None:
    key, shared = id(tensor), _shared.tensors
    _batches.pop(key, None)
    shared.pop(key, None)
    if axes:
        _batches[key] = axes, weakref.ref(tensor, functools.partial(_batches.pop, key))
    elif axes is not None:
        shared[key] = weakref.ref(tensor, functools.partial(shared.pop, key))


def forget_shared() -> None:
    """As a model is called. Its inputs may have been made while a size of the batch before was still alive."""
    _shared.tensors.clear()


def batch_label(size: int, rows: int, offsets: torch.Tensor | None) -> Batch:
    return Batch(size, rows) if offsets is None else Batch(size, rows, False, offsets_cache.orders_of(offsets))


def mark_batch(result: torch.Tensor, rows: int, dim: int = 0, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """`offsets` are those of the rows that it came from."""
    set_origin(result, {dim: batch_label(rows, rows, offsets)})
    return result


def require_table(op: str, dense: torch.Tensor, size: int, rows: int, bound: int) -> None:
    """Refuse an operand without a batch axis, and with `size` along a ragged one, that may have meant to have one.

    If that size is the bound, a dense batch reads a table too, and only the operand's origin can speak against it.
    """
    if (size is bound or size == bound) and not origin_of(dense):
        return
    if rows != 1 and dense.size(0) == rows:
        raise ValueError(
            f"{op}: the dense operand {list(dense.shape)} could have an entry for each of the {rows} rows, or for each "
            "position; for rows give it a ragged axis of size 1, as keepdim=True or dense[:, None] does, and for "
            "positions a batch axis of size 1, as dense[None] does"
        )
