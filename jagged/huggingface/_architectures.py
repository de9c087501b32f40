"""Which models are served, and what has to be known about each.

The base model runs on all rows end to end, which is right only if nothing in it but attention relates one token to
another, or goes by the length. No trial run can show that, as a window or a change of RoPE sets in only at some length.
So the base models are listed, and the tests compare each one with its rows alone.
"""

import enum
from typing import Any, NamedTuple

from torch import nn


class Positions(enum.Enum):
    TABLE = enum.auto()  # learned, from 0
    TABLE_AFTER_PAD = enum.auto()  # learned, from the pad id + 1; pad tokens are not counted
    ROTARY = enum.auto()


class Task(enum.Enum):
    """What a head predicts."""

    NOTHING = enum.auto()
    NEXT_TOKEN = enum.auto()
    EACH_TOKEN = enum.auto()
    EACH_ROW = enum.auto()
    SPAN = enum.auto()


BASE_MODELS = {
    f"{family}Model": positions
    for positions, families in {
        Positions.TABLE: "Bert DistilBert Electra Ernie GPT2 GPTBigCode",
        Positions.TABLE_AFTER_PAD: "Camembert Roberta XLMRoberta",
        Positions.ROTARY: "Cohere Gemma Gemma2 Gemma3Text GPTNeoX Granite Llama Mistral Mixtral ModernBert Olmo2 Phi "
        "Phi3 Qwen2 Qwen3 Qwen3Moe SmolLM3 StableLm Starcoder2",
    }.items()
    for family in families.split()
}
HEADS = {  # by the end of the class's name
    "ForCausalLM": Task.NEXT_TOKEN,
    "LMHeadModel": Task.NEXT_TOKEN,
    "ForMaskedLM": Task.EACH_TOKEN,
    "ForPreTraining": Task.EACH_TOKEN,
    "ForTokenClassification": Task.EACH_TOKEN,
    "ForNextSentencePrediction": Task.EACH_ROW,
    "ForSequenceClassification": Task.EACH_ROW,
    "ForQuestionAnswering": Task.SPAN,
}
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_OWN_HEAD = "Pass its `base_model`, and apply the rest to the jagged hidden states"


class Architecture(NamedTuple):
    name: str
    positions: Positions
    task: Task


def refusal(name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"unpadded cannot serve {name}: {reason}")


def architecture_of(model: Any) -> Architecture:
    """Raises unless `model` is served."""
    stock = _stock_class(model)
    if stock is None or not hasattr(model, "base_model"):
        raise refusal(
            type(model).__name__,
            "it is not one of transformers' own models. Pass the one inside it, and apply the rest to the jagged "
            "outputs. PEFT's `get_base_model()` keeps adapters that are layers, such as LoRA and IA3, but loses "
            "prompt and prefix tuning",
        )
    name, base = stock.__name__, model.base_model
    base_class = _stock_class(base)
    if base_class is None or base_class.__name__ not in BASE_MODELS:
        raise refusal(
            name,
            f"{type(base).__name__} is not known to keep rows apart when they lie end to end. Call the model itself "
            f"on a padded batch. Served are {', '.join(sorted(BASE_MODELS))}, and their heads",
        )
    if not _runs_stock_forward(base, base_class):
        raise refusal(name, f"{type(base).__name__} has a forward of its own. Call the model itself on a padded batch")
    if not _runs_stock_forward(model, stock):
        raise refusal(name, f"{type(model).__name__} has a forward of its own. {_OWN_HEAD}")
    task = Task.NOTHING if base is model else next((HEADS[end] for end in HEADS if name.endswith(end)), None)
    if task is None:
        raise refusal(name, f"its head is not one of {', '.join(HEADS)}. {_OWN_HEAD}")
    architecture = Architecture(name, BASE_MODELS[base_class.__name__], task)
    if architecture.positions is Positions.ROTARY:
        longest_with_fixed_rope(name, base.config)
    return architecture


def _stock_class(module: object) -> type[nn.Module] | None:
    """Looks through subclasses, such as the one that FSDP puts in a module's place."""
    return next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), None)


def _runs_stock_forward(module: nn.Module, stock: type[nn.Module]) -> bool:
    """False for a subclass's own, and for one that was patched into the stock class."""
    return type(module).forward is stock.forward and stock.forward.__module__.startswith("transformers.")


def longest_with_fixed_rope(name: str, config: Any) -> int | None:
    """Beyond this length RoPE's frequencies depend on the longest sequence in the batch. None if they never do."""
    ropes = config.rope_parameters
    limits = []
    for rope in [ropes] if "rope_type" in ropes else ropes.values():  # one in all, or one for each kind of layer
        kind = rope["rope_type"]
        if kind == "dynamic":  # at that length itself, it keeps the frequencies of an earlier and longer call
            limits.append(config.max_position_embeddings - 1)
        elif kind == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif kind not in _FIXED_ROPES:
            raise refusal(name, f"RoPE of type {kind!r} may depend on the length. Call the model on a padded batch")
    return min(limits) if limits else None
