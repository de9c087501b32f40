"""Compile samples of the kernels for other cards, against each card's limits. Needs no GPU."""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from jagged_kernels.runtime.devices import INTERPRETED
from tests.kernels.cross_compile.cards import CARDS, MAX_THREADS, build
from tests.kernels.cross_compile.samples import SAMPLES

# Even the smallest tile of these needs more shared memory than the card has.
LEFT_TO_PYTORCH = {
    ("sm_75", "attention-float32-256"),
    *[(card, "attention-float64-256") for card in ("sm_75", "sm_89", "sm_120")],
}


def faults_of(card, sample, kernels, too_large):
    if too_large and (card, sample) not in LEFT_TO_PYTORCH:
        yield too_large
    for facts in kernels:
        if facts["shared"] > CARDS[card].shared_memory or facts["threads"] > MAX_THREADS:
            yield f"{facts['kernel']} has {facts['threads']} threads and {facts['shared']} bytes of shared memory"
        if facts["idle"]:
            yield f"{facts['kernel']} has a loop that does nothing, and ptxas can miscompile the branch to it"


def check(card, samples, as_json):
    """Print a line for each sample, and return the number of faults."""
    count = 0
    for sample in samples:
        start = time.perf_counter()
        kernels, too_large = build(CARDS[card], SAMPLES[sample])
        faults = list(faults_of(card, sample, kernels, too_large))
        count += len(faults)
        if as_json:
            line = json.dumps({"card": card, "sample": sample, "kernels": kernels, "faults": faults})
        else:
            shared, threads = (max((facts[key] for facts in kernels), default=0) for key in ("shared", "threads"))
            line = (
                f"{card:8} {sample:22} {len(kernels):3} kernels, up to {shared / 1024:5.1f} KiB and {threads:4} threads"
                f" {time.perf_counter() - start:5.0f} s{'  (then the PyTorch path)' if too_large else ''}"
            ) + "".join(f"\n    FAULT: {fault}" for fault in faults)
        print(line, flush=True)
    return count


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.cross_compile", description=__doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        default=list(CARDS),
        metavar="CARD[:SAMPLE,...]",
        help=f"by default all cards ({', '.join(CARDS)}) and all samples ({', '.join(SAMPLES)})",
    )
    parser.add_argument("--json", action="store_true", help="print the facts about each kernel")
    options, faults = parser.parse_args(), 0
    if INTERPRETED:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    for job in options.jobs:
        card, _, chosen = job.partition(":")
        samples = chosen.split(",") if chosen else list(SAMPLES)
        if card not in CARDS or not set(samples) <= set(SAMPLES):
            parser.error(f"unknown card or sample in {job!r}; --help lists them")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:  # spares importing torch again
            faults += process.submit(check, card, samples, options.json).result()
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
