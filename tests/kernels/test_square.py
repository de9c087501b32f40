"""The square multiply."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jagged import testing
from jagged.functional import jagged_dense_elementwise_mul_jagged_out as square_mul
from tests.oracle import DEVICE, FLOATS, assert_near, exact, gradients, kernels_under, randn, tensor, tunings

pytestmark = pytest.mark.usefixtures("backend")

Y = [[10.0, 20, 30], [40, 50, 60], [70, 80, 90]]


def by_row(x, y, lengths, limit):
    products = []
    for flat, side in zip(x.split([n * n for n in lengths]) if lengths else (), lengths, strict=True):
        kept = min(side, limit)
        corner = flat.view(side, side)[:kept, :kept] * y[:kept, :kept]
        products.append(torch.nn.functional.pad(corner, (0, side - kept, 0, side - kept)).flatten())
    return torch.cat([x[:0], *products])


@given(st.data(), testing.lengths(max_total=50), st.sampled_from(FLOATS), st.integers(-3, 2), tunings)
def test_values_and_gradients(data, lengths, dtype, extra, settings):
    sizes, limit = [n * n for n in lengths], max(max(lengths, default=0) + extra, 0)
    x, grad = (data.draw(testing.tensors((sum(sizes),), dtype, device=DEVICE)) for _ in range(2))
    y_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    y = data.draw(testing.tensors((limit + data.draw(st.integers(0, 1)), limit), y_dtype, device=DEVICE))
    offsets = data.draw(testing.offsets(sizes, device=DEVICE))
    with kernels_under({**settings, "column_sum_width": 16}):
        result = square_mul(x.requires_grad_(), y.requires_grad_(), tensor(lengths).to(offsets), offsets, limit)
        found = torch.autograd.grad(result, [x, y], grad)
    exact_leaves = [exact(x), exact(y)]
    expected = by_row(*exact_leaves, lengths, limit)
    assert result.dtype == dtype
    assert_near(result, expected)
    for gradient, wanted in zip(found, gradients([expected], [grad], exact_leaves), strict=True):
        assert_near(gradient, wanted, size=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.complex64])
def test_a_transposed_bool_mask_past_the_first_tile(dtype):
    lengths = [40, 0, 70, 3]
    x = torch.randint(1, 99, (sum(n * n for n in lengths),), device=DEVICE).to(dtype)
    y = torch.ones(70, 70, dtype=torch.bool, device=DEVICE).tril().t()
    offsets = tensor([0, *lengths]).square().cumsum(0)
    assert torch.equal(square_mul(x, y, tensor(lengths), offsets, 70), by_row(x, y, lengths, 70))


def test_worked_examples():
    x, y = tensor([1.0, 2, 3, 4, 5], requires_grad=True), tensor(Y, requires_grad=True)
    result = square_mul(x, y, tensor([2, 0, 1]), tensor([0, 4, 4, 5]), 3)
    result.sum().backward()
    assert result.tolist() == [10, 40, 120, 200, 50]
    assert (x.grad.tolist(), y.grad.tolist()) == ([10, 20, 40, 50, 10], [[6, 2, 0], [3, 4, 0], [0, 0, 0]])
    capped = square_mul(tensor([1, 2, 3, 4, 5, 6, 7, 8, float("nan")]), y, tensor([3]), tensor([0, 9]), 2)
    assert capped.tolist() == [10, 40, 0, 160, 250, 0, 0, 0, 0]


def test_second_derivative():
    structure = tensor([2, 0, 3]), tensor([0, 4, 4, 13]), 3
    leaves = randn(13, requires_grad=True), randn(3, 3, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, y: square_mul(x, y, *structure), leaves, fast_mode=True)


def test_bad_arguments():
    x, y, lengths, offsets = randn(5), tensor(Y), tensor([2, 0, 1]), tensor([0, 4, 4, 5])
    assert square_mul(x, y[:2, :2], lengths, offsets, 3).shape == (5,)
    with pytest.raises(ValueError, match=r"y has shape \[1, 3\] but must be at least \[2, 2\]"):
        square_mul(x, y[:1], lengths, offsets, 3)
    with pytest.raises(ValueError, match="running sums of the squared lengths"):
        square_mul(x, y, lengths, tensor([0, 2, 2, 3]), 3)
    with pytest.raises(ValueError, match="length of x is only 4"):
        square_mul(x[:4], y, lengths, offsets, 3)
    lengths[0] = 1
    with pytest.raises(ValueError, match=r"x_seq_lengths\[0\] is 1"):
        square_mul(x, y, lengths, offsets, 3)
