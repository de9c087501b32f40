"""The host's time for planning an epoch and for collating a batch, and how full the planned batches are.

Run it as `python -m benchmarks.loading`. It needs no GPU.
"""

import time
import timeit

import torch
from torch.nn.utils.rnn import pad_sequence

import jagged

SAMPLES, RANKS, LONGEST = 10_000_000, 8, 2048


def skewed_lengths(count: int) -> torch.Tensor:
    """Log-normal with a median of 148, and cut at `LONGEST`."""
    return torch.empty(count).log_normal_(5, 1, generator=torch.Generator().manual_seed(0)).long().clamp(1, LONGEST)


def report_sampler(lengths: torch.Tensor, max_tokens: int) -> None:
    start = time.perf_counter()
    steps = len(jagged.TokenBudgetSampler(lengths, max_tokens, rank=0, world_size=RANKS))
    seconds, fill = time.perf_counter() - start, int(lengths.sum()) / (steps * RANKS * max_tokens)
    print(f"max_tokens {max_tokens:6}: {steps * RANKS:9,} batches, {fill:.1%} full, planned in {seconds:.1f} s")


def report_collate(lengths: torch.Tensor) -> None:
    tensors = [torch.randint(50_000, (length,)) for length in lengths.tolist()]
    for kind, rows in ("lists", [row.tolist() for row in tensors]), ("tensors", tensors):
        calls = {
            "collate": lambda rows=rows: jagged.collate(rows),
            "pad_sequence": lambda rows=rows: pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True),
        }
        times = {name: min(timeit.repeat(call, number=10, repeat=20)) * 100 for name, call in calls.items()}
        print(
            f"{len(rows)} {kind}, {int(lengths.sum()):,} ids:", *(f"{name} {ms:.2f} ms" for name, ms in times.items())
        )


def main() -> None:
    torch.set_num_threads(1)  # as in a DataLoader's worker
    lengths = skewed_lengths(SAMPLES)
    print(f"{SAMPLES:,} lengths with a mean of {lengths.double().mean():.0f}, for {RANKS} ranks")
    for max_tokens in (LONGEST, 4 * LONGEST, 32 * LONGEST):
        report_sampler(lengths, max_tokens)
    report_collate(lengths[:256])


if __name__ == "__main__":
    main()
