"""From a call of attention to the arguments that its three kernels share."""

import functools
from typing import Any, NamedTuple

import torch

from jagged_kernels import tuning
from jagged_kernels.attention_tiles import Form
from jagged_kernels.launch import Kernel, extent_of
from jagged_kernels.matrices import alignment, arithmetic_for
from jagged_kernels.matrix_tiles import attention_tiles, typical_length
from jagged_kernels.operands import Attention, dropout_threshold
from jagged_kernels.tuning import Tile

_form = functools.cache(Form)


class Plan(NamedTuple):
    inputs: tuple[torch.Tensor, ...]  # q, k, v, and in the backward pass the gradient
    bias: torch.Tensor | None
    numbers: tuple[Any, ...]
    form: Form
    tiles: tuple[Tile, ...]
    extent: int

    def launch(self, kernel: Kernel, programs: int, pointers: tuple[Any, ...], tile: Tile) -> None:
        kernel.launch(programs, pointers, self.numbers, (self.form, tile), tile.warps, self.extent)


def plan_attention(call: Attention, *grad: torch.Tensor) -> Plan:
    """Copies an input whose features do not lie side by side."""
    q, k, v, queries, keys, weighting, bias, _, targets = call
    (tokens, heads, key_size), (key_tokens, key_heads, value_size) = q.shape, v.shape
    inputs, strides, low_bits = [], [], key_size | value_size
    extent = max(tokens, key_tokens) * heads * max(key_size, value_size, 4) | queries.offsets.size(0)
    for tensor in (q, k, v, *grad):
        if tensor.stride(2) != 1:
            tensor = tensor.contiguous()
        token_stride, head_stride, _ = tensor.stride()
        inputs.append(tensor)
        strides.append((token_stride, head_stride))
        low_bits |= token_stride | head_stride
        extent |= token_stride * tensor.size(0) | head_stride * heads
    bias_strides: tuple[int, ...] = (0, 0, 0, 0)
    if bias is not None:
        if q.dtype is torch.float64 and bias.dtype is not q.dtype:  # Triton cannot compile that mixture
            bias = bias.double().log() if bias.dtype is torch.bool else bias.double()
        bias_strides = tuple([stride * (size > 1) for size, stride in zip(bias.shape, bias.stride(), strict=True)])
        extent |= extent_of(bias)

    scale, silu = float(weighting.scale), weighting.silu_scale is not None
    limits = [min(limit, key_tokens + 1) for limit in weighting[-3:]]
    query_bound, key_bound = min(queries.max_len, tokens), min(keys.max_len, key_tokens)
    key_width, value_width = (max(tuning.power_of_two(size, 256), 16) for size in (key_size, value_size))
    is_busy = bias is not None or weighting.dropout > 0
    tiles = attention_tiles(q, max(key_width, value_width), typical_length(queries), typical_length(keys), is_busy)
    arithmetic = arithmetic_for(q.dtype, "tf32x3")  # as in torch's own fused attention
    form = _form(
        key_size,
        value_size,
        key_width,
        value_width,
        heads // key_heads,
        alignment(low_bits, q.itemsize),
        arithmetic.wide,
        arithmetic.precision,
        queries.offsets is keys.offsets and (tokens, query_bound) == (key_tokens, key_bound),
        "start" if silu else weighting.causal,
        silu and (targets is not None or any(limits)),
        silu,
        weighting.dropout > 0,
        silu or bias is not None or not scale > 0,
        weighting.bias_tokens,
        (bias_strides[2] != 0, bias_strides[3] != 0),
    )
    threshold = dropout_threshold(weighting.dropout)
    numbers = (
        (heads, tokens, query_bound, key_tokens, key_bound),
        (*limits, threshold - (threshold >> 31 << 32)),  # the same bits, as a signed integer
        (scale, (1 if weighting.silu_scale is None else weighting.silu_scale) / (1 - weighting.dropout)),
        (*strides[:3], bias_strides, *strides[3:]),
    )
    return Plan(tuple(inputs), bias, numbers, form, tiles, extent)
