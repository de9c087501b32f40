"""Whether a traced call, which computes with the bounds, means what it means in eager code.

It does as long as a size only shapes views and tables that stay prefixes of themselves, and these only meet rows as
dense operands. Here a size is the `RaggedSize` that eager code has, with the numbers of the example.
"""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.dynamo_private import hint_of
from jagged._sizes import indexing, inner_rows, shaping
from jagged._sizes.follow import can_follow, follow
from jagged._sizes.forms import (
    NORMS,
    NUMBERS,
    RESHAPES,
    Form,
    Step,
    is_edit,
    is_own_shape,
    is_property,
    meets_as_dense,
    respelled,
    shape_in,
    spelled_out,
)
from jagged._sizes.prefixes import keeps_target
from jagged._structure.formula import Length
from jagged._structure.layout import Ragged
from jagged._tensor import rule_table
from jagged._tensor.sizes import RaggedSize, leaves_of, size_of
from jagged._tensor.tables import Axes
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper

_UNKNOWN = torch.zeros(1, dtype=torch.int64, device="meta")


class Unfollowed(Exception):
    """The call needs a size for each row."""


class NoExample(Exception):
    """The call must be traced before its result can be labelled."""


def require(condition: Any) -> None:
    if not condition:
        raise Unfollowed


def ragged_sizes(x: JaggedTensor) -> dict[int, RaggedSize]:
    axes = zip(x._layout.ragged_dims, x._layout.ragged, strict=True)
    return {dim: size_of(Length(axis._replace(bound=hint_of(axis.bound)), 0, x._layout), None) for dim, axis in axes}


def unknown_size(bound: int) -> RaggedSize:
    """That of no batch which the graph knows."""
    return size_of(Length(Ragged(_UNKNOWN, bound), 0), None)


def labels_of(func: Any, args: Any, kwargs: Any, tables: dict[int, Axes], result: Any) -> Any:
    """The labels of the result of a call with a tensor."""
    name = rule_table.name_of(func)
    is_ours = getattr(func, "__module__", None) is not None and func.__module__.startswith("jagged.")
    if is_ours and (name.endswith("_attention") or func.__module__.startswith("jagged.serving")):
        # Their options are one number for all rows, as eager code will say.
        require(not any(type(leaf) in NUMBERS for leaf in leaves_of((*args, *kwargs.values()))))
    if is_property(name) or is_ours or name.startswith(("size", "sym_", "jagged::")):
        return None

    def form_of(x: Any) -> Form:
        dims = x._layout.ragged_dims if isinstance(x, JaggedTensor) else ()
        return Form(x, [*map(hint_of, x.shape)], tables.get(id(x), {}), dims)

    def shape_of(x: Any) -> list[Any] | None:
        return (
            [axes.get(dim, hint_of(size)) for dim, size in enumerate(x.shape)] if (axes := tables.get(id(x))) else None
        )

    func, args, kwargs = respelled(func, name, args, kwargs, lambda x: _UNKNOWN, shape_of)
    step = Step(func, rule_table.name_of(func), args, kwargs, form_of)
    if any(isinstance(form.tensor, Wrapper) for form in step.forms):
        return require(_holds_on_rows(step))
    if is_edit(step.name, kwargs):
        require(keeps_target(step) and torch_private.view_base(args[0]) is args[0])
        return step.forms[0].axes
    if result is None:
        require(can_follow(step) and (step.name not in RESHAPES or step.forms[0].axes))
        raise NoExample
    results = result if isinstance(result, (tuple, list)) else [result]
    labels = tuple(follow(step, [*map(hint_of, x.shape)], forgets=False) for x in results)
    require(None not in labels and "out" not in kwargs)
    return labels if results is result else labels[0]


def _holds_on_rows(step: Step) -> bool:
    """Whether a call with a JaggedTensor, or flattened values, means at the bounds what it means in eager code."""
    tables = [form for form in step.forms if form.axes]
    if (step.name in NORMS and is_own_shape(step)) or not any(type(leaf) in NUMBERS for leaf in step.leaves):
        is_target = is_edit(step.name, step.kwargs) and step.forms[0].axes
        return not is_target and all(meets_as_dense(step, table) for table in tables)
    x = step.forms[0].tensor
    if tables or not isinstance(x, Wrapper):
        return False
    if step.name in (*RESHAPES, "expand", "broadcast_to"):
        shape = shape_in(step.name, step.args, step.kwargs)[0]
        ragged = {dim: size for dim, size in enumerate(shape) if type(size) in NUMBERS}
        if step.name in RESHAPES and inner_rows.has_levels(x):
            return not (inner_rows.swaps_levels([*ragged.values()]) or inner_rows.swaps_sides(x, shape))
        if step.name in RESHAPES:
            sizes = [step.forms[0].shape[dim] for dim in step.forms[0].ragged_dims]
            if isinstance(x, JaggedTensor) and shaping.may_differ_by_row(x, sizes, shape):
                return False
            return len(ragged) == 1 or (isinstance(x, JaggedTensor) and shaping.keeps_axes(x, [*ragged.values()]))
        bounds = {dim + len(shape) - x.dim(): step.forms[0].shape[dim] for dim in step.forms[0].ragged_dims}
        return all(bounds.get(dim) == size.value for dim, size in ragged.items())
    if step.name not in ("__getitem__", "__setitem__") or not isinstance(x, JaggedTensor):
        return False
    entries = [
        entry for entry in spelled_out(x.dim(), step.args[1]) if any(type(leaf) in NUMBERS for leaf in leaves_of(entry))
    ]
    is_whole = all(type(where) is slice and indexing.is_whole(x, dim, where) for dim, where in entries)
    return is_whole and not any(type(value) in NUMBERS for value in step.args[2:])
