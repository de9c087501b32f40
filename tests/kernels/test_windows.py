"""Depthwise convolution and pooling on both backends, against the dense layer on each row in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from tests.oracle import DEVICE, TINY_TILES, assert_near, exact, kernels_under, randn

LAYERS = {
    "causal": lambda c: nn.Conv1d(c, c, 4, padding=3, groups=c),
    "strided": lambda c: nn.Conv1d(c, c, 5, stride=3, padding=4, dilation=2, groups=c, bias=False),
    "far taps": lambda c: nn.Conv1d(c, c, 3, padding=5000, dilation=5000, groups=c),
    "max": lambda c: nn.MaxPool1d(2),
    "overlapping max": lambda c: nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    "dilated max": lambda c: nn.MaxPool1d(2, 1, 1, dilation=2),
    "wide max": lambda c: nn.MaxPool1d(301, 7, 150),
    "mean": lambda c: nn.AvgPool1d(4, 3, 2, ceil_mode=True, count_include_pad=False),
    "padded mean": lambda c: nn.AvgPool1d(3, 2, 1, ceil_mode=True),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "width", "lengths", "settings"),
    [
        (torch.float64, 6, [2, 13, 3, 6], TINY_TILES),
        pytest.param(torch.bfloat16, 328, [1700, *[9] * 20], {}, marks=pytest.mark.gpu),
        pytest.param(torch.float32, 1, [2] * 400 + [45, 2300], {"narrow_index_limit": 0}, marks=pytest.mark.gpu),
        pytest.param(torch.float16, 3, [52, 105] * 9, {}, marks=pytest.mark.gpu),
    ],
)
def test_values_and_gradients(backend, name, dtype, width, lengths, settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which the reference would use
    layer, leaf = LAYERS[name](width).to(DEVICE, dtype), randn(sum(lengths), 2 * width).to(dtype).requires_grad_()
    with kernels_under(settings):
        found = layer(jagged.from_lengths(leaf[:, :width], lengths).mT).values()
        weight = torch.randn_like(found)
        grads = torch.autograd.grad(found, [leaf, *layer.parameters()], weight)
    layer, leaf = layer.to("cpu", torch.float64), exact(leaf.cpu())
    expected = torch.cat([layer(row.T).T for row in leaf[:, :width].split(lengths)])
    assert_near(found.cpu(), expected)
    wanted = torch.autograd.grad(expected, [leaf, *layer.parameters()], weight.cpu().double())
    for grad, right, size in zip(grads, wanted, (4, *[math.sqrt(len(leaf))] * 2), strict=False):
        assert_near(grad.cpu(), right, size=size)


def test_maxima_among_nans_and_infinities(backend):
    rows = [[1.0, math.nan, 2.0, math.nan, 0.0], [5.0], [-math.inf] * 3]
    maxima, indices = F.max_pool1d(jagged.from_rows(rows).to(DEVICE), 2, 1, 1, 2, return_indices=True)
    for number, row in enumerate(rows):
        expected = F.max_pool1d(torch.tensor([row]), 2, 1, 1, 2, return_indices=True)
        torch.testing.assert_close((maxima[number][None].cpu(), indices[number][None].cpu()), expected, equal_nan=True)


def test_an_empty_row_is_convolved_as_its_padding(backend):
    weight, bias = randn(2, 1, 2, requires_grad=True), randn(2, requires_grad=True)
    found = F.conv1d(jagged.from_lengths(randn(0, 2), [0, 0]).mT, weight, bias, padding=1, groups=2).values()
    assert found.tolist() == [bias.tolist()] * 2
    assert [grad.sum().item() for grad in torch.autograd.grad(found.sum(), [weight, bias])] == [0, 4]


def test_a_value_that_no_window_reads_stays_out_of_the_gradient(backend):
    values, weight = randn(7, 2), randn(2, 1, 2, requires_grad=True)
    values[2] = math.nan
    F.conv1d(jagged.from_lengths(values, [3, 4]).mT, weight, stride=2, groups=2).sum().backward()
    assert weight.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "call",
    [
        lambda x, weight: F.conv1d(x, weight, weight[:, 0, 0], stride=2, padding=2, groups=2),
        lambda x, weight: F.max_pool1d(x, 2, 1) * F.avg_pool1d(x, 2, 1),
    ],
)
def test_second_derivatives(backend, call):
    def run(values, weight):
        return call(jagged.from_lengths(values, [3, 2]).mT, weight).values()

    operands = randn(5, 2, requires_grad=True), randn(2, 1, 3, requires_grad=True)
    assert torch.autograd.gradgradcheck(run, operands, fast_mode=True)
