"""Reductions, scans and other operators that name axes. Each runs as its rule for one ragged axis.

Along one ragged axis the values are seen with a row for each line, and otherwise with a row for each matrix. The
structural axis that is left over stays as a feature axis of size 1, so a call's `dim` keeps its meaning.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import advice, torch_private
from jagged._base.checks import one_list
from jagged._rules.generic.dims import DimArgument
from jagged._rules.pairs.broadcasting import require_only_first
from jagged._rules.pairs.pointwise import pointwise, pointwise_in_place
from jagged._rules.reductions import decompositions, reduce
from jagged._structure.layout import Layout
from jagged._tensor import rule_table
from jagged._tensor.autograd import any_recorded, unwrap, wrap
from jagged._tensor.pairs import (
    PairLayout,
    PairTensor,
    implements_on_pairs,
    require_same_axis,
    require_same_pairs,
    unsupported_on_pairs,
    values_in,
    wrap_pairs,
)
from jagged._tensor.rule_table import Builtin, name_of
from jagged._tensor.tensor import JaggedTensor


class _Seen(NamedTuple):
    """Pairs, seen as a tensor of the same rank with one ragged axis."""

    pairs: PairLayout
    by_line: bool

    def rows(self) -> tuple[Layout, int]:
        """That tensor's layout, and the position of the axis that is left over."""
        batch, line, column = self.pairs.axes
        if self.by_line:
            return self.pairs.by_line((line, column)), batch
        return self.pairs.by_matrix((batch, column)), line

    def enter(self, x: PairTensor) -> JaggedTensor:
        layout, spare = self.rows()
        return wrap(values_in(x, self.pairs).unsqueeze(layout.values_dim(spare)), layout)

    def leave(self, result: Any, dims: Sequence[int], rank: int) -> Any:
        if not isinstance(result, torch.Tensor):
            return type(result)([self.leave(part, dims, rank) for part in result])
        if not (self.by_line or isinstance(result, JaggedTensor)):
            return result
        pairs = self.pairs.removing(dims) if result.dim() < rank else self.pairs
        batch, line, _ = pairs.axes
        if isinstance(result, JaggedTensor):
            return wrap_pairs(unwrap(result).squeeze(result._layout.values_dim(batch if self.by_line else line)), pairs)
        return wrap(result.movedim((batch, line), (0, 1)).squeeze(0), pairs.lines.layout((batch, line)))


def _seen_along(func: Any, layout: PairLayout, dims: Sequence[int], reduces: bool) -> _Seen:
    batch, *ragged = layout.axes
    named = [dim for dim in ragged if dim in dims]
    if batch in dims and not (reduces and len(named) == 2):
        raise unsupported_on_pairs(
            func, "along the batch axis" + reduces * ", unless along both of them too", advice.PADDED
        )
    return _Seen(layout.running_along(named[0]), True) if len(named) == 1 else _Seen(layout, False)


def _run(func: Any, seen: _Seen, dims: Sequence[int], x: PairTensor, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)
    try:
        return seen.leave(rule_table.front_rules[name](func, seen.enter(x), *args, **kwargs), dims, x.dim())
    except IndexError as error:
        if seen.by_line and " row " in str(error):
            raise IndexError(f"{error} (the lines of all the matrices count as rows here)") from None
        raise


def along(dim: DimArgument, reduces: bool, func: Any, x: PairTensor, /, *args: Any, **kwargs: Any) -> Any:
    require_only_first(func, x, args, kwargs)
    name, dims = name_of(func), dim.read(func, (x, *args), kwargs, x.dim())
    if dims is None and (not reduces or name in ("argmax", "argmin")):
        raise unsupported_on_pairs(func, "without `dim`")
    return _run(func, _seen_along(func, x._layout, dims or (), reduces), dims or (), x, *args, **kwargs)


