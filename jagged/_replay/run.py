"""The tensors of one pass over a program's steps, in buffers of a bucket's sizes.

Along each axis that varies, the real entries come first and filler follows. Filler may hold anything, NaN included.
"""

from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

import torch

from jagged._replay.steps import Linear, Step, Value, size_at
from jagged._structure import offsets_cache


class Run:
    """For each symbol, `sizes` has that of the buffers and `counts` the real one, as a tensor on the device.

    `floors` are lower bounds on the counts. With them, filler in the `clearable` tensors is zeroed in place.
    """

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        sizes: Sequence[int],
        counts: Sequence[torch.Tensor],
        floors: Sequence[int] | None = None,
        clearable: Container[str] = (),
    ) -> None:
        self.tensors, self.sizes, self._counts, self._floors, self._clearable = (
            tensors,
            sizes,
            counts,
            floors,
            clearable,
        )
        self.offsets: Collection[str] = ()  # which are `as_offsets` already
        self.counted: set[int] = set()  # the symbols whose counts were used
        self._made: dict[Any, torch.Tensor] = {}
        self._by_memory: dict[str, dict[Any, Any]] = {}  # what holds until the next edit

    def get(self, item: Any) -> Any:
        """An argument as an operator takes it."""
        if type(item) is Value:
            return self.tensors[item.name]
        return [*map(self.get, item)] if type(item) is tuple else size_at(item, self.sizes)

    def call(self, step: Step, /, **changes: Any) -> Any:
        return step.op(**{key: self.get(item) for key, item in step.arguments.items() if key not in changes}, **changes)

    def get_all(self, step: Step) -> dict[str, Any]:
        return {key: self.get(item) for key, item in step.arguments.items()}

    def forget(self, memory: str) -> None:
        self._by_memory.pop(memory, None)

    def count(self, size: Any) -> Any:
        """How many entries of an axis of this size are real."""
        if type(size) is Linear and size not in self._made:
            self._made[size] = size.at(self._counts)
            self.counted.update(symbol for symbol, _ in size.slopes)
        return self._made.get(size, size)

    def places(self, size: Any) -> torch.Tensor:
        if (key := ("places", size)) not in self._made:
            self._made[key] = torch.arange(size_at(size, self.sizes), device=self._counts[0].device)
        return self._made[key]

    def is_filler(self, shape: Sequence[Any], dim: int) -> torch.Tensor:
        """Along one axis of a tensor of this shape, against which it broadcasts."""
        if (key := ("filler", size := shape[dim])) not in self._made:
            self._made[key] = self.places(size) >= self.count(size)
        return self._made[key].view(-1, *[1] * (len(shape) - dim - 1))

    def filled(self, value: Value, number: Any, dims: Iterable[int] | None = None) -> torch.Tensor:
        """A tensor with `number` as its filler, along those of `dims` that vary; by default along all."""
        x = self.get(value)
        for dim in value.varying if dims is None else [dim for dim in dims if dim in value.varying]:
            if number == 0 and self._floors is not None and value.name in self._clearable and 0 not in x.stride():
                self._clear(x, value, dim)
            else:
                x = torch.where(self.is_filler(value.shape, dim), x.new_full((), number), x)
        return x

    def masked(self, x: torch.Tensor, like: Value, dims: Iterable[int]) -> torch.Tensor:
        """For a tensor that a rule has computed: with zeros as its filler along these axes."""
        for dim in (dim for dim in dims if dim in like.varying):
            x = x.masked_fill(self.is_filler(like.shape, dim), 0)
        return x

    def _clear(self, x: torch.Tensor, value: Value, dim: int) -> None:
        """This touches only the end of the buffer, and once for a tensor and its transpose."""
        cleared = self._by_memory.setdefault(value.memory, {})
        key = value.shape[dim], x.stride(dim), x.storage_offset(), x.numel() if _is_dense(x) else value.name
        if key not in cleared:
            first = cleared[key] = max(value.shape[dim].at(self._floors), 0)
            is_filler, step = self.is_filler(value.shape, dim)[first:], x.stride(dim)
            is_aligned = (step * x.itemsize) % 16 == (x.storage_offset() * x.itemsize) % 16 == 0
            if is_aligned and x.size(dim) * step == x.numel() and _is_dense(x):  # the kernel is bound by its elements
                x, dim, is_filler = (
                    x.as_strided((x.size(dim), step), (step, 1)).view(torch.complex128),
                    0,
                    is_filler.view(-1, 1),
                )
            x.narrow(dim, first, x.size(dim) - first).masked_fill_(is_filler, 0)

    def taken(self, x: torch.Tensor, dim: int, places: torch.Tensor) -> torch.Tensor:
        """`index_select`, where filler may ask for any place."""
        return x.index_select(dim, places.clamp(0, x.size(dim) - 1))

    def as_offsets(self, value: Value) -> torch.Tensor:
        """Offsets whose filler rows are empty, so that filler values lie in no row."""
        if value.name in self.offsets:
            return self.get(value)  # type: ignore[no-any-return]
        made, size = self._by_memory.setdefault(value.memory, {}), value.shape[0]
        if value.name not in made:
            last = self.count(size) - 1
            made[value.name] = self.get(value).index_select(0, self.places(size).clamp(max=last))
            offsets_cache.track(made[value.name]).is_local = True  # so operators share its indices
        return made[value.name]  # type: ignore[no-any-return]


def _is_dense(x: torch.Tensor) -> bool:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) == x.numel()
