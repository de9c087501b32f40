"""Keep what shares memory with a wrapper sharing it across the edges of a compiled graph.

The compiler takes a wrapper for independent of every other tensor, so an edit would not pass between them. Views that
a graph returns are therefore taken after it, eagerly, from their bases. Where that is not enough, the graph runs as
it was traced, without the compiler.
"""

import collections
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from jagged._api.constructors import from_lengths
from jagged._base import dynamo_private, torch_private
from jagged._base.dynamo_private import example_of
from jagged._tensor import copied_views, graph_inputs
from jagged._tensor.inplace import unseen_edit
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper
from jagged._tensor.write_back import Link


class _CannotCompile(Exception):
    """Says what the graph does that the compiler would get wrong."""


class _Call(NamedTuple):
    op: str
    target: Any
    args: Any
    kwargs: Any


# Makes what Dynamo runs for a graph, given a function that compiles the graph.
Finish = Callable[[Callable[[], Any]], Any]
# For each input that a graph edits, by position: whether it edits the input, and each of its inner tensors.
_Edits = dict[int, list[bool]]
_EDITS_AN_ALIAS = (
    "edits memory that it is given both in a JaggedTensor and in another tensor; "
    "take the view within the graph, or use the out-of-place operator"
)


def prepare(module: fx.GraphModule, inputs: Sequence[Any], edited: Collection[fx.Node]) -> Finish:
    """Rewrite one of Dynamo's graphs for the backend, given its inputs and the nodes of those that it edits."""
    _require_no_lost_edits(module.graph)
    edits = _edits_of_inputs(module.graph, edited)
    try:
        if _edits_an_alias(inputs, edits):
            raise _CannotCompile(_EDITS_AN_ALIAS)
        _require_edited_inputs_attached(module.graph)
        epilogue = _move_views_out(module)
    except _CannotCompile as reason:
        warnings.warn(f"a graph runs uncompiled, as it {reason}", stacklevel=1)
        return lambda compile_graph: module
    memories = [_memory_of(x) if torch.is_tensor(x := example_of(node)) else None for node in _outputs(module.graph)]

    def finish(compile_graph: Callable[[], Any]) -> Any:
        run = compile_graph()
        if len(set(memories) - {None}) > 1:
            run = functools.partial(_run_apart, run, memories)
        if edits:
            run = functools.partial(_run_edits, run, edits)
        return run if epilogue is None else functools.partial(_run_both, run, epilogue)

    return finish


def _outputs(graph: fx.Graph) -> Sequence[fx.Node]:
    return graph.find_nodes(op="output")[0].args[0]  # type: ignore[no-any-return]


def _require_no_lost_edits(graph: fx.Graph) -> None:
    """Eager code reports an edit of a column when its base is next read, but after the graph no trace of it is left."""
    for node in (*graph.find_nodes(op="placeholder"), *_outputs(graph)):
        if isinstance(x := example_of(node), JaggedTensor):
            copied_views.require_no_lost_edit(x)


def _run_apart(compiled: Callable[..., Any], memories: Sequence[int | None], *inputs: Any) -> list[Any]:
    """The compiler merges equal calls, so outputs that were traced with different `memories` may share one."""
    outputs, owners = list(compiled(*inputs)), dict[int | None, int]()
    for place, memory in enumerate(memories):
        if memory is not None and owners.setdefault(_memory_of(outputs[place]), memory) != memory:
            with torch.enable_grad():
                outputs[place] = outputs[place].clone()
    return outputs


def _run_edits(compiled: Callable[..., Any], edits: _Edits, *inputs: Any) -> Any:
    if _edits_an_alias(inputs, edits):  # torch has no guard on that
        raise RuntimeError(f"this graph was compiled for independent inputs, but now {_EDITS_AN_ALIAS}")
    with unseen_edit([inputs[place] for place in edits if isinstance(inputs[place], JaggedTensor)]):
        return compiled(*inputs)


def _run_both(compiled: Callable[..., Any], epilogue: fx.GraphModule, *inputs: Any) -> Any:
    return epilogue.forward(*inputs, *compiled(*inputs))


def _memory_of(tensor: torch.Tensor) -> int | None:
    """A slice that had to be copied counts as part of its base."""
    origin = getattr(tensor, "_origin", None)
    base = origin.memory() if origin is not None and origin.memory is not None else None
    return torch_private.storage_id(Wrapper._plain(tensor)) if base is None else torch_private.id_of_storage(base)


def _edits_of_inputs(graph: fx.Graph, edited: Collection[fx.Node]) -> _Edits:
    edits = {}
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        inner = graph_inputs.inner_tensors(x) if isinstance(x := example_of(node), Wrapper) else ()
        if any(flags := [node in edited, *map(graph_inputs.was_edited, inner)]):
            edits[place] = flags
    return edits


