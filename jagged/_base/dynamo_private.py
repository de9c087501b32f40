"""What the package asks of `torch.compile` through its private APIs. `tests/compile/` pins their behaviour.

Nothing here loads Dynamo or sympy unless it is given a symbolic size or a fake tensor.
"""

import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from jagged._base import compiler_names
from jagged._base.compiler_names import FakeTensor, FunctionalTensor
from jagged._base.torch_private import stream_of

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES_TO_NODE = 12
_awaiting_dynamo: list[Callable[..., Any]] = []


def _is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def allow_in_graph(function: F) -> F:
    """`torch.compiler.allow_in_graph`, put off until `flush_allow_in_graph` if it would load Dynamo."""
    _awaiting_dynamo.append(function)
    if _is_dynamo_loaded():
        flush_allow_in_graph()
    return function


def flush_allow_in_graph() -> None:
    while _awaiting_dynamo:
        torch.compiler.allow_in_graph(_awaiting_dynamo.pop())


def disable(function: F) -> F:
    """Like `torch.compiler.disable`, but it marks the function itself, and so neither loads Dynamo nor slows a call."""
    run_eagerly(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def run_eagerly(function: Any, recursive: bool = True) -> None:
    """After a graph break, keep Dynamo out of `function`, and if `recursive` out of all that it calls."""
    action, strategy = compiler_names.FrameAction, compiler_names.FrameExecStrategy
    if action and strategy and compiler_names.set_code_exec_strategy:
        for_callees = action.SKIP if recursive else action.DEFAULT
        compiler_names.set_code_exec_strategy(function.__code__, strategy(action.SKIP, for_callees))


def refuse_tracing(values: torch.Tensor) -> None:
    """For when a name is missing: raise if `values` are fake. That name may be `FakeTensor`, so go by the storage."""
    if type(values) is not torch.Tensor and values.untyped_storage().device.type == "meta":
        raise compiler_names.unsupported_torch()


def assume(condition: Any) -> None:
    """Tell the compiler what it may be unable to prove. Its graph checks it."""
    if condition is not True:
        compiler_names.check(condition)


def assume_equal(first: int, second: int) -> None:
    """`assume` for two sizes, such as the totals of two slices, if either is symbolic."""
    if type(first) is not int or type(second) is not int:
        assume(first == second)


def known_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether these sizes are equal for every input of a graph. Unlike `==`, it adds no guard."""
    return len(first) == len(second) and all(map(is_known, map(operator.eq, first, second)))


def is_known(condition: Any) -> bool:
    """Whether the condition holds for every input of a graph."""
    return condition if type(condition) is bool else compiler_names.statically_known_true(condition)


def guard_or_false(condition: Any) -> bool:
    """The condition, with a guard on it if it is symbolic; False if it depends on data."""
    return condition if type(condition) is bool else compiler_names.guard_or_false(condition)


def guard_or_true(condition: Any) -> bool:
    """The condition, with a guard on it if it is symbolic; True if it depends on data."""
    return condition if type(condition) is bool else compiler_names.guard_or_true(condition)


def is_packed(tensor: torch.Tensor) -> bool:
    """`is_contiguous`, but False if that depends on data."""
    is_static = all(type(size) is int for size in (*tensor.shape, *tensor.stride()))
    return tensor.is_contiguous() if is_static else compiler_names.is_contiguous_or_false(tensor)


def read_size(size: torch.Tensor) -> Any:
    """The value of a fake tensor, as a size. The operator that reads it need not show it in its result."""
    return hidden_size(size.item())


def new_size(fake: Any) -> Any:
    """For a fake implementation: a size that depends on data. Torch's own way to one needs `fullgraph`."""
    symbol = fake.fake_mode.shape_env.create_unbacked_symint()
    compiler_names.check(symbol >= 0)
    return symbol


def hidden_size(symbol: Any) -> Any:
    """A size that depends on data, and that the operator which found it need not show in its result."""
    assume(symbol >= 0)
    if isinstance(symbol, torch.SymInt):
        symbol.node.shape_env.ignorable_fresh_unbacked_symbols.append(symbol.node._expr)
    return symbol


def fix_if_tiny(size: int) -> None:
    """Make the graph specific to this size now, if it is so small that tracing the backward pass may do so.

    By then torch has counted the dynamic sizes of the outputs, and would rebuild a wrapper from the wrong numbers.
    """
    if isinstance(size, torch.SymInt) and size.node.hint is not None:
        limit = 2 if size.node.expr.is_Symbol else 1  # an input's size is 1 after a shift
        if size.node.hint <= limit:
            operator.index(size)


def expect_varying(cls: type, axes_of: Callable[[Any], Iterable[tuple[torch.Tensor, Iterable[int]]]]) -> None:
    """Have the compiler take these axes of a wrapper, and of its inner tensors, as dynamic at first sight.

    It asks the wrapper first, which marks the others then, so eager code pays nothing. `dynamic=False` prevails.
    """
    # From torch 2.13 on, the older mark would make a graph specific to marked tensors.
    mark = "_dynamo_weak_dynamic_indices" if torch.__version__ < "2.13" else "_dynamo_propagated_dynamic_indices"

    class Marker:  # unlike a property, it gives way to the mark that it sets
        def __get__(self, wrapper: Any, owner: type | None = None) -> set[int]:
            can_compile = wrapper is not None and _is_dynamo_loaded() and not compiler_names.missing
            if not (can_compile and compiler_names.dynamo_config.automatic_dynamic_shapes):
                return set()
            for tensor, axes in axes_of(wrapper):
                vars(tensor).setdefault(mark, set()).update(axes)
            return vars(wrapper)[mark]  # type: ignore[no-any-return]

    setattr(cls, mark, Marker())


def compilation_of(tensor: Any) -> object | None:
    """The fake mode, which all of Dynamo's fake tensors in one compilation share; None for any other tensor."""
    return tensor.fake_mode if type(tensor) is FakeTensor else None


def is_compiler_asking() -> bool:
    """Whether a compilation is under way on this thread, which may be looking at real tensors."""
    return compiler_names.current_compile_context() is not None


def is_lowered(tensor: torch.Tensor) -> bool:
    """Whether a backend is tracing it down to ATen's operators, after Dynamo."""
    return isinstance(tensor, compiler_names.FunctionalTensor)


def is_inductor_asking() -> bool:
    return "torch._inductor.compile_fx" in (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))


