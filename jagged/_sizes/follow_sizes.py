"""The rules of `follow` for operators that take sizes: factories, reshapes, expansions and indexing."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jagged._sizes.forms import NUMBERS, Form, Step, shape_in, spelled_out
from jagged._structure.ambiguity import Batch
from jagged._tensor import watch
from jagged._tensor.sizes import BatchSize, RaggedSize, leaves_of, same_size

Labels = Iterator[tuple[int, Any]]  # of the result's axes. None says that an axis met a plain one of full size.
Rule = Callable[[Step, int], Labels]  # given the rank of the result


class Mixed(Exception):
    """An entry of the result depends on the size of a labelled axis."""


def require(condition: Any) -> None:
    if not condition:
        raise Mixed


def only_labelled(step: Step) -> Form:
    """For an operator whose other operands must have no labels."""
    require(step.forms and not any(form.axes for form in step.forms[1:]))
    return step.forms[0]


def _label(size: Any) -> Any:
    """For an axis that is made with this size."""
    if type(size) is BatchSize:
        return Batch(int(size), int(size) // size.factor)
    require(type(size) not in NUMBERS or (type(size) is RaggedSize and size.formula.grows()))
    return size if type(size) is RaggedSize else None


def _new_axes(shape: Sequence[Any]) -> Labels:
    yield from ((dim, label) for dim, label in enumerate(map(_label, shape)) if label is not None)


def flattened(step: Step, rank: int) -> Labels:
    source = only_labelled(step)
    start = step.argument(1, "start_dim", default=0) % max(source.ndim, 1)
    merged = range(start, start + source.ndim - rank + 1)
    for dim, label in source.axes.items():
        if dim in merged and len(merged) > 1:  # only as the outermost of them
            require(type(label) is RaggedSize and math.prod(source.shape[start:dim]) == 1)
            yield start, label * math.prod(source.shape[dim + 1 : merged.stop])
            require(not any(other != dim and other in merged for other in source.axes))
        else:
            yield dim if dim <= start else dim + rank - source.ndim, label


def reshaped(step: Step, rank: int) -> Labels:
    """Each labelled axis stays whole, behind as many entries as before."""
    source, shape = only_labelled(step), shape_in(step.name, step.args, step.kwargs)[0]
    if shape and isinstance(shape[0], torch.dtype):
        require(shape[0].itemsize == source.dtype.itemsize)
        yield from source.axes.items()
        return
    if step.name == "unflatten":
        dim = step.argument(1, "dim") % source.ndim
        own = [source.axes[d] if d in source.table_dims else size for d, size in enumerate(source.shape)]
        shape = [*own[:dim], *shape, *own[dim + 1 :]]
    given = {dim: label for dim, label in _new_axes(shape) if type(label) is RaggedSize}
    if not source.axes:
        require(not given)
        yield from _new_axes(shape)
        return
    virtual = bool(source.table_dims)
    sizes = [1 if virtual and type(size) is BatchSize else int(size) for size in shape]
    if -1 in sizes:
        known = -math.prod(sizes)
        require(known)
        sizes[sizes.index(-1)] = math.prod(source.shape) // known
    first = 0
    for dim, label in sorted(source.axes.items()):
        before, size = math.prod(source.shape[:dim]), source.shape[dim]
        fits = [p for p in range(first, rank) if sizes[p] == size and math.prod(sizes[:p]) == before]
        if not fits and type(label) is Batch and len(source.axes) == 1 and not given:
            yield _regrouped(label, before, sizes)
            return
        marked = [p for p in fits if (type(shape[p]) is BatchSize if type(label) is Batch else p in given)]
        fits = marked or [p for p in fits if shape[p] == -1] or fits[: 1 if type(label) is Batch else None]
        require(fits and (marked or len(fits) == 1) and (type(label) is not Batch or fits[0] not in given))
        yield fits[0], label
        if fits[0] in given:
            yield fits[0], given.pop(fits[0])
        first = fits[0] + 1
    require(not given)


def _regrouped(label: Batch, before: int, sizes: Sequence[int]) -> tuple[int, Batch]:
    """As in `view(-1, C)` and back, where each row keeps a run of the axis."""
    fits = [p for p, size in enumerate(sizes[:-1]) if math.prod(sizes[:p]) == before and size > 1]
    require(fits and label.rows > 1 and sizes[fits[0]] % label.rows == 0 and not label.holds_row_numbers)
    return fits[0], label._replace(size=sizes[fits[0]])


def expanded(step: Step, rank: int) -> Labels:
    source, shape = only_labelled(step), shape_in(step.name, step.args, step.kwargs)[0]
    extra = rank - source.ndim
    own = {dim + extra: label for dim, label in source.axes.items()}
    yield from own.items()
    for dim, size in enumerate(shape, rank - len(shape)):
        label, is_new = _label(size), dim not in own and (dim < extra or source.shape[dim - extra] == 1)
        if step.name in ("repeat", "tile"):
            require(is_new or (label is None and (dim not in own or size == 1)))
        if label is not None and (is_new or type(label) is RaggedSize):
            yield dim, label


def made(step: Step, rank: int) -> Labels:
    shape = shape_in(step.name, step.args, step.kwargs)[0]
    require(sum(type(leaf) in NUMBERS for leaf in step.leaves) == sum(type(size) in NUMBERS for size in shape))
    return _new_axes(shape)


def eye(step: Step, rank: int) -> Labels:
    shape = [step.argument(0, "n"), step.argument(1, "m", default=step.argument(0, "n"))]
    return _new_axes([int(size) if type(size) is BatchSize else size for size in shape])


def arange(step: Step, rank: int) -> Labels:
    given = [*step.args, *(step.kwargs[key] for key in ("start", "end", "step") if key in step.kwargs)]
    has_start = "start" in step.kwargs or len(given) - ("step" in step.kwargs) > 1
    start, stop, stride = [*[0] * (not has_start), *given, 1][:3]
    require(not step.forms and type(start) not in NUMBERS and type(stride) not in NUMBERS)
    if type(stop) is BatchSize and (start, stride) == (0, 1):
        yield 0, _label(stop)._replace(holds_row_numbers=True)
    elif type(stop) in NUMBERS:
        require(stride > 0 and start == int(start) and stride == int(stride))
        yield 0, _label(_count(int(start), stop, int(stride)))


def _count(start: int, stop: Any, stride: int) -> Any:
    return stop if (start, stride) == (0, 1) else (stop + (stride - 1 - start)) // stride


def _sliced(where: slice, size: int, label: Any) -> Any:
    """The label of an axis after this slice."""
    start, stop, stride = where.start or 0, where.stop, where.step or 1
    require(type(start) not in NUMBERS and type(stride) not in NUMBERS and Form not in map(type, leaves_of([where])))
    if label is None and type(stop) not in NUMBERS:
        return None
    if type(label) is Batch:
        require((start, stride) == (0, 1) and (stop is None or (type(stop) is not RaggedSize and stop >= label.size)))
        return label
    if type(stop) in NUMBERS:
        _label(stop)
        if label is not None and not set(label.formula.lengths()).isdisjoint(stop.formula.lengths()):
            require(type(spare := label - stop) is int or (spare.formula.grows() and spare.formula.constant >= 0))
            end = stop if spare >= 0 else label
        else:  # a table of another batch serves as any dense tensor does
            end = stop if stop.value <= size else stop.at_most(size)
    elif stop is not None and watch.later_pass(label.made_in):
        return None
    else:
        end = label if stop is None or stop >= size else (label + stop).at_least(0) if stop < 0 else label.at_most(stop)
    require(start >= 0)
    return _count(0, (end - start).at_least(0) if start else end, stride)


def _listed(index: list[Any]) -> Form:
    require(all(type(leaf) is int for leaf in leaves_of(index)))
    return Form(tensor := torch.tensor(index, device="cpu"), tensor.shape, {})


def indexed(step: Step, rank: int) -> Labels:
    source, indices = step.args[0], []
    axes: list[Any] = []  # a label for each axis that is kept, and () for one that a tensor indexes
    for axis, entry in spelled_out(source.ndim, step.args[1]):
        label = source.axes.get(axis)
        if entry is None:
            axes.append(None)
        elif type(entry) is slice:
            axes.append(_sliced(entry, source.shape[axis], label))
        elif type(entry) in (Form, list):
            index = entry if type(entry) is Form else _listed(entry)
            require(label is None and index.dtype is not torch.bool)  # a negative index would count from the end
            indices.append(index)
            axes += [()] * (index.ndim > 0)
        else:
            require(type(entry) in (int, BatchSize) and (label is None or (type(label) is RaggedSize and entry >= 0)))
    places = [place for place, label in enumerate(axes) if type(label) is tuple]
    first = places[0] if places and places[-1] - places[0] < len(places) else 0
    count = max([index.ndim for index in indices], default=0)
    kept = [label for label in axes if type(label) is not tuple]
    yield from ((dim + count * (dim >= first), label) for dim, label in enumerate(kept) if label is not None)
    for index in indices:
        for dim, size in enumerate(index.shape):
            if dim in index.axes or size != 1:
                yield first + count - index.ndim + dim, index.axes.get(dim)


def ends_with_row(source: Form, index: Any) -> bool:
    """Whether an index stops at a place that differs from row to row, short of the end of the memory."""
    for axis, entry in spelled_out(source.ndim, index):
        if type(entry) is slice and entry.stop is not None:
            label = source.axes.get(axis)
            if type(entry.stop) is RaggedSize:
                if type(label) is not RaggedSize or label.formula != entry.stop.formula:
                    return True
            elif type(label) is RaggedSize and entry.stop < 0:
                return True
    return False


def assigned(step: Step, rank: int) -> Labels:
    target, index, value = step.args
    require(target.axes and type(value) not in NUMBERS)
    if type(index) is Form and index.dtype is torch.bool:
        require(type(value) is not Form or not value.ndim)
        yield from index.axes.items()
    else:
        require(
            not ends_with_row(target, index) and not any(form.axes for form in leaves_of([index]) if type(form) is Form)
        )
        region = dict(indexed(step, rank))
        labels = [label for label in value.axes.values() if type(label) is RaggedSize] if type(value) is Form else []
        require(
            all(any(type(own) is RaggedSize and same_size(own, label) for own in region.values()) for label in labels)
        )
    yield from target.axes.items()
