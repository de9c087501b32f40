"""Compute a `PerRow` for all rows at once, so that the positions after a cache cost the same for any batch.

A number that meets a small tensor gives a stack with an entry for each row. Later calls run on that under `vmap`, at
the bound of its one ragged axis, if `follow` shows that each row's part stays a prefix.
"""

import math
from typing import Any

import torch

from jagged._sizes import arithmetic
from jagged._sizes.follow import can_follow, follow
from jagged._sizes.forms import NUMBERS, Form, Step, subscripts_of
from jagged._sizes.uses import Use, form_of
from jagged._tensor import watch
from jagged._tensor.sizes import BatchSize, RaggedSize
from jagged._tensor.tables import PerRow, Table, stacked_rows
from jagged_kernels.common.precision import widest_float

_MOST_BYTES = 2**28  # of a stack. Beyond that, a tensor for each distinct length may be much smaller.
_LOOKUPS = ("embedding", "__getitem__")
# Those that allocate no more than they are given. All others need subscripts, which tell the size of the result.
_SMALL = frozenset(
    """to type_as float double half bfloat16 long int bool contiguous clone detach permute transpose t unsqueeze squeeze
    flatten view reshape expand chunk split cumsum view_as_real view_as_complex layer_norm rms_norm""".split()
)


def is_stacked(x: Any) -> bool:
    return type(x) is PerRow and x._stack is not None


def stacked_form(x: Any) -> Form:
    return Form(x, x._stack.shape[1:], x._axes) if is_stacked(x) else form_of(x)


def at_once(use: Use) -> Any:
    """For a call with no batch axis."""
    if use.is_edit or "out" in use.kwargs or BatchSize in map(type, use.leaves) or use.rows() < 2:
        return NotImplemented
    if not all(map(is_stacked, use.per_row)) or any(len(table._axes) > 1 for table in use.tables):
        return NotImplemented
    if arithmetic.is_binary(use):
        return _with_number(use)
    return _mapped(use) if use.per_row else NotImplemented


def _with_number(use: Use) -> Any:
    (x,), (number,), (dtype, wide) = use.tensors, use.numbers, arithmetic.dtypes_of(use)
    form = stacked_form(x)
    # A ragged axis is padded in a stack, so that is only for positions.
    if (form.axes and (dtype.is_floating_point or x.is_floating_point())) or not _fits(use, form.shape, wide.itemsize):
        return NotImplemented
    if x.layout is not torch.strided or (type(x) not in (torch.Tensor, torch.nn.Parameter, Table, PerRow)):
        return NotImplemented
    numbers = number.formula.on_device(x.device, widest_float(x.device)).to(wide).view(-1, *[1] * form.ndim)
    operand = x._stack if is_stacked(x) else _plain(x)[None]
    try:
        return _result(use, use.run(lambda item: operand if item is x else numbers).to(dtype), form.axes)
    except RuntimeError:
        return NotImplemented


def _mapped(use: Use) -> Any:
    step = Step(use.func, use.name, use.args, use.kwargs, stacked_form)
    is_ragged = bool(use.numbers) or any(form.axes for form in step.forms)
    if not can_follow(step) or not _is_small(use, step):
        return NotImplemented
    # What lies beyond a row's end must not become an index, or reach a gradient.
    if is_ragged and (any(x.requires_grad for x in _operands(use)) or (use.name in _LOOKUPS and len(step.forms) > 1)):
        return NotImplemented

    def run(*parts: torch.Tensor) -> Any:
        own = dict(zip(map(id, use.per_row), parts, strict=True))
        return use.run(lambda x: own[id(x)] if type(x) is PerRow else x.value if type(x) in NUMBERS else _plain(x))

    try:
        stack = torch.vmap(run)(*(x._stack for x in use.per_row))
    except (RuntimeError, IndexError, ValueError):  # it may yet hold for each row, which also words the error
        return NotImplemented
    results = []
    for x in stack if isinstance(stack, tuple) else (stack,):
        axes = follow(step, x.shape[1:]) if is_ragged else {}
        if (
            axes is None
            or len(axes) > 1
            or (is_ragged and axes.keys() != (follow(step, x.shape[1:], False) or {}).keys())
        ):
            return NotImplemented
        results.append(_result(use, x, axes))
    return tuple(results) if isinstance(stack, tuple) else results[0]


def _plain(x: Any) -> Any:
    return x.as_subclass(torch.Tensor) if type(x) is Table else x


def _operands(use: Use) -> list[torch.Tensor]:
    return [x._stack if type(x) is PerRow else x for x in use.tensors]


def _is_small(use: Use, step: Step) -> bool:
    width = max(form.dtype.itemsize for form in step.forms)
    if use.name in _LOOKUPS and len(step.forms) > 1:
        indices, table = step.forms[:2][:: 1 if use.func is torch.nn.functional.embedding else -1]
        is_plain = use.name == "embedding" or (step.args[1] is indices and indices.dtype is not torch.bool)
        return is_plain and type(table.tensor) is not PerRow and _fits(use, [*indices.shape, *table.shape[1:]], width)
    if use.name in _SMALL or use.name == "__getitem__":
        return True
    subscripts = None if use.name == "scaled_dot_product_attention" else subscripts_of(step)
    if subscripts is None or subscripts.result is None:
        return False
    sizes: dict[Any, int] = {}
    for form, keys in subscripts.operands:
        sizes |= {key: max(size, sizes.get(key, 0)) for key, size in zip(keys, form.shape, strict=False)}
    return _fits(use, [sizes.get(key, 1) for key in subscripts.result], width)


def _fits(use: Use, shape: Any, width: int) -> bool:
    return use.sizes[0].formula.rows * math.prod(shape) * width <= _MOST_BYTES  # type: ignore[no-any-return]


def _result(use: Use, stack: torch.Tensor, axes: dict[int, RaggedSize]) -> PerRow:
    for x in use.per_row:  # as after `contiguous()`, so that an edit of one is an edit of the other
        if stack is x._stack:
            return x  # type: ignore[no-any-return]
    lease = None if axes else watch.held()  # like a table, a mask needs no mode
    sources = [size.leased(lease) for size in {(size.formula, size.made_in): size for size in use.sizes}.values()]
    return stacked_rows(stack, axes, sources)
