"""`x @ w` with a weight for each row, and the product that gives those weights' gradient, in bfloat16."""

from collections.abc import Iterator

import torch

from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.workloads import WORKLOADS, Batch, Workload

# The workload, whose features are both sizes of a weight; the rival of `x @ w`; and the bar.
_SHAPES = {
    "experts": (Workload(64, lambda r, _: r.randint(0, 1024), 1024, 2048, torch.bfloat16), "grouped_mm", 0.9),
    "users": (Workload(1024, lambda r, _: r.randint(0, 156), 156, 256, torch.bfloat16), "floor", 1.4),
    **{name: (WORKLOADS[name], "floor", 1.4) for name in ("skewed", "width-100", "width-3", "giant")},
}


def _contests(name: str, b: Batch, rival: str, bar: float | None) -> Iterator[Contest]:
    width, y, ends = b.workload.features, b.x.with_values(b.random(b.total)), b.offsets[1:].int()
    w = b.random(b.rows, width)
    traffic, flops = 2 * b.values.nbytes + w.nbytes, 2 * b.total * width * width
    padded, padded_y, nested = b.pad(b.values), b.pad(y.values()), b.nested(b.values)
    yield Contest(
        f"x @ w, {name}",
        {
            "ours": lambda: Peer(lambda: b.x @ w, lambda x: x.values()),
            "grouped_mm": lambda: Peer(lambda: torch._grouped_mm(b.values, w, ends)),
            "nested": lambda: Peer(lambda: nested @ w, lambda x: x.values()),
            "padded": lambda: Peer(lambda: padded @ w, b.unpad),
        },
        b.unpad(padded.float() @ w.float()),
        rival,
        bar,
        traffic,
        flops,
    )
    yield Contest(
        f"x.mT @ y, {name}",
        {"ours": lambda: Peer(lambda: b.x.mT @ y), "padded": lambda: Peer(lambda: padded.mT @ padded_y)},
        padded.float().mT @ padded_y.float(),
        "floor",
        None,
        traffic,
        flops,
    )


def contests(device: str, shrink: int) -> Iterator[Contest]:
    for name, (workload, rival, bar) in _SHAPES.items():
        yield from _contests(name, Batch(workload, device, shrink), rival, bar)
