"""What the kernels that multiply tiles share."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl

from jagged_kernels.common.operands import Geometry
from jagged_kernels.runtime.arithmetic import compute_type
from jagged_kernels.runtime.devices import INTERPRETED, dot_precision

_INTERPRETED = tl.constexpr(INTERPRETED)


@dataclasses.dataclass(frozen=True, eq=False)
class Arithmetic:
    """A kernel's constant: the dtypes and precision of its products."""

    itemsize: int
    wide: tl.dtype  # of its sums
    precision: str  # of its float32 products


_arithmetic = functools.cache(lambda dtype, precision: Arithmetic(dtype.itemsize, compute_type(dtype), precision))


def arithmetic_for(operand: torch.Tensor, careful: str = "ieee") -> Arithmetic:
    """Float32 operands are rounded to TF32 if the user lets torch do so; otherwise `careful` is the precision.

    A device that lacks the one asked for multiplies in full float32.
    """
    if (dtype := operand.dtype) is not torch.float32:
        return _arithmetic(dtype, "ieee")
    wanted = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else careful
    return _arithmetic(dtype, dot_precision(operand.get_device(), wanted))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, in float32 or wider, at the precision of CONFIG. `total` may be None."""
    if _INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, CONFIG.precision, out_dtype=tl.float64 if a.dtype == tl.float64 else tl.float32)


@triton.jit
def multiple(number: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """A number that FACTOR divides, in a form from which the compiler learns that, and so widens its accesses."""
    return number // FACTOR * FACTOR


def alignment(numbers: int, itemsize: int) -> int:
    """How many elements one access can take, given the bitwise OR of the sizes and strides that it depends on."""
    numbers |= 16 // itemsize
    return numbers & -numbers


def extent_of_geometry(*geometries: Geometry) -> int:
    """As `launch.extent_of`."""
    return max(sum(size * max(stride, 1) for size, stride in zip(*geometry, strict=True)) for geometry in geometries)
