"""Losses on two ragged axes. A reduction counts real values only."""

from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import advice, torch_private
from jagged._rules.nn import losses as one_axis
from jagged._rules.pairs.broadcasting import align_call, common_pairs, for_each_pair, names_ruled_by, place_one_axis
from jagged._tensor.autograd import wrap
from jagged._tensor.pairs import PairTensor, implements_on_pairs, unsupported_on_pairs, wrap_pairs
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor


@implements_on_pairs(*names_ruled_by(one_axis.elementwise, one_axis.l1_loss))
def elementwise(func: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if func is F.l1_loss and "weight" not in kwargs:
        kwargs["weight"] = torch_private.l1_loss_weight()
    layout, operands, options = align_call(func, args, kwargs, for_each_pair)
    loss = func(*operands, **options)
    return wrap_pairs(loss, layout) if loss.dim() else loss


@implements_on_pairs("kl_div")
def kl_div(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The "batchmean" is the sum divided by the size of axis 0, as on dense input."""
    if one_axis.reduction_of(Call(func, args, kwargs)) != "batchmean":
        return elementwise(func, *args, **kwargs)
    layout, rank = common_pairs(func, args[:2])
    if rank - args[0].dim() in layout.axes[1:]:
        raise unsupported_on_pairs(
            func, "with reduction='batchmean' when axis 0, by whose size it divides, is ragged", advice.OTHER_REDUCTION
        )
    return elementwise(func, *args, **{**kwargs, "reduction": "sum"}) / args[0].size(0)


@implements_on_pairs(*names_ruled_by(one_axis.class_loss), dispatch=False)
def class_loss(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The classes lie along axis 1, which is a feature axis or, as with keys, a ragged one."""
    call = Call(func, args, kwargs)
    scores, target = call["input"], call["target"]
    if not isinstance(scores, PairTensor) or isinstance(call["weight"], JaggedTensor) or scores._layout.axes[0] == 1:
        raise unsupported_on_pairs(func, "other than as scores whose classes lie along a feature axis or a ragged one")
    if target.dim() not in (scores.dim(), scores.dim() - 1):
        raise ValueError(
            f"{call.name}: the target {list(target.shape)} needs the axes of the input {list(scores.shape)}, "
            "or all but axis 1, which holds the classes"
        )
    holds_classes = target.dim() < scores.dim()
    operands = scores, target.unsqueeze(1) if holds_classes else target
    layout, rank = common_pairs(func, operands)
    if 1 not in layout.axes:
        scores, target = (for_each_pair(func, x, layout, rank).movedim(layout.values_dim(1), 1) for x in operands)
        loss = call.run(input=scores, target=target.squeeze(1) if holds_classes else target)
        return wrap_pairs(loss, layout.removing([1])) if loss.dim() else loss

    layout = layout.running_along(1)
    if not holds_classes:
        target = wrap(for_each_pair(func, target, layout, rank), layout.by_line())
    elif type(target) is JaggedTensor:
        target = place_one_axis(func, operands[1], layout, rank)[0].squeeze(1)
    else:
        raise unsupported_on_pairs(func, "with classes along one of them, unless the target has just the other")
    by_line = wrap(for_each_pair(func, scores, layout, rank), layout.by_line())
    with torch_private.torch_function_on():
        loss = call.run(input=by_line, target=target)
    batch, line, _ = layout.removing([1]).axes
    return wrap(loss, layout.lines.layout((batch, line))) if loss.dim() else loss
