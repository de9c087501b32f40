"""The JaggedTensor class."""

import functools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import (
    positive_dim,
    require_memory,
    require_memory_for,
    require_side,
    require_size,
    require_tensor,
)
from jagged._ops import indices, padding, rearrange
from jagged._ops import levels as level_ops
from jagged._structure import levels, nesting, offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._structure.layout import Layout, Ragged
from jagged._structure.size import smaller
from jagged._structure.validation import layout_of_offsets
from jagged._tensor import (
    copied_views,
    dispatch,
    exports,
    inner_tensors,
    plain_aliases,
    plans,
    printing,
    shortcut,
)
from jagged._tensor.autograd import Tracked, UnwrapView, is_recorded, make_current, unwrap
from jagged._tensor.copied_views import OUTSIDE_GRAPH
from jagged._tensor.shapes import Sized, count_values, mark_bounds, mark_rows


@inner_tensors.with_properties
class JaggedTensor(Tracked, Sized):
    """A batch of rows of different lengths, shaped `[B, max_len, *F]` and stored without padding.

    Row i is `values[offsets[i] : offsets[i + 1]]`, for `values [total, *F]` and `offsets [B + 1]`. The tensor
    shares the memory and the autograd history of `values`. `max_len` is a bound on the lengths, by default
    the longest. Checking the offsets reads the device once; with `max_len` and `check=False` nothing is read.
    If `values` is a JaggedTensor, the offsets count its rows, and the result has rows of rows.

    An operator gives what it would give on each row alone, as a dense batch of one.

    >>> x = JaggedTensor(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2, 3]))
    >>> x * torch.tensor([[10], [20], [30]])
    JaggedTensor([[10, 20],
                  [],
                  [90]], shape=(3, 2), dtype=torch.int64)
    """

    @staticmethod
    def __new__(
        cls: type["JaggedTensor"],
        values: torch.Tensor,
        offsets: torch.Tensor,
        max_len: int | None = None,
        *,
        check: bool = True,
    ) -> "JaggedTensor":
        max_len = None if max_len is None else require_size(max_len, "max_len")
        if isinstance(values, JaggedTensor):
            return nest(values, layout_of_offsets(one_for_each_row(values), offsets, max_len, check))
        require_values(values)
        return wrap_alias(values, layout_of_offsets(values, offsets, max_len, check))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    _mark, _mark_for_rules, _count = mark_rows, mark_bounds, count_values

    def values(self) -> torch.Tensor:
        """The rows end to end, `[total, *F]`. A view, through which gradients flow.

        With several batch or ragged axes, the values come in the order of the shape. If they lie otherwise in memory,
        as after `mT` or a merge of the batch with heads, this is a copy.
        """
        if not self._layout.is_sequences:
            with torch_private.no_torch_function():
                self._layout.require_current(self._values)
                values, _ = rearrange.in_logical_order("values", unwrap(self), self._layout)
                if not torch_private.share_storage(values, self._values):
                    return copied_views.watch(self, values)
            if self._layout.merged:
                return self._stored_values().reshape(values.shape)
        return self._stored_values()

    def _stored_values(self) -> torch.Tensor:
        make_current(self)
        values = self._view_of_values()  # first, as torch may refuse a stale view
        if self._origin is not None and self._origin.memory is not None:
            with torch_private.no_torch_function():
                copied_views.watch_values(self)
        return values

    def _view_of_values(self) -> torch.Tensor:
        with torch_private.no_torch_function():
            if not is_recorded(self):
                return plain_aliases.hand_out(self, self._values.detach())
            values = shortcut.take(self)
        return UnwrapView.apply(self) if values is None else torch_private.ban_edits(values.view_as(values))

    def _in_logical_order(self) -> Layout:
        """The layout that `values()` has."""
        layout = self._layout
        layout.require_current(self._values)
        if layout.groups or layout.merged:
            layout = rearrange.AsRows("values", layout, self._values.shape).layout
        return levels.in_order(layout, sorted(layout.ragged_dims))

    def _rows(self, method: str) -> Layout:
        """The rows of `values()` as sequences."""
        if self._layout.is_sequences:
            self._layout.current_offsets(self._values)
            return self._layout
        if len(self._layout.ragged) > 1:
            kind = "whose rows hold rows" if self._layout.is_nested else "with two ragged axes"
            other = "x.flatten(0, 1)" if self._layout.is_nested else "x.sum(-1)"
            advice = f"name one, as in x.{method}(2)" if method in ("lengths", "positions") else f"ask {other}"
            raise NotImplementedError(
                f"{method} is not defined for a JaggedTensor {kind}, as it needs one ragged axis; {advice}, or use "
                "x.shape, x.mask() or x.to_dense()"
            )
        layout = self._in_logical_order()
        return Layout(layout.rows, layout.ragged)

    def _total(self) -> int:
        """How many values `values()` has."""
        layout, shape = self._layout, self._values.shape
        return shape[0] * rearrange.AsRows("values", layout, shape).times if layout.merged else shape[0]

    def _ragged_axis(self, method: str, dim: int | None) -> tuple[Layout, Ragged]:
        """The layout with its rows in the order of the shape, and its axis at `dim`; by default the outermost."""
        layout = self._layout
        layout.require_current(self._values)
        if layout.groups or layout.merged:
            layout = rearrange.AsRows(method, layout, self._values.shape).layout
        if dim is None:
            return layout, layout.ragged[0]
        if (own := positive_dim(dim, self.dim(), method)) not in layout.ragged_dims:
            raise ValueError(f"{method}: axis {dim} is not ragged; the ragged axes are {sorted(layout.ragged_dims)}")
        return layout, layout.axis_at(own)

    def offsets(self, dim: int | None = None) -> torch.Tensor:
        """Where each row starts in `values()`, then the total: `[B + 1]`.

        With `dim`, the running sums of the lengths along that ragged axis. Rows of rows give those of the outermost.

        >>> x = jagged.from_rows([[[1], [2, 3]], [[4]]], depth=2)
        >>> x.offsets(), x.offsets(2)
        (tensor([0, 2, 3]), tensor([0, 1, 3, 4]))
        """
        if dim is not None or self._layout.is_nested:
            return self._ragged_axis("offsets", dim)[1].offsets
        if len(self._layout.ragged) > 1:
            return self._in_logical_order().starts.clone()  # other tensors on these rows rely on the original
        return self._rows("offsets").starts

    def lengths(self, dim: int | None = None) -> torch.Tensor:
        """The length of each row: `[B]`, or with an axis for each axis of a batch that is split into groups.

        `dim` names one of several ragged axes; for rows of rows it is by default the outermost. Along an inner level
        the lengths are jagged.

        >>> x = jagged.from_rows([[[1], [2, 3]], [[4]]], depth=2)
        >>> x.lengths().tolist(), x.lengths(2).tolist()
        ([2, 1], [[1, 2], [1]])
        """
        if dim is None and not self._layout.is_nested:
            layout = self._rows("lengths")
            axis = layout.ragged[0]
        else:
            layout, axis = self._ragged_axis("lengths", dim)
        if axis.parent is not None:
            return build(axis.offsets.diff(), _in_front(nesting.outer(layout, axis.parent + 1)))
        lengths = mark_batch(axis.offsets.diff(), layout.rows, 0, axis.offsets)
        return lengths.view(self._batch_shape()) if self._layout.groups else lengths

    def _batch_shape(self) -> list[int]:
        shape = self._layout.shape(self._values.shape[1:])
        return [shape[dim] for dim in sorted(set(self._layout.batch_dims))]

    @property
    def max_len(self) -> int:
        """The size of the ragged axis, or of the outermost level: a bound on the lengths, which none need reach."""
        layout = self._layout
        return layout.ragged[0].bound if len(layout.ragged) == 1 or layout.is_nested else self._rows("max_len").max_len

    def inverse_offsets(self) -> torch.Tensor:
        """The row of each value, int32 `[total]`. Built on first use, and shared by all tensors on these offsets.

        >>> jagged.from_rows([[5, 6], [], [7]]).inverse_offsets().tolist()
        [0, 0, 2]
        """
        return indices.inverse_offsets(self._rows("inverse_offsets").offsets, self._total())

    def positions(self, dim: int | None = None) -> "JaggedTensor":
        """0, 1, 2, ... in each row, as int64 `[B, j]`. Of several ragged axes, each value's position along `dim`.

        >>> jagged.from_rows([[5, 6], [], [7]]).positions().tolist()
        [[0, 1], [], [0]]
        """
        if dim is not None and len(self._ragged_axis("positions", dim)[0].ragged) > 1:
            layout = self._in_logical_order()
            each = level_ops.coordinates(layout, len(layout.ragged) - 1)[1]
            return build(each[layout.ragged_dims.index(dim % self.dim())], _in_front(layout))
        rows, total = self._rows("positions"), self._total()
        is_general = torch.compiler.is_compiling() or torch_private.is_recording()
        columns = rows.max_len if is_general else smaller(rows.max_len, total)
        table = torch.arange(columns, device=self._values.device)[None]
        values = padding.from_dense(table, rows.offsets, total, "column")
        return build(values, _in_front(self._layout if self._layout.is_sequences else self._in_logical_order()))

    def mask(self) -> torch.Tensor:
        """Bool `[B, max_len]`, or all the batch axes and then the ragged ones: true where `to_dense()` holds a value.

        >>> jagged.from_rows([[5, 6], [7]]).mask().tolist()
        [[True, True], [True, False]]
        """
        layout = self._layout if self._layout.is_sequences else self._in_logical_order()
        require_memory((layout.rows, *layout.bounds), self._values, torch.bool)
        if len(layout.ragged) == 1:
            return torch.arange(self.max_len, device=self._values.device) < self.lengths()[..., None]
        real = self._values.new_ones(layout.count, dtype=torch.bool)
        return _in_front(layout).restore(level_ops.to_dense(real, layout, layout.bounds, "right", 0))

    def with_values(self, values: torch.Tensor) -> "JaggedTensor":
        """The same rows around other values `[total, *G]`, whose memory and history the result shares.

        The batch and ragged axes keep their places if the values keep their rank, and otherwise come first.

        >>> x = jagged.from_rows([[5, 6], [7]])
        >>> x.with_values(x.values().flip(0)).tolist()
        [[7, 6], [5]]
        """
        own, layout, total = self._values, self._layout, self._total()
        if require_values(values).size(0) != total:
            raise ValueError(f"with_values: the rows hold {total} values, but {values.size(0)} were given")
        if values.device != own.device:
            raise ValueError(f"with_values: the rows are on {own.device} but the values on {values.device}")
        keeps_rank = values.dim() == own.dim() - sum(axis.count(None) for axis in layout.merged)
        layout = layout if layout.is_sequences else self._in_logical_order()
        return wrap_alias(values, layout if keeps_rank else _in_front(layout))

    def to_dense(  # type: ignore[override]
        self,
        padding_value: complex | torch.Tensor = 0,
        length: int | Sequence[int] | None = None,
        *,
        padding_side: str = "right",
    ) -> torch.Tensor:
        """Pad every row to `length`, by default `max_len`. A longer row loses values on the padding's side.

        Several ragged axes take one `length`, or one each in the order of the shape. A tensor as `padding_value`
        broadcasts against the result, and gets its gradient.

        >>> jagged.from_rows([[1, 2, 3], [4]]).to_dense(-1, 2, padding_side="left").tolist()
        [[2, 3], [-1, 4]]
        """
        with torch_private.no_torch_function():
            layout, values, side = self._layout, unwrap(self), require_side(padding_side)
        if layout.is_sequences and length is None and type(padding_value) in (int, float):
            offsets = layout.current_offsets(self._values)
            return layout.restore(padding.to_dense(values, offsets, layout.max_len, side, 0, padding_value))  # type: ignore[arg-type]
        layout.require_current(self._values)
        sizes = layout.bounds if length is None else _padded_sizes(layout, length)
        if length is not None or len(sizes) > 1:
            require_memory_for(layout.rows * math.prod(sizes), values)
        if isinstance(padding_value, (int, float, complex)):
            return layout.restore(level_ops.to_dense(values, layout, sizes, side, padding_value))
        dense = level_ops.to_dense(values, layout, sizes, side, 0)
        real = values.new_ones((values.size(0), *[1] * (values.dim() - 1)), dtype=torch.bool)
        real, dense = map(layout.restore, (level_ops.to_dense(real, layout, sizes, side, 0).expand_as(dense), dense))
        return torch.where(real, dense, torch.as_tensor(padding_value).to(dense).expand_as(dense))

    def cu_seqlens(self) -> tuple[torch.Tensor, int]:
        """The offsets as int32, and `max_len`, which flash attention takes beside `values()`. Reads nothing.

        >>> jagged.from_rows([[5, 6], [], [7]]).cu_seqlens()
        (tensor([0, 2, 2, 3], dtype=torch.int32), 2)
        """
        return offsets_cache.as_int32(self._rows("cu_seqlens").offsets, self._total(), "cu_seqlens"), self.max_len

    def to_arrow(self) -> Any:
        """`[B, j, *F]` copied into an Arrow array of lists, or rows of rows into one of nested lists.

        >>> jagged.from_rows([[5, 6], [], [7]]).to_arrow().to_pylist()
        [[5, 6], [], [7]]
        """
        layout = self._layout
        if len(layout.outer_dims) + 1 == len(layout.ragged) > 1 and not (layout.groups or layout.merged):
            return exports.to_arrow(self.values(), layout)
        return exports.to_arrow(*self._as_sequences("to_arrow"))

    def to_nested(self, layout: torch.layout = torch.jagged) -> torch.Tensor:
        """A nested tensor with the same rows and history. The jagged layout shares the values; the strided one copies.

        >>> jagged.from_rows([[5, 6], [7]]).to_nested().unbind()
        (tensor([5, 6]), tensor([7]))
        """
        return exports.to_nested(*self._as_sequences("to_nested"), layout)

    def to_packed(self) -> PackedSequence:
        """Copy the rows, of which none may be empty, into a `PackedSequence`. Gradients flow back.

        >>> jagged.from_rows([[5], [6, 7]]).to_packed().data
        tensor([6, 5, 7])
        """
        return exports.to_packed(*self._as_sequences("to_packed"))

    def _as_sequences(self, method: str) -> tuple[torch.Tensor, Layout]:
        self._rows(method)
        layout = self._in_logical_order()
        if layout.groups:
            raise layout.refusal(method)
        return self.values(), layout

    def __copy__(self) -> "JaggedTensor":
        """A new leaf on the same memory, as for a dense tensor."""
        rebuild, arguments = self.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        result: JaggedTensor = rebuild(*arguments)
        result._origin = self._origin and self._origin.detached()
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        with torch_private.no_torch_function():
            make_current(self, forget=False)
            return printing.describe(self)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], form: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "JaggedTensor":
        structure, is_linked = form
        x = JaggedTensor._around(inner["_values"], inner_tensors.layout_from(inner, structure, shape), shape, strides)
        x._origin = OUTSIDE_GRAPH if is_linked else None
        return x._at_graph_edge()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if dynamo_private.compilation_of(self._values) is None:  # Dynamo asks its fake tensors in mid-graph too
            make_current(self, forget=False)  # a guard swallows the error, and then the compiler asks again
        if len(self._layout.ragged) > 1:
            self._layout.require_current(self._values)
        names, structure = inner_tensors.described(self._layout)
        return names, (structure, self._origin is not None)

    def _varying_sizes(self) -> list[tuple[torch.Tensor, Sequence[int]]]:
        blanks = [getattr(self, name) for name in inner_tensors.described(self._layout)[0] if "blank" in name]
        return [(self, self._layout.ragged_dims), *((inner, [0]) for inner in (self._values, *blanks))]

    def _relate_sizes(self) -> None:
        for own, derived in zip(self.shape, self._layout.shape(self._values.shape[1:]), strict=True):
            if own is not derived:
                dynamo_private.assume_equal(own, derived)

    def _gradient_form(self) -> Callable[[Any], torch.Tensor]:
        return functools.partial(
            JaggedTensor._gradient_in_form, self._layout, self._values.shape, self.dtype, self.device
        )

    def __coerce_tangent_metadata__(self) -> "JaggedTensor":
        """The form that a compiled backward pass expects of this tensor's gradient, which is nobody's slice."""
        return self if self._origin is None else build(self._values, self._layout, self.stride())

    __torch_function__ = classmethod(plans.torch_function)  # type: ignore[assignment]
    _finds_sizes = True  # among the arguments, so the mode need not

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for kind in types:
            if kind is not JaggedTensor and not issubclass(kind, (JaggedTensor, *torch_private.TRACING_TENSORS)):
                return NotImplemented
        return torch_private.below_autograd(dispatch.dispatch, func, args, kwargs or {}, torch.is_grad_enabled())


