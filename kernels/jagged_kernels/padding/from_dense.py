"""Read a dense tensor at each token, alone or fused with arithmetic on the token's values.

A placement says which entry of `dense [B, S, *F]` token p of row i meets:

    "right"   dense[i, p]              padding on the right
    "left"    dense[i, S - L_i + p]    padding on the left
    "row"     dense[i, 0]              one entry for a whole row
    "column"  dense[0, p]              one table for all rows

A token that has no such entry meets 0.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.arithmetic import apply, promote
from jagged_kernels.runtime.launch import Kernel
from jagged_kernels.runtime.packets import (
    as_words,
    feature_offset,
    in_range,
    load_block,
    load_packets,
    packet_vector,
    plan_walk,
    reach_of,
    split_packets,
    store_block,
)
from jagged_kernels.runtime.row_search import row_bounds, token_rows

_TURN = tl.constexpr(16)  # consecutive programs that take neighbouring blocks


@triton.jit
def _interleaved_blocks(
    offsets_ptr: tl.tensor, total: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's first packet, the distance between its blocks, and their number.

    The rows take turns, so all meet a part of the table while it is in the cache. Each has equally many programs, which
    share the blocks that begin in it. Whatever the offsets hold, the rows cover every token.
    """
    turn = (tl.program_id(0) // _TURN).to(total.dtype)
    row, place = turn % rows, turn // rows * _TURN + tl.program_id(0) % _TURN
    start, stop = row_bounds(offsets_ptr, row, True, total)
    first = ((tl.where(row == 0, 0, start) * width + BLOCK - 1) // BLOCK + place) * BLOCK
    step = tl.num_programs(0) // rows * BLOCK
    return first, step, (tl.where(row == rows - 1, total, stop) * width - first + step - 1) // step


@triton.jit
def _from_dense_fwd_kernel(
    values_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    sizes: tl.tuple,
    values_strides: tl.tuple,
    dense_strides: tl.tuple,
    OP: tl.constexpr,
    PLACEMENT: tl.constexpr,
    RANK: tl.constexpr,
    SCALAR: tl.constexpr,
    SEARCH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VALUES_FLAT: tl.constexpr,
    VALUES_LANES: tl.constexpr,
    DENSE_LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`dense [B, S, *F]`, and `values [T, *F]` if there is an OP, to a contiguous `out [T, *F]`.

    A program owns BLOCK consecutive packets of the output, so row lengths do not affect the balance. If the rows are
    INTERLEAVED, it may own several such blocks.
    """
    RESULT: tl.constexpr = out_ptr.dtype.element_ty
    total, rows, columns, width = shape
    if INTERLEAVED:
        origin, step, turns = _interleaved_blocks(offsets_ptr, total, rows, width, BLOCK)
    else:
        origin, step, turns = tl.program_id(0).to(total.dtype) * BLOCK, 0, 1
    for turn in range(turns):
        first = origin + turn * step
        token, packet = split_packets(first, width, SCALAR, BLOCK)
        inside = token < total

        if OP is not None:
            if VALUES_FLAT:
                x = load_block(values_ptr, first, total * width, VECTOR, BLOCK)
            else:
                source = token * values_strides[0] + feature_offset(packet, sizes, values_strides[1:], RANK)
                x = load_packets(values_ptr, source, inside, values_ptr.dtype.element_ty, VALUES_LANES)

        first_token, last_token = first // width, (first + BLOCK - 1) // width
        row = token_rows(inverse_ptr, offsets_ptr, token, first_token, last_token, total, rows, SEARCH)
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
        result = load_packets(dense_ptr, entry, found, dense_ptr.dtype.element_ty, DENSE_LANES)

        if OP is not None:
            result = apply(promote(x, RESULT), promote(result, RESULT), OP)
        store_block(out_ptr, first, total * width, result, VECTOR, BLOCK)


_copying_kernel = Kernel(_from_dense_fwd_kernel, bits=("dense_ptr", "out_ptr"))
_computing_kernel = Kernel(_from_dense_fwd_kernel)


def from_dense_fwd(dense: torch.Tensor, offsets: torch.Tensor, inverse: torch.Tensor, placement: str) -> torch.Tensor:
    """The entry of `dense [B, S, *F]` that each token meets, as `[T, *F]`. Bit-exact."""
    out = dense.new_empty(inverse.numel(), *dense.shape[2:])
    _launch(_copying_kernel, None, as_words(dense), offsets, inverse, as_words(out), None, placement)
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
    """`values [T, *F]` combined by `op` with the entry of `dense [B, S, *F]` that each token meets.

    A feature axis of `dense` may have size 1, and then broadcasts.
    """
    out = values.new_empty(*values.shape, dtype=dtype)
    _launch(_computing_kernel, values, dense, offsets, inverse, out, op, placement)
    return out


def _launch(
    launcher: Kernel,
    values: torch.Tensor | None,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    out: torch.Tensor,
    op: str | None,
    placement: str,
) -> None:
    values_strides = None if values is None or values.is_contiguous() else values.stride()
    rows, settings = offsets.numel() - 1, tuning.active
    programs, numbers, constants, extent = _plan(
        out.shape, out.itemsize, rows, dense.shape, dense.stride(), values_strides, op, placement, settings
    )
    if programs:
        pointers = values, dense, offsets, inverse, out
        launcher.launch(programs, pointers, numbers, constants, settings.tile_warps, extent)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    itemsize: int,
    rows: int,
    dense_shape: torch.Size,
    dense_strides: tuple[int, ...],
    values_strides: tuple[int, ...] | None,
    op: str | None,
    placement: str,
    settings: tuning.Tuning,
) -> tuple[int, tuple[Any, ...], tuple[Any, ...], int]:
    """The program count, integers, constants and extent, which every layer that sees a batch shares.

    `values_strides` is None if the values are contiguous.
    """
    if not shape.numel():
        return 0, (), (), 0
    total, features = shape[0], shape[1:]
    dense_steps = tuple([step * (size != 1) for step, size in zip(dense_strides[2:], dense_shape[2:], strict=True)])
    operands = [((dense_strides[0] | dense_strides[1]) & 15, dense_steps)]
    extent = shape.numel() | rows | reach_of(dense_shape, dense_strides)
    if values_strides:
        extent |= reach_of(shape, values_strides)
        operands.append((values_strides[0] & 15, values_strides[1:]))
    vector, width, sizes, strides, lanes = plan_walk(features, itemsize, *operands)
    block, flat = settings.paired_packets(vector * itemsize), not values_strides
    whole = packet_vector(itemsize, vector * width, vector)
    # Taking a whole token shares the work of finding its column, which outweighs the narrower stores.
    if whole > vector and placement != "row" and len(sizes) == 1 and all(steps[0] in (0, vector) for steps in strides):
        vector, width, sizes, lanes = whole, 1, (1,), tuple([whole if steps[0] else 1 for steps in strides])
        block = settings.tile_packets // 4
    # With one entry for a row, the offsets are not otherwise needed, and the inverse is the cheaper read.
    search = placement != "row" and width * vector * itemsize <= settings.search_token_bytes
    if search and op and vector * itemsize == 4:  # the values wait in registers during the search
        block //= 2
    token_stride = values_strides[0] if values_strides else 0
    programs = tuning.ceil_div(total * width, block)
    has_long_rows = rows > 1 and shape.numel() * itemsize >= rows * settings.interleaved_row_bytes
    interleaved = placement == "column" and has_long_rows
    if interleaved:
        programs = tuning.ceil_div(programs, rows * _TURN.value) * rows * _TURN.value
    return (
        programs,
        ((total, rows, dense_shape[1], width), sizes, (token_stride, *strides[-1]), dense_strides[:2] + strides[0]),
        (op, placement, len(sizes), width == 1, search, interleaved, flat, lanes[-1], lanes[0], vector, block),
        extent,
    )
