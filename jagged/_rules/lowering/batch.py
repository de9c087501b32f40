"""Lower a call whose batch is split into groups, or merged with features, to one batch axis.

Each merged axis is split into its factors, which is a view. One batch factor then stands for all, and the others
stay as axes of size 1, so that the call's other axes keep their places.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from jagged._base import advice
from jagged._ops import rearrange
from jagged._rules.lowering.results import Dims, Run, dropped_dims, each_result
from jagged._structure.ambiguity import require_table
from jagged._structure.factors import BATCH, Axes, Factor, factors_of, with_factors
from jagged._structure.layout import Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of
from jagged._tensor.tensor import JaggedTensor, wrap


def lower(func: Any, run: Run, on_tables: Run, operands: Sequence[Any], dims: Dims, moves: bool) -> Any:
    op, rank = name_of(func), max(x.dim() for x in operands)
    given, operands = operands, [with_rank(x, rank) for x in operands]
    holding = {dim for x in operands if isinstance(x, JaggedTensor) for dim in x._layout.batch_dims}
    named = holding if dims is None else holding.intersection(dims)
    if named and moves and dims is not None and len(holding) > 1:
        return moved_rows(op, operands, lambda tables: on_tables(tables, dims))
    if named == holding:
        operands = _each(operands, lambda x: as_rows(op, x, holding))
    else:
        operands = _alike(op, _each(operands, lambda x: as_features(op, x, named)))
    model = next(x for x in operands if isinstance(x, JaggedTensor))
    if not (model._layout.groups or model._layout.merged):
        result = run(operands, dims)
    else:
        form = _Form(op, model, is_reduced=named == holding, is_pointwise=not dims)
        operands, inner = list(map(form.lowered, operands)), None if dims is None else form.dims(dims)
        result = each_result(
            run(operands, inner), lambda part: part if _index(part, operands) is not None else form.raised(part, inner)
        )
    # Dropout in evaluation, for one, returns its operand.
    return result if (place := _index(result, operands)) is None else given[place]


def is_split(x: Any) -> bool:
    """Whether its batch is split into groups, or merged with features."""
    return type(x) is JaggedTensor and bool(x._layout.groups or x._layout.merged)


def _index(result: Any, operands: Sequence[Any]) -> int | None:
    return next((place for place, x in enumerate(operands) if x is result), None)


def _each(operands: Sequence[Any], change: Callable[[JaggedTensor], JaggedTensor]) -> list[Any]:
    return [change(x) if isinstance(x, JaggedTensor) else x for x in operands]


def with_rank(x: torch.Tensor, rank: int) -> torch.Tensor:
    if not isinstance(x, JaggedTensor) or (missing := rank - x.dim()) == 0:
        return x
    return wrap(unwrap(x)[(slice(None), *[None] * missing)], x._layout.inserting(0, missing))


def as_rows(op: str, x: JaggedTensor, dims: Collection[int] = ()) -> JaggedTensor:
    if not (x._layout.groups or x._layout.merged) and set(dims) <= set(x._layout.batch_dims):
        return x
    rows = rearrange.AsRows(op, x._layout, x._values.shape, dims)
    return wrap(rows.forward(unwrap(x)), rows.layout)


def as_features(op: str, x: JaggedTensor, dims: Collection[int]) -> JaggedTensor:
    if set(dims).isdisjoint(x._layout.batch_dims):
        return x
    return wrap(*rearrange.as_features(op, unwrap(x), x._layout, dims))


def with_one_batch_axis(func: Any, x: JaggedTensor) -> JaggedTensor:
    """The same tensor, in which only the logical axis of the outermost batch factor holds rows."""
    op, (kept, *others) = name_of(func), x._layout.batch_dims
    try:
        return as_rows(op, as_features(op, x, set(others) - {kept}))
    except ValueError as error:
        raise x._layout.refusal(op, "in which the lengths differ") from error


def _alike(op: str, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands with one structure of the batch."""

    def forms(operands: Sequence[Any]) -> list[Any]:
        return [_form_of(x) for x in operands if isinstance(x, JaggedTensor)]

    def differ(operands: Sequence[Any]) -> bool:
        first, *others = forms(operands)
        return any(form != first for form in others)

    if not differ(operands):
        return operands
    held = [set(x._layout.batch_dims) for x in operands if isinstance(x, JaggedTensor)]
    # Where one operand has features or a size of 1, the rows that it meets in another need its lengths anyway.
    operands = _each(operands, lambda x: as_features(op, x, set.union(*held) - set.intersection(*held)))
    if differ(operands) and differ(operands := _each(operands, lambda x: as_rows(op, x))):
        shapes = " and ".join(str(list(x.shape)) for x in operands if isinstance(x, JaggedTensor))
        raise ValueError(f"{op}: the batch axes of {shapes} differ in size; an axis that holds rows never broadcasts")
    return operands


def _form_of(x: JaggedTensor) -> list[Any]:
    axes = factors_of(x._layout, x._values.shape[1:])
    return [(dim, axes[dim]) for dim in sorted(x._layout.batch_dims)]


