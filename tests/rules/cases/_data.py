"""Values that random draws never give. Each function leaves the gradient of the ordinary values in place."""

import math


def tied(x):
    """Whole numbers, so that a row holds its extremes several times."""
    return x - x.detach() + x.detach().round()


def with_zeros(x):
    return x - x.detach() * (x.abs() < 0.4)


def with_nans(x):
    return x.masked_fill(x > 0.8, math.nan)


def masked(x):
    """Scores of which some are -inf."""
    return x.masked_fill(x < -0.8, -math.inf)
