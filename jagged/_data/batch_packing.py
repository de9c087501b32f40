"""Divide samples into batches that keep within a number of tokens and of rows.

The loops run on Python's `array`, which is read and searched far sooner than a call into torch returns.
"""

import array
import bisect
from collections.abc import Iterator
from typing import NamedTuple

import torch

from jagged._structure.offsets_cache import running_sums

_SHARERS = 8  # for each step that has to be added, this many give up some of their samples


class Limits(NamedTuple):
    tokens: int
    rows: int


class Batches(NamedTuple):
    """Batch i is `order[cuts[i] : cuts[i + 1]]`. The last holds what was left over."""

    order: torch.Tensor
    cuts: torch.Tensor


def cut_in_order(lengths: torch.Tensor, limits: Limits) -> Batches:
    """Each batch ends when the next sample would not fit."""
    runs, cuts = _Runs(lengths, limits), array.array("q", [0])
    while cuts[-1] < runs.count:
        cuts.append(runs.latest_stop(cuts[-1]))
    return Batches(torch.arange(len(lengths), device="cpu"), _as_tensor(cuts))


def pack_at_random(lengths: torch.Tensor, limits: Limits, generator: torch.Generator) -> Batches:
    """Take samples in a random order. When one does not fit, fill the gap with the longest unused samples that do.

    Sorting by length would fill batches as well, but would make each one all long samples or all short ones.
    """
    shuffled = torch.randperm(len(lengths), generator=generator, device="cpu")
    queue = lengths[shuffled]
    fillers, is_taken = _Fillers(queue), bytearray(len(queue))
    places, cuts = array.array("q"), array.array("q", [0])
    room, rows_left = limits
    for place, length in enumerate(_as_array(queue)):
        if is_taken[place]:
            continue
        if length > room or not rows_left:
            while rows_left and room and (filler := fillers.take(room, place)):
                places.append(filler[0])
                is_taken[filler[0]], room, rows_left = True, room - filler[1], rows_left - 1
            cuts.append(len(places))
            room, rows_left = limits
        places.append(place)
        room, rows_left = room - length, rows_left - 1
    if places:
        cuts.append(len(places))
    return _in_random_order(Batches(shuffled[_as_tensor(places)], _as_tensor(cuts)), generator)


class _Fillers:
    """The places in a queue of samples, grouped by length. Empty samples fill nothing, and are left out."""

    def __init__(self, queue: torch.Tensor) -> None:
        # Negated, the short lengths come last. They run out first, and there a deletion moves little.
        negated, places = queue.neg().sort(stable=True)
        sizes, counts = negated[negated < 0].unique_consecutive(return_counts=True)
        edges = running_sums(counts)
        self.places, self.negated = _as_array(places), _as_array(sizes)
        self.starts, self.stops = _as_array(edges[:-1]), _as_array(edges[1:])

    def take(self, room: int, reached: int) -> tuple[int, int] | None:
        """The place and length of the longest sample after place `reached` that fits. Of equals, the last."""
        group = bisect.bisect_left(self.negated, -room)
        while group < len(self.negated):
            last = self.stops[group] - 1
            if last >= self.starts[group] and self.places[last] > reached:
                self.stops[group] = last
                return self.places[last], -self.negated[group]
            del self.negated[group], self.starts[group], self.stops[group]
        return None


def reshuffle(batches: Batches, lengths: torch.Tensor, generator: torch.Generator) -> Batches:
    """Exactly as many batches: samples of equal length change places, and then the batches do."""
    shuffled = torch.randperm(len(lengths), generator=generator, device="cpu")
    order = torch.empty_like(shuffled)
    order[lengths[batches.order].argsort(stable=True)] = shuffled[lengths[shuffled].argsort(stable=True)]
    return _in_random_order(Batches(order, batches.cuts), generator)


def _in_random_order(batches: Batches, generator: torch.Generator) -> Batches:
    """Fillers run out as packing goes on, so late batches have longer samples. The last, partial one stays last."""
    order, cuts = batches
    turns = torch.arange(len(cuts) - 1, device="cpu")
    turns[:-1] = torch.randperm(len(turns[:-1]), generator=generator, device="cpu")
    sizes = cuts.diff()[turns]
    new_cuts = running_sums(sizes)
    shifts = (cuts[turns] - new_cuts[:-1]).repeat_interleave(sizes)
    return Batches(order[torch.arange(len(order), device="cpu") + shifts], new_cuts)


def steps_of(batches: Batches, lengths: torch.Tensor, limits: Limits, ranks: int, drop_last: bool) -> int:
    """How many times each rank gets a batch."""
    count = len(batches.cuts) - 1
    if drop_last and count:
        last = lengths[batches.order[int(batches.cuts[-2]) :]]
        is_full = len(last) == limits.rows or int(last.sum()) == limits.tokens
        return (count if is_full else count - 1) // ranks
    return -(-count // ranks)


def fit_to_steps(
    batches: Batches, lengths: torch.Tensor, limits: Limits, steps: int, ranks: int, drop_last: bool
) -> list[int]:
    """Cuts for exactly `steps * ranks` batches, which must be no fewer than `steps_of` gives."""
    cuts, wanted = batches.cuts.tolist(), steps * ranks
    added = steps - steps_of(batches, lengths, limits, ranks, drop_last)
    if not wanted or (drop_last and not added):
        return cuts[: wanted + 1]
    kept = max(steps - 1 - _SHARERS * added, 0) * ranks
    while len(lengths) - cuts[kept] < wanted - kept:  # too few samples remain for the last steps, so they borrow
        kept -= ranks
    rest = _Runs(lengths[batches.order[cuts[kept] :]], limits)
    return cuts[: kept + 1] + [cuts[kept] + stop for stop in rest.share_evenly(wanted - kept)]


class _Runs:
    """Cuts samples, in their given order, into runs within the limits."""

    def __init__(self, lengths: torch.Tensor, limits: Limits) -> None:
        self.count, (self.max_tokens, self.max_rows) = len(lengths), limits
        self.before = _as_array(running_sums(lengths))  # the tokens before each sample

    def latest_stop(self, start: int) -> int:
        last = min(start + self.max_rows, self.count)
        return bisect.bisect_right(self.before, self.before[start] + self.max_tokens, start, last + 1) - 1

    def earliest_start(self, stop: int) -> int:
        return bisect.bisect_left(self.before, self.before[stop] - self.max_tokens, max(stop - self.max_rows, 0), stop)

    def share_evenly(self, runs: int) -> Iterator[int]:
        """The stops of exactly `runs` runs, of similar totals, that hold all samples."""
        start, earliest = 0, [self.count]  # entry k: the earliest start from which k runs reach the end
        for _ in range(runs - 1):
            earliest.append(self.earliest_start(earliest[-1]))
        for later in reversed(range(runs)):
            least, most = max(start + 1, earliest[later]), min(self.latest_stop(start), self.count - later)
            target = self.before[start] + (self.before[-1] - self.before[start]) / (later + 1)
            start = bisect.bisect_left(self.before, target, least, most)
            if start > least and target - self.before[start - 1] < self.before[start] - target:
                start -= 1
            yield start


def _as_array(integers: torch.Tensor) -> "array.array[int]":
    copy = array.array("q", [0]) * len(integers)
    _as_tensor(copy).copy_(integers)
    return copy


def _as_tensor(integers: "array.array[int]") -> torch.Tensor:
    return (
        torch.frombuffer(integers, dtype=torch.int64) if integers else torch.empty(0, dtype=torch.int64, device="cpu")
    )
