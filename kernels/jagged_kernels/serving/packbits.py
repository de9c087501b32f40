"""Pack flags eight to a byte, as one run or segment by segment."""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.runtime.packets import in_range
from jagged_kernels.runtime.row_search import bracket_rows, find_rows


@triton.jit
def _load_words(x_ptr: tl.tensor, word: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Aligned runs of 8 of the `count` bytes, each as one integer. Bytes outside are 0, and are not touched."""
    whole, lane = count // 8, tl.arange(0, 8)
    words = tl.load(x_ptr.to(tl.pointer_type(tl.uint64)) + word, mask=in_range(word, whole), other=0)
    rest = tl.load(x_ptr + whole * 8 + lane, mask=lane < count % 8, other=0)
    return tl.where(word == whole, tl.sum((rest != 0).to(tl.uint64) << (8 * lane).to(tl.uint64)), words)


@triton.jit
def _pack(words: tl.tensor, BIG: tl.constexpr) -> tl.tensor:
    """One bit for each byte of a word.

    Adding 127 carries any low bit of a byte into its highest. The product then moves eight such bits into the top
    byte; no two of its terms meet, so nothing carries.
    """
    LOW: tl.constexpr = 0x7F7F7F7F7F7F7F7F
    flags = (((words & LOW) + LOW) | words) >> 7 & 0x0101010101010101
    return (flags * (0x8040201008040201 if BIG else 0x0102040810204080) >> 56).to(tl.int32)


@triton.jit
def _pack_segments(
    x_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    new_indptr_ptr: tl.tensor,
    segment: tl.tensor,
    byte: tl.tensor,
    count: tl.tensor,
    BIG: tl.constexpr,
) -> tl.tensor:
    """These bytes of the result, given their segments. A segment starts anywhere, so a byte may draw on two words."""
    start, stop = tl.load(indptr_ptr + segment).to(count.dtype), tl.load(indptr_ptr + 1 + segment).to(count.dtype)
    done = byte - tl.load(new_indptr_ptr + segment).to(count.dtype)
    word, skipped = (start >> 3) + done, (8 * (start & 7)).to(tl.uint64)
    words = _load_words(x_ptr, word, count) >> skipped | _load_words(x_ptr, word + 1, count) << 8 << (56 - skipped)
    flags = tl.minimum(tl.maximum(stop - start - 8 * done, 0), 8).to(tl.int32)
    return _pack(words, BIG) & (0xFF00 >> flags if BIG else (1 << flags) - 1)


@kernel("x_ptr", unaligned="indptr_ptr")
@triton.jit
def _packbits_fwd_kernel(
    x_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    new_indptr_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    segments: tl.tensor,
    BIG: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x [count]`, of one byte each, to `out [size]`. A program owns BLOCK bytes of that, whatever their segments."""
    first = tl.program_id(0).to(size.dtype) * BLOCK
    byte = first + tl.arange(0, BLOCK)
    if indptr_ptr is None:
        packed = _pack(_load_words(x_ptr, byte, count), BIG)
    else:
        low, high = bracket_rows(new_indptr_ptr, first, first + BLOCK - 1, segments - 1, 64)
        if low == high:  # the same, with the segment's numbers as scalars
            packed = _pack_segments(x_ptr, indptr_ptr, new_indptr_ptr, low, byte, count, BIG)
        else:
            segment = find_rows(new_indptr_ptr, byte, low, high)
            packed = _pack_segments(x_ptr, indptr_ptr, new_indptr_ptr, segment, byte, count, BIG)
    tl.store(out_ptr + byte, packed.to(tl.uint8), mask=byte < size)


def choose_block(settings: tuning.Tuning) -> tuple[int, int]:
    """The bytes that a program writes, and its warps. Four bytes to a thread were fastest on an H100."""
    return settings.packets(16), settings.tile_warps


def packbits_fwd(
    x: torch.Tensor, size: int, big: bool, indptr: torch.Tensor | None = None, new_indptr: torch.Tensor | None = None
) -> torch.Tensor:
    """`size` bytes with a bit for each element of `x [n]`, which is bool, int8 or uint8. Spare bits are 0.

    With `indptr [B + 1]`, B > 0, each segment of `x` starts at the byte that `new_indptr` gives it.
    """
    out = x.new_empty(size, dtype=torch.uint8)
    if size:
        if not x.is_contiguous() or x.data_ptr() % 8:
            x = x.clone(memory_format=torch.contiguous_format)
        (block, warps), count = choose_block(tuning.active), x.numel()
        segments = 0 if indptr is None else indptr.numel() - 1
        _packbits_fwd_kernel.launch(
            tuning.ceil_div(size, block),
            (x, indptr, new_indptr, out),
            (count, size, segments),
            (big, block),
            warps,
            count | 8 * size | segments,
        )
    return out
