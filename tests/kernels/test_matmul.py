"""The kernels of attention and of matrix products, on plain tensors, against each row alone in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from jagged import testing
from jagged._ops import backend as _backend
from jagged_kernels.common import operands
from jagged_kernels.common.operands import Attention, Pairs, Product, Ragged, Weighting
from jagged_kernels.common.tuning import Tile
from tests.oracle import DEVICE, kernels_under, randn, tensor

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

SMALL = {"attention_tiles": (Tile(32, 0, 16, 4, 2), Tile(16, 0, 32, 4, 2, split=True), Tile(32, 0, 16, 4, 2))}
SPLIT = {
    "attention_tiles": (Tile(16, 0, 32, 4, 2, split=True), Tile(32, 0, 16, 4, 2), Tile(32, 0, 16, 1, 2, split=True))
}
SMALL |= {"product_tile": Tile(16, 16, 16, 4, 2), "min_chunk_tokens": 8, "inverse_tile": 16}
# The interpreter is slow, so it gets small tiles; a GPU also runs those that users get, on longer rows.
SCALES = [(SMALL, 1), *([({}, 7)] if DEVICE == "cuda" else [])]
scales = pytest.mark.parametrize(("tiles", "scale"), SCALES, ids=["small tiles", "real tiles"][: len(SCALES)])
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def launchers():
    return _backend.launchers_for(torch.empty(0, device=DEVICE))


def ragged(lengths):
    offsets = tensor([0, *itertools.accumulate(lengths)])
    return Ragged(offsets, sum(lengths), max(lengths), lambda key, build: build())


def row_slices(axis):
    return list(itertools.starmap(slice, itertools.pairwise(axis.offsets.tolist())))


def assert_accurate(found, expected):
    assert found.shape == expected.shape
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=TOLERANCE[found.dtype] * max(size, 1))


def allowed(queries, keys, weighting, targets):
    a, b = torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys, device=DEVICE)
    if weighting.silu_scale is None:
        return b <= a + {None: keys, "start": 0, "end": keys - queries}[weighting.causal]
    skipped = max(weighting.context - 1, 0)
    history = keys - skipped - targets
    rank_a, rank_b = ((p - skipped).clamp(min=0).clamp(max=history) for p in (a, b))
    near = (rank_a - rank_b <= (weighting.window or keys)) | (
        (rank_a >= history - weighting.full) & (weighting.full > 0)
    )
    return (((a == b) | (rank_a > rank_b)) & near) | ((rank_a == 0) & (rank_b < history) & (weighting.context > 0))


def kept(seeds, keys, dropout):
    bits = (seeds.long()[..., None] + torch.arange(keys, device=DEVICE) * operands.DROPOUT_STEP) % 2**32
    for shift, factor in zip((16, 15), operands.MIX, strict=True):
        bits = (bits ^ bits >> shift) * factor % 2**32
    return bits >= operands.dropout_threshold(dropout)


def attend_each_row(call, q, k, v):
    weighting, results = call.weighting, []
    k, v = (t.repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
    for row, (a, b) in enumerate(zip(row_slices(call.queries), row_slices(call.keys), strict=True)):
        scores = torch.einsum("ahd,bhd->hab", q[a], k[b]) * weighting.scale
        seen = allowed(*scores.shape[1:], weighting, 0 if call.targets is None else int(call.targets[row]))
        if call.bias is not None:
            bias = call.bias[row % len(call.bias)]
            for dim, name, tokens in ((1, "queries", a), (2, "keys", b)):
                if bias.size(dim) > 1:
                    bias = bias.narrow(dim, tokens.start * (weighting.bias_tokens == name), scores.size(dim))
            scores, seen = (scores, seen & bias) if bias.dtype is torch.bool else (scores + bias, seen)
        if weighting.silu_scale is None:
            weights = torch.ops.aten._safe_softmax(scores.masked_fill(~seen, -math.inf), -1)
        else:
            weights = F.silu(scores) * seen * weighting.silu_scale
        if weighting.dropout:
            weights = weights * kept(call.seeds[:, a], scores.size(2), weighting.dropout) / (1 - weighting.dropout)
        results.append(torch.einsum("hab,bhe->ahe", weights, v[b]))
    return torch.cat(results)


def attention_call(lengths, key_lengths=None, heads=(2, 2), sizes=(16, 16), dtype=torch.float64, **options):
    queries = ragged(lengths)
    keys = queries if key_lengths is None else ragged(key_lengths)
    q = randn(queries.total, 2, heads[0], sizes[0]).to(dtype)[:, 1]
    k, v = randn(keys.total, heads[1], sum(sizes)).to(dtype).split(sizes, 2)
    seeds = torch.randint(-(2**31), 2**31, (heads[0], len(q)), device=DEVICE).int() if "dropout" in options else None
    return Attention(q, k, v, queries, keys, Weighting(**{"scale": sizes[0] ** -0.5, **options}), seeds=seeds)


def run_attention(call, grad):
    out, statistics = launchers().attention_fwd(call)
    return out, *launchers().attention_bwd(call, out, statistics, grad)


def check_attention(call, tiles):
    exact = [t.double().detach().requires_grad_() for t in call[:3]]
    expected = attend_each_row(call, *exact)
    grad = torch.randn_like(expected).to(call.q.dtype)
    with kernels_under(tiles):
        found = run_attention(call, grad)
    for pair in zip(found, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True):
        assert_accurate(pair[0], pair[1].detach())


def times(scale, *lengths):
    return [length * scale for length in lengths]


@scales
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": "start", "heads": (4, 2), "sizes": (24, 40)},
        {"causal": "end", "scale": -0.4, "sizes": (3, 1), "heads": (1, 1)},
        {"dropout": 0.7, "causal": "end", "heads": (2, 1)},
    ],
    ids=str,
)
def test_cross_attention(backend, tiles, scale, options):
    check_attention(attention_call(times(scale, 50, 0, 3, 17, 2), times(scale, 19, 4, 0, 67, 2), **options), tiles)


@scales
@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [((4, 2), 20, torch.float32), ((1, 1), 3, torch.float16), ((3, 1), 256 if DEVICE == "cuda" else 16, torch.float16)],
)
def test_joined_gradients_are_the_separate_ones(backend, tiles, scale, heads, size, dtype):
    call = attention_call(times(scale, 35, 0, 2), times(scale, 1, 3, 33), heads, (size, size), dtype, causal="end")
    with kernels_under(tiles):
        out, statistics = launchers().attention_fwd(call)
        arguments = call, out, statistics, torch.randn_like(out)
        joined, separate = launchers().attention_joined_bwd(*arguments), launchers().attention_bwd(*arguments)
    assert torch.equal(joined, torch.cat(separate, 1))


@scales
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [20, 64, 128, 256] if DEVICE == "cuda" else [20])
def test_causal_self_attention(backend, tiles, scale, dtype, size):
    lengths = times(scale, 1, 0, 65, 32)
    check_attention(attention_call(lengths, heads=(1, 1), sizes=(size, size), dtype=dtype, causal="start"), tiles)


@settings(max_examples=settings.default.max_examples // 5)
@given(testing.lengths(st.integers(1, 5), max_total=80), st.sampled_from([None, "start", "end"]), st.randoms())
def test_attention_on_drawn_rows(backend, lengths, causal, random):
    call = attention_call(lengths, random.sample(lengths, len(lengths)), heads=(1, 1), causal=causal)
    check_attention(call, {**SPLIT, "narrow_index_limit": 0})


@scales
@pytest.mark.parametrize(
    ("axes", "tokens", "kind"),
    [
        ("bhqk", None, "real"),
        ("qk", None, "bool"),
        ("k", "keys", "bool"),
        ("hqk", "queries", "lowest"),
        ("b", None, "inf"),
    ],
)
def test_biases(backend, tiles, scale, axes, tokens, kind):
    call = attention_call(times(scale, 33, 0, 5), times(scale, 20, 1, 34), bias_tokens=tokens)
    queries, keys = (getattr(call, name).total if tokens == name else 34 * scale for name in ("queries", "keys"))
    bias = randn(*[size if axis in axes else 1 for axis, size in zip("bhqk", (3, 2, queries, keys), strict=True)])
    if kind == "lowest":  # which makes a query's weights equal, and hides the logarithm of their sum
        bias[:, :, 2] = torch.finfo(bias.dtype).min
    elif kind == "inf":
        bias[0] = -math.inf
    check_attention(call._replace(bias=bias > 0.8 if kind == "bool" else bias), tiles)


@scales
@pytest.mark.parametrize(
    ("window", "context", "full", "targets"),
    [(0, 0, 0, None), (0, 0, 0, [20, 0, 9]), (3, 0, 0, None), (5, 18, 0, [4, 0, 2]), (2, 1, 7, [19, 0, 0])],
)
def test_silu_attention(backend, tiles, scale, window, context, full, targets):
    limits = dict(zip(("window", "context", "full"), times(scale, window, context, full), strict=True))
    call = attention_call(times(scale, 85, 0, 6), heads=(1, 1), silu_scale=0.1, causal="start", **limits)
    check_attention(call._replace(targets=targets and tensor(times(scale, *targets))), tiles)


@scales
@pytest.mark.parametrize("options", [{}, {"causal": "start"}, {"silu_scale": 1.0}], ids=str)
def test_no_nan_crosses_into_another_rows_attention(backend, tiles, scale, options):
    call = attention_call(times(scale, 3, 5, 2), heads=(1, 1), **options)
    grad, middle = torch.randn_like(call.q), row_slices(call.queries)[1]
    with kernels_under(tiles):
        before = run_attention(call, grad)
        for operand in (*call[:3], grad):
            operand[middle] = math.nan
        for clean, poisoned in zip(before, run_attention(call, grad), strict=True):
            clean[middle] = math.nan
            torch.testing.assert_close(poisoned, clean, rtol=0, atol=0, equal_nan=True)


def stored(matrices, lines, columns, transposed, dtype):
    """Each row's `[G, lines, columns]` as `Product` lays them out; `transposed` also varies the strides."""
    if lines and columns:
        flat = torch.cat([(m.mT if transposed else m).flatten(1) for m in matrices], 1).T.to(dtype)
        return flat, Pairs(ragged([m[0].numel() for m in matrices]).offsets, len(flat), transposed)
    if lines or columns:
        joined = torch.cat([(m if lines else m.mT).transpose(0, 1) for m in matrices]).contiguous()
    else:
        joined = torch.stack(matrices)
    return (joined.mT.contiguous().mT if transposed else joined).to(dtype), None


