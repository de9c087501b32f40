"""Each expression in the table of other libraries' operators, against that operator's definition."""

import pathlib
import re

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import testing
from tests.oracle import randn, tensor

PAGE = (pathlib.Path(__file__).parents[3] / "docs" / "indexing.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^\| (`.*) \| `(.*)` \|$", PAGE.partition("## FBGEMM")[2], re.MULTILINE))

# Here X, Y and `joined` are lists of rows. A list stands for rows.
DEFINITIONS = {
    "`jagged_to_padded_dense`, `jagged_1d_to_dense`, `jagged_2d_to_dense`": (
        "torch.stack([F.pad(x, (0, 0, 0, S - len(x)), value=padding_value) for x in X])"
    ),
    "`dense_to_jagged`": "[d[: len(x)] for x, d in zip(X, dense)]",
    "`jagged_dense_elementwise_add`": (
        "torch.stack([torch.cat([x + d[: len(x)], d[len(x) :]]) for x, d in zip(X, dense)])"
    ),
    "`jagged_dense_elementwise_add_jagged_output`": "[x + d[: len(x)] for x, d in zip(X, dense)]",
    "`jagged_dense_dense_elementwise_add_jagged_output`": "[x + d[: len(x)] for x, d in zip(X, dense + other)]",
    "`jagged_dense_elementwise_mul`": "[x * d[: len(x)] for x, d in zip(X, dense)]",
    "`jagged_softmax`": "[x.softmax(0) for x in X]",
    "`batched_dense_vec_jagged_2d_mul`": (
        "torch.stack([v[i * H + h, : len(x)] @ x.chunk(H, 1)[h] for i, x in enumerate(X) for h in range(H)])"
    ),
    "`jagged_index_select`": "[X[i] for i in indices]",
    "`jagged_slice`": "[x[s : s + n] for x, s in zip(X, start)]",
    "`masked_select_jagged_1d`": "[x[m] for x, m in zip(X, mask.split([len(x) for x in X]))]",
    "`dense_jagged_cat_jagged_out`": "[torch.cat([d[:1], x]) for x, d in zip(X, dense)]",
    "`concat_2D_jagged`": "[torch.cat([x, y]) for x, y in zip(X, Y)]",
    "`concat_2D_jagged`, the right side's first `n` in front": "[torch.cat([y[:n], x, y[n:]]) for x, y in zip(X, Y)]",
    "`split_2D_jagged`": "[j[: len(x)] for x, j in zip(X, joined)], [j[len(x) :] for x, j in zip(X, joined)]",
    "`split_2D_jagged`, the right side's first `n` in front": (
        "[j[n : n + len(x)] for x, j in zip(X, joined)],"
        "[torch.cat([j[:n], j[n + len(x) :]]) for x, j in zip(X, joined)]"
    ),
}


def test_every_line_has_a_definition():
    assert list(RECIPES) == list(DEFINITIONS)


@pytest.mark.parametrize("operator", RECIPES)
def test_recipe(operator):
    lengths = {"X": [4, 0, 2], "Y": [2, 3, 5], "joined": [6, 3, 7]}
    rows = {name: [randn(length, 4) for length in sizes] for name, sizes in lengths.items()}
    names = {"torch": torch, "F": F, "jagged": jagged, "B": 3, "H": 2, "S": 3, "n": 2, "padding_value": -1.0}
    names |= {"dense": randn(3, 5, 4), "other": randn(3, 5, 4), "v": randn(6, 5), "mask": randn(6) > 0}
    names |= {"indices": tensor([2, 0, 2]), "start": tensor([1, 0, 1])}
    found = eval(RECIPES[operator], names | {name: jagged.from_rows(parts) for name, parts in rows.items()})
    expected = eval(DEFINITIONS[operator], names | rows)
    for pair in zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]:
        testing.assert_close(*pair)
