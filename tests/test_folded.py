"""Folded values keep the shape and the memory that their wrapper describes."""

import pytest
import torch

from tests.oracle import randn, random_rows

LENGTHS = [3, 0, 2]


def test_an_out_that_fits_reaches_the_rows():
    x, dense = random_rows(LENGTHS, 2), randn(5, 2)
    folded = x.view(-1, 2)
    assert torch.add(dense, 1, out=folded) is folded
    assert torch.equal(x.values(), dense + 1)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("shape", [(7, 3), (2, 5), (3,)])
@pytest.mark.parametrize(
    "write",
    [
        lambda dense, out, other: torch.add(dense, 1, out=out),
        lambda dense, out, other: torch.cat([dense], out=out),
        lambda dense, out, other: torch.sort(dense, out=(out, other)),
    ],
    ids=["add", "cat", "sort"],
)
def test_an_out_that_does_not_fit_is_refused_and_keeps_its_shape(write, shape):
    x = random_rows(LENGTHS, 2)
    outs = x.view(-1, 2), x.long().view(-1, 2)
    with pytest.raises(ValueError, match=r"does not fit `out`, \[5, 2\]"):
        write(randn(*shape), *outs)
    for out in outs:
        assert out.fill_(1).tolist() == [[1, 1]] * 5
    assert x.sum() == 10


@pytest.mark.parametrize("source", ["folded.data = dense", "folded.set_(dense)", "folded.resize_(7)"])
def test_replacing_the_memory_is_refused(source):
    x = random_rows(LENGTHS, 2)
    folded = x.view(-1, 2)
    with pytest.raises(NotImplementedError, match="folded values"):
        exec(source, {"folded": folded, "dense": randn(5, 2)})
    assert folded.tolist() == x.values().tolist()


def test_a_dense_tensor_takes_folded_values_as_its_data():
    x, dense = random_rows(LENGTHS, 2), randn(3)
    dense.data = x.view(-1, 2)
    assert torch.equal(dense + 1, x.values() + 1)


def test_a_gradient_with_respect_to_folded_values_from_a_jagged_output():
    folded = random_rows(LENGTHS, 2, requires_grad=True).view(-1, 2) * 2
    output = folded.sin().view(3, 3, 2)
    torch.testing.assert_close(torch.autograd.grad(output, folded, torch.ones_like(output))[0], folded.cos())
