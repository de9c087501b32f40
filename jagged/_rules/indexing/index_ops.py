"""The operators that spell one index, such as `select`, `index_put` and `index_add`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import positive_dim
from jagged._rules.generic.dims import one_operand, require_features
from jagged._rules.generic.dtypes import promoted
from jagged._rules.generic.lengths import ALL
from jagged._rules.indexing.getitem import getitem, setitem
from jagged._rules.indexing.index_tensors import AxisIndex, select
from jagged._rules.indexing.parse import INDEX_DTYPES, as_entry
from jagged._rules.lowering.broadcasting import align_per_value, common_layout, require_only_first
from jagged._rules.registry import ANY, FUNCTION, MOVES, SOUND, implements
from jagged._rules.shape.whole_rows import pick_rows
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap


def _as_index(indices: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    return tuple(ALL if index is None else index for index in indices)


@implements("index", route=FUNCTION, takes=ANY)
def index_(func: Any, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    picked = getitem(func, x, _as_index(indices))
    return picked if any(index is not None and index.dim() for index in indices) else picked.clone()


@implements("index_put_", route=FUNCTION, takes=ANY)
def index_put_(func: Any, x: torch.Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    index = _as_index(indices)
    if accumulate and not any(isinstance(item, torch.Tensor) and item.dim() for item in index):
        values, accumulate = getitem(func, x, index) + values, False
    setitem(func, x, index, values, accumulate)
    return x


@implements("index_put", route=FUNCTION, takes=ANY)
def index_put(func: Any, x: torch.Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    x, values = promoted("index_put", x, values)
    return index_put_(func, x.clone(), indices, values, accumulate)


@implements("select", route=FUNCTION, takes=ANY)
def select_(func: Any, x: JaggedTensor, dim: int, index: int) -> torch.Tensor:
    axis = positive_dim(dim, x.dim(), "select")
    return getitem(func, x, (*[ALL] * axis, operator.index(index))) if axis in x._layout.axes else func(x, dim, index)


@implements("slice_scatter", route=FUNCTION, takes=ANY)
def slice_scatter(
    func: Any, x: torch.Tensor, src: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> torch.Tensor:
    return _with_assigned(func, x, dim, slice(start, end, step), src)


@implements("select_scatter", route=FUNCTION, takes=ANY)
def select_scatter(func: Any, x: torch.Tensor, src: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    return _with_assigned(func, x, dim, index, src)


def _with_assigned(func: Any, x: torch.Tensor, dim: int, entry: Any, value: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    setitem(func, result, (*[ALL] * positive_dim(dim, x.dim(), name_of(func)), entry), value)
    return result


def _along(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor) -> list[AxisIndex]:
    """The indices of an operator that takes one vector of integers along one axis."""
    require_only_first(func, x, [index], {})
    if index.dim() > 1 or index.dtype not in INDEX_DTYPES:
        raise IndexError(
            f"{name_of(func)}: the index must be a vector of integers, not {index.dtype} {list(index.shape)}"
        )
    index, dim = as_entry(name_of(func), x, index.reshape(-1)), dim % x.dim()
    return [index if axis == dim else None for axis in range(x.dim())]


@implements("index_select", derivative=SOUND, effect=MOVES, on_features=one_operand)
def index_select(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Along the ragged axis every row gives as many values, so the result is dense."""
    indices = _along(func, x, dim, index)
    if isinstance(rows := indices[x._layout.axes[0]], torch.Tensor):
        return pick_rows("index_select", x, rows, wrap_negatives=False)
    return select(func, x, indices, wrap_negatives=False).read(x)


@implements("index_fill", derivative=SOUND, in_place=True, on_features=one_operand)
def index_fill(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    require_only_first(func, x, [value], {})
    tokens: Any = select(func, x, _along(func, x, dim, index)).where[0]
    return wrap(func(unwrap(x), 0, tokens.flatten(), value), x._layout)


def _update_features(
    func: Any, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The index is shared by all values, so it must not be aligned with the rows."""
    if isinstance(index, JaggedTensor):
        raise unsupported(func, "as the index")
    _, layout, rank = common_layout(func, (x, source))
    (values_dim,) = require_features(func, layout, [positive_dim(dim, rank, name_of(func))])
    values, source = align_per_value(func, (x, source))[1]
    return wrap(func(values, values_dim, index, source, *args, **kwargs), layout)


@implements("index_add index_copy index_reduce", derivative=SOUND, in_place=True, on_features=_update_features)
def index_update(
    func: Any, x: JaggedTensor, dim: int, index: torch.Tensor, source: Any, *args: Any, **kwargs: Any
) -> Any:
    selection = select(func, x, _along(func, x, dim, index), wrap_negatives=False)
    tokens: Any = selection.where[0]
    terms = selection.spread(func, x, source).flatten(0, tokens.dim() - 1)
    return wrap(func(unwrap(x), 0, tokens.flatten(), terms, *args, **kwargs), x._layout)
