"""Time each operator beside a plain copy of as many bytes, and beside its peers. Answers are checked first."""

import argparse
import functools
import importlib.metadata
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import (
    attention,
    cat,
    contest,
    host,
    huggingface,
    indexing,
    multiply,
    padding,
    products,
    rows,
    sampling,
    serving,
    startup,
    table,
    transformer,
)
from benchmarks.case import Case, Peer, assert_rounded, fbgemm
from benchmarks.table import cell
from benchmarks.timing import call_time, device_time, floor_time
from benchmarks.workloads import WORKLOADS, Batch
from jagged import JaggedTensor

PEERS = ("indexed", "nested", "padded", "segment", "fbgemm")
PEER_MARGIN = 1.03
CONTESTS = {
    "attention": attention.contests,
    "products": products.contests,
    "transformer": transformer.contests,
    "huggingface": huggingface.contests,
}
TABLES = {"serving": serving.contests, "sampling": sampling.contests}
PARTS = [*WORKLOADS, *CONTESTS, *TABLES, "host", "startup"]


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
            peers[name] = call_time(peer.run, device).median
    return {
        "ours": call_time(lambda: case.run(*case.inputs), device),
        "floor": floor_time(case.bytes_moved, device, call_time),
        "allowance": case.allowance,
        "bytes": case.bytes_moved,
        "extra_bytes": extra_memory(lambda: case.run(*case.inputs), device),
        "peers": peers,
    }


def measure_backward(case: Case, device: str) -> dict[str, Any]:
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    output = case.run(*inputs)
    grad = torch.randn_like(output)

    def backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, inputs, grad, retain_graph=True)

    exact = [values_of(tensor).double().detach().requires_grad_() for tensor in case.inputs]
    expected = torch.autograd.grad(case.reference(*exact), exact, values_of(grad).double())
    for found, wanted in zip(backward(), expected, strict=True):
        assert_rounded(values_of(found), wanted)
        if case.exact:  # a norm would let a small entry be wrong beside a large one
            tolerance = max(torch.finfo(found.dtype).eps, 1e-5)
            torch.testing.assert_close(values_of(found).double(), wanted, rtol=tolerance, atol=1e-2)
    del exact, expected, found, wanted
    return {
        "ours": device_time(backward, device),
        "floor": floor_time(case.backward_bytes, device, device_time),
        "bytes": case.backward_bytes,
        "peers": {},
    }


def measure_kernels(name: str, device: str, shrink: int) -> Iterator[dict[str, Any]]:
    batch = Batch(WORKLOADS[name], device, shrink)
    for family in (padding, multiply, cat, indexing, rows):
        for case in family.cases(batch):
            about = {"workload": name, "bar": case.bars and case.bars[batch.workload.is_narrow]}
            yield {**about, "operator": case.name, **measure_forward(case, device)}
            if case.backward_bytes:
                yield {**about, "operator": f"{case.name}, backward", **measure_backward(case, device)}


def kernel_line(record: dict[str, Any]) -> str:
    ours, peers = record["ours"].median, record["peers"]
    ratio = ours / record["floor"]
    fastest = min((time for time in peers.values() if isinstance(time, float)), default=ours)
    bar = record["bar"]
    over = bar and ours > bar * record["floor"] + record.get("allowance", 0)
    verdict = "over the bar" if over else "behind a peer" if ours > PEER_MARGIN * fastest else ""
    return (
        f"{record['operator']:26}{cell(ours)}{cell(record['floor'])}{ratio:7.2f}{f'{bar:.2f}' if bar else '':>6}"
        f"{record['bytes'] / ours / 1e3:7.0f}{''.join(cell(peers.get(name)) for name in PEERS)}  {verdict}"
    ).rstrip()


def host_line(record: dict[str, Any]) -> str:
    verdict = "over the bar" if record["bar"] and record["ours"] > record["bar"] else ""
    cells = "".join(cell(record.get(label)) for label in ("ours", "plain", "nested", "bar"))
    return f"{record['call']:26}{cells}  {verdict}".rstrip()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", type=int, default=1, help="divide rows and lengths by this, for a quick trial")
    parser.add_argument("--json", type=pathlib.Path, help="also save every figure, with its spread, to this file")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    machine = {"device": "CPU", "torch": torch.__version__}
    if options.device == "cuda":
        machine |= {"device": torch.cuda.get_device_name(), "triton": importlib.metadata.version("triton")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), "(times in microseconds)")
    records: list[dict[str, Any]] = []
    for part in options.parts or PARTS:
        first = len(records)
        if part == "host":
            print(f"\n{'host time':26}{''.join(map(cell, ('ours', 'plain', 'nested', 'bar')))}")
            lines, measured = host_line, host.measure(options.device)
        elif part == "startup":
            print(f"\n{startup.heading()}")
            lines, measured = startup.line, startup.measure(options.device, options.shrink)
        elif part in CONTESTS:
            print(f"\n{part}")
            contests = CONTESTS[part](options.device, options.shrink)
            lines, measured = contest.line, (contest.measure(each, options.device) for each in contests)
        elif part in TABLES:
            print(f"\n{table.heading(part, options.device)}")
            contests = TABLES[part](options.device, options.shrink)
            lines, measured = table.line, (table.measure(each, options.device) for each in contests)
        else:
            print(f"\n{part:26}{cell('ours')}{cell('floor')}  ratio   bar   GB/s{''.join(map(cell, PEERS))}")
            lines, measured = kernel_line, measure_kernels(part, options.device, options.shrink)
        for record in measured:
            print(lines(record), flush=True)
            records.append(record)
        if part == "sampling":
            print(sampling.summary(records[first:]))
    if options.json:
        options.json.write_text(json.dumps({**machine, "records": records}, indent=1))
    if failed := [record["contest"] for record in records if "ours" in record.get("errors", ())]:
        raise SystemExit(f"no right answer for: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
