"""Matrix products against torch's own on each row alone. `tests/rules/cases/products.py` has the everyday spellings."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged_kernels.reference import matmul as reference
from tests.oracle import DEVICE, assert_near, gradients, randn, random_rows, tensor

# The interpreter takes a tenth of a second for a launch, and `test_operators.py` runs the cases on it.
pytestmark = pytest.mark.parametrize("backend", ["triton" if DEVICE == "cuda" else "torch"], indirect=True)

SIZES = {"h": 2, "d": 3, "e": 4, "f": 3}
RAGGED = "ijk"


class Batch:
    """Operands from subscripts, in which `b` is the batch axis and `i`, `j` and `k` are ragged.

    A subscript that starts with `=` is dense, with a spare entry along each ragged axis. A capital has size 1.
    """

    def __init__(self, subscripts, lengths, slack=0, dtype=torch.float64):
        self.subscripts, self.slack = subscripts.split(","), slack
        self.lengths = {"i": lengths, "j": [(length * 3 + row) % 5 for row, length in enumerate(lengths)]}
        self.lengths["k"] = lengths[::-1]
        self.bounds = {label: max(sizes, default=0) + slack for label, sizes in self.lengths.items()}
        sizes = SIZES | {"b": len(lengths)} | {label: bound + 1 for label, bound in self.bounds.items()}
        self.leaves = [
            torch.randn([sizes.get(label, 1) for label in own.lstrip("=")], dtype=dtype, device=DEVICE).requires_grad_()
            for own in self.subscripts
        ]

    def _ragged(self, own):
        return [] if own.startswith("=") else [label for label in own if label in RAGGED]

    def _as_jagged(self, leaf, own):
        """With two ragged axes, the one that comes later in the alphabet varies fastest in memory."""
        along = sorted(self._ragged(own))
        if not along:
            return leaf
        order = ["b", *along, *(label for label in own if label not in ("b", *along))]
        padded = leaf.permute([own.index(label) for label in order])
        lengths = [self.lengths[label] for label in along]
        blocks = [row[tuple(map(slice, sizes))] for row, *sizes in zip(padded, *lengths, strict=True)]
        values = torch.cat([padded.flatten(0, len(along))[:0], *(block.flatten(0, len(along) - 1) for block in blocks)])
        ones = [
            jagged.from_lengths(torch.ones(sum(sizes), 1, device=DEVICE), sizes, self.bounds[label])
            for label, sizes in zip(along, lengths, strict=True)
        ]
        frame = ones[0] if len(ones) == 1 else ones[0] @ ones[1].mT
        return frame.with_values(values).permute([order.index(label) for label in own])

    def operands(self, leaves=None):
        return list(map(self._as_jagged, leaves or self.leaves, self.subscripts))

    def row(self, row):
        """The operands of a dense batch of one."""
        parts = {"b": slice(row, row + 1)} | {label: slice(sizes[row]) for label, sizes in self.lengths.items()}
        return [
            leaf[tuple(parts.get(label, slice(None)) for label in own.lstrip("="))]
            for leaf, own in zip(self.leaves, self.subscripts, strict=True)
        ]


def assert_row_by_row(function, batch, batch_dim=0):
    """Values, gradients and second derivatives. Without `batch_dim`, the rows' results add up."""
    result = function(*batch.operands())
    expected = [function(*batch.row(row)) for row in range(len(batch.lengths["i"]))]
    if batch_dim is None:
        padding = [
            [gap for pair in zip(result.shape, row.shape, strict=True) for gap in (pair[0] - pair[1], 0)]
            for row in expected
        ]
        found, expected = [result], [sum(F.pad(row, gaps[::-1]) for row, gaps in zip(expected, padding, strict=True))]
    else:
        found, expected = list(result.unbind(batch_dim)), [row.squeeze(batch_dim) for row in expected]
    torch.testing.assert_close(found, expected)
    weights = [torch.randn_like(row) for row in expected]

    def derivatives(rows):
        loss = sum((row * row * weight).real.sum() for row, weight in zip(rows, weights, strict=True))
        first = torch.autograd.grad(loss, batch.leaves, create_graph=True, materialize_grads=True)
        return first, gradients([grad.sin().real for grad in first], [1] * len(first), batch.leaves)

    torch.testing.assert_close(derivatives(found), derivatives(expected))


def einsum_of(equation):
    inputs, _, output = equation.partition("->")
    spelled = equation.replace("=", "").lower()
    return inputs, functools.partial(torch.einsum, spelled), output.index("b") if "b" in output else None


