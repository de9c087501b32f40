"""Follow the labelled axes of a call's operands into its result.

A rule holds only if each entry of the result is the same whatever the sizes of those axes are. So a table stays a prefix
of itself, and a batch axis keeps its rows apart. An operator that is not known here counts as one that mixes them.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jagged._base.checks import one_list
from jagged._sizes.forms import (
    EXPANSIONS,
    FACTORIES,
    NUMBERS,
    RESHAPES,
    Form,
    Step,
    shape_in,
    spelled_out,
    subscripts_of,
)
from jagged._structure.ambiguity import Batch
from jagged._tensor import watch
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.sizes import BatchSize, RaggedSize, leaves_of, same_size
from jagged._tensor.tables import Axes

Labels = Iterator[tuple[int, Any]]  # of the result's axes. None says that an axis met a plain one of full size.
Rule = Callable[[Step, int], Labels]  # given the rank of the result


class Mixed(Exception):
    """An entry of the result depends on the size of a labelled axis."""


def follow(step: Step, shape: Sequence[int], forgets: bool = True) -> Axes | None:
    """The labelled axes of a result of this shape; None if they are mixed.

    With `forgets`, an axis loses its label where it meets a plain tensor of the bound's size, such as `x.to_dense()`.
    """
    axes: Axes = {}
    try:
        _require(can_follow(step))
        labels = list(_rule_for(step.name)[0](step, len(shape)))
    except Mixed:
        return None
    plain = [dim for dim, label in labels if label is None and forgets]
    for dim, label in labels:
        if type(label) is Batch:
            if shape[dim] in (1, label.size):
                axes[dim] = label if label.holds_row_numbers else axes.get(dim, label)
        elif label is not None and dim not in plain:
            known = axes.setdefault(dim, label)
            if type(label) is not RaggedSize or type(known) is Batch or shape[dim] != label.value:
                return None
            if known is not label and not same_size(known, label):
                if not (watch.later_pass(known.made_in) or watch.later_pass(label.made_in)):
                    return None
                axes[dim] = label if watch.later_pass(known.made_in) else known  # a cached table meets a new one
    return axes


def can_follow(step: Step) -> bool:
    """False if `follow` would give None whatever the result is."""
    rule, takes_sizes = _rule_for(step.name)
    if not takes_sizes and any(type(leaf) in NUMBERS for leaf in step.leaves):
        return False
    return rule is not _by_subscripts or subscripts_of(step) is not None


def _require(condition: Any) -> None:
    if not condition:
        raise Mixed


def _source(step: Step) -> Form:
    """For an operator whose other operands must have no labels."""
    _require(step.forms and not any(form.axes for form in step.forms[1:]))
    return step.forms[0]


def _label(size: Any) -> Any:
    """For an axis that is made with this size."""
    if type(size) is BatchSize:
        return Batch(int(size), int(size) // size.factor)
    _require(type(size) not in NUMBERS or (type(size) is RaggedSize and size.formula.grows()))
    return size if type(size) is RaggedSize else None


def _new_axes(shape: Sequence[Any]) -> Labels:
    yield from ((dim, label) for dim, label in enumerate(map(_label, shape)) if label is not None)


def _only_sizes(step: Step, shape: Sequence[Any]) -> None:
    _require(sum(type(leaf) in NUMBERS for leaf in step.leaves) == sum(type(size) in NUMBERS for size in shape))


def _by_subscripts(step: Step, rank: int) -> Labels:
    subscripts = subscripts_of(step)
    if subscripts is None or subscripts.result is None or len(subscripts.result) != rank:
        raise Mixed
    for form, keys in subscripts.operands:
        for dim, key in enumerate(keys):
            if (label := form.axes.get(dim)) is not None:
                _require(key in subscripts.result)
            if key in subscripts.result and (label is not None or form.shape[dim] != 1):
                yield subscripts.result.index(key), label


def _cat(step: Step, rank: int) -> Labels:
    """A table may come last."""
    *others, last = step.forms
    dim = step.argument(1, "dim", "axis", default=0) % rank
    if type(size := last.axes.get(dim)) is not RaggedSize or len(last.axes) > 1 or any(form.axes for form in others):
        return _by_subscripts(step, rank)
    return iter([(dim, size + sum(form.shape[dim] for form in others if form.ndim == rank))])


def _same_axes(step: Step, rank: int) -> Labels:
    yield from step.forms[0].axes.items()


def _before(count: int | Callable[[Step], int]) -> Rule:
    """For an operator that acts on this many last axes, or that appends one."""

    def rule(step: Step, rank: int) -> Labels:
        source = _source(step)
        _require(all(dim < source.ndim - (count if isinstance(count, int) else count(step)) for dim in source.axes))
        return iter(source.axes.items())

    return rule


def _on_batch(step: Step, rank: int) -> Labels:
    _require(list(_source(step).axes) == [0] and type(step.forms[0].axes[0]) is Batch)
    return _same_axes(step, rank)


def _embedding(step: Step, rank: int) -> Labels:
    """It takes no negative index, so a table may hold the weights."""
    indices, weight = step.forms[:: 1 if step.func is not torch.embedding else -1]
    _require(list(weight.axes) == weight.table_dims == [0] or not weight.axes)
    return iter(indices.axes.items())


def _one_hot(step: Step, rank: int) -> Labels:
    _require(step.argument(1, "num_classes", default=-1) > 0)
    return _same_axes(step, rank)


def _padded(step: Step, rank: int) -> Labels:
    source, sizes = _source(step), step.argument(1, "pad")
    _require(not any(any(sizes[2 * (rank - 1 - dim) :][:2]) for dim in source.axes))
    return _same_axes(step, rank)


def _scanned(step: Step, rank: int) -> Labels:
    return _same_axes(step, rank) if Batch not in map(type, _source(step).axes.values()) else _along(step, rank)


def _along(step: Step, rank: int) -> Labels:
    """The operator leaves alone all axes that it does not name."""
    if step.name in ("max", "min") and len(step.forms) > 1:
        yield from _by_subscripts(step, rank)
        return
    source, parameter = _source(step), dim_parameter(step.func)
    is_listed = step.name == "flip" and len(step.args) > 2
    dims = step.args[1:] if is_listed else parameter.given(step.args, step.kwargs)
    dims = step.kwargs.get("axis", 0 if step.name in ("split", "chunk") and dims is None else dims)
    _require(dims is not None and type(dims) is not bool and one_list(dims) and source.ndim)
    dims = [dim % source.ndim for dim in one_list(dims)]
    for dim, label in source.axes.items():
        _require(dim not in dims)
        yield dim if rank == source.ndim else dim - sum(other < dim for other in dims), label


def _selected(step: Step, rank: int) -> Labels:
    source, dim, index = step.argument(0, "input"), step.argument(1, "dim") % rank, step.argument(2, "index")
    _require(type(source.axes.get(dim)) is not Batch)
    yield from ((own, label) for own, label in source.axes.items() if own != dim)
    yield from ((dim, label) for label in index.axes.values())


def _moved(step: Step, rank: int) -> Labels:
    """Ask torch, on a stand-in whose sizes tell its axes apart."""
    source = _source(step)
    stand_in = torch.empty((), device="cpu").expand(*range(2, source.ndim + 2), *[] if source.ndim else [()])
    moved = step.func(stand_in, *step.args[1:], **step.kwargs).shape
    yield from ((moved.index(dim + 2), label) for dim, label in source.axes.items())


def _squeezed(step: Step, rank: int) -> Labels:
    source = _source(step)
    named = one_list(*step.args[1:], *step.kwargs.values()) or range(source.ndim)
    gone = {dim % source.ndim for dim in named if source.shape[dim] == 1}
    _require(gone.isdisjoint(source.axes))
    yield from ((dim - sum(other < dim for other in gone), label) for dim, label in source.axes.items())


def _flattened(step: Step, rank: int) -> Labels:
    source = _source(step)
    start = step.argument(1, "start_dim", default=0) % max(source.ndim, 1)
    merged = range(start, start + source.ndim - rank + 1)
    for dim, label in source.axes.items():
        if dim in merged and len(merged) > 1:  # only as the outermost of them
            _require(type(label) is RaggedSize and math.prod(source.shape[start:dim]) == 1)
            yield start, label * math.prod(source.shape[dim + 1 : merged.stop])
            _require(not any(other != dim and other in merged for other in source.axes))
        else:
            yield dim if dim <= start else dim + rank - source.ndim, label


def _reshaped(step: Step, rank: int) -> Labels:
    """Each labelled axis stays whole, behind as many entries as before."""
    source, shape = _source(step), shape_in(step.name, step.args, step.kwargs)[0]
    if shape and isinstance(shape[0], torch.dtype):
        _require(shape[0].itemsize == source.dtype.itemsize)
        yield from source.axes.items()
        return
    if step.name == "unflatten":
        dim = step.argument(1, "dim") % source.ndim
        own = [source.axes[d] if d in source.table_dims else size for d, size in enumerate(source.shape)]
        shape = [*own[:dim], *shape, *own[dim + 1 :]]
    given = {dim: label for dim, label in _new_axes(shape) if type(label) is RaggedSize}
    if not source.axes:
        _require(not given)
        yield from _new_axes(shape)
        return
    virtual = bool(source.table_dims)
    sizes = [1 if virtual and type(size) is BatchSize else int(size) for size in shape]
    if -1 in sizes:
        known = -math.prod(sizes)
        _require(known)
        sizes[sizes.index(-1)] = math.prod(source.shape) // known
    first = 0
    for dim, label in sorted(source.axes.items()):
        before, size = math.prod(source.shape[:dim]), source.shape[dim]
        fits = [p for p in range(first, rank) if sizes[p] == size and math.prod(sizes[:p]) == before]
        marked = [p for p in fits if (type(shape[p]) is BatchSize if type(label) is Batch else p in given)]
        fits = marked or [p for p in fits if shape[p] == -1] or fits[: 1 if type(label) is Batch else None]
        _require(fits and (marked or len(fits) == 1) and (type(label) is not Batch or fits[0] not in given))
        yield fits[0], label
        if fits[0] in given:
            yield fits[0], given.pop(fits[0])
        first = fits[0] + 1
    _require(not given)


def _expanded(step: Step, rank: int) -> Labels:
    source, shape = _source(step), shape_in(step.name, step.args, step.kwargs)[0]
    shape, extra, repeats = [*[1] * (rank - len(shape)), *shape], rank - source.ndim, step.name in ("repeat", "tile")
    yield from ((dim + extra, label) for dim, label in source.axes.items())
    for dim, size in enumerate(shape):
        is_whole = dim >= extra and (source.shape[dim - extra] != 1 or dim - extra in source.axes)
        _require(not (repeats and is_whole and (dim - extra in source.axes and size != 1 or _label(size))))
        if (label := _label(size)) is not None and not (is_whole and type(label) is Batch):
            yield dim, label


def _made(step: Step, rank: int) -> Labels:
    shape = shape_in(step.name, step.args, step.kwargs)[0]
    _only_sizes(step, shape)
    return _new_axes(shape)


def _eye(step: Step, rank: int) -> Labels:
    shape = [step.argument(0, "n"), step.argument(1, "m", default=step.argument(0, "n"))]
    return _new_axes([int(size) if type(size) is BatchSize else size for size in shape])


def _arange(step: Step, rank: int) -> Labels:
    given = [*step.args, *(step.kwargs[key] for key in ("start", "end", "step") if key in step.kwargs)]
    has_start = "start" in step.kwargs or len(given) - ("step" in step.kwargs) > 1
    start, stop, stride = [*[0] * (not has_start), *given, 1][:3]
    _require(not step.forms and type(start) not in NUMBERS and type(stride) not in NUMBERS)
    if type(stop) is BatchSize and (start, stride) == (0, 1):
        yield 0, _label(stop)._replace(holds_row_numbers=True)
    elif type(stop) in NUMBERS:
        _require(stride > 0 and start == int(start) and stride == int(stride))
        yield 0, _label(_count(int(start), stop, int(stride)))


def _count(start: int, stop: Any, stride: int) -> Any:
    return stop if (start, stride) == (0, 1) else (stop + (stride - 1 - start)) // stride


def _sliced(where: slice, size: int, label: Any) -> Any:
    """The label of an axis after this slice."""
    start, stop, stride = where.start or 0, where.stop, where.step or 1
    _require(type(start) not in NUMBERS and type(stride) not in NUMBERS and Form not in map(type, leaves_of([where])))
    if label is None and type(stop) not in NUMBERS:
        return None
    if type(label) is Batch:
        _require((start, stride) == (0, 1) and (stop is None or (type(stop) is not RaggedSize and stop >= label.size)))
        return label
    if type(stop) in NUMBERS:
        _label(stop)
        if label is not None and not set(label.formula.lengths()).isdisjoint(stop.formula.lengths()):
            _require(type(spare := label - stop) is int or (spare.formula.grows() and spare.formula.constant >= 0))
            end = stop if spare >= 0 else label
        else:  # a table of another batch serves as any dense tensor does
            end = stop if stop.value <= size else stop.at_most(size)
    elif stop is not None and watch.later_pass(label.made_in):
        return None
    else:
        end = label if stop is None or stop >= size else (label + stop).at_least(0) if stop < 0 else label.at_most(stop)
    _require(start >= 0)
    return _count(0, (end - start).at_least(0) if start else end, stride)


def _indexed(step: Step, rank: int) -> Labels:
    source, axes, indices = step.args[0], [], []
    for axis, entry in spelled_out(source.ndim, step.args[1]):
        label = source.axes.get(axis)
        if entry is None:
            axes.append(None)
        elif type(entry) is slice:
            axes.append(_sliced(entry, source.shape[axis], label))
        elif type(entry) is Form or type(entry) is list:
            index = entry if type(entry) is Form else Form(held := torch.tensor(entry, device="cpu"), held.shape, {})
            # A negative index counts from the end.
            _require(
                label is None
                and index.dtype is not torch.bool
                and not any(type(x) in NUMBERS for x in leaves_of([entry]))
            )
            indices.append((len(axes), index))
            axes += [()] * (index.ndim > 0)
        else:
            _require(type(entry) is int and (label is None or (type(label) is RaggedSize and entry >= 0)))
    places = [place for place, label in enumerate(axes) if type(label) is tuple]
    first = places[0] if places and places[-1] - places[0] < len(places) else 0
    count = max([index.ndim for _, index in indices], default=0)
    kept = [label for label in axes if type(label) is not tuple]
    yield from ((dim + count * (dim >= first), label) for dim, label in enumerate(kept) if label is not None)
    for _, index in indices:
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


def _assigned(step: Step, rank: int) -> Labels:
    target, index, value = step.args
    _require(target.axes and type(value) not in NUMBERS)
    if type(index) is Form and index.dtype is torch.bool:
        _require(type(value) is not Form or not value.ndim)
        yield from index.axes.items()
    else:
        _require(
            not ends_with_row(target, index) and not any(form.axes for form in leaves_of([index]) if type(form) is Form)
        )
        region = dict(_indexed(step, rank))
        labels = [label for label in value.axes.values() if type(label) is RaggedSize] if type(value) is Form else []
        _require(
            all(any(type(own) is RaggedSize and same_size(own, label) for own in region.values()) for label in labels)
        )
    yield from target.axes.items()


_CASTS = """
    to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda clone contiguous
    detach .*_like tri[lu] fill_diagonal requires_grad (data|real|imag).__get__ conj resolve_(conj|neg) pin_memory
