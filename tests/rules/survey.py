"""Send PyTorch's own samples of every operator (OpInfo) and module (ModuleInfo) through the oracle.

A sample becomes a batch in several ways: one of its axes holds the rows, and one or two others are ragged. With every
row whole, the result must be the dense one. If the dense call treats those rows independently, they are also cut to
different lengths, and each must give what it gives alone. Values and gradients are compared. An error is no fault.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import settings
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import jagged
from jagged import JaggedTensor
from jagged._rules.fallback import run
from tests.oracle import DEVICE
from tests.rules.cases._check import as_real


@contextlib.contextmanager
def keeping_our_settings():
    """Importing PyTorch's test helpers loads their Hypothesis profile, and freezes `torch.backends`."""
    ours = settings()
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        yield
    settings.register_profile("as before", ours)
    settings.load_profile("as before")


with keeping_our_settings():
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.opinfo import core

LEFT_OUT = {
    "masked.": "a prototype with a tensor subclass of its own",
    "jiterator_": "compiles CUDA source",
    "sparse.": "takes sparse tensors",
    "torch.ops.": "private",
    "_": "private",
}
ERRORS = (RuntimeError, ValueError, IndexError)  # NotImplementedError is one
_DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)


class Sample(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict
    parameters: tuple = ()
    is_random: bool = False  # then only shapes and dtypes are compared


class Subject(NamedTuple):
    """An operator or a module."""

    name: str
    samples: Callable[[], Iterator[Sample]]


class Form(NamedTuple):
    """One way to read a sample as a batch."""

    batch: int
    ragged: tuple[int, ...]
    is_stacked: bool  # the batch axis is new
    with_others: bool  # other operands whose sizes fit have rows too


class Verdict(NamedTuple):
    ran: int = 0
    refused: int = 0
    by_groups: int = 0  # of those that ran, how many took the fallback's dense calls


@contextlib.contextmanager
def drawing_samples():
    """That looks up the source of every frame to find a `unittest` case, which takes longer than a test."""
    with (
        mock.patch.object(common_utils, "extract_test_fn", lambda: None),
        mock.patch.object(core, "extract_test_fn", lambda: None),
    ):
        yield


def _operator_samples(op):
    dtype = next((dtype for dtype in _DTYPES if dtype in op.supported_dtypes(DEVICE)), None)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    for sample in op.sample_inputs(DEVICE, dtype, requires_grad=differentiable) if dtype else ():
        yield Sample(op, (sample.input, *sample.args), sample.kwargs, (), is_seeded or op.has_nondeterministic_output)


def _module_samples(info):
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for sample in info.module_inputs_func(info, DEVICE, torch.float64, requires_grad=True, training=training):
            made, given = sample.constructor_input, sample.forward_input
            if given is not None:
                net = info.module_cls(*made.args, **made.kwargs).to(DEVICE, torch.float64).train(training)
                draws = training and any(isinstance(part, torch.nn.Dropout) and part.p for part in net.modules())
                yield Sample(net, given.args, given.kwargs, tuple(net.parameters()), draws)


OPERATORS = [
    Subject(op.full_name, functools.partial(_operator_samples, op))
    for op in op_db
    if op.name.startswith("__") or not op.name.startswith(tuple(LEFT_OUT))
]
MODULES = [
    Subject(info.name, functools.partial(_module_samples, info)) for info in module_db if info.name.startswith("nn.")
]


def forms_of(sample):
    tensors = [leaf for leaf in tree_leaves((sample.args, sample.kwargs)) if torch.is_tensor(leaf)]
    if not tensors or any(tensor.layout is not torch.strided for tensor in tensors):
        return []
    rank = tensors[0].dim()
    ways = [(0, (dim,), False) for dim in reversed(range(1, rank))]
    ways += [(0, (rank - 2, rank - 1), False), (1, (0,), False)] if rank > 2 else []
    ways += [(0, (rank,), True)] if rank else []
    ways += [(0, (1,), True), (0, (1, 2), True)] if rank == 2 else []
    # A dense axis of size 1 broadcasts, where a row of length 1 meets only the first entry of the other operand.
    ways = [way for way in ways if len(tensors) == 1 or all(tensors[0].size(dim - way[2]) != 1 for dim in way[1])]
    return [Form(*way, others) for way in ways for others in (True, False)[: len(tensors)]]


class Batch:
    """A sample in one form."""

    def __init__(self, sample, form):
        self.sample, self.form = sample, form
        self.leaves, self.structure = tree_flatten((sample.args, sample.kwargs))
        tensors = {place: leaf for place, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)}
        self.inputs = [*(leaf for leaf in tensors.values() if leaf.requires_grad), *sample.parameters]
        first, *others = tensors
        places = [first, *others] if form.with_others else [first]
        if form.is_stacked:  # of entries that differ, or a call that mixes them could pass for one that does not
            tensors = {place: torch.stack([x, x.flip(list(range(x.dim())))]) for place, x in tensors.items()}
        lead = tensors[first]
        self.rows, self.sizes = lead.size(form.batch), [lead.size(dim) for dim in form.ragged]
        self.batched = {
            place: tensors[place]
            for place in places
            if self.leaves[place].dim() and tensors[place].shape[form.batch : form.batch + 1] == (self.rows,)
        }
        self.jagged = [
            place
            for place, x in self.batched.items()
            if x.dim() == lead.dim() and [x.size(dim) for dim in form.ragged] == self.sizes
        ]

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
        model, *other = (
            jagged.from_lengths(torch.zeros(sum(own), device=DEVICE), own) for own in zip(*lengths, strict=True)
        )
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
        if self.rows < 2 or any(each is None or len(each) != len(whole) for each in alone):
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


