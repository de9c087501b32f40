"""`x[...]` on structures other than sequences: first the rows, then the features, then one ragged axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import rearrange
from jagged._rules.generic.lengths import ALL, only_axis, require_lengths
from jagged._rules.indexing.index_tensors import assign
from jagged._rules.indexing.parse import Entries, is_integer, is_mask
from jagged._rules.lowering import Declaration, Effect, batch, lower, nested
from jagged._rules.lowering.results import standing_for_view
from jagged._rules.shape.slicing import checked_slice, is_whole
from jagged._structure.factors import factors_of
from jagged._structure.offsets_cache import require_readable
from jagged._structure.size import contiguous_strides
from jagged._tensor import dispatch
from jagged._tensor.autograd import unwrap
from jagged._tensor.inplace import mutate
from jagged._tensor.rows import dense_rows, jagged_rows, without_batch
from jagged._tensor.rule_table import name_of
from jagged._tensor.tensor import JaggedTensor, build, wrap
from jagged._tensor.views import aliases_of
from jagged._tensor.write_back import linked

Pick = Callable[[Any, torch.Tensor, Any], torch.Tensor]  # the same on sequences


def getitem(func: Any, x: Any, entries: Entries, pick: Pick) -> torch.Tensor:
    if not isinstance(x, JaggedTensor):
        return _look_up(func, x, entries)
    if x._layout.is_sequences and not any(is_mask(entry) or batch.is_split(entry) for _, entry in entries):
        return pick(func, x, tuple(entry for _, entry in entries))  # integers with several ragged axes
    layout, op = x._layout, name_of(func)
    layout.require_current(x._values)
    tensors = [(axis, entry) for axis, entry in entries if isinstance(entry, torch.Tensor)]
    if layout.is_nested and (picked := _inner_rows(func, x, entries, pick)) is not None:
        return picked
    if (
        len(layout.ragged) > 1
        and len(tensors) == 1
        and is_mask(tensors[0][1])
        and isinstance(tensors[0][1], JaggedTensor)
    ):
        return x.values()[_marks(func, x, entries)]
    for place, (axis, entry) in enumerate(entries):
        is_dense_mask = is_mask(entry) and not isinstance(entry, JaggedTensor) and entry.dim() > 1
        if is_dense_mask and set(range(axis, axis + entry.dim())) <= set(layout.batch_dims):
            if entry.shape != x.shape[axis : axis + entry.dim()]:
                raise IndexError(f"{op}: the mask {list(entry.shape)} does not match {list(x.shape)} at axis {axis}")
            picks = enumerate(entry.nonzero(as_tuple=True), axis)
            return getitem(func, x, [*entries[:place], *picks, *entries[place + 1 :]], pick)
    chosen = _chosen(op, x, entries)
    on_rows = {axis: entry for axis, entry in chosen.items() if axis in layout.batch_dims}
    is_simple = not any(
        isinstance(entry, JaggedTensor) or (is_mask(entry) and entry.dim() != 1) for _, entry in tensors
    )
    if on_rows and is_simple and all(axis in on_rows for axis, _ in tensors):
        return _rows(func, x, entries, on_rows)
    if layout.is_nested and on_rows and not any(isinstance(entry, torch.Tensor) for entry in on_rows.values()):
        return _rows(func, x, entries, on_rows)
    if len(tensors) > 1 or not is_simple or any(entry.dim() != 1 for _, entry in tensors) or on_rows:
        operands = [
            item if not isinstance(item, JaggedTensor) else batch.with_one_batch_axis(func, item)
            for item in (x, *(entry for _, entry in entries))
        ]
        if not all(item._layout.is_sequences for item in operands if isinstance(item, JaggedTensor)):
            raise layout.refusal(op, "with index tensors, other than for its rows or one vector for another axis")
        return pick(func, operands[0], tuple(operands[1:]))
    return _within_rows(func, x, entries, chosen, pick)


def _inner_rows(func: Any, x: JaggedTensor, entries: Entries, pick: Pick) -> torch.Tensor | None:
    """For rows of rows: an index that picks inner rows by a mask, or by tensors for the batch and the outer level."""
    head, rest = ([entry for axis, entry in entries if (axis < 2) is wanted] for wanted in (True, False))
    tensors = [entry for entry in head if isinstance(entry, torch.Tensor)]
    if x._layout.axes[:2] != (0, 1) or x._layout.groups or x._layout.merged or any(entry is None for entry in head):
        return None
    if len(head) == 1 and nested.is_nested(mask := head[0]):
        nested.OuterLevel(name_of(func), [x, mask])
        return dispatch.call(torch.Tensor.__getitem__, nested.inner_rows(x), (nested.inner_rows(mask), *rest))  # type: ignore[no-any-return]
    if (
        not tensors
        or is_integer(head[0])
        or not isinstance(head[-1], torch.Tensor)
        or (len(head) == 1 and head[0].dim() != 2)
    ):
        return None
    if any(isinstance(entry, torch.Tensor) for entry in rest):
        if len(tensors) < len(head):
            return None
        numbers = pick(func, nested.table_of(x), tuple(head))
        return dispatch.call(torch.Tensor.__getitem__, nested.inner_rows(x), (numbers, *rest))  # type: ignore[no-any-return]
    part = nested.moved_inner_rows(name_of(func), [x], lambda tables: pick(func, tables[0], tuple(head)))
    if all(entry is ALL for entry in rest):
        return part  # type: ignore[no-any-return]
    return dispatch.call(torch.Tensor.__getitem__, part, (*[ALL] * (part.dim() + 2 - x.dim()), *rest))  # type: ignore[no-any-return]


def _chosen(op: str, x: JaggedTensor, entries: Entries) -> dict[int, Any]:
    """By axis, the entries that are no view of the features."""
    chosen: dict[int, Any] = {}
    for axis, entry in entries:
        if isinstance(entry, slice) and axis in x._layout.axes:
            if not is_whole(where := checked_slice(op, entry), x.size(axis)):
                chosen[axis] = where
        elif isinstance(entry, torch.Tensor) or (entry is not None and axis in x._layout.axes):
            chosen[axis] = entry
    return chosen


def _rows(func: Any, x: JaggedTensor, entries: Entries, chosen: dict[int, Any]) -> torch.Tensor:
    """Index a table of the rows' numbers, take those rows, and apply the rest of the index to them."""
    op = name_of(func)
    require_readable(op, x._layout.starts)
    (rows,), (table,) = batch.row_tables(op, [x])
    dims = sorted(rows._layout.batch_dims)
    advanced = [dim for dim in dims if isinstance(chosen.get(dim), torch.Tensor)]
    if advanced and advanced != list(range(advanced[0], advanced[-1] + 1)):
        raise x._layout.refusal(op, "with index tensors for axes that are not neighbours")
    index = [entry.cpu() if isinstance(entry := chosen.get(dim, ALL), torch.Tensor) else entry for dim in dims]
    numbers = table.view([table.size(dim) for dim in dims])[tuple(index)]
    ranks = {dim: 0 if dim in advanced or is_integer(entry) else 1 for dim, entry in zip(dims, index, strict=True)}
    ranks |= {dim: numbers.dim() - sum(ranks.values()) for dim in advanced[:1]}
    rest = [
        part
        for axis, entry in entries
        for part in ([ALL] * ranks[axis] if entry is not None and axis in ranks else [entry])
    ]
    if numbers.dim() == 0 and x._layout.is_nested:
        ((values, layout),) = jagged_rows(unwrap(rows), rows._layout, [int(numbers)])
        row = aliases_of(x, [values], layout)[0] if _is_view(rows, x) else standing_for_view(x, wrap(values, layout))
        return row if all(entry is ALL for entry in rest) else dispatch.call(torch.Tensor.__getitem__, row, tuple(rest))
    if numbers.dim() == 0:
        values = x._stored_values() if rows._values.size(0) == x._values.size(0) and _is_view(rows, x) else unwrap(rows)
        if values.shape != rows._values.shape:
            values = values.reshape(rows._values.shape)
        (row,) = dense_rows(values, rows._layout, [int(numbers)])
        return standing_for_view(x, without_batch(row, rows._layout)[tuple(rest)])

    values, layout, runs = rearrange.take_rows(op, [(unwrap(rows), rows._layout)], numbers.flatten(), not advanced)
    sizes = iter(numbers.shape)
    layout = batch.with_batch(
        layout,
        factors_of(rows._layout, values.shape[1:]),
        {dim: [next(sizes) for _ in range(ranks[dim])] for dim in dims},
    )
    if advanced:
        part = wrap(values, layout)
    elif not _is_view(rows, x) or x._layout.merged:
        part = standing_for_view(x, wrap(values, layout))  # type: ignore[assignment]
    else:
        part = aliases_of(x, [values], layout)[0] if runs is None else linked(x, wrap(values, layout), runs.tokens)
    return part if all(entry is ALL for entry in rest) else dispatch.call(torch.Tensor.__getitem__, part, tuple(rest))


