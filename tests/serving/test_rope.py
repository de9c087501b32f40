"""`apply_rope`, `apply_llama31_rope` and their in-place forms."""

import itertools
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import jagged
from jagged import serving
from tests.oracle import DEVICE, assert_near, assert_same_bits, exact, kernels_under, randn, tensor
from tests.serving import layers
from tests.serving.layers import in_form, random

IN_PLACE = {
    serving.apply_rope: serving.apply_rope_inplace,
    serving.apply_llama31_rope: serving.apply_llama31_rope_inplace,
}
INDPTR, OFFSETS = [0, 2, 2, 5], [7, 1, 0]


def frequencies(function, size):
    """Under the function's defaults."""
    exponent = -2 * torch.arange(size // 2, dtype=torch.float64, device=DEVICE) / size
    if function is serving.apply_rope:
        return 1e4**exponent
    f = 5e5**exponent
    g = ((8192 * f / math.tau - 1) / (4 - 1)).clamp(0, 1)
    return g * f + (1 - g) * f / 8


def oracle(x, indptr, offsets, interleave, omega):
    position = torch.zeros(len(x), 1, 1, dtype=torch.float64)
    for (begin, end), offset in zip(itertools.pairwise(indptr), offsets, strict=True):
        position[begin:end, 0, 0] = offset + torch.arange(end - begin)
    axis = -1 if interleave else -2
    pairs = torch.complex(*x.double().unflatten(-1, (-1, 2) if interleave else (2, -1)).unbind(axis))
    turned = pairs * torch.complex((position.to(DEVICE) * omega).cos(), (position.to(DEVICE) * omega).sin())
    return torch.stack([turned.real, turned.imag], axis).flatten(-2)


@pytest.mark.parametrize(
    ("function", "options", "position", "data", "expected"),
    [
        (serving.apply_rope, {}, 2, [1, 2, 3, 4], [-3.1440, 1.9196, -0.3391, 4.0392]),
        (serving.apply_rope, {"interleave": True}, 2, [1, 2, 3, 4], [-2.2347, 0.0770, 2.9194, 4.0592]),
        (serving.apply_rope, {"rope_scale": 4}, 8, [1, 2, 3, 4], [-3.1440, 1.9196, -0.3391, 4.0392]),
        (serving.apply_llama31_rope, {}, 100, [1, 0] * 4, [0.8623, -0.5064, -0.8145, -0.5802, 0.9986, 0.0525, 1, 7e-4]),
    ],
)
def test_worked_examples(backend, function, options, position, data, expected):
    q, k = (tensor([[data]], dtype=torch.float32) for _ in range(2))
    results = function(q, k, tensor([0, 1]), tensor([position]), **options)
    assert IN_PLACE[function](q, k, tensor([0, 1]), tensor([position]), **options) is None
    for result in (*results, q, k):
        torch.testing.assert_close(result, tensor([[expected]]), rtol=0, atol=1e-4)


@layers.each_dtype
@layers.a_third
@given(
    st.sampled_from(list(IN_PLACE)),
    st.booleans(),
    st.lists(st.integers(0, 2), min_size=2, max_size=5),
    st.tuples(st.integers(1, 3), st.integers(0, 2), st.sampled_from([2, 6, 16, 20])),
    layers.layouts,
    st.sampled_from([torch.int32, torch.int64]),
    st.sampled_from([{}, {"tile_packets": 8, "narrow_index_limit": 0}]),
)
@example(serving.apply_rope, False, [0, 2, 0], (1, 3, 6), "sliced", torch.int32, {"tile_packets": 2})
def test_values_and_gradients(backend, dtype, function, interleave, gaps, sizes, layout, index_dtype, settings):
    """The first and last of the gaps are tokens outside every row."""
    *indptr, total = itertools.accumulate(gaps)
    offsets, (q_heads, k_heads, size) = torch.randint(-3, 100, (len(indptr) - 1,)).tolist(), sizes
    rows = tensor(indptr, dtype=index_dtype), tensor(offsets, dtype=index_dtype)
    leaves = [random(total, q_heads, size, dtype=dtype, layout=layout), random(total, k_heads, size, dtype=dtype)]
    wide, weights = [exact(leaf.clone()) for leaf in leaves], [torch.randn_like(leaf) for leaf in leaves]
    with kernels_under(settings):
        results = function(*(leaf.requires_grad_() for leaf in leaves), *rows, interleave)
        grads = torch.autograd.grad(results, leaves, weights)
        IN_PLACE[function](*(leaf.detach() for leaf in leaves), *rows, interleave)
    for result, edited, grad, x, weight in zip(results, leaves, grads, wide, weights, strict=True):
        expected = oracle(x, indptr, offsets, interleave, frequencies(function, size))
        assert result.dtype is dtype
        assert_near(result, expected)
        assert_near(edited, expected)
        assert_near(grad, torch.autograd.grad(expected, x, weight.double())[0])


@pytest.mark.parametrize("function", IN_PLACE)
def test_large_positions_lose_no_accuracy(backend, function):
    q, indptr, offsets = random(4, 1, 128), [0, 1, 2, 4], [131_071, 10_000_000, 2**31 - 1]
    result, _ = function(q, q, tensor(indptr), tensor(offsets, dtype=torch.int32), False)
    assert_near(result, oracle(q, indptr, offsets, False, frequencies(function, 128)), size=4)


def test_many_rows(backend):
    indptr = [0, *itertools.accumulate(torch.randint(0, 2, (1100,)).tolist())]
    q, offsets = randn(indptr[-1], 1, 2), list(range(1100))
    result, _ = serving.apply_rope(q, q, tensor(indptr), tensor(offsets))
    assert_near(result, oracle(q, indptr, offsets, False, 1.0))


@pytest.mark.parametrize("interleave", [False, True])
def test_a_fused_buffer_changes_only_where_it_must(backend, interleave):
    qkv = random(6, 7, 16, dtype=torch.float16)
    qkv[[0, 1, 5], :, 3] = torch.nan  # before the rows, at position 0, and after the rows
    before, rows = qkv.clone(), (tensor([1, 3, 5]), tensor([0, 9]))
    copies = serving.apply_rope(qkv[:, :3], qkv[:, 3:5], *rows, interleave)
    serving.apply_rope_inplace(qkv[:, :3], qkv[:, 3:5], *rows, interleave)
    assert_same_bits(torch.cat(copies, 1), qkv[:, :5])
    assert_same_bits(qkv[[0, 1, 5]], before[[0, 1, 5]])
    assert_same_bits(qkv[:, 5:], before[:, 5:])


@pytest.mark.parametrize("indptr", [[0, 9, 3, 5], [-7, 2, 2, 2**40], [5, 4, 3, -(2**62)]])
def test_the_kernel_stays_within_its_tensors_whatever_indptr_holds(backend, indptr):
    q = randn(5, 1, 2)
    result, _ = torch.ops.jagged.rope(q, q, tensor(indptr), tensor(OFFSETS), False, [1e4, 0.0, 0.0, 1.0, 1.0])
    assert_near(result.norm(dim=-1), q.norm(dim=-1))


def test_second_derivatives(backend):
    def rotate(q, k):
        return serving.apply_llama31_rope(q, k, tensor(INDPTR), tensor(OFFSETS))

    leaves = randn(5, 2, 2, requires_grad=True), randn(5, 1, 2, requires_grad=True)
    assert torch.autograd.gradgradcheck(rotate, leaves, fast_mode=True)
    assert not rotate(leaves[0], leaves[1].detach())[1].requires_grad


@pytest.mark.parametrize("function", IN_PLACE)
def test_jagged_rows_stand_for_indptr(backend, function):
    leaves, offsets = (randn(5, 2, 4, requires_grad=True), randn(5, 1, 4, requires_grad=True)), tensor(OFFSETS)
    q, k = (in_form("jagged", leaf) for leaf in leaves)
    results, expected = function(q, k, offsets, False), function(*leaves, tensor(INDPTR), offsets, False)
    assert [result.lengths().tolist() for result in results] == [[2, 0, 3]] * 2
    results = [result.values() for result in results]
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(*(torch.autograd.grad(a.sum() + b.sum(), leaves) for a, b in (results, expected)))

    q, k = q.detach().clone(), k.detach().clone()
    IN_PLACE[function](q, k, offsets=offsets, interleave=False)
    torch.testing.assert_close((q.values(), k.values()), expected)


def test_in_place_counts_as_an_edit_and_has_no_gradient():
    q, k, rows = randn(5, 2, 4, requires_grad=True), randn(5, 1, 4), (tensor(INDPTR), tensor(OFFSETS))
    with pytest.raises(RuntimeError, match="apply_rope_inplace writes in place and has no gradient"):
        serving.apply_rope_inplace(q, k, *rows)
    loss = (q * k).sum()
    serving.apply_rope_inplace(randn(5, 2, 4), k, *rows)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@given(st.data())
def test_in_place_refuses_just_the_slices_that_overlap(data):
    def cut(size, count):
        step = data.draw(st.integers(1, 2))
        start = data.draw(st.integers(0, size - 1 - (count - 1) * step))
        return slice(start, start + (count - 1) * step + 1, step)

    buffer = torch.arange(4.0 * 4 * 5, device=DEVICE).view(4, 4, 5)
    q, k = (buffer[cut(4, 2), cut(4, heads), cut(5, 2)] for heads in (2, 1))
    rows = tensor([0, 2]), tensor([1])
    if set(q.flatten().tolist()) & set(k.flatten().tolist()):
        with pytest.raises(ValueError, match="apply_rope_inplace: q is written in place, so it must not overlap k"):
            serving.apply_rope_inplace(q, k, *rows)
    else:
        serving.apply_rope_inplace(q, k, *rows)


@pytest.mark.parametrize("function", [*IN_PLACE, *IN_PLACE.values()])
def test_errors(function):
    q, k = randn(5, 2, 4), randn(5, 1, 4)
    cases = [
        ({"q": q[:, 0]}, r"must be \[nnz, Hq, D\] and \[nnz, Hk, D\] for an even D, but they are \[5, 4\] and"),
        ({"k": k[:4]}, r"but they are \[5, 2, 4\] and \[4, 1, 4\]"),
        ({"q": q[..., :3], "k": k[..., :3]}, "for an even D"),
        ({"k": k.float()}, "one dtype, but they are torch.float64 and torch.float32"),
        ({"q": q.long()}, "dtype of q must be one of"),
        ({"q": in_form("jagged", q)}, "both be jagged, or both plain"),
        ({"indptr": INDPTR}, "indptr must be a plain tensor, not list"),
        ({"offsets": tensor([1.0, 2.0, 3.0])}, "dtype of offsets must be one of int32, int64"),
        ({"offsets": tensor([1, 2])}, r"indptr must be \[B \+ 1\].* but they are \[4\] and \[2\]"),
        ({"offsets": tensor(OFFSETS).to("meta")}, "operands are on"),
        ({"indptr": jagged.from_lengths(randn(6), [2, 0, 4]).offsets()}, r"within \[0, 5\], but it runs from 0 to 6"),
        ({"interleave": 64}, "interleave must be True or False, not 64"),
        ({"rope_scale": 0}, "rope_scale must be finite and above 0, not 0"),
        ({"rope_theta": math.inf}, "rope_theta must be finite"),
    ]
    if DEVICE == "cpu":
        cases.append(({"indptr": tensor([0, 3, 2, 5])}, "segment 1 runs from 3 to 2"))
        cases.append(({"indptr": tensor([-1, 3, 3, 5])}, "runs from -1 to 5"))
    if "llama" in function.__name__:
        cases += [({"low_freq_factor": 4}, "must be above low_freq_factor"), ({"old_context_len": 0}, "above 0")]
    for change, message in cases:
        with pytest.raises((ValueError, TypeError), match=f"^{function.__name__}: .*{message}"):
            function(**{"q": q, "k": k, "indptr": tensor(INDPTR), "offsets": tensor(OFFSETS)} | change)


@layers.each_form
def test_compiles(form):
    def rotate(qkv, *rows):
        return serving.apply_rope(qkv[..., :2, :], qkv[..., 2:3, :], *rows)

    def rotate_in_place(qkv, *rows):
        serving.apply_llama31_rope_inplace(qkv[..., :2, :], qkv[..., 2:3, :], *rows)
        return ()

    rows = [tensor(INDPTR)] * (form == "plain") + [tensor(OFFSETS)]
    layers.assert_compiles(rotate, lambda: [in_form(form, randn(5, 4, 4)).requires_grad_(), *rows])
    layers.assert_compiles(rotate_in_place, lambda: [in_form(form, randn(5, 4, 4)), *rows])


@pytest.mark.gpu
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(("q_heads", "k_heads", "size"), [(32, 8, 128), (40, 40, 80), (7, 1, 96), (1, 1, 2050)])
def test_bfloat16_is_rounded_once(interleave, q_heads, k_heads, size):
    indptr, offsets = [0, 700, 700, 701, 3000], [0, 5, 131_071, 1_000_000]
    qk = random(3000, q_heads + k_heads, size, dtype=torch.bfloat16)
    expected = oracle(qk, indptr, offsets, interleave, frequencies(serving.apply_llama31_rope, size))
    serving.apply_llama31_rope_inplace(*qk.split([q_heads, k_heads], 1), tensor(indptr), tensor(offsets), interleave)
    torch.testing.assert_close(qk.double(), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.gpu
def test_cuda_graph_follows_new_rows():
    def step(q, k, indptr, offsets):
        serving.apply_rope_inplace(q, k, indptr, offsets)
        return serving.apply_llama31_rope(q, k, indptr, offsets)

    rows = (INDPTR, OFFSETS), ([1, 2, 4, 4], [3, 900, 2])
    layers.assert_replays(step, *([random(5, 2, 16), random(5, 1, 16), *map(tensor, pair)] for pair in rows))


@pytest.mark.gpu
def test_past_two_billion_elements():
    total = 2**19 + 8
    qk = torch.randn(total, 40, 128, dtype=torch.bfloat16, device=DEVICE)
    expected = oracle(qk[-4:], [0, 4], [total - 4], False, frequencies(serving.apply_rope, 128))
    operands = qk[:, :32], qk[:, 32:], tensor([0, total]), tensor([0])
    assert_near(serving.apply_rope(*operands)[0][-4:], expected[:, :32])
    serving.apply_rope_inplace(*operands)
    assert_near(qk[-4:], expected)


@pytest.mark.parametrize(("function", "interleave"), [(serving.apply_rope, False), (serving.apply_llama31_rope, True)])
@pytest.mark.parametrize(("rotary_dim", "size", "settings"), [(4, 7, {}), (8, 32, {"tile_packets": 2})])
def test_a_position_for_each_token_on_part_of_the_head(backend, function, interleave, rotary_dim, size, settings):
    positions = jagged.from_rows([[5, 0], [], [9, 9, 2**20]]).to(DEVICE)
    q, k = (randn(5, heads, size, requires_grad=True) for heads in (3, 1))
    omega, weights = frequencies(function, rotary_dim), [torch.randn_like(x) for x in (q, k)]
    expected = [
        torch.cat(
            [
                oracle(x[..., :rotary_dim], range(6), positions.values().tolist(), interleave, omega),
                x[..., rotary_dim:],
            ],
            2,
        )
        for x in (q, k)
    ]
    with kernels_under(settings):
        found = [x.values() for x in function(*map(positions.with_values, (q, k)), positions, rotary_dim=rotary_dim)]
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, (q, k), weights) for x in (found, expected)))
        edited = [x.detach().clone() for x in (q, k)]
        IN_PLACE[function](*edited, None, positions.values().int(), rotary_dim=rotary_dim)
    torch.testing.assert_close(edited, expected)


def test_positions_and_part_of_the_head_compile():
    q, positions = jagged.from_lengths(randn(3, 2, 6), [2, 1]), jagged.from_rows([[4, 1], [7]]).to(DEVICE)
    found = torch.compile(serving.apply_rope, fullgraph=True, backend="aot_eager")(q, q, positions, rotary_dim=4)
    torch.testing.assert_close(found[0].values(), serving.apply_rope(q, q, positions, rotary_dim=4)[0].values())


@pytest.mark.parametrize(
    ("positions", "rotary_dim", "message"),
    [
        ([[1, 2], [3]], 3, "rotary_dim must be even"),
        ([[1, 2], [3]], 8, "from 2 to the head size 6, not 8"),
        ([[1], [2, 3]], None, "row 0 has length 2 on the left and 1"),
        ([[[1], [2]], [[3]]], None, "a position for each of the 3 tokens"),
    ],
)
def test_bad_positions_and_parts_are_named(positions, rotary_dim, message):
    q = jagged.from_lengths(randn(3, 2, 6), [2, 1])
    with pytest.raises(ValueError, match=message):
        serving.apply_rope(q, q, jagged.from_rows(positions).to(DEVICE), rotary_dim=rotary_dim)
