"""Concatenate plain tensors. A launch has two or eight slots, so a new input count does not compile anew."""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from jagged_kernels import tuning
from jagged_kernels.launch import extent_of, kernel
from jagged_kernels.packets import as_matrix, as_words, common_vector, divide_span, packet_lanes, store_span

MOST_SLOTS = 8


@kernel("sources_ptr", "out_ptr")
@triton.jit
def _cat_fwd_kernel(
    sources_ptr,
    out_ptr,
    count,
    height,
    width,
    starts,
    strides,
    out_stride,
    FLAT: tl.constexpr,
    SLOTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`count` matrices `[height, w_k]` side by side into `out [height, width]`; sizes are in packets.

    A program owns BLOCK consecutive packets of the output and picks a source for each, so that even
    one-element inputs are written as whole cache lines.
    """
    first = tl.program_id(0).to(width.dtype) * BLOCK
    line, column = divide_span(first, width, BLOCK)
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
        store_span(out_ptr, first, height * width, data, VECTOR, BLOCK)
    else:
        tl.store(packet_lanes(out_ptr, (line * out_stride + column) * VECTOR, VECTOR), data, mask=inside)


def cat_fwd(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """`torch.cat` for tensors of one dtype and rank, with `dim` not negative. Bit-exact."""
    shape = list(tensors[0].shape)
    shape[dim] = sum([tensor.size(dim) for tensor in tensors])
    out = tensors[0].new_empty(shape)
    if not out.numel():
        return out
    height = math.prod(shape[:dim])
    sources = [as_matrix(as_words(tensor), (height,)) for tensor in tensors if tensor.numel()]
    target = as_matrix(as_words(out), (height,))
    column = 0
    for index in range(0, len(sources), MOST_SLOTS):
        group = sources[index : index + MOST_SLOTS]
        widths = [source.size(1) for source in group]
        _launch(group, widths, target if len(sources) <= MOST_SLOTS else target.narrow(1, column, sum(widths)))
        column += sum(widths)
    return out


def _launch(sources: list[torch.Tensor], widths: list[int], out: torch.Tensor) -> None:
    slots = 2 if len(sources) <= 2 else MOST_SLOTS
    height, itemsize, spare = out.size(0), out.itemsize, slots - len(sources)
    strides = [tensor.stride(0) if height > 1 else 0 for tensor in (*sources, out)]
    vector = common_vector(itemsize, *widths, *strides)
    *starts, width = itertools.accumulate([size // vector for size in widths], initial=0)
    *strides, out_stride = [stride // vector for stride in strides]
    block = tuning.active.packets(vector * itemsize)
    _cat_fwd_kernel.launch(
        tuning.ceil_div(height * width, block),
        ((*sources, *[out] * spare), out),
        (len(sources), height, width, (*starts, *[0] * spare), (*strides, *[0] * spare), out_stride),
        (out.is_contiguous(), slots, vector, block),
        tuning.active.warps,
        extent_of(*sources, out),
    )