def _is_view(rows: JaggedTensor, x: JaggedTensor) -> bool:
    return torch_private.share_storage(rows._values, x._values)


def _within_rows(func: Any, x: JaggedTensor, entries: Entries, chosen: dict[int, Any], pick: Pick) -> torch.Tensor:
    basic = [
        ALL if entry is not None and (axis in chosen or axis in x._layout.axes) else entry for axis, entry in entries
    ]
    view: Any = x[tuple(basic)]
    if not chosen:
        return view
    pairs = zip(entries, basic, strict=True)
    kept = [None if entry is None else axis for (axis, _), entry in pairs if not is_integer(entry)]
    # Outer levels come first, since only the inner rows that they keep need to have a position.
    axes = [axis for axis in x._layout.outer_dims if axis in chosen]
    left = [(kept.index(axis), chosen[axis]) for axis in (*axes, *sorted(chosen.keys() - axes, reverse=True))]

    def taken(part: Any) -> Any:
        for step, (dim, entry) in enumerate(left):
            dim -= sum(earlier < dim and is_integer(done) for earlier, done in left[:step])
            if is_integer(entry) and len(part._layout.ragged) > 1 and not part._layout.is_nested:
                rows = only_axis(part, dim)
                require_lengths(
                    name_of(func), rows, entry + 1 if entry >= 0 else -entry, f"index {entry} along axis {dim}"
                )

            def run(operands: Sequence[torch.Tensor], dims: Any, entry: Any = entry) -> torch.Tensor:
                return pick(func, operands[0], (*[ALL] * dims[0], entry))

            if isinstance(part, JaggedTensor):
                part = lower(func, run, [part], [dim], Declaration(effect=Effect.MOVES))
            else:
                part = part[(*[ALL] * dim, entry)]
        return part

    def tokens() -> torch.Tensor:
        count = view._values.size(0)
        numbers = torch.arange(count, device=x.device).view(count, *[1] * (view._values.dim() - 1))
        return taken(build(numbers, view._layout))._values.flatten()  # type: ignore[no-any-return]

    result = taken(view)
    if any(isinstance(entry, torch.Tensor) for _, entry in left):
        return result  # type: ignore[no-any-return]
    if all(isinstance(entry, slice) for _, entry in left):
        return linked(view, result, tokens)
    return standing_for_view(x, result)


