"""The gradient of a table that rows of very uneven lengths share: a sum over the rows at each position.

That is a sum along rows too, after a transposition that moves no data. With the rows taken longest first, those that
reach a position are the first few, so the positions are themselves rows of different lengths. The j-th token of each
lies in the j-th longest row, whose start and stop are `runs[j]`. Narrow tokens are taken several
positions at a time, as one wider token that a row's end may cut short.
"""

import functools

import torch

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Memo
from jagged_kernels.common.tuning import ceil_div
from jagged_kernels.runtime.backward_step import Backward
from jagged_kernels.segmented.monoids import plan_reducer
from jagged_kernels.segmented.reduce import launch_reduce
from jagged_kernels.segmented.segments import plan_packets


def _runs(offsets: torch.Tensor, total: int) -> torch.Tensor:
    """The start and stop of each row, longest first, as `[B, 2]` within `[0, total]`."""
    bounds = offsets.clamp(0, total).unfold(0, 2, 1)
    return bounds.index_select(0, (bounds[:, 0] - bounds[:, 1]).argsort(stable=True))


def _transposed_offsets(runs: torch.Tensor, blocks: int, columns: int) -> torch.Tensor:
    """The offsets of `blocks` rows, each with a token for every run that reaches its `columns` positions."""
    firsts = torch.arange(columns, -blocks * columns, -columns, device=runs.device)
    reaching = torch.searchsorted(runs[:, 0] - runs[:, 1], firsts)
    reaching[:1].zero_()
    return reaching.cumsum(0)


def column_sum_bwd(job: Backward, memo: Memo, dense_grad: torch.Tensor, reached: int) -> None:
    """Fill the contiguous `dense_grad [1, S, *F]`, with 0 from the column `reached` on, and the values' gradient."""
    grad, values, dense, offsets = job.inputs
    features = grad.size(1)
    columns = max(tuning.active.column_sum_width // job.width, 1)
    blocks = ceil_div(reached, columns)
    table = dense_grad.view(-1, features)
    if columns > 1:
        grad, values = grad.contiguous(), None if values is None else values.contiguous()
        if dense is not None and (blocks * columns > dense.size(1) or not dense.is_contiguous()):
            dense = torch.nn.functional.pad(dense[0, :reached], (0, 0, 0, blocks * columns - reached)).contiguous()
    strides = (
        grad.stride(0),
        0 if values is None else values.stride(0),
        0 if dense is None else dense.stride(-2) * columns,
    )
    sums = table if blocks * columns <= table.size(0) else table.new_empty(blocks * columns, features)

    key = "columns", job.total, blocks, columns
    runs = memo(("runs", job.total), functools.partial(_runs, offsets, job.total))
    transposed = memo(key, functools.partial(_transposed_offsets, runs, blocks, columns))
    tokens, width = job.total // columns + job.rows * (columns > 1), columns * job.width  # a bound will do
    reducer = plan_reducer("sum", grad.dtype, grad.dtype, job.constants[0], False)
    plan = plan_packets("columns", blocks, tokens, job.rows, width, job.vector, grad.itemsize, tuning.active)
    launch_reduce(
        plan,
        reducer,
        (grad, values, dense, job.values_grad, runs),
        strides,
        (sums,),
        transposed,
        lambda part, build: memo((key, part), build),
        job.extent | tokens | sums.numel(),
        job.width,
    )
    if sums is not table:
        table[:reached] = sums[:reached]
    table[reached:].zero_()
