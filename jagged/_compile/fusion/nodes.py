"""What the passes ask about the nodes of an ATen graph, and how they add nodes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from jagged._base import compiler_names, torch_private

aten = torch.ops.aten

# Beside the pointwise operators, those that Inductor writes as loops of its own, and so can fuse.
_LOOPS = {
    getattr(aten, name) for name in "sum mean amax amin max min any prod var var_mean embedding index rand".split()
}
_OF_THE_VALUE = "val", "tensor_meta", "eager_input_vals", "unbacked_bindings"  # keys of a node's `meta`


def value_of(argument: Any) -> Any:
    """With a fake tensor or a symbol in the place of each node."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def arguments_of(node: fx.Node) -> Any:
    """Untyped, since its operator's schema says what they are."""
    return node.args


def is_op(node: fx.Node) -> bool:
    return isinstance(node.target, torch_private.OpOverload)


def is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "jagged"


def name_of(node: fx.Node) -> str:
    """Of an operator, without its namespace and overload."""
    return torch_private.op_name(node.target)[1] if isinstance(node.target, torch_private.OpOverload) else ""


def calls(graph: fx.Graph, name: str) -> list[fx.Node]:
    """Of one of our ops, in the graph's order."""
    return [*graph.find_nodes(op="call_function", target=getattr(torch.ops.jagged, name).default)]


def is_gather(node: fx.Node) -> bool:
    return is_ours(node) and name_of(node) == "from_dense"


def is_view(node: fx.Node) -> bool:
    return is_op(node) and (node.target.is_view or node.target is compiler_names.unsafe_view)  # type: ignore[union-attr]


def is_edit(node: fx.Node) -> bool:
    return isinstance(node.target, torch_private.OpOverload) and torch_private.edits_operands(node.target)


def has_kernels(tensor: torch.Tensor) -> bool:
    """Elsewhere a prologue would run step by step, which is slower than Inductor's loop."""
    return tensor.is_cuda


def is_pointwise(node: fx.Node) -> bool:
    return is_op(node) and torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]


def is_loop(node: fx.Node) -> bool:
    """Whether Inductor computes a node in a loop that its neighbours can join."""
    target: Any = node.target
    if not is_op(node):
        return False
    is_random = target is compiler_names.inductor_random
    return is_pointwise(node) or target.overloadpacket in _LOOPS or is_random or is_gather(node)


def producer(node: fx.Node) -> fx.Node:
    """The node that fills this one's memory."""
    while is_view(node) or node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """Its users, less those that only ask for a size."""
    return [user for user in node.users if not name_of(user).startswith("sym_")]


def consumers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that read this one's memory, through any views."""
    for user in readers(node):
        yield from consumers(user) if is_view(user) or user.target is operator.getitem else [user]


def reach(starts: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, pending = set(), [*starts]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def downstream(starts: Iterable[fx.Node]) -> set[fx.Node]:
    return reach(starts, lambda node: node.users)


def results(node: fx.Node) -> dict[fx.Node, int]:
    """Of an op that returns a list: the nodes that take an item, with its place."""
    return {user: user.args[1] for user in node.users}  # type: ignore[misc]


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(compiler_names.statically_known_true(a == b) for a, b in pairs)


def insert(before: fx.Node, function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace `function`, put its nodes before a node, whose annotations they take, and return those of its results.

    Sizes come from nodes that the graph has already, where it has any: a tensor must not stay for its size alone.
    """
    graph = before.graph
    sources: list[fx.Node] = []
    fx.node.map_arg(arguments, sources.append)
    sources = [*dict.fromkeys(sources)]

    def on_values(*values: Any) -> Any:
        return function(*fx.node.map_arg(arguments, dict(zip(sources, values, strict=True)).__getitem__))

    # Copies, since a tracer tells tensors apart by identity and two nodes may share one.
    examples: list[Any] = [x.detach() if isinstance(x, torch.Tensor) else x for x in value_of(sources)]
    with examples[0].fake_mode, torch.no_grad():
        traced = compiler_names.trace_forward(on_values, examples).graph

    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    annotations = {key: entry for key, entry in before.meta.items() if key not in _OF_THE_VALUE}
    added = []
    with graph.inserting_before(before):
        for node in traced.nodes:
            if node.op == "call_function":
                value = node.meta.get("val")
                if isinstance(value, torch.SymInt) and (known := size_node(value, before)) is not None:
                    copies[node] = known  # type: ignore[assignment]
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                    copies[node].meta = annotations | node.meta
                    added.append(copies[node])
    found = fx.node.map_arg(traced.output_node().args[0], copies.__getitem__)
    erase_unused([node for node in added if isinstance(value_of(node), torch.SymInt)])
    return found


def from_memory(node: fx.Node, before: fx.Node) -> fx.Node:
    """The same tensor, but Inductor must store it, and read it back for whatever uses this node."""

    def stored(x: torch.Tensor) -> Any:
        if compiler_names.free_symbols(x.stride()):  # which torch 2.11 cannot put in order
            return stored(x.flatten().contiguous()).view(x.shape)
        return compiler_names.force_stride_order(x, x.stride())

    return insert(before, stored, node)  # type: ignore[no-any-return]


def size_node(size: Any, before: fx.Node, tensors: Sequence[fx.Node] = ()) -> fx.Node | int | None:
    """A size as an argument: a number, a node that the graph has, or else a new one that asks one of `tensors`."""
    if not compiler_names.free_symbols(size):
        return int(size)
    for node in before.graph.nodes:
        if node is before:
            break
        if isinstance(other := node.meta.get("val"), torch.SymInt) and other.node.expr == size.node.expr:
            return node  # type: ignore[no-any-return]
    for tensor in tensors:
        for dim, other in enumerate(value_of(tensor).shape):
            if same_sizes([size], [other]):
                with before.graph.inserting_before(before):
                    node = before.graph.call_function(aten.sym_size.int, (tensor, dim))
                node.meta["val"] = other
                return node  # type: ignore[no-any-return]
    return None


def move_users_after(added: Sequence[fx.Node]) -> None:
    """Restore the graph's order, once these nodes have taken the place of earlier ones."""
    last, moved = max(added), {*added}
    for node in [node for node in last.graph.nodes if node < last and node not in moved]:
        if not moved.isdisjoint(node.all_input_nodes):
            last.append(node)
            moved.add(last := node)


def erase_unused(nodes: Sequence[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def replace(node: fx.Node, replacement: fx.Node | Sequence[fx.Node]) -> None:
    """The replacement of an op that returns a list is a list."""
    if isinstance(replacement, fx.Node):
        node.replace_all_uses_with(replacement)
    else:
        for item, place in results(node).items():
            replace(item, replacement[place])
    node.graph.erase_node(node)
