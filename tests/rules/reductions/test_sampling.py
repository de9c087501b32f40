"""`multinomial` and `Categorical` draw from each row's own distribution."""

import math

import pytest
import torch
from torch.distributions import Categorical

import jagged
from tests.oracle import DEVICE, random_rows, tensor
from tests.rules.rowwise import assert_row_by_row, operator_count

WEIGHTS = [[1.0, 0.0, 3.0], [0.0, 2.0, 2.0, 4.0, 0.0], [1e-30, 1e-30]]
COPIES = 4000


def assert_frequencies(draws, weights):
    """Within five standard deviations, and exactly for a weight of 0."""
    chances = tensor(weights) / sum(weights)
    found = draws.bincount(minlength=len(weights)) / len(draws)
    assert ((found - chances).abs() <= 5 * (chances * (1 - chances) / len(draws)).sqrt()).all()


@pytest.fixture(autouse=True)
def _on_the_twins_without_a_gpu():
    with jagged.backend("torch" if DEVICE == "cpu" else None):
        yield


def test_with_replacement():
    draws = jagged.from_rows(WEIGHTS, device=DEVICE).multinomial(COPIES, replacement=True)
    for own, weights in zip(draws, WEIGHTS, strict=True):
        assert_frequencies(own, weights)


@pytest.mark.parametrize("count", [1, 2])
def test_without_replacement(count):
    draws = torch.multinomial(jagged.from_rows(WEIGHTS * COPIES, device=DEVICE), count).view(COPIES, 3, count)
    for own, weights in zip(draws.unbind(1), WEIGHTS, strict=True):
        assert_frequencies(own[:, 0], weights)
    if count == 2:
        assert_frequencies(draws[draws[:, 1, 0] == 1, 1, 1], [0, 0, 2.0, 4.0, 0])


@pytest.mark.parametrize("replacement", [False, True])
def test_a_generator_repeats_its_draws(replacement):
    x = random_rows([30, 50]).exp()
    draws = [x.multinomial(9, replacement, generator=torch.Generator(DEVICE).manual_seed(seed)) for seed in (1, 1, 2)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()


@pytest.mark.parametrize("row", [[0.0, 0.0], [2.0, -1.0], [1.0, math.nan], [math.inf, 1.0], [1.0], []])
def test_an_error_names_the_row(row):
    with pytest.raises((ValueError, IndexError), match=r"multinomial: .* row 1\b"):
        jagged.from_rows([[1.0, 2.0], row], device=DEVICE).multinomial(2)


def test_categorical_over_the_positions_of_each_row():
    logits, picks = random_rows([3, 1, 5], requires_grad=True), tensor([2, 0, 4])
    assert_row_by_row(lambda x, i: (Categorical(logits=x).log_prob(i), Categorical(x.exp()).entropy()), logits, picks)
    draws = Categorical(jagged.from_rows(WEIGHTS, device=DEVICE)).sample((COPIES,))
    for own, weights in zip(draws.T, WEIGHTS, strict=True):
        assert_frequencies(own, weights)


@pytest.mark.parametrize("features", [(4,), (2, 4)])
@pytest.mark.parametrize("lengths", [[3, 0, 2], [3, 3, 3]])
def test_categorical_for_each_value(lengths, features):
    logits = random_rows(lengths, *features) * 1e9
    assert torch.equal(Categorical(logits=logits).sample(), logits.argmax(-1))
    assert all(torch.equal(draw, logits.argmax(-1)) for draw in Categorical(logits=logits).sample((3,)).unbind())


@pytest.mark.parametrize("replacement", [False, True])
def test_the_work_ignores_the_distinct_lengths(replacement):
    batches = (random_rows(lengths).exp() for lengths in ([9] * 8, range(2, 10)))
    few, many = (operator_count(lambda x=x: x.multinomial(2, replacement)) for x in batches)
    assert few == many
