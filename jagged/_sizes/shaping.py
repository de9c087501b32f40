"""Factories, expansions and reshapes whose shape holds both the batch and a ragged size, and so give a JaggedTensor."""

import math
from typing import Any

import torch

from jagged._rules.shape.reshape_ragged import recut
from jagged._sizes.each_row import require_size
from jagged._sizes.forms import NUMBERS, shape_in
from jagged._sizes.indexing import own_size
from jagged._sizes.lifting import axis_of, blank, dense_on_rows, layout_of, lifted
from jagged._sizes.origins import may_have_batch
from jagged._sizes.uses import Use, as_number, batch_of, call_again
from jagged._structure.ambiguity import Batch
from jagged._structure.layout import sequences
from jagged._tensor.flattened import FlattenedTensor, blank_for
from jagged._tensor.sizes import BatchSize, RaggedSize, ValueCount, plain_size
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_alias
from jagged._tensor.views import read_only


def _ragged_in(use: Use, shape: list[Any]) -> dict[int, RaggedSize]:
    return {dim: require_size(use, size) for dim, size in enumerate(shape) if type(size) in NUMBERS}


def _batch_in(use: Use, shape: list[Any]) -> int | None:
    """The place of `B`, or of a multiple of it."""
    places = [dim for dim, size in enumerate(shape) if type(size) is BatchSize]
    if len(places) > 1 or (places and shape[places[0]] != shape[places[0]].factor * use.rows()):
        raise use.refusal("in a shape that does not have one batch axis with that size's rows")
    return places[0] if places else None


