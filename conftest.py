"""Without a GPU, the real kernels run in Triton's interpreter, with every access checked against its tensors."""

import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    # Each seed would be queued for these absent devices, with a formatted copy of the stack.
    for _device in (torch.cuda, torch.xpu, torch.mtia):
        if not _device.is_available():
            _device.manual_seed_all = lambda seed: None

from hypothesis import HealthCheck, settings

import jagged
from jagged._tensor import watch

HAS_TRITON = importlib.util.find_spec("triton") is not None

# The `backend` fixture only selects code, so examples can share it.
_relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, database=None, **_relaxed)
settings.register_profile("thorough", max_examples=500, derandomize=False, **_relaxed)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_collection_finish():
    gc.freeze()  # or each full collection visits all of torch and every test


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9's bindings report each frozen object as a leak


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _common(doctest_namespace):
    doctest_namespace.update(torch=torch, jagged=jagged)
    torch.manual_seed(0)
    if watch.leases:  # a size in an earlier test's garbage would die halfway through this one, and fail Dynamo's guards
        gc.collect()


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    if request.param == "triton":
        if not HAS_TRITON:
            pytest.skip("needs Triton")
        if not torch.cuda.is_available():
            _check_accesses(monkeypatch)
            importlib.import_module("tests.kernels.interpreter").speed_up(monkeypatch)
    with jagged.backend(request.param):
        yield request.param


def _check_accesses(monkeypatch):
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder

    from jagged_kernels.runtime.launch import Kernel

    spans = []
    interpret, load, store = (
        Kernel._interpret,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )

    def note_spans(self, programs, pointers, *rest):
        parts = [getattr(t, "base", t) for p in pointers for t in (p if isinstance(p, tuple) else (p,))]
        tensors = [t for t in parts if t is not None and t.numel()]
        last = [sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True)) for t in tensors]
        spans[:] = [(t.data_ptr(), t.data_ptr() + end * t.itemsize) for t, end in zip(tensors, last, strict=True)]
        return interpret(self, programs, pointers, *rest)

    def check(pointers, mask):
        addresses = pointers.data[np.asarray(mask.data, bool)]
        for first, last in spans:
            addresses = addresses[(addresses < first) | (addresses > last)]
        assert not addresses.size, "a kernel reached outside its tensors"

    def checked_load(self, pointers, mask, *rest, **options):
        check(pointers, mask)
        return load(self, pointers, mask, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def checked_atomic(self, op, pointers, value, mask, *rest):
        check(pointers, mask)
        return atomic(self, op, pointers, value, mask, *rest)

    atomic = InterpreterBuilder.create_atomic_rmw
    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", checked_atomic)
    monkeypatch.setattr(Kernel, "_interpret", note_spans)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
