"""Draw a token from each row, by rejection where there are filters."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Ragged, Settings
from jagged_kernels.common.serving import LEAST_UNIFORM, empty_results
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.serving.groups import (
    MAXIMA,
    SUMS,
    Distributions,
    Row,
    load_groups,
    load_summary,
    locate,
    locate_group,
    open_row,
    read_logit_scale,
    read_setting,
    read_top_k,
    sum_above,
    weigh,
)
from jagged_kernels.serving.lines import dense_lines
from jagged_kernels.serving.truncate import find_top_k_cutoff

_LEAST_UNIFORM = tl.constexpr(LEAST_UNIFORM)


@triton.jit
def _draw(
    row: Row,
    sums: tl.tensor,
    point: tl.tensor,
    cutoff: tl.tensor,
    top: tl.tensor,
    logit_scale: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """The entry above `cutoff` on whose weight `point` falls: its column and its value. `sums` are of those weights."""
    group, point = locate_group(sums, point)
    x = load_groups(row.data, row, group, PLAN)
    place = locate(tl.where(x > cutoff, weigh(x, top, logit_scale, PLAN), 0.0), point)
    return group * PLAN.group + place, tl.sum(tl.where(tl.arange(0, PLAN.group) == place, x, 0.0))


@kernel(unaligned="uniforms_ptr top_k_ptr top_p_ptr min_p_ptr temperature_ptr")
@triton.jit
def _draw_kernel(
    uniforms_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    min_p_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    success_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    rounds: tl.tensor,
    settings: tl.tuple,
    TOP_K_FIRST: tl.constexpr,
    SAMPLE: tl.constexpr,
    EARLY: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`uniforms [rounds, B]` to `tokens [B]` and `success [B]`, in float32. A program owns a row.

    A round draws among the entries above the cutoff, and the candidate becomes the cutoff. So the entries that decide
    whether it is allowed are the ones that the next round draws from, and one `sum_above` serves both.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row, every = open_row(scores_ptr, offsets_ptr, summary_ptr, shape, PLAN), tl.arange(0, PLAN.groups)
    k = read_top_k(top_k_ptr, settings[0], row)
    top_p = read_setting(top_p_ptr, settings[1], row, tl.float32)
    min_p = read_setting(min_p_ptr, settings[2], row, tl.float32)
    logit_scale = read_logit_scale(temperature_ptr, settings[3], row)
    uniform = tl.load(uniforms_ptr + row.index)

    sums = load_summary(row, SUMS, every, True, 0.0)
    maxima = load_summary(row, MAXIMA, every, True, PLAN.floor) if PLAN.logits or PLAN.filtered else sums
    cutoff, top, mass = tl.full((), PLAN.floor, tl.float32), tl.max(maxima), tl.full((), 1, tl.float32)
    if PLAN.logits:
        sums = tl.where(maxima > cutoff, sums * weigh(maxima, top, logit_scale, PLAN), 0.0)
        mass = tl.sum(sums)
    if SAMPLE:
        k = tl.where(k > 0, k, row.length)
    if TOP_K_FIRST:
        if (k > 0) & (k < row.length):
            cutoff = find_top_k_cutoff(row, maxima, k, PLAN)
            sums, count = sum_above(row, maxima > cutoff, cutoff, top, logit_scale, PLAN)
            if count >= k:
                mass = tl.sum(sums)
            k = row.length
    mass_limit = top_p * mass
    least_weight = min_p * weigh(top, top, logit_scale, PLAN)

    token, accepted, done = tl.full((), 0, tl.int32), tl.full((), 0, tl.int1), tl.full((), 0, rounds.dtype)
    while ~accepted & (cutoff < top) & (done < rounds):
        point = uniform.to(tl.float32)
        done += 1
        uniform = tl.load(uniforms_ptr + done.to(tl.int64) * tl.num_programs(0) + row.index, mask=done < rounds)
        if SAMPLE:
            # 0 takes the first token of any weight. That is for a greedy row, where only the largest have one.
            point = tl.where(logit_scale == float("inf"), 0.0, tl.where(point > 0, point, _LEAST_UNIFORM))
        token, cutoff = _draw(row, sums, point * mass, cutoff, top, logit_scale, PLAN)
        if PLAN.filtered:
            live = maxima > cutoff
            accepted = (weigh(cutoff, top, logit_scale, PLAN) >= least_weight) | (min_p <= 0)
            # If the live groups would fit the limits whole, they need not be read.
            fits = (tl.sum(tl.where(live, sums, 0.0)) < mass_limit) | (top_p >= 1)
            if ~(accepted & fits & (k >= row.length)):
                sums, count = sum_above(row, live, cutoff, top, logit_scale, PLAN)
                mass = tl.sum(sums)
                accepted &= ((mass < mass_limit) | (top_p >= 1)) & (count < k)
        else:
            accepted = ~accepted
    if SAMPLE:
        token = tl.where(row.length > 0, token, -1)
    tl.store(tokens_ptr + row.index, token)
    if success_ptr is not None:
        tl.store(success_ptr + row.index, accepted)


def draw_fwd(
    scores: torch.Tensor, axis: Ragged | None, uniforms: torch.Tensor, settings: Settings, logits: bool, mode: str
) -> list[torch.Tensor]:
    """Draw from `scores [B, V]`, or `[total]` on a ragged axis, with `uniforms [rounds, B]` or `[B]`.

    The mode "plain" gives int32 tokens. "joint" and "top_k_first" also give their success; without it a token is the
    last candidate, or 0. "sample" applies top-k first, unless k is below 1, and gives int64, with -1 for an empty row.
    """
    results = empty_results(uniforms, mode)
    if count := uniforms.shape[-1]:
        top_k_first = mode != "joint" and settings.has_top_k
        live = "few" if top_k_first else "many" if settings.can_reject else None
        rows, (by_row, for_all) = Distributions(dense_lines(scores), axis, logits, live), settings
        pointers = uniforms.contiguous(), *by_row, *(*results, None)[:2]
        rows.summarize(by_row[3], for_all[3])
        rows.launch_rows(
            _draw_kernel, pointers, (uniforms.numel() // count, tuple(for_all)), top_k_first, mode == "sample"
        )
    return results
