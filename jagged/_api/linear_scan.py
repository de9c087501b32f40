"""The linear recurrence behind state-space and gated layers, which torch can spell only as a loop."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice, dynamo_private, torch_private
from jagged._base.checks import positive_dim, require_same_device, require_tensor
from jagged._ops import linear_scan as op
from jagged._ops.segmented import Rows
from jagged._rules.lowering import Declaration, lower
from jagged._rules.lowering.broadcasting import align_per_value, place_dense
from jagged._rules.lowering.results import Dims
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor, wrap

_OP = torch.ops.jagged.linear_scan


def linear_scan(a: torch.Tensor, b: torch.Tensor, dim: int = 1, *, initial: torch.Tensor | None = None) -> torch.Tensor:
    """`h[t] = a[t] * h[t - 1] + b[t]` along `dim`, afresh in each row. Either operand may be dense, or both.

    `a` and `b` broadcast. `initial` is the state before each row, by default 0, and broadcasts to the result without
    `dim`. The three have their dtypes promoted, and half precision is carried in float32. Reads nothing.

    >>> b = jagged.from_rows([[4.0, 0.0, 1.0], [2.0]])
    >>> linear_scan(torch.tensor(0.5), b).tolist()
    [[4.0, 2.0, 2.0], [2.0]]
    >>> linear_scan(torch.tensor(0.5), b, initial=torch.tensor([8.0, 2.0])).tolist()
    [[8.0, 4.0, 3.0], [3.0]]
    """
    require_tensor(a, "a", 0)
    require_tensor(b, "b", 0)
    return _linear_scan(a, b, operator.index(dim), None if initial is None else require_tensor(initial, "initial", 0))


@dynamo_private.allow_in_graph
def _linear_scan(a: torch.Tensor, b: torch.Tensor, dim: int, initial: torch.Tensor | None) -> Any:
    rank = max(a.dim(), b.dim())
    dim, operands = positive_dim(dim, rank, "linear_scan"), [a, b]
    if initial is not None:
        if initial.dim() >= rank:
            raise ValueError(
                f"linear_scan: initial {list(initial.shape)} must broadcast to the {rank - 1} axes that the result "
                f"has besides axis {dim}"
            )
        operands.append(initial.unsqueeze(dim - rank) if initial.dim() >= rank - dim else initial)
    with torch_private.no_torch_function():
        if not any(isinstance(x, JaggedTensor) for x in operands):
            return _along_dense_axis(operands, dim)
        return lower(_OP, _on_sequences, operands, [dim], Declaration(broadcasts=True))


def _on_sequences(operands: Sequence[Any], dims: Dims) -> torch.Tensor:
    (dim,), rank = dims or (), max(x.dim() for x in operands)
    model = next(x for x in operands if isinstance(x, JaggedTensor))
    batch, ragged = (axis + rank - model.dim() for axis in model._layout.axes)
    if dim == batch:
        raise unsupported(_OP, "along the batch axis", advice.ACROSS_ROWS)
    if dim != ragged:
        layout, values = align_per_value(_OP, operands)
        return wrap(_along_dense_axis(values, layout.values_dim(dim)), layout)
    if any(isinstance(x, JaggedTensor) for x in operands[2:]):
        raise ValueError("linear_scan: initial must hold one state for each row, but it has a ragged axis of its own")
    layout, values = align_per_value(_OP, operands[:2])
    a, b, *given = _promoted([*values, *operands[2:]])
    (a, b), initial = torch.broadcast_tensors(a, b), None
    if given:
        initial = _expanded(place_dense(_OP, given[0], layout, rank)[:, 0], (layout.rows, *b.shape[1:]))
    return wrap(op.linear_scan(a, b, initial, Rows(layout.offsets, layout.max_len)), layout)


def _along_dense_axis(operands: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Each position of the axes before `dim` is a row."""
    a, b, *given = _promoted(operands)
    a, b = torch.broadcast_tensors(a, b)
    rows, (length, *features) = math.prod(b.shape[:dim]), b.shape[dim:]
    initial = _expanded(given[0], (*b.shape[:dim], 1, *features)).reshape(rows, *features) if given else None
    offsets = torch.arange(rows + 1, device=b.device) * length
    return op.linear_scan(a.flatten(0, dim), b.flatten(0, dim), initial, Rows(offsets, length)).view(b.shape)


def _promoted(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """As in torch, a tensor without axes may lie on the CPU, and does not widen the others."""
    sized = [x for x in operands if x.dim()]
    require_same_device("linear_scan", sized)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in sized])
    for scalar in (x for x in operands if not x.dim()):
        dtype = torch.result_type(sized[0].new_empty(0, dtype=dtype), scalar)
    if dtype is torch.bool:
        raise ValueError("linear_scan: the operands are all bool; convert one, as with .float()")
    return [x.to(sized[0].device, dtype) for x in operands]


def _expanded(initial: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if any(own not in (1, size) for own, size in zip(initial.shape[::-1], shape[::-1], strict=False)):
        raise ValueError("linear_scan: initial must broadcast to the shape of the result without the axis `dim`")
    return initial.expand(*shape)
