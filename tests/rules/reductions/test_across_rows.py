"""A reduction down the batch axis is the dense one over the rows that reach each position."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import jagged
from tests.oracle import DEVICE, gradients, randn, random_rows, tensor
from tests.rules.rowwise import operator_count

LENGTHS = [2, 4, 0, 3, 4]


def columns(x):
    """For each position, the numbers of the rows that reach it and their values there."""
    rows = x.unbind()
    for place in range(max(map(len, rows))):
        numbers = [number for number, row in enumerate(rows) if place < len(row)]
        yield tensor(numbers), torch.stack([rows[number][place] for number in numbers])


@pytest.mark.parametrize("name", "mean prod amax amin logsumexp var std nanmean norm var_mean count_nonzero".split())
@pytest.mark.parametrize("features", [(), (-1,)])
def test_values_and_gradients(name, features):
    def op(x, *dims):
        return tree_leaves(getattr(torch, name)(x, dim=dims[0] if name == "prod" else dims))

    x = random_rows(LENGTHS, 3, requires_grad=True)
    expected = [torch.stack(parts) for parts in zip(*(op(each, 0, *features) for _, each in columns(x)), strict=True)]
    for found in (op(x, 0, *features), op(x.transpose(0, 1), 1, *features)):
        torch.testing.assert_close(found, expected)
    weights = [torch.randn(part.shape, device=DEVICE) for part in expected]
    torch.testing.assert_close(gradients(found, weights, [x]), gradients(expected, weights, [x]))


@pytest.mark.parametrize("op", [torch.max, torch.min, torch.median, lambda x, dim: x.kthvalue(2, dim)])
def test_an_index_is_the_number_of_a_row(op):
    x = random_rows(LENGTHS, 3)
    expected = [(op(each, 0).values, numbers[op(each, 0).indices]) for numbers, each in columns(x)]
    torch.testing.assert_close(list(op(x, 0)), [torch.stack(parts) for parts in zip(*expected, strict=True)])
    assert torch.equal(x.argmax(0, keepdim=True), x.max(0).indices[None])


def test_a_position_that_no_row_reaches_is_like_an_empty_row(backend):
    x = jagged.from_lengths(tensor([1.0, 5.0, 3.0]), [0, 2, 1], 3)
    assert [part.tolist() for part in x.max(0)] == [[3, 5, -math.inf], [2, 1, -1]]
    assert x.mean(0)[2].isnan() and jagged.from_lengths(randn(0), [0], 1).argmin(0).tolist() == [-1]
    with pytest.raises(IndexError, match="position 1 has fewer than 2 values"):
        x.kthvalue(2, 0)


def test_the_result_is_a_table_of_positions_even_if_as_long_as_the_batch():
    x = jagged.from_rows([[1.0, 5.0], [3.0]], device=DEVICE)
    assert (x - x.mean(0)).tolist() == [[-1, 0], [1]]


def test_the_work_ignores_the_distinct_lengths():
    few, many = (operator_count(lambda x=x: x.max(0)) for x in map(random_rows, ([9] * 9, range(1, 10))))
    assert few == many
