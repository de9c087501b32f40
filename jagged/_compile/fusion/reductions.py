"""Fuse what feeds reductions along rows into their kernel.

Inductor has no reduction over ranges that data decides, and ours already shares out rows of any lengths and joins
their parts in a fixed order. So the pointwise nodes come to it, as a prologue.
"""

import math
from typing import Any

import torch
from torch import fx

from jagged._base import compiler_names
from jagged._compile.fusion import nodes, steps
from jagged._compile.fusion.gathers import ALIGNED
from jagged._compile.fusion.nodes import downstream, same_sizes, value_of
from jagged._compile.fusion.regions import SUMS, Region, is_plain_reduction
from jagged._ops.fused import fused_reduce
from jagged._ops.library import ARITHMETIC_DTYPES
from jagged_kernels.common.prologue import Prologue, Reduction, encode

# Beyond these a thread runs out of registers.
_MOST_REDUCTIONS, _MOST_OPERANDS, _MOST_STEPS = 3, 12, 96
# The instructions for each value that sparing one kernel pays for, on an H200; and for tokens under 16 bytes.
_BUDGET, _NARROW_BUDGET = 20, 10


def _is_fusible(node: fx.Node) -> bool:
    if not is_plain_reduction(node) or not nodes.has_kernels(value_of(node.args[0])):
        return False
    return steps.is_operand(node.args[0]) and node.args[6] in ARITHMETIC_DTYPES | {torch.bool}  # type: ignore[arg-type]


def _prologue(region: Region) -> tuple[list[fx.Node], Prologue]:
    """And its operands."""

    def read(node: fx.Node) -> tuple[Any, Any]:
        return (node, "token") if node in region.leaves else (node.args[0], node.args[3])

    loaded = sorted(region.leaves | {*filter(nodes.is_gather, region.inside)})
    places = [*dict.fromkeys(map(read, loaded))]
    recorder = steps.Recorder(len(places))
    recorder.numbers = {node: places.index(read(node)) for node in loaded}
    for node in sorted(region.inside):
        if expression := steps.spell(node):
            recorder.numbers[node] = recorder.record(expression)

    reductions = []
    for term, *_, op, _, dtype in map(nodes.arguments_of, region.reductions):
        source = value_of(term).dtype
        value = recorder.numbers[term] if op in SUMS else recorder.record(steps.rounded(term, source))
        reductions.append(Reduction(op, value, source, dtype))
    stores = tuple((recorder.numbers[node], value_of(node).dtype) for node in region.stores)
    prologue = Prologue(tuple(way for _, way in places), recorder.steps, tuple(reductions), stores)
    return [operand for operand, _ in places], prologue


def _is_transposed(tensor: torch.Tensor) -> bool:
    """Whether neighbouring features lie apart. The kernel would read them one by one."""
    axes = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    strides = [stride for size, stride in axes if not same_sizes([size], [1])]
    return bool(strides) and not compiler_names.statically_known_true(strides[-1] <= 1)


def _is_too_costly(region: Region) -> bool:
    """A tile along rows has idle lanes, so its arithmetic costs more than that of Inductor's flat kernel."""
    whole = [node for node in region.inside if region.bytes_of(node)]
    spared = len(region.reductions) + len(region.stores) + sum(map(nodes.is_gather, whole))
    token_bytes = math.prod(region.tokens.shape[1:]) * region.tokens.dtype.itemsize
    budget = _NARROW_BUDGET if compiler_names.statically_known_true(token_bytes < 16) else _BUDGET
    return sum(steps.cost_of(steps.spell(node)) for node in whole) > budget * spared


def _fits(region: Region) -> bool:
    if _is_too_costly(region):
        return False
    operands, prologue = _prologue(region)
    if any(region.bytes_of(leaf) and _is_transposed(value_of(leaf)) for leaf in region.leaves):
        return False
    return 0 < len(operands) <= _MOST_OPERANDS and len(prologue.steps) <= _MOST_STEPS


def _widest_region(first: fx.Node, others: list[fx.Node], limit: fx.Node) -> Region | None:
    """Later reductions join the first if they read some of the same tokens."""
    region = Region([first], first.args[2], limit)
    if not _fits(region):
        return None
    for other in others:
        is_alike = other.args[2] is region.offsets and same_sizes(value_of(other.args[0]).shape, region.tokens.shape)
        if not is_alike or len(region.reductions) == _MOST_REDUCTIONS or other in downstream(region.reductions):
            continue
        if region.sources() & Region([other], region.offsets, limit).sources():
            wider = Region([*region.reductions, other], region.offsets, limit)
            region = wider if _fits(wider) else region
    return region


def _launch(region: Region) -> bool:
    """Put one `fused_reduce` in the place of a region, unless the graph has no node for one of its sizes."""
    operands, prologue = _prologue(region)
    last = max({*region.reductions, *region.inside})
    shape = [nodes.size_node(size, last, operands) for size in region.tokens.shape]
    if None in shape:
        return False
    max_len = region.reductions[0].args[3] if region.reductions else shape[0]
    outs = nodes.insert(last, fused_reduce, operands, region.offsets, encode(prologue), shape, max_len)
    results = iter(outs)
    for node in region.reductions:
        nodes.replace(node, [next(results) for _ in value_of(node)])
    for node in region.stores:
        node.replace_all_uses_with(next(results))
    nodes.erase_unused([*region.inside])
    nodes.move_users_after(outs)
    nodes.erase_unused(outs)
    return True


def _is_unaligned(tokens: torch.Tensor) -> bool:
    """Whether Inductor's kernel would move them one value at a time, where ours moves 8 bytes or more."""
    width = math.prod(tokens.shape[1:])
    if compiler_names.free_symbols(width):
        return False
    return bool(width > ALIGNED and width % ALIGNED and width * tokens.dtype.itemsize % 8 == 0)


def _fuse_unaligned(gather: fx.Node, limit: fx.Node) -> None:
    """With no reduction at all, since at such a width Inductor's kernel would take as long as two of ours."""
    ends = nodes.reach([gather], lambda node: [user for user in node.users if user < limit and steps.spell(user)])
    for end in sorted(ends - {gather}):
        if _is_unaligned(value_of(end)) and not all(map(nodes.is_loop, nodes.consumers(end))):
            region = Region([end], gather.args[1], limit)
            if gather in region.inside and end in region.stores and _fits(region) and _launch(region):
                return


def fuse_prologues(graph: fx.Graph) -> None:
    # Nodes move, but not past an edit in place. Those are usually a graph's last.
    limit = next(node for node in graph.nodes if node.op == "output" or nodes.is_edit(node))
    pending = [node for node in nodes.calls(graph, "reduce") if node < limit and _is_fusible(node)]
    while pending:
        region = _widest_region(pending.pop(0), pending, limit)
        if region and (region.inside or len(region.reductions) > 1) and _launch(region):
            pending = sorted(node for node in pending if node not in region.reductions)
    for gather in nodes.calls(graph, "from_dense"):
        if gather.users and nodes.has_kernels(value_of(gather)):  # one that an earlier launch took has none
            _fuse_unaligned(gather, limit)
