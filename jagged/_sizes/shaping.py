"""Factories, expansions and reshapes whose shape holds both the batch and a ragged size, and so give a JaggedTensor."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from jagged._rules.shape.reshape_ragged import recut
from jagged._sizes.each_row import require_size
from jagged._sizes.forms import NUMBERS, shape_in
from jagged._sizes.indexing import own_size
from jagged._sizes.lifting import axis_of, blank, dense_on_rows, layout_of, lifted, lifted_to_heads
from jagged._sizes.origins import may_have_batch
from jagged._sizes.uses import Use, as_number, batch_of, call_again, marked_shape
from jagged._structure.ambiguity import origin_of
from jagged._structure.formula import Formula, Operation, formula_of
from jagged._structure.layout import sequences
from jagged._structure.size import resolve_sizes
from jagged._tensor.flattened import FlattenedTensor, blank_for
from jagged._tensor.sizes import BatchSize, RaggedSize, ValueCount, plain_size, same_size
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
        (_, factor), *others = shape[0].size.formula.terms
        if others or not shape[0].size.formula.is_linear:
            return NotImplemented
        axis = axis_of(use.name, require_size(use, shape[0].size // factor), (values := made(shape)).device)
        result = blank_for(sequences(axis.offsets, len(axis.offsets) - 1, axis.bound), values, int(shape[0]) // factor)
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
    """Also `repeat`, where it repeats axes of size 1 or the whole tensor."""
    source, shape = use.args[0], shape_in(use.name, use.args, use.kwargs)[0]
    shape = [*[1] * (source.dim() - len(shape)), *shape] if use.name == "tile" else shape
    if len(shape) < source.dim() or not use.has_sizes:
        return NotImplemented
    ragged, extra, repeats = _ragged_in(use, shape), len(shape) - source.dim(), use.name in ("repeat", "tile")
    is_jagged = isinstance(source, JaggedTensor)
    along = {
        dim - extra: size for dim, size in ragged.items() if is_jagged and dim - extra in source._layout.ragged_dims
    }
    if others := [dim for dim, size in along.items() if repeats or size.value != source.size(dim)]:
        if source.size(others[0]) != 1:
            return NotImplemented
        column = call_again(torch.Tensor.select, source, others[0], 0)  # as of `x[:, :1]`
        return use.again(lambda x: call_again(torch.Tensor.unsqueeze, column, others[0]) if x is source else x)
    if is_jagged and not repeats and len(along) == len(ragged):
        return call_again(use.func, source, [-1 if dim in ragged else int(size) for dim, size in enumerate(shape)])
    own = {dim + extra: source._axes[dim] for dim in source._ragged_dims} if type(source) is Table else {}
    sizes, found, place = [*[1] * extra, *source.shape], batch_of(source), _batch_in(use, shape)
    if found is not None:
        place = found[0] + extra
    elif place is None and extra not in ragged and may_have_batch(source, use.rows()):
        place = extra
    if place is None or any(repeats and (sizes[dim] != 1 or dim in own) for dim in ragged):
        return NotImplemented
    if repeats and found is None and type(shape[place]) is BatchSize and sizes[place] != 1:  # as heads in each row
        split = call_again(torch.Tensor.unsqueeze, source, place - extra)
        repeated = call_again(torch.Tensor.repeat, split, [*shape[: place + 1], 1, *shape[place + 1 :]])
        return call_again(torch.Tensor.flatten, repeated, place, place + 1)
    if found is None and type(source) is not PerRow and len(ragged | own) > 1 and sizes[place] == 1:
        return NotImplemented  # a mask, which is never written out for each row
    factor = shape[place].factor if type(shape[place]) is BatchSize and not is_jagged else 1
    factor = found[1].size // found[1].rows if found is not None and not is_jagged and found[1].rows else factor
    if (found is not None and repeats and shape[place] != 1) or (type(source) is PerRow and factor != 1):
        raise use.refusal("to repeat the batch in the same call", "Use one call for each.")
    rows = use.rows()
    result = lifted(use.name, source, rows, place - len(shape)) if type(source) is PerRow else source
    if isinstance(result, JaggedTensor):
        result = _with_more_axes(use, result, len(shape), ragged)
    elif ragged or own:
        dense = result.as_subclass(torch.Tensor)[(None,) * (len(shape) - result.dim())]
        result = dense_on_rows(use.name, dense, place, ragged | own, factor)
    rest = [(1 if repeats else -1) if dim == place or dim in ragged else int(size) for dim, size in enumerate(shape)]
    return call_again(use.func, result, rest)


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
        return _finding_batch(use, shape)
    is_flat = isinstance(source, JaggedTensor) and not source._layout.is_nested and source._layout.outer is None
    if is_flat and len(ragged) == 1 and len(source._layout.ragged) == 2 and use.name != "unflatten":
        ragged = _ragged_in(use, shape := _completed(source, shape))
    if is_flat and len(ragged) == 2 and len(source._layout.ragged) == 1:
        shape[max(ragged)] = _as_window(shape[max(ragged)])
        ragged = _ragged_in(use, shape)
    if is_flat and len(ragged) == 2 and not keeps_axes(source, [*ragged.values()]):
        if len(source._layout.ragged) == 1 and not all(size.formula.is_linear for size in ragged.values()):
            raise use.refusal("to split each row into parts of another size")
        return _recut(use, source, _whole_shape(use, shape))
    if isinstance(source, FlattenedTensor) and len(ragged) == 1 and len(shape) > 1 and shape[0] == -1 and 1 in ragged:
        rest, size = math.prod(map(int, shape[2:])), ragged[1]
        if use.name != "unflatten" and (count := size.formula.total() * rest) and source.numel() == count:
            shape[0] = size.formula.rows
    if isinstance(source, FlattenedTensor) and len(ragged) == 1 and BatchSize in map(type, shape):
        is_batch_first = [*map(type, shape)].index(BatchSize) < min(ragged)
        if is_batch_first != (source._layout.axes[0] < source._layout.axes[1]):
            raise use.refusal(
                "on the other side of the batch than before flattening", "To move an axis, use transpose."
            )
    if isinstance(source, (JaggedTensor, FlattenedTensor)):
        counts = isinstance(source, JaggedTensor)
        args, kwargs = with_shape([plain_size(size if counts else as_number(size)) for size in shape])
        if isinstance(source, JaggedTensor) and may_differ_by_row(source, source._layout.bounds, shape):
            return _if_sized_so(use, shape, lambda: call_again(use.func, *args, **kwargs))
        return call_again(use.func, *args, **kwargs)
    return _as_rows(use, source, _whole_shape(use, shape)) if ragged else NotImplemented


def _as_window(size: Any) -> Any:
    """Einops finds the size of a window as `T // windows`, which may be one number. Reads the lengths."""
    term = size.formula.terms[0][0] if type(size) is RaggedSize and len(size.formula.terms) == 1 else None
    if not (isinstance(term, Operation) and term.function is operator.floordiv and size.formula == formula_of(term)):
        return size
    if not all(isinstance(part, Formula) for part in term.operands):
        return size
    whole, parts = (part.on_host() for part in term.operands)
    return size.value if torch.equal(whole, parts * size.value) else size


def may_differ_by_row(x: JaggedTensor, bounds: list[int], shape: list[Any]) -> bool:
    """Whether a -1 in a reshape may be no one number, as in `view(B, -1, S)` of `[B, T * S]`."""
    own = {length for dim in x._layout.ragged_dims for length in own_size(x, dim).lengths()}
    sizes = [size for size in shape if type(size) is RaggedSize]
    return -1 in shape and any(
        size.value not in bounds and not own.issuperset(size.formula.lengths()) for size in sizes
    )


def _if_sized_so(use: Use, shape: list[Any], at_bounds: Callable[[], Any]) -> Any:
    """The reshape at the bounds, if that gives the rows the ragged sizes that were asked for."""
    try:
        x = at_bounds()
    except ValueError:
        return NotImplemented
    if not isinstance(x, JaggedTensor):
        return NotImplemented
    own = marked_shape(x)
    ragged = _ragged_in(use, _whole_shape(use, shape))
    is_right = all(type(own[dim]) is RaggedSize and same_size(own[dim], size) for dim, size in ragged.items())
    return x if is_right else NotImplemented


def _finding_batch(use: Use, shape: list[Any]) -> Any:
    """`B` shows the batch axis of a tensor that had all rows without a label, such as `c + table[:T]`."""
    source = use.args[0]
    if BatchSize not in map(type, shape) or (type(source) is Table and len(source._axes) > len(source._ragged_dims)):
        return NotImplemented
    place: Any = _batch_in(use, shape)
    factor, result = shape[place].factor, use.again(as_number)
    place += use.step.argument(1, "dim") % source.dim() if use.name == "unflatten" else 0
    if not isinstance(result, (Table, PerRow)):
        return result
    return lifted_to_heads(use.name, result, use.rows(), factor, place - result.dim())


def _completed(x: JaggedTensor, shape: list[Any]) -> list[Any]:
    """Where two ragged axes swap their sizes and one is given as -1, the shape with that one."""
    first, second = sorted(x._layout.ragged_dims)
    if len(shape) != x.dim() or second != first + 1:
        return shape
    own = marked_shape(x)
    for given, other in (first, second), (second, first):
        is_open = type(size := shape[given]) is RaggedSize and shape[other] == -1
        if is_open and not same_size(size, own[given]) and same_size(size, own[other]):
            return [own[given] if dim == other else each for dim, each in enumerate(shape)]
    return shape


def _whole_shape(use: Use, shape: list[Any]) -> list[Any]:
    if use.name != "unflatten":
        return shape
    old = use.args[0].shape
    start = use.step.argument(1, "dim") % len(old)
    return [*old[:start], *shape, *old[start + 1 :]]


def _recut(use: Use, x: JaggedTensor, shape: list[Any]) -> Any:
    """As in the shift of relative positions, `view(B, T + 1, T)` of `[B, T, T + 1]`."""
    (first, second), dims = (ragged := _ragged_in(use, shape)), sorted(x._layout.ragged_dims)
    others = [size for dim, size in enumerate(shape) if dim not in ragged]
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    if second != first + 1 or dims not in ([first], [first, second]) or len(others) != len(kept):
        return NotImplemented
    if any(size not in (-1, own) for size, own in zip(others, kept, strict=True)):
        return NotImplemented
    use.rows()
    merged = call_again(torch.Tensor.flatten, x, first, dims[-1])
    result = recut(use.name, merged, [axis_of(use.name, size, x.device) for size in ragged.values()])
    return read_only(result, x, "it is a copy that stands for a reshape")


def _as_rows(use: Use, dense: torch.Tensor, shape: list[Any]) -> Any:
    """A plain tensor holds either the values of all rows end to end, or padded rows."""
    ragged = _ragged_in(use, shape)
    if list(ragged) == [1] and shape[0] in (rows := ragged[1].formula.rows, -1) and dense.dim() and not batch_of(dense):
        total, features = ragged[1].formula.total(), [*map(int, shape[2:])]
        is_padded = dense.shape[:2] == (rows, ragged[1].value) and len(dense) != total
        width = math.prod(dense.shape[1:] if -1 in features else features)
        if not is_padded and dense.numel() == total * width and (found := resolve_sizes(features, width)) is not None:
            use.rows()
            layout, _ = layout_of(use.name, 0, {1: axis_of(use.name, ragged[1], dense.device)})
            return wrap_alias(dense.reshape(total, *found), layout)
    # One that was made while T was alive, and has the bound for a size, went by `int(T)` or `range(T)`.
    if origin_of(dense) is not None or not all(size.value in dense.shape for size in ragged.values()):
        raise use.refusal(f"to reshape the plain tensor {list(dense.shape)}, whose size does not follow the rows")
    return use.again(lambda item: int(item) if type(item) is RaggedSize else item)
