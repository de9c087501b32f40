"""Run one training step on a text, jagged and padded; check that they agree; print their time and memory."""

import argparse
import ast
import codecs
import functools
import io
import itertools
import json
import os
import pathlib
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

import jagged
from jagged.functional import pack_sequence

WIDTH, HEADS = 64, 8
PADDING_ID = 256  # the tokens are bytes
MAX_LENGTH = 1024
# Limits on the padded batch, in positions. Each costs the padded step about 1 KiB.
CPU_POSITIONS, GPU_POSITIONS = 1 << 18, 1 << 23
REPEATS = 5
TOLERANCE = 1e-4  # of a tensor's largest entry; the two steps add float32 numbers in different orders

Step = Callable[[], torch.Tensor]


class Weights(NamedTuple):
    table: torch.Tensor  # [257, WIDTH]
    positions: torch.Tensor  # [MAX_LENGTH, WIDTH]
    start: torch.Tensor  # [1, 1, WIDTH]
    heads: torch.Tensor  # [HEADS, WIDTH]


def jagged_step(w: Weights, ids: jagged.JaggedTensor) -> torch.Tensor:
    """Score each token, and multiply the score by its log-probability within the row: `[total, HEADS]`."""
    rows, longest = ids.shape
    x = F.embedding(ids, w.table) * w.positions[:longest]
    x = torch.cat([w.start.expand(rows, 1, WIDTH), x], dim=1)
    scores = F.linear(x, w.heads)
    assert isinstance(scores, jagged.JaggedTensor)
    # Only the narrow scores are padded, for an operator that needs a rectangle.
    dense = scores.to_dense(-torch.inf)
    log_p = jagged.from_dense(dense.log_softmax(1), like=scores).values()
    (packed,) = pack_sequence([dense], scores.offsets(), log_p.size(0), "right")
    return log_p * packed


def padded_step(w: Weights, ids: torch.Tensor, padding: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """The same in plain PyTorch. `padding` is a mask, and `real` lists the other positions."""
    rows, longest = ids.shape
    x = F.embedding(ids, w.table, padding_idx=PADDING_ID) * w.positions[:longest]
    x = torch.cat([w.start.expand(rows, 1, WIDTH), x], dim=1)
    dense = F.linear(x, w.heads).masked_fill(padding, -torch.inf)
    log_p = dense.log_softmax(1).flatten(0, 1).index_select(0, real)
    return log_p * dense.flatten(0, 1).index_select(0, real)


def docstrings() -> Iterator[bytes]:
    """The standard library's docstrings, each on one line. Parsed, since importing a module runs it."""
    for path in sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and (text := ast.get_docstring(node)):
                yield " ".join(text.split()).encode(errors="replace")


def lines_of(path: str) -> Iterator[bytes]:
    """Each line as UTF-8, in which invalid bytes stay as they are. Of a long line, only enough to tell that it is."""
    with open(path, "rb") as file:
        wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(file, *(("utf-16", "replace") if wide else ("utf-8-sig", "surrogateescape")))
        while line := text.readline(MAX_LENGTH + 1):
            yield line.removesuffix("\n").encode(errors="surrogateescape")
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)


def take_batch(lines: Iterable[bytes], positions: int) -> tuple[list[bytes], list[str]]:
    """The first lines, as many as can be padded into `positions`, and notes on what was left out."""
    rows: list[bytes] = []
    notes, longest, cut = [], 0, 0
    for line in lines:
        row = line[:MAX_LENGTH]
        longest = max(longest, len(row))
        if (len(rows) + 1) * (longest + 1) > positions:
            notes.append(f"only the first {len(rows):,} lines are used, to keep the padded batch in memory")
            break
        rows.append(row)
        cut += len(row) < len(line)
    if cut:
        notes.append(f"lines cut to {MAX_LENGTH:,} bytes: {cut:,}")
    return rows, notes


