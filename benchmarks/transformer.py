"""The forward and backward pass of four pre-norm causal transformer layers, in bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.attention import packed_attention
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.timing import in_one_thread, step_time
from benchmarks.workloads import Batch, Workload

_LAYERS, _WIDTH, _HEADS, _HIDDEN = 4, 512, 8, 2048
_BARS = {512: (1.0, 0.8), 64: (1.6, None)}  # by the number of rows: eager, and compiled


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, _HIDDEN), nn.Linear(_HIDDEN, _WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """As people write it for dense input."""
        rows, length, width = x.shape
        parts = self.qkv(self.attention_norm(x)).split(width, 2)
        q, k, v = (part.view(rows, length, _HEADS, -1).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self._finish(x, mixed.transpose(1, 2).contiguous().view(rows, length, width))

    def packed(self, x: torch.Tensor, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Rewritten for `x [total, width]`."""
        q, k, v = self.qkv(self.attention_norm(x)).view(x.size(0), 3, _HEADS, -1).unbind(1)
        return self._finish(x, attend(q, k, v).flatten(1))

    def _finish(self, x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        x = x + self.out(mixed)
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def _captured(peer: Peer) -> Peer:
    """The same step as a CUDA graph, which builds its indices from the offsets at every replay."""
    peer.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grads = peer.run()
    return Peer(graph.replay, lambda _: peer.read(grads))


def _contests(b: Batch, eager_bar: float, compiled_bar: float | None) -> Iterator[Contest]:
    model = nn.Sequential(*[Layer() for _ in range(_LAYERS)]).to(b.device, torch.bfloat16)
    parameters, target, cu_seqlens, longest = list(model.parameters()), b.random(b.total), b.offsets.int(), b.x.max_len
    compiled = torch.compile(model, fullgraph=True, dynamic=True)  # the one graph that serves every batch

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return packed_attention(q, k, v, cu_seqlens, longest)

    def packed(x: torch.Tensor) -> torch.Tensor:
        for layer in model:
            x = layer.packed(x, attend)  # type: ignore[operator]
        return x

    def contender(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> Peer:
        def step() -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad((forward(x) * y).sum(), parameters)

        return Peer(step, lambda grads: torch.cat([grad.flatten() for grad in grads]))

    by_hand = contender(packed, b.values, target)
    expected = by_hand.read(by_hand.run())

    def contest(mode: str, bar: float | None, ours: Callable[[], Peer], **peers: Callable[[], Peer]) -> Contest:
        contenders = {"ours": ours, "packed": lambda: by_hand, **peers}
        return Contest(f"training step, {b.rows} rows, {mode}", contenders, expected, "packed", bar, timer=step_time)

    on_rows = functools.partial(contender, x=b.x, y=b.x.with_values(target))
    yield contest(
        "eager",
        eager_bar,
        lambda: on_rows(model),
        nested=lambda: contender(model, b.nested(b.values), b.nested(target)),
        padded=lambda: contender(model, b.pad(b.values)[:, :longest], b.pad(target)[:, :longest]),
    )
    one_thread = contest("eager, one thread", None, lambda: on_rows(model))
    yield dataclasses.replace(one_thread, timer=functools.partial(in_one_thread, step_time))
    yield contest("compiled", compiled_bar, lambda: on_rows(compiled))
    yield contest("compiled and captured", None, lambda: _captured(on_rows(compiled)))


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU, which has no `varlen_attn`."""
    for rows, bars in _BARS.items() if device == "cuda" else ():
        workload = Workload(rows, lambda r, _: int(r.lognormvariate(4.5, 0.9)), 1024, _WIDTH, torch.bfloat16, 1)
        yield from _contests(Batch(workload, device, shrink), *bars)
