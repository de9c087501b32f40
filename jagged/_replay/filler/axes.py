"""Which varying axes a step keeps in place, and the rules for steps that need no more than that."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from jagged._base import torch_private
from jagged._replay.operators import CHECK_PROBABILITIES, index_sizes
from jagged._replay.run import Run
from jagged._replay.steps import Linear, Step, Value, size_at, symbols_in
from jagged._tensor import rule_table, token_axis

Rule = Callable[[Run, Step], Any]


_ELEMENTWISE = re.compile("__i?[lr]shift__|log_sigmoid_backward|(geometric|cauchy|log_normal|random)_|_standard_gamma")


SOME_SIZES = [101 + 2 * symbol for symbol in range(256)]  # at which to ask about axes


class LetsFillerIn(Exception):
    def __init__(self, why: str, sizes: Any) -> None:
        self.why, self.symbols = why, symbols_in(sizes)


def refuse(sizes: Any, why: str = "it acts along an axis that ends in filler") -> NoReturn:
    raise LetsFillerIn(why, sizes)


def arguments_of(step: Step) -> dict[str, Any]:
    return torch_private.parameter_defaults(step.op) | step.arguments


def dims_of(step: Step, key: str = "dim") -> list[int]:
    """Those that the call names; if it names none, all."""
    rank, dims = len(step.arguments.get("self", step.operands[0][1]).shape), arguments_of(step).get(key)
    dims = [dims] if type(dims) is int else dims or range(rank)
    return [dim % rank for dim in dims] if rank else []


@functools.cache
def _axis_rule(op: Any) -> Any:
    """A derivative keeps an axis where its operator does."""
    name = rule_table.name_of(op)
    if _ELEMENTWISE.fullmatch(name) or torch.Tag.pointwise in op.tags:
        return token_axis.rule_for(torch.ops.aten.add.Tensor)
    if re.match("renorm|_weight_norm|.*batch_norm_with_update", name):  # these mix all axes but one
        return None
    others = torch_private.overloads_of(name.removesuffix("_backward")) if name.endswith("_backward") else []
    if name in ("jagged::gated_backward", "jagged::rmsnorm_backward"):
        others = [torch.ops.jagged.gated.default]
    return next(filter(None, map(token_axis.rule_for, (op, *others[:1]))), None)


def _stand_in(item: Any) -> Any:
    if type(item) is Value:
        return torch.empty(_stand_in(item.shape), dtype=item.dtype, device="meta")
    return [*map(_stand_in, item)] if type(item) is tuple else size_at(item, SOME_SIZES)


def lost_axes(step: Step) -> list[tuple[str, Value, int, bool]]:
    """Each varying axis of an operand that some result does not have in place, and whether another does."""
    results = [own for own in step.results if own and own.shape != (0,)] or step.targets
    rule, lost = _axis_rule(step.op), []
    arguments = {key: _stand_in(item) for key, item in arguments_of(step).items()}
    calls = [token_axis.Call(step.name.removesuffix("_"), arguments, _stand_in(out)) for out in results]
    for key, value in step.operands:
        for dim in value.varying:
            is_set = key in ("test_elements", "boundaries")
            places = [None if rule is None or is_set else rule(call, key, value.shape, dim) for call in calls]
            kept = [
                at is not None and 0 <= at < len(out.shape) and out.shape[at] == value.shape[dim]
                for at, out in zip(places, results, strict=True)
            ]
            if not all(kept):
                lost.append((key, value, dim, any(kept)))
    return lost


def made_valid(run: Run, step: Step) -> dict[str, Any]:
    """The operands whose filler a kernel would check, or use as an address."""
    checked = CHECK_PROBABILITIES.get(step.name, ())
    changes: dict[str, Any] = {key: run.filled(value, 0.5) for key, value in step.operands if key in checked}
    for (key, place), size in index_sizes(step.name.removesuffix("_"), step.arguments).items():
        if place is None:
            changes[key] = run.filled(step.arguments[key], step.arguments.get("ignore_index", 0))
        else:
            index = run.filled(step.arguments[key][place], 0)
            index = torch.where(index < 0, index + run.count(size), index) if type(size) is Linear else index
            changes.setdefault(key, run.get(step.arguments[key]))[place] = index
    return changes


def in_place(run: Run, step: Step) -> Any:
    """The default. A derivative may also add up an axis, for a weight's gradient."""
    changes, name = made_valid(run, step), step.name
    for key, value, dim, is_kept in lost_axes(step):
        if name.endswith("_backward") and (is_kept or _only_for_weights(step, key, dim)):
            changes[key] = run.filled(value, 0)
        elif not (is_kept and re.match("_scaled_dot_product|.*batch_norm", name)):  # which also return other things
            refuse(value.shape[dim], "it is not known to keep apart the entries of an axis that ends in filler")
    return run.call(step, **changes)


def _only_for_weights(step: Step, key: str, dim: int) -> bool:
    """Whether a derivative would keep this axis, had it been asked for the gradient of its input."""
    mask = step.arguments.get("output_mask")
    return mask is not None and not mask[0] and (dim == 0 or "batch_norm" in step.name) and key != "weight"


def as_is(run: Run, step: Step) -> Any:
    """Each entry of the result depends only on the entries up to its own place."""
    return run.call(step)


def reshaped(run: Run, step: Step) -> Any:
    """Filler stays at the end of an axis if as much lies in front of that axis as before."""
    source, result = step.arguments["self"], step.results[0]
    old, new = ([math.prod(_stand_in(own.shape[:dim])) for dim in own.varying] for own in (source, result))
    if old != new:
        refuse((source, result), "it would move filler among the real entries")
    return run.call(step)


def indexed(run: Run, step: Step) -> Any:
    """A real index points to a real entry, and that of filler to the first; or as a target it is the one to ignore."""
    return run.call(step, **made_valid(run, step))


def on_rows(run: Run, step: Step) -> Any:
    """One of the library's own operators. Filler values lie in none of its rows."""
    changes = {}
    if step.arguments.get("placement") == "left":
        dense = step.arguments.get("dense") or step.results[0]
        if 1 in dense.varying:
            refuse(dense.shape[1], "rows that are padded on the left end in filler")
    for key, item in step.arguments.items():
        if key.endswith(("offsets", "indptr")) and item is not None:
            changes[key] = run.as_offsets(item) if type(item) is Value else [*map(run.as_offsets, item)]
        elif type(item) is Value and key == "index":
            changes[key] = run.filled(item, 0)
        elif (
            type(item) is Value
            and item.dtype.is_floating_point
            and any(own and not own.varying for own in step.results)
        ):
            changes[key] = run.filled(item, 0)  # a weight's gradient may add up all values
    return run.call(step, **changes)