def _edits_an_alias(inputs: Sequence[Any], edits: _Edits) -> bool:
    """Whether a graph edits memory that it is given twice, at least once in a wrapper."""
    holders, edited = collections.defaultdict(list), set[int | None]()
    for place, x in enumerate(inputs) if edits else ():
        if isinstance(x, torch.Tensor):
            memories = list(map(_memory_of, (x, *(graph_inputs.inner_tensors(x) if isinstance(x, Wrapper) else ()))))
            edited.update(itertools.compress(memories, edits.get(place, ())))
            for memory in set(memories):
                holders[memory].append(isinstance(x, Wrapper))
    return any(len(holders[memory]) > 1 and any(holders[memory]) for memory in edited - {None})


def _require_edited_inputs_attached(graph: fx.Graph) -> None:
    """Torch would return the edited input to autograd, and expect a padded gradient for it."""
    inputs = map(example_of, graph.find_nodes(op="placeholder"))
    wrappers = (x for x in inputs if isinstance(x, Wrapper) and x.requires_grad)
    tracked = {_memory_of(x) for x in wrappers if graph_inputs.was_edited(x._values)}
    for node in graph.nodes if tracked and torch.is_grad_enabled() else ():
        if _name_of(node) in ("detach", "_get_data_attr") and _memory_of(example_of(node)) in tracked:
            raise _CannotCompile("edits and detaches a JaggedTensor that needs a gradient; edit it under no_grad()")


def _shared_at_edges(graph: fx.Graph, outputs: Sequence[fx.Node]) -> Iterator[Collection[fx.Node]]:
    """For each memory that a wrapper holds and the caller reaches in two ways, the nodes that hold it, in order.

    So too for dense outputs that share memory and need gradients, which torch refuses beside any wrapper.
    """
    results = [
        (node, x) for node in graph.nodes for x in torch_private.tree_leaves(example_of(node)) if torch.is_tensor(x)
    ]
    slices = (x for _, x in results if isinstance(x, JaggedTensor) and x._origin is not None)
    base_of = {torch_private.storage_id(x._values): _memory_of(x) for x in slices}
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
        if base is not None and (dynamo_private.runs_subgraph(node) or torch_private.edits_form(_name_of(node))):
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
    of_slices = {torch_private.storage_id(x._values) for x in jagged.values()}  # which are taken again, and so watched
    for base, x in jagged.items():
        if _memory_of(x) in unseen:
            unseen.remove(_memory_of(x))
            for node in graph.nodes:
                column = example_of(node)
                if copied_views.entry_of(x, column) is not None and _memory_of(column) not in of_slices:
                    yield node, _Call("call_function", _watched, (node, base), {})


def _watched(column: torch.Tensor, base: JaggedTensor) -> torch.Tensor:
    return copied_views.watch(base, column)


def _is_edited_index(node: fx.Node) -> bool:
    index = example_of(node)
    return (
        dynamo_private.compilation_of(index) is not None
        and not index.is_floating_point()
        and torch_private.version_of(index) > 0
    )


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _call_of(node: fx.Node) -> _Call:
    return _Call(node.op, node.target, node.args, node.kwargs)


def _require_repeatable(node: fx.Node, call: _Call) -> None:
    origin = getattr(example_of(node), "_origin", None)
    if isinstance(origin, Link) and torch_private.version_of(origin.values) > 0:  # which its base may not have had
        raise _CannotCompile("returns a slice that it has edited, and the base of that slice")
    is_torchs = inspect.isbuiltin(call.target) or str(getattr(call.target, "__module__", "")).startswith("torch.")
    if not (call.op == "call_method" or is_torchs or call.target in (_unchanged, _watched, torch.Size)):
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
        if node.target is torch_private.set_grad_mode or (node in needed and (node in views or is_shape)):
            needed.discard(node)
            call = repeated[node] = views.get(node) or _call_of(node)
            _require_repeatable(node, call)
            fx.map_arg((call.args, call.kwargs), needed.add)
        if node in needed and node.op != "placeholder":
            returned.insert(0, node)

    epilogue = fx.Graph()
    copies = {node: epilogue.placeholder(node.name) for node in (*graph.find_nodes(op="placeholder"), *returned)}
    if any(node.target is torch_private.set_grad_mode for node in repeated):  # the graph has left its last mode set
        epilogue.call_function(torch_private.set_grad_mode, (torch.is_grad_enabled(),))
    for node, (op, target, args, kwargs) in reversed(repeated.items()):
        copies[node] = epilogue.create_node(op, target, *fx.map_arg((args, kwargs), copies.__getitem__))
    epilogue.output(fx.map_arg(end.args[0], copies.__getitem__))
    end.args = (tuple(returned),)
    module.recompile()
    return fx.GraphModule({}, epilogue)
