"""gather and scatter along the ragged axis: each position becomes a token, and torch does the rest on the values.

The input, the index and the source may each be jagged or dense. A dense one counts as rows of one length.
"""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops import padding
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.indices import inverse_offsets, uniform_offsets
from jagged._rules.generic.dims import axis_name, several_operands
from jagged._rules.generic.lengths import ALL, locate
from jagged._rules.indexing.index_tensors import AxisIndex, select
from jagged._rules.indexing.parse import INDEX_DTYPES
from jagged._rules.registry import SOUND, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap
from jagged_kernels.common.tokens import per_token


def shared_layout(func: Any, dim: int, operands: list[torch.Tensor]) -> Layout:
    """The layout of a jagged operand, once all are found to agree in their axes and device."""
    op, layout = name_of(func), next(x._layout for x in operands if isinstance(x, JaggedTensor))
    for operand in operands:
        if operand.dim() != operands[0].dim() or operand.device != operands[0].device:
            found = " and ".join(f"{list(x.shape)} on {x.device}" for x in operands)
            raise ValueError(f"{op}: the operands need the same number of axes and one device, but are {found}")
        if isinstance(operand, JaggedTensor) and operand._layout.axes != layout.axes:
            raise unsupported(func, "when the operands' batch and ragged axes do not line up")
    if dim % operands[0].dim() != layout.axes[1]:
        raise unsupported(func, axis_name(layout, [layout.axes[0]]))
    return layout


def _offsets_of(func: Any, operand: torch.Tensor, layout: Layout) -> torch.Tensor:
    rows, columns = (operand.size(axis) for axis in layout.axes)
    if rows != layout.rows:
        raise ValueError(f"{name_of(func)}: one operand has {layout.rows} rows and another {rows}; all need the same")
    return operand._offsets if isinstance(operand, JaggedTensor) else uniform_offsets(layout.offsets, rows, columns)


def as_values(func: Any, operand: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """An operand's values and offsets."""
    offsets = _offsets_of(func, operand, layout)
    return unwrap(operand) if isinstance(operand, JaggedTensor) else layout.standardize(operand).flatten(0, 1), offsets


def like(model: torch.Tensor, values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The inverse of `as_values`."""
    if isinstance(model, JaggedTensor):
        return wrap(values, model._layout)
    return layout.restore(values.unflatten(0, [model.size(axis) for axis in layout.axes])).contiguous()


def _require_integers(func: Any, index: torch.Tensor) -> torch.Tensor:
    if index.dtype not in INDEX_DTYPES:
        raise ValueError(f"{name_of(func)}: the index must be int64 or int32, not {index.dtype}")
    return index


def _tokens(func: Any, offsets: torch.Tensor, index: torch.Tensor, own: torch.Tensor, wrap: bool) -> torch.Tensor:
    """Positions `index [N, *F]`, which lie in the rows `own`, as tokens of the rows `offsets`."""
    _require_integers(func, index)
    # An index is often expanded over the features, and need not be looked up for each.
    distinct = index[(ALL, *[ALL if stride else slice(1) for stride in index.stride()[1:]])]
    rows = per_token(inverse_offsets(own, index.size(0)), index)
    return locate(name_of(func), offsets, rows, distinct, wrap).expand(index.shape)


def _lies_elsewhere(x: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    """Whether the index is ragged along another axis than `dim`, as one with some neighbours for each point is."""
    if not (isinstance(x, JaggedTensor) and isinstance(index, JaggedTensor) and x.dim() == index.dim()):
        return False
    (batch, ragged), own = x._layout.axes, index._layout.axes
    return batch == own[0] and ragged == dim % x.dim() != own[1]


def _neighbours(func: Any, x: torch.Tensor, dim: int, index: Any, broadcasts: bool) -> torch.Tensor:
    """The same picks as by an index tensor for each axis."""
    indices: list[AxisIndex] = []
    for axis, (size, wanted) in enumerate(zip(x.shape, index.shape, strict=True)):
        if axis == dim % x.dim():
            indices.append(_require_integers(func, index))
            continue
        is_batch, is_ragged = (axis == own for own in index._layout.axes)
        if broadcasts and not is_batch and (size == 1 or (wanted == 1 and not is_ragged)):
            wanted = size
        if size < wanted or (size != wanted and (is_batch or (broadcasts and not is_ragged))):
            raise ValueError(
                f"{name_of(func)}: the index {list(index.shape)} does not fit {list(x.shape)} at axis {axis}"
            )
        indices.append(torch.arange(wanted, device=x.device)[(*[None] * axis, ALL, *[None] * (x.dim() - axis - 1))])
    return select(func, x, indices, wrap_negatives=broadcasts).read(x)


@implements("gather", derivative=SOUND, on_features=several_operands)
def gather(func: Any, x: torch.Tensor, dim: int, index: torch.Tensor, **options: Any) -> torch.Tensor:
    """The result has the form of the index."""
    if options.get("sparse_grad"):
        raise unsupported(func, "with sparse_grad")
    if _lies_elsewhere(x, dim, index):
        return _neighbours(func, x, dim, index, broadcasts=False)
    layout = shared_layout(func, dim, [x, index])
    values, offsets = as_values(func, x, layout)
    return like(index, values.gather(0, _tokens(func, offsets, *as_values(func, index, layout), wrap=False)), layout)


@implements("take_along_dim", derivative=SOUND, broadcasts=True, on_features=several_operands)
def take_along_dim(func: Any, x: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    """As gather, but the other axes broadcast and negative positions count from the end of each row."""
    if _lies_elsewhere(x, dim, indices):
        return _neighbours(func, x, dim, indices, broadcasts=True)
    layout = shared_layout(func, dim, [x, indices])
    batch = layout.axes[0]
    sizes = [layout.rows if axis == batch else -1 for axis in range(x.dim())]
    x, indices = (t if isinstance(t, JaggedTensor) or t.size(batch) != 1 else t.expand(sizes) for t in (x, indices))
    values, offsets = as_values(func, x, layout)
    tokens = _tokens(func, offsets, *as_values(func, indices, layout), wrap=True)
    features = torch.broadcast_shapes(values.shape[1:], tokens.shape[1:])
    return like(indices, values.expand(-1, *features).gather(0, tokens.expand(-1, *features)), layout)


@implements("scatter scatter_add scatter_reduce", derivative=SOUND, in_place=True, on_features=several_operands)
def scatter(func: Any, x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """The result has the form of the input."""
    source, *rest = args or [options.pop("src" if "src" in options else "value")]
    per_entry = isinstance(source, torch.Tensor) and source.dim() > 0
    layout = shared_layout(func, dim, [x, index, source] if per_entry else [x, index])
    (values, offsets), (positions, own) = (as_values(func, operand, layout) for operand in (x, index))
    if per_entry:
        source = _leading_values(func, source, own, positions.size(0), layout)
    return like(
        x, func(values, 0, _tokens(func, offsets, positions, own, wrap=False), source, *rest, **options), layout
    )


def _leading_values(func: Any, source: torch.Tensor, wanted: torch.Tensor, total: int, layout: Layout) -> torch.Tensor:
    """The first values of each row of `source`, as many as the rows `wanted` hold."""
    offsets = _offsets_of(func, source, layout)
    if offsets is not wanted:
        _require_longer(name_of(func), offsets, wanted)
    if not isinstance(source, JaggedTensor):  # read in place: it may be a small tensor expanded to the padded shape
        return padding.from_dense(layout.standardize(source), wanted, total, "right")
    values = unwrap(source)
    if offsets is wanted:
        return values
    return copy_runs(values, Runs(total, wanted, offsets[:-1]), Runs(values.size(0), offsets, wanted[:-1], wanted))


def _require_longer(op: str, source: torch.Tensor, index: torch.Tensor) -> None:
    if not offsets_cache.is_readable(source):
        torch_private.assert_on_device((source.diff() >= index.diff()).all(), f"{op}: a row of the source is too short")
        return
    have, need = (offsets_cache.host_copy(offsets).diff() for offsets in (source, index))
    if (short := (have < need).nonzero()).numel():
        row = int(short[0])
        raise ValueError(
            f"{op}: row {row} has length {int(need[row])} in the index but only {int(have[row])} in the source"
        )
