"""A graph takes and returns tensors of every structure."""

import pytest
import torch

from tests.structure.structures import STRUCTURES


@pytest.mark.parametrize(
    ("structure", "dim"),
    [
        ("heads in a group", 2),
        ("swapped groups, merged", 1),
        ("scores with heads in the batch", 2),
        ("three ragged axes", 1),
        ("rows of rows", 2),
    ],
)
def test_a_graph_takes_and_returns_it(structure, dim):
    def block(x):
        return x.sin().softmax(dim)

    torch.compiler.reset()
    x = STRUCTURES[structure]().detach().requires_grad_()
    results = torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x)
    torch.testing.assert_close(*(result.to_dense(7) for result in results))
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x)[0].to_dense(7) for result in results))


def test_tensors_in_a_list_keep_their_structure():
    def join(x):
        return torch.cat([x, x.sum(-1, keepdim=True)], -1)

    torch.compiler.reset()
    x = STRUCTURES["scores"]()
    assert torch.equal(torch.compile(join, backend="aot_eager")(x), join(x))
