"""Softmax of values that lie feature after feature, against torch's on each row in float64."""

import math

import pytest
import torch

import jagged
from tests.oracle import assert_near, exact, kernels_under, randn, random_rows

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize(
    ("dtype", "lengths", "settings"),
    [
        (torch.float64, [1, 0, 21, 2], {"narrow_index_limit": 0}),
        pytest.param(torch.bfloat16, [52, 105, 0, 300] * 9, {}, marks=pytest.mark.gpu),
        pytest.param(torch.float32, [2000, 3000], {}, marks=pytest.mark.gpu),
        pytest.param(torch.float32, [20_000, 3], {}, marks=pytest.mark.gpu),
    ],
)
def test_values_and_gradients(backend, op, dtype, lengths, settings):
    leaf, weight = randn(3, sum(lengths)).to(dtype).requires_grad_(), randn(sum(lengths), 3).to(dtype)
    with kernels_under(settings):
        found = op(jagged.from_lengths(leaf.T, lengths), 1).values()
        (grad,) = torch.autograd.grad(found, leaf, weight)
    wide = exact(leaf)
    expected = torch.cat([op(row, 0) for row in wide.T.split(lengths)])
    assert found.T.is_contiguous()
    assert_near(found, expected, size=1 / max(lengths))
    assert_near(grad, *torch.autograd.grad(expected, wide, weight.double()), size=8)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
def test_infinities_and_nans(backend, op):
    rows = [[-math.inf] * 9 + [-800.0, -801.0], [-math.inf] * 2, [1.0, math.inf], [math.nan, 1.0], [3.0, -math.inf]]
    values = randn(2, 19).copy_(torch.tensor([value for row in rows for value in row]))
    found = op(jagged.from_lengths(values.T, list(map(len, rows))), 1)
    torch.testing.assert_close(
        found.unbind(), tuple(op(row, 0) for row in values.T.split(list(map(len, rows)))), equal_nan=True
    )


def test_scores_stay_head_after_head_through_a_mask(backend):
    x = random_rows([3, 5], 2, 4).transpose(1, 2)
    future = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
    weights = (x @ x.mT).masked_fill(future, -math.inf).softmax(-1)
    assert weights._values.T.is_contiguous()
    for row, found in zip(x.unbind(), weights.unbind(), strict=True):
        corner = future[: row.size(1), : row.size(1)]
        torch.testing.assert_close(found, (row @ row.mT).masked_fill(corner, -math.inf).softmax(-1))
