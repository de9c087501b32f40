"""Products of tokens with a few features, which would leave a matrix unit mostly idle."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Ragged, inverse_key
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.row_search import inverse_offsets_fwd, row_bounds, token_rows

LARGEST_MATRIX = 32  # elements
MOST_OUTER_FEATURES = 10  # of both operands together, in `narrow_outer`


@triton.jit
def _features(ptr: tl.tensor, stride: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    features: tl.tuple = ()
    for k in tl.static_range(COUNT):
        features += (tl.load(ptr + k * stride, mask, 0),)
    return features


@kernel()
@triton.jit
def _narrow_product_fwd_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    index_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    SEARCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x [T, K]` times `weights [W, K, N]` to `out [T, N]`.

    A program owns BLOCK tokens, whatever rows they are in. Accumulates in float32 or wider; deterministic.
    """
    total, rows, matrices = shape
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token = first + tl.arange(0, BLOCK)
    real = token < total
    features = _features(x_ptr + token * x_strides[0], x_strides[1], real, DEPTH)  # on their way during the search
    row = token_rows(inverse_ptr, offsets_ptr, token, first, first + BLOCK - 1, total, rows, SEARCH)
    matrix = tl.where(real, tl.minimum(row, rows - 1), 0)
    if index_ptr is not None:
        matrix = tl.minimum(tl.maximum(tl.load(index_ptr + matrix), 0), matrices - 1).to(total.dtype)
    weights_ptr += matrix * weight_strides[0]
    # All loads come before the first store, which the compiler must assume to change what they read.
    sums: tl.tuple = ()
    for n in tl.static_range(COLUMNS):
        running = tl.full((BLOCK,), 0, WIDE)
        for k in tl.static_range(DEPTH):
            weight = tl.load(weights_ptr + (k * weight_strides[1] + n * weight_strides[2]))
            running += features[k].to(WIDE) * weight.to(WIDE)
        sums += (running,)
    for n in tl.static_range(COLUMNS):
        tl.store(out_ptr + token * COLUMNS + n, sums[n].to(out_ptr.dtype.element_ty), real)


def narrow_product(
    x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, m: Ragged, index: torch.Tensor | None
) -> None:
    """Fill the contiguous `out [T, N]` with `x [T, K]` times `weights [W, K, N]`."""
    inverse = m.memo(inverse_key(m.total), lambda: inverse_offsets_fwd(m.offsets, m.total))
    block = tuning.active.narrow_product_tokens
    _narrow_product_fwd_kernel.launch(
        tuning.ceil_div(m.total, block),
        (x, weights, index, inverse, m.offsets, out),
        ((m.total, m.offsets.size(0) - 1, weights.size(0)), x.stride(), weights.stride()),
        (*weights.shape[1:], compute_type(x.dtype), x.size(1) * x.itemsize <= tuning.active.search_token_bytes, block),
        tuning.active.warps,
        extent_of(x, weights, out) | m.offsets.size(0),
    )


@kernel()
@triton.jit
def _narrow_outer_fwd_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`a [T, M]` and `b [T, N]` to `out [B, M, N]`, the sum of each row's outer products; 0 for an empty row.

    A program owns BLOCK_ROWS rows, and has THREADS for each. Accumulates in float32 or wider; deterministic.
    """
    total, rows = shape
    first, thread = tl.program_id(0).to(total.dtype) * BLOCK_ROWS, tl.arange(0, BLOCK_ROWS * THREADS)
    start, stop = row_bounds(offsets_ptr, first + thread // THREADS, first + thread // THREADS < rows, total)
    sums = (tl.full(thread.shape, 0, WIDE),) * (LINES * COLUMNS)
    for done in range(0, tl.max(stop - start), THREADS * DEPTH):
        for step in tl.static_range(DEPTH):
            token = start + done + step * THREADS + thread % THREADS
            a = _features(a_ptr + token * a_strides[0], a_strides[1], token < stop, LINES)
            b = _features(b_ptr + token * b_strides[0], b_strides[1], token < stop, COLUMNS)
            added: tl.tuple = ()
            for entry in tl.static_range(LINES * COLUMNS):
                added += (sums[entry] + a[entry // COLUMNS].to(WIDE) * b[entry % COLUMNS].to(WIDE),)
            sums = added
    row = first + tl.arange(0, BLOCK_ROWS)
    for entry in tl.static_range(LINES * COLUMNS):
        tl.store(
            out_ptr + row * (LINES * COLUMNS) + entry, tl.sum(sums[entry].reshape(BLOCK_ROWS, THREADS), 1), row < rows
        )


def narrow_outer(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, k: Ragged) -> None:
    """Fill the contiguous `out [B, 1, M, N]` with `a.T @ b` for each row of `a [T, 1, M]` and `b [T, 1, N]`."""
    rows = out.size(0)
    block_rows, threads, depth = (16, 4, 2) if k.total < rows * tuning.active.short_row else (2, 16, 4)
    _narrow_outer_fwd_kernel.launch(
        tuning.ceil_div(rows, block_rows),
        (a, b, k.offsets, out),
        ((k.total, rows), a.stride()[::2], b.stride()[::2]),
        (*out.shape[2:], compute_type(a.dtype), block_rows, threads, depth),
        block_rows * threads // 32,
        extent_of(a, b, out),
    )
