"""Each case reads from the device exactly as its `reads` says, in the forward and the backward pass together.

On any machine, meta tensors stand in for a device: they have no data, so a read raises. That judges the rules and
the references. On a GPU, torch's sync debug mode judges the rules and the kernels.
"""

import dataclasses
import re

import pytest
import torch

import jagged
from jagged import JaggedTensor
from tests.rules.cases import TABLE, Case
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands

LENGTHS = [3, 1, 5, 2]


def needs_data(*arguments):
    try:
        run(*arguments)
    except RuntimeError as error:
        cause = str(error.__cause__ or error)
        if "there was no fake impl or Meta kernel" in cause and "masked_select" not in cause:
            pytest.skip("torch has no meta kernel for it")
        if not re.search("meta tensor|data-independent", cause, re.IGNORECASE):
            raise
        return True
    return False


def waits_for_the_gpu(*arguments):
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(*arguments)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def on_unread_offsets(device):
    """Builds tensors whose offsets the host has no copy of. Equal rows share theirs, or they would be compared."""
    shared = {}

    def build(values, lengths, bound):
        offsets = shared.setdefault(tuple(lengths), torch.tensor([0, *lengths]).cumsum(0).to(device))
        return JaggedTensor(values, offsets, bound, check=False)

    return build


def observed(case, device, reads):
    for kind, build in (("data", jagged.from_lengths), ("lengths", on_unread_offsets(device))):
        operands = Operands(case, case.fit(LENGTHS), device=device)
        if reads(case, operands.as_jagged(build), operands.leaves(operands.net)):
            return kind
    return None


def waits_on_plain_tensors(case):
    """Some of torch's own operators wait, if only to upload a list of indices."""
    operands = Operands(case, case.fit(LENGTHS))
    names = operands.as_lists() if case.expected else next(operands.each_row())
    dense = dataclasses.replace(case, expression=case.expected or case.expression)
    return waits_for_the_gpu(dense, names, operands.leaves(operands.oracle_net))


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_reads_are_as_declared(case):
    """For each part of a tuple, since the docs quote them one by one."""
    with jagged.backend("torch"):
        for part in case.parts:
            assert observed(dataclasses.replace(case, expression=part), "meta", needs_data) == case.reads, part


@pytest.mark.gpu
@pytest.mark.parametrize("family", sorted({case.family for case in TABLE}))
def test_reads_are_as_declared_on_a_gpu(family):
    found = {case: observed(case, "cuda", waits_for_the_gpu) for case in TABLE if case.family == family}
    wrong = [case for case, reads in found.items() if reads != case.reads]
    assert {str(case): found[case] for case in wrong if not (found[case] and waits_on_plain_tensors(case))} == {}


@pytest.mark.parametrize(
    ("device", "reads"), [("meta", needs_data), pytest.param("cuda", waits_for_the_gpu, marks=pytest.mark.gpu)]
)
def test_each_kind_of_read_is_seen(device, reads):
    expressions = "x * 2", "x.unbind()", "x * x.sum().item()", "x.values().nonzero()"
    with jagged.backend("torch" if device == "meta" else None):
        assert [observed(Case(text), device, reads) for text in expressions] == [None, "lengths", "data", "data"]
