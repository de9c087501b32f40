"""Let one operator's values reach the next with their own history, past the wrapper's.

Each crossing between a wrapper and its values is an autograd node that runs in Python, and in a small model these
take longer than all else. So a result keeps the values that it was wrapped around, and the next rule reads those:
the backward pass then consists of torch's own nodes.

The wrapper's node leads to the same values, so their gradient is always the whole of the wrapper's. Whoever asks for
a wrapper's gradient, through a hook or as an input, must therefore look there: see `_rules/autograd/hooks.py`.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from jagged._base import autograd_thread
from jagged._base.torch_private import version_of


class Shortcut:
    is_taken = False
    retainer: RemovableHandle | None = None  # the hook of a `retain_grad` that came after it was taken
    node: Any  # the wrapper's, when it got its history from the values
    values: torch.Tensor
    version: int  # the values', at that time


def offer(x: Any, values: torch.Tensor) -> None:
    """`x` has just got its history from `values`, which stand for no other wrapper."""
    if type(values) is Tensor:  # a compiler drops the crossings itself
        autograd_thread.is_wanted = True
        x._shortcut = shortcut = Shortcut()
        shortcut.node, shortcut.values, shortcut.version = x.grad_fn, values, version_of(values)


def take(x: Any) -> torch.Tensor | None:
    """The values with the history of `x`, unless an edit or a custom Function has given it another since."""
    if is_dynamo_compiling() or (shortcut := x._shortcut) is None or not is_grad_enabled():
        return None
    values = shortcut.values
    if x.grad_fn is not shortcut.node or version_of(values) != shortcut.version:
        return None
    shortcut.is_taken = True
    return values
