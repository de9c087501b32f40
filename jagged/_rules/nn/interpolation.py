"""`F.interpolate`, one axis after another. Along the ragged axis each row is resampled by its own length."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from jagged._base import torch_private
from jagged._base.checks import require_memory_for
from jagged._ops.indices import uniform_offsets
from jagged._ops.library import wide_dtype
from jagged._rules.generic.dtypes import widened
from jagged._rules.generic.lengths import derived_layout, for_each_token, positions_in
from jagged._rules.nn.pooling_2d import along_spatial_axis
from jagged._rules.nn.windows import require_long_rows, resized
from jagged._rules.registry import FUNCTION, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor, wrap

# By mode and number of spatial axes: the ATen operator, whose autocast policy holds.
_OPERATORS = {
    **{("nearest", count): f"upsample_nearest{count}d" for count in (1, 2, 3)},
    **{("nearest-exact", count): f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)},
    **{(mode, count): f"upsample_{mode}{count}d" for count, mode in enumerate(("linear", "bilinear", "trilinear"), 1)},
}


class _Axis(NamedTuple):
    """`F.interpolate`'s arguments for one axis."""

    size: int | None
    scale_factor: float | None
    mode: str
    align_corners: bool | None
    recompute_scale_factor: bool | None


def _for_each_axis(call: Call, name: str, count: int) -> list[Any]:
    given = list(call[name]) if isinstance(call[name], (list, tuple)) else [call[name]] * count
    if len(given) != count or any(each is not None and each <= 0 for each in given):
        raise ValueError(f"interpolate: {name} must be positive, for all {count} axes or for each, not {call[name]}")
    return given


@implements("interpolate", route=FUNCTION)
def interpolate(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """With a `size` for the ragged axis the result is dense."""
    call = Call(func, args, kwargs)
    x, mode, corners, recompute = (call[name] for name in ("input", "mode", "align_corners", "recompute_scale_factor"))
    if x._layout.axes[0] > 1:
        raise unsupported(func, "along the batch axis")
    if x._layout.axes[1] < 2 < x.dim():
        return wrap(call.run(input=unwrap(x).unsqueeze(1)).squeeze(1), x._layout)
    count, is_linear = x.dim() - 2, mode.endswith("linear")
    if (mode, count) not in _OPERATORS or call["antialias"] or not x.is_floating_point():
        raise unsupported(func, f"of {x.dtype} {list(x.shape)} in this mode")
    if (call["size"] is None) == (call["scale_factor"] is None) or (recompute and call["size"] is not None):
        raise ValueError("interpolate: give either size, or scale_factor and perhaps recompute_scale_factor")
    if corners is not None and not is_linear:
        raise ValueError(f"interpolate: align_corners is only for the linear modes, not for {mode!r}")
    sizes, scales = (_for_each_axis(call, name, count) for name in ("size", "scale_factor"))
    # There torch's own kernels disagree about an axis whose size happens to stay or to double.
    if count > 1 and not recompute and any(scale and scale > 1 and scale % 1 for scale in scales):
        raise unsupported(func, "with several axes and a fractional scale_factor above 1")
    x = widened(_OPERATORS[mode, count], x)
    dtype = x.dtype
    if is_linear:
        x = wrap(unwrap(x).to(wide_dtype(dtype)), x._layout)
    for dim in range(x.dim() - 1, 1, -1):
        axis = _Axis(sizes[dim - 2], scales[dim - 2], "linear" if is_linear else mode, corners, recompute)
        x = along_spatial_axis(x, dim, functools.partial(_resampled, func, axis))
    return wrap(unwrap(x).to(dtype), x._layout) if isinstance(x, JaggedTensor) else x.to(dtype)


def _resampled(func: Any, axis: _Axis, x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, JaggedTensor):
        return F.interpolate(x, *axis)
    with torch_private.no_torch_function():
        if axis.scale_factor is None:
            return _to_size(func, axis, x, axis.size or 0)
        return _by_factor(func, axis, x, axis.scale_factor)


def _to_size(func: Any, axis: _Axis, x: JaggedTensor, size: int) -> torch.Tensor:
    require_long_rows(func, x, 1, "a resampling")
    rows = x._layout.rows
    values = _sampled(axis, x, uniform_offsets(x._offsets, rows, size), rows * size)
    return values.unflatten(0, (rows, size)).mT.contiguous()


def _by_factor(func: Any, axis: _Axis, x: JaggedTensor, factor: float) -> JaggedTensor:
    least = math.floor(1 / factor)
    require_long_rows(func, x, least + (least * factor < 1), f"a scale_factor of {factor}")
    if factor % 1:
        layout, total = resized(func, x, lambda old: (old.double() * factor).long(), torch.sym_int(x.max_len * factor))
    else:
        times = int(factor)
        total = x._values.size(0) * times
        layout = derived_layout(x, lambda old: old * times, total, x.max_len * times)
    return wrap(_sampled(axis, x, layout.offsets, total), layout)


def _sampled(axis: _Axis, x: JaggedTensor, offsets: torch.Tensor, total: int) -> torch.Tensor:
    """The values `[total, C]` of the rows that `offsets` describe. Positions round as they do in torch's kernels."""
    values, is_linear = unwrap(x), axis.mode == "linear"
    require_memory_for(total, values)
    real = wide_dtype(values.dtype) if is_linear or values.is_cpu else torch.float32
    by_row = torch.stack([x._offsets[:-1].long(), x._offsets.diff().long(), offsets.diff().long()], 1)
    start, old, new = for_each_token(by_row, offsets, total).unbind(1)
    position = positions_in(offsets, total).to(real)
    if axis.align_corners:
        source = position * ((old - 1).to(real) / (new - 1).clamp(min=1))
    else:
        is_given = axis.scale_factor is not None and not axis.recompute_scale_factor
        step = 1 / axis.scale_factor if is_given else old.to(real) / new  # type: ignore[operator]
        source = (position if axis.mode == "nearest" else position + 0.5) * step
        source = (source - 0.5).clamp(min=0) if is_linear else source.float()
    source = position.where(old == new, source) if is_linear else source
    left = source.long().minimum(old - 1)
    found = values.index_select(0, start + left)
    if not is_linear:
        return found
    share = (source - left).clamp(max=1)[:, None]
    return torch.addcmul(found * (1 - share), values.index_select(0, start + (left + 1).minimum(old - 1)), share)
