"""Without a GPU, the real kernels run in Triton's interpreter, with every access checked against its tensors."""

import dataclasses
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from hypothesis import HealthCheck, settings

import jagged

HAS_TRITON = importlib.util.find_spec("triton") is not None

# The `backend` fixture only selects code, so examples can share it.
_relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, database=None, **_relaxed)
settings.register_profile("thorough", max_examples=500, derandomize=False, **_relaxed)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _common(doctest_namespace):
    doctest_namespace.update(torch=torch, jagged=jagged)
    torch.manual_seed(0)


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    if request.param == "triton":
        if not HAS_TRITON:
            pytest.skip("needs Triton")
        if not torch.cuda.is_available():
            _check_accesses(monkeypatch)
            _vectorise_joins(monkeypatch)
            _patch_language_once(monkeypatch)
            _skip_unread_overflow_tests(monkeypatch)
    with jagged.backend(request.param):
        yield request.param


def _patch_language_once(monkeypatch):
    """The interpreter patches Triton's language again at each call of a helper, which is most of a kernel's time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _skip_unread_overflow_tests(monkeypatch):
    """Triton repeats each 32-bit sum and product in 64 bits, for an assertion that only debug mode makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


def _vectorise_joins(monkeypatch):
    """The interpreter calls a custom join once for each element. Call it on whole slices, as a GPU's tree would."""
    import numpy as np
    from triton.runtime.interpreter import ReduceOps, ScanOps

    def join(op, state, earlier, later):
        tiles = [op.to_tensor(data.take(at, op.axis), dtype) for at in (earlier, later) for data, dtype in state]
        joined = op.combine_fn.fn(*tiles)
        return [part.handle.data for part in (joined if isinstance(joined, tuple) else (joined,))]

    def reduce(op, tiles):
        state = [(tile.handle.data, tile.dtype) for tile in tiles]
        while (size := state[0][0].shape[op.axis]) > 1:
            halves = np.arange(size // 2, size), np.arange(size // 2)  # a reduction may not rely on the order
            state = list(zip(join(op, state, *halves), (tile.dtype for tile in tiles), strict=True))
        return [op.to_tensor(data if op.keep_dims else data.squeeze(op.axis), dtype) for data, dtype in state]

    def scan(op, tiles):
        state, size = [(tile.handle.data.copy(), tile.dtype) for tile in tiles], tiles[0].shape[op.axis]
        for distance in (1 << level for level in range(int(size).bit_length() - 1)):
            later, reached = np.arange(int(size)), (slice(None),) * op.axis + (slice(distance, None),)
            for (data, _), joined in zip(state, join(op, state, later - distance, later), strict=True):
                data[reached] = joined[reached]
        return [op.to_tensor(data, dtype) for data, dtype in state]

    monkeypatch.setattr(ReduceOps, "generic_reduce", reduce)
    monkeypatch.setattr(ScanOps, "generic_scan", scan)


def _check_accesses(monkeypatch):
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder

    from jagged_kernels.launch import Kernel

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
