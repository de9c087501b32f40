"""Pointwise operators on two ragged axes, which also serve operands whose single ragged axes cross."""

from typing import Any

import torch

from jagged._ops import pairs
from jagged._ops.library import ARITHMETIC_DTYPES
from jagged._rules.generic import pointwise as one_axis
from jagged._rules.pairs.broadcasting import (
    align_call,
    common_pairs,
    names_ruled_by,
    on_pairs,
    place_dense,
    place_one_axis,
    wrap_all,
)
from jagged._tensor import rule_table
from jagged._tensor.autograd import unwrap, wrap
from jagged._tensor.inplace import mutate
from jagged._tensor.pairs import (
    PairLayout,
    PairTensor,
    implements_on_pairs,
    unsupported_on_pairs,
    values_in,
    wrap_pairs,
)
from jagged._tensor.rule_table import Builtin, name_of
from jagged._tensor.tensor import JaggedTensor

_SOUND = Builtin.SOUND_WITHIN_ROWS
_PRODUCTS = ("mul", "multiply", "__mul__", "__rmul__")


@implements_on_pairs(*names_ruled_by(one_axis.pointwise), derivative=_SOUND)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return pointwise_in_place(func, *args, **kwargs)
    layout, operands, options = align_call(func, args, kwargs)
    result = func(*operands, **options)
    # Dropout in evaluation, for one, returns its operand; a second wrapper would hide that they alias.
    return args[0] if args and result is operands[0] and isinstance(args[0], PairTensor) else wrap_all(result, layout)


@implements_on_pairs(*names_ruled_by(one_axis.pointwise_in_place), derivative=_SOUND)
def pointwise_in_place(func: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, PairTensor):
        raise ValueError(
            f"{name_of(func)}: a result with two ragged axes cannot be written into a tensor with fewer; "
            "use the out-of-place operator"
        )
    layout, rank = common_pairs(func, (target, *args, *kwargs.values()))
    if rank > target.dim():
        raise ValueError(f"{name_of(func)}: an operand of {rank} axes does not broadcast to {list(target.shape)}")
    operands = [on_pairs(func, operand, layout, rank) for operand in args]
    options = {key: on_pairs(func, option, layout, rank) for key, option in kwargs.items()}
    return mutate(target, lambda values: func(values, *operands, **options), (*operands, *options.values()))


@implements_on_pairs(*names_ruled_by(one_axis.arithmetic), derivative=_SOUND)
def arithmetic(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Let a kernel read a shared matrix, or an operand with one entry for each line, rather than gather it first."""
    if len(args) == 2 and not kwargs and all(isinstance(operand, torch.Tensor) for operand in args):
        layout, rank = common_pairs(func, args)
        for place, operand in enumerate(args):
            other, result = args[1 - place], None
            if type(operand) is JaggedTensor and operand._layout.axes[1] + rank - operand.dim() == layout.axes[1]:
                result = _with_lines(func, operand, other, place, layout, rank)
            elif not isinstance(operand, JaggedTensor) and name_of(func) in _PRODUCTS:
                result = _times_shared_matrix(func, other, operand, layout, rank)
            if result is not None:
                return wrap_pairs(result, layout)
    return pointwise(func, *args, **kwargs)


def _with_lines(func: Any, x: JaggedTensor, other: Any, place: int, layout: PairLayout, rank: int) -> torch.Tensor:
    """With a row for each line, `x` is a dense operand."""
    operands = [wrap(on_pairs(func, other, layout, rank), layout.by_line())]
    operands.insert(place, place_one_axis(func, x, layout, rank)[0])  # type: ignore[arg-type]
    return unwrap(rule_table.front_rules[name_of(func)](func, *operands))


def _times_shared_matrix(
    func: Any, x: PairTensor, dense: torch.Tensor, layout: PairLayout, rank: int
) -> torch.Tensor | None:
    dtype = torch.promote_types(x.dtype, dense.dtype)
    if dense.dim() < rank - min(layout.axes[1:]) or dtype not in ARITHMETIC_DTYPES:
        return None
    placed = place_dense(func, dense, layout, rank)
    height, width = placed.shape[1:3]
    if placed.numel() != height * width or 1 in (height, width) or not pairs.is_square(layout):
        return None
    values = on_pairs(func, x, layout, rank)
    matrix = placed.reshape(height, width)[: layout.lines.max_len, : layout.columns.max_len]
    matrix = matrix if matrix.dtype is torch.bool else matrix.to(dtype)
    if all(size == 1 for size in values.shape[1:]):
        return pairs.times_matrix(values.flatten().to(dtype), matrix, layout).view(values.shape)
    # The kernel knows no heads, so it finds each pair's factor once for all of them.
    factors = pairs.times_matrix(values.new_ones(layout.count, dtype=dtype), matrix, layout)
    return values * factors.view(layout.count, *placed.shape[3:])


@implements_on_pairs("where", derivative=_SOUND)
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise unsupported_on_pairs(func, "as its only argument")
    return pointwise(func, *args, **kwargs)


@implements_on_pairs("equal", derivative=Builtin.ABSENT)
def equal(func: Any, left: torch.Tensor, other: torch.Tensor) -> bool:
    """The same matrices with the same values, whatever the bounds. Reads the device."""
    if not (isinstance(left, PairTensor) and isinstance(other, PairTensor)):
        raise unsupported_on_pairs(func, "and a tensor with fewer")
    layout = left._layout
    if other._layout.axes not in (layout.axes, layout.swapped().axes):
        return False
    theirs = other._layout.running_along(layout.axes[2])
    same_rows = all(torch.equal(layout.axis_at(dim).offsets, theirs.axis_at(dim).offsets) for dim in layout.axes[1:])
    return same_rows and torch.equal(unwrap(left), values_in(other, layout))


@implements_on_pairs("allclose", derivative=Builtin.ABSENT)
def allclose(func: Any, *args: Any, **kwargs: Any) -> bool:
    _, operands, options = align_call(func, args, kwargs)
    return bool(func(*operands, **options))


@implements_on_pairs("broadcast_tensors", dispatch=False)
def broadcast_tensors(func: Any, *tensors: Any) -> tuple[JaggedTensor, ...]:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (list, tuple)) else tensors
    layout, operands, _ = align_call(func, tensors, {})
    expanded = zip(tensors, torch.broadcast_tensors(*operands), strict=True)
    return tuple(one_axis.standing_for(source, values, layout) for source, values in expanded)


@implements_on_pairs("expand_as", dispatch=False)
def expand_as(func: Any, source: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A source with fewer ragged axes gains those of `other`."""
    if isinstance(source, PairTensor):
        sizes = list(other.shape)
        for dim in common_pairs(func, (source, other))[0].axes[1:] if isinstance(other, JaggedTensor) else ():
            sizes[dim] = -1
        return rule_table.front_rules["expand"](torch.Tensor.expand, source, sizes)
    if not isinstance(other, PairTensor):
        raise unsupported_on_pairs(func, "unless `other` has both")
    layout, (target, values), _ = align_call(func, (other.detach(), source), {})
    return one_axis.standing_for(source, values.expand_as(target), layout)
