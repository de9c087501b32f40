"""Short chains of operators: eager, compiled, and written by hand with a prebuilt index and compiled."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch.nn.functional as F

import jagged
from benchmarks.case import BACKWARD
from benchmarks.table import cell
from benchmarks.timing import device_time, floor_time
from benchmarks.workloads import WORKLOADS, Batch

WITH_BARS = "history", "skewed"
UNEVEN = "giant", "empty", "narrow", "width-3"  # here the only bar is eager's time
EAGER_MARGIN = 1.03


class Index(NamedTuple):
    """What code that packs by hand keeps beside its values."""

    row: torch.Tensor
    lengths: torch.Tensor  # [B, 1]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Adds with atomics."""
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        return wide.new_zeros(self.lengths.size(0), wide.size(1)).index_add_(0, self.row, wide)


def _standardized(x: torch.Tensor, c: torch.Tensor, index: Index) -> torch.Tensor:
    centered = x - (index.sum(x) / index.lengths)[index.row]
    variance = index.sum(centered.square()) / (index.lengths - 1)
    return centered / (variance[index.row].sqrt() + 1)


def _pooled(x: torch.Tensor, c: torch.Tensor, index: Index) -> torch.Tensor:
    scores = (x * c[index.row]).sum(-1, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
    lowest = torch.full_like(index.lengths, -torch.inf, dtype=scores.dtype)
    top = lowest.scatter_reduce(0, index.row[:, None], scores.detach(), "amax")
    powers = (scores - top[index.row]).exp()
    return index.sum(powers / index.sum(powers)[index.row] * x)


class Chain(NamedTuple):
    run: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # on a JaggedTensor, and `c [B, 1, D]`
    by_hand: Callable[[torch.Tensor, torch.Tensor, Index], torch.Tensor]  # on its values, and `c [B, D]`
    bar: float | None  # times the floor, forward
    reads_c: bool


CHAINS = {
    "modulate": Chain(
        lambda x, c: F.silu(x * (1 + c) + c), lambda x, c, i: F.silu(x * (1 + c)[i.row] + c[i.row]), 1.3, True
    ),
    "mean of relu": Chain(lambda x, c: x.relu().mean(1), lambda x, c, i: i.sum(x.relu()) / i.lengths, 1.5, False),
    "standardize": Chain(
        lambda x, c: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1), _standardized, 2.0, False
    ),
    "target pooling": Chain(lambda x, c: ((x * c).sum(-1, keepdim=True).softmax(1) * x).sum(1), _pooled, 3.0, True),
    # On either side of the limit on what a reduction's kernel takes over.
    "sum of silu": Chain(lambda x, c: F.silu(x).sum(1), lambda x, c, i: i.sum(F.silu(x)), None, False),
    "sum of gelu": Chain(lambda x, c: F.gelu(x).sum(1), lambda x, c, i: i.sum(F.gelu(x)), None, False),
}


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values() if isinstance(tensor, jagged.JaggedTensor) else tensor


def _check(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Within a few roundings in the norm. A chain rounds several times, and the deviation of one value is NaN."""
    found, counted = _values(found).view(expected.shape), expected.isfinite()
    error = torch.linalg.vector_norm((found - expected)[counted])
    assert error <= max(4 * torch.finfo(found.dtype).eps, 1e-4) * torch.linalg.vector_norm(expected[counted])


def _compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Without a GPU this is only a trial, which is spared the C++ compiler."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")


def contenders(chain: Chain, b: Batch, backward: bool) -> tuple[dict[str, Callable[[], Any]], int]:
    """Calls whose answers have been checked, and the bytes that they must move."""
    values, index = b.values, Index(b.row, b.lengths[:, None])
    c = b.random(b.rows, 1) * b.workload.features**-0.5  # scores of about 1
    leaves = [tensor.detach().requires_grad_(backward) for tensor in (values, c)]
    exact = [tensor.detach().double().requires_grad_(backward) for tensor in (values, c)]
    expected = [chain.by_hand(exact[0], exact[1][:, 0], index)]
    grad, used = torch.randn_like(expected[0], dtype=values.dtype), 1 + chain.reads_c
    moved = values.nbytes + chain.reads_c * b.filled_rows * b.token_bytes + grad.nbytes
    if backward:
        expected = [*torch.autograd.grad(expected, exact[:used], grad.double())]
        moved += sum(leaf.nbytes for leaf in leaves[:used])

    def ours(run: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        x = b.x.with_values(values).requires_grad_(backward)  # a new batch object
        return run(x, leaves[1]), [x, leaves[1]]

    by_hand = _compiled(lambda x, c: chain.by_hand(x, c[:, 0], index).to(x.dtype), b.device)
    forwards: dict[str, Callable[[], Any]] = {
        "eager": functools.partial(ours, chain.run),
        "compiled": functools.partial(ours, _compiled(chain.run, b.device)),
        "by hand": lambda: (by_hand(*leaves), leaves),
    }
    calls: dict[str, Callable[[], Any]] = {}
    for name, forward in forwards.items():
        calls[name] = lambda forward=forward: forward()[:1]  # type: ignore[misc]
        if backward:
            output, inputs = forward()
            start = output.with_values(grad) if isinstance(output, jagged.JaggedTensor) else grad
            calls[name] = functools.partial(torch.autograd.grad, output, inputs[:used], start, retain_graph=True)
        if name != "by hand":  # which rounds a gradient at every atomic addition
            for found, wanted in zip(calls[name](), expected, strict=True):
                _check(found, wanted)
    return calls, moved


def _times(chain: Chain, b: Batch, backward: bool) -> dict[str, Any]:
    torch.compiler.reset()
    # A compiled backward pass can be repeated only if it leaves its saved tensors alone.
    with torch._functorch.config.patch(donated_buffer=False), torch.autograd.set_multithreading_enabled(False):
        calls, moved = contenders(chain, b, backward)
        times = {name: device_time(call, b.device).median for name, call in calls.items()}
    return {"times": times, "floor": floor_time(moved, b.device, device_time)}


def measure(device: str, shrink: int, only: str = "") -> Iterator[dict[str, Any]]:
    for workload in (*WITH_BARS, *UNEVEN):
        batch = functools.cache(functools.partial(Batch, WORKLOADS[workload], device, shrink))
        for name, chain in CHAINS.items():
            for backward in (False, True):
                if only in (title := f"{workload}: {name}{BACKWARD * backward}"):
                    bar = chain.bar if workload in WITH_BARS and not backward else None
                    yield {"chain": title, "bar": bar, **_times(chain, batch(), backward)}


def heading() -> str:
    columns = "floor", "eager", "compiled", "bar", "by hand"
    return f"{'fusion: device time over the floor':38}{''.join(map(cell, columns))}"


def line(record: dict[str, Any]) -> str:
    eager, compiled, by_hand = (time / record["floor"] for time in record["times"].values())
    bar = record["bar"]
    verdict = "over the bar" if bar and compiled > bar else "behind eager" if compiled > EAGER_MARGIN * eager else ""
    ratios = "".join(cell(ratio, digits=2) for ratio in (eager, compiled, bar, by_hand))
    return f"{record['chain']:38}{cell(record['floor'])}{ratios}  {verdict}".rstrip()
