"""Renormalising and masking."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jagged import JaggedTensor, serving
from jagged_kernels.reference.serving import truncate
from tests.oracle import DEVICE, kernels_under, tensor
from tests.serving import sampling_oracle as oracle

P = [0.125, 0.5, 0.125, 0.25]


def assert_rows(found, like, expected):
    """The divisor is exact, and so the quotient is rounded only once."""
    assert (type(found), found.shape, found.dtype) == (type(like), like.shape, torch.float32)
    assert found.tolist() == [torch.tensor(row, dtype=torch.float32).tolist() for row in expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_examples(backend, dtype):
    probs, two = tensor([P] * 3, dtype=dtype), [0, 2 / 3, 0, 1 / 3]
    assert_rows(serving.top_k_renorm_prob(probs, tensor([2, 1, 3])), probs, [two, [0, 1, 0, 0], P])
    assert_rows(serving.top_p_renorm_prob(probs, tensor([0.75, 0.5, 0.76])), probs, [two, [0, 1, 0, 0], P])
    logits = tensor([[1, 3, 2, 2, -math.inf]], dtype=dtype)
    assert_rows(serving.top_k_mask_logits(logits, 2), logits, [[-math.inf, 3, 2, 2, -math.inf]])


def test_the_choice_is_exact_whatever_eps_says(backend):
    close = tensor([[1e-9, 3e-9, 2e-9, 1e-44]])
    assert (serving.top_k_renorm_prob(close, 2, eps=0.1) > 0).tolist() == [[False, True, True, False]]
    assert (serving.top_p_renorm_prob(tensor([[1, 1e-30]]), 1) > 0).all()
    assert serving.top_p_renorm_prob(tensor([[0.25, 0.125, 0.25]]), 1e-300).tolist() == [[0.5, 0, 0.5]]
    large = tensor([[1000, 1000.0001, -math.inf, 999]])
    assert serving.top_k_mask_logits(large, 1).isfinite().tolist() == [[False, True, False, False]]


def test_a_row_with_fewer_than_k_positive_entries_is_not_renormalised(backend):
    probs, uniforms = tensor([[0.25, 0, 0.25, 0, 0]] * 2), tensor([[0.375] * 2])
    assert serving.top_k_renorm_prob(probs, tensor([3, 2]))[:, 0].tolist() == [0.25, 0.5]
    assert serving.top_k_top_p_sampling_from_probs(probs, uniforms, tensor([3, 2]), 1)[0].tolist() == [2, 0]


def test_cutoffs_between_adjacent_floats_in_every_group(backend):
    steps = torch.arange(128, device=DEVICE, dtype=torch.int32) % 4
    x = (torch.full((128,), 2.0**-7, device=DEVICE).view(torch.int32) + steps * tensor([[1], [2], [5]])).int()
    with kernels_under(oracle.TINY_GROUPS):
        for count in (32, 33, 64, 97):
            kept = serving.top_k_mask_logits(x.view(torch.float32), count).isfinite()
            assert torch.equal(kept, (steps > 3 - count / 32).expand(3, -1))


def test_unusual_settings_and_infinite_probabilities(backend):
    probs = tensor([P] * 3)
    assert_rows(serving.top_k_renorm_prob(probs, tensor([math.inf, 1.5, math.nan])), probs, [P, [0, 1, 0, 0], [0] * 4])
    found = serving.top_p_renorm_prob(tensor([[math.inf, 0.5]]), torch.tensor(0.5))
    assert found.isnan().tolist() == [[True, False]]


def test_results_have_no_history_and_no_rows_is_fine(backend):
    x = oracle.as_tensor([P, []], "jagged").requires_grad_()
    found = serving.top_k_renorm_prob(x, tensor(1))
    assert isinstance(found, JaggedTensor) and found.offsets() is x.offsets() and not found.requires_grad
    assert serving.top_p_renorm_prob(torch.empty(0, 4, device=DEVICE), 0.5).shape == (0, 4)


@given(oracle.batches(), oracle.tunings, st.data())
def test_top_p(backend, batch, tuning, data):
    rows, probs = batch
    limits, argument = data.draw(oracle.settings(len(rows), *oracle.SETTINGS["top_p"]))
    with kernels_under(tuning):
        found = serving.top_p_renorm_prob(probs, argument)
    assert_rows(found, probs, [[p and p / sum(kept) for p in kept] for kept in map(oracle.top_p, rows, limits)])


@given(oracle.batches(), oracle.tunings, st.data())
def test_top_k(backend, batch, tuning, data):
    rows, probs = batch
    limits, argument = data.draw(oracle.settings(len(rows), *oracle.SETTINGS["top_k"]))
    with kernels_under(tuning):
        found = serving.top_k_renorm_prob(probs, argument)
    kept, divisors = map(oracle.top_k, rows, limits), map(oracle.top_k_divisor, rows, limits)
    assert_rows(found, probs, [[p / divisor for p in row] for row, divisor in zip(kept, divisors, strict=True)])


@given(oracle.batches(oracle.logits), oracle.tunings, st.data())
def test_mask(backend, batch, tuning, data):
    rows, logits = batch
    limits, argument = data.draw(oracle.settings(len(rows), *oracle.SETTINGS["top_k"]))
    with kernels_under(tuning):
        found = serving.top_k_mask_logits(logits, argument)
    assert_rows(found, logits, [oracle.top_k(row, k, -math.inf) for row, k in zip(rows, limits, strict=True)])


@given(oracle.probabilities(40), oracle.logits(40), st.integers(1, 40))
def test_the_references_two_searches_agree(probs, logits, count):
    for row, floor, target in ((probs, 0, count / 64), (logits, -math.inf, count)):
        x, target = truncate.at_least(tensor([row]), floor), tensor([[target]])
        assert torch.equal(x >= truncate._least_by_sorting(x, target), x >= truncate._least_by_bisection(x, target))
