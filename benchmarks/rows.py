"""Reductions, softmax and scans along the ragged axis."""

import math
from collections.abc import Callable, Iterator

import torch
from torch.utils.checkpoint import checkpoint

import jagged
from benchmarks.case import Case, Peer, fbgemm
from benchmarks.workloads import Batch

_REDUCTION_BARS, _SCAN_BARS, _RECURRENCE_BARS = (1.3, 2.0), (1.7, 2.5), (1.5, 2.5)
_BLOCK = 1 << 24  # elements whose every step of a recurrence autograd may keep


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def cases(b: Batch) -> Iterator[Case]:
    size, nested, zeros = b.values.nbytes, b.nested(b.values), b.pad(b.values)
    results, used_results = b.rows * b.token_bytes, b.filled_rows * b.token_bytes
    lows = zeros.masked_fill(~b.mask[:, :, None], -math.inf)

    def sums(values: torch.Tensor) -> torch.Tensor:
        wide = _widened(values)
        return wide.new_zeros(b.rows, wide.size(1)).index_add_(0, b.row, wide)

    def maxima(values: torch.Tensor) -> torch.Tensor:
        index = b.row[:, None].expand_as(values)
        return values.new_full((b.rows, values.size(1)), -math.inf).scatter_reduce_(0, index, values, "amax")

    def softmax(values: torch.Tensor) -> torch.Tensor:
        powers = (_widened(values) - maxima(values.detach()).index_select(0, b.row)).exp()
        return (powers / sums(powers).index_select(0, b.row)).to(values.dtype)

    def cumsum(values: torch.Tensor) -> torch.Tensor:
        # With the tokens innermost, as torch's scan of any other axis is sequential.
        running = torch.nn.functional.pad(values.double().T, (1, 0)).cumsum(1).T
        return (running[1:] - running.index_select(0, b.offsets[b.row])).to(values.dtype)

    def by_doubling(gates: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        for distance in (1 << level for level in range(max(b.host_lengths).bit_length())):
            reaches = (b.column >= distance)[:, None]
            states = states + gates * states.roll(distance, 0) * reaches
            gates = gates * gates.roll(distance, 0)
        return states

    def recurrence(gates: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        blocks = zip(*(_widened(each).split(max(_BLOCK // b.total, 1), 1) for each in (gates, values)), strict=True)
        return torch.cat([checkpoint(by_doubling, *block, use_reentrant=False) for block in blocks], 1).to(values.dtype)

    def segments(how: str) -> Peer:
        return Peer(lambda: torch.segment_reduce(b.values, how, offsets=b.offsets, unsafe=True))

    def reduction(name: str, reference: Callable[..., torch.Tensor], backward_bytes: int, **peers: Peer) -> Case:
        peers["nested"] = Peer(lambda: getattr(nested, name)(1))
        run = getattr(torch, name)
        return Case(
            f"x.{name}(1)",
            lambda x: run(x, 1),
            (b.x,),
            reference,
            size + results,
            backward_bytes + used_results,
            _REDUCTION_BARS,
            peers,
            exact=False,
        )

    def csr_sum() -> Peer:
        starts = b.offsets.int()
        return Peer(lambda: fbgemm().segment_sum_csr(1, starts, b.values[:, 0]), lambda result: result[:, None])

    yield reduction(
        "sum",
        lambda values: sums(values).to(values.dtype),
        size,
        padded=Peer(lambda: zeros.sum(1)),
        segment=segments("sum"),
        **{"fbgemm": csr_sum()} if b.workload.features == 1 else {},
    )
    yield reduction(
        "mean",
        lambda values: (sums(values) / b.lengths[:, None]).to(values.dtype),
        size,
        padded=Peer(lambda: (zeros.sum(1, dtype=torch.float32) / b.lengths[:, None]).to(zeros.dtype)),
        segment=segments("mean"),
    )
    yield reduction("amax", maxima, 2 * size, padded=Peer(lambda: lows.amax(1)), segment=segments("max"))

    peers = {
        "nested": Peer(lambda: nested.softmax(1), lambda result: result.values()),
        "padded": Peer(lambda: lows.softmax(1), b.unpad),
        "fbgemm": Peer(lambda: fbgemm().jagged_softmax(b.values, b.offsets, b.columns)[0]),
    }
    yield Case(
        "x.softmax(1)", lambda x: x.softmax(1), (b.x,), softmax, 2 * size, 3 * size, _SCAN_BARS, peers, exact=False
    )
    peers = {"padded": Peer(lambda: zeros.cumsum(1), b.unpad)}
    yield Case("x.cumsum(1)", lambda x: x.cumsum(1), (b.x,), cumsum, 2 * size, 2 * size, _SCAN_BARS, peers, exact=False)
    operands = b.x.with_values(b.random(b.total).sigmoid()), b.x
    yield Case(
        "linear_scan", jagged.linear_scan, operands, recurrence, 3 * size, 5 * size, _RECURRENCE_BARS, exact=False
    )
