"""Keep a `TorchFunctionMode` on the stack while a size that knows its rows is alive, and no longer.

A call such as `arange(T)` has no jagged operand, so only a mode can see it. Each size holds the one `Lease`, and the
mode leaves with that.
"""

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import l1_loss
from torch.overrides import TorchFunctionMode

from jagged._base import dynamo_private, torch_private
from jagged._base.torch_private import is_torch_function_on
from jagged._structure import ambiguity
from jagged._tensor import rule_table

_ON_BOUNDS = ("jagged.", "jagged_kernels.", *torch_private.GRAPH_RUNNERS)  # code to which a size is a number


class Lease:
    __slots__ = ("__weakref__",)


def is_on_bounds(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_ON_BOUNDS)  # type: ignore[no-any-return]


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **kwargs) if kwargs else func(*args)
        if func is l1_loss:  # which does not hand its weight to a mode
            kwargs = {"weight": torch_private.l1_loss_weight(), **kwargs}
        is_on = is_torch_function_on()
        if is_on and len(types) == 1 and hasattr(types[0], "_finds_sizes"):
            if type(result := types[0].__torch_function__(func, (), args, kwargs)) is Tensor:
                rule_table.stand_in(rule_table.NOTED)(func, args, kwargs or {}, result)
            return result
        if not is_on or (not types and is_on_bounds(sys._getframe(1))):
            return func(*args, **kwargs) if kwargs else func(*args)
        if leases:
            return rule_table.stand_in(rule_table.WATCHED)(func, types, args, kwargs or {})
        # The last size died where the mode could not leave, and now torch holds it out of reach.
        result = func(*args, **kwargs) if kwargs else func(*args)
        if isinstance(result, Tensor):
            weakref.finalize(result, _leave)
        return result


dynamo_private.run_eagerly(_Mode.__torch_function__)

MODE = _Mode()
leases: list[weakref.ref[Lease]] = []  # one while a size is alive, unless two threads made theirs at once
_thread, _is_interrupting = threading.local(), False


def held() -> Lease | None:
    """The lease of the sizes that are alive."""
    return leases[-1]() if leases else None


def lease() -> Lease:
    """For a new size to hold. This thread's calls are watched from now on."""
    if (own := held()) is None:
        leases.append(weakref.ref(own := Lease(), functools.partial(_expire, leases)))
        enter()
    elif torch_private.count_function_modes() != 1 or torch_private.function_mode_at(0) is not MODE:
        enter()
    return own


def _expire(
    among: list[weakref.ref[Lease]], reference: weakref.ref[Lease], is_exiting: Any = sys.is_finalizing
) -> None:
    among.remove(reference)
    if not is_exiting():  # when this module's names may be gone
        _leave()


def enter() -> None:
    """At the bottom, since `with torch.device(...)` and users' modes pop the top."""
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
    modes, _thread.lease = torch_private.function_modes(), leases[-1:]
    if MODE not in modes:
        modes.insert(bool(modes) and modes[0] is torch_private.default_device_mode(), MODE)
        torch_private.set_function_modes(modes)


def enter_once() -> None:
    """For a thread that may have been handed a size, and has made none."""
    if getattr(_thread, "lease", None) != leases[-1:]:
        enter()


def _leave() -> None:
    """A garbage collection may have interrupted torch between seeing the mode and taking it. Then the mode stays."""
    if not leases and not _is_interrupting and MODE in (modes := torch_private.function_modes()):
        torch_private.set_function_modes([mode for mode in modes if mode is not MODE])


def _note_collection(phase: str, info: dict[str, int]) -> None:
    global _is_interrupting
    caller = sys._getframe().f_back
    is_asked_for = info["generation"] == 2 and caller is not None and "collect" in caller.f_code.co_names
    _is_interrupting = phase == "start" and not is_asked_for
    if is_asked_for:
        _leave()


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Within the mode's handler, where torch has taken it off the stack, put it back."""
    before = torch_private.function_modes()
    enter()
    try:
        yield
    finally:
        torch_private.set_function_modes(before)


class Pass:
    """One call of the outermost module, in which a size was read."""

    __slots__ = ("buffers", "frame", "is_over", "module", "offsets")

    def __init__(self, frame: int, module: torch.nn.Module) -> None:
        self.frame, self.is_over = frame, False
        self.module: weakref.ref[torch.nn.Module] | None = weakref.ref(module)  # until its buffers are noted
        self.buffers: set[int] = set()  # their ids
        self.offsets: set[int] = set()  # the ids of those whose sizes it has read


class _EndOfPass:
    """Lies among the locals of that call, and so dies as it returns. A forward hook would slow every module."""

    def __init__(self, call: Pass) -> None:
        self.call = call

    def __del__(self) -> None:
        self.call.is_over = True


def current_pass() -> Pass | None:
    """None outside any module."""
    known: Pass | None = getattr(_thread, "call", None)
    frame: Any = sys._getframe(1)
    outermost, wanted = None, None if known is None or known.is_over else known.frame
    while frame is not None:
        if frame.f_code is torch_private.MODULE_CALL and id(outermost := frame) == wanted:
            return known
        frame = frame.f_back
    if known is not None:
        known.is_over = True  # a traceback may hold its frame
    if outermost is None:
        return None
    ambiguity.forget_shared()
    call = _thread.call = Pass(id(outermost), outermost.f_locals["self"])
    outermost.f_locals["_jagged_pass"] = _EndOfPass(call)
    return call


def share_buffers() -> bool:
    """Note that the tensors which the running model holds have no batch axis. Once a pass; True if it did now."""
    call: Pass | None = getattr(_thread, "call", None)
    if call is None or call.is_over or call.module is None:
        return False
    module, call.module = call.module(), None
    for own in () if module is None else module.modules():
        for held in (*own.buffers(recurse=False), *vars(own).values()):
            if type(held) is Tensor:
                call.buffers.add(id(held))
                if ambiguity.origin_of(held) is None:
                    ambiguity.set_origin(held, {})
    return True


def is_buffer(tensor: Tensor) -> bool:
    """Whether the running model holds it."""
    call = current_pass()
    share_buffers()
    return call is not None and id(tensor) in call.buffers


def later_pass(call: Pass | None) -> Pass | None:
    """The running pass, if `call` was an earlier one. A checkpoint's second pass belongs to its first."""
    return None if call is None or not call.is_over or torch_private.in_backward() else current_pass()
