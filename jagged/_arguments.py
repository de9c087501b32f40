"""Checks of a caller's arguments that several public functions share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch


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
