"""How flat values `[total, *F]` appear as a tensor with a batch axis and a ragged axis."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from jagged._base import torch_private
from jagged._base.checks import require_same_device
from jagged._structure import offsets_cache

T = TypeVar("T")

STANDARD_AXES = (0, 1)


class Layout(NamedTuple):
    """The row structure of a JaggedTensor. Results share their operand's Layout object whenever they can.

    Axis 0 of the values stands for all the structural axes, whose logical positions are `axes`; the other
    axes of the values are the remaining logical ones, in order. A further ragged axis, or rows of rows,
    would add a position there and its own offsets.
    """

    offsets: torch.Tensor
    rows: int
    max_len: int
    axes: tuple[int, int] = STANDARD_AXES  # the batch axis, then the ragged axis

    def arrange(self, batch: T, ragged: T, features: Iterable[T]) -> list[T]:
        """Put one item for each axis, such as its size, into logical order."""
        items, (batch_dim, ragged_dim) = list(features), self.axes
        items.insert(batch_dim - (ragged_dim < batch_dim), batch)
        items.insert(ragged_dim, ragged)
        return items

    def features(self, items: Sequence[T]) -> list[T]:
        """Of one item for each logical axis, those of the feature axes."""
        return [item for position, item in enumerate(items) if position not in self.axes]

    def values_dim(self, dim: int) -> int:
        """The axis of the values that holds logical axis `dim`."""
        batch, ragged = self.axes
        return 0 if dim in self.axes else 1 + dim - (batch < dim) - (ragged < dim)

    def feature_dims(self, dims: Iterable[int]) -> list[int]:
        """The axes of the values that hold the feature axes among logical `dims`."""
        return [self.values_dim(dim) for dim in dims if dim not in self.axes]

    def moved(self, batch: int, ragged: int) -> "Layout":
        return self if self.axes == (batch, ragged) else Layout(self.offsets, self.rows, self.max_len, (batch, ragged))

    def inserting(self, dim: int, count: int = 1) -> "Layout":
        """The layout after `count` feature axes appear at logical position `dim`."""
        return self.moved(*(axis + count * (axis >= dim) for axis in self.axes))

    def removing(self, dims: Sequence[int]) -> "Layout":
        """The layout after these feature axes disappear."""
        return self.moved(*(axis - sum(dim < axis for dim in dims) for axis in self.axes))

    def standardize(self, dense: torch.Tensor) -> torch.Tensor:
        """View a dense tensor with this layout's axes as `[B, S, *F]`."""
        return dense if self.axes == STANDARD_AXES else dense.movedim(self.axes, STANDARD_AXES)

    def restore(self, dense: torch.Tensor) -> torch.Tensor:
        """The inverse of `standardize`."""
        return dense if self.axes == STANDARD_AXES else dense.movedim(STANDARD_AXES, self.axes)

    def current_offsets(self, values: torch.Tensor) -> torch.Tensor:
        """The offsets, checked again if they were edited in place."""
        knowledge = offsets_cache.known(self.offsets, False)  # a capture changes nothing here
        if knowledge.edited and not knowledge.trusted and offsets_cache.is_readable(self.offsets):
            if self.offsets.shape != (self.rows + 1,):
                raise ValueError("offsets were resized in place; build a new JaggedTensor on them")
            check_rows(self.offsets, values.size(0), self.max_len, "offsets, which were edited in place,", knowledge)
        return self.offsets

    def require_same_rows(self, other: "Layout", op: str) -> None:
        if self.offsets is other.offsets:
            return
        require_same_device(op, (self.offsets, other.offsets))
        if self.rows != other.rows:
            raise ValueError(f"{op}: the left has {self.rows} rows and the right {other.rows}; both need the same")
        offsets_cache.require_equal(self.offsets, other.offsets, op)


def larger(first: int, second: int) -> int:
    """`max`, without fixing the order of two symbolic sizes."""
    return max(first, second) if type(first) is type(second) is int else torch.sym_max(first, second)


def smaller(first: int, second: int) -> int:
    return min(first, second) if type(first) is type(second) is int else torch.sym_min(first, second)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * larger(size, 1))
    return strides[::-1]


def resolve_sizes(sizes: Sequence[int], count: int) -> list[int] | None:
    """`sizes`, with any -1 worked out, if they can hold exactly `count` elements."""
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and known != 0 and count % known == 0:
        return [count // known if size == -1 else size for size in sizes]
    return list(sizes) if -1 not in sizes and known == count else None


def check_rows(
    offsets: torch.Tensor, total: int, max_len: int | None, name: str, knowledge: offsets_cache.Knowledge
) -> int:
    """Check `offsets` against the number of values and the bound, and return the longest row."""
    end, longest = offsets_cache.summarize(offsets, name, knowledge)
    if end != total:
        raise ValueError(f"{name} must end at the number of values, {total}, but the rows add up to {end}")
    if max_len is not None and max_len < longest:
        raise ValueError(
            f"max_len is {max_len} but the {name} describe a row of length {longest}; "
            "build the tensor with a larger max_len, or leave it out"
        )
    return longest


def describe(values: torch.Tensor, offsets: torch.Tensor, max_len: int | None, check: bool) -> Layout:
    """The layout of a user's offsets. Costs one read, or none with `max_len` and no `check`."""
    offsets = with_visible_edits(offsets_cache.usable(offsets, values.device, "offsets"))
    if offsets.size(0) == 0:
        raise ValueError("offsets need one entry more than there are rows, so at least [0]")
    total = values.size(0)
    if not offsets_cache.is_readable(offsets):
        if max_len is None:
            raise ValueError("inside a compiled or captured graph the longest row cannot be read; pass max_len")
        if check:
            fits = (offsets[-1] == total) & (offsets.diff() <= max_len).all()
            offsets_cache.assert_valid(
                offsets, fits, "offsets must rise from 0 to the total in steps of at most max_len"
            )
    elif check or max_len is None:
        knowledge = offsets_cache.reread(offsets)
        longest = check_rows(offsets, total, max_len, "offsets", knowledge)
        knowledge.trusted, max_len = False, longest if max_len is None else max_len
    else:
        offsets_cache.track(offsets).trusted = True
    return Layout(offsets, offsets.size(0) - 1, max_len)


def with_visible_edits(offsets: torch.Tensor) -> torch.Tensor:
    """Tracked `offsets`; or a copy of an inference tensor, whose edits would go unseen and leave caches stale."""
    if not torch_private.is_traced(offsets) and offsets.is_inference():
        return offsets_cache.copied(offsets, torch.clone)
    offsets_cache.track(offsets)
    return offsets


def from_host(
    host: torch.Tensor,
    total: int,
    device: torch.device,
    max_len: int | None,
    name: str,
    dtype: torch.dtype = torch.int64,
) -> Layout:
    """The checked layout of offsets that the host already has, as int64. Reads nothing from the device."""
    offsets = offsets_cache.from_host(host, device, dtype)
    longest = check_rows(offsets, total, max_len, name, offsets_cache.known(offsets))
    return Layout(offsets, host.size(0) - 1, longest if max_len is None else max_len)
