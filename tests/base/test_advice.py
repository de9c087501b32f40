"""Each refusal names a route. These tests take that route, and compare with what the refused call means."""

import re

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import map_rows, testing
from tests.oracle import randn, random_rows, tensor

LENGTHS = [3, 5, 3, 4]


@pytest.fixture
def x():
    return random_rows(LENGTHS, 2)


def assert_advises(route, call, *args):
    """The message names this route, and no other way to leave the JaggedTensor."""
    with pytest.raises(NotImplementedError, match=re.escape(route)) as raised:
        call(*args)
    for other in ("to_dense", "values()", "map_rows"):
        assert other in route or other not in str(raised.value) or route.startswith("apply it to x.values()")


def each_alone(fn, x):
    return [fn(row[None])[0] for row in x.unbind()]


ONE_AXIS = {
    "hsplit": lambda x: torch.cat([x, x], 1).hsplit(2)[0],
    "view_as_complex": lambda x: torch.view_as_complex(x[:, :2].mT.contiguous()),
}
TWO_AXES = {"layer_norm": lambda s: F.layer_norm(s, [*map(int, s.shape[2:])])}


@pytest.mark.parametrize(
    ("fn", "pairs"),
    [*((fn, False) for fn in ONE_AXIS.values()), *((fn, True) for fn in TWO_AXES.values())],
    ids=[*ONE_AXIS, *TWO_AXES],
)
def test_an_operator_within_rows_goes_to_map_rows(x, fn, pairs):
    x = x @ x.mT if pairs else x
    assert_advises("jagged.map_rows(fn, x)", fn, x)
    torch.testing.assert_close(list(map_rows(fn, x).unbind()), each_alone(fn, x))


@pytest.mark.parametrize("name", ["softmax", "cumsum", "argsort"])
def test_an_operator_along_the_batch_goes_to_the_rows_of_each_position(x, name):
    def op(x, dim):
        return getattr(x, name)(dim)

    route = "jagged.from_row_ids(x.values(), x.positions().values())"
    assert_advises(route, op, x, 0)
    columns = [torch.stack([row[place] for row in x.unbind() if place < len(row)]) for place in range(max(LENGTHS))]
    torch.testing.assert_close(list(op(eval(route), 1).unbind()), [op(column, 0) for column in columns], equal_nan=True)


def test_an_operator_on_everything_goes_to_the_values(x):
    ids, joined = (x[..., 0] > 0).double(), torch.cat(x.unbind())
    for op, operand, whole in ((lambda t: t.roll(1), x, joined), (torch.histc, ids, (joined[:, 0] > 0).double())):
        assert_advises("apply it to x.values()", op, operand)
        torch.testing.assert_close(op(operand.values()), op(whole))


def test_what_relates_rows_goes_to_padding_that_it_ignores(x):
    rows = x.unbind()
    assert_advises("x.to_dense(0)", torch.einsum, "ajd,bjd->ab", x, x)
    expected = tensor([[(a[: len(b)] * b[: len(a)]).sum().item() for b in rows] for a in rows], dtype=x.dtype)
    torch.testing.assert_close(torch.einsum("ajd,bjd->ab", x.to_dense(0), x.to_dense(0)), expected)

    scores, total = x @ x.mT, randn(5, 5).zero_()
    for row in rows:
        total[: len(row), : len(row)] += row @ row.T
    assert_advises("x.to_dense(0)", scores.sum, 0)
    assert_advises("x.to_dense(0)", torch.einsum, "bid,bjd->ij", x, x)
    torch.testing.assert_close(scores.to_dense(0).sum(0), total)


def test_losses(x):
    scores, labels = x[..., 0], x.positions() - 2
    with pytest.raises(NotImplementedError, match=r"reduction='none' in jagged\.map_rows"):
        F.multilabel_margin_loss(scores, labels.clamp(min=0))
    losses = map_rows(F.multilabel_margin_loss, scores, labels.clamp(min=0), reduction="none")
    pairs = zip(scores.unbind(), labels.clamp(min=0).unbind(), strict=True)
    torch.testing.assert_close(losses, torch.stack([F.multilabel_margin_loss(*pair) for pair in pairs]))

    first = x.transpose(0, 1)
    assert_advises("reduction='sum'", lambda: F.kl_div(first, first.exp(), reduction="batchmean"))
    assert F.kl_div(first, first.exp(), reduction="sum").abs() < 1e-12


def test_routes_of_single_operators(x):
    dense = x.to_dense(7)
    assert_advises("jagged.from_dense(dense, like=x)", torch.equal, x, dense)
    assert torch.equal(x, jagged.from_dense(dense, like=x))

    assert_advises("x[rows, positions]", x[..., 0].gather, 0, torch.zeros_like(x.positions()))
    rows, positions = torch.ones_like(x.positions()), x.positions()
    assert x[rows.values(), positions.values()].tolist() == [x.tolist()[1][p] for p in positions.values().tolist()]

    assert_advises("torch.cat", F.pad, x, (0, 0, 0, 0, 0, 1))
    assert torch.cat([x, x.new_zeros(1, 2, 2)]).tolist() == [*x.tolist(), [[0, 0]] * 2]

    assert_advises("Move the batch axis", F.layer_norm, x.transpose(0, 1), (4, 2))
    testing.assert_close(F.layer_norm(x, x.shape[1:]), [F.layer_norm(row, row.shape) for row in x.unbind()])

    assert_advises("out-of-place form, in jagged.map_rows", x.unsqueeze_, 2)
    testing.assert_close(x.unsqueeze(2), [row.unsqueeze(1) for row in x.unbind()])


def test_a_declared_operator_along_the_batch_goes_to_the_rows(x):
    assert_advises("the tensors of x.unbind()", lambda: torch.gradient(x, dim=0))
    assert_advises("move the batch axis", torch.linalg.svdvals, x.transpose(0, 1))
    testing.assert_close(torch.linalg.svdvals(x), [torch.linalg.svdvals(row) for row in x.unbind()])
