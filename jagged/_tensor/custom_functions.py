"""Make users' autograd Functions right on JaggedTensors, which torch takes for dense tensors of the padded shape.

Torch calls no hook of a subclass around a Function, so `_compile/patches.py` has `apply` call `after_apply`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.function import Function
from jagged._tensor import copied_views, plain_aliases
from jagged._tensor.inplace import mutate
from jagged._tensor.tables import PerRow
from jagged._tensor.tensor import JaggedTensor


def after_apply(function: type, args: Sequence[Any], result: Any) -> None:
    """Correct what autograd has recorded for this call. It does nothing for one without JaggedTensors."""
    outputs = result if isinstance(result, tuple) else (result,)
    if not any(isinstance(item, (JaggedTensor, PerRow)) for item in (*args, *outputs)):
        return
    if torch.is_grad_enabled() and any(isinstance(item, PerRow) and item.requires_grad for item in args):
        raise NotImplementedError(
            f"{function.__name__} cannot pass a gradient to a tensor that was computed from a ragged size and differs "
            "from row to row; give it the batch axis first, as in t.expand(B, *t.shape)"
        )
    if issubclass(function, Function) or torch_private.is_compiled_graph(function):
        return
    with torch_private.no_torch_function():
        inputs = [item for item in args if isinstance(item, torch.Tensor)]
        nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad)
        node = next((node for node in nodes if torch_private.function_of(node) is function), None)
        for x in inputs:
            if isinstance(x, JaggedTensor) and any(output is x for output in outputs):
                _pass_edit_on(function, x, inputs, is_hidden=node is None)
        if node is not None:
            _check_saved_values(function, node)
            _keep_gradient_forms(node, inputs)


def _pass_edit_on(function: type, x: JaggedTensor, inputs: Sequence[torch.Tensor], is_hidden: bool) -> None:
    """`mark_dirty` has told only the wrapper. If that is a view, torch has hidden the Function's node in its own."""
    if x.requires_grad and torch.is_grad_enabled():
        plain_aliases.require_none_handed_out(x)
        if is_hidden and any(item.requires_grad and not isinstance(item, JaggedTensor) for item in inputs):
            raise NotImplementedError(
                f"{function.__name__} edits a view of a JaggedTensor in place, and so cannot have a dense input that "
                "requires a gradient; clone() the view first"
            )
    if (entry := copied_views.entry_of(x, x._values)) is not None:
        entry.settle()
    with torch_private.keeping_versions(x):  # the Function may have saved it
        mutate(x, torch.autograd.graph.increment_version)


def _check_saved_values(function: type, node: Any) -> None:
    """Torch checks the version of a saved wrapper, which misses an edit through a plain alias or a base."""
    saved = [x for x in torch_private.saved_by(node) if isinstance(x, JaggedTensor)]
    counters = [copied_views.counter_of(x._values) for x in saved]
    counters += [x._origin.counter for x in saved if x._origin is not None and x._origin.memory is not None]
    versions = list(map(torch_private.version_of, counters))

    def check(grads: Any) -> None:
        if list(map(torch_private.version_of, counters)) != versions:
            raise RuntimeError(
                f"a JaggedTensor that {function.__name__} saved for its backward pass has been modified by an inplace "
                "operation; save a clone(), or edit it after the backward pass"
            )

    if saved:
        node.register_prehook(check)


def _keep_gradient_forms(node: Any, inputs: Sequence[torch.Tensor]) -> None:
    """A jagged gradient for a dense input would make all that it is added to lose what lies in the padding."""
    forms: list[Callable[[Any], torch.Tensor]] = [
        x._gradient_form() if isinstance(x, JaggedTensor) else _dense for x in inputs
    ]

    def convert(grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
        return tuple(None if grad is None else form(grad) for form, grad in zip(forms, grads, strict=True))

    node.register_hook(convert)


def _dense(grad: torch.Tensor) -> torch.Tensor:
    return grad.to_dense() if isinstance(grad, JaggedTensor) else grad
