"""What the package asks of `torch.export` through its private APIs. `tests/export/` pins their behaviour.

The changes here are made to the tracer of one export, and end with it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import fx

from jagged._base import compiler_names, dynamo_private, torch_private

T = TypeVar("T")

ASSERTION = torch.ops.aten._assert_async.msg


def is_decomposing() -> bool:
    """Whether an exported program is being traced again, functionally, as by `run_decompositions`."""
    return torch.compiler.is_exporting() and compiler_names.get_dispatch_mode(compiler_names.FUNCTIONAL) is not None


def _recording_mode() -> Any:
    """The mode with which `torch.export` is recording a module above autograd, or None."""
    mode = compiler_names.get_proxy_mode() if torch.compiler.is_exporting() else None
    return mode if mode is not None and mode.pre_dispatch else None


def is_recording() -> bool:
    return _recording_mode() is not None


def is_tracing(tensor: torch.Tensor) -> bool:
    """Whether this tensor belongs to a module that is being exported."""
    return torch.compiler.is_exporting() and dynamo_private.compilation_of(tensor) is not None


def once(name: Hashable, tensors: Sequence[torch.Tensor], make: Callable[[], T]) -> T:
    """While tracing: what `make` gave at the first call with this name and these tensors."""
    trace = _recording_mode() or dynamo_private.compilation_of(tensors[0])  # with `strict`, Dynamo traces it first
    trace = trace or tensors[0]  # a functional tensor lasts for one trace
    found, key = vars(trace).setdefault("_jagged_found", {}), (name, *map(id, tensors))
    if key not in found:
        found[key] = make(), tensors  # which keeps their ids in use
    return found[key][0]  # type: ignore[no-any-return]


def end_of(offsets: torch.Tensor, known: int | None = None) -> int:
    """The last of these offsets, as one size for the whole trace. The program reads it unless it was `known`."""
    return once("end", [offsets], lambda: dynamo_private.read_size(offsets[-1]) if known is None else known)


def trace_through(kind: type[torch.Tensor], as_output: Callable[[Any], torch.Tensor]) -> None:
    """If a module is being exported, record what the `__torch_dispatch__` of this subclass does with a call.

    The mode declines a subclass that it did not see made, and above autograd torch then asks nobody else. Composite
    operators come apart first, as they would in autograd. If the module returns an instance, which torch would take
    for a constant, the graph returns what `as_output` makes of it.
    """
    mode = _recording_mode()
    if mode is None or "__torch_dispatch__" in vars(mode):
        return
    record, create_arg = mode.__torch_dispatch__, mode.tracer.create_arg

    def node_of(tensor: torch.Tensor) -> Any:
        return compiler_names.get_proxy_slot(tensor, mode.tracer).proxy

    def dispatch(func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own: Any = next((x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, kind)), None)
        if own is None:
            return record(func, types, args, kwargs)
        with mode:
            if func.namespace == "aten":
                with torch_private.no_torch_function():
                    if (result := torch_private.decompose(func, *args, **kwargs or {})) is not NotImplemented:
                        return result
            return own.__torch_dispatch__(func, types, args, kwargs)

    mode.__torch_dispatch__ = dispatch
    mode.tracer.create_arg = lambda x: create_arg(node_of(as_output(x)) if isinstance(x, kind) else x)


def on_output(finish: Callable[[fx.Graph, Any], Any]) -> None:
    """If a module is being exported, `finish` gets its graph and outputs at the end, once, and returns new outputs."""
    mode = _recording_mode()
    if mode is None or "create_node" in vars(graph := mode.tracer.graph):
        return
    create_node = graph.create_node

    def finishing(op: str, target: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        if op == "output":
            del graph.create_node
            args = finish(graph, args)
        return create_node(op, target, args, *rest, **options)

    graph.create_node = finishing


def root_metadata(graph: fx.Graph) -> dict[str, Any]:
    """What export's verifier wants of an added node: that it belongs to the root module."""
    stack: Any = next((own for node in graph.nodes if (own := node.meta.get("nn_module_stack"))), {})
    return {"nn_module_stack": {key: module for key, module in stack.items() if module[0] in ("", "_export_root")}}


def new_like(fake: torch.Tensor) -> torch.Tensor:
    """A fake copy, which no tracer records."""
    with compiler_names.untraced():
        return torch.empty_like(fake)


def assume_several_rows(offsets: torch.Tensor) -> None:
    """While exporting, trace as if these offsets had two rows or more, without a guard.

    Torch takes each size of an input for at least 2 and never checks that, so a dense program runs on a batch of one.
    The number of rows is such a size less one, which torch would check.
    """
    size: Any = offsets.size(0)
    if torch.compiler.is_exporting() and isinstance(size, torch.SymInt) and (size.node.hint or 0) > 2:
        vars(size.node.shape_env).setdefault("_jagged_offsets", []).append(size)
        _move_lower_bound(size, 2, 3)


def withdraw_assumption(tensor: torch.Tensor) -> bool:
    """Undo `assume_several_rows`, before export makes its checks of the inputs. Returns whether there was one."""
    size: Any = tensor.size(0) if tensor.dim() == 1 else None
    assumed = vars(size.node.shape_env).get("_jagged_offsets", ()) if isinstance(size, torch.SymInt) else ()
    if not any(size.node.expr == other.node.expr for other in assumed):
        return False
    _move_lower_bound(size, 3, 2)
    return True


def _move_lower_bound(size: Any, old: int, new: int) -> None:
    """A size that was found to exceed another by one is that symbol plus one, and has its own symbol as well."""
    ranges = size.node.shape_env.var_to_range
    for surplus, symbol in (expression.as_coeff_Add() for expression in (size.node._expr, size.node.expr)):
        if symbol in ranges and (known := ranges[symbol]).lower + surplus == old:
            ranges[symbol] = type(known)(new - surplus, known.upper)


def around_calls(watch: Callable[..., Any]) -> None:
    """Until this export ends, run each torch call as `watch(record, func, args, kwargs)`, before export rewrites it."""
    mode = next(own for own in torch_private.function_modes() if isinstance(own, compiler_names.NonStrictMode))
    if "__torch_function__" in vars(mode):
        return
    record = mode.__torch_function__

    def handle(mode: Any, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return watch(functools.partial(record, func, types), func, args, kwargs or {})

    mode.__torch_function__ = MethodType(handle, mode)


def node_of(size: int, like: Any) -> Any:
    """The symbolic node of a size, which may be a constant. `like` is a fake tensor or a size of the same export."""
    if isinstance(size, torch.SymInt):
        return size.node
    shape_env = (like.node if isinstance(like, torch.SymInt) else like.fake_mode).shape_env
    return compiler_names.SymNode(compiler_names.Integer(size), shape_env, int, size)
