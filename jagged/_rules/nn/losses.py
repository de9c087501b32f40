"""The losses of `torch.nn.functional`. A reduction counts real values only; without one the result is jagged.

Where each value is a sample, torch's own loss runs on the values. Where a loss reads along the ragged axis, as
when a row holds one score for each of its candidates, it is composed from operators that work row by row.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base import advice, torch_private
from jagged._ops.library import wide_dtype
from jagged._rules.generic.dtypes import widened, widened_dtype
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.lowering.broadcasting import (
    align_call_per_value,
    align_per_value,
    common_axes,
    common_layout,
    for_each_value,
)
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, implements
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap

_REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's enumeration


_ELEMENTWISE: dict[str, Any] = {"takes": RAGGED_AXES, "acts_on": 0, "broadcasts": True}


@implements(
    *"mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits".split(),
    *"poisson_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss".split(),
    **_ELEMENTWISE,
)
def elementwise(func: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    layout, operands, options = align_call_per_value(func, args, kwargs)  # most losses refuse to broadcast
    loss = func(*operands, **options)
    return wrap(loss, layout) if loss.dim() else loss


_elementwise_any = functools.partial(lowered_call, Declaration(**_ELEMENTWISE), elementwise)


@implements("l1_loss", takes=ANY)
def l1_loss(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if func is F.l1_loss and "weight" not in kwargs:
        kwargs["weight"] = torch_private.l1_loss_weight()
    return _elementwise_any(func, *args, **kwargs)  # type: ignore[no-any-return]


@implements("kl_div", takes=ANY)
def kl_div(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The "batchmean" is the sum divided by the size of axis 0, as on dense input: usually the number of rows."""
    if reduction_of(Call(func, args, kwargs)) != "batchmean":
        return _elementwise_any(func, *args, **kwargs)  # type: ignore[no-any-return]
    x = args[0]
    if any(isinstance(t, JaggedTensor) and t.dim() - x.dim() in t._layout.ragged_dims for t in args[:2]):
        raise unsupported(
            func,
            "with reduction='batchmean' when axis 0, by whose size it divides, is the ragged one",
            advice.OTHER_REDUCTION,
        )
    return _elementwise_any(func, *args, **{**kwargs, "reduction": "sum"}) / x.size(0)  # type: ignore[no-any-return]


@implements("gaussian_nll_loss", route=FUNCTION, takes=ANY)
def gaussian_nll_loss(func: Any, x: torch.Tensor, target: torch.Tensor, var: Any, **options: Any) -> torch.Tensor:
    """A variance that lacks the last axis is shared along it, unlike an operand that broadcasts."""
    if isinstance(var, torch.Tensor):
        if var.dim() not in (x.dim(), x.dim() - 1):
            raise ValueError(
                f"gaussian_nll_loss: var {list(var.shape)} needs the axes of the input {list(x.shape)}, "
                "or all but the last"
            )
        var = var if var.dim() == x.dim() else var.unsqueeze(-1)
    return _elementwise_any(func, x, target, var, **options)  # type: ignore[no-any-return]


def reduction_of(call: Call) -> str:
    """The reduction's name, from any of torch's three ways to give it."""
    if call["size_average"] is not None or call["reduce"] is not None:
        average, reduce = (call[flag] is None or call[flag] for flag in ("size_average", "reduce"))
        return "none" if not reduce else "mean" if average else "sum"
    reduction = call["reduction"]
    return _REDUCTIONS[reduction] if reduction in range(len(_REDUCTIONS)) else reduction


