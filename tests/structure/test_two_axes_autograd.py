"""Two ragged axes under autograd and the compiler."""

import operator

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import testing
from tests.oracle import COMPILER, randn, random_rows
from tests.rules.cases.pairs import scores
from tests.structure.test_two_axes import attend, operands, row_by_row


def leaf():
    return scores(*operands()).requires_grad_()


def test_second_derivatives():
    def function(first, second, table):
        x, z = jagged.from_lengths(first, [2, 0, 1]), jagged.from_lengths(second, [1, 1, 2])
        square = scores(x, x)
        square = (square * table + square.mT[:, :1].expand_as(square) + table).sin()
        return *(part.values() for part in attend(x, z, table)), square.to_dense()

    leaves = [randn(*shape, requires_grad=True) for shape in ((3, 4), (4, 4), (2, 2))]
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("form", ["pairs", "transposed", "padded"])
def test_a_gradient_in_any_form(form):
    x, z = operands()
    s, grad = leaf(), scores(z, x).mT if form == "transposed" else scores(x, z).cos()
    for _ in range(2):
        (s * 2).backward(grad.to_dense(torch.nan) if form == "padded" else grad)
    testing.assert_close(s.grad, grad * 4)
    s.grad = None
    s.mT.clone().backward(grad.mT)
    testing.assert_close(s.grad, grad)


def test_a_gradient_that_does_not_fit():
    x, z = operands()
    with pytest.raises(ValueError, match="backward along axis 2: row 0 has length 3 on the left and 2"):
        leaf().backward(scores(z, x))
    with pytest.raises(ValueError, match="differ in their number of ragged axes"):
        leaf().backward(x)


def test_hooks_and_retained_gradients():
    s, seen = leaf(), []
    inner = s.exp()
    inner.register_hook(lambda grad: seen.append(grad) or grad * 2)
    inner.retain_grad()
    (inner.sum() + inner.mT.sum()).backward()
    testing.assert_close(seen[0], torch.full_like(s, 2))
    testing.assert_close(inner.grad, seen[0] * 2)
    testing.assert_close(s.grad, inner * 4)


def test_edits_through_views_are_followed():
    def edit(s):
        s = s * 1
        s[:, 0].mT.mul_(s[:, 1].mT.exp())
        s[:, 1:] = 3
        return s.sin()

    s = leaf()
    expected = row_by_row(edit, s)
    testing.assert_close(edit(s), expected)
    testing.assert_close(*(torch.autograd.grad(sum(row.sum() for row in rows), s)[0] for rows in (edit(s), expected)))


def test_edits_that_autograd_would_miss_are_refused():
    with pytest.raises(RuntimeError, match="leaf"):
        leaf().mul_(2)
    weights = leaf().softmax(-1)
    weights.masked_fill_(weights < 0.5, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        weights.sum().backward()


def test_dispatch_alone_refuses_a_padded_derivative():
    s, (x, z) = leaf(), operands(requires_grad=True)
    with torch._C.DisableTorchFunctionSubclass():
        table = randn(1, 4, 4, requires_grad=True)
        for call in (lambda: s.mean(-1), lambda: s.sum(2), lambda: s * table, lambda: scores(x, z)):
            with pytest.raises(NotImplementedError, match="with gradients"):
                call()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def block(s):
        return (s.softmax(2) * s.mT.sum(2, keepdim=True).mT).tril()

    s = leaf()
    checkpoint(block, s, use_reentrant=reentrant).square().sum().backward()
    testing.assert_close(s.grad, torch.autograd.grad(block(s).square().sum(), s)[0])


def test_anomaly_detection():
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="returned nan"):
        (leaf().mT * torch.nan).sum().backward()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_attention_written_out_is_one_graph_for_every_batch(fullgraph):
    def attend(x):
        q, length = x.unflatten(2, (2, 3)).transpose(1, 2), x.size(1)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        return (q @ q.mT / 2).masked_fill(future, -torch.inf).softmax(-1) @ q

    torch.compiler.reset()
    counter = CompileCounterWithBackend(COMPILER)
    compiled = torch.compile(attend, backend=counter, fullgraph=fullgraph)
    for lengths in ([3, 0, 7, 5], [4, 9, 2, 8]):
        x = random_rows(lengths, 6, requires_grad=True)
        results = compiled(x), attend(x)
        testing.assert_close(*results)
        testing.assert_close(*(torch.autograd.grad(result.square().sum(), x)[0] for result in results))
    assert counter.frame_count == 1 and any(node.target is operator.matmul for node in counter.graphs[0].graph.nodes)


def test_a_compiled_graph_takes_and_returns_pairs():
    def block(s, table):
        return (s * table).softmax(-1)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, table = torch.compile(block, backend=counter, fullgraph=True, dynamic=True), randn(16, 16)
    square = random_rows([3, 0, 5, 2], 6)
    for x, z in [(square, square), *((random_rows([n, 0, 7], 6), random_rows([9, 4, n], 6)) for n in (5, 6))]:
        s, transposed = scores(x, z).requires_grad_(), scores(z, x).mT
        results = compiled(s, table), block(s, table)
        testing.assert_close(*results)
        testing.assert_close(*(torch.autograd.grad((transposed * result).sum(), s)[0] for result in results))
    assert counter.frame_count == 2  # one for square matrices, and one for the others
