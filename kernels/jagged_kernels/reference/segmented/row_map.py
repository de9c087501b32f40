"""Twin of `jagged_kernels.segmented.row_map`."""

from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.common.formulas import MAPS
from jagged_kernels.common.reduction_dtypes import accumulator_for
from jagged_kernels.reference.row_groups import Group, groups_of

_aten = torch.ops.aten
# The first four, as torch's kernels for one dense row.
_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x, out: torch.softmax(x, 0, out=out),
    "log_softmax": lambda x, out: torch.log_softmax(x, 0, out=out),
    "softmax_bwd": lambda x, y, out: _aten._softmax_backward_data.out(x, y, 0, x.dtype, grad_input=out),
    "log_softmax_bwd": lambda x, y, out: _aten._log_softmax_backward_data.out(x, y, 0, x.dtype, out=out),
}


def _spread(
    group: Group, x: torch.Tensor, y: torch.Tensor | None, statistics: list[torch.Tensor], op: str, out: torch.Tensor
) -> None:
    def row_sums(terms: torch.Tensor) -> torch.Tensor:
        return group.sum(terms).to(terms.dtype)

    scratch = out if out.dtype is x.dtype else None
    if op in ("softmax", "log_softmax"):
        shifted = torch.sub(x, group.repeat(group.extreme(x, False)), out=scratch)
        if op == "softmax":
            powers = shifted.exp_()
            result = powers.div_(group.repeat(row_sums(powers)))
        else:
            result = shifted.sub_(group.repeat(row_sums(shifted.exp()).log_()))
    elif op == "softmax_bwd" and y is not None:
        sums = row_sums(torch.mul(x, y, out=scratch))
        result = torch.sub(x, group.repeat(sums), out=scratch).mul_(y)
    elif op == "log_softmax_bwd":
        result = MAPS[op](x, y, group.repeat(row_sums(x)), None)
    else:
        result = MAPS[op](x, y, *[group.repeat(part[group.rows]) for part in statistics])
    out.copy_(result)  # free if that is the scratch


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
    out, wide = x.new_empty(x.shape, dtype=dtype), accumulator_for(x.dtype, dtype)
    operands = [x, out] if y is None else [x, y, out]
    may_fuse = op in _FUSED and all(operand.dtype is dtype for operand in operands)
    for group in groups_of(x, offsets, dtype, memo) if offsets.size(0) > 1 else ():
        part = group.tokens
        if may_fuse and (lengths := group.lengths_if_large(x)):
            for row in zip(*(operand[part].split_with_sizes(lengths) for operand in operands), strict=True):
                _FUSED[op](*row)
        else:
            _spread(group, x[part].to(wide), None if y is None else y[part].to(wide), statistics, op, out[part])
    return out
