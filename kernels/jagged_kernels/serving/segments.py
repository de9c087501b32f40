"""Finish a segment GEMM whose indices the host has not read: clear the rows that the product had no matrix for."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import common_vector, in_range
from jagged_kernels.runtime.row_search import bracket_rows, find_rows

_TOKENS, _COLUMNS = 32, 64


@kernel("out_ptr")
@triton.jit
def _clear_unclaimed_fwd_kernel(
    indptr_ptr: tl.tensor,
    index_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    segments: tl.tensor,
    matrices: tl.tensor,
    VECTOR: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns TOKENS rows of `out [total, width]`. Most touch none of them."""
    first = tl.program_id(0).to(total.dtype) * TOKENS
    token = first + tl.arange(0, TOKENS)
    low, high = bracket_rows(indptr_ptr, first, first + TOKENS - 1, segments - 1, 64)
    segment = find_rows(indptr_ptr, token, low, high)
    start, stop = tl.load(indptr_ptr + segment), tl.load(indptr_ptr + 1 + segment)
    claimed = in_range(start, token + 1) & (token < stop) & (stop <= total)
    if index_ptr is not None:
        claimed &= in_range(tl.load(index_ptr + segment), matrices)
    unclaimed = ~claimed & (token < total)
    if tl.max(unclaimed.to(tl.int32)) > 0:
        for done in range(0, width, COLUMNS):
            column = done + tl.arange(0, COLUMNS)[None, :]
            at = out_ptr + multiple(token * width, VECTOR)[:, None] + column
            tl.store(at, 0, mask=unclaimed[:, None] & (column < multiple(width, VECTOR)))


def clear_unclaimed_fwd(out: torch.Tensor, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> None:
    """Zero each row of a contiguous `out [T, N]` that is in no segment of `indptr [B + 1]`, B > 0, or in one whose
    `index [B]` is none of the matrices.
    """
    if out.numel():
        segments = indptr.numel() - 1
        _clear_unclaimed_fwd_kernel.launch(
            tuning.ceil_div(out.size(0), _TOKENS),
            (indptr, index, out),
            (*out.shape, segments, matrices),
            (common_vector(out.itemsize, out.size(1)), _TOKENS, _COLUMNS),
            tuning.active.tile_warps,
            out.numel() | segments | matrices,
        )
