"""Operators that treat every element alone. Most are recognised by ATen's tag; the rest are listed here."""

import functools
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.combine import combine, fused_dtype
from jagged._rules.generic.broadcasting import (
    CrossedAxes,
    align,
    align_call,
    as_pairs,
    common_layout,
    place_dense,
    wrap_all,
)
from jagged._rules.generic.dtypes import autocast
from jagged._tensor.autograd import build, read_only, unwrap, wrap_alias, wrap_result
from jagged._tensor.copied_views import ReadOnly
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import (
    POINTWISE,
    POINTWISE_IN_PLACE,
    Builtin,
    front_rules,
    implements,
    name_of,
    unsupported,
)
from jagged._tensor.tensor import JaggedTensor

_SOUND = Builtin.SOUND_WITHIN_ROWS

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


@implements(POINTWISE, *_UNTAGGED, *_DUNDERS, derivative=_SOUND)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        if not kwargs:
            layout, operands = align(func, args)
            result = func(*operands)
        elif kwargs.get("inplace"):
            return pointwise_in_place(func, *args, **kwargs)
        else:
            layout, operands, options = align_call(func, args, kwargs)
            result = func(*operands, **options)
    except CrossedAxes:
        return as_pairs(func, *args, **kwargs)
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
    derivative=_SOUND,
)
def pointwise_in_place(func: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, JaggedTensor):
        if not any(isinstance(operand, JaggedTensor) for operand in (*args, *kwargs.values())):
            return func(target, *args, **kwargs)
        raise ValueError(
            f"{name_of(func)}: a jagged result cannot be written into a dense tensor; use the out-of-place operator"
        )
    # The target joins only to fix the rows; its values reach `func` through `mutate`.
    frame = build(target._values, target._layout) if target.requires_grad else target
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, torch.Tensor) and operand.dim() > target.dim():
            raise ValueError(f"{name_of(func)}: {list(operand.shape)} does not broadcast to {list(target.shape)}")
    try:
        _, (_, *operands), options = align_call(func, (frame, *args), kwargs)
    except CrossedAxes:
        return as_pairs(func, target, *args, **kwargs)
    return mutate(target, lambda values: func(values, *operands, **options), (*operands, *options.values()))


def arithmetic(ops: tuple[str, str], func: Any, *args: Any, **kwargs: Any) -> Any:
    """Fuse with a dense operand that varies by row or by position, rather than gather it first."""
    if len(args) == 2 and type(args[0]) is not type(args[1]) and not kwargs:
        reflected = type(args[0]) is not JaggedTensor
        x, dense = args[::-1] if reflected else args
        if isinstance(dense, torch.Tensor):
            result = _fused(func, ops[reflected], x, dense)
            if result is not None:
                return result
    return pointwise(func, *args, **kwargs)


for _ops, _names in _FUSED.items():
    implements(*_names, derivative=_SOUND)(functools.partial(arithmetic, _ops))


def _fused(func: Any, op: str, x: JaggedTensor, dense: torch.Tensor) -> JaggedTensor | None:
    layout, shape = x._layout, x._values.shape
    rank = len(shape) + 1
    if not rank - max(layout.axes) <= dense.dim() <= rank:
        return None
    placed, placement = place_dense(func, dense, layout, rank)
    dtype = fused_dtype(x._values.dtype, dense.dtype, op)
    if placement is None or dtype is None:
        return None
    values, features = unwrap(x), placed.shape[2:]
    if features != shape[1:] and any(b != 1 and a != b for a, b in zip(shape[1:], features, strict=True)):
        values = values.expand(shape[0], *torch.broadcast_shapes(shape[1:], features))
    return wrap_result(combine(values, placed, x._offsets, op, placement, dtype, layout.max_len), layout)


@implements("where", derivative=_SOUND)
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return front_rules["nonzero"](func, *args, *kwargs.values(), as_tuple=True)
    return pointwise(func, *args, **kwargs)


@implements("prelu", dispatch=False)
def prelu(func: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    """The weight runs along axis 1, unlike an operand that broadcasts."""
    x, weight = autocast(x, weight)
    return pointwise(torch.ops.aten._prelu_kernel.default, x, weight.to(x.dtype).view(-1, *[1] * (x.dim() - 2)))


@implements("equal", derivative=Builtin.ABSENT)
def equal(func: Any, left: torch.Tensor, other: torch.Tensor) -> bool:
    """The same rows with the same values, whatever the bounds. Reads the device."""
    if not (isinstance(left, JaggedTensor) and isinstance(other, JaggedTensor)):
        raise unsupported(func, "and a dense tensor")
    same_rows = left._layout.axes == other._layout.axes and torch.equal(left._offsets, other._offsets)
    return same_rows and torch.equal(unwrap(left), unwrap(other))


@implements("allclose", derivative=Builtin.ABSENT)
def allclose(func: Any, *args: Any, **kwargs: Any) -> bool:
    _, operands, options = align_call(func, args, kwargs)
    return bool(func(*operands, **options))


@implements("broadcast_tensors", dispatch=False)
def broadcast_tensors(func: Any, *tensors: Any) -> tuple[JaggedTensor, ...]:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (list, tuple)) else tensors
    try:
        layout, operands = align(func, tensors)
    except CrossedAxes:
        return as_pairs(func, *tensors)
    expanded = zip(tensors, torch.broadcast_tensors(*operands), strict=True)
    return tuple(standing_for(source, values, layout) for source, values in expanded)


def standing_for(source: torch.Tensor, values: torch.Tensor, layout: Any) -> JaggedTensor:
    """The expansion of `source`, whose `values` had to be gathered unless they share its memory."""
    x = wrap_alias(values, layout)
    if torch_private.share_storage(x._values, JaggedTensor._plain(source)):
        x._origin = getattr(source, "_origin", None) and ReadOnly("it is an expansion of a copy", source)
        return x
    return read_only(x, source, "it is a copy that stands for an expansion")


@implements("expand_as", dispatch=False)
def expand_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A dense source turns jagged: expanded to the padded shape, it would count padding as values."""
    if isinstance(source, JaggedTensor):
        sizes = list(other.shape)
        if isinstance(other, JaggedTensor):
            sizes[common_layout(func, (source, other))[1].axes[1]] = -1
        return front_rules["expand"](torch.Tensor.expand, source, sizes)
    layout, (values, target) = align(func, (source, other.detach()))
    return standing_for(source, values.expand_as(target), layout)
