"""The operators that are bound by memory, on one workload: forward and backward, beside the floor and the peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import cat, indexing, multiply, padding, rows
from benchmarks.case import BACKWARD, Case, Peer, assert_rounded, fbgemm, pieces
from benchmarks.table import cell
from benchmarks.timing import call_time, device_time, floor_time, forward_time
from benchmarks.workloads import EVERY_WORKLOAD, Batch
from jagged import JaggedTensor

PEERS = ("indexed", "nested", "padded", "segment", "fbgemm")
PEER_MARGIN = 1.03


def cases(batch: Batch) -> Iterator[Case]:
    for family in (padding, multiply, cat, indexing, rows):
        yield from family.cases(batch)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values() if isinstance(tensor, JaggedTensor) else tensor


def extra_memory(run: Callable[[], torch.Tensor], device: str) -> int | None:
    """The peak allocation of a call, beyond its result."""
    if device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    result = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def measure_forward(case: Case, device: str) -> dict[str, Any]:
    plain = [values_of(tensor) for tensor in case.inputs]
    expected = case.reference(*plain)
    check = functools.partial(torch.testing.assert_close, rtol=0, atol=0) if case.exact else assert_rounded
    check(values_of(case.run(*case.inputs)), expected)
    check_peer = torch.testing.assert_close if case.exact else assert_rounded
    peers: dict[str, float | str] = {}
    for name, peer in {"indexed": Peer(lambda: case.reference(*plain)), **case.peers}.items():
        if name == "fbgemm" and fbgemm() is None:
            continue
        try:
            check_peer(peer.read(peer.run()), expected)
        except AssertionError:
            peers[name] = "wrong"
        except (RuntimeError, ValueError):
            peers[name] = "fails"
        else:
            peers[name] = forward_time(peer.run, device).median
    return {
        "ours": forward_time(lambda: case.run(*case.inputs), device),
        "with_host": call_time(lambda: case.run(*case.inputs), device).median,
        "floor": floor_time(case.bytes_moved, device, forward_time),
        "allowance": case.allowance,
        "bytes": case.bytes_moved,
        "extra_bytes": extra_memory(lambda: case.run(*case.inputs), device),
        "peers": peers,
    }


def measure_backward(case: Case, device: str) -> dict[str, Any]:
    backward, grad = case.prepare_backward()
    exact = [values_of(tensor).double().detach().requires_grad_() for tensor in case.inputs]
    expected = torch.autograd.grad(case.reference(*exact), exact, values_of(grad).double())
    for found, wanted in zip(backward(), expected, strict=True):
        assert_rounded(values_of(found), wanted)
        if case.exact:  # a norm would let a small entry be wrong beside a large one
            tolerance = max(torch.finfo(found.dtype).eps, 1e-5)
            for piece, wanted_piece in pieces(values_of(found), wanted):
                torch.testing.assert_close(piece.double(), wanted_piece, rtol=tolerance, atol=1e-2)
            del piece, wanted_piece
    del exact, expected, found, wanted
    return {
        "ours": device_time(backward, device),
        "floor": floor_time(case.backward_bytes, device, device_time),
        "bytes": case.backward_bytes,
        "peers": {},
    }


def measure(name: str, device: str, shrink: int, only: str = "") -> Iterator[dict[str, Any]]:
    batch = Batch(EVERY_WORKLOAD[name], device, shrink)
    for case in (case for case in cases(batch) if only in case.name):
        about = {"workload": name, "bar": case.bars and case.bars[batch.workload.is_narrow]}
        yield {**about, "operator": case.name, **measure_forward(case, device)}
        if case.backward_bytes:
            yield {**about, "operator": case.name + BACKWARD, **measure_backward(case, device)}


def heading(name: str) -> str:
    return f"{name:26}{cell('ours')}{cell('floor')}  ratio   bar   GB/s{''.join(map(cell, ('+ host', *PEERS)))}"


def line(record: dict[str, Any]) -> str:
    ours, peers = record["ours"].median, record["peers"]
    ratio = ours / record["floor"]
    fastest = min((time for time in peers.values() if isinstance(time, float)), default=ours)
    bar = record["bar"]
    over = bar and ours > bar * record["floor"] + record.get("allowance", 0)
    verdict = "over the bar" if over else "behind a peer" if ours > PEER_MARGIN * fastest else ""
    return (
        f"{record['operator']:26}{cell(ours)}{cell(record['floor'])}{ratio:7.2f}{f'{bar:.2f}' if bar else '':>6}"
        f"{record['bytes'] / ours / 1e3:7.0f}{cell(record.get('with_host'))}"
        f"{''.join(cell(peers.get(name)) for name in PEERS)}  {verdict}"
    ).rstrip()
