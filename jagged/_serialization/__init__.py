"""Pickling, `torch.save`, deep copies, and the trip to another process.

A saved JaggedTensor is a call of `jagged._serialization.rebuild(version, state)`. That name, and the meaning of
each version's state, are the file format: docs/saving.md describes them, and neither may change.
"""

import array
import copy
import math
import numbers
import reprlib
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from jagged import _layout, _offsets
from jagged._bridge import build
from jagged._routing import implements
from jagged._tensor import JaggedTensor

FORMAT_VERSION = 1


def _swap_if_big_endian(words: "array.array[int]") -> "array.array[int]":
    if sys.byteorder == "big":
        words.byteswap()
    return words


def _to_bytes(offsets: torch.Tensor) -> bytes:
    return _swap_if_big_endian(array.array("q", _offsets.host_copy(offsets).tolist())).tobytes()


def _from_bytes(offsets: bytes) -> torch.Tensor:
    return torch.frombuffer(_swap_if_big_endian(array.array("q", offsets)), dtype=torch.int64).clone()


@implements("__reduce_ex__", dispatch=False)
def reduce(func: Any, x: JaggedTensor, protocol: int) -> tuple[Any, ...]:
    offsets = x._offsets
    try:
        _layout.check_rows(offsets, x._values.size(0), x.max_len, "offsets", _offsets.known(offsets))
    except ValueError as error:
        raise ValueError(f"this JaggedTensor cannot be saved, as it would not load: {error}") from None
    # Offsets are bytes, not a tensor: a loader may fill tensors only after `rebuild`, or never (the meta device).
    state = {
        "values": x._values,
        "offsets": _to_bytes(offsets),
        "offsets_dtype": offsets.dtype,
        "max_len": int(x.max_len),  # a NumPy integer would fail a `weights_only` load
        "axes": tuple(map(int, x._layout.axes)),
        "requires_grad": x.requires_grad,
    }
    return rebuild, (FORMAT_VERSION, state)


def rebuild(version: int, state: dict[str, Any]) -> JaggedTensor:
    if type(version) is not int or version < 1:
        raise _damaged(f"{version!r} is no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this JaggedTensor was saved in format {version}, and this release reads format {FORMAT_VERSION}; "
            "upgrade jagged-tensor"
        )
    if not isinstance(state, dict) or state.keys() != _FIELDS.keys():
        found = list(state) if isinstance(state, dict) else type(state).__name__
        raise _damaged(f"its state must be a dict of {list(_FIELDS)}, not {found}")
    for name, (expected, is_valid) in _FIELDS.items():
        if not is_valid(state[name]):
            raise _damaged(f"{name} must be {expected}, not {reprlib.repr(state[name])}")
    return _rebuild_version_1(**state)


def _damaged(fault: str) -> ValueError:
    return ValueError(f"this saved JaggedTensor is damaged: {fault}")


def _is_count(number: Any) -> bool:
    return isinstance(number, numbers.Integral) and int(number) >= 0


def _is_plain(values: Any) -> bool:
    is_tensor = isinstance(values, torch.Tensor) and not isinstance(values, JaggedTensor)
    return is_tensor and values.layout is torch.strided and not values.is_nested and values.dim() > 0


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "values": ("a plain tensor with an axis or more", _is_plain),
    "offsets": ("the bytes of 64-bit integers", lambda data: type(data) is bytes and len(data) % 8 == 0 < len(data)),
    "offsets_dtype": ("torch.int32 or torch.int64", lambda dtype: any(dtype is own for own in _offsets.OFFSET_DTYPES)),
    "max_len": ("an integer from 0", _is_count),
    "axes": ("two integers from 0", lambda axes: type(axes) is tuple and len(axes) == 2 and all(map(_is_count, axes))),
    "requires_grad": ("a bool", lambda flag: type(flag) is bool),
}


