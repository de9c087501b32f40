"""`x.view(-1, C)`: the real values as a dense tensor that can be viewed as rows again.

A plain tensor would do until a model views it as `[B, T, -1]`, as many do around a matrix product. That would
fail, or worse succeed when the sizes happen to divide. So results remember the rows, and which axis runs over their
tokens. In every other respect, shape included, a FlattenedTensor is its values, so torch's derivatives are right.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import one_list
from jagged._ops.function import Function
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import ragged_places, resolve_sizes
from jagged._structure.validation import with_visible_edits
from jagged._tensor import graph_inputs, plain_aliases, rule_table, sizes, token_axis
from jagged._tensor.autograd import any_recorded, is_recorded
from jagged._tensor.dispatch import map_tensors, tensors_in
from jagged._tensor.inplace import unseen_edit
from jagged._tensor.shapes import Sized, mark_tokens
from jagged._tensor.tensor import JaggedTensor, wrap_alias
from jagged._tensor.token_axis import BLANK, IN_ORDER, MIXED, TokenAxis
from jagged._tensor.wrapper import Wrapper

_RESHAPES = frozenset({"view", "reshape", "unflatten", "view_as", "reshape_as"})
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div", "nll_loss_nd")  # how their names end
_ORDERS = (IN_ORDER, MIXED, BLANK)
# These reach for memory without passing through dispatch, and refuse a subclass.
_NEED_MEMORY = frozenset(
    "tolist numpy data_ptr __array__ __dlpack__ __reduce_ex__ __deepcopy__ __repr__ __format__".split()
)


class FlattenedTensor(Wrapper, Sized):
    """A dense tensor whose `_axis` runs over the tokens of the rows of `_layout`."""

    _axis: TokenAxis
    _mark, _finds_sizes = mark_tokens, True

    @functools.cached_property
    def _blank(self) -> torch.Tensor:
        return _blank_of(self._layout, self._axis)

    def _varying_sizes(self) -> list[tuple[torch.Tensor, Sequence[int]]]:
        return [(self, [self._axis.dim]), (self._values, [self._axis.dim]), (self._blank, [0, 1])]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        order = MIXED if torch.is_tensor(self._axis.order) else self._axis.order
        return ["_values", "_offsets", "_blank"], (self._layout.axes, self._axis.dim, _ORDERS.index(order))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], form: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "FlattenedTensor":
        offsets, blank, (axes, dim, order) = with_visible_edits(inner["_offsets"]), inner["_blank"], form
        layout = sequences(offsets, offsets.size(0) - 1, blank.size(0), axes)
        flat = FlattenedTensor._around(inner["_values"], layout, shape, strides)
        flat._blank, flat._axis = blank, TokenAxis(dim, *blank.shape[1:4], _ORDERS[order])  # type: ignore[call-arg]
        return flat._at_graph_edge()

    @property  # type: ignore[misc]
    def _offsets(self) -> torch.Tensor:
        return self._layout.offsets

    @_offsets.setter
    def _offsets(self, offsets: torch.Tensor) -> None:
        self._layout = levels.with_offsets(self._layout, lambda _: offsets)

    def _relate_sizes(self) -> None:
        for own, inner in zip(self.shape, self._values.shape, strict=True):
            dynamo_private.assume_equal(own, inner)
        dim, total, outer, inner, _ = self._axis
        dynamo_private.assume_equal(self.size(dim), outer * total * inner)

    def _as_exported_output(self) -> torch.Tensor:
        return self._values

    def _gradient_form(self) -> Callable[[Any], torch.Tensor]:
        layout, axis = self._layout, self._axis
        zeros = functools.partial(torch.zeros, self.shape, dtype=self.dtype, device=self.device)
        return lambda grad: _around(zeros() if grad is None else Wrapper._plain(grad), layout, axis)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = rule_table.name_of(func), kwargs or {}
        if sizes.is_in_call(types, args, kwargs):
            return sizes.resolve(func, args, kwargs)
        if name.endswith(_LOSSES):
            _relate_totals(name, (*args, *kwargs.values()))
        if func is torch.nn.functional.l1_loss:
            kwargs = {"weight": torch_private.l1_loss_weight(), **kwargs}
        if name == "data.__set__" and isinstance(args[0], FlattenedTensor):
            raise NotImplementedError(
                "`.data` cannot replace flattened values; use copy_(), or assign the tensor itself"
            )
        jagged = [kind for kind in types if issubclass(kind, JaggedTensor)]
        if jagged and func in (torch.autograd.grad, torch.autograd.backward):  # unwrapping would hide their `inputs`
            return jagged[0].__torch_function__(func, jagged, args, kwargs)
        if jagged and name in _RESHAPES and isinstance(args[0], FlattenedTensor):
            other = (*args, *kwargs.values())[1]
            if other._layout.groups or other._layout.merged:
                return args[0].reshape(other.shape)
            with torch_private.no_torch_function():
                args[0]._layout.require_same_rows(other._layout, name)
                _require_rows_in_order(name, args[0], other.shape)
            if other._layout.axes == (1, 0):  # these values lie row after row, which a dense tensor's need not
                return func(args[0], other.transpose(0, 1)).transpose(0, 1)
        if func is torch.nn.functional.embedding_bag and not jagged and _has_bag_for_each_token(args[0]):
            plain_args, plain_kwargs = torch_private.tree_map_only(FlattenedTensor, _Plain.apply, (args, kwargs))
            return _Flatten.apply(func(*plain_args, **plain_kwargs), args[0]._layout, args[0]._axis).clone()
        if kwargs.get("reduction") in ("mean", "sum") and not jagged and _are_in_step(args):
            return func(*map(as_plain, args), **kwargs)  # no token axis is left to follow
        if jagged or name in _NEED_MEMORY:
            args, kwargs = torch_private.tree_map_only(FlattenedTensor, _Plain.apply, (args, kwargs))
            return func(*args, **kwargs)
        if func is torch.Tensor.backward:  # with `__torch_function__` on, which a checkpoint's recomputation needs
            return torch.autograd.backward(_Plain.apply(args[0]), as_plain(kwargs.pop("gradient")), **kwargs)
        with torch_private.no_torch_function():
            if name in _RESHAPES and args and isinstance(args[0], FlattenedTensor):
                rows = _as_rows(name, args[0], _requested_shape(name, *args, *kwargs.values()))
                if rows is not None:
                    return rows
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = rule_table.name_of(func), kwargs or {}
        if torch.Tag.inplace_view in func.tags and name != "detach_":
            raise NotImplementedError(f"{name} cannot reshape flattened values in place; use the out-of-place operator")
        if torch.is_inference_mode_enabled():  # which skips the layer where composite operators normally come apart
            result = torch_private.decompose(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        with torch_private.no_torch_function():
            tensors = [(key, x) for key, item in _by_name(func, args, kwargs).items() for x in tensors_in([item])]
            source = next(x for _, x in tensors if isinstance(x, FlattenedTensor))
            is_edited = torch_private.edits_operands(func) and isinstance(args[0], FlattenedTensor)
            if is_edited and torch_private.is_traced(source._values) and any_recorded(*(x for _, x in tensors)):
                graph_inputs.require_editable(args[0]._values)
            # Gradients stay plain, but a checkpoint's recomputation must go as the first pass did.
            remembers = torch.is_grad_enabled() or not torch_private.in_backward() or name == "alias"
            # Torch makes a view share its base's version counter, which an inference tensor cannot.
            with offsets_cache.counting_edits(func.is_view and not source.is_inference()):
                run = functools.partial(torch_private.below_autograd, _run, func, args, kwargs, tensors, remembers)
                if not is_edited:
                    return run()
                with unseen_edit([args[0]]):
                    return run()


def _has_bag_for_each_token(indices: Any) -> bool:
    """Torch would join the bags end to end, after which dispatch cannot tell that each stays its token's."""
    return type(indices) is FlattenedTensor and indices.dim() == 2 and indices._axis.dim == 0