def make(use: Use) -> Any:
    """`zeros(B, T, C)` is jagged, and `zeros(B * T, C)` flattened."""
    shape, with_shape = shape_in(use.name, use.args, use.kwargs)
    ragged = _ragged_in(use, shape)
    if len(ragged) != len(use.numbers) or use.tables or use.per_row or "out" in use.kwargs:
        return NotImplemented

    def made(shape: list[Any]) -> torch.Tensor:
        args, kwargs = with_shape([*map(int, shape)])
        return use.func(*map(as_number, args), **{**kwargs, "requires_grad": False})  # type: ignore[no-any-return]

    if not ragged and shape and type(shape[0]) is ValueCount and shape[0] and not shape[0].size.formula.constant:
        (length, factor), *others = shape[0].size.formula.terms
        if others or not shape[0].size.formula.is_linear:
            return NotImplemented
        axis = axis_of(use.name, shape[0].size // factor, (values := made(shape)).device)
        result = blank_for(sequences(axis.offsets, len(axis.offsets) - 1, axis.bound), values, axis.total)
    elif not ragged or (batch := _batch_in(use, shape)) is None:
        return NotImplemented
    else:
        factor, device = shape[batch].factor, made([0]).device
        if factor != 1:  # as heads that are merged into the batch
            shape.insert(batch + 1, factor)
        axes = {dim: axis_of(use.name, size, device) for dim, size in _ragged_in(use, shape).items()}
        layout, count = layout_of(use.name, batch, axes)
        result = wrap(made([count, *layout.features(shape)]), layout)
        if factor != 1:
            result = call_again(torch.Tensor.flatten, result, batch, batch + 1).detach()
    return result.requires_grad_() if use.kwargs.get("requires_grad") else result


def expand(use: Use) -> Any:
    """Also `repeat` of axes of size 1."""
    source, shape = use.args[0], shape_in(use.name, use.args, use.kwargs)[0]
    repeats = use.name in ("repeat", "tile")
    shape = [*[1] * (source.dim() - len(shape)), *shape] if use.name == "tile" else shape
    ragged, extra = _ragged_in(use, shape), len(shape) - source.dim()
    if extra < 0 or not (ragged or isinstance(source, (Table, PerRow))):
        return NotImplemented
    if isinstance(source, JaggedTensor) and not repeats:
        new = {dim: size for dim, size in ragged.items() if dim - extra not in source._layout.ragged_dims}
        if not new:
            return call_again(use.func, source, [-1 if dim in ragged else int(size) for dim, size in enumerate(shape)])
    labels = {dim + extra: label for dim, label in source._axes.items()} if type(source) is Table else {}
    found, place = batch_of(source), _batch_in(use, shape)
    if found is not None:
        place = found[0] + extra
    elif place is None and may_have_batch(source, use.rows()) and not labels and extra not in ragged:
        place = extra
    is_mask = found is None and type(source) is not PerRow and len({*ragged, *source_dims(labels)}) > 1
    if place is None or (is_mask and (place < extra or source.size(place - extra) == 1)):
        return NotImplemented  # a table, which is never written out for each row
    rows, widened = use.rows(), [dim for dim, size in enumerate(shape) if type(size) in (BatchSize, RaggedSize)]
    if repeats and any(dim >= extra and (source.size(dim - extra) != 1 or dim in labels) for dim in widened):
        return NotImplemented
    factor = shape[place].factor if type(shape[place]) is BatchSize else 1
    if type(source) is PerRow:
        source = lifted(use.name, source, rows, place - len(shape))
        if factor != 1:
            raise use.refusal("to expand such a tensor over a multiple of the batch")
    if isinstance(source, JaggedTensor):
        result = _with_more_axes(use, source, len(shape), ragged)
    else:
        dense = source.as_subclass(torch.Tensor)[(None,) * (len(shape) - source.dim())]
        sizes = ragged | {dim: labels[dim] for dim in source_dims(labels)}
        result = (
            dense_on_rows(use.name, dense, place, sizes, factor)
            if sizes
            else source[(None,) * (len(shape) - source.dim())]
        )
    rest = [(1 if repeats else -1) if dim in widened else size for dim, size in enumerate(shape)]
    return call_again(use.func, result, rest)


def source_dims(labels: dict[int, Any]) -> list[int]:
    return [dim for dim, label in labels.items() if type(label) is not Batch]


def _with_more_axes(use: Use, x: JaggedTensor, rank: int, ragged: dict[int, RaggedSize]) -> torch.Tensor:
    x = call_again(torch.Tensor.__getitem__, x, (None,) * (rank - x.dim())) if rank > x.dim() else x
    new = {dim: axis_of(use.name, size, x.device) for dim, size in ragged.items() if dim not in x._layout.ragged_dims}
    if not new:
        return x
    layout, count = layout_of(use.name, x._layout.axes[0], new)
    frame = blank(layout, count, [1] * (rank - len(layout.axes)))
    return call_again(torch.broadcast_tensors, x, frame)[0]  # type: ignore[no-any-return]


def keeps_axes(x: JaggedTensor, ragged: list[RaggedSize]) -> bool:
    """Whether these sizes are, as far as the host knows, those of the ragged axes of `x` in their order."""
    return [size.formula for size in ragged] == [own_size(x, dim) for dim in sorted(x._layout.ragged_dims)]


def reshape(use: Use) -> Any:
    source, (shape, with_shape) = use.args[0], shape_in(use.name, use.args, use.kwargs)
    ragged = _ragged_in(use, shape)
    if isinstance(source, (Table, PerRow)):
        return NotImplemented
    if isinstance(source, JaggedTensor) and len(ragged) == 2 and not keeps_axes(source, [*ragged.values()]):
        return _recut(use, source, shape, ragged)
    if isinstance(source, FlattenedTensor) and len(ragged) == 1 and len(shape) > 1 and shape[0] == -1 and 1 in ragged:
        rest, size = math.prod(map(int, shape[2:])), ragged[1]
        if use.name != "unflatten" and (count := size.formula.total() * rest) and source.numel() == count:
            shape[0] = size.formula.rows
    if isinstance(source, (JaggedTensor, FlattenedTensor)):
        counts = isinstance(source, JaggedTensor)
        args, kwargs = with_shape([plain_size(size if counts else as_number(size)) for size in shape])
        return call_again(use.func, *args, **kwargs)
    return _as_rows(use, source, shape, ragged) if ragged else NotImplemented


def _recut(use: Use, x: JaggedTensor, shape: list[Any], ragged: dict[int, RaggedSize]) -> Any:
    """As in the shift of relative positions, `view(B, T + 1, T)` of `[B, T, T + 1]`."""
    if use.name == "unflatten":
        start = use.step.argument(1, "dim") % x.dim()
        shape = [*x.shape[:start], *shape, *x.shape[start + 1 :]]
    first, second = (dims := _ragged_in(use, shape))
    if second != first + 1 or min(x._layout.ragged_dims) != first:
        return NotImplemented
    use.rows()
    merged = call_again(torch.Tensor.flatten, x, first, max(x._layout.ragged_dims))
    if len(merged._layout.ragged) != 1 or [*merged.shape[:first], *merged.shape[first + 1 :]] != [
        size if size != -1 else merged.size(dim - (dim > first)) for dim, size in enumerate(shape) if dim not in dims
    ]:
        return NotImplemented
    result = recut(use.name, merged, [axis_of(use.name, size, x.device) for size in ragged.values()])
    return read_only(result, x, "it is a copy that stands for a reshape")


def _as_rows(use: Use, dense: torch.Tensor, shape: list[Any], ragged: dict[int, RaggedSize]) -> Any:
    """A plain tensor holds either the values of all rows end to end, or padded rows."""
    if use.name == "unflatten":
        start = use.step.argument(1, "dim") % dense.dim()
        shape, ragged = (
            [*dense.shape[:start], *shape, *dense.shape[start + 1 :]],
            {dim + start: size for dim, size in ragged.items()},
        )
    if list(ragged) == [1] and not batch_of(dense):
        size, rows = ragged[1], ragged[1].formula.rows
        is_padded = dense.dim() > 1 and dense.shape[:2] == (rows, size.value) and dense.size(0) != size.formula.total()
        if shape[0] in (rows, -1) and not is_padded and dense.dim():
            total, features = size.formula.total(), [*map(int, shape[2:])]
            if len(dense) == total if -1 in features else dense.numel() == total * math.prod(features):
                use.rows()
                layout, _ = layout_of(use.name, 0, {1: axis_of(use.name, size, dense.device)})
                if -1 in features and not total:
                    features[features.index(-1)] = math.prod(dense.shape[1:]) // -math.prod(features)
                return wrap_alias(dense.reshape(total, *features), layout)
    if not all(size.value in dense.shape for size in ragged.values()):
        return NotImplemented
    return use.again(lambda item: int(item) if type(item) is RaggedSize else item)
