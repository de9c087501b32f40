"""Reduce each row of `values [T, *F]` to one entry of `[B, *F]`. An empty row gives the identity."""

from typing import Any

import torch

from jagged._base.dynamo_private import guard_or_false
from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, save, wide_dtype
from jagged._ops.scan import previous, scan
from jagged._ops.segmented import Rows, run_reduce, run_reduce_bwd, run_row_map, run_select
from jagged._ops.sort import with_history
from jagged_kernels.common.formulas import ROW_MAPS
from jagged_kernels.common.reduction_dtypes import extreme_value
from jagged_kernels.common.tokens import as_bits, per_token


def _row_map(values: torch.Tensor, statistics: list[torch.Tensor], rows: Rows, op: str) -> torch.Tensor:
    """A gradient from one kernel; or in steps, if it is to have a gradient of its own."""
    if not needs_history(values, *statistics):
        return run_row_map(values, None, statistics, *rows, op, values.dtype)
    return ROW_MAPS[op](values, None, *[rows.repeat(part, values.size(0)) for part in statistics]).to(values.dtype)


class _Sum(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype
    ) -> torch.Tensor:
        save(ctx, offsets)
        ctx.arguments = max_len, op, values.size(0), values.dtype
        return run_reduce(values, None, offsets, max_len, op, None, dtype)[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        max_len, op, total, dtype = ctx.arguments
        rows = Rows(ctx.saved_tensors[0], max_len)
        if op == "mean":
            if not needs_history(grad):
                return run_reduce_bwd(grad, [], *rows, total, dtype), *[None] * 4
            grad = grad / rows.lengths(grad, wide_dtype(dtype)).clamp(min=1)  # half precision cannot count
        return rows.repeat(grad.to(dtype), total), *[None] * 4


class _Reduce(Function):
    """The reductions whose gradient depends on the values."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype
    ) -> torch.Tensor:
        results = run_reduce(values, None, offsets, max_len, f"{op}_ties" if op in ("max", "min") else op, None, dtype)
        save(ctx, values, offsets, *(results if op != "prod" else ()))
        ctx.arguments = max_len, op
        return results[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (values, offsets, *results), (max_len, op) = ctx.saved_tensors, ctx.arguments
        rows = Rows(offsets, max_len)
        if op == "prod":
            wide = wide_dtype(grad.dtype)
            before, after = (previous(scan(values, rows, op, wide, way), rows, way, 1) for way in (False, True))
            found = (rows.repeat(grad, values.size(0)) * (before * after).conj()).to(values.dtype)
        elif op == "logsumexp":
            found = _row_map(values, [results[0], grad], rows, "logsumexp_bwd")
        elif not needs_history(values, grad):
            found = run_reduce_bwd(grad, [values, *results], *rows, values.size(0), values.dtype)
        else:
            extreme, ties = results
            ties = ties.masked_fill(rows.lengths(ties) == 0, 1)  # an empty row must not pass 0 / 0 back
            found = _row_map(values, [extreme.detach(), grad / ties], rows, "extreme_bwd")
        return found, *[None] * 4


def reduce(values: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype) -> torch.Tensor:
    """`op` is "sum", "mean", "prod", "max", "min" or "logsumexp". `dtype` is at least as wide as the values'."""
    is_linear = op in ("sum", "mean")
    if is_linear and values.is_complex():
        return torch.view_as_complex(reduce(torch.view_as_real(values.resolve_conj()), rows, op, dtype.to_real()))
    if not needs_history(values):
        return run_reduce(values, None, *rows, op, None, dtype)[0]
    if op == "logsumexp":  # its gradient reads the result
        return _Reduce.apply(values, *rows, op, wide_dtype(dtype)).to(dtype)
    return (_Sum if is_linear else _Reduce).apply(values, *rows, op, dtype)


class _SumOfSquares(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, center: torch.Tensor | None, offsets: torch.Tensor, max_len: int
    ) -> torch.Tensor:
        save(ctx, values, center, offsets)
        ctx.max_len = max_len
        return run_reduce(values, center, offsets, max_len, "sum", "deviation", wide_dtype(values.dtype))[0]

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        values, center, offsets = ctx.saved_tensors
        statistics = [torch.zeros_like(grad) if center is None else center, 2 * grad]
        # Deviations from the mean add up to 0, so it gets no gradient here; a second derivative reaches it.
        return _row_map(values, statistics, Rows(offsets, ctx.max_len), "deviation_bwd"), None, None, None


def sum_of_squares(values: torch.Tensor, rows: Rows, mean: torch.Tensor | None = None) -> torch.Tensor:
    """Of real values, or of their deviations from their rows' `mean`. In float32 or wider."""
    if needs_history(values):
        return _SumOfSquares.apply(values, mean, *rows)
    return run_reduce(values, mean, *rows, "sum", "deviation", wide_dtype(values.dtype))[0]


def _take(values: torch.Tensor, rows: Rows, position: torch.Tensor, missing: float) -> torch.Tensor:
    """Each row's value at `position [B, *F]`, or `missing` where that is -1."""
    total, absent = values.size(0), position < 0
    if guard_or_false(total == 0):
        return values.sum(0, dtype=values.dtype).expand(position.shape).masked_fill(absent, missing)
    token = (per_token(rows.offsets[:-1], position) + position).clamp(0, total - 1)
    return values.gather(0, token).masked_fill(absent, missing)


def locate_extreme(values: torch.Tensor, rows: Rows, op: str) -> tuple[torch.Tensor, torch.Tensor]:
    """For "argmax" or "argmin", the extreme and its first position, which alone gets the gradient."""
    return with_history(values, run_reduce(values.detach(), None, *rows, op, None, values.dtype), rows.offsets, True)


def _sort_keys(values: torch.Tensor) -> torch.Tensor:
    """Signed integers in the order of the values, with NaN last."""
    if not values.is_floating_point():
        return values if values.dtype.is_signed else values.short()
    bits = as_bits(values)
    highest = torch.iinfo(bits.dtype).max
    return torch.where(bits < 0, bits ^ highest, bits).masked_fill_(values.isnan(), highest)


def locate_rank(values: torch.Tensor, rows: Rows, ranks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The value that sorting its row would put at `ranks [B, *F]`, and its first position.

    An empty row gives NaN, or the lowest integer, at -1.
    """
    keys = _sort_keys(values.detach())
    found = run_select(keys, ranks.expand(ranks.size(0), *values.shape[1:]), *rows)
    position = locate_extreme(keys == rows.repeat(found, keys.size(0)), rows, "argmax")[1]
    missing = torch.nan if values.is_floating_point() else extreme_value(values.dtype, False)
    return with_history(values, [_take(values.detach(), rows, position, missing), position], rows.offsets, True)
