"""The operands of the kernels behind `combine_bwd`, and the work for one tile of a padded gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.runtime.arithmetic import differentiate
from jagged_kernels.runtime.packets import load_packets, store_packets


class Backward(NamedTuple):
    """The first arguments of each of those kernels. Tensors are matrices with unit stride along the features."""

    inputs: tuple[
        torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor
    ]  # gradient, values, dense, offsets
    values_grad: torch.Tensor | None
    strides: tuple[int, ...]  # of the gradient's and values' tokens, and of the dense operand's rows and columns
    constants: tuple[Any, ...]  # OP, COMPUTE and VECTOR
    total: int
    rows: int
    width: int  # in packets
    vector: int
    extent: int


@triton.jit
def backward_step(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    d: tl.tensor,
    values_grad_ptr: tl.tensor,
    token: tl.tensor,
    packet: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
    strides: tl.tuple,
    OP: tl.constexpr,
    COMPUTE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Store the gradient of some tokens, and return what they add to the dense operand's."""
    grad = load_packets(grad_ptr, token * strides[0] + packet * VECTOR, real, COMPUTE, VECTOR)
    x = load_packets(values_ptr, token * strides[1] + packet * VECTOR, real, COMPUTE, VECTOR)
    values_grad, dense_grad = differentiate(grad, x, d, OP)
    if values_grad_ptr is not None:
        store_packets(values_grad_ptr, (token * width + packet) * VECTOR, real, values_grad, VECTOR)
    return tl.where(tl.expand_dims(real, -1), dense_grad, 0)