def check(sample, form, errors=None):
    """Whether the library ran the sample in this form; None if torch does not take it. Asserts that it is right."""
    batch = Batch(sample, form)
    if not batch.rows or (whole := batch.dense(batch.batched)) is None:
        return None
    try:
        found = batch.call(batch.as_jagged([batch.sizes] * batch.rows))
    except ERRORS as error:
        if errors is not None:
            errors.append(error)
        return False
    kinds = list(map(_ragged_dims, found))
    _compare(batch, [x.to_dense() if isinstance(x, JaggedTensor) else x for x in found], whole)
    if (dims := batch.batch_dims(whole)) is None:
        return True
    lengths, alone = zip(*batch.cut_rows(), strict=True)
    try:
        found = batch.call(batch.as_jagged(lengths))
    except ERRORS as error:
        if errors is not None:
            errors.append(error)
        return False
    assert list(map(_ragged_dims, found)) == kinds, "the ragged axes of a result depend on the lengths"
    found = [row.unsqueeze(dim) for x, dim in zip(found, dims, strict=True) for row in x.unbind(dim)]
    _compare(batch, found, [row for column in zip(*alone, strict=True) for row in column])
    return True


def verdict_of(subject, enough=None, errors=None):
    """Check every sample in every form, or until `enough` have run."""
    ran = refused = by_groups = 0
    torch.manual_seed(0)
    spy = mock.patch.object(run, "RowGroups", wraps=run.RowGroups)
    with drawing_samples(), warnings.catch_warnings(), spy as groups:
        warnings.simplefilter("ignore")  # torch remarks on its own samples
        for number, sample in enumerate(subject.samples()):
            for form in forms_of(sample):
                groups.reset_mock()
                try:
                    outcome = check(sample, form, errors)
                except Exception as error:
                    raise AssertionError(f"{subject.name}, sample {number}, {form}: {error}") from error
                ran, refused = ran + (outcome is True), refused + (outcome is False)
                by_groups += outcome is True and groups.called
                if ran == enough:
                    return Verdict(ran, refused, by_groups)
    return Verdict(ran, refused, by_groups)
