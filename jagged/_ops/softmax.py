"""Softmax and log_softmax over each row of `values [T, *F]`."""

from typing import Any

import torch

from jagged._ops.function import Function
from jagged._ops.library import needs_history, on_saved_backend, save, wide_dtype
from jagged._ops.reduce import reduce
from jagged._ops.segmented import Rows, run_row_map
from jagged_kernels.common.formulas import ROW_MAPS


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype
    ) -> torch.Tensor:
        result = run_row_map(values, None, [], offsets, max_len, op, dtype)
        save(ctx, result, offsets)
        ctx.arguments = max_len, op, values.dtype
        return result

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (result, offsets), (max_len, op, dtype) = ctx.saved_tensors, ctx.arguments
        return softmax_gradient(grad, result, Rows(offsets, max_len), op, dtype), *[None] * 4


def softmax(values: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype) -> torch.Tensor:
    """`op` is "softmax" or "log_softmax"."""
    if needs_history(values):
        return _Softmax.apply(values, *rows, op, dtype)
    return run_row_map(values, None, [], *rows, op, dtype)


def softmax_gradient(grad: torch.Tensor, result: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype) -> torch.Tensor:
    if not needs_history(grad, result):
        return run_row_map(grad, result, [], *rows, f"{op}_bwd", dtype)
    grad, result = (part.to(wide_dtype(result.dtype)) for part in (grad, result))
    sums = reduce(grad * result if op == "softmax" else grad, rows, "sum", grad.dtype)
    return ROW_MAPS[f"{op}_bwd"](grad, result, rows.repeat(sums, grad.size(0)), None).to(dtype)
