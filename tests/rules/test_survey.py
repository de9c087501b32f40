"""A few of PyTorch's samples for every operator and module. `make survey` checks them all."""

import contextlib
import itertools

import pytest
import torch

from tests.rules.survey import check, verdicts
from tests.rules.survey.samples import MODULES, OPERATORS, Sample, Subject

RECORDED = verdicts.read()
RUNS, REFUSALS = 4, 20  # how many of each are enough


@pytest.mark.parametrize("subject", OPERATORS + MODULES, ids=lambda subject: subject.name)
def test_no_result_is_wrong_and_the_record_holds(subject):
    recorded = RECORDED.get(subject.name)
    with contextlib.closing(check.outcomes(subject, is_quick=True)) as outcomes:
        tried = itertools.islice(outcomes, REFUSALS if recorded in (None, "refused") else None)
        runs = list(itertools.islice((outcome for outcome in tried if outcome != "refused"), RUNS))
    if torch.__version__.startswith(verdicts.TORCH):  # other releases have other samples
        assert bool(runs) == (recorded not in (None, "refused")), f"run `make survey ARGS={subject.name}`"


def test_few_operators_are_refused_outright():
    assert sum(RECORDED.get(subject.name) == "refused" for subject in OPERATORS) <= 40


def padded(x):
    return x.to_dense() if hasattr(x, "offsets") else x


def with_another_gradient(x):
    return x + (x - x.detach()) * hasattr(x, "offsets")


@pytest.mark.parametrize("fault", [lambda x: padded(x).mean(-1), with_another_gradient])
def test_the_survey_finds_a_fault(fault):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    with pytest.raises(AssertionError, match="faulty, sample 0"):
        list(check.outcomes(Subject("faulty", lambda: [Sample(fault, (x,), {})])))
