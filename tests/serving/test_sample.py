"""`sample`, and the distributions that all samplers follow."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jagged import serving
from tests.oracle import DEVICE, kernels_under, tensor
from tests.serving import sampling_oracle as oracle

LOGITS = [0.3, 2.0, -1.0, 1.2, -math.inf, 1.2, 0.0, 2.5, 0.8, -0.4]


def tempered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution of `sample`, in float64."""
    kept = oracle.top_k(logits, top_k if top_k > 0 else math.inf, -math.inf)
    probs = (torch.tensor(kept, dtype=torch.float64) / temperature).softmax(0).tolist()
    return allowed_part(probs, top_p=top_p, min_p=min_p)


def allowed_part(probs, **filters):
    kept = torch.tensor([p * oracle.is_allowed(probs, p, **filters) for p in probs], dtype=torch.float64)
    return kept / kept.sum()


def assert_follows(tokens, expected):
    """No token outside the support, and a chi-squared test at the level 1e-4."""
    counts, support = tokens.cpu().long().bincount(minlength=len(expected)), expected > 0
    assert counts[~support].sum() == 0
    wanted = expected[support] * len(tokens)
    statistic = ((counts[support] - wanted) ** 2 / wanted).sum()
    assert torch.special.gammaincc(torch.tensor((len(wanted) - 1) / 2).double(), statistic / 2) > 1e-4


@pytest.fixture
def draws(backend):
    """The interpreter takes milliseconds for a row, so its kernels are mainly judged token for token."""
    return 30 if backend == "triton" and DEVICE == "cpu" else 50_000


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 3, "temperature": 2.0}, {"top_k": 6, "top_p": 0.85, "temperature": 1.5}, {"min_p": 0.2}],
    ids=str,
)
def test_the_distribution_of_sample(draws, settings):
    found = serving.sample(tensor([LOGITS]).expand(draws, -1), **settings)
    assert found.dtype == torch.int64
    assert_follows(found, tempered(LOGITS, **settings))


@pytest.mark.parametrize(
    "filters", [{"top_p": 0.7}, {"top_k": 3}, {"min_p": 0.2}, {"top_k": 5, "top_p": 0.95}], ids=str
)
def test_the_distributions_of_the_rejection_samplers(draws, filters):
    probs, uniforms = tensor([LOGITS]).softmax(1), torch.rand(32, draws, device=DEVICE)
    sampler = getattr(serving, f"{'_'.join(filters)}_sampling_from_probs")
    tokens, success = sampler(probs.expand(draws, -1), uniforms, *filters.values(), *["joint"] * (len(filters) - 1))
    assert success.all()
    assert_follows(tokens, allowed_part(probs[0].tolist(), **filters))


def test_the_first_token_of_a_chain_follows_the_target(draws):
    target, draft = tensor(LOGITS).softmax(0), tensor(LOGITS).flip(0).softmax(0)
    ids = serving.sampling_from_probs(draft.expand(draws, -1), torch.rand(draws, device=DEVICE))
    assert_follows(ids, draft.cpu().double())
    uniforms = torch.rand(draws, 2, device=DEVICE)
    chain = draft.expand(draws, 1, -1), ids[:, None], uniforms, target.expand(draws, 2, -1)
    assert_follows(serving.chain_speculative_sampling(*chain)[:, 0], target.cpu().double())


def test_the_check_of_a_distribution_can_fail():
    with pytest.raises(AssertionError):
        assert_follows(serving.sample(tensor([LOGITS]).expand(2000, -1), temperature=1.5), tempered(LOGITS))


@given(oracle.batches(oracle.logits), oracle.tunings, st.data())
def test_any_logits_and_any_tensor_of_settings_give_a_token_in_the_top_k(backend, batch, tuning, data):
    rows, logits = batch
    if logits.shape[1] == 0:
        logits = oracle.as_tensor(rows, "jagged")
    ranges = oracle.SETTINGS | {"temperature": (st.sampled_from([0, 1e-42, 0.5, 1e38]), (-1, math.nan, math.inf))}
    drawn = {name: data.draw(oracle.settings(len(rows), *ranges[name])) for name in ranges}
    with kernels_under(tuning):
        found = serving.sample(logits, **{name: argument for name, (_, argument) in drawn.items()})
    for row, token, k, temperature in zip(
        rows, found.tolist(), drawn["top_k"][0], drawn["temperature"][0], strict=True
    ):
        kept = oracle.top_k(row, k if k > 0 else math.inf, -math.inf)
        if not (oracle.above(kept, -math.inf) and temperature > 0):
            assert token == (kept.index(max(kept)) if row else -1)
        else:
            assert kept[token] > -math.inf