def _are_in_step(operands: Sequence[Any]) -> bool:
    """Whether these are two tensors with an entry for each value of the same rows, in order."""
    if len(operands) != 2 or not all(type(x) is FlattenedTensor and type(x._values) is torch.Tensor for x in operands):
        return False
    first, second = operands
    is_in_order = all(x._axis.order is IN_ORDER and x._axis.dim == 0 for x in operands)
    return is_in_order and first._layout.offsets is second._layout.offsets


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = torch_private.parameter_defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _unwrapped(x: torch.Tensor) -> torch.Tensor:
    return x._values if isinstance(x, FlattenedTensor) else x


def _run(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[tuple[str, Any]], remembers: bool
) -> Any:
    """Run an ATen operator on the values, and wrap the results that have a token axis."""
    name, written = rule_table.name_of(op), torch_private.out_parameters(op)
    flats = [(key, x) for key, x in tensors if isinstance(x, FlattenedTensor)]
    read = [(key, x) for key, x in flats if key not in written]
    plain_args, plain_kwargs = map_tensors(_unwrapped, (args, kwargs))
    arguments, operands = _by_name(op, plain_args, plain_kwargs), [(key, x.shape, x._axis) for key, x in read]
    if read and not torch_private.in_backward():
        _require_same_tokens(op, arguments, read[0][1], [(key, x) for key, x in tensors if key not in written])
    result = op(*plain_args, **plain_kwargs)
    _require_same_shapes(name, (x for key, x in flats if key in written))

    def rewrap(out: torch.Tensor) -> torch.Tensor:
        if isinstance(out, Wrapper):
            return out
        call = token_axis.Call(name.removesuffix("_"), arguments, out)
        axis = token_axis.follow(op, call, operands) if remembers and operands else None
        for _, x in flats:
            if x._values is out:
                if axis is not None and axis.order is not IN_ORDER and axis.order is not BLANK:
                    x._axis = x._axis._replace(order=MIXED)
                return x
        if axis is not None and not any(x is out for _, x in tensors):
            return _around(out, read[0][1]._layout, axis)
        # Torch is about to make this a view of the wrapper, so it must not be one of the values already.
        return out.data if op.is_view else out

    return map_tensors(rewrap, result)


