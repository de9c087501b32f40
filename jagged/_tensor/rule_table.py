"""Find the rule for a torch function or an ATen operator.

There are two routes. The front, `__torch_function__`, runs above autograd: a rule unwraps its operands
differentiably, so torch differentiates plain values and no derivative sees a padded size. Dispatch,
`__torch_dispatch__`, runs below autograd and takes whatever the front lets pass: views, copies, the pieces
of composite operators, and what the autograd engine issues.

A rule is registered by operator name, and so serves the function, the method and every ATen overload.
It is called as `rule(func, *args, **kwargs)`, with `__torch_function__` off.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from jagged._base import advice as _advice
from jagged._base import torch_private
from jagged._base.integers import with_plain_integers

Rule = Callable[..., Any]

# Stand-ins for the name of any operator that ATen tags as pointwise and that has no rule of its own.
POINTWISE, POINTWISE_IN_PLACE = "<pointwise>", "<pointwise in place>"


class Builtin(enum.Enum):
    """How far torch's own derivative, which is what differentiates the dispatch route, can be trusted."""

    WRONG = enum.auto()
    SOUND_WITHIN_ROWS = enum.auto()  # as long as every gradient stays on the same rows and bound
    ABSENT = enum.auto()


class DispatchRule(NamedTuple):
    rule: Rule
    derivative: Builtin


front_rules: dict[str, Rule] = {}
dispatch_rules: dict[str, DispatchRule] = {}
shortcut_rules: set[str] = set()


def register_in(
    fronts: dict[str, Rule],
    dispatches: dict[str, DispatchRule],
    *names: str,
    front: bool = True,
    dispatch: bool = True,
    derivative: Builtin = Builtin.WRONG,
) -> Callable[[Rule], Rule]:
    """Register a rule for the operators of these names."""

    def register(rule: Rule) -> Rule:
        for name in names:
            if (front and name in fronts) or (dispatch and name in dispatches):
                raise RuntimeError(f"{name} already has a rule")
            if front:
                fronts[name] = rule
            if dispatch:
                dispatches[name] = DispatchRule(rule, derivative)
        return rule

    return register


implements = functools.partial(register_in, front_rules, dispatch_rules)


def serves_shortcut(*names: str) -> Callable[[Rule], Rule]:
    """Register a front rule that only `_shortcut.py` needs, so that tensors without one may go past it."""
    shortcut_rules.update(names)
    return implements(*names, dispatch=False)


@functools.lru_cache(maxsize=1024)
def name_of(func: Any) -> str:
    """The operator's name without namespace or overload. A property's accessors are like `data.__set__`."""
    if isinstance(func, (torch_private.OpOverload, torch_private.OpOverloadPacket)):
        namespace, name = torch_private.op_name(func)
        return name if namespace == "aten" else f"{namespace}::{name}"
    name = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return f"{getattr(func.__self__, '__name__', '')}.{name}"
    module = getattr(func, "__module__", None) or "torch"
    # Other functions that support the protocol may reuse an operator's name for something else.
    return name if module.partition(".")[0] == "torch" and module != "torch.nn.init" else f"{module}.{name}"


def is_pointwise(name: str) -> bool:
    """By ATen's tag, which an in-place operator may lack though its twin has it."""
    for spelling in (name, name.removesuffix("_")):
        packet = getattr(torch.ops.aten, spelling, None)
        if isinstance(packet, torch_private.OpOverloadPacket) and any(
            torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
        ):
            return True
    return False


class RulesByFunction(dict[Any, Any]):
    """Rules by function object, looked up by name on first sight."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self.by_name = by_name

    def __missing__(self, func: Any) -> Any:
        name = name_of(func)
        if name not in front_rules and name not in dispatch_rules and is_pointwise(name):
            name = POINTWISE_IN_PLACE if name.endswith("_") and not name.endswith("__") else POINTWISE
        self[func] = self.by_name.get(name)
        return self[func]


class FrontRules(RulesByFunction):
    """Dispatch gets its integers from torch's parser, but `__torch_function__` gets whatever the caller wrote."""

    def __missing__(self, func: Any) -> Any:
        if (rule := super().__missing__(func)) is not None:
            self[func] = with_plain_integers(rule, func, name_of(func))
        return self[func]


front_rule_for = FrontRules(front_rules)
dispatch_rule_for = RulesByFunction(dispatch_rules)


def unsupported(func: Any, case: str = "", advice: str | None = None) -> NotImplementedError:
    return _advice.refusal(name_of(func), case, advice)