# The seven mixes of ragged axes, with two ragged axes stored in either order.
MIXES = """
    bhid,bhde->bhie  bhdi,bhie->bhde  bhde,bhei->bhdi  bhid,bhdj->bhij  bhij,bhjd->bhid  bhji,bhid->bhjd
    bhdi,bhij->bhdj  bhdj,bhji->bhdi  bhij,bhjk->bhik  bhji,bhik->bhjk  bhik,bhkj->bhij  bhkj,bhji->bhki
""".split()
EQUATIONS = """
    bid->b  bid->db  bid->  bid->id  bij->bi  bij->bj  bij->b  bijd->jbi
    ibd,deb->eib  bihd,bde->bihe  bihd,hde->bihe  bihd,bhde->bie  bihd,bhd->bih  bid,bd->bid  bid,be->bide  bid,be->bde
    bhid,BHde->bhie  bHid,bhde->bhie  bid,bDe->bie  bid,->bid  bid,bde->e  bid,bde->ie  bid,bIde->bie
    bid,bie->bide  bid,bid->bi  bid,bid->bd  bid,bi->bd  bihd,bihe->bde  bid,bie->de  bid,bid->  bid,bie->ide
    bid,=bie->bde  bid,=ie->bde  bid,=ide->bie  bid,=bIe->bde  bid,=ii->bd  bid,=Bie->bde
    bi,bj->bij  bid,bje->bijde  bid,bjd->bji  bid,bjd->bi  bid,bjd->b  bhid,bHjd->bhij  bihd,bjhd->bij
    bij,bi->bij  bij,bj->bij  bijd,bid->bij  bijd,bjd->bi  bijd,bj->bid  bijd,de->bije  bijd,bde->bije  bij,bd->bijd
    bij,bij->bij  bij,bij->bj  bij,bij->b  bijd,bije->bde  bij,bij->  bij,bik->bi
    bij,=ij->bi  bij,=bji->bij  bij,=jd->bid  bij,bjk,bkd->bid  de,ef,bif->bid
    bid,bjd,bje->bie  bid,de,bje->bij  bid,=ij,bjd->b  bid,bie,bif->bdef  bid,bie,bjf->def
""".split()


@pytest.mark.parametrize("equation", MIXES + EQUATIONS)
def test_einsum(backend, equation):
    inputs, function, batch_dim = einsum_of(equation)
    for lengths in ([3, 0, 5, 2], [1, 0, 1], [1]):
        assert_row_by_row(function, Batch(inputs, lengths), batch_dim)


@settings(max_examples=settings().max_examples * 2)
@given(st.sampled_from(MIXES + EQUATIONS), testing.lengths(st.integers(1, 5), max_total=40), st.integers(0, 1))
def test_einsum_on_drawn_rows(backend, equation, lengths, slack):
    inputs, function, batch_dim = einsum_of(equation)
    assert_row_by_row(function, Batch(inputs, lengths, slack), batch_dim)


@pytest.mark.parametrize("equation", MIXES)
def test_no_rows_and_only_empty_rows(backend, equation):
    inputs, function, _ = einsum_of(equation)
    assert_row_by_row(torch.matmul, Batch(inputs, [0]))
    batch = Batch(inputs, [])
    result = function(*batch.operands())
    assert result.shape[:2] == (0, 2)
    grads = torch.autograd.grad(result, batch.leaves, result)
    assert [grad.shape for grad in grads] == [leaf.shape for leaf in batch.leaves]


@pytest.mark.parametrize("equation", MIXES)
def test_complex(backend, equation):
    assert_row_by_row(torch.matmul, Batch(equation.partition("->")[0], [3, 0, 2], dtype=torch.complex128))


@pytest.mark.parametrize("equation", MIXES)
def test_the_twin_on_classes_of_rows(backend, equation, monkeypatch):
    """Some rows are large, some classes are cut, and one row of NaN and infinity spoils no other."""
    monkeypatch.setattr(reference, "_LARGE_ROW", 400)
    monkeypatch.setattr(reference, "_BATCH", 1200)
    monkeypatch.setattr(reference, "_FEW_ROWS", 1)
    batch = Batch(equation.partition("->")[0], [3, 4, 0, 4, 3, 40, 1, 9, 10, 11, 3, 4, 3, 4, 4, 3])
    with jagged.backend("torch"):
        assert_row_by_row(torch.matmul, batch)
        assert_rows_are_apart(batch, 1)


