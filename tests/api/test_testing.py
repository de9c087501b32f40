"""The strategies reach what they promise, and the comparison can fail."""

import pytest
import torch
from hypothesis import find, given, settings

import jagged
from jagged import testing

SEARCH = settings(max_examples=2000, phases=["generate"], derandomize=True, database=None)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: len(x) == 0,
        lambda x: len(x) > 1 and x.max_len == 0,
        lambda x: len(x) > 3 and x.max_len > 0.9 * len(x.values()) > 100,
        lambda x: 65 in x.lengths().tolist(),
        lambda x: x.offsets().dtype == torch.int32,
        lambda x: x.dtype == torch.bfloat16,
        lambda x: 0 in x.values().stride() and x.values().numel() > 1,
        lambda x: x.values().data_ptr() % 16 != 0,
    ],
)
def test_edge_cases_are_reached(wanted):
    assert wanted(find(testing.jagged_tensors(), wanted, settings=SEARCH))


@given(testing.jagged_tensors([2, 0, 1], (3,), slack=1, depth=3, ragged_dims=(0, -1)))
def test_structures_have_their_form(x):
    assert x.dim() == 6 and x.size(4) == 3 and x.lengths().tolist() == [2, 0, 1]
    for dim in 2, 3, 5:
        assert x.size(dim) == max(x.lengths(dim).values().tolist(), default=0) + 1
    testing.assert_close(x, [[list(inner) for inner in row] for row in x])


def test_assert_close_names_the_inner_row():
    x = jagged.from_rows([[[1]], [[2], [3]]], depth=2)
    with pytest.raises(AssertionError, match=r"row \(1, 1\)"):
        testing.assert_close(x, [[[1]], [[2], [4]]])
    with pytest.raises(AssertionError, match="2 rows in row 1, but 1"):
        testing.assert_close(x, [[[1]], [[2, 3]]])


@given(testing.lengths(4, min_len=2, max_total=20))
def test_lengths_keep_to_their_limits(lengths):
    assert len(lengths) == 4 and min(lengths) >= 2 and sum(lengths) <= 20


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ([[1.0, 2.0], [4.0]], "row 1: "),
        ([[1.0], [2.0, 3.0]], "row 0 has shape"),
        ([[1.0, 2.0]], "2 rows, but 1"),
        (torch.ones(2, 2), "dense tensor"),
        (jagged.from_rows([[1, 2], [3]]), "dtype"),
    ],
)
def test_assert_close_fails_on_a_difference(expected, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_close(jagged.from_rows([[1.0, 2.0], [3.0]]), expected)
