"""A call that uses a size which knows its rows, with its operands sorted by kind."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._sizes.forms import EXPANSIONS, Form, Step, is_edit
from jagged._structure import offsets_cache, row_order
from jagged._structure.ambiguity import Batch, batch_label, origin_of
from jagged._tensor import rule_table, watch
from jagged._tensor.shapes import has_rows_in_order
from jagged._tensor.sizes import PLAIN_BOUND, BatchSize, RaggedFloat, RaggedSize, ValueCount, leaves_of, replaced
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor

ROW_STARTS = "Rows start at x.offsets()[:-1]."


def form_of(tensor: Any) -> Form:
    shape = torch_private.plain_size(tensor)
    if isinstance(tensor, JaggedTensor):
        layout = tensor._layout
        dim = layout.axes[0]
        axes = (
            {dim: batch_label(shape[dim], layout.rows, layout.ragged[0].offsets)} if has_rows_in_order(layout) else {}
        )
        return Form(tensor, shape, axes, layout.ragged_dims)
    return Form(tensor, shape, tensor._axes if type(tensor) is Table else origin_of(tensor) or {})


def batch_of(tensor: Any) -> tuple[int, Batch] | None:
    """The batch axis of a JaggedTensor, or of a dense tensor that is known to have one in memory."""
    axes = None if isinstance(tensor, (Table, PerRow)) else form_of(tensor).axes
    return next(iter(axes.items())) if axes else None


def marked_shape(x: Any) -> list[Any]:
    """The shape that a user's code would read."""
    x._mark(shape := [*x.shape], None)
    return shape


def as_number(item: Any) -> Any:
    """A size that is the same number to torch as to Python."""
    return int(item) if type(item) is BatchSize or type(item) is ValueCount else item


