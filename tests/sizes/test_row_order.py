"""A size never gives its lengths to rows that have changed places."""

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged._structure import offsets_cache
from jagged.testing import assert_close
from tests.oracle import DEVICE, random_rows

PERM = torch.tensor([2, 0, 1], device=DEVICE)
REORDERINGS = {
    "index": lambda x: x[PERM],
    "list": lambda x: x[[2, 0, 1]],
    "index_select": lambda x: x.index_select(0, PERM),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "repeats": lambda x: x[[1, 1, 0]],
}
OF_JAGGED_ROWS = {
    "slices": lambda x: torch.cat([x[2:], x[:2]]),
    "through more rows": lambda x: x.repeat(2, 1, 1)[1:4],
    "after a pool": lambda x: F.avg_pool1d(x.mT, 2).mT[PERM],
    "before a slice": lambda x: x[PERM][:, 1:],
    "after a cat": lambda x: torch.cat([x.new_ones(3, 1, 4), x], 1)[PERM],
    "before the fallback": lambda x: torch.fft.rfft(x[PERM], dim=1).abs(),
}
USES = {
    "mean": lambda y, T: y.sum(1) / T,
    "layers": lambda y, T: y.amax(1).tanh() * T,
    "column": lambda y, T: y[:, 0] / T,
    "values": lambda y, T: y / T,
    "slice": lambda y, T: y[:, : T // 2],
    "mask": lambda y, T: torch.arange(T, device=DEVICE) < y.lengths()[:, None],
}


@pytest.mark.parametrize("reorder", (REORDERINGS | OF_JAGGED_ROWS).values(), ids=REORDERINGS | OF_JAGGED_ROWS)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_size_refuses_rows_in_another_order(reorder, use):
    x = random_rows([3, 5, 2], 4)
    y = reorder(x)
    with pytest.raises(ValueError, match="another order"):
        use(y, x.size(1))
    assert_close(use(y, y.size(1)), use(fresh := jagged.from_rows(y.unbind()), fresh.size(1)))


@pytest.mark.parametrize("reorder", [*REORDERINGS.values(), lambda x: x.gather(0, PERM[:, None].expand_as(x))])
def test_a_size_refuses_dense_rows_in_another_order(reorder):
    x = random_rows([3, 5, 2], 4)
    T = x.size(1)
    others = reorder(x.sum(1))
    with pytest.raises(ValueError, match="another order"):
        others / T
    assert_close(others[:, None].expand(-1, T, -1) + x, others[:, None] + x)


def test_rows_that_are_in_their_places_pass():
    x = random_rows([3, 5, 2], 4)
    T, y = x.size(1), x[PERM]
    for same in y[PERM.argsort()], torch.cat(x.split(2)), x.flip(0).flip(0), x:
        assert_close(same.sum(1) / T, x.mean(1))
    assert_close(x.sum(1)[PERM] / y.size(1), y.mean(1))
    assert_close(torch.cat([y, x], 1)[:, -T:], x)


def test_beams_of_one_length_may_change_places():
    x = random_rows([3, 5], 4).repeat_interleave(2, 0)
    y = x[[1, 0, 3, 3]]
    assert_close(y.sum(1) / x.size(1), y.mean(1))


def test_two_batches_from_one_table_line_up_by_place():
    data = random_rows([3, 5, 2, 4], 4)
    first, second = data[[0, 1]], data[[3, 2]]
    assert_close(second.sum(1) / first.size(1), second.sum(1) / first.lengths()[:, None])


def test_a_loop_of_picks_keeps_only_its_last_steps():
    x = random_rows([3, 5, 2], 4)
    for _ in range(100):
        x = x[PERM]
    (order,) = offsets_cache.orders_of(x.offsets())
    assert order.depth < 50
