"""Multiply flat square data by the corner of one shared matrix."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets, longest_first
from jagged._ops.library import ARITHMETIC_DTYPES, needs_history, on_saved_backend, registered, save, wide_dtype
from jagged_kernels.common import tuning


def _launchers(x: torch.Tensor, y: torch.Tensor) -> Any:
    computable = x.dtype in ARITHMETIC_DTYPES and (y.dtype in ARITHMETIC_DTYPES or y.dtype is torch.bool)
    return launchers_for(x, computable)


@registered(
    "square_mul(Tensor x, Tensor y, Tensor lengths, Tensor offsets) -> Tensor",
    lambda x, y, lengths, offsets: x.new_empty(x.shape),
)
def _square_mul(x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    tile = tuning.active.square_tile
    tile_rows = inverse_offsets(offsets, tuning.ceil_div(x.size(0), tile) + 1, tile)
    return _launchers(x, y).square_mul_fwd(x, y, lengths, offsets, tile_rows, tile)


@registered(
    "square_sum(Tensor a, Tensor b, Tensor lengths, Tensor offsets, SymInt height, SymInt width) -> Tensor",
    lambda a, b, lengths, offsets, height, width: a.new_empty((height, width), dtype=wide_dtype(a.dtype)),
)
def _square_sum(
    a: torch.Tensor, b: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor, height: int, width: int
) -> torch.Tensor:
    return _launchers(a, b).square_mul_bwd(a, b, lengths, offsets, longest_first(offsets), height, width)


class _SquareMul(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor) -> Any:
        save(ctx, x if ctx.needs_input_grad[1] else None, y, lengths, offsets)
        return _square_mul(x, y, lengths, offsets)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, y, *structure = ctx.saved_tensors
        x_grad = square_mul(grad, y.conj(), *structure) if ctx.needs_input_grad[0] else None
        y_grad = _SquareSum.apply(grad, x.conj(), *structure, *y.shape) if ctx.needs_input_grad[1] else None
        return x_grad, y_grad.real if y_grad is not None and not y.is_complex() else y_grad, None, None


class _SquareSum(Function):
    """The sum over rows of `a_i * b_i`, each in the corner of one `[height, width]` matrix."""

    @staticmethod
    def forward(
        ctx: Any,
        a: torch.Tensor,
        b: torch.Tensor,
        lengths: torch.Tensor,
        offsets: torch.Tensor,
        height: int,
        width: int,
    ) -> Any:
        save(ctx, a, b, lengths, offsets)
        return _square_sum(a, b, lengths, offsets, height, width)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        a, b, *structure = ctx.saved_tensors
        return square_mul(b.conj(), grad, *structure), square_mul(a.conj(), grad, *structure), *[None] * 4


def square_mul(x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Each square of `x` times the corner of `y`, in `x`'s dtype; 0 outside `y`."""
    if needs_history(x, y):
        return _SquareMul.apply(x, y, lengths, offsets)
    return _square_mul(x, y, lengths, offsets)
