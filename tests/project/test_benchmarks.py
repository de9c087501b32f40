"""The benchmark runs, and its check of the answers can fail."""

import dataclasses
import json
import time
import types

import pytest
import torch

import jagged
from benchmarks import __main__ as runner
from benchmarks import (
    attention,
    contest,
    fusion,
    long_attention,
    once,
    operators,
    padding,
    parts,
    products,
    sampling,
    serving,
    startup,
    table,
)
from benchmarks.case import Case, Peer, assert_rounded
from benchmarks.timing import Time
from benchmarks.workloads import WORKLOADS, Batch


def test_a_shrunken_run(tmp_path, capsys):
    runner.main(["history", "--shrink", "32", "--device", "cpu", "--json", str(tmp_path / "figures.json")])
    records = json.loads((tmp_path / "figures.json").read_text())["records"]
    assert {"from_dense", "cat, ragged, backward", "square multiply", "x.softmax(1), backward"} <= {
        record["operator"] for record in records
    }
    assert not any(time == "wrong" for record in records for time in record["peers"].values())
    assert "floor" in capsys.readouterr().out


def test_each_of_several_parts_has_a_process_and_outlives_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(operators, "measure", None)  # would fail in this process
    monkeypatch.setattr(runner, "PARTS", ["absent", "history"])
    with pytest.raises(SystemExit, match=r"no right answer for: absent$"):
        runner.main(["--shrink", "32", "--only", "to_dense", "--device", "cpu", "--json", str(tmp_path / "all.json")])
    records = json.loads((tmp_path / "all.json").read_text())["records"]
    assert [record.get("operator") for record in records] == [None, "to_dense", "to_dense, backward"]


def test_an_awkward_workload_runs_by_name(capsys):
    for arguments in (["sparse-1", "--only", "x.sum"], ["everyday", "--on", "short-3", "--only", "x.flip"]):
        runner.main([*arguments, "--shrink", "256", "--device", "cpu"])
    printed = capsys.readouterr().out
    assert "x.sum(1), backward" in printed and "everyday, on short-3" in printed and "x.flip(1)" in printed


def test_a_profiler_gets_the_cells_that_it_names():
    runs = dict(once.runs(["history: x.sum(1), backward"], "cpu", shrink=32))
    assert list(runs) == ["history: x.sum(1), backward", "history: x.sum(1), backward, floor"]
    (gradient,), copied = (run() for run in runs.values())
    assert 2 * copied.nbytes == gradient.values().nbytes + gradient[:, 0].nbytes
    with pytest.raises(SystemExit, match="no such cell: history: product"):
        list(once.runs(["history: product"], "cpu", shrink=32))


def test_startup_reports_first_calls_and_a_stream(monkeypatch):
    monkeypatch.setattr(startup, "stream", lambda count: [[3, 2]] * count)
    lines = [startup.line(record).split() for record in startup.records("cpu", 8)]
    assert lines[0][0] == "from_dense" and lines[-1][:4] == ["batches", "7", "to", "8"]
    assert {line[-1] for line in lines} == {"0"}  # the references compile nothing


@pytest.mark.parametrize("family", [attention, products])
def test_a_shrunken_contest(family, monkeypatch):
    monkeypatch.setattr(family, "_SHAPES", {"skewed": family._SHAPES["skewed"]})
    for case in family.contests("cpu", 512):
        record = contest.measure(case, "cpu")
        assert "wrong" not in record["times"].values() and "ours" in contest.line(record)
        with pytest.raises(AssertionError):
            contest.measure(dataclasses.replace(case, expected=case.expected * 1.1), "cpu")


@pytest.mark.gpu
def test_a_contest_also_gives_the_time_without_the_host():
    def slow_to_launch():
        time.sleep(1e-3)
        return torch.ones(1, device="cuda")

    case = contest.Contest("a", {"ours": lambda: Peer(slow_to_launch)}, slow_to_launch(), "floor", None)
    record = contest.measure(case, "cuda")
    assert 10 * record["on_device"]["ours"] < record["times"]["ours"]
    assert "without the host: ours" in contest.line(record)


def test_the_answers_on_long_rows_are_right():
    for case in long_attention.contests("cpu", 512):
        ours = case.contenders["ours"]()
        case.check(ours.read(ours.run()), case.expected)


def test_a_wrong_answer_is_not_timed():
    case = next(padding.cases(Batch(WORKLOADS["history"], "cpu", shrink=32)))
    with pytest.raises(AssertionError):
        operators.measure_forward(dataclasses.replace(case, run=lambda dense: case.run(dense) * 0), "cpu")


