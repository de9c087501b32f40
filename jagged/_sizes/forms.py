"""A call with each tensor reduced to its shape and its labelled axes, and how the axes of its operands meet."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base.checks import one_list
from jagged._rules.generic.pointwise import is_elementwise
from jagged._tensor.sizes import RaggedFloat, RaggedSize, replaced
from jagged._tensor.tables import Axes

NUMBERS = (RaggedSize, RaggedFloat)
FACTORIES = frozenset("zeros ones empty full rand randn randint new_zeros new_ones new_empty new_full".split())
EXPANSIONS = frozenset({"expand", "broadcast_to", "repeat", "tile"})
RESHAPES = frozenset({"view", "reshape", "unflatten", "_reshape_alias", "_unsafe_view", "view_copy"})
NORMS = frozenset({"layer_norm", "rms_norm", "native_layer_norm"})
LOSSES = frozenset(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "cosine_similarity pairwise_distance".split()
)
_RESPELLED = frozenset("to type_as view_as reshape_as expand_as select narrow".split())
# With this many jagged operands in front, these read any other as a dense mask or state.
_LAYERS = {"multi_head_attention_forward": 3, "_native_multi_head_attention": 3, "_transformer_encoder_layer_fwd": 1}
_LAYERS |= dict.fromkeys(("_nested_tensor_from_mask_left_aligned", "gru", "lstm", "rnn_tanh", "rnn_relu"), 1)
_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "baddbmm"})
_PROPERTIES = frozenset(
    """dim ndimension stride storage_offset element_size is_contiguous is_floating_point is_complex is_inference is_conj
    is_neg is_signed is_pinned is_shared get_device _is_view has_names __hash__ result_type""".split()
)
_VIEWING_ATTRIBUTES = frozenset(f"{name}.__get__" for name in "T mT H mH data real imag".split())


@functools.cache
def is_property(name: str) -> bool:
    """Whether it concerns a tensor's kind, and neither its values nor its sizes."""
    return name in _PROPERTIES or (name.endswith(("__get__", "__set__")) and name not in _VIEWING_ATTRIBUTES)


def is_edit(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and hasattr(int, name.replace("__i", "__r")))
    return name.endswith("_") or bool(kwargs.get("inplace"))


