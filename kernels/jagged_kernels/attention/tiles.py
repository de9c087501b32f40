"""What attention's kernels share: which tile a program owns, how it is moved, and which keys its queries see.

Each kernel holds one side's tile, and streams the other side past it. Its numbers, from `plan.py`, are

    shape      query heads, then the total and the bound of the queries and of the keys
    options    HSTU's window, context and full; dropout's threshold; how far a window reaches to the right, and in all;
               and the stride between rows of ALiBi's slopes
    factors    of the scores, and of the result; and the soft cap
    strides    of q, k and v (token, head, and in a cache page), of the bias, and of the result's gradient

The *bounds* of a loop are its start, the start and the end of the steps that need no mask, and its end.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from jagged_kernels.matmul.dot import multiple
from jagged_kernels.matmul.schedule import scheduled, start_and_length

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A kernel's constant: all that its code depends on, but for the tile."""

    key_size: int
    value_size: int
    key_width: int  # the sizes, rounded up to what a tile can have
    value_width: int
    group: int  # query heads for each key head
    align: int  # divides every stride
    itemsize: int
    wide: tl.dtype
    precision: str
    same_rows: bool  # queries and keys have the same offsets
    causal: str | None
    windowed: bool  # then it is causal too, as far as the window reaches to the right
    ranked: bool  # HSTU's mask, with one of its options
    silu: bool
    dropout: bool
    capped: bool
    alibi: bool
    keeps_lse: bool
    # The scores are scaled, and biased, as soon as they are made. Otherwise the scale joins the exponent's factor,
    # which saves a multiplication but needs a positive scale and scores that the factor cannot overflow.
    prescaled: bool
    bias_tokens: str | None
    bias_axes: tuple[bool, bool]  # whether it varies along the queries, and along the keys
    sparse: bool  # the bias has a summary, from `summary.py`
    page_size: int  # 0 if the keys lie in rows
    one_query: bool  # in each row, and so no offsets for them
    joined: bool  # the gradients of q, k and v go side by side into one tensor


class Row(NamedTuple):
    """One row's queries and keys."""

    index: tl.tensor
    query_start: tl.tensor
    queries: tl.tensor
    key_start: tl.tensor
    keys: tl.tensor
    diagonal: tl.tensor  # query a's own key is a + diagonal
    shift: tl.tensor  # under a causal mask, it sees the keys up to a + shift
    span: tl.tensor  # and under a window, none before a + shift - span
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
def row_of(index: tl.tensor, extents: tl.tuple, targets_ptr: tl.tensor, options: tl.tuple, CONFIG: tl.constexpr) -> Row:
    query_start, queries, key_start, keys = extents
    window, context, full = options[0], options[1], options[2]
    history = keys - tl.maximum(context - 1, 0)
    if targets_ptr is not None:
        history -= tl.minimum(tl.maximum(tl.load(targets_ptr + index).to(tl.int64), 0), keys + 1).to(keys.dtype)
    diagonal = keys * 0 if CONFIG.causal == "start" else keys - queries
    shift = diagonal + options[4] if CONFIG.windowed else diagonal
    return Row(
        index, query_start, queries, key_start, keys, diagonal, shift, options[5], history, window, context, full
    )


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
    row = row_of(index, (query_start, queries, key_start, keys), targets_ptr, options, CONFIG)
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
    elif CONFIG.windowed:
        return (key <= tl.minimum(query + row.shift, row.keys - 1)) & (key >= query + (row.shift - row.span))
    else:
        return key <= tl.minimum(query + row.shift, row.keys - 1)


@triton.jit
def key_range(first: tl.tensor, stop: tl.tensor, row: Row, CONFIG: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The bounds of the keys that the queries from `first` to before `stop` see."""
    low, clear_start, unmasked, high = first * 0, first * 0, row.keys, row.keys
    if CONFIG.causal is not None:
        unmasked = tl.maximum(tl.minimum(first + row.shift + 1, unmasked), 0)
        high = tl.minimum(tl.minimum(stop, row.queries) + row.shift, high)
    if CONFIG.windowed:
        low = tl.maximum(first + row.shift - row.span, 0) // TILE.step * TILE.step
        clear_start = stop - 1 + row.shift - row.span
    if CONFIG.ranked:
        skipped = _rank(first, row) - row.window
        unlimited = (row.window == 0) | ((row.full > 0) & (_rank(high - 1, row) >= row.history - row.full))
        low = tl.where(unlimited | (skipped <= 0), 0, skipped + tl.maximum(row.context - 1, 0))
        low = low // TILE.step * TILE.step
        unmasked, high = low, tl.where(first < row.context, row.keys, high)
    return low, clear_start, unmasked // TILE.step * TILE.step, high


@triton.jit
def query_range(first: tl.tensor, row: Row, CONFIG: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The bounds of the queries that see a tile of keys. Keys past the row's end need no mask: none is stored."""
    low, unmasked, high = first * 0, first * 0, row.queries
    if CONFIG.causal is not None:
        low = tl.maximum(first - row.shift, 0) // TILE.step * TILE.step
        unmasked = (tl.maximum(first + TILE.lines - 1 - row.shift, 0) + TILE.step - 1) // TILE.step * TILE.step
    if CONFIG.ranked:
        reached = _rank(first + TILE.lines - 1, row) + row.window
        limited = (row.window > 0) & (row.full == 0) & (reached < row.history) & (row.history > 0)
        high = tl.where(limited, reached + tl.maximum(row.context, 1), high)
        low, unmasked = tl.where(row.context > 0, 0, low), high
    clear_stop = high
    if CONFIG.windowed:
        high = tl.minimum(first + TILE.lines - row.shift + row.span, high)
        clear_stop = tl.maximum(first + 1 - row.shift + row.span, 0) // TILE.step * TILE.step
    return low, tl.minimum(unmasked, high), clear_stop, high


@triton.jit
def needs_mask(first: tl.tensor, bounds: tl.tuple, KEY_AXIS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Whether the step at `first` does. A causal mask alone has one edge: the last keys, or the first queries."""
    if CONFIG.windowed or CONFIG.sparse:
        return (first < bounds[1]) | (first >= bounds[2])
    elif KEY_AXIS:
        return first >= bounds[2]
    else:
        return first < bounds[1]
