"""Rotary position embedding of queries and keys, in one launch that also finds each token's position."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.serving import Frequencies
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.row_search import bracket_rows, find_rows
from jagged_kernels.serving.lines import layout_of

_TURN = tl.constexpr(math.tau)


class RopeTile(NamedTuple):
    """The tile of one program. Its heads share the angles, which cost far more than one head's rotation."""

    tokens: int
    q_heads: int
    k_heads: int
    pairs: int
    warps: int


@functools.cache
def plan_tile(q_heads: int, k_heads: int, pairs: int, itemsize: int, settings: tuning.Tuning) -> RopeTile:
    """As many heads as fit, and then as many tokens. Swept on an H100."""
    room = 12 * settings.tile_packets // max(itemsize, 2)  # in pairs
    pairs = power_of_two(pairs, settings.tile_packets)
    q_heads, k_heads = power_of_two(q_heads, 1 << 30), power_of_two(k_heads, 1 << 30)
    while (q_heads + k_heads) * pairs > room and q_heads + k_heads > 2:
        q_heads, k_heads = ceil_div(q_heads, 2), ceil_div(k_heads, 2)
    tokens = power_of_two(room // ((q_heads + k_heads) * pairs) // 2 + 1, 1 << 30)
    return RopeTile(tokens, q_heads, k_heads, pairs, 2)


@triton.jit
def _positions(
    indptr_ptr: tl.tensor, starts_ptr: tl.tensor, first: tl.tensor, rows: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Of a run of tokens, and 0 outside every row. Whatever `indptr` holds, the search ends on one of the rows."""
    token = first.to(tl.int64) + tl.arange(0, TOKENS)
    low, high = bracket_rows(indptr_ptr, first, first + TOKENS - 1, rows - 1, 32)
    row = find_rows(indptr_ptr, token, low, high)
    begin, end, start = tl.load(indptr_ptr + row), tl.load(indptr_ptr + row + 1), tl.load(starts_ptr + row)
    return tl.where((begin <= token) & (token < end), token - begin + start, 0)


@triton.jit
def _angles(position: tl.tensor, pair: tl.tensor, frequencies: tl.tuple) -> tl.tensor:
    """`[tokens, pairs]`, within half a turn of 0. Whole turns go in float64: float32 is 0.003 out at position 2^17."""
    decay, slope, shift, slow, fast = frequencies
    frequency = tl.exp2(pair.to(tl.float64) * decay)
    blend = tl.minimum(tl.maximum(frequency * slope - shift, 0), 1)
    turns = position.to(tl.float64)[:, None] * (frequency * (slow + blend * (fast - slow)))[None, :]
    return (turns - tl.floor(turns + 0.5)) * _TURN


@triton.jit
def _pointers(ptr: tl.tensor, strides: tl.tuple, index: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    token, head, column = index
    start = token * multiple(strides[0], LAYOUT.vector) + head * multiple(strides[1], LAYOUT.vector)
    return ptr + start + (column if LAYOUT.is_dense else column * strides[2])


@triton.jit
def _load_pairs(
    ptr: tl.tensor, strides: tl.tuple, index: tl.tuple, mask: tl.tensor, half: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The two members of each pair, which lie `half` apart, or side by side if that is None."""
    token, head, column = index
    data = tl.load(_pointers(ptr, strides, index, LAYOUT), mask=mask)
    if half is None:
        return data.reshape(data.shape[0], data.shape[1], data.shape[2] // 2, 2).split()
    else:
        return data, tl.load(_pointers(ptr, strides, (token, head, column + half), LAYOUT), mask=mask)


@triton.jit
def _store_pairs(
    ptr: tl.tensor,
    strides: tl.tuple,
    index: tl.tuple,
    mask: tl.tensor,
    half: tl.tensor,
    data: tl.tuple,
    LAYOUT: tl.constexpr,
) -> None:
    """The counterpart of `_load_pairs`."""
    token, head, column = index
    if half is None:
        tl.store(_pointers(ptr, strides, index, LAYOUT), tl.join(data[0], data[1]).reshape(mask.shape), mask=mask)
    else:
        tl.store(_pointers(ptr, strides, index, LAYOUT), data[0], mask=mask)
        tl.store(_pointers(ptr, strides, (token, head, column + half), LAYOUT), data[1], mask=mask)


@triton.jit
def _copy(
    ptr: tl.tensor,
    out_ptr: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    index: tl.tuple,
    mask: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    tl.store(
        _pointers(out_ptr, out_strides, index, LAYOUT), tl.load(_pointers(ptr, strides, index, LAYOUT), mask), mask
    )


@triton.jit
def _rotate(data: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    x, y = data[0].to(cos.dtype), data[1].to(cos.dtype)
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def _shared(table: tl.tensor) -> tl.tensor:
    """`[tokens, 1, pairs]`. The gather moves nothing; without it each thread would compute every entry that it uses."""
    pair = tl.arange(0, table.shape[1])[None, :].broadcast_to(table.shape)
    return tl.gather(table, pair, 1)[:, None, :]


@kernel(unaligned="indptr_ptr starts_ptr")
@triton.jit
def _rope_fwd_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    sizes: tl.tuple,
    grid: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    q_out_strides: tl.tuple,
    k_out_strides: tl.tuple,
    frequencies: tl.tuple,
    INTERLEAVE: tl.constexpr,
    COPIES: tl.constexpr,
    WIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`q [total, q_heads, whole]` and `k [total, k_heads, whole]` to outputs that may be the inputs.

    A program owns a run of tokens, some heads of each tensor and a block of pairs: usually all heads and all pairs.
    It rotates in WIDE. Tokens outside every row are copied. Only `size` features turn; if it COPIES, the blocks share
    out the others, up to `whole`. Deterministic.
    """
    total, rows, q_heads, k_heads, size, whole = sizes
    groups, blocks = grid
    program = tl.program_id(0).to(total.dtype)
    first, group, block = program // (groups * blocks) * TILE.tokens, program // blocks % groups, program % blocks

    COLUMNS: tl.constexpr = 2 * TILE.pairs if INTERLEAVE else TILE.pairs
    width = multiple(size if INTERLEAVE else size // 2, LAYOUT.vector)
    half = None if INTERLEAVE else width
    token = first + tl.arange(0, TILE.tokens)[:, None, None]
    q_head = group * TILE.q_heads + tl.arange(0, TILE.q_heads)[None, :, None]
    k_head = group * TILE.k_heads + tl.arange(0, TILE.k_heads)[None, :, None]
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    exists = (token < total) & (column < width)
    q_index, q_mask = (token, q_head, column), exists & (q_head < q_heads)
    k_index, k_mask = (token, k_head, column), exists & (k_head < k_heads)

    # The data is on its way while the positions are searched for.
    q = _load_pairs(q_ptr, q_strides, q_index, q_mask, half, LAYOUT)
    k = _load_pairs(k_ptr, k_strides, k_index, k_mask, half, LAYOUT)
    if indptr_ptr is None:
        position = tl.load(starts_ptr + tl.minimum(first + tl.arange(0, TILE.tokens), total - 1))
    else:
        position = _positions(indptr_ptr, starts_ptr, first, rows, TILE.tokens)
    angle = _angles(position, block * TILE.pairs + tl.arange(0, TILE.pairs), frequencies).to(WIDE)
    cos, sin, moves = _shared(tl.cos(angle)), _shared(tl.sin(angle)), (position != 0)[:, None, None]

    tl.debug_barrier()  # in a small tile several warps read one pair, and all must do so before it is overwritten
    # A token that does not move keeps its bits, where a sine of 0 would spread a NaN across its pair.
    _store_pairs(q_out_ptr, q_out_strides, q_index, q_mask & ~moves, half, q, LAYOUT)
    _store_pairs(k_out_ptr, k_out_strides, k_index, k_mask & ~moves, half, k, LAYOUT)
    _store_pairs(q_out_ptr, q_out_strides, q_index, q_mask & moves, half, _rotate(q, cos, sin), LAYOUT)
    _store_pairs(k_out_ptr, k_out_strides, k_index, k_mask & moves, half, _rotate(k, cos, sin), LAYOUT)
    if COPIES:
        for start in range(multiple(size, LAYOUT.vector), whole, blocks * COLUMNS):
            rest = multiple(start, LAYOUT.vector) + column
            is_rest = (token < total) & (rest < multiple(whole, LAYOUT.vector))
            _copy(
                q_ptr, q_out_ptr, q_strides, q_out_strides, (token, q_head, rest), is_rest & (q_head < q_heads), LAYOUT
            )
            _copy(
                k_ptr, k_out_ptr, k_strides, k_out_strides, (token, k_head, rest), is_rest & (k_head < k_heads), LAYOUT
            )


def rope_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    starts: torch.Tensor,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    interleave: bool,
    frequencies: Frequencies,
    rotary_dim: int,
) -> None:
    """Rotate into outputs that may be the inputs. Row b begins at position `starts[b]`; there is at least one.

    Without `indptr`, each token is a row. A `rotary_dim` above 0 turns only so many first features of each head.
    """
    (total, q_heads, whole), k_heads = q.shape, k.size(1)
    size = rotary_dim or whole
    if not (total and size and q_heads + k_heads):
        return
    strides = q.stride(), k.stride(), q_out.stride(), k_out.stride()
    tile = plan_tile(q_heads, k_heads, size // 2, q.itemsize, tuning.active)
    groups = max(ceil_div(q_heads, tile.q_heads), ceil_div(k_heads, tile.k_heads))
    blocks = ceil_div(size // 2, tile.pairs)
    theta, slope, shift, slow, fast = frequencies
    layout = layout_of((size if interleave else size // 2) | whole, q.itemsize, *strides)
    _rope_fwd_kernel.launch(
        ceil_div(total, tile.tokens) * groups * blocks,
        (q, k, indptr if indptr is None else indptr.contiguous(), starts.contiguous(), q_out, k_out),
        (
            (total, starts.size(0), q_heads, k_heads, size, whole),
            (groups, blocks),
            *strides,
            (-2 * math.log2(theta) / size, slope, shift, slow / math.tau, fast / math.tau),
        ),
        (interleave, size < whole and q_out is not q, compute_type(q.dtype), layout, tile),
        tile.warps,
        extent_of(q, k, q_out, k_out) | starts.size(0),
    )