def compiled_node() -> Any:
    """The autograd node of the compiled graph whose outputs the caller is rebuilding, or None if it has no history."""
    if compiler_names.missing or not _is_dynamo_loaded():
        return None
    frame = sys._getframe(1)
    for _ in range(_FRAMES_TO_NODE):
        if frame.f_code.co_name == "forward" and frame.f_code.co_filename == compiler_names.runtime_wrappers_file:
            return frame.f_locals.get("ctx")  # the Function that refuses a second derivative has none
        frame = frame.f_back or frame
    return None


def outputs_of_kind(node: Any, kind: type) -> list[int]:
    """Which outputs of a compiled graph's node are instances of this tensor subclass."""
    metas = node._forward_cls.metadata.subclass_fw_graph_out_meta
    return [place for place, meta in enumerate(metas) if issubclass(getattr(meta, "original_subclass_type", int), kind)]


def filter_gradients(node: Any, filters: Mapping[int, Callable[[Any], torch.Tensor]]) -> None:
    """Pass the gradients of these outputs of a Function, or None, through their filters. A hook cannot replace None."""

    def filtered(node: Any, grads: Sequence[Any]) -> Iterator[Any]:
        for place, (output, grad) in enumerate(zip(node._input_metadata, grads, strict=True)):
            if place in filters:
                yield filters[place](grad) if output.shape else None  # one without history has no shape
            else:
                yield torch.zeros(output.shape, dtype=output.dtype, device=output.device) if grad is None else grad

    # These ask for the node, since holding it would make a cycle.
    def apply(*grads: Any) -> Any:
        node: Any = torch._C._current_autograd_node()
        return type(node).apply(node, *filtered(node, grads))

    def apply_boxed(grads: list[Any]) -> Any:
        node: Any = torch._C._current_autograd_node()
        grads[:] = filtered(node, grads)
        return type(node).apply_boxed(node, grads)

    run_eagerly(apply)
    run_eagerly(apply_boxed)
    node.set_materialize_grads(False)
    node.apply, node.apply_boxed = apply, apply_boxed


