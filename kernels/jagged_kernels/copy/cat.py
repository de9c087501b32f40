"""Concatenate plain tensors. A launch has two or eight slots, so a new input count does not compile anew."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import as_matrix, common_vector, divmod_block, packet_lanes, store_block

MOST_SLOTS = 8


@kernel("sources_ptr", "out_ptr")
@triton.jit
def _cat_fwd_kernel(
    sources_ptr: tl.tuple,
    out_ptr: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    starts: tl.tuple,
    strides: tl.tuple,
    out_stride: tl.tensor,
    FLAT: tl.constexpr,
    SLOTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`count` matrices `[height, w_k]` side by side into `out [height, width]`; sizes are in packets.

    A program owns BLOCK consecutive packets of the output and picks a source for each, so that even
    one-element inputs are written as whole cache lines.
    """
    first = tl.program_id(0).to(width.dtype) * BLOCK
    line, column = divmod_block(first, width, BLOCK)
    source = sources_ptr[0] + tl.full((BLOCK,), 0, tl.int32)
    stride = strides[0] + tl.full((BLOCK,), 0, tl.int32)
    for slot in tl.static_range(1, SLOTS):
        if slot < count:
            reached = column >= starts[slot]
            source = tl.where(reached, sources_ptr[slot] - starts[slot] * VECTOR, source)
            stride = tl.where(reached, strides[slot], stride)
    inside = (line < height)[:, None]
    data = tl.load(packet_lanes(source[:, None], (line * stride + column) * VECTOR, VECTOR), mask=inside)
    if FLAT:
        store_block(out_ptr, first, height * width, data, VECTOR, BLOCK)
    else:
        tl.store(packet_lanes(out_ptr, (line * out_stride + column) * VECTOR, VECTOR), data, mask=inside)


def cat_fwd(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """`torch.cat` for tensors of one dtype and rank, with `dim` not negative. Bit-exact."""
    shape = list(tensors[0].shape)
    shape[dim] = sum([tensor.shape[dim] for tensor in tensors])
    out = tensors[0].new_empty(*shape)
    if not out.numel():
        return out
    height = (math.prod(shape[:dim]),)
    sources = [as_matrix(tensor, height) for tensor in tensors if tensor.numel()]
    target, column = as_matrix(out, height), 0
    for index in range(0, len(sources), MOST_SLOTS):
        group = sources[index : index + MOST_SLOTS]
        widths = tuple([source.shape[1] for source in group])
        _launch(group, widths, target if len(sources) <= MOST_SLOTS else target.narrow(1, column, sum(widths)))
        column += sum(widths)
    return out


def _launch(sources: list[torch.Tensor], widths: tuple[int, ...], out: torch.Tensor) -> None:
    height, settings = out.shape[0], tuning.active
    strides = tuple([tensor.stride()[0] * (height > 1) for tensor in (*sources, out)])
    spare, width, layout, constants = _plan(widths, strides, out.itemsize, settings)
    _cat_fwd_kernel.launch(
        tuning.ceil_div(height * width, constants[-1]),
        ((*sources, *[out] * spare), out),
        (len(sources), height, width, *layout),
        constants,
        settings.tile_warps,
        extent_of(*sources, out),
    )


@functools.lru_cache(maxsize=256)
def _plan(widths: tuple[int, ...], strides: tuple[int, ...], itemsize: int, settings: tuning.Tuning) -> tuple[Any, ...]:
    """The unused slots, the width, the starts and strides, and the constants. The output's stride comes last."""
    slots = 2 if len(widths) <= 2 else MOST_SLOTS
    vector, unused = common_vector(itemsize, *widths, *strides), (0,) * (slots - len(widths))
    *starts, width = itertools.accumulate([size // vector for size in widths], initial=0)
    *steps, out_step = [stride // vector for stride in strides]
    constants = out_step in (0, width), slots, vector, settings.packets(vector * itemsize)
    return len(unused), width, ((*starts, *unused), (*steps, *unused), out_step), constants
