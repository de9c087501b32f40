"""An in-place edit of a slice reaches its base as it would through a dense view, or raises."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch

import jagged
from jagged import testing
from jagged._tensor import copied_views
from tests.oracle import gradients, randn, random_rows

LENGTHS = [4, 0, 3, 1]

# Each runs on a JaggedTensor `x`, and on each of its rows as a dense batch of one.
EDITS = [
    "x[:, 1:] += w",
    "x[:, 1:].zero_()",
    "x[:, 1:] = x[:, :-1].clone()",
    "y = x[:, ::2]; y *= w; y.add_(1)",
    "x[:, :-1].mT[:, 0].mul_(w[0])",
    "x[:, 1:][:, 1:][..., 1] = w[1]",
    "x.mT[..., -2:].exp_()",
    "y = x[:, 1:]; y[y > 0] = w[0]",
    "torch.nn.functional.relu(x[:, :2], inplace=True)",
    "x[:, 1:].clone().zero_(); x.mT.contiguous().mT[:, 1:].zero_()",
]
WITHOUT_HISTORY = [
    "x[:, 1:].detach().mul_(2); x[:, :1].data.add_(1); x[:, 2:].chunk(2, -1)[1].zero_()",
    "a, b = x[:, :2], x[:, 1:]; a.add_(1); b.mul_(2); a.neg_()",
    "y = x[:, 1:][:, :2]; x.fill_(3); y.add_(1)",
    "y = x[:, 1:]; y.tolist(); y.mul_(2); y[0].sum(); x.add_(1); y.neg_()",
    "torch.neg(x[:, :-1].clone(), out=x[:, 1:])",
    "y = x[:, 1:]; x *= 10; y[0] += 0",
    "y = x[:, 1:]; x.view(-1, 2).mul_(10); y.add_(1)",
    "v = x.view(-1, 2); y = x[:, 1:]; v.mul_(10); x[:, :-1] = y.clone()",
    "y = x[:, 1:]; v = y.view(-1, 2); x.neg_(); x.add_(v.sum() - y.view(-1, 2).sum())",
    "copy.copy(x[:, 1:]).neg_()",
]


def edited(source, x, w):
    exec(source, {"torch": torch, "copy": copy, "x": x, "w": w})
    return x


@pytest.mark.parametrize("source", EDITS)
@pytest.mark.parametrize("base_has_history", [True, False])
def test_edits_and_their_gradients_reach_the_base(source, base_has_history):
    values, w = randn(8, 2, requires_grad=True), randn(2, requires_grad=True)
    start = values if base_has_history else values.detach()
    found = edited(source, jagged.from_lengths(start, LENGTHS) * 1, w).unbind()
    expected = [edited(source, row[None] * 1, w)[0] for row in start.split(LENGTHS)]
    testing.assert_close(found, expected)
    weights = [torch.randn_like(row) for row in expected]
    torch.testing.assert_close(*(list(gradients(rows, weights, [values, w])) for rows in (found, expected)))


@pytest.mark.parametrize("source", EDITS + WITHOUT_HISTORY)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_edits_reach_the_base_without_gradients(source, mode):
    with mode():
        x, w = random_rows(LENGTHS, 2), randn(2)
        expected = [edited(source, row[None].clone(), w)[0] for row in x.unbind()]
        testing.assert_close(edited(source, x, w), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_edits_through_slices_of_the_batch(mode):
    with mode():
        x = jagged.from_rows([[1, 2], [3], [4, 5], [6]])
        x[1:3].neg_()
        x[::3] *= 10
        x[:, 1:][2] += 100
        x[1::2][:, -1] += 1
        x[[0, 1]].zero_()  # an index tensor gives a copy
        assert x.tolist() == [[10, 20], [-2], [-4, 95], [61]]


def test_a_slice_shows_later_edits_of_its_base():
    x = jagged.from_rows([[1, 2, 3], [4]])
    tail, last = x[:, 1:], x[:, 1:][:, 1:]
    x.neg_()
    assert last.clone().tolist() == [[-3], []] and tail.sum(1).tolist() == [-5, 0]


def test_contiguous_and_deep_copies_stand_alone():
    labels = jagged.from_rows([[1, 2, 0], [3, 0]])
    for shifted in (labels[:, 1:].contiguous(), copy.deepcopy(labels[:, 1:])):
        shifted[shifted == 0] = -100
        assert shifted.tolist() == [[2, -100], [-100]] and labels.tolist() == [[1, 2, 0], [3, 0]]


def test_autograd_follows_an_edit_of_consecutive_rows():
    values = randn(8, 2, requires_grad=True)
    hidden = jagged.from_lengths(values, LENGTHS) * 1
    hidden[1:3] *= 2
    hidden[2:].mul_(3)
    hidden.sum().backward()
    assert values.grad[:, 0].tolist() == [1, 1, 1, 1, 6, 6, 6, 3]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("read", ["x + 1", "x.mT.clone()", "x.values()", "x.to_dense()", "x.argsort(1)"])
@pytest.mark.parametrize(
    "edit",
    [
        "x[:, 0].zero_()",
        "x.mT[..., -1][0] = 5",
        "x[:, 1:].select(1, 0).mul_(2)",
        "x[::2][0].zero_()",
        "x[:, 1:].values().zero_()",
        "x[:, 1:].view(-1, 2).zero_()",
        "x.unfold(1, 2, 1).values().zero_()",
        "[x[:, 0] for _ in range(40)][0].zero_()",
    ],
)
def test_a_lost_edit_is_reported_once(edit, read, mode):
    with mode():
        x = random_rows([2, 3], 2)
        edited(edit, x, None)
        with pytest.raises(RuntimeError, match=r"x\[:, 0\] = 0"):
            edited(read, x, None)
        edited(read, x, None)


def test_a_column_is_watched_while_it_or_a_view_of_it_lives():
    x = random_rows([2, 3], 2)
    part = x[:, 0][1]
    x[:, 1]
    x.sum()
    assert len(copied_views.watched[copied_views.memory_of(x)]) == 1
    part.zero_()
    with pytest.raises(RuntimeError, match="did not reach"):
        x.sum()


def test_an_edit_of_a_column_that_is_assigned_or_copied_is_not_lost():
    x = jagged.from_rows([[1, 2], [3, 4, 5]])
    x[:, 0] += 10
    x[:, 1:][:, -1] *= 2
    x[:, 0].clone().zero_()
    x[:, [0]].zero_()
    assert x.tolist() == [[11, 4], [13, 4, 10]]


def test_an_edited_column_that_is_assigned_elsewhere_is_lost():
    x = jagged.from_rows([[1, 2], [3, 4, 5]])
    column = x[:, 0].zero_()
    with pytest.raises(RuntimeError, match="did not reach"):
        x[:, 1] = column


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", ["x.mul_(w)", "x[:, -1] = w", "x[:, 1:] += w", "x.mT[:, 0].zero_()"])
@pytest.mark.parametrize("column", ["x[:, -1]", "x[:, -1, None][..., 0]", "x.select(1, -1)"])
def test_a_column_shows_later_edits_of_its_base(column, edit, mode):
    def run(x):
        taken = eval(column)
        edited(edit, x, w)
        return taken

    with mode():
        values, w = randn(5, 2, requires_grad=True), randn(2, requires_grad=True)
        found = run(jagged.from_lengths(values, [2, 3]) * 1)
        expected = torch.cat([run(row[None] * 1) for row in values.split([2, 3])])
    torch.testing.assert_close(found, expected)
    if expected.requires_grad:
        torch.testing.assert_close(*(list(gradients([c], [expected.detach()], [values, w])) for c in (found, expected)))


def test_a_column_shows_an_edit_of_the_flattened_values():
    x = jagged.from_rows([[1, 2], [3]])
    column = x[:, -1]
    x.view(-1).neg_()
    assert column.tolist() == [-2, -3]


# Each gives a JaggedTensor that is built on a plain copy of a part of `x`, or of its slice `s`.
ON_A_COPY = ["s.with_values(s.values())", "jagged.from_lengths(x[:, -1], [1, 1])"]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", ["x.mul_(10)", "s.mul_(10)"])
@pytest.mark.parametrize("built", ON_A_COPY)
def test_a_copy_of_a_copy_shows_an_edit_of_the_first_base(built, edit, mode):
    with mode():
        x = jagged.from_rows([[1.0, 2.0], [3.0, 4.0, 5.0]])
        names = {"jagged": jagged, "x": x, "s": x[:, 1:]}
        y = eval(built, names)
        column = y[:, -1]
        exec(edit, names)
        assert column.tolist() == [20, 50]


def test_an_edit_whose_history_a_copy_of_a_copy_would_miss_changes_nothing():
    x = jagged.from_rows([[1.0, 2.0], [3.0]])
    y = jagged.from_lengths(x[:, -1], [1, 1])
    column = y[:, 0]
    with pytest.raises(RuntimeError, match=r"clone\(\) that where you take it"):
        x.mul_(torch.tensor(10.0, requires_grad=True))
    assert (x.tolist(), column.tolist()) == ([[1, 2], [3]], [2, 3])


@pytest.mark.parametrize("built", ON_A_COPY)
def test_a_lost_edit_of_a_copy_of_a_copy_is_reported_by_the_first_base(built):
    x = jagged.from_rows([[1, 2], [3, 4, 5]])
    y = eval(built, {"jagged": jagged, "x": x, "s": x[:, 1:]})
    y[:, -1].zero_()
    with pytest.raises(RuntimeError, match="did not reach"):
        x.sum()


def test_a_row_of_a_read_only_result_in_its_bases_memory_shows_an_edit():
    x, z = random_rows([2, 1], 2), random_rows([1, 3], 2)
    scores = x @ z.mT
    row = scores.view_as(z @ x.mT)[0]
    expected = 2 * row
    scores.mul_(2)
    assert torch.equal(row, expected) and torch.equal(scores[0].flatten(), expected.flatten())


@pytest.mark.parametrize("copy", ["x[:, 1:].values()", "x[:, 1:][0]", "x.mT[..., 0]", "x[:, 0].detach()"])
def test_an_edit_is_refused_while_a_plain_copy_would_miss_it(copy):
    x = random_rows([2, 3], 2)
    kept, before = eval(copy), x.clone()
    with pytest.raises(RuntimeError, match=r"clone\(\) that where you take it"):
        x.neg_()
    kept = kept.clone()
    testing.assert_close(x.neg_(), -before)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("copy", ["x.unfold(1, 2, 1)", "x.conj()", "c.expand_as(x)", "s[:, 1]", "s.diagonal(0, 1, 2)"])
def test_a_copy_with_no_link_refuses_edits_and_is_not_read_when_stale(copy, mode):
    with mode():
        x, c = random_rows([2, 3], 2) * 1j, randn(2, 1, 2)
        names = {"x": x, "c": c, "s": (x @ x.mT).abs()}
        base, taken = names[copy[0]], eval(copy, names)
        with pytest.raises(RuntimeError, match="cannot pass an in-place edit on"):
            taken.zero_()
        if base is not c or not c.is_inference():  # torch counts no edits of a dense inference tensor
            base.neg_()
            with pytest.raises(RuntimeError, match="take it again"):
                taken.sum()


def read_after_an_edit_of_the_base(x):
    y = x[:, 1:]
    x.mul_(2)
    return y + 1


def after_an_edit_of_the_base(x):
    y = x[:, 1:]
    x.mul_(2)
    y.mul_(2)


@pytest.mark.parametrize(
    "scenario",
    [
        lambda x: x[:, 1:].mul_(2),
        lambda x: x[1:].mul_(2),
        lambda x: read_after_an_edit_of_the_base(x * 1),
        lambda x: (x * 1)[:, 1:].values().mul_(2),
        lambda x: after_an_edit_of_the_base(x * 1),
        lambda x: torch.no_grad()(lambda h: h[:, 1:])(x * 1).mul_(2),
    ],
)
def test_an_edit_that_autograd_would_miss_is_refused(scenario):
    x = random_rows(LENGTHS, 2, requires_grad=True)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match=r"in-?place"):
        scenario(x)
    testing.assert_close(x, before)


def test_a_saved_base_notices_an_edit_through_its_slice():
    hidden = random_rows(LENGTHS, 2, requires_grad=True).exp()
    loss = hidden.sum()
    hidden[:, 1:].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_slicing_in_a_loop_lets_go_of_earlier_copies():
    x = jagged.from_rows([range(100), [7]])
    first = weakref.ref(x)
    for _ in range(98):
        x = x[:, 1:]
    assert first() is None and x.tolist() == [[98, 99], []]
    with pytest.raises(NotImplementedError, match="too many slices"):
        x += 1


def test_a_slice_of_too_many_slices_is_not_read_when_stale():
    x = base = jagged.from_rows([range(100), [7]])
    for _ in range(40):
        x = x[:, 1:]
    base.neg_()
    with pytest.raises(RuntimeError, match="take it again"):
        x.sum()


def test_a_detached_slice_lets_go_of_the_history():
    hidden = random_rows(LENGTHS, 2, requires_grad=True) * 2
    base, kept = weakref.ref(hidden), hidden[:, 1:].detach()
    gc.disable()
    try:
        del hidden
        assert base() is None and kept.shape == (4, 3, 2)
    finally:
        gc.enable()


def test_an_assignment_through_a_mask_treats_dtypes_as_on_dense_tensors():
    x = random_rows([3, 0, 2], 2).half()
    dense, mask = x.values().clone(), x.positions() != 1
    for value in (-1e9, 65519, randn(1).double()):
        x[mask] = value
        dense[mask.values()] = value.half() if torch.is_tensor(value) else torch.tensor(float(value)).half().item()
        torch.testing.assert_close(x.values(), dense)
    with pytest.raises(RuntimeError, match="needs a source of dtype"):
        x[mask] = randn(2)
