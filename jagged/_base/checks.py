"""Checks of a caller's arguments that several public functions share."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private

MAX_DEPTH = 16  # of nested lists, or of the mappings and tuples of a sample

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
    if torch.compiler.is_compiling() or torch_private.is_traced(like):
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


def is_numpy(item: Any) -> bool:
    numpy = sys.modules.get("numpy")  # if nobody imported it, this is no array
    return numpy is not None and isinstance(item, (numpy.ndarray, numpy.generic))


def is_missing(item: Any) -> bool:
    """None, or what pandas puts in its place."""
    is_nan = isinstance(item, float) and math.isnan(item)
    return item is None or is_nan or item is getattr(sys.modules.get("pandas"), "NA", None)


def as_host_array(column: Any) -> Any:
    """Anything with `__array__`, by position: as a NumPy array if it holds only numbers, and otherwise as a list."""
    if hasattr(getattr(column, "type", None), "value_field"):  # Arrow's lists, whose nulls must stay visible
        return [row.values for row in column]
    array = column.__array__()
    if array.dtype.kind not in "biufc":
        return list(array)
    # The array hides missing values: pandas and Arrow turn them into NaN among floats, and a mask is dropped.
    numpy = sys.modules["numpy"]
    if type(column) is not numpy.ndarray and (numpy.ma.is_masked(column) or numpy.isnan(array).any()):
        items = column.to_pylist() if hasattr(column, "to_pylist") else getattr(column, "tolist", array.tolist)()
        if any(is_missing(item) and not isinstance(item, float) for item in items):
            return items
    return array


def integer_vector(given: torch.Tensor | Sequence[int], name: str) -> torch.Tensor:
    """`given` as a 1-D int64 tensor, on the CPU unless it is elsewhere already."""
    tensor = given if isinstance(given, torch.Tensor) else _host_tensor(given, name)
    if tensor.dim() != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {list(tensor.shape)}")
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool):
        advice = "convert with .long()" if tensor is given else "convert each with int()"
        raise ValueError(f"{name} must be integers, not {tensor.dtype}; {advice}")
    return tensor.long()


def _host_tensor(given: Any, name: str) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.tensor(given, device="cpu")
    if hasattr(given, "__array__"):
        given = as_host_array(given)
    if is_numpy(given):
        return torch.as_tensor(given.astype(given.dtype.newbyteorder("="), order="C"), device="cpu")
    if isinstance(given, Sequence) and not set(map(type, given)) <= {int}:
        for index, item in enumerate(given):
            if is_missing(item):
                raise ValueError(f"{name} must be integers, but entry {index} is missing: it is {item}")
            if not (hasattr(item, "__index__") or hasattr(item, "__float__")):
                raise ValueError(f"{name} must be 1-D integers, but entry {index} is a {type(item).__name__}")
    return torch.tensor(given, device="cpu")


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
