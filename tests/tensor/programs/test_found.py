"""Faults that random programs have found, one plain case for each kind."""

import pytest
import torch

import jagged
from jagged.testing import assert_close
from tests.oracle import tensor
from tests.tensor.programs.prelude import Squared


def rows(requires_grad=False):
    return jagged.from_lengths(tensor([1.0, 2.0, 3.0, 4.0, 5.0]), [3, 2]).requires_grad_(requires_grad)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_base_of_an_edited_slice_sees_the_slices_gradient(depth):
    x = rows(requires_grad=True)
    base = x + 1
    part = base[:, 1:] if depth == 1 else base[:, 1:][:, :2]
    part.mul_(2)
    base.register_hook(lambda grad: grad * 10)
    base.retain_grad()
    (3 * part).sum().backward()
    assert_close(base.grad, [[0, 30, 30], [0, 30]])
    assert_close(x.grad, [[0, 60, 60], [0, 60]])


def test_a_stale_slice_refuses_an_edit_without_gradients():
    base = rows(requires_grad=True) + 1
    part = base[:, 1:]
    base.mul_(3)
    with torch.no_grad(), pytest.raises(RuntimeError, match="take it again"):
        part.add_(1)
    assert_close(base.detach(), [[6, 9, 12], [15, 18]])


def test_a_slice_and_its_detached_alias_both_follow_edits():
    base = rows()
    part = base[:, 1:]
    alias = part.detach()
    for edited in (base, part, alias, base):
        edited.add_(10)
        assert part.tolist() == alias.tolist() == base[:, 1:].tolist()
    assert_close(base, [[21, 42, 43], [24, 45]])


def test_an_edit_that_a_far_base_refuses_changes_nothing():
    base = rows(requires_grad=True) + 1
    with torch.no_grad():
        outer = base[:, 1:]
    inner = outer[:, :1]
    with pytest.raises(RuntimeError, match="taken without gradients"):
        inner.mul_(2)
    assert_close(inner, [[3], [6]])
    assert_close(base.detach(), [[2, 3, 4], [5, 6]])


def test_a_piece_of_a_slice_refuses_history_that_its_base_would_miss():
    base = rows()[..., None].repeat(1, 1, 2)
    with torch.no_grad():
        piece = base[:, 1:].chunk(2, 2)[0]
    with pytest.raises(RuntimeError, match="autograd cannot follow"):
        piece.mul_(tensor(2.0, requires_grad=True))
    assert_close(base[..., 0], [[1, 2, 3], [4, 5]])


def test_a_row_of_strided_values_is_edited_by_an_augmented_assignment():
    values = tensor([[1.0, 2.0], [3.0, 4.0]]).as_strided((2, 1, 2), (1, 2, 2))
    x = jagged.from_lengths(values, [2])
    x[0] *= 2
    assert_close(x, [[[[2, 6]], [[4, 8]]]])


def test_flatten_keeps_two_ragged_axes_of_size_1_in_place():
    x = jagged.from_lengths(tensor([[[1.0], [2.0]]]), [1]).permute(0, 2, 3, 1)  # [B, 2, 1, j]
    pairs = x[..., None] * x[..., None, :]
    assert (pairs.flatten(1, 2) + pairs.squeeze(2)).tolist() == [[[[2.0]], [[8.0]]]]


def test_a_row_of_a_slice_of_a_slice_is_edited_in_inference_mode():
    with torch.inference_mode():
        base = rows()
        base[:, 1:][:, 1:][0] *= 10
        assert_close(base, [[1, 2, 30], [4, 5]])


@pytest.mark.parametrize("slices", [1, 2])
def test_a_function_that_saved_a_base_notices_an_edit_of_a_detached_slice(slices):
    base = rows().requires_grad_() * 1
    loss, part = Squared.apply(base).sum(), base
    for _ in range(slices):
        part = part[:, 1:]
    part.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("lengths", [[3], [2, 1]])
@pytest.mark.parametrize("features", [(1,), (1, 2)])
def test_flatten_gives_the_values_of_time_first_rows_however_many_there_are(lengths, features):
    values = torch.randn(3, *features)
    flat = jagged.from_lengths(values, lengths).transpose(0, 1).flatten(0, 1)
    assert not isinstance(flat, jagged.JaggedTensor) and flat.tolist() == values.tolist()


@pytest.mark.parametrize("take", [lambda x: x.values(), lambda x: x[:, 0], lambda x: x.view(-1)])
def test_values_with_history_refuse_an_edit_through_a_view_that_was_taken_without_gradients(take):
    values = tensor([1.0, 2.0, 3.0], requires_grad=True)
    x = jagged.from_lengths(values, [2, 1])
    with torch.no_grad():
        time_first = x.T
    with pytest.raises(RuntimeError, match=r"in-?place"):
        take(time_first).mul_(2)
    assert values.tolist() == [1, 2, 3]


def test_values_that_were_refused_do_not_stand_in_the_way_of_an_edit():
    base = rows(requires_grad=True)[..., None] + 1
    part = base[:, 1:]
    (stale,) = part.unbind(2)
    part.mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        stale.values()
    with torch.no_grad():
        base.neg_()
    assert_close(base.detach()[..., 0], [[-2, -6, -8], [-5, -12]])
