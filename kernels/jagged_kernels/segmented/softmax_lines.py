"""Softmax of values that lie feature after feature, as the scores of attention do, head after head.

Each row of each feature is then one contiguous line, so threads run along the tokens and not along the features.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo
from jagged_kernels.runtime.arithmetic import compute_type, exp
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.row_search import row_bounds
from jagged_kernels.segmented.monoids import finite
from jagged_kernels.segmented.row_map import apply_map, prepare_map, row_map_fwd

_TILE = 512  # values for one warp
_LONGEST_LINE = 1 << 14  # one warp walks a whole line


@kernel()
@triton.jit
def _softmax_lines_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    MAP: tl.constexpr,
    COMPUTE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Contiguous `x [G, T]` and `y [G, T]` to `out [G, T]`. A program owns LINES rows of one feature. Deterministic.

    It finds their statistics in one pass, and reads them again from the cache to map them.
    """
    total, rows = shape
    program, tiles = tl.program_id(0).to(total.dtype), tl.cdiv(rows, LINES)
    row, step = program % tiles * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, STEP)[None, :]
    start, stop = row_bounds(offsets_ptr, row, row < rows, total)
    entry, length = program // tiles * total + start + step, stop - start
    longest, top, sums = tl.max(length), tl.full((LINES, 1), -float("inf"), COMPUTE), tl.zeros((LINES, STEP), COMPUTE)
    for done in range(0, longest, STEP):
        real = step < length - done
        x = tl.load(x_ptr + entry + done, mask=real, other=-float("inf") if y_ptr is None else 0).to(COMPUTE)
        if y_ptr is None:
            earlier, top = top, tl.maximum(top, tl.max(x, 1, keep_dims=True))
            sums = sums * exp(earlier - finite(top)) + exp(x - finite(top))
        elif MAP == "softmax_bwd":
            sums += x * tl.load(y_ptr + entry + done, mask=real, other=0).to(COMPUTE)
        else:
            sums += x
    sums = tl.sum(sums, 1, keep_dims=True)
    a, b = prepare_map((top, sums) if y_ptr is None else (sums,), MAP)
    for done in range(0, longest, STEP):
        real = step < length - done
        x = tl.load(x_ptr + entry + done, mask=real).to(COMPUTE)
        y = x if y_ptr is None else tl.load(y_ptr + entry + done, mask=real).to(COMPUTE)
        tl.store(out_ptr + entry + done, apply_map(x, y, a, b, MAP), mask=real)


def softmax_lines_fwd(
    x: torch.Tensor,
    y: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    dtype: torch.dtype,
    max_len: int,
    memo: Memo,
) -> torch.Tensor:
    """`row_map_fwd` for a softmax or its gradient, on the transposes: `x [G, T]` to a contiguous `[G, T]`."""
    if max_len > _LONGEST_LINE:
        return row_map_fwd(x.T, None if y is None else y.T, [], offsets, op, dtype, max_len, memo).T.contiguous()
    (features, total), rows, out = x.shape, offsets.numel() - 1, x.new_empty(x.shape, dtype=dtype)
    if rows and out.numel():
        mean = total // rows
        step = 8 if mean < 12 else 32 if mean < 48 else 128 if mean < 384 else _TILE
        step = min(step, tuning.active.max_segment_tile_tokens)
        _softmax_lines_kernel.launch(
            features * tuning.ceil_div(rows, _TILE // step),
            (x.contiguous(), None if y is None else y.contiguous(), offsets, out),
            ((total, rows),),
            (op, compute_type(torch.promote_types(x.dtype, dtype)), _TILE // step, step),
            1,
            out.numel() | rows,
        )
    return out
