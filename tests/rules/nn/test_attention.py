"""`scaled_dot_product_attention` against its definition on each row alone, in float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import JaggedTensor, testing
from jagged._ops import attention as fused
from jagged_kernels.reference import attention as references
from jagged_kernels.reference import buckets
from tests.oracle import DEVICE, gradients, randn, random_rows, tensor

sdpa = F.scaled_dot_product_attention
D = 6
LENGTHS, KEY_LENGTHS = [3, 0, 7, 2, 9, 1], [5, 2, 7, 0, 4, 1]
B, S = len(LENGTHS), 11

# Pairs of lengths, for the queries and the keys.
length_pairs = st.lists(st.tuples(*[st.integers(0, 4) | st.integers(0, 40)] * 2), min_size=1, max_size=7)


@pytest.fixture(params=["usual", "tiny"])
def blocks(request, monkeypatch):
    """The CPU path as it is, or cut so finely that short rows fill several buckets and blocks."""
    if request.param == "tiny":
        monkeypatch.setattr(buckets, "_CALL_COST", 2000)
        monkeypatch.setattr(buckets, "_BUCKET_ELEMENTS", 800)
        monkeypatch.setattr(buckets, "_CLASSES_PER_DOUBLING", 1)
        monkeypatch.setattr(references, "_BLOCK_SCORES", 1)
        monkeypatch.setattr(references, "_LEAST_BLOCK", 3)


def rows(lengths, *heads, size=D):
    """A leaf `[B, *heads, j, size]`."""
    return random_rows(lengths, *heads, size).movedim(1, -2).requires_grad_()


def dense(*shape):
    return randn(*shape, requires_grad=True)


def definition(q, k, v, mask=None, causal=None, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        height, width = scores.shape[-2:]
        seen = torch.ones(height, width, dtype=torch.bool, device=q.device).tril((causal == "end") * (width - height))
        scores = scores.masked_fill(~seen, -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0) @ v


def row_by_row(q, k, v, mask=None, **options):
    """All have the batch axis first, if they have one."""
    operands, rank = [q, k, v, mask], max(x.dim() for x in (q, k, v))
    count = next(len(x) for x in operands if isinstance(x, JaggedTensor))
    split = [x.unbind() if x is not None and x.dim() == rank else [x] for x in operands]
    results = []
    for row in range(count):
        own = [parts[row % len(parts)] for parts in split]
        lengths = {}
        for x, part, sides in zip(operands, own, ("q-", "k-", "k-", "qk"), strict=True):
            if isinstance(x, JaggedTensor):
                lengths |= {sides[dim - x.dim()]: part.size(dim - x.dim()) for dim in x._layout.axes[1:]}
        height, width = lengths.get("q", q.size(-2)), lengths.get("k", k.size(-2))
        cut = [x[..., :n, :].expand(*x.shape[:-2], n, -1) for x, n in zip(own, (height, width, width), strict=False)]
        results.append(definition(*cut, None if mask is None else own[3][..., :height, :width], **options))
    return results


def check(q, k, v, mask=None, causal=None, **options):
    given_mask = causal_lower_right(q.size(-2), k.size(-2)) if causal == "end" else mask
    result = sdpa(q, k, v, given_mask, is_causal=causal == "start", **options)
    expected = row_by_row(q, k, v, mask, causal=causal, **options)
    assert_same(result.unbind(), expected, [x for x in (q, k, v, mask) if x is not None and x.requires_grad])
    return result


def assert_same(found, expected, leaves):
    torch.testing.assert_close(list(found), list(expected), rtol=1e-9, atol=1e-9)
    weights = [torch.randn_like(part) for part in expected]
    for ours, theirs in zip(gradients(found, weights, leaves), gradients(expected, weights, leaves), strict=True):
        testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("causal", [None, "start", "end"])
@given(length_pairs, st.sampled_from([D, 3]))
@example([(0, 0)], D)
@example([(0, 3), (2, 0)], D)
@example([(1, 5), (5, 1), (3, 3)], D)  # equal bounds, which torch would take for the upper left
def test_any_lengths(blocks, causal, pairs, value_size):
    lengths, key_lengths = zip(*pairs, strict=True)
    k = rows(key_lengths, 2)
    v = k.with_values(randn(sum(key_lengths), 2, value_size)).requires_grad_()
    check(rows(lengths, 2), k, v, causal=causal)


@pytest.mark.parametrize("causal", [None, "start"])
@given(testing.lengths(st.integers(1, 8), max_total=90))
def test_slices_of_one_projection(blocks, causal, lengths):
    x = random_rows(lengths, 3, 2, D, requires_grad=True)
    q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
    found = sdpa(q, k, v, is_causal=bool(causal)).unbind()
    assert_same(found, [definition(*row.permute(1, 2, 0, 3), causal=causal) for row in x.unbind()], [x])


@pytest.mark.parametrize(
    ("heads", "enable_gqa"),
    [
        (((), (), ()), False),
        (((4,), (1,), (1,)), False),
        (((1,), (4,), (1,)), False),
        (((4,), (2,), (2,)), True),
        (((4,), (2,), (1,)), True),
        (((2, 2), (2, 1), (2, 1)), False),
        (((2, 2), (1, 2), (2, 2)), False),
        (((2, 4), (1, 2), (2, 2)), True),
    ],
)
@pytest.mark.parametrize("value_size", [D, 3])
def test_heads(heads, enable_gqa, value_size):
    q, k, v = rows(LENGTHS, *heads[0]), rows(KEY_LENGTHS, *heads[1]), rows(KEY_LENGTHS, *heads[2], size=value_size)
    check(q, k, v, enable_gqa=enable_gqa)
    check(q, k, v, randn(B, *heads[0][:1], *[1] * len(heads[0][1:]), S, S), enable_gqa=enable_gqa)


@pytest.mark.parametrize("scale", [0.0, -0.7, 2.0])
def test_scale(scale):
    check(rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2), causal="start", scale=scale)


MIXED = {
    "queries": lambda: (dense(B, 2, 3, D), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)),
    "shared queries": lambda: (dense(3, D), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)),
    "no queries": lambda: (dense(B, 2, 0, D), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)),
    "keys": lambda: (rows(LENGTHS, 2), dense(B, 2, 4, D), dense(B, 2, 4, D)),
    "no keys": lambda: (rows(LENGTHS, 2), dense(B, 2, 0, D), dense(B, 2, 0, D)),
    "shared keys": lambda: (rows(LENGTHS, 2), dense(1, 2, 4, D), dense(2, 4, D)),
    "shared keys alone": lambda: (rows(LENGTHS, 2), dense(1, 2, 4, D), dense(B, 2, 4, D)),
    "values": lambda: (rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), dense(B, 2, S, D)),
    "a table of values": lambda: (rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), dense(S, D)),
    "one value": lambda: (rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), dense(1, 2, 1, D)),
    "keys beside jagged values": lambda: (rows(LENGTHS, 2), dense(B, 2, S, D), rows(KEY_LENGTHS, 2)),
}


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("causal", [None, "start", "end"])
@pytest.mark.parametrize("kind", MIXED)
def test_dense_operands(kind, causal):
    q, k, v = MIXED[kind]()
    assert isinstance(check(q, k, v, causal=causal), JaggedTensor) == isinstance(q, JaggedTensor)


MASKS = {
    "shared": lambda: randn(S, S),
    "whole": lambda: randn(B, 2, S, S),
    "by key": lambda: randn(B, 1, 1, S),
    "by query": lambda: randn(2, S, 1),
    "jagged keys": lambda: random_rows(KEY_LENGTHS)[:, None, None],
    "jagged keys by query": lambda: random_rows(KEY_LENGTHS, 2, S).movedim(1, -1),
    "jagged queries": lambda: random_rows(LENGTHS)[:, None, :, None],
    "jagged queries by key": lambda: random_rows(LENGTHS, 2, S).transpose(1, 2),
}


@pytest.mark.parametrize("form", ["bool", "hiding"])
@pytest.mark.parametrize("kind", MASKS)
def test_masks(blocks, kind, form):
    """Half of all entries hide, so some queries see nothing."""
    mask = MASKS[kind]()
    mask = mask > 0 if form == "bool" else mask.masked_fill(mask < 0, -math.inf)
    q, k, v = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)
    check(q, k, v, mask)
    check(q, k, v, mask, causal="start")
    check(q, k, v, mask, scale=-1.0)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("batch", [1, B])
def test_masks_beside_dense_operands(kind, batch):
    check(dense(batch, 2, S, D), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2), MASKS[kind]())
    check(rows(LENGTHS, 2), dense(batch, 2, S, D), dense(batch, 2, S, D), MASKS[kind]())


def test_what_a_mask_holds_beyond_a_row_is_never_read(blocks):
    q, k, v = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)
    is_real = q.mask()[:, None, :, None] & k.mask()[:, None, None]
    check(q, k, v, randn(*is_real.shape).masked_fill(~is_real, math.nan))


def test_upper_left_is_causal():
    q, k = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2)
    testing.assert_close(sdpa(q, k, k, causal_upper_left(9, 7)), sdpa(q, k, k, is_causal=True))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lower_right_with_equal_bounds(is_compiled):
    """Torch takes that for the upper left, as it may on dense tensors, which it still gets to handle."""

    def run(q, k, bias):
        return sdpa(q, k, k, attn_mask=bias)

    run = torch.compile(run, fullgraph=True, backend="eager") if is_compiled else run
    q, k, bias = rows([2, 5], 2).detach(), rows([5, 3], 2).detach(), causal_lower_right(5, 5)
    testing.assert_close(run(q, k, bias), row_by_row(q, k, k, causal="end"))
    q, k = q.to_dense(), k.to_dense()
    torch.testing.assert_close(run(q, k, bias), definition(q, k, k, causal="end"))


def test_the_batch_axis_need_not_come_first():
    q, k = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2)
    mask, few = randn(B, 1, S, S), dense(B, 2, S, D)
    for query in (q, few):
        moved = sdpa(*(x.transpose(0, 1) for x in (query, k, k, mask)))
        testing.assert_close(moved.transpose(0, 1), sdpa(query, k, k, mask))


def test_attention_between_feature_axes():
    x, shared = random_rows(LENGTHS, 3, D, requires_grad=True), dense(4, D)
    assert_same(sdpa(x, x, x).unbind(), [definition(row, row, row) for row in x.unbind()], [x])
    assert_same(sdpa(shared, x, x).unbind(), [definition(shared, row, row) for row in x.unbind()], [x, shared])


def test_no_rows():
    q = jagged.from_lengths(randn(0, 2, D), []).transpose(1, 2).requires_grad_()
    out = sdpa(q, q, q)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == (0, 2, 0, D)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("causal", [None, "start", "end"])
@pytest.mark.parametrize("kind", [None, *MIXED])
def test_the_unfused_route(monkeypatch, kind, causal):
    monkeypatch.setattr(fused, "MAX_HEAD_SIZE", D - 1)
    monkeypatch.setattr(fused, "run_forward", None)
    check(*(MIXED[kind]() if kind else (rows(LENGTHS), rows(KEY_LENGTHS), rows(KEY_LENGTHS))), causal=causal)


@pytest.mark.parametrize(("size", "value_size"), [(257, 3), (3, 300), (0, 3), (3, 0)])
def test_head_sizes_that_the_kernel_lacks(size, value_size):
    q, k, v = rows(LENGTHS, 4, size=size), rows(KEY_LENGTHS, 2, size=size), rows(KEY_LENGTHS, 2, size=value_size)
    check(q, k, v, causal="start", scale=0.1, enable_gqa=True)


def pair_mask():
    return random_rows(LENGTHS, 2, 1).transpose(1, 2) * random_rows(KEY_LENGTHS)[:, None, None]


@pytest.mark.parametrize("make", [*MASKS.values(), pair_mask], ids=[*MASKS, "two ragged axes"])
def test_a_bias_gets_its_gradient(make):
    bias = make()
    bias = bias.masked_fill(bias < -0.5, -math.inf).requires_grad_()
    check(rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2), bias, causal="start")
    check(dense(B, 2, S, D), rows(KEY_LENGTHS, 1), rows(KEY_LENGTHS, 2), bias)
    check(rows(LENGTHS, 2), dense(1, 2, S, D), dense(B, 2, S, D), bias)


def test_a_bool_mask_with_two_ragged_axes():
    check(rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2), pair_mask() > 0)


def test_a_huge_bias_on_all_of_a_querys_keys():
    """It leaves the weights equal, and would swallow the logarithm of their sum."""
    mask = randn(S, S).index_fill(0, tensor(1), torch.finfo(torch.float64).min)
    check(rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2), mask)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.3}, {"scale": -1.0}, "unfused"], ids=str)
@settings(max_examples=settings.default.max_examples // 3)
@given(length_pairs, st.integers(0, 6), st.sampled_from([math.nan, math.inf, 1e3]))
def test_rows_never_see_each_other(blocks, options, pairs, row, poison):
    (lengths, key_lengths), row = zip(*pairs, strict=True), row % len(pairs)
    options = {"attn_mask": dense(1, 1)} if options == "unfused" else options

    def others(q, k, v, grad):
        torch.manual_seed(0)
        out = sdpa(*(x.requires_grad_() for x in (q, k, v)), **options)
        results = out, *torch.autograd.grad(out, (q, k, v), grad)
        return [part for x in results for place, part in enumerate(x.unbind()) if place != row]

    operands = [rows(sizes, 2).detach() for sizes in (lengths, key_lengths, key_lengths, lengths)]
    is_chosen = torch.arange(len(pairs), device=DEVICE).view(-1, 1, 1, 1) == row
    poisoned = [x.masked_fill(is_chosen, poison) for x in operands]
    torch.testing.assert_close(others(*poisoned), others(*operands), rtol=0, atol=0)


@pytest.mark.parametrize("mask", [None, "unfused"])
def test_dropout_zeroes_weights_and_scales_the_rest(blocks, mask):
    """With the identity for values, the result is the weights, which then say what the gradients must be."""
    q, k = rows([40, 0, 300], 2), rows([D, 2, D], 2)
    v, identity = rows([D, 2, D], 2), torch.eye(D, dtype=torch.float64, device=DEVICE)

    def dropped(values):
        torch.manual_seed(1)
        return sdpa(q, k, values, mask and dense(1, 1), 0.25)

    kept = dropped(identity) != 0
    assert 0.72 < kept.values().double().mean() < 0.78
    assert all(0.68 < share < 0.82 for share in kept.values().double().mean(0).flatten())
    assert_same([dropped(v).values()], [((sdpa(q, k, identity) * kept / 0.75) @ v.to_dense()).values()], [q, k, v])
    assert not torch.equal(*(sdpa(q, k, v, dropout_p=0.25) for _ in range(2)))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_twin_drops_what_the_kernel_drops(backend):
    q, results = rows([9, 0, 4], 1), []
    for name in (backend, "torch"):
        torch.manual_seed(1)
        with jagged.backend(name):
            results.append(sdpa(q, q, q, dropout_p=0.6))
    testing.assert_close(*results)


def test_dropping_everything():
    q = rows(LENGTHS, 2)
    out = sdpa(q, q, q, dropout_p=1.0)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights(use_reentrant):
    def run(x):
        return sdpa(x, x, x, dropout_p=0.5)

    q, found = rows(LENGTHS, 2), []
    for call in (run, functools.partial(checkpoint, run, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        q.grad = None
        call(q).square().sum().backward()
        found.append(q.grad)
    testing.assert_close(*found)


@pytest.mark.parametrize("mask", [None, "fused", "unfused"])
def test_autocast(mask):
    q = rows(LENGTHS, 2).detach().float().requires_grad_()
    mask = mask and randn(S, S).float().requires_grad_(mask == "unfused")
    with torch.autocast(DEVICE, torch.bfloat16):
        out = sdpa(q, q.bfloat16(), q, mask, scale=-0.3)
        assert sdpa(*[q.double()] * 3).dtype is torch.float64
    expected = sdpa(q, q, q, mask, scale=-0.3)
    assert out.dtype is torch.bfloat16
    testing.assert_close(out.float(), expected, rtol=0.03, atol=0.03)
    testing.assert_close(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, expected)), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("heads", [(2,), ()], ids=["the common form", "another"])
def test_a_second_derivative_is_refused(heads):
    q = rows(LENGTHS, *heads)
    (grad,) = torch.autograd.grad(sdpa(q, q, q).sum(), q, create_graph=True)
    testing.assert_close(grad, torch.autograd.grad(sdpa(q, q, q).sum(), q)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((grad * q).sum(), q)


def test_the_unfused_route_has_a_second_derivative():
    def run(values, bias):
        q = jagged.from_lengths(values, [2, 0, 3])
        return sdpa(q, q, q, bias, is_causal=True).values()

    assert torch.autograd.gradgradcheck(run, (dense(5, 2), dense(3, 3)), fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("edited", ["operand", "result", "offsets"])
def test_an_edit_before_the_backward_pass_is_seen(edited):
    q = rows(LENGTHS, 2) * 1
    out = sdpa(q, q, q)
    loss = out.values().sum()
    {"operand": q, "result": out, "offsets": q.offsets()}[edited].mul_(1)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.gpu
def test_a_cuda_graph_draws_new_noise():
    q, graph = rows(LENGTHS, 2).detach(), torch.cuda.CUDAGraph()
    sdpa(q, q, q, dropout_p=0.5)
    with torch.cuda.graph(graph):
        out = sdpa(q, q, q, dropout_p=0.5)
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: sdpa(q, rows(LENGTHS, 2), rows(LENGTHS, 2)), "4, 2 and 2 heads.*enable_gqa=True"),
        (lambda q: sdpa(q, *[rows(LENGTHS, 3)] * 2, enable_gqa=True), "must divide the query's"),
        (lambda q: sdpa(q, q[..., :2], q), "head size 6 but key 2"),
        (lambda q: sdpa(q, q, rows(KEY_LENGTHS, 4)), "key and value: row 0 has length 3 on the left and 5"),
        (lambda q: sdpa(q, *[q[:2]] * 2), "query has 6 rows but key 2"),
        (lambda q: sdpa(q, *[randn(2, 4, 3, D)] * 2), "key has batch size 2; it needs 6 or 1"),
        (lambda q: sdpa(q, randn(3, D), randn(4, D)), "key has length 3 but value 4"),
        (lambda q: sdpa(q, q, randn(4, D)), "too short"),
        (lambda q: sdpa(q, q.float(), q), "one floating-point dtype"),
        (lambda q: sdpa(*[q.long()] * 3), "one floating-point dtype"),
        (lambda q: sdpa(q, q, randn(S, D).to("meta")), "operands are on"),
        (lambda q: sdpa(q, q, q, randn(S, S).long()), "attn_mask must be bool"),
        (lambda q: sdpa(q, q, q, randn(S, 8)), "size 8 along the keys, and needs 1 or at least max_len, 9"),
        (lambda q: sdpa(randn(3, D), q, q, randn(S, S)), "size 11 along the queries, and needs 1 or 3"),
        (lambda q: sdpa(q, q, q, randn(3, S, S)), "does not broadcast to the batch and heads"),
        (lambda q: sdpa(q, q, q, randn(1, 1, 1, S, S)), "more axes than the scores"),
        (lambda q: sdpa(q, q, q, MASKS["jagged keys"]()), "key and attn_mask: row 0 has length 3"),
        (lambda q: sdpa(q, q, q, pair_mask()[:, :1]), "key and attn_mask: row 0 has length 3"),
        (lambda q: sdpa(q, q, q, causal_upper_left(3, 3)), "size 3 along the queries"),
        (lambda q: sdpa(q, q, q, causal_upper_left(S, S), is_causal=True), "not both"),
        (lambda q: sdpa(q, q, q, dropout_p=-0.1), "dropout_p must lie"),
        (lambda q: sdpa(q, q, q, random_rows(LENGTHS)), r"a mask like \[B, 1, 1, j\]"),
        (lambda q: sdpa(*[q.transpose(0, 2)] * 3), r"need to be like \[B, H, j, D\]"),
        (lambda q: sdpa(*[q.mT] * 3), r"need to be like \[B, H, j, D\]"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=f"^scaled_dot_product_attention.*{message}"):
        call(rows(LENGTHS, 4))