def assert_rows_are_apart(batch, row):
    def others(leaves):
        result = torch.matmul(*batch.operands(leaves))
        parts = result.unbind(), *torch.autograd.grad(result, leaves, result.detach())
        return [one for part in parts for place, one in enumerate(part) if place != row]

    spoiled = [leaf.detach().clone() for leaf in batch.leaves]
    spoiled[0][row], spoiled[1][row] = torch.nan, torch.inf
    torch.testing.assert_close(
        others([leaf.requires_grad_() for leaf in spoiled]), others(batch.leaves), rtol=0, atol=0
    )


@given(st.sampled_from(MIXES), testing.lengths(st.integers(2, 20), max_total=60), st.integers(0, 19))
@example(MIXES[1], [3, 4] * 8, 1)
def test_rows_never_see_each_other(backend, equation, lengths, row):
    assert_rows_are_apart(Batch(equation.partition("->")[0], lengths), row % len(lengths))


SPELLINGS = {
    "torch.einsum('...id,...de->...ie', a, b)": "bhid,bhde",
    "torch.einsum('...id,...de', a, b)": "bhid,hde",
    "torch.einsum('b...d, b...e -> bde', a, b)": "bihd,bihe",
    "torch.einsum('...a,...B', a, b)": "bid,bie",
    "torch.einsum('bidd,ddb->bid', a, b.permute(1, 2, 0))": "bidf,bdf",
    "torch.einsum(a, [0, 1, 2], b, [0, 2, 3], [0, 1, 3])": "bid,bde",
    "torch.einsum(a, [..., 1, 2], b, [..., 3, 2])": "bid,bjd",
    "torch.einsum('bid,bie->bde', [a, b])": "bid,bie",
    "torch.ops.aten.einsum('bij,bjd->bid', [a, b], path=[0, 1])": "bij,bjd",
    "torch.ops.aten.matmul.default(a, b)": "bdi,bie",
    "torch.ops.aten.bmm.default(a, b)": "bij,bjd",
    "torch.linalg.matmul(a, b)": "bhid,bHdj",
    "torch.matmul(input=a, other=b)": "bid,Bde",
    "torch.bmm(a, mat2=b)": "bid,bdj",
    "b.__rmatmul__(a)": "=bdi,bij",
    "a @ b": "bij,=j",
    "b @ a": "bij,=i",
    "a.matmul(b)": "bijd,de",
    "(a.transpose(0, 1) @ b).transpose(0, 1)": "bid,=ide",
    "(a @ b).transpose(0, 1)": "bid,hBde",
    "F.linear(a, b, b.sum(1) * 0 + 1)": "bijd,ed",
    "F.linear(a, b)": "bij,=dj",
    "torch.inner(a, b)": "bdi,=i",
    "torch.tensordot(a, b)": "bid,=ide",
    "torch.tensordot(a, b, torch.tensor([[1], [1]]))": "bid,=ei",
    "torch.ops.aten.tensordot(a, b, [2], [0])": "bid,de",
    "torch.baddbmm(c, a, b, beta=2, alpha=0.25)": "bid,bdj,=ij",
    "torch.baddbmm(c, a, b)": "bid,bdj,bij",
    "torch.baddbmm(c, a, b, alpha=3)": "=bid,bde,bie",
    "torch.baddbmm(c * torch.nan, a, b, beta=0, alpha=2).nan_to_num(7) + 0 * c": "bid,bde,e",
}


@pytest.mark.parametrize("expression", SPELLINGS)
def test_spellings(backend, expression):
    def function(*operands):
        return eval(expression, {"torch": torch, "F": F}, dict(zip("abc", operands, strict=False)))

    batch = Batch(SPELLINGS[expression], [3, 0, 5, 2])
    with torch.inference_mode():
        found = function(*batch.operands()).unbind()
    torch.testing.assert_close(list(found), [function(*batch.row(row))[0] for row in range(4)])
    if "nan" not in expression:
        assert_row_by_row(function, batch)


def test_two_ragged_axes_stored_in_opposite_orders(backend):
    def function(equation, q, k):
        return torch.einsum(equation, q @ k.mT, (k.sin() @ q.mT).unsqueeze(3) * q.new_tensor([1, 2, 3]))

    for equation in ("bij,bjid->bijd", "bij,bjid->bd", "bij,bjid->bj"):
        assert_row_by_row(functools.partial(function, equation), Batch("bid,bjd", [3, 0, 5, 2]))


