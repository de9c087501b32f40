"""Sorting, flipping, rolling and running extremes on both backends, against torch on each row alone."""

import math

import pytest
import torch

import jagged
from tests.oracle import DEVICE, TINY_TILES, assert_near, assert_same_bits, kernels_under, randn

UNEVEN = [1, 0, 21, 2, 0, 6, 4, 8, 5]
MERGING = {"sort_blocks": (4, 4), "run_tile_packets": 64}


def full_of_ties(dtype, *shape):
    if not dtype.is_floating_point:
        limits = torch.iinfo(torch.uint8 if dtype is torch.bool else dtype)
        choices = torch.tensor([limits.min, limits.max, 0, 1, 2, limits.max // 2 + 1]).to(dtype)
    else:
        choices = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.5, 1e-7], dtype=dtype)
    return choices[torch.randint(len(choices), shape)].to(DEVICE)


def on_gpu(*cases):
    return [pytest.param(*case, marks=pytest.mark.gpu) for case in cases]


@pytest.mark.parametrize(
    ("dtype", "features", "lengths", "settings", "descending"),
    [
        (torch.bfloat16, (), [40, 0, 23, 17], {}, True),
        (torch.float16, (2,), UNEVEN, MERGING, False),
        (torch.float32, (), UNEVEN, MERGING | {"narrow_index_limit": 0}, True),
        (torch.float64, (2, 3), [3, 0, 7], {}, False),
        (torch.int64, (), UNEVEN, MERGING, True),
        (torch.uint8, (3,), [7, 2], MERGING, False),
        (torch.int8, (), [7, 2], {}, True),
        (torch.bool, (), [7, 2], {}, False),
        (torch.int32, (2,), [9, 2], {}, True),
        *on_gpu(
            (torch.bfloat16, (100,), [105, 52, 0, 77] * 9, {}, False),
            (torch.float32, (), [4096, 3000, 2049], {}, False),
            (torch.float16, (9,), [70_001, 3, 0, 5000], {}, True),
            (torch.float64, (3,), [1] * 40 + [45, 0, 1230], {}, True),
        ),
    ],
)
def test_sort_and_topk_are_stable_and_keep_every_bit(backend, dtype, features, lengths, settings, descending):
    values = full_of_ties(dtype, sum(lengths), *features)
    rows = [row.cpu().sort(dim=0, descending=descending, stable=True) for row in values.split(lengths)]
    filled = [length for length in lengths if length]
    k = min(*filled, 5)
    with kernels_under(settings):
        found = jagged.from_lengths(values, lengths).sort(dim=1, descending=descending)
        top = jagged.from_lengths(values, filled).topk(k, 1, largest=descending)
    for part in range(2):
        assert_same_bits(found[part].values(), torch.cat([row[part] for row in rows]))
        assert_same_bits(top[part], torch.stack([row[part][:k] for row in rows if len(row[part])]))


@pytest.mark.parametrize(("k", "block"), [(3, 4), (6, 4), (2, 16)])
def test_topk_across_merges(backend, k, block):
    """Fewer and more than a block holds, and so few that they are selected."""
    lengths = [37, 6, 9]
    values = randn(sum(lengths))
    with kernels_under(MERGING | {"sort_blocks": (block, block)}):
        found = jagged.from_lengths(values, lengths).topk(k, 1)
    assert found.indices.tolist() == [row.topk(k).indices.tolist() for row in values.split(lengths)]


CALLS = {
    "sort": lambda x: x.sort(dim=1, stable=True).values,
    "topk": lambda x: x.topk(1, 1).values,
    "max": lambda x: x.max(1).values,
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(-7, 1),
    "cummax": lambda x: x.cummax(1).values,
    "cummin": lambda x: x.cummin(1).values,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("dtype", "width", "lengths", "settings"),
    [
        (torch.float64, 2, [1, 13, 2, 6], TINY_TILES | {"short_row": 0}),
        *on_gpu(
            (torch.float32, 64, [1700, *[9] * 20], {}),
            (torch.float32, 3, [1] * 40 + [45, 230], {"narrow_index_limit": 0}),
            (torch.float32, 1, [30_000, 2], {}),
        ),
    ],
)
def test_gradients_of_strided_values(backend, name, dtype, width, lengths, settings):
    leaf = randn(sum(lengths), 2 * width).to(dtype).requires_grad_()
    with kernels_under(settings):
        found = CALLS[name](jagged.from_lengths(leaf[:, :width], lengths))
        found = found.values() if isinstance(found, jagged.JaggedTensor) else found
        weight = torch.rand_like(found)
        (grad,) = torch.autograd.grad(found, leaf, weight)
    expected = torch.cat([CALLS[name](row[None].double()).flatten(0, -2) for row in leaf[:, :width].split(lengths)])
    assert_near(found.flatten(0, -2), expected)
    assert_near(grad, *torch.autograd.grad(expected, leaf, weight.flatten(0, -2).double()))


def test_an_infinite_gradient_reaches_only_its_own_maximum(backend):
    leaf = torch.tensor([1.0, 0, 2, 2, 1], device=DEVICE, requires_grad=True)
    found = jagged.from_lengths(leaf, [5]).cummax(1).values.values()
    assert torch.autograd.grad(found, leaf, leaf.new_tensor([1, 2, 4, 8, math.inf]))[0].tolist() == [
        3,
        0,
        4,
        math.inf,
        0,
    ]


@pytest.mark.parametrize(
    ("dtype", "shift"), [(torch.complex128, 2), (torch.bool, 2**40 + 1), (torch.float16, -(2**35))]
)
def test_roll_by_any_shift(backend, dtype, shift):
    values = randn(sum(UNEVEN), 3).relu().to(dtype)
    found = jagged.from_lengths(values, UNEVEN).roll(shift, 1).values()
    assert_same_bits(found, torch.cat([row.roll(shift, 0) for row in values.split(UNEVEN)]))


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(name):
    def run(values):
        found = CALLS[name](jagged.from_lengths(values, [2, 1, 4])).square()
        return found.values() if isinstance(found, jagged.JaggedTensor) else found

    assert torch.autograd.gradgradcheck(run, randn(7, 2, requires_grad=True), fast_mode=True)
