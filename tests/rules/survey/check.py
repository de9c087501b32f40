"""Read a sample as a batch, and compare the library's results with torch's."""

import itertools
import random
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import jagged
from jagged import JaggedTensor
from jagged._rules.fallback import run
from tests.rules.cases._check import as_real
from tests.rules.survey.samples import drawing_samples

ERRORS = (RuntimeError, ValueError, IndexError)  # NotImplementedError is one
_MOST_ENTRIES = 20_000  # a few samples are huge, to reach other kernels of torch's
# Where the dense result is no guide. Other tests cover these.
_WHOLE_ROWS_ONLY = {
    "nn.functional.one_hot": "without num_classes, the greatest class of all rows gives their number",
    "lu_unpack": "torch writes past a matrix that is too small for the pivots",
}
_NOT_ALONG_ROWS = dict.fromkeys(["unique", "unique_consecutive"], "each row has its own, where torch compares columns")


class Form(NamedTuple):
    """One way to read a sample as a batch."""

    lead: int  # which of the tensors these axes are those of
    batch: int
    ragged: tuple[int, ...]
    is_stacked: bool  # the batch axis is new
    with_others: bool  # other operands whose sizes fit have rows too


def forms_of(sample):
    tensors = [leaf for leaf in tree_leaves((sample.args, sample.kwargs)) if torch.is_tensor(leaf)]
    if any(tensor.layout is not torch.strided or tensor.numel() > _MOST_ENTRIES for tensor in tensors):
        return
    for lead, tensor in enumerate(tensors[: 2 if all(map(torch.numel, tensors)) and not sample.is_unchecked else 1]):
        rank = tensor.dim()
        ways = [(0, (dim,), False) for dim in reversed(range(1, rank))]
        ways += [(0, (rank - 2, rank - 1), False), (1, (0,), False)] if rank > 2 else []
        ways += [(0, (rank,), True)] if rank else []
        ways += [(0, (1,), True), (0, (1, 2), True)] if rank == 2 else []
        choices = [False] if lead else [True] if sample.is_unchecked or len(tensors) == 1 else [True, False]
        for (batch, ragged, is_stacked), with_others in itertools.product(ways, choices):
            # Torch broadcasts and squeezes any axis of size 1, which a batch or ragged axis has only by chance.
            if all(tensor.size(dim - is_stacked) != 1 for dim in (ragged if is_stacked else (batch, *ragged))):
                yield Form(lead, batch, ragged, is_stacked, with_others)


def _another(x, sample):
    """A second entry for a batch. It differs from the first, or a call that mixes them could pass for independent."""
    x = x if sample.is_unchecked else x.flip(list(range(x.dim())))
    return x * 0.75 if x.is_floating_point() else x


