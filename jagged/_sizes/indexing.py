"""Slices, indices, splits and pads of a JaggedTensor by sizes that differ from row to row."""

import itertools
import operator
import weakref
from typing import Any

import torch

from jagged._ops import levels as level_ops
from jagged._rules.generic.lengths import ALL, measured_layout
from jagged._rules.shape.slicing import cut, linked_cut, span_in_rows
from jagged._sizes import dense_parts
from jagged._sizes.each_row import require_size
from jagged._sizes.forms import NUMBERS, spelled_out
from jagged._sizes.lifting import lifted, measured_axis, number_on_rows
from jagged._sizes.uses import Use, as_number, batch_of, call_again, marked_shape
from jagged._structure import levels, offsets_cache
from jagged._structure.ambiguity import Batch, mark_batch, origin_of, set_origin
from jagged._structure.formula import Formula, Length, formula_of
from jagged._structure.layout import Ragged
from jagged._tensor import copied_views, watch
from jagged._tensor.autograd import unwrap
from jagged._tensor.sizes import RaggedSize, leaves_of, replaced
from jagged._tensor.tables import PerRow, Table, as_table
from jagged._tensor.tensor import JaggedTensor, wrap
from jagged._tensor.views import read_only

_getitem = torch.Tensor.__getitem__


def own_size(x: JaggedTensor, dim: int) -> Formula:
    return formula_of(Length(x._layout.axis_at(dim), None))


def is_whole(x: JaggedTensor, dim: int, where: slice) -> bool:
    """Whether this is `:T` along the axis that T was read from."""
    starts_at_0 = not any(map(_is_for_each_row, (where.start, where.step))) and not where.start
    is_own = type(where.stop) is RaggedSize and dim in x._layout.ragged_dims and where.stop.formula == own_size(x, dim)
    return starts_at_0 and where.step in (None, 1) and is_own


def _can_cut(x: Any, dim: int) -> bool:
    return isinstance(x, JaggedTensor) and dim in x._layout.ragged_dims and not x._layout.is_nested


def _on_host(use: Use, item: Any) -> Any:
    if type(item) is PerRow:
        values = [*map(operator.index, item._versions)]
        return torch.tensor([values[choice] for choice in item._choices], dtype=torch.int64, device="cpu")
    return require_size(use, item).formula.on_host() if type(item) in NUMBERS else item if item is None else int(item)


def _lengths(axis: Ragged) -> torch.Tensor:
    return offsets_cache.host_copy(axis.offsets).diff()


def _window(op: str, x: JaggedTensor, dim: int, first: torch.Tensor, count: torch.Tensor, bound: int) -> JaggedTensor:
    """A copy of `count` positions from `first` on in each row, with zeros outside the row."""
    layout, axis = levels.along(x._layout, dim), measured_axis(op, count, bound, x.device)
    inner = wrap(level_ops.spread(unwrap(x), x._layout, layout), levels.segments(layout))
    for outer in layout.ragged[-2::-1]:  # each position of which is a row of `inner`
        repeats = _lengths(outer)
        first, count = first.repeat_interleave(repeats), count.repeat_interleave(repeats)
        if len(layout.ragged) > 2:
            raise layout.refusal(op, "by a ragged size")
    values = unwrap(cut(inner, first, *measured_layout(inner, count)))
    return wrap(values, levels.with_ragged(op, layout, (*layout.ragged[:-1], axis), layout.ragged_dims))


def _sliced(use: Use, x: JaggedTensor, dim: int, where: slice) -> JaggedTensor:
    use.rows()
    first, count = span_in_rows(_lengths(x._layout.axis_at(dim)), _on_host(use, where.start), _on_host(use, where.stop))
    is_measured = PerRow in (type(where.start), type(where.stop))
    bound = 0 if is_measured else len(range(x.size(dim))[where.start : where.stop])
    bound = max(bound, int(count.max()) if len(count) else 0)
    if x._layout.is_sequences:
        return linked_cut(x, first, count, bound)
    return read_only(_window(use.name, x, dim, first, count, bound), x, "it is a copy that stands for a slice")


def _is_for_each_row(entry: Any) -> bool:
    return type(entry) in NUMBERS or isinstance(entry, (Table, PerRow))


