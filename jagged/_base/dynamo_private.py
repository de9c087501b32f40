"""The private APIs of `torch.compile` that the package relies on. `tests/test_compile*.py` pin their behaviour."""

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch._aot_autograd import runtime_wrappers
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from jagged._base.torch_private import stream_of

# Makes what Dynamo runs for a graph, given a function that compiles the graph.
Finish = Callable[[Callable[[], Any]], Any]

_FRAMES_TO_NODE = 12
assume = torch._check
is_packed = torch._prims_common.is_contiguous_or_false  # `is_contiguous`, for sizes that a compiler cannot know


def assume_equal(first: int, second: int) -> None:
    """Tell a compiler what it may be unable to see, as of the totals of two slices. Its graph checks it."""
    if type(first) is not int or type(second) is not int:
        assume(first == second)


def known_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether these sizes are equal for every input of a graph. Unlike `==`, it adds no guard."""
    return statically_known_true(sym_eq(first, second))


def read_size(size: torch.Tensor) -> Any:
    """The value of a compiler's stand-in, as a size. The operator that reads it need not show it in its result."""
    symbol: Any = size.item()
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
    """Have the compiler take these axes of a wrapper, and of the tensors within it, as dynamic at first sight.

    It asks the wrapper first, which marks the others then, so eager code pays nothing. `dynamic=False` prevails.
    """
    # From torch 2.13 on, the older mark would make a graph specific to marked tensors.
    mark = "_dynamo_weak_dynamic_indices" if torch.__version__ < "2.13" else "_dynamo_propagated_dynamic_indices"

    class Marker:  # unlike a property, it gives way to the mark that it sets
        def __get__(self, wrapper: Any, owner: type | None = None) -> set[int]:
            if wrapper is None or not torch._dynamo.config.automatic_dynamic_shapes:
                return set()
            for tensor, axes in axes_of(wrapper):
                vars(tensor).setdefault(mark, set()).update(axes)
            return vars(wrapper)[mark]  # type: ignore[no-any-return]

    setattr(cls, mark, Marker())


def compilation_of(tensor: torch.Tensor) -> object | None:
    """What all of Dynamo's stand-ins in one compilation share, if this is one."""
    return tensor.fake_mode if type(tensor) is FakeTensor else None


def is_compiler_asking() -> bool:
    """Whether a compilation is under way on this thread, which may be looking at real tensors."""
    return torch._guards.CompileContext.try_get() is not None


def compiled_node() -> Any:
    """The autograd node of the compiled graph whose outputs the caller is rebuilding, or None if it has no history."""
    frame = sys._getframe(1)
    for _ in range(_FRAMES_TO_NODE):
        if frame.f_code.co_name == "forward" and frame.f_code.co_filename == runtime_wrappers.__file__:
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
    if (base := get_base(tensor)) is None:
        return _may_be_copy(tensor)
    is_added_twice = torch.__version__ < "2.13" and base.storage_offset() != 0
    return isinstance(tensor.storage_offset(), torch.SymInt) or bool(is_added_twice) or _may_be_copy(base)


def _may_be_copy(tensor: FunctionalTensor) -> bool:
    """Whether the traced operator that made `tensor` had an operand of its shape."""
    mode = get_proxy_mode()
    slot = None if mode is None else get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    operands = [] if slot is None else [node.meta.get("val") for node in slot.proxy.node.all_input_nodes]
    return any(torch.is_tensor(x) and known_equal(x.shape, tensor.shape) for x in operands)


def _graph_manager(tensor: torch.Tensor) -> Any:
    """What runs the CUDA graphs of `torch.compile(mode="reduce-overhead")` on this tensor's device, or None."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not tensor.is_cuda or not torch._C._is_key_in_tls("tree_manager_containers"):
        return None
    return trees.get_manager(tensor.get_device(), create_if_none_exists=False)


def is_warming_up(tensor: torch.Tensor) -> bool:
    """Whether new memory comes from the pool of the compiler's CUDA graphs, which hands out again all that is kept."""
    manager = _graph_manager(tensor)
    return manager is not None and manager.stream.cuda_stream == stream_of(tensor)


