"""Attention of few queries to many keys, which lie in rows or in pages. It is bound by reading the keys.

A *unit* is one tile of a row's queries, with all the query heads that share a key head, so each key is read once. The
units of a key head, laid end to end by their cost, are divided into equal *shares*, one for each program. A program
finds its share from the lengths themselves, so the grid is fixed and a CUDA graph stays balanced as they grow. A unit
that lies in several shares leaves a partial state from each, and a second kernel merges those in their order.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.attention.plan import Plan, plan_attention
from jagged_kernels.attention.scores import (
    add_values,
    exponential,
    finish,
    initial_state,
    score,
    scoring_of,
    softmax_step,
)
from jagged_kernels.attention.tiles import INFINITY, head_of, key_range, load_tokens, row_of, visible
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention, empty_attention, without_keys
from jagged_kernels.common.serving import PageTable
from jagged_kernels.matmul.dot import dot, multiple
from jagged_kernels.matmul.schedule import start_and_length
from jagged_kernels.runtime.devices import can_start_early
from jagged_kernels.runtime.launch import TooLarge, kernel
from jagged_kernels.runtime.packets import in_range
from jagged_kernels.runtime.row_search import row_bounds

_UNIT_COST = tl.constexpr(2)  # the steps that starting and finishing a unit is worth
_LEAST_SHARE = tl.constexpr(4)


@triton.jit
def _extents(index_ptrs: tl.tuple, index: tl.tensor, shape: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """Where rows' queries start and how many they are, then the same for keys. Paged keys start at a table's entry."""
    query_offsets_ptr, key_offsets_ptr, last_page_len_ptr = index_ptrs[0], index_ptrs[1], index_ptrs[-1]
    if CONFIG.one_query:
        query_start, queries = index, index * 0 + 1
    else:
        query_start, queries = start_and_length(query_offsets_ptr, index, shape[1], shape[2])
    if CONFIG.page_size:
        key_start, stop = row_bounds(key_offsets_ptr, index, True, shape[3])
        filled = tl.minimum(tl.maximum(tl.load(last_page_len_ptr + index), 0), CONFIG.page_size).to(index.dtype)
        keys = tl.maximum((stop - key_start - 1) * CONFIG.page_size + filled, 0)
    else:
        key_start, keys = start_and_length(key_offsets_ptr, index, shape[3], shape[4])
    return query_start, queries, key_start, keys


@triton.jit
def _units(extents: tl.tuple, options: tl.tuple, CONFIG: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """How many units rows have, and the mean cost of one. A row without queries has one, to keep the walk even."""
    _, queries, _, keys = extents
    if CONFIG.causal == "end":
        keys = tl.maximum(keys - queries // 2, 0)
    elif CONFIG.causal == "start":
        keys = tl.minimum(keys, queries)
    if CONFIG.windowed:
        keys = tl.minimum(keys, options[5] + TILE.step)
    cost = tl.where(queries > 0, tl.cdiv(keys, TILE.step) + _UNIT_COST, 1)
    return tl.maximum(tl.cdiv(queries * CONFIG.group, TILE.lines), 1), cost


@triton.jit
def _claim_share(
    index_ptrs: tl.tuple,
    part: tl.tensor,
    sizes: tl.tuple,
    shape: tl.tuple,
    options: tl.tuple,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The size of a share, the first row of this one, and the cost of the rows before that."""
    rows, parts = sizes[0], sizes[1]
    ROWS: tl.constexpr = 32 * TILE.warps
    total = rows * 0
    for first in range(0, rows, ROWS):
        index = first + tl.arange(0, ROWS)
        units, cost = _units(_extents(index_ptrs, tl.minimum(index, rows - 1), shape, CONFIG), options, CONFIG, TILE)
        total += tl.sum(tl.where(index < rows, units * cost, 0))
    share = tl.maximum(tl.cdiv(total, parts), _LEAST_SHARE)
    row, before, is_open = rows * 0, total * 0, rows > 0
    while is_open:
        index = row + tl.arange(0, ROWS)
        units, cost = _units(_extents(index_ptrs, tl.minimum(index, rows - 1), shape, CONFIG), options, CONFIG, TILE)
        is_before = (index < rows) & (before + tl.cumsum(units * cost, 0) <= part * share)
        count = tl.sum(is_before.to(tl.int32))
        row, before, is_open = row + count, before + tl.sum(tl.where(is_before, units * cost, 0)), count == ROWS
    return share, row, before


