"""Lower a call on rows of rows by one level.

Within the inner rows, those become the batch, and the outer level stays as a feature axis of size 1, so that the call's
axes keep their places. Along the outer level, a call that only moves entries runs on the inner rows' numbers.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._ops import levels as level_ops
from jagged._ops import rearrange
from jagged._rules.lowering import broadcasting
from jagged._rules.lowering.batch import with_rank
from jagged._rules.lowering.ragged import from_segments
from jagged._rules.lowering.results import Run, dropped_dims, each_result
from jagged._structure import levels, nesting, offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout, require_same_lengths, sequences
from jagged._structure.size import larger
from jagged._structure.validation import layout_from_host
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of
from jagged._tensor.tensor import JaggedTensor, build, wrap, wrap_result

# These give no positions, which would count only the inner rows that reach a place.
ACROSS_INNER_ROWS = frozenset(
    """sum mean prod amax amin aminmax any all count_nonzero logsumexp var std var_mean std_mean nansum nanmean norm
    linalg_vector_norm softmax log_softmax softmin cumsum cumprod logcumsumexp""".split()
)
_ROW = re.compile(r"\brow (?:(\d+)|\((\d+)((?:, \d+)+)\))")


def is_nested(x: Any) -> bool:
    return type(x) is JaggedTensor and x._layout.is_nested


class OuterLevel:
    """The batch and the outermost level that the operands of a call share."""

    def __init__(self, op: str, operands: Sequence[Any]) -> None:
        self.op = op
        self.model: Layout = next(filter(is_nested, operands))._layout
        self.layout, self.count = nesting.outer(self.model), levels.count_at(self.model, 0)
        for x in (x for x in operands if isinstance(x, JaggedTensor)):
            own = x._layout
            own.require_current(x._values)
            if own.axes[:2] != self.layout.axes or not (own.is_nested or own.is_sequences):
                raise self.model.refusal(self.op, "beside other ragged axes or levels")
            require_same_lengths(f"{self.op} along axis {own.axes[1]}", self.layout.ragged[0], own.ragged[0])
            if own.bounds[0] is not self.layout.max_len:
                self.layout = self.layout.with_bound(larger(self.layout.max_len, own.bounds[0]))

    def lowered(self, func: Any, x: torch.Tensor, rank: int, broadcasts: bool) -> torch.Tensor:
        """An operand with an entry for each inner row along the batch axis, and size 1 along the outer level."""
        batch, level = axes = self.layout.axes
        if isinstance(x, JaggedTensor) and x._layout.is_nested:
            rows = nesting.inner(x._layout).moved(batch, *x._layout.axes[2:])
            return wrap_result(unwrap(x).unsqueeze(rows.values_dim(level)), rows)
        sizes = [*[1] * (rank - x.dim()), *x.shape]
        if broadcasts and not isinstance(x, JaggedTensor) and sizes[batch] == sizes[level] == 1:
            return x
        values = broadcasting.for_each_value(func, x, self.layout, self.count, rank)
        return values.unsqueeze(1).movedim(STANDARD_AXES, axes)

    def raised(self, result: torch.Tensor, dropped: Sequence[int] = ()) -> torch.Tensor:
        outer = self.layout.removing(dropped)
        if not isinstance(result, JaggedTensor):
            return from_segments(result, outer, outer.axes[0]) if result.dim() else result
        rows = result._layout
        if rows.groups or rows.merged or rows.axes[0] != outer.axes[0]:
            raise self.model.refusal(self.op, "when it gives a level between two others one length throughout")
        values = unwrap(result).squeeze(rows.values_dim(outer.axes[1]))
        if outer.max_len is self.model.bounds[0] and _same_axes(rows, self.model):  # which keeps its caches
            return wrap(values, self.model.moved(*outer.axes, *rows.ragged_dims))
        return wrap(values, nesting.nested(outer, rows, values.size(0)))

    def naming_rows(self, call: Callable[[], Any]) -> Any:
        """An error of the call names an inner row by its row and its position there."""
        try:
            return call()
        except (IndexError, ValueError) as error:
            if not (_ROW.search(str(error)) and offsets_cache.is_readable(self.layout.offsets)):
                raise
            host = offsets_cache.host_copy(self.layout.offsets)

            def located(match: re.Match[str]) -> str:
                number = int(match[1] or match[2])
                row = int(torch.searchsorted(host, number, right=True)) - 1
                return f"row ({row}, {number - int(host[row])}{match[3] or ''})"

            raise type(error)(_ROW.sub(located, str(error))) from None


def _same_axes(inner: Layout, layout: Layout) -> bool:
    own = layout.ragged[1:]
    return (
        len(inner.outer_dims) + 1 == len(layout.outer_dims)
        and len(inner.ragged) == len(own)
        and all(
            left.offsets is right.offsets and left.bound is right.bound
            for left, right in zip(inner.ragged, own, strict=True)
        )
    )


def within_inner_rows(func: Any, run: Run, operands: Sequence[Any], dims: Sequence[int], broadcasts: bool) -> Any:
    """For `dims` without the outermost level; or with it and the batch axis, as all the inner rows are then a batch."""
    rank = max(x.dim() for x in operands)
    given, operands = operands, [with_rank(x, rank) for x in operands] if broadcasts else operands
    level = OuterLevel(name_of(func), operands)
    lowered = [level.lowered(func, x, rank if broadcasts else x.dim(), broadcasts) for x in operands]

    def raised(result: torch.Tensor) -> torch.Tensor:
        if (own := next((x for x, part in zip(given, lowered, strict=True) if part is result), None)) is not None:
            return own
        if level.layout.axes[0] not in dims:
            return level.raised(result, dropped_dims(dims, rank, result))
        if isinstance(result, JaggedTensor):
            raise level.model.refusal(level.op, "along the batch axis and an outer level")
        return result

    return each_result(level.naming_rows(lambda: run(lowered, dims)), raised)


def across_inner_rows(func: Any, run: Run, x: JaggedTensor, dims: Sequence[int]) -> Any:
    """Reduce or scan the outer of two levels: at each position, over the inner rows that reach it.

    The values are copied so that the levels change places.
    """
    op, layout, device = name_of(func), x._layout, x.device
    offsets_cache.require_readable(op, layout.starts)
    outer, inner = (offsets_cache.host_copy(axis.offsets).diff() for axis in layout.ragged)
    longest = torch.zeros_like(outer).scatter_reduce_(0, torch.repeat_interleave(outer), inner, "amax")
    total, (batch, first, second) = int(longest.sum()), layout.axes
    places = layout_from_host(offsets_cache.running_sums(longest), total, device, layout.bounds[1], "lengths")
    rows, (_, positions) = level_ops.coordinates(layout, 1)
    keys, order = (places.offsets[rows] + positions).sort(stable=True)
    with offsets_cache.counting_edits():
        offsets = torch.searchsorted(keys, torch.arange(total + 1, device=device))
    offsets_cache.track(offsets)
    columns = sequences(offsets, total, layout.bounds[0], (second, first))
    swapped = wrap(unwrap(x).index_select(0, order), nesting.nested(places.moved(batch, second), columns, layout.count))

    def raised(result: JaggedTensor) -> JaggedTensor:
        return wrap(unwrap(result).index_select(0, order.argsort()), layout) if is_nested(result) else result

    return each_result(run([swapped], dims), raised)


def inner_rows(x: JaggedTensor) -> JaggedTensor:
    """`x` without its batch axis, whose part the outermost level takes."""
    return wrap(unwrap(x), nesting.inner(x._layout).removing(x._layout.batch_dims))


def table_of(x: JaggedTensor, start: int = 0) -> JaggedTensor:
    """The numbers of the inner rows, as `[B, j]`."""
    numbers = torch.arange(start, start + levels.count_at(x._layout, 0), device=x.device)
    return build(numbers, nesting.outer(x._layout).moved(*STANDARD_AXES))


def moved_inner_rows(op: str, operands: Sequence[Any], move: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
    """Copy inner rows as `move` copies the entries of tables `[B, j]` of their numbers."""
    first = operands[0]._layout if is_nested(operands[0]) else None
    if first is None or not all(is_nested(x) and x._layout.axes[:2] == first.axes[:2] for x in operands):
        raise ValueError(f"{op}: along an outer level, all operands must be rows of rows with their axes in one order")
    offsets_cache.require_readable(op, first.starts)
    parts, tables, start = [], [], 0
    for x in operands:
        x._layout.require_current(x._values)
        parts.append((unwrap(x), rows := nesting.inner(x._layout)))
        tables.append(table_of(x, start))
        start += rows.rows

    def taken(numbers: torch.Tensor) -> JaggedTensor:
        if numbers.dim() > 2:
            raise first.refusal(op, "when it splits an outer level into several axes")
        values, rows, _ = rearrange.take_rows(op, parts, JaggedTensor._plain(numbers).flatten().cpu())
        if isinstance(numbers, JaggedTensor):
            return wrap(values, nesting.nested(numbers._layout.moved(*first.axes[:2]), rows, values.size(0)))
        if numbers.dim() == 2:
            return wrap(values, rows.replace(groups=tuple(numbers.shape), axes=(*first.axes[:2], *rows.ragged_dims)))
        return wrap(values, rows.moved(first.axes[0], *rows.ragged_dims).removing(first.axes[1:2]))

    return each_result(move(tables), taken)
