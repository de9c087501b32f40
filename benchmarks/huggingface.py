"""Hugging Face models with random weights in bfloat16 and eager mode: `unpadded` against the model itself."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

import jagged
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.timing import stream_time
from benchmarks.workloads import Batch, Workload

_SORTED_BATCHES = 4
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
_LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}


def _sentences(rows: int) -> Workload:
    return Workload(rows, lambda r, _: int(r.lognormvariate(3.3, 0.6)), 256, 1, torch.bfloat16, 2)


def _documents(rows: int) -> Workload:
    return Workload(rows, lambda r, _: int(r.lognormvariate(5.2, 0.8)), 1024, 1, torch.bfloat16, 2)


def assert_near(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Rounding adds up over the layers, so only the whole is judged."""
    assert (found - expected).float().norm() < 0.05 * expected.float().norm()


def _contest(name: str, model: Any, b: Batch, run: Callable[..., torch.Tensor]) -> Contest:
    """`run(module, batches)` takes the ids in one jagged batch, or in padded ones where -100 marks the padding."""
    lengths = sorted(b.host_lengths)
    values = torch.randint(model.config.vocab_size, (b.total,), device=b.device)
    ids, size = jagged.from_lengths(values, lengths), -(-b.rows // _SORTED_BATCHES)
    padded = [ids.to_dense(-100)]
    by_length = [padded[0][at : at + size, : max(lengths[at : at + size])].clone() for at in range(0, b.rows, size)]

    def on_rows(module: torch.nn.Module) -> Peer:  # with new offsets each time, as in a real loop
        return Peer(lambda: run(module, [jagged.from_lengths(values, lengths)]))

    return Contest(
        f"{name}, {b.rows} rows, {1 - b.total / padded[0].numel():.0%} padding",
        {
            "ours": lambda: on_rows(jagged.huggingface.unpadded(model)),
            "padded": lambda: Peer(lambda: run(model, padded)),
            "sorted": lambda: Peer(lambda: run(model, by_length)),
            "direct": lambda: on_rows(model),
        },
        run(model, padded),
        "padded",
        None,
        timer=functools.partial(stream_time, steps=3 if model.training else 8),
        check=assert_near,
    )


def _embedding(model: Any, b: Batch) -> Contest:
    def mean_state(module: Any, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(ids, jagged.JaggedTensor):
            return module(ids).last_hidden_state.mean(1)
        mask = ids >= 0
        return (module(ids * mask, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @torch.no_grad()
    def embed(module: Any, batches: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([mean_state(module, ids) for ids in batches])

    return _contest("MiniLM embeds", model, b, embed)


def _training(name: str, model: Any, b: Batch) -> Contest:
    def step(module: Any, batches: list[torch.Tensor]) -> torch.Tensor:
        """No mask is passed: causal attention never sees padding on the right, and is faster without one."""
        model.zero_grad()
        for ids in batches:
            module(ids.clamp(min=0), labels=ids, use_cache=False, num_items_in_batch=b.total - b.rows).loss.backward()
        return next(weight.grad for name, weight in model.named_parameters() if "attn" in name)

    return _contest(f"{name} trains", model.train(), b, step)


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU, where a round would take hours, or without transformers."""
    if device != "cuda" or importlib.util.find_spec("transformers") is None:
        return
    import transformers

    def build(cls: Any, **settings: Any) -> Any:
        with torch.device(device):
            return cls(cls.config_class(**settings, attn_implementation="sdpa")).bfloat16().eval()

    for rows in (2048, 256, 32):
        yield _embedding(build(transformers.BertModel, **_MINILM), Batch(_sentences(rows), device, shrink))
    documents = Batch(_documents(32), device, shrink)
    yield _training("GPT-2", build(transformers.GPT2LMHeadModel, **_NO_DROPOUT), documents)
    yield _training("Llama", build(transformers.LlamaForCausalLM, **_LLAMA, num_key_value_heads=4), documents)
