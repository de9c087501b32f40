"""Split ops into gathers, pointwise operators and plain reductions, wherever a neighbour could fuse with the parts.

An op that stands alone keeps its kernel, which nothing made of its parts would beat.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from jagged._base import compiler_names
from jagged._compile.fusion import nodes
from jagged._compile.fusion.gathers import can_gather
from jagged._compile.fusion.nodes import calls, insert, name_of, replace, value_of
from jagged._compile.fusion.regions import is_plain_reduction
from jagged._ops.library import FLOAT_DTYPES, wide_dtype
from jagged._ops.padding import PADDED, from_dense
from jagged._ops.segmented import Rows, run_reduce
from jagged_kernels import reference
from jagged_kernels.common.formulas import ROW_MAPS, differentiate

_WIDE_TOKEN_BYTES = 32


def _combine(
    values: torch.Tensor, dense: torch.Tensor, offsets: torch.Tensor, op: str, placement: str, dtype: torch.dtype
) -> torch.Tensor:
    return reference.formulas.OPERATIONS[op](values, from_dense(dense, offsets, values.size(0), placement)).to(dtype)


def _combine_bwd(
    grad: torch.Tensor,
    values: torch.Tensor | None,
    dense: torch.Tensor | None,
    offsets: torch.Tensor,
    op: str,
    placement: str,
    max_len: int,
    columns: int,
    values_need_grad: bool,
) -> list[torch.Tensor]:
    gathered = None if dense is None else from_dense(dense, offsets, grad.size(0), placement)
    values_grad, terms = (part.to(grad.dtype) for part in differentiate(grad, values, gathered, op))
    dense_grad = run_reduce(terms, None, offsets, max_len, "sum", None, grad.dtype)[0].unsqueeze(1)
    return [dense_grad, values_grad] if values_need_grad else [dense_grad]


def _reduce_bwd(
    grad: torch.Tensor,
    extremes: list[torch.Tensor],
    offsets: torch.Tensor,
    max_len: int,
    total: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows = Rows(offsets, max_len)
    return rows.repeat((grad / rows.lengths(grad, wide_dtype(grad.dtype))).to(dtype), total)


def _row_map(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows, x = Rows(offsets, max_len), x.to(wide_dtype(dtype))
    return ROW_MAPS[op](x, y, *[rows.repeat(part, x.size(0)) for part in statistics]).to(dtype)


def _softmax(
    x: torch.Tensor, y: None, statistics: list[None], offsets: torch.Tensor, max_len: int, op: str, dtype: torch.dtype
) -> torch.Tensor:
    rows, wide = Rows(offsets, max_len), wide_dtype(torch.promote_types(x.dtype, dtype))
    top, total = run_reduce(x, None, *rows, "exponentials", None, wide)
    shifted = x.to(wide) - rows.repeat(top, x.size(0))
    if op == "softmax":
        return (shifted.exp() / rows.repeat(total, x.size(0))).to(dtype)  # type: ignore[no-any-return]
    return (shifted - rows.repeat(total.log(), x.size(0))).to(dtype)  # type: ignore[no-any-return]


def _meets_wide_tokens(node: fx.Node) -> bool:
    """Whether it is used on tokens that outweigh their row's number and statistics."""
    used = [value_of(each) for each in (node, *filter(nodes.is_pointwise, nodes.consumers(node)))]
    sizes = (math.prod(tokens.shape[1:]) * tokens.dtype.itemsize for tokens in used if isinstance(tokens, torch.Tensor))
    return any(compiler_names.guard_or_false(size >= _WIDE_TOKEN_BYTES) for size in sizes)


def _squares(
    values: torch.Tensor, center: None, offsets: torch.Tensor, max_len: int, op: str, term: str, dtype: torch.dtype
) -> list[torch.Tensor]:
    return run_reduce(values.to(dtype).square(), None, offsets, max_len, op, None, dtype)  # type: ignore[no-any-return]


