"""Follow the axis of a flattened tensor that runs over the tokens of all rows, by what each ATen operator does.

A size that equals the total proves nothing, so an operator that is not known here counts as one that reorders.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.dynamo_private import guard_or_false
from jagged._tensor import rule_table

IN_ORDER, MIXED = "in order", "mixed"
BLANK = "blank"  # a new buffer with the size of the total, which has no order to lose


class TokenAxis(NamedTuple):
    """Axis `dim` is a product of `outer`, the `total` tokens and `inner`, in this order."""

    dim: int
    total: int
    outer: int = 1
    inner: int = 1
    order: Any = IN_ORDER  # or after a permutation, a tensor of the token that each entry came from


class Call(NamedTuple):
    """One operator, its arguments by their names in its schema, and one of its results."""

    name: str
    arguments: dict[str, Any]
    out: torch.Tensor


# Given a flattened operand, by its name and shape: the axis of the result in which its entries stay in place, if any.
Rule = Callable[[Call, str, Sequence[int], int], int | None]


def reshaped(axis: TokenAxis, old: Sequence[int], new: Sequence[int]) -> TokenAxis | None:
    """None if the tokens would be cut over several axes."""
    outer, inner = math.prod(old[: axis.dim]) * axis.outer, math.prod(old[axis.dim + 1 :]) * axis.inner
    for dim in range(len(new)):
        before, after = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if _divides(before, outer) and _divides(after, inner):
            return axis._replace(dim=dim, outer=outer // before, inner=inner // after)
    return None


def _divides(factor: int, size: int) -> bool:
    return guard_or_false(factor != 0) and guard_or_false(size % factor == 0)


def _broadcast(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    return dim + call.out.dim() - len(shape)


def _leading(trailing: int) -> Rule:
    """For an operator that acts on this many last axes of each operand."""
    return lambda call, name, shape, dim: dim if dim < len(shape) - trailing else None


def _first(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    """For an operator on a batch, whose other operands are weights."""
    return 0 if dim == 0 and name not in ("weight", "bias") else None


def _named_dims(call: Call, rank: int) -> list[int]:
    given = [value for name, value in call.arguments.items() if _DIM.fullmatch(name)]
    dims = [dim for item in given if item is not None for dim in (item if isinstance(item, Sequence) else [item])]
    return [dim % rank for dim in dims] or list(range(rank))


def _along(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    dims = _named_dims(call, len(shape))
    if dim in dims:
        return None
    return dim if call.out.dim() >= len(shape) else dim - sum(other < dim for other in dims)


def _inserting(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    return dim + (call.arguments["dim"] % call.out.dim() <= dim)


def _permuted(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    dims = _named_dims(call, len(shape))
    if call.name == "permute":
        return dims.index(dim)
    return dims[::-1][dims.index(dim)] if dim in dims else dim


def _written(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    """The entries of the target stay where they are."""
    return dim if name == "self" else _along(call, name, shape, dim) if "dim" in call.arguments else None


def _product(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    left, right = [key for key, value in call.arguments.items() if torch.is_tensor(value)][-2:]
    if name not in (left, right):
        return _broadcast(call, name, shape, dim)
    return None if dim == (len(shape) - 1 if name == left else max(len(shape) - 2, 0)) else dim


def _gathered(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    if name != "index":
        return _along(call, name, shape, dim)
    return dim if call.name == "gather" else call.arguments["dim"] % call.out.dim()


def _indexed(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    indices = {place: index for place, index in enumerate(call.arguments["indices"]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return dim if name == "self" and dim < min(indices) else None
    rank = max(index.dim() for index in indices.values())
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    if name != "self":
        return start + dim + rank - len(shape)
    kept = dim - sum(place < dim for place in indices)
    return None if dim in indices else kept + rank * (kept >= start)


def _padded(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    return None if any(call.arguments["pad"][2 * (len(shape) - 1 - dim) :][:2]) else dim


def _normalized(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    return dim if dim < len(shape) - len(call.arguments["normalized_shape"]) else None


def _recurrent(call: Call, name: str, shape: Sequence[int], dim: int) -> int | None:
    is_first = call.name == "_cudnn_rnn" and call.arguments["batch_first"]
    return dim if name == "input" and dim == (0 if is_first else 1) else None


_DIM = re.compile(r"dims?\d?|dimension")
_SAME_SHAPE = """
    alias detach clone copy _to_copy fill zero masked_fill expand repeat native_dropout _conj _neg_view bernoulli normal
    uniform exponential poisson _prelu_kernel log_sigmoid_forward rrelu_with_noise hardswish floor_divide complex polar
    isin bucketize mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy.* .*_like
