"""`functional.hstu_mha` against its definition, pair by pair."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import testing
from jagged.functional import hstu_mha
from tests.oracle import DEVICE, randn, tensor
from tests.rules.nn.test_attention import D, assert_same, blocks, dense  # noqa: F401

LENGTHS = [5, 0, 9, 1]


def operands(lengths):
    total = sum(lengths)
    return dense(total, 2, D), dense(total, 2, D), dense(total, 2, 3), tensor([0, *itertools.accumulate(lengths)])


def is_allowed(a, b, length, targets, window, context, full):
    skipped = max(context - 1, 0)
    history = length - skipped - targets
    first, second = (min(max(place - skipped, 0), history) for place in (a, b))
    is_near = window == 0 or first - second <= window or (full > 0 and first >= history - full)
    return ((a == b or first > second) and is_near) or (context > 0 and first == 0 and second < history)


def definition(alpha, q, k, v, lengths, targets=None, limits=(0, 0, 0)):
    """Without the divisor."""
    results = []
    for row, parts in enumerate(zip(*(x.split(lengths) for x in (q, k, v)), strict=True)):
        length, (own_q, own_k, own_v) = lengths[row], (part.transpose(0, 1) for part in parts)
        pairs = itertools.product(range(length), repeat=2)
        seen = tensor([is_allowed(*pair, length, targets[row] if targets else 0, *limits) for pair in pairs])
        results.append((F.silu(alpha * own_q @ own_k.mT) * seen.view(length, length)) @ own_v)
    return torch.cat(results, 1).transpose(0, 1)


@pytest.mark.usefixtures("blocks")
@given(
    st.lists(st.tuples(st.integers(0, 24), st.integers(0, 5)), min_size=1, max_size=5),
    st.booleans(),
    st.tuples(*[st.just(0) | st.integers(1, 7)] * 3),
)
def test_every_mask(rows, has_targets, limits):
    lengths, targets = [length for length, _ in rows], [min(row) for row in rows] if has_targets else None
    q, k, v, offsets = operands(lengths)
    out = hstu_mha(7, 0.4, q, k, v, offsets, True, 0.0, True, targets and tensor(targets), None, *limits)
    assert_same([out], [definition(0.4, q, k, v, lengths, targets, limits) / 7], [q, k, v])


@pytest.mark.parametrize("shape", [(), (1,), (15,), (15, 1, 1)])
def test_a_scale_replaces_the_divisor(shape):
    (q, k, v, offsets), scale = operands(LENGTHS), dense(*shape)
    expected = definition(0.4, q, k, v, LENGTHS)
    torch.testing.assert_close(hstu_mha(50, 0.4, q, k, v, offsets.int(), attn_scale=0.3), expected * 0.3)
    out = hstu_mha(50, 0.4, q, k, v, offsets, attn_scale=scale)
    assert_same([out], [expected * scale.view(-1, 1, 1)], [q, k, v, scale])


@pytest.mark.parametrize(("entry", "scale", "max_seq_len"), [(40.0, 1e-4, 8), (0.02, 1.0, 8192)])
def test_a_scale_keeps_float16_in_range_whatever_the_divisor(entry, scale, max_seq_len):
    q, offsets = torch.full((8, 2, D), entry, device=DEVICE).half(), tensor([0, 8])
    out = hstu_mha(max_seq_len, 1.0, q, q, q, offsets, attn_scale=tensor(scale))
    expected = definition(1.0, *[q.double()] * 3, [8]) * scale
    torch.testing.assert_close(out, expected.half(), rtol=1e-2, atol=0)


def test_a_negative_count_of_targets_means_none():
    q, k, v, offsets = operands([6])
    out = hstu_mha(1, 0.4, q, k, v, offsets, num_targets=tensor([-2]), max_attn_len=1, min_full_attn_seq_len=2)
    torch.testing.assert_close(out, definition(0.4, q, k, v, [6], None, (1, 0, 2)))


def test_jagged_operands():
    (q, k, v, offsets), scale = operands(LENGTHS), dense(15)
    *parts, scales = (jagged.from_lengths(x, LENGTHS) for x in (q, k, v, scale))
    expected = hstu_mha(9, 0.4, q, k, v, offsets, attn_scale=scale).split(LENGTHS)
    assert_same(hstu_mha(9, 0.4, *parts, attn_scale=scales).unbind(), expected, [q, k, v, scale])


def test_it_is_the_torch_expression():
    q, k, v = (jagged.from_lengths(x, LENGTHS) for x in operands(LENGTHS)[:3])
    weights = (F.silu(0.4 * q.transpose(1, 2) @ k.permute(0, 2, 3, 1)) / 9).tril()
    testing.assert_close(hstu_mha(9, 0.4, q, k, v), (weights @ v.transpose(1, 2)).transpose(1, 2))


def test_dropout():
    q, offsets = randn(600, 2, D), torch.arange(601, device=DEVICE)  # one weight for each token and head
    whole, dropped = (hstu_mha(1, 1.0, q, q, q, offsets, dropout_pr=0.25, training=mode) for mode in (False, True))
    is_kept = dropped.any(-1, keepdim=True)
    torch.testing.assert_close(dropped, whole * is_kept / 0.75)
    assert 0.7 < is_kept.double().mean() < 0.8
    assert not hstu_mha(1, 1.0, q, q, q, offsets, dropout_pr=1.0).any()


def test_a_head_too_wide_for_the_kernel():
    q = dense(15, 1, 300)
    assert_same([hstu_mha(1, 0.01, q, q, q, operands(LENGTHS)[3])], [definition(0.01, q, q, q, LENGTHS)], [q])


def test_torch_func_is_refused():
    q, k, v, offsets = operands(LENGTHS)
    with pytest.raises(NotImplementedError, match="cannot differentiate hstu_mha"):
        torch.func.grad(lambda x: hstu_mha(9, 1.0, x, k, v, offsets).sum())(q)


def test_it_compiles():
    def run(q, k, v, offsets, targets):
        return hstu_mha(9, 0.4, q, k, v, offsets, num_targets=targets, attn_scale=q[:, 0, 0], max_attn_len=2)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = *operands(LENGTHS), tensor([2, 0, 1, 0])
    assert_same([compiled(*arguments)], [run(*arguments)], arguments[:3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: {"causal": False}, "causal must be True"),
        (lambda q: {"max_seq_len": 0}, "max_seq_len divides"),
        (lambda q: {"max_attn_len": -1}, "max_attn_len must not be negative"),
        (lambda q: {"dropout_pr": 1.5}, "dropout_pr must lie"),
        (lambda q: {"alpha": q[0, 0, 0]}, "alpha must be a number"),
        (lambda q: {"k": q[:, :1]}, r"\[15, 2, 6\], \[15, 1, 6\] and"),
        (lambda q: {"k": q.float()}, "one floating-point dtype"),
        (lambda q: {"k": jagged.from_lengths(q, LENGTHS)}, "must be plain tensors"),
        (lambda q: {"seq_offsets": None}, "pass seq_offsets"),
        (lambda q: {"seq_offsets": tensor([0, 14])}, "seq_offsets must end at the number of values, 15"),
        (lambda q: {"seq_offsets": tensor([0, 20, 15])}, "seq_offsets must never decrease"),
        (lambda q: {"num_targets": tensor([1, 1])}, "4 rows, but 2 num_targets"),
        (lambda q: {"attn_scale": randn(4)}, "one for each of the 15 tokens"),
    ],
)
def test_mistakes_are_named(change, message):
    given = dict(zip(("q", "k", "v", "seq_offsets"), operands(LENGTHS), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        hstu_mha(**{"max_seq_len": 9, "alpha": 1.0, **given, **change(given["q"])})


@given(st.lists(st.integers(-5, 30) | st.sampled_from([-(2**63), 2**62]), min_size=4, max_size=4))
def test_unchecked_offsets_reach_nothing_outside(offsets):
    q, k, v, _ = operands(LENGTHS)
    out = hstu_mha(9, 1.0, q, k, v, tensor(offsets), num_targets=tensor(offsets[1:]), check=False)
    assert [grad.cpu().shape for grad in torch.autograd.grad(out.sum(), (q, v))] == [q.shape, v.shape]
