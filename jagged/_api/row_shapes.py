"""Join rows that hold rows, or that vary along other axes than their first, and lay them out."""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._api.row_lists import Name, as_sequence, join_rows, read_rows, require_row
from jagged._base.checks import MAX_DEPTH, require_size
from jagged._structure import levels, nesting, offsets_cache
from jagged._structure.layout import Layout
from jagged._structure.validation import layout_from_host
from jagged._tensor.tensor import JaggedTensor, wrap

Lengths = Sequence[int]


class Joined(NamedTuple):
    values: torch.Tensor
    lengths: Sequence[Lengths]  # of the innermost rows, along each of `dims`
    dims: Sequence[int] = (0,)  # of one such row
    outer: Sequence[Lengths] = ()  # of each outer level, outermost first


class Layouts:
    """Builds tensors that share one offsets tensor wherever their lengths are equal.

    Those combine with no check, and share its indices and its copies on other devices.
    """

    def __init__(self) -> None:
        self.built: dict[tuple[Any, ...], Layout] = {}

    def wrap(self, joined: Joined) -> JaggedTensor:
        lengths, outer = (tuple(map(tuple, own)) for own in (joined.lengths, joined.outer))
        return wrap(joined.values, self._layout(joined.values, lengths, tuple(joined.dims), outer))

    def _layout(self, values: torch.Tensor, lengths: Any, dims: tuple[int, ...] = (0,), outer: Any = ()) -> Layout:
        if (key := (values.device, lengths, dims, outer)) in self.built:
            return self.built[key]
        if outer:
            inner = self._layout(values, lengths, dims, outer[1:]).inserting(0)
            layout = nesting.nested(self._layout(values, outer[:1]), inner, values.size(0))
        elif dims != (0,):
            each, axes = [self._layout(values, (own,)) for own in lengths], (0, *(dim + 1 for dim in dims))
            layout = levels.crossing("from_rows", each, axes)
        else:
            host = offsets_cache.running_sums(torch.tensor(lengths[0], dtype=torch.int64, device="cpu"))
            layout = layout_from_host(host, int(host[-1]), values.device, None, "lengths")
        self.built[key] = layout
        return layout


def require_dims(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        dims = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise TypeError(f"ragged_dims must be an axis or a tuple of axes, not {given!r}") from None
    if not dims:
        raise ValueError("ragged_dims must name an axis; torch.stack joins rows of one shape")
    return dims


def require_depth(depth: int) -> int:
    if not 1 <= require_size(depth, "depth") <= MAX_DEPTH:
        raise ValueError(f"depth counts the levels of rows, from 1 to {MAX_DEPTH}, but it is {depth}")
    return operator.index(depth)


def within(lengths: Lengths, name: Name) -> Name:
    """Names for the items of rows of these lengths, such as "(2, 0)"."""

    def of_item(index: int) -> str:
        starts = [0, *itertools.accumulate(lengths)]
        row = bisect.bisect_right(starts, index) - 1
        return f"({name(row).strip('()')}, {index - starts[row]})"

    return of_item


def join_any_rows(
    rows: Sequence[Any],
    dims: Sequence[int] | None,
    depth: int,
    dtype: torch.dtype | None,
    name: Name = str,
    join: Callable[[Sequence[Any], torch.dtype | None, Name], tuple[torch.Tensor, list[int]]] = join_rows,
) -> Joined:
    """Rows `depth` levels deep, of which the innermost vary along `dims`. `join` takes those if that is their first."""
    if (model := next((row for row in rows if isinstance(row, JaggedTensor)), None)) is not None:
        own_depth, own_dims = _form_of(model)
        depth, dims = max(depth, own_depth + 1), own_dims if dims is None else dims
    outer, empty = [], []
    for left in range(depth - 1, 0, -1):
        rows = [row if isinstance(row, JaggedTensor) else require_row(i, row, name) for i, row in enumerate(rows)]
        empty += [(row, left) for row in rows if getattr(row, "ndim", 0) > left and not len(row)][:1]
        outer.append(lengths := list(map(len, rows)))
        rows, name = list(itertools.chain.from_iterable(rows)), within(lengths, name)
    count = len(rows)
    if empty and all(isinstance(own := as_sequence(row), list) and not own for row in rows):
        rows = [*rows, _without_values(*empty[0], dims or (0,))]  # only that tells the dtype and the features
    if dims is None or tuple(dims) == (0,):
        values, lengths = join(rows, dtype, name)
        return Joined(values, [lengths[:count]], (0,), outer)
    values, each, dims = _join_blocks(rows, dims, dtype, name)
    return Joined(values, [lengths[:count] for lengths in each], dims, outer)


def _form_of(x: JaggedTensor) -> tuple[int, tuple[int, ...]]:
    """The `depth` and `ragged_dims` with which its rows give `x` again."""
    layout, depth = x._layout, len(x._layout.outer_dims) + 1
    if layout.groups or layout.merged or layout.axes[:depth] != tuple(range(depth)):
        raise ValueError(
            f"a JaggedTensor that is a row needs one batch axis first, and then any outer levels, but {list(x.shape)} "
            f"has them at {layout.axes[: len(layout.batch_dims) + depth - 1]}; move them there, or flatten its groups"
        )
    return depth, tuple(dim - depth for dim in layout.axes[depth:])


def _without_values(empty: Any, levels: int, dims: Sequence[int]) -> torch.Tensor:
    """An innermost row of the empty array or JaggedTensor `empty`, which has this many levels above those."""
    like = empty._values if isinstance(empty, JaggedTensor) else read_rows([empty], None, str)[0]
    shape = list(map(int, empty.shape[levels:]))
    return like.new_empty([0 if dim in dims or dim - len(shape) in dims else size for dim, size in enumerate(shape)])


def _join_blocks(
    rows: Sequence[Any], ragged_dims: Sequence[int], dtype: torch.dtype | None, name: Name = str
) -> tuple[torch.Tensor, list[list[int]], list[int]]:
    """Rows that differ along `ragged_dims`: their values, their lengths along each of those axes, and the axes."""
    rows = [require_row(index, row, name) for index, row in enumerate(rows)]
    parts = read_rows(rows, dtype, name)
    shaped = {index: part for index, part in parts.items() if part.shape != (0,)}
    least = max(max(dim + 1, -dim) for dim in ragged_dims)
    if not shaped:  # nothing tells the other sizes
        parts = shaped = {-1: next(iter(parts.values()), torch.empty(0, dtype=dtype)).reshape([0] * least)}
    first, model = next(iter(shaped.items()))
    if model.dim() < least:
        raise ValueError(
            f"ragged_dims is {tuple(ragged_dims)}, but row {name(first)} has shape {list(model.shape)}; it counts the "
            "axes of one row, without the batch axis"
        )
    dims = sorted({dim % model.dim() for dim in ragged_dims})
    if len(dims) < len(ragged_dims):
        raise ValueError(f"ragged_dims names an axis twice: {tuple(ragged_dims)}")

    def form(part: torch.Tensor) -> list[int | None]:
        return [None if dim in dims else size for dim, size in enumerate(part.shape)]

    for index, part in shaped.items():
        if form(part) != form(model):
            raise ValueError(
                f"rows may differ only along ragged_dims, {tuple(ragged_dims)}, but row {name(first)} has shape "
                f"{list(model.shape)} and row {name(index)} has {list(part.shape)}"
            )
    blocks = [part.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1) for part in shaped.values()]
    lengths = [[shaped[index].size(dim) if index in shaped else 0 for index in range(len(rows))] for dim in dims]
    return torch.cat(blocks).contiguous(), lengths, dims