"""
_RULES: dict[str, Rule] = {
    "|".join(_SAME_SHAPE.split()): _broadcast,
    "view_as_real|view_as_complex|.*batch_norm.*": _leading(0),
    "embedding": lambda call, name, shape, dim: dim if name == "indices" else None,
    "unsqueeze|stack": _inserting,
    "permute|transpose|t": _permuted,
    "index_(add|copy|fill|reduce)|_?index_put.*|scatter.*|.*_scatter": _written,
    "(add)?m[mv]|b(addb)?mm|_addmm_activation|_int_mm": _product,
    "gather|index_select": _gathered,
    "index|_unsafe_index": _indexed,
    "constant_pad_nd": _padded,
    "native_layer_norm|_fused_rms_norm": _normalized,
    "_cudnn_rnn|mkldnn_rnn_layer": _recurrent,
    "multinomial|searchsorted|jagged::((add_)?rmsnorm|gated(_into)?|truncate|draw)": _leading(1),
    "tri[lu]|_cdist_forward|_scaled_dot_product.*|_?linalg_(?!vector_norm|cross).*": _leading(2),
    "convolution|.*pool[23]d.*|.*upsample_.*|.*_pad[123]d|im2col|col2im|.*grid_sampler.*|pixel_(un)?shuffle": _first,
    "native_group_norm|nll_loss.*|multi.*_margin_loss.*|_thnn_fused_.*_cell|_trilinear": _first,
}
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze")
# Operators that choose or move entries along an axis. What they give has an order, if a wrong one.
_PERMUTING = ("flip", "roll", "index_select", "index")


@functools.cache
def rule_for(op: Any) -> Rule | None:
    name = rule_table.name_of(op).removesuffix("_")
    found = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)
    if found is not None or "::" in name:
        return found
    if rule_table.is_pointwise(name):
        return _broadcast
    return _along if any(map(_DIM.fullmatch, torch_private.parameter_defaults(op))) else None


def declare_tokenwise(name: str) -> None:
    """The custom operator of this name keeps the tokens of its first flattened operand in their axis."""
    _RULES[re.escape(name.removesuffix("_"))] = _leading(0)
    rule_for.cache_clear()


def meeting_dim(op: Any, arguments: dict[str, Any], rank: int, dim: int, name: str, other: torch.Tensor) -> int | None:
    """The axis of the operand `other`, which has `name`, whose entries meet those of axis `dim` of one of `rank`."""
    rule = rule_for(op)
    if rule is _broadcast:
        dim += other.dim() - rank
    elif name != "target" and rule is not _inserting:
        is_alongside = rule in (_along, _gathered, _written) and other.dim() == rank and "dim" in arguments
        if not is_alongside or arguments["dim"] in (dim, dim - rank):
            return None
    return dim if 0 <= dim < other.dim() and not dynamo_private.known_equal([other.size(dim)], [1]) else None


def follow(op: Any, call: Call, operands: Sequence[tuple[str, Sequence[int], TokenAxis]]) -> TokenAxis | None:
    """The token axis of a result, if it has one. `operands` are the flattened ones, each with its name and shape."""
    if not (shape := call.out.shape):
        return None
    name, old, first = operands[0]
    if call.name.startswith("new_"):
        return TokenAxis(0, first.total, order=BLANK) if dynamo_private.known_equal(shape[:1], [first.total]) else None
    if call.name.endswith("_like") and first.order is not IN_ORDER:
        return first._replace(order=BLANK)
    if call.name in _RESHAPES and "dtype" not in call.arguments:
        return reshaped(first, old, shape)
    rule = _leading(0) if call.name == "view" else rule_for(op)
    kept = []
    for name, old, axis in operands:
        dim = None if rule is None else rule(call, name, old, axis.dim)
        if call.name in ("slice", "cat") and dynamo_private.known_equal(old, shape):
            dim = axis.dim
        if dim is not None and 0 <= dim < len(shape) and guard_or_false(shape[dim] == old[axis.dim]):
            kept.append(axis._replace(dim=dim))
    if type(first.total) is int and first.total == 1 and not kept:  # which no operator can move
        return TokenAxis(0, 1, 1, shape[0])
    return _joined(kept) if kept else _reordered(op, call, *operands[0])


def _joined(axes: Sequence[TokenAxis]) -> TokenAxis:
    first, *others = [axis for axis in axes if axis.order is not BLANK] or axes
    agree = all(axis.dim == first.dim and axis.order is first.order for axis in others)
    return first if agree and all(guard_or_false(axis.outer == first.outer) for axis in others) else _mixed(first)


def _mixed(axis: TokenAxis) -> TokenAxis:
    return axis._replace(order=MIXED)


def _reordered(op: Any, call: Call, name: str, old: Sequence[int], axis: TokenAxis) -> TokenAxis | None:
    """For an operator along the token axis. A result that could pass for rows must remember that it is none."""
    shape = call.out.shape
    if call.name != "index" and torch.Tag.dynamic_output_shape in op.tags:
        return None
    total = axis.total
    if len(shape) != len(old):
        return TokenAxis(0, total, order=MIXED) if dynamo_private.known_equal(shape[:1], [total]) else None
    size = shape[axis.dim]
    if call.name == "repeat" and not torch.is_tensor(axis.order) and _divides(old[axis.dim], size):
        return axis._replace(outer=axis.outer * (size // old[axis.dim]))
    if call.name in ("cat", "repeat") and _divides(total, size):
        return _mixed(axis._replace(outer=size // total, inner=1))
    if not dynamo_private.known_equal([size], [old[axis.dim]]):
        return None
    is_known = axis.order is not MIXED and name == "self" and dynamo_private.known_equal([size], [total])
    if not (is_known and call.name in _PERMUTING):
        return _mixed(axis)
    order = axis.order if torch.is_tensor(axis.order) else torch.arange(total, device=call.out.device)
    if call.name == "flip":
        return axis._replace(order=order.flip(0))
    if call.name == "roll":
        shifts = zip(call.arguments["shifts"], call.arguments["dims"], strict=False)
        steps = [shift for shift, dim in shifts if dim % len(old) == axis.dim]
        return axis._replace(order=order.roll(sum(steps))) if steps else _mixed(axis)
    indices = [index for index in call.arguments.get("indices") or [call.arguments["index"]] if index is not None]
    return axis._replace(order=order[indices[0]]) if [index.dim() for index in indices] == [1] else _mixed(axis)
