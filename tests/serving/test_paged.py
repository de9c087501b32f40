"""`append_paged_kv_cache`."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code

import jagged
from jagged._ops.backend import launchers_for
from jagged.serving import append_paged_kv_cache
from jagged_kernels.common.serving import PageTable
from tests.oracle import DEVICE, assert_same_bits, kernels_under, tensor, tunings

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]


def noise(*shape, dtype=torch.float32):
    """Any bits, NaN's among them."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8, device=DEVICE).view(dtype)


def sums(counts):
    return [0, *itertools.accumulate(counts)]


def append_one_by_one(key, value, append_indptr, cache, indices, indptr, last_page_len):
    """The contract's formula on lists and a cache `[N, 2, P, H, D]`, less the tokens that it gives no slot."""
    pages, _, page_size = cache.shape[:3]
    for b, filled in enumerate(last_page_len):
        if 0 <= indptr[b] <= indptr[b + 1] <= len(indices) and 1 <= filled <= page_size:
            length = (indptr[b + 1] - indptr[b] - 1) * page_size + filled
            for row in range(append_indptr[b], append_indptr[b + 1]):
                t = length - (append_indptr[b + 1] - row)
                if t >= 0 and 0 <= (page := indices[indptr[b] + t // page_size]) < pages:
                    cache[page, 0, t % page_size], cache[page, 1, t % page_size] = key[row], value[row]


def example(**changes):
    key = tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    arguments = {
        "append_key": key,
        "append_value": -key,
        "append_indptr": [0, 2, 3],
        "paged_kv_cache": torch.zeros(4, 2, 2, 1, 1, device=DEVICE),
        "kv_indices": [3, 0, 2],
        "kv_indptr": [0, 2, 3],
        "kv_last_page_len": [1, 1],
    } | changes
    return {name: tensor(a) if type(a) is list and "cache" not in name else a for name, a in arguments.items()}


def assert_example_appended(cache):
    assert cache[:, 0].flatten(1).tolist() == (-cache[:, 1]).flatten(1).tolist() == [[2, 0], [0, 0], [3, 0], [0, 1]]


def test_the_worked_example(backend):
    arguments = example()
    assert append_paged_kv_cache(*arguments.values()) is None
    assert_example_appended(arguments["paged_kv_cache"])


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=5),
    st.tuples(st.sampled_from([1, 2, 3, 16]), st.integers(1, 3), st.sampled_from([1, 3, 8, 20])),
    st.sampled_from(DTYPES),
    st.sets(st.sampled_from(["HND", "split", "short", "fused", "transposed", "expanded", "jagged", "padded"])),
    st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 4),
    tunings,
)
def test_against_the_formula(backend, requests, sizes, dtype, forms, index_dtypes, tiles):
    (page_size, heads, size), counts = sizes, [new for _, new in requests]
    owned = [-(-(old + new) // page_size) for old, new in requests]
    margin = "padded" in forms and "jagged" not in forms
    total, pages = sum(counts) + 2 * margin, sum(owned) + 2
    lists = [start + margin for start in sums(counts)], torch.randperm(pages)[2:].tolist(), sums(owned)
    lists += ([(old + new - 1) % page_size + 1 for old, new in requests],)
    append_indptr, indices, indptr, last = (tensor(a, dtype=d) for a, d in zip(lists, index_dtypes, strict=True))

    key, value = noise(2, total, heads, size, dtype=dtype)
    if "fused" in forms:
        key, value = noise(total, 3 * heads, size, dtype=dtype).split(heads, 1)[1:]
    if "transposed" in forms:
        key = key.mT.contiguous().mT
    if "expanded" in forms:
        value = value[..., :1].expand_as(key)
    expected = noise(pages, 2, page_size, heads, size, dtype=dtype)
    cache = expected.transpose(2, 3).contiguous().clone() if "HND" in forms else expected.clone()
    append_one_by_one(key, value, lists[0], expected, *lists[1:])

    target = cache.squeeze(3 if "HND" in forms else 2) if "short" in forms else cache
    target = target.unbind(1) if "split" in forms else target
    tokens, table = (key, value, append_indptr), (indices, indptr)
    if "jagged" in forms:
        tokens = [jagged.JaggedTensor(data, append_indptr) for data in (key, value)]
        table = [jagged.JaggedTensor(indices, indptr)]
    with kernels_under(tiles):
        append_paged_kv_cache(*tokens, target, *table, last, "HND" if "HND" in forms else "NHD")
    assert_same_bits(cache.transpose(2, 3) if "HND" in forms else cache, expected)


def test_many_requests_and_strided_indices(backend):
    counts = torch.randint(3, (1100,)).tolist()
    lists = sums(counts), torch.randperm(1100).tolist(), list(range(1101)), [2] * 1100
    key, value, cache = *torch.randn(2, sum(counts), 1, 1, device=DEVICE), torch.zeros(1100, 2, 2, 1, 1, device=DEVICE)
    append_indptr, *table = (tensor(index).repeat_interleave(2)[::2] for index in lists)
    append_one_by_one(key, value, lists[0], expected := cache.clone(), *lists[1:])
    append_paged_kv_cache(key, value, append_indptr, cache, *table)
    assert torch.equal(cache, expected)


WILD = st.sampled_from([-(2**63), -(2**32) + 1, -(2**31), -1, 0, 1, 3, 9, 2**31 - 1, 2**32 + 1, 2**32 + 2, 2**63 - 1])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), WILD), min_size=1, max_size=3), tunings)
def test_a_token_without_a_slot_is_skipped(backend, faults, tiles):
    lists = [0, 3, 4, 7], [4, 0, 2, 5, 7], [0, 2, 3, 5], [1, 2, 2]
    for which, place, wild in faults:
        lists[which][place % len(lists[which])] = wild
    key, value = torch.rand(2, 7, 1, 2, device=DEVICE) + 1
    memory = torch.zeros(10, 2, 2, 1, 2, device=DEVICE)
    append_indptr, *table = map(tensor, lists)
    with kernels_under(tiles):
        launchers_for(key).append_fwd(key, value, append_indptr, PageTable(*table), *memory[1:-1].unbind(1))
    assert not memory[[0, -1]].any()
    if lists[0] == [0, 3, 4, 7]:
        append_one_by_one(key, value, lists[0], expected := torch.zeros_like(memory[1:-1]), *lists[1:])
        assert torch.equal(memory[1:-1].bool(), expected.bool())  # two tokens may now be aimed at one slot


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_layout": "nhd"}, KeyError, "kv_layout must be 'NHD' or 'HND', not 'nhd'"),
        ({"paged_kv_cache": [zeros(4, 2, 1, 1)] * 2}, KeyError, r"a tuple \(k_cache, v_cache\), not list"),
        ({"paged_kv_cache": (zeros(4, 2, 1, 1),)}, KeyError, "not a tuple of 1"),
        ({"kv_layout": "HND"}, ValueError, r"must be \[N, 2, 1, P, 1\] .* but it is \[4, 2, 2, 1, 1\]"),
        ({"paged_kv_cache": zeros(4, 3, 2, 1, 1)}, ValueError, r"must be \[N, 2, P, 1, 1\]"),
        ({"paged_kv_cache": zeros(4)}, ValueError, r"but it is \[4\]"),
        ({"paged_kv_cache": (zeros(4, 2, 1, 1), zeros(3, 2, 1, 1))}, ValueError, r"and \[3, 2, 1, 1\]"),
        ({"paged_kv_cache": zeros(4, 2, 2, 1, 1).half()}, ValueError, "the cache is torch.float16"),
        ({"paged_kv_cache": zeros(2, 2, 1, 1).expand(4, 2, 2, 1, 1)}, ValueError, "elements must not overlap"),
        ({"paged_kv_cache": (zeros(4, 2, 1, 1),) * 2}, ValueError, "must not overlap v_cache"),
        ({"append_value": zeros(2, 1, 1)}, ValueError, r"and \[2, 1, 1\] of"),
        ({"append_value": jagged.from_lengths(zeros(3, 1, 1), [2, 1])}, ValueError, "both be jagged"),
        ({"append_key": zeros(3, 1, 1, requires_grad=True)}, RuntimeError, "has no gradient"),
        ({"append_indptr": zeros(0).long()}, ValueError, r"at least \[0\]"),
        ({"kv_indices": zeros(3)}, ValueError, "kv_indices must be one of int32, int64"),
        ({"kv_indptr": [0, 3]}, ValueError, r"kv_indptr must be of shape \[3\]"),
        ({"kv_indptr": jagged.from_lengths(zeros(4), [2, 2]).offsets()}, ValueError, r"stay within \[0, 3\]"),
        ({"kv_last_page_len": zeros(2).int().to("meta")}, ValueError, "and meta"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=f"append_paged_kv_cache.*{message}"):
        append_paged_kv_cache(**example(**changes))


