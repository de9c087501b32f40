"""Boolean masks. A selection lists its elements in the order of the logical axes, as on a dense tensor."""

from typing import Any

import torch

from jagged._ops import padding
from jagged._rules.generic.lengths import measured_layout
from jagged._rules.lowering.broadcasting import align
from jagged._rules.registry import FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.offsets_cache import require_readable
from jagged._structure.size import contiguous_strides
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, build, wrap


def coordinates(op: str, x: JaggedTensor) -> torch.Tensor:
    """The indices `[N, rank]` of the elements that are not zero. Reads the device."""
    offsets = require_readable(op, x._offsets)
    token, *features = unwrap(x).nonzero().unbind(1)
    row = x.inverse_offsets().index_select(0, token).long()
    columns = x._layout.arrange(row, token - offsets.index_select(0, row), features)
    found = torch.stack(columns, 1)
    if x._layout.axes == STANDARD_AXES:
        return found
    rank: Any = sum(column * stride for column, stride in zip(columns, contiguous_strides(x.shape), strict=True))
    return found.index_select(0, rank.argsort())


def marked_tokens(op: str, x: JaggedTensor, marks: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    """The tokens that `marks [total]` keeps, and their rows. Reads the new lengths from the device."""
    layout, total = measured_layout(x, offsets_cache.running_sums(marks)[require_readable(op, x._offsets)].diff())
    return torch.nonzero_static(marks, size=total).flatten(), layout


def fitted_mask(func: Any, x: torch.Tensor, mask: torch.Tensor, start: int) -> torch.Tensor:
    """A mask for the axes of `x` from `start` on, checked, and jagged if it covers the batch and ragged axes."""
    op, shape, covered = name_of(func), list(mask.shape), list(x.shape[start : start + mask.dim()])
    axes = [axis - start for axis in x._layout.axes] if isinstance(x, JaggedTensor) else [-1, -1]
    has_batch, has_ragged = (0 <= axis < mask.dim() for axis in axes)
    if isinstance(mask, JaggedTensor):
        ragged = mask._layout.axes[1]
        if isinstance(x, JaggedTensor):
            if tuple(axes) != mask._layout.axes:
                raise unsupported(func, "with a jagged mask whose batch and ragged axes are not its own")
            x._layout.require_same_rows(mask._layout, op)
        if isinstance(x, JaggedTensor) or covered[ragged] >= shape[ragged]:
            covered[ragged] = shape[ragged]
    elif has_ragged and shape[axes[1]] >= covered[axes[1]]:
        covered[axes[1]] = shape[axes[1]]
    if shape != covered:
        raise IndexError(f"{op}: a mask of shape {shape} does not fit {list(x.shape)} from axis {start} on")
    if isinstance(mask, JaggedTensor) or not has_ragged:
        return mask
    assert isinstance(x, JaggedTensor)
    if not has_batch:
        if mask.dim() > 1:
            raise unsupported(func, "with a mask that covers its ragged axis and features, but not its batch axis")
        return mask
    layout = x._layout.moved(*axes)
    return build(padding.from_dense(layout.standardize(mask.to(x.device)), x._offsets, len(x._values), "right"), layout)


@implements("nonzero", "argwhere", route=FUNCTION)
def nonzero(func: Any, x: JaggedTensor, *, as_tuple: bool = False) -> Any:
    found = coordinates(name_of(func), x)
    return found.unbind(1) if as_tuple else found


def _in_logical_order(func: Any, x: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, Any, Layout]:
    """The values of `x` broadcast against `mask`, and an index that takes the marked ones in the dense order."""
    if mask.dtype is not torch.bool:
        raise ValueError(f"{name_of(func)}: the mask must be bool, not {mask.dtype}")
    layout, operands = align(func, (x, mask))
    values, marks = torch.broadcast_tensors(*operands)
    if layout.axes == STANDARD_AXES:
        return values, marks, layout
    columns = coordinates(name_of(func), build(marks, layout)).unbind(1)
    row, position = (columns[axis] for axis in layout.axes)
    return values, (layout.offsets[row] + position, *layout.features(columns)), layout


@implements("masked_select", route=FUNCTION)
def masked_select(func: Any, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    values, where, _ = _in_logical_order(func, x, mask)
    return values.masked_select(where) if isinstance(where, torch.Tensor) else values[where]


@implements("masked_scatter", in_place=True)
def masked_scatter(func: Any, x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """The marked elements take those of a dense `source` in turn, across all rows."""
    if isinstance(source, JaggedTensor):
        raise unsupported(func, "as the source")
    values, where, layout = _in_logical_order(func, x, mask)
    if isinstance(where, torch.Tensor):
        return wrap(values.masked_scatter(where, source), layout)
    count = where[0].size(0)
    if source.numel() < count:
        raise ValueError(f"masked_scatter: the mask marks {count} elements, but the source has {source.numel()}")
    return wrap(values.index_put(where, source.flatten()[:count]), layout)
