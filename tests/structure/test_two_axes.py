"""Two ragged axes: the methods, the errors, and what the table in tests/rules/cases/pairs.py cannot say."""

import copy
import dataclasses
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged._ops import levels as level_ops
from jagged._structure import levels
from tests.oracle import DEVICE, assert_near, randn, random_rows, tensor
from tests.rules.cases._check import check
from tests.rules.cases.pairs import cases, outer, scores

QUERIES, KEYS = [3, 0, 2, 1], [2, 1, 4, 0]


def operands(requires_grad=False):
    return (random_rows(lengths, 6, requires_grad=requires_grad) for lengths in (QUERIES, KEYS))


def row_by_row(function, *batches):
    return [function(*(row[None] for row in rows))[0] for rows in zip(*(x.unbind() for x in batches), strict=True)]


def attend(x, z, table):
    s = scores(x, z) + table[: x.size(1), : z.size(1)]
    s = s.softmax(-2).tril(1) + s.cumsum(-1) * s.logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
    return s.sum(2), (s * s).sum(3)


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_rows_never_see_each_other(data):
    count = data.draw(st.integers(2, 5))
    x, z = (random_rows(data.draw(testing.lengths(count, max_total=24)), 6) for _ in range(2))
    spoiled, table = data.draw(st.integers(0, count - 1)), randn(24, 24)

    def other_rows(x, z):
        leaves = x.clone().requires_grad_(), z.clone().requires_grad_()
        results = attend(*leaves, table)
        grads = torch.autograd.grad(results, leaves, [torch.ones_like(result) for result in results])
        return [[row for i, row in enumerate(part.unbind()) if i != spoiled] for part in (*results, *grads)]

    clean = other_rows(x, z)
    x[spoiled], z[spoiled] = math.nan, math.nan
    torch.testing.assert_close(other_rows(x, z), clean, rtol=0, atol=0)


@pytest.mark.skipif(DEVICE == "cuda", reason="test_matrix_by_matrix runs the compiled kernels")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "case",
    cases("(s + corner(square, s)).tril().softmax(2).sum(3); q * corner(square, q) + corner(grid, q)"),
    ids=str,
)
def test_each_route_in_the_interpreter(backend, case):
    check(dataclasses.replace(case, family="pairs"), [2, 0, 3], slack=1)


def test_no_rows():
    x = jagged.from_lengths(randn(0, 6), [], 3).requires_grad_()
    table = randn(3, 3, requires_grad=True)
    s = (scores(x, x) * table).tril().softmax(2)
    assert s.shape == s.to_dense().shape == (0, 2, 3, 3) and s.unbind() == () and s.tolist() == []
    s.mT.sum(2).sum().backward()
    assert x.grad.shape == x.shape and not table.grad.any()


def test_a_reduction_over_no_values_gives_the_identity():
    s = outer(*operands())[..., 0]
    assert s.amax(-1)[3].tolist() == s.amax(-2)[1].tolist() == [-math.inf]
    assert s.argmax(-1)[3].tolist() == [-1] and s.mean(-1)[3].isnan().all()
    assert s.mean((1, 2)).isnan().tolist() == [False, True, False, True]


def test_bounds_may_differ_and_cost_nothing():
    x, z = operands(requires_grad=True)
    loose = (JaggedTensor(t.values(), t.offsets().int(), 10**6) for t in (x, z))
    s = (scores(x, z) * scores(*loose)).triu().softmax(2)
    assert s.shape == (4, 2, 10**6, 10**6)
    expected = row_by_row(lambda x, z: scores(x, z).square().triu().softmax(2), x, z)
    testing.assert_close(s, expected)
    testing.assert_close(
        *(torch.autograd.grad(sum(row.square().sum() for row in rows), x)[0] for rows in (s, expected))
    )


def test_operands_that_were_expanded_to_the_bound():
    def join(x, z):
        sizes = -1, x.size(1), z.size(1), -1
        return torch.cat([x[:, :, None].expand(sizes), z[:, None].expand(sizes)], -1)

    x, z = operands(requires_grad=True)
    found, expected = join(x, z), row_by_row(join, x, z)
    testing.assert_close(found, expected)
    testing.assert_close(
        *(torch.autograd.grad(sum(row.sin().sum() for row in rows), z)[0] for rows in (found, expected))
    )


