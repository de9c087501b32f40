"""Rows of rows give what each row gives alone, and each inner row."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from jagged import JaggedTensor, from_rows, testing
from tests.oracle import COMPILER, DEVICE, as_lists, at_level, gradients, innermost, randn, tensor

LENGTHS = [[2, 3], [], [0, 1, 4]]
FILLED = [[2, 3], [1], [2, 1, 4]]
IDS = [[[1, 2], [3, 4, 5]], [], [[], [6], [7, 8, 9, 10]]]


def operand(lengths=LENGTHS, *features):
    rows = at_level(2, lambda length: randn(length, *features, requires_grad=True), lengths)
    return from_rows(rows, depth=2), rows


def ids(rows=IDS, depth=2):
    return from_rows(rows, depth=depth, device=DEVICE)


def assert_agree(result, expected, leaves):
    testing.assert_close(result, expected)
    found, wanted = innermost(as_lists(result)), innermost(expected)
    weights = [randn(*row.shape) for row in wanted]
    torch.testing.assert_close(gradients(found, weights, leaves), gradients(wanted, weights, leaves))


def test_the_example_of_fbgemm():
    x = JaggedTensor(JaggedTensor(tensor([1, 2, 3, 4]), tensor([0, 1, 3, 4])), tensor([0, 2, 3]))
    assert x.to_dense().tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
    assert x.to_dense(-1, (1, 3)).tolist() == [[[1, -1, -1]], [[4, -1, -1]]]
    assert [x.offsets(dim).tolist() for dim in (1, 2)] == [[0, 2, 3], [0, 1, 3, 4]]
    assert (x * tensor([[[1, 2], [3, 4]], [[5, 6], [7, 8]]])).tolist() == [[[1], [6, 12]], [[20]]]


def test_every_constructor_gives_the_same():
    values, inner = torch.arange(1, 11, device=DEVICE), [2, 3, 0, 1, 4]
    x, rows, lengths = ids(), jagged.from_lengths(values, inner), from_rows(LENGTHS)
    for other in (
        JaggedTensor(rows, tensor([0, 2, 2, 5], dtype=torch.int32)),
        jagged.from_lengths(rows, [2, 0, 3]),
        jagged.from_lengths(values, lengths),
        jagged.from_dense(x.to_dense(), lengths),
        jagged.from_dense(x.to_dense(0, 6, padding_side="left"), x.lengths(2), padding_side="left"),
        from_rows(x.unbind()),
        from_rows([x[0], [], x[2]], depth=2),
    ):
        assert other.tolist() == IDS and other.shape == (3, 3, 4) and torch.equal(other, x)


def test_nesting_shares_memory_and_history():
    values = randn(4, requires_grad=True)
    x = jagged.from_lengths(jagged.from_lengths(values, [1, 3]), [0, 2])
    assert x.values().data_ptr() == x[1].values().data_ptr() == x.flatten(0, 1).values().data_ptr() == values.data_ptr()
    x.mean(2).sum().backward()
    assert values.grad.tolist() == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3])


def test_nesting_keeps_the_axes_where_they_are():
    x = jagged.from_lengths(ids([[1, 2], [3], [4]], 1).t(), [1, 2])
    assert x.shape == (2, 2, 2) and x.permute(1, 2, 0).tolist() == x.tolist() == [[[1, 2]], [[3], [4]]]
    assert "depth=2" in repr(x)


def test_lengths_and_positions_of_each_level():
    x = ids()
    assert (x.lengths().tolist(), x.lengths(-1).tolist(), x.max_len) == ([2, 0, 3], LENGTHS, 3)
    assert x.positions(1).values().tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    assert x.positions(2).tolist() == at_level(2, lambda length: list(range(length)), LENGTHS)
    assert torch.equal(x.mask(), x.to_dense() > 0)
    groups = torch.cat([x, x.flip(0)]).unflatten(0, (2, 3)).transpose(0, 1)
    assert groups.lengths(3).tolist() == [list(pair) for pair in zip(LENGTHS, LENGTHS[::-1], strict=True)]
    with pytest.raises(ValueError, match=r"axis 0 is not ragged; the ragged axes are \[1, 2\]"):
        x.lengths(0)


def test_repr():
    assert repr(from_rows([[[1.0], [2.0, 3.0]], []], depth=2)).splitlines() == [
        "JaggedTensor([[[1.],",
        "               [2., 3.]],",
        "              []], shape=(2, 2, 2), ragged_dims=(1, 2), depth=2)",
    ]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("x[2, 2, -1]", 10),
        ("x[-1, 1:]", IDS[2][1:]),
        ("x[2, [2, 1]]", [IDS[2][2], [6]]),
        ("x[1:, :2]", [[], [[], [6]]]),
        ("x[::2, -1, -1]", [5, 10]),
        ("x[::2][:, 1, 0]", [3, 6]),
        ("x[::2][:, [1, 0]]", [[[3, 4, 5], [1, 2]], [[6], []]]),
        ("x[[0, 2], [1, 1]]", [[3, 4, 5], [6]]),
        ("x[[0, 2], [1, 2], [0, 3]]", [3, 10]),
        ("x[[0, 2], [1, 2], 1:]", [[4, 5], [8, 9, 10]]),
        ("x[x.lengths() > 2]", IDS[2:]),
        ("x[x.lengths(2) > 2]", [[3, 4, 5], [7, 8, 9, 10]]),
        ("x[x.mask().any(2)]", [[1, 2], [3, 4, 5], [6], [7, 8, 9, 10]]),
        ("x[x > 8]", [9, 10]),
        ("x[torch.arange(3)[:, None], x.sum(2).argsort(1, descending=True)]", [row[::-1] for row in IDS]),
        ("x[:, None, 1:, :1]", [[[[3]]], [], [[[6]], [[7]]]]),
        ("x.split(2, 1)[1]", [[], [], IDS[2][2:]]),
        ("x.repeat_interleave(x.lengths(2) // 2, 1)", [IDS[0], [], IDS[2][2:] * 2]),
        ("jagged.keep_where(x, x.lengths(2) > 0)", [IDS[0], [], IDS[2][1:]]),
        ("jagged.keep_where(x, x % 2 == 0)", [[[2], [4]], [], [[], [6], [8, 10]]]),
        ("jagged.slice_rows(x, [1, 0, -1])", [IDS[0][1:], [], IDS[2][2:]]),
        ("jagged.split_rows(x, 1)[0]", [IDS[0][:1], [], [[]]]),
        ("(d := jagged.from_lengths(x, [1, 2]))[d.lengths(3) > 3]", [[7, 8, 9, 10]]),
    ],
)
def test_indexing(index, expected):
    assert eval(index, globals() | {"x": ids()}).tolist() == expected


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("x[0].zero_()", [0] * 5 + [6, 7, 8, 9, 10]),
        ("x[2][1][0] = 0", [1, 2, 3, 4, 5, 0, 7, 8, 9, 10]),
        ("x[2, 1:] = 0", [1, 2, 3, 4, 5] + [0] * 5),
        ("x[:, 1:, :1].neg_()", [1, 2, -3, 4, 5, -6, -7, 8, 9, 10]),
        ("x[x.lengths(2) > 2] = 0", [1, 2, 0, 0, 0, 6, 0, 0, 0, 0]),
        ("x.flatten(0, 1).cumsum_(1)", [1, 3, 3, 7, 12, 6, 7, 15, 24, 34]),
        ("x.cumsum_(1)", [1, 2, 4, 6, 5, 6, 13, 8, 9, 10]),
        ("jagged.from_lengths(x[:, 1:], [3]).zero_()", [1, 2] + [0] * 8),
    ],
)
def test_edits_reach_the_base(edit, expected):
    exec(edit, globals() | {"x": (x := ids())})
    assert x.values().tolist() == expected


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "logsumexp", "softmax", "cumsum"])
def test_along_the_outer_level_over_the_inner_rows_that_reach_a_position(name):
    x, rows = operand(LENGTHS, 2)
    expected = []
    for own in rows:
        columns = [[row[p] for row in own if len(row) > p] for p in range(max(map(len, own), default=0))]
        results = [getattr(torch.stack(column), name)(0) for column in columns]
        if name in ("softmax", "cumsum"):
            results = [iter(column) for column in results]
            expected.append([torch.stack([next(results[p]) for p in range(len(r))]) if len(r) else r for r in own])
        else:
            expected.append(torch.stack(results) if results else randn(0, 2))
    assert_agree(getattr(x, name)(1), expected, innermost(rows))


@pytest.mark.parametrize(
    "expression",
    [
        "F.layer_norm(F.linear(t, w), [4])",
        "F.scaled_dot_product_attention(t, t, t, is_causal=True)",
        "F.scaled_dot_product_attention(*[t.unflatten(-1, (2, 2)).transpose(-2, -3)] * 3, w)",
        "(t @ t.mT).tril() @ t",
        "t.mT @ t",
        "torch.einsum('...kd,...ld,de->...kle', t, t, w)",
        "(t[..., None, :] - t[..., None, :, :]).square().sum(-1).mT.softmax(-1)",
        "torch.cat([t, t.mean(-2, keepdim=True).expand_as(t)], -1)",
        "t.topk(1, -2).values + t.max(-2, keepdim=True).values",
        "t.gather(-2, t.argsort(-2))",
        "torch.stack([t, t.sin()], -2)",
    ],
)
def test_each_inner_row_alone(expression):
    (x, rows), w = operand(FILLED, 4), randn(4, 4, requires_grad=True)

    def evaluate(t):
        is_masked = "3, w)" in expression and not isinstance(t, JaggedTensor)
        return eval(expression, globals() | {"t": t, "w": w[: len(t), : len(t)] if is_masked else w})

    result, expected = evaluate(x), at_level(2, evaluate, rows)
    expected = expected if len(result._layout.ragged) > 1 else list(map(torch.stack, expected))
    assert_agree(result, expected, [w, *innermost(rows)])


def test_products_that_sum_a_level_away():
    (x, rows), query = operand(LENGTHS, 2), randn(3, 2)
    weights = torch.einsum("bjkd,bd->bjk", x, query).softmax(2)
    expected = [sum(((row @ q).softmax(0) @ row for row in own), q * 0) for own, q in zip(rows, query, strict=True)]
    torch.testing.assert_close(torch.einsum("bjk,bjkd->db", weights, x), torch.stack(expected, 1))


def test_losses_count_the_real_values():
    (x, _), target = operand(LENGTHS, 11), ids()
    torch.testing.assert_close(F.cross_entropy(x.movedim(3, 1), target), F.cross_entropy(x.values(), target.values()))
    torch.testing.assert_close(F.mse_loss(x, x * 0), x.values().square().mean())


class TwoLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.outer = nn.Embedding(11, 4), nn.GRU(4, 3, batch_first=True)
        self.inner = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        visits = JaggedTensor(self.inner(self.embed(x).flatten(0, 1)).sum(1), x.offsets(), x.max_len)
        return self.outer(visits)[0].sum(1)

    def alone(self, visits):
        pooled = [self.inner(self.embed(tensor([visit]))).sum(1) for visit in visits]
        return self.outer(torch.stack(pooled, 1))[0].sum(1)


def test_modules_on_the_inner_level_and_then_the_outer():
    model, users = TwoLevels().to(DEVICE, torch.float64), [IDS[0], IDS[2][1:], [[5]]]
    results = model(ids(users)), torch.cat(list(map(model.alone, users)))
    torch.testing.assert_close(*results)
    weights = randn(3, 3)
    torch.testing.assert_close(*(gradients([result], [weights], list(model.parameters())) for result in results))


def test_a_graph_builds_and_reduces_them():
    def pooled(values, inner, outer):
        x = JaggedTensor(JaggedTensor(values, inner, 4), outer, 3)
        return (x * x.softmax(2)).sum(2).sin().sum(1) + x.flatten(1, 2).cumsum(1).sum(1)

    torch.compiler.reset()
    compiled = torch.compile(pooled, backend=COMPILER, fullgraph=True, dynamic=True)
    for lengths in LENGTHS, FILLED:
        x = operand(lengths, 2)[0]
        values = x.values().detach().requires_grad_()
        results = [function(values, x.offsets(2), x.offsets()) for function in (compiled, pooled)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), values) for result in results))


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("x[:, 0]", IndexError, "row 1, which has length 0"),
        ("x[:, :, 0]", IndexError, "row (2, 0), which has length 0"),
        ("jagged.from_lengths(x, [1, 2])[..., 0]", IndexError, "row (1, 1, 0), which has length 0"),
        ("x + x.flip(1)", ValueError, "inner rows counted through the batch: row 0 has length 2 on the left and 3"),
        ("x + x.flip(0)", ValueError, "along axis 1: row 0 has length 2 on the left and 3"),
        ("x + x.sum(2)[:, :, None] * x.sum(2)[:, None]", ValueError, "the other one for each inner row"),
        ("x + x.transpose(1, 2)", ValueError, "the other one for each inner row"),
        ("torch.cat([x, x.sum(2)[:, :, None] * x.sum(2)[:, None]])", ValueError, "same levels of rows"),
        ("torch.cat([x, x.to_dense()], 1)", ValueError, "all operands must be rows of rows"),
        ("torch.cat([x, x[:2]], 1)", ValueError, "must agree in every size"),
        ("jagged.from_lengths(x, [1, 1])", ValueError, "add up to the number of values, 3"),
        ("JaggedTensor(x, tensor([0, 10]))", ValueError, "must end at the number of values, 3"),
        ("jagged.from_lengths(x.values(), x.lengths(2)[..., None])", ValueError, "jagged lengths must be [B, j]"),
        ("jagged.from_dense(x.to_dense()[..., :3], like=x)", ValueError, "3 columns along axis 2"),
        ("jagged.from_dense(x.to_dense(), mask=x.mask())", ValueError, "cannot tell an empty inner row"),
        ("x.argmax(1)", NotImplementedError, "whose rows hold rows along an outer level"),
        ("x.sort(1)", NotImplementedError, "whose rows hold rows along an outer level"),
        ("F.pad(x, (0, 0, 1, 0))", NotImplementedError, "whose rows hold rows along an outer level"),
        ("x.unfold(1, 0, 1)", NotImplementedError, "splits an outer level"),
        ("x.tril()", NotImplementedError, "whose rows hold rows"),
        ("x.transpose(1, 2).flatten(0, 1)", NotImplementedError, "an inner level in front"),
        ("x[..., None] * x.sum(2)[:, None, None]", NotImplementedError, "beside other ragged axes"),
        ("x.cu_seqlens()", NotImplementedError, "ask x.flatten(0, 1)"),
        ("x.positions()", NotImplementedError, "as in x.positions(2)"),
    ],
)
def test_errors(expression, error, message):
    with pytest.raises(error, match=re.escape(message)):
        eval(expression, globals() | {"x": ids()})


def test_the_advice_for_a_mask():
    x = ids([IDS[0], [], IDS[2][1:]])
    mask = x.mask()
    assert torch.equal(jagged.from_dense(x.to_dense(), lengths=jagged.from_dense(mask.sum(2), mask=mask.any(2))), x)
