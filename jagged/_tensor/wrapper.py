"""What every tensor subclass here holds: plain values and the layout of their rows."""

import functools
import hashlib
import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, strided

import jagged_kernels
from jagged._base import advice, autograd_thread, compiler_names, dynamo_private, export_private, torch_private
from jagged._base.torch_private import in_func_transform, make_wrapper
from jagged._ops.export import recorded
from jagged._structure import levels
from jagged._structure.layout import Layout
from jagged._tensor import graph_inputs

W = TypeVar("W", bound="Wrapper")


class Wrapper(torch.Tensor):
    """A traceable wrapper subclass. Autograd history lives on the wrapper, never on `_values`."""

    _values: torch.Tensor  # type: ignore[assignment]
    _layout: Layout

    def __init_subclass__(cls) -> None:
        # Dynamo would take these for frames of their own, as in a `backward()` within a compiled function.
        for member in vars(cls).values():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                dynamo_private.run_eagerly(function)

    @classmethod
    def _around(
        cls: type[W], values: torch.Tensor, layout: Layout, shape: Sequence[int], strides: Sequence[int] | None
    ) -> W:
        if in_func_transform():
            raise advice.func_transform_refusal()
        if type(values) is not Tensor:
            _note_tracing(values, layout)
        try:
            wrapper = make_wrapper(cls, shape, strides, None, None, values.dtype, strided, values.device)
        except (RuntimeError, TypeError) as error:
            if "overflow" not in str(error).lower():
                raise
            raise ValueError(
                f"a JaggedTensor cannot have the shape {list(shape)}, as its padded size must fit in 64 bits"
            ) from None
        wrapper._values = values
        wrapper._layout = layout
        return wrapper

    @staticmethod
    def _plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor._values if isinstance(tensor, Wrapper) else tensor

    @property
    def _offsets(self) -> torch.Tensor:
        return self._layout.current_offsets(self._values)

    @_offsets.setter
    def _offsets(self, offsets: torch.Tensor) -> None:
        self._layout = levels.with_offsets(self._layout, lambda _: offsets)

    def _is_entering_graph(self) -> bool:
        """The compiler must then see a wrapper that stands alone, and so rebuild it from its inner tensors.

        It would make a view again from its base, whose inner sizes it does not guard, and it cannot meet the memory of
        one wrapper in another tensor.
        """
        return dynamo_private.is_compiler_asking() and not torch_private.is_traced(self._values)

    def _is_view(self) -> bool:
        return not self._is_entering_graph() and super()._is_view()

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(1, device="meta") if self._is_entering_graph() else super().untyped_storage()

    def storage_offset(self) -> Any:
        return 0 if self._is_entering_graph() else super().storage_offset()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    def _varying_sizes(self) -> list[tuple[torch.Tensor, Sequence[int]]]:
        """The axes, of the wrapper and of its inner tensors, whose sizes change with every batch."""
        raise NotImplementedError

    def _gradient_form(self) -> Callable[[Any], torch.Tensor]:
        """What brings any gradient for this tensor, or None, to its type and layout, without keeping it alive."""
        raise NotImplementedError

    def _relate_sizes(self) -> None:
        """The compiler gives the wrapper and each inner tensor symbols of their own."""
        raise NotImplementedError

    def _as_exported_output(self) -> torch.Tensor:
        raise NotImplementedError(
            "torch.export cannot return a JaggedTensor; return its values() and offsets(), or its to_dense()"
        )

    def _at_graph_edge(self: W) -> W:
        """Note a tensor that enters a compiled graph. If it is leaving one, bring its gradient to the same form.

        Torch would refuse any other, and make one of padded zeros for an output that the loss does not use.
        """
        if torch_private.is_traced(self._values):
            self._relate_sizes()
            graph_inputs.enter(self)
        elif (node := dynamo_private.compiled_node()) is not None:
            autograd_thread.is_wanted = True
            if not hasattr(node, "gradient_forms"):
                node.gradient_forms = {}
                dynamo_private.filter_gradients(node, node.gradient_forms)
            place = dynamo_private.outputs_of_kind(node, Wrapper)[len(node.gradient_forms)]
            node.gradient_forms[place] = self._gradient_form()
        return self

    def _stable_hash_for_caching(self) -> str:
        """The key of a compiled graph's cache. The rules are traced into it, so their source belongs there."""
        names, form = self.__tensor_flatten__()
        tensors = self, *(getattr(self, name) for name in names)
        parts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
        return hashlib.sha256(repr((type(self), parts, form, _source_hash())).encode()).hexdigest()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if torch_private.is_traced(self._values):  # before torch 2.13, that key is the pickle of the fake tensor
            return str, (self._stable_hash_for_caching(),)
        return super().__reduce_ex__(protocol)


def _note_tracing(values: torch.Tensor, layout: Layout) -> None:
    if compiler_names.missing:
        dynamo_private.refuse_tracing(values)
    if torch_private.is_traced(layout.starts):
        export_private.end_of(layout.starts, values.size(0))
    if export_private.is_tracing(layout.starts):
        export_private.trace_through(Wrapper, lambda output: output._as_exported_output())
        recorded.watch()


dynamo_private.expect_varying(Wrapper, lambda wrapper: wrapper._varying_sizes())
dynamo_private.run_eagerly(vars(Wrapper)["_offsets"].fget)  # torch 2.11 reads it to start a graph, with Dynamo watching


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for package in (pathlib.Path(__file__).parents[1], pathlib.Path(jagged_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
