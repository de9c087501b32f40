"""The repr of a JaggedTensor."""

import textwrap

import torch

from jagged import _offsets, _torch
from jagged._layout import STANDARD_AXES
from jagged._wrapper import Wrapper

_EDGE_ROWS = 3
_PREFIX = "JaggedTensor("


def describe(x: Wrapper) -> str:
    values, layout = x._values, x._layout
    facts = [f"shape={tuple(x.shape)}"]
    if layout.axes != STANDARD_AXES:
        facts.append(f"batch_dim={layout.axes[0]}, ragged_dim={layout.axes[1]}")
    if values.dtype != torch.get_default_dtype():
        facts.append(f"dtype={values.dtype}")
    if not values.is_cpu:
        facts.append(f"device='{values.device}'")
    if x.grad_fn is not None:
        facts.append(f"grad_fn=<{type(x.grad_fn).__name__}>")
    elif x.requires_grad:
        facts.append("requires_grad=True")
    has_data = not (_torch.is_traced(values) or values.is_meta)
    return f"{_PREFIX}{_rows(x) if has_data else '...'}, {', '.join(facts)})"


def _rows(x: Wrapper) -> str:
    count, host = x._layout.rows, _offsets.host_copy(x._layout.offsets)
    shown = range(count) if count <= 2 * _EDGE_ROWS else [*range(_EDGE_ROWS), *range(count - _EDGE_ROWS, count)]
    texts = [_torch.tensor_contents(x._values[slice(*host[row : row + 2].tolist())]) for row in shown]
    if count > len(texts):
        texts.insert(_EDGE_ROWS, "...")
    return "[" + textwrap.indent(",\n".join(texts), " " * (len(_PREFIX) + 1)).lstrip() + "]"
