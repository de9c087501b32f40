"""Which leaves a backward pass reaches, for each case of the table. Data-parallel training depends on both answers."""

import pytest
import torch

from tests.rules.cases import TABLE
from tests.rules.cases._check import results_of
from tests.rules.cases._operands import Operands

FAMILIES = sorted({case.family for case in TABLE})


class Unused(torch.autograd.Function):
    """Gives no gradient, as DistributedDataParallel does for an output that the loss leaves out."""

    @staticmethod
    def forward(ctx, x):
        return torch.zeros((), device=x.device)

    @staticmethod
    def backward(ctx, grad):
        return None


def reached(case, lengths, through=lambda part: part):
    """For each result, the numbers of the leaves that get a gradient from it."""
    operands = Operands(case, lengths)
    leaves, found = operands.leaves(operands.net), []
    for result in results_of(case.evaluate(case.expression, operands.as_jagged())):
        parts = result if isinstance(result, list) else [result]
        parts = [through(part) for part in parts if torch.is_tensor(part) and part.requires_grad]
        ones = [torch.ones_like(part) for part in parts]
        grads = torch.autograd.grad(parts, leaves, ones, retain_graph=True, allow_unused=True) if parts else []
        found.append({number for number, grad in enumerate(grads) if grad is not None})
    return found


def without_values(case):
    """What it reaches on empty rows; None if the case is undefined there, and says so."""
    if "native_batch_norm" in case.expression:  # these crash on a dense tensor with no values, too
        return None
    try:
        return reached(case, [0] * max(case.min_rows, 3))
    except (IndexError, ValueError, RuntimeError):
        if case.min_len:
            return None
        raise


@pytest.mark.parametrize("family", FAMILIES)
def test_empty_rows_reach_the_same_leaves(family):
    """Or a rank that holds only such rows would leave the others waiting for a gradient."""
    found = {case: without_values(case) for case in TABLE if case.family == family}
    assert [str(case) for case in found if found[case] not in (None, reached(case, case.fit([3, 1, 2])))] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unused_result_reaches_no_leaf(family):
    cases = [case for case in TABLE if case.family == family]
    assert [str(case) for case in cases if any(reached(case, case.fit([3, 1, 2]), Unused.apply))] == []
