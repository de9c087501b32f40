"""K in `B, J, K = x.shape` of rows of rows, which has a value for each inner row and none for a row."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._rules.shape.inner_rows import with_outer_level
from jagged._sizes import arithmetic
from jagged._sizes.forms import FACTORIES, NUMBERS, RESHAPES, shape_in
from jagged._sizes.indexing import own_size
from jagged._sizes.lifting import axis_of
from jagged._sizes.uses import Use, batch_of, call_again
from jagged._structure import nesting
from jagged._structure.ambiguity import mark_batch
from jagged._structure.formula import Length
from jagged._structure.layout import STANDARD_AXES, Layout, sequences
from jagged._tensor import watch
from jagged._tensor.flattened import FlattenedTensor, as_plain
from jagged._tensor.sizes import BatchSize, RaggedSize, ValueCount, batch_size, plain_size, size_of
from jagged._tensor.tables import PerRow
from jagged._tensor.tensor import JaggedTensor, nest, wrap_alias
from jagged._tensor.token_axis import IN_ORDER
from jagged_kernels.common.precision import widest_float


def has_levels(x: Any) -> bool:
    return isinstance(x, JaggedTensor) and (x._layout.is_nested or x._layout.outer is not None)


def swaps_levels(sizes: Sequence[Any]) -> bool:
    """Whether an inner level's size stands before that of its outer level."""
    pairs = itertools.combinations([[*size.formula.lengths()] for size in sizes], 2)
    return any(inner.above is outer.axis.offsets for first, second in pairs for inner in first for outer in second)


def swaps_sides(x: Any, shape: Sequence[Any]) -> bool:
    """Whether the shape has the width of the innermost images in front of their height, or of a -1 for that."""
    if not has_levels(x) or len(axes := x._layout.ragged) < 2 or axes[-1].parent != axes[-2].parent:
        return False
    height, width = (own_size(x, dim) for dim in sorted(x._layout.ragged_dims[-2:]))
    sizes = [size.formula if type(size) is RaggedSize else size for size in shape]
    if height == width or width not in sizes or height in sizes[: (place := sizes.index(width))]:
        return False
    return height in sizes[place:] or -1 in sizes[place:]


def resolve(use: Use) -> Any:
    levels = [length.above for size in use.sizes for length in size.formula.lengths()]
    above = next((level for level in levels if level is not None), None)
    if above is None:
        return NotImplemented
    if use.name in (*RESHAPES, *FACTORIES, "expand", "broadcast_to") and (made := _shaped(use)) is not NotImplemented:
        return made
    if use.name in RESHAPES or any(level is not above for level in levels):
        return NotImplemented
    if flats := [x for x in use.tensors if isinstance(x, FlattenedTensor)]:
        return _on_dense_results(use, flats, above)
    return _arithmetic(use, above) if arithmetic.is_with_a_number(use) and use.jagged else NotImplemented


def _of_a_batch(use: Use, size: RaggedSize) -> RaggedSize:
    """The same size, for a call in which the inner rows are the batch."""
    axis = axis_of(use.name, size, next(size.formula.lengths()).offsets.device)
    return size_of(Length(axis, axis.total), watch.lease())


def _on_dense_results(use: Use, flats: Sequence[Any], above: torch.Tensor) -> Any:
    """As in `t.sum(1) / K` of `t = x.view(B * J, K, C)`: what has an entry for each inner row is their batch."""
    for x in flats:
        if x._layout.offsets is not above or x._axis.order is not IN_ORDER or (x._axis.outer, x._axis.inner) != (1, 1):
            return NotImplemented
    layout, count = flats[0]._layout, flats[0]._axis.total
    plain: dict[int, Any] = {id(x): mark_batch(as_plain(x), count, x._axis.dim) for x in flats}
    plain |= {id(size): _of_a_batch(use, size) for size in use.numbers if size.formula.length is not None}
    if use.is_edit and id(use.args[0]) in plain:
        raise use.refusal("to edit a result of the inner rows", "Use the out-of-place operator.")
    result, outer = use.again(lambda item: plain.get(id(item), item)), nesting.as_outer(layout, count, layout.outer)
    if isinstance(result, JaggedTensor):
        if result._layout.outer is None and result._layout.rows == count:
            result._layout = result._layout.within(outer)
    elif type(result) is torch.Tensor and (batch := batch_of(result)) is not None and batch[1].size == count:
        result = with_outer_level(result, outer, batch[0])
        return result.clone() if result.requires_grad else result  # flattened values would refuse edits
    return result


