"""The list of steps, and what they share."""

import math

from tests.tensor.programs.program import Skipped

STEPS = []
MAX_RANK, MAX_SIZE = 5, 2000


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def require(condition):
    if not condition:
        raise Skipped


def can_grow(x):
    return x.is_jagged and x.rank < MAX_RANK and math.prod(x.shape) < MAX_SIZE


def has_features(x):
    return x.is_jagged and bool(x.features)


def spelled(p, axis, rank):
    return axis - rank if p.chance(0.3) else axis


def shifted(axes, place, count=1):
    return [axis + count * (axis >= place) for axis in axes]
