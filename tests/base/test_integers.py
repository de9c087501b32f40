"""A 0-d tensor or a NumPy integer gives the result of a plain int, wherever the dense operator takes it for one."""

import ast
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, random_rows
from tests.rules.cases import TABLE, each
from tests.rules.cases._check import results_of
from tests.rules.cases._operands import Operands

MORE = each("""
    F.max_pool1d(xt, 2, 1, 1, 2, return_indices=True); F.lp_pool1d(xt, 2, 2, 1); F.adaptive_max_pool1d(xt, 2, True)
    F.avg_pool1d(F.pad(xt, (0, 2)), 2); F.pad(xt, pad=[2, 1], mode='reflect'); x.tensor_split((1, 2), 1); x.max(1)
    x.sum(axis=1); x.hsplit([2]); x.unfold(1, 2, 1); x.narrow(1, 1, 2); x.repeat_interleave(2, 1); x.topk(2, 1)
""")


class Integers(ast.NodeTransformer):
    """Puts `integer(...)` around each integer that is an argument of a call, alone or in a tuple or list."""

    def visit_Call(self, node):
        self.generic_visit(node)
        node.args = list(map(self.converted, node.args))
        for keyword in node.keywords:
            keyword.value = self.converted(keyword.value)
        return node

    def converted(self, node):
        if isinstance(node, (ast.Tuple, ast.List)):
            node.elts = list(map(self.converted, node.elts))
        elif ast.unparse(node).removeprefix("-").isdigit():
            return ast.Call(ast.Name("integer"), [node], [])
        return node


def parts_with_integers():
    for case in (*TABLE, *MORE):
        for part in case.parts:
            expression = ast.unparse(Integers().visit(ast.parse(part, mode="eval")))
            if "integer(" in expression:
                yield dataclasses.replace(case, expression=expression)


CASES = list(parts_with_integers())


def results(case, names, integer):
    torch.manual_seed(0)
    found = results_of(case.evaluate(case.expression, names | {"integer": integer}))
    items = [item for result in found for item in (result if isinstance(result, list) else [result])]
    return [item for item in items if isinstance(item, torch.Tensor)]


def bounds_of(x):
    return x._layout.bounds


def means_the_same_to_torch(case, alone, integer):
    try:
        torch.testing.assert_close(results(case, alone, integer), results(case, alone, int), equal_nan=True)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("integer", [torch.tensor, np.int64])
@torch.no_grad()
def test_every_case(integer):
    compared = 0
    for case in CASES:
        lengths = case.fit([5, 3, 4])
        # The CPU first: on a GPU, an index past a batch of one trips an assertion that ends all later CUDA calls.
        dense = (next(Operands(case, lengths, device=device).each_row()) for device in dict.fromkeys(["cpu", DEVICE]))
        if all(means_the_same_to_torch(case, alone, integer) for alone in dense):
            names = Operands(case, lengths).as_jagged()
            for found, expected in zip(results(case, names, integer), results(case, names, int), strict=True):
                testing.assert_close(found, expected, equal_nan=True, msg=str(case))
                if isinstance(found, JaggedTensor):
                    assert found.shape == expected.shape and {*map(type, bounds_of(found))} == {int}, str(case)
            compared += 1
    assert compared > len(CASES) / 2


def test_a_float_is_no_size():
    with pytest.raises(TypeError, match=r"pad: .* must be an integer, not of torch\.float32"):
        F.pad(random_rows([2, 1]), (0, torch.tensor(2.0)))


def test_compiled_sizes_stay_symbolic_and_tensors_are_read():
    graphs = []
    torch.compiler.reset()
    padded = torch.compile(
        lambda x, like: F.pad(x, (0, like.size(0))), backend=lambda g, _: graphs.append(g) or g, dynamic=True
    )
    by_tensor = torch.compile(lambda x, size: F.pad(x, (0, size)), backend="aot_eager")
    for size in (5, 6, 8):
        x = random_rows([4, 3, 2])
        for out in (padded(x, torch.empty(size)), by_tensor(x, torch.tensor(size)), by_tensor(x, np.int64(size))):
            assert out.max_len == 4 + size and out.lengths().tolist() == [4 + size, 3 + size, 2 + size]
    assert len(graphs) == 1
