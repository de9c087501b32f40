"""Find and run the rule for a call that has an operand with two ragged axes.

Such a call never reaches the tables of `_routing`, whose rules would take the pairs for one axis. The two routes and
the form of a rule are the same as there.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice as _advice
from jagged._base import torch_private
from jagged._structure.pairs_layout import PairLayout, needs_one_axis
from jagged._tensor import dispatch as _calls
from jagged._tensor import rule_table
from jagged._tensor.rule_table import Builtin, DispatchRule, Rule, name_of

front_rules: dict[str, Rule] = {}
dispatch_rules: dict[str, DispatchRule] = {}
front_rule_for = rule_table.FrontRules(front_rules)
dispatch_rule_for = rule_table.RulesByFunction(dispatch_rules)
# Registers the rule for calls in which any operand has two ragged axes.
implements_on_pairs = functools.partial(rule_table.register_in, front_rules, dispatch_rules)


def unsupported_on_pairs(func: Any, case: str = "", advice: str | None = None) -> NotImplementedError:
    return needs_one_axis(name_of(func), case, advice)


def _pair_layout_of(tensor: torch.Tensor) -> PairLayout | None:
    layout = getattr(tensor, "_layout", None)
    return layout if isinstance(layout, PairLayout) else None


def _current_tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    tensors = _calls.tensors_in((*args, *kwargs.values()))
    for layout in map(_pair_layout_of, tensors):
        if layout is not None:
            layout.require_current()
    return tensors


def front(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call above autograd, with `__torch_function__` off."""
    rule = front_rule_for[func]
    if rule is not None:
        _current_tensors(args, kwargs)
        return _calls.run_rule(rule, func, args, kwargs) if kwargs else rule(func, *args)
    if rule_table.front_rule_for[func] is not None and name_of(func) not in rule_table.shortcut_rules:
        raise unsupported_on_pairs(func)  # torch's own spelling of it would count with the bounds
    return _calls.pass_through(func, args, kwargs, unsupported_on_pairs)


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any], recording: bool) -> Any:
    """Run an ATen operator below autograd. `recording` says whether autograd is on above."""
    if torch_private.in_functional_grad():
        raise _advice.func_transform_refusal()
    entry = dispatch_rule_for[func]
    if entry is None:
        may_decompose = rule_table.dispatch_rule_for[func] is None
        result = torch_private.decompose(func, *args, **kwargs) if may_decompose else NotImplemented
        if result is NotImplemented:
            raise unsupported_on_pairs(func)
        return result
    tracked = [tensor for tensor in _current_tensors(args, kwargs) if tensor.requires_grad]
    result = _calls.run_rule(entry.rule, func, args, kwargs) if kwargs else entry.rule(func, *args)
    if recording and tracked and entry.derivative is not Builtin.ABSENT:
        for output in _calls.tensors_in((result,)):
            is_inexact = output.is_floating_point() or output.is_complex()
            if is_inexact and (entry.derivative is Builtin.WRONG or not _gradients_keep_their_form(tracked, output)):
                raise unsupported_on_pairs(func, _calls.UNSOUND_GRADIENTS)
    return result


def _gradients_keep_their_form(operands: list[torch.Tensor], output: torch.Tensor) -> bool:
    """Whether torch's derivative needs no sum over the batch or a ragged axis, and no change of bounds."""

    def bounds(tensor: torch.Tensor) -> list[int] | None:
        layout = _pair_layout_of(tensor)
        return None if layout is None else [layout.lines.max_len, layout.columns.max_len]

    own = bounds(output)  # not sorted, which would tie a compiled graph to their order
    return own is not None and all(bounds(operand) in (own, own[::-1]) for operand in operands)
