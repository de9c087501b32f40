"""`linear_cross_entropy`, in the releases of torch that have it. Each value is a sample, so torch's chunks serve."""

from typing import Any

import torch

from jagged._rules.generic.features import trailing_features
from jagged._rules.lowering.broadcasting import align_per_value
from jagged._rules.registry import FUNCTION, RAGGED_AXES, implements
from jagged._tensor.dispatch import tensors_in
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor, wrap


@implements("linear_cross_entropy", route=FUNCTION, takes=RAGGED_AXES)
def linear_cross_entropy(
    func: Any, x: torch.Tensor, linear_weight: torch.Tensor, target: torch.Tensor, **options: Any
) -> torch.Tensor:
    """The target holds a class for each vector of `x`, or with its rank a probability for each class."""
    shared = tensors_in((linear_weight, *options.values()))
    if not (isinstance(x, JaggedTensor) and trailing_features(x)) or JaggedTensor in map(type, shared):
        raise unsupported(
            func,
            "unless the input is jagged, with features last, and the weights are dense",
            "Call F.linear, and then F.cross_entropy.",
        )
    if linear_weight.dim() != 2 or target.dim() not in (x.dim(), x.dim() - 1):
        raise ValueError(
            f"linear_cross_entropy: needs a weight [C, D], and a target with the axes of the input {list(x.shape)} or "
            f"all but the last, but they are {list(linear_weight.shape)} and {list(target.shape)}"
        )
    holds_classes = target.dim() < x.dim()
    layout, (values, target) = align_per_value(func, (x, target.unsqueeze(-1) if holds_classes else target))
    if target.shape[:-1] != values.shape[:-1]:
        raise ValueError(f"linear_cross_entropy: the target and the input {list(x.shape)} differ in a feature axis")
    target = target.flatten() if holds_classes else target.flatten(0, -2)
    loss = func(values.flatten(0, -2), linear_weight, target, **options)
    return wrap(loss.view(values.shape[:-1]), layout.removing([x.dim() - 1])) if loss.dim() else loss
