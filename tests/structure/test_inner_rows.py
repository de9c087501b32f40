"""Dense code that merges the batch with the outer level, and splits it again, gives each row's own answer."""

import functools

import pytest
import torch
from torch import nn

import jagged
from jagged import JaggedTensor, from_rows
from tests.oracle import COMPILER, DEVICE, as_lists, gradients, innermost, randn

# The number of inner rows in each row, and their one length, so that a row alone is a dense tensor.
SIZES = {
    "B divides the inner rows": [(2, 3), (1, 5), (3, 2)],
    "it does not": [(2, 3), (5, 6)],
    "all sizes agree": [(4, 2), (1, 4), (4, 3), (3, 1)],
    "as many inner rows as features": [(1, 2), (3, 3)],
    "one row": [(3, 2)],
    "one inner row in each": [(1, 3), (1, 2)],
    "nothing is ragged": [(2, 2), (2, 2)],
}
NETS = {
    "encoder": nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "conv": nn.Conv1d(4, 4, 3, stride=2, padding=1),
    "gru": nn.GRU(4, 4, 2, batch_first=True, bidirectional=True),
    "lstm": nn.LSTM(4, 4),
    "linear": nn.Linear(4, 4),
}
for net in NETS.values():
    net.to(DEVICE, torch.float64)


def evaluate(expression, x):
    B, J, K, C = x.shape
    names = {"F": nn.functional, "x": x, "B": B, "J": J, "K": K, "C": C, "t": x.view(B * J, K, C)}
    return eval(expression, globals() | NETS | names)


def operand(sizes):
    rows = [randn(*size, 4, requires_grad=True) for size in sizes]
    return from_rows(rows, depth=2), rows


@pytest.mark.parametrize(
    "expression",
    """
    encoder(t).view(B, J, K, C).sum(1); t.tanh().view(B, -1, K, C); t.view(-1, J, K, 2, 2); t.sin().reshape(B, -1, C)
    t.exp().view_as(x); t.cumsum(1).unflatten(0, (B, -1)); t.unflatten(sizes=(-1, J), dim=0); t.view(B, J, -1)
    conv(t.mT).unflatten(0, (B, J)); torch.cat([t[:, :1], t], 1).view(B, J, -1, C); (t @ t.mT).view(B, -1, K, K)
    t.transpose(0, 1).unflatten(1, (B, J)).movedim(0, 2); linear(t.view(-1, C)).view(len(t), K, C).view(B, -1, K, C)
    t.view(len(t), K, 2, -1).softmax(1).flatten(2).view(B, -1, K, C); t.view(-1, K, 2, 2).amax(1).view(B, J, 2, 2)
    encoder(t).mean(1).view(B, J, C).softmax(1); linear(t[:, 0]).view(B, -1, C); t.max(1).values.relu_().view(B, J, -1)
    conv(t.mT).amax(-1).unflatten(0, (B, -1)); F.adaptive_max_pool1d(t.mT, 1).squeeze(-1).view(B, -1, C)
    torch.cat([*gru(t)[1][-2:]], -1).view(B, J, -1); lstm(t.transpose(0, 1))[1][0][-1].view(B, -1, C)
    torch.bmm(t[..., :1].softmax(1).mT, t).squeeze(1).view(B, -1, C); t.transpose(0, 1).sum(0).view(B, -1, C)
    F.avg_pool1d(t.mT.reshape(-1, 1, K), 1).view(len(t), C, K).sum(2).view(B, -1, C)
    t.view(-1, K, 2, 2).transpose(1, 2).flatten(0, 1).cumsum(1).view(len(t), 2, K, 2).view(B, -1, 2, K, 2)
    (t - t.mean(1, keepdim=True)).view(B, -1, K, C); t.sum((1, 2)).view(B, J, 1)
    x.sum(2) / K; x * K**-0.5; (t.sum(1) / t.size(1)).relu_().view(B, J, C); x / (x.numel() // B)
    t.mean(1)[:, None].expand(-1, K, -1).view(B, J, K, C); x.sum(2, keepdim=True).expand(B, J, K, C)
    x + x.new_ones(x.shape).cumsum(2); x * torch.arange(K, device=DEVICE).expand(B, J, K)[..., None]
    linear(x.view(-1, C)).view(B, J, K, -1); linear(x.view(-1, C)).view(B * J, K, C).sum(1).view(B, J, C)
    encoder(x.view(B, J * K, C)).view(x.shape)
    """.replace("\n", ";")
    .strip("; ")
    .split(";"),
    ids=str.strip,
)
def test_each_row_alone(expression):
    for name, sizes in SIZES.items():
        x, rows = operand(sizes)
        result, expected = evaluate(expression.strip(), x), [evaluate(expression.strip(), r[None])[0] for r in rows]
        assert isinstance(result, JaggedTensor), name
        assert torch.ones_like(result).sum() == sum(part.numel() for part in expected), name
        found = [row[tuple(map(slice, part.shape))] for row, part in zip(result.to_dense(), expected, strict=True)]
        torch.testing.assert_close(found, expected, msg=name)
        weights = [randn(*part.shape) for part in expected]
        torch.testing.assert_close(gradients(found, weights, rows), gradients(expected, weights, rows), msg=name)


