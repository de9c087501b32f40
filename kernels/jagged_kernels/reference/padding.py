"""References for the kernels that move values to and from padded tensors, in `jagged_kernels.padding`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged_kernels.common.formulas import differentiate
from jagged_kernels.common.reduction_dtypes import HALVES
from jagged_kernels.common.tokens import (
    add_at,
    as_bits,
    can_use_run_tokens,
    index_dtype,
    inverse_offsets_fwd,
    known_all,
    locate_tokens,
    per_token,
    put,
    run_tokens,
    sum_at,
    take,
    token_inverse,
    widest,
    width_of,
)
from jagged_kernels.reference.row_groups import chunks, groups_of, max_float32_terms

_WIDE_TOKEN = 192  # bytes: from here, an index of the padding costs less than filling the tokens' places too


def _padded_buffer(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex, all_fit: bool
) -> torch.Tensor:
    """`[B * columns + 1, *F]` with at least its padding filled. The spare entry is for tokens that have no column."""
    entries, size = (offsets.size(0) - 1) * columns, width_of(values) * values.itemsize
    padding = entries - values.size(0)
    is_wide = size >= _WIDE_TOKEN and size % 8 == 0 and padding < 4 * values.size(0)
    if not (all_fit and is_wide and can_use_run_tokens(offsets, values.size(0))):
        return values.new_full((entries + 1, *values.shape[1:]), fill)
    out = values.new_empty(entries + 1, *values.shape[1:])
    row_starts = torch.arange(0, entries + 1, columns, device="cpu")
    starts = row_starts[:-1] if placement == "left" else row_starts[:-1] + offsets.diff()
    put(out, run_tokens(starts, row_starts - offsets, padding), values.new_full(out[:1].shape, fill))
    return out


def to_dense_fwd(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex
) -> torch.Tensor:
    rows, features = offsets.size(0) - 1, values.shape[1:]
    if not (rows and columns):
        return values.new_empty(rows, columns, *features)
    index, missing = locate_tokens(offsets, None, values.size(0), columns, placement)
    out = _padded_buffer(values, offsets, columns, placement, fill, missing is None)
    put(out, index if missing is None else index.masked_fill_(missing, rows * columns), values)
    return out.resize_(rows, columns, *features)


OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "rsub": lambda x, d, **out: torch.sub(d, x, **out),
    "mul": torch.mul,
    "div": torch.div,
    "rdiv": lambda x, d, **out: torch.div(d, x, **out),
}


class Entries:
    """The entry of `dense [B, S, *F]` that each token meets."""

    def __init__(self, offsets: torch.Tensor, inverse: torch.Tensor, columns: int, placement: str) -> None:
        self.has_none, self._step = offsets.size(0) == 1 or not columns, int(placement != "row")
        self.index, self.missing = (
            (inverse, None) if self.has_none else locate_tokens(offsets, inverse, inverse.size(0), columns, placement)
        )

    def copy(self, dense: torch.Tensor, tokens: slice, out: torch.Tensor | None = None) -> torch.Tensor:
        """These tokens' entries, or 0 where they have none. It may write them to `out`."""
        index = self.index[tokens]
        if self.has_none or not dense.numel():
            return dense.new_zeros((index.size(0), *dense.shape[2:]))
        if _flattens(dense):
            out = take(dense.flatten(0, 1), index, out)
        else:
            row = index // dense.size(1)
            out = as_bits(dense)[row, index.sub(row, alpha=dense.size(1))].contiguous().view(dense.dtype)
        if self.missing is not None:
            as_bits(out).masked_fill_(per_token(self.missing[tokens], out), 0)
        return out

    def read(self, dense: torch.Tensor, tokens: slice, scratch: torch.Tensor | None) -> torch.Tensor:
        """The same for arithmetic: within one row, a view that broadcasts. It may overwrite `scratch`."""
        if self.missing is None and not self.has_none and _flattens(dense):
            first, last = int(self.index[tokens.start]), int(self.index[tokens.stop - 1])
            if last - first == (tokens.stop - tokens.start - 1) * self._step:
                return dense.flatten(0, 1)[first : last + 1]
        fits = scratch is not None and (scratch.dtype, scratch.shape[1:]) == (dense.dtype, dense.shape[2:])
        return self.copy(dense, tokens, scratch if fits else None)


def _flattens(dense: torch.Tensor) -> bool:
    return 1 in dense.shape[:2] or dense.stride(0) == dense.size(1) * dense.stride(1)


def from_dense_fwd(dense: torch.Tensor, offsets: torch.Tensor, inverse: torch.Tensor, placement: str) -> torch.Tensor:
    return Entries(offsets, inverse, dense.size(1), placement).copy(dense, slice(None))


