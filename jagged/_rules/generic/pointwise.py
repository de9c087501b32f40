"""Operators that treat every element alone. Most are recognised by ATen's tag; the rest are listed here."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import levels as level_ops
from jagged._ops import rearrange
from jagged._ops.combine import combine, fused_dtype
from jagged._ops.library import ARITHMETIC_DTYPES
from jagged._rules.generic.dtypes import autocast
from jagged._rules.generic.features import trailing_features
from jagged._rules.generic.short_rows import copy_into_dense
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.lowering.broadcasting import (
    align,
    align_call,
    aligned,
    beside_segments,
    columns_as_dense,
    common_layout,
    layout_at_rank,
    place_dense,
    placement_of,
    wrap_all,
)
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, SOUND, VIEWS, implements
from jagged._structure import levels
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.copied_views import ReadOnly
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import POINTWISE, POINTWISE_IN_PLACE, Builtin, Rule, is_pointwise, name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, build, wrap, wrap_alias, wrap_result
from jagged._tensor.views import read_only

_ELEMENTWISE: dict[str, Any] = {"takes": RAGGED_AXES, "acts_on": 0, "broadcasts": True}

# Aliases, composites, activations and random draws that some supported version of torch leaves untagged.
_UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip fix negative floor_divide float_power ldexp
    greater greater_equal less less_equal not_equal heaviside isclose isfinite isreal complex polar masked_fill fill
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 rrelu selu silu
    softplus softshrink softsign tanhshrink threshold _threshold _prelu_kernel dropout alpha_dropout native_dropout
    bernoulli poisson binomial normal _standard_gamma
    special_digamma special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_gammainc
    special_gammaincc special_gammaln special_i0 special_log1p special_logit special_multigammaln special_ndtr
    special_polygamma special_psi special_round special_sinc special_xlogy
    elu_backward gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward mish_backward softplus_backward softshrink_backward native_dropout_backward
""".split()
_FILLS = "copy_ zero_ cauchy_ exponential_ geometric_ log_normal_ random_ uniform_".split()
_BINARY_DUNDERS = "and or xor lshift rshift floordiv mod pow".split()
_DUNDERS = [f"__{name}__" for name in "eq ne lt le gt ge abs neg pos invert".split()]
_DUNDERS += [f"__{side}{name}__" for name in _BINARY_DUNDERS for side in ("", "r")]
_IN_PLACE_DUNDERS = [f"__i{name}__" for name in (*_BINARY_DUNDERS, "add", "sub", "mul", "div", "truediv")]

# What the fused kernel computes when the jagged operand comes first, and when it comes second.
_FUSED = {
    ("add", "add"): ("add", "__add__", "__radd__"),
    ("sub", "rsub"): ("sub", "subtract", "__sub__"),
    ("rsub", "sub"): ("rsub", "__rsub__"),
    ("mul", "mul"): ("mul", "multiply", "__mul__", "__rmul__"),
    ("div", "rdiv"): ("div", "divide", "true_divide", "__div__", "__truediv__"),
    ("rdiv", "div"): ("__rdiv__", "__rtruediv__"),
}
_FUSED_NAMES = frozenset(name for names in _FUSED.values() for name in names)


def is_elementwise(name: str) -> bool:
    """Whether the rules here take the operator of this name, in place or not."""
    listed = {*_UNTAGGED, *_FILLS, *_DUNDERS, *_IN_PLACE_DUNDERS, *_FUSED_NAMES}
    return name in listed or name.removesuffix("_") in listed or is_pointwise(name)


