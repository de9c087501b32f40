"""Gated activations, `act(a) * b` for the halves `a` and `b` of the last axis, and their gradient.

Both activations are `a * sigmoid(z)`: SiLU with `z = a`, and tanh-GELU with a cubic `z`, as
`(1 + tanh(u)) / 2 = sigmoid(2u)`. That form is cheaper, and does not cancel where `a` is negative.
"""

import functools

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.serving import GELU_CUBIC, GELU_LINEAR
from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.arithmetic import compute_type, exp
from jagged_kernels.runtime.launch import Kernel, extent_of, kernel
from jagged_kernels.runtime.packets import divmod_block
from jagged_kernels.serving.lines import dense_lines, layout_of, load_lines, store_lines

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@functools.cache
def plan_block(vector: int, settings: tuning.Tuning) -> tuple[int, int]:
    """The packets of one program, and its warps. Swept on an H100."""
    return max(2 * settings.tile_packets // max(vector, 2), 1), 4


@triton.jit
def _locate(count: tl.tensor, width: tl.tensor, LAYOUT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The lines, columns and mask of a program's packets. They run on from line to line, so no lane idles."""
    line, packet = divmod_block(tl.program_id(0).to(count.dtype) * BLOCK, width // LAYOUT.vector, BLOCK)
    return line, packet[:, None] * LAYOUT.vector + tl.arange(0, LAYOUT.vector)[None, :], (line < count)[:, None]


@triton.jit
def _gate(a: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    z = a if ACTIVATION == "silu" else a * (a * a * _CUBIC + _LINEAR)
    return 1 / (1 + exp(-z))


@kernel()
@triton.jit
def _gated_fwd_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x [..., 2 * width]` to `out [..., width]`, of `count` lines. A program computes BLOCK packets in WIDE."""
    width = multiple(shape[LAYOUT.rank], LAYOUT.vector)
    line, column, mask = _locate(count, width, LAYOUT, BLOCK)
    a = load_lines(x_ptr, line, column, mask, shape, x_strides, LAYOUT).to(WIDE)
    b = load_lines(x_ptr, line, column + width, mask, shape, x_strides, LAYOUT).to(WIDE)
    store_lines(out_ptr, line, column, mask, a * _gate(a, ACTIVATION) * b, shape, out_strides, LAYOUT)


@kernel()
@triton.jit
def _gated_bwd_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    count: tl.tensor,
    shape: tl.tuple,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad [..., width]` to the contiguous `x_grad [..., 2 * width]`. A program owns BLOCK packets of each half."""
    width = multiple(shape[LAYOUT.rank], LAYOUT.vector)
    line, column, mask = _locate(count, width, LAYOUT, BLOCK)
    grad = load_lines(grad_ptr, line, column, mask, shape, grad_strides, LAYOUT).to(WIDE)
    a = load_lines(x_ptr, line, column, mask, shape, x_strides, LAYOUT).to(WIDE)
    b = load_lines(x_ptr, line, column + width, mask, shape, x_strides, LAYOUT).to(WIDE)
    gate = _gate(a, ACTIVATION)
    bend = a * gate * (1 - gate)
    if ACTIVATION != "silu":
        bend = bend * a * a * (3 * _CUBIC) + bend * _LINEAR  # in this order, 0 never meets a square that overflowed
    x_grad_ptrs = x_grad_ptr + line[:, None] * (2 * width) + column
    tl.store(x_grad_ptrs, grad * b * (gate + bend), mask=mask)
    tl.store(x_grad_ptrs + width, grad * (a * gate), mask=mask)


def _launch(chosen: Kernel, pointers: tuple[torch.Tensor, ...], shape: torch.Size, activation: str) -> None:
    """Cover `shape`, that of one half. Both kernels take the strides of their first two pointers."""
    first, second = pointers[:2]
    if size := shape.numel():
        strides = first.stride(), second.stride()
        layout = layout_of(shape[-1], first.itemsize, *strides)
        block, warps = plan_block(layout.vector, tuning.active)
        chosen.launch(
            tuning.ceil_div(size, block * layout.vector),
            pointers,
            (size // shape[-1], tuple(shape), *strides),
            (activation, compute_type(first.dtype), layout, block),
            warps,
            extent_of(first, second),
        )


def gated_fwd(x: torch.Tensor, out: torch.Tensor, activation: str) -> None:
    """Write `out [..., d]` from `x [..., 2 * d]`. The activation is "silu" or "gelu_tanh"."""
    _launch(_gated_fwd_kernel, (x, out), out.shape, activation)


def gated_bwd(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    """The contiguous gradient of `x`."""
    x_grad = x.new_empty(x.shape)
    _launch(_gated_bwd_kernel, (dense_lines(grad), x, x_grad), grad.shape, activation)
    return x_grad
