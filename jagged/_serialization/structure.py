"""A JaggedTensor as plain parts, and back. Files and multiprocessing both carry this description.

It can describe more than a layout can hold, such as rows of rows or heads merged into the batch, so that the file
format need not change when layouts do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jagged._base import torch_private
from jagged._structure import layout, offsets_cache
from jagged._structure.pairs_layout import pair_layout
from jagged._tensor.autograd import build, unwrap
from jagged._tensor.pairs import PairTensor, build_pairs
from jagged._tensor.tensor import JaggedTensor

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
        if isinstance(x, PairTensor):
            x._layout.require_current()
            ragged = tuple(Ragged(axis.offsets, int(axis.max_len)) for axis in (x._layout.lines, x._layout.columns))
        else:
            ragged = (Ragged(x._offsets, int(x.max_len)),)
        axes = unmerged_axes(x._layout.axes, x.dim())
        parts = Parts(values, (int(x._layout.rows),), ragged, axes, x.requires_grad, isinstance(x, torch.nn.Parameter))
    try:
        _check_rows(parts)
    except ValueError as error:
        raise ValueError(f"this JaggedTensor cannot be saved, as it would not load: {error}") from None
    return parts


def assemble(parts: Parts) -> JaggedTensor:
    """Raises ValueError if the parts contradict each other, and NotImplementedError if no layout can hold them."""
    values, positions = parts.values.detach(), _positions(parts)
    if parts.requires_grad and not (values.is_floating_point() or values.is_complex()):
        raise ValueError(f"values of {values.dtype} cannot require gradients")
    _check_rows(parts)
    first, *others = (layout.Layout(axis.offsets, parts.batch[0], axis.bound) for axis in parts.ragged)
    if others:
        x: JaggedTensor = build_pairs(values, pair_layout("load", first, others[0]).moved(*positions))
    else:
        x = build(values, first.moved(*positions))
    return as_leaf(x, parts.requires_grad, parts.is_parameter)


def as_leaf(x: JaggedTensor, requires_grad: bool, is_parameter: bool) -> JaggedTensor:
    if is_parameter:
        return torch.nn.Parameter(x, requires_grad)  # type: ignore[return-value]  # a subclass keeps its type
    x.requires_grad_(requires_grad)
    return x


def _positions(parts: Parts) -> list[int]:
    """The logical positions of the batch axis and of each ragged axis."""
    counts = {"batch": len(parts.batch), "ragged": len(parts.ragged), "feature": parts.values.dim() - 1}
    expected = sorted((kind, k) for kind, count in counts.items() for k in range(count))
    if sorted(factor for axis in parts.axes for factor in axis) != expected:
        raise ValueError(f"axes must name each of {expected} once, not {parts.axes}")
    parents = [axis.parent for axis in parts.ragged]
    if any(parent is not None and parent >= k for k, parent in enumerate(parents)):
        raise ValueError(f"the parent of a ragged axis must be an earlier one, but the parents are {parents}")
    dims = {factor: dim for dim, axis in enumerate(parts.axes) for factor in axis}
    positions = [dims[factor] for factor in expected if factor[0] != "feature"]
    is_plain = len(parts.batch) == 1 and parents in ([None], [None, None])
    if not (is_plain and parts.axes == unmerged_axes(positions, len(expected))):
        raise NotImplementedError(
            f"this JaggedTensor was saved with a structure that this release cannot build (batch {parts.batch}, "
            f"ragged axes with parents {parents}, axes {parts.axes}); upgrade jagged-tensor"
        )
    return positions


def _check_rows(parts: Parts) -> None:
    """Check ragged axes that lie side by side against the batch, their bounds and the number of values."""
    (rows,), (count, *features), bounds = parts.batch, parts.values.shape, [axis.bound for axis in parts.ragged]
    if math.prod(max(size, 1) for size in (rows, *bounds, *features)) >= 2**63:
        raise ValueError(f"the bounds {bounds} give a shape too large for 64-bit sizes")
    for offsets, bound, _ in parts.ragged:
        if offsets.size(0) != rows + 1:
            raise ValueError(f"{rows} rows need {rows + 1} offsets, not {offsets.size(0)}")
        knowledge = offsets_cache.known(offsets)
        total = count if len(bounds) == 1 else offsets_cache.summarize(offsets, "offsets", knowledge)[0]
        layout.check_rows(offsets, total, bound, "offsets", knowledge)
    if len(bounds) > 1:
        held = int(torch.stack([offsets_cache.host_copy(axis.offsets).diff() for axis in parts.ragged]).prod(0).sum())
        if held != count:
            raise ValueError(f"the rows hold {held} values, but there are {count}")
