"""Pickling, `torch.save`, deep copies, and the trip to another process.

A saved JaggedTensor is a call of `jagged._serialization.rebuild(version, state)`. That name, and the meaning of
each version's state, are the file format: docs/saving.md describes them, and neither may change.
"""

import array
import copy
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


def _swap_if_big_endian(numbers: "array.array[int]") -> "array.array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def _to_bytes(offsets: torch.Tensor) -> bytes:
    return _swap_if_big_endian(array.array("q", _offsets.host_copy(offsets).tolist())).tobytes()


def _from_bytes(offsets: bytes) -> torch.Tensor:
    return torch.frombuffer(_swap_if_big_endian(array.array("q", offsets)), dtype=torch.int64).clone()


@implements("__reduce_ex__", dispatch=False)
def reduce(func: Any, x: JaggedTensor, protocol: int) -> tuple[Any, ...]:
    # Offsets are bytes, not a tensor: a loader may fill tensors only after `rebuild`, or never (the meta device).
    state = {
        "values": x._values,
        "offsets": _to_bytes(x._offsets),
        "offsets_dtype": x._offsets.dtype,
        "max_len": x.max_len,
        "axes": x._layout.axes,
        "requires_grad": x.requires_grad,
    }
    return rebuild, (FORMAT_VERSION, state)


def rebuild(version: int, state: dict[str, Any]) -> JaggedTensor:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this JaggedTensor was saved in format {version!r}, and this release reads format {FORMAT_VERSION}; "
            "upgrade jagged-tensor"
        )
    try:
        x = _rebuild_version_1(**state)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"this saved JaggedTensor is damaged: {error}") from error
    return x


def _rebuild_version_1(
    values: torch.Tensor,
    offsets: bytes,
    offsets_dtype: torch.dtype,
    max_len: int,
    axes: tuple[int, int],
    requires_grad: bool,
) -> JaggedTensor:
    batch, ragged = axes
    if values.dim() == 0 or batch == ragged or not (0 <= batch <= values.dim() and 0 <= ragged <= values.dim()):
        raise ValueError(f"axes {axes} do not fit values of shape {list(values.shape)}")
    if offsets_dtype not in _offsets.OFFSET_DTYPES or not offsets:
        raise ValueError("the offsets are missing or are not integers")
    layout = _layout.from_host(_from_bytes(offsets), values.size(0), values.device, max_len, "offsets", offsets_dtype)
    x = build(values.detach(), layout.moved(batch, ragged))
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
