"""Spell ATen's pointwise operators as the steps of a prologue.

Inductor has decomposed the graph by now, so few are left. Like its own kernels, a prologue computes half-precision
values in float32.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from jagged._compile.fusion.nodes import arguments_of, name_of, value_of
from jagged._ops.library import ARITHMETIC_DTYPES, FLOAT_DTYPES, wide_dtype
from jagged_kernels.common.prologue import ARITHMETIC, COMPARISONS, FLOATING, LOGICAL, Step

_NUMBERS = FLOAT_DTYPES | {torch.int32, torch.int64}
_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum", "true_divide": "div"}
_ON_FLAGS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_not": "logical_not"}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_COSTS = {"to": 0, "div": 6, "reciprocal": 6, "exp": 6, "sigmoid": 13, "erf": 25, "pow": 40}
_COSTS |= dict.fromkeys(("log", "log2", "log1p", "expm1", "tanh", "sin", "cos"), 18)


class Expression(NamedTuple):
    op: str
    dtype: torch.dtype
    arguments: tuple[Any, ...]  # nodes, expressions and numbers


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return wide_dtype(dtype) if dtype.is_floating_point else dtype


def rounded(argument: Any, dtype: torch.dtype) -> Expression:
    return Expression("to", dtype, (argument,))


def _spell(node: fx.Node, dtype: torch.dtype) -> Expression | None:
    name, args, wide = name_of(node), arguments_of(node), _computed_in(dtype)
    name = (_ON_FLAGS if dtype is torch.bool else _RENAMED).get(name, name)

    def call(op: str, *arguments: Any) -> Expression:
        return Expression(op, wide, arguments)

    match name, args:
        case ("full", (_, source)) | ("scalar_tensor", (source,)) | ("convert_element_type", (source, _)):
            return rounded(source, dtype)
        case "expand" | "clone", (source, *_):
            return call("to", source)
        case "add" | "sub", (left, right) if dtype in _NUMBERS and "alpha" in node.kwargs:
            return call(name, left, call("mul", right, node.kwargs["alpha"]))
        case _ if node.kwargs or len(args) > 2 + (name == "where"):
            return None
        case "relu", (source,) if dtype in _NUMBERS:
            return call("maximum", source, 0)
        case "pow", (base, 2 | 3 as exponent) if dtype in _NUMBERS:
            return call("mul", base, base if exponent == 2 else call("mul", base, base))
        case "pow", (base, exponent) if dtype in FLOAT_DTYPES and exponent in _POWERS:
            return call(_POWERS[exponent], base)
        case _ if name in COMPARISONS:
            common = torch.result_type(*value_of((args[0], args[-1])))
            sides = tuple(x if isinstance(x, fx.Node) else rounded(x, common) for x in args)
            return Expression(name, _computed_in(common), sides) if common in _NUMBERS else None
        case _ if name in (ARITHMETIC if dtype in _NUMBERS else ()) or name in (
            FLOATING if dtype in FLOAT_DTYPES else ()
        ):
            return call(name, *args)
        case _ if name == "where" or name in LOGICAL:
            return call(name, *args)
    return None


def _is_valid(argument: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel can take it: a tensor on its device, or a number that fits the dtype."""
    if isinstance(argument, Expression):
        return all(_is_valid(each, argument.dtype, device) for each in argument.arguments)
    if isinstance(argument, fx.Node):
        return is_operand(argument) and value_of(argument).device == device
    if not isinstance(argument, (int, float)):
        return False
    if dtype.is_floating_point:
        return not math.isfinite(argument) or abs(argument) <= torch.finfo(wide_dtype(dtype)).max
    limits = torch.iinfo(torch.uint8 if dtype is torch.bool else dtype)
    return isinstance(argument, int) and limits.min <= argument <= limits.max


def is_operand(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and (value.dtype in ARITHMETIC_DTYPES or value.dtype is torch.bool)


def spell(node: fx.Node) -> Expression | None:
    """What a node computes from its inputs, or None if a prologue cannot."""
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or not is_operand(node):
        return None
    value = value_of(node)
    expression = _spell(node, value.dtype)
    return expression if expression and _is_valid(expression, value.dtype, value.device) else None


def cost_of(argument: Any) -> int:
    """Roughly, in instructions for each value."""
    if not isinstance(argument, Expression):
        return 0
    return _COSTS.get(argument.op, 1) + sum(map(cost_of, argument.arguments))


def inputs_of(argument: Any) -> list[fx.Node]:
    if isinstance(argument, Expression):
        return [node for each in argument.arguments for node in inputs_of(each)]
    return [argument] if isinstance(argument, fx.Node) else []


class Recorder:
    """Numbers the values of a prologue, and lists its steps. Equal steps are taken once."""

    def __init__(self, operands: int) -> None:
        self.numbers: dict[fx.Node, int] = {}
        self._operands = operands
        self._steps: dict[Step, int] = {}

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def record(self, expression: Expression) -> int:
        arguments = tuple(self._number(each, expression.dtype) for each in expression.arguments)
        return self._take(Step(expression.op, expression.dtype, arguments))

    def _number(self, argument: Any, dtype: torch.dtype) -> int:
        if isinstance(argument, fx.Node):
            return self.numbers[argument]
        if isinstance(argument, Expression):
            return self.record(argument)
        kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
        return self._take(Step("constant", _computed_in(dtype), (kind(argument),)))

    def _take(self, step: Step) -> int:
        return self._steps.setdefault(step, self._operands + len(self._steps))
