"""`implements`, the one way to enter a rule into the table."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged._rules.lowering import Declaration, Effect, Takes, lowered_call
from jagged._tensor import dispatch
from jagged._tensor.autograd import any_recorded
from jagged._tensor.rule_table import Builtin, Entry, Route, Rule, Specializer, table
from jagged._tensor.signatures import Call, dim_parameter
from jagged._tensor.tensor import JaggedTensor

FUNCTION, DISPATCH = Route.FUNCTION, Route.DISPATCH
ANY, RAGGED_AXES = Takes.ANY, Takes.RAGGED_AXES
SWEEPS, MOVES, VIEWS = Effect.SWEEPS, Effect.MOVES, Effect.VIEWS
SOUND = Builtin.SOUND_WITHIN_ROWS


def implements(
    *names: str,
    route: Route = Route.BOTH,
    derivative: Builtin = Builtin.WRONG,
    takes: Takes = Takes.SEQUENCES,
    acts_on: int | Callable[[Call], int] | None = None,
    broadcasts: bool = False,
    effect: Effect = Effect.COMPUTES,
    in_place: bool = False,
    on_features: Rule | None = None,
    specialize: Specializer | None = None,
) -> Callable[[Rule], Rule]:
    """Register a rule for the operators of these names, several of which may stand in one string.

    - `derivative` says how far torch's own holds, which matters in dispatch.
    - `takes`, `acts_on`, `broadcasts` and `effect` tell the router how to lower other structures: see `Declaration`.
    - `in_place` also registers those in-place forms that exist, which compute beside their target and copy back.
    - `on_features` serves calls that name only feature axes. Dispatch gets only those: a composite operator that
      indexes rows has counted with the padded size.
    - `specialize` is asked once for each form of operands, and may offer a shorter rule for it.
    """
    declaration = Declaration(takes, acts_on, broadcasts, effect)

    def enter(name: str, route: Route, rule: Rule) -> None:
        if (name, route) in table:
            raise RuntimeError(f"{name} already has a rule")
        general = rule if takes is ANY else functools.partial(lowered_call, declaration, rule)
        table[name, route] = Entry(rule, general, derivative, specialize)

    def register(rule: Rule) -> Rule:
        rules = {FUNCTION: rule, DISPATCH: rule}
        if on_features is not None:
            rules = {FUNCTION: functools.partial(_by_axis, rule, on_features), DISPATCH: on_features}
        for name in " ".join(names).split():
            for own in (own for own in rules if own in route):
                enter(name, own, rules[own])
                if in_place and hasattr(torch.Tensor, f"{name}_"):
                    edit = functools.partial(_in_place, name, table[name, own])
                    table[f"{name}_", own] = Entry(edit, edit, Builtin.WRONG)
        return rule

    return register


def _by_axis(along_rows: Rule, on_features: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    x = next(item for item in (*args, *kwargs.values()) if isinstance(item, JaggedTensor))
    names_rows = any(axis in x._layout.axes for axis in dim_parameter(func).read(func, args, kwargs, x.dim()) or ())
    return (along_rows if names_rows else on_features)(func, *args, **kwargs)


def _in_place(name: str, entry: Entry, func: Any, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The derivative may need the old values, so it gets its own."""
    args = (x.clone() if any_recorded(x, *args) else x, *args)
    # Not ATen's packet: while it seeks an overload it prints the operands, which reads them from the device.
    result = dispatch.rule_of(entry, args, kwargs)(getattr(torch, name), *args, **kwargs)
    return dispatch.call(torch.Tensor.copy_, x, result)
