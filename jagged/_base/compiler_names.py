"""Where torch keeps each private name of its compiler that the package uses.

A new torch may move any of them, so none is imported directly. One that cannot be found is noted in `missing`: eager
code goes on without it, and tracing a JaggedTensor raises.
"""

import pkgutil
from typing import Any

import torch

missing: set[str] = set()


class _Absent:
    """Takes the place of a missing class. It has no instances."""


def _find(path: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.add(path.replace(":", "."))
        return default


# Eager code uses these, and copes with the default. `import torch` has loaded their modules.
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", _Absent)
FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor", _Absent)
TracingContext = _find("torch._guards:TracingContext")
current_compile_context = _find("torch._guards:CompileContext.try_get", lambda: None)
set_code_exec_strategy = _find("torch._C._dynamo.eval_frame:set_code_exec_strategy")
FrameAction = _find("torch._C._dynamo.eval_frame:_FrameAction")
FrameExecStrategy = _find("torch._C._dynamo.eval_frame:_FrameExecStrategy")

# Only tracing uses these. Most would load Dynamo or sympy, so each becomes an attribute of this module on first use.
_DEFERRED = {
    "check": "torch:_check",
    "is_contiguous_or_false": "torch._prims_common:is_contiguous_or_false",
    "free_symbols": "torch.fx.experimental.symbolic_shapes:free_symbols",
    "guard_or_false": "torch.fx.experimental.symbolic_shapes:guard_or_false",
    "guard_or_true": "torch.fx.experimental.symbolic_shapes:guard_or_true",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "get_proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "untraced": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "FUNCTIONAL": "torch._C:_TorchDispatchModeKey.FUNCTIONAL",
    "get_proxy_slot": "torch.fx.experimental.proxy_tensor:get_proxy_slot",
    "get_base": "torch._higher_order_ops.auto_functionalize:get_base",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "runtime_wrappers_file": "torch._functorch._aot_autograd.runtime_wrappers:__file__",
    "dynamo_config": "torch._dynamo:config",
    "DDPOptimizer": "torch._dynamo.backends.distributed:DDPOptimizer",
    "OutputGraph": "torch._dynamo.output_graph:OutputGraph",
    "call_user_compiler": "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "compile_and_call_fx_graph": "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph",
    "remove_unused_graphargs": "torch._dynamo.output_graph:OutputGraph.remove_unused_graphargs",
    "SubgraphTracer": "torch._dynamo.output_graph:SubgraphTracer",
    "TensorVariable": "torch._dynamo.variables.tensor:TensorVariable",
    "shape_attribute": "torch._dynamo.variables.tensor:TensorVariable.method_attr_shape",
    "valid_size": "torch._dynamo.variables.tensor:TensorVariable.valid_size",
    "SymNodeVariable": "torch._dynamo.variables.tensor:SymNodeVariable",
    "evaluate_expr": "torch._dynamo.variables.tensor:SymNodeVariable.evaluate_expr",
    "SizeVariable": "torch._dynamo.variables.lists:SizeVariable",
    "ConstantVariable": "torch._dynamo.variables.constant:ConstantVariable",
    "VariableBuilder": "torch._dynamo.variables.builder:VariableBuilder",
    "wrap_input": "torch._dynamo.variables.builder:VariableBuilder._wrap",
    "guard_if_dyn": "torch._dynamo.utils:guard_if_dyn",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "unimplemented": "torch._dynamo.exc:unimplemented",
    "TorchFunctionState": "torch._dynamo.variables.torch_function:SymbolicTorchFunctionState",
    "NonStrictMode": "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler",
    "SymNode": "torch.fx.experimental.sym_node:SymNode",
    "Integer": "sympy:Integer",
    "CausalBias": "torch.nn.attention.bias:CausalBias",
    "causal_bias_dispatch": "torch.nn.attention.bias:CausalBias._dispatch",
}


# Only fusion uses these. If one is missing, graphs compile without it.
_INDUCTOR = {
    "compile_fx": "torch._inductor.compile_fx",
    "joint_graph_passes": "torch._inductor.compile_fx:joint_graph_passes",
    "post_grad_passes": "torch._inductor.compile_fx:post_grad_passes",
    "inductor_config": "torch._inductor:config",
    "remove_noop_ops": "torch._inductor.fx_passes.post_grad:remove_noop_ops",
    "trace_forward": "torch._inductor.pattern_matcher:fwd_only",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "inductor_random": "torch._inductor.inductor_prims:random",
    "unchecked_index": "torch:ops.aten._unsafe_index.Tensor",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _load(name):
        raise unsupported_torch()
    return globals()[name]


def _load(name: str) -> bool:
    if name not in globals() and (found := _find(_DEFERRED[name])) is not None:
        globals()[name] = found
    return name in globals()


def load_all() -> None:
    """Look for every name, which loads Dynamo. After this, `missing` is complete."""
    for name in _DEFERRED:
        _load(name)
    if not hasattr(torch.compiler.disable(lambda: None), "_torchdynamo_disable"):
        missing.add("the attribute _torchdynamo_disable")


def load_inductor() -> bool:
    """Look for Inductor's names, and say whether all are there."""
    try:
        globals().update({name: pkgutil.resolve_name(path) for name, path in _INDUCTOR.items()})
    except (ImportError, AttributeError):
        return False
    return True


def unsupported_torch() -> RuntimeError:
    return RuntimeError(
        f"jagged cannot be compiled with torch {torch.__version__}, which lacks {', '.join(sorted(missing))}; "
        "run this code without torch.compile, or install versions of jagged and torch that match"
    )
