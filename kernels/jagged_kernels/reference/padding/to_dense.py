"""Twin of `jagged_kernels.padding.to_dense`."""

import torch

from jagged_kernels.common.tokens import locate_tokens, put, run_tokens, suit_runs, width_of

_WIDE_TOKEN = 192  # bytes: from here, an index of the padding costs less than filling the tokens' places too


def blank(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex, all_fit: bool
) -> torch.Tensor:
    """`[B * columns + 1, *F]` with at least its padding filled. The spare entry is for tokens that have no column."""
    entries, size = (offsets.size(0) - 1) * columns, width_of(values) * values.itemsize
    padding = entries - values.size(0)
    is_wide = size >= _WIDE_TOKEN and size % 8 == 0 and padding < 4 * values.size(0)
    if not (all_fit and is_wide and suit_runs(offsets, values.size(0))):
        return values.new_full((entries + 1, *values.shape[1:]), fill)
    out = values.new_empty(entries + 1, *values.shape[1:])
    row_starts = torch.arange(0, entries + 1, columns, device="cpu")
    starts = row_starts[:-1] if placement == "left" else row_starts[:-1] + offsets.diff()
    put(out, run_tokens(starts, row_starts - offsets, padding), values.new_full(out[:1].shape, fill))
    return out


def to_dense_fwd(
    values: torch.Tensor, offsets: torch.Tensor, columns: int, placement: str, fill: complex
) -> torch.Tensor:
    rows, features = offsets.size(0) - 1, values.shape[1:]
    if not (rows and columns):
        return values.new_empty(rows, columns, *features)
    index, missing = locate_tokens(offsets, None, values.size(0), columns, placement)
    out = blank(values, offsets, columns, placement, fill, missing is None)
    put(out, index if missing is None else index.masked_fill_(missing, rows * columns), values)
    return out.resize_(rows, columns, *features)
