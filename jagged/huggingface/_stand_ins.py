"""Shallow copies that differ from a module or a configuration in a few attributes.

A call runs on stand-ins that are made for it, so the user's model is never edited: it can run dense input at any time,
in any thread, and a checkpoint that recomputes later still meets what its forward pass did.
"""

from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


def stand_in(original: T, **changes: Any) -> T:
    copy = object.__new__(type(original))
    copy.__dict__.update(original.__dict__, **changes)
    return copy


def module_stand_in(module: nn.Module, children: dict[str, nn.Module], config: Any = None) -> nn.Module:
    """With these children in the place of its own. It shares the very tables of parameters, buffers and hooks."""
    changes = {} if config is None else {"config": config}
    copy = stand_in(module, _modules={**module._modules, **children}, _compiled_call_impl=None, **changes)
    vars(copy).pop("forward", None)  # which, like what `module.compile()` makes, is bound to the original
    return copy
