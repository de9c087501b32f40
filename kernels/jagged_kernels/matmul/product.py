"""A matrix product for each row, whichever of its three axes are ragged. `operands.Product` gives the layouts."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Geometry, Product, Ragged, empty_result
from jagged_kernels.common.tuning import Tile, ceil_div
from jagged_kernels.matmul.dot import Arithmetic, alignment, arithmetic_for, dot, extent_of_geometry, multiple
from jagged_kernels.matmul.large import large_product
from jagged_kernels.matmul.narrow import LARGEST_MATRIX, MOST_OUTER_FEATURES, narrow_outer, narrow_product
from jagged_kernels.matmul.schedule import first_slots, schedule, scheduled, slot_count, start_and_length
from jagged_kernels.matmul.tiles import is_large, product_tile, typical_length
from jagged_kernels.runtime.launch import kernel
from jagged_kernels.segmented.reduce import reduce_fwd

_PROGRAMS = 512  # enough to fill an H100


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    """A kernel's constant: how one of the three matrices lies in memory."""

    origin: str  # what its first axis counts: "rows", the tokens of its "lines" or "columns", or "pairs"
    transposed: bool  # of pairs
    unit: str | None  # the axis whose stride is 1
    align: int  # divides the other strides, and the size of that axis


_storage = functools.cache(Storage)


class Range(NamedTuple):
    """One row's part of an axis."""

    start: tl.tensor
    length: tl.tensor


class Matrix(NamedTuple):
    ptr: tl.tensor
    lines: tl.tensor
    columns: tl.tensor
    line_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def _range(offsets_ptr: tl.tensor, row: tl.tensor, size: tl.tuple) -> Range:
    if offsets_ptr is None:
        return Range(size[0] * 0, size[1])
    else:
        start, length = start_and_length(offsets_ptr, row, size[0], size[1])
        return Range(start, length)


@triton.jit
def _matrix(
    ptr: tl.tensor,
    origins_ptr: tl.tensor,
    layout: tl.tuple,
    row: tl.tensor,
    group: tl.tensor,
    lines: Range,
    columns: Range,
    STORAGE: tl.constexpr,
) -> Matrix:
    """One row's and one group's matrix. `origins` are the offsets of pairs, or the index of a dense operand."""
    count, origin_stride, group_stride, line_stride, column_stride = layout
    height, width, origin = lines.length, columns.length, row
    if origins_ptr is not None:
        origin = tl.minimum(tl.maximum(tl.load(origins_ptr + row), 0), count - 1).to(row.dtype)
    if STORAGE.origin == "lines":
        origin = lines.start
    elif STORAGE.origin == "columns":
        origin = columns.start
    elif STORAGE.origin == "pairs":
        if STORAGE.transposed:
            column_stride *= height
        else:
            line_stride *= width
        height = tl.where(height.to(tl.int64) * width <= count - origin, height, 0)
    ptr += origin * multiple(origin_stride, STORAGE.align) + group * multiple(group_stride, STORAGE.align)
    if STORAGE.unit == "lines":
        return Matrix(ptr, multiple(height, STORAGE.align), width, 1, multiple(column_stride, STORAGE.align))
    elif STORAGE.unit == "columns":
        return Matrix(ptr, height, multiple(width, STORAGE.align), multiple(line_stride, STORAGE.align), 1)
    else:
        return Matrix(ptr, height, width, line_stride, column_stride)