def test_the_order_of_three_operands_avoids_two_ragged_axes(backend):
    x = jagged.from_lengths(torch.ones(200_001, 3, dtype=torch.float64, device=DEVICE), [200_000, 1])
    assert torch.einsum("bid,bjd,bje->bie", x, x, x)[:, 0, 0].tolist() == [600_000, 3]


def test_an_einsum_that_only_moves_axes_is_a_view(backend):
    x = random_rows([2, 0, 3], 3)
    torch.einsum("bjd->dbj", x).zero_()
    assert not x.values().any()


def test_the_result_has_the_larger_bound(backend):
    x = random_rows([2, 0, 3], 3)
    wide = jagged.from_lengths(x.values(), [2, 0, 3], 7)
    assert torch.einsum("bjd,bjd->bj", x, wide).shape == (3, 7)
    assert torch.einsum("bij,bjd->bijd", x @ x.mT, wide).shape == (3, 3, 7, 3)
    assert ((wide @ x.mT) @ wide).shape == (3, 7, 3)


def test_an_empty_row_meets_nothing_of_a_dense_operand(backend):
    x, dense = random_rows([1, 0], 3), tensor([[[2.0]], [[torch.nan]]]).double()
    torch.testing.assert_close(dense @ x, torch.stack([2 * x[0], torch.zeros_like(x[0])]))


def test_baddbmm_with_beta_zero_gives_its_input_no_gradient(backend):
    x, w, bias = random_rows([2, 0, 3], 3), randn(3, 3, 4), (randn(4) * torch.nan).requires_grad_()
    result = torch.baddbmm(bias, x, w, beta=0)
    testing.assert_close(result, x @ w)
    assert torch.autograd.grad(result.sum(), bias)[0].tolist() == [0] * 4


def test_baddbmm_scales_float16_before_it_overflows(backend):
    q = torch.full_like(random_rows([2, 1], 3), 200).half()
    scores = torch.baddbmm(q.new_zeros(()), q, q.mT, beta=0, alpha=0.3)
    assert_near(scores.values(), torch.full((5,), 36_000.0, device=DEVICE))


@pytest.mark.parametrize("autocast", [False, True])
def test_baddbmm_keeps_float16_exact_under_a_tiny_alpha(backend, autocast):
    q = torch.full_like(random_rows([2, 1], 3), 0.25).half()
    with torch.autocast(q.device.type, torch.float16, enabled=autocast):
        scores = torch.baddbmm(q.new_zeros(()), q, q.mT * 2**17, alpha=2.0**-24)
    torch.testing.assert_close(scores.values(), torch.full((5,), 3 * 2.0**-11, device=DEVICE).half())


def test_out(backend):
    x, w = random_rows([2, 0, 3], 3), randn(3, 3, 3)
    for func, a, b in ((torch.matmul, x, w), (torch.bmm, x.mT, x), (torch.matmul, x, x.mT)):
        expected = func(a, b)
        out = torch.zeros_like(expected)
        assert func(a, b, out=out) is out
        torch.testing.assert_close(out.unbind(), expected.unbind())


def test_results_can_be_edited_and_viewed(backend):
    def function(x, w):
        return (x @ w).relu_().sum(1) + (x.mT @ x).mul_(2).view(len(x), -1)[:, :4] + (w.mT @ x.mT).mul_(3).sum(2)

    assert_row_by_row(function, Batch("bid,bde", [3, 0, 2]))


