"""Tokens of a few features times a tiny matrix for each row, which would leave a matrix unit mostly idle."""

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.arithmetic import compute_type
from jagged_kernels.inverse import inverse_offsets_fwd, token_rows
from jagged_kernels.launch import extent_of, kernel
from jagged_kernels.operands import Ragged

LARGEST_MATRIX = 32  # elements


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
    row = token_rows(inverse_ptr, offsets_ptr, token, first, first + BLOCK - 1, total, rows, SEARCH)
    matrix = tl.where(real, tl.minimum(row, rows - 1), 0)
    if index_ptr is not None:
        matrix = tl.minimum(tl.maximum(tl.load(index_ptr + matrix), 0), matrices - 1).to(total.dtype)
    weights_ptr += matrix * weight_strides[0]
    features: tl.tuple = ()
    for k in tl.static_range(DEPTH):
        features += (tl.load(x_ptr + token * x_strides[0] + k * x_strides[1], real).to(WIDE),)
    # All loads come before the first store, which the compiler must assume to change what they read.
    sums: tl.tuple = ()
    for n in tl.static_range(COLUMNS):
        running = tl.full((BLOCK,), 0, WIDE)
        for k in tl.static_range(DEPTH):
            running += features[k] * tl.load(weights_ptr + (k * weight_strides[1] + n * weight_strides[2])).to(WIDE)
        sums += (running,)
    for n in tl.static_range(COLUMNS):
        tl.store(out_ptr + token * COLUMNS + n, sums[n].to(out_ptr.dtype.element_ty), real)


def narrow_product(
    x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, m: Ragged, index: torch.Tensor | None
) -> None:
    """Fill the contiguous `out [T, N]` with `x [T, K]` times `weights [W, K, N]`."""
    inverse = m.memo(("inverse", m.total, 1), lambda: inverse_offsets_fwd(m.offsets, m.total))
    block = tuning.active.narrow_product_tokens
    _narrow_product_fwd_kernel.launch(
        tuning.ceil_div(m.total, block),
        (x, weights, index, inverse, m.offsets, out),
        ((m.total, m.offsets.size(0) - 1, weights.size(0)), x.stride(), weights.stride()),
        (*weights.shape[1:], compute_type(x.dtype), x.size(1) * x.itemsize <= tuning.active.search_token_bytes, block),
        tuning.active.warps,
        extent_of(x, weights, out) | m.offsets.size(0),
    )