@triton.jit
def _window(matrix: Matrix, line: tl.tensor, column: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The addresses of a tile, and which of them exist."""
    lines, columns = tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = matrix.ptr + (line * matrix.line_stride + column * matrix.column_stride)
    exists = (lines < matrix.lines - line) & (columns < matrix.columns - column)
    return corner + (lines * matrix.line_stride + columns * matrix.column_stride), exists


@triton.jit
def _multiply_tile(
    a: Matrix,
    b: Matrix,
    out: Matrix,
    line: tl.tensor,
    column: tl.tensor,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    total = tl.full((TILE.lines, TILE.columns), 0, CONFIG.wide)
    for done in tl.range(0, a.columns, TILE.step, num_stages=TILE.stages):
        a_ptrs, a_exists = _window(a, line, done, TILE.lines, TILE.step)
        b_ptrs, b_exists = _window(b, done, column, TILE.step, TILE.columns)
        total = dot(tl.load(a_ptrs, a_exists, 0.0), tl.load(b_ptrs, b_exists, 0.0), total, CONFIG)
    ptrs, exists = _window(out, line, column, TILE.lines, TILE.columns)
    tl.store(ptrs, total.to(out.ptr.dtype.element_ty), exists)


@kernel()
@triton.jit
def _product_fwd_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    k_offsets_ptr: tl.tensor,
    n_offsets_ptr: tl.tensor,
    a_origins_ptr: tl.tensor,
    b_origins_ptr: tl.tensor,
    out_origins_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grid: tl.tuple,
    sizes: tl.tuple,
    layouts: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`out = a @ b` for each row and group. `tiles` is the schedule of the lines, if they are ragged.

    A program owns a tile of `out`; or, if the columns are ragged, every `parts`-th tile along them. An empty sum
    gives 0. Accumulates in float32 or wider; deterministic.
    """
    groups, parts = grid
    rest, part = tl.program_id(0) // parts.to(tl.int32), tl.program_id(0) % parts.to(tl.int32)
    slot, group = rest // groups.to(tl.int32), (rest % groups.to(tl.int32)).to(groups.dtype)
    if tiles_ptr is None:
        tiles = (sizes[0][1] + TILE.lines - 1) // TILE.lines
        row, tile, m = slot // tiles, slot % tiles, _range(None, slot, sizes[0])
    else:
        row, tile, start, length = scheduled(tiles_ptr, slot, groups)
        if length == 0:
            return
        m = Range(start, length)
    k, n = _range(k_offsets_ptr, row, sizes[1]), _range(n_offsets_ptr, row, sizes[2])
    a = _matrix(a_ptr, a_origins_ptr, layouts[0], row, group, m, k, A)
    b = _matrix(b_ptr, b_origins_ptr, layouts[1], row, group, k, n, B)
    out = _matrix(out_ptr, out_origins_ptr, layouts[2], row, group, m, n, OUT)
    first = part.to(groups.dtype) * TILE.columns
    if n_offsets_ptr is None:
        _multiply_tile(a, b, out, tile * TILE.lines, first, CONFIG, TILE)
    else:
        for column in tl.range(first, n.length, parts * TILE.columns, num_stages=1):
            _multiply_tile(a, b, out, tile * TILE.lines, column, CONFIG, TILE)


class Plan(NamedTuple):
    """What a launch takes from sizes and strides alone."""

    parts: int
    numbers: tuple[Any, ...]
    constants: tuple[Any, ...]
    extent: int


Size = tuple[int, int]  # of a ragged axis, its total and its bound; of another, 0 and its size


def _describe(geometry: Geometry, lines: Size, columns: Size, transposed: bool, itemsize: int) -> tuple[Storage, Any]:
    """The storage, and the kernel's `layout`: the size of the first axis, and four strides."""
    shape, strides = geometry
    if lines[0] and columns[0]:
        unit = None if strides[0] != 1 else "lines" if transposed else "columns"
        return _storage("pairs", transposed, unit, 1), (shape[0], *strides, strides[0], strides[0])
    if lines[0]:
        origin, strides = "lines", (*strides[:2], strides[0], strides[2])
    elif columns[0]:
        origin, strides = "columns", (*strides, strides[0])
    else:
        origin = "rows"
    unit, low_bits = None, 1
    if strides[3] == 1 and not columns[0]:
        unit, low_bits = "columns", columns[1] | strides[2]
    elif strides[2] == 1 and not lines[0]:
        unit, low_bits = "lines", lines[1] | strides[3]
    low_bits |= strides[0] * (shape[0] > 1) | strides[1] * (shape[1] > 1)
    return _storage(origin, False, unit, alignment(low_bits, itemsize)), (shape[0], *strides)


@functools.lru_cache(maxsize=256)
def _plan(
    geometries: tuple[Geometry, ...],
    transposed: tuple[bool, ...],
    sizes: tuple[Size, Size, Size],
    tile: Tile,
    rows: int,
    arithmetic: Arithmetic,
) -> Plan:
    m, k, n = sizes
    matrices = zip(geometries, (m, k, m), (k, n, n), transposed, strict=True)
    storages, layouts = zip(*[_describe(*matrix, arithmetic.itemsize) for matrix in matrices], strict=True)
    parts = ceil_div(ceil_div(n[0], rows) or n[1], tile.columns)
    numbers = (geometries[2][0][1], parts), sizes, layouts
    return Plan(parts, numbers, (*storages, arithmetic, tile), extent_of_geometry(*geometries))


def _launch(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    product: Product,
    index: torch.Tensor | None,
    sizes: tuple[Size, Size, Size],
    tile: Tile,
    rows: int,
) -> None:
    m, k, n, a_pairs, b_pairs, out_pairs = product
    geometries = (a.shape, a.stride()), (b.shape, b.stride()), (out.shape, out.stride())
    transposed = bool(a_pairs and a_pairs.transposed), bool(b_pairs and b_pairs.transposed), False
    plan = _plan(geometries, transposed, sizes, tile, rows, arithmetic_for(a))
    tiles = None if m is None else schedule(m, tile.lines)
    slots = rows * ceil_div(sizes[0][1], tile.lines) if tiles is None else tiles.size(0)
    origins = a_pairs and a_pairs.offsets, b_pairs.offsets if b_pairs else index, out_pairs and out_pairs.offsets
    _product_fwd_kernel.launch(
        slots * out.size(1) * plan.parts,
        (a, b, tiles, k and k.offsets, n and n.offsets, *origins, out),
        plan.numbers,
        plan.constants,
        tile.warps,
        plan.extent | 4 * slots,
    )


def _sum_over_rows(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, k: Ragged, sizes: tuple[Size, Size, Size], tile: Tile
) -> torch.Tensor:
    """A row that would outlast all others is cut into chunks, whose products are added afterwards."""
    _, groups, lines, columns = out.shape
    is_narrow, chunk = groups == 1 and lines + columns <= MOST_OUTER_FEATURES, tuning.active.min_chunk_tokens
    if not is_narrow:
        tiles = groups * ceil_div(lines, tile.lines) * ceil_div(columns, tile.columns)
        chunk = max(tuning.power_of_two(k.total * tiles // _PROGRAMS, 1 << 30), chunk)

    def multiply(result: torch.Tensor, axis: Ragged) -> None:
        if is_narrow:
            narrow_outer(a, b, result, axis)
        else:
            _launch(a, b, result, Product(None, axis, None), None, sizes, tile, result.size(0))

    if sizes[1][1] <= 2 * chunk:
        multiply(out, k)
        return out

    def chunk_offsets() -> torch.Tensor:
        _, place, start, length = schedule(k, chunk).unbind(1)
        return torch.nn.functional.pad((start + place * chunk).masked_fill(length == 0, k.total), (0, 1), value=k.total)

    def memo(part: Hashable, build: Callable[[], torch.Tensor]) -> torch.Tensor:
        return k.memo(("chunks", chunk, k.total, k.max_len, part), build)

    chunks, count = k._replace(offsets=memo("offsets", chunk_offsets)), slot_count(k, chunk)
    partials = out.new_empty((count, groups, lines, columns), dtype=torch.promote_types(a.dtype, torch.float32))
    multiply(partials, chunks)
    most = ceil_div(sizes[1][1], chunk)
    return reduce_fwd(partials, None, first_slots(k, chunk), "sum", None, out.dtype, most, memo)[0]


def _size(axis: Ragged | None, matrix: torch.Tensor, dim: int) -> Size:
    return (0, matrix.size(dim)) if axis is None else (axis.total, min(axis.max_len, axis.total))


@functools.lru_cache(maxsize=256)
def _choose(
    sizes: tuple[Size, ...], rows: int, itemsize: int, device: int, settings: tuning.Tuning
) -> tuple[Tile, bool]:
    """The tile, and whether the product is large."""
    lines, depth, columns = (typical_length(rows, total, size) if total else size for total, size in sizes)
    has_pairs = sum(total > 0 for total, _ in sizes) > 1
    tile = settings.product_tile or product_tile(device, itemsize, has_pairs, lines, depth, columns)
    return tile, is_large(lines, depth, columns)


def product_fwd(a: torch.Tensor, b: torch.Tensor, product: Product, index: torch.Tensor | None = None) -> torch.Tensor:
    """`a @ b` for each row. `index [B]` names each row's matrix of the operand that has no ragged axis."""
    m, k, n, _, b_pairs, _ = product
    if m is None and n is not None:  # the transposed result lies in memory as this one does
        flipped = b_pairs and b_pairs._replace(transposed=not b_pairs.transposed)
        return product_fwd(b, a.mT if k is None else a, Product(n, k, None, flipped), index)
    ragged, out = m or k, empty_result(a, b, product)
    assert ragged is not None
    rows, sizes = ragged.offsets.size(0) - 1, (_size(m, a, 2), _size(k, a, -1), _size(n, b, -1))
    if not (out.numel() and a.numel() and b.numel() and rows):
        return out.zero_()
    tile, large = _choose(sizes, rows, a.itemsize, a.get_device(), tuning.active)
    if m is None:
        return _sum_over_rows(a, b, out, ragged, sizes, tile)
    if k is None and n is None and a.size(1) == 1:
        if sizes[1][1] * sizes[2][1] <= LARGEST_MATRIX:
            narrow_product(a[:, 0], b[:, 0], out, m, index)
            return out
        if large and large_product(a[:, 0], b[:, 0], out[:, 0], m, index):
            return out
    _launch(a, b, out, product, index, sizes, tile, rows)
    return out
