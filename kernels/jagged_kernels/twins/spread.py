"""Twin of `jagged_kernels.spread`."""

from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.twins.monoids import accumulator_for
from jagged_kernels.twins.reduce import at_tokens, extreme_at
from jagged_kernels.twins.tokens import sum_at, token_rows

# Functions of a token's `x` and `y`, and of its row's statistics `a` and `b`. The first four find their own.
MAPS: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x, y, a, b: (x - a).exp() * b,  # the maximum, and 1 / the sum of exponentials
    "log_softmax": lambda x, y, a, b: x - a - b,  # the maximum, and the log of that sum
    "softmax_bwd": lambda x, y, a, b: y * (x - a),  # x is the gradient and y the result; the sum of x * y
    "log_softmax_bwd": lambda x, y, a, b: x - y.exp() * a,  # likewise; the sum of x
    "logsumexp_bwd": lambda x, y, a, b: (x - a).exp().conj() * b,  # the result, and its gradient
    "extreme_bwd": lambda x, y, a, b: (x == a) * b,  # the extreme, and each tie's share of its gradient
    "deviation_bwd": lambda x, y, a, b: (x - a) * b,  # the center, and twice the gradient
}


def spread_fwd(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    op: str,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> torch.Tensor:
    rows = offsets.size(0) - 1
    if not rows:
        return x.new_empty(x.shape, dtype=dtype)
    row, wide = token_rows(offsets, x.size(0), memo), accumulator_for(x.dtype, dtype)
    x, y = x.to(wide), None if y is None else y.to(wide)
    if op in ("softmax", "log_softmax"):
        shifted = x - at_tokens(extreme_at(row, x, rows, False), row)
        powers = shifted.exp()
        sums = sum_at(row, powers, rows)
        out = powers.div_(at_tokens(sums, row)) if op == "softmax" else shifted.sub_(at_tokens(sums.log_(), row))
    elif statistics:
        out = MAPS[op](x, y, *[at_tokens(part, row) for part in statistics])
    else:
        out = MAPS[op](
            x, y, at_tokens(sum_at(row, x if y is None or op == "log_softmax_bwd" else x * y, rows), row), None
        )
    return out.to(dtype).contiguous()
