"""Follow ragged sizes through the graph that Dynamo is building.

A frame with a call that does not hold at the bounds, or that lets a size or a table out, is left to run eagerly.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagged._base import dynamo_private, torch_private
from jagged._base.dynamo_private import example_of, hint_of
from jagged._compile.at_bounds import NoExample, Unfollowed, labels_of, ragged_sizes, require, unknown_size
from jagged._sizes.forms import (
    FACTORIES,
    NUMBERS,
    RESHAPES,
    is_edit,
)
from jagged._tensor import rule_table
from jagged._tensor.flattened import FlattenedTensor
from jagged._tensor.sizes import PLAIN_BOUND, leaves_of, replaced
from jagged._tensor.tables import Axes
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper

_COUNT = "the number of flattened values"  # which a graph has right, but cannot turn into rows again
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")  # whose bodies use the outer graph's nodes


def skip_frame(reason: str) -> None:
    dynamo_private.skip_frame(f"{reason}, so this frame must run eagerly. {PLAIN_BOUND}")


class GraphSizes:
    """For each node of one compilation that came from a ragged size: the size that eager code has there, or the
    axes of its table. The numbers in these are those of the example.
    """

    def __init__(self) -> None:
        self._known: dict[fx.Node, Any] = {}
        self._waiting: list[tuple[fx.Node, Any, Any]] = []  # a node gets its example after it is made

    def note(self, node: fx.Node, args: Any, kwargs: Any) -> None:
        """With the arguments as they were before a subgraph took them as inputs of its own."""
        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), _as_node)  # type: ignore[misc]
        self._waiting.append((node, _plain_lists(args), {key: _plain_lists(item) for key, item in kwargs.items()}))
        self._catch_up()

    def declare(self, node: fx.Node, value: Any) -> None:
        self._waiting = [entry for entry in self._waiting if entry[0] is not node]
        self._known[node] = value

    def declare_table(self, node: fx.Node, dims: Sequence[int]) -> None:
        """An input, whose sizes are those of no batch that the graph knows. All of one bound may be the same."""
        bounds = {dim: hint_of(example_of(node).size(dim)) for dim in dims}
        self.declare(node, {dim: unknown_size(bound) for dim, bound in bounds.items()})

    def sizes_of(self, node: fx.Node) -> dict[int, Any]:
        """Those of a tensor's sizes that know their rows."""
        self._catch_up()
        if isinstance(x := example_of(node), JaggedTensor):
            return ragged_sizes(x)
        return {x._axis.dim: _COUNT} if isinstance(x, FlattenedTensor) else self._known.get(node, {})

    def count_of(self, node: fx.Node) -> Any:
        sizes = self.sizes_of(node)
        if any(size is _COUNT for size in sizes.values()):
            return _COUNT
        return math.prod(sizes.get(dim, hint_of(size)) for dim, size in enumerate(example_of(node).shape))

    def require_plain(self, node: fx.Node) -> None:
        """Before Dynamo puts a constant in the place of a number."""
        self._catch_up()
        if self._known.get(node, _COUNT) is not _COUNT:
            skip_frame(f"Python needs `{node.name}`, a size of a ragged axis, as a constant")

    def finish(self, outputs: Sequence[fx.Node]) -> None:
        self._catch_up(is_last=True)
        for node in self._known:
            if node in outputs or any(user.op == "output" for user in node.users):
                skip_frame(f"`{node.name}` came from the size of a ragged axis, and is used beyond this graph")

    def _catch_up(self, is_last: bool = False) -> None:
        """A call on rows is judged before it is traced, which might fail at the bounds."""
        waiting, self._waiting = self._waiting, []
        for node, args, kwargs in waiting:
            operands = [leaf for leaf in leaves_of((*args, *kwargs.values())) if type(leaf) is fx.Node]
            if not (used := [operand for operand in operands if operand in self._known]) or node.op == "output":
                continue
            try:
                with torch_private.without_torch_function():
                    value = self._visit(node, args, kwargs, used)
            except NoExample:
                self._waiting += [] if is_last else [(node, args, kwargs)]
                continue
            except Exception:  # also where eager code raises, which it is left to do
                value = Unfollowed
            if value is Unfollowed:
                skip_frame(f"`{node.name}` needs the size of a ragged axis for each row")
            if (
                type(value) in (str, list, *NUMBERS)
                or (type(value) is dict and value)
                or (type(value) is tuple and any(value))
            ):
                self._known[node] = value

    def _visit(self, node: fx.Node, args: Any, kwargs: Any, used: Sequence[fx.Node]) -> Any:
        result, known = example_of(node), self._known
        if dynamo_private.runs_subgraph(node):
            return require(node.target.__name__ in _CHECKPOINTS)  # type: ignore[union-attr]
        if node.target is operator.getitem and type(known.get(used[0])) is tuple:
            return known[used[0]][args[1]]
        tables: dict[int, Axes] = {}

        def example(leaf: Any) -> Any:
            if type(leaf) is not fx.Node:
                return leaf
            if isinstance(value := example_of(leaf), torch.Tensor):
                tables[id(value)] = known.get(leaf, {})
                return value
            return known[leaf] if leaf in known and known[leaf] is not _COUNT else hint_of(value)

        args, kwargs = replaced(args, example), {key: replaced(item, example) for key, item in kwargs.items()}
        if node.target is torch.Size:
            return _COUNT if any(known[each] is _COUNT for each in used) else [*args[0]]
        if not tables and result is None:
            raise NoExample
        if not tables and not isinstance(result, (torch.Tensor, tuple, list)):
            return _computed(node, args, any(known[each] is _COUNT for each in used))
        func = _function_of(node, args)
        args = args[:1] if node.target is getattr else args
        if any(known[each] is _COUNT for each in used):
            require(rule_table.name_of(func) not in FACTORIES or any(isinstance(x, Wrapper) for x in args[:1]))
            if all(known[each] is _COUNT for each in used):
                return None
        require(
            not (
                is_edit(rule_table.name_of(func), kwargs)
                and used[0].op == "placeholder"
                and example_of(used[0]) is args[0]
            )
        )
        if rule_table.name_of(func) in RESHAPES and not tables.get(id(args[0])) and _is_given(node.args[0]):
            return None  # as in eager code, it is padded
        return labels_of(func, args, kwargs, tables, result)


