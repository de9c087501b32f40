"""What the operators that index or rearrange rows share: new layouts, checks of lengths, and finding tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops import padding
from jagged._ops.backend import launchers_for
from jagged._ops.copy_rows import Runs
from jagged._ops.indices import inverse_offsets
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.offsets_cache import require_readable, upload
from jagged._structure.validation import layout_from_host
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, build
from jagged_kernels.common.operands import RowSlice

ALL = slice(None)


def host_offsets(op: str, x: JaggedTensor) -> torch.Tensor:
    """The offsets on the CPU. Reads the device the first time."""
    return offsets_cache.host_copy(require_readable(op, x._offsets))


def lengths_to_measure(op: str, x: JaggedTensor) -> torch.Tensor:
    """The int64 lengths from which `measured_layout` is to get new ones: the host's, or a compiler's fake ones."""
    offsets = x._offsets
    return (offsets.long() if offsets_cache.is_measured_in_graph(offsets) else host_offsets(op, x)).diff()


def measured_layout(x: JaggedTensor, lengths: torch.Tensor, max_len: int | None = None) -> tuple[Layout, int]:
    """The layout and total of rows of these lengths, with the axes of `x`. Reads them if they are on a device.

    A compiled graph needs `max_len`. It reads the total if `fullgraph` lets it, and otherwise breaks here.
    """
    if max_len is not None and offsets_cache.is_measured_in_graph(lengths):
        return _traced_layout(x, lengths, max_len)
    host = offsets_cache.running_sums(lengths.cpu())
    total = int(host[-1])
    dtype = offsets_cache.dtype_for(x._layout.offsets, total)
    layout = layout_from_host(host, total, x.device, max_len, "lengths", dtype)
    offsets_cache.lined_up(layout.offsets, x._layout.offsets)
    return layout.moved(*x._layout.axes), total


def _traced_layout(x: JaggedTensor, lengths: torch.Tensor, max_len: int) -> tuple[Layout, int]:
    offsets, dtype = offsets_cache.running_sums(lengths), x._layout.offsets.dtype
    dynamo_private.fix_if_tiny(max_len)
    total = dynamo_private.read_size(offsets[-1])
    dynamo_private.assume(dtype is torch.int64 or total < 2**31)
    return sequences(offsets.to(dtype), x._layout.rows, max_len, x._layout.axes), total


def derived_layout(x: JaggedTensor, change: Callable[[torch.Tensor], torch.Tensor], total: int, max_len: int) -> Layout:
    """The layout of rows whose lengths are `change(x.lengths())` and add up to `total`. Reads nothing."""
    dynamo_private.fix_if_tiny(max_len)

    def combine(parents: Any, dtype: torch.dtype) -> torch.Tensor:
        return offsets_cache.running_sums(change(parents[0].diff().long())).to(dtype)

    offsets = offsets_cache.derive(combine, [x._offsets], offsets_cache.dtype_for(x._layout.offsets, total))
    return sequences(offsets, offsets.size(0) - 1, max_len, x._layout.axes)


def only_axis(x: JaggedTensor, dim: int) -> JaggedTensor:
    """Sequences with the lengths that `x` has along the ragged axis `dim`, for checks that read no values."""
    return build(x._values if len(x._layout.ragged) == 1 else x._layout.axis_at(dim).blank, levels.only(x._layout, dim))  # type: ignore[arg-type]


def require_lengths(op: str, x: JaggedTensor, least: int, need: str, rows: slice = ALL) -> None:
    """Raise unless these rows have `least` values, which `need` asks for. Reads the device the first time."""
    offsets = x._offsets
    if least <= 0:
        return
    if not offsets_cache.is_readable(offsets):
        torch_private.assert_on_device(
            (offsets.diff()[rows] >= least).all(), f"{op}: an index is out of range for a row"
        )
        return
    if offsets_cache.shortest_row(offsets) >= least:
        return
    lengths = offsets_cache.host_copy(offsets).diff()
    if (short := (lengths[rows] < least).nonzero()).numel():
        row = range(x._layout.rows)[rows][int(short[0])]
        raise _out_of_range(op, need, row, int(lengths[row]))


def _out_of_range(op: str, need: str, row: int, length: int) -> IndexError:
    return IndexError(f"{op}: {need} is out of range for row {row}, which has length {length}")


def missing_row(op: str, row: int, rows: int) -> IndexError:
    return IndexError(f"{op}: row {row} is out of range for a JaggedTensor of {rows} rows")


def locate(op: str, offsets: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, wrap: bool) -> torch.Tensor:
    """The token at each of `positions` in each of `rows`, which broadcast. Negative ones count back if `wrap`.

    Checking them reads the device once, or only the first time if both are on the CPU.
    """
    device, count, readable = offsets.device, offsets.size(0) - 1, offsets_cache.is_readable(offsets)
    if readable and rows.is_cpu and positions.is_cpu:
        offsets = offsets_cache.host_copy(offsets)
    rows, positions = rows.to(offsets.device, torch.int64), positions.to(offsets.device, torch.int64)
    row = torch.where(rows < 0, rows + count, rows) if wrap else rows
    row = row.masked_fill((row < 0) | (row > count), count)  # an empty row past the last
    starts = offsets[row]
    lengths = offsets[(row + 1).clamp(max=count)] - starts
    wanted = torch.where(positions < 0, positions + lengths, positions) if wrap else positions
    missing = (wanted < 0) | (wanted >= lengths)
    if not readable:
        torch_private.assert_on_device(~missing.any(), f"{op}: an index is out of range for its row")
    elif missing.any():
        first = tuple(missing.nonzero()[0].tolist())
        given, found, position, length = (int(t.expand_as(missing)[first]) for t in (rows, row, positions, lengths))
        raise missing_row(op, given, count) if found == count else _out_of_range(op, f"index {position}", found, length)
    return upload(starts + wanted, device)


def for_each_token(per_row: torch.Tensor, offsets: torch.Tensor, total: int) -> torch.Tensor:
    return per_row.index_select(0, inverse_offsets(offsets, total))


def positions_in(offsets: torch.Tensor, total: int) -> torch.Tensor:
    """0, 1, 2, ... in each row, as int64 `[total]`."""
    return torch.arange(total, device=offsets.device) - for_each_token(offsets, offsets, total)


def window(x: JaggedTensor, layout: Layout, total: int, first: torch.Tensor | int) -> tuple[Runs, Runs]:
    """The runs that fill each row of `layout` from position `first` of that row of `x` on, and the runs back."""
    old, new = x._offsets, layout.offsets
    first = upload(first, old.device) if isinstance(first, torch.Tensor) else first
    return Runs(total, new, old[:-1].long() + first, old), Runs(x._values.size(0), old, new[:-1].long() - first, new)


def sliced_rows(op: str, x: JaggedTensor, where: RowSlice, max_len: int) -> tuple[Layout, Runs, Runs]:
    """The layout of the same positions of each row, with the runs as `window` gives them. For real offsets.

    One launch, and no upload. The total takes a read the first time, unless `where` overhangs.
    """
    old, layout, old_total = x._offsets, x._layout, x._values.size(0)
    growth, slope = where.stop - where.start, where.stop_from_end - where.start_from_end
    if not where.clamps:
        total = slope * old_total + growth * layout.rows
    elif slope >= 0 and offsets_cache.shortest_row(require_readable(op, old)) >= abs(where.start) + abs(where.stop):
        total = max(slope * old_total + growth * layout.rows, 0)
    else:
        total = int(_sliced_on_host(where, [host_offsets(op, x)])[-1])
    with offsets_cache.counting_edits():
        new, starts = launchers_for(old).slice_rows_fwd(old, where, offsets_cache.dtype_for(old, total))
    offsets_cache.as_derived(new, functools.partial(_sliced_on_host, where), [old])
    (there, back), sliced = starts.unbind(), sequences(new, layout.rows, max_len, layout.axes)
    return sliced, Runs(total, new, there, old), Runs(old_total, old, back, new)


def _sliced_on_host(where: RowSlice, parents: Sequence[torch.Tensor], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return launchers_for(parents[0], has_kernel=False).slice_rows_fwd(parents[0], where, dtype)[0]  # type: ignore[no-any-return]


def one_for_each_value(op: str, x: JaggedTensor, operand: torch.Tensor, name: str) -> torch.Tensor:
    """An operand without features as `[total]`: jagged on the same rows, or dense as it would meet `[B, j]`."""
    total, layout = x._values.size(0), x._layout
    if isinstance(operand, JaggedTensor):
        layout.require_same_rows(operand._layout, op)
        if all(size == 1 for size in operand._values.shape[1:]):
            return unwrap(operand).reshape(total)
    elif operand.dim() <= 2:
        rows, columns = (1, 1, *operand.shape)[-2:]
        if rows in (1, layout.rows) and (columns == 1 or columns >= layout.max_len):
            dense = operand.to(x.device).expand(layout.rows, max(columns, layout.max_len))
            return padding.from_dense(dense, x._offsets, total, "right")
    raise ValueError(
        f"{op}: {name} must have one entry for each value, as a jagged or dense [{layout.rows}, {layout.max_len}], "
        f"but its shape is {list(operand.shape)}"
    )
