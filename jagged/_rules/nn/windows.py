"""Run a sliding-window operator on all rows at once, by laying them on one line with gaps between them.

Each gap holds the padding of the rows beside it, and each row starts on a multiple of the stride. So the dense
operator, called once on the line, computes every window of every row. It also computes a few windows that reach
across a gap, which are left out of the result. The line is longer than the values by a constant for each row.
Where that would make most of it gaps, the operator goes by `_ops/taps.py` instead.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_memory_for
from jagged._base.dynamo_private import guard_or_false, guard_or_true
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.indices import inverse_offsets
from jagged._ops.library import needs_history
from jagged._rules.generic.lengths import lengths_to_measure, measured_layout
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import larger
from jagged._tensor.rule_table import name_of
from jagged._tensor.tensor import JaggedTensor
from jagged_kernels.common.taps import Taps
from jagged_kernels.common.tokens import per_token

_SMALL_GAP = 8  # so usual layers put no guard on a compiled graph
_LARGE_GAP = 128  # decides alone where a graph cannot know the total
_SMALL_LINE = 1 << 20  # elements, which one dense call handles sooner than a few calls for each tap
_MOST_GROWTH = 3  # how much longer than the values or the result the line may be


def one_integer(func: Any, name: str, given: Any, least: int) -> int:
    """An option of a 1-D operator, which torch takes bare or in a sequence."""
    value, *others = given if isinstance(given, (list, tuple)) and given else [given]
    if others or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name_of(func)}: {name} must be one integer, at least {least}, but it is {given}")
    return value


def two_integers(func: Any, name: str, given: Any, least: int) -> tuple[int, int]:
    """An option of a 2-D operator, for which one integer stands for both axes."""
    values = list(given) if isinstance(given, (list, tuple)) else [given]
    if len(values) not in (1, 2) or any(not hasattr(value, "__index__") or value < least for value in values):
        raise ValueError(f"{name_of(func)}: {name} must be one or two integers, at least {least}, but it is {given}")
    return values[0], values[-1]


def require_long_rows(func: Any, x: JaggedTensor, least: int, need: str, unless_empty: bool = False) -> None:
    """Raise for a row of fewer than `least` values, as torch does on it alone. Reads the device the first time."""
    is_readable = offsets_cache.is_readable(x._offsets)
    if least <= unless_empty or (is_readable and offsets_cache.shortest_row(x._offsets) >= least):
        return
    lengths = (offsets_cache.host_copy(x._offsets) if is_readable else x._offsets).diff()
    is_short = (lengths < least) & (lengths > 0) if unless_empty else lengths < least
    if not is_readable:
        torch_private.assert_on_device(~is_short.any(), f"{name_of(func)}: a row is too short for {need}")
    elif (short := is_short.nonzero()).numel():
        row = int(short[0])
        raise ValueError(
            f"{name_of(func)}: row {row} has length {int(lengths[row])}, but {need} needs at least {least}; pad the "
            f"rows with F.pad, or leave out the short ones with x[x.lengths() >= {least}]"
        )


def resized(
    func: Any, x: JaggedTensor, change: Callable[[torch.Tensor], torch.Tensor], bound: int
) -> tuple[Layout, int]:
    """The layout and total of rows whose lengths are `change(x.lengths())`. Reads the device the first time."""
    lengths = change(lengths_to_measure(name_of(func), x))
    if offsets_cache.is_measured_in_graph(lengths):
        return measured_layout(x, lengths, larger(bound, 0))
    # The host has the lengths now, and one small upload costs it less than the launches that would repeat them.
    total, old = int((host := offsets_cache.running_sums(lengths))[-1]), x._layout
    offsets = offsets_cache.from_host(host, x.device, offsets_cache.dtype_for(old.offsets, total))
    offsets_cache.lined_up(offsets, old.offsets)
    return sequences(offsets, old.rows, larger(bound, 0), old.axes), total


def _spaced(offsets: torch.Tensor, room: int) -> torch.Tensor:
    """As int64, for rows that are each longer by `room`."""
    return offsets.add(torch.arange(offsets.size(0), device=offsets.device), alpha=room)


def _grown(x: JaggedTensor, growth: int) -> tuple[Layout, int]:
    """The layout and total of rows that are each longer by `growth`. Reads nothing."""
    old, total = x._layout, x._values.size(0) + x._layout.rows * growth
    dynamo_private.fix_if_tiny(bound := old.max_len + growth)
    dtype = offsets_cache.dtype_for(old.offsets, total)
    offsets = offsets_cache.derive(lambda parents, dtype: _spaced(parents[0], growth).to(dtype), [x._offsets], dtype)
    return sequences(offsets, old.rows, bound, old.axes), total


def _starts(offsets: torch.Tensor, shift: int) -> torch.Tensor:
    return offsets[:-1].long() + shift if shift else offsets[:-1]


def is_mostly_gaps(x: JaggedTensor, results: int, gap: int, span: int, scale: int = 1) -> bool:
    """Whether the line of `x`, with `scale` places for each, would be far longer than both the values and `results`."""
    if max(gap * scale, span - 1) <= _SMALL_GAP:
        return False
    total, channels = x._values.size(0), math.prod(x._values.shape[1:])
    places = (total + x._layout.rows * gap) * scale + span
    decide = guard_or_true if gap * scale > _LARGE_GAP else guard_or_false
    is_long = decide((places > _MOST_GROWTH * total) & (places * channels > _SMALL_LINE))
    return is_long and decide(places > _MOST_GROWTH * results)


def taps_between(
    values: tuple[Layout, int], windows: tuple[Layout, int], size: int, stride: int, dilation: int, before: int
) -> Taps:
    """Each side is a layout with its total."""
    (layout, total), (window_layout, window_total) = values, windows
    bounds = layout.max_len, window_layout.max_len
    return Taps(layout.offsets, window_layout.offsets, total, window_total, *bounds, size, stride, dilation, before)


class Line:
    """The rows of `x`, each in a slot that starts on a multiple of `stride` and has `gap` or more places to spare."""

    def __init__(self, x: JaggedTensor, gap: int, stride: int = 1) -> None:
        self.offsets, self.total, self.stride = x._offsets, x._values.size(0), stride
        # Rounding down after adding the most that it can take away needs no running sum, and bounds the length.
        room = gap + stride - 1
        self.used = self.total + x._layout.rows * room
        self.slots = _spaced(self.offsets, room)  # where each starts, in strides
        if stride != 1:
            self.slots //= stride

    def lay(self, values: torch.Tensor, shift: int, spare: int) -> torch.Tensor:
        """`values [total, *F]` among zeros `[N, *F]`: each row `shift` places into its slot, then `spare` more."""
        require_memory_for(self.used + spare, values)
        slots = self.slots if self.stride == 1 else self.slots * self.stride
        if not torch_private.is_recording():
            size = _rounded_up(self.used + spare, self.stride)
        else:  # `graphed` follows sums of sizes and numbers that were read, but no rounding
            size = self.used + spare if self.stride == 1 else (int(self.slots[-1]) + spare + 1) * self.stride
        there = Runs(size, slots, _starts(self.offsets, -shift), self.offsets)
        return copy_runs(values, there, Runs(self.total, self.offsets, _starts(slots, shift)))

    def pick(self, outputs: torch.Tensor, layout: Layout, total: int, scale: int = 1, shift: int = 0) -> torch.Tensor:
        """The values of `layout` out of `outputs`, which has `scale` places for each stride of the line."""
        slots, offsets = self.slots if scale == 1 else self.slots * scale, layout.offsets
        back = Runs(outputs.size(0), slots, _starts(offsets, -shift), offsets)
        return copy_runs(outputs, Runs(total, offsets, _starts(slots, shift)), back)


def _rounded_up(size: int, stride: int) -> int:
    """At most 1/16 more. cuDNN and oneDNN make a plan for each size they meet, and every batch would bring one."""
    if type(size) is not int:  # a compiled graph would be specific to the remainder
        return (size + stride - 1) // stride * stride
    unit = 1 << max(size.bit_length() - 5, 0)
    return -(-size // unit) * unit


class Window(NamedTuple):
    """A window that covers `span` places, and moves by `stride` along a row padded `before` and `after`."""

    span: int
    stride: int
    before: int
    after: int
    ceil_mode: bool = False  # also count a last window that overhangs, unless it starts in the padding
    skips_empty_rows: bool = False  # even if their padding would hold a window

    def _gap(self) -> int:
        return self.before + self.after + (self.stride - 1 if self.ceil_mode else 0)

    def line(self, x: JaggedTensor) -> Line:
        return Line(x, self._gap(), self.stride)

    def suits_line(self, x: JaggedTensor, total: int) -> bool:
        """For a result of this total."""
        return not is_mostly_gaps(x, total, self._gap() + self.stride - 1, self.span)

    def taps(self, x: JaggedTensor, layout: Layout, total: int, dilation: int) -> Taps:
        """For a result of this layout and total."""
        if self.number(0) > 0:
            require_memory_for(total, x._values)
        size = (self.span - 1) // dilation + 1
        return taps_between((x._layout, x._values.size(0)), (layout, total), size, self.stride, dilation, self.before)

    def covers_all(self, dilation: int) -> bool:
        """Whether one tap is sure to read every value of every row."""
        return self.stride == 1 and self.before // dilation * dilation + self.after >= self.span - 1

    def uncovered(self, x: JaggedTensor, dilation: int) -> torch.Tensor:
        """Bool `[total]`: the values that no tap of any window reads."""
        offsets, total = x._offsets, x._values.size(0)
        stride, dilation, span = int(self.stride), int(dilation), int(self.span)
        common = math.gcd(stride, dilation)
        period = stride // common  # taps this far apart read the same values
        inverse = pow(dilation // common, -1, period)

        def build() -> torch.Tensor:
            row = inverse_offsets(offsets, total)
            bounds = F.pad(offsets.long(), (0, 1))  # one more row takes the values that unchecked offsets leave over
            place = torch.arange(self.before, self.before + total, device=row.device) - bounds.index_select(0, row)
            last_start = ((self.number(bounds.diff()) - 1) * stride).index_select(0, row)
            # The first tap that the last window brings far enough, then the next one that is in step with the stride.
            tap = ((place - last_start).clamp(min=0) + dilation - 1) // dilation
            reach = (tap + (place // common * inverse + tap * (period - 1)) % period) * dilation
            return (place % common != 0) | (reach > place) | (reach >= span)

        return (
            build()
            if torch_private.is_traced(x._values)
            else offsets_cache.cached(offsets, (self, dilation, total), build)
        )

    def number(self, length: Any) -> Any:
        """How many windows a row has, for a length or a tensor of them. Below 1 if it is too short."""
        extra = self.before + self.after - self.span + self._overhang() + self.stride
        return (length + extra if extra else length) // self.stride

    def _overhang(self) -> int:
        """The last start may overhang by less than a stride, and lies before the padding on the right."""
        return min(self.stride - 1, self.span - self.after - 1) if self.ceil_mode else 0

    def require_one_in_each_row(self, func: Any, x: JaggedTensor) -> None:
        """Unless the window keeps the lengths, which takes no read, and leaves an empty row as it is."""
        if self.stride != 1 or self.number(0) != 0:
            require_long_rows(func, x, self._shortest_row(), "the window")

    def _shortest_row(self) -> int:
        return max(self.span - self.before - self.after - self._overhang(), 1)

    def lay(self, x: JaggedTensor, values: torch.Tensor, weight: Any, dilation: int = 1) -> tuple[Line, torch.Tensor]:
        """The line of `x` and its `values` on it, for an operator that multiplies each window by `weight`, if any."""
        if weight is not None and needs_history(weight) and not self.covers_all(dilation):
            # The windows that are left out have a gradient of 0, which times a NaN would still reach the weight.
            values = values.masked_fill(per_token(self.uncovered(x, dilation), values), 0)
        line = self.line(x)
        return line, line.lay(values, self.before, self.span)

    def result(self, func: Any, x: JaggedTensor) -> tuple[Layout, int]:
        """The layout and total of one value for each window. Of rows that are too short, only empty ones pass."""
        if self.stride == 1 and self.number(0) == 0:
            return x._layout, x._values.size(0)
        if self.stride == 1 and self.number(0) > 0 and not self.skips_empty_rows:
            return _grown(x, self.number(0))

        def lengths(old: torch.Tensor) -> torch.Tensor:
            if is_readable and offsets_cache.shortest_row(x._offsets) > 0:
                return self.number(old)  # type: ignore[no-any-return]
            counts = self.number(old).clamp(min=0)
            return counts * (old > 0) if self.skips_empty_rows else counts

        require_long_rows(func, x, self._shortest_row(), "the window", unless_empty=True)
        is_readable = offsets_cache.is_readable(x._offsets)
        return resized(func, x, lengths, self.number(x.max_len))
