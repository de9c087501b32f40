"""Code that walks chunks, or keeps a state of its last positions, on rows that are too short for some of that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from jagged.testing import assert_close, assert_rowwise
from tests.oracle import DEVICE, randn, random_rows

LENGTHS, CHUNK, D = [5, 1, 8, 3], 2, 4


def in_chunks(x):
    """`[B, chunks, CHUNK, D]`, by the idiom whose test of the padding is false at a bound that divides."""
    if (padding := -x.size(1) % CHUNK) > 0:
        x = F.pad(x, (0, 0, 0, padding))
    return x.reshape(x.size(0), -1, CHUNK, D)


def scan(x, weight):
    """Linear attention, a chunk at a time. The state is that after the last chunk."""
    chunks = in_chunks(x)
    out, state = torch.zeros_like(chunks), x.new_zeros(x.size(0), D, D)
    for i in range(chunks.size(1)):
        out[:, i] = (chunks[:, i] @ state).tanh() @ weight + chunks[:, i, -1, None]
        state = state * 0.5 + chunks[:, i].mT @ chunks[:, i]
    return out.flatten(1, 2)[:, : x.size(1)], state


@pytest.mark.parametrize("lengths", [LENGTHS, [7, 2], [4, 4, 3], [0, 3, 0]])
def test_a_loop_over_chunks_gives_each_row_its_own(lengths):
    assert_rowwise(lambda x, w: scan(x, w)[0], random_rows(lengths, D), randn(D, D).requires_grad_())


def test_the_last_state_is_there_if_all_rows_have_as_many_chunks():
    assert_rowwise(scan, random_rows([4, 3, 4], D), randn(D, D))


USES = {
    "sum": lambda state, x: state.sum(),
    "along the batch": lambda state, x: state.flip(0),
    "one row": lambda state, x: state[1],
    "tolist": lambda state, x: state.tolist(),
    "beside rows": lambda state, x: x @ state,
    "beside a size": lambda state, x: state / x.size(1),
    "into an earlier chunk": lambda state, x: in_chunks(x * 1).__setitem__((slice(None), 0), state[:, :CHUNK]),
    "into a view": lambda state, x: x.new_zeros(x.size(0), 2, D, D)[:, 0].copy_(state),
    "by way of a copy": lambda state, x: x.new_zeros(x.size(0), D, D).copy_(state.exp()).mean(),
    "backward": lambda state, x: state.backward(torch.ones(4, D, D).to(x.values())),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_state_past_the_end_of_a_row_cannot_be_used(use):
    x = random_rows(LENGTHS, D, requires_grad=True)
    state = scan(x, randn(D, D))[1]
    assert "rows [0, 1, 3]" in repr(state)
    with pytest.raises(IndexError, match=r"no value for some rows.*row 1.*map_rows"):
        use(state, x)


def test_map_rows_gives_that_state():
    x, weight = random_rows(LENGTHS, D), randn(D, D)
    found = jagged.map_rows(lambda x: scan(x, weight)[1], x)
    torch.testing.assert_close(found, torch.cat([scan(row[None], weight)[1] for row in x.unbind()]))


def test_a_position_that_is_no_chunk_or_that_no_row_has_raises_at_once():
    x = random_rows(LENGTHS, D)
    with pytest.raises(IndexError, match=r"index 1 is out of range for row 1.*map_rows"):
        x[:, 1]
    with pytest.raises(IndexError, match="index 4 is out of range"):
        in_chunks(x)[:, 4]


def last_positions(x):
    B, T, _ = x.shape
    return x.new_zeros(B, 3, D).copy_((F.pad(x, (0, 0, 3 - T, 0)) if T < 3 else x)[:, -3:])


@pytest.mark.parametrize("lengths", [[3, 5, 4], [2, 1]])
def test_the_last_positions_go_into_a_dense_state(lengths):
    assert_rowwise(last_positions, random_rows(lengths, D))


def test_a_state_that_a_short_row_did_not_fill_raises_until_it_is_overwritten():
    state = last_positions(random_rows(LENGTHS, D))
    with pytest.raises(IndexError, match=r"row 1 is shorter than the 3 positions.*map_rows"):
        state.sum()
    assert state.fill_(1).sum() == state.numel()


def test_a_count_of_positions_is_each_row_s_own():
    x, seen = random_rows([3, 1, 3]), torch.tensor(2, device=DEVICE)
    seen += x.size(1)
    assert_close(x * seen, [row * (len(row) + 2) for row in x.unbind()])


def test_a_model_s_buffer_never_differs_from_row_to_row():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.tensor(0, device=DEVICE))

        def forward(self, x):
            self.seen += x.size(1)

    with pytest.raises(NotImplementedError, match="all rows share"):
        Counting()(random_rows([3, 1]))


def test_a_remainder_is_zero_only_if_it_is_in_every_row():
    uneven, even = (random_rows(lengths).size(1) % 2 for lengths in ([4, 1], [4, 2]))
    assert (bool(uneven), uneven > 0, uneven != 0, uneven == 0) == (True, True, True, False)
    assert (bool(even), even > 0, even != 0, even == 0) == (False, False, False, True)
