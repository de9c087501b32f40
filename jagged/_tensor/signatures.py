"""Bind a call's arguments by the function's own signature or ATen schema, since spellings order them differently."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._base.checks import positive_dim
from jagged._tensor.rule_table import name_of

_DIM_NAMES = ("dim", "dims", "dimension")


@functools.cache
def _overloads(func: Any) -> list[dict[str, Any]]:
    """For each way to call `func`, the main one first: its parameters in order, each with its default."""
    if inspect.isfunction(func) and not inspect.getfullargspec(func).varargs:  # `F.max_pool1d` takes `*args`
        parameters = inspect.signature(func).parameters.items()
        return [{name: None if given.default is given.empty else given.default for name, given in parameters}]
    ops = [func] if isinstance(func, torch_private.OpOverload) else torch_private.overloads_of(name_of(func))
    found = [{"input" if k == "self" else k: v for k, v in torch_private.parameter_defaults(op).items()} for op in ops]
    # Whatever their schemas say, the likes of `torch.triplet_margin_loss` do not reduce unless they are told to.
    return [each | {"reduction": 0} if inspect.isbuiltin(func) and "reduction" in each else each for each in found]


class Call:
    """One call by name. ATen's `self` is named `input`."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.name = func, name_of(func)
        self._defaults, self._positional = _overloads(func)[0], len(args)
        if len(args) > len(self._defaults):
            raise TypeError(f"{self.name} takes {len(self._defaults)} arguments, but {len(args)} were given")
        self._given = dict(zip(self._defaults, args, strict=False)) | kwargs

    @property
    def parameters(self) -> list[str]:
        return list(self._defaults)

    def __getitem__(self, name: str) -> Any:
        """The argument, else its default; None if this spelling has no such parameter."""
        return self._given[name] if name in self._given else self._defaults.get(name)

    def run(self, **changes: Any) -> Any:
        """Repeat the call with some arguments replaced."""
        items = list((self._given | changes).items())
        return self.func(*(value for _, value in items[: self._positional]), **dict(items[self._positional :]))


class DimParameter(NamedTuple):
    """Where a function takes the axes that it acts along."""

    position: int
    keyword: str
    default: Any

    def given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[self.position] if len(args) > self.position else kwargs.get(self.keyword, self.default)

    def read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], rank: int) -> list[int] | None:
        """The logical axes of a call, or None if it names none."""
        dims = self.given(args, kwargs)
        if type(dims) is int and -rank <= dims < rank:
            return [dims % rank]
        if dims is None or isinstance(dims, bool):  # `x.var(True)` gives `unbiased`
            return None
        listed = dims if isinstance(dims, (list, tuple)) else [dims]
        return [positive_dim(int(dim), rank, name_of(func)) for dim in listed]

    def without(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's arguments other than its input and its axes."""
        if len(args) > self.position:
            return (*args[1 : self.position], *args[self.position + 1 :]), kwargs
        return args[1:], {key: value for key, value in kwargs.items() if key != self.keyword}

    def replaced(
        self, args: Sequence[Any], kwargs: dict[str, Any], dims: Sequence[int]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's arguments with other axes, as a list if the caller gave a list."""
        replacement = list(dims) if isinstance(self.given(args, kwargs), (list, tuple)) else dims[0]
        if len(args) > self.position:
            return (*args[: self.position], replacement, *args[self.position + 1 :]), kwargs
        return args, {**kwargs, self.keyword: replacement}

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], dims: Sequence[int]) -> Any:
        args, kwargs = self.replaced(args, kwargs, dims)
        return func(*args, **kwargs)


_NOWHERE = DimParameter(1 << 30, "dim", None)


@functools.cache
def dim_parameter(func: Any) -> DimParameter:
    """For an overload without one, such as `aten.sum.default`, a parameter that is never given."""
    found = [
        DimParameter(position, name, None if default == [] else default)
        for parameters in _overloads(func)
        for position, (name, default) in enumerate(parameters.items())
        if name in _DIM_NAMES
    ]
    first = min(found, key=lambda each: each.position, default=_NOWHERE)
    return first._replace(default=next((each.default for each in found if each.default is not None), None))


@functools.cache
def takes_dim(name: str) -> bool:
    """Whether the operator of this name, in any spelling, acts along axes that its caller names."""
    spellings: Sequence[Any] = torch_private.overloads_of(name)
    spellings = spellings or [getattr(torch.nn.functional, name, None)]
    return any(op is not None and dim_parameter(op).position != _NOWHERE.position for op in spellings)
