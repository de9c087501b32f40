"""Which modules and hooks inside a base model may be given all rows end to end."""

import functools
import operator
from typing import Any

from torch import nn

from jagged._api import tokenwise
from jagged._base import torch_private

_TORCH = frozenset(
    getattr(nn, name).forward
    for name in "Dropout Embedding GELU Identity LayerNorm Linear ModuleList ReLU RMSNorm SiLU Tanh".split()
)
# Python modules all of whose layers act on each token alone.
_SHARED = frozenset(
    """
    transformers.activations transformers.pytorch_utils bitsandbytes.nn.modules liger_kernel.transformers.geglu
    liger_kernel.transformers.layer_norm liger_kernel.transformers.relu_squared liger_kernel.transformers.rms_norm
    liger_kernel.transformers.swiglu
    """.split()
)
# By the module and the class that define `forward`, as these libraries need not be installed.
_ADAPTERS = frozenset(
    f"peft.{path}.forward"
    for path in """
        tuners.lora.layer.Linear tuners.lora.layer.Embedding tuners.lora.bnb.Linear4bit tuners.lora.bnb.Linear8bitLt
        tuners.lora.dora.DoraLinearLayer tuners.lora.dora.DoraEmbeddingLayer tuners.ia3.layer.Linear
        utils.other.AuxiliaryTrainingWrapper
    """.split()
)

_hooks_of = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Their hooks shard or rebuild weights, record outputs and ask for gradients, none of which depends on rows.
_INDIFFERENT = ("torch.", "transformers.modeling_utils", "transformers.utils.output_capturing")


def is_known(module: nn.Module, family: str) -> bool:
    """Whether `module` came with the model, which the Python module `family` defines, or acts on each token alone."""
    own = module.__dict__.get("forward")
    forward = type(module).forward if own is None else getattr(own, "__func__", None)
    if forward is None:
        return False
    if forward in _TORCH or forward.__module__ == family or forward.__module__ in _SHARED:
        return True
    if f"{forward.__module__}.{forward.__qualname__}" in _ADAPTERS:
        return all(type(kind).__name__.startswith("Dora") for kind in getattr(module, "lora_variant", {}).values())
    return False


def is_declared(module: nn.Module) -> bool:
    """By `jagged.tokenwise`, which vouches for all that is inside it."""
    return tokenwise.is_declared(module.__dict__.get("forward") or type(module).forward)


def has_hooks(module: nn.Module) -> bool:
    """Whether it has any that may go by rows."""
    return any(_hooks_of(module)) and any(_needs_rows(hook) for hooks in _hooks_of(module) for hook in hooks.values())


def has_global_hooks() -> bool:
    return any(_needs_rows(hook) for hooks in torch_private.GLOBAL_MODULE_HOOKS for hook in hooks.values())


def _needs_rows(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    is_for_gradients = getattr(hook, "__name__", None) == "make_inputs_require_grad"  # PEFT's and TRL's
    return not (is_for_gradients or str(getattr(hook, "__module__", "")).startswith(_INDIFFERENT))