@triton.jit
def _load_lines(ptr: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, WIDTH)[None, :]
    return tl.load(ptr[:, None] + feature, real[:, None] & (feature < SIZE), 0.0)


@triton.jit
def _store_results(
    state: tl.tuple, result_ptrs: tl.tuple, place: tl.tuple, shape: tl.tuple, factors: tl.tuple, CONFIG: tl.constexpr
) -> None:
    out_ptr, statistics_ptr = result_ptrs
    token, head, real = place
    out, feature = finish(state, statistics_ptr, place, shape, factors, CONFIG), tl.arange(0, CONFIG.value_width)
    ptr = out_ptr + ((token * shape[0] + head) * CONFIG.value_size)[:, None] + feature[None, :]
    tl.store(ptr, out.to(out_ptr.dtype.element_ty), real[:, None] & (feature < CONFIG.value_size)[None, :])


@triton.jit
def _partial_ptrs(
    partials_ptr: tl.tensor, line: tl.tensor, sizes: tl.tuple, CONFIG: tl.constexpr, LINES: tl.constexpr
) -> tl.tuple:
    """Where these lines of `partials` keep their weighted values, their highest scores and their sums."""
    lines = sizes[2] * (2 * LINES)
    scalars_ptr = partials_ptr + lines * CONFIG.value_width + line
    return partials_ptr + line * CONFIG.value_width, scalars_ptr, scalars_ptr + lines


