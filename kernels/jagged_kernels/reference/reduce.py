"""References for the reductions in `jagged_kernels.segmented`, their gradients, softmax and selection by rank."""

from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.common.formulas import ROW_MAPS
from jagged_kernels.common.reduction_dtypes import MINIMA, accumulator_for, result_dtypes
from jagged_kernels.common.tokens import per_token, token_inverse, token_rows
from jagged_kernels.reference.padding import from_dense_fwd
from jagged_kernels.reference.row_groups import Group, bag_sums, groups_of, is_narrow, max_float32_terms, worth_planning
from jagged_kernels.reference.scan import scan_fwd

NO_TOKEN = torch.iinfo(torch.int64).max  # also the minimum of an empty row


def reduce_group(
    group: Group, values: torch.Tensor, center: torch.Tensor | None, op: str, term: str | None, wide: torch.dtype
) -> list[torch.Tensor]:
    """In the place of a position, the token's number in the batch."""
    if op in ("sum", "mean"):
        is_widened_later = term is None and values.is_floating_point() and wide is torch.float32
        terms = values if is_widened_later else values.to(wide)
        if term is not None:
            terms = (terms if center is None else terms - group.repeat(center[group.rows])).square()
        return [group.sum(terms).to(wide)]
    if op == "logsumexp":
        terms = values.to(wide)
        top = group.extreme(terms.real if terms.is_complex() else terms, False).nan_to_num_(0, 0, 0)
        return [group.sum((terms - group.repeat(top)).exp_()).to(wide).log_().add_(top)]
    extreme = group.extreme(values, op in MINIMA)
    if op in ("max", "min"):
        return [extreme]
    if op == "exponentials":
        top = extreme.to(wide)
        return [top, group.sum((values.to(wide) - group.repeat(top)).exp_()).to(wide) + (top - top)]
    is_extreme = values == group.repeat(extreme)
    if op.endswith("ties"):
        return [extreme, group.sum(is_extreme.to(wide))]
    token = per_token(torch.arange(group.tokens.start, group.tokens.stop, device=values.device), values)
    return [extreme, group.extreme(torch.where(is_extreme | (values != values), token, NO_TOKEN), True)]


def _joined(parts: tuple[torch.Tensor, ...], rows: int) -> torch.Tensor:
    """With `out`, since a CPU's autocast refuses to join tensors of the other half precision."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, out=parts[0].new_empty(rows, *parts[0].shape[1:]))


def reduce_fwd(
    values: torch.Tensor,
    center: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    term: str | None,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> list[torch.Tensor]:
    rows, total, dtypes = offsets.size(0) - 1, values.size(0), result_dtypes(op, values.dtype, dtype)
    if not rows:
        return [values.new_empty((0, *values.shape[1:]), dtype=kind) for kind in dtypes]
    wide = accumulator_for(values.dtype, dtype)
    if op == "moments":
        (mean,) = reduce_fwd(values, None, offsets, "mean", None, wide, max_len, memo)
        return [mean.to(dtype), *reduce_fwd(values, mean, offsets, "sum", "deviation", wide, max_len, memo)]
    if op == "prod":
        (running,) = scan_fwd(values, None, offsets, op, False, wide, max_len, memo)
        last = torch.where(offsets.diff() > 0, offsets[1:] - 1, total).clamp_(0, total)
        return [torch.cat([running, running.new_ones(1, *running.shape[1:])]).index_select(0, last).to(dtype)]
    is_half_sum = op == "sum" and term is None and dtype is values.dtype is torch.float16
    if is_half_sum and worth_planning(values, offsets) and offsets.diff().max() <= max_float32_terms(dtype):
        return [bag_sums(values, offsets[:-1]).detach()]
    sums_as_is = op in ("sum", "mean") and term is None and values.dtype is torch.float32 and not is_narrow(values)
    groups = groups_of(values, offsets, dtype, memo, in_cache=not (sums_as_is or op in ("max", "min")))
    found = [reduce_group(group, values[group.tokens], center, op, term, wide) for group in groups]
    results = [_joined(parts, rows) for parts in zip(*found, strict=True)]
    if op == "mean":
        results[0].div_(per_token(offsets.diff(), values))
    elif op.startswith("arg"):
        results[1] = torch.where(results[1] == NO_TOKEN, -1, results[1] - per_token(offsets[:-1], values))
    return [result.to(kind).contiguous().detach() for result, kind in zip(results, dtypes, strict=True)]


_aten = torch.ops.aten
# The first four, as torch's kernels for one dense row.
_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x, out: torch.softmax(x, 0, out=out),
    "log_softmax": lambda x, out: torch.log_softmax(x, 0, out=out),
    "softmax_bwd": lambda x, y, out: _aten._softmax_backward_data.out(x, y, 0, x.dtype, grad_input=out),
    "log_softmax_bwd": lambda x, y, out: _aten._log_softmax_backward_data.out(x, y, 0, x.dtype, out=out),
}


def map_group(
    group: Group,
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    op: str,
    scratch: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result may be `scratch`, which is like `x`."""

    def row_sums(terms: torch.Tensor) -> torch.Tensor:
        return group.sum(terms).to(terms.dtype)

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
        result = ROW_MAPS[op](x, y, group.repeat(row_sums(x)), None)
    else:
        result = ROW_MAPS[op](x, y, *[group.repeat(part[group.rows]) for part in statistics])
    return result


def row_map_fwd(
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
            target, second = out[part], None if y is None else y[part].to(wide)
            result = map_group(group, x[part].to(wide), second, statistics, op, target if dtype is wide else None)
            target.copy_(result)  # free if that is the scratch
    return out


def reduce_bwd(
    grad: torch.Tensor,
    extremes: list[torch.Tensor],
    offsets: torch.Tensor,
    total: int,
    dtype: torch.dtype,
    max_len: int,
    memo: Any,
) -> torch.Tensor:
    if extremes:
        values, extreme, ties = extremes
        return row_map_fwd(values, None, [extreme, grad / ties], offsets, "extreme_bwd", dtype, max_len, memo)
    lengths = offsets.diff().to(torch.promote_types(grad.dtype, torch.float32))  # half precision cannot count
    shares = torch.div(grad, per_token(lengths, grad), out=grad.new_empty(grad.shape, dtype=dtype))
    return from_dense_fwd(shares.unsqueeze(1), offsets, token_inverse(offsets, total, memo), "row")


def select_fwd(keys: torch.Tensor, ranks: torch.Tensor, offsets: torch.Tensor, max_len: int, memo: Any) -> torch.Tensor:
    total = keys.size(0)
    if not total:
        return keys.new_zeros(ranks.shape)
    keys, order = keys.sort(dim=0)
    by_row = token_rows(offsets, total, memo)[order].argsort(dim=0, stable=True)
    place = (per_token(offsets[:-1], ranks) + ranks).clamp_(0, total - 1)
    return keys.gather(0, by_row.gather(0, place)).contiguous()


def softmax_lines_fwd(x: torch.Tensor, y: torch.Tensor | None, offsets: torch.Tensor, *options: Any) -> torch.Tensor:
    return row_map_fwd(x.T, None if y is None else y.T, [], offsets, *options).T.contiguous()
