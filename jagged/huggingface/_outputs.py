"""Carry a model's output out of a compiled graph.

A compiled backward pass needs a gradient for each jagged result, but a step uses the loss and leaves the logits. So
they leave the graph as plain values, and are wrapped again outside.
"""

import dataclasses
from typing import Any

import torch

from jagged._layout import Layout
from jagged._tensor import JaggedTensor, borrow


@dataclasses.dataclass
class _Parts:
    values: torch.Tensor
    offsets: torch.Tensor
    max_len: int


def taken_apart(output: Any) -> tuple[type, dict[str, Any]]:
    """The class and the fields of a `ModelOutput`, with no JaggedTensor among them."""
    return type(output), {name: _parts_of(value) for name, value in output.items()}


@torch.compiler.disable(reason="jagged results are wrapped outside the graph")
def put_together(cls: type, fields: dict[str, Any]) -> Any:
    return cls(**{name: _whole(value) for name, value in fields.items()})


def _parts_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_parts_of(item) for item in value)
    return _Parts(value.values(), value.offsets(), value.size(1)) if isinstance(value, JaggedTensor) else value


def _whole(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_whole(item) for item in value)
    if isinstance(value, _Parts):
        return borrow(value.values, Layout(value.offsets, value.offsets.size(0) - 1, value.max_len))
    return value