class Batch:
    """A sample in one form."""

    def __init__(self, sample, form):
        self.sample, self.form = sample, form
        self.leaves, self.structure = tree_flatten((sample.args, sample.kwargs))
        tensors = {place: leaf for place, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)}
        self.inputs = [*(leaf for leaf in tensors.values() if leaf.requires_grad), *sample.parameters]
        first = list(tensors)[form.lead]
        places = [place for place, x in tensors.items() if 0 < x.dim() <= tensors[first].dim()]
        if form.is_stacked:
            tensors = {place: torch.stack([x, _another(x, sample)]) for place, x in tensors.items()}
        lead = tensors[first]
        self.rows, self.sizes = lead.size(form.batch), [lead.size(dim) for dim in form.ragged]
        self.batched = {
            place: tensors[place]
            for place in (places if form.with_others else [first])
            if tensors[place].shape[form.batch : form.batch + 1] == (self.rows,)
        }
        self.jagged = [
            place
            for place, x in self.batched.items()
            if x.dim() == lead.dim() and [x.size(dim) for dim in form.ragged] == self.sizes
        ]
        self.has_dense_operands = len(self.jagged) < len(tensors)

    def call(self, operands):
        leaves = [operands.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        args, kwargs = tree_unflatten([x.clone() if torch.is_tensor(x) else x for x in leaves], self.structure)
        return tree_leaves(self.sample.function(*args, **kwargs))

    def row(self, row, lengths):
        operands = {place: x.narrow(self.form.batch, row, 1) for place, x in self.batched.items()}
        for place, (dim, length) in itertools.product(self.jagged, zip(self.form.ragged, lengths, strict=True)):
            operands[place] = operands[place].narrow(dim, 0, length)
        return operands

    def as_jagged(self, lengths):
        axes = (self.form.batch, *self.form.ragged)
        front, operands = tuple(range(len(axes))), dict(self.batched)
        rows = [self.row(*item) for item in enumerate(lengths)]
        model, *other = (jagged.from_lengths(torch.zeros(sum(own)), own) for own in zip(*lengths, strict=True))
        model = model[:, :, None] + other[0][:, None] if other else model
        for place in self.jagged:
            values = torch.cat([row[place].movedim(axes, front).flatten(0, front[-1]) for row in rows])
            operands[place] = model.with_values(values).movedim(front, axes)
        return operands

    def dense(self, operands):
        """None if torch refuses."""
        try:
            return self.call(operands)
        except Exception:
            return None

    def batch_dims(self, whole):
        """The batch axis of each result, or None unless the call treats the rows independently."""
        alone = [self.dense(self.row(row, self.sizes)) for row in range(self.rows)]
        if self.rows < 2 or not all(x.numel() for x in self.batched.values()):
            return None
        if any(each is None or len(each) != len(whole) for each in alone):
            return None
        dims = []
        for result, *parts in zip(whole, *alone, strict=True):
            if not torch.is_tensor(result) or any(part.dim() != result.dim() for part in parts):
                return None
            found = [dim for dim in range(result.dim()) if (result.size(dim), parts[0].size(dim)) == (self.rows, 1)]
            if len(found) != 1 or not _agree(list(result.split(1, found[0])), parts, self.sample.is_random):
                return None
            dims += found
        return dims

    def cut_rows(self):
        """Lengths that differ as far as torch takes them, and each row's results."""
        for row in range(self.rows):
            for turn in (row + 1, 1, 0):
                lengths = [
                    (size, max(size - 1, 0), size // 2, 0)[(turn + k * row) % 4] for k, size in enumerate(self.sizes)
                ]
                lengths = lengths if turn and row != 1 else self.sizes
                if self.has_dense_operands and lengths != self.sizes and {1, 2} & set(lengths):
                    # Torch would broadcast the row, or its differences, along a dense operand that is not cut.
                    continue
                if (results := self.dense(self.row(row, lengths))) is not None:
                    yield lengths, results
                    break


def _assert_close(found, expected, is_random):
    assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
    for ours, theirs in zip(found, expected, strict=True):
        if not torch.is_tensor(theirs):
            assert ours == theirs
        elif is_random:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            torch.testing.assert_close(ours, theirs, equal_nan=True)


def _agree(*arguments):
    try:
        _assert_close(*arguments)
    except AssertionError:
        return False
    return True


def _gradients(results, weights, inputs):
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    return torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)


def _compare(batch, found, expected):
    _assert_close(found, expected, batch.sample.is_random)
    pairs = [pair for pair in zip(found, expected, strict=True) if getattr(pair[1], "requires_grad", False)]
    if batch.sample.is_random or not pairs or not all(theirs.isfinite().all() for _, theirs in pairs):
        return
    found, expected = ([as_real(part) for part in parts] for parts in zip(*pairs, strict=True))
    weights = [torch.randn(part.shape, dtype=part.dtype, device=part.device) for part in expected]
    try:
        wanted = _gradients(expected, weights, batch.inputs)
    except ERRORS:  # as for the phase of an eigenvector
        return
    if all(part.isfinite().all() for part in wanted):
        _assert_close(_gradients(found, weights, batch.inputs), wanted, False)


def _ragged_dims(x):
    return sorted(x._layout.ragged_dims) if isinstance(x, JaggedTensor) else []


def _on_rows(batch, lengths):
    """The library's results, or None if it refuses."""
    try:
        found = batch.call(batch.as_jagged(lengths))
        for x in found:
            if torch.is_tensor(x) and not isinstance(x, JaggedTensor):
                x.eq(torch.zeros([*map(int, x.shape)], dtype=x.dtype))  # values flattened time first refuse only this
    except ERRORS:
        return None
    return found


def _stacked(x):
    """Without the padding that a bound above the longest row would add."""
    if not isinstance(x, JaggedTensor):
        return x
    dim = x._layout.axes[0]
    return torch.stack(x.unbind(dim), dim) if x.size(dim) and len(x._layout.batch_dims) == 1 else x.to_dense()


def check(name, sample, form):
    """Whether the library ran the sample in this form; None if torch does not take it. Asserts that it is right."""
    batch = Batch(sample, form)
    if not batch.rows or (whole := batch.dense(batch.batched)) is None:
        return None
    if name in _NOT_ALONG_ROWS and (dim := sample.kwargs.get("dim")) is not None:
        return None if dim % whole[0].dim() in form.ragged else _check(name, batch, whole)
    return _check(name, batch, whole)


def _check(name, batch, whole):
    if (found := _on_rows(batch, [batch.sizes] * batch.rows)) is None:
        return False
    kinds = list(map(_ragged_dims, found))
    _compare(batch, list(map(_stacked, found)), whole)
    if name in _WHOLE_ROWS_ONLY or (dims := batch.batch_dims(whole)) is None:
        return True
    lengths, alone = zip(*batch.cut_rows(), strict=True)
    if any(len(results) != len(whole) for results in alone):  # `split` gives a short row empty parts instead
        return True
    if (found := _on_rows(batch, lengths)) is None:
        return False
    assert list(map(_ragged_dims, found)) == kinds, "the ragged axes of a result depend on the lengths"
    found = [row.unsqueeze(dim) for x, dim in zip(found, dims, strict=True) for row in x.unbind(dim)]
    _compare(batch, found, [row for column in zip(*alone, strict=True) for row in column])
    return True


def outcomes(subject, is_quick=False):
    """For each sample in each form that torch takes, one of `verdicts.KINDS`.

    If `is_quick`, a sample's forms come in a random order, and end with the first that runs.
    """
    torch.manual_seed(0)
    shuffle = random.Random(0).shuffle
    spy = mock.patch.object(run, "RowGroups", wraps=run.RowGroups)
    with drawing_samples(), warnings.catch_warnings(), spy as groups, jagged.backend("torch"):
        warnings.simplefilter("ignore")  # torch remarks on its own samples
        for number, sample in enumerate(subject.samples()):
            forms = list(forms_of(sample))
            if is_quick:
                shuffle(forms)
            for form in forms:
                groups.reset_mock()
                try:
                    ran = check(subject.name, sample, form)
                except Exception as error:
                    raise AssertionError(f"{subject.name}, sample {number}, {form}: {error}") from error
                if ran is not None:
                    by_groups = "by groups" if len(form.ragged) == 1 else "two axes by groups"
                    yield "refused" if not ran else by_groups if groups.called else "at once"
                if ran and is_quick:
                    break
