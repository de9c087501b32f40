"""Filter, slice and split with a different choice in each row, which torch has no spelling for."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import integer_vector, require_tensor
from jagged._rules.generic.lengths import host_offsets, measured_layout, one_for_each_value
from jagged._rules.indexing.masks import marked_tokens
from jagged._rules.lowering.nested import OuterLevel, inner_rows, is_nested, moved_inner_rows
from jagged._rules.shape.inner_rows import remembered
from jagged._rules.shape.slicing import Bound, cut, span_in_rows
from jagged._structure import nesting
from jagged._tensor.autograd import unwrap
from jagged._tensor.sizes import RaggedSize
from jagged._tensor.tensor import JaggedTensor, wrap

Positions = torch.Tensor | Sequence[int] | int


@dynamo_private.disable
def keep_where(x: JaggedTensor, mask: torch.Tensor) -> JaggedTensor:
    """A copy of the values that `mask` marks, each still in its row. The bound is the longest row that is left.

    `mask` is bool: jagged `[B, j]` with the same lengths, or dense `[B, S]`. Reads the device once. Of rows of
    rows, such a mask keeps whole inner rows, and a jagged `[B, j, k]` keeps entries of those.

    >>> x = jagged.from_rows([[1, 2, 3], [4], [5, 6]])
    >>> keep_where(x, x % 2 == 1).tolist()
    [[1, 3], [], [5]]
    """
    _require_jagged("keep_where", x)
    if is_nested(x) and is_nested(mask):
        with torch_private.no_torch_function():
            outer = OuterLevel("keep_where", [x, mask]).layout
            kept = keep_where(inner_rows(x), inner_rows(mask))  # type: ignore[arg-type]
            ragged_dims = x._layout.ragged_dims
            return wrap(unwrap(kept), nesting.nested(outer, kept._layout.moved(*ragged_dims), kept._values.size(0)))
    if is_nested(x):
        return _along_outer_level("keep_where", x, lambda table: keep_where(table, mask))
    if isinstance(mask, JaggedTensor) and not mask._layout.is_sequences:
        raise mask._layout.refusal("keep_where", "as its mask")
    if require_tensor(mask, "mask", 0).dtype is not torch.bool:
        raise ValueError(f"keep_where: the mask must be bool, not {mask.dtype}; compare it, as in mask != 0")
    if mask.dim() < 2:
        raise ValueError(
            f"keep_where: the mask needs a batch axis, but its shape is {list(mask.shape)}; pass x.with_values(mask) "
            "if it has an entry for each value, or mask[None] if it has one for each position"
        )
    with torch_private.no_torch_function():
        tokens, layout = marked_tokens("keep_where", x, one_for_each_value("keep_where", x, mask, "the mask"))
        return remembered(x, wrap(unwrap(x).index_select(0, tokens), layout))


@dynamo_private.disable
def slice_rows(x: JaggedTensor, start: Positions | None = None, stop: Positions | None = None) -> JaggedTensor:
    """A copy whose row i is `x[i][start[i] : stop[i]]` along the ragged axis. The bound is its longest row.

    `start` and `stop` are each `[B]`, one integer for all rows, or None. As in Python, negative ones count from
    the end of the row, and those beyond an end stop there. Reads the device once if either is there.

    >>> x = jagged.from_rows([[1, 2, 3], [4, 5]])
    >>> slice_rows(x, torch.tensor([1, -1]), 9).tolist()
    [[2, 3], [5]]
    """
    _require_jagged("slice_rows", x)
    if is_nested(x):
        return _along_outer_level("slice_rows", x, lambda table: slice_rows(table, start, stop))
    with torch_private.no_torch_function():
        first, count = _span(x, _bound(x, start, "start"), _bound(x, stop, "stop"))
        return remembered(x, cut(x, first, *measured_layout(x, count)))


@dynamo_private.disable
def split_rows(x: JaggedTensor, at: Positions) -> tuple[JaggedTensor, JaggedTensor]:
    """`slice_rows(x, None, at)` and `slice_rows(x, at, None)`, which `torch.cat` along the ragged axis joins again.

    Reads `at [B]` if it is on the device.

    >>> before, after = split_rows(jagged.from_rows([[1, 2, 3], [4, 5]]), [1, -2])
    >>> before.tolist(), after.tolist()
    ([[1], []], [[2, 3], [4, 5]])
    """
    _require_jagged("split_rows", x)
    if at is None:
        raise TypeError("at must be an integer, or one for each row, not None")
    at = at.cpu() if isinstance(at, torch.Tensor) else at
    return slice_rows(x, None, at), slice_rows(x, at, None)


def _require_jagged(op: str, x: object) -> None:
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"x must be a JaggedTensor, not {type(x).__name__}")
    if not (x._layout.is_sequences or x._layout.is_nested) or x._layout.groups or x._layout.merged:
        raise x._layout.refusal(op)


def _along_outer_level(op: str, x: JaggedTensor, choose: Callable[[Any], JaggedTensor]) -> JaggedTensor:
    with torch_private.no_torch_function():
        return moved_inner_rows(op, [x], lambda tables: choose(tables[0]))  # type: ignore[no-any-return]


def _bound(x: JaggedTensor, given: Any, name: str) -> Bound:
    if type(given) is RaggedSize:
        given = given.formula.on_host()
    if given is None or not (isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0):
        return given if given is None else operator.index(given)
    bound = JaggedTensor._plain(integer_vector(given, name))
    if bound.size(0) != x._layout.rows:
        raise ValueError(f"{name} must have one entry for each of the {x._layout.rows} rows, but has {bound.size(0)}")
    return bound if bound.is_cpu else bound.to(x.device)


def _span(x: JaggedTensor, *bounds: Bound) -> tuple[torch.Tensor, torch.Tensor]:
    """Work on the host unless a bound is on the device."""
    on_host = all(bound.is_cpu for bound in bounds if isinstance(bound, torch.Tensor))
    lengths = (host_offsets("slice_rows", x) if on_host else x._offsets).diff().long()
    return span_in_rows(lengths, *(b.to(lengths.device) if isinstance(b, torch.Tensor) else b for b in bounds))
