"""The serving operators that are bound by memory, in bfloat16."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import jagged
from benchmarks.case import Peer, assert_rounded
from benchmarks.contest import Contest
from benchmarks.table import RIVAL, rivals
from benchmarks.workloads import WORKLOADS
from jagged import serving

_FLOOR_BAR, _PEER_BAR = 1.10, 1.03
_PAGE = 16
Tensors = tuple[torch.Tensor, ...]


def _all_rounded(found: Tensors, expected: Tensors) -> None:
    for pair in zip(found, expected, strict=True):
        assert_rounded(*pair)


def _all_equal(found: Tensors, expected: Tensors) -> None:
    for ours, wanted in zip(found, expected, strict=True):
        assert ours.dtype == wanted.dtype and torch.equal(ours, wanted)


def _returning(function: Callable[..., Any], *operands: Any) -> Peer:
    return Peer(lambda: function(*operands), lambda result: result if isinstance(result, tuple) else (result,))


def _editing(function: Callable[..., Any], targets: Tensors, *operands: Any) -> Peer:
    """Each contender edits copies of its own, which are its first arguments."""
    copies: Any = tuple(target.clone() for target in targets)
    return Peer(lambda: function(*copies, *operands), lambda _: copies)


def _rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _gated(activation: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, -1)
    return activation(gate) * value


def _frequencies(size: int, llama: bool, device: str) -> torch.Tensor:
    plain = (5e5 if llama else 1e4) ** (-torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
    kept = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
    return plain * (kept + (1 - kept) / 8) if llama else plain


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleave: bool) -> torch.Tensor:
    axis = -1 if interleave else -2
    first, second = x.unflatten(-1, (-1, 2) if interleave else (2, -1)).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2).to(x.dtype)


def _merged(v: torch.Tensor, s: torch.Tensor) -> Tensors:
    natural = s * math.log(2)
    return (natural.softmax(1)[..., None] * v).sum(1).to(v.dtype), natural.logsumexp(1) / math.log(2)


class _Rows:
    """Makes the contests. Those of the table have bars, and FlashInfer as a peer."""

    def __init__(self, device: str, shrink: int, in_table: bool) -> None:
        self.device, self.shrink, self.in_table = device, shrink, in_table

    def random(self, rows: int, *sizes: int) -> torch.Tensor:
        return torch.randn(rows, *sizes, dtype=torch.bfloat16, device=self.device)

    def fewer(self, count: int) -> int:
        return max(count // self.shrink, 1)

    def integers(self, numbers: Sequence[int]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def indices(self, lengths: Sequence[int], starts: Sequence[int]) -> Tensors:
        """The indptr, and each token's request and position."""
        indptr = self.integers([0, *itertools.accumulate(lengths)])
        request = torch.repeat_interleave(indptr.diff())
        position = torch.arange(sum(lengths), device=self.device) + (self.integers(starts) - indptr[:-1])[request]
        return indptr, request.int(), position.int()

    def contest(
        self,
        name: str,
        byte_count: int,
        ours: Callable[[], Peer],
        plain: Callable[[], Peer],
        check: Callable[[Tensors, Tensors], None] = _all_rounded,
        **ways: Callable[[Any], Peer],
    ) -> Contest:
        reference = plain()
        return Contest(
            name,
            {"ours": ours, **(rivals(self.device, **ways) if self.in_table else {}), "torch": plain},
            reference.read(reference.run()),
            RIVAL,
            _PEER_BAR if self.in_table else None,
            byte_count,
            check=check,
            floor_bar=_FLOOR_BAR if self.in_table else None,
        )

    def call(self, op: str, size: str, byte_count: int, plain: Callable[..., Any], *operands: Any) -> Contest:
        """For a function that returns its result, and has the same name and arguments in both libraries."""
        return self.contest(
            f"{op}, {size}",
            byte_count,
            lambda: _returning(getattr(serving, op), *operands),
            lambda: _returning(plain, *operands),
            _all_equal if op == "packbits" else _all_rounded,
            default=lambda package: _returning(getattr(package, op), *operands),
        )

    def norms(self, rows: int, width: int) -> Iterator[Contest]:
        x, residual, weight = (
            self.random(self.fewer(rows), width),
            self.random(self.fewer(rows), width),
            self.random(width),
        )
        size = f"{x.size(0):,} x {width:,}"
        yield self.call("rmsnorm", size, 2 * x.nbytes, _rmsnorm, x, weight)
        yield self.contest(
            f"fused_add_rmsnorm, {size}",
            4 * x.nbytes,
            lambda: _editing(serving.fused_add_rmsnorm, (x, residual), weight),
            lambda: Peer(lambda: (_rmsnorm(total := x + residual, weight), total)),
            default=lambda package: _editing(package.fused_add_rmsnorm, (x, residual), weight),
        )

    def activations(self, rows: int, width: int) -> Iterator[Contest]:
        x = self.random(self.fewer(rows), width)
        kinds: dict[str, Any] = {"silu": F.silu, "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}
        for kind, activation in kinds.items():
            plain = functools.partial(_gated, activation)
            yield self.call(f"{kind}_and_mul", f"{x.size(0):,} x {width:,}", x.nbytes * 3 // 2, plain, x)

    def rope(self, about: str, lengths: list[int], size: int, llama: bool, as_jagged: bool = False) -> Contest:
        starts = [100 * (request % 8) for request in range(len(lengths))]
        indptr, _, position = self.indices(lengths, starts)
        qk, offsets = (self.random(sum(lengths), 32, size), self.random(sum(lengths), 8, size)), self.integers(starts)
        angles = position[:, None, None] * _frequencies(size, llama, self.device)
        cos, sin = angles.cos().float(), angles.sin().float()
        op = "apply_llama31_rope" if llama else "apply_rope"

        def ours() -> Peer:
            rotate = getattr(serving, f"{op}_inplace")
            if not as_jagged:
                return _editing(rotate, qk, indptr, offsets)
            q = jagged.from_lengths(qk[0].clone(), lengths)
            k = q.with_values(qk[1].clone())
            return Peer(lambda: rotate(q, k, offsets), lambda _: (q.values(), k.values()))

        def theirs(suffix: str, *indices: torch.Tensor) -> Callable[[Any], Peer]:
            # FlashInfer's Llama 3.1 form no longer interleaves by default.
            return lambda package: _editing(
                functools.partial(getattr(package, op + suffix), interleave=llama), qk, *indices
            )

        return self.contest(
            f"{op}_inplace, {about}, heads of {size}",
            2 * sum(x.nbytes for x in qk),
            ours,
            lambda: Peer(lambda: tuple(_rotated(x, cos, sin, llama) for x in qk)),
            indptr=theirs("_inplace", indptr, offsets),
            positions=theirs("_pos_ids_inplace", position),
        )

    def append(self, about: str, lengths: list[int], size: int, layout: str, cached: int = 0) -> Contest:
        indptr, request, position = self.indices(lengths, [cached] * len(lengths))
        counts = [math.ceil((cached + length) / _PAGE) for length in lengths]
        pages = torch.randperm(sum(counts), dtype=torch.int32, device=self.device)
        kv_indptr = self.integers([0, *itertools.accumulate(counts)])
        page_table = pages, kv_indptr, self.integers([(cached + length - 1) % _PAGE + 1 for length in lengths])
        page, slot = pages[kv_indptr[request] + position // _PAGE].long(), position.long() % _PAGE
        k, v = self.random(2, sum(lengths), 8, size)
        cache = self.random(sum(counts), 2, *((_PAGE, 8) if layout == "NHD" else (8, _PAGE)), size)

        def plain(cache: torch.Tensor) -> None:
            by_slot = cache if layout == "NHD" else cache.transpose(2, 3)
            by_slot[:, 0][page, slot], by_slot[:, 1][page, slot] = k, v

        def appending(function: Callable[..., None], *indices: torch.Tensor) -> Peer:
            return _editing(lambda cache: function(k, v, *indices, cache, *page_table, layout), (cache,))

        return self.contest(
            f"append_paged_kv_cache, {layout}, {about}, heads of {size}",
            4 * k.nbytes,
            lambda: appending(serving.append_paged_kv_cache, indptr),
            lambda: _editing(plain, (cache,)),
            _all_equal,
            default=lambda package: appending(package.append_paged_kv_cache, request, position),
        )

    def states(self, rows: int, *sizes: int) -> Tensors:
        v = self.random(self.fewer(rows), *sizes)
        return v, 3 * torch.randn(v.shape[:-1], device=self.device)

    def merge_state(self, rows: int, size: int) -> Contest:
        def plain(v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor) -> Tensors:
            s = torch.logaddexp2(s_a, s_b)
            return (v_a * (s_a - s).exp2()[..., None] + v_b * (s_b - s).exp2()[..., None]).to(v_a.dtype), s

        (v, s), other = self.states(rows, 32, size), self.states(rows, 32, size)
        return self.call("merge_state", f"{v.size(0):,} x 32 x {size}", 3 * (v.nbytes + s.nbytes), plain, v, s, *other)

    def merge_states(self, rows: int, size: int) -> Contest:
        v, s = self.states(rows, 8, 32, size)
        byte_count = (v.nbytes + s.nbytes) * 9 // 8
        return self.call("merge_states", f"{v.size(0):,} x 8 x 32 x {size}", byte_count, _merged, v, s)

    def packbits(self, byte_count: int) -> Contest:
        bits = torch.randint(2, (8 * self.fewer(byte_count),), dtype=torch.bool, device=self.device)
        places = self.integers([128 >> bit for bit in range(8)]).byte()

        def plain(bits: torch.Tensor) -> torch.Tensor:
            return (bits.view(-1, 8) * places).sum(1, dtype=torch.uint8)

        return self.call("packbits", f"{bits.numel():,} bits", bits.nbytes * 9 // 8, plain, bits)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    torch.manual_seed(0)
    table, other = _Rows(device, shrink, in_table=True), _Rows(device, shrink, in_table=False)
    generator, workload = random.Random(0), WORKLOADS["llm"]
    llm = [table.fewer(workload.length(generator, row)) for row in range(workload.rows)]
    yield from table.norms(32768, 4096)
    yield from table.activations(8192, 28672)
    for llama in (False, True):
        yield table.rope("llm", llm, 128, llama)
    for layout in ("NHD", "HND"):
        yield table.append("llm", llm, 128, layout)
    yield table.merge_state(16384, 128)
    yield table.merge_states(4096, 128)
    yield table.packbits(1 << 25)

    yield from other.norms(1 << 20, 100)
    yield from other.activations(1 << 20, 200)
    yield other.rope("llm", llm, 80, llama=False)
    yield other.rope("jagged llm", llm, 128, llama=False, as_jagged=True)
    yield other.append("llm", llm, 80, "NHD", cached=5)
    yield other.merge_state(16384, 80)
    yield other.merge_states(4096, 80)

    step = [1] * other.fewer(64)
    yield from other.norms(64, 4096)
    yield from other.activations(64, 28672)
    yield other.rope("decode", step, 128, llama=False)
    yield other.append("decode", step, 128, "NHD", cached=1000)
    yield other.merge_states(64, 128)
