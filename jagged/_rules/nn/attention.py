"""`F.scaled_dot_product_attention`: bring its many forms down to the fused kernel's one."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops import attention as fused
from jagged._ops.indices import uniform_offsets
from jagged._ops.library import FLOAT_DTYPES, needs_history
from jagged._rules.generic.dtypes import autocast, autocast_dtype
from jagged._rules.generic.features import trailing_features
from jagged._rules.lowering import Declaration, lower
from jagged._rules.lowering.broadcasting import align, common_layout, values_at_rank
from jagged._rules.nn.attention_shapes import (
    OP,
    Shapes,
    has_two_ragged_axes,
    padded_shape,
    require_mask_fits,
    require_operands,
    shapes_of,
    token_values,
)
from jagged._rules.nn.attention_unfused import attend_unfused
from jagged._rules.registry import RAGGED_AXES, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged_kernels.common.operands import Weighting

HEADS_FIRST = (0, 2)  # the batch and ragged axes of [B, H, j, D]


@implements(OP, takes=RAGGED_AXES, acts_on=2, broadcasts=True)
def scaled_dot_product_attention(
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    causal = "start" if is_causal else None
    size = 0 <= dropout_p < 1 and _plain_head_size(query, key, value, enable_gqa)
    if size and (attn_mask is None or _is_plain_mask(attn_mask, query, key)):
        weighting = Weighting(size**-0.5 if scale is None else float(scale), causal, dropout_p)
        return _on_rows(query, key, value, weighting, attn_mask)
    if attn_mask is None and not (is_causal or dropout_p) and _is_step(query, key, value, enable_gqa):
        return _step(query, key, value, query.size(3) ** -0.5 if scale is None else float(scale))
    if torch_private.is_causal_bias(type(attn_mask)):
        return attend_with_causal_bias(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return _in_general(func, (query, key, value, attn_mask), dropout_p, causal, None, scale, enable_gqa)


def attend_with_causal_bias(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Align a `CausalBias` in each row, where torch would go by the bounds. Dynamo traces this function."""
    if is_causal:
        raise ValueError(f"{OP}: pass either a CausalBias or is_causal=True, not both")
    causal = "end" if attn_mask.variant.name == "LOWER_RIGHT" else "start"
    shape = attn_mask.seq_len_q, attn_mask.seq_len_kv
    return _in_each_row((query, key, value, None), dropout_p, causal, shape, scale, enable_gqa)


@dynamo_private.allow_in_graph
def _in_each_row(*arguments: Any) -> torch.Tensor:
    with torch_private.no_torch_function():
        func, (operands, *options) = torch.nn.functional.scaled_dot_product_attention, arguments

        def run(operands: Sequence[torch.Tensor], dims: Any) -> torch.Tensor:
            return _in_general(func, (*operands, None), *options)

        rank = max(x.dim() for x in operands[:3])
        return lower(func, run, operands[:3], [rank - 2, rank - 1], Declaration(RAGGED_AXES))  # type: ignore[no-any-return]