def _specialized(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """Where only feature axes broadcast, the call runs on the values as they are."""
    places = [place for place, x in enumerate(args) if type(x) is JaggedTensor]
    forms = {(args[place]._layout.axes, args[place].dim()) for place in places}
    if len(forms) != 1 or any(isinstance(option, torch.Tensor) for option in kwargs.values()):
        return rule
    first, *others = places
    features = trailing_features(args[first])
    if any(isinstance(x, torch.Tensor) and type(x) is not JaggedTensor and x.dim() > features for x in args):
        return rule

    def on_values(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, operands = args[first], [*args]
        layout = x._layout
        if kwargs and kwargs.get("inplace"):
            return rule(func, *args, **kwargs)
        for place in others:
            if (other := args[place])._layout is not layout and not _has_same_rows(x, other):
                return rule(func, *args, **kwargs)
            operands[place] = unwrap(other)
        values = operands[first] = unwrap(x)
        if type(result := func(*operands, **kwargs)) is not torch.Tensor:
            return wrap_all(result, layout)
        return x if result is values else wrap_result(result, layout)

    def on_two(func: Any, x: JaggedTensor, other: JaggedTensor, /) -> Any:
        if (layout := x._layout) is not other._layout:
            return on_values(func, x, other)
        return wrap_result(func(unwrap(x), unwrap(other)), layout)

    is_arithmetic = places == [0, 1] and len(args) == 2 and not kwargs and name_of(func) in _FUSED_NAMES
    return on_two if is_arithmetic else on_values


def _has_same_rows(x: JaggedTensor, other: JaggedTensor) -> bool:
    """As after a transpose and back. A compiler must be told that the totals agree, so it takes the long way."""
    own, layout = x._layout, other._layout
    return type(x._values) is torch.Tensor and own.offsets is layout.offsets and own.max_len == layout.max_len


_MASKED_FILLS = torch.masked_fill, torch.Tensor.masked_fill


def _masked_fill(input: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor:
    """Torch's result is contiguous, which would transpose scores that lie head after head, and their gradient."""
    if isinstance(value, torch.Tensor) or mask.dtype is not torch.bool or not input.is_floating_point():
        return input.masked_fill(mask, value)
    return torch.where(mask, input.new_full((), value), input)


@implements(POINTWISE, *_UNTAGGED, *_DUNDERS, derivative=SOUND, specialize=_specialized, **_ELEMENTWISE)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return pointwise_in_place(func, *args, **kwargs)
    try:
        layout, operands, options = align_call(func, args, kwargs)
    except ValueError:
        layout, operands, options = align_call(func, columns_as_dense(args), kwargs)
    result = (_masked_fill if len(layout.ragged) > 1 and func in _MASKED_FILLS else func)(*operands, **options)
    if type(result) is not torch.Tensor:
        return wrap_all(result, layout)
    # Dropout in evaluation, for one, returns its operand; a second wrapper would hide that they alias.
    if args and result is operands[0] and type(args[0]) is JaggedTensor:
        return args[0]
    return wrap_result(result, layout)


@implements(
    POINTWISE_IN_PLACE,
    *(f"{name}_" for name in (*_UNTAGGED, "multiply", "subtract", "divide") if hasattr(torch.ops.aten, f"{name}_")),
    *_FILLS,
    *_IN_PLACE_DUNDERS,
    derivative=SOUND,
    **_ELEMENTWISE,
)
def pointwise_in_place(func: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, JaggedTensor):
        if not any(isinstance(operand, JaggedTensor) for operand in (*args, *kwargs.values())):
            return func(target, *args, **kwargs)
        if func is torch.Tensor.copy_ and args and (copied := copy_into_dense(target, args[0])) is not None:
            return copied
        raise ValueError(
            f"{name_of(func)}: a jagged result cannot be written into a dense tensor; use the out-of-place operator"
        )
    # The target joins only to fix the rows; its values reach `func` through `mutate`.
    frame = build(target._values, target._layout) if target.requires_grad else target
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, torch.Tensor) and operand.dim() > target.dim():
            raise ValueError(f"{name_of(func)}: {list(operand.shape)} does not broadcast to {list(target.shape)}")
    layout, (_, *operands), options = align_call(func, (frame, *columns_as_dense((frame, *args))[1:]), kwargs)
    if len(layout.ragged) > len(target._layout.ragged):
        raise ValueError(
            f"{name_of(func)}: a result with two ragged axes cannot be written into a tensor with fewer; "
            "use the out-of-place operator"
        )
    return mutate(target, lambda values: func(values, *operands, **options), (*operands, *options.values()))


def arithmetic(ops: tuple[str, str], func: Any, *args: Any, **kwargs: Any) -> Any:
    """Fuse with an operand that varies by row or by position, rather than gather it first."""
    if len(args) == 2 and not kwargs:
        (left, right), result = args, None
        if type(left) is not type(right):
            x, dense = args if type(left) is JaggedTensor else (right, left)
            if isinstance(dense, torch.Tensor):
                result = (_fused if x._layout.is_sequences else _times_shared_matrix)(func, ops[x is right], x, dense)
        elif left._layout is not right._layout and left._layout.axes != right._layout.axes:
            result = _with_segments(ops, func, left, right)
        if result is not None:
            return result
    return pointwise(func, *args, **kwargs)


def _specialized_arithmetic(
    ops: tuple[str, str], rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Rule:
    if (shorter := _specialized(rule, func, args, kwargs)) is not rule or kwargs or len(args) != 2:
        return shorter
    place = type(args[1]) is JaggedTensor
    if type(args[not place]) is JaggedTensor or not isinstance(args[not place], torch.Tensor):
        return rule
    op = ops[place]

    def with_dense(func: Any, /, *args: Any) -> Any:
        result = _fused(func, op, args[place], args[not place])
        return pointwise(func, *args) if result is None else result

    return with_dense


for _ops, _names in _FUSED.items():
    _specialize = functools.partial(_specialized_arithmetic, _ops)
    implements(*_names, derivative=SOUND, specialize=_specialize, **_ELEMENTWISE)(functools.partial(arithmetic, _ops))


def _with_segments(ops: tuple[str, str], func: Any, *operands: JaggedTensor) -> JaggedTensor | None:
    """Of two ragged axes, an operand with only the outer one is a dense operand of the inner one's segments."""
    total, layout, rank = common_layout(func, operands)
    outer = (place for place, x in enumerate(operands) if layout_at_rank(x, rank).axes == layout.axes[:2])
    if len(layout.ragged) != 2 or layout.is_nested or (place := next(outer, None)) is None:
        return None
    lowered: list[Any] = [wrap(aligned(func, operands[1 - place], layout, total, rank), levels.segments(layout))]
    lowered.insert(place, beside_segments(func, operands[place], layout, rank))
    return wrap(unwrap(arithmetic(ops, func, *lowered)), layout)


def _times_shared_matrix(func: Any, op: str, x: JaggedTensor, dense: torch.Tensor) -> JaggedTensor | None:
    dtype, (total, layout, rank) = torch.promote_types(x.dtype, dense.dtype), common_layout(func, (x, dense))
    if op != "mul" or dense.dim() < rank - min(layout.ragged_dims) or dtype not in ARITHMETIC_DTYPES:
        return None
    placed = place_dense(func, dense, layout, rank)
    height, width = placed.shape[1:3]
    if placed.numel() != height * width or 1 in (height, width) or not level_ops.is_square(layout):
        return None
    values = aligned(func, x, layout, total, rank)
    matrix = placed.reshape(height, width)[: layout.bounds[0], : layout.bounds[1]]
    matrix = matrix if matrix.dtype is torch.bool else matrix.to(dtype)
    if all(size == 1 for size in values.shape[1:]):
        return wrap(level_ops.times_matrix(values.flatten().to(dtype), matrix, layout).view(values.shape), layout)
    # The kernel knows no heads, so it finds each value's factor once for all of them.
    factors = level_ops.times_matrix(values.new_ones(total, dtype=dtype), matrix, layout)
    return wrap(values * factors.view(total, *placed.shape[3:]), layout)


def _fused(func: Any, op: str, x: JaggedTensor, dense: torch.Tensor) -> JaggedTensor | None:
    layout, own = x._layout, x._values
    total, *features = own.shape
    rank = len(features) + 2
    if not rank - max(layout.axes) <= dense.dim() <= rank:
        return None
    placed = place_dense(func, dense, layout, rank)
    placement, dtype = placement_of(placed, layout), fused_dtype(own.dtype, dense.dtype, op)
    if placement is None or dtype is None:
        return None
    values, (_, _, *others) = unwrap(x), placed.shape
    if others != features and any(b != 1 and a != b for a, b in zip(features, others, strict=True)):
        values = values.expand(total, *(a if b == 1 else b for a, b in zip(features, others, strict=True)))
    offsets = layout.current_offsets(own)
    return wrap_result(combine(values, placed, offsets, op, placement, dtype, layout.max_len), layout)


@implements("where", derivative=SOUND, takes=ANY)
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return dispatch.call(torch.nonzero, *args, *kwargs.values(), as_tuple=True)
    return lowered_call(Declaration(**_ELEMENTWISE), pointwise, func, *args, **kwargs)


@implements("prelu", route=FUNCTION)
def prelu(func: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    """The weight runs along axis 1, unlike an operand that broadcasts."""
    x, weight = autocast(x, weight)
    return pointwise(torch.ops.aten._prelu_kernel.default, x, weight.to(x.dtype).view(-1, *[1] * (x.dim() - 2)))


@implements("equal", derivative=Builtin.ABSENT, takes=ANY)
def equal(func: Any, left: torch.Tensor, other: torch.Tensor) -> bool:
    """The same rows with the same values, whatever the bounds. Reads the device."""
    if not (isinstance(left, JaggedTensor) and isinstance(other, JaggedTensor)):
        raise unsupported(func, "and a dense tensor")
    dims = sorted(left._layout.ragged_dims)
    sizes = [[size for dim, size in enumerate(x.shape) if dim not in dims] for x in (left, other)]
    if dims != sorted(other._layout.ragged_dims) or sizes[0] != sizes[1] or left.dim() != other.dim():
        return False
    try:
        values = rearrange.converted("equal", unwrap(other), other._layout, left._layout, left._values.shape)
    except ValueError:  # their lengths differ
        return False
    return torch.equal(unwrap(left), values)


@implements("allclose", derivative=Builtin.ABSENT, **_ELEMENTWISE)
def allclose(func: Any, *args: Any, **kwargs: Any) -> bool:
    _, operands, options = align_call(func, args, kwargs)
    return bool(func(*operands, **options))


@implements("broadcast_tensors", route=FUNCTION, effect=VIEWS, **_ELEMENTWISE)
def broadcast_tensors(func: Any, *tensors: Any) -> tuple[JaggedTensor, ...]:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (list, tuple)) else tensors
    layout, operands = align(func, tensors)
    expanded = zip(tensors, torch.broadcast_tensors(*operands), strict=True)
    return tuple(standing_for(source, values, layout) for source, values in expanded)


def standing_for(source: torch.Tensor, values: torch.Tensor, layout: Any) -> JaggedTensor:
    """The expansion of `source`, whose `values` had to be gathered unless they share its memory."""
    x = wrap_alias(values, layout)
    if torch_private.share_storage(x._values, JaggedTensor._plain(source)):
        x._origin = getattr(source, "_origin", None) and ReadOnly("it is an expansion of a copy", source)
        return x
    return read_only(x, source, "it is a copy that stands for an expansion")


@implements("expand_as", route=FUNCTION, effect=VIEWS, **_ELEMENTWISE)
def expand_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A dense source turns jagged: expanded to the padded shape, it would count padding as values."""
    if isinstance(source, JaggedTensor):
        layout = common_layout(func, (source, other))[1] if isinstance(other, JaggedTensor) else None
        if layout is None or len(layout.ragged) == len(source._layout.ragged):
            sizes = [-1 if layout and dim in layout.ragged_dims else size for dim, size in enumerate(other.shape)]
            return dispatch.call(torch.Tensor.expand, source, sizes)  # type: ignore[no-any-return]
    layout, (target, values) = align(func, (other.detach(), source))
    return standing_for(source, values.expand_as(target), layout)