@pytest.mark.skipif(DEVICE != "cpu", reason="a device is not read")
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"append_indptr": [0, 3, 2]}, ValueError, "segment 1 runs from 3 to 2"),
        ({"append_indptr": [0, 2, 4]}, ValueError, r"append_indptr must stay within \[0, 3\]"),
        ({"kv_indptr": [-1, 2, 3]}, ValueError, "it runs from -1 to 3"),
        ({"kv_last_page_len": [1, 0]}, ValueError, r"in \[1, 2\], but it is 0 for request 1"),
        ({"kv_indptr": [0, 1, 3]}, ValueError, "request 0 appends 2 tokens, but its pages hold 1"),
        ({"kv_indices": [3, 0, 4]}, IndexError, "page 4 of request 1 is out of range for a cache of 4"),
        ({"kv_indices": [-7, -1, 0, 2], "kv_indptr": [0, 3, 4]}, IndexError, "page -1 of request 0"),
    ],
)
def test_wrong_indices_on_the_host(changes, error, message):
    with pytest.raises(error, match=message):
        append_paged_kv_cache(**example(**changes))


def test_entries_that_no_token_needs_may_hold_anything(backend):
    table = {"kv_indices": [-1, 3, 0, 2, 99], "kv_indptr": [0, 3, 3, 4], "kv_last_page_len": [1, 0, 1]}
    arguments = example(append_indptr=[0, 2, 2, 3], **table)
    append_paged_kv_cache(**arguments)
    assert_example_appended(arguments["paged_kv_cache"])


