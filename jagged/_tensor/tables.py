"""Tensors that were made from a ragged size and have no batch axis, such as `arange(T)`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import Batch
from jagged._structure.formula import Length
from jagged._structure.layout import Ragged
from jagged._tensor import sizes, watch
from jagged._tensor.shapes import Sized
from jagged._tensor.sizes import PLAIN_BOUND, RaggedSize

Axes = dict[int, Any]  # a `RaggedSize` or a `Batch` for some axes of a tensor


class _FromSizes(Sized, sizes.ForResolving):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return sizes.resolve(func, args, kwargs)


dynamo_private.run_eagerly(_FromSizes.__torch_function__.__func__)  # type: ignore[attr-defined]


class Table(_FromSizes):
    """A dense tensor that is a prefix of itself: a row's own is what it holds up to that row's sizes along `_axes`.

    An axis that is labelled as the batch has size 1 in memory, so that no mask is written out for each row.
    """

    _axes: Axes
    _ragged_dims: tuple[int, ...]
    _is_cut = False  # it is a view that ends where the row does, in memory that goes on

    def _mark(self, found: list[int], dim: int | None) -> None:
        for place, label in self._axes.items():
            if type(label) is Batch:
                found[place] = sizes.batch_size(label.size, label.size // label.rows)
            elif dim is None or dim == place:
                found[place] = label.leased(watch.lease())

    @property
    def _dense(self) -> torch.Tensor:
        """A plain view of what the table is at the bounds."""
        with torch_private.without_torch_function():
            dense = self.as_subclass(torch.Tensor)
            return dense if len(self._axes) == len(self._ragged_dims) else _with_batch(dense, self._axes)

    @property
    def _for_graph(self) -> torch.Tensor:
        """`_dense` as one object, by which guards tell inputs apart. As a view it would keep the table alive."""
        with torch_private.without_torch_function(), torch.enable_grad():
            if (kept := vars(self).get("_kept")) is None or kept[0] is not self.grad_fn:
                dense = self._dense
                kept = self._kept = self.grad_fn, torch.ops.aten._unsafe_view(dense, dense.shape)
        return kept[1]  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense.detach().__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._dense.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense)


dynamo_private.run_eagerly(Table._for_graph.fget)  # type: ignore[attr-defined]  # a graph's caller reads it


def as_table(tensor: Any, axes: Axes) -> torch.Tensor:
    """Label a new tensor. Changing its class costs neither a call nor an autograd node."""
    if not (dims := tuple([dim for dim, label in axes.items() if type(label) is RaggedSize])):
        return _with_batch(tensor, axes)
    tensor.__class__, tensor._ragged_dims = Table, dims
    tensor._axes = {dim: label if type(label) is Batch else label.leased(None) for dim, label in axes.items()}
    return tensor  # type: ignore[no-any-return]


def _with_batch(dense: torch.Tensor, axes: Axes) -> torch.Tensor:
    batch = {dim: label.size for dim, label in axes.items() if type(label) is Batch}
    return dense.expand([batch.get(dim, -1) for dim in range(dense.dim())]) if batch else dense


class PerRow(_FromSizes):
    """A tensor that differs from row to row, such as `arange(T).flip(0)`. Its batch axis is implied until it meets one.

    Row i has `_versions[_choices[i]]`, and rows of equal lengths share a version. If all do, `_probe` is a meta tensor
    for some other length, which shows the axes that are ragged all the same.

    One that was computed for all rows at once has a `_stack` of them, and makes those three on demand. Along `_axes`
    a row's entry of the stack is a table.
    """

    _sources: Sequence[Any]  # the sizes that it came from, which keep the mode on
    _stack: Any = None
    _axes: Axes

    @staticmethod
    def __new__(cls: Any, versions: Sequence[torch.Tensor], *others: Any) -> "PerRow":
        first, shape = versions[0], [max(each) for each in zip(*(version.shape for version in versions), strict=True)]
        return torch_private.make_wrapper(cls, shape, dtype=first.dtype, device=first.device)  # type: ignore[no-any-return]

    def __init__(self, versions: Sequence[torch.Tensor], choices: Sequence[int], probe: Any, sources: Any) -> None:
        self._versions, self._choices, self._probe, self._sources = versions, choices, probe, sources

    @functools.cached_property
    def _choices(self) -> Sequence[int]:
        lengths = dict.fromkeys(length for size in self._sources for length in size.formula.lengths())
        keys = zip(*(offsets_cache.host_copy(length.offsets).diff().tolist() for length in lengths), strict=True)
        places: dict[Any, int] = {}
        return [places.setdefault(key, len(places)) for key in keys]

    @functools.cached_property
    def _versions(self) -> Sequence[torch.Tensor]:
        rows = {choice: row for row, choice in enumerate(self._choices)}.values()
        ends = {dim: size.formula.on_host().clamp(min=0).tolist() for dim, size in self._axes.items()}
        with torch.enable_grad():
            return [self._part(row, {dim: own[row] for dim, own in ends.items()}) for row in rows]

    @functools.cached_property
    def _probe(self) -> torch.Tensor | None:
        if len(self._versions) > 1:
            return None
        own = self._versions[0].shape
        shape = [(size // 2 if size else 1) if dim in self._axes else size for dim, size in enumerate(own)]
        return torch.empty(shape, dtype=self._stack.dtype, device="meta")

    def _part(self, row: int, ends: dict[int, int]) -> torch.Tensor:
        return self._stack[(row, *(slice(ends.get(dim)) for dim in range(self._stack.dim() - 1)))]  # type: ignore[no-any-return]

    @property
    def _example(self) -> torch.Tensor:
        """For what concerns neither values nor sizes."""
        return self._versions[0] if self._stack is None else self._part(0, {})

    def _memory(self) -> Sequence[torch.Tensor]:
        """The tensors that hold its values, once it has let go of its own views of them."""
        if self._stack is None:
            return self._versions
        vars(self).pop("_versions", None)
        return [self._stack]

    def _varying_dims(self) -> list[int]:
        if self._stack is not None:
            return sorted(self._axes)
        shapes = [version.shape for version in (*self._versions, self._probe) if version is not None]
        return [dim for dim, own in enumerate(zip(*shapes, strict=True)) if len(set(own)) > 1]

    def _axis(self, dim: int) -> Ragged:
        """One that varies, with its total."""
        own = [version.size(dim) for version in self._versions]
        lengths = torch.tensor([own[choice] for choice in self._choices], dtype=torch.int64, device="cpu")
        host = offsets_cache.running_sums(lengths)
        return Ragged(offsets_cache.from_host(host, self._versions[0].device), max(own), int(host[-1]))

    def _mark(self, found: list[int], dim: int | None) -> None:
        for place in self._varying_dims():
            if self._stack is not None:
                found[place] = self._axes[place].leased(watch.lease())
            elif dim is None or dim == place:
                axis = self._axis(place)
                found[place] = sizes.size_of(Length(axis, axis.total), watch.lease())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(
            "this tensor was computed from the size of a ragged axis and differs from row to row, so only torch's "
            f"operators can take it; give it the batch axis first, as in t.expand(B, *t.shape). {PLAIN_BOUND}"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PerRow({[self._versions[choice] for choice in self._choices]})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a tensor that was computed from the size of a ragged axis and differs from row to row cannot be saved; "
            f"give it the batch axis first, as in t.expand(B, *t.shape). {PLAIN_BOUND}"
        )

    def __deepcopy__(self, memo: Any) -> "PerRow":
        versions = [version.detach().clone() for version in self._versions]
        return PerRow(versions, self._choices, self._probe, self._sources)


def stacked_rows(stack: torch.Tensor, axes: Axes, sources: Sequence[Any]) -> PerRow:
    x: PerRow = torch_private.make_wrapper(PerRow, stack.shape[1:], dtype=stack.dtype, device=stack.device)
    x._stack, x._axes, x._sources = stack, axes, sources
    return x
