"""The reference for `jagged_kernels.matmul.product`. It plans on the host, so it reads offsets from their device.

A row that is large enough to be worth a call of its own is multiplied where it lies. The others are sorted into classes
of similar sizes, and each class is copied into one batched product, padded only to its own longest row.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from jagged_kernels.common.operands import Pairs, Product, Ragged, empty_result
from jagged_kernels.common.tokens import token_rows

# In elements of a row's three matrices; measured on one x86 core.
_LARGE_ROW = 2**14
_BATCH = 2**20  # a class is cut into batches of about this size, which stay in the cache
_FEW_ROWS = 12  # gathering a class costs about as many calls as multiplying this many rows one by one


class _Axis(NamedTuple):
    """On the host: each row's size, and for a ragged axis its first token."""

    sizes: torch.Tensor
    starts: torch.Tensor | None


class _Matrix(NamedTuple):
    """An operand or the result. With two ragged axes its data is `[G, count]`, and `starts` says where a row's is."""

    data: torch.Tensor
    lines: _Axis
    columns: _Axis
    starts: torch.Tensor | None
    transposed: bool  # as stored, the columns come before the lines

    @property
    def stored_axes(self) -> tuple[_Axis, _Axis]:
        return (self.columns, self.lines) if self.transposed else (self.lines, self.columns)

    def views(self, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each of these rows in place, as `[G, lines, columns]`."""
        outer, inner = self.stored_axes
        if outer.starts is None:
            return (self.data[row] for row in rows.tolist())
        heights = outer.sizes[rows].tolist()
        if self.starts is None:
            data, dim = (self.data.permute(1, 2, 0), 2) if self.transposed else (self.data.transpose(0, 1), 1)
            return (data.narrow(dim, *bounds) for bounds in zip(outer.starts[rows].tolist(), heights, strict=True))
        blocks = zip(self.starts[rows].tolist(), heights, inner.sizes[rows].tolist(), strict=True)
        views = (self.data.narrow(1, start, h * w).view(-1, h, w) for start, h, w in blocks)
        return (view.mT for view in views) if self.transposed else views

    def places(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For the ragged axes of these rows, padded: where each entry is stored, and whether it exists."""
        outer, inner = self.stored_axes
        assert outer.starts is not None
        line, exists = _steps(outer.sizes[rows])
        if self.starts is None:
            places = outer.starts[rows, None] + line
        else:
            widths = inner.sizes[rows]
            column, in_line = _steps(widths)
            places = (self.starts[rows, None] + line * widths[:, None])[:, :, None] + column[:, None]
            exists = exists[:, :, None] & in_line[:, None]
        return places.to(self.data.device), exists.to(self.data.device)

    def windows(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """A view `[any, G, *stored axes]` that holds these rows whole, and where; no pair then needs an index."""
        outer, inner = self.stored_axes
        if outer.starts is None:
            return self.data, rows.to(self.data.device)
        if self.starts is None or not self.data.is_cpu:  # CUDA's deterministic `index_put_` would copy the view
            return None
        heights, widths = outer.sizes[rows], inner.sizes[rows]
        height, width = int(heights[0]), int(widths[0])
        if ((heights != height) | (widths != width)).any():
            return None
        view = self.data.unfold(1, height * width, 1).unflatten(2, (height, width)).transpose(0, 1)
        return view, self.starts[rows]

    def gather(self, rows: torch.Tensor, zero_padded: bool) -> torch.Tensor:
        """These rows as `[rows, G, lines, columns]`. Unless it is zero, the padding repeats entries of its own row."""
        if (windows := self.windows(rows)) is not None:
            block = windows[0].index_select(0, windows[1])
        else:
            places, exists = self.places(rows)
            dim = 0 if self.starts is None else 1
            block = self.data.index_select(dim, places.flatten())
            if zero_padded:
                block.index_fill_(dim, (~exists).flatten().nonzero().squeeze(1), 0)
            block = block.unflatten(dim, places.shape).movedim(2 if self.starts is None else 0, 1)
        return block.mT if self.transposed else block

    def scatter(self, rows: torch.Tensor, block: torch.Tensor) -> None:
        """The inverse of `gather`."""
        block = block.mT if self.transposed else block
        if (windows := self.windows(rows)) is not None:
            windows[0][windows[1]] = block  # the windows overlap, but those of two rows never do
            return
        places, exists = self.places(rows)
        real = exists.flatten().nonzero().squeeze(1)
        dim, entries = (
            (0, block.transpose(1, 2).flatten(0, 1)) if self.starts is None else (1, block.transpose(0, 1).flatten(1))
        )
        self.data.index_copy_(dim, places.flatten().index_select(0, real), entries.index_select(dim, real))


def _steps(sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """0, 1, 2, ... up to the largest size, held at each row's last; and which of them the row has."""
    steps, last = torch.arange(int(sizes.max()), device="cpu"), sizes[:, None] - 1
    return torch.minimum(steps, last), steps <= last


def _ragged_axis(axis: Ragged) -> _Axis:
    offsets = axis.memo("host offsets", lambda: axis.offsets.to("cpu", torch.int64, copy=True))
    return _Axis(offsets.diff(), offsets)


def _matrix(data: torch.Tensor, lines: _Axis, columns: _Axis, pairs: Pairs | None) -> _Matrix:
    if pairs is None:
        return _Matrix(data, lines, columns, None, lines.starts is None and columns.starts is not None)
    areas = lines.sizes * columns.sizes
    return _Matrix(data.T.contiguous(), lines, columns, areas.cumsum(0) - areas, pairs.transposed)


def _plan(axes: Sequence[_Axis], groups: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Of the rows that have any work, those to multiply one by one, and batches of the others."""
    m, k, n = (axis.sizes for axis in axes)
    rows = ((m > 0) & (k > 0) & (n > 0)).nonzero().squeeze(1)
    if rows.size(0) <= _FEW_ROWS:
        return rows, []
    elements = (m * k + k * n + m * n) * groups
    is_large = elements[rows] >= _LARGE_ROW
    large, rows = rows[is_large], rows[~is_large]
    batches: list[torch.Tensor] = []
    exact = [axis.sizes for axis in axes if axis.starts is not None]
    similar = [(sizes.clamp(min=1).float().log2() * 2).ceil().long() for sizes in exact]  # within a factor of 1.42
    for keys in (exact, similar) if len(exact) > 1 else (similar,):  # pairs of one shape are the fastest to copy
        classes = functools.reduce(lambda high, low: high * _LARGE_ROW + low, [key[rows] for key in keys])
        classes, order = classes.sort(stable=True)
        rows, counts = rows[order], classes.unique_consecutive(return_counts=True)[1]
        is_common = counts > _FEW_ROWS
        is_taken = is_common.repeat_interleave(counts)
        for members in rows[is_taken].split(counts[is_common].tolist()):
            batches += members.split(max(_BATCH // int(elements[members[0]]), 1))
        rows = rows[~is_taken]
    return torch.cat([large, rows]), batches


def _by_weight(a: torch.Tensor, b: torch.Tensor, product: Product, index: torch.Tensor) -> torch.Tensor:
    """Make one row of all the tokens that meet one matrix, so that no matrix is copied for each of its rows."""
    axis = product.m or product.n
    assert axis is not None
    tokens, weights = (a, b) if product.m else (b, a)
    row = token_rows(axis.offsets, axis.total, axis.memo).clamp(max=index.size(0) - 1)  # rows may leave tokens out
    chosen, order = index.long()[row].sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(weights.size(0) + 1, device=chosen.device))
    merged, tokens = Ragged(offsets, axis.total, axis.total, lambda key, build: build()), tokens.index_select(0, order)
    if product.m:
        out = product_fwd(tokens, weights, Product(merged, None, None))
    else:
        out = product_fwd(weights, tokens, Product(None, None, merged))
    return torch.empty_like(out).index_copy_(0, order, out)


def product_fwd(a: torch.Tensor, b: torch.Tensor, product: Product, index: torch.Tensor | None = None) -> torch.Tensor:
    out = empty_result(a, b, product)
    if out.is_meta or not (out.numel() and a.numel() and b.numel()):
        return out.zero_()
    if index is not None:
        return _by_weight(a, b, product, index)
    ragged = [axis and _ragged_axis(axis) for axis in product[:3]]
    count, groups = next(axis for axis in ragged if axis).sizes.size(0), a.size(1)
    sizes = a.size(-1 if product.k else -2), a.size(-1), b.size(-1)  # right for the axes that are not ragged
    m, k, n = (
        axis or _Axis(torch.full((count,), size, device="cpu"), None) for axis, size in zip(ragged, sizes, strict=True)
    )
    if not k.sizes.all():
        if product.m or product.n:
            out.zero_()
        else:
            out.index_fill_(0, (k.sizes == 0).nonzero().view(-1).to(out.device), 0)
    left, right = _matrix(a, m, k, product.a_pairs), _matrix(b, k, n, product.b_pairs)
    result = _matrix(out, m, n, product.out_pairs)

    # Autocast leaves a call with `out` alone.
    alone, batches = _plan((m, k, n), groups)
    for first, second, target in zip(left.views(alone), right.views(alone), result.views(alone), strict=True):
        torch.bmm(first, second, out=target)
    for rows in batches:
        first, second = (matrix.gather(rows, product.k is not None).flatten(0, 1) for matrix in (left, right))
        block = torch.bmm(first, second, out=out.new_empty(first.size(0), first.size(1), second.size(2)))
        result.scatter(rows, block.unflatten(0, (-1, groups)))
    return out
