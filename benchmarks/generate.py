"""`model.generate` with random weights in bfloat16 and eager mode: ragged prompts against left padding."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

import jagged
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.timing import Time, host_time
from benchmarks.workloads import Batch, Workload

_NEW_TOKENS = 32
_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "num_attention_heads": 16}
_SIZES |= {"num_key_value_heads": 4, "max_position_embeddings": 8192, "pad_token_id": 0}


def _prompts(rows: int, log_median: float) -> Workload:
    return Workload(rows, lambda r, _: int(r.lognormvariate(log_median, 0.8)), 4096, 1, torch.bfloat16, 2)


def _once(run: Callable[[], object], device: str) -> Time:
    """`generate` waits for the device at every token."""
    return Time(*[host_time(run, 1)] * 3)


def _check(found: torch.Tensor, expected: torch.Tensor) -> None:
    """The first logits. Later ones follow other tokens wherever rounding has broken a tie."""
    assert (found - expected).norm() < 0.05 * expected.norm()


def _contest(name: str, model: Any, b: Batch, **options: Any) -> Contest:
    values = torch.randint(1, model.config.vocab_size, (b.total,), device=b.device)
    padded = jagged.from_lengths(values, b.host_lengths).to_dense(0, padding_side="left")
    options |= {"max_new_tokens": _NEW_TOKENS, "eos_token_id": None}

    def peer(inputs: Callable[[], dict[str, torch.Tensor]]) -> Peer:
        first = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        return Peer(
            lambda: model.generate(**inputs(), **options),
            lambda _: model.generate(**inputs(), **options | first).logits[0],
        )

    ours = peer(lambda: {"input_ids": jagged.from_lengths(values, b.host_lengths)})
    rival = peer(lambda: {"input_ids": padded, "attention_mask": (padded > 0).long()})
    padding = 1 - b.total / padded.numel()
    return Contest(
        f"{name}, {b.rows} x {_NEW_TOKENS} tokens after {b.total // b.rows}, {padding:.0%} padding ",
        {"ours": lambda: ours, "padded": lambda: rival},
        rival.read(None),
        "padded",
        1.0,
        timer=_once,
        check=_check,
    )


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU, where a round would take hours, or without transformers."""
    if device != "cuda" or importlib.util.find_spec("transformers") is None:
        return
    import transformers

    def build(cls: Any, **settings: Any) -> Any:
        with torch.device(device):
            return cls(cls.config_class(**_SIZES, **settings, attn_implementation="sdpa")).bfloat16().eval()

    def batch(rows: int, log_median: float) -> Batch:
        return Batch(_prompts(rows, log_median), device, shrink)

    llama = build(transformers.LlamaForCausalLM)
    yield _contest("Llama", llama, batch(8, 4.2))
    yield _contest("Llama", llama, batch(64, 6.2))
    yield _contest("Llama, 4 beams", llama, batch(16, 5.2), num_beams=4)
    yield _contest("Llama, chunks", llama, batch(32, 6.2), prefill_chunk_size=512)
    yield _contest("Mistral, window", build(transformers.MistralForCausalLM, sliding_window=512), batch(32, 6.2))
