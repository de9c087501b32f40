"""Which models take the packed route, and what has to be known about each.

The base model runs on all rows end to end, which is right only if nothing in it but attention relates one token to
another, or goes by the length. No trial run can show that, as a window or a change of RoPE sets in only at some length.
So the base models are listed, and the tests compare each one with its rows alone.
"""

import enum
from typing import Any, NamedTuple

from torch import nn

from jagged._transformers import rope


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
        Positions.ROTARY: "Cohere Gemma Gemma2 Gemma3Text GPTNeoX GptOss Granite Llama Mistral Mixtral ModernBert "
        "Olmo2 Phi Phi3 Qwen2 Qwen3 Qwen3Moe SmolLM3 StableLm Starcoder2",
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


class Architecture(NamedTuple):
    name: str
    positions: Positions
    task: Task


def task_of(model: nn.Module) -> Task | None:
    """What the head predicts, by the name of transformers' class."""
    name = getattr(_stock_class(model), "__name__", "")
    return next((task for end, task in HEADS.items() if name.endswith(end)), None)


def is_listed(base: nn.Module) -> bool:
    return getattr(_stock_class(base), "__name__", None) in BASE_MODELS


def architecture_of(model: Any, forward: Any) -> Architecture | None:
    """None unless `model`, when it runs this `forward`, is a listed base model or a stock head on one."""
    stock, base = _stock_class(model), getattr(model, "base_model", None)
    if stock is None or base is None or not (is_listed(base) and _is_stock_forward(forward, stock)):
        return None
    base_class: Any = _stock_class(base)
    if base is not model and ("forward" in vars(base) or not _is_stock_forward(type(base).forward, base_class)):
        return None
    task, positions = Task.NOTHING if base is model else task_of(model), BASE_MODELS[base_class.__name__]
    if task is None or (positions is Positions.ROTARY and not rope.is_known(base.config)):
        return None
    return Architecture(stock.__name__, positions, task)


def _stock_class(module: object) -> type[nn.Module] | None:
    """Looks through subclasses, such as the one that FSDP puts in a module's place."""
    return next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), None)


def _is_stock_forward(forward: Any, stock: type[nn.Module]) -> bool:
    """False for a subclass's own, and for one that was patched into the stock class."""
    return forward is stock.forward and forward.__module__.startswith("transformers.")
