"""Read the axes that a call names, and run it on the values if they are all feature axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base.checks import positive_dim
from jagged._rules.generic.broadcasting import align_per_value, common_layout, require_only_first, wrap_all
from jagged._rules.generic.pointwise import pointwise_in_place
from jagged._structure.layout import Layout
from jagged._tensor.autograd import any_recorded, unwrap
from jagged._tensor.rule_table import Builtin, Rule, implements, name_of, unsupported
from jagged._tensor.tensor import JaggedTensor


class DimArgument(NamedTuple):
    """Where an operator takes its axes: its position among the arguments, and its default."""

    position: int
    default: int | tuple[int, ...] | None = None

    def keyword(self, kwargs: dict[str, Any]) -> str:
        return "dims" if "dims" in kwargs else "dim"

    def given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[self.position] if len(args) > self.position else kwargs.get(self.keyword(kwargs), self.default)

    def read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], rank: int) -> list[int] | None:
        """The logical axes of a call, or None if it names none."""
        dims = self.given(args, kwargs)
        if type(dims) is int and -rank <= dims < rank:
            return [dims % rank]
        if dims is None or isinstance(dims, bool):  # `x.var(True)` gives `unbiased`
            return None
        listed = dims if isinstance(dims, (list, tuple)) else [dims]
        return [positive_dim(int(dim), rank, name_of(func)) for dim in listed]

    def without(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's arguments other than its input and its axes."""
        if len(args) > self.position:
            return (*args[1 : self.position], *args[self.position + 1 :]), kwargs
        return args[1:], {key: value for key, value in kwargs.items() if key != self.keyword(kwargs)}

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], dims: Sequence[int]) -> Any:
        """Repeat a call with other axes, as a list if the caller gave a list."""
        replacement = list(dims) if isinstance(self.given(args, kwargs), (list, tuple)) else dims[0]
        if len(args) > self.position:
            return func(*args[: self.position], replacement, *args[self.position + 1 :], **kwargs)
        return func(*args, **{**kwargs, self.keyword(kwargs): replacement})


def axis_name(layout: Layout, dims: Sequence[int] | None) -> str:
    """For an error: which structural axes `dims` names."""
    batch, ragged = (dims is None or axis in dims for axis in layout.axes)
    return f"along the {'batch and ragged axes' if batch and ragged else 'ragged axis' if ragged else 'batch axis'}"


def require_features(func: Any, layout: Layout, dims: list[int] | None) -> list[int]:
    """The axes of the values that hold these logical axes, which must all be feature axes."""
    if dims is None or any(axis in dims for axis in layout.axes):
        raise unsupported(func, axis_name(layout, dims))
    return [layout.values_dim(axis) for axis in dims]


def along_features(
    func: Any, dim: DimArgument, args: Sequence[Any], kwargs: dict[str, Any], layout: Layout, dims: list[int] | None
) -> Any:
    """Run a call, whose operands are already values, along feature axes. It may drop those axes."""
    result = dim.call(func, args, kwargs, require_features(func, layout, dims))
    rank = max(arg.dim() for arg in args if isinstance(arg, torch.Tensor))
    dropped = (result if isinstance(result, torch.Tensor) else result[0]).dim() < rank
    return wrap_all(result, layout.removing(dims or ()) if dropped else layout)


def one_operand(dim: DimArgument, func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    require_only_first(func, x, args, kwargs)
    dims = dim.read(func, (x, *args), kwargs, x.dim())
    return along_features(func, dim, (unwrap(x), *args), kwargs, x._layout, dims)


def several_operands(dim: DimArgument, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every tensor operand has an entry for each value; these operators do not all broadcast one."""
    x, layout, rank = common_layout(func, [*args, *kwargs.values()])
    dims = dim.read(func, args, kwargs, rank)
    require_features(func, layout, dims)  # first, or an operand's size would be blamed for an unsupported axis
    _, operands, options = align_per_value(func, args, kwargs, x, rank)
    return along_features(func, dim, operands, options, layout, dims)


def in_place(name: str, rule: Any, func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Compute beside `x` and copy back. The derivative may need the old values, so it gets its own."""
    source = x.clone() if any_recorded(x, *args) else x
    # Not ATen's packet: while it seeks an overload it prints the operands, which reads them from the device.
    return pointwise_in_place(torch.Tensor.copy_, x, rule(getattr(torch, name), source, *args, **kwargs))


def implements_along(names: str, derivative: Builtin = Builtin.SOUND_WITHIN_ROWS) -> Callable[[Rule], Rule]:
    """Register a rule for these operators, and for those of their in-place forms that exist."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            implements(name, derivative=derivative)(rule)
            if hasattr(torch.Tensor, f"{name}_"):
                implements(f"{name}_")(functools.partial(in_place, name, rule))
        return rule

    return register
