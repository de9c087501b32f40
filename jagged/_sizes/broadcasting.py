"""Tables and `PerRow` tensors as operands beside one that has the batch axis."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._sizes.forms import Form, Step, Subscripts, is_own_shape, meets_as_dense, subscripts_of
from jagged._sizes.lifting import lifted, lifted_to_heads, number_on_rows, stack_on_rows
from jagged._sizes.stacked import is_stacked, stacked_form
from jagged._sizes.uses import Use, batch_of, call_again
from jagged._structure.ambiguity import Batch
from jagged._tensor.rule_table import Rule
from jagged._tensor.signatures import Call
from jagged._tensor.sizes import RaggedSize, plain_size
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor


def broadcast(use: Use) -> Any:
    """A table along the ragged axes is a dense operand. Any other gains the batch axis, where the others have it."""
    step, changed = use.step, {}
    subscripts = subscripts_of(step)
    if use.is_edit and isinstance(use.args[0], (Table, PerRow)):
        raise _edit_by_rows(use)
    for form in step.forms:
        if type(x := form.tensor) is Table and meets_as_dense(step, form):
            changed[id(x)] = _as_positions(x, use.jagged[0], subscripts is not None and subscripts.broadcasts)
        elif isinstance(x, (Table, PerRow)):
            if subscripts is None or (found := _batch_place(subscripts, form)) is None:
                return NotImplemented
            if found == (1, -form.ndim) and _is_dense_operand(use, x):
                changed[id(x)] = stack_on_rows(x, 0, 0)
            else:
                changed[id(x)] = lifted_to_heads(use.name, _as_scalar_promotes(use, x), use.rows(), *found)
    return use.again(lambda item: changed.get(id(item), item))


def _as_scalar_promotes(use: Use, x: Any) -> Any:
    """Without axes, a float64 does not widen a float32 operand. With the batch axis it would."""
    others = [other for other in use.tensors if other is not x]
    if x.dim() or len(others) != 1 or not (x.is_floating_point() and others[0].is_floating_point()):
        return x
    return call_again(torch.Tensor.to, x, others[0].dtype)


def _is_dense_operand(use: Use, x: Any) -> bool:
    """Whether it is a stack that lies along the ragged axis, as the mask of a decoding step does."""
    if not (is_stacked(x) and x._axes) or 0 in x._axes or x.size(0) not in (1, use.rows()):
        return False
    step = Step(use.func, use.name, use.args, use.kwargs, stacked_form)
    return meets_as_dense(step, next(form for form in step.forms if form.tensor is x))


def _edit_by_rows(use: Use) -> NotImplementedError:
    way_out = "Use the out-of-place operator, or make it with B from x.shape, as in zeros(B, T)."
    return use.refusal("as the target of an edit by rows", way_out)


def _as_positions(table: Any, x: Any, broadcasts: bool) -> Any:
    """A leading axis says that a first size which equals the number of rows does so by chance."""
    dense = table._dense
    return dense[None] if broadcasts and dense.size(0) == x._layout.rows and dense.dim() < x.dim() else dense


def specialized(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """For a form of call whose tables are all dense operands, as position embeddings and masks are."""
    use, operands = Use(func, args, kwargs), [*args, *kwargs.values()]
    subscripts, tables = subscripts_of(use.step), [form for form in use.step.forms if type(form.tensor) is Table]
    places = [place for place, operand in enumerate(operands) if type(operand) is Table]
    first = next((place for place, operand in enumerate(operands) if type(operand) is JaggedTensor), None)
    if first is None or len(places) != len(tables) or use.numbers or (use.is_edit and 0 in places):
        return rule
    if subscripts is None or use.name == "einsum":  # whose equation is no part of a form
        return rule
    if not all(meets_as_dense(use.step, table) for table in tables):
        return rule
    broadcasts = subscripts.broadcasts

    def run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        if operands[first]._layout.max_len == 1:  # which no form shows
            return rule(func, *args, **kwargs)
        for place in places:
            operands[place] = _as_positions(operands[place], operands[first], broadcasts)
        options = dict(zip(kwargs, operands[len(args) :], strict=True)) if kwargs else None
        return JaggedTensor.__torch_function__(func, (), operands[: len(args)], options)

    return run


def _batch_place(subscripts: Subscripts, form: Form) -> tuple[int, int] | None:
    """How many entries the batch axis of the other operands has for each row, and where it meets this one, counted
    from the right.
    """
    batches = [(keys, batch) for other, keys in subscripts.operands if (batch := batch_of(other.tensor)) is not None]
    found = {(keys[dim], label.size // label.rows if label.rows else 1) for keys, (dim, label) in batches}
    own = next((keys for other, keys in subscripts.operands if other is form), None)
    if len(found) != 1 or own is None:
        return None
    key, factor = found.pop()
    if key in own:
        return factor, own.index(key) - len(own)
    return (factor, key) if subscripts.broadcasts and type(key) is int else None


def with_batch_in_memory(use: Use) -> Any:
    """Write out the masks that were only expanded over the batch."""

    def change(item: Any) -> Any:
        dims = [dim for dim, label in item._axes.items() if type(label) is Batch] if type(item) is Table else []
        return lifted(use.name, item, use.rows(), dims[0] - item.dim()) if dims else item

    has_any = any(Batch in map(type, table._axes.values()) for table in use.tables)
    if has_any and use.is_edit and type(use.args[0]) is Table:
        raise _edit_by_rows(use)
    return use.again(change) if has_any else NotImplemented


def norm(use: Use) -> Any:
    if use.per_row or not is_own_shape(use.step):
        return NotImplemented
    return use.again(lambda item: item._dense if type(item) is Table else plain_size(item))


def class_loss(use: Use) -> Any:
    """Over the positions of each row, as for the span of an answer, where the target T means none."""
    call = Call(use.func, use.args, use.kwargs)
    x, target, ignored = call["input"], call["target"], call["ignore_index"]
    if (batch := batch_of(x)) is None or batch[0] != 0 or target.is_floating_point() or not use.has_sizes:
        return NotImplemented
    if isinstance(target, (Table, PerRow)):
        target = lifted(use.name, target, use.rows(), 1 - x.dim())
    if type(ignored) is RaggedSize:
        is_ignored = call_again(torch.eq, target, number_on_rows(ignored, x.device, torch.int64, -target.dim()))
        target, ignored = call_again(torch.masked_fill, target, is_ignored, -100), -100
    call.func = functools.partial(call_again, use.func)
    return (
        call.run(target=target, ignore_index=ignored)
        if not isinstance(call["weight"], (Table, PerRow))
        else NotImplemented
    )
