"""The forward and backward pass of four pre-norm causal transformer layers in bfloat16, on a stream of batches."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import jagged
from benchmarks.attention import packed_attention
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.timing import stream_time

_LAYERS, _WIDTH, _HEADS, _HIDDEN = 4, 512, 8, 2048
_LONGEST = 1024
ROWS = (16, 64, 512)
_BARS = {"eager": {16: 1.3, 64: 1.3, 512: 0.95}, "compiled": {512: 0.8}}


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

    def packed(self, x: torch.Tensor, cu_seqlens: torch.Tensor, longest: int) -> torch.Tensor:
        """Rewritten for `x [total, width]`."""
        q, k, v = self.qkv(self.attention_norm(x)).view(x.size(0), 3, _HEADS, -1).unbind(1)
        return self._finish(x, packed_attention(q, k, v, cu_seqlens, longest).flatten(1))

    def _finish(self, x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        x = x + self.out(mixed)
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Sample(NamedTuple):
    """One batch, as its rows end to end and padded to the longest."""

    lengths: list[int]
    values: torch.Tensor
    target: torch.Tensor
    padded: torch.Tensor
    padded_target: torch.Tensor


def stream_of(rows: int, device: str) -> list[Sample]:
    """Batches of log-normal lengths with a median of 90."""
    generator, stream = random.Random(0), []
    for _ in range(min(max(1024 // rows, 4), 20)):
        lengths = [min(max(int(generator.lognormvariate(4.5, 0.9)), 1), _LONGEST) for _ in range(rows)]
        both = torch.randn(2, sum(lengths), _WIDTH, dtype=torch.bfloat16, device=device)
        stream.append(Sample(lengths, *both, *(pad_sequence(x.split(lengths), batch_first=True) for x in both)))
    return stream


Forward = Callable[
    [Sample], tuple[torch.Tensor, Any]
]  # gives the result and the target in its form; or the loss and None


def on_rows(model: Callable[..., torch.Tensor]) -> Forward:
    def forward(b: Sample) -> tuple[torch.Tensor, torch.Tensor]:
        x = jagged.from_lengths(b.values, b.lengths)
        return model(x), x.with_values(b.target)

    return forward


def by_hand(model: Callable[..., torch.Tensor]) -> Forward:
    def forward(b: Sample) -> tuple[torch.Tensor, torch.Tensor]:
        ends = torch.tensor([0, *itertools.accumulate(b.lengths)], dtype=torch.int32)
        return model(b.values, ends.to(b.values.device, non_blocking=True), max(b.lengths)), b.target

    return forward


def padded(model: Callable[..., torch.Tensor]) -> Forward:
    """No mask is needed: causal attention never sees padding on the right, where the target is zero."""
    return lambda b: (model(b.padded), b.padded_target)


def contender(forward: Forward, parameters: Sequence[torch.Tensor], stream: Sequence[Sample]) -> Peer:
    """Each call takes the next batch. It has seen them all, and starts again with the first."""
    batches = itertools.cycle(stream)

    def step() -> tuple[torch.Tensor, ...]:
        result, target = forward(next(batches))
        return torch.autograd.grad(result if target is None else (result * target).sum(), parameters)

    for _ in stream:
        step()
    return Peer(step, lambda grads: torch.cat([grad.flatten() for grad in grads]))


def build(device: str) -> tuple[nn.Module, Callable[..., torch.Tensor]]:
    """The model, and its rewrite for rows that lie end to end."""
    model = nn.Sequential(*[Layer() for _ in range(_LAYERS)]).to(device, torch.bfloat16)

    def packed(x: torch.Tensor, cu_seqlens: torch.Tensor, longest: int) -> torch.Tensor:
        for layer in model:
            x = layer.packed(x, cu_seqlens, longest)  # type: ignore[operator]
        return x

    return model, packed


def contests_at(rows: int, device: str, modes: Sequence[str] = ("eager", "compiled")) -> Iterator[Contest]:
    (model, packed), stream = build(device), stream_of(rows, device)

    def peer(forward: Forward) -> Callable[[], Peer]:
        return functools.partial(contender, forward, list(model.parameters()), stream)

    reference = peer(by_hand(packed))()
    expected, timer = reference.read(reference.run()), functools.partial(stream_time, steps=len(stream))
    for mode in modes:
        # With dynamic sizes, one compiled graph serves every batch.
        prepare: Any = functools.partial(torch.compile, fullgraph=True, dynamic=True, disable=mode == "eager")
        contenders = {
            "ours": peer(on_rows(prepare(model))),
            "packed": peer(by_hand(prepare(packed))),
            "padded": peer(padded(prepare(model))),
        }
        name, bar = f"training step, {rows} rows, {mode}", _BARS[mode].get(rows)
        yield Contest(name, contenders, expected, "packed", bar, timer=timer)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU, which has no `varlen_attn`."""
    for rows in ROWS if device == "cuda" else ():
        yield from contests_at(max(rows // shrink, 2), device)