def call_again(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As a user would, once the sizes are resolved."""
    with torch_private.torch_function_on():
        return rule_table.stand_in(rule_table.WATCHED)(func, (), args, kwargs)


def _has_other_lengths(offsets: torch.Tensor) -> bool:
    """Than 1, at which the inner rows are the rows."""
    return bool((offsets_cache.host_copy(offsets).diff() != 1).any())


class Use:
    tensors: list[Any]
    numbers: list[Any]
    jagged: list[JaggedTensor]
    tables: list[Any]
    per_row: list[Any]
    _step: Step | None = None

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.name, self.args, self.kwargs = func, rule_table.name_of(func), args, kwargs
        self.is_edit, self.leaves = is_edit(self.name, kwargs), leaves_of((*args, *kwargs.values()) if kwargs else args)
        self.tensors, self.numbers, self.jagged, self.tables, self.per_row = [], [], [], [], []
        self.has_batch = False
        for leaf in self.leaves:
            if (kind := type(leaf)) is RaggedSize or kind is RaggedFloat:
                self.numbers.append(leaf)
            elif isinstance(leaf, torch.Tensor):
                self.tensors.append(leaf)
                if kind is Table or kind is PerRow:
                    (self.tables if kind is Table else self.per_row).append(leaf)
                elif isinstance(leaf, JaggedTensor):
                    self.jagged.append(leaf)
                    self.has_batch = True
                elif origin_of(leaf):
                    self.has_batch = True

    @property
    def step(self) -> Step:
        if self._step is None:
            self._step = Step(self.func, self.name, self.args, self.kwargs, form_of)
        return self._step

    @property
    def has_sizes(self) -> bool:
        return bool(self.numbers or self.tables or self.per_row)

    @property
    def own_sizes(self) -> list[Any]:
        """Its numbers, and the sizes of its tables."""
        return [*self.numbers, *(table._axes[dim] for table in self.tables for dim in table._ragged_dims)]

    @property
    def sizes(self) -> list[Any]:
        """All that its result may depend on: also those that a `PerRow` came from."""
        return [*self.own_sizes, *(size for x in self.per_row for size in x._sources)]

    def arguments(self, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {key: replaced(item, change) for key, item in self.kwargs.items()}
        return [replaced(item, change) for item in self.args], kwargs

    def run(self, change: Callable[[Any], Any]) -> Any:
        """With each leaf changed, and `__torch_function__` off."""
        args, kwargs = self.arguments(change)
        return self.func(*args, **kwargs)

    def again(self, change: Callable[[Any], Any]) -> Any:
        args, kwargs = self.arguments(change)
        return call_again(self.func, *args, **kwargs)

    def rows(self) -> int:
        """How many its sizes describe. Ask before giving each row its own, which a size of another batch must not."""
        counts = {size.formula.rows for size in self.sizes}
        for size in self.sizes:
            if (running := watch.later_pass(size.made_in)) is not None:
                seen = running.offsets | {id(axis.offsets) for x in self.jagged for axis in x._layout.ragged}
                if any(id(length.axis.offsets) not in seen for length in size.formula.lengths()):
                    raise ValueError(
                        f"{self.name}: a ragged size, or a tensor made from one, was kept from an earlier call of the "
                        "model and has the lengths of that call's batch; compute it afresh in each call. If it is in a "
                        f"recurrent state, make both calls inside one jagged.map_rows(fn, x). {PLAIN_BOUND}"
                    )
        labels = [batch[1] for batch in map(batch_of, self.tensors) if batch is not None]
        counts |= {label.rows for label in labels}
        if self.mixes_levels(len(counts) > 1):
            raise self.refusal(
                "beside another level of rows of rows",
                "Use the inner size on x.flatten(0, 1) and the outer one on x, or compute with x.lengths(2).",
            )
        if len(counts) > 1:
            raise ValueError(
                f"{self.name}: its sizes and operands belong to batches of {' and '.join(map(str, sorted(counts)))} "
                f"rows, so it has no result for each row. {PLAIN_BOUND}"
            )
        if self.jagged or self.name not in EXPANSIONS:  # which only repeat a vector along the rows, whose ever it is
            self._require_rows_in_place(labels)
        return counts.pop()  # type: ignore[no-any-return]

    def _require_rows_in_place(self, labels: Sequence[Batch]) -> None:
        orders = [label.orders for label in labels]
        orders += [offsets_cache.orders_of(axis.offsets) for x in self.jagged for axis in x._layout.ragged]
        if not any(order.sources for each in orders for order in each):
            return
        for length in {length for size in self.sizes for length in size.formula.lengths()}:
            own = offsets_cache.orders_of(length.offsets)
            places = row_order.places(orders, own, length.rows) if all(map(own.isdisjoint, orders)) else []
            if places := [each for each in places if len(each) == length.rows]:
                lengths = offsets_cache.host_copy(length.offsets).diff()
                if not any(torch.equal(lengths[each], lengths) for each in places):
                    raise ValueError(
                        f"{self.name}: the rows were put in another order, but this ragged size is that of the batch "
                        f"before, and would give them each other's lengths; read it from the new batch. {PLAIN_BOUND}"
                    )

    def mixes_levels(self, counts_differ: bool) -> bool:
        """Whether K of rows of rows meets whole rows, or J inner ones. The counts may agree by chance."""
        lengths = [length for size in self.sizes for length in size.formula.lengths()]
        outer = {id(x._layout.outer.offsets) for x in self.jagged if x._layout.outer is not None}
        if own := next((length for length in lengths if id(length.axis.offsets) in outer), None):
            return counts_differ or _has_other_lengths(own.offsets)
        inner = next((length for length in lengths if length.axis.parent is not None), None)
        if inner is None or inner.above is None or outer:
            return False
        if counts_differ or len(inner.above) - 1 != inner.rows:
            return counts_differ
        meets_rows = self.has_batch or BatchSize in map(type, self.leaves)
        meets_rows = meets_rows or any(length.above is None for length in lengths)
        return meets_rows and _has_other_lengths(inner.above)

    def refusal(self, case: str, way_out: str = "") -> NotImplementedError:
        return NotImplementedError(
            f"{self.name} cannot use the size of a ragged axis, or a tensor made from it, {case}. "
            f"{way_out or 'Call this code in jagged.map_rows(fn, x).'} {PLAIN_BOUND}"
        )
