"""Move between values `[T, *F]` and a dense `[B, S, *F]`. The two directions are each other's gradient.

`jagged_kernels.padding.from_dense` defines the placements: "right", "left", "row" and "column".
"""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import ARITHMETIC_DTYPES, memo_of, needs_history, on_saved_backend, registered, save

PADDED = ("right", "left")


def _dense_like(values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str) -> torch.Tensor:
    return values.new_empty((1 if placement == "column" else offsets.size(0) - 1, columns, *values.shape[1:]))


@registered(
    "to_dense(Tensor values, Tensor offsets, SymInt columns, str placement, Scalar fill) -> Tensor",
    lambda values, offsets, columns, placement, fill: _dense_like(values, offsets, columns, placement),
)
def _to_dense(values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex) -> torch.Tensor:
    return launchers_for(values).to_dense_fwd(values, offsets, columns, placement, fill)


@registered(
    "from_dense(Tensor dense, Tensor offsets, SymInt total, str placement, Tensor? inverse) -> Tensor",
    lambda dense, offsets, total, placement, inverse: dense.new_empty((total, *dense.shape[2:])),
)
def _from_dense(
    dense: torch.Tensor, offsets: torch.Tensor, total: int, placement: str, inverse: torch.Tensor | None
) -> torch.Tensor:
    inverse = inverse_offsets(offsets, total) if inverse is None else inverse.contiguous()
    return launchers_for(dense).from_dense_fwd(dense, offsets, inverse, placement)


def _fake_combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
) -> list[torch.Tensor]:
    return [_dense_like(grad, offsets, columns, placement), *([grad.new_empty(grad.shape)] * values_need_grad)]


@registered(
    "combine_bwd(Tensor grad, Tensor? values, Tensor? dense, Tensor offsets, str op, str placement, "
    "SymInt max_len, SymInt columns, bool values_need_grad) -> Tensor[]",
    _fake_combine_bwd,
)
def combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
) -> list[torch.Tensor]:
    """The dense operand's gradient, then the values' if asked. Not differentiable."""
    launchers = launchers_for(grad, grad.dtype in ARITHMETIC_DTYPES)
    values_grad, dense_grad = launchers.combine_bwd(
        grad, values, dense, offsets, op, placement, max_len, columns, values_need_grad, memo_of(offsets)
    )
    return [dense_grad, values_grad] if values_need_grad else [dense_grad]


def _scatter(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, max_len: int, fill: complex
) -> torch.Tensor:
    if placement in PADDED:
        return _to_dense(values, offsets, columns, placement, fill)
    # Adding a dense operand sends it the plain sum of the gradient.
    return combine_bwd(values, None, None, offsets, "add", placement, max_len, columns, False)[0]


class _ToDense(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, max_len: int, fill: complex
    ) -> torch.Tensor:
        save(ctx, offsets)
        ctx.arguments = values.size(0), placement, max_len
        return _scatter(values, offsets, columns, placement, max_len, fill)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return from_dense(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 5


class _FromDense(Function):
    @staticmethod
    def forward(
        ctx: Any,
        dense: torch.Tensor,
        offsets: torch.Tensor,
        total: int,
        placement: str,
        max_len: int,
        inverse: torch.Tensor | None,
    ) -> torch.Tensor:
        save(ctx, offsets)
        ctx.arguments = dense.size(1), placement, max_len
        return _from_dense(dense, offsets, total, placement, inverse)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return to_dense(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 5


def to_dense(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, max_len: int = 0, fill: complex = 0
) -> torch.Tensor:
    """Write each token to its dense entry. Tokens that share one ("row", "column") are summed.

    `max_len`, a bound on the lengths, matters only for "row".
    """
    if needs_history(values):
        return _ToDense.apply(values, offsets, columns, placement, max_len, fill)
    return _scatter(values, offsets, columns, placement, max_len, fill)


def from_dense(
    dense: torch.Tensor,
    offsets: torch.Tensor,
    total: int,
    placement: str,
    max_len: int = 0,
    inverse: torch.Tensor | None = None,
) -> torch.Tensor:
    """Read each of `total` tokens from its dense entry, or 0 if it has none."""
    if needs_history(dense):
        return _FromDense.apply(dense, offsets, total, placement, max_len, inverse)
    return _from_dense(dense, offsets, total, placement, inverse)
