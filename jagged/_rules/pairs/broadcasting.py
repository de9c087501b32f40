"""Bring operands with two, one or no ragged axes onto common pairs, so that an operator can run on their values."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from jagged._base.checks import require_memory_for
from jagged._ops import pairs
from jagged._rules.generic import broadcasting as one_axis
from jagged._structure.ambiguity import require_table
from jagged._structure.layout import Layout, larger
from jagged._tensor import rule_table
from jagged._tensor.pairs import PairLayout, PairTensor, pair_layout, require_same_axis, unsupported_on_pairs, values_in
from jagged._tensor.rule_table import Rule, name_of
from jagged._tensor.tensor import JaggedTensor


def names_ruled_by(*rules: Rule) -> list[str]:
    """The operators that have one of these rules for a single ragged axis, so that the two tables stay in step."""
    return [name for name, rule in rule_table.front_rules.items() if getattr(rule, "func", rule) in rules]


def _ragged_axes(x: JaggedTensor, rank: int) -> dict[int, Layout]:
    """Each ragged axis of `x`, by its position once `x` has gained leading axes."""
    shift, dims = rank - x.dim(), x._layout.axes[1:]
    if isinstance(x, PairTensor):
        return {dim + shift: x._layout.axis_at(dim).layout() for dim in dims}
    return {dims[0] + shift: x._layout._replace(offsets=x._offsets)}


def common_pairs(func: Any, operands: Sequence[Any]) -> tuple[PairLayout, int]:
    """The layout and rank that all operands broadcast to. The first with two ragged axes sets the order in memory."""
    rank = max(operand.dim() for operand in operands if isinstance(operand, torch.Tensor))
    jagged = [operand for operand in operands if isinstance(operand, JaggedTensor)]
    first = next((x for x in jagged if isinstance(x, PairTensor)), None)
    if first is not None and all(x._layout is first._layout and x.dim() == rank for x in jagged):
        return first._layout, rank

    op, found = name_of(func), [item for x in jagged for item in _ragged_axes(x, rank).items()]
    batch_dims, ragged_dims = {x._layout.axes[0] + rank - x.dim() for x in jagged}, sorted({dim for dim, _ in found})
    if len(batch_dims) != 1 or len(ragged_dims) != 2:
        shapes = " and ".join(str(list(x.shape)) for x in jagged)
        raise unsupported_on_pairs(func, f"when the operands' batch and ragged axes do not line up, as in {shapes}")
    if first is None:
        lines, columns = (dict(reversed(found))[dim] for dim in ragged_dims)
        layout = pair_layout(op, lines, columns, (*batch_dims, *ragged_dims))  # type: ignore[arg-type]
    else:
        layout = first._layout.inserting(0, rank - first.dim())
    for dim, rows in found:
        axis = layout.axis_at(dim)
        require_same_axis(op, axis, rows, dim)
        if rows.max_len is not axis.max_len:
            axis = axis._replace(max_len=larger(axis.max_len, rows.max_len))
            layout = layout._replace(lines=axis) if dim == layout.axes[1] else layout._replace(columns=axis)
    return layout, rank


def place_dense(func: Any, dense: torch.Tensor, layout: PairLayout, rank: int) -> torch.Tensor:
    """View a dense operand as `[B or 1, lines or 1, columns or 1, *F]`."""
    op, device = name_of(func), layout.pair_offsets.device
    if dense.device != device:
        raise ValueError(f"{op}: the operands are on {device} and {dense.device}; move one with .to()")
    placed = dense[(None,) * (rank - dense.dim())].movedim(layout.axes, (0, 1, 2))
    if placed.size(0) not in (1, layout.rows):
        raise ValueError(
            f"{op}: the dense operand {list(dense.shape)} has size {placed.size(0)} along the batch axis, "
            f"but the JaggedTensor has {layout.rows} rows; it needs that size or 1"
        )
    for size, dim in zip(placed.shape[1:3], layout.axes[1:], strict=True):
        bound = layout.axis_at(dim).max_len
        if size != 1 and layout.axes[0] < rank - dense.dim() == dim:
            require_table(op, dense, size, layout.rows, bound)
        if size != 1 and size < bound:
            raise ValueError(
                f"{op}: the dense operand {list(dense.shape)} is too short: it has size {size} along the ragged "
                f"axis {dim}, and needs 1 or at least its bound, {bound}; pad it, or shorten the rows"
            )
    if 0 in placed.stride()[:3] and not placed.requires_grad:  # an expanded mask, which a copy would make real
        placed = placed[tuple(slice(None) if stride else slice(1) for stride in placed.stride())]
        return placed.expand(-1, -1, -1, *layout.features([*[1] * (rank - dense.dim()), *dense.shape]))
    return placed


def place_one_axis(func: Any, x: JaggedTensor, layout: PairLayout, rank: int) -> tuple[torch.Tensor, bool]:
    """The values of `x` as `[total, size along the other ragged axis, *F]`, and whether it has one for each line."""
    own = x._layout.inserting(0, rank - x.dim())
    per_line = own.axes[1] == layout.axes[1]
    other = layout.axes[2 if per_line else 1]
    placed = one_axis.values_at_rank(x, rank).movedim(own.values_dim(other), 1)
    if placed.size(1) not in (1, bound := layout.axis_at(other).max_len):
        raise ValueError(
            f"{name_of(func)}: the operand {list(x.shape)} has size {placed.size(1)} along axis {other}, where "
            f"another is ragged; it needs 1, as after unsqueeze, or that axis's bound, {bound}"
        )
    return placed, per_line


def on_pairs(func: Any, operand: Any, layout: PairLayout, rank: int) -> Any:
    """An operand as a plain tensor that broadcasts along `[count, *F]`."""
    if isinstance(operand, PairTensor):
        values, missing = values_in(operand, layout), rank - operand.dim()
        return values[(slice(None), *[None] * missing)] if missing else values
    if isinstance(operand, JaggedTensor):
        placed, per_line = place_one_axis(func, operand, layout, rank)
        require_memory_for(layout.count, placed, 2)
        return (pairs.from_lines if per_line else pairs.from_columns)(placed, layout)
    if isinstance(operand, torch.Tensor) and operand.dim() > rank - 1 - max(layout.axes):
        return pairs.from_dense(place_dense(func, operand, layout, rank), layout)
    return operand


def for_each_pair(func: Any, operand: Any, layout: PairLayout, rank: int) -> Any:
    """`on_pairs`, for an operator that does not broadcast: a tensor with axes becomes `[count, *F]`."""
    values = on_pairs(func, operand, layout, rank)
    if not (isinstance(values, torch.Tensor) and operand.dim()):
        return values
    shape = [*[1] * (rank - 2 - values.dim()), *values.shape]
    return values if isinstance(operand, JaggedTensor) else values.expand(layout.count, *shape[1:])


def align_call(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], place: Any = on_pairs
) -> tuple[PairLayout, list[Any], dict[str, Any]]:
    """The result's layout, and the arguments with plain tensors in the place of the operands."""
    layout, rank = common_pairs(func, (*args, *kwargs.values()))
    options = {key: place(func, option, layout, rank) for key, option in kwargs.items()}
    return layout, [place(func, operand, layout, rank) for operand in args], options


def wrap_all(result: Any, layout: PairLayout) -> Any:
    return one_axis.wrap_all(result, cast(Any, layout))


def require_only_first(func: Any, x: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if not isinstance(x, PairTensor) or any(isinstance(other, JaggedTensor) for other in (*args, *kwargs.values())):
        raise unsupported_on_pairs(func, "other than as its first operand, beside dense ones")
