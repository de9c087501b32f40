"""The fast paths that the references take on a CPU for large batches, forced on small ones."""

import functools
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, functional
from jagged_kernels.common import tokens
from jagged_kernels.reference import attention, buckets, padding, reduce, row_groups
from tests.kernels.test_segmented import EVERY, assert_rows_match
from tests.kernels.test_square import by_row
from tests.kernels.test_unchecked import garbage_of
from tests.oracle import DEVICE, assert_same_bits, kernels_under
from tests.rules.cases import Case, each
from tests.rules.cases._check import check
from tests.rules.nn import test_attention

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the shared checks make their data on the GPU")

# Under groups of 64 tokens: rows in many chunks and in one, an empty row between them, and short rows that differ.
LENGTHS = [0, 9, 2, 150, 0, 17, 1, 10, 0, 3, 11, 12, 10, 15, 14, 13, 9, 11, 1, 0, 12, 5, 0]
TOTAL = sum(LENGTHS)


@pytest.fixture(autouse=True)
def _in_small_groups(monkeypatch):
    monkeypatch.setattr(row_groups, "_GROUP_ELEMENTS", 64)
    monkeypatch.setattr(row_groups, "width_of", lambda values: 1)
    monkeypatch.setattr(row_groups, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(tokens, "_MANY_TOKENS", 1)
    monkeypatch.setattr(tokens, "_MANY_ELEMENTS", 1)
    monkeypatch.setattr(padding, "_WIDE_TOKEN", 8)
    with jagged.backend("torch"), kernels_under({}):
        yield


@pytest.fixture(params=["narrow", "wide", "large"])
def _each_kind(request, monkeypatch):
    monkeypatch.setattr(row_groups, "_NARROW", 2 if request.param == "narrow" else 0)
    if request.param == "large":
        monkeypatch.setattr(row_groups, "_LARGE_ROW", 1)
        monkeypatch.setattr(row_groups, "_VECTOR_BYTES", 1)


@pytest.mark.usefixtures("_each_kind")
@pytest.mark.parametrize(
    "case",
    [
        *each("x.sum(1); x.softmax(1); x.log_softmax(1); x.cumsum(1); ids.sum(1); ids.cumsum(1); x.norm(dim=1)"),
        *each("x.mean(1); x.amax(1); x.min(1); ids.amin(1); x.var(1, False); x.logsumexp(1)", min_len=1),
        *each("x * c; x + c; c / x; x * d; x - d; x / d; x * table; table - x; x * c[..., :1]; x.detach() * d"),
        *each("torch.cat([x, c, x[:, 2:]], 1); x[:, 1:-1]; F.pad(xt, (2, 1)); F.pad(xt, (2, -1))", min_len=1),
        Case("x[[3, 0, 5, 1]]", "[x[i] for i in (3, 0, 5, 1)]"),
        Case("x[[1, 1, 4]]", "[x[i] for i in (1, 1, 4)]"),
    ],
    ids=str,
)
def test_values_and_gradients(case):
    check(case, LENGTHS)


@pytest.mark.usefixtures("_each_kind")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sum", "amax", "amin", "argmax", "logsumexp", "softmax", "log_softmax", "cumsum"])
def test_ties_infinities_and_nans_stay_in_their_rows(name, dtype):
    values = torch.randint(-2, 3, (TOTAL, 6)).to(dtype)
    for feature, special in enumerate([math.nan, math.inf, -math.inf]):
        values[10::29, feature] = special
    values[:, 3] = -math.inf
    x = jagged.from_lengths(values, LENGTHS)
    assert_rows_match(lambda t: EVERY[name](t if t is x else t.float()).to(dtype), x)


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "sum"])
def test_reductions_under_autocast_to_the_other_half_precision(name, dtype, other):
    x = jagged.from_lengths(torch.randn(TOTAL, 2).to(dtype), LENGTHS)
    with torch.autocast("cpu", other):
        found = EVERY[name](x)
    assert_same_bits(found, EVERY[name](x))


@pytest.mark.usefixtures("_each_kind")
def test_an_empty_row_gives_the_identity():
    x, is_empty = jagged.from_lengths(torch.ones(TOTAL), LENGTHS), torch.tensor(LENGTHS) == 0
    for name, identity in {"sum": 0, "amax": -math.inf, "amin": math.inf, "argmax": -1}.items():
        assert EVERY[name](x)[is_empty].unique().tolist() == [identity]


@pytest.mark.usefixtures("_each_kind")
@pytest.mark.parametrize("rows", [1, 5], ids=["a row alone", "rows together"])
def test_the_sum_of_a_long_row_does_not_drift(rows, monkeypatch):
    """One running sum in float32 would be off by 1e-4."""
    monkeypatch.setattr(row_groups, "_GROUP_ELEMENTS", 2**17)
    x, c = jagged.from_rows([torch.full((10_000,), 0.1)] * rows), torch.ones(rows, 1, requires_grad=True)
    (x * c).values().sum().backward()
    assert [*x.sum(1).tolist(), *c.grad[:, 0].tolist()] == pytest.approx([1000] * 2 * rows, rel=1e-6)