def prepare(rows: list[bytes], device: torch.device) -> tuple[Weights, dict[str, Step]]:
    """Random weights, and both steps with their inputs already on the device."""
    generator = torch.Generator().manual_seed(0)
    shapes = (PADDING_ID + 1, WIDTH), (MAX_LENGTH, WIDTH), (1, 1, WIDTH), (HEADS, WIDTH)
    w = Weights(*(torch.randn(shape, generator=generator).div(2).to(device).requires_grad_() for shape in shapes))

    tokens, lengths = torch.tensor(list(b"".join(rows)), dtype=torch.int64), torch.tensor(list(map(len, rows)))
    ids = jagged.from_lengths(tokens.to(device), lengths)

    # Built without this library, or the check would compare it with itself.
    is_real = torch.arange(int(lengths.max()) + 1) <= lengths[:, None]  # column 0 is the start token
    padded_ids = torch.full_like(is_real[:, 1:], PADDING_ID, dtype=torch.int64).masked_scatter(is_real[:, 1:], tokens)
    padded = padded_ids, ~is_real[..., None], is_real.flatten().nonzero()[:, 0]
    return w, {
        "jagged": functools.partial(jagged_step, w, ids),
        "padded": functools.partial(padded_step, w, *(tensor.to(device) for tensor in padded)),
    }


def with_backward(step: Step, w: Weights) -> dict[str, torch.Tensor]:
    result = step()
    gradients = torch.autograd.grad(result.mean(), w)
    return {"the result": result.detach()} | {
        f"the gradient of {n}": g for n, g in zip(w._fields, gradients, strict=True)
    }


def difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, as a fraction of the largest expected entry."""
    if actual.shape != expected.shape:
        return torch.inf
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    run()
    times = []
    for _ in range(REPEATS):
        start = now()
        run()
        times.append(now() - start)
    return statistics.median(times)


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator hands out at once during a call, beyond what was in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    # The CPU allocator keeps no statistics, but it reports each allocation and release to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # which otherwise logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = pathlib.Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event["name"] == "[memory]"]
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    return max(itertools.accumulate(changes, initial=0))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jagged", description=__doc__)
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="one sequence a line (default: the standard library's docstrings)"
    )
    path = parser.parse_args(argv).file
    source = "the standard library's docstrings" if path is None else repr(path)
    if torch.cuda.is_available():
        device, hardware = torch.device("cuda"), torch.cuda.get_device_name()
        positions = min(GPU_POSITIONS, torch.cuda.mem_get_info()[0] // 4096)
    else:
        device, hardware, positions = torch.device("cpu"), f"CPU, {torch.get_num_threads()} threads", CPU_POSITIONS
    try:
        rows, notes = take_batch(docstrings() if path is None else lines_of(path), positions)
    except OSError as error:
        parser.error(f"cannot read {source}: {error.strerror}")
    if not any(rows):
        where = f"the first {len(rows):,} lines of {source}" if notes else source
        parser.error(f"found no text in {where}; give a file with one sequence a line")

    total, longest = sum(map(len, rows)), max(map(len, rows))
    print(f"Text:   {source}", *(f"        ({note})" for note in notes), sep="\n")
    print(f"Batch:  {len(rows):,} rows, {total:,} byte tokens, longest row {longest:,}")
    print(f"        padded, it would be {1 - total / (len(rows) * longest):.0%} padding")
    print(f"Step:   embedding ({WIDTH} wide), dense multiply, cat, linear, to_dense, from_dense, packing, backward")
    print(f"Device: {hardware}; torch {torch.__version__}, float32", flush=True)

    w, steps = prepare(rows, device)
    runs = {name: functools.partial(with_backward, step, w) for name, step in steps.items()}
    actual, expected = runs["jagged"](), runs["padded"]()
    errors = {name: difference(actual[name], expected[name]) for name in expected}
    if wrong := [f"{name} by {error:.1e}" for name, error in errors.items() if not error <= TOLERANCE]:
        print(f"MISMATCH: jagged and padded differ in {', '.join(wrong)}", file=sys.stderr)
        return 1
    print(f"Check:  the result and {len(w)} gradients match the padded step's, to {max(errors.values()):.1e}\n")

    costs = {name: (median_seconds(run, device), peak_bytes(run, device)) for name, run in runs.items()}
    print(f"{'':16}{'time':>12}{'peak memory':>16}")
    for name, (seconds, size) in costs.items():
        print(f"{name:16}{seconds * 1e3:9.2f} ms{size / 2**20:12.2f} MiB")
    time_ratio, size_ratio = (theirs / ours for ours, theirs in zip(*costs.values(), strict=True))
    print(f"{'padded / jagged':16}{time_ratio:11.2f}x{size_ratio:15.2f}x\n")
    print(
        f"Time is the median of {REPEATS} steps after a warm-up. Memory is the peak of torch's {device.type} allocator"
    )
    print("during one step, beyond the weights and the inputs.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
