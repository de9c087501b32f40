"""Random programs give what they give on a list of dense rows: values, gradients and shared memory."""

import collections
import contextlib

import pytest
import torch
import torch._functorch.config
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged._rules.autograd import hooks
from jagged._tensor import inplace, shortcut, write_back
from tests.tensor.programs import steps
from tests.tensor.programs.plan import plans, run, sample_plans
from tests.tensor.programs.program import Fault

EXAMPLES = settings().max_examples


def test_programs(backend):
    @settings(max_examples=EXAMPLES * 3 if backend == "torch" else EXAMPLES // 3)
    @given(plans)
    def check(plan):
        run(plan)

    check()


@given(plans, st.sampled_from([0, 3]))
def test_programs_that_enter_inference_mode(plan, start):
    with jagged.backend("torch"):
        run(plan, inference_from=start)


def test_programs_that_are_compiled():
    count = EXAMPLES // 6
    with jagged.backend("torch"), torch._functorch.config.patch(donated_buffer=False):  # for `retain_graph`
        programs = [run(plan, compiled_from=1 + plan.seed % 3) for plan in sample_plans(count, length=8)]
    assert sum(program.tally["compiled"] for program in programs) > count / 2


def test_programs_do_their_work():
    count = 60
    with jagged.backend("torch"):
        tally = sum((run(plan).tally for plan in sample_plans(count)), collections.Counter())
    assert [step.__name__ for step in steps.STEPS if not tally[step.__name__]] == []
    assert tally["refusals"] < 0.07 * tally["lines"]
    assert tally["backward"] > 0.5 * count and tally["gradients"] > count


FAULTS = {
    "a slice keeps its edits": (write_back, "apply_edit", lambda *arguments: None),
    "a slice misses its base's edits": (write_back.Link, "refresh", lambda self: None),
    "an edit leaves no history": (inplace, "rebase", lambda *arguments: None),
    "a shortcut outlives an edit": (shortcut, "take", lambda x: getattr(x._shortcut, "values", None)),
    "a hook misses the shortcut": (hooks, "taken_shortcut", lambda x: None),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_reported_as_a_program_that_shows_it(fault, monkeypatch):
    with jagged.backend("torch"):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            with pytest.raises(Fault, match="is wrong") as caught:
                for plan in sample_plans(200):
                    run(plan)
            program = str(caught.value).partition("\n\n")[2]
            with pytest.raises(AssertionError, match="not close"):
                exec(program, {})
        with contextlib.suppress(RuntimeError):  # the sound library may refuse a line that the faulty one took
            exec(program, {})
