"""Checks of a caller's arguments that several public functions share."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from jagged import _torch

_FEW_VALUES = 1 << 22  # their indices are soon built, and the result's own allocation then fails


def require_tensor(value: object, name: str, least_dims: int) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dim() < least_dims:
        raise ValueError(f"{name} must have at least {least_dims} axes, but its shape is {list(value.shape)}")
    return value


def require_size(value: int, name: str) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if value < 0:
        raise ValueError(f"{name} must not be negative, but it is {value}")
    return value


def require_memory(shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """Raise now if a result cannot be allocated, before indices toward it fill what memory there is.

    Torch's allocator has the last word, and gives the size. On a CPU the trial touches no page. On a GPU it is made
    only if it must fail, since a block left in the cache would be split.
    """
    if torch.compiler.is_compiling() or _torch.is_traced(like):
        return
    size = math.prod(map(int, shape)) * (dtype or like.dtype).itemsize
    if size < _FEW_VALUES:
        return
    if size >= 2**63:
        raise ValueError(f"a result of shape {list(shape)} would take {size:,} bytes, too many to count in 64 bits")
    if like.is_cpu or (like.is_cuda and size > torch.cuda.get_device_properties(like.device).total_memory):
        torch.UntypedStorage(size, device=like.device)


def require_memory_for(count: int, like: torch.Tensor, first_feature: int = 1) -> None:
    """`require_memory` for `count` values with the features of `like`. It costs a usual batch almost no time."""
    if not torch.compiler.is_compiling() and type(count) is not torch.SymInt and count >= _FEW_VALUES:
        require_memory((count, *like.shape[first_feature:]), like)


def integer_vector(given: torch.Tensor | Sequence[int], name: str) -> torch.Tensor:
    """`given` as a 1-D int64 tensor, on the CPU unless it is elsewhere already."""
    tensor = given if isinstance(given, torch.Tensor) else torch.tensor(given, device="cpu")
    if tensor.dim() != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {list(tensor.shape)}")
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool):
        raise ValueError(f"{name} must be integers, not {tensor.dtype}; convert with .long()")
    return tensor.long()


def require_side(padding_side: str) -> str:
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    return padding_side


def require_same_device(op: str, tensors: Sequence[torch.Tensor]) -> None:
    device = tensors[0].device
    for tensor in tensors[1:]:
        if tensor.device != device:
            raise ValueError(f"{op}: the operands are on {device} and {tensor.device}; move one with .to()")


def one_list(*given: Any) -> list[Any]:
    """Sizes or axes, which a tensor's methods take either one by one or as one sequence."""
    return list(given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given)


def positive_dim(dim: int, rank: int, op: str) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: dim must lie in [{-rank}, {rank - 1}], but it is {dim}")
    return dim % rank
