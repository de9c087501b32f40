"""`cdist`: the distance from each point of a row to each point of that row in the other operand."""

from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._base.checks import require_tensor
from jagged._rules.generic.dtypes import autocast_off, widened
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor

_IF_NECESSARY, _ALWAYS, _NEVER = _MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
_MOST_DIRECT = 25  # with more points, torch takes Euclidean distances from a matrix product


@implements("cdist", route=FUNCTION, takes=ANY)
def cdist(func: Any, x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: Any = None) -> torch.Tensor:
    """ATen numbers the modes."""
    x1, x2 = (widened("cdist", require_tensor(x, "cdist: each operand", 2)) for x in (x1, x2))
    mode = compute_mode if isinstance(compute_mode, str) else dict(enumerate(_MODES)).get(compute_mode or 0)
    if mode not in _MODES or not p >= 0:
        raise ValueError(f"cdist: needs p >= 0 and a compute_mode among {_MODES}, not {p} and {compute_mode!r}")
    jagged = [x for x in (x1, x2) if isinstance(x, JaggedTensor)]
    if any(max(x._layout.batch_dims) >= x.dim() - 2 for x in jagged):
        raise unsupported(func, "when its last two axes include the batch axis", advice.KEEP_BATCH_APART)
    has_ragged_coordinates = any(x.dim() - 1 in x._layout.ragged_dims for x in jagged)
    if x1.dtype is not x2.dtype or not x1.is_floating_point():
        raise ValueError(f"cdist: the operands need one floating point dtype, but are {x1.dtype} and {x2.dtype}")
    if x1.size(-1) != x2.size(-1) and not has_ragged_coordinates:
        raise ValueError(f"cdist: the points of {list(x1.shape)} and {list(x2.shape)} differ in their last size")
    sizes = x1.size(-2), x2.size(-2)
    # A comparison of a symbolic size would tie a compiled graph to it.
    is_large = any(isinstance(size, torch.SymInt) or size > _MOST_DIRECT for size in sizes)
    with torch_private.torch_function_on(), autocast_off(x1.device):
        if p == 2 and not has_ragged_coordinates and (mode == _ALWAYS or (mode == _IF_NECESSARY and is_large)):
            return _by_product(x1, x2)
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)  # type: ignore[no-any-return]


def _by_product(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    """`|a|^2 - 2ab + |b|^2` as one product, which holds no difference for each coordinate."""
    first, second = (x.square().sum(-1, keepdim=True) for x in (x1, x2))
    left = torch.cat([-2 * x1, first, torch.ones_like(first)], -1)
    squares = left @ torch.cat([x2, torch.ones_like(second), second], -1).mT
    if not squares.requires_grad:
        return squares.clamp(min=0).sqrt()
    is_zero = squares <= 0  # where torch takes the slope for 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
