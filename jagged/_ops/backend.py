"""Choose between the Triton kernels and their PyTorch references."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from types import ModuleType

import torch

from jagged_kernels import reference

_NAMES = ("triton", "torch")


def require_name(name: str | None, source: str) -> str | None:
    if name is not None and name not in _NAMES:
        raise ValueError(f"{source} must be 'triton' or 'torch', not {name!r}")
    return name


_FROM_ENVIRONMENT = require_name(os.environ.get("JAGGED_BACKEND") or None, "JAGGED_BACKEND")
requested = contextvars.ContextVar("jagged_backend", default=_FROM_ENVIRONMENT)


@contextlib.contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Run this thread's operators, and later their backward passes, on "triton" or on "torch".

    None restores the automatic choice: Triton on CUDA, and PyTorch elsewhere. Where a kernel cannot run on its GPU,
    that choice warns and uses PyTorch, while "triton" raises. The variable `JAGGED_BACKEND`, read at import, sets the
    choice for the whole process.

    >>> with jagged.backend("torch"):
    ...     jagged.from_rows([[1, 2], [3]]).to_dense().tolist()
    [[1, 2], [3, 0]]
    """
    token = requested.set(require_name(name, "the backend"))
    try:
        yield
    finally:
        requested.reset(token)


@functools.cache
def _triton_module(name: str) -> ModuleType | None:
    return importlib.import_module(f"jagged_kernels.{name}") if importlib.util.find_spec("triton") else None


def _why_unusable(index: int) -> str | None:
    return importlib.import_module("jagged_kernels.runtime.devices").why_unusable(index)


@functools.cache
def _automatic(index: int) -> ModuleType:
    """The launchers for the GPU with this index, if the user has chosen none."""
    fallback = _triton_module("fallback")
    if fallback is None:
        return reference
    if reason := _why_unusable(index):
        fallback.report(reason)
        return reference
    return fallback


@functools.cache
def _require_usable(index: int) -> None:
    if reason := _why_unusable(index):
        raise RuntimeError(f"the 'triton' backend cannot run on cuda:{index}: {reason}. Choose the 'torch' backend")


def launchers_for(tensor: torch.Tensor, has_kernel: bool = True) -> ModuleType:
    """The launchers that serve `tensor`: `launchers`, `fallback` or `reference` of `jagged_kernels`.

    A call that no kernel covers, such as a complex product or a gradient that autograd must record, gets the
    references on every backend.
    """
    if not has_kernel:
        return reference
    name = requested.get()
    if name is None:
        return _automatic(tensor.get_device()) if tensor.is_cuda else reference
    if name == "torch":
        return reference
    launchers = _triton_module("launchers")
    if launchers is None:
        raise RuntimeError("the 'triton' backend needs Triton: install it, or choose the 'torch' backend")
    if tensor.is_cuda:
        _require_usable(tensor.get_device())
    elif not (tensor.is_cpu and launchers.INTERPRETED):
        raise RuntimeError(
            f"the 'triton' backend cannot run on {tensor.device}: move the tensor to a GPU, choose the 'torch' "
            "backend, or set TRITON_INTERPRET=1 before Python starts"
        )
    return launchers
