"""Index tensors: find the elements that they pick, then read or write those.

Torch puts the axes of the indices where the indexed axes were if those are neighbours, and else first. The values
merge two axes, so they are indexed with the picked axes in front, and the result's axes are then put in that order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import advice
from jagged._base.checks import require_memory_for
from jagged._ops.copy_rows import copy_runs
from jagged._rules.generic.lengths import ALL, for_each_token, locate, require_lengths, sliced_rows
from jagged._rules.lowering.broadcasting import align
from jagged._rules.shape.whole_rows import plan_picks
from jagged._structure.layout import Layout
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap
from jagged_kernels.common.operands import RowSlice

# For one axis: None for all of it, or integers. The batch axis may have a slice, and the ragged axis one number.
AxisIndex = torch.Tensor | slice | int | None


class Selection(NamedTuple):
    """`values.permute(order)[where].permute(arrangement)`: the result, or its values if it has a `layout`."""

    order: list[int]
    where: list[torch.Tensor | None]
    arrangement: list[int]
    layout: Layout | None

    def _pick(self, values: torch.Tensor) -> torch.Tensor:
        picked = torch.ops.aten.index.Tensor(values.permute(self.order), self.where)
        picked = picked if self.arrangement == sorted(self.arrangement) else picked.permute(self.arrangement)
        return picked.contiguous() if self.layout is None else wrap(picked, self.layout)

    def read(self, x: torch.Tensor) -> torch.Tensor:
        return self._pick(unwrap(x) if isinstance(x, JaggedTensor) else x)

    def spread(self, func: Any, x: torch.Tensor, value: Any) -> torch.Tensor:
        """`value`, broadcast against the result, in the form of `values.permute(order)[where]`."""
        if self.layout is None and isinstance(value, JaggedTensor):
            require_lengths(name_of(func), value, value.max_len, f"a source of {value.max_len} values in each row")
            value = value.to_dense()
        target = assign(self._pick(JaggedTensor._plain(x).detach()), value)
        values = unwrap(target) if isinstance(target, JaggedTensor) else target
        return values.movedim(tuple(range(values.dim())), tuple(self.arrangement))

    def write(self, func: Any, x: torch.Tensor, value: Any, accumulate: bool = False) -> None:
        source = self.spread(func, x, value)

        def put(values: torch.Tensor) -> None:
            torch.ops.aten.index_put_.default(values.permute(self.order), self.where, source, accumulate)

        if isinstance(x, JaggedTensor):
            mutate(x, put, [source])
        else:
            put(x)


def assign(target: torch.Tensor, value: Any) -> torch.Tensor:
    """`target[...] = value`."""
    if not isinstance(value, torch.Tensor):
        return dispatch.call(torch.Tensor.fill_, target, value)
    while value.dim() > target.dim() and value.size(0) == 1 and not isinstance(value, JaggedTensor):
        value = value[0]
    return dispatch.call(torch.Tensor.copy_, target, value)


def of_tokens(x: JaggedTensor, tokens: torch.Tensor, layout: Layout) -> Selection:
    """Whole tokens, as the rows of `layout`."""
    unchanged = list(range(x._values.dim()))
    return Selection(unchanged, [tokens], unchanged, layout)


def select(func: Any, x: torch.Tensor, indices: Sequence[AxisIndex], wrap_negatives: bool = True) -> Selection:
    """What one index for each axis picks. `x` may be dense if an index is jagged, and then gives its rows."""
    tensors = {axis: index for axis, index in enumerate(indices) if isinstance(index, torch.Tensor)}
    rank = max((tensor.dim() for tensor in tensors.values()), default=0)
    # An axis of the result is named by its number in `x`, or by a negative one if it comes from the indices.
    new = [~axis for axis in range(rank)]
    kept = [axis for axis, index in enumerate(indices) if not isinstance(index, (torch.Tensor, int, torch.SymInt))]
    apart = any(min(tensors) < axis < max(tensors) for axis in kept) if tensors else True
    place = 0 if apart else sum(axis < min(tensors) for axis in kept)
    result = [*kept[:place], *new, *kept[place:]]

    layout, structure = None, []
    if any(isinstance(tensor, JaggedTensor) for tensor in tensors.values()):
        layout, aligned = align(func, [tensor.to(x.device) for tensor in tensors.values()])
        tensors, structure = dict(zip(tensors, aligned, strict=True)), [new[axis] for axis in layout.axes]

    if isinstance(x, JaggedTensor):
        batch, ragged = x._layout.axes
        rows, positions = (tensors.pop(axis, indices[axis]) for axis in (batch, ragged))
        where: list[torch.Tensor | None] = list(tensors.values())
        if layout is not None and not (isinstance(rows, torch.Tensor) and positions is not None):
            raise unsupported(
                func, "with a jagged index, unless both the batch and ragged axes are indexed (see gather)"
            )
        if isinstance(positions, torch.Tensor) and rows is None and not tensors:
            require_memory_for(x._layout.rows * positions.numel(), x._values)
        if positions is not None:
            where.insert(0, _tokens_at(name_of(func), x, rows, positions, rank, wrap_negatives))
            new = new if isinstance(rows, torch.Tensor) else [batch, *new]
        elif isinstance(rows, torch.Tensor):
            layout, where = _whole_rows(func, x, rows, list(tensors.values()), wrap_negatives)
            structure = [new[0], ragged]
        else:
            layout, where, structure = x._layout, [None, *where], [batch, ragged]
        others = [axis for axis in kept if axis not in (batch, ragged)]
        order = [0, *map(x._layout.values_dim, (*tensors, *others))]
    else:
        where, others, order = list(tensors.values()), kept, [*tensors, *kept]

    picked = [name for name in (*new, *others) if name not in structure]
    arrangement = [picked.index(name) for name in result if name not in structure]
    if layout is None:
        return Selection(order, where, arrangement, None)
    return Selection(
        order, where, [0, *(axis + 1 for axis in arrangement)], layout.moved(*map(result.index, structure))
    )


def _tokens_at(op: str, x: JaggedTensor, rows: Any, positions: Any, rank: int, wrap_negatives: bool) -> torch.Tensor:
    """The tokens at `positions`, for indices of this rank. A slice of `rows` adds an axis in front."""
    offsets = x._offsets
    if isinstance(rows, torch.Tensor):
        positions = (
            positions if isinstance(positions, torch.Tensor) else rows.new_full((), positions, dtype=torch.int64)
        )
        return locate(op, offsets, rows, positions, wrap_negatives)
    rows = rows or ALL
    if isinstance(positions, torch.Tensor):
        numbers = torch.arange(x._layout.rows, device=positions.device)[rows]
        return locate(op, offsets, numbers[(ALL, *[None] * rank)], positions, wrap_negatives)
    _require_position(op, x, positions, rows)
    return ((offsets[1:] if positions < 0 else offsets[:-1])[rows] + positions)[(ALL, *[None] * rank)]


def _require_position(op: str, x: JaggedTensor, position: int, rows: slice = ALL) -> None:
    try:
        require_lengths(op, x, -position if position < 0 else position + 1, f"index {position}", rows)
    except IndexError as error:
        if position < 0:  # which no such loop gives
            raise
        raise IndexError(f"{error}. {advice.LOOP_OVER_TIME}") from None


def column(op: str, x: JaggedTensor, position: int) -> torch.Tensor:
    """One position of each row, on real offsets. Its gradient is one copy, where an index's is a sort and a sum."""
    _require_position(op, x, position)
    from_end, (batch, ragged) = int(position < 0), x._layout.axes
    _, runs, back = sliced_rows(op, x, RowSlice(position, from_end, position + 1, from_end, 0), 1)
    values, place = copy_runs(unwrap(x), runs, back), batch - (ragged < batch)
    return values.movedim(0, place).contiguous() if place else values


def _whole_rows(
    func: Any, x: JaggedTensor, rows: torch.Tensor, features: list[torch.Tensor], wrap_negatives: bool
) -> tuple[Layout, list[torch.Tensor | None]]:
    """The layout of picked rows, and indices into the values. The indices' first axis becomes the batch axis."""
    shape = torch.broadcast_shapes(rows.shape, *(index.shape for index in features))
    rows = rows[(None,) * (len(shape) - rows.dim())]
    if any(size != 1 for size in rows.shape[1:]):
        raise unsupported(func, "with an index that would spread its rows over several axes")
    layout, runs, _ = plan_picks(name_of(func), x, rows.flatten().expand(shape[0]), wrap_negatives)
    each = [for_each_token(index.to(x.device).expand(shape), runs.offsets, runs.total) for index in features]
    return layout, [runs.tokens()[(ALL, *[None] * (len(shape) - 1))], *each]
