"""The repr of a JaggedTensor."""

import textwrap

import torch

from jagged._base import torch_private
from jagged._ops.rearrange import AsRows, in_logical_order
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._tensor.rows import dense_rows, jagged_rows
from jagged._tensor.wrapper import Wrapper

_EDGE_ROWS = 3
_PREFIX = "JaggedTensor("


def describe(x: Wrapper) -> str:
    values, layout = x._values, x._layout
    facts = [f"shape={tuple(x.shape)}"]
    batch, ragged = (tuple(sorted(set(dims))) for dims in (layout.batch_dims, layout.ragged_dims))
    if len(batch) > 1:
        facts.append(f"batch_dims={batch}")
    elif batch != (0,) or (len(ragged) == 1 and (*batch, *ragged) != STANDARD_AXES):
        facts.append(f"batch_dim={batch[0]}")
    if (*batch, *ragged) != STANDARD_AXES:
        facts.append(f"ragged_dims={ragged}" if len(ragged) > 1 else f"ragged_dim={ragged[0]}")
    if layout.is_nested:
        facts.append(f"depth={len(layout.outer_dims) + 1}")
    if values.dtype != torch.get_default_dtype():
        facts.append(f"dtype={values.dtype}")
    if not values.is_cpu:
        facts.append(f"device='{values.device}'")
    if x.grad_fn is not None:
        facts.append(f"grad_fn=<{type(x.grad_fn).__name__}>")
    elif x.requires_grad:
        facts.append("requires_grad=True")
    if len(ragged) > 1 and not torch_private.is_traced(values):
        layout.require_current(values)
    rows = "..." if torch_private.is_traced(values) or values.is_meta else _rows(values, layout)
    return f"{_PREFIX}{textwrap.indent(rows, ' ' * len(_PREFIX)).lstrip()}, {', '.join(facts)})"


def _rows(values: torch.Tensor, layout: Layout) -> str:
    if layout.is_nested:
        rows = AsRows("repr", layout, values.shape)
        values, layout = rows.forward(values), rows.layout
    else:
        values, layout = in_logical_order("repr", values, layout)
    count = layout.rows
    shown = range(count) if count <= 2 * _EDGE_ROWS else [*range(_EDGE_ROWS), *range(count - _EDGE_ROWS, count)]
    if layout.is_nested:
        texts = [_rows(*row) for row in jagged_rows(values, layout, shown)]
    else:
        texts = list(map(torch_private.tensor_contents, dense_rows(values, layout, shown)))
    if count > len(texts):
        texts.insert(_EDGE_ROWS, "...")
    return "[" + textwrap.indent(",\n".join(texts), " ").lstrip() + "]"
