"""Read a dense tensor at each token, alone or fused with arithmetic on the token's values.

A placement says which entry of `dense [B, S, *F]` token p of row i meets:

    "right"   dense[i, p]              padding on the right
    "left"    dense[i, S - L_i + p]    padding on the left
    "row"     dense[i, 0]              one entry for a whole row
    "column"  dense[0, p]              one table for all rows

A token that has no such entry meets 0.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.arithmetic import apply, compute_type, promote
from jagged_kernels.launch import Kernel
from jagged_kernels.packets import as_words, feature_offset, in_range, load_span, packet_lanes, plan_walk, split_packets, store_span


@triton.jit
def _from_dense_fwd_kernel(
    values_ptr,
    dense_ptr,
    offsets_ptr,
    inverse_ptr,
    out_ptr,
    shape,
    sizes,
    values_strides,
    dense_strides,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    PLACEMENT: tl.constexpr,
    RANK: tl.constexpr,
    SCALAR: tl.constexpr,
    VALUES_FLAT: tl.constexpr,
    VALUES_LANES: tl.constexpr,
    DENSE_LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`dense [B, S, *F]`, and `values [T, *F]` if there is an OP, to a contiguous `out [T, *F]`.

    A program owns BLOCK consecutive packets of the output, so row lengths do not affect the balance.
    """
    total, rows, columns, width = shape
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token, packet = split_packets(first, width, SCALAR, BLOCK)
    inside = token < total

    if OP is not None:
        if VALUES_FLAT:
            x = load_span(values_ptr, first, total * width, VECTOR, BLOCK)
        else:
            source = token * values_strides[0] + feature_offset(packet, sizes, values_strides[1:], RANK)
            x = tl.load(packet_lanes(values_ptr, source, VALUES_LANES), mask=inside[:, None])

    if SCALAR:
        row = load_span(inverse_ptr, first, total, 1, BLOCK).reshape(BLOCK)
    else:
        row = tl.load(inverse_ptr + token, mask=inside)
    found = inside & in_range(row, rows)
    entry = feature_offset(packet, sizes, dense_strides[2:], RANK)
    if PLACEMENT != "column":
        entry += row * dense_strides[0]
    if PLACEMENT != "row":
        if PLACEMENT == "left":
            column = token + columns - tl.load(offsets_ptr + 1 + row, mask=found).to(total.dtype)
        else:
            column = token - tl.load(offsets_ptr + row, mask=found).to(total.dtype)
        found &= in_range(column, columns)
        entry += column * dense_strides[1]
    result = tl.load(packet_lanes(dense_ptr, entry, DENSE_LANES), mask=found[:, None], other=0)

    if OP is not None:
        RESULT: tl.constexpr = out_ptr.dtype.element_ty
        result = apply(promote(x, RESULT, COMPUTE), promote(result, RESULT, COMPUTE), OP)
    store_span(out_ptr, first, total * width, result, VECTOR, BLOCK)


_copying_kernel = Kernel(_from_dense_fwd_kernel, bits=("dense_ptr", "out_ptr"))
_computing_kernel = Kernel(_from_dense_fwd_kernel)


def from_dense_fwd(dense: torch.Tensor, offsets: torch.Tensor, inverse: torch.Tensor, placement: str) -> torch.Tensor:
    """The entry of `dense [B, S, *F]` that each token meets, as `[T, *F]`. Bit-exact."""
    out = dense.new_empty((inverse.size(0), *dense.shape[2:]))
    if out.numel():
        _launch(None, as_words(dense), offsets, inverse, as_words(out), None, placement)
    return out


def combine_fwd(
    values: torch.Tensor,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    op: str,
    placement: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`values [T, *F]` combined by `op` with the entry of `dense [B, S, *F]` that each token meets."""
    out = values.new_empty(values.shape, dtype=dtype)
    if out.numel():
        _launch(values, dense, offsets, inverse, out, op, placement)
    return out


def _launch(
    values: torch.Tensor | None,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    out: torch.Tensor,
    op: str | None,
    placement: str,
) -> None:
    shape, strides, itemsize = tuple(dense.shape), dense.stride(), out.itemsize
    dense_operand = ((strides[0] | strides[1]) & 15, strides[2:])
    if values is None:
        launcher, compute, flat = _copying_kernel, None, True
        walk = plan_walk(shape[2:], itemsize, dense_operand)
        values_strides: tuple[int, ...] = (0, 0)
    else:
        launcher, compute, flat = _computing_kernel, compute_type(out.dtype), values.is_contiguous()
        steps = values.stride()
        walk = plan_walk(shape[2:], itemsize, dense_operand, (steps[0] & 15, steps[1:]))
        values_strides = (steps[0], *walk.strides[1])
    vector, width, sizes, feature_strides, lanes = walk
    total, settings = inverse.size(0), tuning.active
    block = settings.packets(vector * itemsize)
    launcher.launch(
        tuning.ceil_div(total * width, block),
        (values, dense, offsets, inverse, out),
        ((total, offsets.size(0) - 1, shape[1], width), sizes, values_strides, strides[:2] + feature_strides[0]),
        (op, compute, placement, len(sizes), width == 1, flat, lanes[-1], lanes[0], vector, block),
        settings.warps,
    )
