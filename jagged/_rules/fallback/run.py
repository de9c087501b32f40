"""Run a declared operator: on the values in one call if it acts on features alone, and else on each group of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._rules.fallback.row_groups import RowGroups
from jagged._rules.fallback.signature import Labels, is_loop, parse
from jagged._rules.lowering import batch
from jagged._rules.lowering.broadcasting import for_each_value
from jagged._structure.ambiguity import require_table
from jagged._structure.layout import require_same_lengths
from jagged._tensor import rule_table
from jagged._tensor.autograd import unwrap
from jagged._tensor.dispatch import tensors_in
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap

# A signature, or what finds it for a call. None says that this call does not treat batch entries independently.
Declared = str | Callable[[Call], str | None]

_LONG = 1024  # a length that any window fits, for a batch that has no row to take one from


def declare(names: str, signature: Declared) -> None:
    """Let these operators fall back. They must not edit an operand, or return a view of one."""
    for name in names.split():
        if name in rule_table.fallbacks:
            raise RuntimeError(f"{name} is already declared")
        rule_table.fallbacks[name] = functools.partial(_fall_back, signature)


def _fall_back(declared: Declared, refusal: Exception | None, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """If the call does not qualify, a rule's `refusal` stands, since that knows the better way out."""
    try:
        call = _LabelledCall(declared, func, args, kwargs)
    except NotImplementedError as own:
        raise refusal or own from None
    return call.on_values() if call.acts_on_features() else call.on_groups()


