"""Bring jagged and dense operands onto common rows, so that an operator can run on their values.

The operands have one batch axis. Their ragged axes may cross, as in `x[:, :, None] - y[:, None]`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import dynamo_private
from jagged._base.checks import require_memory_for
from jagged._ops import levels as level_ops
from jagged._ops import padding
from jagged._structure import levels
from jagged._structure.ambiguity import require_table
from jagged._structure.layout import STANDARD_AXES, Layout, Ragged, require_same_lengths
from jagged._structure.size import larger
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result


def layout_at_rank(x: JaggedTensor, rank: int) -> Layout:
    """The layout of `x` after it gains leading axes, which are feature axes, to reach `rank`."""
    return x._layout if x.dim() == rank else x._layout.inserting(0, rank - x.dim())


def values_at_rank(x: JaggedTensor, rank: int) -> torch.Tensor:
    values, missing = unwrap(x), rank - x.dim()
    return values[(slice(None), *[None] * missing)] if missing else values


def columns_as_dense(operands: Sequence[Any]) -> Sequence[Any]:
    """`x[:, :1]` has one position in every row, so beside other rows it broadcasts, as it does on each row alone."""

    def is_column(x: JaggedTensor) -> bool:
        layout, values = x._layout, x._values
        is_eager = layout.is_sequences and type(values) is torch.Tensor
        return is_eager and layout.max_len == 1 and values.size(0) == layout.rows

    jagged = [x for x in operands if isinstance(x, JaggedTensor)]
    columns = {id(x): x._layout.restore(unwrap(x)[:, None]) for x in jagged if len(jagged) > 1 and is_column(x)}
    return operands if len(columns) == len({*map(id, jagged)}) else [columns.get(id(x), x) for x in operands]


def common_layout(func: Any, operands: Sequence[Any]) -> tuple[int, Layout, int]:
    """The number of values, the layout and the rank that all operands broadcast to."""
    jagged = [operand for operand in operands if isinstance(operand, JaggedTensor)]
    rank = max(operand.dim() for operand in operands if isinstance(operand, torch.Tensor))
    layout, *others = [layout_at_rank(x, rank) for x in jagged]
    if not layout.is_sequences or any(other.axes != layout.axes or other.merged for other in others):
        layout = common_axes(func, jagged, rank)
        return layout.count, layout, rank
    for other in others:
        layout.require_same_rows(other, name_of(func))
        if other.max_len is not layout.max_len:
            layout = layout.with_bound(larger(layout.max_len, other.max_len))
    for x in jagged[1:]:
        dynamo_private.assume_equal(x._values.size(0), jagged[0]._values.size(0))
    jagged[0]._layout.current_offsets(jagged[0]._values)
    return jagged[0]._values.size(0), layout, rank


def common_axes(func: Any, operands: Sequence[Any], rank: int, without: int | None = None) -> Layout:
    """The layout with all the operands' ragged axes but one. The first operand that has them all sets their order."""
    op, jagged = name_of(func), [x for x in operands if isinstance(x, JaggedTensor)]
    layouts = [layout_at_rank(x, rank) for x in jagged]
    found: dict[int, Ragged] = {}
    for x, layout in zip(jagged, layouts, strict=True):
        if layout.groups or layout.merged:
            raise layout.refusal(op)
        if layout.axes[0] != layouts[0].axes[0]:
            shapes = " and ".join(str(list(x.shape)) for x in jagged)
            raise unsupported(func, f"when the operands' batch and ragged axes do not line up, as in {shapes}")
        layout.require_current(x._values)
        for dim, axis in zip(layout.ragged_dims, layout.ragged, strict=True):
            if dim != without and (known := found.setdefault(dim, axis)) is not axis:
                require_same_lengths(f"{op} along axis {dim}", known, axis)
                if axis.bound is not known.bound:
                    found[dim] = known._replace(bound=larger(known.bound, axis.bound))
    outer = max((layout.outer_dims for layout in layouts), key=len)
    if outer and (without in outer or not all(_shares_levels(layout, outer) for layout in layouts)):
        raise next(layout for layout in layouts if layout.is_nested).refusal(op, "beside other ragged axes or levels")
    model = next((layout for layout in layouts if found.keys() <= set(layout.ragged_dims)), None)
    if model is None or len(model.ragged) > len(found):
        order = (*outer, *sorted(found.keys() - outer)) if model is None else model.ragged_dims
        dims = [dim for dim in order if dim in found]
        return levels.with_ragged(op, layouts[0], [found[dim] for dim in dims], dims)
    for which, dim in enumerate(model.ragged_dims):
        if found[dim].bound is not model.ragged[which].bound:
            model = model.with_bound(found[dim].bound, which)
    return model


