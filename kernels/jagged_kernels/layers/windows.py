"""Sliding windows over each channel on its own: depthwise convolution and pooling. `common/taps.py` lists the ops.

No padding is stored. A tap outside its row is masked, and neighbouring windows share their reads through the cache.
Sums are in float32 or wider, and in a fixed order.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.taps import Taps
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.runtime.packets import (
    as_matrix,
    common_vector,
    in_range,
    load_packets,
    split_packets,
    store_block,
)
from jagged_kernels.runtime.row_search import bracket_rows, find_rows, row_bounds, token_rows

_TAPS_AT_ONCE = 4  # whose sums a thread of `_filter_bwd_kernel` holds
_FILTER_PROGRAMS = 768  # as many as an H100 runs at once


@triton.jit
def _locate(
    offsets_ptr: tl.tensor, source_offsets_ptr: tl.tensor, token: tl.tensor, row: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    """Each token's position and its row's length; then where that row starts in the source, and its length there."""
    total, source_total, rows = shape[:3]
    start, stop = row_bounds(offsets_ptr, row, (token < total) & in_range(row, rows), total)
    source_start, source_stop = row_bounds(source_offsets_ptr, row, in_range(token - start, stop - start), source_total)
    return token - start, stop - start, source_start, source_stop - source_start


@triton.jit
def _own_packets(
    offsets_ptr: tl.tensor, source_offsets_ptr: tl.tensor, shape: tl.tuple, SCALAR: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The first of a program's BLOCK packets of the result, each one's place in its token, and what `_locate` gives."""
    total, _, rows, width = shape[:4]
    first = tl.program_id(0).to(total.dtype) * BLOCK
    token, packet = split_packets(first, width, SCALAR, BLOCK)
    row = token_rows(None, offsets_ptr, token, first // width, (first + BLOCK - 1) // width, total, rows, True)
    position, length, source_start, source_length = _locate(offsets_ptr, source_offsets_ptr, token, row, shape)
    return first, packet, position, length, source_start, source_length


@triton.jit
def _count(begin: tl.tensor, length: tl.tensor, size: tl.tensor, before: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """What the mean of the window that has its tap 0 at `begin` divides by."""
    margin = before if OP == "padded_mean" else 0
    return tl.maximum(tl.minimum(begin + size, length + margin) - tl.maximum(begin, -margin), 1)[:, None]


@kernel()
@triton.jit
def _windows_fwd_kernel(
    values_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    geometry: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    SCALAR: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`values [T, C]` and `filters [size, C]` to a contiguous `out [W, C]`. A program owns BLOCK packets of that."""
    total, _, _, width, values_stride = shape
    size, stride, dilation, before, low, high = geometry
    first, packet, window, _, start, length = _own_packets(window_offsets_ptr, offsets_ptr, shape, SCALAR, BLOCK)
    begin, lane, always = window * stride - before, packet * VECTOR, packet >= 0
    result = tl.full((BLOCK, VECTOR), -float("inf") if OP == "max" else 0, COMPUTE)
    result += load_packets(bias_ptr, lane, always, COMPUTE, VECTOR)
    winner = tl.broadcast_to(((tl.maximum(-begin, 0) + dilation - 1) // dilation)[:, None], (BLOCK, VECTOR))
    for tap in range(low, high):
        position = begin + tap * dilation
        real = in_range(position, length)
        x = load_packets(values_ptr, (start + position) * values_stride + lane, real, COMPUTE, VECTOR)
        if OP == "max":
            wins = real[:, None] & ((x > result) | (x != x))
            result, winner = tl.where(wins, x, result), tl.where(wins, tap, winner)
        elif OP == "convolve":
            result += x * load_packets(filters_ptr, tap * width * VECTOR + lane, always, COMPUTE, VECTOR)
        else:
            result += x
    if OP == "max":
        store_block(winners_ptr, first, total * width, winner, VECTOR, BLOCK)
    elif OP != "convolve":
        result /= _count(begin, length, size, before, OP).to(COMPUTE)
    store_block(out_ptr, first, total * width, result, VECTOR, BLOCK)


@kernel()
@triton.jit
def _windows_bwd_kernel(
    grad_ptr: tl.tensor,
    operand_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shape: tl.tuple,
    geometry: tl.tuple,
    OP: tl.constexpr,
    STEP: tl.constexpr,
    COMPUTE: tl.constexpr,
    SCALAR: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad [W, C]` to a contiguous `out [T, C]`. A program owns BLOCK packets, and visits the windows that read them.

    A STEP is a "window", where those are fewer than the taps; a "tap"; or a "strided tap", which may have no window.
    """
    total, _, _, width, grad_stride = shape
    size, stride, dilation, before, low, high = geometry
    first, packet, position, length, start, windows = _own_packets(
        offsets_ptr, window_offsets_ptr, shape, SCALAR, BLOCK
    )
    reach, lane = position + before, packet * VECTOR
    last = tl.minimum(reach // stride, windows - 1)
    result = tl.zeros((BLOCK, VECTOR), COMPUTE)
    for step in range(low, high):
        if STEP == "window":
            window = last - step
            tap = reach - window * stride
            real = (window >= 0) & (tap < size)
        else:
            tap, window = step + packet * 0, reach - step * dilation
            if STEP == "strided tap":
                window = tl.where(window % stride == 0, window // stride, -1)
            real = window >= 0
        real &= in_range(window, windows)
        grad = load_packets(grad_ptr, (start + window) * grad_stride + lane, real, COMPUTE, VECTOR)
        if OP == "max":
            winner = load_packets(operand_ptr, (start + window) * width * VECTOR + lane, real, tap.dtype, VECTOR)
            result += tl.where(winner == tap[:, None], grad, 0)
        elif OP == "convolve":
            result += grad * load_packets(operand_ptr, step * width * VECTOR + lane, real, COMPUTE, VECTOR)
        else:
            result += grad * (1 / _count(window * stride - before, length, size, before, OP).to(COMPUTE))
    store_block(out_ptr, first, total * width, result, VECTOR, BLOCK)


@kernel()
@triton.jit
def _filter_bwd_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    shape: tl.tuple,
    geometry: tl.tuple,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PACKETS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`grad [W, C]` and `values [T, C]` to `sums [chunks, C * size + C]`: a filter's gradient, and then its bias's.

    A program owns TAPS taps and PACKETS packets, over one chunk of the windows.
    """
    total, _, rows, width, values_stride, grad_stride, chunk = shape
    size, stride, dilation, before, low, high = geometry
    COMPUTE: tl.constexpr = sums_ptr.dtype.element_ty
    program, passes, tiles = tl.program_id(0).to(total.dtype), tl.cdiv(high - low, TAPS), tl.cdiv(width, PACKETS)
    first_tap, part = low + program % passes * TAPS, program // passes // tiles
    packet = (program // passes % tiles * PACKETS + tl.arange(0, PACKETS))[None, :]
    lane, owned, first = packet * VECTOR, packet < width, part * chunk
    low_row, high_row = bracket_rows(window_offsets_ptr, first, first + chunk - 1, rows, 32)

    bias = tl.zeros((TOKENS, PACKETS, VECTOR), COMPUTE)
    sums = (bias,)
    for _tap in tl.static_range(TAPS - 1):
        sums += (bias,)  # type: ignore[assignment]
    for done in range(first, tl.minimum(first + chunk, total), TOKENS):
        token = done + tl.arange(0, TOKENS)[:, None]
        grad = load_packets(grad_ptr, token * grad_stride + lane, owned & (token < total), COMPUTE, VECTOR)
        row = find_rows(window_offsets_ptr, token, low_row, high_row)
        window, _windows, start, length = _locate(window_offsets_ptr, offsets_ptr, token, row, shape)
        position, new_sums = window * stride - before + first_tap * dilation, ()
        for tap in tl.static_range(TAPS):
            real = owned & in_range(position, length)
            x = load_packets(values_ptr, (start + position) * values_stride + lane, real, COMPUTE, VECTOR)
            new_sums += (sums[tap] + grad * x,)  # type: ignore[assignment]
            position += dilation
        sums = new_sums  # type: ignore[assignment]
        bias += grad

    channel, channels = lane.reshape(PACKETS, 1) + tl.arange(0, VECTOR), width * VECTOR
    sums_ptr += part * channels * (size + 1)
    tl.store(sums_ptr + channels * size + channel, tl.sum(bias, 0), mask=(channel < channels) & (first_tap == low))
    for tap in tl.static_range(TAPS):
        wanted = (channel < channels) & (first_tap + tap < high)
        tl.store(sums_ptr + (channel * size + first_tap + tap), tl.sum(sums[tap], 0), mask=wanted)


def _by_tap(weight: torch.Tensor) -> torch.Tensor:
    """`[C, 1, size]` as a contiguous `[size, 1, C]`, so that a packet's weights lie together."""
    return weight.transpose(0, 2).contiguous()


def _plan(source: torch.Tensor, out: torch.Tensor, taps: Taps, steps: range) -> tuple:
    """The program count; the numbers; the last constants; the warps; and the extent."""
    (source_total, channels), total, rows = source.shape, out.size(0), taps.offsets.numel() - 1
    vector = common_vector(source.itemsize, channels, source.stride(0))
    width, block = channels // vector, tuning.active.paired_packets(vector * source.itemsize)
    numbers = (total, source_total, rows, width, source.stride(0)), (*taps[6:], steps.start, steps.stop)
    constants = compute_type(source.dtype), width == 1, vector, block
    extent = extent_of(source) | out.numel() | rows | _extent_of_taps(taps, channels)
    return ceil_div(total * width, block), numbers, constants, tuning.active.tile_warps, extent


def _extent_of_taps(taps: Taps, channels: int) -> int:
    return taps.size * taps.dilation | taps.size * channels | taps.stride | 2 * taps.before


def windows_fwd(
    values: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, op: str, taps: Taps
) -> list[torch.Tensor]:
    """The results of `op` for each window of `values [T, C]`, as `[W, C]`."""
    out = values.new_empty(taps.window_total, values.size(1))
    winners = torch.empty_like(out, dtype=taps.tap_dtype()) if op == "max" else None
    if out.numel():
        values = as_matrix(values, values.shape[:1])
        programs, numbers, constants, warps, extent = _plan(values, out, taps, taps.reaching())
        filters, bias = None if weight is None else _by_tap(weight), None if bias is None else bias.contiguous()
        pointers = values, filters, bias, winners, taps.offsets, taps.window_offsets, out
        _windows_fwd_kernel.launch(programs, pointers, numbers, (op, *constants), warps, extent)
    return [out] if winners is None else [out, winners]


def windows_bwd(grad: torch.Tensor, operand: torch.Tensor | None, op: str, taps: Taps) -> torch.Tensor:
    """The values' gradient `[T, C]`. The operand is the weight of "convolve", or the taps that "max" gave."""
    out = grad.new_empty(taps.total, grad.size(1))
    if out.numel():
        grad, step, steps = (
            as_matrix(grad, grad.shape[:1]),
            "strided tap" if taps.stride > 1 else "tap",
            taps.reaching(),
        )
        if op != "convolve" and taps.dilation == 1:
            step, steps = "window", range(min(ceil_div(taps.size, taps.stride), taps.max_windows))
        programs, numbers, constants, warps, extent = _plan(grad, out, taps, steps)
        if operand is not None:
            operand = _by_tap(operand) if op == "convolve" else operand.contiguous()
        pointers = grad, operand, taps.offsets, taps.window_offsets, out
        _windows_bwd_kernel.launch(programs, pointers, numbers, (op, step, *constants), warps, extent)
    return out


def filter_bwd(grad: torch.Tensor, values: torch.Tensor, taps: Taps) -> torch.Tensor:
    """The gradient of the weight of "convolve", flattened, and then that of the bias: `[C * size + C]`."""
    (total, channels), steps = grad.shape, taps.reaching() or range(1)
    if not grad.numel():
        return grad.new_zeros(channels * (taps.size + 1))
    grad, values, warps = as_matrix(grad, (total,)), as_matrix(values, values.shape[:1]), tuning.active.warps
    vector = common_vector(grad.itemsize, channels, grad.stride(0), values.stride(0))
    width, at_once = channels // vector, min(taps.size, _TAPS_AT_ONCE)
    packets = power_of_two(width, 32)
    tokens = min(32 * warps // packets, tuning.active.max_segment_tile_tokens)
    each_chunk = ceil_div(len(steps), at_once) * ceil_div(width, packets)
    chunk = max(ceil_div(total * each_chunk, _FILTER_PROGRAMS * tokens), 4) * tokens
    chunks, rows = ceil_div(total, chunk), taps.offsets.numel() - 1
    allocate = grad.new_empty if len(steps) == taps.size else grad.new_zeros
    sums = allocate(chunks, channels * (taps.size + 1), dtype=torch.promote_types(grad.dtype, torch.float32))
    shape = total, values.size(0), rows, width, values.stride(0), grad.stride(0), chunk
    _filter_bwd_kernel.launch(
        chunks * each_chunk,
        (grad, values, taps.offsets, taps.window_offsets, sums),
        (shape, (*taps[6:], steps.start, steps.stop)),
        (at_once, tokens, packets, vector),
        warps,
        extent_of(grad, values) | sums.numel() | rows | chunk | _extent_of_taps(taps, channels),
    )
    return sums.sum(0).to(grad.dtype)
