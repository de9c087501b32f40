"""Route a reduction by its axes: features only, the ragged axis, the batch axis, or all real values at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._ops import padding
from jagged._rules.generic.dims import along_features, axis_name, one_feature_axis
from jagged._rules.generic.dtypes import convert
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.lowering.broadcasting import align, require_only_first
from jagged._rules.reductions.across_rows import across_rows
from jagged._rules.reductions.along_rows import ALONG_ROWS, reduction
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, SOUND, SWEEPS, implements
from jagged._rules.shape.cat import stack
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.tensor import JaggedTensor
from jagged_kernels.common.reduction_dtypes import accumulator_for


def reduce(func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """The result is jagged if it reduces only features, and otherwise dense."""
    require_only_first(func, x, args, kwargs)
    name, layout, operands = name_of(func), x._layout, (unwrap(x), *args)
    (batch, ragged), dim = layout.axes, dim_parameter(func)
    dims = dim.read(func, operands, kwargs, x.dim())
    if dims == [] and name not in ("any", "all"):  # only for these two does no axis mean none
        dims = None
    if dims is None:
        if name in ("argmax", "argmin") and layout.axes != STANDARD_AXES:
            raise unsupported(
                func,
                "without `dim` after a transpose or with several ragged axes, since it counts along the values",
                "Give `dim`, or apply it to x.values().",
            )
        result = func(*operands, **kwargs)
    elif batch in dims and ragged in dims:
        result = dim.call(func, operands, kwargs, [layout.values_dim(axis) for axis in dims if axis != batch])
    elif (ragged in dims or batch in dims) and name in ALONG_ROWS:
        rest, options = dim.without(operands, kwargs)
        if len(dims) > 1:
            _require_several_axes(name, dims)
        if "keepdims" in options:  # NumPy's spelling
            options["keepdim"] = options.pop("keepdims")
        if batch in dims:
            down = _sum_over_batch if name == "sum" else functools.partial(across_rows, name)
            return down(operands[0], layout, dims, *rest, **options)
        return ALONG_ROWS[name](reduction(name, operands[0], layout, dims), *rest, **options)
    else:
        return along_features(func, operands, kwargs, layout, dims)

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
    "sum mean prod amax amin aminmax argmax argmin any all count_nonzero logsumexp special_logsumexp",
    "var std var_mean std_mean nansum nanmean median nanmedian kthvalue linalg_vector_norm",
    derivative=SOUND,
    effect=SWEEPS,
    specialize=one_feature_axis,
)(reduce)

# For rules that must look at a call before it is lowered.
_reduce_any = functools.partial(lowered_call, Declaration(effect=SWEEPS), reduce)


def compares_two(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether `max` or `min` has a second operand. Beside `keepdim`, torch takes a 0-d tensor for the axis."""
    names_axis = len(args) > 1 or "keepdim" in kwargs or func in (torch.ops.aten.max.dim, torch.ops.aten.min.dim)
    return "other" in kwargs or (bool(args) and isinstance(args[0], torch.Tensor) and not names_axis)


@implements("max min", derivative=SOUND, takes=ANY)
def extreme(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if compares_two(func, args, kwargs):
        return dispatch.call(getattr(torch, f"{name_of(func)}imum"), x, *args, **kwargs)
    return _reduce_any(func, x, *args, **kwargs)


@implements("norm linalg_norm", derivative=SOUND, takes=RAGGED_AXES)
def norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    order = args[0] if args else kwargs.get("ord", kwargs.get("p"))
    dims = dim_parameter(func).read(func, (x, *args), kwargs, x.dim())
    of_vector = order in (None, "fro") or (dims is not None and len(dims) == 1)
    of_matrix = order == "nuc" or (name_of(func) == "linalg_norm" and not of_vector)
    if of_matrix and (dims is None or any(axis in dims for axis in x._layout.axes)):
        if order in (1, -1, math.inf, -math.inf) and dims and len(dims) == 2 and x._layout.axes[0] not in dims:
            return _extreme_sum(
                x, order, dims, *args[2:], **{k: v for k, v in kwargs.items() if k not in ("ord", "dim")}
            )
        way_out = advice.PADDED if dims is None or x._layout.axes[0] in dims else advice.EACH_ROW
        raise unsupported(func, f"as a matrix norm {axis_name(x._layout, dims)}", way_out)
    return _reduce_any(func, x, *args, **kwargs)


def _extreme_sum(x: JaggedTensor, order: float, dims: list[int], keepdim: bool = False, dtype: Any = None) -> Any:
    """A matrix norm of order 1 or infinity is the largest sum of magnitudes; of their negatives, the least."""
    summed, compared = dims if abs(order) == 1 else dims[::-1]
    with torch_private.torch_function_on():
        sums = torch.linalg.vector_norm(x, 1, summed, keepdim=True, dtype=dtype)
        found = torch.linalg.vector_norm(sums, math.copysign(math.inf, order), compared, keepdim=True)
    return found if keepdim else found.squeeze(dims)


@implements("dist", route=FUNCTION, takes=RAGGED_AXES, acts_on=0, broadcasts=True)
def dist(func: Any, x: torch.Tensor, other: torch.Tensor, p: float = 2) -> torch.Tensor:
    return func(*align(func, (x, other))[1], p)


@implements("quantile", "nanquantile", route=FUNCTION, takes=ANY)
def quantile(func: Any, x: JaggedTensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(q, torch.Tensor) and q.dim():
        levels = [_reduce_any(func, x, level, *args, **kwargs) for level in q]
        return stack(torch.stack, levels) if isinstance(levels[0], JaggedTensor) else torch.stack(levels)
    return _reduce_any(func, x, q, *args, **kwargs)