def _shares_levels(layout: Layout, outer: tuple[int, ...]) -> bool:
    """Whether it has these outer levels; or the first few of them, and no other ragged axis."""
    own = layout.outer_dims
    return own == outer or (len(layout.ragged) == len(own) + 1 and layout.ragged_dims == outer[: len(own) + 1])


def place_dense(func: Any, dense: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    """View a dense operand as `[B or 1, *ragged, *F]`, where each ragged size is 1 or reaches its bound."""
    if dense.device != layout.starts.device:
        raise ValueError(
            f"{name_of(func)}: the operands are on {layout.starts.device} and {dense.device}; move one with .to()"
        )
    missing = rank - dense.dim()
    placed = dense[(None,) * missing] if missing else dense
    placed = placed if layout.axes == STANDARD_AXES else layout.standardize(placed)
    shape, axes = placed.shape, layout.axes
    if shape[0] != 1 and shape[0] != layout.rows:
        raise ValueError(
            f"{name_of(func)}: the dense operand {list(dense.shape)} has size {shape[0]} along the batch axis, "
            f"but the JaggedTensor has {layout.rows} rows; it needs that size or 1"
        )
    for place, axis in enumerate(layout.ragged, 1):
        size, dim = shape[place], axes[place]
        if size == 1:
            continue
        # Either its first axis lies along the ragged one, or it would also fit with that axis left out.
        if missing > axes[0] and (missing == dim or (missing == 1 and len(axes) == 2 and dense.size(dim - 2) == size)):
            require_table(name_of(func), dense, size, layout.rows, axis.bound)
        if size < axis.bound:
            where, bound = ("", "max_len") if len(axes) == 2 else (f" {dim}", "its bound")
            raise ValueError(
                f"{name_of(func)}: the dense operand {list(dense.shape)} is too short: it has size {size} along the "
                f"ragged axis{where}, and needs 1 or at least {bound}, {axis.bound}; pad it, or shorten the rows"
            )
    if len(axes) > 2 and 0 in placed.stride()[: len(axes)] and not placed.requires_grad:
        # An expanded mask, which a copy would make real.
        placed = placed[tuple(slice(None) if stride else slice(1) for stride in placed.stride())]
        return placed.expand(*[-1] * len(axes), *shape[len(axes) :])
    return placed


def placement_of(placed: torch.Tensor, layout: Layout) -> str | None:
    """How the kernels read a placed operand of sequences; None if it is the same for all values."""
    rows, columns, *_ = placed.shape
    if columns == 1:
        return None if rows == 1 else "row"
    return "right" if rows == layout.rows else "column"


def beside_segments(func: Any, x: JaggedTensor, layout: Layout, rank: int) -> torch.Tensor:
    """For `x` with one of two ragged axes: its values as `[total, size along the other, *F]`."""
    own = layout_at_rank(x, rank)
    (other,) = set(layout.ragged_dims) - set(own.ragged_dims)
    placed = values_at_rank(x, rank).movedim(own.values_dim(other), 1)
    if placed.size(1) not in (1, bound := layout.axis_at(other).bound):
        raise ValueError(
            f"{name_of(func)}: the operand {list(x.shape)} has size {placed.size(1)} along axis {other}, where "
            f"another is ragged; it needs 1, as after unsqueeze, or that axis's bound, {bound}"
        )
    return placed


def aligned(func: Any, operand: Any, layout: Layout, total: int, rank: int) -> Any:
    """An operand as a plain tensor that broadcasts along `[total, *F]`."""
    if isinstance(operand, JaggedTensor):
        return values_at_rank(operand, rank) if layout.is_sequences else _spread(func, operand, layout, rank)
    if not isinstance(operand, torch.Tensor) or operand.dim() < rank - max(layout.axes):
        return operand
    placed = place_dense(func, operand, layout, rank)
    if not layout.is_sequences:
        return level_ops.from_dense(placed, layout)
    if (placement := placement_of(placed, layout)) is None:
        return placed.squeeze(0)
    return padding.from_dense(placed, layout.offsets, total, placement, layout.max_len)


def _spread(func: Any, x: JaggedTensor, layout: Layout, rank: int) -> torch.Tensor:
    own = layout_at_rank(x, rank)
    lacking = own.feature_dims(layout.ragged_dims)
    if len(layout.ragged) == 2 and lacking and not layout.is_nested:
        placed = beside_segments(func, x, layout, rank)
        require_memory_for(layout.count, placed, 2)
        return level_ops.spread_dense_axis(placed, own.axes[1], layout)
    values = values_at_rank(x, rank)
    if own.ragged_dims == layout.ragged_dims[:-1] and values.size(lacking[0]) == layout.bounds[-1]:
        return level_ops.repeat(values.movedim(lacking[0], 1), layout)
    if any(values.size(dim) != 1 for dim in lacking):
        raise ValueError(f"{name_of(func)}: the operand {list(x.shape)} needs size 1 where another is ragged")
    return level_ops.spread(values.squeeze(lacking) if lacking else values, own, layout)


def align(func: Any, operands: Sequence[Any]) -> tuple[Layout, list[Any]]:
    """The result's layout, and the operands as plain tensors that broadcast along `[total, *F]`."""
    layout, values_rank, dense_rank = None, 0, 0
    for operand in operands:
        if type(operand) is JaggedTensor:
            if layout is None:
                layout, values_rank = operand._layout, operand._values.dim()
            elif operand._layout is not layout or operand._values.dim() != values_rank:
                return _align_generally(func, operands)
        elif isinstance(operand, torch.Tensor):
            dense_rank = max(dense_rank, operand.dim())
    if layout is None:
        raise unsupported(func, "in this position")
    if dense_rank and dense_rank > values_rank + len(layout.axes) - 2 - max(layout.axes):
        return _align_generally(func, operands)
    return layout, [unwrap(operand) if type(operand) is JaggedTensor else operand for operand in operands]


def _align_generally(func: Any, operands: Sequence[Any]) -> tuple[Layout, list[Any]]:
    total, layout, rank = common_layout(func, operands)
    return layout, [aligned(func, operand, layout, total, rank) for operand in operands]


def align_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, list[Any], dict[str, Any]]:
    """`align` over positional and keyword operands."""
    if not kwargs:
        return *align(func, args), kwargs
    layout, operands = align(func, [*args, *kwargs.values()])
    return layout, operands[: len(args)], dict(zip(kwargs, operands[len(args) :], strict=True))