def _rebuild_version_1(
    values: torch.Tensor,
    offsets: bytes,
    offsets_dtype: torch.dtype,
    max_len: int,
    axes: tuple[int, int],
    requires_grad: bool,
) -> JaggedTensor:
    host, (total, *features) = _from_bytes(offsets), values.shape
    if axes[0] == axes[1] or max(axes) > values.dim():
        raise _damaged(f"axes {axes} do not fit values of shape {list(values.shape)}")
    if total > torch.iinfo(offsets_dtype).max:
        raise _damaged(f"offsets of {offsets_dtype} cannot count {total} values")
    if math.prod(max(int(size), 1) for size in (host.size(0) - 1, max_len, *features)) >= 2**63:
        raise _damaged(f"max_len is {max_len}, which gives a shape too large for 64-bit sizes")
    if requires_grad and not (values.is_floating_point() or values.is_complex()):
        raise _damaged(f"values of {values.dtype} cannot require gradients")
    try:
        layout = _layout.from_host(host, total, values.device, max_len, "offsets", offsets_dtype)
    except ValueError as error:
        raise _damaged(str(error).partition(";")[0]) from None  # the rest is advice on building a tensor
    x = build(values.detach(), layout.moved(*axes))
    x.requires_grad_(requires_grad)
    return x


@implements("__deepcopy__", dispatch=False)
def deepcopy(func: Any, x: JaggedTensor, memo: dict[int, Any]) -> JaggedTensor:
    def copy_layout(x: JaggedTensor) -> _layout.Layout:
        return x._layout._replace(offsets=_offsets.copied(x._offsets, lambda offsets: copy.deepcopy(offsets, memo)))

    return copy_leaf(x, memo, copy_layout)


def copy_leaf(x: JaggedTensor, memo: dict[int, Any], copy_layout: Callable[[Any], Any]) -> JaggedTensor:
    if not x.is_leaf:
        raise RuntimeError("only a JaggedTensor that is a graph leaf can be deep-copied; detach() it first")
    twin = build(copy.deepcopy(x._values, memo), copy_layout(x), x.stride())
    twin.requires_grad_(x.requires_grad)
    if x.grad is not None:
        twin.grad = copy_leaf(x.grad, memo, copy_layout)  # type: ignore[arg-type]
    vars(twin).update({key: copy.deepcopy(item, memo) for key, item in vars(x).items() if key not in vars(twin)})
    return twin


class _Parcel:
    """Offsets on their way to another process. A pickler sends an object once, however many tensors refer to it.

    They go as bytes: shared memory would cost a file descriptor, and hide one process's edits from the other's caches.
    """

    def __init__(self, offsets: torch.Tensor) -> None:
        self.offsets = offsets

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_offsets, (_to_bytes(self.offsets), self.offsets.device, self.offsets.dtype)


_parcels: weakref.WeakValueDictionary[int, _Parcel] = weakref.WeakValueDictionary()  # alive while a pickler runs


def _send(x: JaggedTensor) -> tuple[Any, ...]:
    """For multiprocessing's queues, where unlike in a file the tensors of a batch go on sharing their offsets."""
    parcel = _parcels.setdefault(id(x._offsets), _Parcel(x._offsets))
    return _receive, (x._values, parcel, x.max_len, x._layout.axes, x.requires_grad)


def _receive_offsets(offsets: bytes, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return _offsets.from_host(_from_bytes(offsets), device, dtype)


def _receive(
    values: torch.Tensor, offsets: torch.Tensor, max_len: int, axes: tuple[int, int], requires_grad: bool
) -> JaggedTensor:
    _layout.check_rows(offsets, values.size(0), max_len, "offsets", _offsets.known(offsets))
    x = build(values.detach(), _layout.Layout(offsets, offsets.size(0) - 1, max_len, axes))
    x.requires_grad_(requires_grad)
    return x


torch.serialization.add_safe_globals([rebuild])
ForkingPickler.register(JaggedTensor, _send)
