"""The one place where a size that knows its rows is resolved. The first of these that applies carries out the call.

1. A rule for a shape or an index, as in `zeros(B, T)` or `x[:, : T // 2]`.
2. Beside the batch axis, an operand that broadcasts gains that axis, unless it is a table along the ragged axes.
3. A call that keeps its tables prefixes of themselves runs once, at the bounds.
4. A call that differs from row to row runs on a stack of all rows, if that is small.
5. Anything else runs once for each distinct length.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._sizes import (
    arithmetic,
    broadcasting,
    dense_parts,
    each_row,
    indexing,
    inner_rows,
    origins,
    prefixes,
    shaping,
    some_rows,
    stacked,
)
from jagged._sizes.forms import EXPANSIONS, FACTORIES, NORMS, RESHAPES, is_property, respelled
from jagged._sizes.uses import ROW_STARTS, Use, as_number, marked_shape
from jagged._structure.ambiguity import origin_of
from jagged._tensor import rule_table, sizes
from jagged._tensor.flattened import FlattenedTensor
from jagged._tensor.shapes import Sized
from jagged._tensor.sizes import BatchSize, leaves_of
from jagged._tensor.some_rows import SomeRows
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor

_RULES: dict[str, Callable[[Use], Any]] = {
    **dict.fromkeys(FACTORIES, shaping.make),
    **dict.fromkeys(EXPANSIONS, shaping.expand),
    **dict.fromkeys(RESHAPES, shaping.reshape),
    **dict.fromkeys(("__getitem__", "__setitem__"), indexing.index),
    **dict.fromkeys(("split", "split_with_sizes"), indexing.split),
    "tensor_split": indexing.tensor_split,
    "pad": indexing.pad,
    "where": arithmetic.where,
    **dict.fromkeys(NORMS, broadcasting.norm),
    **dict.fromkeys(("cross_entropy", "nll_loss"), broadcasting.class_loss),
}
_SETITEM = torch.Tensor.__setitem__
_KINDS = sizes.KINDS | {Table, PerRow, SomeRows}
# To these a table is dense, and a `PerRow` must be the same in all rows.
_WHOLE = frozenset(
    """tolist numpy __array__ __dlpack__ __format__ data_ptr untyped_storage storage equal allclose backward grad
    register_hook retain_grad record_stream""".split()
)


@implements(rule_table.WATCHED, route=FUNCTION, takes=ANY)
def watched(func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Any call while a size is alive."""
    if dense_parts.parts:
        return dense_parts.passing_edits_on(lambda: _watched(func, types, args, kwargs), func, args, kwargs)
    return _watched(func, types, args, kwargs)