@pytest.mark.parametrize("equation", ["bid,bde->bie", "bid,bie->bde", "bid,bid->bd", "bid,bjd->bij", "bij,bjd->bid"])
def test_autocast(backend, equation):
    inputs, function, _ = einsum_of(equation)
    batch = Batch(inputs, [3, 0, 5], dtype=torch.float32)
    a, b = batch.operands()
    with torch.autocast(DEVICE, torch.bfloat16):
        result = function(a, b.bfloat16())
        assert function(a.double(), b.double()).dtype is torch.float64
    assert result.dtype is torch.bfloat16
    expected = function(a.double(), b.double())
    for pair in zip(result.unbind(), expected.unbind(), strict=True):
        assert_near(*pair, size=3)
    grads = [torch.autograd.grad(t, batch.leaves, torch.ones_like(t), retain_graph=True) for t in (result, expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair, torch.bfloat16, size=3)


def test_dtypes_without_a_contraction_promote_as_in_torch(backend):
    x = jagged.from_rows([[1, 2], [3]], dtype=torch.int32, device=DEVICE)
    for equation, others in (("bj->b", ()), ("bj,d->bjd", (randn(3).float(),)), ("bj,bj->bj", (x,))):
        dense = [operand.to_dense() for operand in (x, *others)]
        torch.testing.assert_close(torch.einsum(equation, x, *others).to_dense(), torch.einsum(equation, *dense))


@pytest.mark.skipif(DEVICE == "cuda", reason="torch has no integer products there")
def test_integers_are_exact(backend):
    x = jagged.from_rows([[[2**30 + 1, 1], [1, 2]], [[3, 4]]])
    assert (x.mT @ x).tolist() == [(row.T @ row).tolist() for row in x]
    assert torch.einsum("bjd,bjd->b", x, x).tolist() == [int((row * row).sum()) for row in x]


ERRORS = {
    "x @ randn(3, 4, 2)": (ValueError, r"matmul: the shapes \[3, 5, 3\] and \[3, 4, 2\] do not fit: axis 1 .* size 3"),
    "x @ randn(3, 1, 2)": (ValueError, "has size 1, but meets an axis of size 3"),
    "x @ randn(2, 3, 2)": (ValueError, "meets the batch axis, which has 3 rows"),
    "x.bmm(randn(1, 3, 2))": (ValueError, "meets the batch axis, which has 3 rows"),
    "x.bmm(randn(3, 2))": (ValueError, "bmm: the operands need 3 and 3 axes"),
    "x.mT @ randn(4, 2)": (ValueError, "needs at least max_len, 5"),
    "randn(3, 2, 1) @ x": (ValueError, "needs at least max_len, 5"),
    "x.mT @ z": (ValueError, "matmul: row 0 has length 2 on the left and 5 on the right"),
    "(x @ z.mT) @ x": (ValueError, "matmul: row 0 has length 5 on the left and 2 on the right"),
    "x @ x[:2].mT": (ValueError, "3 rows and the right 2"),
    "x @ randn(3, 3, 2).float()": (ValueError, "the operands are torch.float64 and torch.float32"),
    "x.mT.float() @ x": (ValueError, "the operands are torch.float32 and torch.float64"),
    "x @ randn(3, 3, 2).to('meta')": (ValueError, "the operands are on"),
    "x @ randn()": (ValueError, "the right operand must have at least 1 axes"),
    "torch.baddbmm(randn(2, 3, 1, 3), x, randn(3, 3, 3))": (ValueError, "does not broadcast"),
    "torch.baddbmm(randn(3), x, randn(3, 3, 1))": (ValueError, "does not broadcast"),
    "torch.einsum('bj,bd->b', x, x)": (ValueError, "names 2 axes of operand 0, which has 3"),
    "torch.einsum('bjd,bjd->b', x)": (ValueError, "subscripts for 2 operands, but 1"),
    "torch.einsum('bjd->be', x)": (ValueError, "'e' in 'bjd->be' must appear"),
    "torch.einsum('bjd->bb', x)": (ValueError, "once in the result"),
    "torch.einsum('b..d->b', x)": (ValueError, "must be letters"),
    "torch.einsum('bjj->b', x)": (ValueError, "axes of different sizes"),
    "torch.tensordot(x, randn(3, 3), ([2, 2], [0, 1]))": (ValueError, "once each"),
    "(x @ randn(3, 5)) @ x": (NotImplementedError, "a feature axis of one operand meets the ragged axis"),
    "torch.einsum('bid,bjd->ij', x, z)": (NotImplementedError, "einsum .* keeps two ragged axes"),
    "torch.inner(x, x)": (NotImplementedError, "batch axes do not line up"),
    "torch.einsum('bid,bjd,bkd->bijk', x, x, z)": (NotImplementedError, "three ragged axes"),
    "jagged.segment_matmul(x, randn(2, 3, 4), [0, 2, 1])": (IndexError, "index 2 of row 1 is out of range for 2"),
    "jagged.segment_matmul(x, randn(2, 3, 4), tensor([0, 1, -3]))": (IndexError, "index -3 of row 2"),
    "jagged.segment_matmul(x, randn(2, 3, 4), [0, 1])": (ValueError, "3 rows, so it needs as many indices, not 2"),
    "jagged.segment_matmul(x, randn(2, 3, 4))": (ValueError, "as many weights, not 2"),
    "jagged.segment_matmul(x, randn(2, 3, 4), randn(3))": (ValueError, "indices must be integers"),
    "jagged.segment_matmul(x, randn(3, 4, 4))": (ValueError, r"weights must be a dense \[W, 3, N\]"),
    "jagged.segment_matmul(x.mT, randn(3, 5, 4))": (ValueError, r"x must be \[B, j, K\]"),
    "jagged.segment_matmul(x.values(), randn(3, 3, 4))": (TypeError, "x must be a JaggedTensor"),
}


@pytest.mark.parametrize("expression", ERRORS)
def test_errors(backend, expression):
    with pytest.raises(ERRORS[expression][0], match=ERRORS[expression][1]):
        eval(expression, globals() | {"x": random_rows([2, 5, 1], 3), "z": random_rows([5, 2, 1], 3)})


@given(testing.lengths(st.integers(1, 12), max_total=40), st.randoms(use_true_random=False))
@example([0, 0], None)
def test_segment_matmul(backend, lengths, random):
    indices = [random.randrange(-4, 4) if random else 1 for _ in lengths]
    batch, rows = Batch("bid,ede", lengths), itertools.count()

    def function(x, weights):
        if isinstance(x, JaggedTensor):
            return jagged.segment_matmul(x, weights, indices)
        return x @ weights[indices[next(rows)]]

    assert_row_by_row(function, batch)


def test_segment_matmul_keeps_nan_to_its_own_weight(backend):
    x, weights = random_rows([2, 1, 3, 0], 3), randn(3, 3, 4, requires_grad=True)
    x[1] = torch.nan
    (grad,) = torch.autograd.grad(jagged.segment_matmul(x, weights, tensor([2, 0, 2, 1]).int()).sum(), weights)
    assert grad[0].isnan().all() and not grad[1].any() and grad[2].isfinite().all()


def test_segment_matmul_copies_no_matrix_for_each_row(backend):
    x = jagged.from_lengths(torch.randn(2000, 64), [1] * 2000).requires_grad_()
    weights = torch.randn(3, 64, 64, requires_grad=True)
    with jagged.backend("torch"), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        jagged.segment_matmul(x, weights, torch.arange(2000) % 3).sum().backward()
    sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
    assert sum(size for size in sizes if size > 0) < 2000 * 64 * 64 * 4 / 2


def test_segment_matmul_reads_nothing_for_indices_on_the_host(backend):
    x = jagged.from_lengths(torch.empty(5, 3, device="meta"), [2, 0, 3])
    weights = torch.empty(2, 3, 4, device="meta", requires_grad=True)
    with jagged.backend("torch"):
        (grad,) = torch.autograd.grad(jagged.segment_matmul(x, weights, [1, 0, 1]).sum(), weights)
    assert grad.shape == weights.shape


def test_compiled(backend):
    def model(x, w, table, indices):
        hidden = jagged.segment_matmul(x @ w, w[:2], indices)
        return torch.einsum("bjd,bde->bje", hidden, hidden.mT @ x), table.T @ x

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([3, 0, 5, 2], [4, 1, 0, 6, 2]):
        x, w, table = random_rows(lengths, 3, requires_grad=True), randn(len(lengths), 3, 3), randn(9, 7)
        leaves, indices = [x, w.requires_grad_(), table.requires_grad_()], tensor(lengths) % 2

        def run(function, leaves=leaves, indices=indices):
            rows, dense = function(*leaves, indices)
            x_grad, *grads = torch.autograd.grad((rows * rows).sum() + dense.sin().sum(), leaves)
            return rows.values(), dense, x_grad.values(), grads

        torch.testing.assert_close(run(compiled), run(model))
    if DEVICE == "cpu":  # a failed assertion on a GPU would end the process
        with pytest.raises(RuntimeError, match="an index is out of range"):
            compiled(*leaves, indices + 2)


def test_the_registered_op_matches_its_schema_and_fake(backend):
    offsets, pairs, values = tensor([0, 2, 2, 5]), tensor([0, 4, 4, 13]), randn(5, 2, 3)
    for arguments in (
        (values, randn(2, 2, 3, 4), tensor([1, 0, 1]), [offsets], [5, 3], "r-----"),
        (values, values, None, [offsets], [5, 3], "-r----"),
        (values, values, None, [offsets, offsets, pairs], [5, 3, 5, 3, 13], "r-r--p"),
    ):
        report = torch.library.opcheck(
            torch.ops.jagged.product, arguments, test_utils=("test_schema", "test_faketensor")
        )
        assert set(report.values()) == {"SUCCESS"}
