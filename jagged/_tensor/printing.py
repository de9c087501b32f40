"""The repr of a JaggedTensor."""

import textwrap
from typing import cast

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.pairs_layout import PairLayout
from jagged._tensor.wrapper import Wrapper

_EDGE_ROWS = 3
_PREFIX = "JaggedTensor("


def describe(x: Wrapper) -> str:
    values, layout = x._values, cast(Layout | PairLayout, x._layout)
    facts = [f"shape={tuple(x.shape)}"]
    if isinstance(layout, PairLayout):
        facts += [f"batch_dim={layout.axes[0]}"] * (layout.axes[0] != 0)
        facts.append(f"ragged_dims={tuple(sorted(layout.axes[1:]))}")
    elif layout.axes != STANDARD_AXES:
        facts.append(f"batch_dim={layout.axes[0]}, ragged_dim={layout.axes[1]}")
    if values.dtype != torch.get_default_dtype():
        facts.append(f"dtype={values.dtype}")
    if not values.is_cpu:
        facts.append(f"device='{values.device}'")
    if x.grad_fn is not None:
        facts.append(f"grad_fn=<{type(x.grad_fn).__name__}>")
    elif x.requires_grad:
        facts.append("requires_grad=True")
    has_data = not (torch_private.is_traced(values) or values.is_meta)
    return f"{_PREFIX}{_rows(values, layout) if has_data else '...'}, {', '.join(facts)})"


def _row(values: torch.Tensor, layout: Layout | PairLayout, row: int) -> torch.Tensor:
    """With its ragged axes first."""

    def span(offsets: torch.Tensor) -> list[int]:
        return offsets_cache.host_copy(offsets)[row : row + 2].tolist()

    if isinstance(layout, Layout):
        return values[slice(*span(layout.offsets))]
    sizes = [stop - start for start, stop in (span(layout.lines.offsets), span(layout.columns.offsets))]
    matrix = values[slice(*span(layout.pair_offsets))].unflatten(0, sizes)
    return matrix.transpose(0, 1) if layout.is_transposed else matrix


def _rows(values: torch.Tensor, layout: Layout | PairLayout) -> str:
    count = layout.rows
    shown = range(count) if count <= 2 * _EDGE_ROWS else [*range(_EDGE_ROWS), *range(count - _EDGE_ROWS, count)]
    texts = [torch_private.tensor_contents(_row(values, layout, row)) for row in shown]
    if count > len(texts):
        texts.insert(_EDGE_ROWS, "...")
    return "[" + textwrap.indent(",\n".join(texts), " " * (len(_PREFIX) + 1)).lstrip() + "]"
