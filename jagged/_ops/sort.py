"""Rearrange each row of `values [T, *F]`: sort it, keep its first values in order, flip it or roll it."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_if_built
from jagged._ops.library import memo_of, needs_history, on_saved_backend, registered, save
from jagged._ops.segmented import Rows, launchers_along_rows
from jagged_kernels import reference


@registered(
    "pick_bwd(Tensor grad, Tensor positions, Tensor offsets, SymInt? total) -> Tensor",
    lambda grad, positions, offsets, total: grad.new_empty(grad.shape if total is None else (total, *grad.shape[2:])),
)
def _pick_bwd(grad: torch.Tensor, positions: torch.Tensor, offsets: torch.Tensor, total: int | None) -> torch.Tensor:
    return launchers_along_rows(grad, grad.dtype).pick_bwd(grad, positions, offsets, total)


class _Picked(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, results: list[torch.Tensor], offsets: torch.Tensor, is_dense: bool
    ) -> Any:
        save(ctx, results[1], offsets)
        ctx.total, ctx.is_single = values.size(0) if is_dense else None, is_dense and results[0].dim() == values.dim()
        return results[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        positions, offsets = ctx.saved_tensors
        if ctx.is_single:
            grad, positions = grad.unsqueeze(1), positions.unsqueeze(1)
        run = reference.pick_bwd if needs_history(grad) else _pick_bwd
        return run(grad, positions, offsets, ctx.total), None, None, None


def with_history(
    values: torch.Tensor, results: list[torch.Tensor], offsets: torch.Tensor, is_dense: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`results` are entries of `values` and their positions: `[T, *F]`, or if dense `[B, K, *F]` or `[B, *F]`."""
    return _Picked.apply(values, results, offsets, is_dense) if needs_history(values) else results[0], results[1]


def _fake_sort(values: torch.Tensor, offsets: torch.Tensor, max_len: int, descending: bool, kept: int | None) -> Any:
    shape = values.shape if kept is None else (offsets.size(0) - 1, kept, *values.shape[1:])
    return [values.new_empty(shape), values.new_empty(shape, dtype=torch.int64)]


@registered(
    "sort(Tensor values, Tensor offsets, SymInt max_len, bool descending, SymInt? kept) -> Tensor[]", _fake_sort
)
def _sort(values: torch.Tensor, offsets: torch.Tensor, max_len: int, descending: bool, kept: int | None) -> Any:
    launchers = launchers_along_rows(values, values.dtype)
    return launchers.sort_fwd(values, offsets, descending, kept, max_len, memo_of(offsets))


def sort(
    values: torch.Tensor, rows: Rows, descending: bool, kept: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stable. The values and their positions, `[T, *F]`; or the first `kept` of each row, `[B, kept, *F]`."""
    return with_history(values, _sort(values.detach(), *rows, descending, kept), rows.offsets, kept is not None)


@registered(
    "reorder(Tensor values, Tensor offsets, SymInt? shift) -> Tensor",
    lambda values, offsets, shift: values.new_empty(values.shape),
)
def _reorder(values: torch.Tensor, offsets: torch.Tensor, shift: int | None) -> torch.Tensor:
    return launchers_for(values).reorder_fwd(values, offsets, shift, inverse_if_built(offsets, values.size(0)))


class _Reorder(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, offsets: torch.Tensor, shift: int | None) -> torch.Tensor:
        save(ctx, offsets)
        ctx.back = None if shift is None else -shift
        return _reorder(values, offsets, shift)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return reorder(grad, ctx.saved_tensors[0], ctx.back), None, None


def reorder(values: torch.Tensor, offsets: torch.Tensor, shift: int | None) -> torch.Tensor:
    """Each row rolled by `shift`, or flipped if that is None."""
    return _Reorder.apply(values, offsets, shift) if needs_history(values) else _reorder(values, offsets, shift)