def test_an_expanded_mask_stays_small():
    x = jagged.from_lengths(randn(3, 6), [1, 2], 10**5)
    mask = tensor([True, False]).view(2, 1, 1, 1).expand(2, 2, 10**5, 10**5)
    assert [bool(row.any()) for row in scores(x, x).masked_fill(mask, 0)] == [False, True]


def test_the_batch_axis_may_stand_anywhere():
    x, z = operands()
    moved = x.transpose(0, 1)[:, None] - z.transpose(0, 1)[None]
    assert moved.shape == (3, 4, 4, 6)
    testing.assert_close(moved.softmax(0).sum(1).transpose(0, 1), outer(x, z).softmax(1).sum(2))
    torch.testing.assert_close(moved.to_dense(), outer(x, z).to_dense().permute(1, 2, 0, 3))


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.bool), (torch.int32,) * 2])
def test_a_shared_matrix_goes_to_the_square_kernel(heads, dtypes, monkeypatch):
    calls, kernel = [], level_ops.square_mul
    monkeypatch.setattr(level_ops, "square_mul", lambda *args: calls.append(args) or kernel(*args))
    s = (scores(random_rows(KEYS, 6), random_rows(KEYS, 6))[:, :heads] * 9).to(dtypes[0])
    matrix = (randn(5, 5).relu() * 9).to(dtypes[1])
    testing.assert_close(s * matrix, [row * matrix[: row.size(1), : row.size(1)] for row in s])
    assert len(calls) == 1


@pytest.mark.parametrize("view", [lambda s: s, lambda s: s.mT, lambda s: s.permute(0, 3, 2, 1)])
def test_methods_follow_the_order_of_the_shape(view):
    s = view(scores(*operands()))
    heads = list(s.shape).index(2)
    dense = s.to_dense(math.nan).movedim(heads, -1)
    assert torch.equal(s.mask(), ~dense[..., 0].isnan()) and torch.equal(s.values(), dense[s.mask()])
    assert s.offsets().tolist() == [0, 6, 6, 14, 14] and s.offsets().dtype is torch.int64
    assert torch.equal(s.with_values(s.values() * 2), s * 2) and torch.allclose(s, s + 1e-12)
    assert torch.equal(s.with_values(s.values()[:, 1]), s.select(heads, 1))
    assert s.tolist() == [row.tolist() for row in s] and not torch.equal(s, s + 1)


def test_padding_options():
    x = jagged.from_rows([[1, 2], [3]], device=DEVICE)
    s = x[:, :, None] * 10 + x[:, None]
    assert s.to_dense(-1, (1, 3)).tolist() == [[[11, 12, -1]], [[33, -1, -1]]]
    assert s.mT.to_dense(0, (1, 3), padding_side="left").tolist() == [[[0, 12, 22]], [[0, 0, 33]]]
    assert s.to_dense(tensor([7, 8]), 2)[1].tolist() == [[33, 8], [7, 8]]
    assert repr(s.mT.cpu()).split() == (
        "JaggedTensor([[[11, 21], [12, 22]], [[33]]], shape=(2, 2, 2), ragged_dims=(1, 2), dtype=torch.int64)".split()
    )


def test_copies():
    s = scores(*operands()).mT.requires_grad_()
    s.sum().backward()
    twin = copy.deepcopy(s)
    testing.assert_close(twin.grad, torch.ones_like(s))
    with torch.no_grad():
        twin += 1
    testing.assert_close(twin - 1, s)
    testing.assert_close(s.cpu().softmax(2).to(DEVICE), s.softmax(2))
    assert s.to("meta").softmax(-1).shape == s.shape and s.contiguous().is_contiguous()
    assert s.new_zeros(2).tolist() == [0, 0] and scores(*[random_rows([1], 6)] * 2)[:, 0].isfinite().item()
    assert not s.clone().detach_().requires_grad


def test_edits_show_through_views():
    s = scores(*operands()).zero_()
    s[:, 0] += 1
    s.mT[2, 1, 3] = 5
    s[0].mul_(2)
    s.values().add_(1)
    assert s[0].tolist() == [[[3, 3]] * 3, [[1, 1]] * 3] and s[2, 1].tolist() == [[1, 1, 1, 6]] * 2


