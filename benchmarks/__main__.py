"""Time each operator beside a plain copy of as many bytes, and beside its peers. Answers are checked first."""

import argparse
import importlib.metadata
import json
import multiprocessing
import pathlib
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.parts import PARTS, run
from benchmarks.workloads import AWKWARD, EVERY_WORKLOAD


def run_apart(part: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """In a new process: launches stay slower once the profiler has run, and Dynamo counts its compilations."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(run, part, options).result()
        except Exception as error:
            traceback.print_exc()
            return [{"contest": part, "errors": {"ours": repr(error)}}]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all of {', '.join(PARTS)}; or {', '.join(AWKWARD)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", type=int, default=1, help="divide rows and lengths by this, for a quick trial")
    parser.add_argument("--only", default="", help="only the operators or everyday lines whose names hold this")
    parser.add_argument("--on", default="history", choices=EVERY_WORKLOAD, help="the everyday lines' workload")
    parser.add_argument("--kernels", action="store_true", help="list the kernels of each everyday line")
    parser.add_argument("--json", type=pathlib.Path, help="also save every figure, with its spread, to this file")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - {*PARTS, *AWKWARD}:
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    machine = {"device": "CPU", "torch": torch.__version__}
    if options.device == "cuda":
        machine |= {"device": torch.cuda.get_device_name(), "triton": importlib.metadata.version("triton")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), "(times in microseconds)")
    records: list[dict[str, Any]] = []
    for part in options.parts or PARTS:
        records += run(part, options) if len(options.parts) == 1 else run_apart(part, options)
        if options.json:
            options.json.write_text(json.dumps({**machine, "records": records}, indent=1))
    if failed := [record["contest"] for record in records if "ours" in record.get("errors", ())]:
        raise SystemExit(f"no right answer for: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
