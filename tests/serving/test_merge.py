"""`merge_state`, `merge_state_in_place` and `merge_states`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged.serving import merge_state, merge_state_in_place, merge_states
from tests.oracle import DEVICE, assert_near, assert_same_bits, kernels_under, randn, tensor, tunings

EMPTY = -math.inf
DTYPES = [torch.float16, torch.float32, torch.float64]
sizes = st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 3, 8, 20, 67]))


def by_softmax(v, s):
    """Of states `[K, H, D]` and `[K, H]`, in float64. Heads without any weight are worked around, not through."""
    is_empty = s == EMPTY
    has_none = is_empty.all(0)
    scores = s.double().masked_fill(has_none, 0) * math.log(2)
    merged = (scores.softmax(0)[..., None] * v.double().masked_fill(is_empty[..., None], 0)).sum(0)
    return merged, (scores.logsumexp(0) / math.log(2)).masked_fill(has_none, EMPTY)


def states(*shape, dtype=torch.float32):
    """A third are empty, and hold NaN."""
    s = (3 * randn(*shape[:-1])).to(torch.promote_types(dtype, torch.float32))
    s.masked_fill_(torch.rand_like(s) < 1 / 3, EMPTY)
    return randn(*shape).to(dtype).masked_fill_((s == EMPTY)[..., None], math.nan), s


def assert_merges(merge, v, s, counts):
    """`merge(v, s)` and its gradients, for `[T, H, D]` and `[T, H]` that hold `counts` states for each token."""
    v, s = v.requires_grad_(), s.requires_grad_()
    found = merge(v, s)
    expected = [torch.stack(parts) for parts in zip(*map(by_softmax, v.split(counts), s.split(counts)), strict=True)]
    grads = [torch.randn_like(result) for result in found]
    found = *found, *torch.autograd.grad(found, (v, s), grads)
    expected += torch.autograd.grad(expected, (v, s), [grad.double() for grad in grads])
    for actual, wanted, like, size in zip(found, expected, (v, s, v, s), (4, 8, 4, 4 + v.size(-1)), strict=True):
        assert actual.dtype == like.dtype
        assert_near(actual, wanted, size=size)


def test_the_worked_example(backend):
    v, s = tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 2.0]]).view(1, 3, 1, 2), tensor([1, 3, 1]).half().view(1, 3, 1)

    def rounded(state):
        return [round(number, 4) for part in state for number in part.flatten().tolist()]

    pair = merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1])
    assert rounded(pair) == [0.2, 0.8, 3.3219]
    assert merge_state_in_place(*pair, v[:, 2], s[:, 2]) is None
    assert rounded(pair) == rounded(merge_states(v, s)) == [0.5, 1.0, 3.585]


@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(st.integers(1, 5), st.sampled_from([0, 1, 2, 3, 9]), sizes, st.sampled_from(DTYPES), st.data(), tunings)
def test_stacks_and_pairs(backend, tokens, count, sizes, dtype, data, tiles):
    form = data.draw(st.sampled_from(["stack", "strided stack", "pair", "strided pair"]))
    count = 2 if "pair" in form else count

    def merge(v, s):
        v, s = (part.unflatten(0, (tokens, count)) for part in (v, s))
        if form == "strided stack":
            v, s = (part.transpose(0, -1).contiguous().transpose(0, -1) for part in (v, s))
        if "stack" in form:
            return merge_states(v, s)
        return merge_state(v[:, 0].contiguous(), s[:, 0], v[:, 1], s[:, 1] if form == "pair" else s[:, 1].T.clone().T)

    with kernels_under(tiles):
        assert_merges(merge, *states(tokens * count, *sizes, dtype=dtype), [count] * tokens)


@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(st.sampled_from([0, 1, 2, 11]), min_size=1, max_size=5), sizes, st.sampled_from(DTYPES), tunings)
def test_a_ragged_number_of_states(backend, counts, sizes, dtype, tiles):
    def merge(v, s):
        return merge_states(jagged.from_lengths(v, counts), jagged.from_lengths(s, counts))

    with kernels_under(tiles):
        assert_merges(merge, *states(sum(counts), *sizes, dtype=dtype), counts)


@pytest.mark.parametrize(("tokens", "count"), [(1, 70), (9, 10)])
def test_more_states_than_a_tile_holds(backend, tokens, count):
    def merge(v, s):
        return merge_states(v.unflatten(0, (tokens, count)), s.unflatten(0, (tokens, count)))

    assert_merges(merge, *states(tokens * count, 1, 256), [count] * tokens)


@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(st.booleans(), max_size=7), sizes, st.booleans(), tunings)
def test_in_place(backend, flags, sizes, is_masked, tiles):
    v, s = states(len(flags), 3, *sizes, dtype=torch.float16)
    expected, mask = (v.clone(), s.clone()), tensor(flags, dtype=torch.bool) | (not is_masked)
    with kernels_under(tiles):
        for target, merged in zip(expected, merge_state(v[:, 0], s[:, 0], v[:, 2], s[:, 2]), strict=True):
            target[mask, 0] = merged[mask]
        merge_state_in_place(v[:, 0], s[:, 0], v[:, 2], s[:, 2], mask if is_masked else None)
    assert_same_bits(v, expected[0])
    assert_same_bits(s, expected[1])


def test_the_identity_is_exact_at_any_scale(backend):
    v, s = randn(4, 1, 5).float(), tensor([[-3e38], [-60000.0], [0.3], [3e38]])
    for found in merge_state(v, s, v * math.nan, s.clone().fill_(EMPTY)), merge_states(v[:, None], s[:, None]):
        assert torch.equal(found[0], v) and torch.equal(found[1], s)
    (grad,) = torch.autograd.grad(merge_state(v.requires_grad_(), s, v.detach(), s)[0].sum(), v)
    assert (grad == 0.5).all()


def test_a_nan_score_spoils_only_its_head(backend):
    v, s = torch.ones(1, 2, 3, 4, device=DEVICE), tensor([[[math.nan, math.nan, 0.0], [0.0, EMPTY, 0.0]]])
    v, s = merge_states(v, s)
    assert v[0, :2].isnan().all() and s[0, :2].isnan().all() and (v[0, 2] == 1).all() and s[0, 2] == 1


def test_jagged_tokens(backend):
    plain = states(5, 2, 2, 3)
    expected, (v, s) = merge_states(*plain), (jagged.from_lengths(part, [2, 0, 3]) for part in plain)
    first, second = [(v[:, :, k], s[:, :, k]) for k in range(2)]
    results = [merge_states(v, s), merge_state(*first, *second), first]
    merge_state_in_place(*first, *second, jagged.from_lengths(tensor([True] * 5), [2, 0, 3]))
    for result in results:
        assert all(part.lengths().tolist() == [2, 0, 3] for part in result)
        torch.testing.assert_close(tuple(part.values() for part in result), expected)


def test_second_derivatives():
    def merge(v, s):
        v, s = merge_state(v[0], s[0], v[1], s[1].masked_fill(tensor([[True], [False]]), EMPTY))
        return merge_states(jagged.from_lengths(v, [2]), jagged.from_lengths(s, [2]))

    leaves = randn(2, 2, 1, 2, requires_grad=True), randn(2, 2, 1, requires_grad=True)
    assert torch.autograd.gradgradcheck(merge, leaves, fast_mode=True, nondet_tol=1e-12)


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE)


V, S = zeros(3, 2, 4), zeros(3, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (merge_state, (V, S, V[:2], S), ValueError, r"v_b is \[2, 2, 4\]"),
        (merge_state, (V, S.T, V, S.T), ValueError, r"s_a is \[2, 3\]"),
        (merge_state, (V, S, V.half(), S), ValueError, "torch.float32 and torch.float16"),
        (merge_state, (V, S.long(), V, S), ValueError, "dtype of s_a"),
        (merge_state, (V, S, V.to("meta"), S), ValueError, "and meta"),
        (merge_state, (jagged.from_lengths(V, [3]), S, V, S), ValueError, "both be jagged"),
        (merge_states, (V, S), ValueError, r"must be \[n, K, H, D\] and \[n, K, H\], not \[3, 2, 4\]"),
        (merge_states, (jagged.from_lengths(V, [1, 2]), jagged.from_lengths(S, [2, 1])), ValueError, "row 0"),
        (merge_state_in_place, (V, S.half(), V, S), ValueError, "s must be torch.float32"),
        (
            merge_state_in_place,
            (V.clone(), S[:1].expand(3, 2), V, S),
            ValueError,
            "s is .* its elements must not overlap",
        ),
        (merge_state_in_place, (V, S.clone(), V, S), ValueError, "must not overlap v_other"),
        (merge_state_in_place, (V, S, V, S, zeros(3)), ValueError, "dtype of mask"),
        (merge_state_in_place, (V, S, V, S, zeros(2).bool()), ValueError, "each of 3 tokens"),
        (merge_state_in_place, (V, S, V, zeros(3, 2).requires_grad_()), RuntimeError, "has no gradient"),
    ],
)
def test_wrong_arguments(function, arguments, error, message):
    with pytest.raises(error, match=f"{function.__name__}.*{message}"):
        function(*arguments)


def test_merging_in_place_counts_as_an_edit():
    v = zeros(3, 2, 4)
    loss = (zeros(1).requires_grad_() * v).sum()
    merge_state_in_place(v, S.clone(), V, S)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_jagged", [False, True])
def test_compiled(is_jagged):
    def chain(v, s, own_v, own_s):
        merge_state_in_place(own_v, own_s, v.detach(), s.detach())
        v, s = merge_state(v, s, own_v, own_s)
        return merge_states(v, s) if is_jagged else merge_states(v[None], s[None])

    def run(function):
        torch.manual_seed(0)
        plain = randn(5, 2, 3, requires_grad=True), randn(5, 2, requires_grad=True), randn(5, 2, 3), randn(5, 2)
        offsets = tensor([0, 2, 5])
        v, s = function(*[jagged.JaggedTensor(part, offsets) if is_jagged else part for part in plain])
        return v, s, plain[2:], torch.autograd.grad(v.square().sum() + s.sum(), plain[:2])

    torch.testing.assert_close(run(torch.compile(chain, fullgraph=True, backend="aot_eager")), run(chain))


@pytest.mark.gpu  # on a CPU, Inductor would take seconds to build the copies
def test_inductor_edits_a_view_at_a_dynamic_offset():
    def merge(v, s):
        merge_state_in_place(v[1], s[1], v[0], s[0])

    compiled = torch.compile(merge, fullgraph=True, dynamic=True)
    for tokens in 5, 7:
        found = states(2, tokens, 3, 8)
        merge(*(expected := [part.clone() for part in found]))
        compiled(*found)
        torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "count", "size"), [(400, 2, 128), (400, 7, 80), (2, 300, 100), (3, 5, 4104)])
def test_bfloat16(tokens, count, size):
    def merge(v, s):
        v, s = (part.unflatten(0, (tokens, count)) for part in (v, s))
        return merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]) if count == 2 else merge_states(v, s)

    assert_merges(merge, *states(tokens * count, 32, size, dtype=torch.bfloat16), [count] * tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 4104])
def test_a_graph_merges_in_place_without_a_race(size):
    (v, s), other = (states(2**20 // size, 8, size, dtype=torch.bfloat16) for _ in range(2))
    own = torch.zeros_like(v), torch.zeros_like(s)
    merge_state_in_place(*own, *other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        expected = merge_state(*own, *other)
        merge_state_in_place(*own, *other)
    own[0].copy_(v), own[1].copy_(s)
    graph.replay()
    torch.testing.assert_close((own, expected), (merge_state(v, s, *other),) * 2, rtol=0, atol=0)


@pytest.mark.gpu
def test_states_past_2_to_the_31():
    v = torch.zeros(2**18 + 1, 2, 32, 128, dtype=torch.bfloat16, device="cuda")
    v[-1, 1] = 2
    merged, _ = merge_states(v, zeros(*v.shape[:-1]))
    assert (merged[-1] == 1).all() and not merged[:-1].any()
