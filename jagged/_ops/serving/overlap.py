"""Refuse to write in place where the result would depend on the order of the threads."""

import functools
import itertools

import torch

from jagged_kernels.common.operands import Geometry


def require_apart(op: str, targets: dict[str, torch.Tensor], sources: dict[str, torch.Tensor]) -> None:
    """No target shares an element with itself or with another operand of its dtype. All are plain tensors.

    Slices of one buffer pass if they only interleave, as the queries and keys of a fused projection do.
    """
    seen: list[tuple[str, torch.dtype, int, int, Geometry]] = []
    for name, tensor in itertools.chain(targets.items(), sources.items()):
        geometry, start, itemsize = (tensor.shape, tensor.stride()), tensor.data_ptr(), tensor.itemsize
        footprint, is_nested = _footprint(geometry)
        if not is_nested and name in targets:
            raise ValueError(
                f"{op}: {name} is written in place, so its elements must not overlap, but it has shape "
                f"{list(tensor.shape)} and strides {list(tensor.stride())}; clone() it first"
            )
        stop = start + footprint * itemsize
        for other, dtype, other_start, other_stop, other_geometry in seen[: len(targets)]:
            is_near = max(start, other_start) < min(stop, other_stop) and dtype is tensor.dtype and not tensor.is_meta
            if is_near and _meet(other_geometry, geometry, (start - other_start) // itemsize):
                raise ValueError(f"{op}: {other} is written in place, so it must not overlap {name}; clone() one")
        seen.append((name, tensor.dtype, start, stop, geometry))


@functools.lru_cache(maxsize=4096)
def _footprint(geometry: Geometry) -> tuple[int, bool]:
    """The elements from a tensor's first to its last, and whether each axis steps past all the finer ones."""
    if 0 in geometry[0]:
        return 0, True
    footprint, is_nested = 1, True
    for stride, size in sorted(zip(geometry[1], geometry[0], strict=True)):
        is_nested &= size == 1 or stride >= footprint
        footprint += (size - 1) * stride
    return footprint, is_nested


@functools.lru_cache(maxsize=4096)
def _meet(first: Geometry, second: Geometry, distance: int) -> bool:
    """Whether two tensors share an element, if the second starts `distance` elements after the first.

    They do if steps forward along the first's axes and back along the second's can add up to that distance.
    """
    steps = {stride: [0, 0] for stride in sorted({*first[1], *second[1]} - {0}, reverse=True)}
    for side, (shape, strides) in enumerate((first, second)):
        for size, stride in zip(shape, strides, strict=True):
            if stride:
                steps[stride][side] += size - 1
    return _reaches([(stride, forward, back) for stride, (forward, back) in steps.items()], distance)


def _reaches(axes: list[tuple[int, int, int]], distance: int) -> bool:
    """Longest stride first. Only counts that leave the finer axes within reach are tried: usually one or two."""
    if not axes:
        return distance == 0
    (stride, forward, back), *finer = axes
    ahead, behind = sum(step * count for step, count, _ in finer), sum(step * count for step, _, count in finer)
    counts = range(max(-((ahead - distance) // stride), -back), min((distance + behind) // stride, forward) + 1)
    return any(_reaches(finer, distance - count * stride) for count in counts)
