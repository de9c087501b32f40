"""The kernels for windows and other scoring, for masks with a summary, and for decoding, against each row alone."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jagged_kernels.common.operands import Scoring, log_sum_exp
from jagged_kernels.common.serving import PageTable
from jagged_kernels.common.tuning import Tile
from tests.attention_oracle import attend
from tests.kernels.test_matmul import (
    SMALL,
    TOLERANCE,
    assert_accurate,
    attention_call,
    launchers,
    ragged,
    row_slices,
    scales,
    times,
)
from tests.oracle import DEVICE, kernels_under, randn, tensor

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
ON_GPU = DEVICE == "cuda"
DECODING = {"long_keys": 1, "decode_tile": (Tile(16, 0, 16, 1, 2), 3)}


def on_gpu(*values):
    """A case that would take the interpreter too long for what it adds."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def scored(call, sinks=False, slopes=0, **numbers):
    wide, heads = torch.promote_types(call.q.dtype, torch.float32), call.q.size(1)
    sinks, slopes = (
        randn(heads).to(wide) if sinks else None,
        randn(slopes, heads).abs().to(wide) / 9 if slopes else None,
    )
    return call._replace(scoring=Scoring(sinks, slopes, **numbers))


def each_row(call, q, k, v):
    results = []
    for row, (a, b) in enumerate(zip(row_slices(call.queries), row_slices(call.keys), strict=True)):
        options = (call.scoring or Scoring())._asdict()
        options |= {name: x.double() for name, x in options.items() if torch.is_tensor(x)}
        options |= {
            name: x[row % len(x)] for name, x in (("slopes", options["slopes"]), ("mask", call.bias)) if x is not None
        }
        results.append(attend(q[a], k[b], v[b], call.weighting.scale, call.weighting.causal, **options))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def assert_results(results, expected, call):
    assert_accurate(results[0], expected[0].detach())
    if call.scoring:
        bound = min(TOLERANCE[call.q.dtype] * 10, 1e-3)
        torch.testing.assert_close(log_sum_exp(results[1]).double(), expected[1].detach(), rtol=bound, atol=bound)


def check(call, tiles, backward=True):
    exact = [x.double().detach().requires_grad_() for x in call[:3]]
    expected = each_row(call, *exact)
    with kernels_under(tiles):
        results = launchers().attention_fwd(call)
        assert_results(results, expected, call)
        if backward:
            grad, lse_grad = torch.randn_like(results[0]), torch.randn_like(expected[1]).to(results[1].dtype)
            found = launchers().attention_state_bwd(call, *results, grad, lse_grad if call.scoring else None)
            wanted = torch.autograd.grad(expected, exact, (grad.double(), lse_grad.double() * bool(call.scoring)))
            for pair in zip(found, wanted, strict=False):
                assert_accurate(*pair)


SCORINGS = [
    ("end", {"left": 19, "sinks": True}),
    (None, {"left": 2, "right": 33, "softcap": 1.5, "slopes": 3}),
    on_gpu(None, {"right": 0, "slopes": 1, "sinks": True}),
    on_gpu("start", {"left": 0}),
    on_gpu("end", {"softcap": 30.0}),
    on_gpu(None, {}),
]


@scales
@pytest.mark.parametrize(("causal", "options"), SCORINGS, ids=str)
def test_scoring(backend, tiles, scale, causal, options):
    dtype = torch.float64 if scale == 1 else torch.float16
    call = attention_call(times(scale, 70, 3, 9), times(scale, 60, 0, 40), (2, 1), dtype=dtype, causal=causal)
    check(scored(call, **options | {side: options[side] * scale for side in {"left", "right"} & {*options}}), tiles)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 40)], ids=str
)
def test_scoring_on_long_rows(backend, dtype, size):
    call = attention_call([2100, 0, 1300, 5], None, (2, 1), (size, size), dtype, causal="end")
    check(scored(call, left=511, softcap=50.0, sinks=True), {})


