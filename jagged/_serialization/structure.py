"""A JaggedTensor as plain parts, and back. Files and multiprocessing both carry this description."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jagged._base import torch_private
from jagged._structure import factors, levels, offsets_cache
from jagged._structure import layout as layouts
from jagged._structure.layout import Layout, sequences
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, build

Factor = tuple[str, int]  # "batch", "ragged" or "feature", and which of those
Axes = tuple[tuple[Factor, ...], ...]  # for each logical axis, the factors whose product it is


class Ragged(NamedTuple):
    offsets: torch.Tensor
    bound: int
    parent: int | None = None  # the earlier ragged axis whose items each have a length, or None for the batch's rows


class Parts(NamedTuple):
    values: torch.Tensor
    batch: tuple[int, ...]  # the sizes of its factors, in memory order
    ragged: tuple[Ragged, ...]  # in memory order, outermost first
    axes: Axes
    requires_grad: bool
    is_parameter: bool


def unmerged_axes(positions: Sequence[int], rank: int) -> Axes:
    """One factor for each axis: the batch and then the ragged axes at `positions`, and the features around them."""
    placed = dict(zip(positions, [("batch", 0), *(("ragged", k) for k in range(len(positions) - 1))], strict=True))
    features = (("feature", k) for k in range(rank))
    return tuple((placed.get(dim) or next(features),) for dim in range(rank))


def take_apart(x: JaggedTensor) -> Parts:
    """Raises for a tensor that `assemble` would refuse, as it is too late to learn that from a file."""
    with torch_private.no_torch_function(), torch.no_grad():
        values = unwrap(x).detach()  # without the marks that torch.compile leaves on its inputs
        # Sizes become ints, since a NumPy integer would fail a `weights_only` load.
        layout = x._layout
        layout.require_current(x._values)
        ragged = tuple(Ragged(axis.offsets, int(axis.bound), axis.parent) for axis in layout.ragged)
        batch = tuple(map(int, layout.groups or (layout.rows,)))
        structural = [*(("batch", k) for k in range(len(batch))), *(("ragged", k) for k in range(len(ragged)))]
        axes = tuple(map(tuple, layout.factors(structural, [("feature", k) for k in range(values.dim() - 1)])))
        parts = Parts(values, batch, ragged, axes, x.requires_grad, isinstance(x, torch.nn.Parameter))
    try:
        _check_rows(parts)
    except ValueError as error:
        raise ValueError(f"this JaggedTensor cannot be saved, as it would not load: {error}") from None
    return parts


def assemble(parts: Parts) -> JaggedTensor:
    """Raises ValueError if the parts contradict each other, and NotImplementedError if no layout can hold them."""
    values = parts.values.detach()
    _check_axes(parts)
    if parts.requires_grad and not (values.is_floating_point() or values.is_complex()):
        raise ValueError(f"values of {values.dtype} cannot require gradients")
    layout = _check_rows(parts)
    sizes = {"batch": parts.batch, "ragged": [axis.bound for axis in parts.ragged], "feature": values.shape[1:]}
    axes = [[factors.Factor(kind, sizes[kind][k], (k,)) for kind, k in axis] for axis in parts.axes]
    layout, features = factors.with_factors(layout, axes)
    order = [0, *(k + 1 for axis in parts.axes for kind, k in axis if kind == "feature")]
    if order != sorted(order) or list(values.shape[1:]) != features:
        values = values.permute(order).reshape(values.size(0), *features)
    return as_leaf(build(values, layout), parts.requires_grad, parts.is_parameter)


def as_leaf(x: JaggedTensor, requires_grad: bool, is_parameter: bool) -> JaggedTensor:
    if is_parameter:
        return torch.nn.Parameter(x, requires_grad)  # type: ignore[return-value]  # a subclass keeps its type
    x.requires_grad_(requires_grad)
    return x


def _check_axes(parts: Parts) -> None:
    counts = {"batch": len(parts.batch), "ragged": len(parts.ragged), "feature": parts.values.dim() - 1}
    expected = sorted((kind, k) for kind, count in counts.items() for k in range(count))
    if not (parts.batch and parts.ragged):
        raise ValueError("it needs a batch and a ragged axis")
    if sorted(factor for axis in parts.axes for factor in axis) != expected or not all(parts.axes):
        raise ValueError(f"axes must name each of {expected} once, not {parts.axes}")
    parents = [axis.parent for axis in parts.ragged]
    if any(parent is not None and parent >= k for k, parent in enumerate(parents)):
        raise ValueError(f"the parent of a ragged axis must be an earlier one, but the parents are {parents}")
    is_merged = any(len(axis) > 1 and any(kind == "ragged" for kind, _ in axis) for axis in parts.axes)
    outer = [None, *range(0 if parents[-1] is None else parents[-1] + 1)]
    if is_merged or parents != [outer[min(k, len(outer) - 1)] for k in range(len(parents))]:
        raise NotImplementedError(
            f"this JaggedTensor was saved with a structure that this release cannot build (batch {parts.batch}, "
            f"ragged axes with parents {parents}, axes {parts.axes}); upgrade jagged-tensor"
        )


def _check_rows(parts: Parts) -> Layout:
    """Check the ragged axes against the batch, each other, their bounds and the number of values."""
    rows, (count, *features), bounds = math.prod(parts.batch), parts.values.shape, [axis.bound for axis in parts.ragged]
    if math.prod(max(size, 1) for size in (*parts.batch, *bounds, *features)) >= 2**63:
        raise ValueError(f"the bounds {bounds} give a shape too large for 64-bit sizes")
    layout, totals = sequences(parts.ragged[0].offsets, rows, bounds[0]), [rows]
    ragged = [layouts.Ragged(offsets, bound, parent=parent) for offsets, bound, parent in parts.ragged]
    for k, (offsets, bound, parent) in enumerate(parts.ragged):
        if offsets.size(0) != (needed := totals[0 if parent is None else parent + 1]) + 1:
            raise ValueError(f"{needed} rows need {needed + 1} offsets, not {offsets.size(0)}")
        knowledge = offsets_cache.known(offsets)
        items = count if len(bounds) == 1 else offsets_cache.summarize(offsets, "offsets", knowledge)[0]
        offsets_cache.check_rows(offsets, items, bound, "offsets", knowledge)
        totals.append(items)
        if k:
            layout = levels.with_ragged("load", layout, ragged[: k + 1], range(1, k + 2))
            items = layout.count
    if items != count:
        raise ValueError(f"the rows hold {items} values, but there are {count}")
    return layout
