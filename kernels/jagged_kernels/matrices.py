"""What the kernels that multiply tiles share."""

import torch
import triton
import triton.language as tl

from jagged_kernels.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, in float32 or wider, at the form's precision. `total` may be None."""
    if _INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, FORM.precision, out_dtype=tl.float64 if a.dtype == tl.float64 else tl.float32)


@triton.jit
def multiple(number: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """A number that FACTOR divides, in a form from which the compiler learns that, and so widens its accesses."""
    return number // FACTOR * FACTOR


def alignment(numbers: int, itemsize: int) -> int:
    """How many elements one access can take, given the bitwise OR of the sizes and strides that it depends on."""
    numbers |= 16 // itemsize
    return numbers & -numbers


def allows_tf32() -> bool:
    """Whether the user lets torch's own float32 products round their operands."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