@pytest.mark.parametrize("part", ["s.diagonal(0, 2, 3)", "s[:1, :, 0]"])
def test_a_copy_refuses_the_edit_of_a_view(part):
    with pytest.raises(NotImplementedError, match="cannot pass an in-place edit on"):
        eval(part, {"s": scores(*operands())}).zero_()


@pytest.mark.parametrize("part", ["s[:, :, 1:].mT", "s.mT[..., 1:, :-1]", "s[:, 1, ::2][..., 1:]", "s.narrow(1, 1, 1)"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_edit_of_a_slice_reaches_its_base(part, requires_grad):
    def edit(s):
        s = s * 1
        eval(part).mul_(3)
        return s

    s = scores(*operands()).requires_grad_(requires_grad)
    found, expected = edit(s), row_by_row(edit, s)
    testing.assert_close(found, expected)
    if requires_grad:
        testing.assert_close(
            *(torch.autograd.grad(sum(r.sin().sum() for r in rows), s)[0] for rows in (found, expected))
        )


def test_an_edit_of_some_rows_reaches_their_base():
    s = scores(*operands()).fill_(1)
    s[1:].zero_()
    assert s.sum((1, 2, 3)).tolist() == [12, 0, 0, 0]


@pytest.mark.parametrize("part", ["s.mT.values()", "s[:, :, 1:][0]", "s.diagonal(0, 2, 3).values()"])
def test_an_edit_of_copied_values_is_reported(part):
    s = scores(*operands())
    eval(part).zero_()
    with pytest.raises(RuntimeError, match="did not reach"):
        s + 1


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("s + s.mT", "add along axis 3: row 0 has length 2 on the left and 3 on the right"),
        ("o * x[:, None]", "mul along axis 2: row 0 has length 2 on the left and 3"),
        ("x[:, :, None] + x[:2, None]", "the left has 4 rows and the right 2"),
        ("s * randn(3, 3)", r"\[3, 3\] is too short: it has size 3 along the ragged axis 3"),
        ("s + randn(2, 1, 1, 1)", "has size 2 along the batch axis"),
        ("x + z.mT", "has size 6 along axis 1, where another is ragged"),
        ("x[:, :, None].add_(z[:, None])", "cannot be written into a tensor with fewer"),
        ("randn(4, 2, 3, 4).add_(s)", "cannot be written into a dense tensor"),
        ("s.add_(s[None])", "does not broadcast"),
        ("setattr(x, 'data', s)", "cannot change the number of ragged axes"),
        ("s.with_values(randn(3))", "the rows hold 14 values"),
        ("s.gather(2, s[..., :1].sum(3, True).argsort(2))", "does not broadcast.* size 1 along axis 3"),
        ("s.scatter(1, s.new_zeros(4, 1, 1, 1).long(), 0)", "scatter does not broadcast"),
        ("x.gather(2, x.new_zeros(4, 1, 1).long())", "gather does not broadcast"),
        ("torch.cat([s, s.sum(2, True)], 3)", "cat does not broadcast"),
        ("x.view_as(s)", "is invalid for a tensor"),
        ("s.view(7, 7)", "is invalid for a tensor"),
    ],
)
def test_operands_that_do_not_fit(expression, message):
    x, z = operands()
    with pytest.raises(ValueError, match=message):
        eval(expression, {"x": x, "z": z, "s": scores(x, z), "o": outer(x, z), "randn": randn, "torch": torch})


@pytest.mark.parametrize("expression", ["s[..., -1]", "s.topk(1)", "s.unfold(3, 1, 1)", "s.narrow(3, 0, 1)"])
def test_an_error_names_the_row_that_is_too_short(expression):
    with pytest.raises(IndexError, match=r"out of range for row 3, which has length 0($|\. For up to k)"):
        eval(expression, {"s": scores(*operands())})


