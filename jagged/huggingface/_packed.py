"""The packed route: run a base model on plain values `[1, total, ...]`, with jagged tensors going in and coming out.

JaggedTensors would pass through the model as they are, but cost the host several times what plain tensors do. So here
they serve only in the head, where pooling and losses keep to each row.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from jagged._api.constructors import from_lengths
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import caches
from jagged.huggingface._architectures import Task, architecture_of
from jagged.huggingface._arguments import prepare
from jagged.huggingface._attention import configured_for
from jagged.huggingface._layers import has_global_hooks, has_hooks, is_declared, is_known
from jagged.huggingface._stand_ins import module_stand_in, stand_in

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_RECORDINGS = ("output_hidden_states", "output_router_logits")


class _Unknown(Exception):
    """A module or a hook inside the base model would take all rows for one sequence."""


def packed_call(model: Any, forward: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, Any] | None:
    """What gives `forward(model, **given)` by the packed route, and any last step; or None, if it may be unsafe."""
    architecture = architecture_of(model, forward)
    if architecture is None or has_global_hooks():
        return None
    config, task = model.config, architecture.task
    if task is not Task.NOTHING and has_hooks(model.base_model):  # those of the model itself get JaggedTensors
        return None
    if (arguments := prepare(given, architecture, model)) is None:
        return None
    try:
        base = PackedBase(model.base_model, arguments, is_called=task is Task.NOTHING)
    except _Unknown:
        return None
    expects_cache = given.get("use_cache") is None and getattr(config, "use_cache", False)
    finish = _without_cache if expects_cache else None
    if task is Task.NOTHING:
        return functools.partial(base.forward, **{"return_dict": config.return_dict, **arguments}), finish
    if task is Task.EACH_ROW and config.pad_token_id is None:
        config = stand_in(config, pad_token_id=-1)  # a decoder refuses to look for last tokens without one
    head = module_stand_in(model, {model.base_model_prefix: base}, config)
    if task is Task.NEXT_TOKEN and "labels" in arguments:
        head.loss_function = model.loss_function  # looking it up may log a warning, which would break a graph
    return functools.partial(_run_head, forward, head, model.config, arguments), finish


class _NoCache:
    """To the model None would mean an empty cache, so a caller that decodes would lose the prompt without an error."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError("unpadded makes no cache unless asked; pass use_cache=True in the call that gave this one")


@torch.compiler.disable(reason="it sets an attribute that is no key of the output")
def _without_cache(output: Any) -> Any:
    for name in caches.NAMES:
        if name in getattr(output, "__dataclass_fields__", ()):
            object.__setattr__(output, name, _NoCache())
    return output


def _run_head(forward: Callable[..., Any], head: Any, config: Any, arguments: dict[str, Any]) -> Any:
    output = forward(head, **arguments)
    if head.config.problem_type != config.problem_type:  # a classifier notes it on seeing its first labels
        config.problem_type = head.config.problem_type
    return output


class PackedBase(nn.Module):
    """Takes the place of a base model for one call. If that `is_called` already, its hooks do not run again."""

    def __init__(self, base: Any, arguments: dict[str, Any], is_called: bool) -> None:
        super().__init__()
        if any(arguments.get(name, getattr(base.config, name, False)) for name in _RECORDINGS):
            maybe_install_capturing_hooks(base)  # or each stand-in would add them again
        # Models cannot reshape nothing, and DDP waits for every gradient. So a batch without tokens runs on a dummy.
        rows = arguments["position_ids"]
        packed_rows = rows if rows._values.size(0) else from_lengths(rows._values.new_zeros(1), [1])
        children = _adapted_children(base, packed_rows, type(base).forward.__module__)
        if (pooler := getattr(base, "pooler", None)) is not None:
            if type(pooler).forward.__module__ != type(base).forward.__module__:  # it may look at every token
                raise _Unknown
            children["pooler"] = _Pooler(pooler, rows)
        self.config, self.is_called = base.config, is_called
        self.base = module_stand_in(base, children, configured_for(base.config, packed_rows))

    def forward(self, input_ids: JaggedTensor | None = None, return_dict: bool = True, **arguments: Any) -> Any:
        """Of what a head passes on, the rest is None, a mask of ones, or meant for its loss."""
        arguments["input_ids"], rows = input_ids, arguments["position_ids"]
        inputs = {name: _packed(arguments[name]) for name in _TOKEN_INPUTS if arguments.get(name) is not None}
        recordings = {name: arguments[name] for name in _RECORDINGS if arguments.get(name) is not None}
        # Given no mask, transformers would read the positions from the device to look for rows itself.
        no_padding = torch.ones_like(inputs["position_ids"], dtype=torch.bool)
        run = self.base.forward if self.is_called else self.base
        output = run(**inputs, **recordings, attention_mask=no_padding, use_cache=False, return_dict=True)

        output.last_hidden_state = _unpacked(output.last_hidden_state, rows)
        if output.hidden_states is not None:
            output.hidden_states = tuple(None if x is None else _unpacked(x, rows) for x in output.hidden_states)
        if getattr(output, "router_logits", None) is not None:
            output.router_logits = tuple(_without_dummy(x, rows) for x in output.router_logits)
        return output.to_tuple() if return_dict is False else output


def _packed(x: JaggedTensor) -> torch.Tensor:
    values = x.values()
    return (values if values.size(0) else torch.cat([values, values.new_zeros(1, *values.shape[1:])])).unsqueeze(0)


def _unpacked(packed: torch.Tensor, rows: JaggedTensor) -> JaggedTensor:
    return rows.with_values(_without_dummy(packed.squeeze(0), rows))


def _without_dummy(values: torch.Tensor, rows: JaggedTensor) -> torch.Tensor:
    return values if rows._values.size(0) else values[:0]


def _adapted_children(parent: nn.Module, rows: JaggedTensor, family: str) -> dict[str, nn.Module]:
    """Stand-ins for the children that are attention, or hold it. `family` is the Python module of the model."""
    adapted = {}
    for name, module in parent._modules.items():
        if module is None or name == "parametrizations":  # those see only weights
            continue
        if has_hooks(module):
            raise _Unknown
        if not is_known(module, family):
            if is_declared(module):
                continue
            raise _Unknown
        children = _adapted_children(module, rows, family) if module._modules else {}
        is_attention = "is_causal" in module.__dict__
        if children or is_attention:
            if "forward" in module.__dict__:
                raise _Unknown
            config = configured_for(module.config, rows) if is_attention else None
            adapted[name] = module_stand_in(module, children, config)
    return adapted


class _Pooler(nn.Module):
    """A pooler looks at the first tokens only. Picked this way they need no check, and an empty row can give zeros."""

    def __init__(self, module: nn.Module, rows: JaggedTensor) -> None:
        super().__init__()
        self.module, self.rows = module, rows

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        hidden = _unpacked(packed, self.rows)
        return self.module(hidden.to_dense(length=1)) * (hidden.lengths() > 0).unsqueeze(1)
