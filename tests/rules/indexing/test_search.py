"""`searchsorted` and `unique` along the ragged axis."""

import math

import pytest
import torch

import jagged
from tests.oracle import DEVICE, randn, random_rows, tensor
from tests.rules.rowwise import assert_row_by_row, assert_same_rows, operator_count


def tied(lengths, *features):
    return random_rows(lengths, *features).round()


@pytest.mark.parametrize("options", [{}, {"right": True}, {"side": "right", "out_int32": True}])
@pytest.mark.filterwarnings("ignore:.*non-contiguous")
def test_searchsorted(options):
    def search(edges, sought):
        return torch.searchsorted(edges.sort(-1).values, sought, **options)

    edges, sought = tied([5, 0, 9, 1], 2).mT, tied([3, 2, 0, 7], 2).mT
    assert_row_by_row(search, edges, sought)
    assert_row_by_row(search, edges[:, 0].long(), sought[:, 0] / 2)
    assert_row_by_row(search, edges, randn(4, 2, 3).round())
    assert_row_by_row(search, randn(4, 2, 3).round(), sought)
    assert_row_by_row(lambda a, b: torch.searchsorted(a, b, sorter=a.argsort(-1), **options), edges, sought)
    assert_row_by_row(lambda sought: search(tensor([-1.0, 0.0, 1.0]), sought), sought)
    assert_row_by_row(search, edges.mT, edges.mT + 1)


def test_a_nan_stays_in_its_row():
    edges = jagged.from_rows([[1.0, 2.0], [math.nan] * 5], device=DEVICE)
    assert torch.searchsorted(edges, tensor([[0.0, 1.5, math.nan]] * 2))[0].tolist() == [0, 1, 2]


def test_searchsorted_checks_its_operands():
    edges = tied([2, 3])
    with pytest.raises(ValueError, match="differ only in the last size"):
        torch.searchsorted(edges, randn(3, 2))
    with pytest.raises(ValueError, match=r"as a tensor \[B, 1\]"):
        torch.searchsorted(edges, 1.0)


@pytest.mark.parametrize("op", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize("features", [(), (2,)])
def test_the_distinct_values_of_each_row(op, features):
    rows = [row.clamp(0, 1) for row in tied([9, 1, 1, 1, 12], *features).unbind()]
    x = jagged.from_rows([*rows, rows[0][:0]])
    expected = zip(*(op(row, dim=0, return_inverse=True, return_counts=True) for row in rows), strict=True)
    found = op(x, dim=1, return_inverse=True, return_counts=True)
    assert [part.tolist() for part in found] == [[*(row.tolist() for row in part), []] for part in expected]
    assert torch.equal(op(x.transpose(0, 1), dim=0).transpose(0, 1), found[0])
    assert op(x[5:], dim=1).tolist() == [[]]


def test_without_dim_unique_takes_all_values():
    x = jagged.from_rows([[7, 5], [], [7]], device=DEVICE)
    assert x.unique().tolist() == [5, 7]
    assert [part.tolist() for part in x.unique(True, True, True)] == [[5, 7], [[1, 0], [], [1]], [1, 2]]


@pytest.mark.parametrize("op", [lambda x: torch.searchsorted(x, x), lambda x: x.unique(dim=1)])
def test_the_work_ignores_the_distinct_lengths(op):
    batches = (random_rows(lengths).sort(1).values for lengths in ([9] * 9, range(1, 10)))
    few, many = (operator_count(lambda x=x: op(x)) for x in batches)
    assert few == many


def test_topk_names_a_way_to_the_best_of_short_rows():
    x = random_rows([4, 0, 1, 3], requires_grad=True)
    with pytest.raises(IndexError, match=r"row 1, which has length 0\. For up to k") as raised:
        x.topk(3, 1)
    best = eval(str(raised.value).rpartition(" as in ")[2], {"x": x, "k": 3})
    assert_same_rows(best, lambda row: row.topk(min(3, row.size(1))).values, [x], [x])
