"""The private PyTorch APIs in use, but for the compiler's. Tests pin their behaviour."""

import functools
import inspect
import math
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from jagged._base.advice import func_transform_refusal
from jagged._base.compiler_names import FakeTensor, FunctionalTensor

__all__ = ["OpOverload", "OpOverloadPacket", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

TRACING_TENSORS = (FakeTensor, FunctionalTensor)
FunctionBase: Any = _SingleLevelFunction  # the base of `autograd.Function`, through which its `apply` reaches C++

_autograd: Any = torch._C._autograd
_EDITABLE = _autograd.CreationMeta.DEFAULT
no_torch_function = torch._C.DisableTorchFunctionSubclass
torch_function_on = torch._C._EnableTorchFunction
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
active_dispatch_modes = torch._C._len_torch_dispatch_stack
any_autocast = torch._C._is_any_autocast_enabled
assert_on_device = torch._assert_async
safe_softmax = torch.ops.aten._safe_softmax  # gives 0 where every score is -inf
native_attention = torch._native_multi_head_attention
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
in_func_transform = torch._C._are_functorch_transforms_active  # always false below dispatch
set_grad_mode = torch._C._set_grad_enabled


@functools.cache
def autocast_covers(name: str, device_type: str) -> bool:
    """Whether autocast has a policy of its own for this ATen operator. If not, it acts only on the operator's parts."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return any(op.partition(".")[0] == f"aten::{name}" for op in registered)


def storage_id(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor holds its memory. The storage's Python object counts too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


add_each: Callable[[list[torch.Tensor], list[int]], Sequence[torch.Tensor]] = torch._foreach_add
id_of_storage: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a compiler's fake or functional tensor, which has no data."""
    return type(tensor) is not torch.Tensor and isinstance(tensor, TRACING_TENSORS)


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether `tensor` belongs to AOTAutograd's trace, which follows Dynamo's."""
    return type(tensor) is FunctionalTensor


recording_threads: set[int] = set()  # in which `jagged.graphed` is recording what it will capture


def is_recording() -> bool:
    return threading.get_ident() in recording_threads


def is_capturing(tensor: torch.Tensor) -> bool:
    if recording_threads and is_recording():
        return True
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


def gpus_in_use() -> int:
    """How many this process has a context on."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return sum([torch._C._cuda_hasPrimaryContext(index) for index in range(count)])  # type: ignore[attr-defined]


def is_stream_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def stream_of(tensor: torch.Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


# A count of in-place edits. Inference tensors have none.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that counts `tensor`'s in-place edits without keeping its memory alive."""
    probe = tensor.detach()
    probe.data = probe.new_empty(0)
    return probe


keeping_versions = torch.autograd._unsafe_preserve_version_counter


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes `tensor` for a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def refuses_edits(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a view whose in-place edits autograd cannot follow."""
    return tensor._base is not None and _autograd._get_creation_meta(tensor) != _EDITABLE


def view_without_dispatch(wrapper: torch.Tensor, method: Callable[..., torch.Tensor] | None = None, *args: Any) -> Any:
    """A view of a wrapper, with its class but none of its attributes, made in C++ from its sizes and strides alone."""
    if in_func_transform():
        raise func_transform_refusal()
    replays = torch._C._is_view_replay_enabled()
    torch._C._set_view_replay_enabled(True)  # or an edit would make torch repeat the last step with `as_strided`
    try:
        with torch._C._DisableTorchDispatch():
            return (wrapper if method is None else method(wrapper, *args)).as_subclass(type(wrapper))
    finally:
        torch._C._set_view_replay_enabled(replays)


def ban_edits(view: torch.Tensor) -> Any:
    """As if a Function had made this view. Autograd knows no views of an inference tensor."""
    if view._base is not None:
        _autograd._set_creation_meta(view, _autograd.CreationMeta.IN_CUSTOM_FUNCTION)
    return view


def allow_edits_like(view: torch.Tensor, source: torch.Tensor) -> None:
    """Lift the ban on edits that torch lays on a view made in a Function, unless its `source` is under one."""
    if not refuses_edits(source):
        _autograd._set_creation_meta(view, _EDITABLE)


def first_input_edge(node: Any) -> torch.autograd.graph.GradientEdge:
    return torch.autograd.graph.GradientEdge(*node.next_functions[0])


def stored_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor.grad`, without the warning that it is no leaf."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")
        return tensor.grad


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is autograd's ZeroTensor, which has no memory."""
    return tensor._is_zerotensor()


def sharing_versions(cls: type[torch.Tensor], tensor: torch.Tensor) -> Any:
    """`tensor` as an instance of `cls`, with the same memory and version counter."""
    return torch.Tensor._make_subclass(cls, tensor)


def with_versions_of(tensor: torch.Tensor, wrapper: torch.Tensor) -> Any:
    """An alias of `wrapper` that shares the version counter of `tensor`."""
    return _filled(sharing_versions(type(wrapper), tensor), wrapper)


def as_view_of(base: torch.Tensor, wrapper: torch.Tensor) -> Any:
    """An alias of `wrapper` that autograd takes for a view of `base`. It cannot be replayed, so ban its edits."""
    with no_torch_function():
        return _filled(view_without_dispatch(base), wrapper)


def _filled(alias: torch.Tensor, wrapper: torch.Tensor) -> Any:
    with no_torch_function():
        alias.data = wrapper
    alias.__dict__.update(wrapper.__dict__)
    return alias


def in_functional_grad() -> bool:
    """Whether `torch.func.grad`, `jvp` or their kin are running, by the only traces that they leave below dispatch."""
    message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    return eager_transforms.JVP_NESTING > 0 or "torch.func" in (message or "")


def in_vmap() -> bool:
    """Below dispatch only Python's stack shows it, so this is slow."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not vmap._flat_vmap.__code__:
        frame = frame.f_back
    return frame is not None


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_accumulating() -> bool:
    """Whether autograd is storing a gradient in a leaf's `.grad`."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves only `torch.func` and costs microseconds."""
    apply = super(FunctionBase, function).apply

    def run(*arguments: Any) -> Any:
        if in_func_transform():  # or torch fails an internal assert
            raise func_transform_refusal()
        return apply(*arguments)

    return run


def function_of(node: Any) -> type | None:
    """The autograd Function that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def is_compiled_graph(function: type) -> bool:
    return hasattr(function, "_aot_id")


def saved_by(node: Any) -> list[Any]:
    """What a Function saved for its backward pass, as it is stored: no unpack hook runs."""
    return [saved.data for saved in node._raw_saved_tensors]


def is_below_autograd() -> bool:
    """Whether this is dispatch, or inference mode."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def below_autograd(function: Callable[..., Any], *args: Any) -> Any:
    """Call from `__torch_dispatch__`: record no history, but let inner views and edits share version counters."""
    recording = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        with no_torch_function(), torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            return function(*args)
    finally:
        torch._C._set_grad_enabled(recording)


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as its parts, or return NotImplemented."""
    key = torch._C.DispatchKey.ADInplaceOrView
    # One that marks its result as a view, such as `narrow`, must get a result that is not marked yet.
    with torch._C._SetExcludeDispatchKeyGuard(key, op.has_kernel_for_dispatch_key(key)):
        return op.decompose(*args, **kwargs)


def tensor_contents(tensor: torch.Tensor) -> str:
    """The bracketed part of a tensor's repr, under torch's print options."""
    return torch._tensor_str._tensor_str(tensor, 0)


def tensor_parameters(op: OpOverload) -> list[tuple[int, str]]:
    """The position and name of each parameter that takes a tensor, an optional one or a list of them."""
    return [(place, arg.name) for place, arg in enumerate(op._schema.arguments) if "Tensor" in str(arg.type)]


edits_operands: Callable[[OpOverload], bool] = operator.attrgetter("_schema.is_mutable")


def edits_form(name: str) -> bool:
    """Whether the operator of this name changes a tensor's shape, memory or history in place, and not its values."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("__") else None
    overloads = [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]
    return name == "requires_grad_" or any(torch.Tag.inplace_view in overload.tags for overload in overloads)


@functools.cache
def parameter_defaults(op: OpOverload) -> dict[str, Any]:
    """An operator's parameters in order, each with its default or None."""
    return {arg.name: arg.default_value for arg in op._schema.arguments}


def overloads_of(name: str) -> list[OpOverload]:
    """Those of the ATen operator of this name, if there is one, the main one first."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    names = packet.overloads() if isinstance(packet, OpOverloadPacket) else []
    ops = [getattr(packet, overload) for overload in sorted(names, key=lambda overload: overload != "default")]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]  # the others are TorchScript's


def shares_symbol(size: torch.SymInt, others: Sequence[int]) -> bool:
    symbols = size.node.expr.free_symbols
    return any(isinstance(other, torch.SymInt) and symbols & other.node.expr.free_symbols for other in others)


def overload_parameters(name: str) -> list[list[tuple[str, str, bool]]]:
    """For each overload of an ATen operator: each parameter's name, its type, and whether it may be positional."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    # The others are TorchScript's, for lists and numbers.
    schemas = [s for s in schemas if torch._C._dispatch_has_kernel(f"{s.name}.{s.overload_name}".rstrip("."))]
    return [[(arg.name, str(arg.real_type), not arg.kwarg_only) for arg in s.arguments] for s in schemas]


@functools.cache
def out_parameters(op: OpOverload) -> frozenset[str]:
    return frozenset(arg.name for arg in op._schema.arguments if arg.is_out)


def l1_loss_weight() -> torch.Tensor | None:
    """The `weight` of the running `F.l1_loss`, which leaves it out of its call to `__torch_function__`.

    A mode, such as the compiler's, repeats the call without it, so the nearest frame may not be the one to ask.
    """
    frame, code = inspect.currentframe(), torch.nn.functional.l1_loss.__code__
    while frame is not None and (frame.f_code is not code or frame.f_locals["weight"] is None):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["weight"]


def implicit_softmax_dim(name: str, rank: int) -> int:
    """The axis that `F.softmax` and its kin take if they are given none. Warns as they do."""
    return torch.nn.functional._get_softmax_dim(name, rank, 5)  # type: ignore[attr-defined, no-any-return]


def is_causal_bias(kind: type) -> bool:
    """Whether this is torch's `CausalBias`, without importing it, which would load Dynamo."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and issubclass(kind, module.CausalBias)


def operator_of(target: Any) -> Any:
    """The operator that `torch.library.custom_op` made, if `target` is its result; or else `target`."""
    return target._opoverload if isinstance(target, torch.library.CustomOpDef) else target


def op_name(op: OpOverload | OpOverloadPacket) -> tuple[str, str]:
    """An operator's namespace and its name without the overload."""
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    namespace, name = packet._qualified_op_name.split("::")
    return namespace, name


# What `register_module_forward_hook` and its kin have put on every module.
GLOBAL_MODULE_HOOKS: list[dict[int, Callable[..., Any]]] = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def empty_shared(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor, not of size 0, in shared memory. `share_memory_()` would copy its contents there."""
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(*shape)


def number_pair() -> Any:
    """The class with which `torch.testing.assert_close` compares numbers, or None if it has changed."""
    pair = getattr(getattr(torch.testing, "_comparison", None), "NumberPair", None)
    return pair if hasattr(pair, "_to_number") else None


is_torch_function_on = torch._C._is_torch_function_enabled  # for subclasses
without_torch_function = torch._C.DisableTorchFunction  # for modes too
function_modes = torch.overrides._get_current_function_mode_stack  # from the bottom up
count_function_modes, function_mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
plain_size: Callable[..., Any] = torch._C.TensorBase.size
plain_numel = torch._C.TensorBase.numel
GRAPH_RUNNERS = "torch._inductor.", "torch._functorch."  # the modules of compiled code
MODULE_CALL = torch.nn.Module._call_impl.__code__


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(count_function_modes()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def default_device_mode() -> Any:
    """That of `set_default_device`, which must stay at the bottom of the stack; or None."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def wrap_backward_engine(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the call by which `backward` and `grad` enter the engine, once all modes have been asked."""
    torch.autograd._engine_run_backward = wrap(torch.autograd._engine_run_backward)  # type: ignore[attr-defined]


def scalar_indexing() -> Any:
    """A mode under which `table[index]` works for a scalar `index` of vmap, as in `flex_attention`'s own eager path."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
