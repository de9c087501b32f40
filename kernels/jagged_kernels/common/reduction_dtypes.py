"""The ops of reductions and scans, as launchers and references both know them.

Op                       Results
"sum", "mean", "prod"
"max", "min"             NaN wins
"argmax", "argmin"       the extreme, and its position: the first in a reduction, the last in a scan
"max_ties", "min_ties"   the extreme, and how many values equal it
"logsumexp"
"exponentials"           the maximum m, and the sum of exp(x - m), which is NaN unless m is finite; reductions only
"moments"                the mean, and the sum of squared distances from it; reductions only
"affine"                 a linear recurrence; scans only
"credit"                 the gradient of a scan of "argmax" or "argmin"; scans only
"""

import math

import torch

MINIMA = ("min", "argmin", "min_ties")
HALVES = (torch.float16, torch.bfloat16)


def accumulator_for(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """At least float32, or int64."""
    if not (result.is_floating_point or result.is_complex):
        return torch.int64
    return torch.promote_types(torch.promote_types(source, result), torch.float32)


def result_dtypes(op: str, source: torch.dtype, result: torch.dtype) -> tuple[torch.dtype, ...]:
    if op in ("argmax", "argmin"):
        return result, torch.int64
    is_pair = op in ("max_ties", "min_ties", "exponentials", "moments")
    return (result, accumulator_for(source, result)) if is_pair else (result,)


def extreme_value(dtype: torch.dtype, highest: bool) -> float:
    """The identity of a minimum or of a maximum."""
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    if dtype is torch.bool:
        return highest
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