def index(use: Use) -> Any:
    """`x[...]` and assignment to it."""
    x, given, *value = use.args
    if isinstance(x, (Table, PerRow)) or not use.has_batch:
        return NotImplemented
    placed = spelled_out(x.dim(), given)
    entries = [as_number(entry) for _, entry in placed]
    for place, (dim, entry) in enumerate(placed):
        if type(entry) is slice and any(map(_is_for_each_row, leaves_of([entry]))):
            if not _can_cut(x, dim) or _is_for_each_row(entry.step):
                return NotImplemented
            x, entries[place] = (
                x if is_whole(x, dim, entry) else _sliced(use, x, dim, entry),
                slice(None, None, entry.step),
            )
        elif type(entry) in (list, tuple) and any(map(_is_for_each_row, leaves_of(entry))):
            return NotImplemented
        elif type(entry) is RaggedSize and _can_cut(x, dim):
            back = entry.formula.plus(own_size(x, dim).times(-1))
            entries[place] = back.constant if not back.terms and back.constant < 0 else entry
    if any(map(_is_for_each_row, entries)) and not _lift_indices(use, x, placed, entries):
        return NotImplemented
    if value and _is_for_each_row(value[0]):
        if (batch := batch_of(region := call_again(_getitem, x, tuple(entries)))) is None:
            return NotImplemented
        value = [_lifted(use, value[0], x, x.dtype, batch[0] - region.dim())]
    copy = copied_views.entry_of(use.args[0], value[0]) if value else None
    if copy is not None and copy.source() is use.args[0] and _spelling(copy.index) == _spelling(given):
        copy.settle()  # as in `x[:, T // 2] += 1`
        value = [value[0].clone()]
    result = call_again(use.func, x, tuple(entries), *map(as_number, value))
    is_view = not any(isinstance(entry, (torch.Tensor, list)) for _, entry in placed)
    if use.tables and not value and not is_view:
        return _as_table_if_all_true(result)
    return _as_column(use, result) if is_view and any(map(torch.is_tensor, entries)) else result


def _as_table_if_all_true(mask: Any) -> Any:
    """A tokenizer's mask, read at a table of key positions. As a table too, it keeps the mask of pairs that it goes
    into from being written out for each row, and attention fused. Reads the device, as checking the index did.
    """
    if type(mask) is not JaggedTensor or mask.dtype is not torch.bool or not mask._layout.is_sequences:
        return mask
    if not (offsets_cache.is_readable(mask._offsets) and mask._values.numel() and mask._values.all()):
        return mask
    (batch, ragged), shape = mask._layout.axes, marked_shape(mask)
    ones = mask._values.new_ones([1 if dim == batch else int(size) for dim, size in enumerate(shape)])
    return as_table(ones, {batch: Batch(mask._layout.rows, mask._layout.rows), ragged: shape[ragged]})


def _spelling(index: Any) -> list[Any]:
    return [
        leaf.formula if type(leaf) is RaggedSize else id(leaf) if torch.is_tensor(leaf) else leaf
        for leaf in leaves_of([index])
    ]


def _as_column(use: Use, result: Any) -> Any:
    """A plain copy that stands for a view. Of a JaggedTensor it is watched, as `x[:, 0]` is."""
    base, given = use.args[:2]
    if type(result) is not torch.Tensor or not isinstance(base, JaggedTensor):
        return dense_parts.linked(use, result)
    column = copied_views.watch(base, result)
    if (copy := copied_views.entry_of(base, column)) is not None:
        copy.source = weakref.ref(base)
        copy.index = replaced(given, lambda leaf: leaf.leased(None) if type(leaf) is RaggedSize else leaf)
    set_origin(column, origin_of(result))
    return column


def in_kept_table(use: Use) -> Any:
    """A table from an earlier call serves as a dense tensor wherever it is read by places counted from its start."""
    table = use.args[0]
    if type(table) is not Table or not all(watch.later_pass(table._axes[dim].made_in) for dim in table._ragged_dims):
        return NotImplemented
    entries = {dim: entry for dim, entry in spelled_out(table.dim(), use.args[1]) if entry is not None}
    if not all(_is_from_start(entries.get(dim)) for dim in table._ragged_dims):
        return NotImplemented
    return call_again(_getitem, table._dense, use.args[1])


def _is_from_start(entry: Any) -> bool:
    if type(entry) is slice:
        return _is_from_start(entry.start or 0) and _is_from_start(entry.stop)
    if type(entry) is RaggedSize:
        return bool((entry.formula.on_host() >= 0).all())
    if isinstance(entry, torch.Tensor):
        parts = entry._versions if type(entry) is PerRow else [entry._values if type(entry) is JaggedTensor else entry]
        return entry.dtype is not torch.bool and all(bool((part >= 0).all()) for part in parts)
    return isinstance(entry, int) and entry >= 0


def _lifted(use: Use, item: Any, x: torch.Tensor, dtype: torch.dtype, place: int) -> torch.Tensor:
    rows = use.rows()
    return (
        number_on_rows(item, x.device, dtype, place) if type(item) in NUMBERS else lifted(use.name, item, rows, place)
    )


