"""Tensors that differ from row to row, and are computed for all rows at once."""

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged._sizes import each_row, stacked
from jagged.testing import assert_rowwise
from tests.oracle import DEVICE

TABLE = torch.arange(60.0, device=DEVICE).view(20, 3).sin()


def batch(lengths):
    values = torch.randn(sum(lengths), 3, device=DEVICE, requires_grad=True)
    return jagged.from_lengths(values, lengths, max_len=max(lengths) + 1)


def after(x, count=2):
    seen = x.size(1)
    return torch.arange(count, device=DEVICE) + seen


def learned_positions(x):
    return x[:, 0, None] * F.embedding(after(x), TABLE)[None] + TABLE[after(x) - 1]


def rotations(x):
    angles = (TABLE[:3, :1] @ after(x)[None].float()).transpose(0, 1)
    return x.sum(1)[:, None, None] * torch.stack([angles.cos(), angles.sin()])[None]


def window(x):
    keys = torch.arange(x.size(1), device=DEVICE) + (x.size(1) // 2)
    mask = (keys[None] <= after(x)[:, None]) & (keys[None] > after(x)[:, None] - 5) | (keys[None] == x.size(1) // 2)
    return F.scaled_dot_product_attention(x[:, 0, None].expand(-1, 2, -1), x, x, mask[None])


def scalars(x):
    return x * (torch.tensor(2.0, dtype=torch.float64, device=DEVICE) / x.size(1))


def edited(x):
    positions = after(x)
    positions += 1
    positions[0] = 0
    return positions.expand(x.size(0), 2)


def along_the_row(x):
    return x * (torch.arange(x.size(1), device=DEVICE) + x.size(1)).flip(0).cumsum(0)[:, None]


AT_ONCE = [learned_positions, rotations, window, scalars]
LENGTHS = [[4, 1, 7], [3, 3], [2, 1]]


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("program", [*AT_ONCE, edited, along_the_row])
def test_it_is_each_row_alone(program, lengths):
    assert_rowwise(program, batch(lengths))


@pytest.mark.parametrize("program", AT_ONCE)
def test_nothing_runs_for_each_length(monkeypatch, program):
    for slow in "for_each_length", "beside_rows":
        monkeypatch.setattr(each_row, slow, None)
    assert len(program(batch([4, 1, 7]))) == 3


@pytest.mark.parametrize("program", AT_ONCE)
def test_a_stack_that_would_be_large_is_not_made(monkeypatch, program):
    monkeypatch.setattr(stacked, "_MOST_BYTES", 0)
    x = batch([4, 1, 7])
    assert after(x)._stack is None
    assert_rowwise(program, x)


def test_an_edit_that_a_view_would_miss_raises():
    positions = after(batch([4, 1, 7]))
    view = positions[None]
    with pytest.raises(NotImplementedError, match="has views"):
        positions += 1
    assert view.shape == (1, 2)