def _reduce(call: Call, losses: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """With `weights`, a mean divides by their sum."""
    reduction = reduction_of(call)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{call.name}: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


def _composed(loss: Callable[[Call], torch.Tensor]) -> Rule:
    """The rule for a loss that is written in public operators on JaggedTensors."""

    @functools.wraps(loss)
    def rule(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch_private.any_autocast():
            op = name_of(func)
            args, kwargs = tuple(widened(op, x) for x in args), {key: widened(op, x) for key, x in kwargs.items()}
        with torch_private.torch_function_on():
            return loss(Call(func, args, kwargs))

    return rule


@implements("cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd", takes=RAGGED_AXES)
def class_loss(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The classes lie along axis 1. A target holds one of them, or with the input's rank a probability for each."""
    call = Call(func, args, kwargs)
    scores, target = call["input"], call["target"]
    if isinstance(call["weight"], JaggedTensor):
        raise unsupported(func, "as the weight of the classes")
    if scores.dim() < 2 or target.dim() not in (scores.dim(), scores.dim() - 1):
        raise ValueError(
            f"{call.name}: the target {list(target.shape)} needs the axes of the input {list(scores.shape)}, "
            "or all but axis 1, which holds the classes"
        )
    if isinstance(scores, JaggedTensor) and len(scores._layout.ragged) > 1 and 1 in scores._layout.ragged_dims:
        return _class_loss_along_one(call)
    if isinstance(scores, JaggedTensor) and 1 in scores._layout.axes:
        with torch_private.torch_function_on():
            return _class_loss_along_rows(call)
    holds_classes = target.dim() < scores.dim()
    layout, operands = align_per_value(func, (scores, target.unsqueeze(1) if holds_classes else target))
    if 1 in layout.axes:
        raise unsupported(func, "as the probabilities, along its batch or ragged axis, for dense scores")
    scores, target = (operand.movedim(layout.values_dim(1), 1) for operand in operands)
    loss = call.run(input=scores, target=target.squeeze(1) if holds_classes else target)
    return wrap(loss, layout.removing([1])) if loss.dim() else loss


def _class_loss_along_one(call: Call) -> torch.Tensor:
    """The classes lie along one of several ragged axes, so each position of the others is a row of scores."""
    scores, target = call["input"], call["target"]
    holds_classes, rank = target.dim() < scores.dim(), scores.dim()
    operands = scores, target.unsqueeze(1) if holds_classes else target
    layout = levels.along(common_layout(call.func, operands)[1], 1)
    rows, outer = levels.segments(layout), common_axes(call.func, operands, rank, without=1)
    if not holds_classes:
        target = wrap(for_each_value(call.func, target, layout, layout.count, rank), rows)
    elif isinstance(target, JaggedTensor):
        target = for_each_value(call.func, operands[1], outer, rows.rows, rank).squeeze(outer.values_dim(1))
    else:
        raise layout.refusal(call.name, "with classes along one of them, unless the target has just the other")
    scores = wrap(for_each_value(call.func, scores, layout, layout.count, rank), rows)
    with torch_private.torch_function_on():
        loss = call.run(input=scores, target=target)
    return wrap(loss, outer.removing([1])) if loss.dim() else loss  # type: ignore[no-any-return]


def _class_loss_along_rows(call: Call) -> torch.Tensor:
    """Each row has as many classes as values."""
    scores, target, smoothing = _row_scores(call), call["target"], call["label_smoothing"] or 0.0
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{call.name}: label_smoothing must lie in [0, 1], but it is {smoothing}")
    from_logits = call.name.startswith("cross_entropy")
    terms = _weighted(call, -(scores.log_softmax(1) if from_logits else scores))
    if from_logits and target.dim() == scores.dim() and target.is_floating_point():
        losses, counted, weights = (terms * target).sum(1), None, None
    else:
        counted = _counted_targets(call, scores, call["ignore_index"])
        losses = _at_targets(terms, target).where(counted, 0)
        weights = counted if call["weight"] is None else _target_weights(call).to(scores.dtype).where(counted, 0)
    if smoothing:
        uniform = terms.sum(1) / _class_counts(scores).clamp(min=1)
        losses = (1 - smoothing) * losses + smoothing * (uniform if counted is None else uniform.where(counted, 0))
    return _rounded(_reduce(call, losses, weights), widened_dtype("nll_loss", call["input"].dtype, scores.device))


def _row_scores(call: Call) -> Any:
    """The input of a loss whose classes lie along the ragged axis, in float32 or wider."""
    scores, target, weight = call["input"], call["target"], call["weight"]
    if (
        not isinstance(scores, JaggedTensor)
        or scores._layout.axes != STANDARD_AXES
        or (isinstance(target, JaggedTensor) and target.dim() != scores.dim())
    ):
        raise ValueError(
            f"{call.name}: the classes lie along axis 1, which in {list(scores.shape)} is not a feature axis, so "
            "this needs rows [B, j] of scores and a dense class for each row; for a class at each value, move the "
            "classes there, as with transpose(1, 2), or flatten the input with view(-1, C) and the target with view(-1)"
        )
    if weight is not None and (weight.dim() != 1 or weight.size(0) < scores.max_len):
        raise ValueError(
            f"{call.name}: weight {list(weight.shape)} needs one axis, with an entry for each of up to "
            f"{scores.max_len} classes"
        )
    return scores.to(wide_dtype(scores.dtype))


def _rounded(loss: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Back in the input's dtype, if that is floating point."""
    return loss.to(dtype) if dtype.is_floating_point else loss


def _weighted(call: Call, terms: Any) -> Any:
    return terms if call["weight"] is None else terms * call["weight"].view(-1, *[1] * (terms.dim() - 2))


def _target_weights(call: Call) -> torch.Tensor:
    return _gather_clamped(call["weight"], call["target"].flatten().long()).view_as(call["target"])


def _class_counts(scores: JaggedTensor) -> torch.Tensor:
    return scores.lengths().view(-1, *[1] * (scores.dim() - 2))


def _counted_targets(call: Call, scores: JaggedTensor, ignored: int | None) -> torch.Tensor:
    """Which targets are not ignored. Reads the device, to check that each of those lies in its row."""
    target, shape = call["target"], [scores.size(0), *scores.shape[2:]]
    if list(target.shape) != shape or target.dtype not in (torch.int64, torch.uint8):
        raise ValueError(
            f"{call.name}: the classes of {list(scores.shape)} lie along its ragged axis, so the target must be "
            f"int64 {shape}, not {target.dtype} {list(target.shape)}; if they lie along another, transpose it to axis 1"
        )
    counted = torch.ones_like(target, dtype=torch.bool) if ignored is None else target.long() != ignored
    outside = counted & ((target < 0) | (target >= _class_counts(scores)))
    if not offsets_cache.is_readable(outside):
        torch_private.assert_on_device(~outside.any(), f"{call.name}: a target lies outside its row")
    elif outside.any():
        place = tuple(outside.nonzero()[0].tolist())
        raise IndexError(
            f"{call.name}: the target of row {place[0]} is {int(target[place])}, "
            f"but that row has {int(scores.lengths()[place[0]])} classes"
        )
    return counted


def _at_targets(scores: JaggedTensor, target: torch.Tensor) -> torch.Tensor:
    starts = scores._offsets[:-1].long().view(-1, *[1] * (target.dim() - 1))
    return _gather_clamped(unwrap(scores), starts + target)


def _gather_clamped(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`gather` along axis 0, where an ignored target may point anywhere and gets an arbitrary entry."""
    if not source.size(0):
        source = source.sum(0, keepdim=True)
    return source.gather(0, index.clamp(0, source.size(0) - 1))


def _require_vectors(call: Call, *operands: torch.Tensor) -> None:
    if any(operand.dim() != 2 for operand in operands):
        raise ValueError(
            f"{call.name}: expected one vector for each sample, [B, j], but the input is {list(operands[0].shape)}; "
            "to make each value a sample, merge the axes of the operands with flatten(0, 1)"
        )


@implements("multi_margin_loss")
@_composed
def multi_margin_loss(call: Call) -> torch.Tensor:
    _require_vectors(call, call["input"])
    scores, target, power = _row_scores(call), call["target"], call["p"]
    if power not in (1, 2):
        raise ValueError(f"multi_margin_loss: p must be 1 or 2, not {power}")
    _counted_targets(call, scores, None)
    shortfalls = (scores - _at_targets(scores, target)[:, None] + call["margin"]).relu() ** power
    losses = shortfalls.masked_fill(scores.positions() == target[:, None], 0).mean(1)
    if call["weight"] is not None:
        losses = losses * _target_weights(call)
    return _rounded(_reduce(call, losses), call["input"].dtype)


@implements("multilabel_soft_margin_loss", route=FUNCTION)
@_composed
def multilabel_soft_margin_loss(call: Call) -> torch.Tensor:
    scores, target = torch.broadcast_tensors(call["input"], call["target"])
    terms = -(target * F.logsigmoid(scores) + (1 - target) * F.logsigmoid(-scores))
    terms = widened("sum", terms if call["weight"] is None else terms * call["weight"])  # torch's mean is a sum
    return _reduce(call, _within_rows(call, terms).mean(-1))


def _within_rows(call: Call, x: Any) -> Any:
    """`x`, whose last axis is about to be reduced."""
    if x._layout.axes[0] == x.dim() - 1:
        raise unsupported(call.func, "when the last axis, along which it reads, is the batch axis", advice.MOVE_BATCH)
    return x


@implements("cosine_embedding_loss")
@_composed
def cosine_embedding_loss(call: Call) -> torch.Tensor:
    first, second, target = call["input1"], call["input2"], call["target"]
    _require_vectors(call, first, second)
    if target.dim() != 1:
        raise ValueError(f"cosine_embedding_loss: the target needs one axis, but it is {list(target.shape)}")
    first, second = (_within_rows(call, operand) for operand in torch.broadcast_tensors(first, second))
    dtype = torch.promote_types(first.dtype, second.dtype)
    first, second = (operand.to(wide_dtype(dtype)) for operand in (first, second))
    squares = [operand.square().sum(1) + 1e-12 for operand in (first, second)]  # torch's constant
    cosine = (first * second).sum(1) / (squares[0] * squares[1]).sqrt()
    losses = (1 - cosine).where(target == 1, 0) + (cosine - call["margin"]).clamp(min=0).where(target == -1, 0)
    return _rounded(_reduce(call, losses), dtype)


@implements("pairwise_distance")
@_composed
def pairwise_distance(call: Call) -> torch.Tensor:
    difference = _within_rows(call, call["x1"] - call["x2"] + call["eps"])
    return torch.linalg.vector_norm(difference, call["p"], -1, call["keepdim"])


@implements("triplet_margin_loss", "triplet_margin_with_distance_loss")
@_composed
def triplet_loss(call: Call) -> torch.Tensor:
    operands, margin = [call["anchor"], call["positive"], call["negative"]], call["margin"]
    if len({operand.dim() for operand in operands}) != 1:
        raise ValueError(f"{call.name}: the operands need one rank, not {[list(x.shape) for x in operands]}")
    if margin <= 0 and call.func is getattr(F, call.name):  # ATen takes any margin
        raise ValueError(f"{call.name}: margin must be positive, but it is {margin}")
    options = {name: call[name] for name in ("p", "eps") if call[name] is not None}
    distance: Any = call["distance_function"] or functools.partial(F.pairwise_distance, **options)
    # Two dense operands would otherwise be compared beyond the end of each row.
    anchor, positive, negative = torch.broadcast_tensors(*operands)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if call["swap"]:
        far = torch.minimum(far, distance(positive, negative))
    return _reduce(call, (margin + near - far).clamp(min=0))
