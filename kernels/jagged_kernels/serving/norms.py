"""RMS normalisation over the last axis, alone or after adding a residual, and its gradients."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.tuning import ceil_div, power_of_two
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.devices import describe_device
from jagged_kernels.runtime.launch import extent_of, kernel
from jagged_kernels.serving.lines import dense_lines, layout_of, load_lines, store_lines


class NormTile(NamedTuple):
    """The tile that a program holds at once."""

    lines: int
    columns: int
    is_whole: bool  # the columns cover a line, which is then read only once
    warps: int
    stages: int = 1  # tiles in flight, where a program takes several in turn


@functools.cache
def plan_forward(width: int, itemsize: int, settings: tuning.Tuning) -> NormTile:
    """A line of up to 64 KiB stays in registers, at 16 elements a thread or 32 if it is long. Swept on an H100."""
    columns = power_of_two(width, 128 * settings.tile_packets // itemsize)
    tile = max(columns, 4 * settings.tile_packets)
    return NormTile(tile // columns, columns, width <= columns, max(power_of_two(tile // 512, 8), tile // 1024))


@functools.cache
def plan_backward(width: int, itemsize: int, shared_memory: int, settings: tuning.Tuning) -> NormTile:
    """For one program on each multiprocessor, with up to 96 KiB on its way to shared memory. Swept on an H100."""
    usual = 32 * settings.tile_packets // itemsize
    columns = power_of_two(width, 64 * settings.tile_packets // max(itemsize, 4))
    tile = max(columns, usual)
    stages = 4 if tile == usual and shared_memory >= 128 << 10 else 2
    return NormTile(tile // columns, columns, width <= columns, power_of_two(tile // 128, 16), stages)


@triton.jit
def _inverse_rms(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """From the sum of a line's squares. A line of zeros stays zero even if `eps` is 0."""
    mean = squares / width + eps.to(squares.dtype)
    return tl.where(mean == 0, 0, tl.rsqrt(mean))


@kernel()
@triton.jit
def _rmsnorm_fwd_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    total_strides: tl.tuple,
    out_strides: tl.tuple,
    eps: tl.tensor,
    WIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`x [..., width]`, plus `residual` if there is one, to `out`, and the sum to `total`. They may be the inputs.

    A program owns a few of the `count` lines. It computes in WIDE and rounds only to store. Deterministic.
    """
    width = multiple(shape[LAYOUT.rank], LAYOUT.vector)
    line = tl.program_id(0).to(count.dtype) * TILE.lines + tl.arange(0, TILE.lines)
    lane = tl.arange(0, TILE.columns)[None, :]
    exists = (line < count)[:, None]

    if not TILE.is_whole:
        squares = tl.full((TILE.lines, TILE.columns), 0, WIDE)
        for first in range(0, width, TILE.columns):
            column = first + lane
            mask = exists & (column < width)
            z = load_lines(x_ptr, line, column, mask, shape, x_strides, LAYOUT).to(WIDE)
            if residual_ptr is not None:
                z += load_lines(residual_ptr, line, column, mask, shape, residual_strides, LAYOUT).to(WIDE)
            squares += z * z
        scale = _inverse_rms(tl.sum(squares, 1, keep_dims=True), width, eps)

    for first in range(0, 1 if TILE.is_whole else width, TILE.columns):
        column = first + lane
        mask = exists & (column < width)
        weight = tl.load(weight_ptr + column, mask=column < width).to(WIDE)
        z = load_lines(x_ptr, line, column, mask, shape, x_strides, LAYOUT).to(WIDE)
        if residual_ptr is not None:
            z += load_lines(residual_ptr, line, column, mask, shape, residual_strides, LAYOUT).to(WIDE)
            store_lines(total_ptr, line, column, mask, z, shape, total_strides, LAYOUT)
        if TILE.is_whole:
            scale = _inverse_rms(tl.sum(z * z, 1, keep_dims=True), width, eps)
        store_lines(out_ptr, line, column, mask, z * scale * weight, shape, out_strides, LAYOUT)


@kernel()
@triton.jit
def _rmsnorm_sums_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    shape: tl.tuple,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sums of `x * x` and of `grad * weight * x` over each line, to `sums [count, 2]`. A program owns a line."""
    WIDE: tl.constexpr = sums_ptr.dtype.element_ty
    width = multiple(shape[LAYOUT.rank], LAYOUT.vector)
    line = tl.program_id(0).to(width.dtype) + tl.arange(0, 1)
    squares, products = tl.full((1, COLUMNS), 0, WIDE), tl.full((1, COLUMNS), 0, WIDE)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        grad = load_lines(grad_ptr, line, column, column < width, shape, grad_strides, LAYOUT).to(WIDE)
        x = load_lines(x_ptr, line, column, column < width, shape, x_strides, LAYOUT).to(WIDE)
        squares += x * x
        products += grad * tl.load(weight_ptr + column, mask=column < width, other=0).to(WIDE) * x
    tl.store(sums_ptr + 2 * line, tl.sum(squares, 1))
    tl.store(sums_ptr + 2 * line + 1, tl.sum(products, 1))


