"""What attention's forward and backward kernels share: which tile a program owns, and what is computed on one.

A tile of scores has queries along one axis and keys along the other. The functions here take their positions as
a column and a line, in either order, so the kernel that holds scores transposed uses them as they are.

Each kernel holds one side's tile, and streams the other side past it. Its numbers, from `plan.py`, are

    shape      query heads, then the total and the bound of the queries and of the keys
    options    HSTU's window, context and full, and dropout's threshold
    factors    of the scores, and of the result
    strides    of q, k and v (token, head), of the bias, and of the result's gradient
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from jagged_kernels.common import operands
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.matmul.schedule import scheduled, start_and_length

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
_DROPOUT_STEP = tl.constexpr(operands.DROPOUT_STEP)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, operands.MIX)


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A kernel's constant: all that its code depends on, but for the tile."""

    key_size: int
    value_size: int
    key_width: int  # the sizes, rounded up to what a tile can have
    value_width: int
    group: int  # query heads for each key head
    align: int  # divides every stride
    wide: tl.dtype
    precision: str
    same_rows: bool  # queries and keys have the same offsets
    causal: str | None
    ranked: bool  # HSTU's mask, with one of its options
    silu: bool
    dropout: bool
    # The scores are scaled, and biased, as soon as they are made. Otherwise the scale joins the exponent's factor,
    # which saves a multiplication but needs a positive scale and scores that the factor cannot overflow.
    prescaled: bool
    bias_tokens: str | None
    bias_axes: tuple[bool, bool]  # whether it varies along the queries, and along the keys
    joined: bool  # the gradients of q, k and v go side by side into one tensor


class Row(NamedTuple):
    """One row's queries and keys."""

    index: tl.tensor
    query_start: tl.tensor
    queries: tl.tensor
    key_start: tl.tensor
    keys: tl.tensor
    shift: tl.tensor  # under a causal mask, query a sees the keys up to a + shift
    history: tl.tensor  # HSTU's highest rank
    window: tl.tensor
    context: tl.tensor
    full: tl.tensor


class Head(NamedTuple):
    """One row's tokens of one head of a tensor."""

    ptr: tl.tensor
    stride: tl.tensor
    length: tl.tensor


