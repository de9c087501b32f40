"""What a JaggedTensor stands for: a list of dense rows, each a batch of one, on which torch does all the work.

A dense tensor's model is a dense tensor.
"""

import dataclasses
import itertools

import torch

from jagged import JaggedTensor

ALL = slice(None)
TOLERANCE = 1e-9  # of the largest value, since terms cancel along a chain of steps


@dataclasses.dataclass
class Rows:
    """The rows are views of one block, so that they share a history and a version as a dense batch's do."""

    parts: list  # the rows, then a spare empty one, which keeps the features and the history when there are no others
    axes: tuple  # the batch axis, then the ragged ones
    block: torch.Tensor | None = None  # None in a view
    is_flat: bool = False  # stands for `[total, *F]`

    @classmethod
    def of(cls, values, lengths):
        """A copy of `values [total, *F]` with no history."""
        return cls([row[None] for row in values.detach().split([*lengths, 0])], (0, 1)).copy()

    @property
    def rows(self):
        return self.parts[:-1]

    @property
    def requires_grad(self):
        return self.parts[-1].requires_grad

    def lengths(self, which=1):
        return [row.size(self.axes[which]) for row in self.rows]

    def with_parts(self, parts, axes=None):
        return Rows(list(parts), self.axes if axes is None else tuple(axes), None, self.is_flat)

    def copy(self):
        """The same rows in a block of their own. With no ragged axis left they are a dense tensor."""
        if len(self.axes) == 1:
            return torch.cat([*self.rows, self.parts[-1].narrow(self.axes[0], 0, 0)], self.axes[0])
        block = torch.cat([part.flatten() for part in self.parts])
        stops = itertools.accumulate(part.numel() for part in self.parts)
        with torch.enable_grad():
            parts = [block[stop - p.numel() : stop].view(p.shape) for p, stop in zip(self.parts, stops, strict=True)]
        return Rows(parts, self.axes, block, self.is_flat)

    def within(self, block):
        """The rows that lie in `block` as these do in theirs."""
        with torch.enable_grad():
            start = block.storage_offset()
            parts = [block.as_strided(p.shape, p.stride(), start + p.storage_offset()) for p in self.parts]
        return Rows(parts, self.axes, block, self.is_flat)

    def detach(self):
        return self.within(self.parts[-1]._base.detach())

    def requires_grad_(self):
        return self.within(self.block.requires_grad_())

    def map(self, function, *operands, axes=None, cut=True):
        """`function` of each row and of what it meets in the operands. Without `cut`, that is a whole dense row."""
        met = [other.parts if isinstance(other, Rows) else self._meet(other, cut) for other in operands]
        return self.with_parts(map(function, map(_with_current_history, self.parts), *met), axes)

    def _meet(self, dense, cut):
        batch, *ragged = self.axes
        dense = dense[(None,) * (self.parts[-1].dim() - dense.dim())]
        for place, row in enumerate(self.parts):
            if place == len(self.rows):
                part = dense.sum(batch, keepdim=True)
            else:
                part = dense.narrow(batch, place if dense.size(batch) > 1 else 0, 1)
            for axis in ragged:
                if (cut and dense.size(axis) > 1) or place == len(self.rows):
                    part = part.narrow(axis, 0, row.size(axis))
            yield part

    def index(self, entries):
        """A view, with an entry for each axis. A list of rows may repeat one."""
        batch, choice = self.axes[0], entries[self.axes[0]]
        if isinstance(choice, int):
            return self.rows[choice][(*entries[:batch], 0, *entries[batch + 1 :])]
        rows = self.rows[choice] if isinstance(choice, slice) else [self.rows[row] for row in choice]
        within = (*entries[:batch], ALL, *entries[batch + 1 :])
        dropped = [axis for axis, entry in enumerate(entries) if isinstance(entry, int)]
        spare = self.parts[-1]
        for axis in set(dropped) & set(self.axes):
            spare = spare.sum(axis, keepdim=True).repeat_interleave(abs(entries[axis]) + 1, axis)
        return self.with_parts([row[within] for row in (*rows, spare)], without(self.axes, dropped))

    def flat(self):
        """A view that stands for `values()`."""
        return Rows([part.movedim(self.axes, (0, 1)) for part in self.parts], (0, 1), is_flat=True)

    def unflat(self, axes):
        return Rows([part.movedim((0, 1), axes) for part in self.parts], axes)

    def carriers(self):
        """The tensors that autograd would take for this one."""
        return self.parts if self.block is None else [self.block]

    def from_carriers(self, tensors):
        return self.with_parts(tensors) if self.block is None else self.within(tensors[0].contiguous())


def _with_current_history(view):
    """Until it is asked for its node, torch takes a view for a leaf after an edit gives its base a first history."""
    if torch.is_grad_enabled():
        _ = view.grad_fn
    return view


def without(axes, dropped):
    """Where `axes` stand once those in `dropped` have gone."""
    return tuple(axis - sum(other < axis for other in dropped) for axis in axes if axis not in dropped)


def owning(model):
    """A model with memory that no other has."""
    if not isinstance(model, Rows):
        return model.clone() if model._is_view() or not model.is_leaf else model
    return model.copy() if model.block is None else model


def carriers(model):
    return model.carriers() if isinstance(model, Rows) else [model]


def gradient(model, found):
    """The model of a gradient, from one tensor or None for each carrier."""
    pairs = zip(carriers(model), found, strict=True)
    found = [torch.zeros_like(carrier) if grad is None else grad for carrier, grad in pairs]
    return model.from_carriers(found).copy() if isinstance(model, Rows) else found[0].clone()


def plain(model):
    """A model in the form that `jagged.testing.assert_close` takes: a list of rows, or a dense tensor."""
    if not isinstance(model, Rows):
        return model
    if model.is_flat:
        return torch.cat(model.parts, 1)[0]
    return [row.select(model.axes[0], 0) for row in model.rows]


def agrees(real, model):
    """Whether a tensor has its model's axes, lengths and values."""
    expected = plain(model)
    if isinstance(real, JaggedTensor) != isinstance(expected, list):
        return False
    if not isinstance(real, JaggedTensor):
        return _are_near([JaggedTensor._plain(real)], [expected])
    spare = model.parts[-1]
    features = [[size for axis, size in enumerate(t.shape) if axis not in model.axes] for t in (real, spare)]
    (batch, *ragged), bounds = real._layout.axes, [(real.size(axis), axis) for axis in model.axes[1:]]
    return (
        (batch, sorted(ragged), features[0]) == (model.axes[0], sorted(model.axes[1:]), features[1])
        and all(row.size(axis) <= bound for row in model.rows for bound, axis in bounds)
        and _are_near(real.unbind(batch), expected)
    )


def _are_near(found, expected):
    if [part.shape for part in found] != [part.shape for part in expected]:
        return False
    if not any(part.numel() for part in found):
        return True
    found, expected = (torch.cat([part.flatten() for part in side]) for side in (found, expected))
    return bool((found - expected).abs().max() <= TOLERANCE * (1 + expected.abs().max()))
