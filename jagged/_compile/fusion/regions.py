"""Choose the pointwise nodes that one launch of `fused_reduce` takes over from Inductor.

Each choice goes by the bytes that it moves for a value of a token, so the launch never moves more than the eager ops.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import fx

from jagged._base import compiler_names
from jagged._compile.fusion import nodes, steps
from jagged._compile.fusion.nodes import downstream, name_of, reach, readers, same_sizes, value_of

# Results of the others are compared with the values or subtracted in an exponent, so all must see the same rounding.
SUMS = "sum", "mean", "moments"


def is_plain_reduction(node: fx.Node) -> bool:
    return nodes.is_ours(node) and name_of(node) == "reduce" and node.args[5] is None


class Region:
    """For reductions on these offsets, of values of one shape, none of which depends on another; or for one pointwise
    node that must be stored.
    """

    def __init__(self, roots: list[fx.Node], offsets: Any, limit: fx.Node) -> None:
        self.reductions = [*filter(is_plain_reduction, roots)]
        self.terms: list[fx.Node] = [nodes.arguments_of(node)[0] for node in self.reductions] or roots
        self.offsets, self.tokens = offsets, value_of(self.terms[0])
        self.inside: set[fx.Node] = set()  # what the kernel computes, or gathers
        self.leaves: set[fx.Node] = set()  # what it reads
        self.stores: list[fx.Node] = []
        self.inputs = functools.cache(self._inputs)
        self._limit = limit  # nodes from here on stay where they are
        self._exact = {node.args[0] for node in self.reductions if node.args[4] not in SUMS}
        self._upstream: set[fx.Node] = set()  # needed before the launch, so it cannot be what stores them
        self._sources: dict[fx.Node, frozenset[fx.Node]] = {}
        self._survey()
        self._grow()
        self._add_siblings()
        self._choose_stores()

    def _inputs(self, node: fx.Node) -> list[fx.Node] | None:
        """None if the kernel cannot compute the node."""
        if not steps.is_operand(node) or (value := value_of(node)).device != self.tokens.device:
            return None
        has_tokens = value.dim() == self.tokens.dim() and same_sizes(value.shape[:1], self.tokens.shape[:1])
        if nodes.is_gather(node):
            return [] if has_tokens and node.args[1] is self.offsets and node.args[4] is None else None
        if (expression := steps.spell(node)) is None:
            return None
        inputs = steps.inputs_of(expression)
        return inputs if has_tokens or not inputs else None

    def _is_whole(self, node: fx.Node) -> bool:
        return same_sizes(value_of(node).shape, self.tokens.shape)

    def bytes_of(self, *found: fx.Node) -> int:
        """To read or write them, for each value. What broadcasts counts as free."""
        return sum(value_of(node).dtype.itemsize for node in found if self._is_whole(node))

    def _is_free(self, node: fx.Node) -> bool:
        """A constant, or a gather from something small."""
        return self.inputs(node) == [] and not (nodes.is_gather(node) and node.args[3] in ("left", "right"))

    def _reaches_memory(self, node: fx.Node) -> bool:
        """Whether it is stored whatever fuses."""

        def can_do_without(reader: fx.Node) -> bool:
            is_sum = is_plain_reduction(reader) and reader.args[4] in SUMS
            return is_sum or nodes.is_loop(reader) or reader in self.reductions

        return not (nodes.is_loop(nodes.producer(node)) and all(map(can_do_without, nodes.consumers(node))))

    def _unstored(self, sources: Iterable[fx.Node]) -> list[fx.Node]:
        """Those that Inductor would have to store only for the kernel's sake."""
        return [node for node in sources if self.inputs(node) != [] and not self._reaches_memory(node)]

    def _survey(self) -> None:
        """Find what the kernel would read to compute each node. A node is its own source if that saves nothing."""
        for node in sorted(reach(self.terms, lambda node: self.inputs(node) or ())):
            sources = frozenset(() if self._is_free(node) else [node])
            if inputs := self.inputs(node):
                deeper = frozenset().union(*[self._sources[each] for each in inputs])
                unstored = self._unstored(deeper)
                if not unstored or (self.bytes_of(*unstored) < self.bytes_of(node) and not self._reaches_memory(node)):
                    sources = deeper
            self._sources[node] = sources

    def sources(self) -> set[fx.Node]:
        return {node for term in self.terms for node in self._sources[term] if self.bytes_of(node)}

    def _other_readers(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in readers(node) if each not in self.inside and each not in self.reductions]

    def _can_store(self, node: fx.Node) -> bool:
        is_contiguous = compiler_names.is_contiguous_or_false(value_of(node))
        return self._is_whole(node) and is_contiguous and node not in self._upstream

    def _should_take(self, node: fx.Node) -> bool:
        sources = self._sources[node]
        if self.inputs(node) is None or (self.inputs(node) and node in sources):
            return False
        if not (self.inputs(node) and self._other_readers(node)):
            return True
        if self._can_store(node) and not self._unstored(sources):
            return True
        # Otherwise it is computed twice.
        if node in self._exact or self._reaches_memory(node):
            return False
        return self.bytes_of(*sources - self.leaves) <= self.bytes_of(node)

    def _grow(self) -> None:
        """Against the graph's order, so that each node is judged after all its readers."""
        pending = set(self.terms)
        while pending:
            pending.remove(node := max(pending))
            if self._should_take(node):
                self.inside.add(node)
                pending.update(self.inputs(node) or ())
            else:
                self.leaves.add(node)
                self._upstream |= reach([node], lambda each: () if each in self._upstream else each.all_input_nodes)
        gathers = [node for node in self.inside if nodes.is_gather(node)]
        self._upstream |= reach([node.args[0] for node in gathers], lambda each: each.all_input_nodes)  # type: ignore[misc]

    def _add_siblings(self) -> None:
        """Take what must be stored anyway, and can be computed from what the kernel holds. A gradient often can."""
        held = {node for node in self.inside | self.leaves if self._is_whole(node) and not self._is_free(node)}
        after, affected = downstream(self.reductions), downstream(held | {*self.reductions})
        siblings: set[fx.Node] = set()

        def is_at_hand(node: fx.Node) -> bool:
            if node in held or node in siblings or node in self.inside or node in self.leaves:
                return True
            source: Any = node.args[0] if nodes.is_gather(node) and self._is_free(node) else node
            return (self._is_free(node) or not self.bytes_of(node)) and source not in affected

        def candidates(node: fx.Node) -> list[fx.Node]:
            return [each for each in node.users if self.inputs(each) and each not in after and each < self._limit]

        for node in sorted(reach(held, candidates) - self.inside - self.leaves):
            if self._is_whole(node) and node not in self._upstream and all(map(is_at_hand, self.inputs(node) or ())):
                siblings.add(node)
        wanted = [node for node in siblings if self._reaches_memory(node) and self._can_store(node)]
        for node in reach(wanted, lambda each: (self.inputs(each) or ()) if each in siblings else ()):
            if node not in self.inside and node not in self.leaves:
                (self.inside if node in siblings or self._is_free(node) else self.leaves).add(node)

    def _choose_stores(self) -> None:
        """A node with other readers is stored, unless they can compute it for less than a write and a read."""
        recomputed: set[fx.Node] = set()
        for node in sorted(self.inside, reverse=True):
            if self.inputs(node) and (self._other_readers(node) or not recomputed.isdisjoint(node.users)):
                is_costly = self.bytes_of(*self._sources.get(node, ())) > 2 * self.bytes_of(node)
                if self._can_store(node) and (is_costly or node in self._exact or self._reaches_memory(node)):
                    self.stores.append(node)
                else:
                    recomputed.add(node)