def respelled(
    func: Any,
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    stand_in: Callable[[Any], Any],
    shape_of: Callable[[Any], Any],
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """A call with one spelling for slices and reshapes, and a `stand_in` for a tensor that only lends its dtype."""

    def lent(x: Any) -> Any:
        return stand_in(x) if isinstance(x, torch.Tensor) else x

    if "out" in kwargs and kwargs["out"] is None:  # as torch's Python functions pass it
        kwargs = {key: item for key, item in kwargs.items() if key != "out"}
    if name not in _RESPELLED and args and not name.startswith("new_"):
        return func, args, kwargs
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {key: item for key, item in kwargs.items() if key != "input"}
    if name.startswith("new_"):
        return func, (lent(args[0]), *args[1:]), kwargs
    if name in ("to", "type_as"):
        return func, (args[0], *map(lent, args[1:])), {key: lent(item) for key, item in kwargs.items()}
    if name in ("view_as", "reshape_as", "expand_as") and len(args) == 2 and (shape := shape_of(args[1])) is not None:
        return getattr(torch.Tensor, name.removesuffix("_as")), (args[0], shape), {}
    if (name, len(args)) == ("select", 3) or ((name, len(args)) == ("narrow", 4) and args[2] >= 0):
        where = args[2] if name == "select" else slice(args[2], args[2] + args[3])
        return torch.Tensor.__getitem__, (args[0], (*[slice(None)] * (args[1] % args[0].dim()), where)), {}
    return func, args, kwargs


class Form:
    """What matters of a tensor here. `ragged_dims` are those of a JaggedTensor."""

    __slots__ = ("axes", "dtype", "ndim", "ragged_dims", "shape", "tensor")

    def __init__(self, tensor: Any, shape: Sequence[int], axes: Axes, ragged_dims: Sequence[int] = ()) -> None:
        self.tensor, self.shape, self.axes, self.ragged_dims = tensor, shape, axes, ragged_dims
        self.ndim, self.dtype = len(shape), tensor.dtype

    @property
    def table_dims(self) -> list[int]:
        return [dim for dim, label in self.axes.items() if type(label) is RaggedSize]


class Step:
    """One call, on forms."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: Any, form_of: Callable[[Any], Any]) -> None:
        self.func, self.name, self._form_of = func, name, form_of
        self.leaves: list[Any] = []
        self.forms: list[Form] = []
        self.args = [*map(self._taken, args)]
        self.kwargs = {key: self._taken(item) for key, item in kwargs.items()} if kwargs else kwargs

    def _taken(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            self.forms.append(item := self._form_of(item))
        elif isinstance(item, (tuple, list, slice)):
            return replaced(item, self._leaf)
        self.leaves.append(item)
        return item

    def _leaf(self, item: Any) -> Any:
        return item if isinstance(item, (tuple, list)) else self._taken(item)

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)


def shape_in(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Callable[[Any], Any]]:
    """The sizes that a factory, expansion or reshape is given, and what makes its arguments with others."""
    for key in ("size", "shape", "sizes", "repeats", "dims"):
        if key in kwargs:
            return one_list(kwargs[key]), lambda shape: (args, {**kwargs, key: shape})  # noqa: B023
    for place, item in enumerate(args):
        if isinstance(item, (tuple, list)):
            return list(item), lambda shape: ((*args[:place], shape, *args[place + 1 :]), kwargs)  # noqa: B023
    first = name not in FACTORIES or name.startswith("new_")
    return list(args[first:]), lambda shape: ((*args[:first], shape), kwargs)


def spelled_out(rank: int, index: Any) -> list[tuple[int, Any]]:
    """Each entry of an index after the axis at which it starts, with slices in the place of `...`."""

    def taken(entry: Any) -> int:
        if entry is None or entry is Ellipsis or type(entry) is bool:
            return 0
        return entry.ndim if getattr(entry, "dtype", None) is torch.bool else 1  # type: ignore[no-any-return]

    is_tuple = isinstance(index, tuple) or (isinstance(index, list) and any(type(item) is slice for item in index))
    entries = list(index) if is_tuple else [index]
    place = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[place : place + 1] = [slice(None)] * (rank - sum(map(taken, entries)))
    placed, axis = [], 0
    for entry in entries:
        placed.append((axis, entry))
        axis += taken(entry)
    return placed


class Subscripts(NamedTuple):
    """As in `einsum`: axes with the same key meet. A negative key is that of an axis which lines up from the right."""

    operands: list[tuple[Form, Sequence[Any]]]
    result: Sequence[Any] | None
    broadcasts: bool = True  # an operand may gain leading axes

    def bounds(self) -> dict[Any, int]:
        """By the keys of the ragged axes."""
        return {keys[dim]: form.shape[dim] for form, keys in self.operands for dim in form.ragged_dims}


def _ending(rank: int, *last: str) -> list[Any]:
    return [*range(-rank, -len(last)), *last[max(len(last) - rank, 0) :]]


# These take numbers, for which a tensor without axes may stand.
_DRAWS = frozenset("cauchy exponential geometric log_normal random uniform".split())


@functools.cache
def _is_broadcast(name: str) -> bool:
    return name in LOSSES or name in ("where", "expand_as", "broadcast_tensors", "max", "min") or is_elementwise(name)


def subscripts_of(step: Step) -> Subscripts | None:
    name, forms = step.name, step.forms
    result: Any
    keys: Any
    if (
        _is_broadcast(name)
        and (len(forms) > 1 or name not in ("max", "min"))
        and (name != "where" or len(step.leaves) > 2)
        and not (len(forms) > 1 and name.removesuffix("_") in _DRAWS)
    ):
        result = None if name in LOSSES else range(-max([form.ndim for form in forms], default=0), 0)
        return Subscripts([(form, range(-form.ndim, 0)) for form in forms], result)
    if name in _PRODUCTS and len(step.args) + _names_both_factors(step.kwargs) * 2 == len(forms):
        *added, left, right = forms
        inner = _ending(right.ndim, "k", "j") if right.ndim > 1 else ["k"]
        result = [*range(-max(left.ndim, right.ndim), -2), *"i" * (left.ndim > 1), *"j" * (right.ndim > 1)]
        operands = [(form, result[len(result) - form.ndim :]) for form in added]
        return Subscripts(
            [*operands, (left, _ending(left.ndim, "i", "k")), (right, inner)], result, min(left.ndim, right.ndim) > 1
        )
    if name == "scaled_dot_product_attention" and len(step.args) >= 3:
        keys = zip(forms, ("id", "jd", "je", "ij"), strict=False)
        return Subscripts([(form, _ending(form.ndim, *own)) for form, own in keys], _ending(forms[0].ndim, "i", "e"))
    if name == "linear" and len(step.args) >= 2:
        keys = _ending(forms[0].ndim, "k"), ["j", "k"], ["j"]
        return Subscripts(list(zip(forms, keys, strict=False)), _ending(forms[0].ndim, "j"), False)
    if name in ("outer", "ger"):
        return Subscripts(list(zip(forms, (["i"], ["j"]), strict=True)), ["i", "j"], False)
    if name in ("cat", "concat", "concatenate", "stack"):
        return _joined(step)
    return _of_equation(step) if name == "einsum" and isinstance(step.args[0], str) else None


def _names_both_factors(kwargs: dict[str, Any]) -> bool:
    return [key for key, item in kwargs.items() if type(item) is Form] in (["batch1", "batch2"], ["mat1", "mat2"])


def _joined(step: Step) -> Subscripts:
    rank, dim = max(form.ndim for form in step.forms), step.argument(1, "dim", "axis", default=0)
    keys: list[Any] = [*range(-rank, 0)]
    if step.name == "stack":
        dim %= rank + 1
        return Subscripts([(form, keys) for form in step.forms], [*keys[:dim], None, *keys[dim:]], False)

    def along(key: Any) -> list[Any]:
        return [key if own == dim % rank - rank else own for own in keys]

    operands = [(form, along(f"part {place}")) for place, form in enumerate(step.forms) if form.ndim == rank]
    return Subscripts(operands, along(None), False)  # type: ignore[arg-type]


def _of_equation(step: Step) -> Subscripts | None:
    inputs, arrow, output = step.args[0].replace(" ", "").partition("->")
    if not arrow or len(terms := inputs.split(",")) != len(step.forms):
        return None

    def keys(term: str, hidden: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    hidden = [form.ndim - len(term.replace("...", "")) for form, term in zip(step.forms, terms, strict=True)]
    operands = [(form, keys(term, count)) for form, term, count in zip(step.forms, terms, hidden, strict=True)]
    return Subscripts(operands, keys(output, max(hidden)), False)  # type: ignore[arg-type]


def is_own_shape(step: Step) -> bool:
    """Whether a norm's `normalized_shape` has T only for the ragged axis, which its rule reads for each row."""
    x, shape = step.forms[0], step.argument(1, "normalized_shape")
    dims = [dim for dim, size in enumerate(shape, x.ndim - len(shape)) if type(size) in NUMBERS]
    is_only_there = len(dims) == sum(type(leaf) in NUMBERS for leaf in step.leaves)
    return len(x.ragged_dims) == 1 and set(dims) <= set(x.ragged_dims) and is_only_there


def meets_as_dense(step: Step, table: Form) -> bool:
    """Whether each axis of a table lies along a ragged one, where a row reads a prefix of any dense operand."""
    if step.name in NORMS:
        return step.forms[0] is not table and is_own_shape(step)
    if step.name in _LAYERS:
        return all(form.ragged_dims for form in step.args[: _LAYERS[step.name]])
    if (subscripts := subscripts_of(step)) is None:
        return False
    bounds = subscripts.bounds()
    return all(
        keys[dim] in bounds and (bounds[keys[dim]] != 1 or table.shape[dim] <= 1)  # or `x[:, :1]` would broadcast
        for form, keys in subscripts.operands
        if form is table
        for dim in table.table_dims
    )
