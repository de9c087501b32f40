"""`linear_scan` on both backends, against a loop over each row in float64."""

import math

import pytest
import torch

import jagged
from jagged import linear_scan, testing
from tests.oracle import DEVICE, TINY_TILES, assert_near, exact, gradients, kernels_under, randn, random_rows, tensor

UNEVEN, SPARSE = [1, 0, 21, 2, 0, 6], [0, 1, 0, 0, 0, 0, 14, 0, 2]


def loop(a, b, state=0):
    """Along axis 0."""
    a, b = torch.broadcast_tensors(a, b)
    return torch.stack([state := gate * state + term for gate, term in zip(a, b, strict=True)]) if len(b) else b * a


@pytest.mark.parametrize(
    ("dtype", "width", "lengths", "tiles", "has_initial"),
    [
        (torch.bfloat16, 64, [40, 0, 23, 17], {}, False),
        (torch.float64, 2, UNEVEN, TINY_TILES | {"short_row": 0}, True),
        (torch.float32, 3, SPARSE, TINY_TILES | {"narrow_index_limit": 0}, True),
        *[
            pytest.param(torch.float16, width, lengths, {}, width % 8 == 0, marks=pytest.mark.gpu)
            for width in (64, 136, 100, 33, 1)
            for lengths in ([1700, *[9] * 20], [1] * 40 + [45, 0, 230])
        ],
    ],
)
def test_values_and_gradients(backend, dtype, width, lengths, tiles, has_initial):
    total = sum(lengths)
    leaves = [randn(total, width).tanh(), randn(total, 2 * width)[:, :width], randn(len(lengths), width) * has_initial]
    leaves = [leaf.to(dtype).requires_grad_() for leaf in leaves]
    wide, weight = list(map(exact, leaves)), randn(total, width).to(dtype)
    expected = torch.cat(list(map(loop, wide[0].split(lengths), wide[1].split(lengths), wide[2])))
    with kernels_under(tiles):
        a, b = (jagged.from_lengths(values, lengths) for values in leaves[:2])
        found = linear_scan(a, b, initial=leaves[2] if has_initial else None).values()
        grads = gradients([found], [weight], leaves[: 2 + has_initial])
    assert found.dtype is dtype
    assert_near(found, expected)
    for grad, wanted in zip(grads, gradients([expected], [weight], wide), strict=False):
        assert_near(grad, wanted, size=4)


@pytest.mark.parametrize(("dtype", "has_initial"), [(torch.bfloat16, False), (torch.float64, True)])
def test_a_large_batch_in_plain_torch(dtype, has_initial):
    """A CPU loops over its positions."""
    with jagged.backend("torch"):
        test_values_and_gradients(None, dtype, 2**14, UNEVEN + SPARSE, {}, has_initial)


def test_a_poisoned_row_leaves_its_neighbours_alone(backend):
    a, b = (randn(9, 2).index_fill(0, tensor([3, 4, 5]), math.nan).requires_grad_() for _ in range(2))
    found = linear_scan(*(jagged.from_lengths(values, [3, 3, 3]) for values in (a, b))).values()
    for part in (found, *torch.autograd.grad(found, [a, b], found.detach())):
        assert part.isnan().any(1).tolist() == [False] * 3 + [True] * 3 + [False] * 3


def test_a_constant_gate_needs_no_gradient_and_no_copy(backend):
    b, gate = random_rows([3, 0, 5], 4, requires_grad=True), randn(4).tanh()
    found, expected = linear_scan(gate, b).values(), torch.cat([loop(gate, row) for row in b.unbind()])
    torch.testing.assert_close(found, expected)
    testing.assert_close(*(torch.autograd.grad(states.square().sum(), b)[0] for states in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype):
    def run(a, b, initial):
        return linear_scan(
            jagged.from_lengths(a, [2, 0, 3]), jagged.from_lengths(b, [2, 0, 3]), initial=initial
        ).values()

    leaves = [torch.randn(size, dtype=dtype, device=DEVICE, requires_grad=True) for size in (5, 5, 3)]
    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)
    once, again = (torch.autograd.grad(run(*leaves).abs().sum(), leaves, create_graph=flag) for flag in (False, True))
    torch.testing.assert_close(once, again)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_dense_operands(dim):
    a, b = randn(3, 1), randn(2, 3, 4)
    initial = randn(*b.select(dim, 0).shape)
    expected = loop(a.expand_as(b).movedim(dim, 0), b.movedim(dim, 0), initial).movedim(0, dim)
    torch.testing.assert_close(linear_scan(a, b, dim, initial=initial), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, c: linear_scan(x.tanh(), x, 2, initial=x[..., 0]),
        lambda x, c: linear_scan(x[..., :1], x, -1, initial=c[0, :1] * 0 + 1),
        lambda x, c: linear_scan(c[:, None], x, initial=c[:, :1]),
        lambda x, c: linear_scan(x.transpose(0, 1), x.transpose(0, 1), 0, initial=c).transpose(0, 1),
        lambda x, c: linear_scan(*[x.mT.flatten(0, 1)] * 2, initial=c.flatten()).unflatten(0, (-1, 4)),
        lambda x, c: linear_scan(x[..., :1].tanh(), x @ x.mT, 2, initial=x[..., 1]),
        lambda x, c: linear_scan(x[..., :1].tanh(), x @ x.mT, 1, initial=c[:, :1]),
        lambda x, c: linear_scan(x > 0, (x * 9).long()),
        lambda x, c: linear_scan(c.new_tensor(0.5).cpu(), x.float()),
    ],
)
def test_other_axes_structures_and_dtypes(call):
    x, c = random_rows([3, 1, 5], 4), randn(3, 4)
    expected = [call(row[None], c[i : i + 1])[0] for i, row in enumerate(x.unbind())]
    torch.testing.assert_close(list(call(x, c).unbind()), expected)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_values(backend, lengths):
    x, initial = random_rows(lengths, 2, requires_grad=True), randn(len(lengths), 2, requires_grad=True)
    linear_scan(x, x, initial=initial).sum().backward()
    assert x.grad.shape == x.shape and initial.grad.tolist() == [[0, 0]] * len(lengths)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: linear_scan(0.5, x), TypeError, "a must be a tensor"),
        (lambda x: linear_scan(x, random_rows([3, 2], 4)), ValueError, "row 0 has length 2 on the left and 3"),
        (lambda x: linear_scan(x, x, 0), NotImplementedError, "along the batch axis"),
        (lambda x: linear_scan(x, x, 3), IndexError, "dim must lie in"),
        (lambda x: linear_scan(x, x, initial=randn(2, 1, 4)), ValueError, "besides axis 1"),
        (lambda x: linear_scan(x, x, initial=randn(3, 4)), ValueError, "has 2 rows"),
        (lambda x: linear_scan(x, x, initial=randn(2, 5)), ValueError, "initial must broadcast"),
        (lambda x: linear_scan(x, x, initial=x[..., 0]), ValueError, "ragged axis of its own"),
        (lambda x: linear_scan(x > 0, x > 0), ValueError, "all bool"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(random_rows([2, 3], 4))