def in_place(name: str, func: Any, x: PairTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Compute beside `x` and copy back. The derivative may need the old values, so it gets its own."""
    source = x.clone() if any_recorded(x, *args) else x
    with torch_private.torch_function_on():
        result = getattr(torch, name)(source, *args, **kwargs)
    return pointwise_in_place(torch.Tensor.copy_, x, result)


_FIRST, _SECOND = DimArgument(1), DimArgument(2)
_REDUCTIONS = {
    "mean prod amax amin aminmax argmax argmin any all count_nonzero logsumexp special_logsumexp": _FIRST,
    "var std var_mean std_mean nansum nanmean median nanmedian": _FIRST,
    "linalg_vector_norm norm": _SECOND,
    "kthvalue": DimArgument(2, -1),
    "mode": DimArgument(1, -1),
}
_OTHERS = {
    "softmax special_softmax log_softmax special_log_softmax softmin _softmax _log_softmax _safe_softmax": _FIRST,
    "cumsum cumprod logcumsumexp cummax cummin": _FIRST,
    "sort argsort glu": DimArgument(1, -1),
    "topk": DimArgument(2, -1),
    "gumbel_softmax": DimArgument(4, -1),
    "index_select": _FIRST,
}
for _table in (_REDUCTIONS, _OTHERS):
    for _names, _dim in _table.items():
        implements_on_pairs(*_names.split())(functools.partial(along, _dim, _table is _REDUCTIONS))
# Autograd sums over feature axes to undo an expansion.
implements_on_pairs("sum", derivative=Builtin.SOUND_WITHIN_ROWS)(functools.partial(along, _FIRST, True))
for _name in "cumsum cumprod tril triu scatter scatter_add".split():
    implements_on_pairs(f"{_name}_", dispatch=False)(functools.partial(in_place, _name))


@implements_on_pairs("flip", dispatch=False)
def flip(func: Any, x: PairTensor, *listed: Any, **named: Any) -> Any:
    """Reversing all the values of a matrix flips both its axes."""
    return along(_FIRST, False, func, x, one_list(*listed, *named.values()))


@implements_on_pairs("max", "min")
def extreme(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if reduce.compares_two(func, args, kwargs):
        return pointwise(func, x, *args, **kwargs)
    return along(_FIRST, True, func, x, *args, **kwargs)


@implements_on_pairs("quantile", "nanquantile", dispatch=False)
def quantile(func: Any, x: PairTensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(q, torch.Tensor) and q.dim()):
        return along(_SECOND, True, func, x, q, *args, **kwargs)
    with torch_private.torch_function_on():
        return torch.stack([func(x, level, *args, **kwargs) for level in q])


@implements_on_pairs("linalg_norm", dispatch=False)
def norm(func: Any, x: PairTensor, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Any norm of a matrix but Frobenius's needs its two axes apart."""
    dims = _SECOND.read(func, (x, ord, dim), {}, x.dim()) or []
    if ord in (None, "fro") or not all(axis in dims for axis in x._layout.axes[1:]):
        return along(_SECOND, True, func, x, ord, dim, *args, **kwargs)
    if ord not in (1, -1, math.inf, -math.inf) or len(dims) != 2:
        raise unsupported_on_pairs(func, f"as a matrix norm of order {ord} along both")
    return reduce._extreme_sum(x, ord, dims, *args, **kwargs)


implements_on_pairs("linalg_matrix_norm", dispatch=False)(decompositions.matrix_norm)


@implements_on_pairs("normalize", "cosine_similarity", "linalg_vecdot", dispatch=False)
def spelled_out(func: Any, *args: Any, **kwargs: Any) -> Any:
    with torch_private.torch_function_on():
        return decompositions._SPELLINGS[name_of(func)][0](*args, **kwargs)


@implements_on_pairs("gather", "scatter", "scatter_add", dispatch=False)
def by_index(func: Any, x: PairTensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    """An index or a source has both ragged axes; or the other one, as what `topk` gives along `dim`."""
    require_only_first(func, x, (), {})
    op, dims = name_of(func), _FIRST.read(func, (x, dim), {}, x.dim()) or []
    seen = _seen_along(func, x._layout, dims, reduces=False)
    batch, line, _ = seen.pairs.axes

    def enter(operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor):
            return operand
        axes = operand._layout.axes if isinstance(operand, JaggedTensor) and operand.dim() == x.dim() else ()
        if isinstance(operand, PairTensor) and axes in (seen.pairs.axes, seen.pairs.swapped().axes):
            require_same_pairs(op, seen.pairs, operand._layout)
            return seen.enter(operand)
        if not (isinstance(operand, JaggedTensor) and seen.by_line and axes == (batch, line)):
            raise unsupported_on_pairs(func, "unless its operands share the ragged axes, or all but the one at `dim`")
        require_same_axis(op, seen.pairs.lines, operand._layout, line)
        return unwrap(operand).unsqueeze(0).movedim((0, 1), axes)

    return _run(func, seen, dims, x, dim, *map(enter, args), **{key: enter(item) for key, item in kwargs.items()})
