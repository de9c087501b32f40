"""Carry out a call on either route, and refuse one whose gradient torch would get wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._tensor import rule_table
from jagged._tensor.rule_table import Builtin, Entry, Rule
from jagged._tensor.wrapper import Wrapper

_FIRST_OPERANDS = ("condition", "input", "self", "tensors", "A", "x")
_SELECT = torch.ops.aten.select.int
UNSOUND_GRADIENTS = "with gradients inside another operator, or while __torch_function__ is off"


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any], recording: bool) -> Any:
    """Run an ATen operator below autograd. `recording` says whether autograd is on above."""
    # It hides the subclass from `__torch_function__`, and differentiates as if padded.
    if torch_private.in_functional_grad():
        raise advice.func_transform_refusal()
    entry = rule_table.dispatch_rules[func]
    if entry is None:
        # Inference mode skips the autograd layer, where composite operators normally come apart.
        result = torch_private.decompose(func, *args, **kwargs)
        if result is NotImplemented:
            raise _refusal(func, args, kwargs)
        return result
    rule = rule_of(entry, args, kwargs)
    result = respelled(rule, func, *args, **kwargs) if kwargs else rule(func, *args)
    # For an operator with no batching rule vmap takes the rows one by one, which autograd then fails to make views.
    if func is _SELECT and type(result) is torch.Tensor and torch_private.in_vmap():
        raise advice.func_transform_refusal()
    if recording and entry.derivative is not Builtin.ABSENT and not _is_plain_view(func, entry, args, result):
        tracked = [operand for operand in tensors_in((*args, *kwargs.values())) if operand.requires_grad]
        if tracked:
            _require_sound_derivative(func, entry.derivative, tracked, result)
    return result


def rule_of(entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """The entry's rule for the structures of these arguments."""
    plain, general = entry[:2]
    return plain if plain is general or are_sequences(args, kwargs) else general


def are_sequences(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    for item in (*args, *kwargs.values()) if kwargs else args:
        for operand in item if isinstance(item, (list, tuple)) else (item,):
            if isinstance(operand, Wrapper) and not operand._layout.is_sequences:
                return False
    return True


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From within a rule, call another operator's, on any structure."""
    return rule_of(rule_table.function_rules[func], args, kwargs)(func, *args, **kwargs)


def _refusal(func: Any, args: Sequence[Any], kwargs: dict[str, Any], case: str = "") -> NotImplementedError:
    layouts = (x._layout for x in tensors_in((*args, *kwargs.values())) if isinstance(x, Wrapper))
    layout = next((layout for layout in layouts if not layout.is_sequences), None)
    return rule_table.unsupported(func, case) if layout is None else layout.refusal(rule_table.name_of(func), case)


def _is_plain_view(func: Any, entry: Entry, args: Sequence[Any], result: Any) -> bool:
    """A view on the same rows, whose derivative is sound. Models make many, so this spares them the general test."""
    is_view = func.is_view and entry.derivative is Builtin.SOUND_WITHIN_ROWS and isinstance(result, Wrapper)
    return is_view and result._layout.starts is args[0]._layout.starts


def tensors_in(items: Sequence[Any]) -> list[torch.Tensor]:
    """An ATen operator's tensors, which stand alone or in flat lists."""
    flat = [leaf for item in items for leaf in (item if isinstance(item, (list, tuple)) else (item,))]
    return [leaf for leaf in flat if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], item: Any) -> Any:
    """An ATen operator's arguments or results with each tensor changed. A pytree would take longer than the call."""
    if isinstance(item, list) or type(item) is tuple:  # a graph passes a subclass of list
        return (list if isinstance(item, list) else tuple)([map_tensors(change, part) for part in item])
    if type(item) is dict:
        return {key: map_tensors(change, part) for key, part in item.items()}
    return change(item) if isinstance(item, torch.Tensor) else item


def pass_through(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave a call to dispatch. If a part of it is unsupported, the error names what the user called."""
    try:
        result = func(*args, **kwargs)
    except NotImplementedError as error:
        message = str(error)
        if advice.REFUSED not in message or message.startswith(f"{rule_table.name_of(func)} "):
            raise
        # Other advice for a part, such as a reshape, says nothing about the whole.
        raise _refusal(
            func, args, kwargs, "along the batch axis" if message.endswith(advice.ACROSS_ROWS) else ""
        ) from error
    if torch_private.in_func_transform() and isinstance(result, Wrapper):  # which dispatch could not tell
        raise advice.func_transform_refusal()
    return result


def respelled(rule: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Spare rules three spellings: a first operand given by keyword, `axis=` for `dim=`, and `out=`."""
    kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    first = None if args else next((key for key in _FIRST_OPERANDS if key in kwargs), None)
    if first and not (first == "x" and "y" in kwargs):  # `trapezoid` takes `y` first
        args = (kwargs.pop(first),)
    out = kwargs.pop("out", None)
    if out is None:
        return rule(func, *args, **kwargs)
    if not any(isinstance(operand, Wrapper) for operand in tensors_in((*args, *kwargs.values()))):
        raise rule_table.unsupported(func, "as the `out` of dense operands", advice.NO_OUT)
    result = rule(getattr(func, "overloadpacket", func), *args, **kwargs)
    results, outs = tensors_in([result]), tensors_in([out])
    if [isinstance(part, Wrapper) for part in results] != [isinstance(part, Wrapper) for part in outs]:
        raise rule_table.unsupported(
            func, "unless `out` has a tensor for each result, jagged exactly when that is", advice.NO_OUT
        )
    written = [_write(func, *pair) for pair in zip(results, outs, strict=True)]
    return written[0] if isinstance(result, torch.Tensor) else type(result)(written)


def _write(func: Any, result: torch.Tensor, out: torch.Tensor) -> Any:
    if not isinstance(out, Wrapper) and not out.numel():
        out.resize_(result.shape)
    if result.shape != out.shape or not torch.can_cast(result.dtype, out.dtype):
        raise ValueError(
            f"{rule_table.name_of(func)}: the result, {result.dtype} {list(result.shape)}, does not fit `out`, "
            f"{out.dtype} {list(out.shape)}"
        )
    return call(torch.Tensor.copy_, out, result)


def _require_sound_derivative(func: Any, derivative: Builtin, tracked: list[torch.Tensor], result: Any) -> None:
    """Refuse an operator that reached dispatch under autograd if torch would differentiate it as padded."""
    outputs: list[Any] = [out for out in tensors_in((result,)) if out.is_floating_point() or out.is_complex()]
    if not outputs:
        return
    if derivative is Builtin.SOUND_WITHIN_ROWS and all(isinstance(output, Wrapper) for output in outputs):
        layout, rank = outputs[0]._layout, outputs[0].dim()

        def keeps_its_form(operand: torch.Tensor) -> bool:
            if isinstance(operand, Wrapper):  # not sorted, which would tie a compiled graph to their order
                return operand._layout.bounds in (layout.bounds, layout.bounds[::-1])
            # A dense operand's gradient turns dense only when autograd sums it over the ragged axis.
            dim = layout.axes[1] - rank
            return layout.is_sequences and (operand.dim() < -dim or (operand.size(dim) == 1 and layout.max_len != 1))

        if all(map(keeps_its_form, tracked)):
            return
    raise rule_table.unsupported(func, UNSOUND_GRADIENTS)
