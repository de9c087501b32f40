"""`scaled_dot_product_attention` against its definition on each row alone, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import jagged
from jagged import JaggedTensor, testing
from jagged_kernels.twins import attention as twin
from jagged_kernels.twins import buckets
from tests.oracle import gradients, randn, random_rows

sdpa = F.scaled_dot_product_attention
D = 6
LENGTHS, KEY_LENGTHS = [3, 0, 7, 2, 9, 1], [5, 2, 7, 0, 4, 1]
B, S = len(LENGTHS), 11

# Pairs of lengths, for the queries and the keys.
length_pairs = st.lists(st.tuples(*[st.integers(0, 4) | st.integers(0, 40)] * 2), min_size=1, max_size=7)


@pytest.fixture(params=["usual", "tiny"])
def pieces(request, monkeypatch):
    """The CPU path as it is, or cut so finely that short rows fill several buckets and blocks."""
    if request.param == "tiny":
        monkeypatch.setattr(buckets, "_CALL_COST", 2000)
        monkeypatch.setattr(buckets, "_BUCKET_ELEMENTS", 800)
        monkeypatch.setattr(buckets, "_CLASSES_PER_DOUBLING", 1)
        monkeypatch.setattr(twin, "_BLOCK_SCORES", 1)
        monkeypatch.setattr(twin, "_LEAST_BLOCK", 3)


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
def test_any_lengths(pieces, causal, pairs, value_size):
    lengths, key_lengths = zip(*pairs, strict=True)
    k = rows(key_lengths, 2)
    v = k.with_values(randn(sum(key_lengths), 2, value_size)).requires_grad_()
    check(rows(lengths, 2), k, v, causal=causal)


@pytest.mark.parametrize("causal", [None, "start"])
@given(testing.lengths(st.integers(1, 8), max_total=90))
def test_slices_of_one_projection(pieces, causal, lengths):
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
def test_masks(pieces, kind, form):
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


def test_what_a_mask_holds_beyond_a_row_is_never_read(pieces):
    q, k, v = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2), rows(KEY_LENGTHS, 2)
    is_real = q.mask()[:, None, :, None] & k.mask()[:, None, None]
    check(q, k, v, randn(*is_real.shape).masked_fill(~is_real, math.nan))


def test_upper_left_is_causal():
    q, k = rows(LENGTHS, 2), rows(KEY_LENGTHS, 2)
    testing.assert_close(sdpa(q, k, k, causal_upper_left(9, 7)), sdpa(q, k, k, is_causal=True))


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
