"""Calls that keep their tables prefixes of themselves, and so run once, at the bounds."""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._sizes.follow import can_follow, follow
from jagged._sizes.follow_sizes import ends_with_row
from jagged._sizes.forms import EXPANSIONS, NUMBERS, RESHAPES, Step
from jagged._sizes.lifting import dense_on_rows
from jagged._sizes.uses import Use, as_number
from jagged._structure.ambiguity import Batch, mark_batch
from jagged._tensor.sizes import BatchSize
from jagged._tensor.tables import Axes, Table, as_table


def keeps_target(step: Step) -> bool:
    """Whether an edit leaves its target a table with the same axes."""
    target = step.forms[0]
    if not target.table_dims or (torch_private.edits_form(step.name) and step.name != "requires_grad_"):
        return False
    axes = follow(step, target.shape, forgets=False)
    return axes is not None and axes.keys() == target.axes.keys()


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
    return type(result)(labelled) if isinstance(result, tuple) else labelled[0]


def _labelled(use: Use, x: torch.Tensor, axes: Axes, has_batch: bool) -> torch.Tensor:
    if any(x is operand for operand in use.tensors):
        return x
    batch = [dim for dim, label in axes.items() if type(label) is Batch]
    if batch and has_batch:
        ragged, rows = {dim: label for dim, label in axes.items() if dim not in batch}, use.rows()
        return dense_on_rows(use.name, x, batch[0], ragged) if ragged else mark_batch(x, rows, batch[0])  # type: ignore[no-any-return]
    table = as_table(x, {dim: label for dim, label in axes.items() if dim not in batch or x.size(dim) == 1})
    if type(table) is Table and use.tensors and torch_private.share_storage(x, source := use.tensors[0]):
        is_sliced = use.name == "__getitem__" and ends_with_row(use.step.forms[0], use.step.args[1])
        table._is_cut = type(source) is not Table or source._is_cut or is_sliced
    return table