def _watched(func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(types) == 2 and JaggedTensor in types and Table in types:
        return JaggedTensor.__torch_function__(func, (), args, kwargs)
    leaves = leaves_of((*args, *kwargs.values()) if kwargs else args)
    if not _KINDS.isdisjoint(map(type, leaves)):
        return sizes.resolve(func, args, kwargs)
    kind = type(result := func(*args, **kwargs))
    if kind is torch.Tensor or (kind is not torch.Size and isinstance(result, tuple)) or func is _SETITEM:
        with torch_private.no_torch_function():
            origins.remember(func, args, kwargs, leaves, result)
    return result


@implements(rule_table.NOTED, route=FUNCTION, takes=ANY)
def noted(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor) -> None:
    if (
        result.dim()
        and origin_of(result) is None
        and _KINDS.isdisjoint(map(type, leaves := leaves_of((*args, *kwargs.values()))))
    ):
        with torch_private.no_torch_function():
            origins.remember(func, args, kwargs, leaves, result)


@implements(rule_table.SIZED, route=FUNCTION, takes=ANY, specialize=broadcasting.specialized)
def resolve(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = rule_table.name_of(func)
    if is_property(name):
        return _property(func, name, args, kwargs)
    if name in _IN_PYTHON:
        return _IN_PYTHON[name](*args, **kwargs)
    if (result := prefixes.planned(func, args, kwargs)) is not NotImplemented:
        return result
    use = Use(*respelled(func, name, args, kwargs, _stand_in, _shape_of))
    try:
        return _carry_out(use, name)
    except (RuntimeError, ValueError, IndexError) as error:
        if use.has_sizes and _lacks_way_out(error):
            error.args = (f"{str(error).rstrip('.')}. {advice.BOUND_BESIDE_SIZE}",)
        raise


def _lacks_way_out(error: Exception) -> bool:
    """As one of torch's own does. A subclass, such as a refusal or a tracer's signal, is left alone."""
    is_plain = type(error) in (RuntimeError, ValueError, IndexError)
    return is_plain and not any(way_out in str(error) for way_out in ("map_rows", sizes.PLAIN_BOUND))


def _carry_out(use: Use, name: str) -> Any:
    if (result := some_rows.resolve(use)) is not NotImplemented:
        return result
    if use.name in _WHOLE or (name == "__len__" and use.tables) or use.name.startswith("jagged::"):
        return _on_whole(use)
    if (result := inner_rows.resolve(use)) is not NotImplemented:
        return result
    if (rule := _RULES.get(use.name)) is not None and (result := rule(use)) is not NotImplemented:
        return result
    if not use.has_sizes:
        return _with_counts(use)
    if name == "arange" and type(use.step.argument(2, "step")) is sizes.RaggedSize:
        raise use.refusal("as its step", ROW_STARTS)
    if any(isinstance(x, FlattenedTensor) for x in use.tensors):
        raise use.refusal("on flattened values, which lie end to end", "View them as [B, T, ...] first.")
    attempts = [arithmetic.arithmetic] if use.numbers else [broadcasting.broadcast] * use.has_batch
    attempts += [] if use.jagged or use.per_row else [prefixes.at_bounds]
    for attempt in (*attempts, broadcasting.with_batch_in_memory):
        if (result := attempt(use)) is not NotImplemented:
            return result
    if use.name == "__getitem__" and (result := indexing.in_kept_table(use)) is not NotImplemented:
        return result
    if use.has_batch or (rule in (shaping.make, shaping.expand) and BatchSize in map(type, use.leaves)):
        return each_row.beside_rows(use)
    if (result := stacked.at_once(use)) is not NotImplemented:
        return result
    return each_row.edit_for_each_length(use) if use.is_edit or "out" in use.kwargs else each_row.for_each_length(use)


def _count(input: Any) -> int:
    """`torch.numel`, as the method counts."""
    shape = [*torch_private.plain_size(input)]
    if isinstance(input, Sized):
        input._mark(shape, None)
        return input._count(shape)
    return math.prod(shape)


# Dynamo writes the last three for Python's own.
_IN_PYTHON: dict[str, Callable[..., Any]] = {"numel": _count, "sym_int": int, "sym_max": max, "sym_min": min}


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)


def _shape_of(x: torch.Tensor) -> list[int] | None:
    return marked_shape(x) if isinstance(x, (Table, PerRow)) else None


def _property(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "data.__set__" or (name.endswith("__set__") and type(args[0]) is PerRow):
        raise Use(func, args, kwargs).refusal("in an assignment to an attribute", "Assign the tensor itself.")
    return func(
        *[x._example if type(x) is PerRow else x.value if type(x) is sizes.RaggedFloat else x for x in args],
        **kwargs,
    )


def _on_whole(use: Use) -> Any:
    if use.numbers and not use.name.startswith("jagged::"):
        raise use.refusal("here")
    agreed = {id(x): each_row.agreed(use, x) for x in use.per_row}
    if use.name in ("register_hook", "retain_grad"):
        return use.run(lambda x: agreed.get(id(x), x))
    inputs = leaves_of([use.args[1] if use.name == "grad" else use.kwargs.get("inputs")])

    @torch.enable_grad()  # a reentrant checkpoint calls `backward` on a table where gradients are off
    def whole(x: Any) -> Any:
        if type(x) is Table:  # whose gradient belongs to its own node, and not to that of a view
            return torch.autograd.graph.get_gradient_edge(x) if any(x is own for own in inputs) else x._dense
        return int(x) if type(x) in sizes.KINDS else agreed.get(id(x), x)

    return use.again(whole)


def _with_counts(use: Use) -> Any:
    """`B` and `B * T` are plain numbers, but the first says where the batch axis is."""
    result = use.again(as_number)
    if BatchSize in map(type, use.leaves) and type(result) is torch.Tensor:
        origins.remember(use.func, use.args, use.kwargs, use.leaves, result)
    return result
