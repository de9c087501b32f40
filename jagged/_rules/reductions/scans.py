"""Softmax and scans, which keep the axis along which they work."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._ops.reduce import reduce
from jagged._ops.scan import running_extreme, scan
from jagged._ops.segmented import Rows
from jagged._ops.softmax import softmax, softmax_gradient
from jagged._rules.generic.dims import one_feature_axis, one_operand, several_operands
from jagged._rules.generic.dtypes import convert, require_real
from jagged._rules.lowering.broadcasting import align_per_value, common_layout
from jagged._rules.registry import SOUND, SWEEPS, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result

# Each takes the values and their rows, then torch's own arguments less the input and `dim`.


def _softmax(
    op: str, values: torch.Tensor, rows: Rows, dtype: torch.dtype | None = None, *, _stacklevel: int = 0
) -> torch.Tensor:
    values, dtype = convert(op, require_real(op, values), dtype, None)
    return softmax(values, rows, op, dtype)


def _softmin(values: torch.Tensor, rows: Rows, **options: Any) -> torch.Tensor:
    return _softmax("softmax", -values, rows, **options)


def _aten_softmax(op: str, values: torch.Tensor, rows: Rows, half_to_float: bool) -> torch.Tensor:
    return _softmax(op, values, rows, torch.float32 if half_to_float else values.dtype)


def _safe_softmax(values: torch.Tensor, rows: Rows, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Zeros for a row that is wholly masked."""
    masked = rows.repeat(reduce(values == -torch.inf, rows, "min", torch.bool), values.size(0))
    return _softmax("softmax", values.masked_fill(masked, 0), rows, dtype).masked_fill(masked, 0)


def _running(op: str, values: torch.Tensor, rows: Rows, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    values, dtype = convert(f"cum{op}", values, dtype, torch.int64)
    if dtype is torch.bool:
        raise RuntimeError(f"cum{op} cannot give torch.bool; use cummax or cummin")
    return scan(values, rows, op, dtype)


def _running_logsumexp(values: torch.Tensor, rows: Rows) -> torch.Tensor:
    values, dtype = convert("logcumsumexp", values, None, None)
    return scan(values, rows, "logsumexp", dtype)


def _running_extreme(op: str, values: torch.Tensor, rows: Rows) -> Any:
    results = running_extreme(require_real(f"cum{op}", values), rows, f"arg{op}")
    return getattr(torch.return_types, f"cum{op}")(results)


def along_one_axis(along_rows: Callable[..., Any], func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    if func in (F.softmax, F.log_softmax, F.softmin) and kwargs.get("dim") is None:
        kwargs["dim"] = torch_private.implicit_softmax_dim(name_of(func), x.dim())
    dim = dim_parameter(func)
    if type(x) is not JaggedTensor or dim.read(func, (x, *args), kwargs, x.dim()) != [x._layout.axes[1]]:
        return one_operand(func, x, *args, **kwargs)
    layout, (rest, options) = x._layout, dim.without((x, *args), kwargs)
    result = along_rows(unwrap(x), Rows(layout.offsets, layout.max_len), *rest, **options)
    if isinstance(result, tuple):
        return type(result)([wrap_result(part, layout) for part in result])
    return wrap_result(result, layout)


_along_rows: Any
for _names, _along_rows in [
    ("softmax special_softmax", functools.partial(_softmax, "softmax")),
    ("log_softmax special_log_softmax", functools.partial(_softmax, "log_softmax")),
    ("softmin", _softmin),
    ("_softmax", functools.partial(_aten_softmax, "softmax")),
    ("_log_softmax", functools.partial(_aten_softmax, "log_softmax")),
    ("_safe_softmax", _safe_softmax),
    ("cumsum", functools.partial(_running, "sum")),
]:
    implements(_names, derivative=SOUND, in_place=True, effect=SWEEPS, specialize=one_feature_axis)(
        functools.partial(along_one_axis, _along_rows)
    )

# Torch's derivatives of these build tensors of the padded size.
for _names, _along_rows in [
    ("cumprod", functools.partial(_running, "prod")),
    ("logcumsumexp _logcumsumexp", _running_logsumexp),
    ("cummax", functools.partial(_running_extreme, "max")),
    ("cummin", functools.partial(_running_extreme, "min")),
]:
    implements(_names, in_place=True, effect=SWEEPS, specialize=one_feature_axis)(
        functools.partial(along_one_axis, _along_rows)
    )


@implements("_softmax_backward_data _log_softmax_backward_data", derivative=SOUND)
def softmax_backward(func: Any, grad_output: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: Any) -> Any:
    _, layout, rank = common_layout(func, (grad_output, output))
    if dim % rank != layout.axes[1]:
        return several_operands(func, grad_output, output, dim, input_dtype)
    grad, result = align_per_value(func, (grad_output, output))[1]
    op = name_of(func).removeprefix("_").removesuffix("_backward_data")
    return wrap(softmax_gradient(grad, result, Rows(layout.offsets, layout.max_len), op, input_dtype), layout)
