"""`x.view(B * J, K, C)` of rows of rows: the inner rows as a batch that can be viewed as rows of rows again.

Models go back with `view(B, -1, C)`, which on a plain batch would hand out inner rows evenly whenever B divides their
number. So results remember the outer level: jagged ones in their layout, and dense ones as a FlattenedTensor.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._base.dynamo_private import guard_or_false, is_known
from jagged._rules.lowering.results import each_result
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._structure import nesting
from jagged._structure.layout import Layout, sequences
from jagged._tensor import copied_views
from jagged._tensor.dispatch import tensors_in
from jagged._tensor.flattened import flatten_rows
from jagged._tensor.rule_table import ON_INNER_ROWS, Rule, name_of
from jagged._tensor.signatures import dim_parameter, takes_dim
from jagged._tensor.tensor import JaggedTensor, nest, wrap

_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")  # whose states are `[layers, B, C]`


@implements(ON_INNER_ROWS, route=FUNCTION, takes=ANY)
def _remembering(rule: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, operands = name_of(func), tensors_in((*args, *kwargs.values()))
    x = next(x for x in operands if isinstance(x, JaggedTensor) and x._layout.outer is not None)
    if args and x is args[0] and (split := _split(rule, func, args, kwargs)) is not None:
        return split
    results = rule(func, *args, **kwargs)
    if name in ("grad", "tolist") or name.startswith("new_") or isinstance(results, torch.Size):  # no rows there
        return results

    def changed(result: torch.Tensor) -> torch.Tensor:
        if any(result is operand for operand in operands):
            return result
        return remembered(x, result, None if hasattr(result, "_layout") else _batch_dim(func, args, kwargs, x, result))

    return each_result(results, changed)


def remembered(x: Any, result: Any, dim: int | None = None) -> Any:
    """A new result with the outer level of `x`, if that has one. A dense one has its rows at `dim`, most likely."""
    if x._layout.outer is None:
        return result
    outer, count = _on_device(x._layout.outer, result.device), _count(x._layout.outer)
    if isinstance(result, JaggedTensor):
        rows = result._layout.rows  # or a multiple, if each head has become a row
        if result._layout.outer is None and (guard_or_false(rows == count) or (count and rows % count == 0)):
            result._layout = result._layout.within(outer)
        return result
    places = [] if dim is None else sorted(range(result.dim()), key=lambda own: own != dim)
    if (dim := next((own for own in places if guard_or_false(result.size(own) == count)), None)) is None:
        return result
    flat = with_outer_level(result, outer, dim)
    # Flattened values refuse edits with gradients, as only a copy that stands for a view should.
    return flat.clone() if flat.requires_grad and copied_views.entry_of(x, result) is None else flat


def with_outer_level(dense: torch.Tensor, outer: Layout, dim: int) -> torch.Tensor:
    """A view of `dense`, which has an entry for each inner row along `dim`."""
    values = dense.movedim(dim, 0)
    return flatten_rows(wrap(values, outer), values).movedim(0, dim)


def _count(outer: Layout) -> int:
    return outer.blank.size(1)


def _batch_dim(func: Any, args: Sequence[Any], kwargs: Any, x: JaggedTensor, result: torch.Tensor) -> int | None:
    """Where a dense result should have an entry for each row. None if it is one row, or made along the batch."""
    name, dim = name_of(func), min(x._layout.batch_dims)
    if name in _RECURRENT:
        return 1
    if takes_dim(name) and dim in (dim_parameter(func).read(func, args, kwargs, x.dim()) or [dim]):
        return None
    if torch_private.share_storage(result, x._values):
        return None
    return dim - sum(own < dim for own in x._layout.ragged_dims) if result.dim() < x.dim() else dim


def _on_device(outer: Any, device: torch.device) -> Any:
    if outer is None or outer.offsets.device == device:
        return outer
    moved = sequences(outer.offsets.to(device), outer.rows, outer.max_len)
    return nesting.as_outer(moved, _count(outer), _on_device(outer.outer, device))


def _nested(x: JaggedTensor, outer: Layout) -> JaggedTensor:
    if x._layout.groups or x._layout.merged or x._layout.rows != _count(outer):
        raise advice.refusal(
            "splitting the inner rows into rows of rows",
            "while their axis is split, or merged with another",
            f"First give them one axis of their own, which has size {_count(outer)}.",
        )
    nested = nest(x, outer)
    nested._layout = nested._layout.within(outer.outer)
    return nested


def _split(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a reshape that splits the batch axis into outer levels again; None for any other call."""
    name, (x, *given) = name_of(func), (*args, *kwargs.values())
    if name not in ("unflatten", "view", "reshape", "view_as", "reshape_as"):
        return None
    dim, outer = min(x._layout.batch_dims), x._layout.outer
    if name == "unflatten":
        axis, sizes = sorted(given, key=lambda item: isinstance(item, Sequence))
        if positive_dim(axis, x.dim(), name) != dim:
            return None
        if (
            len(sizes) == 2
            and _fit(sizes, [outer.rows, outer.max_len])
            and guard_or_false(x.size(dim) == _count(outer))
        ):
            return _nested(x, outer)
        with torch_private.torch_function_on():
            shape = [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]]
    else:
        with torch_private.torch_function_on():
            shape = list(given[0].shape) if name.endswith("_as") else one_list(*given)
    if len(shape) <= dim or not _fit(shape[:dim], x.shape):
        return None
    # An exported program must also take a batch with as many inner rows as rows, so it goes by the symbols.
    is_exported = torch.compiler.is_exporting()
    counts_rows = is_exported and is_known(shape[dim] == outer.rows)
    if is_exported and not counts_rows and is_known(shape[dim] == _count(outer)):
        return None
    levels = [outer]
    while not _starts_with(shape[dim:], levels[-1], x.dim() - dim):
        if levels[-1].outer is None:
            return None
        levels.append(levels[-1].outer)

    def as_levels() -> Any:
        nested = x
        for level in levels:
            nested = _nested(nested, level)
        with torch_private.torch_function_on():
            return nested.reshape(shape)

    if counts_rows and not is_known(outer.rows == _count(outer)):
        return as_levels()
    if shape[dim] != -1 and not guard_or_false(_count(outer) != 0 and shape[dim] % _count(outer) == 0):
        return as_levels()
    return _one_reading(name, shape, levels, as_levels, lambda: rule(func, *args, **kwargs))


def _fit(sizes: Sequence[int], own: Sequence[int]) -> bool:
    return all(size == -1 or size == other for size, other in zip(sizes, own, strict=False))


def _starts_with(sizes: Sequence[int], level: Layout, rank: int) -> bool:
    if sizes[0] != -1:
        return sizes[0] == level.rows
    return len(sizes) > rank and sizes[1] == level.max_len


def _one_reading(name: str, shape: Sequence[int], levels: Sequence[Layout], *readings: Any) -> Any:
    """The first size could count the rows or the inner rows. Mostly the other sizes allow only one of them."""
    results: list[Any] = []
    for reading in readings:
        results.append(None)
        with contextlib.suppress(ValueError, NotImplementedError):
            results[-1] = reading()
    split, whole = results
    if split is None or whole is None or getattr(whole, "_layout", levels[0]).groups:
        return split
    if -1 in shape[:1] or all(level.max_len == 1 for level in levels):  # then both have the same values in each row
        return split if len(split._layout.ragged) > len(whole._layout.ragged) else whole
    raise ValueError(
        f"{name}: in {list(shape)}, {levels[-1].rows} could count the rows or the inner rows, as there are as many; "
        "use unflatten, which names the axis that it splits"
    )
