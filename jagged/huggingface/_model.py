"""The module that `unpadded` returns."""

import inspect
from typing import Any

import torch
from torch import nn

from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._architectures import Task, architecture_of
from jagged.huggingface._arguments import prepare, served_keywords
from jagged.huggingface._hooks import require_no_global_hooks
from jagged.huggingface._packed import PackedBase
from jagged.huggingface._stand_ins import module_stand_in, stand_in

# transformers' Trainer weighs the loss by these. Without the first it would count each row's first label too.
_WEIGHTING = ("loss_type", "accepts_loss_kwargs")


def unpadded(model: nn.Module) -> nn.Module:
    """A module that runs a transformers `model` on jagged `input_ids [B, j]`, as if on each row alone.

    Examples that are packed into a row, and marked by restarting `position_ids`, are kept apart too.

    It takes the model's keywords and returns the model's output class, with jagged hidden states and logits. The model
    is its attribute `model`, and is neither copied nor changed. One that cannot be served raises NotImplementedError.

    >>> from transformers import BertConfig, BertModel
    >>> model = BertModel(BertConfig(vocab_size=50, hidden_size=24, intermediate_size=48, num_hidden_layers=1))
    >>> output = unpadded(model)(jagged.from_rows([[4, 8, 15], [16]]))
    >>> output.last_hidden_state.lengths().tolist(), output.pooler_output.shape
    ([3, 1], torch.Size([2, 24]))
    """
    return model if isinstance(model, Unpadded) else Unpadded(model)


class Unpadded(nn.Module):
    """Holds nothing that could go stale, so it follows whatever is done to the model later."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        task = architecture_of(model).task
        self._keywords = served_keywords(list(inspect.signature(type(model).forward).parameters), task)
        self.model, self.training = model, model.training

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name) if name in _WEIGHTING else super().__getattr__(name)

    def forward(
        self,
        input_ids: JaggedTensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        inputs_embeds: JaggedTensor | None = None,
        labels: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' Trainer drops the columns of a dataset that are not named here."""
        kwargs.update(input_ids=input_ids, attention_mask=attention_mask, inputs_embeds=inputs_embeds, labels=labels)
        kwargs.update(position_ids=position_ids, token_type_ids=token_type_ids)
        module, arguments = self._set_up(kwargs)
        output = module(**arguments, return_dict=True)
        config = self.model.config
        if module.config.problem_type != config.problem_type:  # a classifier notes it on seeing its first labels
            config.problem_type = module.config.problem_type
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    @torch.compiler.disable(reason="the compiler cannot follow modules that are made inside its graph")
    def _set_up(self, given: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
        """The model's stand-in for one call, and its arguments."""
        model, architecture = self.model, architecture_of(self.model)
        config, task = model.config, architecture.task
        require_no_global_hooks()
        rows, examples, arguments = prepare(given, self._keywords, architecture, model)
        base = PackedBase(model.base_model, rows, examples, arguments)
        if task is Task.NOTHING:
            return base, arguments
        # The head's own code runs on JaggedTensors, where pooling and losses keep to each row.
        if task is Task.EACH_ROW and config.pad_token_id is None:
            config = stand_in(config, pad_token_id=-1)  # a decoder refuses to look for last tokens without one
        head = module_stand_in(model, {model.base_model_prefix: base}, config)
        if task is Task.NEXT_TOKEN and "labels" in arguments:
            head.loss_function = model.loss_function  # looking it up may log a warning, which would break a graph
        return head, arguments
