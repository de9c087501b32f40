"""Layers that normalise or drop channels. Their statistics cover real values only."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._ops import group_norm as grouped
from jagged._ops.library import wide_dtype
from jagged._ops.segmented import Rows
from jagged._rules.generic.dtypes import widened_dtype
from jagged._rules.generic.features import is_only_first, last_axes, last_axes_advice, trailing_features
from jagged._rules.lowering.broadcasting import require_only_first, wrap_all
from jagged._rules.registry import FUNCTION, RAGGED_AXES, implements
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.autograd import unwrap
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result

# On a CPU, torch sums a `[N, C]` batch one value after another in its own dtype. The error of the result is about
# 1e-5 at this count and 1e-3 at a million; channels that lie contiguous are summed in double precision.
_LONGEST_PLAIN_SUM = 2**14


def _channels_second(func: Any, x: JaggedTensor) -> torch.Tensor:
    """The values as `[total, C, *rest]`, for an operator whose channels lie along axis 1."""
    if 1 in x._layout.axes:
        raise ValueError(
            f"{name_of(func)}: the channels lie along axis 1, which in {list(x.shape)} is not a feature axis; "
            "move them there, as with x.transpose(1, 2)"
        )
    dim = x._layout.values_dim(1)
    return unwrap(x) if dim == 1 else unwrap(x).movedim(dim, 1)


def _like(values: torch.Tensor, x: JaggedTensor) -> JaggedTensor:
    """The inverse of `_channels_second`."""
    dim = x._layout.values_dim(1)
    return wrap_result(values, x._layout) if dim == 1 else wrap(values.movedim(1, dim), x._layout)


@implements(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training", takes=RAGGED_AXES
)
def batch_norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """Every value is a sample, so this is the one layer whose rows affect each other."""
    require_only_first(func, x, args, kwargs)
    values = _channels_second(func, x)
    as_one_row = values.is_cpu and Call(func, (x, *args), kwargs)["training"] and values.size(0) > _LONGEST_PLAIN_SUM
    result = func(values.transpose(0, 1).contiguous()[None] if as_one_row else values, *args, **kwargs)
    normalized, *statistics = result if isinstance(result, tuple) else (result,)
    normalized = _like(normalized.squeeze(0).transpose(0, 1).contiguous() if as_one_row else normalized, x)
    return (normalized, *statistics) if statistics else normalized


@implements("local_response_norm", route=FUNCTION)
def local_response_norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    return _like(func(_channels_second(func, x).unsqueeze(-1), *args, **kwargs).squeeze(-1).clone(), x)


def _standardize(x: Any, dims: Sequence[int], eps: float, centre: bool) -> Any:
    """`x` at mean 0 and variance 1 over `dims`, which include the ragged axis, in float32 or wider.

    An empty row has mean and variance 0, which keeps NaN out of the backward pass.
    """
    batch, ragged = x._layout.axes
    counts = x.lengths() * math.prod(x.size(dim) for dim in dims if dim != ragged)
    counts = counts.view([-1 if dim == batch else 1 for dim in range(x.dim())])
    divisors = counts.clamp(min=1)
    with torch_private.torch_function_on():
        x = x.to(wide_dtype(x.dtype))
        x = x - x.sum(dims, keepdim=True) / divisors if centre else x
        return x * ((x * x).sum(dims, keepdim=True) / divisors + eps + (counts == 0)).rsqrt()


def _group_norm(call: Call, groups: int | None) -> tuple[JaggedTensor, torch.Tensor]:
    """The result, and the mean and variance of each row's groups. By default each channel is a group."""
    x, weight, bias = call["input"], call["weight"], call["bias"]
    values = _channels_second(call.func, x)
    if x._layout.axes[0] != 0:
        raise unsupported(call.func, "unless its batch axis comes first", "Move it there, as with x.movedim().")
    _, channels, *rest = values.shape
    groups = channels if groups is None else groups
    if groups < 1 or channels % groups:
        raise ValueError(f"{call.name}: the {channels} channels of {list(x.shape)} do not divide into {groups} groups")
    if not x.is_floating_point():
        raise ValueError(f"{call.name}: the input must be floating point, not {x.dtype}")
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (operand := call[name]) is None:
            continue
        if operand.shape != (channels,):
            raise ValueError(f"{call.name}: {name} must have the shape [{channels}], not {list(operand.shape)}")
        if operand.device != values.device or not operand.is_floating_point():
            raise ValueError(
                f"{call.name}: {name} must be floating point and on {values.device}, "
                f"but it is {operand.dtype} on {operand.device}"
            )
    if rest:  # each entry of those axes counts as a channel of its own
        weight, bias = (None if own is None else own.repeat_interleave(math.prod(rest)) for own in (weight, bias))
    rows, dtype = Rows(x._offsets, x._layout.max_len), widened_dtype(call.name, x.dtype, x.device)
    result, moments = grouped.group_norm(
        values.flatten(1) if rest else values, weight, bias, rows, groups, call["eps"], dtype
    )
    return _like(result.view(values.shape) if rest else result, x), moments


