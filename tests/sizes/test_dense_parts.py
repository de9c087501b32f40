"""`cache[:, T : T + 1]` acts as the view that it is on a dense batch."""

import pytest
import torch

from jagged._tensor import watch
from jagged.testing import assert_rowwise
from tests.oracle import DEVICE, random_rows


def augmented(cache, T):
    cache[:, T] += 1


def named(cache, T):
    part = cache[:, T]
    part *= 3


EDITS = {
    "add_": lambda cache, T: cache[:, T : T + 1].add_(1),
    "narrow": lambda cache, T: cache.narrow(1, T, 1).sub_(1),
    "zero_": lambda cache, T: cache[:, T - 1].zero_(),
    "through a view": lambda cache, T: cache[:, T : T + 2][:, 1].mul_(2),
    "assignment": lambda cache, T: cache[:, T].__setitem__((..., 0), 7.0),
    "inplace": lambda cache, T: torch.nn.functional.relu(cache[:, T], inplace=True),
    "by the size": lambda cache, T: cache[:, T].div_(T),
    "+=": augmented,
    "*= on a name": named,
    "a copy on a dense batch too": lambda cache, T: cache[:, T, [0, 1]].zero_(),
}


def cache_for(x):
    return x.sum(1, keepdim=True) * torch.arange(1, 41, device=DEVICE)[:, None]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_a_part_reaches_its_base(edit):
    def run(x):
        T = x.size(1)
        edit(cache := cache_for(x), T)
        return cache

    assert_rowwise(run, random_rows([3, 5, 2], 4).requires_grad_())
    assert not watch.leases


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_edits_pass_both_ways_after_the_size_is_gone(mode):
    def run(x):
        T = x.size(1)
        part = (cache := cache_for(x))[:, T : T + 1]
        del T
        part.add_(1)
        cache.mul_(2)
        part.neg_() if part.requires_grad else torch.neg(part, out=part)
        return cache, part * 1

    with mode():
        assert_rowwise(run, random_rows([3, 5, 2], 4))
    assert not watch.leases


@pytest.mark.parametrize(
    "take",
    [
        lambda cache, T: cache[..., :2][:, T],
        lambda cache, T: cache[:, :T][:, 0],
        lambda cache, T: cache[:, :T].values(),
    ],
)
def test_an_edit_that_cannot_be_passed_on_raises(take):
    x = random_rows([3, 5, 2], 4)
    T = x.size(1)
    part = take(cache := cache_for(x), T)
    for target in part, cache:
        with pytest.raises(NotImplementedError, match="would miss"):
            target.add_(1)
    del part
    cache.add_(1)
