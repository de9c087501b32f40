"""The benchmark runs, and its check of the answers can fail."""

import dataclasses
import json

import pytest
import torch

from benchmarks import __main__ as runner
from benchmarks import attention, contest, padding, products
from benchmarks.case import Case, Peer
from benchmarks.workloads import WORKLOADS, Batch


def test_a_shrunken_run(tmp_path, capsys):
    runner.main(["history", "--shrink", "32", "--device", "cpu", "--json", str(tmp_path / "figures.json")])
    records = json.loads((tmp_path / "figures.json").read_text())["records"]
    assert {"from_dense", "cat, ragged, backward", "square multiply", "x.softmax(1), backward"} <= {
        record["operator"] for record in records
    }
    assert not any(time == "wrong" for record in records for time in record["peers"].values())
    assert "floor" in capsys.readouterr().out


@pytest.mark.parametrize("family", [attention, products])
def test_a_shrunken_contest(family, monkeypatch):
    monkeypatch.setattr(family, "_SHAPES", {"skewed": family._SHAPES["skewed"]})
    for case in family.contests("cpu", 512):
        record = contest.measure(case, "cpu")
        assert "wrong" not in record["times"].values() and "ours" in contest.line(record)
        with pytest.raises(AssertionError):
            contest.measure(dataclasses.replace(case, expected=case.expected * 1.1), "cpu")


def test_a_wrong_answer_is_not_timed():
    case = next(padding.cases(Batch(WORKLOADS["history"], "cpu", shrink=32)))
    with pytest.raises(AssertionError):
        runner.measure_forward(dataclasses.replace(case, run=lambda dense: case.run(dense) * 0), "cpu")


def test_an_exact_case_is_judged_entry_by_entry():
    x, right, wrong = torch.ones(2), torch.tensor([1e7, 1.0]), torch.tensor([1e7, 2.0])
    case = Case("scale", lambda x: x * right, (x,), lambda x: x * right, 16, 16, peers={"padded": Peer(lambda: wrong)})
    assert runner.measure_forward(case, "cpu")["peers"]["padded"] == "wrong"
    torch.manual_seed(0)
    with pytest.raises(AssertionError):
        runner.measure_backward(dataclasses.replace(case, run=lambda x: x * wrong), "cpu")


@pytest.mark.parametrize("wrong", [slice(1), slice(1, None)], ids=["one large value", "many small ones"])
def test_a_rounded_answer_is_judged_at_every_scale(wrong):
    expected = torch.full((100_000,), 1e-3, dtype=torch.bfloat16).index_fill(0, torch.tensor(0), 1)
    found = expected.clone()
    runner.assert_rounded(found, expected)
    found[wrong] = 0
    with pytest.raises(AssertionError):
        runner.assert_rounded(found, expected)
