"""Every change that the package makes to transformers. Each leaves calls on dense tensors as they were.

They are made as transformers loads each module, or at once if it has, so importing the package does not load it.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.nn.functional as F

from jagged._base import dynamo_private
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import attention, caches, generation, masks, trainer


def _warn_of_padding(original: Callable[..., Any], model: Any, input_ids: Any, attention_mask: Any) -> None:
    """It reads both ends of every row, and a row may be empty in one chunk of a prefill."""
    if not isinstance(input_ids, JaggedTensor):
        original(model, input_ids, attention_mask)


def _project(original: Callable[..., Any], layer: Any, x: Any) -> Any:
    """GPT-2's linear layer flattens the rows and views them again, which takes the host longer than the product."""
    return F.linear(x, layer.weight.T, layer.bias) if isinstance(x, JaggedTensor) else original(layer, x)


# For each function, method, or entry of a registry, a function that takes it as its first argument.
_PATCHES: dict[str, dict[str, Callable[..., Any]]] = {
    "accelerate.accelerator": {"Accelerator.pad_across_processes": trainer.pad_across_processes},
    "transformers.trainer_seq2seq": {"Seq2SeqTrainer._pad_tensors_to_max_len": trainer.pad_to_max_len},
    "transformers.pytorch_utils": {"Conv1D.forward": _project},
    "transformers.generation.utils": {
        "GenerationMixin.generate": generation.generate,
        "GenerationMixin.compute_transition_scores": generation.transition_scores,
    },
    "transformers.cache_utils": {
        "Cache.reorder_cache": caches.reorder,
        "DynamicSlidingWindowLayer.update": caches.update_window,
    },
    "transformers.modeling_utils": {
        "PreTrainedModel.__call__": masks.call,
        "PreTrainedModel.warn_if_padding_and_no_attention_mask": _warn_of_padding,
        "ALL_ATTENTION_FUNCTIONS.sdpa": attention.attend,
    },
    "transformers.masking_utils": {
        "ALL_MASK_ATTENTION_FUNCTIONS.sdpa": masks.sdpa,
        "ALL_MASK_ATTENTION_FUNCTIONS.eager": masks.eager,
        "create_recurrent_attention_mask": masks.recurrent,
    },
}


@functools.cache
def apply() -> None:
    sys.meta_path.insert(0, _AfterImport())
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])


def _patch(module: ModuleType) -> None:
    """A version that lacks a name is left alone there, since dense code must go on working."""
    for path, patch in _PATCHES.get(getattr(module, "__name__", ""), {}).items():
        owner, name = getattr(module, path.partition(".")[0], None), path.partition(".")[2]
        if owner is not None and not name:
            _replace_function(path, owner, _around(owner, patch))
        elif isinstance(owner, Mapping) and name in owner and hasattr(owner, "register"):
            owner.register(name, _around(owner[name], patch))
        elif hasattr(owner, name):
            setattr(owner, name, _around(getattr(owner, name), patch))


def _replace_function(name: str, original: Any, patched: Any) -> None:
    """Also in the models that have imported it already."""
    for path, module in [*sys.modules.items()]:
        if path.startswith("transformers") and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, patched)


def _around(original: Callable[..., Any], patch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    dynamo_private.run_eagerly(method, recursive=False)  # all patches share its code, and would share its graphs
    return method


class _AfterImport:
    """A finder that leaves the finding to the others, and patches the module once it has run."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _patch(module)
