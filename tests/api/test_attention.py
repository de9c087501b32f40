"""`jagged.functional.attention`, against its definition on each row alone in float64; and what is kept about a mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import serving, testing
from jagged.functional import attention
from jagged_kernels.common import tuning
from jagged_kernels.reference import attention as references
from tests.attention_oracle import attend
from tests.oracle import DEVICE, gradients, randn, random_rows

LENGTHS, KEY_LENGTHS = [3, 0, 9, 2, 1], [5, 2, 9, 0, 4]


def operands(lengths=LENGTHS, key_lengths=KEY_LENGTHS):
    shapes = (lengths, 4, 6), (key_lengths, 2, 6), (key_lengths, 2, 3)
    return [random_rows(*shape, requires_grad=True) for shape in shapes]


def each_row(q, k, v, causal=False, window=None, alibi_slopes=None, scale=6**-0.5, **options):
    sides = (window - 1,) * 2 if isinstance(window, int) else [-1 if n is None else n for n in window or (None, None)]
    slopes = [None] * len(q) if alibi_slopes is None else alibi_slopes.expand(len(q), -1)
    rows = zip(q.unbind(), k.unbind(), v.unbind(), slopes, strict=True)
    results = [attend(*row, scale, causal and "end", None, *sides, slopes=own, **options) for *row, own in rows]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def check(q, k, v, run=attention, **options):
    found, expected = [x.values() for x in run(q, k, v, return_lse=True, **options)], each_row(q, k, v, **options)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    leaves = [x for x in (q, k, v, options.get("sinks")) if x is not None]
    weights = [torch.randn_like(x) for x in found]
    for pair in zip(gradients(found, weights, leaves), gradients(expected, weights, leaves), strict=True):
        testing.assert_close(*pair, rtol=1e-9, atol=1e-9)


def everything():
    return {"window": 3, "softcap": 0.8, "sinks": randn(4, requires_grad=True), "alibi_slopes": randn(5, 4)}


def test_all_options_at_once(backend):
    check(*operands(), causal=True, **everything())


sides = st.none() | st.integers(0, 6)


@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=5),
    st.booleans(),
    st.none() | st.integers(1, 5) | st.tuples(sides, sides),
    st.sets(st.sampled_from(["softcap", "sinks", "alibi_slopes", "scale"])),
)
def test_any_lengths_and_options(pairs, causal, window, chosen):
    options = everything() | {"alibi_slopes": randn(4), "scale": -0.5}
    causal = causal and not (isinstance(window, tuple) and window[1])
    with pytest.MonkeyPatch.context() as patch:  # so that the reference's blocks of queries skip keys
        patch.setattr(references, "_BLOCK_SCORES", 1)
        patch.setattr(references, "_LEAST_BLOCK", 3)
        check(*operands(*zip(*pairs, strict=True)), causal=causal, window=window, **{n: options[n] for n in chosen})


def test_a_sink_of_minus_infinity_is_none():
    check(*operands(), sinks=randn(4).index_fill(0, torch.tensor(1, device=DEVICE), -math.inf).requires_grad_())


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1, None)}], ids=str)
def test_heads_may_come_first(options):
    q, k, v = operands()
    out = attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    assert out.shape == (5, 4, 9, 3)
    torch.testing.assert_close(out.transpose(1, 2).values(), each_row(q, k, v, **options)[0])
    assert attention(q.transpose(1, 2), k, v, return_lse=True)[1].shape == (5, 4, 9)


def test_states_of_parts_of_the_keys_merge_into_the_whole():
    (q, k, v), sinks = operands(), randn(4)
    early = attention(q, k[:, :3], v[:, :3], sinks=sinks, return_lse=True)
    merged = serving.merge_state(*early, *attention(q, k[:, 3:], v[:, 3:], return_lse=True))
    whole = attention(q, k, v, sinks=sinks, return_lse=True)
    for ours, theirs in zip(merged, whole, strict=True):
        testing.assert_close(ours, theirs)
        testing.assert_close(*(torch.autograd.grad(x.values().sum(), k, retain_graph=True)[0] for x in (ours, theirs)))


@given(st.integers(0, 4), st.sampled_from([math.nan, math.inf]))
def test_rows_never_see_each_other(row, poison):
    clean, options, is_chosen = operands(), everything(), torch.arange(5, device=DEVICE).view(5, 1, 1, 1) == row

    def others(*qkv):
        out, lse = attention(*qkv, return_lse=True, **options)
        results = out, lse, *torch.autograd.grad(out.values().square().sum(), qkv)
        return [part for x in results for place, part in enumerate(x.unbind()) if place != row]

    torch.testing.assert_close(
        others(*(x.masked_fill(is_chosen, poison) for x in clean)), others(*clean), rtol=0, atol=0
    )


def test_it_compiles_as_one_graph():
    run = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True)
    check(*operands(), run, causal=True, **everything())


@pytest.mark.parametrize(
    "options", [lambda T: {"window": T // 2}, lambda T: {"scale": T**-0.5}], ids=["window", "scale"]
)
def test_a_compiled_call_takes_no_option_at_the_bound(options):
    def run(x):
        return attention(x, x, x, **options(x.size(1)))

    with pytest.raises((ValueError, TypeError), match=r"differs from row to row|must be a number"):
        torch.compile(run, backend="eager")(random_rows(LENGTHS, 2, 6))


def test_it_exports_and_decomposes():
    class Model(torch.nn.Module):
        def forward(self, values, offsets, sinks):
            x = jagged.JaggedTensor(values, offsets, max_len=9)
            options = {"window": 2, "softcap": 0.8, "sinks": sinks, "alibi_slopes": sinks}
            return [part.values() for part in attention(x, x, x, causal=True, return_lse=True, **options)]

    x = random_rows(LENGTHS, 2, 6)
    inputs = x.values(), x.offsets(), randn(2)
    program = torch.export.export(Model(), inputs).run_decompositions()
    assert "jagged" not in str([node.target for node in program.graph.nodes])
    for pair in zip(program.module()(*inputs), Model()(*inputs), strict=True):
        testing.assert_close(*pair)


def test_a_second_derivative_is_refused():
    q, k, v = operands()
    (grad,) = torch.autograd.grad(attention(q, k, v, window=2).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((grad * q).sum(), q)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: attention(q.values(), k, v), "q must be a JaggedTensor"),
        (lambda q, k, v: attention(q[:, :, 0], k, v), r"q must be \[B, j, H, D\]"),
        (lambda q, k, v: attention(q[:, :, :3], k, v), "3, 2 and 2 heads"),
        (lambda q, k, v: attention(q, k, v[:, :, :1]), "4, 2 and 1 heads"),
        (lambda q, k, v: attention(q, v, v), "head sizes 6, 3 and 3"),
        (lambda q, k, v: attention(q[:2], k, v), "q has 2 rows but k 5"),
        (lambda q, k, v: attention(q, k, q[:, :, :2]), "comparing k and v: row 0"),
        (lambda q, k, v: attention(q, k.float(), v), "one floating-point dtype"),
        (lambda *x: attention(*x, window=0), "would hide every key"),
        (lambda *x: attention(*x, window=True), "window must be a number of keys"),
        (lambda *x: attention(*x, window=-2), "window must not be negative"),
        (lambda *x: attention(*x, window=1.5), "window must be an integer"),
        (lambda *x: attention(*x, window=(1, 2, 3)), "a number or a pair"),
        (lambda *x: attention(*x, window=x[0].size(1) // 2), "differs from row to row"),
        (lambda *x: attention(*x, window=(1, 2), causal=True), "hides the 2 later keys"),
        (lambda *x: attention(*x, softcap=0), "softcap must be above 0"),
        (lambda *x: attention(*x, scale=math.nan), "scale must be finite"),
        (lambda *x: attention(*x, scale=randn(1)), "scale must be a number"),
        (lambda *x: attention(*x, sinks=randn(2)), r"sinks must be a dense floating-point \[4\]"),
        (lambda *x: attention(*x, alibi_slopes=randn(4, 4)), r"alibi_slopes must be .* \[4\] or \[5, 4\]"),
        (lambda *x: attention(*x, alibi_slopes=randn(4, requires_grad=True)), "get no gradient"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call(*operands())


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "alias", [lambda x: x, lambda x: x.data, torch.from_dlpack], ids=["itself", "its data", "a pointer"]
)
def test_every_edit_of_a_mask_is_seen(backend, alias):
    """Torch counts only the first of these."""
    q, mask = random_rows([9, 4], 4, requires_grad=True), randn(9, 9) > 0

    def run():
        out = F.scaled_dot_product_attention(q, q, q, mask)
        return out, *torch.autograd.grad(out.values().square().sum(), q)

    with tuning.forced(summed_mask=1, summed_work=0):
        run()
        alias(mask).logical_not_()
        found = run()
    with jagged.backend("torch"):
        for pair in zip(found, run(), strict=True):
            testing.assert_close(*pair)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_mask():
    q, mask, graph = random_rows([300, 70], 16), randn(300, 300) > 0, torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with tuning.forced(summed_work=0):
        with torch.cuda.stream(side):
            F.scaled_dot_product_attention(q, q, q, mask)
        with torch.cuda.graph(graph, stream=side):
            out = F.scaled_dot_product_attention(q, q, q, mask)
    mask.tril_()
    graph.replay()
    with jagged.backend("torch"):
        testing.assert_close(out, F.scaled_dot_product_attention(q, q, q, mask))
