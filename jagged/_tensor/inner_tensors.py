"""A layout as the compiler takes it apart: tensors, which are attributes of the wrapper, and constants.

Bounds come from the wrapper's shape, where they can be symbolic; as constants they would recompile each batch.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from jagged._base import dynamo_private, torch_private
from jagged._structure.layout import Layout, Ragged, sequences
from jagged._structure.validation import with_visible_edits

T = TypeVar("T", bound=type)

_MOST_RAGGED_AXES = 32


def _outer_levels(layout: Layout) -> list[Layout]:
    return [] if layout.outer is None else [layout.outer, *_outer_levels(layout.outer)]


def described(layout: Layout) -> tuple[list[str], Any]:
    if layout.is_sequences and layout.outer is None:
        return ["_values", "_offsets"], layout.axes
    names, structure = _described_rows(layout)
    count = len(_outer_levels(layout))
    return names + [f"_outer_{part}_{k}" for k in range(count) for part in ("offsets", "blank")], structure


def _described_rows(layout: Layout) -> tuple[list[str], Any]:
    if layout.is_sequences:
        return ["_values", "_offsets"], layout.axes
    count = len(layout.ragged)
    names = [f"_ragged_{part}_{k}" for k in range(count if count > 1 else 0) for part in ("offsets", "blank")]
    merged = [k for axis in layout.merged for k in axis if k is not None]
    # The shape gives the size of each batch factor that stands alone, and the rows give one more.
    groups = tuple(int(size) if k in merged[1:] else None for k, size in enumerate(layout.groups))
    return ["_values", "_starts", *names], (
        layout.axes,
        groups,
        layout.merged,
        tuple(axis[3] for axis in layout.ragged),
    )


def layout_from(inner: dict[str, torch.Tensor], structure: Any, shape: Sequence[int]) -> Layout:
    layout, outer = _rows_from(inner, structure, shape), None
    if "_outer_blank_0" not in inner:
        return layout
    for k in reversed(range(sum(name.startswith("_outer_blank") for name in inner))):
        offsets, blank = with_visible_edits(inner[f"_outer_offsets_{k}"]), inner[f"_outer_blank_{k}"]
        outer = sequences(offsets, offsets.size(0) - 1, blank.size(0)).within(outer)
        outer.blank = blank
    return layout.within(outer)


def _rows_from(inner: dict[str, torch.Tensor], structure: Any, shape: Sequence[int]) -> Layout:
    if "_offsets" in inner:
        dynamo_private.fix_if_tiny(shape[structure[1]])
        return sequences(with_visible_edits(inner["_offsets"]), shape[structure[0]], shape[structure[1]], structure)
    (axes, groups, merged, parents), starts = structure, with_visible_edits(inner["_starts"])
    rows, bounds = starts.size(0) - 1, [shape[dim] for dim in axes[-len(parents) :]]
    in_products = [k for axis in merged for k in axis if k is not None]
    sizes = [shape[axes[k]] if k not in in_products else size for k, size in enumerate(groups)]
    if groups and in_products:
        sizes[in_products[0]] = functools.reduce(
            lambda rest, size: rest // size, [s for s in sizes if s is not None], rows
        )
    if len(parents) == 1:
        dynamo_private.fix_if_tiny(bounds[0])
        return Layout(rows, (Ragged(starts, bounds[0]),), axes, tuple(sizes), merged)
    ragged = []
    for k, (bound, parent) in enumerate(zip(bounds, parents, strict=True)):
        offsets = with_visible_edits(inner[f"_ragged_offsets_{k}"])
        version = None if torch_private.is_traced(offsets) else torch_private.version_of(offsets)
        blank = inner[f"_ragged_blank_{k}"]
        ragged.append(Ragged(offsets, bound, blank.size(0), parent, version, blank))
    return Layout(rows, tuple(ragged), axes, tuple(sizes), merged, starts, inner["_values"].size(0))


def with_properties(cls: T) -> T:
    """Give a wrapper the attributes that `described` names."""
    cls._starts = property(lambda x: x._layout.starts)  # type: ignore[attr-defined]
    for k in range(_MOST_RAGGED_AXES):
        setattr(cls, f"_ragged_offsets_{k}", property(lambda x, k=k: x._layout.ragged[k].offsets))  # type: ignore[misc]
        setattr(cls, f"_ragged_blank_{k}", property(lambda x, k=k: x._layout.ragged[k].blank))  # type: ignore[misc]
        setattr(cls, f"_outer_offsets_{k}", property(lambda x, k=k: _outer_levels(x._layout)[k].offsets))  # type: ignore[misc]
        setattr(cls, f"_outer_blank_{k}", property(lambda x, k=k: _outer_levels(x._layout)[k].blank))  # type: ignore[misc]
    return cls