def _arithmetic(use: Use, above: torch.Tensor) -> Any:
    """`x / K` or `x.sum(2) / K`. The number becomes an operand on the outer level."""
    (x,), (number,) = use.jagged, use.numbers
    layout = x._layout
    if (
        layout.ragged[0].offsets is not above
        or layout.groups
        or layout.merged
        or not (layout.is_nested or layout.is_sequences)
    ):
        return NotImplemented
    dtype, wide = arithmetic.dtypes_of(use)
    values = number.formula.on_device(x.device, widest_float(x.device)).to(wide).view(-1, *[1] * (x.dim() - 2))
    operand = wrap_alias(values, sequences(above, layout.rows, layout.bounds[0], layout.axes[:2]))
    return call_again(torch.Tensor.to, use.again(lambda item: operand if item is number else item), dtype)


def _shaped(use: Use) -> Any:
    """A shape `[B, J, K, ...]` for a tensor that does not have these levels yet."""
    shape, with_shape = shape_in(use.name, use.args, use.kwargs)
    ragged, source = [size for size in shape if type(size) in NUMBERS], use.args[0]
    if use.name in RESHAPES and swaps_levels(ragged):
        raise use.refusal("with an inner level in front of its outer one", "To move an axis, use transpose.")
    if use.name in RESHAPES and swaps_sides(source, shape):
        raise use.refusal("to swap two ragged axes of inner rows", "To move an axis, use transpose.")
    is_merged = use.name in ("view", "reshape") and type(source) is FlattenedTensor and type(shape[0]) is ValueCount
    if is_merged and shape[0].size.formula.length is not None:  # `view(B * J, K, C)`
        shape[:1] = batch_size(shape[0].size.formula.rows), shape[0].size
        ragged.insert(0, shape[1])
    if [*map(type, shape[:3])] != [BatchSize, RaggedSize, RaggedSize] or len(ragged) != 2 or len(use.numbers) > 2:
        return NotImplemented
    rows, level, size, *features = shape
    if level.formula.length is None or rows != level.formula.rows or "out" in use.kwargs:
        return NotImplemented
    outer = sequences(level.formula.length.offsets, int(rows), int(level))
    if any(length.above is not outer.offsets for length in size.formula.lengths()):
        return NotImplemented
    if use.name in RESHAPES:
        split = _split(use, outer, size, shape) if use.name in ("view", "reshape") else NotImplemented
        return call_again(torch.flatten, split, 0, 1) if is_merged and split is not NotImplemented else split
    count, size = batch_size(size.formula.rows), _of_a_batch(use, size)
    if use.name in FACTORIES:
        args, kwargs = with_shape([count, size, *features])
        args = [args[0].new_empty(0), *args[1:]] if use.name.startswith("new_") else args
        made = call_again(use.func, *args, **{**kwargs, "requires_grad": False})
        if made.device != outer.offsets.device:
            raise use.refusal("to make rows of rows on another device than theirs", "Pass device=x.device.")
        return call_again(torch.Tensor.detach, nest(made, outer)).requires_grad_(kwargs.get("requires_grad", False))
    if type(source) is PerRow or source.device != outer.offsets.device:
        return NotImplemented
    frame = nest(call_again(torch.empty, count, size, *[1] * len(features), device=source.device), outer)
    expanded = call_again(torch.broadcast_tensors, source, frame)[0]
    return call_again(use.func, expanded, [-1, -1, -1, *features])


def _split(use: Use, outer: Layout, size: RaggedSize, shape: Sequence[Any]) -> Any:
    """Undo `x.view(-1, C)` or `x.view(B, J * K, C)`."""
    source = use.args[0]
    if has_levels(source) or not isinstance(source, (JaggedTensor, FlattenedTensor)):
        return NotImplemented
    if source._layout.axes != STANDARD_AXES or not source._layout.is_sequences:
        return NotImplemented
    axis = axis_of(use.name, size, source.device)
    inner = sequences(axis.offsets, size.formula.rows, axis.bound)
    levels = nesting.nested(outer, inner.inserting(0), axis.total)  # type: ignore[arg-type]
    source._layout.require_same_rows(sequences(levels.starts, outer.rows, source._layout.max_len), use.name)
    merged = call_again(use.func, source, plain_size([shape[0], math.prod(plain_size(shape[1:3])), *shape[3:]]))
    if merged._layout.axes != STANDARD_AXES or merged._values.size(0) != axis.total:
        return NotImplemented
    nested = wrap_alias(merged._stored_values(), levels)
    nested._origin = merged._origin
    return nested