def check_product(
    axes, tiles, scale=1, transposed=False, dtype=torch.float64, fixed=(20, 24, 17), index=None, groups=2
):
    lengths = {"m": times(scale, 35, 0, 4, 1), "k": times(scale, 3, 7, 0, 40), "n": times(scale, 18, 2, 33, 0)}
    m, k, n = (ragged(lengths[axis]) if axis in axes else None for axis in "mkn")
    sizes = [lengths[axis] if axis in axes else [size] * 4 for axis, size in zip("mkn", fixed, strict=True)]
    left, right = (
        [randn(groups, *shape).to(dtype).double() for shape in zip(*pair, strict=True)]
        for pair in (sizes[:2], sizes[1:])
    )
    (a, a_pairs), (b, b_pairs) = stored(left, m, k, transposed, dtype), stored(right, k, n, transposed, dtype)
    if index is not None:
        left, right = (left, [right[i] for i in index]) if m else ([left[i] for i in index], right)
    expected, out_pairs = stored(list(map(torch.matmul, left, right)), m, n, False, torch.float64)
    with kernels_under(tiles):
        found = launchers().product_fwd(a, b, Product(m, k, n, a_pairs, b_pairs, out_pairs), index and tensor(index))
    assert found.dtype is dtype
    assert_accurate(found, expected)


