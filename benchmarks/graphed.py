"""`jagged.graphed` on streams of small batches: the transformer's training step, and MiniLM's embeddings."""

import functools
import importlib.util
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import jagged
from benchmarks import transformer
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.huggingface import assert_near
from benchmarks.timing import stream_time
from benchmarks.transformer import Forward, Sample, by_hand, contender, on_rows, padded

ROWS = (4, 16, 64, 256)
_BARS = {16: 0.3, 64: 0.45}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
_SENTENCES, _BATCHES = 32, 20


def _bucket(length: int) -> int:
    """Four to each doubling, as `graphed` has for totals."""
    step = 1 << max((length - 1).bit_length() - 3, 3)
    return -(-length // step) * step


def _captured_padding(model: nn.Module, stream: Sequence[Sample]) -> Forward:
    """Torch's own graphs, one for each bucket of the longest row."""
    graphs: dict[int, Any] = {}
    pool, (rows, _, width) = torch.cuda.graph_pool_handle(), stream[0].padded.shape
    for length in sorted({_bucket(b.padded.size(1)) for b in stream}, reverse=True):
        example = stream[0].padded.new_zeros(rows, length, width)
        graphs[length] = torch.cuda.make_graphed_callables(nn.Sequential(model), (example,), pool=pool)

    def forward(b: Sample) -> tuple[torch.Tensor, torch.Tensor]:
        bucket = _bucket(length := b.padded.size(1))
        return graphs[bucket](F.pad(b.padded, (0, 0, 0, bucket - length)))[:, :length], b.padded_target

    return forward


def _with_loss(loss: Callable[..., torch.Tensor]) -> Forward:
    def forward(b: Sample) -> tuple[torch.Tensor, None]:
        x = jagged.from_lengths(b.values, b.lengths)
        return loss(x, x.with_values(b.target)), None

    return forward


def training(mode: str, sizes: Sequence[int] = ROWS, device: str = "cuda") -> Iterator[Contest]:
    """`mode` is "eager" or "compiled", for all contenders alike."""
    model, packed = transformer.build(device)
    prepare: Any = functools.partial(torch.compile, fullgraph=True, dynamic=True, disable=mode == "eager")
    own = model if mode == "eager" else prepare(model)

    def loss(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return (model(x) * target).sum()

    forwards = {
        "ours": _with_loss(jagged.graphed(loss if mode == "eager" else prepare(loss))),
        "graphed without the loss": on_rows(jagged.graphed(own)),
        "jagged": on_rows(own),
        f"{mode}: packed": by_hand(prepare(packed)),
        f"{mode}: padded": padded(own),
    }
    if mode != "eager":
        del forwards["graphed without the loss"]
    for rows in sizes:
        stream = transformer.stream_of(rows, device)
        peer = functools.partial(contender, parameters=list(model.parameters()), stream=stream)
        contenders = {name: functools.partial(peer, forward) for name, forward in forwards.items()}
        if mode == "eager" and rows in _BARS:
            contenders["padded and captured"] = lambda: peer(_captured_padding(model, stream))  # type: ignore[assignment]  # noqa: B023
        reference = peer(by_hand(packed))
        yield Contest(
            f"graphed training step, {rows} rows, {mode}",
            contenders,  # type: ignore[arg-type]
            reference.read(reference.run()),
            mode,
            _BARS.get(rows) if mode == "eager" else None,
            timer=functools.partial(stream_time, steps=len(stream)),
            check=assert_near,
        )


def embedding(device: str = "cuda") -> Contest:
    import transformers

    with torch.device(device):
        config = transformers.BertConfig(**_MINILM, attn_implementation="sdpa")
        model = transformers.BertModel(config).bfloat16().eval()
    generator, stream = random.Random(0), []
    for _ in range(_BATCHES):
        lengths = [min(max(int(generator.lognormvariate(3.3, 0.6)), 2), 256) for _ in range(_SENTENCES)]
        ids = jagged.from_lengths(torch.randint(config.vocab_size, (sum(lengths),), device=device), lengths)
        stream.append((ids.values(), lengths, ids.to_dense(), ids.mask()))

    def peer(embed: Callable[..., torch.Tensor]) -> Peer:
        batches = itertools.cycle(stream)
        run = torch.no_grad()(lambda: embed(*next(batches)))
        for _ in stream:
            run()
        return Peer(run)

    def on_jagged(module: nn.Module, prepare: Callable[[Any], Any] = lambda pool: pool) -> Peer:
        pool = prepare(lambda ids: module(ids).last_hidden_state.mean(1))
        return peer(lambda values, lengths, *_: pool(jagged.from_lengths(values, lengths)))

    def with_mask(values: Any, lengths: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    unpadded = jagged.huggingface.unpadded(model)
    contenders = {
        "ours": lambda: on_jagged(unpadded, jagged.graphed),
        "graphed without unpadded": lambda: on_jagged(model, jagged.graphed),
        "unpadded": lambda: on_jagged(unpadded),
        "padded": lambda: peer(with_mask),
    }
    name, timer = f"graphed MiniLM, {_SENTENCES} sentences", functools.partial(stream_time, steps=_BATCHES)
    return Contest(name, contenders, peer(with_mask).run(), "padded", 0.5, timer=timer, check=assert_near)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU, which has no graphs."""
    if device == "cuda":
        for mode in ("eager", "compiled"):
            yield from training(mode, [max(rows // shrink, 2) for rows in ROWS])
        if importlib.util.find_spec("transformers"):
            yield embedding()
