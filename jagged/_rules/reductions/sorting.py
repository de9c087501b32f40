"""sort and topk along the ragged axis. Both are stable, and cost two sorts of all the values, whatever the lengths."""

import math
from typing import Any

import torch

from jagged._rules.generic.dims import axis_name, one_operand
from jagged._rules.generic.lengths import for_each_token, require_lengths
from jagged._rules.registry import FUNCTION, SOUND, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap
from jagged_kernels.common.tokens import per_token


def sorted_tokens(x: JaggedTensor, descending: bool) -> torch.Tensor:
    """For each feature, the tokens `[total, *F]` in the order that sorts every row."""
    by_value = unwrap(x).argsort(dim=0, descending=descending, stable=True)
    return by_value.gather(0, x.inverse_offsets()[by_value].argsort(dim=0, stable=True))


def _values_at(x: JaggedTensor, tokens: torch.Tensor) -> torch.Tensor:
    """Each feature at its own token. `gather` would save the values, and so forbid an edit that torch's sort allows."""
    values = unwrap(x)
    width = math.prod(values.shape[1:])
    elements = torch.arange(width, device=x.device).view(values.shape[1:]).add(tokens, alpha=width)
    return values.flatten().index_select(0, elements.flatten()).view(tokens.shape)


def _require_ragged(func: Any, x: JaggedTensor, dim: int) -> None:
    if dim % x.dim() != x._layout.axes[1]:
        raise unsupported(func, axis_name(x._layout, [dim % x.dim()]))


@implements("sort argsort", derivative=SOUND, on_features=one_operand)
def sort(func: Any, x: JaggedTensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    _require_ragged(func, x, dim)
    tokens, offsets = sorted_tokens(x, descending), x._offsets
    starts = per_token(for_each_token(offsets, offsets, tokens.size(0)), tokens)
    positions = wrap(tokens - starts, x._layout)
    if name_of(func) == "argsort":
        return positions
    return torch.return_types.sort((wrap(_values_at(x, tokens), x._layout), positions))


@implements("msort", route=FUNCTION)
def msort(func: Any, x: JaggedTensor) -> torch.Tensor:
    if 0 in x._layout.axes:
        _require_ragged(func, x, 0)
        return wrap(_values_at(x, sorted_tokens(x, descending=False)), x._layout)
    return one_operand(torch.sort, x, 0).values


def topk(func: Any, x: JaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Every row gives `k` values, so the results are dense."""
    _require_ragged(func, x, dim)
    if k < 0:
        raise ValueError(f"topk: k must not be negative, but it is {k}")
    try:
        require_lengths("topk", x, k, f"k = {k}")
    except IndexError as error:
        raise IndexError(
            f"{error}. For up to k values of each row, sort and slice, as in x.sort(1, descending=True).values[:, :k]"
        ) from None
    layout, starts = x._layout, x._offsets[:-1]
    tokens = sorted_tokens(x, largest)[starts[:, None] + torch.arange(k, device=x.device)]
    positions = tokens - per_token(starts, tokens)
    values, positions = (layout.restore(result).contiguous() for result in (_values_at(x, tokens), positions))
    return torch.return_types.topk((values, positions))
