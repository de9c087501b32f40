"""The state in a saved file: its fields in each version, and its checksum. docs/saving.md is the specification."""

import array
import functools
import json
import numbers
import reprlib
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from jagged._serialization.structure import Parts, Ragged, unmerged_axes
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

VERSION = 2

State = dict[str, Any]
Fields = dict[str, tuple[str, Callable[[Any], bool]]]  # for each key, what it must hold: in words, and as a test


def encode(parts: Parts, attributes: dict[str, Any]) -> State:
    # Offsets are bytes, not a tensor: a loader may fill tensors only after `rebuild`, or never (the meta device).
    ragged = tuple(
        {"offsets": offsets_to_bytes(offsets), "dtype": offsets.dtype, "bound": bound, "parent": parent}
        for offsets, bound, parent in parts.ragged
    )
    state = {
        "values": parts.values,
        "batch": parts.batch,
        "ragged": ragged,
        "axes": parts.axes,
        "requires_grad": parts.requires_grad,
        "is_parameter": parts.is_parameter,
        "attributes": attributes,
    }
    return state | {"checksum": checksum(state)}


def decode(version: int, state: State) -> tuple[Parts, dict[str, Any]]:
    """The inverse of `encode`, for any version. `structure.assemble` checks the parts against each other."""
    if type(version) is not int or version < 1:
        raise damaged(f"{version!r} is no format version")
    if version > VERSION:
        raise ValueError(
            f"this JaggedTensor was saved in format {version}, and this release reads formats up to {VERSION}; "
            "upgrade jagged-tensor"
        )
    if version == 1:
        state = _migrate_version_1(state)
    else:
        _require_fields(state, _FIELDS, "its state")
        for axis in state["ragged"]:
            _require_fields(axis, _RAGGED_FIELDS, "a ragged axis")
        if state["checksum"] != checksum(state):
            raise damaged("its offsets, shape, dtype or flags do not match their checksum")
    values = state["values"]
    load = functools.cache(offsets_from_bytes)  # the two axes of square matrices go on sharing their offsets
    ragged = tuple(
        Ragged(load(axis["offsets"], values.device, axis["dtype"]), axis["bound"], axis["parent"])
        for axis in state["ragged"]
    )
    parts = Parts(values, state["batch"], ragged, state["axes"], state["requires_grad"], state["is_parameter"])
    return parts, state["attributes"]


def checksum(state: State) -> int:
    """The CRC-32 of a version 2 state, but for the contents of its values and attributes.

    It is taken over JSON, since the bytes of a pickle depend on the protocol and on which objects are shared.
    """
    values, ragged = state["values"], state["ragged"]
    header = [
        2,
        list(values.shape),
        str(values.dtype),
        state["batch"],
        [[len(axis["offsets"]), str(axis["dtype"]), axis["bound"], axis["parent"]] for axis in ragged],
        state["axes"],
        state["requires_grad"],
        state["is_parameter"],
        sorted(state["attributes"]),
    ]
    text = json.dumps(header, separators=(",", ":"))
    return zlib.crc32(b"".join([text.encode("ascii"), *(axis["offsets"] for axis in ragged)]))


def damaged(fault: str) -> ValueError:
    return ValueError(f"this saved JaggedTensor is damaged: {fault}")


def offsets_to_bytes(offsets: torch.Tensor) -> bytes:
    return _swap_if_big_endian(array.array("q", offsets_cache.host_copy(offsets).tolist())).tobytes()


def offsets_from_bytes(data: bytes, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    words = _swap_if_big_endian(array.array("q", data))
    if words[-1] > torch.iinfo(dtype).max:
        raise damaged(f"offsets of {dtype} cannot count {words[-1]} values")
    return offsets_cache.from_host(torch.frombuffer(words, dtype=torch.int64).clone(), device, dtype)


def _swap_if_big_endian(words: "array.array[int]") -> "array.array[int]":
    if sys.byteorder == "big":
        words.byteswap()
    return words


def _migrate_version_1(state: State) -> State:
    _require_fields(state, _VERSION_1_FIELDS, "its state")
    values, offsets, positions = state["values"], state["offsets"], state["axes"]
    if positions[0] == positions[1] or max(positions) > values.dim():
        raise damaged(f"axes {positions} do not fit values of shape {list(values.shape)}")
    axis = {"offsets": offsets, "dtype": state["offsets_dtype"], "bound": int(state["max_len"]), "parent": None}
    return {
        "values": values,
        "batch": (len(offsets) // 8 - 1,),
        "ragged": (axis,),
        "axes": unmerged_axes(positions, values.dim() + 1),
        "requires_grad": state["requires_grad"],
        "is_parameter": False,
        "attributes": {},
    }


def _require_fields(record: Any, fields: Fields, what: str) -> None:
    if not isinstance(record, dict) or record.keys() != fields.keys():
        found = list(record) if isinstance(record, dict) else type(record).__name__
        raise damaged(f"{what} must be a dict of {list(fields)}, not {found}")
    for name, (expected, is_valid) in fields.items():
        if not is_valid(record[name]):
            raise damaged(f"{name} must be {expected}, not {reprlib.repr(record[name])}")


def _is_plain(values: Any) -> bool:
    is_tensor = isinstance(values, torch.Tensor) and not isinstance(values, JaggedTensor)
    return is_tensor and values.layout is torch.strided and not values.is_nested and values.dim() > 0


def _is_count(number: Any) -> bool:
    return type(number) is int and number >= 0


def _is_integral_count(number: Any) -> bool:
    return isinstance(number, numbers.Integral) and int(number) >= 0


def _is_factor(factor: Any) -> bool:
    return type(factor) is tuple and len(factor) == 2 and type(factor[0]) is str and _is_count(factor[1])


def _tuple_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda items: type(items) is tuple and all(map(is_item, items))


_FLAG = "a bool", lambda flag: type(flag) is bool
_FIELDS: Fields = {
    "values": ("a plain tensor with an axis or more", _is_plain),
    "batch": ("a tuple of integers from 0", _tuple_of(_is_count)),
    "ragged": ("a tuple", lambda axes: type(axes) is tuple),
    "axes": ("a tuple of factors for each axis", _tuple_of(_tuple_of(_is_factor))),
    "requires_grad": _FLAG,
    "is_parameter": _FLAG,
    "attributes": ("a dict by name", lambda named: type(named) is dict and all(type(name) is str for name in named)),
    "checksum": ("an integer from 0", _is_count),
}
_RAGGED_FIELDS: Fields = {
    "offsets": ("the bytes of 64-bit integers", lambda data: type(data) is bytes and len(data) % 8 == 0 < len(data)),
    "dtype": ("torch.int32 or torch.int64", lambda dtype: any(dtype is own for own in offsets_cache.OFFSET_DTYPES)),
    "bound": ("an integer from 0", _is_count),
    "parent": ("None or an integer from 0", lambda parent: parent is None or _is_count(parent)),
}
_VERSION_1_FIELDS: Fields = {
    "values": _FIELDS["values"],
    "offsets": _RAGGED_FIELDS["offsets"],
    "offsets_dtype": _RAGGED_FIELDS["dtype"],
    "max_len": ("an integer from 0", _is_integral_count),
    "axes": ("two integers from 0", lambda axes: _tuple_of(_is_integral_count)(axes) and len(axes) == 2),
    "requires_grad": _FLAG,
}
