"""What compiling costs: each operator's first call with an empty cache, and a stream of batches of new shapes."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import jagged
from benchmarks.table import cell
from jagged import JaggedTensor

_FEATURES, _MOST_TOKENS = 64, 200_000
_BATCHES, _REPORTS = 200, 4


def _dense(x: JaggedTensor, *leading: int) -> torch.Tensor:
    return torch.empty(*leading, _FEATURES, dtype=x.dtype, device=x.device, requires_grad=True)


_OPERATORS: dict[str, Callable[[JaggedTensor], torch.Tensor]] = {
    "from_dense": lambda x: jagged.from_dense(_dense(x, len(x), x.max_len), like=x),
    "to_dense": lambda x: x.to_dense(),
    "x * c": lambda x: x * _dense(x, len(x), 1),
    "x * d": lambda x: x * _dense(x, len(x), x.max_len),
    "x * t": lambda x: x * _dense(x, x.max_len),
    "cat, ragged": lambda x: torch.cat([x, x], 1),
    "cat, features": lambda x: torch.cat([x, x], 2),
    "x.flip(0)": lambda x: x.flip(0),
    "x.sum(1)": lambda x: x.sum(1),
    "x.mean(1)": lambda x: x.mean(1),
    "x.amax(1)": lambda x: x.amax(1),
    "x.softmax(1)": lambda x: x.softmax(1),
    "x.cumsum(1)": lambda x: x.cumsum(1),
    "x @ w": lambda x: x @ _dense(x, len(x), _FEATURES),
}


def _batch(lengths: list[int], device: str) -> JaggedTensor:
    values = torch.empty(sum(lengths), _FEATURES, dtype=torch.bfloat16, device=device)
    x = jagged.from_lengths(values, lengths)
    x.requires_grad_()
    return x


def stream(count: int) -> Iterator[list[int]]:
    """Lengths for 8 to 1,024 rows, drawn exponentially with means from 4 to 512."""
    generator = random.Random(0)
    for _ in range(count):
        rows = int(2 ** generator.uniform(3, 10))
        mean = min(2 ** generator.uniform(2, 9), _MOST_TOKENS / rows)
        yield [2 + int(generator.expovariate(1 / mean)) for _ in range(rows)]


def _backward(result: torch.Tensor) -> None:
    result.backward(torch.empty_like(result))


def train(shapes: list[list[int]], device: str) -> None:
    """Every operator, forward and backward, on a batch of each of these lengths."""
    for lengths in shapes:
        x = _batch(lengths, device)
        for operator in _OPERATORS.values():
            x.grad = None
            _backward(operator(x))


def records(device: str, batches: int) -> Iterator[dict[str, Any]]:
    compilations = []
    if device == "cuda":
        import triton

        triton.knobs.compilation.listener = lambda **facts: compilations.append(facts["cache_hit"])

    def measured(run: Callable[..., Any], *arguments: Any) -> tuple[Any, float, int]:
        before, start = len(compilations), time.perf_counter()
        result = run(*arguments)
        if device == "cuda":
            torch.cuda.synchronize()
        return result, (time.perf_counter() - start) * 1e3, len(compilations) - before

    x = _batch([50 + row % 57 for row in range(256)], device)
    _backward(x.values() * 2)  # torch's own first calls are not ours
    for name, operator in _OPERATORS.items():
        result, forward_time, forward_count = measured(operator, x)
        _, backward_time, backward_count = measured(_backward, result)
        times = {"forward_ms": forward_time, "backward_ms": backward_time}
        yield {"start": name, **times, "compilations": forward_count + backward_count}

    shapes, step = list(stream(batches)), batches // _REPORTS
    for first in range(0, batches, step):
        _, total, count = measured(train, shapes[first : first + step], device)
        yield {"start": f"batches {first + 1} to {first + step}", "total_ms": total, "compilations": count}


def measure(device: str, shrink: int) -> Iterator[dict[str, Any]]:
    """In a new process. An operator is not charged for a kernel that one above it has compiled."""
    batches = max(_BATCHES // shrink // _REPORTS, 1) * _REPORTS
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __name__, device, str(batches)]
        printed = subprocess.check_output(command, env={**os.environ, "TRITON_CACHE_DIR": cache}, text=True)
    return iter(json.loads(printed))


def heading() -> str:
    return f"{'startup, in milliseconds':26}{''.join(map(cell, ('forward', 'backward', 'in all', 'kernels')))}"


def line(record: dict[str, Any]) -> str:
    times = "".join(cell(record.get(key)) for key in ("forward_ms", "backward_ms", "total_ms"))
    return f"{record['start']:26}{times}{cell(str(record['compilations']))}"


if __name__ == "__main__":
    print(json.dumps(list(records(sys.argv[1], int(sys.argv[2])))))
