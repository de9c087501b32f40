"""Time each operator beside a plain copy of as many bytes, and beside its peers. Answers are checked first."""

import argparse
import functools
import importlib.metadata
import json
import pathlib
from typing import Any

import torch

from benchmarks import (
    attention,
    contest,
    everyday,
    finetuning,
    fusion,
    generate,
    graphed,
    host,
    huggingface,
    long_attention,
    operators,
    products,
    sampling,
    serving,
    startup,
    table,
    transformer,
)
from benchmarks.table import cell
from benchmarks.workloads import WORKLOADS

CONTESTS = {
    "attention": attention.contests,
    "long-attention": long_attention.contests,
    "products": products.contests,
    "transformer": transformer.contests,
    "graphed": graphed.contests,
    "huggingface": huggingface.contests,
    "finetuning": finetuning.contests,
    "generate": generate.contests,
}
TABLES = {"serving": serving.contests, "sampling": sampling.contests}
PARTS = [*WORKLOADS, *CONTESTS, *TABLES, *everyday.TABLES, "fusion", "host", "startup"]


def host_line(record: dict[str, Any]) -> str:
    verdict = "over the bar" if record["bar"] and record["ours"] > record["bar"] else ""
    cells = "".join(cell(record.get(label)) for label in ("ours", "plain", "nested", "bar"))
    return f"{record['call']:26}{cells}  {verdict}".rstrip()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", type=int, default=1, help="divide rows and lengths by this, for a quick trial")
    parser.add_argument("--only", default="", help="only the operators or everyday lines whose names hold this")
    parser.add_argument("--on", default="history", choices=WORKLOADS, help="the workload of the everyday lines")
    parser.add_argument("--kernels", action="store_true", help="list the kernels of each everyday line")
    parser.add_argument("--json", type=pathlib.Path, help="also save every figure, with its spread, to this file")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    machine = {"device": "CPU", "torch": torch.__version__}
    if options.device == "cuda":
        machine |= {"device": torch.cuda.get_device_name(), "triton": importlib.metadata.version("triton")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), "(times in microseconds)")
    records: list[dict[str, Any]] = []
    for part in options.parts or PARTS:
        first = len(records)
        if part == "host":
            print(f"\n{'host time':26}{''.join(map(cell, ('ours', 'plain', 'nested', 'bar')))}")
            lines, measured = host_line, host.measure(options.device)
        elif part == "fusion":
            print(f"\n{fusion.heading()}")
            lines, measured = fusion.line, fusion.measure(options.device, options.shrink, options.only)
        elif part == "startup":
            print(f"\n{startup.heading()}")
            lines, measured = startup.line, startup.measure(options.device, options.shrink)
        elif part in everyday.TABLES:
            print(f"\n{everyday.heading(part, options.on)}")
            lines = functools.partial(everyday.line, with_kernels=options.kernels)
            measured = everyday.measure(part, options.on, options.device, options.shrink, options.only)
        elif part in CONTESTS:
            print(f"\n{part}")
            contests = CONTESTS[part](options.device, options.shrink)
            lines, measured = contest.line, (contest.measure(each, options.device) for each in contests)
        elif part in TABLES:
            print(f"\n{table.heading(part, options.device)}")
            contests = TABLES[part](options.device, options.shrink)
            lines, measured = table.line, (table.measure(each, options.device) for each in contests)
        else:
            print(f"\n{operators.heading(part)}")
            lines, measured = operators.line, operators.measure(part, options.device, options.shrink, options.only)
        for record in measured:
            print(lines(record), flush=True)
            records.append(record)
        if part == "sampling":
            print(sampling.summary(records[first:]))
        elif part in everyday.TABLES:
            print(everyday.summary(records[first:]))
    if options.json:
        options.json.write_text(json.dumps({**machine, "records": records}, indent=1))
    if failed := [record["contest"] for record in records if "ours" in record.get("errors", ())]:
        raise SystemExit(f"no right answer for: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
