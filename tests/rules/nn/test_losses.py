"""What the table of cases cannot say about losses: reductions across rows, ignored rows, precision and errors."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import testing
from tests.oracle import DEVICE, assert_near, randn, random_rows, tensor

LENGTHS = [3, 0, 5, 2]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_class_for_each_row(reduction, smoothing, weighted):
    scores, target = random_rows(LENGTHS, requires_grad=True), tensor([2, -100, 4, -100])
    weight = randn(7).exp() if weighted else torch.ones(7, dtype=torch.float64, device=DEVICE)
    found = F.cross_entropy(
        scores, target, weight if weighted else None, reduction=reduction, label_smoothing=smoothing
    )
    losses = torch.stack(
        [
            F.cross_entropy(row, label, weight[: len(row)], reduction="none", label_smoothing=smoothing)
            if label >= 0
            else row.sum() * 0
            for row, label in zip(scores.unbind(), target, strict=True)
        ]
    )
    expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weight[2] + weight[4])}[reduction]
    assert_near(found, expected)
    testing.assert_close(*(torch.autograd.grad(loss.square().sum(), scores)[0] for loss in (found, expected)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y, t: F.kl_div(x, y.exp(), reduction="batchmean"),
        lambda x, y, t: F.cross_entropy(x, y.exp(), label_smoothing=0.1),
        lambda x, y, t: F.nll_loss(x, t, y.new_tensor([1, 2, 3, 4]), ignore_index=1),
        lambda x, y, t: F.multi_margin_loss(x, t, size_average=False),
        lambda x, y, t: F.cosine_embedding_loss(x, y, t.clamp(max=1) * 2 - 1),
        lambda x, y, t: torch.cosine_embedding_loss(x, y, t.clamp(max=1) * 2 - 1),
        lambda x, y, t: torch.ops.aten.triplet_margin_loss(x, y, -x),
        lambda x, y, t: F.multilabel_soft_margin_loss(x, y.sigmoid()),
    ],
)
def test_rows_of_one_length_give_the_dense_loss(loss):
    x, y, target = randn(3, 4), randn(3, 4), tensor([0, 3, 1])
    assert_near(loss(*(jagged.from_rows(dense) for dense in (x, y)), target), loss(x, y, target))


def test_batchmean_divides_by_the_rows():
    x, y = (random_rows(LENGTHS, 3) for _ in range(2))
    total = F.kl_div(x.values(), y.values(), reduction="sum", log_target=True)
    assert_near(F.kl_div(x, y, reduction="batchmean", log_target=True), total / 4)


def test_the_padding_of_a_dense_target_is_never_read():
    logits, labels = random_rows(LENGTHS, 3), jagged.from_rows([[0, 1, 2], [], [2] * 5, [1, 0]], device=DEVICE)
    assert_near(F.cross_entropy(logits.mT, labels.to_dense(99)), F.cross_entropy(logits.values(), labels.values()))
    chances = logits.sigmoid()
    expected = F.binary_cross_entropy(chances.values(), chances.values())
    assert_near(F.binary_cross_entropy(chances, chances.to_dense(torch.nan, 9)), expected)


def test_equal_rows_under_other_bounds_do_not_warn():
    x = random_rows(LENGTHS, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert F.mse_loss(x, jagged.from_lengths(x.values() + 2, LENGTHS, 40)).item() == pytest.approx(4)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch")
def test_linear_cross_entropy_on_flattened_input():
    x, weight = random_rows(LENGTHS, 3, requires_grad=True), randn(5, 3)
    target = x.positions()
    found = F.linear_cross_entropy(x.view(-1, 3), weight, target.view(-1))
    expected = F.cross_entropy(x.values() @ weight.T, target.values())
    assert_near(found, expected)
    testing.assert_close(*(torch.autograd.grad(loss, x)[0] for loss in (found, expected)))


def test_a_long_row_of_half_precision_scores():
    scores = random_rows([70_000, 2]).half()
    found = F.cross_entropy(scores, tensor([69_999, 0]), label_smoothing=0.5, reduction="none")
    assert found.dtype is torch.float16
    assert_near(found[0], F.cross_entropy(scores[0].double(), tensor(69_999), label_smoothing=0.5))
    with torch.autocast(DEVICE, torch.float16):
        assert F.cross_entropy(scores, tensor([0, 0])).dtype is torch.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("F.mse_loss(x, random_rows([3, 1, 4, 2], 6))", ValueError, "mse_loss: row 1 has length 0 on the left and 1"),
        ("F.mse_loss(x.view(-1, 6), random_rows([3, 1, 4, 2], 6).view(-1, 6))", ValueError, "mse_loss: row 1 has"),
        ("F.l1_loss(x, randn(4, 4, 6))", ValueError, "l1_loss: the dense operand .* is too short"),
        ("F.cross_entropy(x, ids)", ValueError, r"cross_entropy: the classes lie along axis 1.*transpose\(1, 2\)"),
        ("F.cross_entropy(x, ids.to_dense())", ValueError, r"must be int64 \[4, 6\].*transpose"),
        ("F.cross_entropy(x.transpose(0, 1), ids.t())", ValueError, "the classes lie along axis 1"),
        ("F.cross_entropy(x.mT, ids.view(-1))", ValueError, "needs the axes of the input"),
        ("F.nll_loss(x[..., 0], tensor([0, -100, 1, 2]))", IndexError, "target of row 3 is 2, but that row has 2"),
        ("F.nll_loss(x[..., 0], tensor([0, 0, 1, 1]))", IndexError, "target of row 1 is 0, but that row has 0"),
        ("F.nll_loss(x[..., 0], tensor([-1, -100, 1, 1]))", IndexError, "target of row 0 is -1"),
        ("F.nll_loss(x[..., 0], tensor([0, -100, 1, 1]), randn(4))", ValueError, "each of up to 5 classes"),
        ("F.multi_margin_loss(x, ids)", ValueError, "multi_margin_loss: .* flatten"),
        ("F.gaussian_nll_loss(x, x, randn(10))", ValueError, "var .* needs the axes"),
        ("F.triplet_margin_loss(x, x, x, margin=0)", ValueError, "margin must be positive"),
        ("F.triplet_margin_loss(x, x, x, reduction='max')", ValueError, "reduction must be"),
        ("F.kl_div(*[x.transpose(0, 1)] * 2, reduction='batchmean')", NotImplementedError, "^kl_div .*batchmean"),
        ("F.multilabel_margin_loss(x[..., 0], ids)", NotImplementedError, "^multilabel_margin_loss .*map_rows"),
    ],
)
def test_errors(call, error, message):
    x = random_rows(LENGTHS, 6)
    with pytest.raises(error, match=message):
        eval(call, globals(), {"x": x, "ids": x.positions()})