def make_mask(kind, size):
    a, b = torch.arange(size, device=DEVICE)[:, None], torch.arange(size, device=DEVICE)
    seen = {
        "window": (b <= a) & (a - b < size * 2 // 3),
        "two runs": (b < 3) | ((a - b).abs() < 9),
        "blocks": (a // 128 == b // 128) & (a != 7),
        "scattered": torch.rand(3, 2, size, size, device=DEVICE) < 0.5,
    }[kind]
    return seen[(None,) * (4 - seen.dim())]


def additive(seen, hidden, dtype):
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hidden)


SUMMED = {"summed_mask": 1, "summed_work": 0, "mask_chunk": 2}
SUMMED_TILES = {"attention_tiles": (Tile(128, 0, 64, 4, 2), Tile(64, 0, 64, 4, 2), Tile(64, 0, 32, 4, 2))}


@scales
@pytest.mark.parametrize(
    ("kind", "form", "causal"),
    [
        ("window", "bool", None),
        ("two runs", "values", "start"),
        ("blocks", "lowest", None),
        on_gpu("two runs", "bool", "start"),
        on_gpu("blocks", "transposed", None),
        on_gpu("window", "inf", None),
        on_gpu("scattered", "bool", None),
        on_gpu("scattered", "values", None),
    ],
)
def test_masks_with_a_summary(backend, tiles, scale, kind, form, causal):
    dtype, heads = (torch.float64 if scale == 1 else torch.bfloat16), (2, 1) if ON_GPU else (1, 1)
    call = attention_call(times(scale, 200, 0, 70), None, heads, (16 if scale == 1 else 128,) * 2, dtype, causal=causal)
    mask = make_mask(kind, 200 * scale + 8)
    if form == "transposed":
        mask = mask.mT
    elif form == "lowest":  # query 7 has only such entries, and so weighs all keys alike
        mask = additive(mask, torch.finfo(dtype).min, dtype)
    elif form != "bool":
        mask = additive(mask, -math.inf, dtype)
        mask[..., 130:, :2] += randn(2).to(dtype) * (form == "values")
    check(call._replace(bias=mask), SUMMED | SUMMED_TILES if scale == 1 else {"summed_work": 0})


@scales
@pytest.mark.parametrize("form", ["bool", on_gpu("inf")])
def test_a_mask_for_each_row(backend, tiles, scale, form):
    """What lies beyond a row has no summary."""
    lengths = times(scale, 130, 0, 40), times(scale, 70, 9, 300)
    call = attention_call(*lengths, (1, 1), dtype=torch.float64 if scale == 1 else torch.float16)
    mask = torch.rand(3, 1, 130 * scale, 300 * scale, device=DEVICE) < 0.5
    mask = mask if form == "bool" else additive(mask, -math.inf, call.q.dtype)
    check(call._replace(bias=mask), SUMMED | SUMMED_TILES if scale == 1 else {"summed_work": 0})


@pytest.mark.parametrize("form", ["taller than wide", "expanded"])
def test_a_summary_stays_within_its_mask(backend, form):
    """Beside float64 a bool mask is converted, which writes out its expanded axes."""
    mask = randn(1, 1, 60, 20) if form == "taller than wide" else (randn(20, 20) > 0).expand(2, 2, 20, 20)
    check(attention_call([20, 9])._replace(bias=mask), SUMMED, backward=False)


@pytest.mark.parametrize(
    ("lengths", "is_summed"),
    [([2000, 900], True), ([300, 70], False), ([64] * 600, False)],
    ids=["large", "small", "short"],
)
def test_a_mask_is_summed_up_where_that_pays(backend, lengths, is_summed):
    from jagged_kernels.attention.plan import plan_attention

    call = attention_call(lengths, None, (8, 1), (64, 64), torch.float16)
    assert plan_attention(call._replace(bias=make_mask("window", max(lengths))))[1].config.sparse == is_summed


def test_hidden_blocks_are_not_read(backend):
    """A NaN among the keys that a whole block hides would otherwise reach the result, through a weight of 0."""
    call = attention_call([130], heads=(1, 1))._replace(
        bias=(torch.arange(130, device=DEVICE) // 64 != 1).repeat(1, 1, 130, 1)
    )
    call.v[64:128] = math.nan
    with kernels_under(SUMMED | SUMMED_TILES):
        assert launchers().attention_fwd(call)[0].isfinite().all()


@scales
@pytest.mark.parametrize(("causal", "options"), SCORINGS, ids=str)
def test_decoding(backend, monkeypatch, tiles, scale, causal, options):
    from jagged_kernels.attention import forward

    monkeypatch.setattr(forward, "_attention_fwd_kernel", None)
    dtype = torch.float64 if scale == 1 else torch.float16
    call = attention_call([1, 7, 2], times(scale, 150, 40, 0), (6, 2), (24, 8), dtype, causal=causal)
    check(scored(call, **options), DECODING if scale == 1 else {}, backward=ON_GPU)


def test_decoding_under_a_mask(backend):
    call = attention_call([1, 0, 2], [120, 9, 3], (2, 1))
    mask = randn(3, 2, 2, 120).index_fill(0, tensor(0), torch.finfo(torch.float64).min)
    check(call._replace(bias=mask), DECODING)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "size", "heads"),
    [
        (torch.bfloat16, 128, (32, 8)),
        (torch.float16, 64, (28, 1)),
        (torch.bfloat16, 256, (2, 2)),
        (torch.float32, 80, (4, 2)),
    ],
    ids=str,
)
def test_decoding_long_and_many_rows(backend, dtype, size, heads):
    key_lengths = [20_000, 0, *range(300), 3000]
    call = attention_call([1] * len(key_lengths), key_lengths, heads, (size, size), dtype)
    check(call._replace(q=call.q * 3), {}, backward=False)


