"""Hypothesis strategies for ragged data, and a comparison that understands rows.

Each argument of a strategy takes a value or a strategy. Lengths are drawn first, within a budget of tokens,
and contents come from a drawn seed, so examples are quick to make and shrink toward few, short rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("jagged.testing needs Hypothesis: pip install hypothesis") from error

from jagged._api.row_shapes import require_depth, require_dims
from jagged._base.checks import positive_dim
from jagged._structure import levels
from jagged._tensor.tensor import JaggedTensor, wrap_alias

__all__ = ["assert_close", "jagged_tensors", "lengths", "offsets", "tensors"]

T = TypeVar("T")
Given: TypeAlias = T | st.SearchStrategy[T]

_FLOATS = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])
_OFFSET_DTYPES = st.sampled_from([torch.int64, torch.int32])
_FEATURES = st.sampled_from([(), (1,), (3,), (8,), (20,), (2, 4), (3, 1, 2), (0,)])
_FEW = 24  # the budget of each of several ragged axes, whose sizes multiply


def _draw(draw: st.DrawFn, given: Any) -> Any:
    return draw(given) if isinstance(given, st.SearchStrategy) else given


@st.composite
def lengths(draw: st.DrawFn, rows: Given[int] | None = None, *, min_len: int = 0, max_total: int = 300) -> list[int]:
    """Row lengths: short ones, mostly empty ones, one giant among tiny ones, or ones around a power of two.

    By default there are 0 to 9 rows. The lengths add up to at most `max_total`, unless `min_len` forces more.
    """
    count = draw(st.integers(0, 9)) if rows is None else _draw(draw, rows)
    kind = draw(st.sampled_from(["short", "sparse", "giant", "blocks", "equal"]))
    spare = max(max_total - count * min_len, 0)
    around_blocks = st.builds(
        lambda power, step: 2**power + step, st.integers(1, spare.bit_length() + 1), st.integers(-1, 1)
    )
    length = {"sparse": st.sampled_from([0, 0, 0, 1, 5]), "giant": st.integers(0, 2), "blocks": around_blocks}
    if kind == "equal":
        wanted = [draw(st.integers(0, min(spare // max(count, 1), 9))) + min_len] * count
    else:
        wanted = draw(st.lists(length.get(kind, st.integers(0, 9)), min_size=count, max_size=count))
    if kind == "giant" and count:
        wanted[draw(st.integers(0, count - 1))] = draw(st.integers(spare // 2, spare))

    granted = []
    for size in wanted:
        extra = min(max(size - min_len, 0), spare)
        spare -= extra
        granted.append(min_len + extra)
    return granted


_lengths = lengths


@st.composite
def offsets(
    draw: st.DrawFn,
    lengths: Given[Sequence[int]] | None = None,
    *,
    dtype: Given[torch.dtype] = _OFFSET_DTYPES,
    device: torch.device | str = "cpu",
) -> torch.Tensor:
    """The `[B + 1]` running sums of `lengths`, int64 or int32, sometimes as a strided view."""
    sizes = _draw(draw, _lengths() if lengths is None else lengths)
    sums = torch.tensor([0, *sizes]).cumsum(0)
    step = draw(st.sampled_from([1, 1, 1, 2]))
    return sums.repeat_interleave(step).to(_draw(draw, dtype)).to(device)[::step]


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: Given[Sequence[int]],
    dtype: Given[torch.dtype] = _FLOATS,
    *,
    device: torch.device | str = "cpu",
    strided: bool = True,
) -> torch.Tensor:
    """A dense tensor. With `strided` it may also be permuted, sliced, shifted or expanded in memory.

    Real numbers have magnitudes in [0.5, 2), so they are safe to divide by; integers use their dtype's whole range.
    """
    shape, dtype = tuple(_draw(draw, shape)), _draw(draw, dtype)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def fresh(*sizes: int) -> torch.Tensor:
        return _random(math.prod(sizes), dtype, generator).to(device).view(sizes)

    kinds = ["permuted", "sliced", "stepped", "shifted", "expanded"] if strided and shape else []
    kind = draw(st.sampled_from(["contiguous", "contiguous", *kinds]))
    if kind == "contiguous":
        return fresh(*shape)
    if kind == "shifted":
        return fresh(math.prod(shape) + 1)[1:].view(shape)
    if kind == "permuted":
        order = draw(st.permutations(range(len(shape))))
        return fresh(*(shape[axis] for axis in order)).permute([order.index(axis) for axis in range(len(shape))])
    axis = draw(st.integers(0, len(shape) - 1))
    size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    if kind == "expanded":
        return fresh(*before, 1, *after).expand(shape)
    index = slice(size, None) if kind == "sliced" else slice(None, None, 2)
    return fresh(*before, 2 * size, *after)[(*[slice(None)] * axis, index)]


def _random(count: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(_random(2 * count, dtype.to_real(), generator).view(count, 2))
    if dtype.is_floating_point:
        signs = torch.randint(2, (count,), generator=generator) * 2 - 1
        return ((torch.rand(count, generator=generator, dtype=torch.float64) * 1.5 + 0.5) * signs).to(dtype)
    limit = 2 if dtype is torch.bool else 256
    return torch.randint(limit, ((count + 1) * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)[
        :count
    ]


@st.composite
def jagged_tensors(
    draw: st.DrawFn,
    lengths: Given[Sequence[int]] | None = None,
    features: Given[Sequence[int]] = _FEATURES,
    dtype: Given[torch.dtype] = _FLOATS,
    *,
    device: torch.device | str = "cpu",
    strided: bool = True,
    slack: Given[int] = 0,
    depth: Given[int] = 1,
    ragged_dims: Given[int | Sequence[int]] = 0,
) -> JaggedTensor:
    """A `[B, j, *features]` tensor whose `max_len` exceeds its longest row by `slack`, as does any other bound.

    `depth` and `ragged_dims` are those of `from_rows`. `lengths` are then those of the first ragged axis.
    """
    depth, dims = require_depth(_draw(draw, depth)), require_dims(_draw(draw, ragged_dims)) or (0,)
    is_plain = depth == len(dims) == 1
    each = [list(_draw(draw, (_lengths() if is_plain else _lengths(max_total=_FEW)) if lengths is None else lengths))]
    for axis in range(1, depth - 1 + len(dims)):
        each.append(draw(_lengths(sum(each[-1]) if axis < depth else len(each[-1]), max_total=_FEW)))
    outer, inner, features = each[: depth - 1], each[depth - 1 :], _draw(draw, features)
    total = sum(map(math.prod, zip(*inner, strict=True)))
    values = draw(tensors((total, *features), dtype, device=device, strided=strided))

    def cut(items: torch.Tensor, sizes: list[int]) -> JaggedTensor:
        return JaggedTensor(items, draw(offsets(sizes, device=device)), max(sizes, default=0) + _draw(draw, slack))

    if is_plain and dims == (0,):
        return cut(values, inner[0])
    axes = [0, *sorted(1 + positive_dim(dim, len(features) + len(dims), "jagged_tensors") for dim in dims)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"ragged_dims names an axis twice: {dims}")
    layouts = [cut(values.new_empty(sum(sizes), 0), sizes)._layout for sizes in inner]
    return functools.reduce(cut, reversed(outer), wrap_alias(values, levels.crossing("jagged_tensors", layouts, axes)))


def assert_close(actual: Any, expected: Any, **options: Any) -> None:
    """`torch.testing.assert_close`, row by row. Each side is a JaggedTensor or a sequence of rows.

    A row may hold rows in turn. Bounds and offset dtypes are not compared. Two dense tensors go straight to torch.

    >>> assert_close(jagged.from_rows([[1, 2], [3]]), jagged.from_rows([[1], [2, 3]]))
    Traceback (most recent call last):
    AssertionError: row 0 has shape [2], but [1] was expected
    """
    dense = [isinstance(side, torch.Tensor) and not isinstance(side, JaggedTensor) for side in (actual, expected)]
    if all(dense):
        return torch.testing.assert_close(actual, expected, **options)
    if any(dense):
        raise AssertionError("one side is a dense tensor and the other has rows; convert one, or pass unbind()")
    _assert_rows_close(actual, expected, (), options)


def _assert_rows_close(actual: Any, expected: Any, place: tuple[int, ...], options: dict[str, Any]) -> None:
    found, wanted = (
        side.unbind(side._layout.axes[0]) if isinstance(side, JaggedTensor) else side for side in (actual, expected)
    )
    if len(found) != len(wanted):
        where = f" in row {place[0] if len(place) == 1 else place}" if place else ""
        raise AssertionError(f"there are {len(found)} rows{where}, but {len(wanted)} were expected")
    for number, (row, model) in enumerate(zip(found, wanted, strict=True)):
        if isinstance(row, (JaggedTensor, list, tuple)) or isinstance(model, JaggedTensor):
            _assert_rows_close(row, model, (*place, number), options)
            continue
        index = (*place, number) if place else number
        if not isinstance(model, torch.Tensor):
            model = torch.tensor(model, dtype=row.dtype, device=row.device)
            model = model.view(0, *row.shape[1:]) if model.shape == (0,) else model
        if row.shape != model.shape:
            raise AssertionError(f"row {index} has shape {list(row.shape)}, but {list(model.shape)} was expected")
        torch.testing.assert_close(row, model, **{"msg": f"row {index}: {{}}".format, **options})