def _lift_indices(use: Use, x: torch.Tensor, placed: list[tuple[int, Any]], entries: list[Any]) -> bool:
    """Give the batch axis to indices that lack it, if another index has it or picks the rows."""
    tensors = {place: entry for place, entry in enumerate(entries) if isinstance(entry, torch.Tensor)}
    if any(entry.dtype is torch.bool for entry in tensors.values()):
        return False
    if (batch := batch_of(x)) is not None and batch[1].size != batch[1].rows:
        return False
    rank = max([entry.dim() for entry in tensors.values()], default=0)
    places = [found[0] - entry.dim() for entry in tensors.values() if (found := batch_of(entry)) is not None]
    picks = next(
        (place for place, (dim, entry) in enumerate(placed) if batch and dim == batch[0] and entry is not None), None
    )
    if not places and picks in tensors and not _is_for_each_row(entries[picks]) and len(entries[picks]) == use.rows():
        entries[picks] = _as_row_numbers(use, entries[picks])
        places = [-entries[picks].dim()]
    own = [place for place, entry in enumerate(entries) if _is_for_each_row(entry)]
    is_alone = tensors.keys() <= {*own} and list not in map(type, entries)
    if not places and picks is not None and entries[picks] == ALL and own == [picks + 1] and is_alone:
        places, rows = [-1 - rank], use.rows()
        entries[picks] = mark_batch(torch.arange(rows, device=x.device).view(rows, *[1] * rank), rows)
    if not places:
        return False
    if picks in tensors and not _are_all_rows(entries[picks], use.rows()):
        raise use.refusal("beside rows that are picked in another order", "Pick the rows first, and read their sizes.")
    for place in own:
        if type(entries[place]) in NUMBERS:
            require_size(use, entries[place])
        entries[place] = _lifted(use, entries[place], x, torch.int64, places[0])
    return True


def _as_row_numbers(use: Use, picks: torch.Tensor) -> torch.Tensor:
    """For `arange(n)` with a plain n, which only its values tell from another order. Reads the device."""
    rows = use.rows()
    if not (offsets_cache.is_readable(picks) and picks.flatten().tolist() == [*range(rows)]):
        raise use.refusal("beside rows that are picked by numbers of unknown origin", "Pick them with torch.arange(B).")
    set_origin(numbers := picks.view_as(picks), {0: Batch(rows, rows, holds_row_numbers=True)})
    return numbers


def _are_all_rows(picks: torch.Tensor, rows: int) -> bool:
    batch = batch_of(picks)
    return batch is not None and batch[1].holds_row_numbers and batch[1].size == rows


def split(use: Use) -> Any:
    x, sizes, dim = use.args[0], use.step.argument(1, "split_size", "split_size_or_sections", "split_sizes"), 0
    if not isinstance(x, JaggedTensor) or not _can_cut(x, dim := use.step.argument(2, "dim", default=0) % x.dim()):
        return NotImplemented
    use.rows()
    lengths = _lengths(x._layout.axis_at(dim))
    if not isinstance(sizes, (list, tuple)):  # a row that gives fewer parts is empty in the last ones
        parts = -(-lengths // _on_host(use, sizes).clamp(min=1))
        sizes = [sizes] * max(int(parts.max()) if len(parts) else 0, 1)
    elif (wrong := (lengths != _on_host(use, sum(sizes))).nonzero()).numel():
        raise ValueError(f"split: the sizes do not add up to the length of row {int(wrong[0])}")
    cuts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(_sliced(use, x, dim, slice(*pair)) for pair in cuts)


def tensor_split(use: Use) -> Any:
    x, places = use.args[0], use.step.argument(1, "indices")
    if not (isinstance(places, (list, tuple)) and _can_cut(x, dim := use.step.argument(2, "dim", default=0) % x.dim())):
        return NotImplemented
    cuts = itertools.pairwise([None, *places, None])
    return tuple(call_again(_getitem, x, (*[ALL] * dim, slice(*pair))) for pair in cuts)


def pad(use: Use) -> Any:
    x, sizes = use.args[0], [*use.step.argument(1, "pad")]
    mode, value = use.step.argument(2, "mode", default="constant"), use.step.argument(3, "value")
    dims = sorted({x.dim() - 1 - place // 2 for place, size in enumerate(sizes) if type(size) in NUMBERS})
    if mode != "constant" or _is_for_each_row(value) or not all(_can_cut(x, dim) for dim in dims) or not dims:
        return NotImplemented
    use.rows()
    for dim in dims:
        pair = slice(start := 2 * (x.dim() - 1 - dim), start + 2)
        lengths, (left, right) = _lengths(x._layout.axis_at(dim)), (_on_host(use, size) for size in sizes[pair])
        window = dim, torch.zeros_like(lengths) - left, lengths + left + right, x.size(dim) + sum(map(int, sizes[pair]))
        padded, sizes[pair] = _window("pad", x, *window), (0, 0)
        if value:
            is_real = _window("pad", wrap(x._values.new_ones(x._values.shape, dtype=torch.bool), x._layout), *window)
            padded = wrap(unwrap(padded).masked_fill(~is_real._values, value), padded._layout)
        x = padded
    return call_again(use.func, x, [*map(int, sizes)], value=value) if any(sizes) else x
