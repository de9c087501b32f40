"""Where sliding windows lie in their rows, as launchers and references both know it.

Op               A window's result
"convolve"       the sum of its values times a filter `[C, 1, size]` for each channel, plus a bias
"mean"           the mean of its values
"padded_mean"    the same, where the padding counts as zeros
"max"            the largest value, and its tap. As in torch the first wins, or the last NaN
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from jagged_kernels.common.tokens import rows_of


class Taps(NamedTuple):
    """Tap t of a row's window w is at position `w * stride + t * dilation - before` of that row, for t below `size`."""

    offsets: torch.Tensor
    window_offsets: torch.Tensor
    total: int
    window_total: int
    max_len: int
    max_windows: int
    size: int
    stride: int
    dilation: int
    before: int

    def reaching(self) -> range:
        """The taps that can reach a value. An exported program has no bounds to go by."""
        if type(self.max_len) is not int or type(self.max_windows) is not int:
            return range(self.size)
        low = -(((self.max_windows - 1) * self.stride - self.before) // self.dilation)
        return range(max(low, 0), min((self.max_len - 1 + self.before) // self.dilation + 1, self.size))

    def tap_dtype(self) -> torch.dtype:
        return torch.uint8 if self.size <= 256 else torch.int64

    def windows(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each window: the position of its tap 0, and its row's first token and length."""
        row = rows_of(self.window_offsets, self.window_total)
        # One more row, of no positive length, takes the windows that unchecked offsets leave over.
        bounds = torch.nn.functional.pad(self.offsets.long().clamp(0, self.total), (0, 1))
        number = torch.arange(self.window_total, device=row.device) - self.window_offsets.index_select(0, row)
        return number * self.stride - self.before, bounds.index_select(0, row), bounds.diff().index_select(0, row)

    def tokens(self, windows: tuple[torch.Tensor, ...] | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        """Each tap that can reach a value, with its token for every window, which is `total` in the padding."""
        first, start, length = windows or self.windows()
        for tap in self.reaching():
            position = first + tap * self.dilation
            yield tap, (start + position).masked_fill_((position < 0) | (position >= length), self.total)
