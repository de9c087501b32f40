"""The JaggedTensor class."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import PackedSequence

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_memory, require_memory_for, require_side, require_size, require_tensor
from jagged._ops import indices, padding
from jagged._structure import layout as _layout
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_per_row
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._tensor import autograd, copied_views, dispatch, plain_aliases, printing, rule_table, shortcut
from jagged._tensor.autograd import UnwrapView, build, gradient_in_form, is_recorded, make_current, unwrap, wrap_alias
from jagged._tensor.copied_views import OUTSIDE_GRAPH, ReadOnly
from jagged._tensor.wrapper import Wrapper

if TYPE_CHECKING:
    from jagged._tensor.shortcut import Shortcut

exporters: dict[str, Callable[..., Any]] = {}  # filled by `jagged._data`, which builds on this module


class JaggedTensor(Wrapper):
    """A batch of rows of different lengths, shaped `[B, max_len, *F]` and stored without padding.

    Row i is `values[offsets[i] : offsets[i + 1]]`, for `values [total, *F]` and `offsets [B + 1]`. The tensor
    shares the memory and the autograd history of `values`. `max_len` is a bound on the lengths, by default
    the longest. Checking the offsets reads the device once; with `max_len` and `check=False` nothing is read.

    An operator gives what it would give on each row alone, as a dense batch of one.

    >>> x = JaggedTensor(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2, 3]))
    >>> x * torch.tensor([[10], [20], [30]])
    JaggedTensor([[10, 20],
                  [],
                  [90]], shape=(3, 2), dtype=torch.int64)
    """

    _origin: ReadOnly | None = None  # set on a slice that had to be copied, and on its views
    _source: plain_aliases.Source | None = None
    _shortcut: "Shortcut | None" = None

    @staticmethod
    def __new__(
        cls: type["JaggedTensor"],
        values: torch.Tensor,
        offsets: torch.Tensor,
        max_len: int | None = None,
        *,
        check: bool = True,
    ) -> "JaggedTensor":
        require_values(values)
        max_len = None if max_len is None else require_size(max_len, "max_len")
        return wrap_alias(values, _layout.describe(values, offsets, max_len, check))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def values(self) -> torch.Tensor:
        """The rows end to end, `[total, *F]`. A view, through which gradients flow."""
        make_current(self)
        with torch_private.no_torch_function():
            if self._origin is not None and self._origin.memory is not None:
                copied_views.watch_values(self)
            if not is_recorded(self):
                return plain_aliases.hand_out(self, self._values.detach())
            values = shortcut.take(self)
        return UnwrapView.apply(self) if values is None else torch_private.ban_edits(values.view_as(values))

    def offsets(self) -> torch.Tensor:
        """Where each row starts in `values()`, then the total: `[B + 1]`."""
        return self._offsets

    def lengths(self) -> torch.Tensor:
        """The length of each row, `[B]`."""
        return mark_per_row(self._offsets.diff(), self._layout.rows, self._layout.max_len)

    @property
    def max_len(self) -> int:
        """The size of the ragged axis: a bound on the lengths, which no row needs to reach."""
        return self._layout.max_len

    def inverse_offsets(self) -> torch.Tensor:
        """The row of each value, int32 `[total]`. Built on first use, and shared by all tensors on these offsets.

        >>> jagged.from_rows([[5, 6], [], [7]]).inverse_offsets().tolist()
        [0, 0, 2]
        """
        return indices.inverse_offsets(self._offsets, self._values.size(0))

    def positions(self) -> "JaggedTensor":
        """0, 1, 2, ... in each row, as int64 `[B, j]`.

        >>> jagged.from_rows([[5, 6], [], [7]]).positions().tolist()
        [[0, 1], [], [0]]
        """
        total = self._values.size(0)
        columns = self.max_len if torch.compiler.is_compiling() else _layout.smaller(self.max_len, total)
        table = torch.arange(columns, device=self._values.device)[None]
        values = padding.from_dense(table, self._offsets, total, "column")
        return build(values, self._layout.moved(*STANDARD_AXES))

    def mask(self) -> torch.Tensor:
        """Bool `[B, max_len]`: true where `to_dense()` holds a real value.

        >>> jagged.from_rows([[5, 6], [7]]).mask().tolist()
        [[True, True], [True, False]]
        """
        require_memory((self._layout.rows, self.max_len), self._values, torch.bool)
        return torch.arange(self.max_len, device=self._values.device) < self.lengths()[:, None]

    def with_values(self, values: torch.Tensor) -> "JaggedTensor":
        """The same rows around other values `[total, *G]`, whose memory and history the result shares.

        The batch and ragged axes keep their places if the values keep their rank, and otherwise come first.

        >>> x = jagged.from_rows([[5, 6], [7]])
        >>> x.with_values(x.values().flip(0)).tolist()
        [[7, 6], [5]]
        """
        own = self._values
        if require_values(values).size(0) != own.size(0):
            raise ValueError(f"with_values: the rows hold {own.size(0)} values, but {values.size(0)} were given")
        if values.device != own.device:
            raise ValueError(f"with_values: the rows are on {own.device} but the values on {values.device}")
        return wrap_alias(values, self._layout if values.dim() == own.dim() else self._layout.moved(*STANDARD_AXES))

    def to_dense(  # type: ignore[override]
        self, padding_value: complex | torch.Tensor = 0, length: int | None = None, *, padding_side: str = "right"
    ) -> torch.Tensor:
        """Pad every row to `length`, by default `max_len`. A longer row loses values on the padding's side.

        A tensor as `padding_value` broadcasts against the result, and gets its gradient.

        >>> jagged.from_rows([[1, 2, 3], [4]]).to_dense(-1, 2, padding_side="left").tolist()
        [[2, 3], [-1, 4]]
        """
        with torch_private.no_torch_function():
            layout, values, side = self._layout, unwrap(self), require_side(padding_side)
        columns = layout.max_len if length is None else require_size(length, "length")
        if length is not None:
            require_memory_for(layout.rows * columns, values)
        if isinstance(padding_value, (int, float, complex)):
            return layout.restore(padding.to_dense(values, self._offsets, columns, side, 0, padding_value))
        real = values.new_ones((values.size(0), *[1] * (values.dim() - 1)), dtype=torch.bool)
        real, dense = (layout.restore(padding.to_dense(t, self._offsets, columns, side)) for t in (real, values))
        return torch.where(real, dense, torch.as_tensor(padding_value).to(dense).expand_as(dense))

    def cu_seqlens(self) -> tuple[torch.Tensor, int]:
        """The offsets as int32, and `max_len`, which flash attention takes beside `values()`. Reads nothing.

        >>> jagged.from_rows([[5, 6], [], [7]]).cu_seqlens()
        (tensor([0, 2, 2, 3], dtype=torch.int32), 2)
        """
        return offsets_cache.as_int32(self._offsets, self._values.size(0), "cu_seqlens"), self.max_len

    def to_arrow(self) -> Any:
        """`[B, j, *F]` copied into an Arrow array of lists.

        >>> jagged.from_rows([[5, 6], [], [7]]).to_arrow().to_pylist()
        [[5, 6], [], [7]]
        """
        return exporters["arrow"](self)

    def to_nested(self, layout: torch.layout = torch.jagged) -> torch.Tensor:
        """A nested tensor with the same rows and history. The jagged layout shares the values; the strided one copies.

        >>> jagged.from_rows([[5, 6], [7]]).to_nested().unbind()
        (tensor([5, 6]), tensor([7]))
        """
        return exporters["nested"](self, layout)

    def to_packed(self) -> PackedSequence:
        """Copy the rows, of which none may be empty, into a `PackedSequence`. Gradients flow back.

        >>> jagged.from_rows([[5], [6, 7]]).to_packed().data
        tensor([6, 5, 7])
        """
        return exporters["packed"](self)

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
        axes, is_linked = form
        # The bound comes from the shape, where it can be symbolic; as metadata it would recompile each batch.
        layout = Layout(_layout.with_visible_edits(inner["_offsets"]), shape[axes[0]], shape[axes[1]], axes)
        dynamo_private.fix_if_tiny(layout.max_len)
        x = JaggedTensor._around(inner["_values"], layout, shape, strides)
        x._origin = OUTSIDE_GRAPH if is_linked else None
        return x._at_graph_edge()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if dynamo_private.compilation_of(self._values) is None:  # Dynamo asks its stand-ins in mid-graph too
            make_current(self, forget=False)  # a guard swallows the error, and then the compiler asks again
        return ["_values", "_offsets"], (self._layout.axes, self._origin is not None)

    def _gradient_form(self) -> Callable[[Any], torch.Tensor]:
        return functools.partial(gradient_in_form, self._layout, self._values.shape, self.dtype, self.device)

    def __coerce_tangent_metadata__(self) -> "JaggedTensor":
        """The form that a compiled backward pass expects of this tensor's gradient, which is nobody's slice."""
        return self if self._origin is None else build(self._values, self._layout, self.stride())

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for kind in types:
            if kind is not JaggedTensor and kind is not torch.Tensor and not _is_attention_mask(func, kind):
                return NotImplemented
        rule = rule_table.front_rule_for[func]
        with torch_private.no_torch_function():
            if rule is None:
                return dispatch.pass_through(func, args, kwargs or {})
            if not kwargs:
                return rule(func, *args)
            if args and "out" not in kwargs and "axis" not in kwargs:
                return rule(func, *args, **kwargs)
            return dispatch.run_rule(rule, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for kind in types:
            if kind is not JaggedTensor and not issubclass(kind, (JaggedTensor, *torch_private.TRACING_TENSORS)):
                return NotImplemented
        return torch_private.below_autograd(dispatch.dispatch, func, args, kwargs or {}, torch.is_grad_enabled())


def _is_attention_mask(func: Any, kind: type) -> bool:
    return func is torch.nn.functional.scaled_dot_product_attention and torch_private.is_causal_bias(kind)


def require_values(values: torch.Tensor) -> torch.Tensor:
    if isinstance(values, JaggedTensor):
        raise ValueError("values must be a plain tensor, not a JaggedTensor; pass its values()")
    return require_tensor(values, "values", 1)


autograd.serve(JaggedTensor)
dynamo_private.allow_in_graph(JaggedTensor)
