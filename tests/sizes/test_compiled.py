"""Compiled code agrees with eager code on sizes, or leaves the frame to it, or raises."""

import pytest
import torch
from hypothesis import settings
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from jagged import JaggedTensor
from jagged.testing import assert_close, assert_rowwise
from tests.oracle import COMPILER, DEVICE, randn, random_rows
from tests.sizes import cases
from tests.sizes.cases import function_of, lines, operands

STRIDE = max(120 // settings().max_examples, 1)
OTHERS = lines(cases.ARITHMETIC, cases.SLICES, cases.TABLES, cases.SHAPES, cases.NOT_FOR_EMPTY_ROWS)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def check(run, *given, per_row=(), **options):
    """The eager backend would hide mistakes, as its graph reads sizes that know their rows."""
    compiled = torch.compile(run, **{"backend": "aot_eager", **options})
    assert_rowwise(
        lambda x, *others: (compiled if isinstance(x, JaggedTensor) else run)(x, *others),
        *given,
        per_row=per_row,
        tolerance=1e-6,
    )


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("expression", lines(cases.PREFIXES)[::STRIDE])
def test_prefixes_stay_in_one_graph(expression, dynamic):
    given = operands([3, 5, 2])
    check(function_of(expression), *given, per_row=[given[4]], fullgraph=True, dynamic=dynamic)


@pytest.mark.parametrize(("place", "expression"), list(enumerate(OTHERS[::STRIDE])))
def test_other_uses_agree(place, expression):
    given = operands([3, 5, 2])
    check(function_of(expression), *given, per_row=[given[4]], dynamic=None if place % 2 else False)


def positions(x):
    return torch.arange(x.size(1), device=DEVICE)


def across_a_break(x):
    T, table, where = x.size(1), positions(x), slice(x.size(1) // 2, None)
    torch._dynamo.graph_break()
    return x.sum(1) / T + (x * table.flip(0))[:, where].sum(1)


def in_a_checkpoint(x):
    T, table = x.size(1), positions(x)
    return checkpoint(lambda h: h / T, x, use_reentrant=False) + checkpoint(torch.flip, table, [0], use_reentrant=False)


def out_of_a_checkpoint(x):
    return x * checkpoint(positions, x, use_reentrant=False).flip(0)


def by_the_count(x):
    return x.sum(1) * (x.size(0) * x.size(1) != 15) + x.sum(1) / positions(x).size(0)


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("run", [across_a_break, in_a_checkpoint, out_of_a_checkpoint, by_the_count])
def test_sizes_that_travel(run, dynamic):
    check(run, random_rows([3, 5, 2]), dynamic=dynamic)


def test_fullgraph_names_the_cause():
    with pytest.raises(Unsupported, match="needs the size of a ragged axis for each row"):
        torch.compile(lambda x: x.sum(1) / x.size(1), backend="eager", fullgraph=True)(random_rows([3, 1]))
    x = random_rows([3, 1])
    assert_close(torch.compile(lambda x: x / x.max_len, backend="eager", fullgraph=True)(x), x / 3)


def test_a_compiled_block_takes_tables_and_the_batch_size():
    def block(x, table, mask, B):
        h = (x * table.cos()).view(B, x.size(1), 2, 2).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(h, h, h, mask)

    counter, weights = CompileCounter(), randn(9, 4, requires_grad=True)

    def model(compiled, x, weights):
        B, T, _ = x.shape
        mask = torch.ones(T, T, dtype=torch.bool, device=DEVICE).tril().expand(B, 1, T, T)
        return (compiled if isinstance(x, JaggedTensor) else block)(x, weights[:T], mask, B)

    for backend in counter, COMPILER:
        compiled = torch.compile(block, backend=backend, fullgraph=True)
        for lengths in [3, 5, 2], [6, 1, 4], [2, 2, 7]:
            assert_rowwise(model, compiled, random_rows(lengths, 4), weights)
        torch.compiler.reset()
    assert counter.frame_count == 2  # the tables' sizes become dynamic at their first change


@pytest.mark.parametrize("use", [lambda x, T, t: x / T, lambda x, T, t: x * t.flip(0), lambda x, T, t: x / t.size(0)])
def test_inputs_that_came_from_sizes(use):
    compiled = torch.compile(use, backend="eager")
    assert_rowwise(lambda x: compiled(x, x.size(1), positions(x)), random_rows([3, 5, 2]))


@pytest.mark.parametrize("dynamic", [None, False])
def test_what_dynamo_would_take_for_a_constant(dynamic):
    x, options = random_rows([3, 5, 2]), {"backend": COMPILER, "dynamic": dynamic}
    check(lambda x: x * torch.numel(positions(x)), x, **options)
    check(lambda x: torch.masked.mean(x, 1) + torch.masked.var(x, 1), x, **options)
    assert_close(torch.compile(lambda x: x * torch.numel(x), **options)(x), x * 10)
    assert_close(torch.compile(lambda x: x * int(x.size(1)), backend="eager", dynamic=dynamic)(x), x * 5)
    with pytest.raises(ValueError, match="differs from row to row"):
        torch.compile(lambda x: x * sum(positions(x)), **options)(x)
