"""A fine-tuning step of a Llama with a large vocabulary, without and with Liger-Kernel, against packing by hand."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import jagged
from benchmarks.attention import packed_attention
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.huggingface import assert_near
from benchmarks.timing import stream_time
from benchmarks.workloads import Batch, Workload

_DOCUMENTS = Workload(32, lambda r, _: int(r.lognormvariate(5.8, 0.8)), 2048, 1, torch.bfloat16, 2)
_LLAMA = {
    **{"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "attn_implementation": "sdpa"},
}


def _flash_attention(module: Any, q: Any, k: Any, v: Any, mask: None, **options: Any) -> tuple[torch.Tensor, None]:
    """FlashAttention-2 as torch ships it, on `[1, H, total, D]`."""
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return packed_attention(q, k, v, options["cu_seq_lens_q"], options["max_length_q"]).unsqueeze(0), None


def _contest(name: str, model: Any, b: Batch, bar: float | None) -> Contest:
    values = torch.randint(model.config.vocab_size, (b.total,), device=b.device)
    watched = model.model.layers[0].self_attn.v_proj.weight
    by_hand = {
        "input_ids": values[None],
        "position_ids": b.column[None],
        "labels": values.masked_fill(b.column == 0, -100)[None],
        "cu_seq_lens_q": b.offsets.int(),
        "max_length_q": max(b.host_lengths),
    }

    def step(module: Any, **batch: Any) -> Any:
        """The other gradients are kept and added to, so that the peak is what a step takes beyond them."""
        watched.grad = None
        module(**batch, use_cache=False).loss.backward()
        return watched.grad

    def on_rows(module: Any) -> Any:  # with new offsets each time, as in a real loop
        ids = jagged.from_lengths(values, b.host_lengths)
        return step(module, input_ids=ids, labels=ids)

    def packed() -> Any:
        model.config._attn_implementation = "by_hand"
        try:
            return step(model, **by_hand)
        finally:
            model.config._attn_implementation = "sdpa"

    return Contest(
        f"{name}, {b.total:,} tokens",
        {
            "ours": lambda: Peer(functools.partial(on_rows, jagged.huggingface.unpadded(model))),
            "by hand": lambda: Peer(packed),
            "direct": lambda: Peer(functools.partial(on_rows, model)),
        },
        packed(),
        "by hand",
        bar,
        timer=functools.partial(stream_time, steps=3),
        check=assert_near,
    )


def contests(device: str, shrink: int) -> Iterator[Contest]:
    """None on a CPU or without transformers, and only the first without liger-kernel. The first takes 30 GiB."""
    if device != "cuda" or importlib.util.find_spec("transformers") is None:
        return
    import transformers

    transformers.AttentionInterface.register("by_hand", _flash_attention)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA)).bfloat16().train()
    documents = Batch(_DOCUMENTS, device, shrink)
    yield _contest("Llama", model, documents, None)
    if importlib.util.find_spec("liger_kernel") is not None:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        with mock.patch.dict(vars(transformers.models.llama.modeling_llama)):  # Liger patches that module too
            apply_liger_kernel_to_llama(model=model)
            yield _contest("Llama with Liger", model, documents, 1.0)
