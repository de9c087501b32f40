"""`jagged.TokenBudgetSampler`."""

import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from jagged import TokenBudgetSampler
from jagged._data import sampler as _sampler


@st.composite
def problems(draw):
    budget = draw(st.integers(1, 20))
    lengths = draw(st.lists(st.integers(0, draw(st.integers(0, budget))) | st.just(budget), max_size=40))
    return lengths, budget, draw(st.none() | st.integers(1, 6)), draw(st.integers(1, 5))


def greedy(order, lengths, budget, max_rows):
    batches = []
    for index in order:
        if not batches or len(batches[-1]) == max_rows or sum(lengths[i] for i in (*batches[-1], index)) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def all_batches(lengths, budget, ranks, epoch=0, **options):
    """Step after step, and within a step by rank."""
    samplers = [TokenBudgetSampler(lengths, budget, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    steps = len(samplers[0])
    for sampler in samplers:
        sampler.set_epoch(epoch)
    batches = [batch for step in zip(*samplers, strict=True) for batch in step]
    assert len(batches) == steps * ranks == len(samplers[-1]) * ranks
    return batches


def assert_within(batches, lengths, budget, max_rows):
    assert all(0 < len(batch) <= (max_rows or len(lengths)) for batch in batches)
    assert all(sum(lengths[index] for index in batch) <= budget for batch in batches)


def log_normal(count):
    return torch.empty(count).log_normal_(6.194, 0.95).long().clamp(1, 4096)  # the median is 490


@settings(max_examples=200)
@given(problems())
@example(([], 1, None, 2))
@example(([0] * 7, 1, None, 3))
@example(([1, 1, 1, 1, 4, 4, 4, 4], 4, None, 2))  # the last step must borrow from the first
@example(([4, 4, 4], 4, None, 2))
def test_without_shuffling_ranks_share_the_samples_in_order(problem):
    lengths, budget, max_rows, ranks = problem
    order = list(range(len(lengths)))
    needed = -(-len(greedy(order, lengths, budget, max_rows)) // ranks) * ranks
    if needed > len(lengths):
        with pytest.raises(ValueError, match=f"need {needed} batches.*drop_last=True"):
            all_batches(lengths, budget, ranks, max_rows=max_rows, shuffle=False)
    else:
        batches = all_batches(lengths, budget, ranks, max_rows=max_rows, shuffle=False)
        assert len(batches) == needed and list(itertools.chain(*batches)) == order
        assert_within(batches, lengths, budget, max_rows)

    full = greedy(order, lengths, budget, max_rows)
    if full and len(full[-1]) != max_rows and sum(lengths[index] for index in full[-1]) != budget:
        full.pop()
    batches = all_batches(lengths, budget, ranks, max_rows=max_rows, shuffle=False, drop_last=True)
    assert batches == full[: len(full) // ranks * ranks]


@settings(max_examples=200)
@given(problems(), st.integers(0, 3), st.booleans())
@example(([], 1, None, 2), 1, False)
@example(([0] * 7, 1, None, 3), 1, False)
def test_every_shuffled_epoch_has_the_same_steps_and_each_sample_once(problem, epoch, drop_last):
    lengths, budget, max_rows, ranks = problem
    alone = len(TokenBudgetSampler(lengths, budget, max_rows=max_rows))
    drop_last = drop_last or -(-alone // ranks) * ranks > len(lengths)  # as the error advises
    batches = all_batches(lengths, budget, ranks, epoch, max_rows=max_rows, drop_last=drop_last)
    seen = sorted(itertools.chain(*batches))
    assert_within(batches, lengths, budget, max_rows)
    if drop_last:
        assert len(set(seen)) == len(seen) and sum(lengths) - sum(lengths[index] for index in seen) <= ranks * budget
    else:
        assert seen == list(range(len(lengths)))


@pytest.mark.parametrize("attempts", [1, 0], ids=["packed afresh", "reshuffled"])
def test_batches_are_full_and_random(attempts, monkeypatch):
    monkeypatch.setattr(_sampler, "_ATTEMPTS", 16 * attempts)
    lengths = log_normal(20_000)
    epochs = [all_batches(lengths, 4096, 2, epoch) for epoch in range(3)]
    for batches in epochs:
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        totals = torch.tensor([lengths[batch].sum() for batch in batches])
        assert totals.max() <= 4096 and totals.double().mean() > 0.995 * 4096
        is_short = (lengths[list(itertools.chain(*batches))] < 200).double()
        assert is_short[-1500:].mean() > 0.8 * is_short.mean()  # short samples do not run out toward the end
    pairs = [{pair for batch in batches for pair in itertools.combinations(sorted(batch), 2)} for batches in epochs]
    assert all(len(one & other) < 0.03 * len(one) for one, other in itertools.combinations(pairs, 2))


def test_each_pass_is_the_next_epoch_until_one_is_set():
    lengths = log_normal(100)
    sampler, expected = TokenBudgetSampler(lengths, 4096), [all_batches(lengths, 4096, 1, epoch) for epoch in range(4)]
    assert len({str(batches) for batches in expected}) == 4
    len(sampler), iter(sampler)  # neither begins a pass
    assert list(sampler) == expected[0]
    assert next(iter(sampler)) == expected[1][0]  # a pass that is cut short counts
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == expected[2]
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == expected[1]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_data_loader_advances_one_epoch_for_each_pass(options):
    lengths = log_normal(30)
    loader = DataLoader(range(30), batch_sampler=TokenBudgetSampler(lengths, 4096), collate_fn=list, **options)
    assert [list(loader) for _ in range(2)] == [all_batches(lengths, 4096, 1, epoch) for epoch in range(2)]


def test_a_resumed_trainer_reaches_the_epoch_through_the_loader():
    """In the order of Lightning's calls."""
    lengths = log_normal(30)
    loader = DataLoader(range(30), batch_sampler=TokenBudgetSampler(lengths, 4096), collate_fn=list)
    batches = iter(loader)
    loader.batch_sampler.sampler.set_epoch(5)
    assert list(batches) == all_batches(lengths, 4096, 1, 5)


@given(st.integers(2, 8), st.integers(0, 2**16))
def test_the_ranks_of_every_step_have_similar_totals(ranks, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 21, (500 + seed % 500,), generator=generator)
    totals = torch.tensor([lengths[batch].sum() for batch in all_batches(lengths, 300, ranks)]).view(-1, ranks)
    spreads = totals.amax(1) - totals.amin(1)
    assert (totals[:-2] > 300 - 20).all() and spreads[-1] <= 2 * 20


def test_the_order_depends_on_seed_and_epoch_alone():
    def epoch(seed, number):
        sampler = TokenBudgetSampler(range(50), 100, seed=seed)
        len(sampler)
        sampler.set_epoch(number)
        assert list(sampler) == list(sampler) == list(pickle.loads(pickle.dumps(sampler)))
        return str(list(sampler))

    state, first = torch.get_rng_state(), epoch(0, 0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    with torch.device("meta"):
        assert epoch(0, 0) == first
    assert len({epoch(seed, number) for seed in (-1, 0, 1) for number in range(3)}) == 9


def test_the_order_is_the_same_in_every_process():
    assert list(TokenBudgetSampler([3, 4, 2, 0, 8, 1], 8, seed=7)) == [[5, 1, 0], [4, 3], [2]]


def test_a_pass_is_not_disturbed_by_set_epoch_or_by_an_edit_of_the_lengths():
    lengths = torch.arange(50)
    sampler, expected = TokenBudgetSampler(lengths, 100), list(TokenBudgetSampler(lengths, 100))
    lengths.zero_()
    batches = iter(sampler)
    first = next(batches)
    sampler.set_epoch(1)
    assert list(sampler) != expected and [first, *batches] == expected


@pytest.mark.parametrize("form", [tuple, np.array, lambda lengths: np.array(lengths, np.uint8), torch.IntTensor])
def test_forms_of_lengths(form):
    assert list(TokenBudgetSampler(form([200, 200, 100]), 300, shuffle=False)) == [[0], [1, 2]]


def test_the_rank_comes_from_torch_distributed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(RuntimeError, match=r"WORLD_SIZE is 3.*init_process_group"):
        TokenBudgetSampler([1] * 6, 1)
    for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 3}.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    assert list(TokenBudgetSampler([1] * 6, 1, shuffle=False)) == [[1], [4]]
    assert len(TokenBudgetSampler([1] * 6, 1, rank=0, world_size=1)) == 6


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([1, 9, 12], {}, ValueError, r"max_tokens, 8, but sample 1 has length 9 \(2 in all"),
        ([1, -1], {}, ValueError, "sample 1 has length -1"),
        ([1.5], {}, ValueError, "lengths must be integers"),
        ([[1]], {}, ValueError, "lengths must be 1-D"),
        ([0], {"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ([1], {"max_tokens": 8.0}, TypeError, "max_tokens must be an integer"),
        ([1], {"max_rows": 0}, ValueError, "max_rows must be at least 1"),
        ([1], {"rank": 0}, ValueError, "both rank and world_size"),
        ([1], {"rank": 2, "world_size": 2}, ValueError, r"rank must lie in \[0, 2\)"),
    ],
)
def test_errors(lengths, options, error, message):
    with pytest.raises(error, match=message):
        TokenBudgetSampler(lengths, **{"max_tokens": 8} | options)


def test_lengths_from_an_arrow_column():
    pa, compute = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.compute")
    lengths = compute.list_value_length(pa.chunked_array([[[1, 2], []], [[3], [4, 5, 6]]]))
    assert list(TokenBudgetSampler(lengths, 3, shuffle=False)) == [[0, 1, 2], [3]]
