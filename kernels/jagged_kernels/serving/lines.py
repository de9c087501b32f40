"""Address a tensor `[..., width]` as a matrix of `width` columns, whatever its strides. A line is one vector of it."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.matmul.dot import multiple
from jagged_kernels.runtime.packets import common_vector, feature_offset


class Layout(NamedTuple):
    """What a kernel knows of its operands when it is compiled. No count of lines changes it."""

    rank: int  # of the leading axes
    vector: int  # elements that one aligned access can take, from any line of any operand
    is_dense: bool  # the last stride of every operand is 1


@functools.lru_cache(maxsize=4096)
def layout_of(width: int, itemsize: int, *strides: tuple[int, ...]) -> Layout:
    """For operands with these strides, whose lines are accessed in runs of `width` elements."""
    bits, is_dense = width, True
    for *leading, last in strides:
        is_dense &= last == 1
        for stride in leading:
            bits |= stride
    return Layout(len(strides[0]) - 1, common_vector(itemsize, bits) if is_dense else 1, is_dense)


def dense_lines(x: torch.Tensor) -> torch.Tensor:
    """Copy a tensor whose last stride is not 1, such as an expanded gradient, since it allows no wide access."""
    return x if x.stride()[-1] == 1 else x.contiguous()


@triton.jit
def _pointers(
    ptr: tl.tensor, line: tl.tensor, column: tl.tensor, shape: tl.tuple, strides: tl.tuple, LAYOUT: tl.constexpr
) -> tl.tensor:
    start = multiple(feature_offset(line, shape, strides, LAYOUT.rank), LAYOUT.vector)
    return ptr + start[:, None] + (column if LAYOUT.is_dense else column * strides[LAYOUT.rank])


@triton.jit
def load_lines(
    ptr: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The elements `column [L or 1, C]` of the lines `line [L]`, as `[L, C]`, and 0 where masked."""
    return tl.load(_pointers(ptr, line, column, shape, strides, LAYOUT), mask=mask, other=0)


@triton.jit
def store_lines(
    ptr: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    data: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    LAYOUT: tl.constexpr,
) -> None:
    """The counterpart of `load_lines`."""
    tl.store(_pointers(ptr, line, column, shape, strides, LAYOUT), data, mask=mask)
