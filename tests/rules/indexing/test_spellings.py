"""Torch's own checks and less common spellings, on operators along the ragged axis."""

import pytest
import torch

import jagged
from tests.oracle import DEVICE, random_rows
from tests.rules.cases import each
from tests.rules.cases._check import check


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    "case",
    each(
        """
        torch.distributions.Categorical(logits=x).log_prob(ids)
        torch.distributions.Categorical(logits=x[..., 0]).log_prob(cut // 2)
        F.softmax(x[..., 0]), F.log_softmax(x.unflatten(2, (2, 3)))
        torch.max(x.detach(), 1, out=(v.new_empty(0), picks.new_empty(0)))
        torch.sort(x.detach(), 1, out=(torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)))
        F.cosine_embedding_loss(ids, ids + 1, cut * 0 + 1, reduction='none').round(decimals=3)
        """,
        min_len=1,
    ),
    ids=str,
)
def test_row_by_row(case):
    check(case, [3, 1, 5])


def test_the_mode_is_the_least_of_the_most_frequent_at_its_last_position():
    found = jagged.from_rows([[3, 2, 3, 2, 1], [7], [5, 4]], device=DEVICE).mode(1)
    assert (found.values.tolist(), found.indices.tolist()) == ([2, 7, 4], [3, 0, 1])


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_detection_finds_only_real_nans():
    x = random_rows([3, 0, 2], 2, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        x.softmax(1).sum(1).sum().backward()
        with pytest.raises(RuntimeError, match="returned nan"):
            (x.abs().neg().sqrt()).sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[:, :1].clone().sub_(x), ValueError, r"does not broadcast.*x\[:, 0, None\]"),
        (lambda x: x[:, 2:3].squeeze(1), IndexError, "squeeze.*row 1"),
        (lambda x: x[:, 2:].mode(1), IndexError, "mode.*row 1"),
        (lambda x: x.view(2, 6, 3), NotImplementedError, "mixes"),
    ],
)
def test_what_a_row_lacks_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jagged.from_lengths(torch.zeros(5, 6), [3, 2]))
