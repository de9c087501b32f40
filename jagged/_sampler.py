"""A batch sampler that fills each batch up to a number of tokens.

Every batch is a run of one shuffled order, which all ranks compute alike. Packing by size would fill batches further,
but would tie a sample's companions, and its place in the epoch, to its length.
"""

import array
import bisect
import hashlib
import operator
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from jagged._arguments import integer_vector, require_size


class _Plan(NamedTuple):
    """One rank's epoch: batch i is `order[starts[i] : stops[i]]`."""

    epoch: int
    order: torch.Tensor
    starts: Sequence[int]
    stops: Sequence[int]


class TokenBudgetSampler(Sampler[list[int]]):
    """Lists of indices whose `lengths` add up to at most `max_tokens`, for a DataLoader's `batch_sampler`.

    The batches depend only on the arguments and on `set_epoch`. Every rank gets the same number of them, and together
    they hold each sample once. `drop_last` leaves out a last step in which not every rank would have a full batch.
    `rank` and `world_size` default to those of torch.distributed.

    >>> list(TokenBudgetSampler([3, 4, 2, 0, 8, 1], max_tokens=8, shuffle=False))
    [[0, 1], [2, 3], [4], [5]]
    """

    def __init__(
        self,
        lengths: torch.Tensor | Sequence[int],
        max_tokens: int,
        *,
        max_rows: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._max_tokens = _require_positive(max_tokens, "max_tokens")
        if not isinstance(lengths, torch.Tensor) and hasattr(lengths, "__array__"):  # a column of Arrow or pandas
            lengths = lengths.__array__()
        self._lengths = integer_vector(lengths, "lengths").to("cpu", copy=True)
        _require_within_budget(self._lengths, self._max_tokens)
        self._max_rows = len(self._lengths) + 1 if max_rows is None else _require_positive(max_rows, "max_rows")
        self._shuffle, self._seed, self._drop_last = shuffle, operator.index(seed), drop_last
        self._rank, self._world_size = _place_in_world(rank, world_size)
        self._epoch = 0
        self._latest: _Plan | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this call, every pass repeats the first."""
        self._epoch = require_size(epoch, "epoch")

    def __len__(self) -> int:
        """This rank's number of batches in the current epoch. With shuffling it varies a little between epochs."""
        return len(self._plan().starts)

    def __iter__(self) -> Iterator[list[int]]:
        _, order, starts, stops = self._plan()
        return (order[start:stop].tolist() for start, stop in zip(starts, stops, strict=True))

    def _plan(self) -> _Plan:
        if self._latest is None or self._latest.epoch != self._epoch:
            order = self._order()
            runs = _Runs(self._lengths[order], self._max_tokens, self._max_rows)
            cuts = runs.cut_into_steps(self._world_size, self._drop_last)
            starts, stops = (places[self._rank :: self._world_size] for places in (cuts[:-1], cuts[1:]))
            self._latest = _Plan(self._epoch, order, starts, stops)
        return self._latest

    def _order(self) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(len(self._lengths), device="cpu")
        # Under `seed + epoch`, runs with neighbouring seeds would see the same orders, one epoch apart.
        digest = hashlib.sha256(f"{self._seed} {self._epoch}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        return torch.randperm(len(self._lengths), generator=generator, device="cpu")


class _Runs:
    """Cuts samples, in their given order, into runs within the limits. Run i is `cuts[i] : cuts[i + 1]`."""

    def __init__(self, lengths: torch.Tensor, max_tokens: int, max_rows: int) -> None:
        self.count, self.max_tokens, self.max_rows = len(lengths), max_tokens, max_rows
        # The tokens before each sample. `bisect` searches an array far sooner than a call into torch returns.
        self.before = array.array("q", [0]) * (self.count + 1)
        torch.cumsum(lengths, 0, out=torch.frombuffer(self.before, dtype=torch.int64)[1:])

    def latest_stop(self, start: int) -> int:
        last = min(start + self.max_rows, self.count)
        return bisect.bisect_right(self.before, self.before[start] + self.max_tokens, start, last + 1) - 1

    def earliest_start(self, stop: int) -> int:
        return bisect.bisect_left(self.before, self.before[stop] - self.max_tokens, max(stop - self.max_rows, 0), stop)

    def reaches_a_limit(self, start: int, stop: int) -> bool:
        return stop - start == self.max_rows or self.before[stop] - self.before[start] == self.max_tokens

    def cut_into_steps(self, ranks: int, drop_last: bool) -> Sequence[int]:
        """Runs whose number is a multiple of `ranks`. Each is as long as it can be, until the end."""
        cuts = array.array("q", [0])
        while cuts[-1] < self.count:
            cuts.append(self.latest_stop(cuts[-1]))
        runs = len(cuts) - 1
        if not runs:
            return cuts
        if drop_last:
            full = runs if self.reaches_a_limit(cuts[-2], cuts[-1]) else runs - 1
            return cuts[: full - full % ranks + 1]
        wanted = runs + -runs % ranks
        if wanted > self.count:
            raise ValueError(
                f"TokenBudgetSampler: {ranks} ranks need {wanted} batches between them, but there are only "
                f"{self.count} samples; pass drop_last=True, or raise the limits"
            )
        kept = wanted - ranks
        while self.count - cuts[kept] < wanted - kept:  # too few samples remain for the last step, so it borrows
            kept -= ranks
        return cuts[: kept + 1] + array.array("q", self.share_evenly(cuts[kept], wanted - kept))

    def share_evenly(self, start: int, runs: int) -> Iterator[int]:
        """The stops of exactly `runs` runs, of similar totals, that hold all samples from `start` on."""
        earliest = [self.count]  # entry k: the earliest start from which k runs reach the end
        for _ in range(runs - 1):
            earliest.append(self.earliest_start(earliest[-1]))
        for later in reversed(range(runs)):
            least, most = max(start + 1, earliest[later]), min(self.latest_stop(start), self.count - later)
            target = self.before[start] + (self.before[-1] - self.before[start]) / (later + 1)
            start = bisect.bisect_left(self.before, target, least, most)
            if start > least and target - self.before[start - 1] < self.before[start] - target:
                start -= 1
            yield start


def _require_positive(value: int, name: str) -> int:
    if (value := require_size(value, name)) == 0:
        raise ValueError(f"TokenBudgetSampler: {name} must be at least 1, not 0")
    return value


def _require_within_budget(lengths: torch.Tensor, max_tokens: int) -> None:
    outside = ((lengths < 0) | (lengths > max_tokens)).nonzero()
    if outside.numel():
        index = int(outside[0])
        raise ValueError(
            f"TokenBudgetSampler: lengths must lie between 0 and max_tokens, {max_tokens}, but sample {index} has "
            f"length {int(lengths[index])} ({len(outside)} in all do not); cut or drop those, or raise max_tokens"
        )


def _place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        if os.environ.get("WORLD_SIZE", "1") != "1":  # or every process would quietly take all the batches
            raise RuntimeError(
                f"TokenBudgetSampler: WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torch.distributed is not "
                "initialised; call init_process_group() first, or pass rank and world_size"
            )
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError("TokenBudgetSampler: pass both rank and world_size, or neither")
    rank, world_size = require_size(rank, "rank"), _require_positive(world_size, "world_size")
    if rank >= world_size:
        raise ValueError(f"TokenBudgetSampler: rank must lie in [0, {world_size}), but it is {rank}")
    return rank, world_size