def _decomposition(node: fx.Node) -> Callable[..., Any] | None:
    """The gradients of extremes and of logsumexp stay whole. They need the very values that were reduced, and a value
    that Inductor computes again may be rounded otherwise.
    """
    if not nodes.is_ours(node):
        return None
    match name_of(node), node.args:
        case "combine", _:
            return _combine
        case "combine_bwd", (_, _, _, _, _, "row", *_):
            return _combine_bwd
        case "reduce_bwd", (_, [], *_):
            return _reduce_bwd
        case "row_map", (*_, "deviation_bwd", _):
            return _row_map
        case "row_map", (x, *_, "softmax" | "log_softmax", _) if nodes.has_kernels(value_of(x)):
            return _softmax if _meets_wide_tokens(node) else None
        case "reduce", (values, None, _, _, "sum", "deviation", _) if nodes.has_kernels(value_of(values)):
            return _squares
    return None


def _tokens(node: fx.Node) -> torch.Tensor:
    """A tensor of the shape that an op works on."""
    return value_of(node if name_of(node) == "reduce_bwd" else node.args[0])  # type: ignore[no-any-return]


def _has_neighbour(node: fx.Node) -> bool:
    """One that would be spared a pass over the tokens."""

    def is_backward(each: fx.Node) -> bool:
        return "backward" in each.meta.get("partitioner_tag", "")

    def can_join(other: fx.Node) -> bool:
        is_decomposed = _decomposition(other) not in (None, _softmax)
        return is_backward(other) == is_backward(node) and (nodes.is_loop(other) or is_decomposed)

    name = name_of(node)
    # A softmax reads its values twice, and they would be stored for that even as a prologue.
    takes_prologue = name != "reduce_bwd" and _decomposition(node) is not _softmax
    before = [nodes.producer(node.args[0])] if takes_prologue else []  # type: ignore[arg-type]
    outputs = [node]
    if name in ("combine_bwd", "reduce"):
        outputs = [item for item, place in nodes.results(node).items() if place == 1]
    after = [consumer for output in outputs for consumer in nodes.consumers(output)]
    feeds_reduction = nodes.has_kernels(_tokens(node)) and any(map(is_plain_reduction, after))
    return feeds_reduction or any(map(can_join, before + after))


def _copy(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Two results of a graph must not come to share memory. Inductor drops the copies that nothing needs."""
    return x.to(dtype, copy=True)


def _share_moments(graph: fx.Graph) -> None:
    """A variance is a mean and then a sum of squares. One pass can give both, and every other mean of those values."""
    for squares in calls(graph, "reduce"):
        values, center, offsets, _, _, term, wide = squares.args
        if term != "deviation" or not isinstance(center, fx.Node) or not nodes.has_kernels(value_of(values)):
            continue
        means = [
            node
            for node in calls(graph, "reduce")
            if node.args[:3] == (values, None, offsets) and node.args[4] in ("mean", "moments")
            if wide_dtype(node.args[6]) is wide  # type: ignore[arg-type]
        ]
        if not any(nodes.results(mean).get(center) == 0 for mean in means):
            continue
        moments = insert(means[0], run_reduce, values, None, offsets, means[0].args[3], "moments", None, wide)
        for mean in means:
            replace(mean, [insert(mean, _copy, moments[0], mean.args[6]), moments[1]])
        replace(squares, [moments[1]])


def _contiguous(function: Callable[..., Any], *arguments: Any) -> Any:
    """As every op's results are, which the views that follow rely on."""
    results = function(*arguments)
    return results.contiguous() if isinstance(results, torch.Tensor) else [each.contiguous() for each in results]


def decompose(graph: fx.Graph) -> None:
    _share_moments(graph)
    unpadded = {node for node in calls(graph, "from_dense") if node.args[3] in PADDED}  # smaller than their sources
    chosen = [
        (node, function)
        for node in graph.nodes
        if (function := _decomposition(node)) and _tokens(node).dtype in FLOAT_DTYPES
        if _has_neighbour(node) and can_gather(_tokens(node))
    ]
    for node, function in chosen:
        source = node.all_input_nodes[0]
        if function is _softmax and nodes.is_loop(nodes.producer(source)):
            # The exponents must be rounded as the statistics saw them, and Inductor rounds only what it stores.
            node.update_arg(0, nodes.from_memory(source, node))
        replace(node, insert(node, functools.partial(_contiguous, function), *node.args))
    for gather in calls(graph, "from_dense"):
        # The partitioner takes our ops for costly, and would save this one's result, which need never be stored.
        may_fuse = any(map(nodes.is_loop, nodes.consumers(gather))) and can_gather(value_of(gather))
        if may_fuse and gather not in unpadded:
            gather.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