@pytest.mark.usefixtures("_each_kind")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("longest", [2000, 5000])
def test_half_precision_is_rounded_once_and_to_even(dtype, longest, monkeypatch):
    """These sums are exact in float32, and many lie halfway between two results."""
    monkeypatch.setattr(row_groups, "_GROUP_ELEMENTS", 2**15)
    lengths = [3, longest, 0, *[2, 3, 40] * 20]
    x = jagged.from_lengths(torch.randint(256, (sum(lengths), 8)).to(dtype) / 32, lengths)
    c, table = (torch.ones(*shape, 8, dtype=dtype, requires_grad=True) for shape in ((len(x), 1), (longest,)))
    grads = [torch.autograd.grad((x * dense).values().sum(), dense)[0] for dense in (c, table)]
    exact = x.to_dense().double()
    for found, axis in ((x.sum(1), 1), (grads[0][:, 0], 1), (grads[1], 0)):
        assert_same_bits(found, exact.sum(axis).to(dtype))


def test_the_gradient_of_a_table_for_many_rows_does_not_drift():
    x, table = jagged.from_lengths(torch.full((10_000,), 0.1), [1] * 10_000), torch.ones(1, requires_grad=True)
    (x * table).values().sum().backward()
    assert table.grad.item() == pytest.approx(1000, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("operator", [torch.softmax, torch.log_softmax])
def test_large_rows_take_the_dense_kernel(operator, dtype, monkeypatch):
    monkeypatch.setattr(row_groups, "_GROUP_ELEMENTS", 2**17)
    monkeypatch.setattr(row_groups, "width_of", tokens.width_of)
    monkeypatch.setattr(reduce, "map_group", None)
    lengths = [40, 0, 70, 1, 90]
    values, grad = (torch.randn(sum(lengths), 20, 5).to(dtype).mT for _ in range(2))
    values.requires_grad_()
    found = operator(jagged.from_lengths(values, lengths), 1).values()
    expected = torch.cat([operator(row, 0) for row in values.split(lengths)])
    assert_same_bits(found, expected)
    assert_same_bits(*(torch.autograd.grad(result, values, grad)[0] for result in (found, expected)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("width", "skipped"), [(16, 0), (16, 1), (3, 0)])
def test_copies_take_words_of_any_alignment(side, dtype, width, skipped):
    lengths = [3, 0, 5, 4]
    values = torch.randint(99, (12 * width + skipped,)).to(dtype)[skipped:].view(12, width)
    expected = torch.nn.utils.rnn.pad_sequence(list(values.split(lengths)), True, 7, side)
    assert_same_bits(jagged.from_lengths(values, lengths).to_dense(7, padding_side=side), expected)
    for dense in (expected, expected.transpose(0, 1).contiguous().transpose(0, 1)):
        assert_same_bits(jagged.from_dense(dense, lengths, padding_side=side).values(), values)


@pytest.mark.parametrize("large", [1, 1000], ids=["by square", "by line"])
def test_squares(large, monkeypatch):
    monkeypatch.setattr(padding, "_LARGE_SQUARE", large)
    lengths = [3, 0, 5, 1]
    x, y, sides = torch.randn(70).half()[::2], torch.randn(7, 6).T, torch.tensor(lengths)
    offsets = torch.tensor([0, *lengths]).square().cumsum(0)
    found = functional.jagged_dense_elementwise_mul_jagged_out(x, y, sides, offsets, 5)
    assert_same_bits(found, by_row(x, y, lengths, 5).half())
    leaves = x.double().requires_grad_(), y.double().requires_grad_()
    run = functools.partial(functional.jagged_dense_elementwise_mul_jagged_out, max_seq_len=5)
    assert torch.autograd.gradcheck(lambda x, y: run(x, y, sides, offsets), leaves, fast_mode=True)


@given(garbage_of(5).map(torch.Tensor.tolist), st.sampled_from([1, 4]))
@example([0, 30, 10, 20, 40], 4)
@example([0, 2**63 - 1, -2, 20, 40], 1)
@example([0, 0, 5, 35, 40], 4)  # valid, but for the bound
def test_unchecked_offsets_raise_nothing(offsets, width):
    """An index outside a tensor would."""
    values = torch.ones(40, width, requires_grad=True)
    x = JaggedTensor(values, torch.tensor(offsets), 20, check=False)
    dense = [torch.ones(*shape, width, requires_grad=True) for shape in ((4, 20), (4, 1), (20,))]
    results = [x.sum(1), x.amax(1), x.to_dense(), *(x * each for each in dense)]
    results += [x.softmax(1), x.cumsum(1), torch.cat([x, x], 1)]
    loss = sum((each.values() if isinstance(each, JaggedTensor) else each).sum() for each in results)
    assert [grad.shape for grad in torch.autograd.grad(loss, [values, *dense])] == [t.shape for t in (values, *dense)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("keys", "shared_heads"), [(5, 4), (7, 2)])
def test_attention_on_equal_lengths_is_one_call(causal, keys, shared_heads, monkeypatch):
    calls, flash = [], attention._flash_fwd
    monkeypatch.setattr(attention, "_flash_fwd", lambda *parts, **options: calls.append(1) or flash(*parts, **options))
    monkeypatch.setattr(buckets, "_BUCKET_ELEMENTS", 1)
    k, v = (test_attention.rows([keys] * 3, shared_heads) for _ in range(2))
    test_attention.check(test_attention.rows([5] * 3, 4), k, v, causal="start" if causal else None, enable_gqa=True)
    assert calls == [1]
