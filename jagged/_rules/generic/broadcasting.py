"""Bring jagged and dense operands onto common rows, so that an operator can run on their values."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import dynamo_private
from jagged._ops import padding
from jagged._structure.ambiguity import require_table
from jagged._structure.layout import Layout, larger
from jagged._tensor import pairs_routing
from jagged._tensor.autograd import unwrap, wrap, wrap_result
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor


class CrossedAxes(NotImplementedError):
    """The operands' ragged axes stand in different places. A rule that catches this goes on with `as_pairs`."""


def as_pairs(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a call whose operands broadcast to two ragged axes."""
    return pairs_routing.front(func, args, kwargs)


def common_layout(func: Any, operands: Sequence[Any]) -> tuple[JaggedTensor, Layout, int]:
    """The first jagged operand, and the layout and rank that all operands broadcast to."""
    jagged = [operand for operand in operands if isinstance(operand, JaggedTensor)]
    rank = max(operand.dim() for operand in operands if isinstance(operand, torch.Tensor))
    if any(type(x) is not JaggedTensor for x in jagged):
        raise CrossedAxes(*pairs_routing.unsupported_on_pairs(func).args)
    layout, *others = [x._layout if x.dim() == rank else x._layout.inserting(0, rank - x.dim()) for x in jagged]
    for other in others:
        if other.axes != layout.axes:
            shapes = " and ".join(str(list(x.shape)) for x in jagged)
            error = unsupported(func, f"when the operands' batch and ragged axes do not line up, as in {shapes}")
            raise CrossedAxes(*error.args) if other.axes[0] == layout.axes[0] else error
        layout.require_same_rows(other, name_of(func))
        if other.max_len is not layout.max_len:
            layout = layout._replace(max_len=larger(layout.max_len, other.max_len))
    for x in jagged[1:]:
        dynamo_private.assume_equal(x._values.size(0), jagged[0]._values.size(0))
    return jagged[0], layout, rank


def place_dense(func: Any, dense: torch.Tensor, layout: Layout, rank: int) -> tuple[torch.Tensor, str | None]:
    """View a dense operand as `[B or 1, S or 1, *F]`, and name its placement: None if it is the same for all."""
    if dense.device != layout.offsets.device:
        raise ValueError(
            f"{name_of(func)}: the operands are on {layout.offsets.device} and {dense.device}; move one with .to()"
        )
    missing = rank - dense.dim()
    placed = layout.standardize(dense[(None,) * missing] if missing else dense)
    shape = placed.shape
    rows, columns = shape[0], shape[1]
    if rows != 1 and rows != layout.rows:
        raise ValueError(
            f"{name_of(func)}: the dense operand {list(dense.shape)} has size {rows} along the batch axis, "
            f"but the JaggedTensor has {layout.rows} rows; it needs that size or 1"
        )
    if columns == 1:
        return placed, None if rows == 1 else "row"
    batch, ragged = layout.axes
    # Either its first axis lies along the ragged one, or it would also fit with that axis left out.
    if missing > batch and (missing == ragged or (missing == 1 and dense.size(ragged - 2) == columns)):
        require_table(name_of(func), dense, columns, layout.rows, layout.max_len)
    if columns < layout.max_len:
        raise ValueError(
            f"{name_of(func)}: the dense operand {list(dense.shape)} is too short: it has size {columns} along the "
            f"ragged axis, and needs 1 or at least max_len, {layout.max_len}; pad it, or shorten the rows"
        )
    return placed, "right" if rows == layout.rows else "column"


def gather_dense(func: Any, dense: torch.Tensor, x: JaggedTensor, layout: Layout, rank: int) -> torch.Tensor:
    """A dense operand's entry for each value of `x`: `[total, *F]`, or `[1, *F]` if they all share one."""
    placed, placement = place_dense(func, dense, layout, rank)
    if placement is None:
        return placed.squeeze(0)
    return padding.from_dense(placed, x._offsets, x._values.size(0), placement, layout.max_len)


def values_at_rank(x: JaggedTensor, rank: int) -> torch.Tensor:
    """The values of `x` after it gains leading axes, which are feature axes, to reach `rank`."""
    values = unwrap(x)
    missing = rank - 1 - values.dim()
    return values[(slice(None), *[None] * missing)] if missing else values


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
            if isinstance(operand, JaggedTensor):
                return _align_generally(func, operands)
            dense_rank = max(dense_rank, operand.dim())
    if layout is None:
        raise unsupported(func, "in this position")
    if dense_rank and dense_rank > values_rank - max(layout.axes):
        return _align_generally(func, operands)
    return layout, [unwrap(operand) if type(operand) is JaggedTensor else operand for operand in operands]


def _align_generally(func: Any, operands: Sequence[Any]) -> tuple[Layout, list[Any]]:
    x, layout, rank = common_layout(func, operands)
    trailing = rank - 1 - max(layout.axes)
    aligned = []
    for operand in operands:
        if isinstance(operand, JaggedTensor):
            operand = values_at_rank(operand, rank)
        elif isinstance(operand, torch.Tensor) and operand.dim() > trailing:
            operand = gather_dense(func, operand, x, layout, rank)
        aligned.append(operand)
    return layout, aligned


def align_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, list[Any], dict[str, Any]]:
    """`align` over positional and keyword operands."""
    if not kwargs:
        return *align(func, args), kwargs
    layout, aligned = align(func, [*args, *kwargs.values()])
    return layout, aligned[: len(args)], dict(zip(kwargs, aligned[len(args) :], strict=True))


def per_value(operand: Any, x: JaggedTensor, rank: int) -> Any:
    """Expand an aligned operand of full `rank` that all values share, for an operator that does not broadcast."""
    total = x._values.shape[0]
    shared = isinstance(operand, torch.Tensor) and operand.dim() == rank - 1 and operand.shape[0] != total
    return operand.expand(total, *operand.shape[1:]) if shared else operand


def align_per_value(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], x: JaggedTensor, rank: int
) -> tuple[Layout, list[Any], dict[str, Any]]:
    """`align_call`, then `per_value` on every operand."""
    layout, operands, options = align_call(func, args, kwargs)
    options = {key: per_value(option, x, rank) for key, option in options.items()}
    return layout, [per_value(operand, x, rank) for operand in operands], options


def require_only_first(func: Any, x: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if type(x) is not JaggedTensor or JaggedTensor in map(type, (*args, *kwargs.values())):
        raise unsupported(func, "other than as its first operand")


def wrap_all(result: Any, layout: Layout) -> Any:
    """Wrap what an operator returned: a new tensor, or a tuple of any kind."""
    if isinstance(result, torch.Tensor):
        return wrap_result(result, layout) if type(layout) is Layout else wrap(result, layout)
    if result is NotImplemented:  # Python's way to decline an operand, as in `x == None`
        return result
    return type(result)([wrap(item, layout) for item in result])
