"""The names that a program's lines use."""

import math

import torch

import jagged
from jagged.testing import assert_close
from tests.oracle import DEVICE

__all__ = ["Doubled", "Squared", "assert_close", "bend", "jagged", "numbers", "torch", "weigh"]


def numbers(seed, *shape, strided=False):
    """Distinct values in float64. With `strided` they lie backwards by axis, and with gaps."""
    values = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=DEVICE).add(seed / 7).sin().view(shape)
    if not strided:
        return values.clone()
    strides = [2 * math.prod(shape[:axis]) or 2 for axis in range(len(shape))]
    return values.new_empty_strided(shape, strides).copy_(values)


def weigh(x, seed):
    """A loss that gives each element of `x` another gradient."""
    return (x * numbers(seed, *map(int, x.shape))).sum()


def bend(grad):
    """A hook that is not linear, so it must get the whole gradient, and once."""
    return None if grad is None else grad.asinh()


class Doubled(torch.autograd.Function):
    """Its gradient goes to the wrapper's own node, never by the shortcut."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Squared(torch.autograd.Function):
    """It saves the wrapper, so only the wrapper's own version can tell it of an edit."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]
