"""The tables and the chart say what the saved figures do."""

import json

import pytest

from benchmarks import report


def record(operator, ours, bar=1.1, **more):
    peers = {"padded": 4000.0, "nested": "fails", "indexed": 3000.0}
    about = {"workload": "llm", "operator": operator, "bar": bar}
    return {**about, "ours": [ours, 0, 0], "floor": 1000.0, "peers": peers, **more}


RECORDS = [
    record("pad", 1050.0),
    record("pad, backward", 1200.0),
    record("pick", 1150.0, allowance=100),
    record("index", 9000.0, bar=None),
    {"call": "add", "bar": 20},
]


def test_the_tables_mark_a_miss():
    forward, ratios = (table.splitlines()[2:] for table in report.tables(RECORDS))
    assert forward == ["| `pad` | 1.05 (1,050 / 1,000 / 3,000) |", "| `pick` | 1.15 (1,150 / 1,000 / 3,000) |"]
    assert ratios == ["| `pad` | 1.05/**1.20** |", "| `pick` | 1.15 |"]


def test_the_chart_names_the_operators_and_the_device(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "figures.json").write_text(json.dumps({"device": "X9", "records": RECORDS}))
    report.main([str(tmp_path / "figures.json"), "--chart", str(tmp_path / "speed.svg")])
    chart = (tmp_path / "speed.svg").read_text()
    assert ">pad<" in chart and ">pick<" in chart and "on an X9" in chart and ">index<" not in chart


def test_the_chart_of_steps_has_a_panel_for_each_mode(tmp_path):
    pytest.importorskip("matplotlib")
    times = {"ours": 1e3, "jagged": 9e3, "eager: packed": 6e3, "eager: padded": 7e3}
    records = [{"contest": f"graphed training step, {rows} rows, eager", "times": times} for rows in (16, 64)]
    report.draw_steps([*RECORDS, *records], "X9", tmp_path / "steps.svg")
    chart = (tmp_path / "steps.svg").read_text()
    assert ">All eager<" in chart and ">64<" in chart and "X9" in chart and "compiled" not in chart
