"""Reshapes find the batch and ragged axes, also among sizes that happen to be equal."""

import math

import pytest
import torch
import torch.nn.functional as F

import jagged
from tests.oracle import gradients, randn, random_rows
from tests.rules.shape import reshapes

pytestmark = pytest.mark.usefixtures("references")


@pytest.fixture
def references():
    with jagged.backend("torch"):
        yield


def padded(x):
    return x.to_dense(math.nan) if isinstance(x, jagged.JaggedTensor) else x


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_a_random_reshape_gives_what_it_gives_on_each_row(first):
    refused = 0
    for case in map(reshapes.draw, range(first, first + 200)):
        x, values = case.operand()
        try:
            found = x.reshape(case.shape(x))
        except (NotImplementedError, ValueError) as error:
            assert any(words in str(error) for words in ("which mixes", "could be the -1", "could count")), case
            refused += 1
            continue
        expected = case.expected(values)
        if isinstance(found, jagged.JaggedTensor):
            torch.testing.assert_close(padded(found), expected, equal_nan=True, msg=str(case))
        else:  # with one row, or one position, the sizes are also those of flattened values
            expected = expected[~expected.isnan()].view(found.shape)
            torch.testing.assert_close(found, expected, msg=str(case))
        weights = randn(*expected.shape)
        torch.testing.assert_close(
            gradients([found], [weights], [values]), gradients([expected.nan_to_num()], [weights], [values])
        )
    assert refused < 20


def attend_by_bmm(x):
    B, T, C = x.shape
    q = x.view(B, T, -1, 2).transpose(1, 2).reshape(B * C // 2, T, 2)
    mixed = torch.baddbmm(q[:, None, :, 0], q, q.mT).softmax(-1).bmm(q)
    return mixed.view(B, C // 2, T, 2).transpose(1, 2).reshape(B, T, C)


def attend_time_first(x):
    x = x.transpose(0, 1).contiguous()
    T, B, C = x.shape
    q, k = x.view(T, B * C // 2, 2).transpose(0, 1), x.view(-1, B * C // 2, 2).transpose(0, 1)
    return F.scaled_dot_product_attention(q, k, k).transpose(0, 1).contiguous().view(T, B, C).transpose(0, 1)


def channels_apart(x):
    B, T, C = x.shape
    return F.conv1d(x.mT.reshape(B * C, 1, T), x.new_ones(1, 1, 3), padding=1).view(B, C, -1) + x.mT


MODELS = {
    "bmm": attend_by_bmm,
    "time first": attend_time_first,
    "channels apart": channels_apart,
    "unit axes before": lambda x: x[..., 0].view(len(x), 1, 1, -1).cumsum(3),
    "features in the rows": lambda x: x.mT.flatten(1).cumsum(1),
}


@pytest.mark.parametrize("lengths", [[4, 1, 3], [4, 4, 2, 1], [2, 1], [3], [1], [1, 1], [1, 0], [2, 0, 4]], ids=str)
@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_equal_sizes_mislead_no_model(model, channels, lengths):
    x = random_rows(lengths, channels, requires_grad=True)
    result = model(x)
    assert isinstance(result, jagged.JaggedTensor)
    found = [row for row, length in zip(result.unbind(), lengths, strict=True) if length]
    assert sum(row.numel() for row in found) == result.values().numel()
    expected = [model(row[None])[0] for row in x.unbind() if len(row)]
    torch.testing.assert_close(found, expected)
    weights = [randn(*row.shape) for row in found]
    jagged.testing.assert_close(*(gradients(rows, weights, [x])[0] for rows in (found, expected)))


def test_heads_merge_and_part_without_rows():
    x = jagged.from_lengths(randn(0, 4), [], 3)
    B, T, _ = x.shape
    q = x.view(B, T, 2, 2).transpose(1, 2).reshape(B * 2, T, 2)
    assert q.softmax(1).view(B, 2, T, 2).sum(2).shape == (0, 2, 2)


@pytest.mark.parametrize("length", [3, 4])
def test_a_view_does_not_transpose(length):
    x = random_rows([length, 2], 4)
    B, T, C = x.shape
    for shape in [(B, C, T), (B, C, -1), (B, 2, T, 2)]:
        with pytest.raises((NotImplementedError, ValueError), match=r"which mixes|could be the -1"):
            x.view(shape)


@pytest.mark.parametrize(
    "split",
    [
        lambda x: x.view(len(x), -1, 4, 2),
        lambda x: x.view(len(x), x.size(1) // 4, 8),
        lambda x: x.mT.reshape(len(x), 2, -1, 4),
        lambda x: x.unflatten(1, (4, -1)),
    ],
)
def test_patches_need_every_length_to_divide(split):
    for lengths in ([4, 0, 4], [8, 4, 12]):
        x = random_rows(lengths, 2)
        rows = list(zip(split(x).unbind(), x.unbind(), strict=True))
        assert all(found.numel() == row.numel() for found, row in rows)
        assert all(torch.equal(found, split(row[None])[0]) for found, row in rows if len(row))
    for lengths in ([4, 3], [8, 3]):
        with pytest.raises(ValueError, match="row 1 has length 3, but this shape needs a multiple of 4"):
            split(random_rows(lengths, 2))


def test_a_plain_bound_beside_minus_one():
    x = random_rows([3, 1, 2])
    assert x.view(3, x.max_len, -1).lengths().tolist() == [3, 1, 2]
    x = random_rows([3, 0, 3])  # which three chunks would fit too
    with pytest.raises(ValueError, match="could be the -1 or the 3"):
        x.view(3, 3, -1)


def test_flattened_values_become_groups_again():
    x = random_rows([3, 1, 2, 5], 2).unflatten(0, (2, 2))
    flat = x.view(-1, 2).sin()
    assert torch.equal(flat.view(2, 2, -1, 2), x.sin()) and torch.equal(flat.view_as(x), x.sin())


def test_swapped_sizes_are_not_taken_for_patches():
    x = random_rows([2, 4], 3)
    B, T, C = x.shape
    with pytest.raises(NotImplementedError, match="use transpose"):
        x.view(T, B, C)


def test_only_flattened_values_take_the_shape_of_a_time_first_tensor():
    x = random_rows([3, 3], 2).transpose(0, 1)
    assert torch.equal(x.reshape(-1, 2).sin().view_as(x), x.sin())
    with pytest.raises(NotImplementedError, match="with_values"):
        x.to_dense().reshape(-1, 2).view_as(x)
