"""Run every kernel on a side stream, and under compute-sanitizer's memcheck on good and on garbage indices.

Each workload gets a process that checks its streams, which also compiles its kernels, and then one under the sanitizer.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.kernels.memcheck import checks
from tests.kernels.memcheck.workloads import FORMS, WORKLOADS

REPORTED = 99
SANITIZER = [
    *("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", str(REPORTED), "--print-limit", "3"),
    *("--padding", "4096"),  # or an overrun could land in the next tensor
    *("--report-api-errors", "no"),  # torch probes with calls that may fail, and raises for the others
    *("--target-processes", "application-only", "--launch-timeout", "0", "--max-connections", "100"),
    *("--show-backtrace", "device"),
]
SURVEYS = "surveys: "


def work(part, name, seeds):
    if part == "control":
        checks.overrun()
    elif part == "streams":
        for label, form in FORMS.items():
            print(label, flush=True)
            checks.check_side_stream(WORKLOADS[name], form)
    else:
        surveys = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for label, form in FORMS.items():
                print(label, flush=True)
                surveys.append(checks.survey(WORKLOADS[name], form, range(seeds)))
        print(SURVEYS + json.dumps(surveys), flush=True)


def spawn(part, name, seeds):
    """Whether a new process did this part as it should, and its output."""
    command = [sys.executable, "-m", "tests.kernels.memcheck", "--part", part, "--seeds", str(seeds), name]
    environment = {key: value for key, value in os.environ.items() if not key.endswith("ALLOC_CONF")}
    environment["OMP_NUM_THREADS"] = "1"
    if part != "streams":
        command, environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = [*SANITIZER, *command], "1"
    start = time.monotonic()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if part == "control":
        passed = done.returncode != 0 and "Invalid __global__ write" in done.stdout and "_planted_kernel" in done.stdout
    else:
        passed = done.returncode == 0 and (part == "streams" or "ERROR SUMMARY: 0 errors" in done.stdout)
    title = "a planted overrun is reported" if part == "control" else f"{part}: {name}"
    details = "" if passed else f"\n{done.stdout[:1500]}\n[...]\n{done.stdout[1500:][-1500:]}"
    print(f"{'ok' if passed else 'FAILED':6} {time.monotonic() - start:4.0f} s  {title}{details}", flush=True)
    return passed, done.stdout


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.memcheck", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=f"some of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes at a time")
    parser.add_argument("--seeds", type=int, default=6, help="sets of garbage for each form of each workload")
    parser.add_argument("--part", choices=["streams", "memcheck", "control"], help="do only this, in this process")
    options = parser.parse_args()
    names = options.names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if options.part:
        for name in names:
            work(options.part, name, options.seeds)
        return 0
    if not (torch.cuda.is_available() and shutil.which(SANITIZER[0])):
        parser.error("this needs a GPU, and compute-sanitizer on the PATH")

    def both_parts(name):
        return [spawn(part, name, options.seeds) for part in ("streams", "memcheck")]

    with ThreadPoolExecutor(options.jobs) as pool:
        control = pool.submit(spawn, "control", names[0], 0)
        results = [result for pair in pool.map(both_parts, names) for result in pair] + [control.result()]
    lines = [line for _, output in results for line in output.splitlines() if line.startswith(SURVEYS)]
    surveys = [survey for line in lines for survey in json.loads(line.removeprefix(SURVEYS))]
    gaps = {} if options.names else checks.gaps(surveys)
    for name, gap in gaps.items():
        print(f"FAILED {name}: {gap}")
    launched = {name for survey in surveys for name in survey}
    spoiled = {name for survey in surveys for name, kind in survey.items() if kind == "both"}
    print(f"{len(launched)} of {len(checks.all_kernels())} kernels ran under memcheck, {len(spoiled)} also on garbage")
    return int(bool(gaps) or not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
