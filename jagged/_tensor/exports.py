"""Sequences in other libraries' forms. Each function takes their `values` and the layout of their `rows`."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from jagged._base import dynamo_private, optional, torch_private
from jagged._structure import nesting, offsets_cache
from jagged._structure.layout import Layout
from jagged._structure.offsets_cache import require_readable, upload
from jagged._tensor.rows import dense_rows, without_batch

# By the name that pyarrow prints.
ARROW_DTYPES = {"bool": torch.bool, "halffloat": torch.float16, "float": torch.float32, "double": torch.float64} | {
    name: getattr(torch, name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}

# Nested tensors combine only if their offsets are one object. So rows that came from one go back on its offsets, and
# all other rows of equal lengths get the same copy.
in_nested_use: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_by_contents: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


def _checked_offsets(op: str, values: torch.Tensor, rows: Layout) -> torch.Tensor:
    """The offsets on the CPU. Even with `check=False` they must be valid, as other libraries index with them."""
    offsets = require_readable(op, rows.current_offsets(values))
    host = offsets_cache.host_copy(offsets)
    offsets_cache.check_rows(
        offsets, values.size(0), rows.max_len, f"offsets given to {op}", offsets_cache.known(offsets)
    )
    return host


def _misplaced_axes(op: str, values: torch.Tensor, rows: Layout, expected: str) -> ValueError:
    return ValueError(
        f"{op}: expected {expected}, but in {rows.shape(values.shape[1:])} the batch and ragged axes are {rows.axes}; "
        f"call movedim({rows.axes}, {tuple(range(len(rows.axes)))}) first"
    )


@dynamo_private.disable
def to_arrow(values: torch.Tensor, rows: Layout) -> Any:
    pa = optional.require("pyarrow", "arrow", "to_arrow")
    if rows.axes != tuple(range(len(rows.axes))):
        raise _misplaced_axes("to_arrow", values, rows, "[B, j, *F]")
    if rows.is_nested:
        inner = to_arrow(values, nesting.inner(rows).removing([0]))
        return _arrow_lists(pa, inner, rows.ragged[0].blank, nesting.outer(rows))  # type: ignore[arg-type]
    if values.dtype not in ARROW_DTYPES.values():
        way_out = "torch.view_as_real(x)" if values.is_complex() else "x.float()"
        raise ValueError(f"to_arrow: Arrow has no type for {values.dtype}; convert {way_out} instead")
    # A copy: Arrow's arrays must not change, and `share_memory_`, as in a queue, would free the memory under one.
    values = values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    array = pa.array(values.view(-1).numpy())
    for dim in reversed(range(1, values.dim())):
        kind = pa.list_(array.type, values.size(dim))  # `from_arrays` would crash on a size of 0
        array = pa.Array.from_buffers(kind, math.prod(values.shape[:dim]), [None], children=[array])
    return _arrow_lists(pa, array, values, rows)


def _arrow_lists(pa: Any, array: Any, values: torch.Tensor, rows: Layout) -> Any:
    offsets = _checked_offsets("to_arrow", values, rows).to(rows.offsets.dtype, copy=True)
    lists = pa.ListArray if offsets.dtype is torch.int32 else pa.LargeListArray
    return lists.from_arrays(offsets.numpy(), array)


@dynamo_private.disable
def to_nested(values: torch.Tensor, rows: Layout, layout: torch.layout) -> torch.Tensor:
    if layout not in (torch.jagged, torch.strided):
        raise ValueError(f"to_nested: layout must be torch.jagged or torch.strided, not {layout}")
    batch, ragged = rows.axes
    if batch != 0:
        raise _misplaced_axes("to_nested", values, rows, "the batch axis first")
    host = _checked_offsets("to_nested", values, rows)
    if layout is torch.strided:
        each = [without_batch(row, rows) for row in dense_rows(values, rows, range(rows.rows))]
        return torch.nested.as_nested_tensor(each, dtype=values.dtype, device=values.device, layout=layout)
    offsets = rows.offsets
    if id(offsets) not in in_nested_use:
        offsets = offsets_cache.cached(offsets, "nested", lambda: _common_offsets(offsets, host))
    # Without the extreme lengths torch reads them from the device, or pads each row to the total.
    shortest, longest = map(int, host.diff().aminmax()) if rows.rows else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        values.movedim(0, ragged - 1), offsets, jagged_dim=ragged, min_seqlen=shortest, max_seqlen=longest
    )


def _common_offsets(offsets: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    key = offsets.device, torch_private.stream_of(offsets), tuple(host.tolist())
    common = _by_contents.get(key)
    if common is None or offsets_cache.known(common).edited:
        common = _by_contents[key] = offsets_cache.from_host(host, offsets.device)
        in_nested_use[id(common)] = common
    return common


def packing(starts: torch.Tensor, lengths: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows of falling, positive lengths: which value each packed place takes, and the rows at each step."""
    batch_sizes = lengths.bincount().flip(0).cumsum(0).flip(0)[1:]
    total = int(lengths.sum())
    sizes, starts = upload(batch_sizes, device), upload(starts, device)
    steps = torch.repeat_interleave(sizes, output_size=total)
    ranks = torch.arange(total, device=device) - (sizes.cumsum(0) - sizes)[steps]
    return starts[ranks] + steps, batch_sizes


@dynamo_private.disable
def to_packed(values: torch.Tensor, rows: Layout) -> PackedSequence:
    if sorted(rows.axes) != [0, 1]:
        raise _misplaced_axes("to_packed", values, rows, "[B, j, *F] or [j, B, *F]")
    host = _checked_offsets("to_packed", values, rows)
    lengths, order = host.diff().sort(descending=True, stable=True)
    if not host[-1]:
        raise ValueError("to_packed: a PackedSequence needs a value, but there are no rows that have one")
    if lengths[-1] == 0:
        filled = "x[x.lengths() > 0]" if rows.axes[0] == 0 else "x[:, x.lengths() > 0]"
        raise ValueError(
            f"to_packed: a PackedSequence needs a value in every row, but row {int(host.diff().argmin())} is empty; "
            f"pass the JaggedTensor itself to the recurrent layer, or pack {filled}"
        )
    places, batch_sizes = packing(host[order], lengths, values.device)
    orders = upload(torch.stack([order, order.argsort()]), values.device)
    return PackedSequence(values.index_select(0, places), batch_sizes, *orders)
