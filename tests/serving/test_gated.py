"""`silu_and_mul` and `gelu_tanh_and_mul`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from jagged import serving
from tests.oracle import DEVICE, assert_near, exact, kernels_under, randn, tensor
from tests.serving import layers
from tests.serving.layers import in_form, random

ACTIVATIONS = {serving.silu_and_mul: F.silu, serving.gelu_tanh_and_mul: functools.partial(F.gelu, approximate="tanh")}
each_function = pytest.mark.parametrize("function", ACTIVATIONS)


def oracle(function, x):
    a, b = x.double().chunk(2, -1)
    return ACTIVATIONS[function](a) * b


def test_worked_examples(backend):
    for function, expected in zip(ACTIVATIONS, ([2.1932, -0.1192], [2.5236, -0.0227]), strict=True):
        torch.testing.assert_close(function(tensor([1, -2, 3, 0.5])), tensor(expected), rtol=0, atol=1e-4)


@layers.each_dtype
@layers.a_third
@given(
    st.sampled_from(list(ACTIVATIONS)),
    layers.leading_axes,
    st.sampled_from([1, 3, 8, 20]),
    layers.layouts,
    layers.layouts,
    layers.tunings,
)
@example(serving.gelu_tanh_and_mul, [3, 2], 24, "sliced", "sliced", {"tile_packets": 8})
def test_values_and_gradients(backend, dtype, function, leading, width, layout, out_layout, settings):
    x = random(*leading, 2 * width, dtype=dtype, layout=layout).requires_grad_()
    out, grad = (random(*leading, width, dtype=dtype, layout=out_layout) for _ in range(2))
    with kernels_under(settings):
        result = function(x)
        (x_grad,) = torch.autograd.grad(result, x, grad)
        assert function(x.detach(), out) is out
    expected = oracle(function, x := exact(x))
    assert result.dtype is dtype and result.is_contiguous()
    assert_near(result, expected)
    assert_near(out, expected)
    assert_near(x_grad, torch.autograd.grad(expected, x, grad.double())[0], size=4)


@each_function
def test_extremes(backend, function):
    x = tensor([-1e30, -200, 1e30, -torch.inf, torch.nan, 1, 1, 1, 1, 1], requires_grad=True)
    result = function(x)
    torch.testing.assert_close(result, tensor([0, 0, 1e30, torch.nan, torch.nan]), equal_nan=True)
    assert torch.autograd.grad(result.sum(), x)[0][:3].tolist() == [0, 0, 1]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (3, 0)])
def test_nothing_to_do(backend, shape):
    x = randn(*shape, requires_grad=True)
    result = serving.silu_and_mul(x)
    assert result.shape == (*shape[:-1], shape[-1] // 2)
    assert torch.autograd.grad(result.sum(), x)[0].shape == shape


@each_function
def test_second_derivatives(backend, function):
    assert torch.autograd.gradgradcheck(function, randn(2, 4, requires_grad=True), fast_mode=True)


@each_function
def test_jagged_rows(backend, function):
    values, out = randn(5, 6, requires_grad=True), in_form("jagged", randn(5, 3))
    result = function(in_form("jagged", values))
    assert result.lengths().tolist() == [2, 0, 3]
    found, expected = ((y, *torch.autograd.grad(y.sum(), values)) for y in (result.values(), oracle(function, values)))
    torch.testing.assert_close(found, expected)
    assert function(in_form("jagged", values.detach()), out=out) is out
    assert_near(out.values(), expected[0])


def test_out_counts_as_an_edit_and_has_no_gradient():
    x, out = randn(5, 6, requires_grad=True), randn(5, 3)
    with pytest.raises(RuntimeError, match="silu_and_mul writes in place and has no gradient"):
        serving.silu_and_mul(x, out)
    loss = (out * x[:, :3]).sum()
    serving.silu_and_mul(x.detach(), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_function
def test_errors(function):
    x = randn(5, 4)
    for arguments, message in [
        ((x[:, :3],), "two equal halves, but its size is 3"),
        ((x.int(),), "dtype of input must be one of"),
        ((in_form("jagged", randn(5)),), "last axis that is not ragged"),
        ((x, randn(5, 4)), r"out must be torch.float64 \[5, 2\], but it is torch.float64 \[5, 4\]"),
        ((x, randn(5, 2).float()), "but it is torch.float32"),
        ((x, randn(5, 2).to("meta")), "operands are on"),
        ((x, in_form("jagged", randn(5, 2))), "both be jagged, or both plain"),
        ((x, x[:, 1:3]), "out is written in place, so it must not overlap input"),
    ]:
        with pytest.raises(ValueError, match=f"^{function.__name__}: .*{message}"):
            function(*arguments)


@layers.each_form
def test_compiles(form):
    layers.assert_compiles(lambda x: (serving.silu_and_mul(x),), lambda: [in_form(form, randn(5, 4)).requires_grad_()])
    layers.assert_compiles(
        lambda x, out: (serving.gelu_tanh_and_mul(x, out),), lambda: [in_form(form, randn(5, d)) for d in (4, 2)]
    )


@pytest.mark.gpu
@each_function
@pytest.mark.parametrize("width", [3, 100, 14336])
def test_bfloat16_is_rounded_once(function, width):
    x = (3 * random(500, 2 * width, dtype=torch.bfloat16)).requires_grad_()
    grad, wide = random(500, width, dtype=torch.bfloat16), exact(x)
    result, expected = function(x), oracle(function, wide)
    torch.testing.assert_close(result.double(), expected, rtol=2**-8, atol=1e-5)
    grads = torch.autograd.grad(result, x, grad)[0].double(), torch.autograd.grad(expected, wide, grad.double())[0]
    torch.testing.assert_close(*grads, rtol=2**-8, atol=2e-4)


@pytest.mark.gpu
def test_cuda_graph():
    def step(x, out):
        return serving.silu_and_mul(x), serving.gelu_tanh_and_mul(x, out)

    layers.assert_replays(step, *([random(7, 64), random(7, 32)] for _ in range(2)))


@pytest.mark.gpu
def test_past_two_billion_elements():
    x = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    result, expected = serving.silu_and_mul(x), oracle(serving.silu_and_mul, tail := exact(x[-4:]))
    assert_near(result[-4:], expected)
    (grad,) = torch.autograd.grad(result, x, result.detach())
    assert_near(grad[-4:], torch.autograd.grad(expected, tail, expected.detach())[0])
