"""Run cells of the kernel tables once each, beside their floors, for a profiler that starts switched off.

Each run has an NVTX range of its cell's name. docs/performance.md has a command for Nsight Compute.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks.case import BACKWARD, Case
from benchmarks.operators import cases
from benchmarks.timing import flush_cache, plain_copy
from benchmarks.workloads import EVERY_WORKLOAD, Batch

Run = Callable[[], object]


def _directions(case: Case) -> Iterator[tuple[str, Callable[[], Run], int]]:
    yield case.name, lambda: functools.partial(case.run, *case.inputs), case.bytes_moved
    if case.backward_bytes:
        yield case.name + BACKWARD, lambda: case.prepare_backward()[0], case.backward_bytes


def runs(cells: Sequence[str], device: str, shrink: int = 1) -> Iterator[tuple[str, Run]]:
    """Each cell, named as "workload: operator", and then its floor."""
    missing = set(cells)
    for name, workload in EVERY_WORKLOAD.items():
        if any(cell.startswith(f"{name}: ") for cell in cells):
            for case in cases(Batch(workload, device, shrink)):
                for operator, prepare, byte_count in _directions(case):
                    if (cell := f"{name}: {operator}") in cells:
                        missing.discard(cell)
                        yield cell, prepare()
                        yield f"{cell}, floor", plain_copy(byte_count, device)
    if missing:
        raise SystemExit(f"no such cell: {'; '.join(sorted(missing))}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.once", description=__doc__)
    parser.add_argument("cells", nargs="+", help='such as "giant: x.softmax(1), backward"')
    with torch.autograd.set_multithreading_enabled(False):  # a range belongs to its thread
        for name, run in runs(parser.parse_args().cells, "cuda"):
            run()  # compiles, and builds the indices
            flush_cache("cuda")
            with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(name):
                run()


if __name__ == "__main__":
    main()
