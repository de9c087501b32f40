"""cat along the ragged axis and along features."""

from collections.abc import Iterator

import torch

from benchmarks.case import Case, Peer
from benchmarks.workloads import Batch


def cases(b: Batch) -> Iterator[Case]:
    size, z, y = b.values.nbytes, b.jagged(b.host_lengths[::-1]), b.x.with_values(b.random(b.total))
    tokens = torch.arange(b.total, device=b.device)
    first = tokens + z.offsets()[b.row]
    second = tokens + b.offsets[torch.repeat_interleave(z.lengths()) + 1]
    yield Case(
        "cat, ragged",
        lambda x, z: torch.cat([x, z], 1),
        (b.x, z),
        lambda x, z: x.new_empty(2 * b.total, x.size(1)).index_copy_(0, first, x).index_copy_(0, second, z),
        4 * size,
        4 * size,
        (1.15, 1.7),
    )

    nested, padded = ([form(b.values), form(y.values())] for form in (b.nested, b.pad))
    yield Case(
        "cat, features",
        lambda x, y: torch.cat([x, y], 2),
        (b.x, y),
        lambda x, y: torch.cat([x, y], 1),
        4 * size,
        0,
        peers={
            "nested": Peer(lambda: torch.cat(nested, 2), lambda result: result.values()),
            "padded": Peer(lambda: torch.cat(padded, 2), b.unpad),
        },
    )