def test_as_many_inner_rows_as_rows_do_not_give_k_to_the_rows():
    x = from_rows([[[1.0], [2.0, 4.0]], [], [[3.0, 3.0, 3.0]]], depth=2, device=DEVICE)
    for expression in "x.sum(2) / K", "(t.sum(1) / K).view(B, J, C)", "x.sum(2) / x.new_ones(x.shape).sum(2)":
        assert evaluate(expression, x[..., None])[..., 0].tolist() == [[1.0, 3.0], [], [3.0]]
    for expression in "x.sum((1, 2)) / K", "x[:, :, : K - 1]", "x.new_ones(B, K)", "x.flatten(1, 2) * K", "t / J":
        with pytest.raises(NotImplementedError, match="beside another level"):
            evaluate(expression, x[..., None])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x.view(B, K, J, C)", "inner level in front of its outer one"),
        ("x.view(B * K, J, C)", "inner level in front of its outer one"),
        ("t.sum(1).view(J, B, C)", "other side of the batch"),
        ("x[:, : J - 1]", "in this call on rows of rows"),
        ("B * J * K // B", "cannot be divided into rows"),
    ],
)
def test_equal_bounds_hide_no_misuse_of_sizes(expression, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        evaluate(expression, operand([(3, 2), (1, 3), (2, 1)])[0])


@pytest.mark.parametrize("expression", ["t.view(N, W, H)", "t.view(N, W, -1)", "x.view(B, J, W, H)"])
def test_equal_bounds_hide_no_swap_of_the_sides_of_inner_images(expression):
    x = jagged.from_lengths(from_rows([randn(2, 3), randn(3, 2), randn(1, 2)], ragged_dims=(0, 1)), [2, 1])
    (B, J, H, W), t = x.shape, x.flatten(0, 1)
    assert torch.equal(t.view(B, J, H, W), x)
    with pytest.raises(NotImplementedError, match="swap two ragged axes"):
        eval(expression, {"x": x, "t": t, "B": B, "J": J, "H": H, "W": W, "N": len(t)})


IDS = [[[1, 2], [], [3]], [], [[4, 5, 6]], [[7], [8, 9]]]


def test_empty_rows_at_both_levels():
    x = from_rows(IDS, depth=2, device=DEVICE)
    t = x.flatten(0, 1)
    assert (t + 0).view(4, -1, t.size(1)).tolist() == IDS
    assert t.sum(1).view(4, -1).tolist() == [[3, 0, 3], [], [15], [7, 17]]
    for pooled in jagged.from_lengths(t.sum(1), x.lengths()), JaggedTensor(t.sum(1), x.offsets()):
        assert torch.equal(pooled, x.sum(2))


@pytest.mark.parametrize(
    "expression",
    [
        "jagged.keep_where(t, t > 0)",
        "jagged.slice_rows(t, 0, 5)",
        "jagged.split_rows(t, 5)[0]",
        "jagged.map_rows(torch.abs, t)",
        "jagged.map_rows(lambda rows: rows.sum(1, True), t)",
        "t.with_values(t.values() + 0)",
    ],
)
def test_the_functions_on_rows_remember_too(expression):
    t = (x := from_rows([IDS[0], IDS[2]], depth=2, device=DEVICE)).flatten(0, 1)
    assert torch.equal(eval(expression, globals() | {"t": t}).sum(1).view(2, -1), x.sum(2))


def test_heads_must_leave_the_batch_first():
    t = operand([(1, 2), (3, 3)])[0].flatten(0, 1)
    with pytest.raises(NotImplementedError, match="one axis of their own, which has size 4"):
        t.mT.flatten(0, 1).view(2, -1, 4, t.size(1))


def test_three_levels():
    x = jagged.from_lengths(from_rows(IDS, depth=2, device=DEVICE), [3, 1])
    B, J, K, L = x.shape
    for t in x.flatten(0, 2), x.flatten(0, 1).flatten(0, 1), x.view(-1, L):
        assert torch.equal((t * 1).view(B, J, K, L), x)
        assert torch.equal(t.sum(1).view(4, K).unflatten(0, (B, -1)), x.sum(3))


def test_as_many_inner_rows_as_rows():
    x = from_rows([[[1], [2, 3, 4]], []], depth=2, device=DEVICE)
    t = x.flatten(0, 1)
    with pytest.raises(ValueError, match=r"could count the rows or the inner rows.*use unflatten"):
        t.view(2, -1)
    assert torch.equal(t.unflatten(0, (2, -1)), x)


def test_results_without_an_entry_for_each_inner_row_are_plain():
    x, rows = operand([(1, 4), (3, 4)])
    t = x.flatten(0, 1)
    results = t[0], t.sum((0, 1)), t.new_zeros(4), *torch.autograd.grad(t.sum(), [t, rows[0]])[1:], t.values()
    assert {type(result) for result in results} == {torch.Tensor}


def test_a_position_still_stands_for_a_view():
    t = from_rows(IDS[2:], depth=2).flatten(0, 1)
    column = t[:, 0]
    with pytest.raises(RuntimeError, match="stands for a view"):
        t.zero_()
    column.zero_()
    with pytest.raises(RuntimeError, match="did not reach"):
        t + 1


def test_the_outer_level_follows_to_another_device():
    x = from_rows(IDS, depth=2).flatten(0, 1).to("meta" if DEVICE == "cpu" else DEVICE).unflatten(0, (4, -1))
    assert x.shape == (4, 3, 3) and x.offsets().device == x.offsets(2).device == x.device


@pytest.mark.parametrize("part", ["all", "the inner module", "the rest"])
def test_compiled(part):
    def inner(t):
        return t.softmax(1).sin(), t.mean(1)

    def rest(t, pooled, B):
        return pooled.view(B, -1, 4).cumsum(1).sum(1) + t.view(B, -1, t.size(1), 4).sum((1, 2))

    def model(x, inner=inner, rest=rest):
        return rest(*inner(x.view(-1, *x.shape[2:])), len(x))

    torch.compiler.reset()
    compile_ = functools.partial(torch.compile, backend=COMPILER, fullgraph=True)
    compiled = {
        "all": compile_(model),
        "the inner module": functools.partial(model, inner=compile_(inner)),
        "the rest": functools.partial(model, rest=compile_(rest)),
    }[part]
    for sizes in SIZES["B divides the inner rows"], [(1, 2), (7, 6), (1, 3)]:
        x = operand(sizes)[0].detach().requires_grad_()
        results = compiled(x), model(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(innermost(as_lists(torch.autograd.grad(r.sum(), x)[0])) for r in results))
