"""Twin of `jagged_kernels.copy.cat_rows`."""

from collections.abc import Iterator, Sequence

import torch

from jagged_kernels.common.tokens import put, run_tokens, suit_runs, take


def _destinations(offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """For each part, where its tokens stand in the joined values."""
    last = sum(inverse.size(0) for inverse in inverses) - 1
    row_cursor = torch.stack(list(offsets)).sum(0)
    for part_offsets, inverse in zip(offsets, inverses, strict=True):
        if suit_runs(part_offsets, inverse.size(0)):
            yield run_tokens(row_cursor[:-1], part_offsets, inverse.size(0)).clamp_(0, last)
        else:
            moved = (row_cursor - part_offsets).index_select(0, inverse)
            yield moved.add_(torch.arange(inverse.size(0), device=inverse.device)).clamp_(0, last)
        row_cursor[:-1] += part_offsets.diff()


def cat_rows_fwd(
    parts: Sequence[torch.Tensor], offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> torch.Tensor:
    joined = parts[0].new_empty((sum(part.size(0) for part in parts), *parts[0].shape[1:]))
    for part, destination in zip(parts, _destinations(offsets, inverses), strict=True):
        put(joined, destination, part)
    return joined


def cat_rows_bwd(
    joined: torch.Tensor, offsets: Sequence[torch.Tensor], inverses: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return [take(joined, source) for source in _destinations(offsets, inverses)]
