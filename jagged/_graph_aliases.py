"""Keep what shares memory with a wrapper sharing it across the edges of a compiled graph.

The compiler takes a wrapper for independent of every other tensor, so an edit would not pass between them. Views that
a graph returns are therefore taken after it, eagerly, from their bases. Where that is not enough, the graph runs as
it was traced, without the compiler.
"""

import collections
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from jagged import _compiler, _graph_inputs, _lost_edits, _torch
from jagged._bridge import root_values
from jagged._compiler import example_of
from jagged._constructors import from_lengths
from jagged._origin import Origin
from jagged._tensor import JaggedTensor
from jagged._wrapper import Wrapper


class _CannotCompile(Exception):
    """Says what the graph does that the compiler would get wrong."""


class _Call(NamedTuple):
    op: str
    target: Any
    args: Any
    kwargs: Any


def _prepare(module: fx.GraphModule, inputs: Sequence[Any], edited: Collection[fx.Node]) -> _compiler.Finish:
    try:
        _require_edited_inputs_alone(module.graph, inputs, edited)
        _require_edited_inputs_attached(module.graph)
        epilogue = _move_views_out(module)
    except _CannotCompile as reason:
        warnings.warn(f"a graph runs uncompiled, as it {reason}", stacklevel=1)
        return lambda compile_graph: module
    if epilogue is None:
        return lambda compile_graph: compile_graph()
    return lambda compile_graph: functools.partial(_run_both, compile_graph(), epilogue)


def _run_both(compiled: Callable[..., Any], epilogue: fx.GraphModule, *inputs: Any) -> Any:
    return epilogue.forward(*inputs, *compiled(*inputs))


def _memory_of(tensor: torch.Tensor) -> int | None:
    """A slice that had to be copied counts as part of its base."""
    return _torch.storage_id(root_values(tensor) if isinstance(tensor, JaggedTensor) else Wrapper._plain(tensor))


def _require_edited_inputs_alone(graph: fx.Graph, inputs: Sequence[Any], edited: Collection[fx.Node]) -> None:
    holders, edited_memories = collections.defaultdict(list), set()
    for node, real in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if not isinstance(real, torch.Tensor):
            continue
        parts = [(real, node in edited)]
        if isinstance(real, Wrapper):
            stand_ins = _graph_inputs.inner_tensors(example_of(node))
            parts += zip(_graph_inputs.inner_tensors(real), map(_graph_inputs.was_edited, stand_ins), strict=True)
        for memory in {_memory_of(part) for part, _ in parts}:
            holders[memory].append(real)
        edited_memories |= {_memory_of(part) for part, was_edited in parts if was_edited}
    for memory in edited_memories - {None}:
        if len(holders[memory]) > 1 and any(isinstance(holder, Wrapper) for holder in holders[memory]):
            raise _CannotCompile(
                "edits memory that it is given both in a JaggedTensor and in another tensor; "
                "take the view within the graph, or use the out-of-place operator"
            )


def _require_edited_inputs_attached(graph: fx.Graph) -> None:
    """Torch would return the edited input to autograd, and expect a padded gradient for it."""
    inputs = map(example_of, graph.find_nodes(op="placeholder"))
    wrappers = (x for x in inputs if isinstance(x, Wrapper) and x.requires_grad)
    tracked = {_memory_of(x) for x in wrappers if _graph_inputs.was_edited(x._values)}
    for node in graph.nodes if tracked and torch.is_grad_enabled() else ():
        if _name_of(node) in ("detach", "_get_data_attr") and _memory_of(example_of(node)) in tracked:
            raise _CannotCompile("edits and detaches a JaggedTensor that needs a gradient; edit it under no_grad()")


def _shared_at_edges(graph: fx.Graph, outputs: Sequence[fx.Node]) -> Iterator[Collection[fx.Node]]:
    """For each memory that a wrapper holds and the caller reaches in two ways, the nodes that hold it, in order.

    So too for dense outputs that share memory and need gradients, which torch refuses beside any wrapper.
    """
    results = [(node, x) for node in graph.nodes for x in _torch.tree_leaves(example_of(node)) if torch.is_tensor(x)]
    slices = (x for _, x in results if isinstance(x, JaggedTensor) and isinstance(x._origin, Origin))
    base_of = {_torch.storage_id(x._values): _memory_of(x) for x in slices}
    holders: dict[int | None, dict[fx.Node, None]] = collections.defaultdict(dict)
    wrapped = set()
    for node, tensor in results:
        memory = base_of.get(_memory_of(tensor), _memory_of(tensor))
        holders[memory][node] = None
        if isinstance(tensor, Wrapper):
            wrapped.add(memory)
    for memory, nodes in holders.items():
        returned = [example_of(node) for node in outputs if node in nodes]
        is_given = any(node.op == "placeholder" for node in nodes)
        if memory in wrapped:
            is_shared = len(returned) + is_given > 1
        else:
            is_shared = not is_given and sum(torch.is_tensor(x) and x.requires_grad for x in returned) > 1
        if is_shared and memory is not None:
            yield nodes


