"""The parts of the benchmark, and how one is measured and printed."""

import argparse
import functools
from typing import Any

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


def run(part: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Prints each record as it is measured."""
    if part == "host":
        print(f"\n{host.heading()}")
        lines, measured = host.line, host.measure(options.device)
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
    records = []
    for record in measured:
        print(lines(record), flush=True)
        records.append(record)
    if part == "sampling":
        print(sampling.summary(records))
    elif part in everyday.TABLES:
        print(everyday.summary(records))
    return records
