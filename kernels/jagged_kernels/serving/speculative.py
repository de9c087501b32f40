"""Verify a chain of draft tokens. Of all its distributions, only the two at the first rejection are read whole."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Ragged
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import in_range
from jagged_kernels.serving.groups import (
    SCRATCH,
    SUMS,
    Distributions,
    Row,
    load_groups,
    load_summary,
    locate,
    locate_group,
    open_chunk,
    open_row,
    store_summary,
)
from jagged_kernels.serving.lines import dense_lines

_DRAFT_BLOCK = tl.constexpr(32)  # draft tokens verified at a time


@triton.jit
def _first_rejection(
    row: Row, draft_ptr: tl.tensor, ids_ptr: tl.tensor, uniforms_ptr: tl.tensor, chain: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """The number of accepted tokens, and where the draft's and the target's distributions after them start.

    A row stride below 0 says that the draft is jagged, like the target.
    """
    drafts, draft_row_stride, draft_stride, target_stride = chain
    draft_ptr += multiple(tl.where(draft_row_stride < 0, row.start, row.index * draft_row_stride), PLAN.vector)
    accepted, first = drafts, tl.zeros_like(drafts)
    while first < accepted:
        position = first + tl.arange(0, _DRAFT_BLOCK)
        token = tl.load(ids_ptr + row.index * drafts + position, mask=position < drafts, other=-1)
        uniform = tl.load(uniforms_ptr + row.index * (drafts + 1) + position, mask=position < drafts).to(tl.float32)
        exists = (position < drafts) & in_range(token.to(tl.int64), row.length)
        draft = tl.load(draft_ptr + position * draft_stride + token, mask=exists, other=0).to(tl.float32)
        target = tl.load(row.data + position * target_stride + token, mask=exists, other=0).to(tl.float32)
        passes = (uniform * draft < target) & (target > 0)
        accepted = tl.minimum(accepted, tl.min(tl.where(passes, drafts, position)))
        first += _DRAFT_BLOCK
    draft_ptr += multiple(accepted * draft_stride, PLAN.vector)
    return accepted, draft_ptr, row.data + multiple(accepted * target_stride, PLAN.vector)


@triton.jit
def _weights(
    row: Row, draft_ptr: tl.tensor, target_ptr: tl.tensor, group: tl.tensor, rejected: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """What the target has beyond a rejected draft, and the target itself."""
    target = load_groups(target_ptr, row, group, PLAN)
    excess = target - load_groups(draft_ptr, row, tl.where(rejected, group, row.groups), PLAN)
    return tl.where((excess > 0) & (target > 0), excess, 0.0), tl.where(target > 0, target, 0.0)


@kernel("chain", unaligned="ids_ptr uniforms_ptr")
@triton.jit
def _excess_kernel(
    draft_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    target_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    chain: tl.tuple,
    LEADS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Store the float32 sums of both `_weights` for a chunk's groups. Each program verifies the drafts for itself."""
    if LEADS:
        tl.extra.cuda.gdc_launch_dependents()
    row, group = open_chunk(target_ptr, chunks_ptr, summary_ptr, shape, PLAN)
    accepted, draft, target = _first_rejection(row, draft_ptr, ids_ptr, uniforms_ptr, chain, PLAN)
    excess, whole = _weights(row, draft, target, group, accepted < chain[0], PLAN)
    store_summary(row, SUMS, group, tl.sum(excess, 1))
    store_summary(row, SCRATCH, group, tl.sum(whole, 1))


@kernel("chain", unaligned="ids_ptr uniforms_ptr")
@triton.jit
def _verify_kernel(
    draft_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    target_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    shape: tl.tuple,
    chain: tl.tuple,
    EARLY: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """`out [B, n + 1]`: the accepted tokens, one that is drawn, then -1. A program owns a row."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row, every, drafts = (
        open_row(target_ptr, offsets_ptr, summary_ptr, shape, PLAN),
        tl.arange(0, PLAN.groups),
        chain[0],
    )
    accepted, draft, target = _first_rejection(row, draft_ptr, ids_ptr, uniforms_ptr, chain, PLAN)
    uniform = tl.load(uniforms_ptr + row.index * (drafts + 1) + tl.minimum(accepted + 1, drafts)).to(tl.float32)
    sums = load_summary(row, SUMS, every, True, 0.0)
    has_excess = tl.sum(sums) > 0
    sums = tl.where(has_excess, sums, load_summary(row, SCRATCH, every, True, 0.0))
    group, point = locate_group(sums, uniform * tl.sum(sums))
    excess, whole = _weights(row, draft, target, group, accepted < drafts, PLAN)
    drawn = group * PLAN.group + locate(tl.where(has_excess, excess, whole), point)
    for first in range(0, drafts + 1, _DRAFT_BLOCK):
        position = first + tl.arange(0, _DRAFT_BLOCK)
        token = tl.load(ids_ptr + row.index * drafts + position, mask=position < accepted, other=-1).to(tl.int32)
        tl.store(
            out_ptr + row.index * (drafts + 1) + position,
            tl.where(position == accepted, drawn, token),
            mask=position <= drafts,
        )


def verify_fwd(
    draft: torch.Tensor, ids: torch.Tensor, uniforms: torch.Tensor, target: torch.Tensor, axis: Ragged | None
) -> torch.Tensor:
    """`draft [B, n, V]`, `ids [B, n]`, `uniforms [B, n + 1]` and `target [B, n + 1, V]` to int32 `[B, n + 1]`.

    On a ragged axis the distributions are `[n, total]` and `[n + 1, total]`.
    """
    out = ids.new_empty(uniforms.shape, dtype=torch.int32)
    if out.numel():
        draft, target = dense_lines(draft), dense_lines(target)
        operands = draft, ids.contiguous(), uniforms.contiguous()
        chain = ids.size(1), draft.stride(0) if axis is None else -1, draft.stride(-2), target.stride(-2)
        rows = Distributions(target, axis, False, None, draft)
        rows.launch_chunks(_excess_kernel, operands, (chain,))
        rows.launch_rows(_verify_kernel, (*operands, out), (chain,))
    return out