class _LabelledCall:
    def __init__(self, declared: Declared, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.call = func, Call(func, args, kwargs)
        if (text := declared if isinstance(declared, str) else declared(self.call)) is None:
            raise rule_table.unsupported(func, "with these arguments")
        self.labels, self.results = parse(self.call, text)
        given = {name: self.call[name] for name in self.labels}
        self.operands: dict[str, Any] = {name: self._at_full_rank(name, x) for name, x in given.items()}
        self.jagged = {name: x for name, x in self.operands.items() if isinstance(x, JaggedTensor)}
        if len(self.jagged) != sum(isinstance(x, JaggedTensor) for x in tensors_in((*args, *kwargs.values()))):
            raise rule_table.unsupported(func, "as an operand that all rows share")

        self.layout = next(iter(self.jagged.values()))._layout
        self.batch, *others = {self.labels[name][x._layout.axes[0]] for name, x in self.jagged.items()}
        if others or not is_loop(self.batch):
            raise rule_table.unsupported(func, "when it acts along the batch axis", advice.KEEP_BATCH_APART)
        # Where each ragged label is first found: the operand, and its axis.
        self.ragged: dict[str, tuple[str, int]] = {}
        for name, x in self.jagged.items():
            for dim in x._layout.ragged_dims:
                self.ragged.setdefault(self.labels[name][dim], (name, dim))
        if self.layout.is_nested and not self.acts_on_features():
            raise self.layout.refusal(self.call.name)
        for name in given.keys() - self.jagged.keys():
            self._check_dense(name, given[name])

    def _at_full_rank(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if batch.is_split(x):
            x = batch.with_one_batch_axis(self.func, x)  # type: ignore[arg-type]
        rank = len(self.labels[name])
        return batch.with_rank(x, rank) if isinstance(x, JaggedTensor) else x[(None,) * (rank - x.dim())]

    def _bound(self, label: str) -> int:
        name, dim = self.ragged[label]
        return self.jagged[name].size(dim)

    def _check_dense(self, name: str, dense: torch.Tensor) -> None:
        labels, rows = self.labels[name], self.layout.rows
        if self.batch in labels and (size := self.operands[name].size(labels.index(self.batch))) not in (1, rows):
            raise ValueError(
                f"{self.call.name}: {name} {list(dense.shape)} has size {size} along the batch axis, but the "
                f"JaggedTensor has {rows} rows; it needs that size or 1"
            )
        for label, size in zip(labels, self.operands[name].shape, strict=True):
            if label in self.ragged and size < self._bound(label) and not (size == 1 and is_loop(label)):
                raise ValueError(
                    f"{self.call.name}: {name} {list(dense.shape)} is too short: it has size {size} where it meets a "
                    f"ragged axis, and needs at least its bound, {self._bound(label)}"
                )
        if 0 < dense.dim() < len(labels) and is_loop(first := labels[-dense.dim()]) and first in self.ragged:
            require_table(self.call.name, dense, dense.size(0), rows, self._bound(first))

    def acts_on_features(self) -> bool:
        dims = sorted(self.layout.axes)
        is_alike = all(sorted(x._layout.axes) == dims for x in self.jagged.values())
        return is_alike and all(map(is_loop, self.ragged))

    def on_values(self) -> Any:
        """Each value is an entry of the batch, with size 1 along the ragged axes."""
        (name, first), *others = self.jagged.items()
        layout, total, operands = self.layout, first._values.size(0), {}
        structural = [self.labels[name][dim] for dim in layout.axes]
        for _, x in others:
            for dim in layout.ragged_dims:
                require_same_lengths(self.call.name, layout.axis_at(dim), x._layout.axis_at(dim))
        for name, x in self.operands.items():
            if self.batch in self.labels[name]:
                values = for_each_value(self.func, x, layout, total, x.dim())
                spread = values[(slice(None), *[None] * len(layout.ragged))]
                operands[name] = spread.movedim(tuple(range(len(layout.axes))), layout.axes)

        def raised(labels: Labels, parts: Sequence[torch.Tensor]) -> torch.Tensor:
            own = layout.moved(*map(labels.index, structural))
            values = parts[0].movedim(own.axes, tuple(range(len(own.axes))))
            return wrap(values.flatten(0, len(own.ragged)), own)

        try:
            result = self.call.run(**operands)
        except torch.linalg.LinAlgError:  # it counts the values; on groups the error names the row
            if layout.is_nested:
                raise
            return self.on_groups()
        return self._joined([result], raised)

    def on_groups(self) -> Any:
        groups = RowGroups(self.call.name, list(self.jagged.values()))

        def joined(labels: Labels, parts: Sequence[torch.Tensor]) -> torch.Tensor:
            dims = [dim for dim, label in enumerate(labels) if not self.ragged.keys().isdisjoint(label.split("|"))]
            return groups.join(parts, labels.index(self.batch), dims)

        if not groups.rows:
            return self._joined([self._without_rows()], joined)
        columns = {name: self._split(groups, name) for name in self.operands}
        results = []
        for group, count in enumerate(groups.counts):
            operands = self._fitted({name: parts[group] for name, parts in columns.items()}, count)
            try:
                results.append(self.call.run(**operands))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, IndexError):
                self._name_the_row(operands, groups.rows_of(group))
                raise
        return self._joined(results, joined)

    def _split(self, groups: RowGroups, name: str) -> Sequence[torch.Tensor]:
        x, labels = self.operands[name], self.labels[name]
        if name in self.jagged:
            return groups.split(x)
        if self.batch in labels and x.size(dim := labels.index(self.batch)) != 1:
            return groups.split(x, dim)
        return [x] * len(groups.counts)

    def _fitted(self, operands: dict[str, torch.Tensor], count: int) -> dict[str, torch.Tensor]:
        """As everywhere, a row of length L meets the first L entries of a dense axis."""
        lengths = {label: operands[name].size(dim) for label, (name, dim) in self.ragged.items()}
        for name in operands.keys() - self.jagged.keys():
            x = operands[name]
            for dim, label in enumerate(self.labels[name]):
                if label == self.batch:
                    x = x.expand([count if axis == dim else -1 for axis in range(x.dim())])
                elif label in lengths:
                    x = x[(*[slice(None)] * dim, slice(lengths[label]))]
            operands[name] = x
        return operands

    def _name_the_row(self, operands: dict[str, torch.Tensor], rows: Sequence[int]) -> None:
        """The error of a group may be due to one row's values, as with a singular matrix, so try each alone."""
        for place, row in enumerate(rows):
            alone = {
                name: x.narrow(self.labels[name].index(self.batch), place, 1) if self.batch in self.labels[name] else x
                for name, x in operands.items()
            }
            try:
                self.call.run(**alone)
            except (RuntimeError, ValueError, IndexError) as error:
                shapes = " and ".join(str(list(alone[name].shape)) for name in self.jagged)
                raise type(error)(f"{self.call.name} failed on row {row}, which alone is {shapes}: {error}") from None

    def _without_rows(self) -> Any:
        def run(size: Callable[[int], int]) -> Any:
            operands = dict(self.operands)
            for name, x in self.jagged.items():
                shape = [size(own) if dim in x._layout.ragged_dims else own for dim, own in enumerate(x.shape)]
                operands[name] = unwrap(x).reshape(shape)
            return self.call.run(**self._fitted(operands, 0))

        try:
            return run(lambda bound: bound)
        except (RuntimeError, ValueError, IndexError):
            return run(lambda _: _LONG)

    def _joined(self, results: Sequence[Any], join: Callable[[Labels, Sequence[torch.Tensor]], torch.Tensor]) -> Any:
        """One result from those of several calls."""
        leaves, structures = zip(*map(torch_private.tree_flatten, results), strict=True)
        joined = []
        for place, parts in enumerate(zip(*leaves, strict=True)):
            labels = self.results[place if len(self.results) > 1 else 0]
            # linalg gives a tensor of shape [0] for a result that was not asked for.
            absent = [part.shape == (0,) and bool(self.layout.rows or len(labels) != 1) for part in parts]
            if any(absent) != all(absent):
                raise ValueError(
                    f"{self.call.name}: only some rows have a result {place}; take the others in jagged.map_rows(fn, x)"
                )
            joined.append(parts[0] if absent[0] else join(labels, parts))
        return torch_private.tree_unflatten(joined, structures[0])
