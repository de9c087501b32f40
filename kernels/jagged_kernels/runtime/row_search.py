"""Read offsets on the device: where a row starts and stops, and which row holds a token (the inverse offsets)."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import store_block


@triton.jit
def row_bounds(offsets_ptr: tl.tensor, row: tl.tensor, exists: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Where rows start and stop, forced into `[0, total]` so that bad offsets cannot reach outside."""
    start = tl.load(offsets_ptr + row, mask=exists, other=0).to(total.dtype)
    stop = tl.load(offsets_ptr + row + 1, mask=exists, other=0).to(total.dtype)
    start = tl.minimum(tl.maximum(start, 0), total)
    return start, tl.minimum(tl.maximum(stop, start), total)


@triton.jit
def find_rows(offsets_ptr: tl.tensor, position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """For each position, the last row in `[low, high]` that starts at or before it, else `low`."""
    row = tl.full(position.shape, 0, tl.int32) + low
    count = high - low + 1
    while count > 1:
        half = count // 2
        row = tl.where(tl.load(offsets_ptr + half + row).to(position.dtype) <= position, row + half, row)
        count -= half
    return row


@triton.jit
def token_rows(
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    token: tl.tensor,
    first_token: tl.tensor,
    last_token: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    SEARCH: tl.constexpr,
) -> tl.tensor:
    """The row of each of a tile's tokens; undefined for those at or past `total`.

    Beside a token of a few bytes, its 4-byte entry of the inverse would be a large part of the traffic. With
    SEARCH only the two ends of the tile are read, and the rows between them are found in the offsets. Without an
    inverse, so are the ends.
    """
    if inverse_ptr is None:
        low, high = bracket_rows(offsets_ptr, first_token, last_token, rows, 32)
        return find_rows(offsets_ptr, token, low, high)
    elif SEARCH:
        last_row = rows.to(tl.int32)
        low = tl.load(inverse_ptr + first_token).to(tl.int32)
        high = tl.load(inverse_ptr + tl.minimum(last_token, total - 1)).to(tl.int32)
        low = tl.minimum(tl.maximum(low, 0), last_row)
        return find_rows(offsets_ptr, token, low, tl.minimum(tl.maximum(high, low), last_row))
    else:
        return tl.load(inverse_ptr + token, mask=token < total)


@triton.jit
def bracket_rows(
    offsets_ptr: tl.tensor, first: tl.tensor, last: tl.tensor, rows: tl.tensor, PROBES: tl.constexpr
) -> tl.tuple:
    """The rows of two positions. Many probes a step cut the chain of dependent loads to three or four."""
    position = tl.where(tl.arange(0, 2) == 0, first, last)
    row = tl.full((2,), 0, tl.int32)
    count = rows + 1
    while count > 1:
        count = (count + PROBES - 1) // PROBES
        probe = row[:, None] + (tl.arange(0, PROBES) + 1)[None, :] * count
        start = tl.load(offsets_ptr + probe, mask=probe <= rows)
        row += (tl.sum(((probe <= rows) & (start <= position[:, None])).to(tl.int32), 1) * count).to(tl.int32)
    return tl.min(row), tl.max(row)


@kernel()
@triton.jit
def _inverse_offsets_fwd_kernel(
    offsets_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, count: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """`offsets [B + 1]` to `out [count]`. A program owns BLOCK entries, however many rows they cover.

    It searches all rows for its two ends, then only the rows between them for each entry.
    """
    first = tl.program_id(0).to(count.dtype) * BLOCK
    step = step.to(tl.int64)
    low, high = bracket_rows(offsets_ptr, first * step, (first + BLOCK - 1) * step, rows, 64)
    row = find_rows(offsets_ptr, (first + tl.arange(0, BLOCK)) * step, low, high)
    store_block(out_ptr, first, count, row[:, None], 1, BLOCK)


def inverse_offsets_fwd(offsets: torch.Tensor, count: int, step: int = 1) -> torch.Tensor:
    """The row of tokens `0, step, 2 * step, ...`, as int32 `[count]`. Tokens past the last row get B."""
    out = offsets.new_empty(count, dtype=torch.int32)
    if count:
        block = tuning.active.inverse_tile
        _inverse_offsets_fwd_kernel.launch(
            tuning.ceil_div(count, block),
            (offsets, out),
            (offsets.size(0) - 1, count, step),
            (block,),
            tuning.active.warps,
            count | offsets.size(0),
        )
    return out
