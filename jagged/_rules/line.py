"""Run a sliding-window operator on all rows at once, by laying them on one line with gaps between them.

Each gap holds the padding of the rows beside it, and each row starts on a multiple of the stride. So the dense
operator, called once on the line, computes every window of every row. It also computes a few windows that reach
across a gap, which are left out of the result. The line is longer than the values by a constant for each row.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from jagged import _offsets, _torch
from jagged._layout import Layout, larger
from jagged._ops.indices import inverse_offsets
from jagged._routing import name_of, unsupported
from jagged._tensor import JaggedTensor


def one_integer(func: Any, name: str, given: Any, least: int) -> int:
    """An option of a 1-D operator, which torch takes bare or in a sequence."""
    value, *others = given if isinstance(given, (list, tuple)) and given else [given]
    if others or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name_of(func)}: {name} must be one integer, at least {least}, but it is {given}")
    return value


def spread(offsets: torch.Tensor, total: int, starts: torch.Tensor, size: int) -> torch.Tensor:
    """Where each value lies among `size` places if row i begins at `starts[i]`, given for each of the offsets."""
    places = (starts - offsets).index_select(0, inverse_offsets(offsets, total))
    places += torch.arange(total, device=offsets.device)
    return places.clamp_(0, size - 1)  # unchecked offsets could point anywhere


def resized(
    func: Any, x: JaggedTensor, key: Hashable, lengths: Callable[[torch.Tensor], torch.Tensor], bound: int
) -> tuple[Layout, int]:
    """The layout and total of rows whose lengths are `lengths` of those of `x`. Needs the offsets on the host."""

    def running_sums(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return torch.nn.functional.pad(lengths(parents[0].diff().long()).cumsum(0), (1, 0))

    source = x._offsets
    if _torch.is_traced(source):
        offsets = running_sums([source], torch.int64)
        total: Any = offsets[-1].item()
        _torch.assume(total >= 0)
    elif _torch.is_capturing(source):
        raise unsupported(func, "in a captured CUDA graph if it changes the lengths, which it then has to read")
    else:
        _offsets.host_copy(source)
        offsets = _offsets.cached(source, key, lambda: _offsets.derive(running_sums, [source], torch.int64))
        total = int(_offsets.host_copy(offsets)[-1])
    return Layout(offsets, x._layout.rows, larger(bound, 0), x._layout.axes), total


class Line(NamedTuple):
    """The rows of `offsets`, each on a multiple of `stride` and at least `gap` places after the one before."""

    offsets: torch.Tensor
    total: int
    gap: int
    stride: int = 1

    def steps(self) -> torch.Tensor:
        """Where each row starts, and where one more would, in strides: `[B + 1]`."""
        rows = torch.arange(self.offsets.size(0), device=self.offsets.device)
        return (self.offsets + rows * (self.gap + self.stride - 1)) // self.stride

    def lay(self, values: torch.Tensor, shift: int, spare: int, fill: float = 0) -> torch.Tensor:
        """`values [total, C]` as a line `[N, C]`, with each row `shift` places on and `spare` places at the end."""
        size = _rounded_up(self.total + (self.offsets.size(0) - 1) * (self.gap + self.stride - 1) + spare)
        places = _offsets.cached(
            self.offsets,
            ("line", self.total, self.gap, self.stride, shift, size),
            lambda: spread(self.offsets, self.total, self.steps() * self.stride + shift, size),
        )
        return values.new_full((size, values.size(1)), fill).index_copy_(0, places, values)


def _rounded_up(size: int) -> int:
    """At most 1/16 more. cuDNN and oneDNN make a plan for each size they meet, and every batch would bring one."""
    if type(size) is not int:
        return size
    unit = 1 << max(size.bit_length() - 5, 0)
    return -(-size // unit) * unit


def as_image(line: torch.Tensor) -> torch.Tensor:
    """`[N, C]` as `[1, C, 1, N]`. The 2-D operators take that channels-last, where the 1-D ones would copy it."""
    return line[None, None].permute(0, 3, 1, 2)


def from_image(image: torch.Tensor) -> torch.Tensor:
    return image.squeeze((0, 2)).t()


class Window(NamedTuple):
    """A window that covers `span` places, and moves by `stride` along a row padded `before` and `after`."""

    span: int
    stride: int
    before: int
    after: int
    ceil_mode: bool = False  # also count a last window that overhangs, unless it starts in the padding
    skips_empty_rows: bool = False  # even if their padding would hold a window

    def line(self, x: JaggedTensor) -> Line:
        overhang = self.stride - 1 if self.ceil_mode else 0
        return Line(x._offsets, x._values.size(0), self.before + self.after + overhang, self.stride)

    def number(self, length: Any) -> Any:
        """How many windows a row has, for a length or a tensor of them. Below 1 if it is too short."""
        room = length + self.before + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        # The last start may overhang by less than a stride, and lies before the padding on the right.
        return (room + min(self.stride - 1, self.span - self.after - 1)) // self.stride + 1

    def result(self, func: Any, x: JaggedTensor) -> tuple[Layout, int]:
        """The layout and total of one value for each window. A row that is too short comes out empty."""
        if self.stride == 1 and self.number(0) == 0:
            return x._layout, x._values.size(0)
        if self.stride == 1 and self.number(0) > 0 and not self.skips_empty_rows:
            return _lengthened(x, self.number(0))

        def lengths(old: torch.Tensor) -> torch.Tensor:
            counts = self.number(old).clamp(min=0)
            return counts * (old > 0) if self.skips_empty_rows else counts

        return resized(func, x, self, lengths, self.number(x.max_len))


def _lengthened(x: JaggedTensor, extra: int) -> tuple[Layout, int]:
    """With `extra` more values in every row, the total is known without a read."""

    def shifted(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return parents[0] + extra * torch.arange(parents[0].size(0), device=parents[0].device)

    source, (_, rows, bound, axes) = x._offsets, x._layout
    offsets = _offsets.cached(source, ("lengthened", extra), lambda: _offsets.derive(shifted, [source], torch.int64))
    return Layout(offsets, rows, bound + extra, axes), x._values.size(0) + rows * extra
