"""Rules for steps that combine the entries of a varying axis, or count them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.library import wide_dtype
from jagged._replay.filler.axes import arguments_of, dims_of, in_place, lost_axes, made_valid, refuse
from jagged._replay.run import Run
from jagged._replay.steps import Step, Value
from jagged._tensor import rule_table
from jagged_kernels.common.reduction_dtypes import extreme_value

_NO_REDUCTION, _MEAN, _SUM = range(3)  # as ATen numbers them


def _fill_for(name: str, given: dict[str, Any], dtype: torch.dtype) -> Any:
    """What leaves a reduction as it is, or sorts last."""
    if re.fullmatch("sum|nansum|any|_is_any_true|count_nonzero|linalg_vector_norm", name):
        return math.inf if given.get("ord", 1) < 0 else 0
    if name in ("prod", "all", "_is_all_true"):
        return 1
    is_last = "min" in name or name == "searchsorted" or given.get("largest", given.get("descending")) is False
    if is_last and dtype.is_floating_point and name in ("sort", "topk"):
        return math.nan
    return is_last if dtype is torch.bool else extreme_value(dtype, is_last)


def reduced(run: Run, step: Step) -> Any:
    if "other" in step.arguments:
        return in_place(run, step)
    source, dims, given = step.arguments["self"], dims_of(step), arguments_of(step)
    if step.name.startswith("arg") and given["dim"] is None and source.varying != [0]:
        refuse(source, "it would count filler in the place that it gives")
    x = run.filled(source, _fill_for(step.name, given, source.dtype), dims)
    if step.name == "sort":
        return torch.sort(x, stable=True, dim=given["dim"], descending=given["descending"])
    if step.name == "topk" and dims[0] in source.varying:  # a real entry must win a tie with filler
        ordered = torch.sort(x, stable=True, dim=dims[0], descending=given["largest"])
        return [part.narrow(dims[0], 0, given["k"]).contiguous() for part in ordered]
    return run.call(step, self=x)


def _count_of(run: Run, value: Value, dims: Sequence[int]) -> Any:
    return math.prod(run.count(value.shape[dim]) for dim in dims)


def averaged(run: Run, step: Step) -> Any:
    source, dims, given = step.arguments["self"], dims_of(step), arguments_of(step)
    if not set(dims) & set(source.varying):
        return run.call(step)
    x, count = run.filled(source, 0, dims), _count_of(run, source, dims)
    mean = x.sum(dims, keepdim=True, dtype=torch.promote_types(wide_dtype(x.dtype), step.results[0].dtype)) / count
    if step.name == "mean":
        return mean if given.get("keepdim") else mean.squeeze(dims)
    squares = run.masked((x - mean).abs().square(), source, dims)
    spread = squares.sum(dims, keepdim=True) / (
        count - (1 if given["correction"] is None else given["correction"])
    ).clamp(min=0)
    results = [spread.sqrt() if step.name.startswith("std") else spread, mean][: len(step.results)]
    return [x if given["keepdim"] else x.squeeze(dims) for x in results]


def summed(run: Run, step: Step) -> Any:
    """For an operator that is linear along the axes which it does not keep."""
    if step.arguments.get("scale_grad_by_freq"):
        refuse(step.arguments, "it would count the filler")
    changes = made_valid(run, step)
    for key, value, dim, _ in lost_axes(step):
        if value.dtype.is_floating_point or key not in changes:
            changes[key] = run.filled(value, 0, [dim] if key not in changes else None)
    return run.call(step, **changes)


def convolved(run: Run, step: Step) -> Any:
    """Zeros in the filler act as padding."""
    return run.call(step, **{key: run.filled(value, 0) for key, value in step.operands if value.varying})


def normalized(run: Run, step: Step) -> Any:
    """A batch norm in training, with the statistics of the real entries."""
    given, source = run.get_all(step), step.arguments["input"]
    if not given.get("training", given.get("train", step.name == "cudnn_batch_norm_backward")):
        return in_place(run, step)
    dims = [0, *range(2, len(source.shape))]
    count, shape = _count_of(run, source, dims), (-1, *[1] * (len(source.shape) - 2))

    def wide(key: str) -> Any:
        return given[key].to(wide_dtype(given[key].dtype))

    def mean_of(x: torch.Tensor) -> torch.Tensor:
        return run.masked(x, source, dims).sum(dims) / count

    weight, x = 1 if given["weight"] is None else wide("weight"), wide("input")
    if step.name.endswith("backward"):
        scale, grad = (
            wide("save_invstd" if "save_invstd" in given else "save_var"),
            wide(next(key for key in given if "grad" in key)),
        )
        unit = (x - wide("save_mean").view(shape)) * scale.view(shape)
        shift, slope = mean_of(grad), mean_of(grad * unit)
        return (
            (grad - shift.view(shape) - unit * slope.view(shape)) * (scale * weight).view(shape),
            slope * count,
            shift * count,
        )
    mean = mean_of(x)
    spread = mean_of((centred := x - mean.view(shape)).square())
    momentum, scale = (
        given.get("momentum", given.get("exponential_average_factor")),
        (spread + given["eps" if "eps" in given else "epsilon"]).rsqrt(),
    )
    if given.get("running_mean") is not None:
        for running, own in (given["running_mean"], mean), (given["running_var"], spread * count / (count - 1)):
            running.lerp_(own.to(running.dtype), momentum)
    result = centred * (scale * weight).view(shape)
    return result if given["bias"] is None else result + wide("bias").view(shape), mean, scale, x.new_empty(0)


def loss(run: Run, step: Step) -> Any:
    source, reduction = step.arguments["self"], arguments_of(step)["reduction"]
    if reduction == _NO_REDUCTION:
        return in_place(run, step)
    if step.name.endswith("backward"):
        grad = run.get(step.arguments["grad_output"])
        grad = (
            (grad.to(wide_dtype(grad.dtype)) / _count_of(run, source, dims_of(step))).to(grad.dtype)
            if reduction == _MEAN
            else grad
        )
        return run.call(step, grad_output=grad, reduction=_SUM)
    losses = run.call(step, reduction=_NO_REDUCTION, **made_valid(run, step))
    total = run.masked(losses, source, source.varying).sum(dtype=wide_dtype(losses.dtype))
    return total / _count_of(run, source, dims_of(step)) if reduction == _MEAN else total


def searched(run: Run, step: Step) -> Any:
    source = step.arguments["sorted_sequence"]
    if step.arguments.get("sorter") is not None:
        refuse(step.arguments)
    x = run.filled(source, _fill_for(step.name, {}, source.dtype), [len(source.shape) - 1])
    return run.call(step, sorted_sequence=x).clamp(max=run.count(source.shape[-1]))


def with_counts(numbers: tuple[Any, ...], run: Run, step: Step) -> Any:
    """A size as a number, such as the divisor of a mean, is the real one."""
    name, result = step.name, step.results[0]
    if name in ("scalar_tensor", "full", "new_full", "full_like", "fill", "fill_"):
        key = next(key for key in ("s", "fill_value", "value") if key in step.arguments)
        return run.call(step, **{key: 0}) + run.count(step.arguments[key])
    if name.startswith("masked_fill"):
        return torch.where(
            run.get(step.arguments["mask"]), run.count(step.arguments["value"]), run.get(step.arguments["self"])
        )
    if not rule_table.is_pointwise(name) or not step.operands:
        refuse(numbers, "it takes a size that would count the filler")

    def operand(key: str, item: Any) -> Any:
        if type(item) is Value:  # half precision cannot count
            return (x := run.get(item)).to(wide_dtype(x.dtype)) if item.dtype.is_floating_point else run.get(item)
        if name.startswith("clamp") and type(item) in (int, float):
            return run.places(1).new_full((), item, dtype=result.dtype)
        return run.count(item)

    operands = {key: operand(key, item) for key, item in step.arguments.items() if key != "out"}
    tensors = {key for key, item in operands.items() if torch.is_tensor(item)}
    for op in torch_private.overloads_of(name.removesuffix("_")):  # one that takes a number would read the tensor
        if tensors <= {key for _, key in torch_private.tensor_parameters(op)} and not torch_private.edits_operands(op):
            return op(**operands)
    refuse(numbers, "it takes a size that would count the filler")
