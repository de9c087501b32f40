"""The ops that `jagged/_compile/fusion/` puts into a graph once autograd is done with it. They have no derivatives."""

from typing import Any

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import memo_of, registered
from jagged_kernels.common.prologue import decode
from jagged_kernels.common.reduction_dtypes import result_dtypes


def _fake_fused_reduce(
    operands: list[torch.Tensor], offsets: torch.Tensor, text: str, shape: list[int], max_len: int
) -> list[torch.Tensor]:
    prologue, per_row = decode(text), (offsets.size(0) - 1, *shape[1:])
    dtypes = [kind for op, _, source, dtype in prologue.reductions for kind in result_dtypes(op, source, dtype)]
    stores = [offsets.new_empty(shape, dtype=dtype) for _, dtype in prologue.stores]
    return [offsets.new_empty(per_row, dtype=dtype) for dtype in dtypes] + stores


@registered(
    "fused_reduce(Tensor[] operands, Tensor offsets, str prologue, SymInt[] shape, SymInt max_len) -> Tensor[]",
    _fake_fused_reduce,
)
def fused_reduce(
    operands: list[torch.Tensor], offsets: torch.Tensor, prologue: str, shape: list[int], max_len: int
) -> Any:
    launchers = launchers_for(offsets)
    return launchers.fused_reduce_fwd(operands, offsets, prologue, tuple(shape), max_len, memo_of(offsets))


@registered(
    "kept_inverse_offsets(Tensor(a) offsets, SymInt total) -> Tensor(a)",
    lambda offsets, total: offsets.new_empty(total, dtype=torch.int32),
)
def kept_inverse_offsets(offsets: torch.Tensor, total: int) -> torch.Tensor:
    """The cached inverse itself. Declared an alias of the offsets, so that Inductor never reuses its memory."""
    return inverse_offsets(offsets, total)
