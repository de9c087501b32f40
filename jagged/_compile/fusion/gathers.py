"""Turn `from_dense` into plain indexing where Inductor can fuse it into everything that reads it."""

import math
from typing import Any

import torch
from torch import fx

from jagged._base import compiler_names
from jagged._compile.fusion import nodes
from jagged._compile.fusion.nodes import insert, value_of
from jagged._ops.fused import kept_inverse_offsets
from jagged._ops.library import ARITHMETIC_DTYPES, wide_dtype

_CHEAP = frozenset({"add", "sub", "mul", "neg", "convert_element_type"})
ALIGNED = 16  # Inductor tells Triton which sizes are multiples of this
_SHORT_SUM, _MOST_PARTS = 64, 7  # the longest sums that Inductor takes in one step, and that it unrolls


def _is_aligned(size: Any) -> bool:
    """Inductor asks this with torch's remainder, or in torch 2.11 with sympy's, so a guard has to say it both ways."""
    if not compiler_names.guard_or_false(size % ALIGNED == 0):
        return False
    if not compiler_names.free_symbols(size):
        return True
    remainder = torch.SymInt(compiler_names.SymNode(size.node.expr % ALIGNED, size.node.shape_env, int, 0))
    return compiler_names.guard_or_false(remainder == 0)  # type: ignore[no-any-return]


def can_gather(tokens: torch.Tensor) -> bool:
    """Whether Inductor's gather of such values is fast. If the width is dynamic and not known to be aligned, it divides
    for every element. Guarding on that costs one more graph at most.
    """
    if not (nodes.has_kernels(tokens) and compiler_names.free_symbols(tokens.shape[1:])):
        return True
    return all(map(_is_aligned, (tokens.size(-1), math.prod(tokens.shape[1:]), tokens.numel())))


def _gather(dense: torch.Tensor, offsets: torch.Tensor, row: torch.Tensor, placement: str) -> torch.Tensor:
    """No index reaches outside, whatever the offsets hold. Beside a padded operand, a token may lack a row."""
    take, total, columns = compiler_names.unchecked_index, row.size(0), dense.size(1)
    inside = row.clamp(0, offsets.size(0) - 2)
    if placement == "row":
        return take(dense.select(1, 0), [inside])  # type: ignore[no-any-return]
    start = take(offsets[1:], [inside]) - columns if placement == "left" else take(offsets, [inside])
    position = torch.arange(total, device=row.device, dtype=start.dtype) - start
    column = position.clamp(0, columns - 1)
    if placement == "column":
        entries, found = take(dense.select(0, 0), [column]), position == column
    else:
        entries, found = take(dense, [inside, column]), (position == column) & (row == inside)
    return torch.where(found.view(total, *[1] * (dense.dim() - 2)), entries, entries.new_zeros(()))


def _is_cheap(node: fx.Node) -> bool:
    """Whether computing an entry costs about as little as reading it."""
    node = nodes.producer(node)
    if not nodes.is_loop(node):
        return True
    return nodes.name_of(node) in _CHEAP and len(node.all_input_nodes) == 1 and _is_cheap(node.all_input_nodes[0])


def _sum_in_parts(terms: torch.Tensor, parts: int, keepdim: bool) -> torch.Tensor:
    partial = terms.unflatten(-1, (parts, -1)).sum(-2, dtype=wide_dtype(terms.dtype))
    return partial.sum(-1, keepdim).to(terms.dtype)


def _shorten_sums(gathered: list[fx.Node]) -> None:
    """For a sum over a few hundred features, as in a product with each row's query, Inductor starts a program for every
    two tokens, and takes up to four times as long as the memory. A shorter sum gets larger tiles.
    """
    for node in sorted(nodes.reach(gathered, lambda node: filter(nodes.is_pointwise, node.users))):
        for user in [user for user in node.users if user.target is nodes.aten.sum.dim_IntList and not user.kwargs]:
            terms, (_, dims, *keepdim) = value_of(node), user.args
            if dims not in ([-1], [terms.dim() - 1]) or compiler_names.free_symbols(terms.size(-1)):
                continue
            width = int(terms.size(-1))
            parts = [k for k in range(2, _MOST_PARTS + 1) if width % (8 * k) == 0 and width <= _SHORT_SUM * k]
            if width > _SHORT_SUM and parts and terms.is_floating_point() and nodes.has_kernels(terms):
                nodes.replace(user, insert(user, _sum_in_parts, node, parts[0], keepdim == [True]))


def open_gathers(graph: fx.Graph) -> None:
    gathered = []
    inverses: dict[tuple[fx.Node, str], fx.Node] = {}
    stored: dict[fx.Node, fx.Node] = {}
    for node in nodes.calls(graph, "from_dense"):
        dense, offsets, total, placement, inverse = nodes.arguments_of(node)
        if value_of(node).dtype not in ARITHMETIC_DTYPES | {torch.bool}:
            continue
        if not all(nodes.is_loop(consumer) and not nodes.is_gather(consumer) for consumer in nodes.consumers(node)):
            continue
        has_entries = (value_of(offsets).size(0) - 1) * value_of(dense).size(1) > 0
        if not (compiler_names.statically_known_true(has_entries) and can_gather(value_of(node))):
            continue
        if inverse is None:
            key = offsets, str(value_of(total))
            if key not in inverses:
                inverses[key] = insert(node, kept_inverse_offsets, offsets, total)
            inverse = inverses[key]
        if placement in ("row", "column") and not _is_cheap(dense):
            if dense not in stored:  # or Inductor would compute each entry again for every token
                stored[dense] = nodes.from_memory(dense, node)
            dense = stored[dense]
        gathered.append(insert(node, _gather, dense, offsets, inverse, placement))
        nodes.replace(node, gathered[-1])
    _shorten_sums(gathered)