def test_an_exact_case_is_judged_entry_by_entry():
    x, right, wrong = torch.ones(2), torch.tensor([1e7, 1.0]), torch.tensor([1e7, 2.0])
    case = Case("scale", lambda x: x * right, (x,), lambda x: x * right, 16, 16, peers={"padded": Peer(lambda: wrong)})
    assert operators.measure_forward(case, "cpu")["peers"]["padded"] == "wrong"
    torch.manual_seed(0)
    with pytest.raises(AssertionError):
        operators.measure_backward(dataclasses.replace(case, run=lambda x: x * wrong), "cpu")


@pytest.mark.parametrize("wrong", [slice(1), slice(1, None)], ids=["one large value", "many small ones"])
def test_a_rounded_answer_is_judged_at_every_scale(wrong, monkeypatch):
    monkeypatch.setattr("benchmarks.case._PIECE", 30_000)
    expected = torch.full((100_000,), 1e-3, dtype=torch.bfloat16).index_fill(0, torch.tensor(0), 1)
    found = expected.clone()
    assert_rounded(found, expected)
    found[wrong] = 0
    with pytest.raises(AssertionError):
        assert_rounded(found, expected)


def answer(case, name="ours"):
    peer = case.contenders[name]()
    return peer.read(peer.run())


@pytest.fixture
def samplers(monkeypatch):
    monkeypatch.setattr(sampling, "_BATCHES", (64,))
    with jagged.backend("torch"):
        yield list(sampling.contests("cpu", 512))


def test_the_serving_rows_are_right_and_each_result_is_judged():
    with jagged.backend("torch"):
        for case in serving.contests("cpu", 4096):
            found = answer(case)
            case.check(found, case.expected)
            for wrong in range(len(found)):
                with pytest.raises(AssertionError):
                    case.check([part.flip(-1) if at == wrong else part for at, part in enumerate(found)], case.expected)


def test_the_sampling_rows_are_right_and_are_judged_row_by_row(samplers):
    for case in samplers:
        for name in case.contenders:
            case.check(answer(case, name), case.expected)
        with pytest.raises(AssertionError):
            case.check(answer(case).roll(1, 1), case.expected)


def test_allowed_tokens_at_the_wrong_rate_are_refused(samplers):
    for case in samplers:
        if case.check is sampling._check_draws:
            with pytest.raises(AssertionError, match="improbable"):
                case.check(case.expected[1].argmax(1).expand(256, -1), case.expected)
        elif case.check is sampling._check_chains:
            draft, ids, target = case.expected
            all_pass = torch.cat([ids, target[:, -1:].argmax(2)], 1)
            with pytest.raises(AssertionError, match="improbable"):
                case.check(all_pass.expand(256, -1, -1), (draft, ids, target))


def test_a_table_takes_the_fastest_right_rival_and_outlives_failures(monkeypatch, capsys):
    monkeypatch.setattr(table, "flashinfer", lambda device: types.SimpleNamespace(__version__="0"))

    def taking(time, result=1.0):
        def run():
            return torch.tensor([result])

        run.time = time
        return lambda *package: Peer(run)

    def case(name, ours, bar=1.5):
        ways = {"slow": taking(8.0), "fast": taking(4.0), "wrong": taking(1.0, 2.0), "missing": lambda p: p.rmsnorm}
        contenders = {"ours": ours, **table.rivals("cpu", **ways)}
        return contest.Contest(
            name, contenders, torch.ones(1), table.RIVAL, bar, timer=lambda run, _: Time(run.time, 0, 0)
        )

    cases = [case("a", taking(1.0, 2.0)), case("b", taking(8.0)), case("c", taking(0.5)), case("d", taking(99.0), None)]
    monkeypatch.setitem(parts.TABLES, "sampling", lambda device, shrink: cases)
    with pytest.raises(SystemExit, match=r"no right answer for: a$"):
        runner.main(["sampling", "--device", "cpu"])
    printed = capsys.readouterr().out
    assert "2 of the 3 cells with a bar: 0.50 of the peer, bar 1\nworst: b: 2.00, bar 1.5, over the bar" in printed
    assert printed.count("behind the peer") == 1 and "flashinfer: missing: AttributeError" in printed


def test_a_shrunken_fusion_checks_its_answers(monkeypatch):
    (record,) = fusion.measure("cpu", 64, "empty: mean of relu, backward")
    assert set(record["times"]) == {"eager", "compiled", "by hand"} and "mean of relu" in fusion.line(record)
    wrong = fusion.CHAINS["standardize"]._replace(run=lambda x, c: x - x.mean(1, keepdim=True))
    with pytest.raises(AssertionError):
        fusion.contenders(wrong, Batch(WORKLOADS["history"], "cpu", shrink=64), False)
