"""Regroup the factors of a layout's axes, as a reshape does. No value moves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jagged._structure.layout import Layout

BATCH, RAGGED, FEATURE = "batch", "ragged", "feature"


class Factor(NamedTuple):
    kind: str
    size: int
    order: tuple[int, ...] = ()  # sorts the batch factors, and the ragged ones, as they lie in memory


Axes = list[list[Factor]]  # for each logical axis, the factors whose product it is


def factors_of(layout: Layout, features: Sequence[int]) -> Axes:
    batch = [Factor(BATCH, size, (k,)) for k, size in enumerate(layout.groups or (layout.rows,))]
    ragged = [Factor(RAGGED, axis.bound, (k,)) for k, axis in enumerate(layout.ragged)]
    return layout.factors([*batch, *ragged], [Factor(FEATURE, size) for size in features])


def with_factors(layout: Layout, axes: Axes) -> tuple[Layout, list[int]]:
    """The rows of `layout` under these axes, and the sizes of the values' feature axes. An axis of none has size 1."""
    axes = _simplified(axes)
    batch, ragged = (
        sorted(
            (factor.order, dim, factor.size) for dim, axis in enumerate(axes) for factor in axis if factor[0] == kind
        )
        for kind in (BATCH, RAGGED)
    )
    numbers = {order: k for k, (order, _, _) in enumerate(batch)}
    merged = [tuple(numbers[f.order] if f.kind == BATCH else None for f in axis) for axis in axes if len(axis) > 1]
    layout = layout.replace(
        axes=tuple(dim for _, dim, _ in (*batch, *ragged)),
        groups=tuple(size for _, _, size in batch) if len(batch) > 1 else (),
        merged=tuple(sorted(merged, key=lambda axis: min(k for k in axis if k is not None))),
    )
    return layout, [factor.size for axis in axes for factor in axis if factor.kind == FEATURE]


def _simplified(axes: Axes) -> Axes:
    """One spelling for each structure: neighbours that lie together in memory are one factor, and units are gone."""
    batch = sorted(factor.order for axis in axes for factor in axis if factor.kind == BATCH)
    found = []
    for axis in axes:
        joined: list[Factor] = []
        for factor in axis:
            if len(axis) > 1 and factor.size == 1 and (factor.kind == FEATURE or len(batch) > 1):
                batch = [order for order in batch if factor.kind == FEATURE or order != factor.order]
            elif joined and _adjoin(joined[-1], factor, batch):
                batch = [order for order in batch if factor.kind == FEATURE or order != factor.order]
                joined[-1] = joined[-1]._replace(size=joined[-1].size * factor.size)
            else:
                joined.append(factor)
        found.append(joined or [Factor(FEATURE, 1)])
    return found


def _adjoin(left: Factor, right: Factor, batch: list[tuple[int, ...]]) -> bool:
    if left.kind != right.kind:
        return False
    return left.kind == FEATURE or batch.index(right.order) == batch.index(left.order) + 1


def regrouped(factors: Sequence[Factor], sizes: Sequence[int]) -> Axes | None:
    """Batch and feature factors as axes of these sizes, which have the same product; None if a cut would not divide."""
    queue: list[Factor] = []
    for kind, run in itertools.groupby(factors, lambda factor: factor.kind):
        alike = list(run)
        queue += alike if kind == BATCH else [Factor(FEATURE, math.prod(factor.size for factor in alike))]
    queue = [factor for factor in queue if factor.kind == BATCH or factor.size != 1]
    if any(size == 0 for size in sizes):
        return _regrouped_without_values(queue, sizes)
    axes: Axes = []
    for size in sizes:
        axis = [queue.pop(0)] if size == 1 and queue and queue[0].size == 1 else []
        while size != 1:
            factor = queue.pop(0)
            if size % factor.size == 0:
                axis.append(factor)
            elif factor.size % size == 0:
                axis.append(Factor(factor.kind, size, (*factor.order, 0)))
                queue.insert(0, Factor(factor.kind, factor.size // size, (*factor.order, 1)))
            else:
                return None
            size = size // axis[-1].size
        axes.append(axis)
    if queue and not axes:
        return None
    return [*axes[:-1], axes[-1] + queue] if queue else axes


def _regrouped_without_values(factors: Sequence[Factor], sizes: Sequence[int]) -> Axes | None:
    """Products say nothing here. The first axis of size 0 takes the empty factor, and the others become features."""
    empty: Any = next((factor for factor in factors if factor.size == 0), None)
    batch = [factor for factor in factors if factor.kind == BATCH]
    if batch and math.prod(factor.size for factor in batch) != 0:
        return None
    axes = [[Factor(FEATURE, size)] for size in sizes]
    if batch:
        axes[list(sizes).index(0)] = [batch[0]._replace(size=empty.size)]
    return axes
