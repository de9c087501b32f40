"""Indexing under `torch.compile`: sizes that the graph knows, sizes that it reads, and graph breaks."""

import pytest
import torch
import torch.nn.functional as F

from jagged import testing
from tests.oracle import random_rows, tensor


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(function, **options):
    x = random_rows([3, 2, 4], 2, requires_grad=True)
    found, expected = torch.compile(function, backend="aot_eager", **options)(x), function(x)
    testing.assert_close(found, expected)
    testing.assert_close(*(torch.autograd.grad((result**2).sum(), x)[0] for result in (found, expected)))


def test_operators_with_known_sizes_stay_in_the_graph():
    def model(x):
        x = F.pad(x.flip(0, 1).roll(1, 1), (0, 0, 2, -1), value=1.0).repeat(2, 1, 1)
        x = x.scatter_add(1, x.argsort(1), x)
        x[:, 0] = x[:, -1] + x.topk(2, 1).values[:, 1]
        x[x < 0] = 0.5
        return x

    assert_compiles(model, fullgraph=True, dynamic=True)


def test_other_operators_break_the_graph():
    order = tensor([2, 0, 2])

    def model(x):
        return (x[order][1:] * 2)[:, 1:].sin().diff(dim=1)

    assert_compiles(model)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        assert_compiles(model, fullgraph=True)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_edits_of_a_slice_reach_the_base(fullgraph):
    def model(x):
        hidden = x * 2
        hidden[:, 1:].mul_(3)
        hidden[:, :-1].contiguous().zero_()
        hidden[:, 2:] += 1
        hidden[:, 0] += 4
        return hidden

    assert_compiles(model, fullgraph=fullgraph)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_edits_of_the_base_reach_a_slice(fullgraph):
    def model(x):
        hidden = x * 2
        tail = hidden[:, 1:]
        hidden += 1
        return tail * 3

    x = random_rows([3, 0, 4], 2)
    found = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)(x)
    testing.assert_close(found, [(row[1:] * 2 + 1) * 3 for row in x.unbind()])


@pytest.mark.parametrize("use", [lambda hidden: hidden * 3, lambda hidden: hidden], ids=["read", "returned"])
def test_an_edit_of_a_column_is_not_lost_in_silence(use):
    def model(x):
        hidden = x * 2
        hidden[:, 0].zero_()
        return use(hidden)

    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(random_rows([3, 2], 2)).sum()


def test_an_edit_of_a_column_of_an_input_is_not_lost_in_silence():
    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        torch.compile(lambda x: x[:, 0].zero_(), backend="aot_eager", fullgraph=True)(random_rows([3, 2], 2))


def test_a_slice_enters_and_leaves_a_graph():
    x = random_rows([3, 2], 2, requires_grad=True)
    half, tripled = torch.compile(lambda y: (y.mT[:, 0], y * 3), fullgraph=True, backend="aot_eager")(x[:, 1:])
    (half.sum() + tripled.sum()).backward()
    assert x.grad.tolist() == [[[0, 0], [4, 3], [4, 3]], [[0, 0], [4, 3]]]
    with torch.no_grad():
        half.zero_()
    assert x[:, 1:, 0].count_nonzero() == 0 and x[:, 0].all()


def test_a_slice_whose_base_stays_in_the_graph_refuses_edits():
    tail = torch.compile(lambda x: (x * 2)[:, 1:], fullgraph=True, backend="aot_eager")(random_rows([3, 2], 2))
    with pytest.raises(NotImplementedError, match="base is outside the compiled graph"):
        tail.zero_()


def test_a_slice_takes_in_earlier_edits_as_it_enters_a_graph():
    x, triple = random_rows([3, 2], 2), torch.compile(lambda tail: tail * 3, fullgraph=True, backend="aot_eager")
    tail = x[:, 1:]
    for _ in range(3):
        x += 1
        testing.assert_close(triple(tail), [row[1:] * 3 for row in x.unbind()])
    x[:, 0].zero_()
    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        triple(tail)


def test_a_whole_graph_reads_the_size_of_a_row():
    assert_compiles(lambda x: x[1].sum(0) * x + x[-1].mean(0), fullgraph=True)
