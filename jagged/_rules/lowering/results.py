"""What both steps of lowering share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._tensor import copied_views
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.views import aliases_of, read_only

Dims = Sequence[int] | None
Run = Callable[[Sequence[torch.Tensor], Dims], Any]


def each_result(result: Any, change: Callable[[Any], torch.Tensor]) -> Any:
    """Change what an operator returned: a tensor, a tuple of any kind, or something else, which stays."""
    if isinstance(result, (list, tuple)):
        return type(result)([each_result(part, change) for part in result])
    return change(result) if isinstance(result, torch.Tensor) else result


def dropped_dims(dims: Dims, rank: int, result: torch.Tensor) -> list[int]:
    """Which axes a result of a lower rank has lost: the last of those that were acted on."""
    return sorted(dims or range(rank))[result.dim() - rank :] if result.dim() < rank else []


def standing_for_view(base: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """A result that would be a view of a dense `base`, such that no edit of either is lost."""
    if result is base:
        return result
    if not isinstance(result, JaggedTensor):
        if torch_private.share_storage(result, JaggedTensor._plain(base)):
            return result
        return copied_views.watch(base, result.clone())
    if isinstance(base, JaggedTensor) and torch_private.share_storage(result._values, base._values):
        return aliases_of(base, [unwrap(result).view_as(result._values)], result._layout)[0]
    return read_only(result, base, "it is a copy that stands for a view")
