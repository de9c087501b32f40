"""Ragged operators on plain tensors, for code that carries its own offsets.

Offsets may be int32, int64 or uint32. They are read from the device and checked the first time that they
are used, and again after an in-place edit. `check=False` skips that read: bad offsets may then give wrong
numbers, but never an access outside a tensor. In a compiled or captured graph the check runs on the device.
"""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from jagged._api.attention import attention
from jagged._api.hstu import hstu_mha
from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_memory_for, require_same_device, require_side, require_size, require_tensor
from jagged._ops import backend
from jagged._ops import cat as _cat
from jagged._ops import padding as _padding
from jagged._ops import square as _square
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

__all__ = [
    "attention",
    "cat",
    "dense_to_jagged",
    "hstu_mha",
    "jagged_dense_elementwise_mul_jagged_out",
    "pack_sequence",
    "unpack_sequence",
]


def _plain(tensor: object, name: str, least_dims: int) -> torch.Tensor:
    if isinstance(tensor, JaggedTensor):
        raise TypeError(f"{name} must be a plain tensor, not a JaggedTensor; pass its values() or use its methods")
    return require_tensor(tensor, name, least_dims)


def _tensor_list(tensors: object, name: str, least_dims: int) -> list[torch.Tensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, not {type(tensors).__name__}")
    return [_plain(tensor, f"{name}[{index}]", least_dims) for index, tensor in enumerate(tensors)]


def _on_backend(name: str | None) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if name is None else backend.backend(backend.require_name(name, "kernel_backend"))


def _require_rows(offsets: torch.Tensor, name: str, rows: int, source: str) -> None:
    if offsets.size(0) != rows + 1:
        raise ValueError(f"{source} is {rows}, so {name} needs {rows + 1} entries, but it has {offsets.size(0)}")


def _require_room(offsets: torch.Tensor, name: str, room: int, source: str) -> None:
    """Raise unless `offsets` are valid and end within `room`."""
    if not offsets_cache.is_readable(offsets):
        offsets_cache.assert_valid(offsets, offsets[-1] <= room, f"{name} must rise from 0 to at most {source}")
    elif (total := offsets_cache.summarize(offsets, name)[0]) > room:
        raise ValueError(f"{name} end at {total}, but {source} is only {room}")


@dynamo_private.allow_in_graph
def pack_sequence(
    inputs: Sequence[torch.Tensor],
    cu_seqlens: torch.Tensor,
    total_tokens: int,
    padding_side: str = "left",
    *,
    kernel_backend: str | None = None,
    check: bool = True,
) -> list[torch.Tensor]:
    """Drop the padding of each input `[B, S, *F]`, giving `[total_tokens, *F]`.

    `padding_side` says where the padding is. Tokens that have no column, and spare tokens, are 0.

    >>> x = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    >>> pack_sequence([x], torch.tensor([0, 2, 2, 3]), 3)
    [tensor([2, 3, 9])]
    """
    tensors, side = _tensor_list(inputs, "inputs", 2), require_side(padding_side)
    total = require_size(total_tokens, "total_tokens")
    packed = []
    with _on_backend(kernel_backend):
        for index, dense in enumerate(tensors):
            offsets = offsets_cache.usable(cu_seqlens, dense.device, "cu_seqlens")
            _require_rows(offsets, "cu_seqlens", dense.size(0), f"inputs[{index}].size(0)")
            if check and index == 0:
                _require_room(offsets, "cu_seqlens", total, "total_tokens")
            require_memory_for(total, dense, 2)
            packed.append(_padding.from_dense(dense, offsets, total, side))
    return packed


@dynamo_private.allow_in_graph
def unpack_sequence(
    inputs: Sequence[torch.Tensor],
    cu_seqlens: torch.Tensor,
    batch_size: int,
    sequence_length: int,
    padding_side: str = "left",
    *,
    kernel_backend: str | None = None,
    check: bool = True,
) -> list[torch.Tensor]:
    """Pad each input `[T, *F]` with zeros, giving `[batch_size, sequence_length, *F]`.

    A row that is too long keeps its last tokens for "left", and its first for "right".

    >>> unpack_sequence([torch.tensor([2, 3, 9])], torch.tensor([0, 2, 2, 3]), 3, 3)[0].tolist()
    [[0, 2, 3], [0, 0, 0], [0, 0, 9]]
    """
    tensors, side = _tensor_list(inputs, "inputs", 1), require_side(padding_side)
    rows, columns = require_size(batch_size, "batch_size"), require_size(sequence_length, "sequence_length")
    unpacked = []
    with _on_backend(kernel_backend):
        for index, values in enumerate(tensors):
            offsets = offsets_cache.usable(cu_seqlens, values.device, "cu_seqlens")
            _require_rows(offsets, "cu_seqlens", rows, "batch_size")
            if check:
                _require_room(offsets, "cu_seqlens", values.size(0), f"the length of inputs[{index}]")
            require_memory_for(rows * columns, values)
            unpacked.append(_padding.to_dense(values, offsets, columns, side))
    return unpacked


@dynamo_private.allow_in_graph
def dense_to_jagged(
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse_offsets: torch.Tensor | None = None,
    jagged_total_length: int | None = None,
    *,
    check: bool = True,
) -> torch.Tensor:
    """The first L_i entries of each row of `dense [B, S, *F]`, as `[jagged_total_length, *F]`.

    `inverse_offsets` gives the row of each token, and is trusted to agree with `offsets`; without it one is
    built and cached. Tokens past S, and spare tokens, are 0.

    >>> dense = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    >>> dense_to_jagged(dense, torch.tensor([0, 2, 2, 3]))
    tensor([1, 2, 7])
    """
    device = _plain(dense, "dense", 2).device
    offsets = offsets_cache.usable(offsets, device, "offsets")
    _require_rows(offsets, "offsets", dense.size(0), "dense.size(0)")
    inverse = None if inverse_offsets is None else offsets_cache.usable(inverse_offsets, device, "inverse_offsets")
    if jagged_total_length is not None:
        total = require_size(jagged_total_length, "jagged_total_length")
        require_memory_for(total, dense, 2)
    elif inverse is not None:
        total = inverse.size(0)
    elif offsets_cache.is_readable(offsets):
        total = offsets_cache.summarize(offsets, "offsets")[0]
    else:
        raise ValueError("inside a compiled or captured graph the total cannot be read; pass jagged_total_length")
    if check:
        _require_room(offsets, "offsets", total, "jagged_total_length")
        if inverse is not None:
            _require_room(offsets, "offsets", inverse.size(0), "the length of inverse_offsets")
    if inverse is not None and inverse.size(0) != total:
        inverse = torch.nn.functional.pad(inverse, (0, total - inverse.size(0)), value=dense.size(0))
    return _padding.from_dense(dense, offsets, total, "right", inverse=inverse)


@dynamo_private.allow_in_graph
def jagged_dense_elementwise_mul_jagged_out(
    x: torch.Tensor,
    y: torch.Tensor,
    x_seq_lengths: torch.Tensor,
    x_offsets: torch.Tensor,
    max_seq_len: int,
    *,
    check: bool = True,
) -> torch.Tensor:
    """Multiply each row's L_i x L_i matrix by the top-left corner of `y`, giving `x`'s shape and dtype.

    `x` holds the matrices row-major, one after another, and `x_offsets` the running sums of L_i squared.
    Entries outside the first `max_seq_len` rows and columns of a matrix give 0.

    >>> y = torch.tensor([[10, 20, 30], [40, 50, 60], [70, 80, 90]])
    >>> lengths, offsets = torch.tensor([2, 0, 1]), torch.tensor([0, 4, 4, 5])
    >>> jagged_dense_elementwise_mul_jagged_out(torch.tensor([1, 2, 3, 4, 5]), y, lengths, offsets, 3)
    tensor([ 10,  40, 120, 200,  50])
    """
    if _plain(x, "x", 1).dim() != 1 or _plain(y, "y", 2).dim() != 2:
        raise ValueError(f"x must be 1-D and y 2-D, but their shapes are {list(x.shape)} and {list(y.shape)}")
    if y.is_complex() and not x.is_complex():
        raise ValueError(f"the result has x's dtype, {x.dtype}, which cannot hold a product with a complex y")
    require_same_device("x * y", (x, y))
    limit = require_size(max_seq_len, "max_seq_len")
    lengths = offsets_cache.usable(x_seq_lengths, x.device, "x_seq_lengths")
    offsets = offsets_cache.usable(x_offsets, x.device, "x_offsets")
    _require_rows(offsets, "x_offsets", lengths.size(0), "the length of x_seq_lengths")
    if check:
        _require_room(offsets, "x_offsets", x.size(0), "the length of x")
        _require_squares(lengths, offsets, y.shape, limit)
    if y.size(0) > limit or y.size(1) > limit:
        y = y[:limit, :limit]
    return _square.square_mul(x, y, lengths, offsets)


def _require_squares(lengths: torch.Tensor, offsets: torch.Tensor, y_shape: torch.Size, limit: int) -> None:
    """Raise unless `offsets` belong to squares of these sides, and `y` covers them as far as `limit`."""
    covered = torch.sym_min(*y_shape)
    if not offsets_cache.is_readable(offsets):
        fits = (offsets.diff() == lengths.long() ** 2) & (lengths >= 0) & (lengths.clamp(max=limit) <= covered)
        torch_private.assert_on_device(fits.all(), "x_offsets must match x_seq_lengths, and y must cover every row")
        return
    about_lengths, about_offsets = offsets_cache.known(lengths), offsets_cache.known(offsets)
    if about_lengths.squared_into != about_offsets.serial:
        sides, sizes = (
            offsets_cache.host_copy(lengths, about_lengths),
            offsets_cache.host_copy(offsets, about_offsets).diff(),
        )
        if (wrong := ((sides * sides != sizes) | (sides < 0)).nonzero()).numel():
            row = int(wrong[0])
            raise ValueError(
                f"x_seq_lengths[{row}] is {int(sides[row])} but x_offsets give that row {int(sizes[row])} elements; "
                "x_offsets must be the running sums of the squared lengths"
            )
        about_lengths.squared_into = about_offsets.serial
    if covered < limit and offsets_cache.summarize(offsets, "x_offsets", about_offsets)[1] > covered * covered:
        needed = min(limit, int(offsets_cache.host_copy(lengths, about_lengths).max()))
        raise ValueError(f"y has shape {list(y_shape)} but must be at least [{needed}, {needed}]")


@dynamo_private.allow_in_graph
def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` on this library's kernel. The result is always new, contiguous memory.

    >>> cat([torch.tensor([[1], [2]]), torch.tensor([[3, 4, 5], [6, 7, 8]])], dim=1).tolist()
    [[1, 3, 4, 5], [2, 6, 7, 8]]
    """
    if isinstance(tensors, (list, tuple)) and any(isinstance(tensor, JaggedTensor) for tensor in tensors):
        return torch.cat(list(tensors), dim)
    plain = _tensor_list(tensors, "tensors", 1)
    if not plain:
        raise ValueError("cat: tensors must not be empty")
    return _cat.checked_cat(plain, dim)
