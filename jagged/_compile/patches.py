"""Every global change that the package makes to torch. Each leaves calls on dense tensors as they were.

| Patched                                 | When                     | Why                                          |
| --------------------------------------- | ------------------------ | -------------------------------------------- |
| `autograd.Function.apply`               | On import                | A subclass gets no hook around a Function    |
| How `assert_close` reads a number       | On import                | It would not take a ragged size for an `int` |
| What `torch.load` may build             | On import                | A ragged size is saved as a call of `int`    |
| The call of autograd's engine           | On import                | Sizes are watched there; the thread it takes |
| `TracingContext.__init__`               | On import                | To do the rest without loading Dynamo sooner |
| Dynamo's `allow_in_graph` list          | At the first compilation | Dynamo cannot trace the constructors         |
| `OutputGraph.compile_and_call_fx_graph` | At the first compilation | Aliases, the total's guards, DDP's buckets   |
| How Dynamo reads sizes and makes nodes  | At the first compilation | To follow a ragged size through the graph    |
| How Dynamo takes an input               | At the first compilation | It may be such a size, or a table            |
| Whether Dynamo is in a mode             | At the first compilation | Ours has nothing to add to a graph           |
| `CausalBias._dispatch`                  | At the first compilation | Dynamo skips our `__torch_function__` for it |
| Inductor's joint and post-grad passes   | At the first compilation | To fuse our ops with their neighbours        |
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagged._api.tokenwise import apply_function, is_declared_function
from jagged._base import autograd_thread, compiler_names, dynamo_private, torch_private
from jagged._base.dynamo_private import example_of
from jagged._compile import aliases, exported_sizes, fusion  # noqa: F401  (exported_sizes registers a rule)
from jagged._compile.sizes import GraphSizes, skip_frame
from jagged._replay.graph import awaiting_backward
from jagged._rules.nn.attention import attend_with_causal_bias
from jagged._tensor import custom_functions, graph_inputs, sizes, watch
from jagged._tensor.shapes import is_model
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper

_SIZES = "jagged_sizes"  # an attribute of Dynamo's graph


@functools.cache
def apply() -> None:
    """Patch autograd now, and the compiler when it first runs."""
    _patch_function_apply()
    _patch_exact_integers()
    _patch_backward_engine()
    _patch_tracing_context()
    if dynamo_private.is_compiler_asking():  # imported by a function that Dynamo is tracing
        _patch_compiler()


def _patch_function_apply() -> None:
    """Torch takes a JaggedTensor in a custom Function for a padded tensor, and calls no hook that could correct it.

    Up to torch 2.13 the patch lies on a base class, so it also reaches an `apply` that was bound before the import.
    Later, `Function.apply` is C++ itself and passes that class by.
    """
    base = torch_private.FunctionBase
    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_declared_function(function, (*args, *kwargs.values()) if kwargs else args):
            return apply_function(function, args, kwargs)
        result = super(base, function).apply(*args, **kwargs)
        custom_functions.after_apply(function, (*args, *kwargs.values()) if kwargs else args, result)
        return result

    dynamo_private.run_eagerly(apply, recursive=False)
    for helper in (custom_functions.after_apply, is_declared_function, apply_function):
        dynamo_private.run_eagerly(helper)
    (base if is_python else torch.autograd.Function).apply = classmethod(apply)  # type: ignore[method-assign]


def _patch_exact_integers() -> None:
    """A ragged axis's size is a subclass of `int`, and these two go by the exact type."""
    torch.serialization.add_safe_globals([int])
    if (pair := torch_private.number_pair()) is None:
        return
    original = pair._to_number

    def to_number(self: Any, number: Any, **options: Any) -> Any:
        return original(
            self, int(number) if isinstance(number, int) and type(number) in sizes.KINDS else number, **options
        )

    pair._to_number = to_number


