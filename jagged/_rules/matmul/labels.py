"""Operands whose axes have labels, one character each, taken apart into plain values and put together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import advice
from jagged._ops import levels as level_ops
from jagged._ops import padding
from jagged._ops.library import ragged
from jagged._ops.reduce import reduce
from jagged._ops.segmented import Rows
from jagged._structure import levels
from jagged._structure.layout import Layout
from jagged._structure.size import larger
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged._tensor.wrapper import Wrapper
from jagged_kernels.common.operands import Ragged

_UNNAMED = "".join(map(chr, range(0x100, 0x200)))


def unnamed(count: int) -> str:
    """Labels that no einsum equation can hold."""
    return _UNNAMED[: max(count, 0)]


def among(labels: str, others: str) -> str:
    return "".join([label for label in labels if label in others])


def without(labels: str, others: str) -> str:
    return "".join([label for label in labels if label not in others])


class Term(NamedTuple):
    """Axis 0 of `values` stands for all of `structure`: the batch label, then any ragged ones as they are stored.

    A term that all rows share has no structure, and no axis for it.
    """

    values: torch.Tensor
    structure: str
    features: str

    @property
    def labels(self) -> str:
        return self.structure + self.features

    @property
    def ragged(self) -> str:
        return self.structure[1:]

    def arranged(self, features: str) -> torch.Tensor:
        """The values with these feature axes, which include their own; the others have size 1."""
        if features == self.features:
            return self.values
        lead, own = len(self.structure[:1]), among(features, self.features)
        values = self.values
        if own != self.features:
            values = values.permute(*range(lead), *(lead + self.features.index(label) for label in own))
        for place, label in enumerate(features):
            if label not in own:
                values = values.unsqueeze(lead + place)
        return values


class Axes:
    """What the labels of one call stand for. Checks that the operands agree on it.

    An axis of size 1 broadcasts unless its label is `exact`. The batch axis and a ragged axis never do.
    """

    def __init__(self, func: Any, operands: Sequence[torch.Tensor], labels: Sequence[str], exact: str) -> None:
        self.func, self.name, self.operands = func, name_of(func), operands
        self.batch = ""
        self.layouts: dict[str, Layout] = {}  # of the ragged labels
        self.totals: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        self._pairs: dict[str, Layout] = {}
        for operand, own in zip(operands, labels, strict=True):
            if not isinstance(operand, JaggedTensor):
                continue
            layout = operand._layout
            if layout.groups or layout.merged or layout.is_nested or len(layout.ragged) > 2:
                raise layout.refusal(self.name)
            layout.require_current(operand._values)
            if layout.is_sequences:
                self._note_rows(own[layout.axes[0]], own[layout.axes[1]], layout, operand._values.size(0))
                continue
            for dim, axis in zip(layout.ragged_dims, layout.ragged, strict=True):
                self._note_rows(own[layout.axes[0]], own[dim], levels.only(layout, dim), axis.total)  # type: ignore[arg-type]
            self._pairs["".join(own[dim] for dim in layout.ragged_dims)] = layout
        for operand, own in zip(operands, labels, strict=True):
            structural = operand._layout.axes if isinstance(operand, Wrapper) else ()
            for dim, (label, size) in enumerate(zip(own, operand.shape, strict=True)):
                if dim not in structural:
                    self._note_size(operand, dim, label, size, label in exact)
        for own, pairs in self._pairs.items():  # another operand may have raised a bound
            for which, label in enumerate(own):
                if pairs.ragged[which].bound is not self.sizes[label]:
                    self._pairs[own] = pairs = pairs.with_bound(self.sizes[label], which)

    def shapes(self) -> str:
        return " and ".join(str(list(operand.shape)) for operand in self.operands)

    def _note_rows(self, batch: str, label: str, layout: Layout, total: int) -> None:
        if self.batch not in ("", batch):
            raise unsupported(
                self.func, f"when the operands' batch axes do not line up, as in {self.shapes()}", advice.PADDED
            )
        self.batch = batch
        if (rows := self.sizes.setdefault(batch, layout.rows)) != layout.rows:
            raise ValueError(f"{self.name}: the left has {rows} rows and the right {layout.rows}; both need the same")
        known = self.layouts.setdefault(label, layout)
        if known is not layout:
            known.require_same_rows(layout, self.name)
            if known.max_len is not layout.max_len:
                self.layouts[label] = known.with_bound(larger(known.max_len, layout.max_len))
        self.totals.setdefault(label, total)
        self.sizes[label] = self.layouts[label].max_len

    def _note_size(self, operand: torch.Tensor, dim: int, label: str, size: int, is_exact: bool) -> None:
        known = self.sizes.setdefault(label, size)
        is_ragged = label in self.layouts
        if size == 1 and not is_exact:
            return
        if (is_ragged or label == self.batch) and isinstance(operand, Wrapper):
            raise unsupported(
                self.func,
                f"when a feature axis of one operand meets the {'ragged' if is_ragged else 'batch'} axis of another, "
                f"as in {self.shapes()}",
                advice.EACH_ROW if is_ragged else advice.PADDED,
            )
        if known == 1 and not (is_exact or is_ragged or label == self.batch):
            self.sizes[label] = size
        elif size < known if is_ragged else size != known:
            need = (
                f"a ragged axis, and needs at least max_len, {known}; pad it, or shorten the rows"
                if is_ragged
                else f"the batch axis, which has {known} rows"
                if label == self.batch
                else f"an axis of size {known}"
            )
            raise ValueError(
                f"{self.name}: the shapes {self.shapes()} do not fit: axis {dim} of {list(operand.shape)} has size "
                f"{size}, but meets {need}"
            )

    def pairs(self, labels: str) -> Layout:
        """For two ragged labels, of which the second varies fastest."""
        if labels not in self._pairs:
            other = self._pairs.get(labels[::-1])
            if other is None:
                self._pairs[labels] = levels.crossing(self.name, [self.layouts[label] for label in labels])
            else:
                self._pairs[labels] = levels.in_order(other, other.ragged_dims[::-1])
        return self._pairs[labels]

    def axis(self, labels: str) -> Ragged:
        """One ragged label; or two, taken for one long axis."""
        if len(labels) == 2:
            pairs = self.pairs(labels)
            return ragged(pairs.starts, pairs.count, pairs.bounds[0] * pairs.bounds[1])
        layout = self.layouts[labels]
        return ragged(layout.offsets, self.totals[labels], layout.max_len)

    def term(self, operand: torch.Tensor, labels: str) -> Term:
        """A dense operand that has ragged labels gives its entry for each value."""
        if isinstance(operand, JaggedTensor):
            layout = operand._layout
            structure = "".join([labels[dim] for dim in layout.axes])
            return self._squeezed(Term(unwrap(operand), structure, "".join(layout.features(labels))))
        dense = self._squeezed(Term(operand, "", labels))
        along, has_rows = among(dense.features, "".join(self.layouts)), self.batch in dense.features
        if not (along or has_rows):
            return dense
        if len(along) > 2:
            raise self.too_ragged()
        structure, features = self.batch + along, without(dense.features, self.batch + along)
        values = dense.arranged(structure + features)
        if len(along) == 2:
            pairs = self.pairs(along)
            values = level_ops.from_dense(values, pairs).expand(pairs.count, *values.shape[3:])
        elif along:
            offsets, total, max_len, _ = self.axis(along)
            values = padding.from_dense(values, offsets, total, "right" if has_rows else "column", max_len)
        return Term(values, structure, features)

    def _squeezed(self, term: Term) -> Term:
        """Without the axes that broadcast."""
        values, structure, features = term
        for place in reversed(range(len(features))):
            label, dim = features[place], place + len(structure[:1])
            if values.size(dim) != 1:
                continue
            if label in self.layouts:  # at a bound of 1 a dense operand keeps its axis: an empty row meets none of it
                broadcasts = bool(structure) or self.sizes[label] > 1
            else:
                broadcasts = label == self.batch or self.sizes[label] != 1
            if broadcasts:
                values, features = values.squeeze(dim), features[:place] + features[place + 1 :]
        return Term(values, structure, features)

    def too_ragged(self) -> NotImplementedError:
        return unsupported(
            self.func,
            f"when a product needs three ragged axes, as that of {self.shapes()} does",
            "Zeros add nothing to a product, so pass x.to_dense(); or multiply each row of x.unbind().",
        )

    def spread(self, term: Term, structure: str) -> Term:
        """`term` with an entry for each value of `structure`, which includes its own labels."""
        if term.structure in ("", structure):
            return term
        if not term.ragged:
            offsets, total, max_len, _ = self.axis(structure[1:])
            values = Rows(offsets, max_len).repeat(term.values, total)
        elif len(term.ragged) == 2:
            pairs = self.pairs(term.ragged)
            values = level_ops.spread(term.values, pairs, levels.in_order(pairs, pairs.ragged_dims[::-1]))
        else:
            pairs = self.pairs(structure[1:])
            values = level_ops.spread_dense_axis(
                term.values.unsqueeze(1), pairs.axes[structure.index(term.ragged)], pairs
            )
        return Term(values, structure, term.features)

    def summed(self, term: Term, kept: str) -> Term:
        """The sum over the labels that are not `kept`, apart from the batch."""
        if gone := without(term.features, kept):
            dims = [len(term.structure[:1]) + term.features.index(label) for label in gone]
            term = Term(term.values.sum(dims, dtype=term.values.dtype), term.structure, among(term.features, kept))
        if not (gone := without(term.ragged, kept)):
            return term
        if left := without(term.ragged, gone):
            term = self.spread(term, self.batch + left + gone)
            rows = Rows(levels.offsets_of(self.pairs(left + gone), 1), self.sizes[gone])
        else:
            axis = self.axis(gone)
            rows = Rows(axis.offsets, axis.max_len)
        return Term(reduce(term.values, rows, "sum", term.values.dtype), self.batch + left, term.features)

    def tensor(self, term: Term, labels: str, contiguous: bool) -> torch.Tensor:
        """The tensor whose axes are `labels`, which are the term's in some order."""
        if not term.ragged:
            values = Term(term.values, "", term.labels).arranged(labels)
            return values.contiguous() if contiguous else values
        values, places = term.arranged(without(labels, term.structure)), map(labels.index, term.structure)
        wrapped = wrap_result if len(self.operands) > 1 else wrap  # one operand may give a view of itself
        if len(term.ragged) == 2:
            return wrapped(values, self.pairs(term.ragged).moved(*places))
        return wrapped(values.contiguous() if contiguous else values, self.layouts[term.ragged].moved(*places))
