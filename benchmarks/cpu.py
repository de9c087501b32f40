"""On a CPU, each core operator's time over that of the faster of torch.nested and padding. Answers are checked first.

A workload keeps its lengths and takes fewer rows. Peers start from data that is already padded or nested.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import pathlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks import multiply
from benchmarks.case import Case, Peer, assert_rounded
from benchmarks.operators import cases, values_of
from benchmarks.table import cell
from benchmarks.timing import host_time
from benchmarks.workloads import WORKLOADS, Batch, Workload

_PARTS = ("history", "llm", "skewed", "narrow", "width-100", "width-3", "giant", "empty")
_FEWEST_ROWS, _FEWEST_FEATURES = 8, 64
_ROUNDS = 7
_FAR_BEHIND = 4  # times the fastest contender: a peer that slow is timed only twice

Run = Callable[[], Any]
# torch.nested refuses some calls, and the gradient of its softmax is wrong.
_unless_wrong = functools.partial(contextlib.suppress, AssertionError, AttributeError, RuntimeError, ValueError)


def fitted(workload: Workload, elements: int) -> Workload:
    """About so many elements when padded. Rows go first, then features, and only then are the longest rows cut."""
    count = min(workload.rows, max(elements // (workload.padded_to * workload.features), _FEWEST_ROWS))
    features = min(workload.features, max(elements // (count * workload.padded_to), _FEWEST_FEATURES))
    columns = min(workload.padded_to, elements // (count * features))
    return dataclasses.replace(workload, rows=count, features=features, padded_to=columns)


def _padded_peer(case: Case, b: Batch) -> Peer:
    """For the cases that bring none."""
    mask = b.mask if case.name == "to_dense" else b.mask.flip(1)
    if case.name == "pack (left)":
        return Peer(lambda: b.dense[mask])
    if case.name in ("to_dense", "unpack (left)"):
        return Peer(lambda: torch.zeros(b.dense.shape, dtype=b.workload.dtype).index_put_((mask,), b.values))
    if case.name == "cat, ragged":  # with the padding on the outside, the two parts of a row meet
        x, z = case.inputs
        parts = [x.to_dense(length=b.columns, padding_side="left"), z.to_dense(length=b.columns)]  # type: ignore[call-arg]
        return Peer(lambda: torch.cat(parts, 1), lambda result: result[torch.cat([mask, b.mask.flip(0)], 1)])
    (x,), side = case.inputs, min(b.columns, multiply._SQUARE_CAP)
    corners = b.mask[:, :side, None] & b.mask[:, None, :side]
    squares, factors = (x.new_zeros(corners.shape).masked_scatter_(corners, v) for v in (x, case.reference(x**0)))
    y = factors[b.lengths.argmax()].clone()
    return Peer(lambda: squares * y, lambda result: result[corners])


def _operands(run: Run) -> list[torch.Tensor]:
    """The floating-point tensors that `run` reads and did not make, in order."""
    seen: dict[int, Any] = {}
    found = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            for tensor in tree_leaves(args) if isinstance(result, torch.Tensor) else ():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and id(tensor) not in seen:
                    found.append(seen.setdefault(id(tensor), tensor))
            seen[id(result)] = result
            return result

    with Watch():
        run()
    return found


def _backward(output: torch.Tensor, operands: Sequence[torch.Tensor], grad: torch.Tensor) -> Run:
    """The backward pass alone. A gradient that is a mere view is written out, as it would be for a leaf."""
    return lambda: [part.contiguous() for part in torch.autograd.grad(output, operands, grad, retain_graph=True)]


def _least_times(runs: dict[str, Run]) -> dict[str, float]:
    """Contenders take turns, and each keeps its best: what disturbs a shared machine only ever adds time."""
    times = dict.fromkeys(runs, math.inf)
    for turn in range(_ROUNDS):
        for name, run in runs.items():
            if turn < 2 or name == "ours" or times[name] < _FAR_BEHIND * min(times.values()):
                times[name] = min(times[name], host_time(run, 1))
    return times


def _right_peers(case: Case, b: Batch) -> dict[str, Peer]:
    expected = case.reference(*map(values_of, case.inputs))
    check = functools.partial(torch.testing.assert_close, rtol=0, atol=0) if case.exact else assert_rounded
    check(values_of(case.run(*case.inputs)), expected)
    peers = {"padded": case.peers.get("padded") or _padded_peer(case, b)}
    assert_rounded(peers["padded"].read(peers["padded"].run()), expected)
    if nested := case.peers.get("nested"):
        with _unless_wrong():
            assert_rounded(nested.read(nested.run()), expected)
            peers["nested"] = nested
    return peers


def _backward_times(case: Case, peers: dict[str, Peer]) -> dict[str, float]:
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    output = case.run(*inputs)
    grad = torch.randn_like(output)
    runs = {"ours": _backward(output, inputs, grad)}
    exact = [values_of(tensor).double().detach().requires_grad_() for tensor in case.inputs]
    expected = torch.autograd.grad(case.reference(*exact), exact, values_of(grad).double())
    for found, wanted in zip(runs["ours"](), expected, strict=True):
        assert_rounded(values_of(found), wanted)

    operands = {name: _operands(peer.run)[: len(inputs)] for name, peer in peers.items()}
    for operand in tree_leaves(operands):
        operand.requires_grad_()
    output = peers["padded"].run()
    runs["padded"] = _backward(output, operands["padded"], torch.randn_like(output))
    if nested := peers.get("nested"):
        with _unless_wrong():
            output = nested.run()
            (its_grad,) = torch.autograd.grad(nested.read(output), output, values_of(grad))
            run = _backward(output, operands["nested"], its_grad)
            for found, wanted in zip(run(), expected, strict=True):
                assert_rounded(found.values() if found.is_nested else found, wanted)
            runs["nested"] = run
    times = _least_times(runs)
    for operand in tree_leaves(operands):  # the next case shares them
        operand.requires_grad_(False)
    return times


def _cases(name: str, b: Batch) -> Iterator[Case]:
    yield from (case for case in cases(b) if case.bars and case.name != "linear_scan")  # padded torch has none
    if name in ("history", "skewed") and b.workload != WORKLOADS[name]:
        yield multiply._square(b)


def measure(name: str, workload: Workload, only: str = "") -> Iterator[dict[str, Any]]:
    b = Batch(workload, "cpu")
    for case in _cases(name, b):
        if only in case.name:
            peers = _right_peers(case, b)
            runs = {"ours": functools.partial(case.run, *case.inputs)} | {k: peer.run for k, peer in peers.items()}
            times = {"forward": _least_times(runs)}
            if case.backward_bytes:
                times["backward"] = _backward_times(case, peers)
            yield {"workload": name, "operator": case.name, **times}


def _ratio(times: dict[str, float]) -> float:
    return times["ours"] / min(time for name, time in times.items() if name != "ours")


def table(records: list[dict[str, Any]], parts: Sequence[str]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for record in records:
        ratios = [f"{_ratio(record[way]):.2f}" if way in record else "   -" for way in ("forward", "backward")]
        cells.setdefault(record["operator"], {})[record["workload"]] = " ".join(ratios)
    lines = {"": dict(zip(parts, parts, strict=True)), **cells}
    return "\n".join(f"{name:16}" + "".join(cell(line.get(part), 12) for part in parts) for name, line in lines.items())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("parts", nargs="*", default=_PARTS, help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--elements", type=int, default=2**23, help="the size of a padded operand")
    parser.add_argument("--own-dtypes", action="store_true", help="each workload's dtype, in place of float32")
    parser.add_argument("--only", default="", help="the operators whose names contain this")
    parser.add_argument("--json", type=pathlib.Path, help="also save every time, in microseconds, to this file")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    start = time.perf_counter()
    records: list[dict[str, Any]] = []
    for name in options.parts:
        workload = fitted(WORKLOADS[name], options.elements)
        if not options.own_dtypes:
            workload = dataclasses.replace(workload, dtype=torch.float32)
        print(f"{name}: [{workload.rows}, {workload.padded_to}, {workload.features}], {workload.dtype}", flush=True)
        records += measure(name, workload, options.only)
    print(f"\ntorch {torch.__version__}, {torch.get_num_threads()} threads, {time.perf_counter() - start:.0f} s")
    print("Our time over the faster peer's, forward and backward. The square multiply is always float16.")
    print(table(records, options.parts))
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
