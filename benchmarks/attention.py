"""Causal self-attention, forward and with its backward pass: in bfloat16, or on a CPU in float32."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.timing import call_time, in_one_thread
from benchmarks.workloads import WORKLOADS, Batch, Workload

# The workload, the heads and their size, and the speed-up to reach: forward, and with the backward pass.
_SHAPES: dict[str, tuple[Workload, int, int, tuple[float, float] | None]] = {
    "llm": (WORKLOADS["llm"], 16, 128, (1.3, 1.1)),
    "history": (WORKLOADS["history"], 4, 64, (1.3, 2)),
    "skewed": (WORKLOADS["skewed"], 4, 64, (2, 2)),
    "giant": (
        Workload(32, lambda r, row: 30_000 if row == 7 else r.randint(0, 8), 30_000, 0, torch.bfloat16),
        4,
        64,
        None,
    ),
    "tiny": (Workload(8192, lambda r, _: r.randint(1, 24), 24, 0, torch.bfloat16), 4, 64, None),
    "wide": (WORKLOADS["llm"], 4, 256, None),
}


def packed_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, longest: int) -> Any:
    return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, longest, longest, window_size=(-1, 0))


def _on_each_row(qkv: Sequence[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
    rows = zip(*(x.transpose(0, 1)[None].split(list(lengths), 2) for x in qkv), strict=True)
    return torch.cat([causal(*row) for row in rows], 2)[0].transpose(0, 1)


def causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def contender(
    attend: Callable[..., torch.Tensor],
    convert: Callable[[torch.Tensor], torch.Tensor],
    read: Callable[[torch.Tensor], torch.Tensor],
    values: Sequence[torch.Tensor],
    with_backward: bool,
) -> Peer:
    """`convert` takes values `[T, H, D]` to the contender's own form, and `read` takes them back."""
    *leaves, grad = (part.detach() for part in values)
    if not with_backward:
        inputs = [convert(leaf) for leaf in leaves]
        return Peer(lambda: attend(*inputs), read)
    inputs = [convert(leaf.requires_grad_()) for leaf in leaves]
    is_plain = type(inputs[0]) is torch.Tensor
    if is_plain:  # padding is not to be timed
        leaves = inputs = [part.detach().requires_grad_() for part in inputs]
        grad = convert(grad)
    return Peer(
        lambda: torch.autograd.grad(attend(*inputs) if is_plain else read(attend(*inputs)), leaves, grad),
        lambda grads: torch.cat([part if part.dim() == 3 else read(part) for part in grads]),
    )


def _contests(name: str, b: Batch, heads: int, size: int, bars: tuple[float, float] | None) -> Iterator[Contest]:
    values = [b.random(b.total).view(-1, heads, size) for _ in range(4)]
    cu_seqlens = b.offsets.int()

    forms: dict[str, tuple[Any, Any, Any]] = {
        "ours": (causal, lambda x: b.x.with_values(x).transpose(1, 2), lambda x: x.values()),
        "varlen_attn": (lambda q, k, v: packed_attention(q, k, v, cu_seqlens, b.x.max_len), lambda x: x, lambda x: x),
        "nested": (causal, lambda x: b.nested(x).transpose(1, 2), lambda x: x.transpose(1, 2).values()),
        # Padding comes last, so the causal mask hides it.
        "padded": (
            causal,
            lambda x: b.pad(x.flatten(1)).unflatten(2, (heads, size)).transpose(1, 2),
            lambda x: x.transpose(1, 2)[b.row, b.column],
        ),
    }
    exact = [part.float().requires_grad_() for part in values[:3]]
    out = _on_each_row(exact, b.host_lengths)
    expected = out.detach(), torch.cat(torch.autograd.grad(out, exact, values[3].float()))
    flops = 2 * heads * size * sum(length * (length + 1) for length in b.host_lengths)
    for with_backward in (False, True):
        contest = Contest(
            f"{name}, {heads} x {size}" + ", with backward" * with_backward,
            {label: functools.partial(contender, *form, values, with_backward) for label, form in forms.items()},
            expected[with_backward],
            "varlen_attn",
            bars and 1 / bars[with_backward],
            values[0].nbytes * (12 if with_backward else 4),
            flops * 7 // 2 if with_backward else flops,
        )
        yield contest
    if b.device == "cpu":
        return
    closest = {label: contest.contenders[label] for label in ("ours", contest.rival)}
    timer = functools.partial(in_one_thread, call_time)
    yield dataclasses.replace(contest, name=f"{contest.name}, one thread", contenders=closest, timer=timer)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for name, (workload, heads, size, bars) in _SHAPES.items():
        workload = dataclasses.replace(workload, features=heads * size, dtype=dtype, shortest=1)
        yield from _contests(name, Batch(workload, device, shrink), heads, size, bars)
