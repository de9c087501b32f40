"""What every tensor subclass here holds: plain values and the layout of their rows."""

import functools
import hashlib
import pathlib
from collections.abc import Sequence
from typing import TypeVar

import torch

import jagged_kernels
from jagged import _torch
from jagged._layout import Layout

W = TypeVar("W", bound="Wrapper")


class Wrapper(torch.Tensor):
    """A traceable wrapper subclass. Autograd history lives on the wrapper, never on `_values`."""

    _values: torch.Tensor  # type: ignore[assignment]
    _layout: Layout

    @classmethod
    def _around(
        cls: type[W], values: torch.Tensor, layout: Layout, shape: Sequence[int], strides: Sequence[int] | None
    ) -> W:
        wrapper = _torch.make_wrapper(cls, shape, strides, None, None, values.dtype, torch.strided, values.device)
        wrapper._values = values
        wrapper._layout = layout
        return wrapper

    @staticmethod
    def _plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor._values if isinstance(tensor, Wrapper) else tensor

    @property
    def _offsets(self) -> torch.Tensor:
        return self._layout.current_offsets(self._values)

    @_offsets.setter
    def _offsets(self, offsets: torch.Tensor) -> None:
        self._layout = self._layout._replace(offsets=offsets)

    def _inner_tensors(self) -> list[torch.Tensor]:
        return [self._values, self._offsets]

    def _stable_hash_for_caching(self) -> str:
        """The key of a compiled graph's cache. The rules are traced into it, so their source belongs there."""
        parts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in (self, *self._inner_tensors())]
        form = self._layout.axes, getattr(self, "_origin", None) is not None
        return hashlib.sha256(repr((type(self), parts, form, _source_hash())).encode()).hexdigest()


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for package in (__file__, jagged_kernels.__file__):
        for path in sorted(pathlib.Path(package).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_torch.keep_graphs_whole_under_ddp(Wrapper)