def _look_up(func: Any, table: torch.Tensor, entries: Entries) -> JaggedTensor:
    """A dense table at jagged integers, as in `bias[distance]` or `bias[:, distance]`."""
    picks = [(axis, entry) for axis, entry in entries if not isinstance(entry, slice)]
    axis, ids = next(
        (axis, entry) for axis, entry in picks if isinstance(entry, JaggedTensor) and not entry._layout.is_sequences
    )
    if len(picks) > 1 or ids.dtype is torch.bool:
        raise ids._layout.refusal(
            name_of(func), "as an index, other than one of integers into a dense tensor, beside slices"
        )
    found = table[tuple(unwrap(ids) if entry is ids else entry for _, entry in entries)]
    return wrap(found.movedim(axis, 0), ids._layout.inserting(0, axis))


def fitted_marks(func: Any, x: JaggedTensor, entries: Entries) -> JaggedTensor | None:
    """The index, if it is only a jagged mask with the structure of `x`."""
    mask, *others = (entry for _, entry in entries)
    if not (isinstance(mask, JaggedTensor) and is_mask(mask)) or any(entry is not ALL for entry in others):
        return None
    dims = sorted(x._layout.ragged_dims)
    if x._layout.is_nested and mask.dim() <= dims[-1]:  # it marks whole inner rows
        return None
    sizes = ([size for dim, size in enumerate(t.shape[: mask.dim()]) if dim not in dims] for t in (x, mask))
    if sorted(mask._layout.ragged_dims) != dims or next(sizes) != next(sizes):
        raise IndexError(f"{name_of(func)}: the mask {list(mask.shape)} does not match {list(x.shape)}")
    return mask


def _marks(func: Any, x: JaggedTensor, entries: Entries) -> torch.Tensor:
    mask, layout = fitted_marks(func, x, entries), x._in_logical_order()
    if mask is None or layout.axes != tuple(range(len(layout.axes))):
        raise layout.refusal(name_of(func), "with a mask, unless the batch and ragged axes come first")
    shape = [x._total(), *mask.shape[len(layout.axes) :]]
    return rearrange.converted(name_of(func), unwrap(mask), mask._layout, layout, shape)


def setitem(func: Any, x: JaggedTensor, entries: Entries, value: Any, accumulate: bool) -> None:
    """Whatever can be read can be assigned to: the same index finds the numbers of the elements."""
    op, index = name_of(func), tuple(entry for _, entry in entries)
    is_number = not (isinstance(value, torch.Tensor) and value.dim())
    if is_number and not accumulate and (mask := fitted_marks(func, x, entries)) is not None:
        dispatch.call(torch.Tensor.masked_fill_, x, mask[(..., *[None] * (x.dim() - mask.dim()))], value)
    elif not accumulate and not _chosen(op, x, entries):
        assign(dispatch.call(torch.Tensor.__getitem__, x, index), value)
    else:
        shape = x._values.shape
        numbers = build(torch.arange(math.prod(shape), device=x.device).view(shape), x._layout)
        where = dispatch.call(torch.Tensor.__getitem__, numbers, index)
        source = assign(torch.empty_like(where, dtype=x.dtype), value)
        where, source = (unwrap(t) if isinstance(t, JaggedTensor) else t for t in (where, source))
        # Not `unravel_index`, which waits for the device.
        places = tuple(
            where // step % max(size, 1) for step, size in zip(contiguous_strides(shape), shape, strict=True)
        )
        mutate(x, lambda values: values.index_put_(places, source, accumulate), [source])
