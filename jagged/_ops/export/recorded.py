"""The ops that an exported program holds: `torch.ops.jagged_export.<name>` for each `torch.ops.jagged.<name>`.

They are composite, so `torch.export` records each whole, and `run_decompositions()` or the ONNX exporter opens it.
Anywhere else, also under `torch.compile`, it calls the op that it stands for, and with that the kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagged._base import export_private, torch_private
from jagged._ops import backend
from jagged._ops.export import copies, table
from jagged._ops.function import Function

_library = torch.library.Library("jagged_export", "DEF")


def _define(schema: str, run: Callable[..., Any], decompose: Callable[..., Any]) -> torch_private.OpOverload:
    def composite(*arguments: Any) -> Any:
        return (decompose if export_private.is_decomposing() else run)(*arguments)

    name = _library.define(schema)
    _library.impl(name, composite, "CompositeImplicitAutograd")
    return getattr(torch.ops.jagged_export, name).default


def stand_in(schema: str, op: torch_private.OpOverload, run: Callable[..., Any]) -> Callable[..., Any]:
    """What to call for `op`, whose implementation is `run`, while a module is being exported."""
    name = torch_private.op_name(op)[1]

    def decompose(*arguments: Any) -> Any:
        if name in table.DECOMPOSITIONS:
            return table.DECOMPOSITIONS[name](*arguments)
        if name not in table.TRACEABLE:
            raise NotImplementedError(
                f"jagged's op {name} has no decomposition into core ATen, as {table.REASONS[name]}; keep that call "
                "out of the exported module, or run the program undecomposed in a process that imports jagged"
            )
        with backend.backend("torch"):
            return run(*arguments)

    def without_history(*arguments: Any) -> Any:
        with torch.no_grad():
            return op(*arguments)

    recorded = _define(schema, without_history, decompose)

    def call(*arguments: Any) -> Any:
        watch()
        return recorded(*arguments)

    return call


class _Undecomposed(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise NotImplementedError(
            "an exported program with jagged rows has no gradient, as export drops the kernels' derivatives; "
            "run it under torch.no_grad(), or differentiate program.run_decompositions()"
        )


_checked = _define(
    "checked(Tensor x, Tensor[] conditions) -> Tensor", lambda x, _: _Undecomposed.apply(x), copies.checked
)


_rows = _define("rows(Tensor offsets) -> ()", lambda _: None, export_private.assume_several_rows)


def _dividing(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def run(x: Any, y: Any, number: int, rounding_mode: str, dtype: torch.dtype) -> torch.Tensor:
        operands = [(y if x is None else x).new_full((), number, dtype=dtype) if own is None else own for own in (x, y)]
        return divide(*operands, rounding_mode=rounding_mode).to(dtype)

    return run


# `number` stands for the operand that is None.
_quotient = _define(
    "quotient(Tensor? x, Tensor? y, SymInt number, str rounding_mode, ScalarType dtype) -> Tensor",
    _dividing(torch.div),
    _dividing(copies.quotient),
)
_DIVISIONS = frozenset("floor_divide floor_divide_ div div_ divide divide_".split())


def _divide_exactly(graph: fx.Graph) -> None:
    """Replace each division of integers, be it the module's or a rule's."""
    for node in graph.nodes:
        is_aten = isinstance(node.target, torch_private.OpOverload) and node.target.namespace == "aten"
        if not is_aten or (name := torch_private.op_name(node.target)[1].split(".")[0]) not in _DIVISIONS:
            continue
        if (fake := node.meta["val"]).is_floating_point() or fake.is_complex() or "out" in node.kwargs:
            continue
        tensors = [own if isinstance(own, fx.Node) and torch.is_tensor(own.meta["val"]) else None for own in node.args]
        number = next((own for own, tensor in zip(node.args, tensors, strict=True) if tensor is None), 0)
        arguments = *tensors, number, node.kwargs.get("rounding_mode", "floor"), fake.dtype
        if name.endswith("_"):
            with graph.inserting_before(node):
                result = graph.call_function(_quotient, arguments)
            result.meta.update(node.meta, val=export_private.new_like(fake))
            node.target, node.args, node.kwargs = torch.ops.aten.copy_.default, (node.args[0], result), {}
        else:
            node.target, node.args, node.kwargs = _quotient, arguments, {}


def watch() -> None:
    """If a module is being exported, complete its graph at the end."""
    export_private.on_output(_finish)


def _finish(graph: fx.Graph, outputs: Any) -> Any:
    _divide_exactly(graph)
    inputs, origin = graph.find_nodes(op="placeholder"), export_private.root_metadata(graph)
    with graph.inserting_after(inputs[-1]):
        for node in inputs:
            if torch.is_tensor(fake := node.meta.get("val")) and export_private.withdraw_assumption(fake):
                graph.call_function(_rows, (node,)).meta.update(origin, val=None)  # for a decomposition to assume it

    # The ONNX exporter drops assertions and keeps only what an output needs, so the outputs must need their conditions.
    conditions = [node.args[0] for node in graph.find_nodes(op="call_function", target=export_private.ASSERTION)]

    def checked(output: fx.Node) -> fx.Node:
        if not torch.is_tensor(fake := output.meta.get("val")):
            return output
        node = graph.call_function(_checked, (output, conditions))
        node.meta.update(origin, val=export_private.new_like(fake))
        return node

    return fx.map_arg(outputs, checked)
