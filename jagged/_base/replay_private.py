"""The private PyTorch APIs with which a function is recorded and replayed."""

import contextlib
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from jagged._base import torch_private

__all__ = ["StorageWeakRef"]

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
running_node = torch._C._current_autograd_node
multiply_each = torch._foreach_mul
members_of = operator.attrgetter(  # the dicts within a module
    *"_parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks".split()
)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operator would import Dynamo."""
        return False


def written_parameters(op: torch_private.OpOverload) -> list[str]:
    return [arg.name for arg in op._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write]


def size_parameters(op: torch_private.OpOverload) -> frozenset[str]:
    return frozenset(re.findall(r"SymInt\S* (\w+)", str(op._schema)))


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the code of the function that `torch.compile` returns."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def without_hooks(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    """Hold back what `register_hook` has put on these tensors."""
    held: list[Any] = [(hooks, dict(hooks)) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in held:
            hooks.update(own)


def saving_plainly() -> Any:
    """Hide the hooks on saved tensors that a checkpoint around this code has set."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep it allocated."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def vary(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    """Have the compiler take these sizes as symbolic, if it can."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
