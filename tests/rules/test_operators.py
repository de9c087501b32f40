"""The table of cases against the dense operator on each row alone: values and gradients."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged._rules.registry import implements
from jagged._tensor import rule_table
from jagged_kernels.common import tuning
from tests.oracle import DEVICE, randn, random_rows, tunings
from tests.rules.cases import TABLE, each
from tests.rules.cases._check import check
from tests.rules.cases._operands import Operands

BATCHES = testing.lengths(st.integers(1, 5), max_total=40)
# The rules for two ragged axes launch the kernels for one, many times a case. test_pairs.py interprets each route.
ON_ONE_AXIS = [case for case in TABLE if case.family != "pairs"]


@pytest.mark.parametrize("backend", ["triton", "torch"] if DEVICE == "cuda" else ["torch"], indirect=True)
@pytest.mark.parametrize("case", ON_ONE_AXIS, ids=str)
@settings(max_examples=settings().max_examples // 6)
@given(BATCHES, st.integers(0, 1))
@example([3, 0, 5, 2], 0)
@example([1, 0, 1], 0)
@example([6] * 6, 0)
@example([0, 0], 0)
def test_row_by_row(backend, case, lengths, slack):
    check(case, lengths, slack)


@pytest.mark.parametrize("backend", ["triton", "torch"] if DEVICE == "cuda" else ["torch"], indirect=True)
@pytest.mark.parametrize("case", [case for case in TABLE if case.family == "pairs"], ids=str)
@settings(max_examples=settings().max_examples // 10)
@given(BATCHES, st.integers(0, 1))
@example([3, 0, 5, 2], 1)
@example([1, 0, 1], 0)
def test_matrix_by_matrix(backend, case, lengths, slack):
    check(case, lengths, slack)


@pytest.mark.skipif(DEVICE == "cuda", reason="test_row_by_row runs the compiled kernels")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
class TestInTheInterpreter:
    """A launch takes a tenth of a second there, so each case gets one batch, and drawn batches get drawn cases."""

    @pytest.mark.parametrize("case", ON_ONE_AXIS, ids=str)
    def test_every_case(self, backend, case):
        check(case, [3, 0, 5], slack=1)

    @settings(max_examples=settings().max_examples * 2)
    @given(st.sampled_from(ON_ONE_AXIS), BATCHES, st.integers(0, 1), tunings)
    def test_drawn_cases(self, backend, case, lengths, slack, tiles):
        with tuning.forced(**tiles):
            check(case, lengths, slack)


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_inference_mode(case):
    check(case, [3, 1, 5, 2], context=torch.inference_mode, differentiate=False)


@pytest.mark.parametrize(
    "case", each("x * y + 1; (x * c).tanh() * v; x.mT[:, 1:].clone(); x.softmax(-1).sum(-1); (x * 1).mul_(y)"), ids=str
)
def test_dispatch_alone_differentiates_what_it_can(case):
    check(case, [3, 0, 5, 2], context=torch._C.DisableTorchFunctionSubclass)


@pytest.mark.parametrize(
    "case", each("x * d; table - x; torch.cat([x, c, y], 1); torch.cat([x, y], 2); x.sum(1)"), ids=str
)
def test_dispatch_alone_computes_but_refuses_a_padded_derivative(backend, case):
    @contextlib.contextmanager
    def without_gradients():
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            yield

    check(case, [3, 0, 5, 2], context=without_gradients, differentiate=False)
    with pytest.raises(NotImplementedError, match="with gradients"):
        check(case, [3, 0, 5, 2], context=torch._C.DisableTorchFunctionSubclass)


def tagged_functions():
    names = [name for name in dir(torch) if not name.startswith("_") and not name.endswith("_")]
    return [
        name for name in names if callable(getattr(torch, name)) and rule_table.is_pointwise(name) and name != "equal"
    ]


@pytest.mark.parametrize("name", tagged_functions())
def test_every_tagged_function_with_dense_operands(name):
    x, d = random_rows([3, 0, 2], 4).abs(), randn(3, 3, 4).abs()
    func, compared = getattr(torch, name), 0
    for convert in (lambda t: t, lambda t: (t * 3).long() + 1):
        for extra in ((), (d,), (d, d), (2,)):
            operands = [convert(item) if torch.is_tensor(item) else item for item in extra]
            flat = [item[x.mask()] if torch.is_tensor(item) else item for item in operands]
            try:
                expected = func(convert(x.values()), *flat)
            except (TypeError, RuntimeError, IndexError):
                continue
            if torch.is_tensor(expected) and expected.shape == x.values().shape and name != "rrelu":
                torch.testing.assert_close(func(convert(x), *operands).values(), expected, equal_nan=True)
                compared += 1
    if not compared:
        pytest.skip("takes none of these signatures")


def test_dropout_draws_once_for_each_value():
    x = torch.ones_like(random_rows([300, 0, 100], 8)).requires_grad_()
    dropped = F.dropout(x, 0.25)
    assert 0.2 < (dropped.values() == 0).double().mean() < 0.3
    testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)


@pytest.mark.parametrize(
    "case",
    each("""
    x @ x; F.linear(m, x); x.roll(1); xt.argmax(); x * x.transpose(0, 1)
    x.numpy(); x.__array__(); x.__dlpack__(); torch.func.grad(torch.mean)(x); x.diagflat()
    torch.add(x[0], 1, out=x); torch.kron(x, y); x.cumsum(0)
    """),
    ids=str,
)
def test_what_is_not_supported_says_so(case):
    with pytest.raises(
        NotImplementedError, match=r"JaggedTensor.*(to_dense|map_rows|x\.values|`out`|`dim`|autograd\.grad)"
    ):
        case.evaluate(case.expression, Operands(case, [3, 1, 2]).as_jagged())


def test_an_error_names_the_operator_that_was_called():
    with pytest.raises(NotImplementedError, match=r"^corrcoef is not supported"):
        torch.corrcoef(random_rows([3, 2]))


def test_operands_with_other_rows():
    x = random_rows([2, 5, 1], 3)
    with pytest.raises(ValueError, match="add: row 1 has length 5 on the left and 4 on the right"):
        x + random_rows([2, 4, 2], 3)
    with pytest.raises(ValueError, match="3 rows and the right 1"):
        x * random_rows([8], 3)
    with pytest.raises(ValueError, match="row 0 has length 2 on the left and 1"):
        x - random_rows([1, 1, 0], 3)
    with pytest.raises(ValueError, match="cannot be written into a dense tensor"):
        randn(3, 5, 3).add_(x)
    assert not torch.equal(x, jagged.from_lengths(x.values(), [2, 4, 2]))


def test_bounds_may_differ():
    x = random_rows([1, 0, 1], 3, requires_grad=True)
    y = JaggedTensor(randn(2, 3), x.offsets().int(), 7).requires_grad_()
    (x * y).sum().backward()
    assert (x * y).shape == y.grad.shape == (3, 7, 3) and x.grad.shape == (3, 1, 3)
    testing.assert_close(x.grad, y)


def test_a_name_takes_one_rule():
    with pytest.raises(RuntimeError, match="cat already has a rule"):
        implements("cat")(print)
