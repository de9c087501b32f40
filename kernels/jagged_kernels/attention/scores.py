"""From the products of queries and keys to weights: what every attention kernel computes on a tile of scores.

A tile has queries along one axis and keys along the other, and KEY_AXIS says which, so the kernel that holds scores
transposed uses these functions as they are. They share a tuple `scoring`, from `scoring_of`.
"""

import triton
import triton.language as tl

from jagged_kernels.attention.masks import bits_allow
from jagged_kernels.attention.tiles import INFINITY, LOG2_E, Row, visible
from jagged_kernels.common import operands
from jagged_kernels.matmul.dot import dot

_DROPOUT_STEP = tl.constexpr(operands.DROPOUT_STEP)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, operands.MIX)


@triton.jit
def scoring_of(
    bias_ptr: tl.tensor, slopes_ptr: tl.tensor, row: Row, head: tl.tensor, numbers: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """For one head, or a column of them: the row, the bias, a mask's bits, and four numbers.

    The bias is its corner and its strides along queries and keys, or has no items. Only `masks.walk` adds the bits.
    """
    options, factors, strides = numbers
    slope = 0.0 if slopes_ptr is None else tl.load(slopes_ptr + row.index * options[6] + head)
    scalars = factors[0].to(CONFIG.wide), factors[2].to(CONFIG.wide), slope, options[3]
    if bias_ptr is None:
        return row, (), (), scalars
    else:
        corner = row.index * strides[3][0] + head * strides[3][1]
        if CONFIG.bias_tokens == "queries":
            corner += row.query_start * strides[3][2]
        elif CONFIG.bias_tokens == "keys":
            corner += row.key_start * strides[3][3]
        return row, (bias_ptr + corner, strides[3][2], strides[3][3]), (), scalars


@triton.jit
def _tanh(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    result = 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E)))
    if CONFIG.itemsize == 4:  # near 0 that difference loses digits, which only float32 operands would show
        y = x * x
        series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
        result = tl.where(y < 1 / 16, series, result)
    return result


@triton.jit
def score(
    products: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    scoring: tl.tuple,
    KEY_AXIS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The scores, and the derivative of their soft cap.

    `query` and `key` are vectors here, since loading a vector is far cheaper than loading a line of a tile.
    """
    row, bias, _, scalars = scoring
    scale, cap, slope, _ = scalars
    queries, keys = tl.expand_dims(query, KEY_AXIS), tl.expand_dims(key, 1 - KEY_AXIS)
    if CONFIG.capped:
        squashed = _tanh(products * (scale / cap), CONFIG)
        products, cap_slopes = squashed * cap, 1 - squashed * squashed
    else:
        cap_slopes = 1.0
        if CONFIG.prescaled:
            products *= scale
    if CONFIG.alibi:
        products -= slope * tl.abs((queries + row.diagonal).to(CONFIG.wide) - keys.to(CONFIG.wide))
    if len(bias) > 0:
        ptr, query_stride, key_stride = bias
        if CONFIG.bias_axes[0] and CONFIG.bias_axes[1]:
            real = (queries < row.queries) & (keys < row.keys)
            entries = tl.load(ptr + (queries * query_stride + keys * key_stride), real, 0)
        elif CONFIG.bias_axes[0]:
            entries = tl.expand_dims(tl.load(ptr + query * query_stride, query < row.queries, 0), KEY_AXIS)
        else:
            entries = tl.expand_dims(tl.load(ptr + key * key_stride, key < row.keys, 0), 1 - KEY_AXIS)
        if entries.dtype.is_int():
            products = tl.where(entries != 0, products, -INFINITY)
        else:
            products += entries.to(products.dtype)
    return products, cap_slopes


@triton.jit
def seen_in(
    query: tl.tensor, key: tl.tensor, first: tl.tensor, scoring: tl.tuple, KEY_AXIS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Which scores count, in the step that starts at `first` along axis 1."""
    seen = visible(tl.expand_dims(query, KEY_AXIS), tl.expand_dims(key, 1 - KEY_AXIS), scoring[0], CONFIG)
    if len(scoring[2]) > 0:
        seen &= bits_allow(scoring[2], first, key.shape[0] if KEY_AXIS else query.shape[0])
    return seen


@triton.jit
def exponential(scores: tl.tensor, max_score: tl.tensor, scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`exp(scores - max_score)`, for both as `score` gives them."""
    if CONFIG.prescaled:
        return tl.exp2((scores - max_score) * LOG2_E)
    else:
        return tl.exp2(scores * (scale * LOG2_E) - max_score * (scale * LOG2_E))


@triton.jit
def initial_state(
    sinks_ptr: tl.tensor,
    head: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    LINES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The weighted values, the highest scores and the sums of the weights, before any key.

    A sink, if it `counts`, is a first key whose value is 0.
    """
    max_score = tl.full((LINES,), -INFINITY, CONFIG.wide)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head)
        max_score = tl.where(counts, sink if CONFIG.prescaled else sink / scale, max_score)
    return tl.full((LINES, CONFIG.value_width), 0, CONFIG.wide), max_score, (max_score != -INFINITY).to(CONFIG.wide)


@triton.jit
def softmax_step(state: tl.tuple, scores: tl.tensor, scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The weights of some more keys, and the state to which their weighted values are still to be added."""
    out, earlier, total = state
    max_score = tl.maximum(earlier, tl.max(scores, 1))
    finite = tl.where(max_score == -INFINITY, 0, max_score)
    weights = exponential(scores, finite[:, None], scale, CONFIG)
    decay = exponential(earlier - finite, 0.0, scale, CONFIG)
    return weights, (out * decay[:, None], max_score, total * decay + tl.sum(weights, 1))


@triton.jit
def add_values(state: tl.tuple, weights: tl.tensor, v: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    return dot(weights.to(v.dtype), v, state[0], CONFIG), state[1], state[2]


@triton.jit
def finish(
    state: tl.tuple,
    statistics_ptr: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    factors: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Store the statistics of the queries at `place`: their tokens, heads, and which are real. Return their results."""
    out, max_score, total = state
    token, head, real = place
    heads, tokens, scale = shape[0], shape[1], factors[0].to(CONFIG.wide)
    entry, sees_no_key = statistics_ptr + (head * tokens + token), total == 0
    total = tl.where(sees_no_key, 1, total)
    if CONFIG.prescaled:  # kept apart, since a maximum such as -1e9 would swallow the logarithm
        tl.store(entry + heads * tokens, tl.log2(total), mask=real)
        lse = max_score + tl.log(total)
    else:
        lse = max_score * scale + tl.log(total)
        max_score = lse
    tl.store(entry, tl.where(sees_no_key, INFINITY, max_score), mask=real)
    if CONFIG.keeps_lse:
        tl.store(statistics_ptr + ((2 * tokens + token) * heads + head), lse * LOG2_E, mask=real)
    return out * (factors[1].to(CONFIG.wide) / total)[:, None]


@triton.jit
def sigmoid(scores: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(scores * -LOG2_E))


@triton.jit
def kept(seeds: tl.tensor, key: tl.tensor, scoring: tl.tuple) -> tl.tensor:
    """Dropout's choice, as `Attention` defines it. A hash costs a tenth of Philox, and is the same transposed."""
    bits = seeds.to(tl.uint32) + key.to(tl.uint32) * _DROPOUT_STEP
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    return (bits ^ (bits >> 15)) * _MIX_SECOND >= scoring[3][3].to(tl.uint32)