def _require_same_tokens(
    op: Any, arguments: dict[str, Any], first: FlattenedTensor, operands: Sequence[tuple[str, torch.Tensor]]
) -> None:
    """Entries meet by position, which is wrong between other rows of the same total, or tokens in another order."""
    name, layout = rule_table.name_of(op), first._layout
    is_time_first = layout.axes[1] < layout.axes[0] and layout.rows != 1 and layout.max_len != 1
    for key, other in operands if first._axis.order is IN_ORDER else ():
        if other is first or not (is_time_first or isinstance(other, FlattenedTensor)):
            continue
        if (dim := token_axis.meeting_dim(op, arguments, first.dim(), first._axis.dim, key, other)) is None:
            continue
        if not isinstance(other, FlattenedTensor):
            raise ValueError(
                f"{name}: the values of a JaggedTensor that was flattened time first still lie row after row, but the "
                f"dense operand {list(other.shape)} may lie position after position; make that jagged before it is "
                "flattened, with jagged.from_dense(dense, like=x), or take both in row order, with x.values()"
            )
        if other._axis.order is IN_ORDER and other._axis.dim == dim:
            layout.require_same_rows(other._layout, name)
            dynamo_private.assume_equal(first._axis.total, other._axis.total)


def _relate_totals(name: str, operands: Sequence[Any]) -> None:
    """A loss compares sizes before dispatch, where a compiler may not know yet that two slices have the same total."""
    flats = [x for x in operands if isinstance(x, FlattenedTensor) and x._axis.order is IN_ORDER and x._axis.dim == 0]
    for other in flats[1:]:
        if torch_private.is_traced(other._values):
            flats[0]._layout.require_same_rows(other._layout, name)
            dynamo_private.assume_equal(flats[0]._axis.total, other._axis.total)