def combine_fwd(
    values: torch.Tensor,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    op: str,
    placement: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    entries, out = Entries(offsets, inverse, dense.size(1), placement), values.new_empty(values.shape, dtype=dtype)
    for part in chunks(values):
        target = out[part]
        OPERATIONS[op](values[part].to(dtype), entries.read(dense, part, target).to(dtype), out=target)
    return out


def combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
    memo: Any,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    rows, features = offsets.size(0) - 1, grad.shape[1:]
    entries = Entries(offsets, token_inverse(offsets, grad.size(0), memo), columns, placement)
    values_grad = grad.new_empty(grad.shape) if values_need_grad else None
    wide = torch.float32 if grad.dtype in HALVES else grad.dtype

    def gathered_grad(part: slice) -> torch.Tensor:
        """Also writes these tokens of `values_grad`."""
        x, target = (None if whole is None else whole[part] for whole in (values, values_grad))
        if op == "mul" and x is not None and dense is not None:  # with no copy, and rounded once even if not widened
            if target is not None:
                torch.mul(grad[part], entries.read(dense, part, target), out=target)
            return grad[part].to(grad.dtype if placement == "right" else wide) * x
        gathered = None if dense is None else entries.read(dense, part, None)
        for_values, for_dense = differentiate(grad[part].to(wide), x, gathered, op)
        if target is not None:
            target.copy_(for_values)
        return for_dense

    leading = (1 if placement == "column" else rows, 1 if placement == "row" else columns)
    count = leading[0] * leading[1]
    if entries.has_none:
        gathered_grad(slice(0, grad.size(0)))
        return values_grad, grad.new_zeros(*leading, *features)
    # One spare entry at the end takes the tokens that have none.
    index = entries.index if entries.missing is None else entries.index.masked_fill(entries.missing, count)
    if placement == "row":
        out = grad.new_zeros(count, *features, dtype=wide)
        for group in groups_of(grad, offsets, grad.dtype, memo):
            if parts := group.chunks(grad):
                out[group.rows] = functools.reduce(
                    torch.Tensor.add_, (group.sum(gathered_grad(part)) for part in parts)
                )
    elif placement == "column":
        sums = grad.new_zeros(count + 1, *features, dtype=wide)
        sums = sums if rows <= max_float32_terms(grad.dtype) else widest(sums)
        for part in chunks(grad):
            add_at(sums, index[part], gathered_grad(part).to(sums.dtype))
        out = sums.to(wide)
    else:
        out = _padded_buffer(grad, offsets, columns, placement, 0, entries.missing is None)
        for part in chunks(grad):
            put(out, index[part], gathered_grad(part).to(grad.dtype))
    return values_grad, out.to(grad.dtype).resize_(*leading, *features)


_LARGE_SQUARE = 2**12  # the elements from which a square is worth a call of its own


def _entries_by_line(count: int, lengths: torch.Tensor, side: int) -> torch.Tensor:
    """For each element of squares that fit, its flat index in a matrix of `side` columns. A line is a run there."""
    lengths = lengths.long()
    sizes = lengths.repeat_interleave(lengths)
    first_lines, line_offsets = (torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (lengths, sizes))
    lines = run_tokens(torch.zeros_like(lengths), first_lines, sizes.size(0))
    return run_tokens(lines * side, line_offsets, count, index_dtype(side * side))


def _known_to_fit(count: int, lengths: torch.Tensor, offsets: torch.Tensor, side: int) -> bool:
    return can_use_run_tokens(offsets, count) and known_all(
        (lengths >= 0) & (lengths <= min(side, count)) & (lengths.long().square() == offsets.diff())
    )


def _entries(count: int, lengths: torch.Tensor, offsets: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """For each element, its flat index in a `[height, width]` matrix, or one past the end if it has none."""
    if _known_to_fit(count, lengths, offsets, min(height, width)):
        return _entries_by_line(count, lengths, width)
    row = inverse_offsets_fwd(offsets, count).long()
    side = torch.nn.functional.pad(lengths.long(), (0, 1))[row]
    within = torch.arange(count, device=offsets.device) - offsets.long()[row]
    a = within // side.clamp(min=1)
    b = within - a * side
    covered = (within >= 0) & (a < side.clamp(max=height)) & (b < width)
    return torch.where(covered, a * width + b, height * width)


def _square_by_square(x: torch.Tensor, y: torch.Tensor, sides: list[int]) -> torch.Tensor:
    out, sizes = x.new_empty(x.shape, dtype=torch.result_type(x, y)), [side * side for side in sides]
    for side, square, target in zip(sides, x.split(sizes), out.split(sizes), strict=True):
        torch.mul(square.view(side, side), y[:side, :side], out=target.view(side, side))
    return out.to(x.dtype)


def square_mul_fwd(
    x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor, offsets: torch.Tensor, tile_rows: torch.Tensor, tile: int
) -> torch.Tensor:
    if not y.numel():
        return x.new_zeros(x.shape)
    height, width = y.shape
    if _known_to_fit(x.size(0), lengths, offsets, min(height, width)):
        if x.size(0) >= _LARGE_SQUARE * lengths.size(0):
            return _square_by_square(x, y, lengths.tolist())
        side = int(lengths.max())
        return (x * take(y[:side, :side].flatten(), _entries_by_line(x.size(0), lengths, side))).to(x.dtype)
    entry = _entries(x.size(0), lengths, offsets, height, width)
    inside = entry.clamp(max=y.numel() - 1)
    return (x * y[inside // width, inside % width]).to(x.dtype).masked_fill_(entry != inside, 0)


def square_mul_bwd(
    grad: torch.Tensor,
    x: torch.Tensor,
    lengths: torch.Tensor,
    offsets: torch.Tensor,
    order: torch.Tensor,
    height: int,
    width: int,
) -> torch.Tensor:
    products = grad.to(torch.promote_types(x.dtype, torch.float32)) * x
    entry = _entries(x.size(0), lengths, offsets, height, width)
    return sum_at(entry, products, height * width).resize_(height, width)