def test_an_append_counts_as_an_edit():
    arguments = example()
    loss = (zeros(1, requires_grad=True) * arguments["paged_kv_cache"]).sum()
    append_paged_kv_cache(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_jagged", [False, True])
def test_compiled(is_jagged):
    key, value, append_indptr, cache, indices, indptr, last = example().values()
    arguments = key, value, append_indptr, cache.unbind(1), indices, indptr, last
    if is_jagged:
        tokens = [jagged.JaggedTensor(data, append_indptr) for data in (key, value)]
        arguments = *tokens, cache, jagged.JaggedTensor(indices, indptr), last
    torch.compile(lambda *a: append_paged_kv_cache(*a), fullgraph=True, backend="aot_eager")(*arguments)
    assert_example_appended(cache)


@pytest.mark.parametrize(("is_split", "start"), [(True, 0), pytest.param(False, 1, marks=pytest.mark.gpu)])
def test_inductor_edits_a_layer_of_dynamic_size_where_it_lies(is_split, start):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(key, value, append_indptr, layers, *table):
        cache = layers[1].unbind(1) if is_split else layers[1]
        append_paged_kv_cache(value, key, append_indptr, cache, *table)
        append_paged_kv_cache(key, value, append_indptr, cache, *table)

    layers = zeros(3, 4, 2, 2, 1, 1)
    _, (code,) = run_and_get_code(step, *example(paged_kv_cache=layers[start:]).values())
    assert_example_appended(layers[start + 1])
    assert layers.count_nonzero() == 6
    is_copied = "opaque_copy" in code or "empty_strided" in code.partition("def call")[2]
    assert is_copied == (start > 0 and torch.__version__ < "2.13")


@pytest.mark.gpu
def test_a_graph_replays_with_new_indices(backend):
    arguments = example(append_indptr=[0, 1, 1], kv_indices=[1, -1, 7], kv_indptr=[0, 1, 3], kv_last_page_len=[2, 2])
    append_paged_kv_cache(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        append_paged_kv_cache(**arguments)
    for name, fresh in example().items():
        arguments[name].copy_(fresh)
    graph.replay()
    assert_example_appended(arguments["paged_kv_cache"])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_cache_past_2_to_the_31(layout):
    pages, (key, value) = 2**17 + 1, noise(2, 32, 8, 128, dtype=torch.uint8)
    memory = zeros(pages, 2, 16, 8, 128, dtype=torch.uint8)
    cache = memory if layout == "NHD" else memory.view(pages, 2, 8, 16, 128)
    indices = (tensor(index, dtype=torch.int32) for index in ([pages - 1, 2**16], [0, 2], [16]))
    append_paged_kv_cache(key, value, tensor([0, 32]), cache, *indices, layout)
    found = (cache if layout == "NHD" else cache.transpose(2, 3))[[pages - 1, 2**16]]
    assert torch.equal(found.transpose(0, 1).flatten(1, 2), torch.stack([key, value]))
    assert not memory[0].any()
