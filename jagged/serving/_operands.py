"""How the serving functions take a JaggedTensor where they take a plain one, and how they edit in place."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._ops.library import needs_history
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.autograd import unwrap
from jagged._tensor.inplace import mutate, unseen_edit
from jagged._tensor.tensor import JaggedTensor, wrap_result
from jagged._tensor.wrapper import Wrapper

Function = Callable[..., Any]


def entry(**indptr_of: str) -> Callable[[Function], Function]:
    """Make a public function one node to the compiler, and run it with `__torch_function__` off.

    `entry(q="indptr")` also lets a JaggedTensor `q` stand for both. The caller may then leave `indptr` out, so that
    later arguments move up, or pass None or equal offsets. The function always receives the offsets.
    """

    def decorate(function: Function) -> Function:
        op, names = function.__name__, list(inspect.signature(function).parameters)
        pairs = [(names.index(data), data, names.index(indptr), indptr) for data, indptr in indptr_of.items()]

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with torch_private.no_torch_function():
                for data_place, data_name, place, name in pairs:
                    data = args[data_place] if data_place < len(args) else kwargs.get(data_name)
                    if not isinstance(data, JaggedTensor):
                        continue
                    is_given = place < len(args) and (args[place] is None or _looks_like_offsets(args[place], data))
                    offsets = _own_offsets(data, args[place] if is_given else kwargs.pop(name, None), op, name)
                    if place <= len(args):
                        args = (*args[:place], offsets, *args[place + is_given :])
                    else:
                        kwargs[name] = offsets
                return function(*args, **kwargs)

        dynamo_private.run_eagerly(run)
        node = dynamo_private.allow_in_graph(run)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:  # gives `torch.compile(function)` a frame to compile
            return node(*args, **kwargs)

        return call

    return decorate


def _looks_like_offsets(argument: object, x: JaggedTensor) -> bool:
    """The only vectors of integers that follow an indptr have an entry for each row."""
    is_integer = isinstance(argument, torch.Tensor) and not argument.is_floating_point()
    return is_integer and argument.dim() == 1 and argument.size(0) != x.size(0)  # type: ignore[attr-defined]


def _own_offsets(x: JaggedTensor, given: torch.Tensor | None, op: str, name: str) -> torch.Tensor:
    offsets = x._offsets
    if given is not None and given is not offsets:
        given = offsets_cache.usable(given, offsets.device, name)
        if given.shape != offsets.shape:
            raise ValueError(f"{op}: {given.size(0)} entries in the place of {name} do not fit {x.size(0)} jagged rows")
        offsets_cache.require_equal(offsets, given, f"{op}, comparing the jagged rows with the {name} beside them")
    return offsets


def values_of(x: torch.Tensor, op: str, name: str, dtypes: Collection[torch.dtype] | None = None) -> torch.Tensor:
    """A plain tensor as it is, or the values `[total, *F]` of a jagged `[B, j, *F]`, with their history, to read."""
    if isinstance(x, JaggedTensor):
        if type(x) is not JaggedTensor or not x._layout.is_sequences or x._layout.axes != STANDARD_AXES:
            raise ValueError(
                f"{op}: a jagged {name} must be [B, j, ...], with its batch axis and its one ragged axis first, "
                f"but its shape is {list(x.shape)}"
            )
        x = unwrap(x)
    return dense(x, op, name, dtypes)


def dense(x: torch.Tensor, op: str, name: str, dtypes: Collection[torch.dtype] | None = None) -> torch.Tensor:
    """`x`, if it is a plain tensor of one of these dtypes. Flattened values count, and wrap their own results."""
    if not isinstance(x, torch.Tensor) or isinstance(x, JaggedTensor):
        raise TypeError(f"{op}: {name} must be a plain tensor, not {type(x).__name__}")
    if dtypes is not None and x.dtype not in dtypes:
        allowed = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        raise ValueError(f"{op}: the dtype of {name} must be one of {allowed}, not {x.dtype}")
    return x


def require_same_rows(op: str, **operands: torch.Tensor) -> None:
    """Operands that go together are all plain, or all jagged with the same lengths."""
    (first_name, first), *others = operands.items()
    for name, other in others:
        if isinstance(first, JaggedTensor) != isinstance(other, JaggedTensor):
            raise ValueError(f"{op}: {first_name} and {name} must both be jagged, or both plain")
        if isinstance(first, JaggedTensor):
            first._layout.require_same_rows(other._layout, op)  # type: ignore[attr-defined]


def like(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A fresh result in the form of the operand `x`: plain, or on its rows."""
    return wrap_result(values, x._layout) if isinstance(x, JaggedTensor) else values


def edit_in_place(
    op: str,
    targets: tuple[torch.Tensor, ...],
    sources: tuple[torch.Tensor, ...],
    edit: Function,
    compute: Callable[[], Sequence[torch.Tensor]] | None = None,
) -> None:
    """Call `edit` on the targets' plain values, and count the edit as torch would. It has no gradient.

    Two kinds of target are instead given the new values that `compute` returns. A linked slice must write each edit
    back before the next begins. And Inductor, which drops copies such as `x[1].clone()`, then hands an operator that
    edits the wrong memory.
    """
    if needs_history(*targets, *sources):
        raise RuntimeError(
            f"{op} writes in place and has no gradient, but an operand requires one; "
            "call it under torch.no_grad(), or use an out-of-place operator"
        )
    plain = [Wrapper._plain(target) for target in targets]
    if compute and (torch_private.is_traced(plain[0]) or any(getattr(target, "_origin", None) for target in targets)):
        for target, result in zip(targets, compute(), strict=True):
            if isinstance(target, JaggedTensor):
                mutate(target, operator.methodcaller("copy_", result))
            else:
                target.copy_(result)
        return
    if not torch.is_inference_mode_enabled() and any(target.is_inference() for target in targets):
        raise RuntimeError(f"{op} writes in place, which an inference tensor allows only in inference mode")
    with unseen_edit([target for target in targets if isinstance(target, JaggedTensor)]):
        edit(*plain)
        torch.autograd.graph.increment_version((*plain, *[x for x in targets if isinstance(x, Wrapper)]))
