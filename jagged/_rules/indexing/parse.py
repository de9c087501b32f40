"""Read an index as torch does, and give each of its entries the axis that it applies to."""

import operator
from typing import Any

import torch

from jagged._rules.generic.lengths import ALL
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor

Entries = list[tuple[int, Any]]

INDEX_DTYPES = (torch.int64, torch.int32)


def is_mask(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dtype is torch.bool


def is_integer(entry: Any) -> bool:
    return isinstance(entry, (int, torch.SymInt))


def as_entry(op: str, x: torch.Tensor, entry: Any) -> Any:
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
    return entry if entry.dtype in INDEX_DTYPES else entry.long()


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.dim() if is_mask(entry) else 1


def entries_of(op: str, x: torch.Tensor, index: Any) -> Entries:
    """The index with every axis spelled out: each entry, after the axis at which it starts."""
    # Torch reads a short list as a tuple if it holds anything but numbers.
    nested = (list, tuple, slice, torch.Tensor, type(None), type(Ellipsis))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(item, nested) for item in index):
        index = tuple(index)
    entries = [as_entry(op, x, entry) for entry in (index if isinstance(index, tuple) else (index,))]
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


def one_row(func: Any, x: torch.Tensor, entries: Entries) -> tuple[int, tuple[Any, ...]] | None:
    """If the index picks one row: that row, and the index into it."""
    batch = x._layout.axes[0] if isinstance(x, JaggedTensor) else None
    for place, (axis, entry) in enumerate(entries):
        if axis == batch and is_integer(entry):
            within = tuple(item for _, item in (*entries[:place], *entries[place + 1 :]))
            if any(isinstance(item, JaggedTensor) for item in within):
                raise unsupported(func, "as an index into one row")
            return entry, within
    return None
