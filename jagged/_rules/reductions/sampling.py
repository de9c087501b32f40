"""`multinomial` along the ragged axis: each row is a distribution over its own positions."""

from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._rules.generic.lengths import require_lengths
from jagged._rules.registry import FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor
from jagged_kernels.common.precision import widest_float


@implements("multinomial", route=FUNCTION)
def multinomial(
    func: Any, x: JaggedTensor, num_samples: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """The result is dense. Reads the device, to name a row that is no distribution."""
    if x.dim() != 2 or not x.is_floating_point() or num_samples < 1:
        raise ValueError(
            f"multinomial: needs floating point weights [B, j] and at least 1 sample, not {x.dtype} {list(x.shape)} "
            f"and {num_samples}; to draw for each value, flatten the rows first, as with x.view(-1, C)"
        )
    if x._layout.axes != STANDARD_AXES:
        raise unsupported(func, "when the last axis, along which it draws, is the batch axis", advice.MOVE_BATCH)
    least = 1 if replacement else num_samples
    require_lengths("multinomial", x, least, f"drawing {least} of its values")
    with torch_private.torch_function_on():
        weights = x.detach().to(widest_float(x.device))
        _require_distributions(weights)
        draw = _with_replacement if replacement and num_samples > 1 else _without_replacement
        return mark_batch(draw(weights, num_samples, generator), x._layout.rows, 0, x._layout.starts)


def _require_distributions(weights: torch.Tensor) -> None:
    least, most = weights.aminmax(dim=1)
    is_valid = (least >= 0) & (most > 0) & most.isfinite()
    need = "need to be finite and not negative, with one above 0"
    if not offsets_cache.is_readable(is_valid):
        torch_private.assert_on_device(is_valid.all(), f"multinomial: the weights of each row {need}")
    elif not is_valid.all():
        row = int((~is_valid).nonzero()[0])
        raise ValueError(
            f"multinomial: the weights of row {row} {need}, but they run from {float(least[row])} to {float(most[row])}"
        )


def _without_replacement(weights: torch.Tensor, count: int, generator: torch.Generator | None) -> torch.Tensor:
    """The first of exponential clocks to ring, whose rates are the weights."""
    times = torch.empty_like(weights).exponential_(generator=generator).clamp(min=torch.finfo(weights.dtype).tiny)
    scores = weights.log() - times.log()
    return scores.argmax(1, keepdim=True) if count == 1 else scores.topk(count, 1).indices


def _with_replacement(weights: torch.Tensor, count: int, generator: torch.Generator | None) -> torch.Tensor:
    # A parallel sum rounds each prefix in its own way, which could give a weight of 0 a step of its own.
    steps = (weights / weights.amax(1, keepdim=True)).cumsum(1).masked_fill(weights == 0, 0).cummax(1).values
    top = steps.amax(1, keepdim=True)
    uniforms = top.new_empty((top.size(0), count)).uniform_(generator=generator)
    return torch.searchsorted(steps, (1 - uniforms) * top)
