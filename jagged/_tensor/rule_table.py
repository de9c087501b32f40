"""The table of rules, and how a torch function or an ATen operator finds its own.

There are two routes. `__torch_function__` runs above autograd: a rule unwraps its operands differentiably, so torch
differentiates plain values and no derivative sees a padded size. `__torch_dispatch__` runs below autograd and takes
the rest: views, copies, the parts of composite operators, and what the autograd engine issues.

A rule is entered by operator name, and so serves the function, the method and every ATen overload.
It is called as `rule(func, *args, **kwargs)`, with `__torch_function__` off.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import advice, torch_private

Rule = Callable[..., Any]
# Given a rule for sequences and a call: a shorter rule for all calls of that form, or else the same.
Specializer = Callable[[Rule, Any, Sequence[Any], dict[str, Any]], Rule]

# Stand-ins for the name of any operator that ATen tags as pointwise and that has no rule of its own.
POINTWISE, POINTWISE_IN_PLACE = "<pointwise>", "<pointwise_>"
# Stand-ins for any call that holds a size which knows its rows, for any other that is made while one is alive, and
# for what is done with the dense result of such a call on a JaggedTensor.
SIZED, WATCHED, NOTED = "<sized>", "<watched>", "<noted>"
EXPORTED_SIZES = "<exported_sizes>"  # what marks the sizes that a module reads while it is being exported
ON_INNER_ROWS = "<inner_rows>"  # what goes around any plan for rows of rows whose outer level was flattened


class Route(enum.Flag):
    FUNCTION = enum.auto()
    DISPATCH = enum.auto()
    BOTH = FUNCTION | DISPATCH


class Builtin(enum.Enum):
    """How far torch's own derivative, which is what differentiates the dispatch route, can be trusted."""

    WRONG = enum.auto()
    SOUND_WITHIN_ROWS = enum.auto()  # as long as every gradient stays on the same rows and bound
    ABSENT = enum.auto()


class Entry(NamedTuple):
    on_sequences: Rule
    in_general: Rule  # for a call in which some operand has another structure
    derivative: Builtin
    specialize: Specializer | None = None


table: dict[tuple[str, Route], Entry] = {}
# For a declared operator that has no rule, or whose rule refuses: `(that refusal or None, func, *args, **kwargs)`.
fallbacks: dict[str, Rule] = {}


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
    """By ATen's tag, which an in-place operator may lack though its out-of-place form has it."""
    for spelling in (name, name.removesuffix("_")):
        packet = getattr(torch.ops.aten, spelling, None)
        if isinstance(packet, torch_private.OpOverloadPacket) and any(
            torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
        ):
            return True
    return False


class Lookup(dict[Any, Any]):
    """One route's entries by function object, each found by its name at first sight."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def __missing__(self, func: Any) -> Entry | None:
        name = key = func if type(func) is str else name_of(func)
        if (name, Route.FUNCTION) not in table and (name, Route.DISPATCH) not in table and is_pointwise(name):
            key = POINTWISE_IN_PLACE if name.endswith("_") and not name.endswith("__") else POINTWISE
        entry = table.get((key, self.route))
        if self.route is Route.FUNCTION and name in fallbacks:  # above autograd, so torch differentiates dense calls
            entry = _with_fallback(entry, fallbacks[name])
        self[func] = entry
        return entry


def _with_fallback(entry: Entry | None, fallback: Rule) -> Entry:
    if entry is None:
        alone = functools.partial(fallback, None)
        return Entry(alone, alone, Builtin.WRONG)

    def run(rule: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return rule(func, *args, **kwargs)
        except NotImplementedError as error:
            if advice.REFUSED not in str(error):
                raise
            refusal = error.with_traceback(None)  # or it and this frame would keep each other, and the operands, alive
        return fallback(refusal, func, *args, **kwargs)

    return entry._replace(
        on_sequences=functools.partial(run, entry.on_sequences), in_general=functools.partial(run, entry.in_general)
    )


function_rules, dispatch_rules = Lookup(Route.FUNCTION), Lookup(Route.DISPATCH)


def stand_in(name: str) -> Rule:
    return function_rules[name].in_general  # type: ignore[no-any-return]


def unsupported(func: Any, case: str = "", way_out: str | None = None) -> NotImplementedError:
    return advice.refusal(name_of(func), case, way_out)