@scales
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", "m k n mk mn kn mkn".split())
def test_products(backend, tiles, scale, axes, transposed):
    check_product(axes, {**tiles, "narrow_index_limit": 0} if transposed else tiles, scale, transposed)


@scales
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("axes", ["m", "k", "mn", "mk"] if DEVICE == "cuda" else ["m"])
def test_products_in_each_dtype(backend, tiles, scale, axes, dtype):
    check_product(axes, tiles, scale, dtype=dtype, fixed=(8 * scale, 24 * scale, 16 * scale))


@pytest.mark.parametrize("index", [None, [2, 0, 2, 1]])
@pytest.mark.parametrize("groups", [1, 2], ids=["narrow kernel", "general kernel"])
@pytest.mark.parametrize("axes", "mn")
def test_products_with_small_matrices(backend, axes, groups, index):
    check_product(axes, {**SMALL, "narrow_product_tokens": 32}, fixed=(5, 3, 2), index=index, groups=groups)


@pytest.mark.parametrize(("transposed", "index"), [(False, None), (True, [3, 3, 0, 1])])
@pytest.mark.parametrize("scale", [2, 30] if DEVICE == "cuda" else [2])
def test_large_products(backend, monkeypatch, transposed, index, scale):
    from jagged_kernels.matmul import product
    from jagged_kernels.runtime.devices import describe_device

    if not describe_device(tensor(0).get_device()).is_hopper:
        pytest.skip("needs the tensor copy engine")
    monkeypatch.setattr(product, "_launch", None)  # which the general kernel needs
    tiles = {"large_tile": Tile(16, 32, 16, 4, 2)} if scale == 2 else {}
    # Only the weights are transposed, and "n" is computed as the transpose of "m".
    axes, fixed = "n" if transposed else "m", (20 * scale, 68 * scale, 20 * scale)
    check_product(axes, tiles, scale, False, torch.float16, fixed, index, groups=1)


def test_keys_and_values_get_their_gradients_one_by_one(backend):
    check_attention(attention_call([40, 3], heads=(1, 1), sizes=(100, 8), dtype=torch.float16, causal="start"), SPLIT)
