"""Picking rows. Every contender starts from the permutation, and builds whatever index it needs."""

from collections.abc import Iterator

import torch

from benchmarks.case import Case, Peer, fbgemm
from benchmarks.workloads import Batch


def cases(b: Batch) -> Iterator[Case]:
    permutation = torch.randperm(b.rows, generator=torch.Generator().manual_seed(0)).to(b.device)

    def indexed(values: torch.Tensor) -> torch.Tensor:
        lengths = b.lengths[permutation]
        shifts = b.offsets[permutation] - (lengths.cumsum(0) - lengths)
        shift_of_token = shifts.repeat_interleave(lengths)
        return values.index_select(0, torch.arange(shift_of_token.size(0), device=b.device) + shift_of_token)

    padded = b.pad(b.values)
    yield Case(
        "x[permutation]",
        lambda x: x[permutation],
        (b.x,),
        indexed,
        2 * b.values.nbytes,
        2 * b.values.nbytes,
        (1.3, 2.5),
        peers={
            "padded": Peer(lambda: padded[permutation], lambda result: result[b.mask[permutation]]),
            "fbgemm": Peer(lambda: fbgemm().jagged_index_select(b.values, b.lengths, permutation)[0]),
        },
        allowance=100,
    )
