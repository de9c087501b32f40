"""`rmsnorm` and `fused_add_rmsnorm`."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import jagged
from jagged import serving
from tests.oracle import DEVICE, assert_near, assert_same_bits, exact, kernels_under, randn, tensor
from tests.serving import layers
from tests.serving.layers import in_form, random

widths = st.sampled_from([1, 3, 8, 24, 100])


def oracle(x, weight, eps=1e-6):
    return x.double() * weight.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()


def test_worked_examples(backend):
    weight, expected = tensor([1.0, 2.0]), tensor([[0.8485, 2.2627]])
    torch.testing.assert_close(serving.rmsnorm(tensor([[3.0, 4.0]]), weight), expected, rtol=0, atol=1e-4)
    x, residual = tensor([[1.0, 1.0]]), tensor([[2.0, 3.0]])
    assert serving.fused_add_rmsnorm(x, residual, weight) is None
    assert residual.tolist() == [[3, 4]]
    torch.testing.assert_close(x, expected, rtol=0, atol=1e-4)


@layers.each_dtype
@layers.a_third
@given(layers.leading_axes, widths, layers.layouts, layers.tunings)
@example([23], 8, "sliced", {"tile_packets": 1})
@example([2, 2], 100, "sliced", {"tile_packets": 1})
def test_values_and_gradients(backend, dtype, leading, width, layout, settings):
    x, grad = (random(*leading, width, dtype=dtype, layout=layout) for _ in range(2))
    leaves = x.requires_grad_(), random(width, dtype=dtype, layout=layout).requires_grad_()
    with kernels_under(settings):
        result = serving.rmsnorm(*leaves, 0.25)
        grads = torch.autograd.grad(result, leaves, grad)
    leaves = [exact(leaf) for leaf in leaves]
    expected = oracle(*leaves, 0.25)
    assert result.dtype is dtype and result.is_contiguous()
    assert_near(result, expected)
    for actual, wanted in zip(grads, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert_near(actual, wanted, size=4)


@layers.each_dtype
@layers.a_third
@given(layers.leading_axes, widths, layers.layouts, layers.layouts, layers.tunings)
@example([2], 100, "sliced", "contiguous", {"tile_packets": 1})
def test_fused(backend, dtype, leading, width, layout, residual_layout, settings):
    x, residual = (random(*leading, width, dtype=dtype, layout=name) for name in (layout, residual_layout))
    weight, total, rounded = random(width, dtype=dtype), x.double() + residual.double(), x + residual
    with kernels_under(settings):
        serving.fused_add_rmsnorm(x, residual, weight)
    assert_same_bits(residual, rounded)
    assert_near(x, oracle(total, weight))


def test_the_fused_form_rounds_once(backend):
    x, residual, weight = (random(*shape, dtype=torch.float16) for shape in ((4, 64), (4, 64), (64,)))
    expected = oracle(x.double() + residual.double(), weight).half()
    serving.fused_add_rmsnorm(x, residual, weight)
    assert (x != expected).sum() <= 2  # a second rounding moves a fifth of them


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_zeros_stay_zero_and_nan_stays_in_its_line(backend, eps):
    x = tensor([[0.0, 0.0], [torch.nan, 1.0], [2.0, 2.0]])
    expected = tensor([[0.0, 0.0], [torch.nan, torch.nan], [1.0, 1.0]])
    torch.testing.assert_close(serving.rmsnorm(x, tensor([1.0, 1.0]), eps), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (3, 0)])
def test_nothing_to_do(backend, shape):
    x, weight = randn(*shape, requires_grad=True), randn(shape[-1], requires_grad=True)
    serving.rmsnorm(x, weight).sum().backward()
    assert x.grad.shape == shape and weight.grad.tolist() == [0] * shape[-1]
    serving.fused_add_rmsnorm(randn(*shape), randn(*shape), weight.detach())


def test_second_derivatives(backend):
    leaves = randn(2, 3, requires_grad=True), randn(3, requires_grad=True)
    assert torch.autograd.gradgradcheck(serving.rmsnorm, leaves, fast_mode=True)


def test_jagged_rows(backend):
    values, weight = randn(5, 2, 4, requires_grad=True), randn(4, requires_grad=True)
    result = serving.rmsnorm(in_form("jagged", values), weight)
    assert result.lengths().tolist() == [2, 0, 3]
    found, expected = (
        (y, *torch.autograd.grad(y.sum(), (values, weight))) for y in (result.values(), oracle(values, weight))
    )
    torch.testing.assert_close(found, expected)

    x, residual = (in_form("jagged", values.detach() / 2) for _ in range(2))
    serving.fused_add_rmsnorm(x, residual, weight.detach())
    torch.testing.assert_close((x.values(), residual.values()), (expected[0], values))


@layers.each_form
def test_the_fused_form_counts_as_an_edit_and_has_no_gradient(form):
    x, residual, weight = in_form(form, randn(5, 4)), in_form(form, randn(5, 4)), torch.nn.Parameter(randn(4))
    with pytest.raises(RuntimeError, match="fused_add_rmsnorm writes in place and has no gradient"):
        serving.fused_add_rmsnorm(x, residual, weight)
    losses = [(operand * weight).sum() for operand in (x, residual)]
    with torch.no_grad():
        serving.fused_add_rmsnorm(x, residual, weight)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        serving.fused_add_rmsnorm(x.clone(), residual.clone(), weight)


def test_errors():
    x, weight = randn(5, 4), randn(4)
    rows, other_rows = in_form("jagged", x), jagged.from_lengths(randn(5, 4), [3, 0, 2])
    norm, fused = serving.rmsnorm, serving.fused_add_rmsnorm
    for function, arguments, message in [
        (norm, (x.long(), weight), "dtype of input must be one of .* not torch.int64"),
        (norm, (x, weight[:3]), r"weight must be torch.float64 \[4\].* but it is torch.float64 \[3\]"),
        (norm, (x, weight.float()), "but it is torch.float32"),
        (norm, (x, weight.to("meta")), "operands are on .* and meta"),
        (norm, (x[0, 0], weight), r"input must be \[..., d\]"),
        (norm, (in_form("jagged", randn(5)), randn(5)), "last axis that is not ragged"),
        (norm, (x, weight, -1), "eps must be finite and at least 0, not -1"),
        (norm, (x, weight, torch.nan), "eps must be finite"),
        (norm, (x, weight, "1"), "eps must be a number, not str"),
        (norm, (x, None), "weight must be a plain tensor"),
        (fused, (x, x[:2], weight), r"residual must match input, which is .*\[5, 4\], but it is .*\[2, 4\]"),
        (fused, (x, x.float(), weight), "residual must match input"),
        (fused, (rows, x, weight), "both be jagged, or both plain"),
        (fused, (rows, other_rows, weight), "row 0 has length 2"),
        (fused, (x, x, weight), "input is written in place, so it must not overlap residual"),
        (fused, (x, x.clone(), x[1]), "must not overlap weight"),
        (fused, (x, randn(4).expand(5, 4), weight), r"residual is written in place.* strides \[0, 1\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{function.__name__}: .*{message}"):
            function(*arguments)


@layers.each_form
def test_compiles(form):
    def layer(x, weight):
        return (serving.rmsnorm(x, weight),)

    def fused(x, residual, weight):
        serving.fused_add_rmsnorm(x, residual, weight)
        return ()

    layers.assert_compiles(layer, lambda: (in_form(form, randn(5, 4)).requires_grad_(), randn(4, requires_grad=True)))
    layers.assert_compiles(fused, lambda: (in_form(form, randn(5, 4)), in_form(form, randn(5, 4)), randn(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 128, 4096, 5120, 16384, 40001])
def test_bfloat16_is_rounded_once_and_deterministic(width):
    x, grad, residual = (random(3000, width, dtype=torch.bfloat16) for _ in range(3))
    leaves = x.requires_grad_(), random(width, dtype=torch.bfloat16).requires_grad_()
    first, second = ((y := serving.rmsnorm(*leaves), *torch.autograd.grad(y, leaves, grad)) for _ in range(2))
    leaves = [exact(leaf) for leaf in leaves]
    expected = (y := oracle(*leaves), *torch.autograd.grad(y, leaves, grad.double()))
    for actual, again, wanted in zip(first, second, expected, strict=True):
        assert torch.equal(actual, again)
        torch.testing.assert_close(actual.double(), wanted, rtol=2**-8, atol=1e-4)

    x, weight = x.detach(), leaves[1].detach()
    total = x.double() + residual.double()
    serving.fused_add_rmsnorm(x, residual, weight.bfloat16())
    torch.testing.assert_close((x.double(), residual.double()), (oracle(total, weight), total), rtol=2**-8, atol=1e-4)


@pytest.mark.gpu
def test_cuda_graph():
    def step(x, residual, weight):
        serving.fused_add_rmsnorm(x, residual, weight)
        return (serving.rmsnorm(residual, weight),)

    layers.assert_replays(step, *([random(7, 64), random(7, 64), random(64)] for _ in range(2)))


@pytest.mark.gpu
def test_past_two_billion_elements():
    x = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    weight, tail = random(4096, dtype=torch.bfloat16), exact(x[-4:])
    result, expected = serving.rmsnorm(x, weight), oracle(tail, weight)
    assert_near(result[-4:], expected)
    grad = torch.autograd.grad(result, x, x.detach())[0]
    assert_near(grad[-4:], torch.autograd.grad(expected, tail, tail.detach())[0])
    total = tail.detach() + grad[-4:]
    serving.fused_add_rmsnorm(x.detach(), grad, weight)
    assert_near(x[-4:], oracle(total, weight))
