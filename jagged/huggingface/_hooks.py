"""Show the rows to a hook inside the base model, which would otherwise take the whole batch for one sequence."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jagged._base import torch_private
from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._architectures import refusal
from jagged.huggingface._stand_ins import stand_in

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_tables_of = operator.attrgetter(*_TABLES)
# Their hooks shard or rebuild weights, record outputs and ask for gradients, none of which depends on rows.
_INDIFFERENT = ("torch.", "transformers.modeling_utils", "transformers.utils.output_capturing")


def with_rows_for_hooks(module: nn.Module, runner: nn.Module, rows: JaggedTensor) -> nn.Module:
    """`runner`, which is `module` or its stand-in, or a stand-in for that if some hook needs the rows."""
    if not any(_tables_of(module)):  # as most have none, and each call asks of all
        return runner
    if not any(_needs_rows(hook) for hooks in _tables_of(module) for hook in hooks.values()):
        return runner
    tables = {
        table: OrderedDict((key, _Hook(hook, table, module, rows)) for key, hook in getattr(module, table).items())
        for table in _TABLES
    }
    return stand_in(runner, forward=runner.forward, _compiled_call_impl=None, **tables)


def require_no_global_hooks() -> None:
    """Torch calls these itself, around every module, so no stand-in can show them the rows."""
    if hook := next(filter(_needs_rows, torch_private.global_module_hooks()), None):
        raise refusal(
            f"the global hook {getattr(hook, '__name__', hook)}",
            "it would take all rows for one sequence. Register it on each of `model.modules()` that it is meant for",
        )


def _needs_rows(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return not str(getattr(hook, "__module__", "")).startswith(_INDIFFERENT)


class _Hook:
    """Calls a hook with the module that it was put on, as it may keep things there or use it as a key."""

    def __init__(self, hook: Callable[..., Any], table: str, module: nn.Module, rows: JaggedTensor) -> None:
        self.hook, self.table, self.module, self.rows = hook, table, module, rows

    @torch.compiler.disable(reason="a hook inside an unpadded model is given other rows in each call")
    def __call__(self, _: nn.Module, *arguments: Any) -> Any:
        if not _needs_rows(self.hook):
            return self.hook(self.module, *arguments)
        arguments = torch_private.tree_map_only(torch.Tensor, self._unpacked, arguments)
        result = self.hook(self.module, *arguments)
        # Go on from the tensors that the hook saw, in case it asked for their gradients.
        if result is None and self.table == "_forward_hooks":
            result = arguments[-1]
        elif result is None and self.table == "_forward_pre_hooks":
            result = arguments if len(arguments) == 2 else arguments[0]  # with keywords, or without
        return torch_private.tree_map_only(JaggedTensor, self._packed, result)

    def _unpacked(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() > 3:  # its sizes need not tell the axis of tokens from that of heads
            raise refusal(
                type(self.module).__name__,
                f"its hook would meet a tensor of {x.dim()} axes in which all rows lie end to end. Remove the hook, "
                "or call the model itself on a padded batch",
            )
        return self.rows.with_values(x.squeeze(0)) if x.shape[:2] == (1, self.rows._values.size(0)) else x

    def _packed(self, x: JaggedTensor) -> torch.Tensor:
        name = f"a hook on {type(self.module).__name__}"
        if x._layout.axes != self.rows._layout.axes:
            raise ValueError(f"{name} must return [B, j, ...], but its batch and ragged axes are {x._layout.axes}")
        self.rows._layout.require_same_rows(x._layout, name)
        return x.values().unsqueeze(0)
