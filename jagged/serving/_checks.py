"""Checks of index arrays and of tensors that are written in place. None of them reads a device."""

import torch

from jagged._offsets import OFFSET_DTYPES
from jagged.serving._operands import dense


def index_vector(index: torch.Tensor, op: str, name: str, size: int | None = None) -> torch.Tensor:
    """`index`, if it is a vector of int32 or int64, with `size` entries if that is given."""
    shape = dense(index, op, name, OFFSET_DTYPES).shape
    if len(shape) != 1 or (size is not None and shape[0] != size):
        expected = "1-D" if size is None else f"of shape [{size}]"
        raise ValueError(f"{op}: {name} must be {expected}, but its shape is {list(shape)}")
    return index


def count_segments(indptr: torch.Tensor, op: str, name: str) -> int:
    if (entries := index_vector(indptr, op, name).shape[0]) == 0:
        raise ValueError(f"{op}: {name} needs one entry more than there are segments, so at least [0]")
    return entries - 1


def require_own_memory(target: torch.Tensor, op: str, name: str) -> None:
    """As torch does, refuse to write to an expanded tensor."""
    strides = target.stride()
    if (
        0 in strides
        and target.numel()
        and any(n > 1 for n, step in zip(target.shape, strides, strict=True) if not step)
    ):
        raise ValueError(f"{op}: {name} is expanded, so several of its elements share memory; clone() it first")
