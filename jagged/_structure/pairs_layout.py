"""How flat values `[count, *F]` appear as a tensor with a batch axis and two ragged axes."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from jagged._base import advice as _advice
from jagged._base import torch_private
from jagged._base.checks import require_same_device
from jagged._structure import layout as _layout
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout

T = TypeVar("T")

PAIR_AXES = (0, 1, 2)


def needs_one_axis(what: str, case: str = "", advice: str | None = None) -> NotImplementedError:
    return _advice.refusal(what, case, advice, on_pairs=True)


class Axis(NamedTuple):
    """One of the two ragged axes."""

    offsets: torch.Tensor
    blank: torch.Tensor  # `[total, 0]`: a compiled graph can take the total as symbolic only if it is a tensor's size
    max_len: int
    version: int | None  # of the offsets, when the pairs were counted; None for a compiler's stand-in

    @staticmethod
    def around(offsets: torch.Tensor, blank: torch.Tensor, max_len: int) -> "Axis":
        return Axis(
            offsets, blank, max_len, None if torch_private.is_traced(offsets) else torch_private.version_of(offsets)
        )

    @staticmethod
    def of(offsets: torch.Tensor, total: int, max_len: int) -> "Axis":
        blank = offsets_cache.cached(offsets, ("blank", total), lambda: offsets.new_empty((total, 0)))
        return Axis.around(offsets, blank, max_len)

    @property
    def total(self) -> int:
        return self.blank.size(0)

    def layout(self, axes: tuple[int, int] = STANDARD_AXES) -> Layout:
        """For a tensor that has only this ragged axis."""
        return Layout(self.offsets, self.offsets.size(0) - 1, self.max_len, axes)


class PairLayout(NamedTuple):
    """Row i is a matrix, which lies line after line from `values[pair_offsets[i]]` on.

    `lines` counts its lines, and `columns` the entries of each. Those words describe memory: a transpose changes only
    `axes`, so either may come first in the shape. The other axes of the values are the feature axes, in order.
    """

    pair_offsets: torch.Tensor  # int64 [B + 1]
    rows: int
    count: int  # type: ignore[assignment]
    lines: Axis
    columns: Axis
    axes: tuple[int, int, int] = PAIR_AXES  # the logical positions of the batch axis, the lines and the columns

    @property
    def max_len(self) -> NoReturn:
        """Code for one ragged axis asks for this or for `offsets`, and so cannot go on."""
        raise needs_one_axis("this operator")

    @property
    def offsets(self) -> NoReturn:
        raise needs_one_axis("this operator")

    @property
    def is_transposed(self) -> bool:
        """Whether the ragged axis that varies fastest in memory is the earlier one in the shape."""
        return self.axes[1] > self.axes[2]

    def axis_at(self, dim: int) -> Axis:
        """The ragged axis at logical position `dim`."""
        return (self.lines, self.columns)[self.axes.index(dim, 1) - 1]

    def swapped(self) -> "PairLayout":
        """The same shape, stored column after column."""
        batch, line, column = self.axes
        return PairLayout(self.pair_offsets, self.rows, self.count, self.columns, self.lines, (batch, column, line))

    def running_along(self, dim: int) -> "PairLayout":
        """This layout or its swap: the one in which the ragged axis at `dim` varies fastest."""
        return self if self.axes[2] == dim else self.swapped()

    def by_matrix(self, axes: tuple[int, int] = STANDARD_AXES) -> Layout:
        """The same values with one ragged axis, and a row for each matrix."""
        return Layout(self.pair_offsets, self.rows, self.lines.max_len * self.columns.max_len, axes)

    def by_line(self, axes: tuple[int, int] = STANDARD_AXES) -> Layout:
        """The same values with one ragged axis, and a row for each line of each matrix."""
        return Layout(self.line_starts(), self.lines.total, self.columns.max_len, axes)

    def line_starts(self) -> torch.Tensor:
        """Where each line starts in the values, then the count: int64 `[lines.total + 1]`."""
        lines, total = self.lines.offsets, self.lines.total

        def combine(parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
            heights, widths = (offsets.diff().to(dtype) for offsets in parents)
            return offsets_cache.running_sums(widths.repeat_interleave(heights, output_size=total))

        def build() -> torch.Tensor:
            return offsets_cache.derive(combine, [lines, self.columns.offsets], torch.int64)

        return offsets_cache.cached(self.pair_offsets, ("line starts", offsets_cache.known(lines).serial), build)

    def arrange(self, structural: Iterable[T], features: Iterable[T]) -> list[T]:
        """Put items for the batch axis, the lines and the columns, and for the feature axes, into logical order."""
        items, placed = list(features), dict(zip(self.axes, structural, strict=True))
        for position in sorted(placed):
            items.insert(position, placed[position])
        return items

    def shape(self, features: Iterable[int]) -> list[int]:
        return self.arrange((self.rows, self.lines.max_len, self.columns.max_len), features)

    def features(self, items: Sequence[T]) -> list[T]:
        """Of one item for each logical axis, those of the feature axes."""
        return [item for position, item in enumerate(items) if position not in self.axes]

    def values_dim(self, dim: int) -> int:
        """The axis of the values that holds logical axis `dim`."""
        return 0 if dim in self.axes else 1 + dim - sum(axis < dim for axis in self.axes)

    def moved(self, batch: int, line: int, column: int) -> "PairLayout":
        return self if self.axes == (batch, line, column) else self._replace(axes=(batch, line, column))

    def inserting(self, dim: int, count: int = 1) -> "PairLayout":
        """The layout after `count` feature axes appear at logical position `dim`."""
        return self.moved(*(axis + count * (axis >= dim) for axis in self.axes))

    def removing(self, dims: Sequence[int]) -> "PairLayout":
        """The layout after these feature axes disappear."""
        return self.moved(*(axis - sum(dim < axis for dim in dims) for axis in self.axes))

    def require_current(self) -> None:
        if not torch_private.is_traced(self.pair_offsets) and torch_private.is_capturing(self.pair_offsets):
            raise NotImplementedError(
                "a captured graph cannot use a JaggedTensor with two ragged axes, as a replay may have other lengths "
                "and so another number of pairs; use it outside the capture, or pass its to_dense()"
            )
        for axis in (self.lines, self.columns):
            if axis.version is not None and torch_private.version_of(axis.offsets) != axis.version:
                raise ValueError(
                    "offsets were edited in place after this JaggedTensor with two ragged axes was computed from "
                    "them, which fixed its number of values; compute it again"
                )


def pair_layout(op: str, lines: Layout, columns: Layout, axes: tuple[int, int, int] = PAIR_AXES) -> PairLayout:
    """The layout in which each value of a row of `lines` meets each value of that row of `columns`.

    Their own `axes` play no part. Reads each offsets tensor the first time, and so cannot run inside a graph.
    """
    require_same_device(op, (lines.offsets, columns.offsets))
    if lines.rows != columns.rows:
        raise ValueError(f"{op}: the left has {lines.rows} rows and the right {columns.rows}; both need the same")
    if not (offsets_cache.is_readable(lines.offsets) and offsets_cache.is_readable(columns.offsets)):
        # To torch.compile this error is a graph break.
        raise NotImplementedError(
            f"{op} cannot give a JaggedTensor two ragged axes inside a compiled or captured graph, as the number of "
            "pairs depends on data; call it outside, or compile without fullgraph"
        )
    first, second = _checked_axis(lines), _checked_axis(columns)
    offsets, count = _counted(lines.offsets, columns.offsets)
    return PairLayout(offsets, lines.rows, count, first, second, axes)


def _checked_axis(layout: Layout) -> Axis:
    knowledge = offsets_cache.track(layout.offsets)
    total = offsets_cache.summarize(layout.offsets, "offsets", knowledge)[0]
    _layout.check_rows(layout.offsets, total, layout.max_len, "offsets", knowledge)
    return Axis.of(layout.offsets, total, layout.max_len)


class _Counted(NamedTuple):
    pair_offsets: torch.Tensor
    pairs: int
    stamp: tuple[int, ...]
    watchers: list[Any]


# An entry goes with the first of its two offsets to die: fixed queries may meet new keys at every step.
_counts: dict[tuple[int, int, int], _Counted] = {}


def _counted(lines: torch.Tensor, columns: torch.Tensor) -> tuple[torch.Tensor, int]:
    key, forget = (id(lines), id(columns), torch_private.stream_of(lines)), _counts.pop
    serials = offsets_cache.known(lines).serial, offsets_cache.known(columns).serial
    entry = _counts.get(key)
    if entry is None or entry.stamp != serials:
        host = offsets_cache.running_sums(
            offsets_cache.host_copy(lines).diff() * offsets_cache.host_copy(columns).diff()
        )
        watchers = [weakref.ref(offsets, lambda _: forget(key, None)) for offsets in (lines, columns)]
        entry = _counts[key] = _Counted(offsets_cache.from_host(host, lines.device), int(host[-1]), serials, watchers)
    return entry.pair_offsets, entry.pairs
