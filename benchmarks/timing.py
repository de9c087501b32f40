"""Timers. Each returns microseconds: the median, then the 20th and 80th percentiles."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

_CACHE_BYTES = 256 << 20
_HEAD_START_CYCLES = 10_000_000


class Time(NamedTuple):
    median: float
    low: float
    high: float


def _summarize(samples: list[float]) -> Time:
    fifths = statistics.quantiles(samples, n=5)
    return Time(statistics.median(samples), fifths[0], fifths[-1])


def flush_cache(device: str) -> None:
    """As `do_bench` does, which leaves the cache full of modified lines."""
    torch.zeros(_CACHE_BYTES // 4, dtype=torch.int32, device=device)


def call_time(run: Callable[[], object], device: str) -> Time:
    """One call with a cold cache, allocation included; host time counts once the device has to wait for it."""
    if device == "cpu":
        return _summarize([host_time(run, 1) for _ in range(5)])
    from triton.testing import do_bench

    return Time(*(ms * 1e3 for ms in do_bench(run, warmup=5, rep=25, quantiles=(0.5, 0.2, 0.8))))


def device_time(run: Callable[[], object], device: str, head_start: int = _HEAD_START_CYCLES) -> Time:
    """As `call_time`, but the host is given a head start, since starting autograd's engine outlasts small kernels."""
    if device == "cpu":
        return call_time(run, device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(15)]
    for start, stop in events:
        torch.cuda._sleep(head_start)
        flush_cache(device)
        start.record()
        run()
        stop.record()
    torch.cuda.synchronize()
    return _summarize([start.elapsed_time(stop) * 1e3 for start, stop in events])


def forward_time(run: Callable[[], object], device: str) -> Time:
    """`device_time` of a call that needs no engine. An H200 empties its cache faster than a slow host makes a call."""
    return device_time(run, device, _HEAD_START_CYCLES // 10)


def stream_time(run: Callable[[], object], device: str, steps: int) -> Time:
    """Wall time for each call on a stream of `steps` batches, until the device is done: the slower sets the pace."""
    samples = []
    for _ in range(2):
        torch.cuda.synchronize()
        samples.append(host_time(run, steps) + host_time(torch.cuda.synchronize, 1) / steps)
    return _summarize(samples)


def in_one_thread(timer: Callable[[Callable[[], object], str], Time], run: Callable[[], object], device: str) -> Time:
    """With backward passes in the calling thread. A thread that has slept runs slowly for a while."""
    with torch.autograd.set_multithreading_enabled(False):
        return timer(run, device)


def plain_copy(byte_count: int, device: str) -> Callable[[], torch.Tensor]:
    """A copy that reads and writes `byte_count` bytes in all."""
    return torch.randint(256, (byte_count // 2,), dtype=torch.uint8, device=device).clone


def floor_time(byte_count: int, device: str, timer: Callable[..., Time]) -> float:
    return timer(plain_copy(byte_count, device), device).median


def host_time(run: Callable[[], object], calls: int) -> float:
    """Wall time for each of several calls in a row."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls * 1e6
