"""Each expression in the table of other libraries' products, against that operator's definition on one row."""

import pathlib
import re

import pytest
import torch
import torch.nn.functional as F

import jagged
from tests.oracle import gradients, randn

PAGE = (pathlib.Path(__file__).parents[3] / "docs" / "products.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^\| (`.*) \| `(.*)` \|$", PAGE.partition("## FBGEMM")[2], re.MULTILINE))

# For one row of length L, by sums of products. Heads come first.
DEFINITIONS = {
    "`jagged_dense_bmm`": "(X[:, :, None] * dense).sum(1)",
    "`jagged_dense_bmm_broadcast_add`": "(X[:, :, None] * dense).sum(1) + bias",
    "`jagged_jagged_bmm`": "(X[:, :, None] * Y[:, None]).sum(0)",
    "`batched_dense_vec_jagged_2d_mul`": "torch.stack([(v[h, :L, None] * X.chunk(H, 1)[h]).sum(0) for h in range(H)])",
    "`jagged_jagged_bmm_jagged_out`": "dots(X, Y)",
    "`array_jagged_bmm_jagged_out`": "mix(A, V)",
    "`jagged2_softmax`": "A.exp() / A.exp().sum(1, keepdim=True)",
    "`jagged2_softmax` with `transpose`": "A.exp() / A.exp().sum(0, keepdim=True)",
    "`jagged2_to_padded_dense`": "F.pad(A, (0, M - L, 0, M - L), value=padding_value)",
    "`jagged_self_substraction_jagged_out`": "X[a[:-1]] - X[b[1:]]",
    "`jagged_flash_attention_basic`": "mix(dots(Q, K).softmax(1) / M, V)",
    "`jagged_flash_attention_basic` with `use_mask`": "mix(dots(Q, K).softmax(1) / M * (b >= a), V)",
    "`multi_head_jagged_flash_attention`, on `[B, H, j, D]`": "mix(dots(Q, K).softmax(2) / M, V)",
    "`jagged_dense_flash_attention`": "mix((dots(Q, dense.T) + attn_bias[:L]).softmax(0).T, V)",
    "`hstu_mha`, on `[B, H, j, D]`": "mix(F.silu(alpha * dots(Q, K)) / M * (b <= a), V)",
}


def dots(queries, keys):
    return (queries[..., :, None, :] * keys[..., None, :, :]).sum(-1)


def mix(weights, values):
    return (weights[..., None] * values[..., None, :, :]).sum(-2)


def test_every_line_has_a_definition():
    assert list(RECIPES) == list(DEFINITIONS)


@pytest.mark.parametrize("operator", RECIPES)
def test_recipe(operator):
    lengths, features = [4, 0, 2], (2, 4) if "[B, H" in operator else (4,)
    shapes = dict.fromkeys("XYQKV", (6, *features)) | {"A": (20,)}
    shapes |= {"dense": (3, 4, 3), "bias": (3, 3), "attn_bias": (3, 5, 3), "v": (6, 5)}
    leaves = {name: randn(*shape, requires_grad=True) for name, shape in shapes.items()}
    common = {"torch": torch, "F": F, "dots": dots, "mix": mix, "B": 3, "H": 2, "M": 5, "alpha": 0.3}
    common["padding_value"] = -1.0

    names = {name: jagged.from_lengths(leaves[name], lengths).movedim(1, -2) for name in "XYQKV"}
    names["A"] = (names["X"] @ names["X"].mT).with_values(leaves["A"])
    found = eval(RECIPES[operator], common | leaves | names)
    found = list(found.chunk(3) if "vec" in operator else found.unbind())

    rows = {name: [row.movedim(0, -2) for row in leaves[name].split(lengths)] for name in "XYQKV"}
    rows["A"] = [flat.view(side, side) for flat, side in zip(leaves["A"].split([16, 0, 4]), lengths, strict=True)]
    rows["v"] = leaves["v"].chunk(3)
    expected = []
    for row, length in enumerate(lengths):
        places = torch.arange(length, device=leaves["A"].device)
        own = {name: parts[row] for name, parts in (leaves | rows).items()}
        expected.append(eval(DEFINITIONS[operator], common | own | {"L": length, "a": places[:, None], "b": places}))

    torch.testing.assert_close(found, expected)
    weights = [torch.randn_like(row) for row in expected]
    torch.testing.assert_close(*(gradients(parts, weights, list(leaves.values())) for parts in (found, expected)))
