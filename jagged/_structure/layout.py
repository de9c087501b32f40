"""How flat values `[count, *F]` appear as a tensor with batch axes and ragged axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from jagged._base import advice, torch_private
from jagged._base.checks import require_same_device
from jagged._structure import offsets_cache

T = TypeVar("T")

STANDARD_AXES = (0, 1)


class Ragged(NamedTuple):
    """One ragged axis: a length for each row, or for each item of its parent."""

    offsets: torch.Tensor
    bound: int
    total: int | None = None  # None if it is the only one, whose total is the number of values
    parent: int | None = None  # for rows of rows, the level whose items have these lengths
    version: int | None = None  # of the offsets, when the values of several axes were counted
    blank: torch.Tensor | None = None  # `[total, 0]`: a graph can take the total as symbolic only if it is a size


class _OnlyForSequences:
    """An attribute that other layouts lack, so that code for sequences cannot mistake them."""

    def __get__(self, layout: "Layout", owner: type | None = None) -> NoReturn:
        raise layout.refusal("this call")


class Layout:
    """The structure of a JaggedTensor. It is immutable, and results share their operand's whenever they can.

    Axis 0 of the values runs over the `rows`, and within each over the `ragged` axes, outermost first. The other axes
    of the values are the feature axes, in their logical order.

    - `groups` are the sizes of the batch's factors, outermost first, if it is split, as into `[K, B]`.
    - `axes` are the logical positions of those factors, and then of the ragged axes.
    - `merged` lists the logical axes that are products, as `B * H` is: each factor is the number of a batch factor, or
      None for a feature axis.
    - `starts` are the offsets of the rows in the values, and `count` is their end if there are several ragged axes.

    Rows of rows have outer levels, each the parent of the next. The ragged axes after them all have the last as their
    parent, so that the innermost rows are sequences or, for one, images.

    The common case, one batch axis and one ragged axis, `is_sequences`. Only it has `offsets` and `max_len`.
    """

    offsets: torch.Tensor = _OnlyForSequences()  # type: ignore[assignment]
    max_len: int = _OnlyForSequences()  # type: ignore[assignment]
    outer: "Layout | None" = None  # the sequences whose items are these rows, if they were flattened from rows of rows
    blank: torch.Tensor  # `[max_len, items, 0]`, of such sequences: a graph can take only sizes as symbolic
    form: Any = None  # what a plan goes by

    def __init__(
        self,
        rows: int,
        ragged: tuple[Ragged, ...],
        axes: tuple[int, ...] = STANDARD_AXES,
        groups: tuple[int, ...] = (),
        merged: tuple[tuple[int | None, ...], ...] = (),
        starts: torch.Tensor | None = None,
        count: int = 0,
    ) -> None:
        self.rows, self.ragged, self.axes, self.groups, self.merged = rows, ragged, axes, groups, merged
        self.starts, self.count = ragged[0][0] if starts is None else starts, count
        self.is_sequences = len(axes) == 2 and not merged
        if self.is_sequences:
            self.offsets, self.max_len = ragged[0][:2]
            self.form = axes

    def replace(self, **changes: Any) -> "Layout":
        ragged = changes.get("ragged", self.ragged)
        own = {"rows": self.rows, "axes": self.axes, "groups": self.groups, "merged": self.merged, "count": self.count}
        return Layout(**{**own, "ragged": ragged, "starts": self.starts if len(ragged) > 1 else None, **changes})

    def within(self, outer: "Layout | None") -> "Layout":
        """The same, with its rows as the items of `outer`. Layouts that are made from it forget that."""
        if outer is None:
            return self
        layout = self.replace()
        layout.outer, layout.form = outer, (layout.form, "inner rows")
        return layout

    @property
    def batch_dims(self) -> tuple[int, ...]:
        return self.axes[: -len(self.ragged)]

    @property
    def ragged_dims(self) -> tuple[int, ...]:
        return self.axes[-len(self.ragged) :]

    @property
    def bounds(self) -> list[int]:
        return [axis.bound for axis in self.ragged]

    @property
    def is_nested(self) -> bool:
        return self.ragged[-1].parent is not None

    @property
    def outer_dims(self) -> tuple[int, ...]:
        """The ragged axes whose items are rows themselves, outermost first."""
        parent = self.ragged[-1].parent
        return () if parent is None else self.ragged_dims[: parent + 1]

    def axis_at(self, dim: int) -> Ragged:
        return self.ragged[self.ragged_dims.index(dim)]

    def with_bound(self, bound: int, which: int = 0) -> "Layout":
        axis = self.ragged[which]._replace(bound=bound)
        return self.replace(ragged=(*self.ragged[:which], axis, *self.ragged[which + 1 :]))

    def refusal(self, name: str, case: str = "", way_out: str | None = None) -> NotImplementedError:
        """The way out that an operator would name, `map_rows`, takes only one batch axis and no rows of rows."""
        kind = {1: "", 2: " with two ragged axes"}.get(len(self.ragged), " with several ragged axes")
        if self.is_nested:
            kind, way_out = " whose rows hold rows", way_out or advice.INNER_ROWS
        elif self.groups:
            kind, way_out = kind or " whose batch is split into groups", way_out or advice.ONE_BATCH_AXIS
        elif self.merged:
            kind, way_out = kind or " whose batch is merged with features", way_out or advice.SPLIT_BATCH_AXIS
        return advice.refusal(name, case, way_out, kind=kind)

    def arrange(self, batch: T, ragged: T, features: Iterable[T]) -> list[T]:
        """For sequences: put one item for each axis, such as its size, into logical order."""
        items, (batch_dim, ragged_dim) = list(features), self.axes
        items.insert(batch_dim - (ragged_dim < batch_dim), batch)
        items.insert(ragged_dim, ragged)
        return items

    def interleave(self, structural: Sequence[T], features: Iterable[T]) -> list[T]:
        """`arrange` for any layout with no merged axis: an item for each of `axes`, and for each feature axis."""
        items = list(features)
        for dim in sorted(self.axes):
            items.insert(dim, structural[self.axes.index(dim)])
        return items

    def factors(self, structural: Sequence[T], features: Sequence[T]) -> list[list[T]]:
        """Given an item for each of `axes` and for each feature axis: the items of each logical axis."""
        if not self.merged:
            return [[item] for item in self.interleave(structural, features)]
        placed: dict[int, Sequence[int | None]] = {dim: (which,) for which, dim in enumerate(self.axes)}
        placed |= self._merged_by_dim()
        rank = len(features) + len(placed) - sum(axis.count(None) for axis in self.merged)
        rest = iter(features)
        return [[next(rest) if k is None else structural[k] for k in placed.get(dim, (None,))] for dim in range(rank)]

    def _merged_by_dim(self) -> dict[int, tuple[int | None, ...]]:
        return {self.axes[next(k for k in axis if k is not None)]: axis for axis in self.merged}

    def factor_sizes(self, features: Sequence[int]) -> list[list[int]]:
        return self.factors([*(self.groups or (self.rows,)), *self.bounds], features)

    def shape(self, features: Sequence[int]) -> list[int]:
        if self.is_sequences:
            return self.arrange(self.rows, self.max_len, features)
        if not self.merged:
            return self.interleave([*(self.groups or (self.rows,)), *self.bounds], features)
        return [math.prod(sizes[1:], start=sizes[0]) for sizes in self.factor_sizes(features)]

    def features(self, items: Sequence[T], merged: Any = None) -> list[T]:
        """Of one item for each logical axis, those of the feature axes; `merged` for one that is part of a product."""
        if not self.merged:
            return [item for position, item in enumerate(items) if position not in self.axes]
        counts = dict.fromkeys(self.axes, 0) | {dim: axis.count(None) for dim, axis in self._merged_by_dim().items()}
        return [
            each for dim, item in enumerate(items) for each in ([merged] * counts[dim] if dim in counts else [item])
        ]

    def values_dim(self, dim: int) -> int:
        """The axis of the values that holds logical axis `dim`."""
        if self.is_sequences:
            batch, ragged = self.axes
            return 0 if dim in self.axes else 1 + dim - (batch < dim) - (ragged < dim)
        return 0 if dim in self.axes else 1 + len(self.features(range(dim)))

    def feature_dims(self, dims: Iterable[int]) -> list[int]:
        """The axes of the values that hold the feature axes among logical `dims`."""
        return [self.values_dim(dim) for dim in dims if dim not in self.axes]

    def moved(self, *axes: int) -> "Layout":
        if axes == self.axes:
            return self
        return Layout(self.rows, self.ragged, axes, self.groups, self.merged, self.starts, self.count)

    def inserting(self, dim: int, count: int = 1) -> "Layout":
        """The layout after `count` feature axes appear at logical position `dim`."""
        return self.moved(*[axis + count * (axis >= dim) for axis in self.axes])

    def removing(self, dims: Sequence[int]) -> "Layout":
        """The layout after these feature axes disappear."""
        return self.moved(*[axis - sum(dim < axis for dim in dims) for axis in self.axes])

    def unmerged(self, features: int) -> "Layout":
        """The same values, which have this many feature axes, with a logical axis for each factor."""
        if not self.merged:
            return self
        order = [k for axis in self.factors(range(len(self.axes)), [-1] * features) for k in axis]
        return self.replace(axes=tuple(map(order.index, range(len(self.axes)))), merged=())

    def standardize(self, dense: torch.Tensor, features: Sequence[int] = ()) -> torch.Tensor:
        """A dense tensor with this layout's axes as `[rows, *ragged, *F]`. Merged axes need the sizes of `features`."""
        if self.is_sequences:
            return dense if self.axes == STANDARD_AXES else dense.movedim(self.axes, STANDARD_AXES)
        if self.merged:
            sizes = zip(dense.shape, self.factor_sizes(features), strict=True)
            dense = dense.reshape([size for own, parts in sizes for size in (parts if len(parts) > 1 else [own])])
        dense = dense.movedim(self.unmerged(len(features)).axes, tuple(range(len(self.axes))))
        return dense.flatten(0, len(self.groups) - 1) if self.groups else dense

    def restore(self, dense: torch.Tensor) -> torch.Tensor:
        """The inverse of `standardize`."""
        if self.is_sequences:
            return dense if self.axes == STANDARD_AXES else dense.movedim(STANDARD_AXES, self.axes)
        dense, count = dense.unflatten(0, self.groups) if self.groups else dense, len(self.axes)
        shape = map(math.prod, self.factors(dense.shape[:count], dense.shape[count:]))
        dense = dense.movedim(tuple(range(count)), self.unmerged(dense.dim() - count).axes)
        return dense.reshape(*shape) if self.merged else dense

    def current_offsets(self, values: torch.Tensor) -> torch.Tensor:
        """The offsets of sequences, checked again if they were edited in place."""
        offsets = self.offsets
        knowledge = offsets_cache.known(offsets, False)  # a capture changes nothing here
        if knowledge.edited and not knowledge.trusted and offsets_cache.is_readable(offsets):
            if offsets.shape != (self.rows + 1,):
                raise ValueError("offsets were resized in place; build a new JaggedTensor on them")
            name = "offsets, which were edited in place,"
            offsets_cache.check_rows(offsets, values.size(0), self.max_len, name, knowledge)
        return offsets

    def require_current(self, values: torch.Tensor) -> None:
        """Raise if offsets were edited in place and no longer fit."""
        if len(self.ragged) == 1:
            (self if self.is_sequences else Layout(self.rows, self.ragged)).current_offsets(values)
        elif not torch_private.is_traced(self.starts) and torch_private.is_capturing(self.starts):
            raise NotImplementedError(
                "a captured graph cannot use a JaggedTensor with two ragged axes, as a replay may have other lengths "
                "and so another number of values; use it outside the capture, or pass its to_dense()"
            )
        for axis in self.ragged:
            if axis.version is not None and axis.version != torch_private.version_of(axis.offsets):
                raise ValueError(
                    "offsets were edited in place after this JaggedTensor with several ragged axes was computed from "
                    "them, which fixed its number of values; compute it again"
                )

    def require_same_rows(self, other: "Layout", op: str) -> None:
        """For sequences."""
        if self.offsets is not other.offsets:
            require_same_lengths(op, self.ragged[0], other.ragged[0])


def sequences(offsets: torch.Tensor, rows: int, max_len: int, axes: tuple[int, ...] = STANDARD_AXES) -> Layout:
    """The layout with one batch axis and one ragged axis."""
    return Layout(rows, (Ragged(offsets, max_len),), axes)


def require_same_lengths(op: str, left: Ragged, right: Ragged) -> None:
    if left.parent != right.parent:
        raise ValueError(
            f"{op}: one operand has a length for each row there, and the other one for each inner row; give both the "
            "same levels, or reduce the inner level too, as in x.mean((1, 2), keepdim=True)"
        )
    if left.offsets is right.offsets:
        return
    op = op if left.parent is None else f"{op}, with the inner rows counted through the batch"
    require_same_device(op, (left.offsets, right.offsets))
    rows, others = left.offsets.size(0) - 1, right.offsets.size(0) - 1
    if rows != others:
        raise ValueError(f"{op}: the left has {rows} rows and the right {others}; both need the same")
    offsets_cache.require_equal(left.offsets, right.offsets, op)
