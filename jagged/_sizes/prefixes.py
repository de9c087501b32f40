"""Calls that keep their tables prefixes of themselves, and so run once, at the bounds."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.torch_private import plain_size
from jagged._sizes import dense_parts
from jagged._sizes.follow import can_follow, follow
from jagged._sizes.follow_sizes import ends_with_row
from jagged._sizes.forms import EXPANSIONS, NUMBERS, RESHAPES, Step
from jagged._sizes.lifting import dense_on_rows
from jagged._sizes.uses import Use, as_number
from jagged._structure.ambiguity import Batch, mark_batch, origin_of
from jagged._tensor.sizes import BatchSize, RaggedSize
from jagged._tensor.tables import Axes, Table, as_table

_CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.device})
_PLAIN, _MOST_PLANS = (torch.Tensor, torch.nn.Parameter), 4096
_plans: dict[Any, tuple[int, ...]] = {}  # the ragged axes of the result


def keeps_target(step: Step) -> bool:
    """Whether an edit leaves its target a table with the same axes."""
    target = step.forms[0]
    if not target.table_dims or (torch_private.edits_form(step.name) and step.name != "requires_grad_"):
        return False
    axes = follow(step, target.shape, forgets=False)
    return axes is not None and axes.keys() == target.axes.keys()


def _form_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, RaggedSize] | None:
    """All that `follow` goes by, and the one ragged size in the call. None if it has several, or anything unusual."""
    form, found = [func, *kwargs], []
    for item in (*args, *kwargs.values()):
        form.append(type(item))
        for leaf in item if type(item) is tuple else (item,):
            if (kind := type(leaf)) is slice and leaf.start is leaf.step is None:
                form.append(kind)
                kind = type(leaf := leaf.stop)
                if kind is int:
                    return None
            if kind is RaggedSize:
                found.append(leaf)
                form.append(kind)
            elif kind in _CONSTANTS:
                form += kind, kind is float or leaf
            elif kind is Table or (kind in _PLAIN and not origin_of(leaf)):
                form += leaf.dtype, *[size == 1 for size in plain_size(leaf)]
                form.append(kind is Table and leaf._ragged_dims)
                found += leaf._axes.values() if kind is Table else ()
            else:
                return None
    if not found or type(size := found[0]) is not RaggedSize or size.formula.length is None:
        return None
    is_alone = all(
        type(other) is RaggedSize and (other.formula, other.value) == (size.formula, size.value) for other in found[1:]
    )
    return (tuple(form), size) if is_alone and size.value > 1 else None


def planned(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`at_bounds` for a form of call that was seen to only hand its size on, as most calls on tables do."""
    if (found := _form_of(func, args, kwargs)) is None or (dims := _plans.get(found[0])) is None:
        return NotImplemented
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError):
        return NotImplemented
    if type(result) is not torch.Tensor or any(result.size(dim) != found[1].value for dim in dims):
        return NotImplemented
    return _noting_cut(as_table(result, dict.fromkeys(dims, found[1])), args[0] if args else None)


def _keep_plan(use: Use, table: Any) -> None:
    goes_by_sizes = use.name in EXPANSIONS or use.name in RESHAPES
    if goes_by_sizes or type(table) is not Table or (found := _form_of(use.func, use.args, use.kwargs)) is None:
        return
    if all(type(label) is RaggedSize and label.formula == found[1].formula for label in table._axes.values()):
        if len(_plans) >= _MOST_PLANS:  # as an integer argument may be a counter
            _plans.clear()
        _plans[found[0]] = table._ragged_dims


def _noting_cut(table: Any, source: Any, is_sliced: bool = False) -> torch.Tensor:
    if type(table) is Table and isinstance(source, torch.Tensor) and torch_private.share_storage(table, source):
        table._is_cut = type(source) is not Table or source._is_cut or is_sliced
    return table  # type: ignore[no-any-return]


def at_bounds(use: Use) -> Any:
    step, has_batch = use.step, use.has_batch
    if use.name in ("all", "any") and len(use.leaves) == 1:  # what holds for a whole table holds for each prefix
        result = use.func(use.args[0])
        return result if bool(result) == (use.name == "all") else NotImplemented
    if "out" in use.kwargs or not can_follow(step):
        return NotImplemented

    def at_bound(item: Any) -> Any:
        if type(item) is BatchSize and not has_batch and (use.name in EXPANSIONS or use.name in RESHAPES):
            return 1
        return item.value if type(item) in NUMBERS else as_number(item)

    if use.is_edit:
        return use.run(at_bound) if keeps_target(step) and not use.args[0]._is_cut else NotImplemented
    try:
        result = use.run(at_bound)
    except (RuntimeError, IndexError, ValueError):  # it may yet hold for each row
        return NotImplemented
    results = result if isinstance(result, tuple) else (result,)
    labels = [follow(step, x.shape) if isinstance(x, torch.Tensor) else None for x in results]
    if None in labels:
        return NotImplemented
    labelled = [_labelled(use, x, axes, has_batch) for x, axes in zip(results, labels, strict=True)]  # type: ignore[arg-type]
    if isinstance(result, tuple):
        return type(result)(labelled)
    _keep_plan(use, labelled[0])
    return labelled[0]


def _labelled(use: Use, x: torch.Tensor, axes: Axes, has_batch: bool) -> torch.Tensor:
    if any(x is operand for operand in use.tensors):
        return x
    batch = [dim for dim, label in axes.items() if type(label) is Batch]
    if batch and has_batch:
        ragged, rows = {dim: label for dim, label in axes.items() if dim not in batch}, use.rows()
        if not ragged:
            return mark_batch(x, rows, batch[0])
        result: torch.Tensor = dense_on_rows(use.name, x, batch[0], ragged)
        return dense_parts.linked(use, result) if use.name == "__getitem__" else result
    table = as_table(x, {dim: label for dim, label in axes.items() if dim not in batch or x.size(dim) == 1})
    is_sliced = use.name == "__getitem__" and ends_with_row(use.step.forms[0], use.step.args[1])
    return _noting_cut(table, use.tensors[0] if use.tensors else None, is_sliced)