def _views_among(nodes: Collection[fx.Node]) -> Iterator[tuple[fx.Node, _Call]]:
    """Those of one memory's nodes that come from another of them, each with a call that gives it again."""
    first_to_give: dict[int, fx.Node] = {}
    bases = set()
    for node in nodes:
        base = next((operand for operand in node.all_input_nodes if operand in bases), None)
        if base is not None and (_compiler.runs_subgraph(node) or _torch.edits_form(_name_of(node))):
            raise _CannotCompile(f"returns a JaggedTensor's memory that has passed through {_name_of(node)}")
        if (first := first_to_give.setdefault(id(example_of(node)), node)) is not node:  # as after an edit
            yield node, _Call("call_function", _unchanged, (first,), {})
        elif base is not None and node.target in (JaggedTensor, from_lengths):  # these would read the device
            yield node, _Call("call_method", "with_values", (node, base), {})
        elif base is not None:
            if any(_is_edited_index(operand) for operand in node.all_input_nodes if operand not in nodes):
                raise _CannotCompile("returns a view of a JaggedTensor's memory, and edits the tensor that chose it")
            yield node, _call_of(node)
        if base is not None or torch.is_tensor(example_of(node)):
            bases.add(node)


def _columns(graph: fx.Graph, outputs: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, _Call]]:
    """Nodes such as `x[:, 0]`, if the caller has `x`, each with a call after which an edit of it is reported."""
    jagged = {node: x for node in graph.nodes if isinstance(x := example_of(node), JaggedTensor)}
    unseen = {_memory_of(x) for node, x in jagged.items() if node.op == "placeholder" or node in outputs}
    for base, x in jagged.items():
        if _memory_of(x) in unseen:
            unseen.remove(_memory_of(x))
            for node in graph.nodes:
                if _lost_edits.is_watched(root_values(x), example_of(node)):
                    yield node, _Call("call_function", _watched, (node, base), {})


def _watched(column: torch.Tensor, base: JaggedTensor) -> torch.Tensor:
    return _lost_edits.watch(root_values(base), column)


def _is_edited_index(node: fx.Node) -> bool:
    index = example_of(node)
    return (
        _compiler.compilation_of(index) is not None and not index.is_floating_point() and _torch.version_of(index) > 0
    )


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _call_of(node: fx.Node) -> _Call:
    return _Call(node.op, node.target, node.args, node.kwargs)


def _require_repeatable(node: fx.Node, call: _Call) -> None:
    origin = getattr(example_of(node), "_origin", None)
    if isinstance(origin, Origin) and _torch.version_of(origin.values) > 0:  # which its base may not have had
        raise _CannotCompile("returns a slice that it has edited, and the base of that slice")
    is_torchs = inspect.isbuiltin(call.target) or str(getattr(call.target, "__module__", "")).startswith("torch.")
    if not (call.op == "call_method" or is_torchs or call.target in (_unchanged, _watched)):
        raise _CannotCompile(f"returns a view of a JaggedTensor's memory that {_name_of(node)} has taken")


def _move_views_out(module: fx.GraphModule) -> fx.GraphModule | None:
    """Have the graph return bases. The result makes its former outputs from its inputs and its new outputs."""
    graph = module.graph
    (end,) = graph.find_nodes(op="output")
    outputs = end.all_input_nodes
    views = dict(_columns(graph, outputs))
    for nodes in _shared_at_edges(graph, outputs):
        views.update(_views_among(nodes))
    if views.keys().isdisjoint(outputs):
        return None

    needed, repeated = set(outputs), {}
    returned: list[fx.Node] = []
    for node in reversed(graph.nodes):
        is_shape = isinstance(example_of(node), torch.Size)  # which a graph cannot return
        if node.target is _torch.set_grad_mode or (node in needed and (node in views or is_shape)):
            needed.discard(node)
            call = repeated[node] = views.get(node) or _call_of(node)
            _require_repeatable(node, call)
            fx.map_arg((call.args, call.kwargs), needed.add)
        if node in needed and node.op != "placeholder":
            returned.insert(0, node)

    epilogue = fx.Graph()
    copies = {node: epilogue.placeholder(node.name) for node in (*graph.find_nodes(op="placeholder"), *returned)}
    if any(node.target is _torch.set_grad_mode for node in repeated):  # the graph has left its last mode set
        epilogue.call_function(_torch.set_grad_mode, (torch.is_grad_enabled(),))
    for node, (op, target, args, kwargs) in reversed(repeated.items()):
        copies[node] = epilogue.create_node(op, target, *fx.map_arg((args, kwargs), copies.__getitem__))
    epilogue.output(fx.map_arg(end.args[0], copies.__getitem__))
    end.args = (tuple(returned),)
    module.recompile()
    return fx.GraphModule({}, epilogue)


_compiler.prepare_graphs_with(Wrapper, _prepare)
