"""On a CPU, the cost of a case follows the number of values, and never rows times `max_len`."""

import pytest
import torch

import jagged
from tests.rules.cases import TABLE, Case, each
from tests.rules.cases._check import check, run
from tests.rules.cases._operands import WIDTH, Operands

# Cases that name `d` or `grid` are left out, since those operands are padded themselves.
UNPADDED = [case for case in TABLE if not {"d", "grid"} & case.names and not case.pairs]
ON_PAIRS = [case for case in TABLE if not {"d", "grid"} & case.names and case.pairs]

ONE_OF_EACH_KIND = [
    *each("x * c + table; torch.cat([c, x], 1); x.var(1, False); x.softmax(1); x.cumsum(1); ids.cummax(1)"),
    *each("x.max(1); x[..., 0].median(1); F.max_pool1d(xt, 3, 1, 1); F.group_norm(xt, 2)", min_len=1),
    *each("x[:, 1:].flip(1); F.pad(xt, (2, 1)); x.gather(1, ids.argsort(dim=1, stable=True)[..., None])"),
    Case("x[..., 0].scatter_add(1, ids * 0, y[..., 0])"),
    *each("x[:, -1]; x[..., 0].topk(2, 1)", min_len=2),
    Case("x[ids > 2]", joined=True),
    Case("x[4999:5002]", "x[4999:5002]"),
    Case("F.cross_entropy(xt, ids)", joined=True),
    Case("F.embedding_bag(ids, m)", empty=0),
    Case("net(xt)", net="nn.Conv1d(6, 4, 3, stride=2, padding=1)", min_len=1),
]


@pytest.fixture(autouse=True)
def _on_the_twins():
    with jagged.backend("torch"):
        yield


def skewed(longest, rows):
    """One long row in the middle of `rows` short ones."""
    short = [row % 3 for row in range(rows)]
    return [*short[: rows // 2], longest, *short[rows // 2 :]]


def allocations(case, lengths):
    """In bytes. The profiler hears from the allocator, so it also sees what an operator makes for itself."""
    operands = Operands(case, case.fit(lengths), device="cpu")
    names = operands.as_jagged()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        torch.autograd._enable_record_function(False)  # the operators' own events are many, and go unread
        try:
            run(case, names, operands.leaves(operands.net))
        finally:
            torch.autograd._enable_record_function(True)
    return [max(event.nbytes(), 0) for event in profile.kineto_results.events() if event.name() == "[memory]"]


def assert_follows_the_values(case, size=3000):
    """No tensor is as large as a padded mask, and all of them together are smaller than one padded operand."""
    sizes = allocations(case, skewed(size, size))
    assert max(sizes, default=0) < size * size, "one tensor takes a byte or more for each padded place"
    assert sum(sizes) < size * size * WIDTH * 8, "it writes as much memory as padding would"


@pytest.mark.parametrize("case", UNPADDED, ids=str)
def test_memory_follows_the_values(case):
    assert_follows_the_values(case)


@pytest.mark.parametrize("case", ON_PAIRS, ids=str)
def test_memory_follows_the_pairs(case, longest=40, rows=1500):
    """No tensor is as large as a mask that is padded on both ragged axes."""
    assert max(allocations(case, skewed(longest, rows)), default=0) < rows * longest * longest


@pytest.mark.parametrize("case", each("x.mask(); x.to_dense(); [x * 2 for _ in range(999)]"), ids=str)
def test_padding_and_repeated_work_are_caught(case):
    with pytest.raises(AssertionError, match="padd"):
        assert_follows_the_values(case, 1000)


@pytest.mark.parametrize("case", ONE_OF_EACH_KIND, ids=str)
def test_a_row_of_a_million_among_ten_thousand(case):
    """Padded, one operand would take 480 GB. The long row and its neighbours are compared with the oracle."""
    check(case, skewed(1_000_000, 10_000), rows=slice(4998, 5003), device="cpu")
