"""Build a JaggedTensor from rows, from lengths, from row or position ids, or from a padded tensor."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from jagged._api.row_lists import join_rows
from jagged._api.row_shapes import Layouts, join_any_rows, require_depth, require_dims
from jagged._base import dynamo_private, torch_private
from jagged._base.checks import (
    as_host_array,
    integer_vector,
    require_memory_for,
    require_same_device,
    require_side,
    require_size,
    require_tensor,
)
from jagged._ops import levels as level_ops
from jagged._ops import padding
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout, sequences
from jagged._structure.size import larger
from jagged._structure.validation import layout_from_host
from jagged._tensor.tensor import JaggedTensor, nest, one_for_each_row, require_values, wrap, wrap_alias

Lengths = torch.Tensor | Sequence[int]


def from_rows(
    rows: Iterable[Any],
    *,
    ragged_dims: int | Sequence[int] | None = None,
    depth: int = 1,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    requires_grad: bool = False,
) -> JaggedTensor:
    """Copy rows `[L_i, *F]`, which may be tensors, arrays, Series or lists, into a `[B, j, *F]` tensor.

    `ragged_dims` names the axes of one row that vary, if not just the first: -1 for audio `[C, L]`, `(1, 2)` for images
    `[C, H, W]`. With `depth=2` each row is a sequence of such rows, or a JaggedTensor of them, and so on.

    The dtype is the rows' promotion, in which an empty row takes no part. Gradients flow back to tensors.

    >>> from_rows([[1, 2], [], [3]]).offsets()
    tensor([0, 2, 2, 3])
    >>> from_rows([torch.ones(2, 5), torch.ones(2, 3)], ragged_dims=-1).shape
    torch.Size([2, 2, 5])
    >>> from_rows([[[1], [2, 3]], [[4]]], depth=2).sum(2).tolist()
    [[1, 5], [4]]
    """
    is_traceable = torch.compiler.is_dynamo_compiling() and isinstance(rows, (list, tuple)) and not requires_grad
    if is_traceable and ragged_dims is None and depth == 1 and all(isinstance(row, torch.Tensor) for row in rows):
        return _from_rows(rows, dtype, device)
    return _from_any_rows(rows, ragged_dims, depth, dtype, device, requires_grad)


@dynamo_private.disable
def _from_any_rows(
    rows: Iterable[Any], ragged_dims: Any, depth: int, dtype: torch.dtype | None, device: Any, requires_grad: bool
) -> JaggedTensor:
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):  # iterating would give the names
        raise TypeError(f"from_rows: expected rows, not a {type(rows).__name__}; pass one column, as in rows[name]")
    listed = as_host_array(rows) if hasattr(rows, "to_pylist") else list(rows)
    joined = join_any_rows(listed, require_dims(ragged_dims), require_depth(depth), dtype)
    x = Layouts().wrap(joined._replace(values=joined.values.to(device=device)))
    if requires_grad:
        x.requires_grad_()
    return x


@dynamo_private.allow_in_graph
def _from_rows(rows: Any, dtype: torch.dtype | None, device: Any) -> JaggedTensor:
    values, lengths = join_rows(rows, dtype)
    values = values.to(device=device)
    return wrap(values, _layout_of(lengths, values, values.size(0), None)[0])


def _layout_of(lengths: Lengths, data: torch.Tensor, total: int | None, max_len: int | None) -> tuple[Layout, int]:
    """The layout and total of rows of `data`. Under the compiler the lengths must be numbers, symbolic or not."""
    if not torch_private.is_traced(JaggedTensor._plain(data)):
        layout = _host_layout(integer_vector(lengths, "lengths"), total, data.device, max_len)
        return layout, offsets_cache.summarize(layout.offsets, "lengths")[0]
    sums = [0, *itertools.accumulate(require_size(length, "each length") for length in lengths)]
    longest = functools.reduce(larger, lengths, 0)
    if total is not None and sums[-1] != total:
        raise _wrong_sum(total, sums[-1])
    if max_len is not None and max_len < longest:
        raise ValueError(f"max_len is {max_len} but the lengths describe a row of length {longest}")
    offsets = torch.stack([torch.full((), end, dtype=torch.int64, device=data.device) for end in sums])
    return sequences(offsets, len(lengths), longest if max_len is None else max_len), sums[-1]


def _wrong_sum(total: int, found: int) -> ValueError:
    return ValueError(f"lengths must add up to the number of values, {total}, but their sum is {found}")


def _host_layout(lengths: torch.Tensor, total: int | None, device: torch.device, max_len: int | None) -> Layout:
    """Reads `lengths` if they are on a device. A total of None is whatever they add up to."""
    lengths = lengths.cpu()
    shortest, longest = map(int, lengths.aminmax()) if lengths.numel() else (0, 0)
    if shortest < 0:
        row = int((lengths < 0).nonzero()[0])
        raise ValueError(f"lengths must not be negative, but row {row} has length {int(lengths[row])}")
    host = offsets_cache.running_sums(lengths)
    if (found := int(host[-1])) != total and total is not None:
        raise _wrong_sum(total, found)
    extremes = (shortest, longest) if longest * host.size(0) < 2**63 else None  # or the sums may have overflowed
    return layout_from_host(host, found, device, max_len, "lengths", extremes=extremes)


@dynamo_private.allow_in_graph
def from_lengths(values: torch.Tensor, lengths: Lengths, max_len: int | None = None) -> JaggedTensor:
    """Cut `values [total, *F]` into rows of these lengths, sharing its memory and history.

    The result has rows of rows if `lengths` is a JaggedTensor, or if `values` is one, whose rows they then count.

    >>> x = from_lengths(torch.tensor([1, 2, 3]), [2, 0, 1])
    >>> x.tolist(), from_lengths(x, [1, 2]).tolist()
    ([[1, 2], [], [3]], [[[1, 2]], [[], [3]]])
    """
    if isinstance(lengths, JaggedTensor):
        outer = _outer_levels(lengths.to(require_tensor(values, "values", 1).device))  # type: ignore[arg-type]
        return functools.reduce(nest, outer[::-1], from_lengths(values, lengths.values(), max_len))
    items = one_for_each_row(values) if isinstance(values, JaggedTensor) else require_values(values)
    if isinstance(lengths, torch.Tensor) and not offsets_cache.is_readable(lengths):
        offsets = offsets_cache.running_sums(integer_vector(lengths, "lengths"))
        return JaggedTensor(values, offsets.to(values.device), max_len)
    max_len = None if max_len is None else require_size(max_len, "max_len")
    layout = _layout_of(lengths, items, items.size(0), max_len)[0]
    return nest(values, layout) if isinstance(values, JaggedTensor) else wrap_alias(values, layout)


def _outer_levels(lengths: JaggedTensor) -> list[Layout]:
    """The levels of jagged lengths, each as sequences."""
    layout = lengths._layout
    if layout.merged or layout.axes != tuple(range(lengths.dim())) or len(layout.outer_dims) + 2 != lengths.dim():
        raise ValueError(
            f"jagged lengths must be [B, j] or rows of such rows, with one length for each inner row, but their shape "
            f"is {list(lengths.shape)}, with ragged axes {sorted(layout.ragged_dims)}"
        )
    layout.require_current(lengths._values)
    return [levels.only(layout, dim) for dim in layout.ragged_dims]


@dynamo_private.disable
def from_row_ids(values: torch.Tensor, row_ids: torch.Tensor | Sequence[int], rows: int | None = None) -> JaggedTensor:
    """Copy each of `values [total, *F]` into the row that `row_ids [total]` names, keeping their order in a row.

    The ids need not be sorted. There are `rows` rows, by default up to the largest id. Gradients flow back.

    >>> from_row_ids(torch.tensor([5, 6, 7]), torch.tensor([2, 0, 2]), rows=4).tolist()
    [[6], [], [5, 7], []]
    """
    total, ids = require_values(values).size(0), JaggedTensor._plain(integer_vector(row_ids, "row_ids"))
    if ids.size(0) != total:
        raise ValueError(f"from_row_ids: there are {total} values but {ids.size(0)} row ids; each needs one")
    ids, order = ids.sort(stable=True)
    if rows is None:
        rows = max(int(ids[-1]) + 1, 0) if total else 0
    rows = require_size(rows, "rows")
    require_memory_for(rows + 1, ids)
    host = torch.searchsorted(ids, torch.arange(rows + 1, device=ids.device)).cpu()
    if host[0] != 0 or host[-1] != total:
        stray = 0 if host[0] != 0 else -1
        raise IndexError(f"from_row_ids: value {int(order[stray])} has row id {int(ids[stray])}, outside [0, {rows})")
    layout = layout_from_host(host, total, values.device, None, "row ids")
    grouped = values.index_select(0, order.to(values.device))
    return (
        wrap(grouped, layout) if type(grouped) is torch.Tensor else wrap_alias(grouped, layout)
    )  # it may be flattened


@dynamo_private.disable
def from_position_ids(values: torch.Tensor, position_ids: torch.Tensor | Sequence[int]) -> JaggedTensor:
    """Cut packed `values [total, *F]` into rows, one starting wherever `position_ids [total]` do not go up by one.

    That is transformers' rule for packed sequences. Both may also be batches, `[B, S, *F]` and `[B, S]` or `[1, S]`,
    dense or jagged, whose rows are cut in turn. The result shares history with `values`, and memory if that flattens.

    >>> from_position_ids(torch.tensor([5, 6, 7, 8, 9]), [0, 1, 0, 0, 1]).tolist()
    [[5, 6], [7], [8, 9]]
    """
    if not (isinstance(values, JaggedTensor) or getattr(position_ids, "ndim", 1) == 2):
        positions = JaggedTensor._plain(integer_vector(position_ids, "position_ids"))
        if positions.size(0) != require_values(values).size(0):
            raise ValueError(
                f"from_position_ids: values of shape {list(values.shape)} need {values.size(0)} position ids, but "
                f"there are {positions.size(0)}"
            )
        return from_starts(values, breaks_in(positions))
    values = _as_batch(values, "values")
    if isinstance(position_ids, JaggedTensor):
        batch = _as_batch(position_ids, "position_ids")
        values._layout.require_same_rows(batch._layout, "from_position_ids")
    else:  # as everywhere, a dense operand gives each row its first entries
        dense = torch.as_tensor(position_ids, device=values.device)
        if dense.dim() != 2 or dense.size(0) not in (1, values.size(0)):
            raise ValueError(
                f"from_position_ids: values have {values.size(0)} rows, so dense position_ids must be "
                f"[{values.size(0)}, S] or [1, S], not {list(dense.shape)}"
            )
        batch = from_dense(dense.expand(values.size(0), -1), like=values)
    positions = integer_vector(batch.values(), "position_ids")
    return from_starts(values.values(), breaks_in(positions) | (batch.positions().values() == 0))


def breaks_in(positions: torch.Tensor) -> torch.Tensor:
    """True at the first entry, and at each that is not one more than the one before."""
    return positions.diff(prepend=positions[:1]) != 1


def _as_batch(x: Any, name: str) -> JaggedTensor:
    if not isinstance(x, JaggedTensor):
        return from_equal_rows(require_tensor(x, name, 2))
    if not x._layout.is_sequences or x._layout.axes != STANDARD_AXES:
        raise ValueError(f"from_position_ids: {name} must be like [B, j, *F], with the batch and ragged axes first")
    return x


def from_equal_rows(dense: torch.Tensor) -> JaggedTensor:
    """`dense [B, S, *F]`, which has no padding, as B rows of length S."""
    return from_lengths(dense.flatten(0, 1), [dense.size(1)] * dense.size(0))


def from_starts(values: torch.Tensor, is_start: torch.Tensor) -> JaggedTensor:
    """Cut `values [total, *F]` before each true entry of `is_start [total]`, which is read. The first must be true."""
    starts = is_start.cpu().nonzero().squeeze(1)
    return from_lengths(values, starts.diff(append=starts.new_tensor([values.size(0)])))


def from_dense(
    dense: torch.Tensor,
    lengths: Lengths | None = None,
    *,
    mask: torch.Tensor | None = None,
    like: JaggedTensor | None = None,
    padding_side: str = "right",
) -> JaggedTensor:
    """Copy the real values out of `dense [B, S, *F]`. Exactly one argument says which those are.

    `lengths [B]`, or the rows of `like`, count them from the side opposite the padding. `mask [B, S]` marks them
    one by one, with true or any non-zero integer, and may have gaps.

    `like` may have several ragged axes, and jagged `lengths [B, j]` take rows of rows out of `dense [B, S, S2, *F]`.

    >>> dense = torch.tensor([[1, 2, 3], [4, 5, 6]])
    >>> from_dense(dense, [2, 1], padding_side="left").tolist()
    [[2, 3], [6]]
    >>> from_dense(dense, mask=dense % 2 == 1).tolist()
    [[1, 3], [5]]
    """
    if sum(argument is not None for argument in (lengths, mask, like)) != 1:
        raise ValueError("from_dense needs exactly one of lengths, mask and like")
    if isinstance(dense, JaggedTensor):
        raise ValueError("dense is already a JaggedTensor")
    require_tensor(dense, "dense", 2)
    require_side(padding_side)
    if like is not None:
        return _from_like(dense, like, padding_side)
    if mask is not None:
        return _from_mask(dense, mask)
    assert lengths is not None
    if isinstance(lengths, JaggedTensor):
        return _from_like(dense, _blank_rows(lengths, dense.device), padding_side)
    return (_from_lengths if isinstance(lengths, (list, tuple)) else _from_read_lengths)(dense, lengths, padding_side)


@dynamo_private.disable
def _blank_rows(lengths: JaggedTensor, device: torch.device) -> JaggedTensor:
    total = int(integer_vector(lengths.values().flatten(), "lengths").sum())
    return from_lengths(torch.empty(max(total, 0), 0, device=device), lengths)


@dynamo_private.allow_in_graph
def _from_like(dense: torch.Tensor, like: JaggedTensor, side: str) -> JaggedTensor:
    if not isinstance(like, JaggedTensor):
        raise TypeError(f"like must be a JaggedTensor, not {type(like).__name__}")
    if like._layout.groups or like._layout.merged:
        raise like._layout.refusal("from_dense", "as `like`", "dense.expand_as(like) takes the real values.")
    require_same_device("from_dense", (dense, like._values))
    if not like._layout.is_sequences:
        return _gather_levels(dense, like, side)
    # As in `with_values`: `like.to_dense()` comes back with its axes where they were.
    layout = like._layout if dense.dim() == like._values.dim() + 1 else like._layout.moved(*STANDARD_AXES)
    return _gather(layout.standardize(dense), layout, like._offsets, like._values.size(0), side)


@dynamo_private.allow_in_graph
def _from_lengths(dense: torch.Tensor, lengths: Lengths, side: str) -> JaggedTensor:
    layout, total = _layout_of(lengths, dense, None, None)
    return _gather(dense, layout, layout.offsets, total, side)


@dynamo_private.disable
def _from_read_lengths(dense: torch.Tensor, lengths: Lengths, side: str) -> JaggedTensor:
    return _from_lengths(dense, lengths, side)


def _gather(dense: torch.Tensor, layout: Layout, offsets: torch.Tensor, total: int, side: str) -> JaggedTensor:
    _require_room(dense, layout)
    return wrap(padding.from_dense(dense, offsets, total, side), layout)


def _gather_levels(dense: torch.Tensor, like: JaggedTensor, side: str) -> JaggedTensor:
    layout = like._layout
    layout.require_current(like._values)
    if require_tensor(dense, "dense", len(layout.axes)).dim() != like.dim():
        layout = like._in_logical_order().moved(*range(len(layout.axes)))
    _require_room(dense := layout.standardize(dense), layout)
    return wrap(level_ops.unpadded(dense, layout, side), layout)


def _require_room(dense: torch.Tensor, layout: Layout) -> None:
    """For `dense [B, *ragged, *F]`."""
    if dense.size(0) != layout.rows:
        raise ValueError(f"from_dense: dense has {dense.size(0)} rows, but {layout.rows} lengths were given")
    for columns, (offsets, bound, *_), dim in zip(dense.shape[1:], layout.ragged, layout.ragged_dims, strict=False):
        if columns < bound:
            longest = offsets_cache.summarize(offsets, "offsets")[1] if offsets_cache.is_readable(offsets) else bound
            if columns < longest:
                where = "" if layout.is_sequences else f" along axis {dim}"
                raise ValueError(
                    f"from_dense: dense is too short: it has {columns} columns{where}, but a row has length "
                    f"{longest}; pad it, or clamp the lengths"
                )


@dynamo_private.disable
def _from_mask(dense: torch.Tensor, mask: torch.Tensor) -> JaggedTensor:
    if require_tensor(mask, "mask", 0).shape != dense.shape[:2]:
        advice = (
            "; a mask cannot tell an empty inner row from padding, so for rows of rows pass like=, or "
            "lengths=jagged.from_dense(mask.sum(2), mask=mask.any(2)) if none is empty and none has gaps"
        )
        is_deeper = mask.dim() > 2 and mask.shape == dense.shape[: mask.dim()]
        raise ValueError(
            f"mask must have the shape {list(dense.shape[:2])}, not {list(mask.shape)}{advice * is_deeper}"
        )
    if mask.is_floating_point() or mask.is_complex():
        raise ValueError(f"mask must be bool or integer, not {mask.dtype}; compare it, as in mask != 0")
    mask = mask.bool()
    # One read fetches the lengths, and whether the mask is plain padding, which the kernel can take.
    steps = mask.to(torch.int8).diff(dim=1)
    report = torch.cat([mask.sum(1), (steps > 0).any().view(1), (steps < 0).any().view(1)]).cpu()
    lengths, (rises, falls) = report[:-2], report[-2:].tolist()
    if not (rises and falls):
        return _from_lengths(dense, lengths, "left" if rises else "right")
    marked = torch.nonzero_static(mask, size=int(lengths.sum())).to(dense.device)
    return wrap(dense[marked.unbind(1)], _host_layout(lengths, None, dense.device, None))