@pytest.mark.parametrize(
    "expression",
    """
    s.sum(0); s.mean((0, 2)); s.softmax(0); s.nonzero()
    s.lengths(); s.max_len; s.positions(); s.inverse_offsets(); F.embedding_bag(ids, randn(2, 2))
    jagged.slice_rows(s, 1); jagged.split_rows(s, 1); jagged.keep_where(s, s > 0); jagged.keep_where(x, ids > 0)
    """.replace("\n", ";")
    .strip("; ")
    .split(";"),
)
def test_what_is_not_supported_says_so(expression):
    x, z = operands()
    s = scores(x, z)
    names = {"x": x, "s": s, "ids": (s[:, 0] > 0).long()}
    with pytest.raises(NotImplementedError, match="JaggedTensor with two ragged axes"):
        eval(expression.strip(), globals() | names)


@pytest.mark.parametrize(
    "expression",
    "s.argmax(); F.layer_norm(s, [4]); s.numpy(); s + s.transpose(0, 1); x[ids]".split("; "),
)
def test_what_one_ragged_axis_refuses_is_refused(expression):
    x, z = operands()
    s = scores(x, z)
    with pytest.raises(NotImplementedError, match=r"is not supported on a JaggedTensor(?! whose batch)"):
        eval(expression, globals() | {"x": x, "s": s, "ids": (s[:, 0] > 0).long()})


def test_offsets_edited_in_place():
    offsets = tensor([0, 1, 3])
    x = JaggedTensor(randn(3), offsets, 3)
    before = x[:, :, None] * x[:, None]
    offsets[1] = 3
    assert [row.shape for row in (x[:, :, None] * x[:, None]).softmax(-1)] == [(3, 3), (0, 0)]
    for use in (lambda s: s + 1, lambda s: s.to_dense(), lambda s: s.mT.sum(1), repr):
        with pytest.raises(ValueError, match="offsets were edited in place"):
            use(before)


def test_pairs_are_counted_once_and_forgotten_with_either_offsets():
    x, z = operands()
    assert outer(x, z)._layout.starts is outer(x, z)._layout.starts
    gc.collect()
    kept = len(levels._counts)
    del z
    assert len(levels._counts) == kept - 1


def test_dropout_draws_once_for_each_pair():
    x = random_rows([30, 0, 10], 6)
    dropped = F.dropout(torch.ones_like(scores(x, x)), 0.25, inplace=True)
    assert 0.2 < (dropped == 0).double().mean() < 0.3


def test_out_and_flattened_operands():
    x, z = operands()
    s = scores(x, z)
    out = torch.empty_like(s)
    assert torch.add(s, 1, out=out) is out
    testing.assert_close(out, s + 1)
    factors = random_rows([1]).view(-1)
    testing.assert_close(factors * s, s * factors.item())


def test_autocast():
    x, z = (t.float() for t in operands())
    layer = torch.nn.Linear(6, 3, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = layer(outer(x, z)).softmax(2), row_by_row(lambda *r: layer(outer(*r)).softmax(2), x, z)
    assert found.dtype is expected[0].dtype
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, torch.bfloat16)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, z: scores(x, z).unflatten(1, (2, 1)).cumsum(3),
        lambda x, z: scores(x, z)[:, :1].reshape(len(x), x.size(1), z.size(1)).cumsum(1),
        lambda x, z: x.mT.unflatten(1, (6, 1)).cumsum(3),
        lambda x, z: x.mT[:, :1].reshape(len(x), x.size(1)).cumsum(1),
    ],
)
@pytest.mark.parametrize("keys", [[1, 1, 0], [2, 1, 0]])
def test_a_bound_of_one_is_not_mistaken_for_its_neighbour(function, keys):
    x, z = (random_rows(lengths, 6, requires_grad=True) for lengths in ([1, 0, 1], keys))
    found, expected = function(x, z).unbind(), row_by_row(function, x, z)
    torch.testing.assert_close(list(found), expected)
    grads = (torch.autograd.grad(sum(row.sin().sum() for row in rows), x)[0].values() for rows in (found, expected))
    torch.testing.assert_close(*grads)


def test_one_query_keeps_its_ragged_axes_together_in_a_view():
    s = scores(random_rows([1, 0], 6), random_rows([2, 3], 6))
    assert torch.equal(s[:, 0].view(2, 1, 1, 3), s[:, :1])


def test_vander_does_not_take_the_bound_for_its_size():
    for x in (random_rows([3, 2]), scores(random_rows([1, 4], 6), random_rows([3, 2], 6))):
        jagged.testing.assert_close(torch.linalg.vander(x), [torch.linalg.vander(row) for row in x.unbind()])
