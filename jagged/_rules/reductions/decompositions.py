"""Operators that are spelled in others along the ragged axis, since torch's own spelling counts with the bound.

Each function mirrors torch's signature.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._rules.generic.dims import one_operand, several_operands
from jagged._rules.generic.dtypes import autocast, widened
from jagged._rules.generic.lengths import ALL, require_lengths
from jagged._rules.lowering.broadcasting import common_layout
from jagged._rules.reductions.reduce import reduce
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, SOUND, implements
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.signatures import dim_parameter


def _positions(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1


def _normalize(input: torch.Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> torch.Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def _cosine_similarity(x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    x1, x2 = (widened("cosine_similarity", x) for x in (x1, x2))
    first, second = (_normalize(x.to(torch.result_type(x1, x2)), 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _vecdot(x: torch.Tensor, y: torch.Tensor, *, dim: int = -1) -> torch.Tensor:
    x, y = autocast(x, y)
    products = x.conj() * y
    return products.sum(dim, dtype=products.dtype)


def _gumbel_softmax(logits: torch.Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1) -> Any:
    soft = F.softmax((logits - torch.empty_like(logits).exponential_().log()) / tau, dim)
    if not hard:
        return soft
    return (_positions(soft, dim) == soft.argmax(dim, keepdim=True)).to(soft.dtype) - soft.detach() + soft


def _mode(input: Any, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the most frequent values, at its last position."""
    require_lengths("mode", input, 1, "position 0")
    ordered, order = input.detach().sort(dim)
    position = _positions(order, dim)
    run_start = (position * (ordered != ordered.roll(1, dim))).cummax(dim).values
    index = order.gather(dim, (position - run_start).argmax(dim, keepdim=True))
    values = input.gather(dim, index)
    return torch.return_types.mode((values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim)))


def _frobenius_norm(input: torch.Tensor, dim: Any, keepdim: bool = False) -> torch.Tensor:
    return torch.linalg.vector_norm(input, 2, dim, keepdim)


def _spelled_out(along_rows: Callable[..., Any], along_features: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    _, layout, rank = common_layout(func, [*args, *kwargs.values()])
    if set(layout.ragged_dims).isdisjoint(dim_parameter(func).read(func, args, kwargs, rank) or ()):
        return along_features(func, *args, **kwargs)
    with torch_private.torch_function_on():
        return along_rows(*args, **kwargs)


for _name, _along_rows, _along_features, _how in [
    ("normalize", _normalize, one_operand, {"takes": RAGGED_AXES}),
    ("cosine_similarity", _cosine_similarity, several_operands, {"takes": RAGGED_AXES, "broadcasts": True}),
    ("linalg_vecdot", _vecdot, several_operands, {"takes": RAGGED_AXES, "broadcasts": True}),
    ("gumbel_softmax", _gumbel_softmax, one_operand, {}),
    ("mode", _mode, reduce, {}),
    ("frobenius_norm", _frobenius_norm, reduce, {}),
]:
    implements(_name, derivative=SOUND, **_how)(functools.partial(_spelled_out, _along_rows, _along_features))  # type: ignore[arg-type]


@implements("trapezoid", "trapz", "cumulative_trapezoid", route=FUNCTION, takes=ANY)
def trapezoid(func: Any, y: torch.Tensor, x: torch.Tensor | None = None, *, dx: Any = 1, dim: int = -1) -> Any:
    if y.dtype is torch.bool or (x is not None and x.dtype is torch.bool):
        raise ValueError(f"{name_of(func)}: an operand is bool; convert it with .float()")
    axis = dim % y.dim()
    with torch_private.torch_function_on():
        if x is not None:
            y, x = torch.broadcast_tensors(y, x.view(-1, *[1] * (y.dim() - axis - 1)) if x.dim() == 1 else x)
            dx = x.diff(dim=axis)
        areas = (y[(*[ALL] * axis, slice(-1))] + y[(*[ALL] * axis, slice(1, None))]) * dx
        return (areas.cumsum(axis) if name_of(func) == "cumulative_trapezoid" else areas.sum(axis)) / 2


@implements("linalg_matrix_norm", route=FUNCTION, takes=ANY)
def matrix_norm(func: Any, x: Any, ord: Any = "fro", dim: Sequence[int] = (-2, -1), *args: Any, **kwargs: Any) -> Any:
    if len(dim) != 2:
        raise ValueError(f"linalg_matrix_norm: dim must name two axes, but it is {dim}")
    with torch_private.torch_function_on():
        return torch.linalg.norm(x, ord, dim, *args, **kwargs)


@implements("hstack", "column_stack", "vstack", "row_stack", "dstack", route=FUNCTION, takes=ANY)
def stack_along(func: Any, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    dim = {"hstack": 1, "column_stack": 1, "dstack": 2}.get(name_of(func), 0)
    if any(tensor.dim() < 2 for tensor in tensors):
        raise unsupported(func, "and a tensor with fewer than two axes")
    with torch_private.torch_function_on():
        return torch.cat([tensor.unsqueeze(2) if tensor.dim() == dim else tensor for tensor in tensors], dim)
