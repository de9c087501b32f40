"""The samplers that take uniforms, judged token for token."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import serving
from tests.oracle import DEVICE, kernels_under, tensor
from tests.serving import sampling_oracle as oracle

P = [0.125, 0.5, 0.125, 0.25]
ROUNDS = [[0.0625], [0.75], [0.5]]


def rejection_sampler(names):
    return getattr(serving, f"{'_'.join(names)}_sampling_from_probs")


def pairs(result):
    tokens, success = result
    assert (tokens.dtype, success.dtype) == (torch.int32, torch.bool)
    return list(zip(tokens.tolist(), success.tolist(), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_plain_example(backend, dtype):
    found = serving.sampling_from_probs(tensor([P] * 4, dtype=dtype), tensor([0, 0.125, 0.625, 0.75]))
    assert (found.tolist(), found.dtype) == ([0, 1, 2, 3], torch.int32)


@pytest.mark.parametrize(
    "settings, order, token",
    [
        ({"top_p": 0.76}, (), 0),
        ({"top_p": 0.75}, (), 3),
        ({"top_p": 0.5}, (), 1),
        ({"min_p": 0.25}, (), 0),
        ({"min_p": 0.5}, (), 3),
        ({"top_k": 3}, (), 0),
        ({"top_k": 2}, (), 3),
        ({"top_k": 1}, (), 1),
        ({"top_k": 2, "top_p": 0.625}, ("joint",), 3),
        ({"top_k": 2, "top_p": 0.625}, ("top_k_first",), 1),
        ({"top_k": 2, "top_p": 0.625}, (), 1),
    ],
)
def test_rejection_examples(backend, settings, order, token):
    arguments = tensor(ROUNDS), *settings.values(), *order
    assert pairs(rejection_sampler(settings)(tensor([P]), *arguments)) == [(token, True)]
    if len(settings) == 2:
        from_logits = serving.top_k_top_p_sampling_from_logits(tensor([P]).log() + 7, *arguments, eps=1e-3)
        assert pairs(from_logits) == [(token, True)]


def test_rounds_used_up_leave_the_last_candidate(backend):
    assert pairs(serving.top_k_sampling_from_probs(tensor([P]), tensor(ROUNDS[:2]), 1)) == [(3, False)]


def test_rows_that_fall_short_or_have_nothing_to_draw(backend):
    probs = tensor([[0.25, 0.25, 0, -1], [0] * 4, [math.nan] * 4, [-math.inf] * 4, [math.nan, 0, 1, 0]])
    uniforms = torch.full((2, 5), 0.75, device=DEVICE)
    assert serving.sampling_from_probs(probs, uniforms[0]).tolist() == [1, 0, 0, 0, 2]
    expected = [(1, True), (0, False), (0, False), (0, False), (2, True)]
    assert pairs(serving.top_p_sampling_from_probs(probs, uniforms, 0.5)) == expected
    logits = tensor([[math.nan] * 2, [-math.inf] * 2, [-math.inf, 0], [0, 0], [0, 0]])
    found = serving.top_k_top_p_sampling_from_logits(logits, uniforms, tensor([1, 1, 1, 0, 1]), 0.5)
    assert pairs(found) == [(0, False), (0, False), (1, True), (1, False), (1, True)]


def test_a_top_p_of_one_keeps_a_tail_that_rounding_would_lose(backend):
    assert pairs(serving.top_p_sampling_from_probs(tensor([[1e-30, 1]]), tensor([[0.0]]), 1)) == [(0, True)]


def test_no_rows(backend):
    probs, uniforms = torch.empty(0, 5, device=DEVICE), torch.empty(3, 0, device=DEVICE)
    assert serving.sampling_from_probs(probs, uniforms[0]).shape == (0,)
    assert pairs(serving.top_k_top_p_sampling_from_probs(probs, uniforms, 2, 0.5)) == []


@given(oracle.batches(), oracle.tunings, st.data())
def test_plain_draws(backend, batch, tuning, data):
    rows, probs = batch
    uniforms = [data.draw(st.integers(0, 4095)) / 4096 for _ in rows]
    with kernels_under(tuning):
        found = serving.sampling_from_probs(probs, tensor(uniforms))
    assert found.tolist() == [oracle.draw(*each) or 0 for each in zip(rows, uniforms, strict=True)]


@pytest.mark.parametrize("names", [["top_k"], ["top_p"], ["min_p"], ["top_k", "top_p"]], ids="+".join)
@given(oracle.batches(), oracle.tunings, st.data())
def test_rejection(backend, names, batch, tuning, data):
    rows, probs = batch
    rounds = data.draw(st.sampled_from([6, 1, 2]))
    uniforms = [[data.draw(oracle.sixteenths) for _ in range(rounds)] for _ in rows]
    values, arguments = zip(*(data.draw(oracle.settings(len(rows), *oracle.SETTINGS[n])) for n in names), strict=True)
    order = [data.draw(st.sampled_from(["top_k_first", "joint"]))] if len(names) == 2 else []
    with kernels_under(tuning):
        found = pairs(rejection_sampler(names)(probs, tensor(uniforms).t(), *arguments, *order))

    for row, own_uniforms, result, *own in zip(rows, uniforms, found, *values, strict=True):
        filters, mass = dict(zip(names, own, strict=True)), 1
        if order == ["top_k_first"] and own[0] > 0:
            # Scaling the uniforms and the limit, and not the row, keeps every sum exact.
            row, mass = oracle.top_k(row, own[0]), oracle.top_k_divisor(row, own[0])
            filters = {"top_p": own[1] if own[1] >= 1 else own[1] * mass}
        assert result == oracle.reject(row, own_uniforms, mass, **filters)


def test_bad_offsets_reach_nothing_outside(backend):
    values, uniforms = torch.rand(70, device=DEVICE), torch.rand(3, 4, device=DEVICE)
    x = jagged.JaggedTensor(values, tensor([-9, 60, 3, 900, 65]), 64, check=False)
    with kernels_under(oracle.TINY_GROUPS):
        assert serving.top_k_top_p_sampling_from_probs(x, uniforms, 9, 0.5)[0].shape == (4,)
        assert serving.top_p_renorm_prob(x, 0.9).values().shape == (70,)


@pytest.mark.parametrize(
    "call, error, message",
    [
        ("sampling_from_probs(p[0], u[0])", ValueError, r"probs must be \[B, V\], or jagged \[B, j\].* is \[4\]"),
        ("sampling_from_probs(p.long(), u[0])", ValueError, "dtype of probs .* not torch.int64"),
        ("sampling_from_probs(p.tolist(), u[0])", TypeError, "probs must be a plain tensor, not list"),
        ("sampling_from_probs(x.t(), u[0])", ValueError, r"jagged probs must be \[B, j"),
        ("sampling_from_probs(p, u)", ValueError, r"uniform_samples must be \[B\] for B = 2 rows.* \[3, 2\]"),
        ("sampling_from_probs(p, u[0].to('meta'))", ValueError, "operands are on .* and meta"),
        ("sampling_from_probs(p[:, :1].expand(2, 2**26 + 1), u[0])", ValueError, "may have 67,108,864 entries"),
        ("top_p_sampling_from_probs(p, u.t(), 0.5)", ValueError, r"uniform_samples must be \[R, B\]"),
        ("top_p_sampling_from_probs(p, u[:0], 0.5)", ValueError, "with a round or more"),
        ("top_p_sampling_from_probs(p, u, 0)", ValueError, "top_p must be above 0, but it is 0"),
        ("top_p_sampling_from_probs(p, u, float('nan'))", ValueError, "top_p must be above 0, but it is nan"),
        ("top_p_sampling_from_probs(p, u, None)", TypeError, "top_p must be a number or a tensor, not NoneType"),
        ("top_p_sampling_from_probs(p, u, u[:, 0])", ValueError, r"top_p must be a number or \[2\].* is \[3\]"),
        ("top_k_sampling_from_probs(p, u, 0)", ValueError, "top_k must be at least 1, but it is 0"),
        ("top_k_sampling_from_probs(p, u, 0.9)", TypeError, "top_k must be an integer or a tensor, not float"),
        ("min_p_sampling_from_probs(p, u, 1.5)", ValueError, "min_p must be from 0 to 1, but it is 1.5"),
        ("top_k_top_p_sampling_from_probs(p, u, 1, 1, 'both')", ValueError, "'top_k_first' or 'joint', not 'both'"),
        ("top_k_top_p_sampling_from_probs(p, u, 1, 1, esp=1)", TypeError, "unexpected keyword argument 'esp'"),
        ("top_k_mask_logits(p, 0)", ValueError, "top_k_mask_logits: top_k must be at least 1"),
        ("top_p_renorm_prob(p, -1)", ValueError, "top_p_renorm_prob: top_p must be above 0"),
        ("sample(p, temperature=-1)", ValueError, "temperature must be finite and at least 0, but it is -1"),
        ("sample(p, temperature=0, top_k=0)", ValueError, "top_k must be at least 1"),
        ("sample(p[:, :0])", ValueError, "no token to draw"),
    ],
)
def test_errors(call, error, message):
    names = {"p": tensor([P, P]), "u": torch.rand(3, 2, device=DEVICE), "x": oracle.as_tensor([P, P], "jagged")}
    with pytest.raises(error, match=message):
        eval(call, vars(serving) | names)