@implements("group_norm")
def group_norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    require_only_first(func, x, args, kwargs)
    call = Call(func, (x, *args), kwargs)
    return _group_norm(call, call["num_groups"])[0]


@implements("instance_norm")
def instance_norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    """The running statistics average over the rows that have a variance: those with more than one element."""
    require_only_first(func, x, args, kwargs)
    call = Call(func, (x, *args), kwargs)
    running = call["running_mean"], call["running_var"]
    if not call["use_input_stats"]:
        return batch_norm(F.batch_norm, x, *running, call["weight"], call["bias"], eps=call["eps"])
    result, moments = _group_norm(call, None)
    if running[0] is not None or running[1] is not None:
        with torch.no_grad():
            (mean, variance), counts = moments.unbind(2), x.lengths()[:, None] * math.prod(x._values.shape[1:])
            counts //= max(x.size(1), 1)
            counted = counts > 1
            for average, statistic in zip(running, (mean, variance * counts / (counts - 1)), strict=True):
                if average is not None:
                    latest = (statistic.where(counted, 0).sum(0) / counted.sum()).to(average.dtype)
                    average.lerp_(latest.where(counted.any(), average), call["momentum"])
    return result


def _over_features(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    if len(args) < 2 or not is_only_first(args, kwargs):
        return rule
    features, op = trailing_features(args[0]), torch.layer_norm if func is F.layer_norm else func

    def run(func: Any, x: JaggedTensor, shape: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
        if len(shape) > features:
            return rule(func, x, shape, *args, **kwargs)
        return wrap_all(op(unwrap(x), shape, *args, **kwargs), x._layout)

    return run


@implements(
    "layer_norm rms_norm native_layer_norm _fused_rms_norm",
    specialize=_over_features,
    takes=RAGGED_AXES,
    acts_on=lambda call: len(call["normalized_shape"]),
)
def layer_norm(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """The normalised shape may include the ragged axis, at the size of its bound, as `x.shape[1:]` does."""
    shape = args[0] if args else kwargs["normalized_shape"]
    if type(x) is not JaggedTensor or len(shape) <= trailing_features(x) or not x._layout.is_sequences:
        # The Python body of F.layer_norm would only look for subclasses a second time.
        return last_axes(len(shape), torch.layer_norm if func is F.layer_norm else func, x, *args, **kwargs)
    require_only_first(func, x, args, kwargs)
    call, first = Call(func, (x, *args), kwargs), x.dim() - len(shape)
    if call.name not in ("layer_norm", "rms_norm") or x._layout.axes[0] >= first:
        raise unsupported(
            func,
            "when the last axes, on which it acts, include the batch or the ragged axis",
            last_axes_advice(x, len(shape)),
        )
    weight, bias, eps = call["weight"], call["bias"], call["eps"]
    for sizes in (shape, *(operand.shape for operand in (weight, bias) if operand is not None)):
        if tuple(sizes) != x.shape[first:]:
            raise ValueError(
                f"{call.name}: normalized_shape, weight and bias must match the last axes of {list(x.shape)}, "
                f"but one is {list(sizes)}"
            )
    if not x.is_floating_point():
        raise ValueError(f"{call.name}: the input must be floating point, not {x.dtype}")
    eps = torch.finfo(wide_dtype(x.dtype)).eps if eps is None else eps
    result = _standardize(x, [*range(first, x.dim())], eps, centre=call.name == "layer_norm")
    with torch_private.torch_function_on():
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).to(widened_dtype(call.name, x.dtype, x.device))


@implements(
    *"dropout1d dropout2d dropout3d feature_dropout feature_dropout_".split(),
    *"feature_alpha_dropout feature_alpha_dropout_".split(),
    route=FUNCTION,
    takes=RAGGED_AXES,
)
def channel_dropout(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """Torch draws once for each entry of the first two axes, and multiplies; dispatch takes that product.

    If those are the batch and ragged axes the draws would be padded, so there each value becomes one channel.
    """
    name = name_of(func)
    unbatched = (name == "dropout1d" and x.dim() == 2) or (name == "dropout3d" and x.dim() != 5)
    if sorted(x._layout.axes) != list(STANDARD_AXES) or unbatched:
        return func(x, *args, **kwargs)
    if kwargs.get("inplace") or name.endswith("_"):
        return mutate(x, lambda values: func(values.unsqueeze(1), *args, **kwargs))
    channels = unwrap(x).unsqueeze(1)
    dropped = func(channels, *args, **kwargs)
    return x if dropped is channels else wrap(dropped.squeeze(1), x._layout)
