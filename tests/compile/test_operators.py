"""The table of cases under `torch.compile`, forward and backward, against the dense operator on each row.

A case takes a second to trace, so a CPU gets every fifth one, unless the Hypothesis profile is `thorough`. A GPU gets
all of them, through Inductor.
"""

import pytest
import torch
from hypothesis import settings
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from jagged import JaggedTensor, testing
from tests.oracle import COMPILER, DEVICE
from tests.rules.cases._check import check, results_of
from tests.rules.cases._graph_breaks import SIZE_DEPENDS_ON_DATA, TORCH_CANNOT, WHOLE
from tests.rules.cases.pairs import SHORT

IS_THOROUGH = DEVICE == "cuda" or settings().max_examples > settings.get_profile("quick").max_examples
# They differ in rows, total and bound, and no size is 1, which torch always sets apart.
BATCHES = [[3, 0, 17, 9], [4, 11, 0, 3, 3, 2, 8, 1], [13, 2, 4]]
FAMILIES_WITH_VIEWS = {"indexing", "pairs", "views"}
VARYING_AXES = {"c": [0], "cut": [0], "d": [0, 1], "table": [0], "square": [0, 1], "grid": [0, 2, 3]}
pytestmark = pytest.mark.filterwarnings("error:a graph runs uncompiled")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def sample(cases):
    return cases if IS_THOROUGH else cases[::5]


def mark_varying(name, operand):
    """What a second batch would tell the compiler, at the price of a second graph."""
    if isinstance(operand, JaggedTensor):
        torch._dynamo.maybe_mark_dynamic(operand, operand._layout.axes[0])
        for inner in operand.__tensor_flatten__()[0]:
            if "offsets" in inner or inner == "_starts":
                torch._dynamo.maybe_mark_dynamic(getattr(operand, inner), 0)
    elif name in VARYING_AXES:
        torch._dynamo.maybe_mark_dynamic(operand, VARYING_AXES[name])


def copy_of(result):
    if isinstance(result, tuple):
        return tuple(copy_of(item) for item in result)
    return result.clone() if isinstance(result, torch.Tensor) else result


class Compiled:
    """A case's expression as a compiled function. Tensors with two ragged axes enter it as arguments."""

    def __init__(self, case, **options):
        self.case, self.options, self.function = case, options, None
        self.expression, self.made = case.expression, {}
        for name, call in (SHORT | {"h": "gaps(x, y)"}).items() if case.family == "pairs" else ():
            if call in self.expression:
                self.expression, self.made[name] = self.expression.replace(call, name), call

    def __call__(self, names):
        operands = {name: operand for name, operand in names.items() if name in self.case.names}
        operands |= {name: self.case.evaluate(call, names) for name, call in self.made.items()}
        for item in operands.items() if self.options.get("dynamic", True) else ():
            mark_varying(*item)
        # A returned view is taken after the graph, so only its copy shows what the graph made of it.
        copies = "copy_of(result)" if self.case.family in FAMILIES_WITH_VIEWS else "None"
        source = f"lambda {', '.join(operands)}: (result := ({self.expression}), {copies})"
        self.function = self.function or eval(source, self.case.scope | {"copy_of": copy_of})
        result, copy = torch.compile(self.function, **self.options)(**operands)
        if copy is None:
            return result
        for pair in zip(results_of(result), results_of(copy), strict=True):
            if torch.is_tensor(pair[0]):
                testing.assert_close(*pair, equal_nan=True)
        return copy

    def graphs(self):
        return len(_debug_get_cache_entry_list(self.function.__code__))


@pytest.mark.parametrize("case", sample(WHOLE), ids=str)
def test_one_graph_serves_every_batch(case):
    compiled = Compiled(case, fullgraph=True, backend=COMPILER)
    for lengths in BATCHES:
        check(case, lengths, evaluate=compiled)
    assert compiled.graphs() == 1


@pytest.mark.parametrize("case", sample(SIZE_DEPENDS_ON_DATA), ids=str)
def test_a_size_that_depends_on_data_breaks_the_graph(case):
    assert case.reads
    refusals = torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError
    with pytest.raises(refusals, match=r"depends on data|data-dependent|compiler\.disable"):
        check(case, BATCHES[0], evaluate=Compiled(case, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()
    check(case, BATCHES[0], evaluate=Compiled(case, backend="aot_eager"))


# Dynamo makes an iterator of `reversed`, on any tensor.
@pytest.mark.parametrize("case", sample([case for case in TORCH_CANNOT if "reversed" not in case.names]), ids=str)
def test_what_torch_cannot_make_dynamic_is_right_for_fixed_sizes(case):
    check(case, BATCHES[0], evaluate=Compiled(case, dynamic=False, backend="aot_eager"))
