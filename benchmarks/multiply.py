"""Multiplication with a dense operand, and the square form."""

from collections.abc import Iterator

import torch

from benchmarks.case import Case, Peer, fbgemm
from benchmarks.workloads import WORKLOADS, Batch
from jagged.functional import jagged_dense_elementwise_mul_jagged_out

_SQUARE_CAP = 1024


def cases(b: Batch) -> Iterator[Case]:
    size, nested, padded = b.values.nbytes, b.nested(b.values), b.pad(b.values)
    c, table = b.random(b.rows, 1), b.random(b.columns)
    used_c, used_table = c[: b.filled_rows].nbytes, table[: b.x.max_len].nbytes

    def nested_times(operand: torch.Tensor) -> Peer:
        return Peer(lambda: nested * operand, lambda result: result.values())

    yield Case(
        "x * c [B,1,D]",
        torch.mul,
        (b.x, c),
        lambda values, c: values * c[:, 0].index_select(0, b.row),
        2 * size + used_c,
        3 * size + used_c + c.nbytes,
        peers={"nested": nested_times(c), "padded": Peer(lambda: padded * c, b.unpad)},
    )
    yield Case(
        "x * d [B,S,D]",
        torch.mul,
        (b.x, b.dense),
        lambda values, dense: values * b.unpad(dense),
        3 * size,
        4 * size + b.dense.nbytes,
        peers={
            "padded": Peer(lambda: padded * b.dense, b.unpad),
            "fbgemm": Peer(lambda: fbgemm().jagged_dense_elementwise_mul(b.values, [b.offsets], b.dense)[0]),
        },
    )
    yield Case(
        "x * t [S,D]",
        torch.mul,
        (b.x, table),
        lambda values, table: values * table.index_select(0, b.column),
        2 * size + used_table,
        3 * size + used_table + table.nbytes,
        peers={"padded": Peer(lambda: padded * table, b.unpad)},
    )
    if b.workload in (WORKLOADS["history"], WORKLOADS["skewed"]):
        yield _square(b)


def _square(b: Batch) -> Case:
    side = min(b.columns, _SQUARE_CAP)
    lengths = b.lengths.clamp(max=side)
    offsets = torch.nn.functional.pad(lengths.square().cumsum(0), (1, 0))
    row = torch.repeat_interleave(lengths.square())
    within = torch.arange(row.size(0), device=b.device) - offsets[row]
    entry = (within // lengths[row] * side + within % lengths[row]).int()
    x, y = (torch.randn(shape, device=b.device, dtype=torch.float16) for shape in (entry.shape, (side, side)))
    return Case(
        "square multiply",
        lambda x: jagged_dense_elementwise_mul_jagged_out(x, y, lengths, offsets, side),
        (x,),
        lambda x: x * y.view(-1).index_select(0, entry),
        2 * x.nbytes,
        2 * x.nbytes,
        (1.5, 1.5),
        {"fbgemm": Peer(lambda: fbgemm().sll_jagged_dense_elementwise_mul_jagged_out(x, y, lengths, offsets, side))},
    )
