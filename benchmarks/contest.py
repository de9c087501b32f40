"""Cases that are bound by arithmetic or by the host, and so are judged against a rival and not only the floor."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.case import Peer, assert_rounded
from benchmarks.timing import Time, call_time, device_time, floor_time

_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Contest:
    name: str
    contenders: dict[str, Callable[[], Peer]]  # "ours" and its peers, each set up only when it is wanted
    expected: Any
    rival: str  # a contender; or "floor"; or the fastest of several that are named "<rival>: <way>"
    bar: float | None  # the most that our time may be, as a multiple of the rival's
    floor_bytes: int = 0
    flops: int = 0
    timer: Callable[[Callable[[], object], str], Time] = call_time
    check: Callable[[Any, Any], None] = assert_rounded  # of an answer against `expected`
    floor_bar: float | None = None  # a second bar, as a multiple of the floor


def _peak_memory(run: Callable[[], object], device: str) -> int | None:
    """All that a call allocates, its result included."""
    if device == "cpu":
        return None
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


def measure(contest: Contest, device: str) -> dict[str, Any]:
    times: dict[str, float | str] = {}
    peaks, close, errors, fastest = {}, {}, {}, math.inf
    for name, set_up in contest.contenders.items():
        try:
            peer = set_up()
            contest.check(peer.read(peer.run()), contest.expected)
        except Exception as error:
            if name == "ours":
                raise
            times[name] = "wrong" if isinstance(error, AssertionError) else "fails"
            errors[name] = repr(error)
            continue
        peaks[name] = _peak_memory(peer.run, device)
        if name in ("ours", contest.rival):
            close[name] = peer.run
        else:
            times[name] = time = contest.timer(peer.run, device).median
            if name.startswith(f"{contest.rival}:") and time < fastest:
                fastest, close[contest.rival] = time, peer.run
        del peer
    # A GPU slows as it warms, so the two whose ratio counts take turns.
    rounds = [{name: contest.timer(run, device).median for name, run in close.items()} for _ in range(_ROUNDS)]
    times |= {name: statistics.median(found[name] for found in rounds) for name in close}
    if contest.floor_bytes:
        times["floor"] = floor_time(contest.floor_bytes, device, call_time)
    counts_host = contest.timer is call_time and device == "cuda"
    on_device = {name: device_time(run, device).median for name, run in close.items() if counts_host}
    about = {"contest": contest.name, "rival": contest.rival, "bar": contest.bar, "flops": contest.flops}
    return {**about, "times": times, "on_device": on_device, "rounds": rounds, "peak_bytes": peaks, "errors": errors}


def line(record: dict[str, Any]) -> str:
    times, peaks, bar = record["times"], record["peak_bytes"], record["bar"]
    ours, rival = times["ours"], times.get(record["rival"])
    facts = []
    if isinstance(rival, float):
        facts.append(f"{ours / rival:.2f} of {record['rival']}")
        if bar:
            facts.append(f"bar {bar:.2f}" + ", over the bar" * (ours > bar * rival))
    if record["flops"]:
        facts.append(f"{record['flops'] / ours / 1e6:.3g} TFLOP/s")
    cells = [
        f"{name} {time}" if isinstance(time, str) else f"{name} {time:,.0f}" + _mebibytes(peaks.get(name))
        for name, time in sorted(times.items(), key=lambda item: item[0] != "ours")
    ]
    if on_device := ", ".join(f"{name} {time:,.0f}" for name, time in record["on_device"].items()):
        cells[-1] += f"; without the host: {on_device}"
    return f"{record['contest']:46}{', '.join(facts)}\n    {', '.join(cells)}"


def _mebibytes(count: int | None) -> str:
    return "" if count is None else f" ({count / 2**20:,.0f} MiB)"
