"""The CPU's table runs, with each peer that is right."""

import dataclasses
import json

import pytest

from benchmarks import cpu, rows
from benchmarks.workloads import WORKLOADS


def test_a_small_run(tmp_path, capsys):
    cpu.main(["history", "--elements", str(2**16), "--json", str(tmp_path / "figures.json")])
    records = {record["operator"]: record for record in json.loads((tmp_path / "figures.json").read_text())}
    assert set(records["x * c [B,1,D]"]["backward"]) == {"ours", "padded", "nested"}
    assert all("padded" in record["forward"] for record in records.values())
    assert "square multiply" in capsys.readouterr().out


def test_a_wrong_answer_is_not_timed(monkeypatch):
    right = rows.cases
    monkeypatch.setattr(rows, "cases", lambda b: (dataclasses.replace(c, run=lambda x: x.mean(1)) for c in right(b)))
    with pytest.raises(AssertionError):
        list(cpu.measure("skewed", cpu.fitted(WORKLOADS["skewed"], 2**16), only="x.sum"))
