"""Run a base model on plain values `[1, total, ...]`, with jagged tensors going in and coming out.

JaggedTensors would pass through most models as they are, but cost the host several times what plain tensors do. So they
serve only where rows matter: in the head, and in any module or hook that transformers did not put there.
"""

from typing import Any

import torch
from torch import nn
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from jagged._api.constructors import from_lengths
from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._architectures import refusal
from jagged.huggingface._attention import configured_for
from jagged.huggingface._hooks import with_rows_for_hooks
from jagged.huggingface._stand_ins import module_stand_in

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_RECORDINGS = ("output_hidden_states", "output_router_logits")

_TOKENWISE = frozenset(
    getattr(nn, name).forward
    for name in "Dropout Embedding GELU Identity LayerNorm Linear ModuleList ReLU RMSNorm SiLU Tanh".split()
)
_SHARED = ("transformers.activations", "transformers.pytorch_utils")


class PackedBase(nn.Module):
    """Takes the place of a base model for one call, which has these rows. Inside it, each example is a row."""

    def __init__(self, base: Any, rows: JaggedTensor, examples: JaggedTensor, arguments: dict[str, Any]) -> None:
        super().__init__()
        if any(arguments.get(name, getattr(base.config, name, False)) for name in _RECORDINGS):
            maybe_install_capturing_hooks(base)  # or each stand-in would add them again
        # Models cannot reshape nothing, and DDP waits for every gradient. So a batch without tokens runs on a dummy.
        packed_rows = examples if rows._values.size(0) else from_lengths(rows._values.new_zeros(1), [1])
        family = type(base).forward.__module__
        children = _adapted_children(base, packed_rows, family)
        if (pooler := getattr(base, "pooler", None)) is not None:
            children["pooler"] = _Pooler(pooler, rows, _is_stock(pooler, family) and "forward" not in pooler.__dict__)
        self.config = base.config
        runner = module_stand_in(base, children, configured_for(base.config, packed_rows))
        self.base = with_rows_for_hooks(base, runner, packed_rows)

    def forward(self, input_ids: JaggedTensor | None = None, **arguments: Any) -> Any:
        """Of what a head passes on, the rest is None, a mask of ones, or meant for its loss."""
        arguments["input_ids"], rows = input_ids, arguments["position_ids"]
        inputs = {name: _packed(arguments[name]) for name in _TOKEN_INPUTS if arguments.get(name) is not None}
        recordings = {name: arguments[name] for name in _RECORDINGS if arguments.get(name) is not None}
        # Given no mask, transformers would read the positions from the device to look for rows itself.
        no_padding = torch.ones_like(inputs["position_ids"], dtype=torch.bool)
        output = self.base(**inputs, **recordings, attention_mask=no_padding, use_cache=False, return_dict=True)

        output.last_hidden_state = _unpacked(output.last_hidden_state, rows)
        if output.hidden_states is not None:
            output.hidden_states = tuple(None if x is None else _unpacked(x, rows) for x in output.hidden_states)
        if getattr(output, "router_logits", None) is not None:
            output.router_logits = tuple(_without_dummy(x, rows) for x in output.router_logits)
        return output


def _packed(x: JaggedTensor) -> torch.Tensor:
    values = x.values()
    return (values if values.size(0) else torch.cat([values, values.new_zeros(1, *values.shape[1:])])).unsqueeze(0)


def _unpacked(packed: torch.Tensor, rows: JaggedTensor) -> JaggedTensor:
    return rows.with_values(_without_dummy(packed.squeeze(0), rows))


def _without_dummy(values: torch.Tensor, rows: JaggedTensor) -> torch.Tensor:
    return values if rows._values.size(0) else values[:0]


def _is_stock(module: nn.Module, family: str) -> bool:
    """Whether the class of `module` came with the model. `family` is the Python module that defines the model."""
    forward = type(module).forward
    return forward in _TOKENWISE or forward.__module__ == family or forward.__module__ in _SHARED


def _adapted_children(parent: nn.Module, rows: JaggedTensor, family: str) -> dict[str, nn.Module]:
    """Stand-ins for the children that need one: attention, foreign or hooked modules, and whatever holds those."""
    adapted = {}
    for name, module in parent._modules.items():
        if module is None or name == "parametrizations":  # those see only weights
            continue
        if (runner := _adapted(module, rows, family)) is not module:
            adapted[name] = runner
    return adapted


def _adapted(module: nn.Module, rows: JaggedTensor, family: str) -> nn.Module:
    is_stock, is_attention = _is_stock(module, family), "is_causal" in module.__dict__
    if not is_stock or ("forward" in module.__dict__ and not is_attention):
        return _Foreign(module, rows)
    children = _adapted_children(module, rows, family) if module._modules else {}
    config = configured_for(module.config, rows) if is_attention else None
    runner = module_stand_in(module, children, config) if children or is_attention else module
    return with_rows_for_hooks(module, runner, rows)


class _Foreign(nn.Module):
    """Nothing says that an added module, such as an adapter, treats each token alone. So it is given the rows."""

    def __init__(self, module: nn.Module, rows: JaggedTensor) -> None:
        super().__init__()
        self.module, self.rows = module, rows

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        x, rows, name = args[0] if len(args) == 1 and not kwargs else None, self.rows, type(self.module).__name__
        if isinstance(x, torch.Tensor) and x.dim() <= 3 and x.shape[:2] == (1, rows._values.size(0)):
            out = self.module(_unpacked(x, rows))
            if type(out) is JaggedTensor and out._layout.axes == rows._layout.axes:
                rows._layout.require_same_rows(out._layout, name)
                return _packed(out)
        raise refusal(
            name,
            "a module that was added to the model, or whose forward was replaced, must map one tensor [B, length] or "
            "[B, length, C] to another with the same rows. Take it out, or call the model itself on a padded batch",
        )


class _Pooler(nn.Module):
    def __init__(self, module: nn.Module, rows: JaggedTensor, is_stock: bool) -> None:
        super().__init__()
        self.module, self.rows, self.is_stock = module, rows, is_stock

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        hidden = _unpacked(packed, self.rows)
        if not self.is_stock:
            return self.module(hidden)
        # It looks at the first tokens only. Picked this way they need no check, and an empty row can give zeros.
        return self.module(hidden.to_dense(length=1)) * (hidden.lengths() > 0).unsqueeze(1)
