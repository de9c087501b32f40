"""Everyday lines of model code against the same line on a padded batch: forward and backward, in bfloat16.

The padded batch is as long as its longest row and gets no mask, so its answers are not even right. Every step of ours
meets a new batch, which has none of its indices yet. Making either batch is not timed.
"""

import collections
import copy
import dataclasses
import functools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import jagged
from benchmarks.table import cell
from benchmarks.workloads import EVERY_WORKLOAD, Batch

DEVICE_BAR, MEAN_WALL_BAR = 1.0, 1.5
_ROUNDS, _STEPS, _PROFILED_STEPS, _CHECKED_ROWS = 3, 20, 3, 4
_SHORTEST = 4  # which every line accepts
_TOLERANCE = 0.03  # of an error's norm over the answer's: a chain of roundings to bfloat16
_HEAD_SIZE = 64


class Line(NamedTuple):
    run: Callable[[Any, Any], torch.Tensor]  # of a batch `[B, T, D]` and the layer
    layer: Callable[[int], nn.Module] = nn.Identity  # of D
    exact: Callable[[Any, Any], torch.Tensor] | None = None  # for the check, where torch may break ties otherwise
    mixes_rows: bool = False
    wall_bar: float | None = None  # a line that has its own stays out of the mean


def _on_channels(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    return layer(x.transpose(1, 2)).transpose(1, 2)


def _causal_convolution(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    return layer(x.transpose(1, 2))[..., : x.size(1)].transpose(1, 2)


def _target_pooling(x: torch.Tensor, layer: Any) -> torch.Tensor:
    target = layer.weight[:1].expand(x.size(0), 1, -1)
    return ((x * target).sum(-1, keepdim=True).softmax(1) * x).sum(1)


def written_out_attention(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    rows, length, width = x.shape
    size = math.gcd(width, _HEAD_SIZE)
    q, k, v = (part.view(rows, length, -1, size).transpose(1, 2) for part in layer(x).split(width, 2))
    scores = q @ k.transpose(-2, -1) / math.sqrt(size)
    future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    mixed = scores.masked_fill(future, -math.inf).softmax(-1) @ v
    return mixed.transpose(1, 2).reshape(rows, length, width)


@functools.cache
def _compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return torch.compile(function, fullgraph=True)


def _depthwise(width: int) -> nn.Module:
    return nn.Conv1d(width, width, 4, padding=3, groups=width)


LINES = {
    "x[:, 1:] * 2": Line(lambda x, _: x[:, 1:] * 2),
    "x[:, -1]": Line(lambda x, _: x[:, -1]),
    "x[:, -20:] * 2": Line(lambda x, _: x[:, -20:] * 2),
    "x.flip(1)": Line(lambda x, _: x.flip(1)),
    "x.var(1)": Line(lambda x, _: x.var(1)),
    "x.logsumexp(1)": Line(lambda x, _: x.logsumexp(1)),
    "x.max(1)": Line(lambda x, _: x.max(1).values),
    "x - x.mean(1, keepdim=True)": Line(lambda x, _: x - x.mean(1, keepdim=True)),
    "x[..., 0].sort(1)": Line(lambda x, _: x[..., 0].sort(1).values, exact=lambda x, _: _sorted(x[..., 0])),
    "x[..., 0].topk(2, 1)": Line(lambda x, _: x[..., 0].topk(2, 1).values, exact=lambda x, _: _largest(x[..., 0], 2)),
    "x.sort(1)": Line(lambda x, _: x.sort(1).values, exact=lambda x, _: _sorted(x)),
    "x.cummax(1)": Line(lambda x, _: x.cummax(1).values),
    "F.pad(x, (0, 0, 3, 0))": Line(lambda x, _: F.pad(x, (0, 0, 3, 0))),
    "target pooling": Line(_target_pooling, lambda width: nn.Linear(width, 1, bias=False)),
    "depthwise Conv1d, 4 taps": Line(_on_channels, _depthwise),
    "Conv1d, 3 taps": Line(_on_channels, lambda width: nn.Conv1d(width, width, 3, padding=1)),
    "max_pool1d(2)": Line(_on_channels, lambda _: nn.MaxPool1d(2)),
    "BatchNorm1d": Line(_on_channels, nn.BatchNorm1d, mixes_rows=True),
    "GroupNorm, 8 groups": Line(_on_channels, lambda width: nn.GroupNorm(math.gcd(width, 8), width)),
    "GRU": Line(lambda x, layer: layer(x)[0], lambda width: nn.GRU(width, width, batch_first=True)),
    "MultiheadAttention with weights": Line(
        lambda x, layer: layer(x, x, x)[0],
        lambda width: nn.MultiheadAttention(width, width // math.gcd(width, _HEAD_SIZE), batch_first=True),
    ),
    "attention written out": Line(written_out_attention, lambda width: nn.Linear(width, 3 * width), wall_bar=1.0),
}
# Relatives of those, which `python -m benchmarks everyday-more` times.
MORE_LINES = {
    "x.cummin(1)": Line(lambda x, _: x.cummin(1).values),
    "x.roll(1, 1)": Line(lambda x, _: x.roll(1, 1)),
    "x.std(1)": Line(lambda x, _: x.std(1)),
    "x.topk(4, 1)": Line(lambda x, _: x.topk(4, 1).values, exact=lambda x, _: _largest(x, 4)),
    "x.gather(1, x.argsort(1))": Line(lambda x, _: x.gather(1, x.argsort(dim=1, stable=True))),
    "x.median(1)": Line(lambda x, _: x.median(1).values, exact=lambda x, _: _first_equal(x, x.median(1).values)),
    "x.kthvalue(3, 1)": Line(
        lambda x, _: x.kthvalue(3, 1).values, exact=lambda x, _: _first_equal(x, x.kthvalue(3, 1).values)
    ),
    "causal depthwise Conv1d": Line(_causal_convolution, _depthwise),
    "depthwise Conv1d, 31 taps": Line(_on_channels, lambda width: nn.Conv1d(width, width, 31, 1, 15, groups=width)),
    "avg_pool1d(2)": Line(_on_channels, lambda _: nn.AvgPool1d(2)),
    "max_pool1d(3, 2, 1)": Line(_on_channels, lambda _: nn.MaxPool1d(3, 2, 1)),
    "InstanceNorm1d": Line(_on_channels, lambda width: nn.InstanceNorm1d(width, affine=True)),
    "attention written out, compiled": Line(
        lambda x, layer: _compiled(written_out_attention)(x, layer),
        lambda width: nn.Linear(width, 3 * width),
        exact=written_out_attention,
        wall_bar=1.0,
    ),
    "LSTM": Line(lambda x, layer: layer(x)[0], lambda width: nn.LSTM(width, width, batch_first=True)),
}
TABLES = {"everyday": LINES, "everyday-more": MORE_LINES}


def _sorted(x: torch.Tensor) -> torch.Tensor:
    return x.sort(dim=1, stable=True).values


def _largest(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.sort(dim=1, descending=True, stable=True).values[:, :count]


def _first_equal(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return x.gather(1, (x == values[:, None]).byte().argmax(1, keepdim=True)).squeeze(1)


class _Contender:
    """A line on batches that `new_batch` makes out of `leaf`."""

    def __init__(self, line: Line, layer: nn.Module, leaf: torch.Tensor, new_batch: Callable[[], torch.Tensor]) -> None:
        self.line, self.layer, self.new_batch = line, layer, new_batch
        self.inputs = [leaf, *layer.parameters()]
        self.grad = torch.randn_like(self.forward(new_batch()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.line.run(x, self.layer)
        return result.values() if isinstance(result, jagged.JaggedTensor) else result

    def step(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(self.forward(x), self.inputs, self.grad)

    def wall_time(self, steps: int) -> float:
        batches = [self.new_batch() for _ in range(steps)]
        wait = torch.cuda.synchronize if self.grad.is_cuda else lambda: None
        wait()
        start = time.perf_counter()
        while batches:
            self.step(batches.pop())
        wait()
        return (time.perf_counter() - start) / steps * 1e6

    def kernel_times(self) -> dict[str, tuple[float, float]]:
        """For each kernel or copy, its microseconds and its launches in one step."""
        batches = [self.new_batch() for _ in range(_PROFILED_STEPS)]
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            for x in batches:
                self.step(x)
            torch.cuda.synchronize()
        times = collections.defaultdict(list)
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                times[event.name].append(event.device_time)
        return {name: (sum(each) / len(batches), len(each) / len(batches)) for name, each in times.items()}


def _check(ours: _Contender, lengths: list[int]) -> None:
    """The result and the input's gradient in a few rows, against the line on each alone in float32 on the CPU."""
    line, leaf, x = ours.line, ours.inputs[0], ours.new_batch()
    result, found_grad = line.run(x, ours.layer), ours.step(x)[0]
    if line.mixes_rows:  # then the batch is as one long row
        rows: list[tuple[torch.Tensor, ...]] = [(leaf, result.values(), ours.grad, found_grad)]
    else:
        sizes = result.lengths().tolist() if isinstance(result, jagged.JaggedTensor) else None
        results, grads = (result.values().split(sizes), ours.grad.split(sizes)) if sizes else (result, ours.grad)
        parts = leaf.split(lengths), results, grads, found_grad.split(lengths)
        rows = [tuple(part[row] for part in parts) for row in range(0, len(lengths), -(-len(lengths) // _CHECKED_ROWS))]
    layer = copy.deepcopy(ours.layer).to("cpu", torch.float32)
    for row in rows:
        values, found, grad, found_grad = (part.detach().to("cpu", torch.float32) for part in row)
        expected = (line.exact or line.run)(values.requires_grad_()[None], layer)[0]
        for ours_part, exact in ((found, expected), (found_grad, *torch.autograd.grad(expected, values, grad))):
            assert ours_part.shape == exact.shape
            assert (ours_part - exact).norm() <= _TOLERANCE * exact.norm()


def _contenders(line: Line, b: Batch) -> dict[str, _Contender]:
    layer = line.layer(b.workload.features).to(b.device, b.workload.dtype)
    values, lengths = b.values.detach().requires_grad_(), torch.tensor(b.host_lengths)
    padded = b.pad(b.values)[:, : b.x.max_len].contiguous().requires_grad_()
    ours = _Contender(line, layer, values, lambda: jagged.from_lengths(values, lengths))
    return {"ours": ours, "padded": _Contender(line, layer, padded, lambda: padded)}


def _wall_times(line: Line, b: Batch) -> dict[str, float]:
    contenders, steps = _contenders(line, b), _STEPS if b.device == "cuda" else 1
    _check(contenders["ours"], b.host_lengths)
    for contender in contenders.values():
        contender.wall_time(1)
    rounds = [{name: each.wall_time(steps) for name, each in contenders.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(found[name] for found in rounds) for name in contenders}


def measure(part: str, workload: str, device: str, shrink: int, only: str = "") -> Iterator[dict[str, Any]]:
    """The lines whose names hold one of the texts that `|` divides `only` into. A wrong answer is not timed.

    All wall times come first, since launches stay slower once the profiler has run.
    """
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    b = Batch(dataclasses.replace(EVERY_WORKLOAD[workload], dtype=dtype, shortest=_SHORTEST), device, shrink)
    lines = {name: line for name, line in TABLES[part].items() if any(text in name for text in only.split("|"))}
    records: list[dict[str, Any]] = []
    for name, line in lines.items():
        records.append({"contest": name, "workload": workload, "wall_bar": line.wall_bar})
        try:
            records[-1]["wall"] = _wall_times(line, b)
        except Exception as error:
            traceback.print_exc()
            records[-1]["errors"] = {"ours": repr(error)}
    for record, line in zip(records, lines.values(), strict=True):
        if device == "cuda" and "wall" in record:
            record["kernels"] = kernels = {name: each.kernel_times() for name, each in _contenders(line, b).items()}
            record["device"] = {name: sum(time for time, _ in each.values()) for name, each in kernels.items()}
        yield record


def _ratio(times: dict[str, float] | None) -> float | None:
    return times["ours"] / times["padded"] if times and times["padded"] else None


def heading(part: str, workload: str) -> str:
    columns = "device", "padded", "ratio", "wall", "padded", "ratio", "launches"
    return f"{f'{part}, on {workload}':34}{''.join(map(cell, columns))}"


def line(record: dict[str, Any], with_kernels: bool = False) -> str:
    """The kernels are listed anyway if the line loses on the device."""
    if "errors" in record:
        return f"{record['contest']:34}{record['errors']['ours'][:200]}"
    cells = []
    for times in (record.get("device", {}), record["wall"]):
        cells += [cell(times.get("ours")), cell(times.get("padded")), cell(_ratio(times), digits=2)]
    kernels = record.get("kernels", {}).get("ours", {})
    cells.append(cell(sum(count for _, count in kernels.values()) or None, digits=0))
    loses = (_ratio(record.get("device")) or 0) > DEVICE_BAR
    is_over = loses or (_ratio(record["wall"]) or 0) > (record["wall_bar"] or math.inf)
    lines = [f"{record['contest']:34}{''.join(cells)}" + "  over the bar" * is_over]
    if loses or with_kernels:
        slowest = sorted(kernels.items(), key=lambda item: -item[1][0])[:8]
        lines += [f"{time:14.1f} in {count:3.0f}  {name[:110]}" for name, (time, count) in slowest]
    return "\n".join(lines)


def summary(records: list[dict[str, Any]]) -> str:
    ratios = [ratio for record in records if not record["wall_bar"] and (ratio := _ratio(record.get("wall")))]
    mean = statistics.geometric_mean(ratios) if ratios else math.nan
    return f"geometric mean of {len(ratios)} wall ratios: {mean:.2f}, bar {MEAN_WALL_BAR}"
