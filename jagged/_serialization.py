"""Pickling, `torch.save` and deep copies.

A saved JaggedTensor is a call of `jagged._serialization.rebuild(version, state)`. That name, and the meaning of
each version's state, are the file format: docs/saving.md describes them, and neither may change.
"""

import array
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from jagged import _layout, _offsets
from jagged._routing import implements
from jagged._tensor import JaggedTensor, build

FORMAT_VERSION = 1


def _swap_if_big_endian(numbers: "array.array[int]") -> "array.array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


@implements("__reduce_ex__", dispatch=False)
def reduce(func: Any, x: JaggedTensor, protocol: int) -> tuple[Any, ...]:
    # Offsets are bytes, not a tensor: a loader may fill tensors only after `rebuild`, or never (the meta device).
    offsets = array.array("q", _offsets.host_copy(x._offsets).tolist())
    state = {
        "values": x._values,
        "offsets": _swap_if_big_endian(offsets).tobytes(),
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
    host = torch.frombuffer(_swap_if_big_endian(array.array("q", offsets)), dtype=torch.int64).clone()
    layout = _layout.from_host(host, values.size(0), values.device, max_len, "offsets", offsets_dtype)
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


torch.serialization.add_safe_globals([rebuild])
