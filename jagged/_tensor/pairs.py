"""A JaggedTensor with two ragged axes, such as `q @ k.mT`. A rule for it reads like one for a single axis:

    @implements_on_pairs("name")                      # gets every call in which some operand is a PairTensor
    def rule(func, scores, v):
        layout, values = scores._layout, unwrap(scores)            # a PairLayout, and [count, *F]
        layout.axis_at(3).layout().require_same_rows(v._layout, "name")
        ...
        return wrap(per_query, layout.axis_at(2).layout((0, 2)))   # one ragged axis

    layout = pair_layout("name", q._layout, k._layout, axes=(0, 2, 3))   # [B, H, q, k]
    scores = wrap_pairs(values, layout)                                  # values [layout.count, H]

The values of `s.mT` are those of `s`: see `layout.is_transposed`, or let `values_in` copy them into the order wanted.
A PairTensor is an instance of JaggedTensor, so a rule that takes both kinds must ask for it first.
"""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch

from jagged._base import torch_private
from jagged._base.checks import require_memory, require_memory_for, require_side, require_size
from jagged._ops import pairs
from jagged._structure import layout as _layout
from jagged._structure.pairs_layout import PAIR_AXES, Axis, PairLayout, pair_layout
from jagged._tensor import autograd, copied_views, pairs_routing
from jagged._tensor.autograd import unwrap, wrap, wrap_alias
from jagged._tensor.pairs_routing import implements_on_pairs, unsupported_on_pairs
from jagged._tensor.tensor import JaggedTensor, require_values

__all__ = [
    "PairLayout",
    "PairTensor",
    "borrow_pairs",
    "build_pairs",
    "implements_on_pairs",
    "pair_layout",
    "unsupported_on_pairs",
    "unwrap",
    "values_in",
    "wrap_pairs",
]


def _one_axis_only(name: str) -> Any:
    def refuse(self: "PairTensor", *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} is not defined for a JaggedTensor with two ragged axes; ask a tensor that has one of them, "
            "such as x.sum(-1), or use x.shape, x.mask() or x.to_dense()"
        )

    return refuse