@kernel(unaligned="query_offsets_ptr key_offsets_ptr last_page_len_ptr pages_ptr")
@triton.jit
def _decode_fwd_kernel(
    inputs: tl.tuple,
    bias_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    query_offsets_ptr: tl.tensor,
    key_offsets_ptr: tl.tensor,
    last_page_len_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    result_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    sizes: tl.tuple,
    shape: tl.tuple,
    options: tl.tuple,
    factors: tl.tuple,
    strides: tl.tuple,
    LEADS: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`inputs` q, k and v to the results of `attention_fwd`, or for units that are split to `partials`.

    `sizes` counts the rows, the shares of a key head, the programs and the cache's pages. A program owns one share. Of
    its two partial states, the first continues a unit and the second begins one, which `splits [programs, 4]`
    describes: its number of shares, its row's first token and lines, and its first line. Sums are float32 or wider.
    """
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    if CONFIG.page_size:
        index_ptrs = key_offsets_ptr if CONFIG.one_query else query_offsets_ptr, key_offsets_ptr, last_page_len_ptr
    else:
        index_ptrs = query_offsets_ptr, key_offsets_ptr  # type: ignore[assignment]
    program, key_heads = tl.program_id(0).to(shape[0].dtype), shape[0] // CONFIG.group
    part, key_head, scale = program // key_heads, program % key_heads, factors[0].to(CONFIG.wide)
    tl.store(splits_ptr + 4 * program, 0)
    share, index, before = _claim_share(index_ptrs, part, sizes, shape, options, CONFIG, TILE)
    done, end = part * share, (part + 1) * share
    while (done < end) & (index < sizes[0]):
        extents = _extents(index_ptrs, index, shape, CONFIG)
        row = row_of(index, extents, None, options, CONFIG)
        units, cost = _units(extents, options, CONFIG, TILE)
        unit = (done - before) // cost
        unit_start = before + unit * cost
        reach = tl.minimum(unit_start + cost, end)

        # Under a causal mask the tiles grow, so they are taken from both ends in turn.
        top = tl.where(unit % 2 == 0, unit // 2, units - 1 - unit // 2) * TILE.lines
        line = top + tl.arange(0, TILE.lines)
        query, head = line // CONFIG.group, key_head * CONFIG.group + line % CONFIG.group
        token, real = row.query_start + query, query < row.queries
        q_ptr = inputs[0] + token * multiple(strides[0][0], CONFIG.align) + head * multiple(strides[0][1], CONFIG.align)
        q = _load_lines(q_ptr, real, CONFIG.key_size, CONFIG.key_width)
        low, _, _, high = key_range(top // CONFIG.group, (top + TILE.lines - 1) // CONFIG.group + 1, row, CONFIG, TILE)
        steps = tl.where(row.queries > 0, tl.cdiv(tl.maximum(high - low, 0), TILE.step), 0)
        high = low + (reach - unit_start) * steps // cost * TILE.step
        low += (done - unit_start) * steps // cost * TILE.step

        scoring = scoring_of(bias_ptr, slopes_ptr, row, head[:, None], (options, factors, strides), CONFIG)
        state = initial_state(sinks_ptr, head, done == unit_start, scale, TILE.lines, CONFIG)
        keys = head_of(inputs[1], strides[1], 0 if CONFIG.page_size else row.key_start, row.keys, key_head, CONFIG)
        values = head_of(inputs[2], strides[2], 0 if CONFIG.page_size else row.key_start, row.keys, key_head, CONFIG)
        for first in tl.range(low, high, TILE.step, num_stages=TILE.stages):
            key = first + tl.arange(0, TILE.step)
            seen = visible(query[:, None], key[None, :], row, CONFIG)
            if CONFIG.page_size:
                page = tl.load(pages_ptr + row.key_start + key // CONFIG.page_size, key < row.keys, 0)
                found = in_range(page, sizes[3]) & (key < row.keys)
                page, slot = page.to(index.dtype), key % CONFIG.page_size
                k_ptr = keys.ptr + (page * multiple(strides[1][2], CONFIG.align) + slot * keys.stride)
                v_ptr = values.ptr + (page * multiple(strides[2][2], CONFIG.align) + slot * values.stride)
                k = _load_lines(k_ptr, found, CONFIG.key_size, CONFIG.key_width)
                v = _load_lines(v_ptr, found, CONFIG.value_size, CONFIG.value_width)
            else:
                k = load_tokens(keys, first, TILE.step, CONFIG.key_size, CONFIG.key_width, True)
                v = load_tokens(values, first, TILE.step, CONFIG.value_size, CONFIG.value_width, True)
            scores = score(dot(q, k.T, None, CONFIG), query, key, scoring, 1, CONFIG)[0]
            weights, state = softmax_step(state, tl.where(seen, scores, -INFINITY), scale, CONFIG)
            state = add_values(state, weights, v, CONFIG)

        if reach - done == cost:
            _store_results(state, result_ptrs, (token, head, real), shape, factors, CONFIG)
        else:
            held = (2 * program + (done == unit_start).to(program.dtype)) * TILE.lines + tl.arange(0, TILE.lines)
            out_ptr, max_ptr, total_ptr = _partial_ptrs(partials_ptr, held, sizes, CONFIG, TILE.lines)
            tl.store(out_ptr[:, None] + tl.arange(0, CONFIG.value_width)[None, :], state[0], real[:, None])
            tl.store(max_ptr, state[1], real)
            tl.store(total_ptr, state[2], real)
            if done == unit_start:
                tl.store(splits_ptr + 4 * program, (unit_start + cost - 1) // share - part + 1)
                tl.store(splits_ptr + 4 * program + 1, row.query_start)
                tl.store(splits_ptr + 4 * program + 2, row.queries * CONFIG.group)
                tl.store(splits_ptr + 4 * program + 3, top)
        done = reach
        if done == before + units * cost:
            index, before = index + 1, done


@kernel()
@triton.jit
def _decode_merge_kernel(
    result_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    sizes: tl.tuple,
    shape: tl.tuple,
    factors: tl.tuple,
    EARLY: tl.constexpr,
    CONFIG: tl.constexpr,
    LINES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program owns a few of the LINES of the unit that one share began, and adds several partial states at a step.

    Their order is fixed, so the result is deterministic.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
    number, key_heads = tl.program_id(0).to(shape[0].dtype), shape[0] // CONFIG.group
    program, scale = number % sizes[2], factors[0].to(CONFIG.wide)
    entry, held = splits_ptr + 4 * program, number // sizes[2] * TILE.lines + tl.arange(0, TILE.lines)
    count, query_start = tl.load(entry).to(number.dtype), tl.load(entry + 1).to(number.dtype)
    line = tl.load(entry + 3).to(number.dtype) + held
    real = (line < tl.load(entry + 2)) & (count > 0)
    out, max_score, total = initial_state(None, 0, False, scale, TILE.lines, CONFIG)
    for first in range(0, count, TILE.step):
        part = first + tl.arange(0, TILE.step)[:, None]
        lines = (2 * (program + part * key_heads) + (part == 0).to(part.dtype)) * LINES + held[None, :]
        out_ptr, max_ptr, total_ptr = _partial_ptrs(partials_ptr, lines, sizes, CONFIG, LINES)
        exists = (part < count) & real[None, :]
        outs = tl.load(out_ptr[:, :, None] + tl.arange(0, CONFIG.value_width)[None, None, :], exists[:, :, None], 0.0)
        maxima, totals = tl.load(max_ptr, exists, -INFINITY), tl.load(total_ptr, exists, 0.0)
        earlier, max_score = max_score, tl.maximum(max_score, tl.max(maxima, 0))
        finite = tl.where(max_score == -INFINITY, 0, max_score)
        weights = exponential(maxima - finite[None, :], 0.0, scale, CONFIG)
        decay = exponential(earlier - finite, 0.0, scale, CONFIG)
        out = out * decay[:, None] + tl.sum(outs * weights[:, :, None], 0)
        total = total * decay + tl.sum(totals * weights, 0)
    place = query_start + line // CONFIG.group, program % key_heads * CONFIG.group + line % CONFIG.group, real
    _store_results((out, max_score, total), result_ptrs, place, shape, factors, CONFIG)


def _most_cost(call: Attention, group: int, rows: int, tile: tuning.Tile) -> int:
    """A bound on the cost of all units, and on the square of one's."""
    cost = call.keys.max_len // tile.step + 2 * _UNIT_COST.value
    return max(rows + call.q.size(0) * group // tile.lines, cost) * cost


def decode(
    call: Attention, shared: tuple[Any, ...], plan: Plan, results: tuple[torch.Tensor, ...], table: PageTable | None
) -> None:
    """Fill the `results` of `attention_fwd`, for a plan that has `shares`."""
    (inputs, bias, slopes, _), config, (shape, _, factors, _) = shared, plan.config, plan.numbers
    programs, early = plan.shares * shape[0] // config.group, can_start_early(call.q.device)
    sizes = call.keys.offsets.size(0) - 1, plan.shares, programs, call.k.size(0)
    indices = None if config.one_query else call.queries.offsets, call.keys.offsets
    pages = (table.last_page_len, table.indices) if table else (None, None)
    pointers = inputs, bias, slopes, call.scoring and call.scoring.sinks, *indices, *pages, results
    splits = call.q.new_empty((programs, 4), dtype=torch.int64)
    tile = plan.tiles[0]
    while True:
        partials = results[1].new_empty(programs * 2 * tile.lines * (config.value_width + 2))
        extent = plan.extent | partials.numel() | _most_cost(call, config.group, sizes[0], tile)
        launch = functools.partial(_decode_fwd_kernel.launch, programs, (*pointers, partials, splits))
        try:
            launch((sizes, *plan.numbers), (early, config, tile), tile.warps, extent)
            break
        except TooLarge:
            if (shorter := tile.shorter()) is None:
                raise
            tile = shorter
    merge = tuning.active.merge_tile
    merge = merge._replace(lines=merge.lines * tile.lines // 16, step=merge.step * 16 // tile.lines)
    _decode_merge_kernel.launch(
        programs * tuning.ceil_div(min(shape[2] * config.group, tile.lines), merge.lines),
        (results, partials, splits),
        (sizes, shape, factors),
        (early, config, tile.lines, merge),
        merge.warps,
        extent,
    )


def paged_attention_fwd(call: Attention, table: PageTable) -> tuple[torch.Tensor, torch.Tensor]:
    """`attention_fwd`, where k and v are caches `[N, P, Hk, D]`, and the keys' offsets cut the table's page numbers.

    A page that is not in the cache is read as zeros. Queries that no row claims give 0.
    """
    results = empty_attention(call)
    is_idle = not (call.q.numel() and call.k.numel() and table.indices.numel() and table.last_page_len.numel())
    if is_idle or call.queries.offsets is not None:
        without_keys(call, *results)
    if not is_idle:
        decode(call, *plan_attention(call), results, table)
    return results