@kernel()
@triton.jit
def _rmsnorm_bwd_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    shape: tl.tuple,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    eps: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """To the contiguous `x_grad [..., width]`, and `partials [groups, width]`, whose sum is the weight's gradient.

    A program owns a block of columns in every `groups`-th tile of lines, and needs `sums` if that block is only part
    of a line. It computes in the dtype of `partials`. Deterministic.
    """
    WIDE: tl.constexpr = partials_ptr.dtype.element_ty
    width = multiple(shape[LAYOUT.rank], LAYOUT.vector)
    block, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    column = block * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    # Read as a whole tile with leading strides of 0, the weight is distributed over the threads just as the data is.
    slot = tl.arange(0, TILE.lines)
    is_used = (slot < count)[:, None] & (column < width)
    weight = load_lines(weight_ptr, slot, column, is_used, shape, weight_strides, LAYOUT).to(WIDE)
    weight_grad = tl.full((TILE.lines, TILE.columns), 0, WIDE)

    for first in tl.range(group * TILE.lines, count, groups * TILE.lines, num_stages=TILE.stages):
        line = first + slot
        exists = (line < count)[:, None]
        mask = exists & (column < width)
        grad = load_lines(grad_ptr, line, column, mask, shape, grad_strides, LAYOUT).to(WIDE)
        x = load_lines(x_ptr, line, column, mask, shape, x_strides, LAYOUT).to(WIDE)
        if TILE.is_whole:
            squares, products = tl.sum(x * x, 1, keep_dims=True), tl.sum(grad * weight * x, 1, keep_dims=True)
        else:
            squares = tl.load(sums_ptr + 2 * line[:, None], mask=exists, other=0)
            products = tl.load(sums_ptr + 2 * line[:, None] + 1, mask=exists, other=0)
        scale = _inverse_rms(squares, width, eps)
        normal = x * scale
        x_grad = (grad * weight - normal * (products * scale / width)) * scale
        tl.store(x_grad_ptr + line[:, None] * width + column, x_grad, mask=mask)
        weight_grad += grad * normal
    tl.store(partials_ptr + group * width + column, tl.sum(weight_grad, 0, keep_dims=True), mask=column < width)


def rmsnorm_fwd(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    total: torch.Tensor | None,
    eps: float,
) -> None:
    """Write the norm of `x + residual` to `out`, which may be `x`, and the sum to `total`, which may be `residual`."""
    if not x.numel():
        return
    shape = tuple(x.shape)
    width, strides = shape[-1], [(x if each is None else each).stride() for each in (x, residual, total, out)]
    count, chosen = x.numel() // width, plan_forward(width, x.itemsize, tuning.active)
    _rmsnorm_fwd_kernel.launch(
        ceil_div(count, chosen.lines),
        (x, weight.contiguous(), residual, total, out),
        (count, shape, *strides, eps),
        (compute_type(x.dtype), layout_of(width, x.itemsize, *strides), chosen),
        chosen.warps,
        extent_of(x, residual, out),
    )


def rmsnorm_bwd(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The contiguous gradients of `x` and of `weight`."""
    x_grad = x.new_empty(x.shape)
    if not x.numel():
        return x_grad, weight.new_zeros(weight.shape)
    grad, weight, shape = dense_lines(grad), weight.contiguous(), tuple(x.shape)
    width, strides, wide = shape[-1], (grad.stride(), x.stride()), torch.promote_types(x.dtype, torch.float32)
    device = describe_device(x.get_device())
    count, chosen = x.numel() // width, plan_backward(width, x.itemsize, device.shared_memory, tuning.active)
    layout, extent = layout_of(width, x.itemsize, *strides), extent_of(grad, x)

    sums = None
    if not chosen.is_whole:
        sums = x.new_empty((count, 2), dtype=wide)
        _rmsnorm_sums_kernel.launch(
            count, (grad, x, weight, sums), (shape, *strides), (layout, chosen.columns), chosen.warps, extent
        )
    blocks = ceil_div(width, chosen.columns)
    groups = min(max(device.processors // blocks, 1), ceil_div(count, chosen.lines))
    partials = x.new_empty((groups, width), dtype=wide)
    _rmsnorm_bwd_kernel.launch(
        blocks * groups,
        (grad, x, weight, sums, x_grad, partials),
        (count, groups, shape, *strides, (0,) * layout.rank + (1,), eps),
        (layout, chosen),
        chosen.warps,
        extent,
    )
    return x_grad, partials.sum(0).to(weight.dtype)
