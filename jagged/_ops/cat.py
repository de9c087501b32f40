"""Concatenate plain tensors along an axis, and ragged ones row by row."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import positive_dim, require_same_device
from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import needs_history, on_saved_backend, registered, save


def _fake_cat(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    return tensors[0].new_empty(shape)


@registered("cat(Tensor[] tensors, int dim) -> Tensor", _fake_cat)
def _cat(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return launchers_for(tensors[0]).cat_fwd(tensors, dim)


def _indices(offsets: list[torch.Tensor], totals: Sequence[int]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Offsets of one dtype, and their inverses."""
    inverses = list(map(inverse_offsets, offsets, totals))
    for part in offsets:
        if part.dtype is not offsets[0].dtype:
            return [part.long() for part in offsets], inverses
    return offsets, inverses


@registered("cat_rows(Tensor[] parts, Tensor[] offsets) -> Tensor", lambda parts, offsets: _fake_cat(parts, 0))
def _cat_rows(parts: list[torch.Tensor], offsets: list[torch.Tensor]) -> torch.Tensor:
    return launchers_for(parts[0]).cat_rows_fwd(parts, *_indices(offsets, [part.shape[0] for part in parts]))


@registered(
    "split_rows(Tensor joined, Tensor[] offsets, SymInt[] totals) -> Tensor[]",
    lambda joined, offsets, totals: [joined.new_empty((total, *joined.shape[1:])) for total in totals],
)
def _split_rows(joined: torch.Tensor, offsets: list[torch.Tensor], totals: list[int]) -> list[torch.Tensor]:
    return launchers_for(joined).cat_rows_bwd(joined, *_indices(offsets, totals))


class _Cat(Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.arguments = [tensor.size(dim) for tensor in tensors], dim
        return _cat(list(tensors), dim)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, *grad.split_with_sizes(*ctx.arguments)


class _CatRows(Function):
    @staticmethod
    def forward(ctx: Any, offsets: list[torch.Tensor], *parts: torch.Tensor) -> torch.Tensor:
        save(ctx, *offsets)
        ctx.totals = [part.size(0) for part in parts]
        return _cat_rows(list(parts), offsets)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        split = _SplitRows.apply if needs_history(grad) else _split_rows
        return None, *split(grad, list(ctx.saved_tensors), ctx.totals)


class _SplitRows(Function):
    @staticmethod
    def forward(ctx: Any, joined: torch.Tensor, offsets: list[torch.Tensor], totals: list[int]) -> Any:
        save(ctx, *offsets)
        return tuple(_split_rows(joined, offsets, totals))

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return cat_rows(list(grads), list(ctx.saved_tensors)), None, None


def promoted(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors in their common dtype."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return list(tensors)
    dtype = functools.reduce(torch.promote_types, dtypes)
    return [tensor.to(dtype) for tensor in tensors]


def is_placeholder(tensor: torch.Tensor) -> bool:
    """`torch.cat` lets a tensor of shape `[0]` stand beside any others."""
    return tensor.dim() == 1 and tensor.size(0) == 0


def require_same_sizes(tensors: Sequence[torch.Tensor], free_dims: Sequence[int]) -> None:
    first = list(tensors[0].shape)
    for index in range(1, len(tensors)):
        shape = list(tensors[index].shape)
        if len(shape) == len(first):
            for dim in free_dims:
                shape[dim] = first[dim]
        if shape != first:
            raise ValueError(
                f"cat: tensors must agree in every size but the joined one; tensor 0 has shape {first} "
                f"and tensor {index} has {list(tensors[index].shape)}"
            )


def checked_cat(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """`torch.cat` for plain tensors, with its checks and promotion."""
    require_same_device("cat", tensors)
    tensors = promoted(tensors)
    model = next((tensor for tensor in tensors if not is_placeholder(tensor)), tensors[0])
    dim = positive_dim(dim, model.dim(), "cat")
    empty = (*model.shape[:dim], 0, *model.shape[dim + 1 :])
    tensors = [tensor.view(empty) if is_placeholder(tensor) else tensor for tensor in tensors]
    require_same_sizes(tensors, (dim,))
    return cat(tensors, dim)


def cat(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """The tensors share a dtype and every size but `dim`, which is not negative."""
    return _Cat.apply(dim, *tensors) if needs_history(*tensors) else _cat(tensors, dim)


def cat_rows(parts: list[torch.Tensor], offsets: list[torch.Tensor]) -> torch.Tensor:
    """Values whose row i is row i of each part in turn. The parts share a dtype and features."""
    return _CatRows.apply(offsets, *parts) if needs_history(*parts) else _cat_rows(parts, offsets)
