"""Turn the figures that `python -m benchmarks --json` saved into the tables of the docs, and the README's chart."""

import argparse
import json
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.case import BACKWARD

Record = dict[str, Any]
Cells = dict[str, dict[str, Record]]  # by operator, then by workload

_COLUMNS = 5  # of a forward table, whose cells are wide
_CHARTED = {
    "history": "1,024 short rows, 256 features",
    "llm": "32 long rows, 4,096 features",
    "skewed": "4,096 skewed rows, 128 features",
    "narrow": "262,144 rows, one feature",
}
_STEPS = {
    "padded": ("{}: padded", "tab:gray", "s"),
    "packed by hand": ("{}: packed", "tab:orange", "^"),
    "jagged": ("jagged", "tab:blue", "o"),
    "jagged.graphed": ("ours", "tab:green", "D"),
}


def cells_of(records: Sequence[Record], backward: bool) -> Cells:
    cells: Cells = {}
    for record in records:
        if "operator" in record and record["bar"] and record["operator"].endswith(BACKWARD) == backward:
            cells.setdefault(record["operator"].removesuffix(BACKWARD), {})[record["workload"]] = record
    return cells


def fastest_peer(record: Record) -> float:
    return min(time for time in record["peers"].values() if not isinstance(time, str))


def ratio_cell(record: Record) -> str:
    ours, floor = record["ours"][0], record["floor"]
    is_over = ours > record["bar"] * floor + record.get("allowance", 0)
    return f"**{ours / floor:.2f}**" if is_over else f"{ours / floor:.2f}"


def forward_cell(record: Record) -> str:
    return f"{ratio_cell(record)} ({record['ours'][0]:,.0f} / {record['floor']:,.0f} / {fastest_peer(record):,.0f})"


def markdown(cells: Cells, workloads: Sequence[str], cell: Callable[[Record], str]) -> str:
    lines = [["Operator", *workloads], ["---"] * (len(workloads) + 1)]
    for operator, row in cells.items():
        if any(workload in row for workload in workloads):
            lines.append([f"`{operator}`", *(cell(row[name]) if name in row else "" for name in workloads)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(records: Sequence[Record]) -> list[str]:
    """The forward times, then the table of the docs: ratios to the floor, as forward/backward."""
    workloads = list(dict.fromkeys(record["workload"] for record in records if "workload" in record))
    forward, backward = cells_of(records, backward=False), cells_of(records, backward=True)
    groups = [workloads[first : first + _COLUMNS] for first in range(0, len(workloads), _COLUMNS)]

    def both_ratios(record: Record) -> str:
        other = backward.get(record["operator"], {}).get(record["workload"])
        return "/".join(ratio_cell(each) for each in (record, other) if each)

    return [*(markdown(forward, group, forward_cell) for group in groups), markdown(forward, workloads, both_ratios)]


def draw(records: Sequence[Record], device: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    cells = cells_of(records, backward=False)
    workloads = [name for name in _CHARTED if any(name in row for row in cells.values())]
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharex=True, sharey=True, squeeze=False)[0]
    for panel, workload in zip(panels, workloads, strict=True):
        found = {line: row[workload] for line, row in enumerate(cells.values()) if workload in row}
        lines = list(found)
        ours = [record["ours"][0] / record["floor"] for record in found.values()]
        peers = [fastest_peer(record) / record["floor"] for record in found.values()]
        panel.axvline(1, color="black", linewidth=1, label="a plain copy")
        panel.hlines(lines, ours, peers, color="lightgray", zorder=1)
        panel.plot(peers, lines, "s", color="tab:orange", markersize=5, label="the fastest peer")
        panel.plot(ours, lines, "o", color="tab:blue", label="jagged")
        panel.set_title(_CHARTED[workload], fontsize=10)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cells)), list(cells))
    panels[0].invert_yaxis()
    figure.supxlabel(f"Time as a multiple of a copy of the same bytes, on an {device}", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    _save(figure, path)


def draw_steps(records: Sequence[Record], device: str, path: pathlib.Path) -> None:
    """The time of a training step against its rows, with a panel for each mode."""
    from matplotlib.figure import Figure

    modes: dict[str, dict[int, dict[str, Any]]] = {}
    for record in records:
        if found := re.fullmatch(r"graphed training step, (\d+) rows, (\w+)", record.get("contest", "")):
            modes.setdefault(found[2], {})[int(found[1])] = record["times"]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for panel, (mode, times) in zip(panels, modes.items(), strict=True):
        for label, (name, color, marker) in _STEPS.items():
            timed = {rows: time for rows, own in times.items() if type(time := own.get(name.format(mode))) is float}
            panel.loglog(list(timed), [time / 1000 for time in timed.values()], color=color, marker=marker, label=label)
        panel.set(title=f"All {mode}", xlabel="Rows in a batch")
        panel.set_xticks(list(times), list(map(str, times)))
        panel.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        panel.minorticks_off()
        panel.grid(axis="y", color="0.9")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"Milliseconds a step, {device}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    _save(figure, path)


def _save(figure: Any, path: pathlib.Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jagged"}):  # small, and the same every time
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("figures", type=pathlib.Path)
    parser.add_argument("--chart", type=pathlib.Path, help="also draw the chart into this SVG file; needs matplotlib")
    parser.add_argument("--steps", type=pathlib.Path, help="and that of training steps, from the part `graphed`")
    options = parser.parse_args(arguments)
    saved = json.loads(options.figures.read_text())
    print("\n\n".join(tables(saved["records"])))
    if options.chart:
        draw(saved["records"], saved["device"], options.chart)
    if options.steps:
        draw_steps(saved["records"], saved["device"], options.steps)


if __name__ == "__main__":
    main()
