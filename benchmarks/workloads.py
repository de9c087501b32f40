"""The batches that every operator is measured on."""

import dataclasses
import functools
import random
from collections.abc import Callable

import torch

import jagged


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int
    length: Callable[[random.Random, int], int]  # from a generator and the row's number
    padded_to: int
    features: int
    dtype: torch.dtype
    shortest: int = 0

    @property
    def is_narrow(self) -> bool:
        """A token is so small that its 4-byte row index is a large part of the traffic."""
        return self.features * self.dtype.itemsize < 16


WORKLOADS = {
    "history": Workload(1024, lambda r, _: 78 + r.randint(-26, 27), 260, 256, torch.float16),
    "llm": Workload(32, lambda r, _: r.randint(64, 4096), 4096, 4096, torch.bfloat16),
    "skewed": Workload(4096, lambda r, _: min(2048, int(r.lognormvariate(4, 1.2))), 2048, 128, torch.bfloat16),
    "narrow": Workload(262144, lambda r, _: min(256, int(r.expovariate(1 / 30))), 256, 1, torch.float32),
    "width-100": Workload(4096, lambda r, _: r.randint(0, 150), 151, 100, torch.bfloat16),
    "width-3": Workload(131072, lambda r, _: min(255, int(r.expovariate(1 / 50))), 255, 3, torch.bfloat16),
    "giant": Workload(32, lambda r, row: 400_000 if row == 7 else r.randint(0, 8), 400_000, 64, torch.bfloat16),
    "width-1000": Workload(1024, lambda r, _: r.randint(0, 120), 120, 1000, torch.bfloat16),
    "empty": Workload(65536, lambda r, _: r.randint(1, 128) if r.random() < 0.05 else 0, 128, 128, torch.bfloat16),
    "many": Workload(10240, lambda r, _: 78 + r.randint(-26, 27), 260, 256, torch.float16),
}
# Shapes that suit the kernels badly. A full run leaves them out.
AWKWARD = {
    "long-64": Workload(128, lambda r, _: r.randint(3300, 4096), 4096, 64, torch.bfloat16),
    "longer-64": Workload(32, lambda r, _: r.randint(15_000, 20_000), 20_000, 64, torch.bfloat16),
    "longer-1": Workload(128, lambda r, _: r.randint(30_000, 40_000), 40_000, 1, torch.float32),
    "short-3": Workload(131072, lambda r, _: r.randint(20, 40), 40, 3, torch.bfloat16),
    "sparse-1": dataclasses.replace(WORKLOADS["empty"], rows=1 << 20, features=1, dtype=torch.float32),
    "sparse-150": dataclasses.replace(WORKLOADS["empty"], rows=32768, features=150),
    "width-101": dataclasses.replace(WORKLOADS["width-100"], features=101),
    "giant-3": Workload(32, lambda r, row: 4_000_000 if row == 7 else r.randint(0, 8), 4_000_000, 3, torch.bfloat16),
}
EVERY_WORKLOAD = WORKLOADS | AWKWARD


class Batch:
    """One workload's data, in the forms that the contenders take."""

    def __init__(self, workload: Workload, device: str, shrink: int = 1) -> None:
        generator = random.Random(0)
        self.workload, self.device = workload, device
        self.rows, self.columns = max(workload.rows // shrink, 8), max(workload.padded_to // shrink, 8)
        drawn = [workload.length(generator, row) for row in range(self.rows)]
        self.host_lengths = [min(max(length, workload.shortest), self.columns) for length in drawn]
        self.total = sum(self.host_lengths)
        self.filled_rows = self.rows - self.host_lengths.count(0)
        self.token_bytes = workload.features * workload.dtype.itemsize
        self.x = self.jagged()
        self.values, self.offsets = self.x.values(), self.x.offsets()
        self.lengths = self.offsets.diff()
        self.row = torch.repeat_interleave(self.lengths)
        self.column = torch.arange(self.total, device=device) - self.offsets[self.row]
        self.slot = self.row * self.columns + self.column

    def random(self, *leading: int) -> torch.Tensor:
        return torch.randn(*leading, self.workload.features, dtype=self.workload.dtype, device=self.device)

    def jagged(self, lengths: list[int] | None = None) -> jagged.JaggedTensor:
        return jagged.from_lengths(self.random(self.total), lengths or self.host_lengths)

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self.random(self.rows, self.columns)

    @functools.cached_property
    def mask(self) -> torch.Tensor:
        return torch.arange(self.columns, device=self.device) < self.lengths[:, None]

    def pad(self, values: torch.Tensor, slot: torch.Tensor | None = None) -> torch.Tensor:
        padded = values.new_zeros(self.rows * self.columns, values.size(1))
        return padded.index_copy_(0, self.slot if slot is None else slot, values).view(self.rows, self.columns, -1)

    def unpad(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.flatten(0, 1).index_select(0, self.slot)

    def nested(self, values: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        shortest, longest = min(self.host_lengths), max(self.host_lengths)
        offsets = self.offsets if offsets is None else offsets
        return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=shortest, max_seqlen=longest)
