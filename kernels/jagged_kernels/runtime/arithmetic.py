"""The operations that fuse with reading a dense operand, and their derivatives.

`x` is the jagged operand and `d` the dense one; "rsub" and "rdiv" put `d` first.
"""

import torch
import triton
import triton.language as tl

from jagged_kernels.runtime.launch import TRITON_DTYPES


def compute_type(dtype: torch.dtype) -> tl.dtype:
    """Half-precision arithmetic runs in float32, as it does in torch."""
    return tl.float32 if dtype in (torch.float16, torch.bfloat16) else TRITON_DTYPES[dtype]


@triton.jit
def promote(operand: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """Round to the result's dtype, which torch does before it computes, and widen as `compute_type` does."""
    COMPUTE: tl.constexpr = tl.float32 if tl.float16 == RESULT or tl.bfloat16 == RESULT else RESULT
    if operand.dtype != RESULT:
        operand = operand.to(COMPUTE).to(RESULT)
    return operand.to(COMPUTE)


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    # Triton's `/` is approximate in float32, and torch's is not.
    if numerator.dtype == tl.float32:
        numerator, denominator = tl.broadcast(numerator, denominator)
        return tl.div_rn(numerator, denominator)
    else:
        return numerator / denominator


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """In float32 this gives 0 below 1e-38, and takes two instructions where `tl.exp` takes five."""
    return tl.exp2(x * 1.4426950408889634) if x.dtype == tl.float32 else tl.exp(x)


@triton.jit
def apply(x: tl.tensor, d: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "add":
        return x + d
    elif OP == "sub":
        return x - d
    elif OP == "rsub":
        return d - x
    elif OP == "mul":
        return x * d
    elif OP == "div":
        return divide(x, d)
    else:
        return divide(d, x)


@triton.jit
def differentiate(grad: tl.tensor, x: tl.tensor, d: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """The gradients of `apply` for `x` and for `d`."""
    if OP == "add":
        return grad, grad
    elif OP == "sub":
        return grad, -grad
    elif OP == "rsub":
        return -grad, grad
    elif OP == "mul":
        return grad * d, grad * x
    elif OP == "div":
        return divide(grad, d), -grad * divide(divide(x, d), d)
    else:
        return -grad * divide(divide(d, x), x), divide(grad, x)