"""
_ALONG = """
    sum nansum mean nanmean prod a?max a?min aminmax argm(ax|in) all any std var (std|var)_mean logsumexp norm
    linalg_(vector_)?norm count_nonzero median (log_)?softmax softmin gumbel_softmax normalize glu sort argsort topk
    flip roll chunk split split_with_sizes tensor_split unbind select narrow repeat_interleave diff
"""
_RULES: dict[str, tuple[Rule, bool]] = {  # and whether each reads ragged sizes among the arguments
    "|".join(_CASTS.split()): (_same_axes, False),
    "|".join(_ALONG.split()): (_along, False),
    "cum(sum|prod|max|min)|logcumsumexp": (_scanned, False),
    "permute|transpose|t|swapaxes|swapdims|move(dim|axis)|unsqueeze|m?T.__get__": (_moved, False),
    "squeeze": (_squeezed, False),
    "flatten|ravel": (_flattened, False),
    "cat|concat|concatenate": (_cat, False),
    "index_select": (_selected, False),
    "embedding": (_embedding, False),
    "one_hot": (_one_hot, False),
    "pad": (_padded, False),
    "view_as_real|bucketize": (_before(0), False),
    "view_as_complex": (_before(1), False),
    "(layer|rms)_norm": (_before(lambda step: len(one_list(step.argument(1, "normalized_shape")))), False),
    "conv(_transpose)?[123]d|.*pool[123]d|(batch|group|instance)_norm|interpolate|gather": (_on_batch, False),
    "|".join(FACTORIES): (_made, True),
    "|".join(EXPANSIONS): (_expanded, True),
    "|".join(RESHAPES): (_reshaped, True),
    "arange": (_arange, True),
    "eye": (_eye, True),
    "__getitem__": (_indexed, True),
    "__setitem__": (_assigned, True),
}


@functools.cache
def _rule_for(name: str) -> tuple[Rule, bool]:
    name = name if name.endswith("__") else name.removesuffix("_")
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), (_by_subscripts, False))
