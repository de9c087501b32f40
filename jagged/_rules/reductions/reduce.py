"""Route a reduction by its axes: features only, the ragged axis, or all real values at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice as _advice
from jagged._base import torch_private
from jagged._ops import padding
from jagged._rules.generic.broadcasting import align, require_only_first
from jagged._rules.generic.dims import DimArgument, along_features, axis_name
from jagged._rules.generic.dtypes import convert
from jagged._rules.generic.pointwise import pointwise
from jagged._rules.reductions.along_rows import ALONG_ROWS, reduction
from jagged._rules.shape.cat import stack
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Builtin, implements, name_of, unsupported
from jagged._tensor.tensor import JaggedTensor
from jagged_kernels.common.reduction_dtypes import accumulator_for

_SOUND = Builtin.SOUND_WITHIN_ROWS
_FIRST, _SECOND = DimArgument(1), DimArgument(2)


def reduce(dim: DimArgument, func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """The result is jagged if it reduces only features, and otherwise dense."""
    require_only_first(func, x, args, kwargs)
    name, layout, operands = name_of(func), x._layout, (unwrap(x), *args)
    batch, ragged = layout.axes
    dims = dim.read(func, operands, kwargs, x.dim())
    if dims == [] and name not in ("any", "all"):  # only for these two does no axis mean none
        dims = None
    if dims is None:
        if name in ("argmax", "argmin") and layout.axes != STANDARD_AXES:
            raise unsupported(
                func,
                "without `dim` after a transpose, since it counts along the values",
                "Give `dim`, or undo the transpose.",
            )
        result = func(*operands, **kwargs)
    elif batch in dims and ragged in dims:
        result = dim.call(func, operands, kwargs, [layout.values_dim(axis) for axis in dims if axis != batch])
    elif (ragged in dims and name in ALONG_ROWS) or (batch in dims and name == "sum"):
        rest, options = dim.without(operands, kwargs)
        if len(dims) > 1:
            _require_several_axes(name, dims)
        if "keepdims" in options:  # NumPy's spelling
            options["keepdim"] = options.pop("keepdims")
        if batch in dims:
            return _sum_over_batch(operands[0], layout, dims, *rest, **options)
        return ALONG_ROWS[name](reduction(name, operands[0], layout, dims), *rest, **options)
    else:
        return along_features(func, dim, operands, kwargs, layout, dims)

    def with_both_axes(reduced: torch.Tensor) -> torch.Tensor:
        return layout.restore(reduced.unsqueeze(0)) if reduced.dim() == x._values.dim() else reduced

    return (
        with_both_axes(result) if isinstance(result, torch.Tensor) else type(result)(list(map(with_both_axes, result)))
    )


def _sum_over_batch(
    values: torch.Tensor, layout: Layout, dims: list[int], keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A total for each position, which is what autograd asks for the gradient of an operand that rows share."""
    values, dtype = convert("sum", values, dtype, torch.int64)
    values = values.to(dtype)
    if feature_dims := layout.feature_dims(dims):
        values = values.sum(feature_dims, keepdim=True, dtype=accumulator_for(dtype, dtype))
    sums = layout.restore(padding.to_dense(values, layout.offsets, layout.max_len, "column", layout.max_len)).to(dtype)
    return sums if keepdim else sums.squeeze(dims)


def _require_several_axes(name: str, dims: list[int]) -> None:
    if name in "prod max min argmax argmin aminmax median nanmedian kthvalue quantile nanquantile".split():
        raise ValueError(f"{name} takes one dim, not {dims}")
    if len(set(dims)) < len(dims):
        raise ValueError(f"{name}: a dim appears twice in {dims}")


implements(
    *"sum mean prod amax amin aminmax argmax argmin any all count_nonzero logsumexp special_logsumexp".split(),
    *"var std var_mean std_mean nansum nanmean median nanmedian".split(),
    derivative=_SOUND,
)(functools.partial(reduce, _FIRST))
implements("kthvalue", derivative=_SOUND)(functools.partial(reduce, DimArgument(2, -1)))
implements("linalg_vector_norm", derivative=_SOUND)(functools.partial(reduce, _SECOND))


def compares_two(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether `max` or `min` has a second operand. Beside `keepdim`, torch takes a 0-d tensor for the axis."""
    names_axis = len(args) > 1 or "keepdim" in kwargs or func in (torch.ops.aten.max.dim, torch.ops.aten.min.dim)
    return "other" in kwargs or (bool(args) and isinstance(args[0], torch.Tensor) and not names_axis)


@implements("max", "min", derivative=_SOUND)
def extreme(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if compares_two(func, args, kwargs):
        return pointwise(func, x, *args, **kwargs)
    return reduce(_FIRST, func, x, *args, **kwargs)  # type: ignore[arg-type]


@implements("norm", "linalg_norm", derivative=_SOUND)
def norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    order = args[0] if args else kwargs.get("ord", kwargs.get("p"))
    dims = _SECOND.read(func, (x, *args), kwargs, x.dim())
    of_vector = order in (None, "fro") or (dims is not None and len(dims) == 1)
    of_matrix = order == "nuc" or (name_of(func) == "linalg_norm" and not of_vector)
    if of_matrix and (dims is None or any(axis in dims for axis in x._layout.axes)):
        if order in (1, -1, math.inf, -math.inf) and dims and len(dims) == 2 and x._layout.axes[0] not in dims:
            return _extreme_sum(
                x, order, dims, *args[2:], **{k: v for k, v in kwargs.items() if k not in ("ord", "dim")}
            )
        advice = _advice.PADDED if dims is None or x._layout.axes[0] in dims else _advice.EACH_ROW
        raise unsupported(func, f"as a matrix norm {axis_name(x._layout, dims)}", advice)
    return reduce(_SECOND, func, x, *args, **kwargs)


def _extreme_sum(x: JaggedTensor, order: float, dims: list[int], keepdim: bool = False, dtype: Any = None) -> Any:
    """A matrix norm of order 1 or infinity is the largest sum of magnitudes; of their negatives, the least."""
    summed, compared = dims if abs(order) == 1 else dims[::-1]
    with torch_private.torch_function_on():
        sums = torch.linalg.vector_norm(x, 1, summed, keepdim=True, dtype=dtype)
        found = torch.linalg.vector_norm(sums, math.copysign(math.inf, order), compared, keepdim=True)
    return found if keepdim else found.squeeze(dims)


@implements("dist", dispatch=False)
def dist(func: Any, x: torch.Tensor, other: torch.Tensor, p: float = 2) -> torch.Tensor:
    return func(*align(func, (x, other))[1], p)


@implements("quantile", "nanquantile", dispatch=False)
def quantile(func: Any, x: JaggedTensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(q, torch.Tensor) and q.dim():
        levels = [reduce(_SECOND, func, x, level, *args, **kwargs) for level in q]
        return stack(torch.stack, levels) if isinstance(levels[0], JaggedTensor) else torch.stack(levels)
    return reduce(_SECOND, func, x, q, *args, **kwargs)
