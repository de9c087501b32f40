"""`paged_attention`, on what `append_paged_kv_cache` wrote, against each request alone."""

import math

import pytest
import torch

import jagged
from jagged.serving import append_paged_kv_cache, paged_attention
from tests.attention_oracle import attend
from tests.oracle import DEVICE, randn, random_rows, tensor

PAGES, SIZE = 12, 8


def filled(lengths, page_size=4, layout="NHD"):
    """Keys and values, then a cache that holds them among NaNs and its table."""
    k, v = (random_rows(lengths, 2, SIZE) for _ in "kv")
    counts = [-(-length // page_size) for length in lengths]
    pages = jagged.from_lengths(torch.randperm(PAGES, device=DEVICE)[: sum(counts)], counts)
    page = (page_size, 2) if layout == "NHD" else (2, page_size)
    cache, last = randn(PAGES, 2, *page, SIZE).fill_(math.nan), (tensor(lengths) - 1) % page_size + 1
    append_paged_kv_cache(k, v, cache, pages, last, layout)
    return k, v, cache, pages, last


def each_request(queries, k, v, causal="end", **options):
    results = [attend(*row, SIZE**-0.5, causal, **options) for row in zip(queries, k.unbind(), v.unbind(), strict=True)]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


@pytest.mark.parametrize(("layout", "is_tuple"), [("NHD", False), ("HND", True)])
def test_one_token_each(backend, layout, is_tuple):
    k, v, cache, pages, last = filled([9, 0, 4, 1], layout=layout)
    q, cache = randn(4, 6, SIZE), cache.unbind(1) if is_tuple else cache
    found = paged_attention(q, cache, pages.values().int(), pages.offsets(), last, layout, return_lse=True)
    torch.testing.assert_close(found, each_request(q[:, None], k, v))


def test_a_ragged_chunk_with_every_option(backend):
    (k, v, *table), q = filled([9, 7, 4]), random_rows([5, 0, 4], 4, SIZE)
    sinks, slopes = randn(4), randn(4)
    found = paged_attention(q, *table, window=3, softcap=2.0, sinks=sinks, alibi_slopes=slopes, return_lse=True)
    expected = each_request(q.unbind(), k, v, left=2, softcap=2.0, sinks=sinks, slopes=slopes)
    torch.testing.assert_close(tuple(x.values() for x in found), expected)


def test_queries_outside_every_request_give_zero(backend):
    (k, v, cache, pages, last), q = filled([3, 2], page_size=1), randn(6, 2, SIZE)
    out, lse = paged_attention(
        q, cache[:, :, 0], pages, last, qo_indptr=tensor([1, 3, 4]), causal=False, return_lse=True
    )
    torch.testing.assert_close((out[1:4], lse[1:4]), each_request([q[1:3], q[3:4]], k, v, None))
    assert not out[[0, 4, 5]].any() and (lse[[0, 4, 5]] == -math.inf).all()


@pytest.mark.parametrize(("requests", "pages"), [(0, 3), (2, 3), (2, 0)])
def test_nothing_to_read(backend, requests, pages):
    nothing = torch.zeros(requests + 1, dtype=torch.int32, device=DEVICE)
    out = paged_attention(randn(requests, 2, SIZE), randn(pages, 2, 4, 2, SIZE), nothing[:0], nothing, nothing[1:])
    assert out.shape == (requests, 2, SIZE) and not out.any()


@pytest.mark.parametrize("page", [-1, PAGES, 2**32 + 1])
def test_a_page_outside_the_cache_is_never_read(backend, monkeypatch, page):
    (k, v, cache, pages, last), q = filled([6, 3]), randn(2, 2, SIZE)
    pages.values()[0], k.values()[:4], v.values()[:4] = page, 0, 0
    if DEVICE == "cpu":
        with pytest.raises(IndexError, match=f"paged_attention: page {page} of request 0 is out of range"):
            paged_attention(q, cache, pages, last)
        monkeypatch.setattr("jagged._ops.serving.paged._require_slots", lambda *_: None)
    torch.testing.assert_close(paged_attention(q, cache, pages, last), each_request(q[:, None], k, v)[0])


def test_it_compiles_as_one_graph():
    run = torch.compile(paged_attention, fullgraph=True, backend="aot_eager", dynamic=True)
    (k, v, *table), q = filled([9, 7]), random_rows([2, 3], 4, SIZE)
    torch.testing.assert_close(run(q, *table, window=4).values(), each_request(q.unbind(), k, v, left=3)[0])


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths_as_they_grow():
    rows, page_size, room = 3, 16, 600
    cache, q = (torch.randn(shape, device=DEVICE).half() for shape in ((room, 2, page_size, 2, 64), (rows, 8, 64)))
    indices, indptr, last = torch.randperm(room, device=DEVICE), tensor([0, 1, 2, 3]), tensor([1, 1, 1])
    paged_attention(q, cache, indices, indptr, last)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(q, cache, indices, indptr, last)
    for lengths in map(tensor, ([2, 16, 17], [700, 0, 33], [8000, 900, 34])):
        indptr[1:], last[:] = (-(-lengths // page_size)).cumsum(0), (lengths - 1) % page_size + 1
        graph.replay()
        with jagged.backend("torch"):
            torch.testing.assert_close(out, paged_attention(q, cache, indices, indptr, last), rtol=0, atol=3e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": lambda q: q[:, :3]}, "the cache has 2 heads, which must divide the 3 of q"),
        ({"q": lambda q: q[..., :4]}, r"the cache for H heads of 4 must be \[N, 2, P, H, 4\]"),
        ({"q": lambda q: q[0]}, r"q must be \[B, H, D\]"),
        ({"q": lambda q: q[:1]}, "q has 1 tokens for 2 requests"),
        ({"q": lambda q: q.float()}, "the cache is torch.float64 but the queries are torch.float32"),
        ({"q": lambda q: q.requires_grad_()}, "has no gradient"),
        ({"kv_last_page_len": lambda last: last[:1]}, r"kv_last_page_len must be of shape \[2\]"),
        ({"qo_indptr": lambda _: tensor([0, 2])}, "queries for 1 requests, but pages for 2"),
        ({"kv_layout": lambda _: "DHN"}, "kv_layout must be"),
        ({"sinks": lambda _: randn(2)}, r"sinks must be a dense floating-point \[4\]"),
    ],
)
def test_mistakes_are_named(change, message):
    given = (randn(2, 4, SIZE), *filled([6, 3])[2:])
    arguments = dict(zip(("q", "paged_kv_cache", "kv_indices", "kv_last_page_len"), given, strict=True))
    with pytest.raises((ValueError, KeyError, RuntimeError), match=f"paged_attention.*{message}"):
        paged_attention(**arguments | {name: edit(arguments.get(name)) for name, edit in change.items()})
