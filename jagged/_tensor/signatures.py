"""A call's arguments by name, for operators whose spellings take them in different orders."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._tensor.rule_table import name_of


@functools.cache
def _defaults_of(func: Any) -> dict[str, Any]:
    if inspect.isfunction(func) and not inspect.getfullargspec(func).varargs:  # `F.max_pool1d` takes `*args`
        return {name: parameter.default for name, parameter in inspect.signature(func).parameters.items()}
    op = func if isinstance(func, torch_private.OpOverload) else getattr(torch.ops.aten, name_of(func)).default
    defaults = {
        "input" if name == "self" else name: value for name, value in torch_private.parameter_defaults(op).items()
    }
    # Whatever their schemas say, the likes of `torch.triplet_margin_loss` do not reduce unless they are told to.
    return defaults | {"reduction": 0} if inspect.isbuiltin(func) and "reduction" in defaults else defaults


class Call:
    """One call of a function of `torch.nn.functional`, or of an ATen operator, whose `self` is named `input`."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.name = func, name_of(func)
        self._defaults, self._positional = _defaults_of(func), len(args)
        if len(args) > len(self._defaults):
            raise TypeError(f"{self.name} takes {len(self._defaults)} arguments, but {len(args)} were given")
        self._given = dict(zip(self._defaults, args, strict=False)) | kwargs

    def __getitem__(self, name: str) -> Any:
        """The argument, else its default; None if this spelling has no such parameter."""
        return self._given[name] if name in self._given else self._defaults.get(name)

    def run(self, **changes: Any) -> Any:
        """Repeat the call with some arguments replaced."""
        items = list((self._given | changes).items())
        return self.func(*(value for _, value in items[: self._positional]), **dict(items[self._positional :]))
