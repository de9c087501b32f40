"""The dtype in which torch would compute an operator, for rules that never call its kernel.

Which operators autocast covers differs by device and by release, so that is asked of torch's dispatcher. A rule
only says which way its operator goes if it is covered: `autocast` lowers the precision, and `widened` raises it.
"""

import contextlib
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from jagged._base import torch_private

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
    elif own in _HALVES:
        dtype = widened_dtype(op, own, values.device)
    if for_integers is None and not is_inexact(dtype):
        raise RuntimeError(f"{op} needs a floating point or complex dtype, not {dtype}; convert with .float()")
    return values if dtype is own or (own, dtype) in _EXACT else values.to(dtype), dtype


def is_autocast(op: str, device: torch.device) -> bool:
    """Whether autocast is on for this device, and has a policy there for the ATen operator of this name."""
    return _is_autocast_on(device.type) and torch_private.autocast_covers(op, device.type)


def _is_autocast_on(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def widened_dtype(op: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """For an operator that autocast runs in float32, if it covers it."""
    return torch.float32 if dtype in _HALVES and is_autocast(op, device) else dtype


def widened(op: str, x: Any) -> Any:
    """An argument of such an operator, as autocast would pass it on."""
    if not isinstance(x, torch.Tensor) or (dtype := widened_dtype(op, x.dtype, x.device)) is x.dtype:
        return x
    with torch_private.torch_function_on():
        return x.to(dtype)


def promoted(op: str, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
    """For an operator that autocast runs in the widest dtype of its operands, if it covers it."""
    if not (all(x.is_floating_point() for x in operands) and is_autocast(op, operands[0].device)):
        return operands
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands])
    with torch_private.torch_function_on():
        return [x if dtype is torch.float64 else x.to(dtype) for x in operands]


def autocast_off(device: torch.device, wanted: bool = True) -> AbstractContextManager[Any]:
    """For an operator that autocast does not lower, but whose rule is made of some that it would."""
    is_on = wanted and _is_autocast_on(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    kind, is_eligible = x.device.type, x.is_floating_point() and x.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if is_eligible and _is_autocast_on(kind) else x.dtype


def autocast(*operands: Any) -> Sequence[Any]:
    """As autocast treats the operands of torch's own matrix products and attention."""
    if not torch_private.any_autocast():
        return operands
    with torch_private.torch_function_on():
        return [x.to(autocast_dtype(x)) if isinstance(x, torch.Tensor) else x for x in operands]


def require_real(op: str, values: torch.Tensor) -> torch.Tensor:
    if values.is_complex():
        raise RuntimeError(f"{op} is not defined for {values.dtype}; use .abs(), .real or torch.view_as_real")
    return values
