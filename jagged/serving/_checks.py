"""Checks that several serving functions share. None of them reads a device."""

import math
import numbers

import torch

from jagged._ops.library import FLOAT_DTYPES
from jagged._structure.offsets_cache import OFFSET_DTYPES
from jagged.serving._operands import dense, values_of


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


def features_of(x: torch.Tensor, op: str, name: str) -> torch.Tensor:
    """The floating-point values of an operand whose last axis holds features."""
    values = values_of(x, op, name, FLOAT_DTYPES)
    if values.dim() < (1 if values is x else 2):
        form = "[..., d]" if values is x else "[B, j, ..., d], with a last axis that is not ragged"
        raise ValueError(f"{op}: {name} must be {form}, but its shape is {list(x.shape)}")
    return values


def require_real(op: str, name: str, value: float, *, positive: bool) -> float:
    """`value` as a finite float that is not negative, or is above 0 if `positive`."""
    if type(value) is not float:
        if not isinstance(value, (int, numbers.Real, torch.SymInt, torch.SymFloat)):
            raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
        value = float(value)
    if not 0 <= value < math.inf or (positive and value == 0):
        raise ValueError(f"{op}: {name} must be finite and {'above' if positive else 'at least'} 0, not {value}")
    return value
