"""Slices and splits of the batch and ragged axes.

Consecutive whole rows are a view, unless autograd may have to follow their edits. Any other slice is a copy that
stays linked to its base: see `jagged._tensor.write_back`.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import positive_dim
from jagged._ops.copy_rows import copy_runs
from jagged._rules.generic.lengths import (
    ALL,
    host_offsets,
    lengths_to_measure,
    measured_layout,
    only_axis,
    require_lengths,
    sliced_rows,
    window,
)
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, VIEWS, implements
from jagged._rules.shape import views
from jagged._rules.shape.whole_rows import plan_picks, runs_back
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import larger, smaller
from jagged._tensor import dispatch
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.inplace import is_editable
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged._tensor.views import aliases_of, read_only
from jagged._tensor.write_back import linked_copy
from jagged_kernels.common.operands import RowSlice

Bound = torch.Tensor | int | None


def is_whole(where: slice, size: int) -> bool:
    """Whether a slice keeps all of every row of at most `size` values."""
    start, stop, step = where.start, where.stop, where.step
    return step in (None, 1) and (start is None or start == 0 or start <= -size) and (stop is None or stop >= size)


def checked_slice(op: str, where: slice) -> slice:
    """The slice with integers for bounds."""
    bounds = where.start, where.stop, where.step
    if any(isinstance(bound, torch.Tensor) and bound.numel() != 1 for bound in bounds):
        raise ValueError(f"{op}: a slice's bounds are shared by all rows; for one in each, use jagged.slice_rows")
    start, stop, step = (b if b is None or isinstance(b, torch.SymInt) else operator.index(b) for b in bounds)
    if step is not None and step <= 0:
        raise ValueError(f"{op}: the step must be greater than zero, but it is {step}; to reverse an axis, use flip")
    return slice(start, stop, step)


def slice_axis(op: str, x: JaggedTensor, dim: int, where: slice) -> JaggedTensor:
    """`where`, a checked slice, along the batch or the ragged axis."""
    if is_whole(where, x.size(dim)):
        return torch.ops.aten.alias.default(x)
    if not x._layout.is_sequences:
        return dispatch.call(torch.Tensor.__getitem__, x, (*[ALL] * dim, where))  # type: ignore[no-any-return]
    if dim == x._layout.axes[1]:
        if where.step in (None, 1) and not offsets_cache.is_measured_in_graph(x._values):
            layout, runs, back = sliced_rows(op, x, _in_each_row(where, x.max_len), _longest_slice(where, x.max_len))
            return linked_copy(x, layout, lambda values: copy_runs(values, runs, back), runs.tokens)
        first, count = span_in_rows(lengths_to_measure(op, x), where.start, where.stop)
        return linked_cut(x, first, count, _longest_slice(where, x._layout.max_len), where.step or 1)
    rows = range(x._layout.rows)[where]
    if rows.step == 1 and not (is_recorded(x) and is_editable(x)):
        return _row_ranges(op, x, [rows.start, rows.start + len(rows)])[0]
    return linked_rows(op, x, where)


def _in_each_row(where: slice, bound: int) -> RowSlice:
    start, stop = (max(min(int(end or 0), bound), -bound) for end in (where.start, where.stop))
    return RowSlice(start, int(start < 0), stop, int(where.stop is None or stop < 0), 1)


def linked_rows(op: str, x: JaggedTensor, where: slice) -> JaggedTensor:
    """A slice of the batch axis as a linked copy, whose edits autograd can follow."""
    host_offsets(op, x)  # with which planning reads nothing more
    rows = torch.arange(x._layout.rows, device="cpu")[where]
    layout, runs, takers = plan_picks(op, x, rows, wrap=False, with_takers=is_recorded(x))
    back = None if takers is None else runs_back(x, runs, takers)
    return linked_copy(x, layout, lambda values: copy_runs(values, runs, back), runs.tokens)


def _row_ranges(op: str, x: JaggedTensor, cuts: Sequence[int]) -> list[JaggedTensor]:
    """Views of the rows between each two of the rising `cuts`."""
    host, old = host_offsets(op, x), x._offsets
    tokens = host[list(cuts)].tolist()
    # One split has one node in the graph, where each of many slices would get a gradient of the full size.
    sizes = [stop - start for start, stop in itertools.pairwise([0, *tokens, x._values.size(0)])]
    ranges = []
    for index, values in enumerate(unwrap(x).split_with_sizes(sizes)[1:-1]):
        start, stop = cuts[index : index + 2]
        offsets = offsets_cache.derive(functools.partial(_rebased, start, stop, tokens[index]), [old], old.dtype)
        offsets_cache.rearranged(offsets, operator.itemgetter(slice(start, stop)), old)
        ranges += aliases_of(x, [values], sequences(offsets, stop - start, x._layout.max_len, x._layout.axes))
    return ranges


def _rebased(start: int, stop: int, token: int, parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return parents[0][start : stop + 1] - token


def _resolve(bound: Bound, lengths: torch.Tensor, default: torch.Tensor) -> torch.Tensor:
    """Where a slice's bound falls in each row, by Python's rule."""
    if bound is None:
        return default
    if not isinstance(bound, torch.Tensor):
        limit = torch.iinfo(torch.int64).max
        return (lengths + max(bound, -limit)).clamp(min=0) if bound < 0 else lengths.clamp(max=min(bound, limit))
    return torch.where(bound < 0, (lengths + bound).clamp(min=0), lengths.minimum(bound))


def span_in_rows(lengths: torch.Tensor, start: Bound, stop: Bound) -> tuple[torch.Tensor, torch.Tensor]:
    """The first position and the number of values that `start:stop` covers in rows of these int64 lengths."""
    first = _resolve(start, lengths, torch.zeros_like(lengths))
    return first, (_resolve(stop, lengths, lengths) - first).clamp(min=0)


def _longest_slice(where: slice, max_len: int) -> int:
    """The most that a row within the bound can give. Under a slice like `-3:5`, shorter rows give more."""
    start, stop, step = where.start or 0, where.stop, where.step or 1
    if stop is not None and start < 0 <= stop:
        max_len = smaller(max_len, -start)

    def place(bound: int) -> int:  # as `range` would find it, which takes no symbolic size
        return larger(max_len + bound, 0) if bound < 0 else smaller(bound, max_len)

    return (larger((max_len if stop is None else place(stop)) - place(start), 0) + step - 1) // step


def cut(x: JaggedTensor, first: torch.Tensor | int, layout: Layout, total: int) -> JaggedTensor:
    """An independent copy of each row from position `first` on, as far as `layout` goes; zeros outside the row."""
    return wrap_result(copy_runs(unwrap(x), *window(x, layout, total, first)), layout)


def linked_cut(x: JaggedTensor, first: torch.Tensor, count: torch.Tensor, max_len: int, step: int = 1) -> JaggedTensor:
    """Every `step`-th of `count` values from position `first` on."""
    step = step if step == 1 else smaller(step, larger(x._layout.max_len, 1))
    layout, total = measured_layout(x, count if step == 1 else (count + (step - 1)) // step, max_len)
    runs, back = window(x, layout, total, first)
    if step == 1:
        return linked_copy(x, layout, lambda values: copy_runs(values, runs, back), runs.tokens)
    tokens = runs.tokens(step)
    return linked_copy(x, layout, lambda values: values.index_select(0, tokens), lambda: tokens)


@implements("slice", route=FUNCTION, takes=ANY)
def slice_(
    func: Any, x: JaggedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> torch.Tensor:
    axis = positive_dim(dim, x.dim(), "slice")
    if axis not in x._layout.axes:
        return func(x, dim, start, end, step)
    return slice_axis("slice", x, axis, checked_slice("slice", slice(start, end, step)))


@implements("narrow", route=FUNCTION, takes=ANY)
def narrow(func: Any, x: JaggedTensor, dim: int, start: Any, length: int) -> torch.Tensor:
    """Unlike a slice this must fit, so along the ragged axis every row must have all of it."""
    axis = positive_dim(dim, x.dim(), "narrow")
    if axis not in x._layout.axes:
        return func(x, dim, start, length)
    start, size = checked_slice("narrow", slice(start, None)).start, x.size(axis)
    if length < 0:
        raise ValueError(f"narrow: the length must not be negative, but it is {length}")
    if start == 0 and length == size:
        return slice_axis("narrow", x, axis, ALL)
    need = f"a run of {length} from {start}"
    if axis in x._layout.ragged_dims:
        require_lengths("narrow", only_axis(x, axis), -start if start < 0 else start + length, need)
    if start < -size or start + length > (0 if start < 0 else size):
        raise IndexError(f"narrow: {need} is out of range for an axis of size {size}")
    return slice_axis("narrow", x, axis, slice(start, None if start < 0 and start + length == 0 else start + length))


@implements("narrow_copy", route=FUNCTION, takes=ANY)
def narrow_copy(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return narrow(torch.narrow, x, *args, **kwargs).clone()


_SPLITS = "split split_with_sizes chunk tensor_split unsafe_split unsafe_split_with_sizes unsafe_chunk".split()
implements(*_SPLITS, route=DISPATCH, takes=ANY)(views.split_features)


@implements(*_SPLITS, route=FUNCTION, takes=ANY)
def split(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    op, options = name_of(func), dict(kwargs)
    dim = positive_dim(args[1] if len(args) > 1 else options.pop("dim", 0), x.dim(), op)
    if dim not in x._layout.axes:
        return views.split_features(func, x, *args, **kwargs)
    if not x._layout.is_sequences:
        return lowered_call(Declaration(effect=VIEWS), split, func, x, *args[:1], **options, dim=dim)
    (given,) = *args[:1], *options.values()
    if isinstance(given, JaggedTensor):
        raise unsupported(func, "other than as its first operand")
    how: Any = given.tolist() if isinstance(given, torch.Tensor) else given
    if op == "tensor_split" and isinstance(how, (list, tuple)):
        bounds = itertools.pairwise([None, *how, None])
        return tuple(slice_axis(op, x, dim, checked_slice(op, slice(*pair))) for pair in bounds)

    # Torch checks the argument, and sizes the chunks, on a tensor with no memory.
    models = func(torch.empty(x.size(dim), 0, device="cpu"), given, dim=0)
    cuts = [0, *itertools.accumulate(model.size(0) for model in models)]
    if dim == x._layout.axes[0]:
        return type(models)(_row_ranges(op, x, cuts))
    if op == "tensor_split" or op.endswith("chunk"):
        return type(models)(_equal_parts(op, x, how))
    if isinstance(how, (list, tuple)):
        require_lengths(op, x, cuts[-1], f"a split into sizes {list(how)}")
    return type(models)([slice_axis(op, x, dim, slice(*pair)) for pair in itertools.pairwise(cuts)])


def _equal_parts(op: str, x: JaggedTensor, parts: int) -> list[JaggedTensor]:
    """Each row divides by its own length. A row for which `chunk` makes fewer chunks is empty in the last ones."""
    lengths, (size, extra) = host_offsets(op, x).diff(), divmod(x._layout.max_len, parts)
    if op == "tensor_split":
        edges = [lengths // parts * part + (lengths % parts).clamp(max=part) for part in range(parts + 1)]
        bounds = [size + (part < extra) for part in range(parts)]
    else:
        edges = [lengths.minimum((lengths + (parts - 1)) // parts * part) for part in range(parts + 1)]
        count = sum(bool((edge < lengths).any()) for edge in edges) if len(lengths) and lengths.all() else parts
        bounds = [size + (extra > 0)] * count
    return [linked_cut(x, edges[part], edges[part + 1] - edges[part], bound) for part, bound in enumerate(bounds)]


@implements("hsplit", "vsplit", "dsplit", route=FUNCTION, takes=ANY)
def split_evenly(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    op, (how,) = name_of(func), (*args, *kwargs.values())
    dim = positive_dim("vhd".index(op[0]), x.dim(), op)
    if isinstance(how, int):
        if dim in x._layout.ragged_dims:
            raise unsupported(func, "into equal parts of the ragged axis (tensor_split does that)")
        if how <= 0 or x.size(dim) % how:
            raise ValueError(f"{op}: an axis of size {x.size(dim)} does not divide into {how} equal parts")
    return split(torch.tensor_split, x, how, dim)


implements("unfold", route=DISPATCH, takes=ANY)(views.unfold_features)


@implements("unfold", route=FUNCTION, takes=ANY)
def unfold(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    if func is torch.nn.functional.unfold:  # a different operator of the same name
        raise unsupported(func)
    return _unfold(func, x, *args, **kwargs)


def _unfold(func: Any, x: JaggedTensor, dimension: int, size: int, step: int) -> JaggedTensor:
    if positive_dim(dimension, x.dim(), "unfold") not in x._layout.ragged_dims:
        return views.unfold_features(func, x, dimension, size, step)
    if not x._layout.is_sequences:
        return lowered_call(Declaration(effect=VIEWS), _unfold, func, x, dimension, size, step)  # type: ignore[no-any-return]
    if size < 0 or step <= 0:
        raise ValueError(f"unfold: the size must not be negative and the step must be positive, not {size} and {step}")
    require_lengths("unfold", x, size, f"a window of {size}")
    counts = (lengths_to_measure("unfold", x) - size) // step + 1
    layout, total = measured_layout(x, counts, larger((x.max_len - size) // step + 1, 0))
    tokens = window(x, layout, total, 0)[0].tokens(step)[:, None] + torch.arange(size, device=x.device)
    return read_only(wrap(unwrap(x)[tokens].movedim(1, -1), layout), x, "it is a copy of windows that may overlap")
