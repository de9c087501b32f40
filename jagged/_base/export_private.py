"""What the package asks of `torch.export` through its private APIs. `tests/export/` pins their behaviour.

The changes here are made to the tracer of one export, and end with it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jagged._base import compiler_names, torch_private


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


def filter_outputs(change: Callable[[fx.Node], fx.Node]) -> None:
    """If a module is being exported, pass each tensor that its graph returns through `change`, once."""
    mode = _recording_mode()
    if mode is None or "create_node" in vars(mode.tracer):
        return
    create_node = mode.tracer.create_node

    def filtered(kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> fx.Node:
        if kind == "output":
            args = fx.map_arg(args, lambda node: change(node) if torch.is_tensor(node.meta.get("val")) else node)
        return create_node(kind, target, args, *rest, **options)  # type: ignore[no-any-return]

    mode.tracer.create_node = filtered


def new_like(fake: torch.Tensor) -> torch.Tensor:
    """A fake copy, which no tracer records."""
    with compiler_names.untraced(), torch.no_grad():
        return fake.clone()
