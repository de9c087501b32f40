"""Let one operator's values reach the next with their own history, past the wrapper's.

Each crossing between a wrapper and its values is an autograd node that runs in Python, and in a small model these
take longer than all else. So a result keeps the values that it was wrapped around, and the next rule reads those:
the backward pass then consists of torch's own nodes.

The wrapper's node leads to the same values, so their gradient is always the whole of the wrapper's. Whoever asks for
a wrapper's gradient, through a hook or as an input, must therefore look there: see `_rules/gradients.py`.
"""

import torch

from jagged import _torch


class Shortcut:
    __slots__ = ("is_taken", "node", "values", "version")

    def __init__(self, x: torch.Tensor, values: torch.Tensor) -> None:
        """`x` has just got its history from `values`, which stand for no other wrapper."""
        self.values, self.node, self.version = values, x.grad_fn, _torch.version_of(values)
        self.is_taken = False

    def take(self, x: torch.Tensor) -> torch.Tensor | None:
        """The values, unless an edit or a custom Function has given `x` another history."""
        if x.grad_fn is not self.node or _torch.version_of(self.values) != self.version:
            return None
        self.is_taken = True
        return self.values