def _in_general(
    func: Any,
    tensors: Sequence[Any],
    dropout_p: float,
    causal: str | None,
    causal_shape: Sequence[int] | None,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{OP}: dropout_p must lie in [0, 1], but it is {dropout_p}")
    *operands, mask = autocast(*tensors)
    masks = [] if mask is None else [mask]
    require_operands(operands, masks)
    if causal_shape is None and all(_is_within_features(x) for x in (*operands, mask)):
        return _for_each_value(func, operands, mask, dropout_p, bool(causal), scale=scale, enable_gqa=enable_gqa)
    shapes = shapes_of(func, operands, masks, enable_gqa)
    if causal_shape is not None:
        require_mask_fits(causal_shape, shapes, operands)

    size, value_size = operands[0].size(-1), operands[2].size(-1)
    weighting = Weighting(max(size, 1) ** -0.5 if scale is None else float(scale), causal, dropout_p)
    if _is_better_padded(mask, shapes, operands):
        with torch_private.torch_function_on():
            mask = mask.to_dense()
    if not (fused.takes_heads(size, value_size) and _fits_kernel(mask)):
        return attend_unfused(func, shapes, operands, masks, weighting)[0]
    if dropout_p < 1:
        return _fused(func, shapes, operands, mask, weighting)
    result = _fused(func, shapes, operands, mask, weighting._replace(dropout=0.0))
    with torch_private.torch_function_on():
        return result * 0


def _plain_head_size(query: Any, key: Any, value: Any, enable_gqa: bool) -> int:
    """The head size, if the operands are all `[B, H, j, D]` and need no preparation; otherwise 0."""
    if not type(query) is type(key) is type(value) is JaggedTensor:
        return 0
    q, k, v, queries, keys, values = (
        query._values,
        key._values,
        value._values,
        query._layout,
        key._layout,
        value._layout,
    )
    if not (queries.axes == keys.axes == values.axes == HEADS_FIRST and q.dim() == k.dim() == v.dim() == 3):
        return 0
    (_, heads, size), (total, key_heads, key_size), (value_total, value_heads, value_size) = q.shape, k.shape, v.shape
    dtype = q.dtype
    is_plain = (
        keys.offsets is values.offsets
        and total == value_total
        and (queries.offsets is keys.offsets or (queries.rows == keys.rows and q.device == k.device))
        and key_heads == value_heads
        and (heads == key_heads or (enable_gqa and key_heads != 0 and heads % key_heads == 0))
        and size == key_size
        and fused.takes_heads(size, value_size)
        and dtype is k.dtype is v.dtype
        and dtype in FLOAT_DTYPES
        and (not torch_private.any_autocast() or autocast_dtype(q) is dtype)
    )
    return size if is_plain else 0


def _is_plain_mask(mask: Any, query: JaggedTensor, key: JaggedTensor) -> bool:
    """Whether it is dense, reaches the bounds, and needs no preparation."""
    if type(mask) is not torch.Tensor or not 2 <= mask.dim() <= 4 or mask.requires_grad:
        return False
    (rows, heads, height, width), q = (1, 1, *mask.shape)[-4:], query._values
    is_whole = height >= query._layout.max_len and width >= key._layout.max_len
    broadcasts = (rows == 1 or rows == query._layout.rows) and (heads == 1 or heads == q.size(1))
    return is_whole and broadcasts and mask.dtype in (torch.bool, q.dtype) and mask.device == q.device


def _on_rows(
    query: JaggedTensor, key: JaggedTensor, value: JaggedTensor, weighting: Weighting, mask: Any
) -> JaggedTensor:
    queries, keys, offsets, q = query._layout, key._layout, query._offsets, unwrap(query)
    key_offsets = offsets if keys.offsets is offsets else key._offsets
    bias = mask if mask is None or mask.dim() == 4 else mask.view((1, 1, *mask.shape)[-4:])
    setup = fused.set_up(q, offsets, key_offsets, queries.max_len, keys.max_len, weighting, bias)
    return wrap_result(fused.attention(q, unwrap(key), unwrap(value), setup), queries)


def _is_step(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    """Whether dense queries `[B, H, L, D]` meet a cache `[B, H, j, D]`, and nothing needs preparation."""
    if not (type(query) is torch.Tensor and type(key) is type(value) is JaggedTensor and query.dim() == 4):
        return False
    k, v, keys, (rows, heads, _, size) = key._values, value._values, key._layout, query.shape
    if not (type(k) is torch.Tensor and k.dim() == 3 and keys.axes == value._layout.axes == HEADS_FIRST):
        return False
    return (
        keys.offsets is value._layout.offsets
        and k.shape == v.shape
        and (rows, size, query.device) == (keys.rows, k.size(2), k.device)
        and (heads == k.size(1) or (enable_gqa and k.size(1) != 0 and heads % k.size(1) == 0))
        and fused.takes_heads(size, size)
        and query.dtype is k.dtype is v.dtype
        and k.dtype in FLOAT_DTYPES
        and (not torch_private.any_autocast() or autocast_dtype(k) is k.dtype)
    )


def _step(query: torch.Tensor, key: JaggedTensor, value: JaggedTensor, scale: float) -> torch.Tensor:
    (rows, heads, length, size), key_offsets = query.shape, key._offsets
    q, offsets = query.transpose(1, 2).flatten(0, 1), uniform_offsets(key_offsets, rows, length)
    setup = fused.set_up(q, offsets, key_offsets, length, key._layout.max_len, Weighting(scale, None, 0.0))
    return fused.attention(q, unwrap(key), unwrap(value), setup).view(rows, length, heads, size).transpose(1, 2)


def _is_within_features(x: Any) -> bool:
    return not isinstance(x, JaggedTensor) or (type(x) is JaggedTensor and trailing_features(x) >= 2)


def _for_each_value(func: Any, operands: Sequence[Any], mask: Any, *args: Any, **kwargs: Any) -> JaggedTensor:
    """Attention between feature axes, as in `[B, j, L, D]`, where each value is a batch entry of its own."""
    layout, aligned = align(func, [*operands, mask])
    total = common_layout(func, [*operands, mask])[0]
    query = aligned[0][(None,) * (max(part.dim() for part in aligned[:3]) - aligned[0].dim())]
    return wrap(func(query.expand(total, *query.shape[1:]), *aligned[1:], *args, **kwargs), layout)


def _is_better_padded(mask: Any, shapes: Shapes, operands: Sequence[torch.Tensor]) -> bool:
    """In inference, as for a chunk of a prefill: whether a mask of pairs takes less memory so than the scores would."""
    if (
        not has_two_ragged_axes(mask)
        or torch_private.is_traced(mask._values)
        or any(map(needs_history, (*operands, mask)))
    ):
        return False
    score_bytes = mask._values.size(0) * math.prod(shapes.heads) * operands[0].dtype.itemsize
    return math.prod(mask.shape) * mask.dtype.itemsize <= score_bytes  # type: ignore[no-any-return]


def _fits_kernel(mask: Any) -> bool:
    return mask is None or not (needs_history(mask) or has_two_ragged_axes(mask))


def _fused(func: Any, shapes: Shapes, operands: Sequence[Any], mask: Any, weighting: Weighting) -> torch.Tensor:
    (query, key, value), heads, rows = operands, shapes.heads, shapes.rows
    bias, bias_tokens = (None, None) if mask is None else _bias(mask, shapes)
    queries = seen_as = shapes.queries or shapes.uniform(rows, query.size(-2))
    if shapes.keys is None and weighting.causal is None:
        is_shared = all(padded_shape(x.shape, shapes.rank)[shapes.batch_dim] == 1 for x in (key, value))
        if is_shared and (bias is None or (bias.size(0) == 1 and (bias.size(2) == 1 or bias_tokens == "queries"))):
            rows, seen_as = 1, shapes.uniform(1, queries.total)  # all queries as one row, so the keys need no copy
    keys = shapes.keys or shapes.uniform(rows, key.size(-2))
    q = _with_heads(token_values(func, query, queries, shapes.queries is None, shapes.rank), heads)
    k, v = (token_values(func, x, keys, shapes.keys is None, shapes.rank) for x in (key, value))
    shared = [*heads[:-1], k.size(-2) if k.size(-2) == v.size(-2) else heads[-1]] if heads else []
    sides = seen_as.layout.offsets, keys.layout.offsets, seen_as.layout.max_len, keys.layout.max_len
    setup = fused.set_up(q, *sides, weighting._replace(bias_tokens=bias_tokens), bias)
    out = fused.attention(q, _with_heads(k, shared), _with_heads(v, shared), setup)
    if shapes.queries is None:
        return queries.layout.restore(out.view(shapes.rows, query.size(-2), *heads, out.size(2)))
    return wrap_result(out if len(heads) == 1 else out.view(out.size(0), *heads, out.size(2)), queries.layout)


def _with_heads(values: torch.Tensor, heads: list[int]) -> torch.Tensor:
    """`[total, *own, D]` broadcast or repeated to these head axes, and those merged into one."""
    if heads and values.size(-2) != 1 and values.size(-2) != heads[-1]:
        values = values.repeat_interleave(heads[-1] // values.size(-2), -2)
    total, size = values.size(0), values.size(-1)
    if len(heads) == 1 and values.size(1) == heads[0]:
        return values
    return values.expand(total, *heads, size).reshape(total, math.prod(heads), size)


def _bias(mask: torch.Tensor, shapes: Shapes) -> tuple[torch.Tensor, str | None]:
    """A mask as the kernel takes it: `[B, H, queries, keys]`, and which axis runs over all rows' tokens."""
    tokens, heads = None, shapes.heads
    if isinstance(mask, JaggedTensor):
        tokens = "keys" if mask._layout.axes[1] == mask.dim() - 1 else "queries"
        bias = values_at_rank(mask, shapes.rank).movedim(0, -1 if tokens == "keys" else -2)[None]
    else:
        bias = mask[(None,) * (shapes.rank - mask.dim())].movedim(shapes.batch_dim, 0)
    (rows, *own, height, width), bias = bias.shape, bias.detach()
    if all(size == 1 for size in own):
        return bias.view(rows, 1, height, width), tokens
    return bias.expand(rows, *heads, height, width).reshape(rows, math.prod(heads), height, width), tokens
