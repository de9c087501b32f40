"""Reductions, softmax and scans on both backends: every dtype, stride and tile, with ties and special values."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged import testing
from tests.oracle import (
    DEVICE,
    FLOATS,
    TINY_TILES,
    assert_near,
    exact,
    gradients,
    kernels_under,
    randn,
    split,
    tensor,
    tunings,
)

REDUCTIONS = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "prod": lambda x: x.prod(1),
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(1),
    "max": lambda x: x.max(1).values,
    "var": lambda x: x.var(1, correction=0),
    "norm": lambda x: x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(1),
}
SCANS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
    "cummax": lambda x: x.cummax(1).values,
    "cummin": lambda x: x.cummin(1).values,
    "logcumsumexp": lambda x: x.logcumsumexp(1),
}
POSITIONS = {
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(1),
    "cummax positions": lambda x: x.cummax(1).indices,
    "cummin positions": lambda x: x.cummin(1).indices,
}
RANKS = {"median": lambda x: x.median(1).values, "nanmedian": lambda x: x.nanmedian(1).values}
DIFFERENTIABLE = REDUCTIONS | SCANS
EVERY = DIFFERENTIABLE | POSITIONS | RANKS

# Each new combination is a compilation on a GPU.
few = settings(max_examples=max(settings.default.max_examples // 3, 1))
UNEVEN = [1, 0, 37, 2, 0, 6, 13]
WHOLE_OR_CUT = pytest.mark.parametrize("tiles", [{}, TINY_TILES], ids=["whole rows", "cut rows"])


def each_row(run, x, values):
    """The dense operator on each row that has values, beside the row's number. The CPU's ties are the documented."""
    return [(i, run(row.cpu()[None])[0].to(DEVICE)) for i, row in enumerate(split(values, x)) if len(row)]


def assert_rows_match(run, x):
    result = run(x)
    for i, expected in each_row(run, x, x.values()):
        torch.testing.assert_close(result[i], expected, equal_nan=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@few
@given(data=st.data(), tiles=tunings)
def test_values_and_gradients(backend, name, data, tiles):
    run = DIFFERENTIABLE[name]
    x = data.draw(testing.jagged_tensors(testing.lengths(max_total=60), device=DEVICE))
    if "prod" in name:  # so that half precision can hold the product
        x = x.sign() * (0.9 + x.abs() / 12)
    leaf = exact(x.values())
    expected = each_row(run, x, leaf)
    weights = [randn(*row.shape).to(x.dtype).double() for _, row in expected]
    with kernels_under(tiles):
        plain, result = run(x), run(x.requires_grad_())
        (found,) = gradients([result[i] for i, _ in expected], weights, [x])

    assert result.dtype is plain.dtype is x.dtype
    for i, row in expected:
        assert_near(result[i], row, size=x.max_len**0.5)
        assert_near(plain[i], row, size=x.max_len**0.5)
    (wanted,) = gradients([row for _, row in expected], weights, [leaf])
    assert_near(found.values(), wanted, size=2 * x.max_len**0.5)


@WHOLE_OR_CUT
@pytest.mark.parametrize("name", EVERY)
def test_ties_infinities_and_nans(backend, name, tiles):
    values = torch.randint(-2, 3, (sum(UNEVEN), 8), device=DEVICE).float()
    for feature, special in enumerate([[math.nan], [math.inf], [-math.inf], [math.inf, -math.inf]]):
        for start, value in enumerate(special):
            values[3 + start :: 7, feature] = value
    values[:, 4], values[:, 5] = -math.inf, math.nan
    with kernels_under(tiles):
        assert_rows_match(EVERY[name], jagged.from_lengths(values, UNEVEN))


@WHOLE_OR_CUT
@pytest.mark.parametrize("name", ["amax", "amin", "max", "prod", "cumprod", "cummax", "cummin", "norm"])
def test_gradients_at_ties_and_zeros(backend, name, tiles):
    leaf = exact(torch.randint(-1, 3, (sum(UNEVEN), 4), device=DEVICE) * tensor([0, 1, 1, 1]))
    x = jagged.from_lengths(leaf, UNEVEN)
    expected = each_row(EVERY[name], x, leaf)
    weights = [randn(*row.shape) for _, row in expected]
    with kernels_under(tiles):
        result = EVERY[name](x)
        found = gradients([result[i] for i, _ in expected], weights, [leaf])
    torch.testing.assert_close(found, gradients([row for _, row in expected], weights, [leaf]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64])
@pytest.mark.parametrize("name", ["sum", "prod", "amax", "amin", "cumsum", "cummin", "cummax positions"])
def test_integers_are_exact(backend, name, dtype):
    values = torch.randint(256, (sum(UNEVEN), 2 * dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    values = values > 200 if dtype is torch.bool else values.view(dtype)
    with kernels_under(TINY_TILES):
        assert_rows_match(EVERY[name], jagged.from_lengths(values, UNEVEN))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.uint8, torch.int64])
def test_every_rank_is_found(backend, dtype):
    values = (randn(9, 2) * (2.0**60 if dtype is torch.int64 else 50)).long().to(dtype)
    x = jagged.from_lengths(values, [3, 6])
    for k in (1, 2, 3):
        assert_rows_match(lambda t, k=k: t.kthvalue(k, 1).values, x)
    with pytest.raises(IndexError, match="row 0 has fewer than 4"):
        x.kthvalue(4, 1)


def test_a_quantile_at_a_whole_rank_is_that_value():
    """Torch 2.14 widens a float32 `q` first, and lands beside the rank; earlier versions agree with this."""
    x = jagged.from_lengths(torch.arange(11.0), [11])
    assert [x.quantile(q, 1, interpolation=way).item() for q, way in ((0.7, "lower"), (0.3, "higher"))] == [7, 3]


@pytest.mark.parametrize("lengths", [[0, 0], [0, 2]])
def test_an_empty_row_gives_the_identity(backend, lengths):
    x = jagged.from_lengths(torch.ones(sum(lengths), device=DEVICE, requires_grad=True), lengths)
    inf, nan = math.inf, math.nan
    identities = {"sum": 0, "mean": nan, "prod": 1, "amax": -inf, "amin": inf, "max": -inf, "var": nan, "norm": 0}
    for name, identity in (identities | {"logsumexp": -inf, "argmax": -1, "argmin": -1, "median": nan}).items():
        assert EVERY[name](x)[0].item() == pytest.approx(identity, nan_ok=True), name
    small = x.detach().to(torch.int8)
    assert (small.amax(1)[0], small.amin(1)[0], small.any(1)[0], small.all(1)[0]) == (-128, 127, False, True)
    assert (x.norm(inf, 1)[0], x.median(1).indices[0]) == (0, -1)


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "median"])
def test_second_derivatives(name):
    values = randn(7, 2)
    values[4, 0] = 0

    def run(values):
        result = EVERY[name](jagged.from_lengths(values, [2, 0, 1, 4]))
        return result.values() if name in SCANS else result[[0, 2, 3]]

    assert torch.autograd.gradgradcheck(run, values.requires_grad_(), nondet_tol=1e-12)


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "var", "norm", "logsumexp", "cumsum", "cumprod", "logcumsumexp"]
)
def test_complex_values(backend, name):
    values = torch.complex(randn(7, 2), randn(7, 2).abs() / 4).exp().log() / 2

    def run(values):
        result = EVERY[name](jagged.from_lengths(values, [2, 1, 4]))
        return result.values() if name in SCANS else result

    assert_rows_match(EVERY[name], jagged.from_lengths(values, [2, 1, 4]))
    assert torch.autograd.gradcheck(run, values.requires_grad_(), fast_mode=True, nondet_tol=1e-12)


def test_a_masked_start_leaves_the_gradient_of_logcumsumexp_finite(backend):
    values = tensor([-math.inf, -math.inf, 0.0, 0.0], requires_grad=True)
    jagged.from_lengths(values, [4]).logcumsumexp(1).values()[2:].sum().backward()
    assert values.grad.tolist() == pytest.approx([0, 0, 1.5, 0.5])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_and_counts_in_float32(dtype):
    length = 70_001  # more than float16 can hold
    x = jagged.from_lengths(torch.ones(length + 1, dtype=dtype, device=DEVICE), [1, length]).requires_grad_()
    assert x.mean(1).tolist() == [1, 1]
    assert x.cumsum(1, dtype=torch.float32).values()[-1] == length
    for pooled in (x.mean(1), x.amax(1), x.logsumexp(1)):
        (grad,) = torch.autograd.grad(pooled, x, torch.full_like(pooled, 1024))
        assert_near(grad[1], torch.full_like(grad[1], 1024 / length), size=0)


def test_a_row_is_not_disturbed_by_a_large_one_before_it(backend):
    x = jagged.from_rows([[1e30, 1e30], [1.0, 2.0], [1e6 + 1, 1e6 + 3]], device=DEVICE)
    assert x.cumsum(1)[1].tolist() == [1, 3]
    assert x.var(1)[1:].tolist() == [0.5, 2]


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("name", EVERY)
def test_autocast_gives_the_dtype_that_it_gives_a_dense_tensor(name, dtype):
    x = jagged.from_lengths(torch.ones(3, 2, dtype=dtype, device=DEVICE), [1, 2])
    with torch.autocast(DEVICE, dtype=dtype):
        assert EVERY[name](x).dtype is EVERY[name](x.to_dense()).dtype
