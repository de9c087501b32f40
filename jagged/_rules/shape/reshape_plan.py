"""Find the batch and ragged axes in the shape that a reshape asks for, where it leaves each ragged axis whole.

`marks` are the places of the sizes that came from a ragged axis. Without them, equal sizes are all there is to go by.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from jagged._structure.factors import Axes, factors_of, regrouped, with_factors
from jagged._structure.layout import Layout
from jagged._structure.size import resolve_sizes

Marks = tuple[int, ...]
Plan = tuple[Layout, Sequence[int]]  # of a result: its layout, and the sizes of its values' feature axes


def regroup_features(layout: Layout, old: Sequence[int], shape: Sequence[int], marks: Marks = ()) -> Plan | None:
    """The plan in which every batch and ragged axis stays whole, if there is one."""
    sizes = *old, *shape
    if layout.merged:
        return None
    search = _regroup if torch.SymInt in map(type, sizes) else _cached_regroup
    found = search(layout.axes, len(layout.ragged), len(old), sizes, marks)
    return found and (layout.moved(*found[0]), found[1])


def _between(sizes: Sequence[int], cuts: Sequence[int]) -> list[Sequence[int]]:
    return [sizes[start + 1 : stop] for start, stop in itertools.pairwise((-1, *cuts, len(sizes)))]


def _fits_marks(places: Sequence[int], marks: Marks) -> bool:
    """With more marks than ragged axes, some belong to dense axes of the bound's size."""
    return set(marks) <= set(places) or len(marks) > len(places)


def _regroup(
    axes: tuple[int, ...], ragged: int, rank: int, sizes: Sequence[int], marks: Marks
) -> tuple[tuple[int, ...], Sequence[int]] | None:
    """`sizes` are the old shape, of this rank, and then the new one. The last `ragged` of `axes` are the ragged ones.

    Plain integers cannot tell an axis of size 1 from its neighbours of size 1. Such an axis keeps its place
    counted from the left if it can, and else from the right. Two ragged axes move together if they can.
    """
    places, old, shape = sorted(axes), sizes[:rank], sizes[rank:]
    groups, shift = [math.prod(sizes) for sizes in _between(old, places)], len(shape) - rank
    preferred = [(*places[:kept], *(place + shift for place in places[kept:])) for kept in (len(axes), 1, 2, 0)]
    for new in (*preferred, *itertools.combinations(range(len(shape)), len(axes))):
        in_order = all(left < right for left, right in itertools.pairwise((-1, *new, len(shape))))
        if not in_order or not all(shape[now] in (-1, old[before]) for now, before in zip(new, places, strict=True)):
            continue
        moved, parts = (
            tuple(new[places.index(axis)] for axis in axes),
            list(map(resolve_sizes, _between(shape, new), groups)),
        )
        if _fits_marks(moved[-ragged:], marks) and all(part is not None for part in parts):
            return moved, tuple(size for part in parts for size in part or ())
    return None


_cached_regroup = functools.lru_cache(maxsize=256, typed=True)(_regroup)  # the layers of a model ask the same


def regroup_batch(layout: Layout, features: Sequence[int], shape: Sequence[int], marks: Marks = ()) -> Plan | None:
    """The plan in which the batch is split into groups, merged with features, or taken out of such a product."""
    old, dims = factors_of(layout, features), sorted(layout.ragged_dims)
    between = [[f for axis in old[a + 1 : b] for f in axis] for a, b in itertools.pairwise((-1, *dims, len(old)))]
    for places in itertools.combinations(range(len(shape)), len(dims)):
        if not (
            _fits_marks(places, marks)
            and all(shape[p] in (-1, old[d][0].size) for p, d in zip(places, dims, strict=True))
        ):
            continue
        axes: Axes = []
        for factors, sizes, dim in zip(between, _between(shape, places), (*dims, None), strict=True):
            resolved = resolve_sizes(sizes, math.prod(factor.size for factor in factors))
            if resolved is None or (found := regrouped(factors, resolved)) is None:
                break
            axes += found if dim is None else [*found, old[dim]]
        else:
            return with_factors(layout, axes)
    return None


def regroup(layout: Layout, features: Sequence[int], shape: Sequence[int], marks: Marks = ()) -> Plan | None:
    """The plan that gives values with these `features` this `shape`, if there is one."""
    plan = regroup_features(layout, layout.shape(features), shape, marks)
    return plan or regroup_batch(layout, features, shape, marks)
