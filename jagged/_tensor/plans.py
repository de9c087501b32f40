"""`__torch_function__`: decide once for each function and form of operands how to run a call, and keep that plan.

The form of an operand is its type, its rank if it is a tensor, and its axes if it is jagged. Sizes are no part of it,
so a model has as few plans as it has calls.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jagged._base import torch_private
from jagged._base.integers import with_plain_integers
from jagged._base.torch_private import no_torch_function
from jagged._tensor import dispatch, rule_table, sizes, watch
from jagged._tensor.rule_table import Rule
from jagged._tensor.tables import PerRow, Table

_FOR_EACH_ROW = frozenset({sizes.RaggedSize, PerRow})
_SCALARS = frozenset({int, float, bool, str, type(None), *sizes.KINDS})  # quicker to find than to rule out the rest
_plans: dict[tuple[Any, ...], Rule] = {}


def torch_function(
    cls: Any, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    for kind in types:
        if kind is not cls and kind is not Tensor and kind is not Table and not _is_attention_mask(func, kind):
            return NotImplemented
    if types and watch.leases:  # the mode passes none
        watch.enter_once()
    with no_torch_function():
        form = [func, *kwargs] if kwargs else [func]
        for operand in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(operand)) is cls:
                form += operand._layout.form, operand._values.dim()
            elif kind is Tensor or kind is Parameter:
                form.append(operand.dim())
            elif kind in _SCALARS:
                form.append(kind)
            elif isinstance(operand, (tuple, list)):  # a graph passes a subclass of list
                form.append(kinds := frozenset(map(type, operand)))
                for item in operand if cls in kinds else ():
                    if type(item) is cls and item._layout.form is not item._layout.axes:
                        form[-1] = kinds = kinds | {item._layout.form}
            elif kind is Table:
                form.append((operand.dim(), operand._ragged_dims))
            elif isinstance(operand, Tensor):
                form.append((kind, operand.dim()))
            else:
                form.append(kind)
        if (plan := _plans.get(key := tuple(form))) is None:
            plan = _plans[key] = _with_outer_level(cls, _plan(func, args, kwargs or {}), args, kwargs or {})
        return plan(func, *args, **kwargs) if kwargs else plan(func, *args)


def forget(name: str) -> None:
    """The operator of this name has a new rule."""
    for rules in (rule_table.function_rules, rule_table.dispatch_rules):
        for func in [func for func in rules if rule_table.name_of(func) == name]:
            del rules[func]
            _plans.clear()


def _with_outer_level(cls: Any, plan: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    tensors: list[Any] = dispatch.tensors_in((*args, *kwargs.values()))
    has_one = any(type(x) is cls and x._layout.outer for x in tensors)
    return functools.partial(rule_table.stand_in(rule_table.ON_INNER_ROWS), plan) if has_one else plan


def _is_attention_mask(func: Any, kind: type) -> bool:
    return func is torch.nn.functional.scaled_dot_product_attention and torch_private.is_causal_bias(kind)


def _plan(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """What runs this call, and every other of its form."""
    operands, name = (*args, *kwargs.values()), rule_table.name_of(func)
    kinds = [type(item) for each in operands for item in (each if isinstance(each, (tuple, list)) else [each])]
    is_on_sequences = dispatch.are_sequences(args, kwargs)
    if func is torch.numel:
        return _resolved
    if Table in kinds:
        specialize = rule_table.function_rules[rule_table.SIZED].specialize
        return specialize(_resolved, func, args, kwargs) if is_on_sequences else _resolved  # type: ignore[no-any-return]
    if PerRow in kinds:  # as a mask, which torch does not list among the types
        return _resolved
    if not sizes.KINDS.isdisjoint(kinds) and not (name in ("view", "reshape") and is_on_sequences):  # which go by marks
        return _resolved
    plan = _plan_without_sizes(func, args, kwargs)
    if sizes.RaggedSize in kinds:
        return _resolved if kwargs else plan
    return functools.partial(_unless_sliced_by_size, plan) if not {slice, list, tuple}.isdisjoint(kinds) else plan


def _resolved(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return sizes.resolve(func, args, kwargs)


def _unless_sliced_by_size(plan: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A form does not look into the slices and lists of an index."""
    if _FOR_EACH_ROW.isdisjoint(map(type, sizes.leaves_of(args[1:2]))):
        return plan(func, *args, **kwargs)
    return sizes.resolve(func, args, kwargs)


def _plan_without_sizes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    entry = rule_table.function_rules[func]
    if entry is None:
        return dispatch.pass_through
    on_sequences = dispatch.are_sequences(args, kwargs)
    rule = entry.on_sequences if on_sequences else entry.in_general
    if not args or "out" in kwargs or "axis" in kwargs:
        rule = functools.partial(dispatch.respelled, rule)
    elif on_sequences and entry.specialize is not None:
        rule = entry.specialize(rule, func, args, kwargs)
    return with_plain_integers(rule, func, rule_table.name_of(func), args, kwargs)
