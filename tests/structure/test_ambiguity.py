"""A dense operand that could be one for each row or one for each position is refused, and both spellings work."""

import pytest
import torch

from jagged import testing
from tests.oracle import randn, random_rows

DOUBT = r"could have an entry for each of the \d rows.*dense\[:, None\].*dense\[None\]"


@pytest.mark.parametrize("lengths", [[2, 1, 2], [3, 1, 2], [5, 1, 2]], ids=["more rows", "as many", "fewer"])
@pytest.mark.parametrize(
    "source",
    [
        "x - x.mean(1)",
        "x.clone().div_(x.max(1).values)",
        "torch.where(x > 0, x, x[:, 0])",
        "x[..., 0] / x.lengths()",
        "x.transpose(1, 2)[:, 0] - x[..., 0].sum(1)",
        "(x @ x.mT) * x[..., 0].sum(1)",
    ],
)
def test_a_result_for_each_row_is_never_read_as_positions(source, lengths):
    with pytest.raises(ValueError, match=DOUBT):
        eval(source, {"torch": torch, "x": random_rows(lengths, 4)})


def test_the_two_spellings_give_the_two_meanings():
    x, dense = random_rows([2, 1, 2], 4), randn(3, 4)
    with pytest.raises(ValueError, match=DOUBT):
        x - dense
    testing.assert_close(x - dense[:, None], [row - own for row, own in zip(x, dense, strict=True)])
    testing.assert_close(x - dense[None], [row - dense[: len(row)] for row in x])


def test_channels_first_is_refused_only_if_both_readings_fit():
    x = random_rows([2, 1, 2], 3).mT
    with pytest.raises(ValueError, match=DOUBT):
        x - x.mean(2)
    table = randn(3, 9)
    testing.assert_close(x - table, [row - table[:, : row.size(1)] for row in x])


def test_a_table_cut_to_the_bound_is_one_at_any_number_of_rows():
    x, table = random_rows([3, 1, 2], 4), randn(9, 4)
    testing.assert_close(x + table[: x.size(1)], [row + table[: len(row)] for row in x])


def test_an_attention_mask_is_always_one_of_positions():
    x, mask = random_rows([2, 1, 2], 4), randn(3, 3)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = [attend(row, row, row, mask[: len(row), : len(row)]) for row in x]
    testing.assert_close(attend(x, x, x, mask.requires_grad_()), expected)


def test_the_compiler_refuses_it_too():
    with pytest.raises(Exception, match=DOUBT):
        torch.compile(lambda x: x - x.mean(1), backend="eager")(random_rows([3, 1, 2], 4))