def is_misplaced(tensor: torch.Tensor) -> bool:
    """Whether Inductor might hand a registered op the wrong memory to edit for this tensor, made in its graph.

    It may drop a copy, and edit the source. It takes a view's offset for 0 if that depends on a dynamic size, and
    before torch 2.13 adds the base's offset twice.
    """
    if type(tensor) is not FunctionalTensor:
        return False
    if (base := compiler_names.get_base(tensor)) is None:
        return _may_be_copy(tensor)
    is_added_twice = torch.__version__ < "2.13" and base.storage_offset() != 0
    return isinstance(tensor.storage_offset(), torch.SymInt) or bool(is_added_twice) or _may_be_copy(base)


def _may_be_copy(tensor: Any) -> bool:
    """Whether the traced operator that made `tensor` had an operand of its shape."""
    mode = compiler_names.get_proxy_mode()
    slot = None if mode is None else compiler_names.get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    operands = [] if slot is None else [node.meta.get("val") for node in slot.proxy.node.all_input_nodes]
    return any(torch.is_tensor(x) and known_equal(x.shape, tensor.shape) for x in operands)


def _graph_manager(tensor: torch.Tensor) -> Any:
    """What runs the CUDA graphs of `torch.compile(mode="reduce-overhead")` on this tensor's device, or None."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not tensor.is_cuda or not torch._C._is_key_in_tls("tree_manager_containers"):
        return None
    return trees.get_manager(tensor.get_device(), create_if_none_exists=False)


def is_warming_up(tensor: torch.Tensor) -> bool:
    """Whether new memory may come from the pool of the compiler's CUDA graphs, which reuses all that is kept."""
    try:
        manager = _graph_manager(tensor)
        return manager is not None and manager.stream.cuda_stream == stream_of(tensor)
    except AttributeError:  # a name has moved, and eager code is right without its caches
        return True


def is_replay_output(tensor: torch.Tensor) -> bool:
    """Whether this may be an output of the compiler's CUDA graphs, which each replay fills and returns again."""
    try:
        manager = _graph_manager(tensor)
        return manager is not None and not torch._C._has_Standard_Deleter(tensor.untyped_storage()._cdata)
    except AttributeError:  # as above
        return True


def example_of(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo got from this node."""
    return node.meta.get("example_value")


def runs_subgraph(node: torch.fx.Node) -> bool:
    """Whether this is a checkpoint, an autograd Function, a `cond` or the like."""
    return isinstance(node.target, compiler_names.HigherOrderOperator)


def hint_of(number: Any) -> Any:
    """The value of a symbolic number in the example. One that depends on data gets a value that fits nothing else."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return number
    return 2**31 - 1 if number.node.hint is None else number.node.hint


def read_as_node(tx: Any, tensor: Any, method: str, *args: int) -> Any:
    """Dynamo's variable for `tensor.size(dim)` or `tensor.numel()`: a node, even where it would fold a constant."""
    value = getattr(example_of(tensor.as_proxy().node), method)(*args)
    if type(value) is int:
        value = torch.SymInt(compiler_names.SymNode(compiler_names.Integer(value), tx.output.shape_env, int, value))
    proxy = tx.output.create_proxy("call_method", method, (tensor.as_proxy(), *args), {})
    return compiler_names.SymNodeVariable.create(tx, proxy, value)


def wrap_attribute(builder: Any, value: Any, name: str, *guarded: str) -> Any:
    """Dynamo's variable for an attribute of an input, which takes that input's place."""
    source, guards = builder.source, compiler_names.GuardBuilder
    compiler_names.install_guard(
        source.make_guard(guards.TYPE_MATCH),
        *(compiler_names.AttrSource(source, other).make_guard(guards.EQUALS_MATCH) for other in guarded),
    )
    variable = type(builder)(builder.tx, compiler_names.AttrSource(source, name))(getattr(value, name)).realize()
    variable.source = source  # what a frame passes on is the input itself
    return variable


def skip_frame(reason: str) -> None:
    """Have Dynamo leave the frame that it is tracing to run eagerly, or raise under `fullgraph`."""
    hints = ["Compile without fullgraph, or move this code out of the compiled function."]
    kind = "jagged: a size for each row"
    compiler_names.unimplemented(gb_type=kind, context="", explanation=reason, hints=hints, skip_frame=True)


def is_folding_shape() -> bool:
    """Whether the caller's caller is Dynamo's `torch.numel`, or its loop over a tensor."""
    return sys._getframe(2).f_code.co_name in ("handle_numel", "unpack_var_sequence")
