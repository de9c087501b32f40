"""The one place where a size that knows its rows is resolved. The first of these that applies carries out the call.

1. A rule for a shape or an index, as in `zeros(B, T)` or `x[:, : T // 2]`.
2. With no batch axis, a call that keeps its tables prefixes of themselves runs once, at the bounds.
3. Beside a batch axis, an operand that broadcasts gains that axis, unless it is a table along the ragged axes.
4. Anything else runs once for each distinct length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._sizes import each_row, indexing, origins, shaping
from jagged._sizes.follow import can_follow, ends_with_row, follow
from jagged._sizes.forms import EXPANSIONS, FACTORIES, NUMBERS, RESHAPES, Form, meets_as_dense, subscripts_of
from jagged._sizes.lifting import dense_on_rows, lifted, number_on_rows
from jagged._sizes.uses import Use, as_number, batch_of, call_again
from jagged._structure.ambiguity import Batch, mark_batch
from jagged._tensor import rule_table, sizes
from jagged._tensor.flattened import FlattenedTensor
from jagged._tensor.sizes import BatchSize, RaggedSize, leaves_of
from jagged._tensor.tables import PerRow, Table, as_table
from jagged._tensor.tensor import JaggedTensor

_RULES: dict[str, Callable[[Use], Any]] = {
    **dict.fromkeys(FACTORIES, shaping.make),
    **dict.fromkeys(EXPANSIONS, shaping.expand),
    **dict.fromkeys(RESHAPES, shaping.reshape),
    **dict.fromkeys(("__getitem__", "__setitem__"), indexing.index),
    **dict.fromkeys(("split", "split_with_sizes"), indexing.split),
    "pad": indexing.pad,
}
_PROPERTIES = frozenset(
    """dim ndimension stride storage_offset element_size is_contiguous is_floating_point is_complex is_inference is_conj
    is_neg is_signed is_pinned is_shared get_device _is_view has_names __hash__ result_type""".split()
)
_TENSOR_PROPERTIES = frozenset(f"{name}.__get__" for name in "T mT H mH data real imag".split())
# A table is dense to these, and a `PerRow` must be the same in all rows.
_WHOLE = frozenset(
    """tolist numpy __array__ __dlpack__ __format__ __len__ data_ptr untyped_storage storage equal allclose backward
    grad register_hook retain_grad record_stream""".split()
)
_SCALINGS = frozenset(
    f"{before}{name}{after}"
    for name in "mul multiply div divide truediv true_divide".split()
    for before, after in [("", ""), ("", "_"), ("__", "__"), ("__r", "__"), ("__i", "__")]
)
_ARITHMETIC = _SCALINGS | {
    f"{before}{name}{after}"
    for name in "add sub subtract rsub pow floordiv floor_divide mod remainder fmod eq ne lt le gt ge".split()
    for before, after in [("", ""), ("", "_"), ("__", "__"), ("__r", "__"), ("__i", "__")]
}


@implements(rule_table.WATCHED, route=FUNCTION, takes=ANY)
def watched(func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Any call while a size is alive."""
    if types and types[0] is JaggedTensor and len(types) == 1:  # its plans look for sizes
        if type(result := JaggedTensor.__torch_function__(func, types, args, kwargs)) is not torch.Tensor:
            return result
        leaves = leaves_of((*args, *kwargs.values()))
        if not _ALL_KINDS.isdisjoint(map(type, leaves)):
            return result
    else:
        leaves = leaves_of((*args, *kwargs.values()) if kwargs else args)
        if not _ALL_KINDS.isdisjoint(map(type, leaves)):
            return sizes.resolve(func, args, kwargs)
        result = func(*args, **kwargs)
    if type(result) is torch.Tensor or isinstance(result, tuple):
        with torch_private.no_torch_function():
            origins.remember(func, args, kwargs, leaves, result)
    return result


_ALL_KINDS = sizes.KINDS | {Table, PerRow}


