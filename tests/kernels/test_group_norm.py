"""Group normalisation on both backends, against torch's on each row in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import jagged
from tests.oracle import TINY_TILES, assert_near, exact, gradients, kernels_under, randn


@pytest.mark.parametrize(
    ("dtype", "channels", "groups", "lengths", "settings", "operands"),
    [
        (torch.float64, 9, 3, [2, 0, 31, 11, 6], TINY_TILES, 3),
        (torch.float16, 72, 72, [40, 0, 7], {}, 1),
        (torch.float32, 4, 1, [0, 21, 3], TINY_TILES | {"narrow_index_limit": 0}, 2),
        *[
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in (
                (torch.bfloat16, 256, 8, [52, 105, 0] * 9, {}, 3),
                (torch.float32, 100, 4, [30_000, 2, 0, 300], {}, 3),
                (torch.float16, 3072, 1, [700, 5], {}, 3),
                (torch.float32, 3, 3, [9] * 50 + [900], {}, 1),
            )
        ],
    ],
)
def test_values_and_gradients(backend, dtype, channels, groups, lengths, settings, operands):
    leaves = [randn(sum(lengths), 2 * channels) + 3, randn(channels), randn(channels)][:operands]
    leaves, weight = [leaf.to(dtype).requires_grad_() for leaf in leaves], randn(sum(lengths), channels).to(dtype)
    with kernels_under(settings):
        found = F.group_norm(jagged.from_lengths(leaves[0][:, :channels], lengths).mT, groups, *leaves[1:]).values()
        grads = gradients([found], [weight], leaves)
    wide = list(map(exact, leaves))
    rows = [row.T[None] for row in wide[0][:, :channels].split(lengths) if len(row)]
    expected = torch.cat([F.group_norm(row, groups, *wide[1:])[0].T for row in rows])
    assert found.dtype is dtype
    assert_near(found, expected, size=4)
    sizes = 8, *[4 * math.sqrt(sum(lengths))] * 2
    for grad, wanted, size in zip(grads, gradients([expected], [weight], wide), sizes, strict=False):
        assert_near(grad, wanted, size=size)


def test_a_large_mean_does_not_cancel(backend):
    values = randn(30, 2).float() + 4096
    with kernels_under(TINY_TILES):
        found = F.instance_norm(jagged.from_lengths(values, [30]).mT).values()
    torch.testing.assert_close(found.double(), F.instance_norm(values.T[None].double())[0].T, rtol=0, atol=2e-3)


def test_a_poisoned_row_leaves_its_neighbours_alone(backend):
    values = randn(9, 6)
    values[4, 0] = math.nan
    found = F.group_norm(jagged.from_lengths(values.requires_grad_(), [3, 3, 3]).mT, 2).values()
    for part in (found, *torch.autograd.grad(found, values, randn(9, 6))):
        assert part.isnan().sum(0).tolist() == [3, 3, 3, 0, 0, 0] and part[3:6, :3].isnan().all()


def test_second_derivatives():
    def run(values, weight, bias):
        return F.group_norm(jagged.from_lengths(values, [3, 0, 2]).mT, 2, weight, bias).values()

    operands = [randn(*shape, requires_grad=True) for shape in ((5, 4), (4,), (4,))]
    assert torch.autograd.gradgradcheck(run, operands, fast_mode=True)
