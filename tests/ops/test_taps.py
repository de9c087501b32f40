"""Windows whose padding, dilation or stride dwarfs the rows: the same results, at a cost that follows the values."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from jagged._rules.nn import convolution, windows
from tests.oracle import COMPILER, DEVICE, randn, random_rows
from tests.rules.cases import TABLE, Case
from tests.rules.cases._check import check
from tests.rules.cases._operands import WIDTH
from tests.rules.nn import test_modules as modules
from tests.rules.test_scale import allocations


class TestByTaps:
    """The tests of the usual way, with small data sent the other way."""

    @pytest.fixture(autouse=True)
    def _by_taps(self, monkeypatch):
        for module in (windows, convolution):
            monkeypatch.setattr(module, "is_mostly_gaps", lambda *sizes: True)
        monkeypatch.setattr(windows.Line, "lay", None)

    test_convolution = staticmethod(modules.test_convolution)
    test_transposed_convolution = staticmethod(modules.test_transposed_convolution)
    test_average_pooling = staticmethod(modules.test_average_pooling)
    test_max_pooling = staticmethod(modules.test_max_pooling)
    test_an_empty_row = staticmethod(modules.test_an_empty_row_is_convolved_as_its_padding)
    test_a_poisoned_row = staticmethod(modules.test_a_poisoned_row_leaves_its_neighbours_alone)
    test_half_precision_and_no_rows = staticmethod(modules.test_half_precision_and_no_rows)
    test_integer_pooling = staticmethod(modules.test_integer_pooling)

    @pytest.mark.parametrize("backend", ["triton" if DEVICE == "cuda" else "torch"], indirect=True)
    @pytest.mark.parametrize("layer", modules.WINDOWED[:6], ids=str)
    def test_unchecked_offsets(self, backend, layer):
        for offsets in ([0, 9, 2, 6], [2, 4, 6, 8], [0, 2, 4, 40], [-3, 1, 3, 6]):
            modules.test_unchecked_offsets_stay_inside_the_tensors(backend, layer, offsets)

    def test_the_table(self):
        cases = [case for case in TABLE if case.family == "modules" and "conv" in str(case).lower()]
        cases = [case for case in cases if "Conv2d" not in str(case)]  # which has only the line
        assert cases
        for case in cases:
            check(case, [3, 0, 5, 2], slack=1)

    @pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
    @pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
    def test_second_derivatives(self, convolve, dtype):
        def layer(values, weight):
            x = jagged.from_lengths(values, [3, 0, 2]).mT
            return convolve(x, weight, stride=2, padding=2, dilation=2).values()

        operands = [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in ((5, 2), (2, 2, 3))]
        assert torch.autograd.gradcheck(layer, operands, fast_mode=True)
        assert torch.autograd.gradgradcheck(layer, operands, fast_mode=True)

    def test_a_batch_without_values(self):
        conv = modules.exact(nn.Conv1d(4, 2, 3, padding=2))
        torch.testing.assert_close(conv(random_rows([0, 0], 4).mT).values(), conv.bias.expand(4, 2))

    def test_autocast(self):
        conv, x = nn.Conv1d(4, 2, 3, padding=1, device=DEVICE), random_rows([3, 5], 4).float().mT
        with torch.autocast(DEVICE, torch.bfloat16):
            found = conv(x)
        assert found.dtype is torch.bfloat16
        torch.testing.assert_close(found.values().float(), conv(x).values(), rtol=0, atol=0.03)

    def test_nan_and_a_window_that_misses_its_row(self):
        rows = [[1.0, math.nan, 2.0, math.nan, 0.0], [5.0]]
        maxima, indices = F.max_pool1d(jagged.from_rows(rows), 2, 1, 1, 2, return_indices=True)
        for number, row in enumerate(rows):
            expected = F.max_pool1d(torch.tensor([row]), 2, 1, 1, 2, return_indices=True)
            torch.testing.assert_close((maxima[number][None], indices[number][None]), expected, equal_nan=True)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda x: F.conv1d(x, randn(3, 2, 1), groups=2), "2 groups do not divide"),
            (lambda x: F.conv1d(x, randn(3, 4, 1), randn(1)), r"the bias must be \[3\]"),
            (lambda x: F.conv1d(x, randn(3, 4, 1).float()), "the weight is torch.float32"),
            (lambda x: F.conv_transpose1d(x, randn(4, 3, 1), output_padding=1), "output_padding must be below"),
        ],
    )
    def test_operands_that_torch_would_refuse(self, call, message):
        with pytest.raises(ValueError, match=message):
            call(random_rows([3, 5], 4).mT)


SPARSE = [
    "nn.Conv1d(6, 6, 3, padding=512, dilation=512)",
    "nn.Conv1d(6, 6, 2, padding='same', dilation=1001, groups=6)",
    "nn.Conv1d(6, 6, 3, stride=1000, padding=1000)",
    "nn.Conv1d(6, 6, 401, padding=200)",
    "nn.ConvTranspose1d(6, 6, 3, padding=512, dilation=512)",
    "nn.AvgPool1d(401, 1, 200)",
    "nn.AvgPool1d(800, 800, 400, ceil_mode=True)",
    "nn.MaxPool1d(401, 1, 200)",
    "nn.MaxPool1d(2, 1000, 1, dilation=3)",
    "nn.LPPool1d(2, 1000, ceil_mode=True)",
]


@pytest.mark.parametrize("net", SPARSE)
def test_memory_follows_the_values(net):
    """One long row keeps the bound from ruling out any tap."""
    case, lengths = Case("net(xt)", net=net), [4] * 500 + [600]
    assert max(allocations(case, lengths)) < 2 * sum(lengths) * WIDTH * 8
    check(case, lengths, rows=slice(499, None), device="cpu")


def test_a_dilation_beyond_all_memory():
    x = random_rows([3, 5], 4).mT
    weight = randn(2, 4, 3)
    found = F.conv1d(x, weight, padding=2**40, dilation=2**40)
    torch.testing.assert_close(found.values(), x.values() @ weight[..., 1].T)
    with pytest.raises(ValueError, match="row 0 has length 3"):
        F.max_pool1d(x, 2, dilation=2**40)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_arithmetic_follows_the_values(kind):
    lengths, conv = [20] * 200 + [600], kind(8, 8, 3, padding=512, dilation=512)
    values = torch.randn(sum(lengths), 8, requires_grad=True)
    with torch.autograd.profiler.profile(with_flops=True) as profile:
        conv(jagged.from_lengths(values, lengths).mT).values().sum().backward()
    forward = 2 * sum(lengths) * conv.weight.numel()
    assert forward <= sum(event.flops for event in profile.function_events) < 4 * forward  # 3 with its gradients


def test_usual_layers_keep_to_one_dense_call(monkeypatch):
    monkeypatch.setattr(convolution, "tap_product", None)
    for lengths, dilation in (([1] * 100_000, 1), ([2000] * 50, 512), ([20] * 8, 512)):
        x = jagged.from_lengths(torch.ones(sum(lengths), 4), lengths).mT
        assert F.conv1d(x, torch.ones(1, 4, 3), padding=dilation, dilation=dilation).offsets() is x.offsets()


def test_compiled_graphs_serve_new_batches():
    net = modules.exact(nn.Sequential(nn.Conv1d(4, 4, 3, padding=2**18, dilation=2**18), nn.MaxPool1d(3, 1, 1)))
    net.append(modules.exact(nn.ConvTranspose1d(4, 2, 3, padding=2**18, dilation=2**18)))
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(net), backend=COMPILER, fullgraph=True, dynamic=True)
    for number, lengths in enumerate(([17, 0, 5, 1, 1, 9, 2], [9, 4, 6, 11, 3])):
        x = random_rows(lengths, 4, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = [layers(x.mT).values() for layers in (compiled, net)]
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), x)[0].values()) for out in results])