def _as_node(item: Any) -> Any:
    return item.node if isinstance(item, fx.Proxy) else item


def _is_given(node: Any) -> bool:
    """Whether a tensor comes from dense inputs, and not from rows or from nothing."""
    seen, waiting = {node}, [node]
    while waiting:
        new = [each for each in waiting.pop().all_input_nodes if each not in seen and torch.is_tensor(example_of(each))]
        seen.update(new)
        waiting += new
    is_dense = not any(isinstance(example_of(each), Wrapper) for each in seen)
    return is_dense and any(each.op == "placeholder" for each in seen)


def _plain_lists(item: Any) -> Any:
    """A graph has lists of its own."""
    return (
        (list if isinstance(item, list) else tuple)(map(_plain_lists, item))
        if isinstance(item, (list, tuple))
        else item
    )


def _function_of(node: fx.Node, args: Sequence[Any]) -> Any:
    """As `__torch_function__` would see it."""
    if node.op == "call_method":
        return getattr(type(args[0]) if isinstance(args[0], JaggedTensor) else torch.Tensor, node.target)  # type: ignore[arg-type]
    if node.target is getattr:
        return getattr(torch.Tensor, args[1]).__get__
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    return getattr(torch.Tensor, f"__{node.target.__name__.rstrip('_')}__") if is_operator else node.target  # type: ignore[union-attr]


def _computed(node: fx.Node, args: Sequence[Any], has_count: bool) -> Any:
    """Python's arithmetic."""
    sizes = [item for item in args if type(item) in NUMBERS]
    if has_count:
        require(not sizes)
        return None if node.target in _COMPARISONS else _COUNT
    if node.target in _COMPARISONS:  # `B * T` is no bound to eager code, but is 0 only if that is
        counts = [size for size in sizes if size.formula.rows > 1 and size.formula.over(size.formula.rows) is not None]
        require(not counts or any(type(item) is int and item == 0 for item in args))
        return None
    own = {torch.sym_int: int, torch.sym_float: float, torch.sym_max: max, torch.sym_min: min}
    value = own.get(node.target, node.target)(*args)  # type: ignore[arg-type, operator]
    if node.target in (torch.sym_max, torch.sym_min):  # either, for another batch
        return unknown_size(int(value))
    require(type(value) not in NUMBERS or not isinstance(example_of(node), (int, float)))  # or Dynamo has folded it
    return value
