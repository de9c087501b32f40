"""From a call of attention to the arguments that its three kernels share."""

import functools
from typing import Any, NamedTuple

import torch

from jagged_kernels.attention.tiles import Config
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention, Geometry, Ragged, Weighting, dropout_threshold
from jagged_kernels.common.tuning import Tile
from jagged_kernels.matmul.dot import Arithmetic, alignment, arithmetic_for, extent_of_geometry
from jagged_kernels.matmul.schedule import schedule
from jagged_kernels.matmul.tiles import attention_tiles, typical_length
from jagged_kernels.runtime.launch import Kernel, TooLarge

_config = functools.cache(Config)
_shortened: dict[tuple[Kernel, int, Config, Tile], Tile] = {}  # by device, what replaces a tile that is too large


class Plan(NamedTuple):
    numbers: tuple[Any, ...]
    config: Config
    tiles: tuple[Tile, ...]
    extent: int
    device: int

    def launch(
        self, kernel: Kernel, tile: Tile, held: Ragged, heads: int, before: tuple[Any, ...], after: tuple[Any, ...]
    ) -> None:
        """One program for each head and tile of the `held` side, whose schedule goes between the other pointers.

        What a program holds stays in shared memory however lean its loop is, so a small card gets fewer lines.
        """
        key = kernel, self.device, self.config, tile
        tile = _shortened.get(key, tile)
        while True:
            tiles = schedule(held, tile.lines)
            programs, pointers = tiles.size(0) * heads, (*before, tiles, *after)
            try:
                return kernel.launch(programs, pointers, self.numbers, (self.config, tile), tile.warps, self.extent)
            except TooLarge:
                if (shorter := tile.shorter()) is None:
                    raise
                tile = _shortened[key] = shorter


def plan_attention(call: Attention, *grad: torch.Tensor, joined: bool = False) -> tuple[tuple[Any, ...], Plan]:
    """The kernels' first three arguments, and the plan. Copies an input whose features do not lie side by side."""
    q, k, v, queries, keys, weighting, bias, _, targets = call
    inputs, dtype = (q, k, v, *grad), q.dtype
    geometries = tuple([(x.shape, x.stride()) for x in inputs])
    if any(strides[2] != 1 for _, strides in geometries):
        inputs = tuple([x if x.stride(2) == 1 else x.contiguous() for x in inputs])
        geometries = tuple([(x.shape, x.stride()) for x in inputs])
    if bias is not None and dtype is torch.float64 and bias.dtype is not dtype:  # Triton cannot compile that mixture
        bias = bias.double().log() if bias.dtype is torch.bool else bias.double()
    plan = _plan(
        geometries,
        None if bias is None else (bias.shape, bias.stride()),
        (queries.offsets.size(0) - 1, queries.max_len, keys.max_len),
        queries.offsets is keys.offsets,
        targets is not None,
        joined,
        weighting,
        arithmetic_for(q, "tf32x3"),  # as in torch's own fused attention
        q.get_device(),
        tuning.active,
    )
    return (inputs, bias, targets), plan


@functools.lru_cache(maxsize=64)  # the layers of a model ask the same
def _plan(
    inputs: tuple[Geometry, ...],
    bias: Geometry | None,
    bounds: tuple[int, int, int],
    same_offsets: bool,
    has_targets: bool,
    joined: bool,
    weighting: Weighting,
    arithmetic: Arithmetic,
    device: int,
    settings: tuning.Tuning,
) -> Plan:
    (tokens, heads, key_size), (key_tokens, key_heads, value_size) = inputs[0][0], inputs[2][0]
    rows, query_bound, key_bound = bounds[0], min(bounds[1], tokens), min(bounds[2], key_tokens)
    strides = [own[:2] for _, own in inputs]
    low_bits = functools.reduce(int.__or__, [token | head for token, head in strides], key_size | value_size)
    stored_heads = heads + 2 * key_heads * joined
    extent = max(tokens, key_tokens) * stored_heads * max(key_size, value_size, 4) | rows | extent_of_geometry(*inputs)
    bias_strides: tuple[int, ...] = (0, 0, 0, 0)
    if bias is not None:
        bias_strides = tuple([stride * (size > 1) for size, stride in zip(*bias, strict=True)])
        extent |= extent_of_geometry(bias)

    scale, silu = float(weighting.scale), weighting.silu_scale is not None
    limits = [min(limit, key_tokens + 1) for limit in (weighting.window, weighting.context, weighting.full)]
    key_width, value_width = (max(tuning.power_of_two(size, 256), 16) for size in (key_size, value_size))
    tiles = settings.attention_tiles or attention_tiles(
        device,
        arithmetic.itemsize,
        max(key_width, value_width),
        typical_length(rows, tokens, query_bound),
        typical_length(rows, key_tokens, key_bound),
        has_extras=bias is not None or weighting.dropout > 0,
    )
    config = _config(
        key_size=key_size,
        value_size=value_size,
        key_width=key_width,
        value_width=value_width,
        group=heads // key_heads,
        align=alignment(low_bits, arithmetic.itemsize),
        wide=arithmetic.wide,
        precision=arithmetic.precision,
        same_rows=same_offsets and (tokens, query_bound) == (key_tokens, key_bound),
        causal="start" if silu else weighting.causal,
        ranked=silu and (has_targets or any(limits)),
        silu=silu,
        dropout=weighting.dropout > 0,
        prescaled=silu or bias is not None or not scale > 0,
        bias_tokens=weighting.bias_tokens,
        bias_axes=(bias_strides[2] != 0, bias_strides[3] != 0),
        joined=joined,
    )
    threshold = dropout_threshold(weighting.dropout)
    numbers = (
        (heads, tokens, query_bound, key_tokens, key_bound),
        (*limits, threshold - (threshold >> 31 << 32)),  # the same bits, as a signed integer
        (scale, (1 if weighting.silu_scale is None else weighting.silu_scale) / (1 - weighting.dropout)),
        (*strides[:3], bias_strides, *strides[3:]),
    )
    return Plan(numbers, config, tiles, extent, device)