@implements(rule_table.SIZED, route=FUNCTION, takes=ANY)
def resolve(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = rule_table.name_of(func)
    if name in _PROPERTIES or (name.endswith(("__get__", "__set__")) and name not in _TENSOR_PROPERTIES):
        return _property(func, name, args, kwargs)
    use = Use(*_respelled(func, name, args, kwargs))
    if use.name in _WHOLE or use.name.startswith("jagged::"):
        return _on_whole(use)
    if (rule := _RULES.get(use.name)) is not None and use.args and (result := rule(use)) is not NotImplemented:
        return result
    if not use.sizes:
        return _with_counts(use)
    if any(isinstance(x, FlattenedTensor) for x in use.tensors):
        raise use.refusal("on flattened values, which lie end to end", "View them as [B, T, ...] first.")
    has_batch = bool(use.jagged) or any(map(batch_of, use.tensors))
    if use.numbers and use.name in _ARITHMETIC and (result := _arithmetic(use)) is not NotImplemented:
        return result
    if has_batch and not use.numbers and (result := _broadcast(use)) is not NotImplemented:
        return result
    if not (use.jagged or use.per_row) and (result := _at_bounds(use)) is not NotImplemented:
        return result
    if any(type(label) is Batch for table in use.tables for label in table._axes.values()):
        return use.again(functools.partial(_with_its_batch, use))
    if has_batch or (use.name in (*FACTORIES, *EXPANSIONS, *RESHAPES) and BatchSize in map(type, use.leaves)):
        return each_row.beside_rows(use)
    return each_row.edit_for_each_length(use) if use.is_edit or "out" in kwargs else each_row.for_each_length(use)


def _property(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "data.__set__" or (name.endswith("__set__") and type(args[0]) is PerRow):
        raise Use(func, args, kwargs).refusal("in an assignment to an attribute", "Assign the tensor itself.")
    return func(
        *[
            x._versions[0] if type(x) is PerRow else 1 if type(x) is RaggedSize and name == "result_type" else x
            for x in args
        ],
        **kwargs,
    )


def _respelled(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """One spelling for slices, and no operand that only lends its dtype and device."""

    def stand_in(x: Any) -> Any:
        return torch.empty(0, dtype=x.dtype, device=x.device) if isinstance(x, torch.Tensor) else x

    if name.startswith("new_") and name in FACTORIES or name == "new_tensor":
        return func, (stand_in(args[0]), *args[1:]), kwargs
    if name in ("to", "type_as"):
        return func, (args[0], *map(stand_in, args[1:])), {key: stand_in(item) for key, item in kwargs.items()}
    if name in ("view_as", "reshape_as") and len(args) == 2 and isinstance(args[1], (Table, PerRow)):
        args[1]._mark(shape := [*args[1].shape], None)
        return torch.Tensor.reshape, (args[0], shape), {}
    if name in ("narrow", "select") and len(args) == 3 + (name == "narrow") and (name == "select" or args[2] >= 0):
        where = args[2] if name == "select" else slice(args[2], args[2] + args[3])
        return torch.Tensor.__getitem__, (args[0], (*[slice(None)] * (args[1] % args[0].dim()), where)), {}
    return func, args, kwargs


def _on_whole(use: Use) -> Any:
    for x in use.per_row:
        first, *others = x._versions
        if use.name == "__len__":
            return each_row.for_each_length(use)
        if others and (x.requires_grad or first.requires_grad or not all(map(first.equal, others))):
            raise each_row.disagreement(use)
    if use.numbers and not use.name.startswith("jagged::"):
        raise use.refusal("here")
    if use.name in ("register_hook", "retain_grad"):
        return use.run(lambda x: x._versions[0] if type(x) is PerRow else x)
    inputs = leaves_of([use.args[1] if use.name == "grad" else use.kwargs.get("inputs")])

    def whole(x: Any) -> Any:
        if type(x) is Table:  # whose gradient belongs to its own node, and not to that of a view
            return torch.autograd.graph.get_gradient_edge(x) if any(x is own for own in inputs) else x._dense
        return x._versions[0] if type(x) is PerRow else int(x) if type(x) in sizes.KINDS else x

    return use.again(whole)


def _with_counts(use: Use) -> Any:
    """`B` and `B * T` are plain numbers, but the first says where the batch axis is."""
    result = use.again(as_number)
    if BatchSize in map(type, use.leaves) and type(result) is torch.Tensor:
        origins.remember(use.func, use.args, use.kwargs, use.leaves, result)
    return result


def _arithmetic(use: Use) -> Any:
    """A tensor with the batch axis and a number for each row, which stays on the device."""
    if (
        len(use.args) != 2
        or len(use.tensors) != 1
        or use.tables
        or use.per_row
        or use.numbers[0] is not use.args[use.args[0] is use.tensors[0]]
    ):
        return NotImplemented
    (x,), (number,), rows = use.tensors, use.numbers[:1], use.rows()
    if (batch := batch_of(x)) is None and origins.may_have_batch(x, rows):
        if use.name not in _SCALINGS or not (x.is_floating_point() or x.is_complex()):
            raise ValueError(
                f"{use.name}: the first axis of the dense operand {list(x.shape)} could be the batch of {rows} rows, or "
                "have that size by chance, and a ragged size has a value for each row. For rows use x.lengths(), and "
                f"otherwise give the operand a leading axis, as dense[None] does. {sizes.PLAIN_BOUND}"
            )
        batch = 0, Batch(rows, rows)
    if batch is None or batch[1].size != rows:
        return _on_groups(use, x, number) if isinstance(x, JaggedTensor) else NotImplemented
    if batch[1].holds_row_numbers:
        raise use.refusal("with the numbers of rows, as in arange(B) * T", "Rows start at x.offsets()[:-1].")
    return _with_number(use, x, number, lambda values: values.view(rows, *[1] * (x.dim() - 1 - batch[0])), batch[0])


def _with_number(use: Use, x: Any, number: Any, shaped: Callable[[torch.Tensor], Any], dim: int) -> Any:
    """Torch computes with a Python number in at least float32, and lets it promote only an integer tensor."""
    empty = torch.empty(0, dtype=x.dtype, device="cpu")
    dtype = use.run(lambda item: empty if item is x else type(item.value)(1) if item is number else item).dtype
    wide = torch.result_type(empty, type(number.value)(1))
    wide = torch.promote_types(wide, torch.float32) if wide.is_floating_point or wide.is_complex else torch.int64
    operand = shaped(number_on_rows(number, x.device, wide, -1))
    result = use.again(lambda item: operand if item is number else item)
    result = result if result.dtype is dtype else call_again(torch.Tensor.to, result, dtype)
    return mark_batch(result, number.formula.rows, dim) if type(result) is torch.Tensor else result


def _on_groups(use: Use, x: JaggedTensor, number: Any) -> Any:
    """Where the batch is split or merged, each value takes its row's number."""
    layout = x._layout
    if layout.rows != number.formula.rows:
        return NotImplemented

    def shaped(values: torch.Tensor) -> torch.Tensor:
        rank = len(layout.ragged) + x._values.dim() - 1
        features = [
            size if size_is_merged else 1
            for size, size_is_merged in zip(x._values.shape[1:], layout.features([False] * x.dim(), True), strict=True)
        ]
        return layout.restore(values.view(layout.rows, *[1] * rank).expand(-1, *[1] * len(layout.ragged), *features))

    return _with_number(use, x, number, shaped, 0)


def _broadcast(use: Use) -> Any:
    step, changed = use.step, {}
    subscripts = subscripts_of(step)
    forms = [form for form in step.forms if isinstance(form.tensor, (Table, PerRow))]
    if use.is_edit and forms[0].tensor is use.args[0]:
        raise use.refusal(
            "as the target of an edit that differs from row to row", "Make it with the batch axis, as in zeros(B, T)."
        )
    for form in forms:
        if type(x := form.tensor) is Table and meets_as_dense(step, form):
            dense = x._dense
            is_doubtful = subscripts is not None and subscripts.broadcasts and dense.dim() < use.jagged[0].dim()
            changed[id(x)] = (
                dense[None]
                if is_doubtful and len(dense) == use.jagged[0]._layout.rows and use.name not in ("matmul", "__matmul__")
                else dense
            )
        elif subscripts is None or (place := _batch_place(subscripts, form)) is None:
            return NotImplemented
        else:
            changed[id(x)] = lifted(use.name, x, use.rows(), place)
    return use.again(lambda item: changed.get(id(item), item))


def _batch_place(subscripts: Any, form: Form) -> int | None:
    """Where the batch axis of the other operands meets this one, counted from the right."""
    keys = {
        own[batch[0]]
        for other, own in subscripts.operands
        if (batch := batch_of(other.tensor)) and batch[1].size == batch[1].rows
    }
    own = next((own for other, own in subscripts.operands if other is form), None)
    if len(keys) != 1 or own is None:
        return None
    key = keys.pop()
    return own.index(key) - len(own) if key in own else key if subscripts.broadcasts and type(key) is int else None


def _with_its_batch(use: Use, item: Any) -> Any:
    dims = [dim for dim, label in item._axes.items() if type(label) is Batch] if type(item) is Table else []
    return lifted(use.name, item, use.rows(), dims[0] - item.dim()) if dims else item


def _at_bounds(use: Use) -> Any:
    step, is_virtual = use.step, not any(map(batch_of, use.tensors))
    if "out" in use.kwargs:
        return NotImplemented
    if use.name in ("all", "any") and len(use.leaves) == 1:  # what holds for the whole table holds for each prefix
        result = use.func(use.args[0])
        return result if bool(result) == (use.name == "all") else NotImplemented
    if use.is_edit:
        target = use.args[0]
        axes = follow(step, step.forms[0].shape, forgets=False) if type(target) is Table else None
        if (
            axes is None
            or axes.keys() != target._axes.keys()
            or target._is_cut
            or torch_private.edits_form(use.name)
            and use.name != "requires_grad_"
        ):
            return NotImplemented

    def at_bound(item: Any) -> Any:
        if type(item) is BatchSize and is_virtual and use.name in (*EXPANSIONS, *RESHAPES):
            return 1
        return item.value if type(item) in NUMBERS else as_number(item)

    if not can_follow(step):
        return NotImplemented
    try:
        result = use.run(at_bound)
    except (RuntimeError, IndexError, ValueError):  # it may yet hold for each row
        if use.is_edit:
            raise
        return NotImplemented
    if use.is_edit:
        return result
    results = result if isinstance(result, tuple) else (result,)
    labels = [follow(step, x.shape) if isinstance(x, torch.Tensor) else None for x in results]
    if None in labels:
        return NotImplemented
    tables = [_labelled(use, x, axes, is_virtual) for x, axes in zip(results, labels, strict=True)]
    return type(result)(tables) if isinstance(result, tuple) else tables[0]


def _labelled(use: Use, x: torch.Tensor, axes: Any, is_virtual: bool) -> torch.Tensor:
    if any(x is operand for operand in use.tensors):
        return x
    batch = [dim for dim, label in axes.items() if type(label) is Batch]
    if batch and not is_virtual:
        ragged = {dim: label for dim, label in axes.items() if dim not in batch}
        return (
            dense_on_rows(use.name, x, batch[0], ragged)
            if ragged and use.rows() >= 0
            else mark_batch(x, axes[batch[0]].rows, batch[0])
        )
    table = as_table(x, {dim: label for dim, label in axes.items() if dim not in batch or x.size(dim) == 1})
    if type(table) is Table and use.tensors and torch_private.share_storage(x, source := use.tensors[0]):
        table._is_cut = getattr(source, "_is_cut", True) or (
            use.name == "__getitem__" and ends_with_row(use.step.forms[0], use.step.args[1])
        )
    return table
