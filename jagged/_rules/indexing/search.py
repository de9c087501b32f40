"""`searchsorted` and `unique` along the ragged axis.

Each replaces the values by their ranks among those of all rows. A key of row and rank then keeps the rows apart, so
that one call of torch's operator serves all of them.
"""

import math
from typing import Any

import torch

from jagged._base.checks import positive_dim
from jagged._ops.indices import inverse_offsets
from jagged._rules.generic.dims import axis_name
from jagged._rules.generic.lengths import for_each_token, measured_layout
from jagged._rules.indexing.gather import as_values, gather, like, shared_layout
from jagged._rules.registry import FUNCTION, RAGGED_AXES, implements
from jagged._structure.offsets_cache import require_readable
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap


@implements("searchsorted", route=FUNCTION, takes=RAGGED_AXES)
def searchsorted(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The result has the form of the values that are sought. Other calls than these go to the fallback."""
    call = Call(func, args, kwargs)
    boundaries, sought, sorter = call["sorted_sequence"], call["input"], call["sorter"]
    layouts = [x._layout for x in (boundaries, sought) if isinstance(x, JaggedTensor)]
    if not (layouts and all(own.is_sequences and own.axes[1] == boundaries.dim() - 1 for own in layouts)):
        raise unsupported(func, "unless the last axis is the only ragged one")
    if not isinstance(sought, torch.Tensor):
        raise ValueError("searchsorted: a number is sought only in a vector; give it for each row, as a tensor [B, 1]")
    layout = shared_layout(func, -1, [boundaries, sought])
    if boundaries.shape[:-1] != sought.shape[:-1]:
        raise ValueError(
            f"searchsorted: {list(boundaries.shape)} and {list(sought.shape)} may differ only in the last size"
        )
    if sorter is not None:
        boundaries = gather(func, boundaries, -1, sorter)
    (edges, offsets), (values, own) = (as_values(func, x, layout) for x in (boundaries, sought))
    total, count, width = edges.size(0), values.size(0), math.prod(values.shape[1:])
    lines, queries = (x.detach().reshape(x.size(0), width).T.contiguous() for x in (edges, values))
    if lines.is_floating_point():  # a NaN would mislead the search for every row
        lines = lines.masked_fill(lines.isnan(), math.inf)
    ordered, rows = lines.sort().values, inverse_offsets(own, count).long()
    keys = torch.searchsorted(ordered, lines) + inverse_offsets(offsets, total).long() * (total + 1)
    ranks = torch.searchsorted(ordered, queries, right=call["right"], side=call["side"])
    found = torch.searchsorted(keys, ranks + rows * (total + 1)) - offsets[rows]
    return like(sought, found.T.reshape(values.shape).to(torch.int32 if call["out_int32"] else torch.int64), layout)


@implements("unique unique_consecutive", route=FUNCTION)
def unique(func: Any, x: JaggedTensor, **options: Any) -> Any:
    """Each row's own along the ragged axis, and with no `dim` those of all values. Reads the device."""
    op, layout, dim = name_of(func), x._layout, options.get("dim")
    require_readable(op, layout.offsets)
    if dim is None and op == "unique":
        results = func(unwrap(x), **options)
        return (results[0], wrap(results[1], layout), *results[2:]) if options.get("return_inverse") else results
    if dim is None or positive_dim(dim, x.dim(), op) != layout.axes[1]:
        raise unsupported(
            func, "other than along the ragged axis" if dim is None else axis_name(layout, [dim % x.dim()])
        )
    values, total = unwrap(x).detach(), x._values.size(0)
    lines = values.reshape(total, math.prod(values.shape[1:]))
    ranks = func(lines, return_inverse=True, dim=None if lines.size(1) == 1 or not total else 0)[1].reshape(total)
    keys, inverse, counts = func(x.inverse_offsets().long() * total + ranks, return_inverse=True, return_counts=True)
    tokens = torch.arange(total, device=x.device)
    firsts = torch.empty_like(keys).scatter_reduce_(0, inverse, tokens, "amin", include_self=False)
    starts = torch.searchsorted(keys, torch.arange(layout.rows + 1, device=x.device) * total)
    distinct = measured_layout(x, starts.diff())[0]
    results = [wrap(values.index_select(0, firsts), distinct)]
    if options.get("return_inverse"):
        results.append(wrap(inverse - for_each_token(starts, layout.offsets, total), layout.moved(0, 1)))
    if options.get("return_counts"):
        results.append(wrap(counts, distinct.moved(0, 1)))
    return results[0] if len(results) == 1 else tuple(results)
