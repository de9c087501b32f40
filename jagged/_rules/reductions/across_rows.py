"""Reductions down the batch axis, over the rows that reach each position. They cost one sort, and read nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._ops.indices import inverse_offsets
from jagged._rules.generic.lengths import positions_in
from jagged._rules.reductions.along_rows import ALONG_ROWS, reduction
from jagged._structure.layout import Layout, sequences


def across_rows(name: str, values: torch.Tensor, layout: Layout, dims: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """The batch and ragged axes change roles: each position becomes a row, of the values that are there."""
    total = values.size(0)
    rows = inverse_offsets(layout.offsets, total)
    # Unchecked offsets may leave tokens past the last row.
    positions = positions_in(layout.offsets, total).masked_fill(rows == layout.rows, layout.max_len)
    positions, order = positions.sort(stable=True)
    offsets = torch.searchsorted(positions, torch.arange(layout.max_len + 1, device=values.device))
    columns = sequences(offsets, layout.max_len, layout.rows, layout.axes[::-1])
    call = reduction(name, values.index_select(0, order), columns, dims)
    return ALONG_ROWS[name](call._replace(source_rows=rows[order]), *args, **kwargs)
