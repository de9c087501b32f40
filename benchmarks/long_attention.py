"""Attention in device time, mostly on long rows: whole prompts, sliding windows and decoding, beside their rivals."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

import jagged
from benchmarks.attention import causal, contender
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.table import flashinfer
from benchmarks.timing import device_time
from benchmarks.workloads import WORKLOADS
from jagged import functional, serving

_WINDOW, _PAGE_SIZE = 512, 16
_SHORT = "history", "skewed"


def _drawn(rows: int, length: Callable[[random.Random], float], most: int) -> list[int]:
    generator = random.Random(0)
    return [min(int(length(generator)), most) for _ in range(rows)]


def _of_workload(name: str) -> list[int]:
    workload = WORKLOADS[name]
    return _drawn(workload.rows, lambda r: workload.length(r, 0), workload.padded_to)


_LENGTHS = {
    "prompts": _drawn(64, lambda r: r.lognormvariate(6.2, 0.8), 4096),
    "long": [16_384, 9000, 12_000, 3000],
    "even": [2048] * 32,
    "64 requests": _drawn(64, lambda r: r.lognormvariate(7.5, 0.8), 16_384),
    "4 requests": [60_000, 3000, 20_000, 500],
    **{name: _of_workload(name) for name in ("llm", *_SHORT)},
}
_PROMPTS = [
    ("llm", 16, 128),
    ("prompts", 32, 128),
    ("long", 16, 128),
    *[("even", 2048 // n, n) for n in (64, 128, 256)],
    *[(name, 4, 64) for name in _SHORT],
]


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device)


def _workspace() -> torch.Tensor:
    return torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


def _exact(qkv: Sequence[torch.Tensor], lengths: Sequence[Sequence[int]], **options: Any) -> torch.Tensor:
    """Each row alone, in float32. `lengths` are those of the queries, and of the keys."""
    rows, mask = [], options.pop("attn_mask", None)
    for q, k, v in zip(*(x.split(list(own)) for x, own in zip(qkv, (*lengths, lengths[1]), strict=True)), strict=True):
        corner = None if mask is None else mask[: len(q), : len(k)]
        q, k, v = (x.float().transpose(0, 1)[None] for x in (q, k, v))
        rows.append(F.scaled_dot_product_attention(q, k, v, corner, **options)[0].transpose(0, 1))
    return torch.cat(rows)


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return causal(q, k, v)


def _fa2(indptr: torch.Tensor, longest: int, left: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
    return varlen_attn(q, k, v, indptr, indptr, longest, longest, window_size=(left, 0))


def _fa3(qkv: Sequence[torch.Tensor], indptr: torch.Tensor) -> Peer:
    (_, heads, size), wrapper = qkv[0].shape, flashinfer("cuda").BatchPrefillWithRaggedKVCacheWrapper
    planned = wrapper(_workspace(), backend="fa3")
    planned.plan(indptr, indptr, heads, heads, size, causal=True, q_data_type=qkv[0].dtype)
    return Peer(lambda: planned.run(*qkv))


def _prompts(name: str, lengths: list[int], heads: int, size: int, device: str) -> Iterator[Contest]:
    """cuDNN takes only equal lengths, so elsewhere FlashAttention 2 stands in if FlashInfer is not installed."""
    values = [_random(device, sum(lengths), heads, size) for _ in range(4)]
    x, is_even = jagged.from_lengths(values[0], lengths), len(set(lengths)) == 1
    indptr, longest = x.cu_seqlens()
    forms: dict[str, tuple[Any, Any, Any]] = {
        "ours": (causal, lambda part: x.with_values(part).transpose(1, 2), lambda out: out.values())
    }
    if is_even:
        forms["cuDNN"] = (
            _cudnn,
            lambda part: part.unflatten(0, (len(lengths), -1)).transpose(1, 2),
            lambda out: out.transpose(1, 2).flatten(0, 1),
        )
    else:
        forms["FA2"] = functools.partial(_fa2, indptr, longest, -1), _same, _same
    flops = 2 * heads * size * sum(length * (length + 1) for length in lengths)
    for with_backward in (False, True)[: 1 + is_even]:
        contenders: dict[str, Any] = {
            label: functools.partial(contender, *form, values, with_backward) for label, form in forms.items()
        }
        if flashinfer(device) and not with_backward:
            contenders["FA3"] = functools.partial(_fa3, values[:3], indptr)
        exact = [part.float().requires_grad_(with_backward) for part in values[:3]]
        expected, rival = _exact(exact, [lengths] * 2, is_causal=True), [*contenders][-1]
        yield Contest(
            f"{name}, {heads} x {size}" + ", with backward" * with_backward,
            contenders,
            torch.cat(torch.autograd.grad(expected, exact, values[3].float())) if with_backward else expected,
            rival,
            None if rival == "FA2" else 0.7 if name in _SHORT else 1.05,
            flops=flops * 7 // 2 if with_backward else flops,
            timer=device_time,
        )


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


def _windows(name: str, lengths: list[int], window: int, device: str) -> Iterator[Contest]:
    qkv = [_random(device, sum(lengths), 16, 128) for _ in range(3)]
    x = jagged.from_lengths(qkv[0], lengths)
    (indptr, longest), (q, k, v) = x.cu_seqlens(), (x.with_values(part).transpose(1, 2) for part in qkv)
    mask = torch.ones(longest, longest, dtype=torch.bool, device=device).tril_().triu_(1 - window)
    ways = {
        "a mask": lambda: F.scaled_dot_product_attention(q, k, v, mask),
        "an option": lambda: functional.attention(q, k, v, causal=True, window=window),
    }
    rival = Peer(lambda: _fa2(indptr, longest, window - 1, *qkv))
    expected = _exact(qkv, [lengths] * 2, attn_mask=mask)
    for way, run in ways.items():
        contenders: dict[str, Any] = {
            "ours": functools.partial(Peer, run, jagged.JaggedTensor.values),
            "FA2": lambda: rival,
        }
        yield Contest(f"{name}, a window of {window} as {way}", contenders, expected, "FA2", 0.8, timer=device_time)


def _decoding(name: str, lengths: list[int], device: str) -> Iterator[Contest]:
    """One query for each request, with 32 heads on 8 of 128. The pages lie in no order."""
    q, counts = _random(device, len(lengths), 32, 128), [-(-length // _PAGE_SIZE) for length in lengths]
    k, v = (jagged.from_lengths(_random(device, sum(lengths), 8, 128), lengths) for _ in "kv")
    pages = jagged.from_lengths(torch.randperm(sum(counts), dtype=torch.int32, device=device), counts)
    last_page_len = ((k.lengths() - 1) % _PAGE_SIZE + 1).int()
    query, key, value = [x.transpose(1, 2) for x in (jagged.from_lengths(q, [1] * len(q)), k, v)]
    expected = _exact([q, k.values(), v.values()], [[1] * len(q), lengths], enable_gqa=True)

    def in_pages(layout: str, is_ours: bool) -> Peer:
        cache = q.new_zeros(sum(counts), 2, *(_PAGE_SIZE, 8)[:: 1 if layout == "NHD" else -1], 128)
        serving.append_paged_kv_cache(k, v, cache, pages, last_page_len, layout)
        if is_ours:
            return Peer(lambda: serving.paged_attention(q, cache, pages, last_page_len, layout))
        planned = flashinfer(device).BatchDecodeWithPagedKVCacheWrapper(_workspace(), layout, use_tensor_cores=True)
        planned.plan(pages.offsets().int(), pages.values(), last_page_len, 32, 8, 128, _PAGE_SIZE, q_data_type=q.dtype)
        return Peer(lambda: planned.run(q, cache))

    def in_rows() -> Peer:
        return Peer(
            lambda: F.scaled_dot_product_attention(query, key, value, enable_gqa=True), jagged.JaggedTensor.values
        )

    for layout in (None, "NHD", "HND"):
        contenders: dict[str, Any] = {"ours": functools.partial(in_pages, layout, True) if layout else in_rows}
        if layout and flashinfer(device):
            contenders["FlashInfer"] = functools.partial(in_pages, layout, False)
        title = f"decoding {name}, " + (f"{layout} pages" if layout else "rows")
        yield Contest(title, contenders, expected, "floor", 1.15, 2 * (k.values().nbytes + q.nbytes), timer=device_time)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    lengths = {name: [max(length // shrink, 1) for length in own] for name, own in _LENGTHS.items()}
    return itertools.chain(
        *[_prompts(name, lengths[name], heads, size, device) for name, heads, size in _PROMPTS],
        *[_windows(name, lengths[name], max(_WINDOW // shrink, 2), device) for name in ("llm", "long")],
        *[_decoding(name, lengths[name], device) for name in ("64 requests", "4 requests")],
    )