def _require_same_shapes(name: str, outs: Iterable[Any]) -> None:
    """Torch resizes an `out` that does not fit, but only the values, which the wrapper would then misdescribe."""
    resized = [out for out in outs if isinstance(out, FlattenedTensor) and out._values.shape != out.shape]
    if resized:
        needed = list(resized[0]._values.shape)
        for out in resized:
            out._values.as_strided_(out.shape, out.stride())
        raise ValueError(
            f"{name}: the result, {needed}, does not fit `out`, {list(resized[0].shape)}, "
            "and flattened values cannot be resized; call it without `out`"
        )


def _blank_of(layout: Layout, axis: TokenAxis) -> torch.Tensor:
    """A compiled graph can take these sizes as symbolic only if they are a tensor's."""
    return layout.offsets.new_empty((layout.max_len, axis.total, axis.outer, axis.inner, 0))


def _around(values: torch.Tensor, layout: Layout, axis: TokenAxis) -> FlattenedTensor:
    if type(values) is not torch.Tensor:
        flat = FlattenedTensor._around(values, layout, values.shape, values.stride())
        flat._blank = _blank_of(layout, axis)  # now, as a compiler may ask when it is no longer tracing
    else:
        # Unlike a wrapper, this shares the version counter of the values, and so of the JaggedTensor's.
        flat = torch_private.sharing_versions(FlattenedTensor, values)
        flat._values, flat._layout = values, layout
    flat._axis = axis
    return flat


def _requested_shape(name: str, flat: FlattenedTensor, *arguments: Any) -> list[Any]:
    if name == "unflatten":
        dim = arguments[0] % flat.dim()
        return [*flat.shape[:dim], *arguments[1], *flat.shape[dim + 1 :]]
    return list(arguments[0].shape) if name.endswith("_as") else one_list(*arguments)


def _as_rows(name: str, flat: FlattenedTensor, shape: list[Any]) -> torch.Tensor | None:
    """The result of a reshape that splits the token axis into rows again; None for one that keeps it whole."""
    layout, axis = flat._layout, flat._axis
    if not shape or isinstance(shape[0], torch.dtype):
        return None
    if axis.dim == 0 and axis.outer != 1 and shape[:2] == [axis.outer, -1]:  # a copy for each expert, however many rows
        return None
    if axis.dim == 1 and flat.size(0) == shape[0] == 1 and len(shape) > flat.dim():  # and back from a batch of one
        rows = _as_rows(name, flat[0], shape[1:])  # type: ignore[arg-type]
        return None if rows is None else rows.unsqueeze(0)
    features = [*[axis.inner] * (axis.inner != 1), *flat.shape[1:]]
    leading = layout.arrange(layout.rows, layout.max_len, ())
    # With -1 in front, a shape that is no longer than the tensor's is an ordinary reshape of the values.
    may_split = len(shape) > flat.dim() or (len(shape) > 1 and -1 not in shape[:2])
    splits = may_split and axis.dim == 0 and all(size in (-1, own) for size, own in zip(shape, leading, strict=False))
    if splits and (found := resolve_sizes(shape[2:], math.prod(features))) is not None:
        _require_rows_in_order(name, flat, shape)
        return wrap_alias(flat.reshape(axis.total, *found), layout)

    if axis.dim == flat.dim() - 1 == 1:  # draws in front of the tokens, as from `Categorical.sample`
        for place in range(len(shape) - 1):
            draws, rest = shape[:place], shape[place + 2 :]
            if shape[place : place + 2] == leading and (math.prod(draws), math.prod(rest)) == (len(flat), axis.inner):
                tokens: Any = flat.T
                _require_rows_in_order(name, tokens, shape)
                values = tokens.reshape(axis.total, *rest, *draws)
                values = values.movedim(tuple(range(-place, 0)), tuple(range(1, place + 1)))
                return wrap_alias(values, layout.inserting(0, place))

    marks = ragged_places(shape, layout.bounds) or tuple(place for place, size in enumerate(shape) if size == -1)
    if len(marks) == 1 and marks[0] > 1 and axis.dim == 0 and math.prod(shape[: marks[0]]) == layout.rows:  # in groups
        _require_rows_in_order(name, flat, shape)
        with torch_private.torch_function_on():
            return wrap_alias(flat.reshape(axis.total, *features), layout).reshape(shape)

    resolved = resolve_sizes(shape, flat.numel())
    kept = None if resolved is None else token_axis.reshaped(axis, flat.shape, resolved)
    keeps_tokens = kept is not None
    if kept is not None and (len(shape) == 1 or shape[0] == -1 or 1 in leading or kept.dim > 1):
        return None
    if len(shape) > 1 and shape[0] == leading[0]:
        if keeps_tokens and (axis.order is not IN_ORDER or (axis.dim and shape[0] == flat.size(0))):
            return None
        if keeps_tokens and not axis.dim:
            raise ValueError(
                f"{name}: in {shape}, {shape[0]} could count the rows or the flattened values; for values put -1 in "
                "front, and for rows view them as [B, T, ...] first"
            )
        _require_rows_in_order(name, flat, shape)
        with torch_private.torch_function_on():
            return wrap_alias(flat.reshape(axis.total, *features), layout).reshape(shape)
    if resolved is not None and not keeps_tokens and axis.order is IN_ORDER and flat.numel():
        raise NotImplementedError(
            f"{name}: {shape} would group the flattened values of a JaggedTensor across its rows; view them as "
            f"{leading} and their features first, or use x.values() to leave the rows behind"
        )
    return None