@pytest.mark.parametrize("form", ["dense", "jagged"])
@pytest.mark.parametrize("names", ["temperature", "temperature top_k top_p min_p", "top_p"])
def test_sample_token_for_token(backend, form, names):
    """Rows of many groups; among them flat ones that take many rounds, and ones with fewer than k finite logits."""
    settings = {
        "temperature": [0.3, 0.7, 1, 2, 5, 1e4, 1.5, 3],
        "top_k": [0, 9, 50, -1, 20, 0, 30, 200],
        "top_p": [0.9, 0.6, 1, 0.8, 0.97, 0.001, 0.7, 1e-4],
        "min_p": [0, 0.1, 0.02, 0, 0.5, 0, 0, 0],
    }
    settings = {name: settings[name] for name in names.split()}
    logits = 2 * torch.randn(8, 100) * torch.tensor([1] * 5 + [0.01, 1, 0.01])[:, None]
    logits[6, 8:] = -math.inf
    rows = [row[: 100 - 7 * index * (form == "jagged")] for index, row in enumerate(logits.tolist())]
    ours, theirs = (torch.Generator(DEVICE).manual_seed(5) for _ in range(2))
    with kernels_under(oracle.TINY_GROUPS):
        arguments = {name: tensor(values) for name, values in settings.items()}
        found = serving.sample(oracle.as_tensor(rows, form), **arguments, generator=ours)

    uniforms = torch.rand(1 if names == "temperature" else 64, 8, generator=theirs, device=DEVICE).t().tolist()
    for index, row in enumerate(rows):
        own = {name: values[index] for name, values in settings.items()}
        probs = tempered(row, own.pop("temperature", 1), own.pop("top_k", 0)).tolist()
        assert oracle.reject(probs, uniforms[index], **own) == (found[index], True)


def test_sample_has_rounds_enough_for_the_top_of_a_flat_row():
    logits = torch.linspace(0, 0.01, 1000, device=DEVICE).expand(200, -1)
    assert serving.sample(logits, top_p=1e-6).tolist() == [999] * 200


def test_a_uniform_of_zero_does_not_reach_a_banned_token(backend, monkeypatch):
    monkeypatch.setattr(torch, "rand", torch.zeros)
    assert serving.sample(tensor([[-80.0, 0.0]])).tolist() == [1]


def test_the_least_temperature_still_draws_among_ties(backend):
    assert set(serving.sample(tensor([[1.0, 3, 2, 3]] * 12), temperature=1e-40).tolist()) == {1, 3}


def test_each_row_has_its_own_settings(backend):
    settings = {
        "temperature": [0, 100, 100, 100, 100, 100],
        "top_k": [0, 1, 0, -1, 0, 0],
        "top_p": [1, 1, 0.01, 1, 0, 1],
        "min_p": [0, 0, 0, 1, 0, 2],
    }
    found = serving.sample(tensor([LOGITS] * 6), **{name: tensor(values) for name, values in settings.items()})
    assert found.tolist() == [7] * 6


def test_infinite_logits_share_all_the_mass(backend):
    assert set(serving.sample(tensor([[3e38, math.inf, 0, math.inf]] * 20)).tolist()) == {1, 3}


def test_a_generator_decides_the_tokens_and_spares_the_global_state(backend):
    logits, state = torch.zeros(4, 1000, device=DEVICE), torch.get_rng_state()
    first, again, other = (
        serving.sample(logits, top_p=0.9, generator=torch.Generator(DEVICE).manual_seed(seed)) for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_request_with_its_own_generator_draws_the_same_in_any_batch(backend):
    logits = torch.randn(3, 40, device=DEVICE)

    def tokens(rows, steps):
        """Of the request with the logits of row 0."""
        generators = [torch.Generator(DEVICE).manual_seed(7) if row == 0 else None for row in rows]
        return [
            serving.sample(logits[rows], generator=generators, **settings)[rows.index(0)].item() for settings in steps
        ]

    plain, nucleus = {}, {"top_p": 0.6}
    alone = tokens([0], [plain, {"temperature": 0}, nucleus, plain])
    others = {"top_k": tensor([2, 0, 5]), "min_p": tensor([0.1, 0.0, 0.0])}
    steps = [others, {"temperature": tensor([1.0, 0.0, 1.0])}, others | {"top_p": tensor([1.0, 0.6, 0.2])}, plain]
    assert tokens([2, 0, 1], steps) == alone and len(set(alone)) > 2
    with pytest.raises(ValueError, match="3 rows, but 1 generators"):
        serving.sample(logits, generator=[None])
