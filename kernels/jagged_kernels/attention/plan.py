"""From a call of attention to the arguments that its kernels share."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from jagged_kernels.attention.summary import summarise
from jagged_kernels.attention.tiles import Config
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention, Geometry, Scoring, Weighting, dropout_threshold
from jagged_kernels.common.tuning import Tile
from jagged_kernels.matmul.dot import Arithmetic, alignment, arithmetic_for, extent_of_geometry
from jagged_kernels.matmul.schedule import schedule
from jagged_kernels.matmul.tiles import attention_tiles, banded_tiles, decode_tile, typical_length
from jagged_kernels.runtime.devices import INTERPRETED, describe_device
from jagged_kernels.runtime.launch import Kernel, TooLarge

_FEW_QUERIES = 16
_config = functools.cache(Config)
_shortened: dict[tuple[Kernel, int, Config, Tile], Tile] = {}  # by device, what replaces a tile that is too large


class Plan(NamedTuple):
    numbers: tuple[Any, ...]
    config: Config
    tiles: tuple[Tile, ...]
    extent: int
    device: int
    shares: int  # into which `decode.py` divides the work of each key head; 0 if the call is not for it
    suits_hopper: bool  # and so goes to the kernels of `hopper/`

    def launch(
        self,
        kernel: Kernel,
        tile: Tile,
        call: Attention,
        of_keys: bool,
        before: tuple[Any, ...],
        after: tuple[Any, ...],
    ) -> None:
        """One program for each head and tile of the queries, or of the keys. The mask's summary and the schedule go
        between the other pointers.

        What a program holds stays in shared memory however lean its loop is, so a small card gets fewer lines.
        """
        key = kernel, self.device, self.config, tile
        tile, config = _shortened.get(key, tile), self.config
        held, heads = (call.keys, call.k.size(1)) if of_keys else (call.queries, call.q.size(1))
        while True:
            tiles = schedule(held, tile.lines)
            summary = summarise(call, before[1], config.same_rows, of_keys, tile.lines) if config.sparse else None
            programs, pointers = tiles.size(0) * heads, (*before, summary, tiles, *after)
            try:
                return kernel.launch(programs, pointers, self.numbers, (config, tile), tile.warps, self.extent)
            except TooLarge:
                if (shorter := tile.shorter()) is None:
                    raise
                tile = _shortened[key] = shorter


def plan_attention(call: Attention, *grad: torch.Tensor, joined: bool = False) -> tuple[tuple[Any, ...], Plan]:
    """The kernels' first four arguments, and the plan. Copies an input whose features do not lie side by side."""
    q, k, v, queries, keys, weighting, bias, _, targets, scoring = call
    inputs, dtype = (q, k, v, *grad), q.dtype
    geometries = tuple([(x.shape, x.stride()) for x in inputs])
    if any(strides[-1] != 1 for _, strides in geometries):
        inputs = tuple([x if x.stride(-1) == 1 else x.contiguous() for x in inputs])
        geometries = tuple([(x.shape, x.stride()) for x in inputs])
    if bias is not None and dtype is torch.float64 and bias.dtype is not dtype:  # Triton cannot compile that mixture
        bias = bias.double().log() if bias.dtype is torch.bool else bias.double()
    slopes = scoring and scoring.slopes
    plan = _plan(
        geometries,
        None if bias is None else (bias.shape, bias.stride(), bias.dtype is torch.bool),
        (keys.offsets.size(0) - 1, queries.max_len, keys.total, keys.max_len),
        None if queries.offsets is None else queries.offsets is keys.offsets,
        targets is not None,
        joined,
        weighting,
        scoring and (0 if slopes is None else slopes.size(0), *scoring[2:]),
        arithmetic_for(q, "tf32x3"),  # as in torch's own fused attention
        q.get_device(),
        tuning.active,
    )
    return (inputs, bias, slopes, targets), plan