def is_replay_output(tensor: torch.Tensor) -> bool:
    """Whether this may be an output of the compiler's CUDA graphs, which each replay fills and returns again."""
    return _graph_manager(tensor) is not None and not torch._C._has_Standard_Deleter(tensor.untyped_storage()._cdata)


def example_of(node: torch.fx.Node) -> Any:
    """The stand-in that Dynamo got from this node."""
    return node.meta.get("example_value")


def runs_subgraph(node: torch.fx.Node) -> bool:
    """Whether this is a checkpoint, an autograd Function, a `cond` or the like."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _holds(graph: torch.fx.Graph, subclass: type[torch.Tensor]) -> bool:
    return any(isinstance(example, subclass) for example in tree_leaves(list(map(example_of, graph.nodes))))


def _remove_unused_but_inner_sizes(output: OutputGraph, subclass: Any) -> None:
    """Keep the sizes of the tensors within a wrapper, such as its total, among the graph's arguments.

    Dynamo would drop them, but what follows takes every symbolic size for an argument. Inductor's caches keep guards
    only on those, so a kernel with 32-bit indices would serve any total; and CUDA graphs are told apart by them.
    """
    inputs = {node: example_of(node) for node in output.graph.find_nodes(op="placeholder")}
    wrappers = [example for node, example in inputs.items() if isinstance(example, subclass) and node.users]
    symbols = free_symbols([getattr(each, name) for each in wrappers for name in each.__tensor_flatten__()[0]])
    sizes = [node for node, size in inputs.items() if isinstance(size, torch.SymInt) and size.node.expr in symbols]
    user = output.graph.call_function(tuple, (sizes,))
    OutputGraph.remove_unused_graphargs(output)
    output.graph.erase_node(user)


def prepare_graphs_with(
    subclass: type[torch.Tensor],
    prepare: Callable[[torch.fx.GraphModule, Sequence[Any], Collection[torch.fx.Node]], Finish],
) -> None:
    """Before the back end, `prepare` gets each graph that holds such a tensor, its inputs, and those that it edits."""
    hand_over = OutputGraph.compile_and_call_fx_graph

    @functools.wraps(hand_over)
    def compile_and_call_fx_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.export or not _holds(self.graph, subclass):
            return hand_over(self, *args, **kwargs)
        # The versions match the inputs only now, as the unused ones are about to go.
        tensors = [node for node in self.graph.find_nodes(op="placeholder") if torch.is_tensor(example_of(node))]
        versions = zip(tensors, self.root_tracer._input_versions_at_beginning, strict=True)
        edited = {node for node, version in versions if example_of(node)._version != version}
        finishes: dict[torch.fx.GraphModule, Finish] = {}  # `mark_dynamic(specialize_on=...)` compiles one again

        def call_user_compiler(module: torch.fx.GraphModule, inputs: Any) -> Any:
            if module not in finishes:
                finishes[module] = prepare(module, inputs, edited)
            return finishes[module](lambda: OutputGraph.call_user_compiler(self, module, inputs))

        self.call_user_compiler = call_user_compiler
        self.remove_unused_graphargs = functools.partial(_remove_unused_but_inner_sizes, self, subclass)
        return hand_over(self, *args, **kwargs)

    OutputGraph.compile_and_call_fx_graph = compile_and_call_fx_graph  # type: ignore[method-assign]


def keep_graphs_whole_under_ddp(subclass: type[torch.Tensor]) -> None:
    """Stop the compiler from cutting a graph at DistributedDataParallel's buckets if it holds such a tensor.

    It would compile each later piece for the tensor's inner tensors, and then call it with the tensor itself.
    """
    cut_and_compile = DDPOptimizer.compile_fn

    @functools.wraps(cut_and_compile)
    def compile_fn(self: DDPOptimizer, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if _holds(module.graph, subclass):
            return self.backend_compile_fn(module, *args, **kwargs)
        return cut_and_compile(self, module, *args, **kwargs)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[method-assign, assignment]


def run_eagerly(method: Any) -> None:
    """After a graph break, keep Dynamo out of `method` and all that it calls, at no cost to a call."""
    set_code_exec_strategy(method.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