def for_each_value(func: Any, operand: Any, layout: Layout, total: int, rank: int) -> Any:
    """`aligned`, for an operator that does not broadcast: an operand with a structural axis becomes `[total, *F]`."""
    values = aligned(func, operand, layout, total, rank)
    if isinstance(operand, JaggedTensor) or not isinstance(operand, torch.Tensor):
        return values
    if values.dim() < rank + 1 - len(layout.axes):
        return values
    return values if values.size(0) == total else values.expand(total, *values.shape[1:])


def align_per_value(func: Any, operands: Sequence[Any]) -> tuple[Layout, list[Any]]:
    total, layout, rank = common_layout(func, operands)
    return layout, [for_each_value(func, operand, layout, total, rank) for operand in operands]


def align_call_per_value(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Layout, list[Any], dict[str, Any]]:
    layout, operands = align_per_value(func, [*args, *kwargs.values()])
    return layout, operands[: len(args)], dict(zip(kwargs, operands[len(args) :], strict=True))


def require_only_first(func: Any, x: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if type(x) is not JaggedTensor or JaggedTensor in map(type, (*args, *kwargs.values())):
        raise unsupported(func, "other than as its first operand")


def wrap_all(result: Any, layout: Layout) -> Any:
    """Wrap what an operator returned: a new tensor, or a tuple of any kind."""
    if isinstance(result, torch.Tensor):
        return wrap_result(result, layout)
    if result is NotImplemented:  # Python's way to decline an operand, as in `x == None`
        return result
    return type(result)([wrap(item, layout) for item in result])