def _require_rows_in_order(name: str, flat: FlattenedTensor, shape: Sequence[int]) -> None:
    axis = flat._axis
    message = (
        f"{name}: these flattened values cannot become the rows of a JaggedTensor {list(shape)}, as an operator may "
        "have moved or mixed them across rows; apply it to the JaggedTensor itself, or with jagged.map_rows, or if "
        "they are in their first order again, write x.with_values(values)"
    )
    if axis.order is MIXED or axis.outer * math.prod(flat.shape[: axis.dim]) != 1:
        raise NotImplementedError(message)
    if torch.is_tensor(axis.order):
        is_restored = (axis.order == torch.arange(axis.total, device=axis.order.device)).all()
        if not offsets_cache.is_readable(is_restored):
            torch_private.assert_on_device(
                is_restored, f"{name}: the flattened values of a JaggedTensor are out of order"
            )
        elif not is_restored:
            raise NotImplementedError(message)


def flatten_rows(x: JaggedTensor, values: torch.Tensor, entries: int = 1) -> torch.Tensor:
    """`values`, a reshape of `x.values()` that has this many `entries` for each token along its first axis."""
    axis = TokenAxis(0, x._values.size(0), 1, entries)
    if is_recorded(x):
        return _Flatten.apply(values, x._layout, axis)
    flat = _around(values.detach(), x._layout, axis)
    return plain_aliases.hand_out(x, flat) if torch_private.share_storage(values, x._values) else flat


def blank_for(layout: Layout, values: torch.Tensor, total: int) -> torch.Tensor:
    """A new buffer whose first axis has a number of entries for each of the `total` values of these rows."""
    return _around(values, layout, TokenAxis(0, total, 1, values.size(0) // total, BLANK))


def flattened_like(flat: Any, result: torch.Tensor) -> torch.Tensor:
    """The `result` of token-wise code on the values of `flat`, with its token axis if it has that size there."""
    dim = flat._axis.dim
    if result.dim() <= dim or result.shape[: dim + 1] != flat._values.shape[: dim + 1]:
        return result
    return _Flatten.apply(result, flat._layout, flat._axis)


def as_plain(x: Any) -> Any:
    return _Plain.apply(x) if isinstance(x, FlattenedTensor) else x


class _Flatten(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout, axis: TokenAxis) -> torch.Tensor:
        # torch refuses to edit a view that was made inside a Function, as the JaggedTensor would not learn of it.
        flat = _around(values.detach(), layout, axis)
        return torch.ops.aten.alias.default(plain_aliases.standing_for_history(flat) if values.requires_grad else flat)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return as_plain(grad), None, None


class _Plain(Function):
    @staticmethod
    def forward(ctx: Any, flat: FlattenedTensor) -> torch.Tensor:
        return flat._values.view_as(flat._values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad
