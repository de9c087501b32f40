"""Give a number, a table or a `PerRow` the batch axis, and so make it an ordinary operand."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.generic.pointwise import standing_for
from jagged._rules.lowering.broadcasting import for_each_value
from jagged._sizes.uses import call_again
from jagged._structure import levels, offsets_cache
from jagged._structure.ambiguity import Batch, mark_batch, set_origin
from jagged._structure.layout import Layout, Ragged, sequences
from jagged._tensor.sizes import RaggedSize
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor, build, wrap
from jagged_kernels.common.precision import widest_float


def axis_of(op: str, size: RaggedSize, device: torch.device) -> Ragged:
    """The ragged axis that has this size, with its total. Only a size that is not linear needs a read."""
    formula, length = size.formula, size.formula.length
    if length is not None:
        offsets = length.offsets
        if offsets.device != device:
            offsets = offsets_cache.copied(offsets, lambda own: own.to(device))
        return Ragged(offsets, size.value, formula.total())
    if formula.is_linear and formula.grows() and formula.constant >= 0:
        return Ragged(formula.offsets(device), size.value, formula.total())
    return measured_axis(op, formula.on_host(), size.value, device)


def measured_axis(op: str, lengths: torch.Tensor, bound: int, device: torch.device) -> Ragged:
    """For lengths on the host. The bound grows to the longest."""
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    if shortest < 0:
        raise ValueError(f"{op}: a size must not be negative, but for row {int(lengths.argmin())} it is {shortest}")
    host = offsets_cache.running_sums(lengths)
    return Ragged(offsets_cache.from_host(host, device), max(bound, longest), int(host[-1]))


def layout_of(op: str, batch_dim: int, axes: dict[int, Ragged]) -> tuple[Layout, int]:
    """The layout with these ragged axes, and its number of values."""
    dims = sorted(axes)
    layouts = [sequences(axes[dim].offsets, axes[dim].offsets.size(0) - 1, axes[dim].bound) for dim in dims]
    layout = levels.crossing(op, layouts, (batch_dim, *dims))
    return layout, layout.count if len(dims) > 1 else axes[dims[0]].total  # type: ignore[return-value]


def blank(layout: Layout, count: int, features: Sequence[int]) -> JaggedTensor:
    """A JaggedTensor with no memory, which only shows its rows."""
    return build(layout.starts.new_zeros(()).expand(count, *features), layout)


def dense_on_rows(op: str, dense: torch.Tensor, batch_dim: int, sizes: dict[int, RaggedSize], factor: int = 1) -> Any:
    """Each row's part of `dense`, which reaches the bound or has size 1 along `sizes`.

    With a `factor`, the batch axis has that many entries for each row.
    """
    if factor != 1:
        parts = (1, 1) if dense.size(batch_dim) == 1 else (-1, factor)
        split = dense.unflatten(batch_dim, parts)
        split = split.expand([factor if dim == batch_dim + 1 else -1 for dim in range(split.dim())])
        lifted = dense_on_rows(op, split, batch_dim, {dim + (dim > batch_dim): size for dim, size in sizes.items()})
        return call_again(torch.Tensor.flatten, lifted, batch_dim, batch_dim + 1)
    layout, count = layout_of(op, batch_dim, {dim: axis_of(op, size, dense.device) for dim, size in sizes.items()})
    if not count:  # then the bound is no reason to refuse, nor is a size of 0
        features = layout.features(dense.shape)
        return wrap(dense.flatten()[:0].view(0, *features), layout)
    return standing_for(dense, for_each_value(torch.Tensor.expand, dense, layout, count, dense.dim()), layout)


def lifted(op: str, item: Any, rows: int, place: int) -> torch.Tensor:
    """A table or a `PerRow` with the batch axis at `place`, which counts from the right."""
    missing = max(-place - item.dim(), 0)
    dim = item.dim() + missing + place
    if type(item) is PerRow:
        return _joined(op, item, missing, dim)
    dense = item.as_subclass(torch.Tensor)[(None,) * missing]
    if dense.size(dim) not in (1, rows) or type(label := item._axes.get(dim - missing)) is RaggedSize:
        raise _no_batch_axis(op, item, dim - missing, rows)
    sizes = {own + missing: size for own, size in item._axes.items() if type(size) is RaggedSize}
    if any(type(size) is Batch and own != dim - missing for own, size in item._axes.items()):
        raise _no_batch_axis(op, item, dim - missing, rows)
    return dense_on_rows(op, dense, dim, sizes, label.size // label.rows if label else 1)  # type: ignore[no-any-return]


def lifted_to_heads(op: str, item: Any, rows: int, factor: int, place: int) -> torch.Tensor:
    """`lifted` for a batch axis with `factor` entries for each row."""
    if factor == 1 or (type(item) is Table and Batch in map(type, item._axes.values())):
        return lifted(op, item, rows, place)
    item = call_again(torch.Tensor.__getitem__, item, (None,) * max(-place - item.dim(), 0))
    if (size := item.size(place)) not in (1, rows * factor):
        raise _no_batch_axis(op, item, item.dim() + place, rows * factor)
    split = call_again(torch.Tensor.unflatten, item, place, (1, 1) if size == 1 else (rows, factor))
    sizes = [factor if dim == place else -1 for dim in range(-split.dim(), 0)]
    heads = call_again(torch.Tensor.expand, lifted(op, split, rows, place - 1), sizes)
    merged = call_again(torch.Tensor.flatten, heads, place - 1, place)
    if not isinstance(merged, JaggedTensor):
        set_origin(merged, {merged.dim() + place: Batch(rows * factor, rows)})
    return merged  # type: ignore[no-any-return]


def _no_batch_axis(op: str, item: Table | PerRow, dim: int, rows: int) -> ValueError:
    return ValueError(
        f"{op}: axis {dim} of the operand {list(torch_private.plain_size(item))}, which was made from a ragged size, "
        f"meets the batch axis; it needs size 1 there, or an entry for each of the {rows} rows"
    )


def stack_on_rows(x: Any, missing: int, batch_dim: int) -> torch.Tensor:
    """A view of its stack, with the rows along an axis that had size 1, or an entry for each."""
    stack: torch.Tensor = x._stack[(slice(None), *[None] * missing)]
    if stack.size(1 + batch_dim) == 1:
        return stack.transpose(0, 1 + batch_dim)[0]
    return stack.diagonal(0, 0, 1 + batch_dim).movedim(-1, batch_dim)


def _joined(op: str, x: PerRow, missing: int, batch_dim: int) -> torch.Tensor:
    """Where `x` has an entry for each row along that axis, each takes its own from its own version."""
    rows, varying = x._sources[0].formula.rows, x._varying_dims()
    if batch_dim - missing in varying or (size := 1 if missing else x.size(batch_dim)) not in (1, rows):
        raise _no_batch_axis(op, x, batch_dim - missing, rows)
    if x._stack is not None:
        dense, sizes = stack_on_rows(x, missing, batch_dim), {dim + missing: own for dim, own in x._axes.items()}
        return dense_on_rows(op, dense, batch_dim, sizes) if sizes else mark_batch(dense, rows, batch_dim)  # type: ignore[no-any-return]
    axes = (batch_dim, *(dim + missing for dim in varying))
    versions = [version[(None,) * missing].movedim(axes, tuple(range(len(axes)))) for version in x._versions]
    versions = [version.flatten(1, len(axes) - 1) if varying else version[:, None] for version in versions]
    entries = [version.unbind() for version in versions]
    parts = [entries[choice][row if size > 1 else 0] for row, choice in enumerate(x._choices)]
    values = torch.cat(parts) if parts else versions[0].flatten(0, 1)[:0]
    if not varying:
        return mark_batch(values.movedim(0, batch_dim), rows, batch_dim)
    return wrap(values, layout_of(op, batch_dim, {dim + missing: x._axis(dim) for dim in varying})[0])


def number_on_rows(number: Any, device: torch.device, dtype: torch.dtype, place: int) -> torch.Tensor:
    """As a dense tensor with the batch axis at `place`. It is computed on the device, so nothing is read."""
    values = number.formula.on_device(device, widest_float(device)).to(dtype)
    return mark_batch(values.view(len(values), *[1] * (-1 - place)), len(values))
