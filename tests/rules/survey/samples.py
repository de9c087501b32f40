"""The operators and modules that PyTorch describes, and their samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import settings

pytest.importorskip("expecttest")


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
    "native_batch_norm": "writes past statistics of the wrong size; tests/rules/cases has it",
    "torch.ops.": "private",
    "_": "private",
}
_UNCHECKED = "searchsorted bucketize lu_unpack lu_solve linalg.lu_solve linalg.ldl_solve".split()
_DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)


class Sample(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict
    parameters: tuple = ()
    is_random: bool = False  # then only shapes and dtypes are compared
    is_unchecked: bool = False  # torch trusts that an operand is sorted, or that pivots fit their matrix


class Subject(NamedTuple):
    """An operator or a module."""

    name: str
    samples: Callable[[], Iterator[Sample]]


@contextlib.contextmanager
def drawing_samples():
    """That looks up the source of every frame to find a `unittest` case, which takes longer than a test."""
    with (
        mock.patch.object(common_utils, "extract_test_fn", lambda: None),
        mock.patch.object(core, "extract_test_fn", lambda: None),
    ):
        yield


def _operator_samples(op):
    dtype = next((dtype for dtype in _DTYPES if dtype in op.supported_dtypes("cpu")), None)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiable) if dtype else ():
        is_random = (is_seeded and sample.kwargs.get("dropout_p") != 0) or "empty" in op.name.split("_")
        yield Sample(op, (sample.input, *sample.args), sample.kwargs, (), is_random, op.name in _UNCHECKED)


def _module_samples(info):
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for sample in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training):
            made, given = sample.constructor_input, sample.forward_input
            if given is not None:
                net = info.module_cls(*made.args, **made.kwargs).to("cpu", torch.float64).train(training)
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
