"""flip, roll, repeat, pad and diff, along any axes. Along the ragged axis each row goes by its own length."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim, require_memory, require_memory_for, require_size
from jagged._ops.copy_rows import copy_runs
from jagged._ops.sort import reorder
from jagged._rules.generic.dims import axis_name, one_operand
from jagged._rules.generic.dtypes import widened
from jagged._rules.generic.lengths import (
    derived_layout,
    for_each_token,
    lengths_to_measure,
    measured_layout,
    one_for_each_value,
    positions_in,
    require_lengths,
    sliced_rows,
)
from jagged._rules.generic.pointwise import pointwise
from jagged._rules.lowering import Declaration, lower
from jagged._rules.lowering.broadcasting import require_only_first
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, MOVES, SOUND, implements
from jagged._rules.shape.cat import cat
from jagged._rules.shape.slicing import cut, slice_axis
from jagged._rules.shape.whole_rows import pick_rows, reorder_rows
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout
from jagged._structure.offsets_cache import require_readable
from jagged._structure.size import larger
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result
from jagged_kernels.common.operands import RowSlice
from jagged_kernels.common.precision import widest_float
from jagged_kernels.common.tokens import per_token

# From the positions of a result, and the length that the axis had, to the positions that they read.
Source = Callable[[torch.Tensor, Any], torch.Tensor]


def _reindexed(x: JaggedTensor, source: Source, layout: Layout | None = None, total: int | None = None) -> JaggedTensor:
    """Rows of `layout`, by default those of `x`, that read from the same rows of `x`."""
    old, new = x._offsets, x._offsets if layout is None else layout.offsets
    total = x._values.size(0) if total is None else total
    starts, lengths = (for_each_token(per_row, new, total).long() for per_row in (old, old.diff()))
    return wrap(unwrap(x).index_select(0, starts + source(positions_in(new, total), lengths)), layout or x._layout)


def _modulo(position: torch.Tensor, length: Any) -> torch.Tensor:
    """Inductor's CPU code also divides in a vector's unused lanes, whose zeros would kill the process."""
    return position % (length.clamp(min=1) if isinstance(length, torch.Tensor) else length)


def _on_features(x: JaggedTensor, change: Callable[[torch.Tensor], torch.Tensor]) -> JaggedTensor:
    return wrap(change(unwrap(x)), x._layout)


def _axis_by_axis(func: Any, x: Any, steps: Iterable[tuple[int, Callable[[Any, int], torch.Tensor]]]) -> Any:
    """For a structure other than sequences: make each change, which takes a tensor and an axis, along its axis."""
    for dim, change in steps:

        def run(operands: Sequence[torch.Tensor], dims: Any, change: Any = change) -> torch.Tensor:
            with torch_private.torch_function_on():
                return change(operands[0], dims[0])  # type: ignore[no-any-return]

        x = lower(func, run, [x], [dim], Declaration(effect=MOVES))
    return x


implements("flip", route=DISPATCH, derivative=SOUND)(one_operand)


@implements("flip", route=FUNCTION, takes=ANY)
def flip(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> JaggedTensor:
    dims = [positive_dim(dim, x.dim(), "flip") for dim in one_list(*listed, *named.values())]
    if len(set(dims)) != len(dims):
        raise ValueError(f"flip: the axes {dims} must all differ")
    if not x._layout.is_sequences:
        return _axis_by_axis(func, x, [(dim, torch.Tensor.flip) for dim in dims]) if dims else x.clone()  # type: ignore[return-value]
    (batch, ragged), features = x._layout.axes, x._layout.feature_dims(dims)
    if features or not dims:
        x = _on_features(x, lambda values: values.flip(features))
    if ragged in dims:
        x = wrap_result(reorder(unwrap(x), x._offsets, None), x._layout)
    return reorder_rows(x, lambda rows: rows.flip(0)) if batch in dims else x


@implements("flipud", "__reversed__", "fliplr", route=FUNCTION, takes=ANY)
def flip_one_axis(func: Any, x: JaggedTensor) -> JaggedTensor:
    return flip(func, x, int(name_of(func) == "fliplr"))


implements("roll", route=DISPATCH, derivative=SOUND)(one_operand)


@implements("roll", route=FUNCTION, takes=ANY)
def roll(func: Any, x: JaggedTensor, shifts: Any, dims: Any = ()) -> JaggedTensor:
    shifts, dims = (
        one_list(shifts),
        [positive_dim(dim, x.dim(), "roll") for dim in one_list(() if dims is None else dims)],
    )
    if not dims:
        raise unsupported(func, axis_name(x._layout, None))
    if len(shifts) != len(dims):
        raise ValueError(f"roll: there are {len(shifts)} shifts for {len(dims)} axes; each needs one")
    if not x._layout.is_sequences:
        steps = [(dim, lambda t, dim, shift=shift: t.roll(shift, dim)) for shift, dim in zip(shifts, dims, strict=True)]
        return _axis_by_axis(func, x, steps)  # type: ignore[no-any-return]
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, shift, dim)
    return x


def _rolled(x: JaggedTensor, shift: int, dim: int) -> JaggedTensor:
    if dim == x._layout.axes[0]:
        return reorder_rows(x, lambda rows: rows.roll(shift))
    if dim == x._layout.axes[1]:
        return wrap_result(reorder(unwrap(x), x._offsets, shift), x._layout)
    return _on_features(x, lambda values: values.roll(shift, x._layout.values_dim(dim)))


@implements("fft_fftshift", "fft_ifftshift", route=FUNCTION)
def fftshift(func: Any, x: JaggedTensor, dim: Any = None) -> JaggedTensor:
    sign = 1 if name_of(func) == "fft_fftshift" else -1
    for axis in range(x.dim()) if dim is None else [positive_dim(d, x.dim(), name_of(func)) for d in one_list(dim)]:
        if axis == x._layout.axes[1]:
            x = _reindexed(x, lambda position, length: _modulo(position - sign * (length // 2), length))
        else:
            x = _rolled(x, sign * (x.size(axis) // 2), axis)
    return x


def _stretched(x: JaggedTensor, times: int, source: Source) -> JaggedTensor:
    total = x._values.size(0) * times
    return _reindexed(x, source, derived_layout(x, lambda lengths: lengths * times, total, x.max_len * times), total)


@implements("repeat", "tile", route=FUNCTION, takes=ANY)
def repeat(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> JaggedTensor:
    counts = [require_size(count, f"a count of {name_of(func)}") for count in one_list(*listed, *named.values())]
    if name_of(func) == "tile":
        counts = [*[1] * (x.dim() - len(counts)), *counts]
    if len(counts) < x.dim():
        raise ValueError(
            f"repeat: a tensor of shape {list(x.shape)} needs {x.dim()} counts, but there are {len(counts)}"
        )
    if len(counts) > x.dim():
        x = x[(None,) * (len(counts) - x.dim())]  # type: ignore[assignment]
    if not x._layout.is_sequences:
        steps = [(dim, functools.partial(_repeated, count)) for dim, count in enumerate(counts) if count != 1]
        return _axis_by_axis(func, x, steps) if steps else x.clone()  # type: ignore[return-value]
    (batches, times), features = (counts[axis] for axis in x._layout.axes), x._layout.features(counts)
    require_memory(list(map(operator.mul, x._values.shape, (batches * times, *features))), x._values)
    if any(count != 1 for count in features) or batches == times == 1:
        x = _on_features(x, lambda values: values.repeat(1, *features))
    if times != 1:
        x = _stretched(x, times, _modulo)
    return x if batches == 1 else reorder_rows(x, lambda rows: rows.repeat(batches), batches)


def _repeated(count: int, x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.repeat([count if axis == dim else 1 for axis in range(x.dim())])


@implements("repeat_interleave", derivative=SOUND, effect=MOVES, on_features=one_operand)
def repeat_interleave(func: Any, x: JaggedTensor, repeats: Any, dim: int, *, output_size: int | None = None) -> Any:
    """Along the ragged axis, a tensor of counts is jagged `[B, j]` or dense. `output_size` is only a hint."""
    require_only_first(func, x, (), {})
    op, along_batch = name_of(func), dim % x.dim() == x._layout.axes[0]
    if not isinstance(repeats, torch.Tensor):
        times = require_size(repeats, "repeats")
        require_memory_for(x._values.size(0) * times, x._values)
        if along_batch:
            return reorder_rows(x, lambda rows: rows.repeat_interleave(times), times)
        return _stretched(x, times, lambda position, _: position // max(times, 1))

    offsets = require_readable(op, x._offsets)
    if repeats.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{op}: repeats must be int64 or int32, not {repeats.dtype}")
    if not along_batch:
        repeats = one_for_each_value(op, x, repeats, "repeats")
    elif repeats.dim() > 1 or repeats.numel() not in (1, x._layout.rows):
        raise ValueError(f"{op}: {x._layout.rows} rows need one count or one each, not {list(repeats.shape)}")
    if (repeats < 0).any():
        raise ValueError(f"{op}: repeats must not be negative, but one is {int(repeats.min())}")
    counts = repeats.to(widest_float(repeats.device))  # torch's own sum would wrap, and it would write past its result
    if along_batch:
        lengths = lengths_to_measure(op, x) if counts.is_cpu else offsets.diff().to(counts.device)
        require_memory_for(int((counts * lengths).sum()), x._values)
        require_memory((int(counts.expand(x._layout.rows).sum()),), offsets, torch.int64)
        return pick_rows(op, x, torch.repeat_interleave(repeats.expand(x._layout.rows)), wrap_negatives=False)
    require_memory_for(int(counts.sum()), x._values)
    layout, total = measured_layout(x, offsets_cache.running_sums(repeats)[offsets].diff())
    return wrap(unwrap(x).index_select(0, torch.repeat_interleave(repeats.long(), output_size=total)), layout)


def _reflect(position: torch.Tensor, length: Any) -> torch.Tensor:
    return length - 1 - (length - 1 - position.abs()).abs()


# For each mode of padding: where a position outside an axis reads, and the least length that a pad of some size needs.
_MODES: dict[str, tuple[Source, Callable[[int], int]]] = {
    "reflect": (_reflect, lambda size: size + 1),
    "replicate": (lambda position, length: position.clamp(max=length - 1).clamp(min=0), lambda size: 1),
    "circular": (_modulo, lambda size: size),
}
_EDGE_OPERATORS = {"reflect": "reflection_pad", "replicate": "replication_pad"}


@implements("pad", route=FUNCTION, takes=ANY)
def pad_(func: Any, x: JaggedTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> JaggedTensor:
    require_only_first(func, x, [value], {})
    if len(pad) % 2 or len(pad) > 2 * x.dim():
        raise ValueError(f"pad: the sizes {list(pad)} must be a pair for each of up to {x.dim()} last axes")
    if mode != "constant" and (mode not in _MODES or value):
        raise ValueError(f"pad: the mode must be 'constant', or one of {list(_MODES)} with no value, not {mode!r}")
    pairs = [*[(0, 0)] * (x.dim() - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    if any(any(pairs[dim]) for dim in x._layout.batch_dims):
        raise unsupported(func, "along the batch axis", "Add rows with torch.cat, or drop them with a slice.")
    if mode in _EDGE_OPERATORS:
        x = widened(f"{_EDGE_OPERATORS[mode]}{len(pad) // 2}d", x)
    if not x._layout.is_sequences:
        steps = [(dim, functools.partial(_padded, pair, mode, value)) for dim, pair in enumerate(pairs) if any(pair)]
        return _axis_by_axis(func, x, steps) if steps else x.clone()  # type: ignore[return-value]
    return _pad_sequences(x, pairs, mode, value)


def _padded(pair: tuple[int, int], mode: str, value: Any, x: JaggedTensor, dim: int) -> JaggedTensor:
    with torch_private.no_torch_function():
        return _pad_sequences(x, [pair if axis == dim else (0, 0) for axis in range(x.dim())], mode, value)


def _pad_sequences(x: JaggedTensor, pairs: list[tuple[int, int]], mode: str, value: Any) -> JaggedTensor:
    ragged, features = pairs[x._layout.axes[1]], x._layout.features(pairs)
    if not any(ragged) or any(map(any, features)):
        x = _on_features(x, functools.partial(_pad_features, features, mode, value))
    return _pad_rows(x, *ragged, mode, value) if any(ragged) else x


def _pad_features(pairs: list[tuple[int, int]], mode: str, value: Any, values: torch.Tensor) -> torch.Tensor:
    if mode == "constant" or not any(map(any, pairs)):
        return torch.nn.functional.pad(values, [size for pair in pairs[::-1] for size in pair], value=value)
    for dim, pair in enumerate(pairs, 1):
        if any(pair):  # torch has these modes only for certain ranks, so it pads the indices
            indices = torch.arange(values.size(dim), device=values.device)[None]
            values = values.index_select(dim, torch.nn.functional.pad(indices, pair, mode)[0])
    return values


def _pad_rows(x: JaggedTensor, left: int, right: int, mode: str, value: Any) -> JaggedTensor:
    if mode == "circular" and min(left, right) < 0 < max(left, right):  # this mode wraps around what is left
        x = _pad_rows(x, min(left, 0), min(right, 0), "constant", None)
        left, right = max(left, 0), max(right, 0)
    growth, widest = left + right, max(left, right)
    least = _MODES[mode][1](widest) if mode in _MODES and widest > 0 else 0
    require_lengths("pad", x, max(least, -growth), f"{mode} padding by {(left, right)}")
    layout, total = x._layout, x._values.size(0) + x._layout.rows * growth
    if growth:
        require_memory_for(total, x._values)
    bound = max(layout.max_len + growth, 0)
    if growth and mode not in _MODES and not offsets_cache.is_measured_in_graph(x._values):
        layout, *runs = sliced_rows("pad", x, RowSlice(-left, 0, right, 1, 0), bound)
        padded = wrap_result(copy_runs(unwrap(x), *runs), layout)
    else:
        layout = derived_layout(x, lambda lengths: lengths + growth, total, bound) if growth else layout
        if mode in _MODES:
            return _reindexed(x, lambda position, length: _MODES[mode][0](position - left, length), layout, total)
        padded = cut(x, -left, layout, total)
    if value is None or repr(value) in ("0", "0.0"):  # the kernel writes +0
        return padded
    position = positions_in(layout.offsets, total) - left
    outside = (position < 0) | (position >= for_each_token(x._offsets.diff(), layout.offsets, total))
    return _on_features(padded, lambda values: values.masked_fill(per_token(outside, values), value))


@implements("constant_pad_nd", route=FUNCTION, takes=ANY)
def constant_pad(func: Any, x: JaggedTensor, pad: Sequence[int], value: Any = 0) -> JaggedTensor:
    return pad_(func, x, pad, "constant", value)


@implements(*(f"{name}{rank}d" for name in _EDGE_OPERATORS.values() for rank in (1, 2, 3)), route=FUNCTION, takes=ANY)
def edge_pad(func: Any, x: JaggedTensor, padding: Sequence[int]) -> JaggedTensor:
    return pad_(func, x, padding, "reflect" if name_of(func).startswith("reflection") else "replicate")


@implements("diff", route=FUNCTION)
def diff(func: Any, x: torch.Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """A row of at most `n` values gives an empty one."""
    require_size(n, "n")
    parts = [part for part in (prepend, x, append) if part is not None] if n else [x]
    joined: Any = cat(func, parts, dim) if len(parts) > 1 else x
    if n == 0:
        return x.clone()
    dim = positive_dim(dim, joined.dim(), "diff")
    if dim not in joined._layout.axes:
        return one_operand(torch.diff, joined, n, dim)
    subtract = torch.logical_xor if joined.dtype is torch.bool else torch.sub
    for _ in range(n):
        if dim == joined._layout.axes[0]:
            later, earlier = (slice_axis("diff", joined, dim, where) for where in (slice(1, None), slice(-1)))
        else:
            lengths = (lengths_to_measure("diff", joined) - 1).clamp(min=0)
            rows = measured_layout(joined, lengths, larger(joined.max_len - 1, 0))
            later, earlier = (cut(joined, first, *rows) for first in (1, 0))
        joined = pointwise(subtract, later, earlier)
    return joined
