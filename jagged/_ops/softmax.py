"""Softmax and log_softmax over each row of `values [T, *F]`."""

from typing import Any

import torch

from jagged._base.dynamo_private import is_known
from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.library import FLOAT_DTYPES, memo_of, needs_history, on_saved_backend, registered, save, wide_dtype
from jagged._ops.reduce import reduce
from jagged._ops.segmented import Rows, run_row_map
from jagged_kernels import reference
from jagged_kernels.common.formulas import ROW_MAPS


@registered(
    "softmax_lines(Tensor x, Tensor? y, Tensor offsets, SymInt max_len, str op, ScalarType dtype) -> Tensor",
    lambda x, y, offsets, max_len, op, dtype: x.new_empty(x.shape, dtype=dtype),
)
def _softmax_lines(x: torch.Tensor, y: Any, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype) -> Any:
    return launchers_for(x).softmax_lines_fwd(x, y, offsets, op, dtype, max_len, memo_of(offsets))


def _run(x: torch.Tensor, y: Any, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype) -> torch.Tensor:
    """Values that lie feature after feature, as a product leaves scores, stay so, which spares two transposes."""
    model = x if y is None else y
    is_in_lines = model.dim() == 2 and is_known(model.stride(0) == 1) and is_known(model.size(1) > 1)
    if is_in_lines and x.dtype in FLOAT_DTYPES and launchers_for(x) is not reference:
        return _softmax_lines(x.T, None if y is None else y.T, offsets, max_len, op, dtype).T.detach()  # not a view
    return run_row_map(x, y, [], offsets, max_len, op, dtype)


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype
    ) -> torch.Tensor:
        result = _run(values, None, offsets, max_len, op, dtype)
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
    return _run(values, None, *rows, op, dtype)


def softmax_gradient(grad: torch.Tensor, result: torch.Tensor, rows: Rows, op: str, dtype: torch.dtype) -> torch.Tensor:
    if not needs_history(grad, result):
        return _run(grad, result, *rows, f"{op}_bwd", dtype)
    grad, result = (part.to(wide_dtype(result.dtype)) for part in (grad, result))
    sums = reduce(grad * result if op == "softmax" else grad, rows, "sum", grad.dtype)
    return ROW_MAPS[f"{op}_bwd"](grad, result, rows.repeat(sums, grad.size(0)), None).to(dtype)