def in_pages(call, page_size):
    """The same call on a cache, in which all that the rows do not own is NaN."""
    lengths = call.keys.offsets.diff()
    counts = -(-lengths // page_size)
    pages = ragged(counts.tolist())
    indices = torch.randperm(pages.total + 1, device=DEVICE)[1:].int()
    row = torch.repeat_interleave(lengths)
    position = torch.arange(len(row), device=DEVICE) - call.keys.offsets[row]
    caches = [x.new_full((pages.total + 1, page_size, *x.shape[1:]), math.nan) for x in call[1:3]]
    for cache, x in zip(caches, call[1:3], strict=True):
        cache[indices[pages.offsets[row] + position // page_size], position % page_size] = x
    table = PageTable(indices, pages.offsets, (lengths - 1) % page_size + 1)
    return call._replace(k=caches[0], v=caches[1], keys=pages._replace(max_len=pages.total * page_size)), table


@settings(max_examples=settings.default.max_examples // (1 if ON_GPU else 8))
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 90)), min_size=1, max_size=4), st.sampled_from([1, 5]))
def test_pages_on_drawn_rows(backend, pairs, page_size):
    call = scored(attention_call(*zip(*pairs, strict=True), (2, 1), causal="end"))
    with kernels_under(DECODING | {"narrow_index_limit": 0}):
        assert_results(launchers().paged_attention_fwd(*in_pages(call, page_size)), each_row(call, *call[:3]), call)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [1, 700, 0, 90]], ids=["tokens", "chunks"])
@pytest.mark.parametrize("options", [{}, {"left": 300, "sinks": True}], ids=str)
def test_pages_of_long_rows(backend, lengths, options):
    call = attention_call(lengths, [9000, 1000, 17, 90], (8, 2), (128, 128), torch.bfloat16, causal="end")
    call = scored(call._replace(q=call.q * 3), **options)
    with kernels_under({}):
        found = launchers().paged_attention_fwd(*in_pages(call, 16))
    assert_results(found, each_row(call, *(x.double() for x in call[:3])), call)


@pytest.mark.parametrize("route", ["window", "mask", "decoding"])
@settings(max_examples=settings.default.max_examples // (1 if ON_GPU else 15))
@given(st.lists(st.integers(1, 70), min_size=2, max_size=3), st.integers(0, 2), st.sampled_from([math.nan, math.inf]))
def test_rows_never_see_each_other(backend, route, lengths, row, poison):
    call = attention_call([1] * len(lengths) if route == "decoding" else lengths, lengths, (2, 1), causal="end")
    call = scored(call, left=20) if route == "window" else call
    call = call._replace(bias=make_mask("two runs", 70)) if route == "mask" else call
    grad, chosen = torch.randn_like(call.q), [row_slices(side)[row % len(lengths)] for side in call[3:5]]
    parts = chosen[0], chosen[0], chosen[1], chosen[1]

    def run():
        out, statistics = launchers().attention_fwd(call)
        results = out, *(launchers().attention_bwd(call, out, statistics, grad) if ON_GPU else ())
        return [torch.cat([x[: part.start], x[part.stop :]]) for x, part in zip(results, parts, strict=False)]

    with kernels_under(SMALL | SUMMED | DECODING):
        before = run()
        for operand, part in zip((grad, *call[:3]), parts, strict=True):
            operand[part] = poison
        torch.testing.assert_close(run(), before, rtol=0, atol=0)
