"""`shape`, `size` and `numel` of a tensor some of whose sizes know their rows."""

import math
import operator
import os
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch

from jagged._base import dynamo_private, export_private, torch_private
from jagged._base.torch_private import is_torch_function_on, without_torch_function
from jagged._structure.formula import Length, formula_of
from jagged._structure.layout import Layout, Ragged
from jagged._structure.size import Bound
from jagged._tensor import rule_table, watch
from jagged._tensor.sizes import RaggedSize, batch_size, size_of, value_count

_JAGGED, _TORCH = (os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
# Torch's own code takes a JaggedTensor for a padded one, but for these parts, which are written as a user's code is.
_MODELS_IN_TORCH = tuple(
    _TORCH + part.replace("/", os.sep)
    for part in "nn/modules nn/functional functional masked distributions signal ao _dynamo/polyfills".split()
)
# Categorical checks its samples against T, with no way to show their batch axis. A sample beyond its row raises later.
_ON_BOUNDS = _JAGGED, os.path.join(_TORCH, "distributions", "categorical.py")
_size = torch_private.plain_size


def is_model(code: CodeType) -> bool:
    """Whether this code gets sizes that know their rows."""
    path = code.co_filename
    return not path.startswith(_ON_BOUNDS) and (not path.startswith(_TORCH) or path.startswith(_MODELS_IN_TORCH))


class Sized(torch.Tensor):
    """These are Python attributes, so that no mode is being asked while a size is made, and the stack can change."""

    def _mark(self, sizes: list[int], dim: int | None) -> None:
        """Replace those of `sizes` that know their rows. Only the one at `dim` is needed, if that is given."""
        raise NotImplementedError

    def _mark_for_rules(self, sizes: list[int]) -> None:
        """Within the library a size stays the bound."""

    def _count(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes)

    def _sizes(self, dim: Any = None) -> Any:
        with without_torch_function():
            sizes = [*_size(self)]
            if dim is not None:
                _size(self, dim)  # which checks it
                dim = operator.index(dim) % len(sizes)
            if is_model(caller := sys._getframe(2).f_code):
                self._mark(sizes, dim)
            elif caller.co_filename.startswith(_ON_BOUNDS):
                self._mark_for_rules(sizes)
        return torch.Size(sizes) if dim is None else sizes[dim]

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._sizes() if is_torch_function_on() else _size(self)

    def size(self, dim: Any = None) -> Any:
        return self._sizes(dim) if is_torch_function_on() else _size(self, dim)

    def numel(self) -> Any:
        return self._count(self._sizes()) if is_torch_function_on() else torch_private.plain_numel(self)

    nelement = numel


for _function in Sized._sizes, vars(Sized)["shape"].fget, Sized.size, Sized.numel:
    dynamo_private.run_eagerly(_function)


def has_rows_in_order(layout: Layout) -> bool:
    """Whether one axis holds the batch, with each row's entries together: `B` or `(B H)`, but not `(H B)`."""
    return not layout.groups and not (layout.merged and layout.merged[0][0] is None)


def mark_rows(x: Any, sizes: list[int], dim: int | None) -> None:
    """`_mark` for a JaggedTensor. In a compiled graph a size is followed by its node."""
    layout, values = x._layout, x._values
    if type(values) is not torch.Tensor:
        if export_private.is_recording() and not dynamo_private.is_compiler_asking():
            rule_table.stand_in(rule_table.EXPORTED_SIZES)(x, sizes)
        return
    if layout.is_sequences:  # which keep what costs most to make
        (batch, ragged), kept = layout.axes, vars(layout).get("marks")
        if kept is None or not kept[0].is_current():
            length = Length(layout.ragged[0], values.size(0), layout)
            kept = layout.marks = length, formula_of(length), layout.rows and batch_size(layout.rows)
        sizes[batch] = kept[2]
        if dim is None or dim == ragged:
            sizes[ragged] = size_of(kept[0], watch.lease(), kept[1])
        return
    for place, axis in zip(layout.ragged_dims, layout.ragged, strict=True):
        if dim is None or dim == place:
            sizes[place] = size_of(
                Length(axis, values.size(0) if len(layout.ragged) == 1 else axis.total, layout), watch.lease()
            )
    if has_rows_in_order(layout) and (size := sizes[layout.axes[0]]):
        sizes[layout.axes[0]] = batch_size(size, size // layout.rows)


def count_values(x: Any, sizes: Sequence[int]) -> int:
    """Only a product with one batch axis and lengths for its rows counts the values by itself."""
    is_marked, layout, values = RaggedSize in map(type, sizes), x._layout, x._values
    if is_marked and layout.is_nested and not layout.groups:  # so that `x.numel() // B` is each row's own
        length = Length(Ragged(layout.starts, math.prod(layout.bounds)), values.size(0))
        return value_count(size_of(length, watch.lease()) * math.prod(values.shape[1:]))
    return values.numel() if is_marked and not has_rows_in_order(layout) else math.prod(sizes)  # type: ignore[no-any-return]


def mark_bounds(x: Any, sizes: list[int]) -> None:
    if type(x._values) is torch.Tensor:
        for place in x._layout.ragged_dims:
            sizes[place] = Bound(sizes[place])


def mark_tokens(flat: Any, sizes: list[int], dim: int | None) -> None:
    """`_mark` for flattened values, so that a buffer of their size can become rows too."""
    axis = flat._axis
    if dim in (None, axis.dim) and axis.outer == 1 and type(flat._values) is torch.Tensor:
        size: RaggedSize = size_of(Length(flat._layout.ragged[0], axis.total), watch.lease())
        sizes[axis.dim] = value_count(size * axis.inner)