@functools.lru_cache(maxsize=64)  # the layers of a model ask the same
def _plan(
    inputs: tuple[Geometry, ...],
    bias: tuple[torch.Size, tuple[int, ...], bool] | None,
    bounds: tuple[int, int, int, int],
    same_offsets: bool | None,
    has_targets: bool,
    joined: bool,
    weighting: Weighting,
    scoring: tuple[int, int, int, float] | None,
    arithmetic: Arithmetic,
    device: int,
    settings: tuning.Tuning,
) -> Plan:
    """`same_offsets` is None where the queries have none. `scoring` has the rows of slopes in the place of tensors."""
    (tokens, heads, key_size), (*pages, key_heads, value_size) = inputs[0][0], inputs[2][0]
    rows, query_bound, key_total, key_bound = bounds
    page_size, group = pages[1] if len(pages) == 2 else 0, heads // key_heads
    key_tokens = key_total * max(page_size, 1)
    query_bound, key_bound = min(query_bound, tokens), min(key_bound, key_tokens)
    strides = [(*own[-3:-1], *own[:-3]) for _, own in inputs]
    low_bits = functools.reduce(int.__or__, itertools.chain(*strides), key_size | value_size)
    stored_heads = heads + 2 * key_heads * joined
    extent = (tokens if page_size else max(tokens, key_tokens)) * stored_heads * max(key_size, value_size, 4)
    extent |= rows * heads | 4 * key_tokens | extent_of_geometry(*inputs)
    bias_strides: tuple[int, ...] = (0, 0, 0, 0)
    if bias is not None:
        bias_strides = tuple([stride * (size > 1) for size, stride in zip(*bias[:2], strict=True)])
        extent |= extent_of_geometry(bias[:2])

    scale, silu = float(weighting.scale), weighting.silu_scale is not None
    limits = [min(limit, key_tokens + 1) for limit in (weighting.window, weighting.context, weighting.full)]
    key_width, value_width = (max(tuning.power_of_two(size, 256), 16) for size in (key_size, value_size))
    slope_rows, left, right, softcap = scoring or (0, *Scoring()[2:])
    causal = "start" if silu else weighting.causal
    windowed = left >= 0 or (right >= 0 and causal is None)
    left, right = (tokens + key_tokens if side < 0 else min(side, tokens + key_tokens) for side in (left, right))
    right = 0 if causal else right

    width, bias_axes = max(key_width, value_width), (bias_strides[2] != 0, bias_strides[3] != 0)
    queries, keys = typical_length(rows, tokens, query_bound), typical_length(rows, key_tokens, key_bound)
    work = tokens * keys * heads * key_size
    # Without grouped heads, dividing the keys gains only where the longest row would outlast the others.
    is_decoding = len(inputs) == 3 and queries <= _FEW_QUERIES and keys >= settings.long_keys
    is_decoding &= not (silu or weighting.dropout)
    processors, shares, sparse = describe_device(device).processors, 0, False
    tiles: tuple[Tile, ...]
    if page_size or (is_decoding and (group > 1 or 8 * processors * key_bound > key_tokens * heads)):
        tile, programs = settings.decode_tile or decode_tile(
            device, arithmetic.itemsize, width, group * tuning.ceil_div(tokens, rows), page_size > 0
        )
        tiles, shares, bias_axes = (tile,), max(programs * processors // key_heads, 1), (True, True)
    else:
        sparse = all(bias_axes) and not weighting.bias_tokens and min(query_bound, key_bound) >= settings.summed_mask
        sparse &= work >= settings.summed_work
        has_extras = weighting.dropout > 0 or not (bias is None or (sparse and bias[2]))
        tiles = attention_tiles(device, arithmetic.itemsize, width, queries, keys, has_extras)
        if sparse or windowed:
            tiles = banded_tiles(device, arithmetic.itemsize, width, tiles, bias is not None and not bias[2])
        tiles = settings.attention_tiles or tiles
        if sparse or windowed:  # they have steps that need a mask at both ends
            tiles = tuple([tile._replace(split=False) for tile in tiles])
    config = _config(
        key_size=key_size,
        value_size=value_size,
        key_width=key_width,
        value_width=value_width,
        group=group,
        align=alignment(low_bits, arithmetic.itemsize),
        itemsize=arithmetic.itemsize,
        wide=arithmetic.wide,
        precision=arithmetic.precision,
        same_rows=bool(same_offsets) and (tokens, query_bound) == (key_tokens, key_bound),
        causal=causal or ("end" if windowed else None),
        windowed=windowed,
        ranked=silu and (has_targets or any(limits)),
        silu=silu,
        dropout=weighting.dropout > 0,
        capped=softcap > 0,
        alibi=slope_rows > 0,
        keeps_lse=scoring is not None,
        prescaled=silu or not (bias is None or bias[2]) or not scale > 0 or softcap > 0 or slope_rows > 0,
        bias_tokens=weighting.bias_tokens,
        bias_axes=bias_axes,
        sparse=sparse,
        page_size=page_size,
        one_query=same_offsets is None,
        joined=joined,
    )
    is_plain = not (config.prescaled or config.dropout or bias or scoring)
    has_tiles = arithmetic.itemsize == 2 and config.align == 8 and key_size == value_size and key_size in (64, 128, 256)
    # The copy engine's coordinates have 32 bits, of which keeping within a row takes one.
    is_addressable = all(0 < own[0] < 1 << 30 and heads * own[1] < 1 << 30 for own in strides)
    is_addressable &= max(tokens, key_tokens, rows) * heads < 1 << 30
    suits_hopper = is_plain and has_tiles and is_addressable and min(queries, keys) >= settings.hopper_row
    suits_hopper &= work >= settings.hopper_work
    suits_hopper &= describe_device(device).is_hopper and not INTERPRETED
    threshold = dropout_threshold(weighting.dropout)
    threshold -= threshold >> 31 << 32  # the same bits, as a signed integer
    numbers = (
        (heads, tokens, query_bound, key_total, key_bound),
        (*limits, threshold, right, left + right, heads * (slope_rows > 1)),
        (
            scale,
            (1 if weighting.silu_scale is None else weighting.silu_scale) / (1 - weighting.dropout),
            float(softcap),
        ),
        (*strides[:3], bias_strides, *strides[3:]),
    )
    return Plan(numbers, config, tiles, extent, device, shares, suits_hopper)