def _patch_backward_engine() -> None:
    """Torch takes a mode off the stack while it handles `backward`, but a checkpoint or a Function may use a size.

    And handing a backward pass to the GPU's thread can take as long as all else in a small step.
    """

    def with_mode(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            stays = autograd_thread.stays(bool(awaiting_backward))
            if not (stays or watch.leases):
                return run(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                if stays:
                    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                if watch.leases:
                    stack.enter_context(watch.restored())
                return run(*args, **kwargs)

        dynamo_private.run_eagerly(run_backward, recursive=False)
        return run_backward

    torch_private.wrap_backward_engine(with_mode)


def _patch_tracing_context() -> None:
    """Dynamo is slow to load. It makes a TracingContext before it traces anything, and that class loads with torch."""
    if (context := compiler_names.TracingContext) is None:
        return
    original = context.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _patch_compiler()
        original(self, *args, **kwargs)

    context.__init__ = __init__


@functools.cache
def _patch_compiler() -> None:
    """If a name is missing, dense graphs compile unpatched, and `Wrapper` refuses to be traced."""
    dynamo_private.flush_allow_in_graph()
    compiler_names.load_all()
    if not compiler_names.missing:
        _patch_output_graph()
        _patch_size_reads()
        _patch_inputs()
        _patch_mode_tracing()
        _patch_causal_bias()
        _patch_inductor()


def _patch_inductor() -> None:
    """Inductor's own hooks for passes are the user's, and in torch 2.13 each thread has its own."""
    if not compiler_names.load_inductor():
        return

    def preceded(passes: Callable[..., Any], ours: str) -> Callable[..., Any]:
        @functools.wraps(passes)
        def run(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            getattr(fusion, ours)(module)
            return passes(module, *args, **kwargs)

        return run

    compiler_names.compile_fx.joint_graph_passes = preceded(compiler_names.joint_graph_passes, "before_partition")
    compiler_names.compile_fx.post_grad_passes = preceded(compiler_names.post_grad_passes, "after_partition")


def _patch_output_graph() -> None:
    """Adjust each graph that holds a wrapper on its way from Dynamo to the backend. Torch has no hook there."""
    original = compiler_names.compile_and_call_fx_graph

    @functools.wraps(original)
    def compile_and_call_fx_graph(output: Any, tx: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(output, _SIZES):
            _sizes_in(output).finish([variable.as_proxy().node for variable in results])
        examples = torch_private.tree_leaves([example_of(node) for node in output.graph.nodes])
        if not output.export and any(isinstance(example, Wrapper) for example in examples):
            _keep_aliases(output)
            _keep_whole_under_ddp(output)
            output.remove_unused_graphargs = functools.partial(_remove_unused_but_inner_sizes, output)
        return original(output, tx, results, *args, **kwargs)

    compiler_names.OutputGraph.compile_and_call_fx_graph = compile_and_call_fx_graph


def _sizes_in(output: Any) -> GraphSizes:
    return vars(output).setdefault(_SIZES, GraphSizes())  # type: ignore[no-any-return]


def _patch_size_reads() -> None:
    """Each read of a ragged size becomes a node, and each node after the first such read is noted."""
    variable, tracer = compiler_names.TensorVariable, compiler_names.SubgraphTracer
    call_method, shape, create_proxy = variable.call_method, compiler_names.shape_attribute, tracer.create_proxy

    def sizes_of(tensor: Any, tx: Any) -> dict[int, Any]:
        node = tensor.as_proxy().node
        may_have_any = hasattr(tx.output, _SIZES) or isinstance(example_of(node), Wrapper)
        return _sizes_in(tx.output).sizes_of(node) if may_have_any and is_model(tx.f_code) else {}

    def declared(tx: Any, size: Any, value: Any) -> Any:
        _sizes_in(tx.output).declare(size.as_proxy().node, value)
        return size

    def read(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in ("size", "numel", "nelement") or not (known := sizes_of(tensor, tx)):
            return call_method(tensor, tx, name, args, kwargs)
        node = tensor.as_proxy().node
        if name != "size":
            return declared(tx, dynamo_private.read_as_node(tx, tensor, name), _sizes_in(tx.output).count_of(node))

        def size(dim: int) -> Any:
            if dim in known:
                return declared(tx, dynamo_private.read_as_node(tx, tensor, name, dim), known[dim])
            return call_method(tensor, tx, name, [compiler_names.ConstantVariable.create(dim)], {})

        dims, dim = range(example_of(node).dim()), compiler_names.guard_if_dyn([*args, *kwargs.values(), None][0])
        return compiler_names.SizeVariable([*map(size, dims)]) if dim is None else size(dims[dim])

    def valid_size(tensor: Any) -> bool:
        """Dynamo takes a static shape for constants without a read, in `torch.numel` and in loops."""
        is_asked = dynamo_private.is_folding_shape()
        return is_static(tensor) and not (is_asked and sizes_of(tensor, tensor.proxy.tracer.output_graph.current_tx))

    def noting(self: Any, kind: str, target: Any, args: Any, kwargs: Any, *others: Any, **options: Any) -> Any:
        proxy = create_proxy(self, kind, target, args, kwargs, *others, **options)
        if str(getattr(target, "__module__", "")).startswith("torch.masked") and any(
            isinstance(example_of(node), Wrapper) for node in proxy.node.all_input_nodes
        ):
            skip_frame(f"torch.masked.{target.__name__} reads the size of a ragged axis where Dynamo does not look")
        if hasattr(self.output_graph, _SIZES):
            getattr(self.output_graph, _SIZES).note(proxy.node, args, kwargs)
        return proxy

    def evaluate(number: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(output := number.proxy.tracer.output_graph, _SIZES):
            _sizes_in(output).require_plain(number.proxy.node)
        return evaluate_expr(number, *args, **kwargs)

    evaluate_expr, compiler_names.SymNodeVariable.evaluate_expr = compiler_names.evaluate_expr, evaluate
    is_static, variable.valid_size = compiler_names.valid_size, valid_size
    variable.call_method, tracer.create_proxy = read, noting
    variable.method_attr_shape = lambda x, tx: read(x, tx, "size", [], {}) if sizes_of(x, tx) else shape(x, tx)


def _patch_inputs() -> None:
    """A table enters a graph as a plain tensor with labels, and `B` as an integer. Nothing else of their kinds can."""
    original = compiler_names.wrap_input

    def wrap(builder: Any, value: Any) -> Any:
        if type(value) is Table:
            variable = dynamo_private.wrap_attribute(builder, value, "_for_graph", "_ragged_dims")
            _sizes_in(builder.tx.output).declare_table(variable.as_proxy().node, value._ragged_dims)
            return variable
        if type(value) is sizes.BatchSize:
            return dynamo_private.wrap_attribute(builder, value, "real")
        kinds = {*map(type, sizes.leaves_of([value]) if type(value) in (torch.Size, slice, tuple) else [value])} - {
            sizes.BatchSize
        }
        if not kinds.isdisjoint({*sizes.KINDS, PerRow}):
            skip_frame(f"the input {builder.source.name} came from the size of a ragged axis")
        return original(builder, value)

    compiler_names.VariableBuilder._wrap = wrap


def _patch_mode_tracing() -> None:
    """A size that is alive outside leaves our mode on the stack. Dynamo would trace it, and all else in another way."""

    def is_in_mode(state: Any) -> bool:
        return any(getattr(mode, "value", None) is not watch.MODE for mode in state.mode_stack)

    compiler_names.TorchFunctionState.in_torch_function_mode = is_in_mode


def _keep_aliases(output: Any) -> None:
    """The backend takes a wrapper for independent of all that shares its memory, so `aliases` sees the graph first."""
    # The versions match the inputs only now, as the unused ones are about to go.
    tensors = [node for node in output.graph.find_nodes(op="placeholder") if torch.is_tensor(example_of(node))]
    versions = zip(tensors, output.root_tracer._input_versions_at_beginning, strict=True)
    edited = {node for node, version in versions if torch_private.version_of(example_of(node)) != version}
    finishes: dict[fx.GraphModule, aliases.Finish] = {}  # `mark_dynamic(specialize_on=...)` compiles one again

    def call_user_compiler(module: fx.GraphModule, inputs: Any) -> Any:
        if module not in finishes:
            finishes[module] = aliases.prepare(module, inputs, edited)
        return finishes[module](lambda: compiler_names.call_user_compiler(output, module, inputs))

    output.call_user_compiler = call_user_compiler


def _keep_whole_under_ddp(output: Any) -> None:
    """Dynamo would split the graph at DDP's buckets, compile each later part for the inner tensors of a wrapper, and
    then call it with the wrapper itself.
    """
    splitter = getattr(output.compiler_fn, "__self__", None)
    if isinstance(splitter, compiler_names.DDPOptimizer):
        output.compiler_fn = splitter.backend_compile_fn


def _remove_unused_but_inner_sizes(output: Any) -> None:
    """Keep the sizes of a wrapper's inner tensors, such as its total, among the graph's arguments.

    Dynamo would drop them, but what follows takes every symbolic size for an argument. Inductor's caches keep guards
    only on those, so a kernel with 32-bit indices would serve any total; and CUDA graphs are told apart by them.
    """
    inputs = {node: example_of(node) for node in output.graph.find_nodes(op="placeholder")}
    wrappers = [example for node, example in inputs.items() if isinstance(example, Wrapper) and node.users]
    symbols = compiler_names.free_symbols([inner for x in wrappers for inner in graph_inputs.inner_tensors(x)])
    sizes = [node for node, size in inputs.items() if isinstance(size, torch.SymInt) and size.node.expr in symbols]
    user = output.graph.call_function(tuple, (sizes,))
    compiler_names.remove_unused_graphargs(output)
    output.graph.erase_node(user)


def _patch_causal_bias() -> None:
    """Dynamo hands attention with a CausalBias straight to that class, which goes by the bounds: if they are equal,
    it takes the lower right for the upper left. In eager code `JaggedTensor.__torch_function__` is asked first.
    """
    original = compiler_names.causal_bias_dispatch

    def dispatch(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(query, JaggedTensor) or isinstance(key, JaggedTensor) or isinstance(value, JaggedTensor):
            return attend_with_causal_bias(query, key, value, *args, **kwargs)
        return original(query, key, value, *args, **kwargs)

    compiler_names.CausalBias._dispatch = staticmethod(dispatch)