class PairTensor(JaggedTensor):
    """A matrix of its own size for each row, shaped like `[B, *F, max_q, max_k]` with the axes in any order."""

    _layout: PairLayout  # type: ignore[assignment]

    lengths, positions, inverse_offsets = map(_one_axis_only, ("lengths", "positions", "inverse_offsets"))
    cu_seqlens, to_arrow = map(_one_axis_only, ("cu_seqlens", "to_arrow"))
    to_nested, to_packed = map(_one_axis_only, ("to_nested", "to_packed"))
    max_len, _offsets = (property(_one_axis_only(name)) for name in ("max_len", "a single set of offsets"))

    @staticmethod
    def __new__(cls: type["PairTensor"], *args: Any, **kwargs: Any) -> "PairTensor":
        raise TypeError("a JaggedTensor with two ragged axes comes from an operator, or from x.with_values()")

    def _in_reading_order(self) -> PairLayout:
        self._layout.require_current()
        return self._layout.running_along(max(self._layout.axes[1:]))

    def values(self) -> torch.Tensor:
        """The matrices end to end, `[pairs, *F]`, with the later ragged axis varying fastest.

        Gradients flow through it. It is a view, unless the matrices lie the other way in memory, as after `mT`.
        """
        layout = self._in_reading_order()
        if layout is self._layout:
            return super().values()
        with torch_private.no_torch_function():
            return copied_views.watch(self, values_in(self, layout))

    def offsets(self) -> torch.Tensor:
        """Where each matrix starts in `values()`, then the number of pairs: int64 `[B + 1]`."""
        return self._layout.pair_offsets.clone()  # other tensors on these rows rely on the original

    def mask(self) -> torch.Tensor:
        """Bool `[B, earlier bound, later bound]`: true where `to_dense()` holds a real value."""
        layout = self._in_reading_order()
        require_memory((layout.rows, layout.lines.max_len, layout.columns.max_len), self._values, torch.bool)
        lines, columns = (
            torch.arange(axis.max_len, device=axis.offsets.device) < axis.offsets.diff()[:, None]
            for axis in (layout.lines, layout.columns)
        )
        return lines[:, :, None] & columns[:, None]

    def with_values(self, values: torch.Tensor) -> "PairTensor":
        """The same matrices around other values `[pairs, *G]`, given in the order of `values()`.

        The batch and ragged axes keep their places if the values keep their rank, and otherwise come first.
        """
        layout, own = self._in_reading_order(), self._values
        if require_values(values).size(0) != layout.count:
            raise ValueError(f"with_values: the rows hold {layout.count} values, but {values.size(0)} were given")
        if values.device != own.device:
            raise ValueError(f"with_values: the rows are on {own.device} but the values on {values.device}")
        return borrow_pairs(values, layout if values.dim() == own.dim() else layout.moved(*PAIR_AXES))

    def to_dense(  # type: ignore[override]
        self,
        padding_value: complex | torch.Tensor = 0,
        length: int | Sequence[int] | None = None,
        *,
        padding_side: str = "right",
    ) -> torch.Tensor:
        """Pad both ragged axes: to their bounds, to one `length`, or to one each in the order of the shape."""
        layout, side = self._layout, require_side(padding_side)
        layout.require_current()
        height, width = layout.lines.max_len, layout.columns.max_len
        if length is not None:
            sizes = length if isinstance(length, Sequence) else (length, length)
            if len(sizes) != 2:
                raise ValueError(f"length must be one integer, or one for each ragged axis, not {length}")
            height, width = (require_size(size, "length") for size in (sizes[::-1] if layout.is_transposed else sizes))
        require_memory_for(layout.rows * height * width, self._values)

        def padded(values: torch.Tensor, fill: complex = 0) -> torch.Tensor:
            return pairs.to_dense(values, layout, height, width, side, fill).movedim(PAIR_AXES, layout.axes)

        with torch_private.no_torch_function():
            values = unwrap(self)
        if isinstance(padding_value, (int, float, complex)):
            return padded(values, padding_value)
        real, dense = values.new_ones((layout.count, *[1] * (values.dim() - 1)), dtype=torch.bool), padded(values)
        return torch.where(padded(real), dense, torch.as_tensor(padding_value).to(dense).expand_as(dense))

    # What a compiled graph sees beside the values.
    _pair_offsets = property(operator.attrgetter("_layout.pair_offsets"))
    _line_offsets = property(operator.attrgetter("_layout.lines.offsets"))
    _line_blank = property(operator.attrgetter("_layout.lines.blank"))
    _column_offsets = property(operator.attrgetter("_layout.columns.offsets"))
    _column_blank = property(operator.attrgetter("_layout.columns.blank"))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._layout.require_current()
        names = ["_values", "_pair_offsets", "_line_offsets", "_line_blank", "_column_offsets", "_column_blank"]
        return names, (self._layout.axes, self._origin is not None)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], form: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "PairTensor":
        (axes, is_copy), values = form, inner["_values"]
        lines, columns = (
            Axis.around(_layout.with_visible_edits(inner[f"_{name}_offsets"]), inner[f"_{name}_blank"], shape[dim])
            for name, dim in zip(("line", "column"), axes[1:], strict=True)
        )
        offsets = _layout.with_visible_edits(inner["_pair_offsets"])
        x = build_pairs(values, PairLayout(offsets, shape[axes[0]], values.size(0), lines, columns, axes), strides)
        if is_copy:
            x._origin = copied_views.OUTSIDE_GRAPH
        return x._at_graph_edge()

    def __coerce_tangent_metadata__(self) -> "PairTensor":
        return self if self._origin is None else build_pairs(self._values, self._layout, self.stride())

    def _varying_sizes(self) -> list[tuple[torch.Tensor, Sequence[int]]]:
        return [*super()._varying_sizes(), (self._line_blank, [0]), (self._column_blank, [0])]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for kind in types:
            if kind is not PairTensor and kind is not JaggedTensor and kind is not torch.Tensor:
                return NotImplemented
        with torch_private.no_torch_function():
            return pairs_routing.front(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not all(issubclass(kind, (JaggedTensor, *torch_private.TRACING_TENSORS)) for kind in types):
            return NotImplemented
        return torch_private.below_autograd(pairs_routing.dispatch, func, args, kwargs or {}, torch.is_grad_enabled())


def build_pairs(values: torch.Tensor, layout: PairLayout, strides: Sequence[int] | None = None) -> PairTensor:
    """A wrapper with no history around values with none. Its strides mirror theirs, as if it were padded."""
    if strides is None:
        step, *feature_strides = values.stride()
        line = step * _layout.larger(layout.columns.max_len, 1)
        strides = layout.arrange((line * _layout.larger(layout.lines.max_len, 1), line, step), feature_strides)
    return PairTensor._around(values, cast(Any, layout), layout.shape(values.shape[1:]), strides)


def wrap_pairs(values: torch.Tensor, layout: PairLayout) -> PairTensor:
    """Wrap values `[layout.count, *F]` that nobody else holds, with their history."""
    return cast(PairTensor, wrap(values, cast(Any, layout)))


def borrow_pairs(values: torch.Tensor, layout: PairLayout) -> PairTensor:
    """Wrap values that live on elsewhere. If they have history, an edit that it would miss is an error."""
    return cast(PairTensor, wrap_alias(values, cast(Any, layout)))


def values_in(x: PairTensor, layout: PairLayout) -> torch.Tensor:
    """`unwrap(x)` in the order of `layout`, which has the same axes or is their swap. The latter costs a copy."""
    own = x._layout
    return unwrap(x) if own.is_transposed == layout.is_transposed else pairs.swap(unwrap(x), own)


def require_same_pairs(op: str, layout: PairLayout, other: PairLayout) -> None:
    """Raise unless the earlier ragged axes of both have the same lengths, and the later ones too."""
    other = other if other.is_transposed == layout.is_transposed else other.swapped()
    require_same_axis(op, layout.lines, other.lines.layout(), layout.axes[1])
    require_same_axis(op, layout.columns, other.columns.layout(), layout.axes[2])


def require_same_axis(op: str, axis: Axis, other: _layout.Layout, dim: int) -> None:
    if axis.offsets is not other.offsets:
        axis.layout().require_same_rows(other, f"{op} along axis {dim}")


def _gradient_values(grad: torch.Tensor, layout: PairLayout, shape: torch.Size) -> torch.Tensor:
    """A gradient for a tensor of this layout, with two ragged axes or padded, as values of `shape`."""
    if not isinstance(grad, JaggedTensor):
        return pairs.from_dense(grad.movedim(layout.axes, PAIR_AXES), layout).expand(shape)
    if not isinstance(grad, PairTensor):
        raise ValueError("backward: the output has two ragged axes, but its gradient has one")
    own = grad._layout
    if own is layout:
        return unwrap(grad)
    # Undoing a reshape may put a batch or ragged axis of size 1 on a neighbour of size 1.
    sizes = layout.rows, layout.lines.max_len, layout.columns.max_len
    if own.axes not in (layout.axes, layout.swapped().axes) and 1 not in sizes:
        raise ValueError(f"backward: the batch and ragged axes are {layout.axes}, but {own.axes} in the gradient")
    require_same_pairs("backward", layout, own)
    return values_in(grad, layout).reshape(shape)


autograd.bridges[PairLayout] = autograd.Bridge(build_pairs, _gradient_values)
