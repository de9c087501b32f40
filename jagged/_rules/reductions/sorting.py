"""sort and topk along the ragged axis. Both are stable."""

from typing import Any

import torch

from jagged._ops import sort as sorting
from jagged._ops.segmented import Rows
from jagged._rules.generic.dims import axis_name, one_operand
from jagged._rules.generic.lengths import require_lengths
from jagged._rules.registry import FUNCTION, SOUND, implements
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, build, wrap_result


def _require_ragged(func: Any, x: JaggedTensor, dim: int) -> None:
    if dim % x.dim() != x._layout.axes[1]:
        raise unsupported(func, axis_name(x._layout, [dim % x.dim()]))


def _sorted(func: Any, x: JaggedTensor, descending: bool, kept: int | None = None) -> Any:
    values = unwrap(x).detach() if name_of(func) == "argsort" else unwrap(x)
    if values.is_complex():
        raise RuntimeError(f"{name_of(func)}: complex numbers have no order; sort their abs() or real parts")
    return sorting.sort(values, Rows(x._offsets, x._layout.max_len), bool(descending), kept)


@implements("sort argsort", derivative=SOUND, on_features=one_operand)
def sort(func: Any, x: JaggedTensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    _require_ragged(func, x, dim)
    values, positions = _sorted(func, x, descending)
    if name_of(func) == "argsort":
        return build(positions, x._layout)
    return torch.return_types.sort((wrap_result(values, x._layout), build(positions, x._layout)))


@implements("msort", route=FUNCTION)
def msort(func: Any, x: JaggedTensor) -> torch.Tensor:
    if 0 in x._layout.axes:
        _require_ragged(func, x, 0)
        return wrap_result(_sorted(func, x, False)[0], x._layout)
    return one_operand(torch.sort, x, 0).values


def topk(func: Any, x: JaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Every row gives `k` values, so the results are dense."""
    _require_ragged(func, x, dim)
    if k < 0:
        raise ValueError(f"topk: k must not be negative, but it is {k}")
    try:
        require_lengths("topk", x, k, f"k = {k}")
    except IndexError as error:
        raise IndexError(
            f"{error}. For up to k values of each row, sort and slice, as in x.sort(1, descending=True).values[:, :k]"
        ) from None
    results = _sorted(func, x, largest, k)
    if x._layout.axes != STANDARD_AXES:
        results = [x._layout.restore(result).contiguous() for result in results]
    return torch.return_types.topk(results)
