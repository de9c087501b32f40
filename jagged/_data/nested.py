"""torch.nested, in its jagged and its strided layout."""

import math
from typing import Any

import torch

from jagged._api.constructors import from_lengths, from_rows
from jagged._base import dynamo_private
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._structure import offsets_cache
from jagged._structure.layout import sequences
from jagged._structure.validation import layout_from_host, with_visible_edits
from jagged._tensor.exports import in_nested_use
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_alias


@dynamo_private.disable
def from_nested(nested: torch.Tensor) -> JaggedTensor:
    """A nested tensor of either layout as a JaggedTensor, with its axes in the same places and with its history.

    The values are shared if the rows lie end to end in memory, and otherwise copied.

    >>> from_nested(torch.nested.nested_tensor([torch.tensor([5, 6]), torch.tensor([7])], layout=torch.jagged)).tolist()
    [[5, 6], [7]]
    """
    if not (isinstance(nested, torch.Tensor) and nested.is_nested):
        raise TypeError(f"from_nested: expected a nested tensor, not {type(nested).__name__}; see jagged.from_dense")
    return _from_jagged(nested) if nested.layout is torch.jagged else _from_strided(nested)


def _from_jagged(nested: Any) -> JaggedTensor:
    ragged = next(dim for dim, size in enumerate(nested.shape) if isinstance(size, torch.SymInt))
    values, lengths = nested.values().movedim(ragged - 1, 0), nested.lengths()
    offsets = with_visible_edits(offsets_cache.usable(nested.offsets(), values.device, "offsets"))
    # Its offsets need not span its values, and with lengths of its own a row may stop short of the next.
    host = offsets_cache.host_copy(offsets)
    starts, sizes = host[:-1], host.diff() if lengths is None else lengths.to("cpu", torch.int64)
    if (outside := ((starts < 0) | (sizes < 0) | (starts + sizes > values.size(0))).nonzero()).numel():
        row = int(outside[0])
        raise ValueError(
            f"from_nested: rows must lie within the {values.size(0)} values, but row {row} starts at "
            f"{int(starts[row])} and has length {int(sizes[row])}"
        )
    packed = offsets_cache.running_sums(sizes)
    first, total = int(host[0]), int(packed[-1])
    if lengths is None and first == 0 and total == values.size(0):
        in_nested_use[id(offsets)] = offsets
        longest = offsets_cache.summarize(offsets, "offsets")[1]
        return wrap_alias(values, sequences(offsets, len(sizes), longest, (0, ragged)))
    layout = layout_from_host(packed, total, values.device, None, "lengths").moved(0, ragged)
    if torch.equal(starts - first, packed[:-1]):
        return wrap_alias(values[first : first + total], layout)
    return wrap(copy_runs(values, Runs(total, layout.offsets, offsets[:-1].long()), None), layout)


def _from_strided(nested: torch.Tensor) -> JaggedTensor:
    if nested.dim() < 2:
        raise ValueError(
            "from_nested: expected rows with at least one axis, but this has none; use torch.stack(nested.unbind())"
        )
    rows = nested.unbind()
    varying = [dim for dim, sizes in enumerate(zip(*(row.shape for row in rows), strict=True)) if len(set(sizes)) > 1]
    if len(varying) > 1:
        raise ValueError(
            f"from_nested: rows may differ along one axis, but these differ along axes {[dim + 1 for dim in varying]}; "
            f"use jagged.from_rows(nested.unbind(), ragged_dims={tuple(varying)})"
        )
    dim = varying[0] if varying else 0
    if dim == 0 and nested.is_contiguous():
        lengths = [row.size(0) for row in rows]
        shape = [sum(lengths), *rows[0].shape[1:]]
        return from_lengths(nested.values()[: math.prod(shape)].view(shape), lengths)
    return from_rows(row.movedim(dim, 0) for row in rows).movedim(1, dim + 1)  # type: ignore[return-value]
