"""Every launcher, wrapped so that a call whose kernel cannot run on its GPU warns and runs the PyTorch reference.

Starting over is safe, since a launcher that edits its operands does so in its only launch.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels import launchers, reference
from jagged_kernels.common.operands import Attention
from jagged_kernels.runtime.launch import CannotRun

_reported: set[str] = set()
# The attention kernels' backward pass reads statistics that the reference's forward pass does not write.
_attended_by_reference: set[tuple[Any, ...]] = set()


def report(reason: str) -> None:
    """Warn once, whatever the filters say: the same call comes again at every step."""
    if reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"jagged is using its slower PyTorch path: {reason}", RuntimeWarning, stacklevel=2)


def _or_else(launcher: Callable[..., Any], backup: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        try:
            return launcher(*arguments)
        except CannotRun as error:
            report(str(error))
        return backup(*arguments)

    return run


def _heads_of(call: Attention) -> tuple[Any, ...]:
    return call.q.device, call.q.dtype, call.q.size(2), call.v.size(2)


def _reference_attention_fwd(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    _attended_by_reference.add(_heads_of(call))
    return reference.attention_fwd(call)


def _after_attention(name: str) -> Callable[..., Any]:
    """The reference's backward pass computes its own statistics on a GPU, so it can follow either forward pass."""
    backup = getattr(reference, name)
    either = _or_else(getattr(launchers, name), backup)

    def run(call: Attention, *saved: torch.Tensor) -> Any:
        return (backup if _attended_by_reference and _heads_of(call) in _attended_by_reference else either)(
            call, *saved
        )

    return run


globals().update({name: _or_else(getattr(launchers, name), getattr(reference, name)) for name in reference.__all__})
attention_fwd = _or_else(launchers.attention_fwd, _reference_attention_fwd)
globals().update(
    {name: _after_attention(name) for name in ("attention_bwd", "attention_joined_bwd", "attention_state_bwd")}
)
