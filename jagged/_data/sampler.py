"""A batch sampler that fills each batch up to a number of tokens. All ranks plan the whole epoch, and alike."""

import functools
import hashlib
import operator
import os
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from jagged._base.checks import integer_vector, require_size
from jagged._data.batch_packing import Batches, Limits, cut_in_order, fit_to_steps, pack_at_random, reshuffle, steps_of

# Packing an epoch is tried up to this often, and again only while that keeps within this many samples in all.
_ATTEMPTS, _SAMPLES_FOR_RETRIES = 16, 2_000_000


class TokenBudgetSampler(Sampler[list[int]]):
    """Lists of indices whose `lengths` add up to at most `max_tokens`, for a DataLoader's `batch_sampler`.

    Each pass is the next epoch, with other batches, until `set_epoch` is called: from then on that alone chooses. Every
    rank gets the same number of batches in every epoch, and together they hold each sample once. `drop_last` leaves out
    a last step in which not every rank would have a full batch. `rank` and `world_size` default to torch.distributed's.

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
        max_tokens = _require_positive(max_tokens, "max_tokens")
        self._lengths = integer_vector(lengths, "lengths").to("cpu", copy=True)
        _require_within_budget(self._lengths, max_tokens)
        max_rows = len(self._lengths) + 1 if max_rows is None else _require_positive(max_rows, "max_rows")
        self._limits = Limits(max_tokens, max_rows)
        self._shuffle, self._seed, self._drop_last = shuffle, operator.index(seed), drop_last
        self._rank, self._world_size = _place_in_world(rank, world_size)
        self._epoch, self._epoch_is_set = 0, False

    def set_epoch(self, epoch: int) -> None:
        """Give every pass this epoch's batches, until the next call."""
        self._epoch, self._epoch_is_set = require_size(epoch, "epoch"), True

    @property
    def sampler(self) -> "TokenBudgetSampler":
        """Itself. Lightning and Accelerate call `batch_sampler.sampler.set_epoch`, which a resumed run depends on."""
        return self

    def __len__(self) -> int:
        """The first epoch's number of steps. Trainers ask only once, so every other epoch is fitted to it."""
        steps, ranks = self._steps(self._first_epoch), self._world_size
        if steps * ranks > len(self._lengths):
            raise ValueError(
                f"TokenBudgetSampler: {ranks} ranks need {steps * ranks} batches between them, but there are only "
                f"{len(self._lengths)} samples; pass drop_last=True, or raise the limits"
            )
        return steps

    def __iter__(self) -> Iterator[list[int]]:
        # As a generator this runs at the first batch. A DataLoader with workers calls `iter` twice, and drops one.
        epoch = self._epoch
        if not self._epoch_is_set:
            self._epoch += 1
        batches = self._batches(epoch)
        cuts = fit_to_steps(batches, self._lengths, self._limits, len(self), self._world_size, self._drop_last)
        for batch in range(self._rank, len(cuts) - 1, self._world_size):
            yield batches.order[cuts[batch] : cuts[batch + 1]].tolist()

    @functools.cached_property
    def _first_epoch(self) -> Batches:
        if not self._shuffle:
            return cut_in_order(self._lengths, self._limits)
        return pack_at_random(self._lengths, self._limits, self._generator(0))

    def _batches(self, epoch: int) -> Batches:
        """No more of them than the first epoch's steps have room for."""
        if epoch == 0 or not self._shuffle or not len(self._lengths):
            return self._first_epoch
        generator = self._generator(epoch)
        for _ in range(min(_ATTEMPTS, 1 + _SAMPLES_FOR_RETRIES // len(self._lengths))):
            batches = pack_at_random(self._lengths, self._limits, generator)
            if self._steps(batches) <= len(self):
                return batches
        return reshuffle(self._first_epoch, self._lengths, generator)

    def _steps(self, batches: Batches) -> int:
        return steps_of(batches, self._lengths, self._limits, self._world_size, self._drop_last)

    def _generator(self, epoch: int) -> torch.Generator:
        # Under `seed + epoch`, runs with neighbouring seeds would see the same orders, one epoch apart.
        digest = hashlib.sha256(f"{self._seed} {epoch}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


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