def _in_front(layout: Layout) -> Layout:
    """For a layout in logical order: with the batch axes first, and then the ragged ones."""
    return layout.moved(*range(len(layout.axes)))


def _padded_sizes(layout: Layout, length: int | Sequence[int]) -> list[int]:
    dims = sorted(layout.ragged_dims)
    sizes = length if isinstance(length, Sequence) and len(dims) > 1 else [length] * len(dims)
    if len(sizes) != len(dims):
        raise ValueError(f"length must be one integer, or one for each ragged axis, not {length}")
    return [require_size(sizes[dims.index(dim)], "length") for dim in layout.ragged_dims]  # type: ignore[arg-type]


def require_values(values: torch.Tensor) -> torch.Tensor:
    if isinstance(values, JaggedTensor):
        raise ValueError(
            "values must be a plain tensor, not a JaggedTensor; pass its values(), or put its rows into rows with "
            "JaggedTensor(values, offsets)"
        )
    return require_tensor(values, "values", 1)


def one_for_each_row(x: JaggedTensor) -> torch.Tensor:
    """What stands for the values when the rows of `x` are cut into rows."""
    if x._layout.groups or x._layout.merged:
        raise x._layout.refusal("putting rows into rows")
    x._layout.require_current(x._values)
    return x._layout.starts[1:]


def nest(x: JaggedTensor, outer: Layout) -> JaggedTensor:
    """A view whose batch axis is split into the rows of the sequences `outer`, whose items are the rows of `x`."""
    dim = x._layout.axes[0]
    layout = nesting.nested(outer.moved(dim, dim + 1), x._layout.inserting(dim), x._values.size(0))
    nested = wrap_alias(x._stored_values(), layout)
    nested._origin = x._origin
    return nested


build, wrap, wrap_result = JaggedTensor._build, JaggedTensor._wrap, JaggedTensor._wrap_result
wrap_alias, wrap_view, wrap_gradient = JaggedTensor._wrap_alias, JaggedTensor._wrap_view, JaggedTensor._wrap_gradient

dynamo_private.allow_in_graph(JaggedTensor)
