"""What the package asks of `torch.export` through its private APIs. `tests/export/` pins their behaviour.

The changes here are made to the tracer of one export, and end with it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jagged._base import compiler_names, torch_private

ASSERTION = torch.ops.aten._assert_async.msg


def is_decomposing() -> bool:
    """Whether an exported program is being traced again, functionally, as by `run_decompositions`."""
    return torch.compiler.is_exporting() and compiler_names.get_dispatch_mode(compiler_names.FUNCTIONAL) is not None


def _recording_mode() -> Any:
    """The mode with which `torch.export` is recording a module above autograd, or None."""
    mode = compiler_names.get_proxy_mode() if torch.compiler.is_exporting() else None
    return mode if mode is not None and mode.pre_dispatch else None


def trace_through(kind: type[torch.Tensor]) -> None:
    """If a module is being exported, record what the `__torch_dispatch__` of this subclass does with a call.

    The mode declines a subclass that it did not see made, and above autograd torch then asks nobody else. The subclass
    gets composite operators whole, as in inference mode.
    """
    mode = _recording_mode()
    if mode is None or "__torch_dispatch__" in vars(mode):
        return
    record = mode.__torch_dispatch__

    def dispatch(func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own: Any = next((x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, kind)), None)
        if own is None:
            return record(func, types, args, kwargs)
        with mode:
            return own.__torch_dispatch__(func, types, args, kwargs)

    mode.__torch_dispatch__ = dispatch


def on_output(finish: Callable[[fx.Graph, Any], Any]) -> None:
    """If a module is being exported, have `finish` see its graph and outputs at the end, once, and return new outputs."""
    mode = _recording_mode()
    if mode is None or "create_node" in vars(mode.tracer):
        return
    tracer, create_node = mode.tracer, mode.tracer.create_node

    def finishing(kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
        return create_node(kind, target, finish(tracer.graph, args) if kind == "output" else args, *rest, **options)

    tracer.create_node = finishing


def new_like(fake: torch.Tensor) -> torch.Tensor:
    """A fake copy, which no tracer records."""
    with compiler_names.untraced(), torch.no_grad():
        return fake.clone()


def assume_several_rows(offsets: torch.Tensor) -> None:
    """While exporting, trace as if these offsets had two rows or more, without a guard.

    Torch takes each size of an input for at least 2 and never checks that, so a dense program runs on a batch of one.
    The number of rows is such a size less one, which torch would check.
    """
    size: Any = offsets.size(0)
    if torch.compiler.is_exporting() and isinstance(size, torch.SymInt) and (size.node.hint or 0) > 2:
        symbol, shapes = size.node.expr, size.node.shape_env
        if symbol.is_Symbol and (known := shapes.var_to_range[symbol]).lower == 2:
            vars(shapes).setdefault("_jagged_assumed", set()).add(symbol)
            shapes.var_to_range[symbol] = type(known)(3, known.upper)


def withdraw_assumption(tensor: torch.Tensor) -> bool:
    """Undo `assume_several_rows`, before export makes its checks of the inputs. Returns whether there was one."""
    size: Any = tensor.size(0) if tensor.dim() == 1 else None
    if not isinstance(size, torch.SymInt):
        return False
    symbol, shapes = size.node._expr, size.node.shape_env
    if symbol not in vars(shapes).get("_jagged_assumed", ()):
        return False
    if (known := shapes.var_to_range[symbol]).lower == 3:
        shapes.var_to_range[symbol] = type(known)(2, known.upper)
    return True