@triton.jit
def claim_tile(
    tiles_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    shape: tl.tuple,
    options: tl.tuple,
    OF_KEYS: tl.constexpr,
    CONFIG: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """This program's row, head and first position, and whether it has any. `offsets` are those of the other side.

    A row's programs run head by head, so that neighbours read the same keys, and under a causal mask longest first.
    """
    heads, query_total, query_bound, key_total, key_bound = shape
    if OF_KEYS:
        heads //= CONFIG.group
    slot = tl.program_id(0) // heads.to(tl.int32)
    index, tile, start, length = scheduled(tiles_ptr, slot, heads)
    tiles = tl.maximum((length + TOKENS - 1) // TOKENS, 1)
    rank = tile * heads + (tl.program_id(0) - slot * heads)
    head = rank // tiles
    tile = rank - head * tiles
    query_start, queries, key_start, keys = start, length, start, length
    if not CONFIG.same_rows:
        if OF_KEYS:
            query_start, queries = start_and_length(offsets_ptr, index, query_total, query_bound)
        else:
            key_start, keys = start_and_length(offsets_ptr, index, key_total, key_bound)
    if not OF_KEYS:
        tile = tiles - 1 - tile
    window, context, full = options[0], options[1], options[2]
    history = keys - tl.maximum(context - 1, 0)
    if targets_ptr is not None:
        history -= tl.minimum(tl.maximum(tl.load(targets_ptr + index).to(tl.int64), 0), keys + 1).to(keys.dtype)
    shift = keys - queries if CONFIG.causal == "end" else keys * 0
    row = Row(index, query_start, queries, key_start, keys, shift, history, window, context, full)
    return row, head, tile * TOKENS, length > 0


@triton.jit
def head_of(
    ptr: tl.tensor, strides: tl.tuple, start: tl.tensor, length: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr
) -> Head:
    stride = multiple(strides[0], CONFIG.align)
    return Head(ptr + (start * stride + head * multiple(strides[1], CONFIG.align)), stride, length)


@triton.jit
def _address(
    head: Head, first: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    token, feature = tl.arange(0, TOKENS)[:, None], tl.arange(0, WIDTH)[None, :]
    mask = tl.full((TOKENS, WIDTH), True, tl.int1)
    if EDGE:
        mask &= token < head.length - first
    if SIZE < WIDTH:
        mask &= feature < SIZE
    return head.ptr + first * head.stride + (token * head.stride + feature), mask


@triton.jit
def load_tokens(
    head: Head, first: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """`[TOKENS, WIDTH]`. At an EDGE, zeros stand for the next row's tokens: a weight of 0 would not stop their NaNs."""
    ptr, mask = _address(head, first, TOKENS, SIZE, WIDTH, EDGE)
    return tl.load(ptr, mask=mask, other=0.0)


@triton.jit
def store_tokens(
    ptr: tl.tensor,
    heads: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    tile: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Into a contiguous `[total, heads, SIZE]`, whose first head `ptr` need not point to."""
    target = Head(ptr + (start * heads + head) * SIZE, heads * SIZE, length)
    address, mask = _address(target, first, tile.shape[0], SIZE, tile.shape[1], True)
    tl.store(address, tile.to(ptr.dtype.element_ty), mask=mask)


@triton.jit
def _rank(position: tl.tensor, row: Row) -> tl.tensor:
    return tl.minimum(tl.maximum(position - tl.maximum(row.context - 1, 0), 0), row.history)


@triton.jit
def visible(query: tl.tensor, key: tl.tensor, row: Row, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ranked:
        query_rank, key_rank = _rank(query, row), _rank(key, row)
        unlimited = (row.window == 0) | ((row.full > 0) & (query_rank >= row.history - row.full))
        earlier = (query_rank > key_rank) & (key_rank >= tl.where(unlimited, 0, query_rank - row.window))
        in_context = (row.context > 0) & (query_rank == 0) & (key_rank < row.history)
        return ((query == key) | earlier | in_context) & (key < row.keys)
    elif CONFIG.causal is None:
        return key < row.keys
    else:
        return key <= tl.minimum(query + row.shift, row.keys - 1)


@triton.jit
def key_range(first: tl.tensor, row: Row, CONFIG: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The keys that a tile of queries sees: their start, the end of those that need no mask, and their end."""
    low, unmasked, high = first * 0, row.keys, row.keys
    if CONFIG.causal is not None:
        unmasked = tl.maximum(tl.minimum(first + row.shift + 1, unmasked), 0)
        high = tl.minimum(tl.minimum(first + TILE.lines, row.queries) + row.shift, high)
    if CONFIG.ranked:
        skipped = _rank(first, row) - row.window
        unlimited = (row.window == 0) | ((row.full > 0) & (_rank(high - 1, row) >= row.history - row.full))
        low = tl.where(unlimited | (skipped <= 0), 0, skipped + tl.maximum(row.context - 1, 0))
        low = low // TILE.step * TILE.step
        unmasked, high = low, tl.where(first < row.context, row.keys, high)
    return low, unmasked // TILE.step * TILE.step, high


@triton.jit
def query_range(first: tl.tensor, row: Row, CONFIG: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The queries that see a tile of keys: their start, the start of those that need no mask, and their end."""
    low, unmasked, high = first * 0, first * 0, row.queries
    if CONFIG.causal is not None:
        low = tl.maximum(first - row.shift, 0) // TILE.step * TILE.step
        unmasked = (tl.maximum(first + TILE.lines - 1 - row.shift, 0) + TILE.step - 1) // TILE.step * TILE.step
    if CONFIG.ranked:
        reached = _rank(first + TILE.lines - 1, row) + row.window
        limited = (row.window > 0) & (row.full == 0) & (reached < row.history) & (row.history > 0)
        high = tl.where(limited, reached + tl.maximum(row.context, 1), high)
        low, unmasked = tl.where(row.context > 0, 0, low), high
    return low, tl.minimum(unmasked, high), high


@triton.jit
def bias_of(bias_ptr: tl.tensor, strides: tl.tuple, row: Row, head: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The corner of one row's and one head's bias, and its strides along queries and keys; or no items."""
    if bias_ptr is None:
        return ()
    else:
        corner = row.index * strides[0] + head * strides[1]
        if CONFIG.bias_tokens == "queries":
            corner += row.query_start * strides[2]
        elif CONFIG.bias_tokens == "keys":
            corner += row.key_start * strides[3]
        return bias_ptr + corner, strides[2], strides[3]


@triton.jit
def score(
    products: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    row: Row,
    bias: tl.tuple,
    scale: tl.tensor,
    KEY_AXIS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`query` and `key` are vectors here, since loading a vector is far cheaper than loading a line of a tile."""
    if CONFIG.prescaled:
        products *= scale
    if len(bias) > 0:
        ptr, query_stride, key_stride = bias
        if CONFIG.bias_axes[0] and CONFIG.bias_axes[1]:
            query, key = tl.expand_dims(query, KEY_AXIS), tl.expand_dims(key, 1 - KEY_AXIS)
            entries = tl.load(
                ptr + (query * query_stride + key * key_stride), (query < row.queries) & (key < row.keys), 0
            )
        elif CONFIG.bias_axes[0]:
            entries = tl.expand_dims(tl.load(ptr + query * query_stride, query < row.queries, 0), KEY_AXIS)
        else:
            entries = tl.expand_dims(tl.load(ptr + key * key_stride, key < row.keys, 0), 1 - KEY_AXIS)
        if entries.dtype.is_int():
            products = tl.where(entries != 0, products, -INFINITY)
        else:
            products += entries.to(products.dtype)
    return products


@triton.jit
def exponential(scores: tl.tensor, max_score: tl.tensor, scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`exp(scores - max_score)`, for both as `score` gives them."""
    if CONFIG.prescaled:
        return tl.exp2((scores - max_score) * LOG2_E)
    else:
        return tl.exp2(scores * (scale * LOG2_E) - max_score * (scale * LOG2_E))


@triton.jit
def sigmoid(scores: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(scores * -LOG2_E))


@triton.jit
def kept(seeds: tl.tensor, key: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Dropout's choice, as `Attention` defines it. A hash costs a tenth of Philox, and is the same transposed."""
    bits = seeds.to(tl.uint32) + key.to(tl.uint32) * _DROPOUT_STEP
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    return (bits ^ (bits >> 15)) * _MIX_SECOND >= threshold.to(tl.uint32)
