"""The dtype in which torch would give a reduction, a scan or a product, for rules that never call its kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged import _torch

# Autocast runs these in float32.
_WIDENED = {
    "cuda": frozenset("sum prod cumsum cumprod softmax log_softmax logsumexp norm".split()),
    "cpu": frozenset({"prod", "quantile"}),
}
_HALVES = (torch.float16, torch.bfloat16)
# A kernel reads these as they are, since the conversion would change no value.
_EXACT = {(half, torch.float32) for half in _HALVES} | {(small, torch.int64) for small in (torch.bool, torch.int32)}


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def convert(
    op: str, values: torch.Tensor, asked: torch.dtype | None, for_integers: torch.dtype | None
) -> tuple[torch.Tensor, torch.dtype]:
    """The values to compute on, and the result's dtype. An operator that refuses integers gives no `for_integers`."""
    own = dtype = values.dtype
    if asked is not None:
        dtype = asked
    elif not is_inexact(own):
        dtype = for_integers or own
    elif own in _HALVES and op in _WIDENED.get(device := values.device.type, ()) and torch.is_autocast_enabled(device):
        dtype = torch.float32
    if for_integers is None and not is_inexact(dtype):
        raise RuntimeError(f"{op} needs a floating point or complex dtype, not {dtype}; convert with .float()")
    return values if dtype is own or (own, dtype) in _EXACT else values.to(dtype), dtype


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    is_eligible = x.is_floating_point() and x.dtype is not torch.float64 and torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if is_eligible and torch.is_autocast_enabled(kind) else x.dtype


def autocast(*operands: Any) -> Sequence[Any]:
    """As autocast treats the operands of torch's own matrix products and attention."""
    if not _torch.any_autocast():
        return operands
    with _torch.torch_function_on():
        return [x.to(autocast_dtype(x)) if isinstance(x, torch.Tensor) else x for x in operands]


def require_real(op: str, values: torch.Tensor) -> torch.Tensor:
    if values.is_complex():
        raise RuntimeError(f"{op} is not defined for {values.dtype}; use .abs(), .real or torch.view_as_real")
    return values
