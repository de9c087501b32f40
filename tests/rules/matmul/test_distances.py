"""`cdist`, and gathering the neighbours that it finds."""

import math

import pytest
import torch

from tests.oracle import DEVICE, randn, random_rows
from tests.rules.rowwise import assert_row_by_row, operator_count


def points(lengths, *features):
    return random_rows(lengths, *features, requires_grad=True)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_distances(p):
    def cdist(first, second):
        return torch.cdist(first, second, p)

    x, centres = points([3, 0, 5], 4), randn(3, 2, 4, requires_grad=True)
    assert_row_by_row(cdist, x, points([2, 4, 1], 4))
    assert_row_by_row(lambda x: cdist(x, x), x)
    assert_row_by_row(cdist, centres, x)
    assert_row_by_row(lambda x: cdist(x, centres[0].detach()), x)
    assert_row_by_row(lambda x: cdist(x.mT, x.mT.flip(1)), points([3, 2], 4))


def test_many_points_take_a_product():
    x, y = points([30, 0, 2], 2, 3), points([4, 1, 27], 2, 3)
    assert_row_by_row(lambda x, y: torch.cdist(x.transpose(1, 2), y.transpose(1, 2)), x, y)
    assert_row_by_row(lambda x: torch.cdist(x[:, :, 0], x[:, :, 0]).square(), x)


def test_operands_are_checked():
    x = points([3, 2], 4)
    for other, options in ((randn(2, 1), {}), (x.float(), {}), (x, {"p": -1}), (x, {"compute_mode": "mm"})):
        with pytest.raises(ValueError, match="cdist: "):
            torch.cdist(x, other, **options)
    with pytest.raises(NotImplementedError, match="batch axis"):
        torch.cdist(x[..., 0], x[..., 0])


def by_rows(x, index):
    return x[torch.arange(len(x), device=DEVICE)[:, None, None], index]


GATHERS = [
    by_rows,
    lambda x, index: x[:, None].take_along_dim(index[..., None], 2),
    lambda x, index: x[:, None].expand(-1, 9, -1, -1).gather(2, index[..., None].expand(-1, -1, -1, 3)),
    lambda x, index: x.gather(1, index.flatten(1)[..., None].expand(-1, -1, 3)).unflatten(1, (-1, 2)),
]


@pytest.mark.parametrize("gather", GATHERS)
def test_nearest_neighbours(gather):
    def neighbours(x, queries):
        return gather(x, torch.cdist(queries, x).topk(2, largest=False).indices)

    x, queries = points([3, 2, 5], 3), random_rows([4, 1, 3], 3)
    assert_row_by_row(neighbours, x, queries)
    with pytest.raises(IndexError, match="index 2 is out of range for row 1"):
        gather(x, torch.full_like(queries[..., :2], 2, dtype=torch.int64))


def test_an_index_must_fit_the_other_axes():
    x, index = points([3, 2], 3)[:, None], torch.zeros_like(random_rows([4, 1], 2, 3), dtype=torch.int64)
    with pytest.raises(ValueError, match=r"gather: the index .* at axis 1"):
        x.gather(2, index)
    with pytest.raises(ValueError, match=r"take_along_dim: the index .* at axis 3"):
        x.take_along_dim(index[..., :2], 2)


def test_neighbours_in_rows_with_fewer_points_than_are_wanted():
    assert_row_by_row(lambda x: by_rows(x, torch.cdist(x, x).argsort(-1)[..., :3]), points([5, 0, 2], 3))


def test_the_work_ignores_the_distinct_lengths():
    batches = (random_rows(lengths, 3) for lengths in ([29] * 9, range(21, 30)))
    few, many = (operator_count(lambda x=x: by_rows(x, torch.cdist(x, x).topk(2).indices)) for x in batches)
    assert few == many
