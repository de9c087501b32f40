"""Rules for steps that move entries along a varying axis, where a place from the end must be computed."""

import functools
import itertools
from typing import Any

import torch

from jagged._replay.filler.axes import (
    SOME_SIZES,
    arguments_of,
    dims_of,
    made_valid,
    refuse,
)
from jagged._replay.run import Run
from jagged._replay.steps import Linear, Step, size_at, symbols_in


def scattered(run: Run, step: Step) -> Any:
    """Filler writes to an added line, which is then dropped."""
    changes, target = made_valid(run, step), step.arguments["self"]
    if "indices" not in step.arguments:
        dim, index = dims_of(step)[0], step.arguments["index"]
        # Along another axis, filler lands on filler only if the index is as long as its target.
        lost = [own for own in index.varying if own == dim or index.shape[own] != target.shape[own]]
        lost = index.varying if len(index.shape) == 1 else lost
        masks, place = [run.is_filler(index.shape, own) for own in lost], None
    else:
        indices = {place: own for place, own in enumerate(step.arguments["indices"]) if own is not None}
        if any(own.dtype in (torch.bool, torch.uint8) for own in indices.values()):
            if len(indices) > 1 or step.arguments["values"].shape:
                refuse(step.arguments, "its mask would count the filler")
            return run.call(step)
        masks = [run.is_filler(own.shape, dim) for own in indices.values() for dim in own.varying]
        dim = place = min(indices)
    if not masks:
        return run.call(step, **changes)
    x, is_filler = run.get(target), functools.reduce(torch.logical_or, masks)
    if place is None:
        changes["index"] = torch.where(is_filler, x.size(dim), changes["index"])
    else:
        first = changes["indices"][place]
        changes["indices"][place] = torch.where(
            is_filler, x.size(dim), torch.where(first < 0, first + x.size(dim), first)
        )
    longer = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    return run.call(step, self=longer, **changes).narrow(dim, 0, x.size(dim)).contiguous()


def counts_from_end(step: Step) -> bool:
    """Whether a slice or an index starts at a place that varies. It is then replayed as a copy."""
    given = arguments_of(step)
    if "split_sizes" in given:
        return given["dim"] % len(given["self"].shape) in given["self"].varying or bool(
            symbols_in(given["split_sizes"])
        )
    first = given["start" if "start" in given else "index"] or 0
    shape = given["self"].shape if "self" in given else given["input_sizes"]
    return type(first) is Linear or (first < 0 and type(shape[given["dim"]]) is Linear)


def sliced(run: Run, step: Step) -> Any:
    if not counts_from_end(step):
        return run.call(step)
    given, source, (dim,) = arguments_of(step), step.arguments["self"], dims_of(step)
    first = given["start" if step.name == "slice" else "index"]
    first = run.count(first) + (run.count(source.shape[dim]) if size_at(first, SOME_SIZES) < 0 else 0)
    if step.name == "select":
        return run.taken(run.get(source), dim, first[None]).squeeze(dim)
    return run.taken(run.get(source), dim, run.places(step.results[0].shape[dim]) * given["step"] + first.clamp(min=0))


def split(run: Run, step: Step) -> Any:
    source, (dim,) = step.arguments["self"], dims_of(step)
    if not counts_from_end(step):
        return run.call(step)
    sizes = step.arguments["split_sizes"]
    starts = itertools.accumulate(map(run.count, sizes), initial=0)
    return [
        run.taken(run.get(source), dim, run.places(size) + start) for size, start in zip(sizes, starts, strict=False)
    ]


def strided(run: Run, step: Step) -> Any:
    """Autograd's way into a view that was edited. The filler must be the end of the memory, on both sides."""
    source, result, x = step.arguments["self"], step.results[0], run.get(step.arguments["self"])
    strides, first = run.get(step.arguments["stride"]), run.get(step.arguments.get("storage_offset") or 0)
    if len(source.varying) == len(result.varying) == 1:
        (old,), (new,) = source.varying, result.varying
        reach = first + sum((size - 1) * strides[dim] for dim, size in enumerate(result.shape) if dim != new)
        if (
            x.size(old) * x.stride(old) == x.numel() == run.get(result.shape[new]) * strides[new]
            and reach < strides[new]
        ):
            return run.call(step)
    refuse(step, "it follows an edit of a view, in which it would mix filler with real entries")


def unsliced(run: Run, step: Step) -> Any:
    grad, shape, dim = (step.arguments[key] for key in ("grad_output", "input_sizes", "dim"))
    if counts_from_end(step):
        refuse((shape[dim], step.arguments.get("start"), step.arguments.get("index")))
    return run.call(step, grad_output=run.filled(grad, 0, [dim % len(shape)] if step.name == "slice_backward" else []))


def moved(run: Run, step: Step) -> Any:
    source, dims = step.arguments["self"], dims_of(step, "dims")
    if not set(dims) & set(source.varying):
        return run.call(step)
    if step.name == "roll" and len(dims) != len(step.arguments["shifts"]):
        refuse(source)
    x = run.get(source)
    for at, dim in enumerate(dims):
        places, count = run.places(source.shape[dim]), run.count(source.shape[dim])
        places = count - 1 - places if step.name == "flip" else (places - step.arguments["shifts"][at]) % count
        x = run.taken(x, dim, places)
    return x


def joined(run: Run, step: Step) -> Any:
    """Each part's real entries move up to those of the part before."""
    result, x = step.results[0], run.call(step)
    dim = arguments_of(step)["dim"] % len(result.shape)
    sizes = [part.shape[dim] for part in step.arguments["tensors"] if len(part.shape) == len(result.shape)]
    if Linear not in map(type, sizes[:-1]):
        return x
    places = source = run.places(result.shape[dim])
    end = 0
    for size in sizes[:-1]:
        end = end + run.count(size)
        source = source + (places >= end) * (run.get(size) - run.count(size))
    return run.taken(x, dim, source)


def padded(run: Run, step: Step) -> Any:
    source, sizes = step.arguments["self"], step.arguments["pad"]
    dims = [len(source.shape) - 1 - at for at, after in enumerate(sizes[1::2]) if after > 0]
    return run.call(step, self=run.filled(source, arguments_of(step)["value"], dims))


def repeated(run: Run, step: Step) -> Any:
    ends = run.filled(step.arguments["repeats"], 0).cumsum(0)
    return torch.searchsorted(ends, run.places(step.arguments["output_size"]), right=True)