class _Form:
    """How the logical axes of `model`, and of all that lines up with it, appear in the lowered call."""

    def __init__(self, op: str, model: JaggedTensor, is_reduced: bool, is_pointwise: bool) -> None:
        self.op, self.model, self.is_reduced, self.is_pointwise = op, model, is_reduced, is_pointwise
        self.axes = factors_of(model._layout, model._values.shape[1:])
        self.starts = [0, *itertools.accumulate(map(len, self.axes))]  # of each logical axis among the factors
        self.places = model._layout.unmerged(model._values.dim() - 1).batch_dims  # of the batch factors
        self.groups = model._layout.groups

    def dims(self, dims: Sequence[int]) -> list[int]:
        return [self.starts[dim] for dim in dims]

    def lowered(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, JaggedTensor):
            return self._lowered_dense(x)
        values, layout = unwrap(x), x._layout.unmerged(x._values.dim() - 1)
        layout = layout.replace(axes=(self.places[0], *layout.ragged_dims), groups=())
        for place in sorted(self.places[1:]):
            values = values.unsqueeze(layout.values_dim(place))
        return wrap(values, layout)

    def _lowered_dense(self, dense: torch.Tensor) -> torch.Tensor:
        layout, missing = self.model._layout, len(self.axes) - dense.dim()
        if missing > max(layout.batch_dims):
            if self.is_pointwise and missing in layout.ragged_dims and dense.size(0) != 1:
                require_table(self.op, dense, dense.size(0), self.model.size(0), layout.axis_at(missing).bound)
            return dense[(None,) * (self.starts[-1] - dense.dim())]
        sizes: list[int] = []
        for dim, (size, axis) in enumerate(zip([*[1] * missing, *dense.shape], self.axes, strict=True)):
            parts = [factor.size for factor in axis]
            if dim in layout.batch_dims and size != 1 and size != math.prod(parts):
                raise ValueError(
                    f"{self.op}: the dense operand {list(dense.shape)} has size {size} along axis {dim} of "
                    f"{list(self.model.shape)}; it needs that size or 1"
                )
            sizes += parts if len(axis) > 1 and size != 1 else [size] * len(axis)
        dense = dense.reshape(sizes)
        if not self.groups or all(sizes[place] == 1 for place in self.places):
            return dense
        front = tuple(range(len(self.places)))
        dense = dense.movedim(self.places, front)
        rest = dense.shape[len(front) :]
        return (
            dense.expand(*self.groups, *rest)
            .reshape(layout.rows, *[1] * (len(front) - 1), *rest)
            .movedim(front, self.places)
        )

    def raised(self, result: torch.Tensor, dims: Dims) -> torch.Tensor:
        if self.is_reduced and isinstance(result, JaggedTensor):
            raise self.model._layout.refusal(self.op, "along all the axes of its batch", advice.ONE_BATCH_AXIS)
        if self.is_reduced or result.dim() == 0:
            return result
        dropped = dropped_dims(dims, self.starts[-1], result)
        counts = [len(axis) for axis, start in zip(self.axes, self.starts, strict=False) if start not in dropped]
        counts += [1] * (result.dim() - sum(counts))
        places = [place - sum(dim < place for dim in dropped) for place in self.places]
        spans = list(itertools.pairwise([0, *itertools.accumulate(counts)]))
        if not isinstance(result, JaggedTensor):
            if self.groups:
                front = tuple(range(len(places)))
                result = result.movedim(places, front)
                result = result.reshape(*self.groups, *result.shape[len(front) :]).movedim(front, places)
            return result.reshape([math.prod(result.shape[start:stop]) for start, stop in spans]).contiguous()
        values, layout = unwrap(result), result._layout
        factors = [factor for (factor,) in factors_of(layout, values.shape[1:])]
        for k, (place, size) in enumerate(zip(places, self.groups, strict=False)):
            factors[place] = Factor(BATCH, size, (k,))
        layout, features = with_factors(layout, [factors[start:stop] for start, stop in spans])
        return wrap(values.reshape(values.size(0), *features), layout)


def row_tables(op: str, operands: Sequence[Any]) -> tuple[list[JaggedTensor], list[torch.Tensor]]:
    """The operands with rows in logical order, and for each the numbers of its rows, along its batch axes."""
    if not all(isinstance(x, JaggedTensor) for x in operands):
        raise ValueError(f"{op}: along the batch axes of these JaggedTensors, no operand can be dense")
    dims = {dim for x in operands for dim in x._layout.batch_dims}
    operands = [as_rows(op, x, dims) for x in operands]
    firsts = itertools.accumulate((x._layout.rows for x in operands), initial=0)
    shapes = ([size if dim in dims else 1 for dim, size in enumerate(x.shape)] for x in operands)
    return operands, [
        torch.arange(first, first + math.prod(shape), device="cpu").view(shape)
        for first, shape in zip(firsts, shapes, strict=False)
    ]


def moved_rows(op: str, operands: Sequence[Any], move: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
    """Copy rows as `move` copies the entries of dense tables of their numbers."""
    operands, tables = row_tables(op, operands)
    first = operands[0]

    def taken(numbers: torch.Tensor) -> torch.Tensor:
        values, rows, _ = rearrange.take_rows(op, [(unwrap(x), x._layout) for x in operands], numbers.flatten())
        axes = factors_of(rows, values.shape[1:])
        return wrap(values, with_batch(rows, axes, {dim: [numbers.size(dim)] for dim in first._layout.batch_dims}))

    return each_result(move(tables), taken)


def with_batch(rows: Layout, axes: Axes, sizes: dict[int, Sequence[int]]) -> Layout:
    """`rows`, in which each of the logical axes in `sizes` gives way to batch axes of those sizes, in logical order."""
    replaced = [
        new
        for dim, axis in enumerate(axes)
        for new in ([[Factor(BATCH, size, (dim, k))] for k, size in enumerate(sizes[dim])] if dim in sizes else [axis])
    ]
    return with_factors(rows, replaced)[0]
