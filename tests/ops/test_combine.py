"""Arithmetic with a dense operand: the fused kernel, and the three kernels of its backward pass."""

import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from tests import oracle
from tests.oracle import DEVICE, FLOATS, assert_near, exact, kernels_under, randn, random_rows, split, tunings

pytestmark = pytest.mark.usefixtures("backend")

OPS = {
    "mul": operator.mul,
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, d: d - x,
    "div": operator.truediv,
    "rdiv": lambda x, d: d / x,
}
LEADING = {"padded": lambda b, s: (b, s), "row": lambda b, s: (b, 1), "table": lambda b, s: (s,)}
ops = st.sampled_from(list(OPS))


def by_row(op, rows, dense, kind):
    lines = [dense if kind == "table" else dense[index] for index in range(len(rows))]
    return [OPS[op](row, line if len(line) == 1 else line[: len(row)]) for row, line in zip(rows, lines, strict=True)]


@pytest.mark.parametrize("kind", LEADING)
@pytest.mark.parametrize("broadcast", [False, True])
@given(st.data(), testing.jagged_tensors(device=DEVICE, slack=st.integers(0, 1)), ops, st.integers(0, 2), tunings)
def test_values_and_gradients(kind, broadcast, data, x, op, extra, settings):
    features = [data.draw(st.sampled_from([1, size])) if broadcast else size for size in x.shape[2:]]
    extra += kind == "table" and x.max_len < x.max_len + extra == len(x)  # or it could be a table of rows
    shape = (*LEADING[kind](len(x), x.max_len + extra), *features)
    dense = data.draw(testing.tensors(shape, x.dtype, device=DEVICE))
    grad = data.draw(testing.tensors(x.values().shape, x.dtype, device=DEVICE))
    wanted = data.draw(st.sampled_from([(0, 1), (0, 1), (0,), (1,)]))
    leaves, exact_leaves = [x.values().detach(), dense], [exact(x.values()), exact(dense)]
    for index in wanted:
        leaves[index].requires_grad_()

    with kernels_under(settings):
        result = OPS[op](x.with_values(leaves[0]), dense)
        found = torch.autograd.grad(result.values(), [leaves[index] for index in wanted], grad)
    rows = by_row(op, split(exact_leaves[0], x), exact_leaves[1], kind)
    expected = oracle.gradients(rows, split(grad, x), exact_leaves)

    assert isinstance(result, JaggedTensor) and (result.shape, result.dtype) == (x.shape, x.dtype)
    assert_near(result.values(), torch.cat(rows) if rows else exact_leaves[0])
    for index, gradient in zip(wanted, found, strict=True):
        assert type(gradient) is torch.Tensor
        terms = (
            max(x.max_len, len(x), 1) * max(grad[:1].numel(), 1)
            if broadcast
            else max(x.max_len, 9) * (kind != "padded")
        )
        assert_near(gradient, expected[index], size=1 + 2 * terms**0.5 if index else 1)


@pytest.mark.parametrize("kind", ["row", "table"])
@pytest.mark.parametrize("width", [1, 3, 8, 200])
@pytest.mark.parametrize("lengths", [[0, 3, 150, 0, 17, 16, 8, 1], [2] * 40 + [0, 9]])
def test_sums_are_exact_across_chunks_and_groups(kind, width, lengths):
    x = jagged.from_lengths(torch.randint(1, 9, (sum(lengths), width), device=DEVICE).float(), lengths)
    dense = torch.ones(*LEADING[kind](len(x), x.max_len + 1), width, device=DEVICE, requires_grad=True)
    with kernels_under({**oracle.TINY_TILES, "tile_packets": 512}):
        (found,) = torch.autograd.grad((x * dense).values(), dense, x.values())
    squares = x.to_dense(0, x.max_len + 1) ** 2
    assert torch.equal(found, squares.sum(1, keepdim=True) if kind == "row" else squares.sum(0))


def test_a_long_sum_keeps_its_precision():
    x = jagged.from_lengths(torch.full((3000, 1), 0.1, device=DEVICE), [3000])
    assert_near(x.sum(1), x.values().double().sum(0, keepdim=True))


dtypes = st.sampled_from([*FLOATS, torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64])


@given(st.data(), dtypes, dtypes, st.sampled_from(["mul", "add", "div"]), st.sampled_from(list(LEADING)))
def test_promotion_is_torchs(data, left, right, op, kind):
    def small(shape, dtype):
        return (torch.randint(1, 9, shape, device=DEVICE)).to(dtype)

    x = jagged.from_lengths(small((5, 4), left), [2, 0, 3])
    dense = small((*LEADING[kind](3, 3), data.draw(st.sampled_from([1, 4]))), right)
    testing.assert_close(OPS[op](x, dense), by_row(op, x.unbind(), dense, kind))


@pytest.mark.parametrize("kind", LEADING)
def test_mixed_precision_gradients_keep_their_dtypes(kind):
    x = random_rows([2, 0, 3], 8).half().requires_grad_()
    dense = randn(*LEADING[kind](3, 3), 8).float().requires_grad_()
    x_grad, dense_grad = torch.autograd.grad((x * dense).sum(), [x, dense])
    exact_leaves = [exact(x.values()), exact(dense)]
    expected = oracle.gradients(by_row("mul", split(exact_leaves[0], x), exact_leaves[1], kind), [1] * 3, exact_leaves)
    assert (x_grad.dtype, dense_grad.dtype) == (torch.float16, torch.float32)
    assert_near(x_grad.values(), expected[0])
    assert_near(dense_grad, expected[1])


@pytest.mark.parametrize("kind", LEADING)
@pytest.mark.parametrize("op", ["mul", "rsub", "div", "rdiv"])
def test_second_derivative(kind, op):
    x, dense = random_rows([2, 0, 3], 2), (randn(*LEADING[kind](3, 4), 2).abs() + 1).requires_grad_()
    values = (x.values().abs() + 1).requires_grad_()

    def call(values, dense):
        return OPS[op](x.with_values(values), dense).values() ** 2

    assert torch.autograd.gradgradcheck(call, (values, dense), fast_mode=True)


@pytest.mark.parametrize("kind", LEADING)
def test_complex_gradients(kind):
    x = random_rows([2, 0, 3], 2)
    leaves = [
        torch.randn_like(t, dtype=torch.complex128).requires_grad_()
        for t in (x.values(), randn(*LEADING[kind](3, 3), 2))
    ]
    assert torch.autograd.gradcheck(lambda v, d: (x.with_values(v) * d).values(), leaves, fast_mode=True)


def test_padding_never_reaches_a_result_or_a_gradient():
    x = random_rows([2, 0, 1], 3, requires_grad=True)
    dense = torch.ones_like(x).to_dense(float("nan")).requires_grad_()
    x_grad, dense_grad = torch.autograd.grad((x / dense).sum(), [x, dense])
    testing.assert_close(x_grad, torch.ones_like(x))
    torch.testing.assert_close(dense_grad, -x.to_dense())


@pytest.mark.parametrize(
    ("shape", "message"), [((3, 2, 4), "too short: it has size 2"), ((2, 4), "too short"), ((2, 1, 4), "has 3 rows")]
)
def test_a_dense_operand_that_does_not_fit(shape, message):
    for op in (torch.mul, torch.maximum):
        with pytest.raises(ValueError, match=message):
            op(random_rows([2, 0, 3], 4), randn(*shape))
