"""Lower a call on several ragged axes to sequences.

Along one ragged axis there is a row for each position of the others, and otherwise a row holds all its values. The
structural axes that are left over stay as feature axes of size 1, so the call's axes keep their places.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice, dynamo_private
from jagged._rules.lowering import broadcasting
from jagged._rules.lowering.batch import moved_rows, with_rank
from jagged._rules.lowering.results import Dims, Run, dropped_dims, each_result
from jagged._structure import levels
from jagged._structure.layout import Layout, Ragged, sequences
from jagged._tensor.autograd import unwrap
from jagged._tensor.dispatch import tensors_in
from jagged._tensor.rule_table import Rule, name_of
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.tensor import JaggedTensor, build, wrap, wrap_result


def require_no_broadcast(func: Any, operands: Sequence[Any], dims: Dims) -> None:
    """For an operator such as gather, to which a size of 1 means the first position, and not each one."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor) and x.dim()]
    for x in (x for x in tensors if isinstance(x, JaggedTensor)):
        for dim in set(x._layout.ragged_dims).difference(dims or ()):
            for other in tensors:
                is_ragged = isinstance(other, JaggedTensor) and dim in other._layout.ragged_dims
                if not is_ragged and other.dim() == x.dim() and other.size(dim) == 1 and x.size(dim) != 1:
                    raise ValueError(
                        f"{name_of(func)} does not broadcast, but the operand {list(other.shape)} has size 1 along "
                        f"axis {dim}, where {list(x.shape)} is ragged; expand it there"
                    )


