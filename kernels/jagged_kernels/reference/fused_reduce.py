"""The reference for `jagged_kernels.segmented.fused_reduce`: each step of the prologue is a call of torch."""

from typing import Any

import torch

from jagged_kernels.common.prologue import decode
from jagged_kernels.common.tokens import token_inverse
from jagged_kernels.reference.padding import from_dense_fwd
from jagged_kernels.reference.reduce import reduce_fwd


def fused_reduce_fwd(
    operands: list[torch.Tensor], offsets: torch.Tensor, text: str, shape: tuple[int, ...], max_len: int, memo: Any
) -> list[torch.Tensor]:
    prologue = decode(text)
    values = [
        x if placement == "token" else from_dense_fwd(x, offsets, token_inverse(offsets, shape[0], memo), placement)
        for x, placement in zip(operands, prologue.placements, strict=True)
    ]
    for step in prologue.steps:
        if step.op == "constant":
            values.append(offsets.new_full((), step.arguments[0], dtype=step.dtype))
        else:
            arguments = [values[value].to(dtype) for value, dtype in step.conversions]
            values.append(arguments[0] if step.op == "to" else getattr(torch, step.op)(*arguments))
    results = []
    for op, value, source, dtype in prologue.reductions:
        terms = values[value] if source.is_floating_point else values[value].to(source)
        results += reduce_fwd(terms.expand(shape), None, offsets, op, None, dtype, max_len, memo)
    return results + [offsets.new_empty(shape, dtype=dtype).copy_(values[value]) for value, dtype in prologue.stores]
