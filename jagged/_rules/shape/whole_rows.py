"""Whole rows: one as a view, all as a list, and several as a new batch."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_memory_for
from jagged._ops import rearrange
from jagged._ops.backend import launchers_for
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._rules.generic.lengths import derived_layout, missing_row
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, implements
from jagged._structure import nesting, offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.offsets_cache import require_readable, upload
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.rows import dense_rows, jagged_rows, without_batch
from jagged._tensor.rule_table import Builtin
from jagged._tensor.tensor import JaggedTensor, wrap_result
from jagged._tensor.views import aliases_of


def span_of(x: JaggedTensor, index: int) -> tuple[int, int]:
    """Where row `index` starts and stops. Reads the device only if the offsets have no host copy yet."""
    rows, offsets = x._layout.rows, x._offsets
    if not -rows <= index < rows:
        raise missing_row("index", index, rows)
    index %= rows
    if not torch_private.is_traced(offsets):
        start, stop = offsets_cache.host_copy(offsets)[index : index + 2].tolist()
        return start, stop
    start, length = (
        dynamo_private.read_size(offsets[index]),
        dynamo_private.read_size(offsets[index + 1] - offsets[index]),
    )
    dynamo_private.assume(start + length <= x._values.size(0))
    return start, start + length


def in_logical_order(x: JaggedTensor, row: torch.Tensor) -> torch.Tensor:
    batch, ragged = x._layout.axes
    position = ragged - (batch < ragged)
    return row.movedim(0, position) if position else row


def row_of(x: JaggedTensor, index: int) -> torch.Tensor:
    start, stop = span_of(x, index)
    return in_logical_order(x, x.values().narrow(0, start, stop - start))


def rows_of(x: JaggedTensor) -> tuple[torch.Tensor, ...]:
    """For one batch axis that is not merged."""
    layout = x._layout
    layout.require_current(x._values)
    if layout.is_nested:
        return tuple(
            aliases_of(x, [values], own)[0] for values, own in jagged_rows(unwrap(x), layout, range(layout.rows))
        )
    return tuple(without_batch(row, layout) for row in dense_rows(x._stored_values(), layout, range(layout.rows)))


@implements("tolist", route=FUNCTION, takes=ANY)
def tolist(func: Any, x: JaggedTensor) -> list[Any]:
    """One nested list for each row, within a list for each axis of groups."""
    x._layout.require_current(x._values)
    return _lists(unwrap(x).detach(), x._layout)


def _lists(values: torch.Tensor, layout: Layout) -> list[Any]:
    if layout.is_nested:
        ordered = rearrange.AsRows("tolist", layout, values.shape)
        values, layout = ordered.forward(values), ordered.layout
        inner = _lists(values, nesting.inner(layout).removing(layout.batch_dims))
        ends = offsets_cache.host_copy(layout.ragged[0].offsets).tolist()
        rows = [inner[start:stop] for start, stop in itertools.pairwise(ends)]
    else:
        values, layout = rearrange.in_logical_order("tolist", values, layout)
        rows = [without_batch(row, layout).tolist() for row in dense_rows(values.cpu(), layout, range(layout.rows))]
    for depth, size in reversed(list(enumerate(layout.groups))[1:]):
        rows = [rows[size * k : size * (k + 1)] for k in range(math.prod(layout.groups[:depth]))]
    return rows


@implements("_local_scalar_dense", "_is_any_true", "_is_all_true", route=DISPATCH, derivative=Builtin.ABSENT, takes=ANY)
def of_all_values(func: Any, x: JaggedTensor) -> Any:
    """`item`, and the tests by which anomaly detection and `torch.distributions` check a tensor."""
    return func(x._values)


def plan_picks(
    op: str, x: JaggedTensor, index: torch.Tensor, wrap: bool, with_takers: bool = False
) -> tuple[Layout, Runs, torch.Tensor | None]:
    """The layout and runs of the rows `index [K]`; and if asked, and no row repeats, which pick took each row.

    Reads three numbers from the device, or nothing if the host has both the index and the offsets.
    """
    old, layout = require_readable(op, x._offsets), x._layout
    host = offsets_cache.known(old).host_if_known() if index.device != old.device else None
    if host is None:
        tally, starts, takers = launchers_for(old).pick_rows_fwd(old, index.to(old.device), wrap, with_takers)
    else:
        tally, starts, takers = launchers_for(host, has_kernel=False).pick_rows_fwd(host, index, wrap, with_takers)
    with offsets_cache.counting_edits():
        sums = tally.cumsum(0)
        offsets = sums[:-2]
    total, with_missing, with_repeats = sums[-3:].tolist()
    if with_missing != total:
        index = index.long()
        raise missing_row(op, int(index[(index < -layout.rows * wrap) | (index >= layout.rows)][0]), layout.rows)

    dtype = offsets_cache.dtype_for(old, total)
    if host is not None:
        parts = [offsets, starts] if takers is None else [offsets, starts, takers]
        with offsets_cache.counting_edits():  # in one upload
            sent, starts, *rest = upload(torch.cat(parts), old.device).unsafe_split_with_sizes([*map(len, parts)])
            offsets, host, takers = sent.to(dtype), offsets, rest[0] if rest else None
        offsets_cache.track(offsets).host = host
    elif dtype is not torch.int64:
        offsets = offsets_cache.copied(offsets, torch.Tensor.int)
    offsets_cache.track(offsets)
    offsets_cache.rearranged(offsets, lambda numbers: numbers[index.cpu().long()], old)
    picked = sequences(offsets, index.size(0), layout.max_len, layout.axes)
    return picked, Runs(total, offsets, starts), takers if with_repeats == total else None


def runs_back(x: JaggedTensor, runs: Runs, takers: torch.Tensor) -> Runs:
    """A row that nobody took starts at the end of the picks, and so reads zeros."""
    return Runs(x._values.size(0), x._offsets, runs.offsets.index_select(0, upload(takers, x.device)))


def pick_rows(op: str, x: JaggedTensor, index: torch.Tensor, wrap_negatives: bool) -> JaggedTensor:
    """A copy of the rows `index [K]`."""
    values = unwrap(x)
    layout, runs, takers = plan_picks(op, x, index, wrap_negatives, values.requires_grad)
    require_memory_for(runs.total, values)
    return wrap_result(copy_runs(values, runs, None if takers is None else runs_back(x, runs, takers)), layout)


def reorder_rows(x: JaggedTensor, order: Callable[[torch.Tensor], torch.Tensor], times: int = 1) -> JaggedTensor:
    """The rows as `order` arranges any vector `[B]`, using each `times` times. Reads nothing."""
    total = x._values.size(0) * times
    layout = derived_layout(x, order, total, x._layout.max_len)
    offsets_cache.rearranged(layout.offsets, order, x._offsets)
    runs, back = Runs(total, layout.offsets, order(x._offsets[:-1]).contiguous()), None
    if times == 1 and is_recorded(x):
        rows = torch.arange(layout.rows, device=x.device)
        back = runs_back(x, runs, rows.scatter(0, order(rows), rows))
    return wrap_result(copy_runs(unwrap(x), runs, back), layout)