def sweep(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A reduction or scan along the inner one of two axes, as in attention, on the values as they lie; else None."""
    x, where = args[0], dim_parameter(func)
    if type(x) is not JaggedTensor or len((layout := x._layout).axes) != 3 or layout.groups or layout.merged:
        return None
    if type(where.given(args, kwargs)) is not int or where.read(func, args, kwargs, x.dim()) != [dim := layout.axes[2]]:
        return None
    layout.require_current(x._values)
    args, kwargs = where.replaced((wrap_result(unwrap(x), levels.segments(layout)), *args[1:]), kwargs, [1])

    def raised(result: torch.Tensor) -> JaggedTensor:
        if isinstance(result, JaggedTensor):
            return wrap_result(unwrap(result), layout)
        outer = sequences(layout.ragged[0].offsets, layout.rows, layout.ragged[0].bound, layout.axes[:2])
        if result.dim() == x._values.dim():
            return wrap(result, outer.removing([dim]))
        return wrap(result.movedim(1, outer.values_dim(dim)), outer)

    try:
        return each_result(rule(func, *args, **kwargs), raised)
    except (IndexError, ValueError):  # the general route words these for the caller's rows
        return None


def lower(func: Any, run: Run, operands: Sequence[Any], dims: Dims, moves: bool) -> Any:
    op, rank = name_of(func), max(x.dim() for x in operands)
    operands = [with_rank(x, rank) for x in operands]
    layout = max((x._layout for x in operands if isinstance(x, JaggedTensor)), key=lambda own: len(own.ragged))
    ragged = {dim for x in operands if isinstance(x, JaggedTensor) for dim in x._layout.ragged_dims}
    named = [dim for dim in sorted(ragged) if dims is None or dim in dims]
    if dims is not None and layout.axes[0] in dims and len(named) < len(ragged):
        if moves and len(dims) == 1:
            return moved_rows(op, operands, lambda tables: run(tables, dims))
        raise layout.refusal(op, "along the batch axis", advice.PADDED)
    if layout.is_nested and 0 < len(named) < len(ragged):
        raise layout.refusal(op, "along an outer level")
    if len(named) == 1:
        return _AlongOne(func, operands, named[0], rank).call(run, dims)

    _, layout, _ = broadcasting.common_layout(func, operands)
    if 0 < len(named) < len(layout.ragged):
        return _reduce_inner(func, run, operands, levels.along(layout, *named), dims, len(named))
    rows = levels.segments(layout, len(layout.ragged), (layout.axes[0], max(layout.ragged_dims)))

    def raised(result: torch.Tensor) -> torch.Tensor:
        if not isinstance(result, JaggedTensor):
            return result
        if named:
            raise layout.refusal(op, "without `dim`" if dims is None else "along several of them at once")
        return _without_spares(result, layout.removing(dropped_dims(dims, rank, result)))

    return each_result(run([_as_sequences(func, x, layout, rows, rank) for x in operands], dims), raised)


def _as_sequences(func: Any, operand: torch.Tensor, layout: Layout, rows: Layout, rank: int) -> JaggedTensor:
    """An operand's entry for each value of `layout`, as the sequences `rows`."""
    if isinstance(operand, JaggedTensor) and operand._layout is layout:
        values = unwrap(operand)
    else:
        values = broadcasting.for_each_value(func, operand, layout, layout.count, rank)
    for dim in sorted(set(layout.axes) - set(rows.axes)):
        values = values.unsqueeze(rows.values_dim(dim))
    return wrap_result(values, rows)


def _without_spares(result: JaggedTensor, layout: Layout) -> JaggedTensor:
    spares = result._layout.feature_dims(layout.axes)
    return wrap(unwrap(result).squeeze(spares), layout)


def from_segments(result: torch.Tensor, outer: Layout, place: int) -> JaggedTensor:
    """A dense result, with an entry at `place` for each value of `outer`."""
    spares = [dim for dim in outer.axes if dim != place]
    return wrap(result.squeeze(spares).movedim(place - sum(dim < place for dim in spares), 0), outer)


def _reduce_inner(func: Any, run: Run, operands: Sequence[Any], layout: Layout, dims: Dims, count: int) -> Any:
    op, rank, kept = name_of(func), operands[0].dim(), layout.ragged_dims[:-count]
    rows = levels.segments(layout, count, (kept[0], layout.axes[-1]))
    outer = levels.with_ragged(op, layout, layout.ragged[:-count], kept)

    def raised(result: torch.Tensor) -> torch.Tensor:
        if isinstance(result, JaggedTensor):
            raise layout.refusal(op, "along several of them at once")
        own = outer.removing(dropped_dims(dims, rank, result))
        return from_segments(result, own, own.axes[1])

    return each_result(run([_as_sequences(func, x, layout, rows, rank) for x in operands], dims), raised)


class _AlongOne:
    """The operands agree in their `outer` ragged axes. Along `dim` each has its own lengths, or is dense."""

    def __init__(self, func: Any, operands: Sequence[Any], dim: int, rank: int) -> None:
        self.func, self.op, self.operands, self.dim, self.rank = func, name_of(func), operands, dim, rank
        self.outer = broadcasting.common_axes(func, operands, rank, without=dim)
        self.place = self.outer.axes[1]  # where the rows stand
        self.layouts = [self._with(x._layout.axis_at(dim), x._layout) if self._has_axis(x) else None for x in operands]

    def _has_axis(self, x: torch.Tensor) -> bool:
        return isinstance(x, JaggedTensor) and self.dim in x._layout.ragged_dims

    def _with(self, axis: Ragged, own: Layout | None = None) -> Layout:
        dims = (*self.outer.ragged_dims, self.dim)
        if own is not None and len(own.ragged) == len(dims):  # which needs no count, and so also works in a graph
            return levels.in_order(own, dims)
        return levels.with_ragged(self.op, self.outer, (*self.outer.ragged, axis), dims)

    def _lowered(self, x: torch.Tensor, layout: Layout | None, rows: int) -> torch.Tensor:
        if layout is not None:
            return _as_sequences(self.func, x, layout, levels.segments(layout, 1, (self.place, self.dim)), self.rank)
        values = broadcasting.for_each_value(self.func, x, self.outer, rows, self.rank)
        front = tuple(range(len(self.outer.axes)))
        return values[(None, slice(None), *[None] * (len(front) - 2))].movedim(front, self.outer.axes)

    def _probe(self, x: torch.Tensor, layout: Layout | None) -> torch.Tensor:
        """The operand's own rows, without memory: the other ragged axes become features of size 0."""
        shape = [
            0 if dim in self.outer.ragged_dims else size
            for dim, size in enumerate([1] * (self.rank - x.dim()) + [*x.shape])
        ]
        shape[self.outer.axes[0]] = self.outer.rows
        if layout is None:
            return torch.empty(shape, dtype=x.dtype, device=x.device)
        rows = levels.only(layout, self.dim, (self.outer.axes[0], self.dim))
        return build(torch.empty(layout.ragged[-1].total, *rows.features(shape), dtype=x.dtype, device=x.device), rows)  # type: ignore[arg-type]

    def call(self, run: Run, dims: Dims) -> Any:
        model = next(layout for layout in self.layouts if layout is not None)
        rows = levels.count_at(model, len(model.ragged) - 2)
        lowered = [self._lowered(x, layout, rows) for x, layout in zip(self.operands, self.layouts, strict=True)]
        probes: list[Any] = []

        def probed() -> list[Any]:
            probes[:] = probes or tensors_in([run(list(map(self._probe, self.operands, self.layouts)), dims)])
            return probes

        try:
            results = run(lowered, dims)
        except (IndexError, ValueError) as error:
            if " row " not in str(error) and "[" not in str(error):  # it names neither a row nor a shape
                raise
            try:  # if lengths are at fault, this names the caller's row
                if " row " in str(error):
                    probed()
            except type(error) as own:
                raise own from None
            raise type(error)(f"{error} (each position of the other ragged axes counts as a row here)") from None
        known = {id(x._layout.offsets): own for x, own in zip(lowered, self.layouts, strict=True) if own is not None}  # type: ignore[attr-defined]
        parts = tensors_in([results])

        def with_new_lengths(result: JaggedTensor) -> Layout:
            # A row with no position along the other axes is missing from the result, and needs a length too.
            place = next(place for place, part in enumerate(parts) if part is result)
            layout = self._with(probed()[place]._layout.ragged[0]) if len(probed()) == len(parts) else None
            if layout is None or dynamo_private.guard_or_false(layout.count != result._values.size(0)):
                raise model.refusal(self.op, "when the lengths of the result do not follow from those of each row")
            dynamo_private.assume_equal(layout.count, result._values.size(0))
            return layout

        def raised(result: torch.Tensor) -> torch.Tensor:
            dropped = dropped_dims(dims, self.rank, result)
            if not isinstance(result, JaggedTensor):
                outer = self.outer.removing(dropped)
                return from_segments(result, outer, outer.axes[1])
            layout = known.get(id(result._layout.offsets)) or with_new_lengths(result)
            return _without_spares(result, layout.removing(dropped))

        return each_result(results, raised)
