"""Indexing, assignment, and the operators that rearrange the batch or the ragged axis."""

import torch

from tests.rules.cases._case import Case, each

FIRST = torch.tensor([1, 0, 1], device="cpu")
REPEATS = torch.tensor([2, 0, 1], device="cpu")


def assigned(tensor, index, value):
    tensor = tensor * 1
    tensor[index] = value
    return tensor


def edited(tensor, edit):
    tensor = tensor * 1
    edit(tensor)
    return tensor


def numbers(tensor):
    """The number of each row, `[B, 1]`."""
    return torch.arange(tensor.size(0), device=tensor.device)[:, None]


ALL, TAIL = slice(None), slice(1, None)

BATCH_AXIS = [
    Case("x[1:3], x.narrow(0, -2, 1), x[::2]", "x[1:3], x[-2:-1], x[::2]", min_rows=3, reads="lengths"),
    Case(
        "x[[2, 0, -1, 2]], xt.index_select(0, FIRST)",
        "[x[2], x[0], x[-1], x[2]], [xt[1], xt[0], xt[1]]",
        min_rows=3,
        reads="lengths",
    ),
    Case("x[cut.argsort(stable=True)]", "[x[row] for row in cut.argsort(stable=True)]", reads="data"),
    Case("x[cut > 0]", "[row for row, n in zip(x, cut) if n > 0]", reads="data"),
    Case(
        "x.split(2)[1], x.chunk(2)[0], x.vsplit([1])[1]",
        "x[2:4], x[: (len(x) + 1) // 2], x[1:]",
        min_rows=3,
        reads="lengths",
    ),
    Case("x.flipud(), xt.roll(-1, 0)", "x[::-1], xt[1:] + xt[:1]"),
    Case("reversed(x)", "x[::-1]"),
    Case("x.repeat(2, 1, 1), x.repeat_interleave(2, 0)", "x * 2, [row for row in x for _ in 'ab']"),
    Case("x[:3].repeat_interleave(REPEATS, 0)", "[x[0], x[0], x[2]]", min_rows=3, reads="lengths"),
    Case(
        "assigned(x, TAIL, y[1:]), assigned(x, [0], v)", "x[:1] + y[1:], [v.expand_as(x[0])] + x[1:]", reads="lengths"
    ),
    Case("x.index_add(0, FIRST, y[FIRST])", "[x[0] + y[0], x[1] + 2 * y[1], *x[2:]]", min_rows=2, reads="lengths"),
]

RAGGED_AXIS = [
    *each(
        """
        x[:, 1:], x[:, :-1]; xt[..., -3:2]; x[:, 1::2, None, 2:]; aten.slice.Tensor(x, 1, -2)
        x.diff(dim=1); xt.diff(2, prepend=c.mT); x.tensor_split(2, 1); xt.dsplit([2])
        assigned(x, (ALL, TAIL), y[:, :-1]); edited(xt, lambda t: t[..., ::2][:, 1].mul_(3))
        x.slice_scatter(y[:, 1:], 1, 0, -1)
        """,
        reads="lengths",
    ),
    *each(
        """
        x[:, 0], xt[:, 1:3, -2], x.select(1, 1); x[:, [1, -1, 1]]; x[:, FIRST, FIRST + 2]
        x.narrow(1, -2, 1), xt.detach().narrow_copy(2, 0, 2); x.chunk(2, 1); x.topk(2, 1); xt.topk(1, largest=False)
        assigned(x, (ALL, -1), c[:, 0]); x.select_scatter(c[:, 0], 1, 0); xt.unfold(2, 2, 2)
        F.pad(xt, (1, -2)); F.pad(xt, (1, 1), 'reflect'), aten.reflection_pad1d(xt, (0, 1))
        F.pad(xt, (3, 0), 'replicate'), aten.replication_pad1d(xt, (-1, 2)); F.pad(xt, (2, -1), 'circular')
        aten.reflection_pad2d(x, (2, 0, 1, 1)), aten.replication_pad2d(x[:, None], (0, 1, 2, 0))
        aten.reflection_pad3d(x[:, None, None], (2, 1, 0, 1, 0, 0))
        aten.replication_pad3d(x[:, None, None], (2, 1, 0, 1, 1, 0))
        """,
        min_len=3,
        reads="lengths",
    ),
    *each("""
        x.flip(1); xt.flip((1, -1)), x.fliplr(); x.roll((2, -7), (2, 1)); xt.repeat(1, 2, 3); x.tile(2, 1)
        x.repeat_interleave(3, 1); F.pad(x, (0, 1, 2, 1)); F.pad(xt, (1, 0), value=-2.0)
        x.sort(1); ids.sort(descending=True, stable=True); xt.argsort(); x.transpose(0, 1).msort().transpose(0, 1)
        assigned(x, ids > 2, 0.5); x[..., :3].hsplit([]); assigned(xt, yt > 0, v[0])
        x.index_put((ids > 2,), v, accumulate=True); (x * 1).index_put_((ids > 2,), v)
        tuple(aten.unsafe_split_with_sizes(x, [2, 4], 2)); x.index_reduce(2, picks, y[..., :2], 'amax')
    """),
    *each(
        """
        x.gather(1, y.argsort(1)[:, ::2]); xt.take_along_dim(ids.argsort(dim=1, stable=True)[:, None], -1)
        x.scatter(1, y.argsort(1), y); x.scatter_add(1, y.argsort(1) // 2, d); xt.scatter(2, yt.argsort() // 2, 3.0)
        (x * 1).scatter_reduce_(1, y.argsort(1) // 2, y, 'amax'); c.mT.gather(1, ids[..., None])
        c[:, 0].scatter_add(1, ids, x[..., 0]); x[numbers(x), ids.argsort(dim=1, stable=True)]
        x[:, table[:, 0] > 0]; assigned(x, x > 0, y[x > 0])
        aten.index(x, [None, table[:, 0] > 0]); xt.masked_scatter(yt > 0, yt[yt > 0])
        (x * 1).masked_scatter_(y > 0, y[y > 0])
        """,
        reads="data",
    ),
    *each(
        """
        x.gather(1, (cut // 2).view(-1, 1, 1).expand(-1, 2, 6)); x[numbers(x)[:, 0], cut // 2]
        (x * 1).index_add_(1, picks // 5, y[:, :2]); (x * 1).index_copy_(1, picks // 5, c.expand(-1, 2, -1))
        (x * 1).index_reduce_(1, picks // 5, y[:, :2], 'prod')
        xt.index_select(2, picks // 5); x.index_fill(1, -picks // 5, 2.0)
        """,
        min_len=2,
        reads="data",
    ),
    Case("x.repeat_interleave(ids, 1)", "[row.repeat_interleave(n, 0) for row, n in zip(x, ids)]", reads="data"),
]

MASKS = [
    *each("x[ids > 2], x[y > 0], x.masked_select(c > 0); x[ids > 2, 1:]; x[d > 0]", joined=True, reads="data"),
    Case("xt[yt > 0]", "torch.cat([row[other > 0] for row, other in zip(xt, yt)])", reads="data"),
    Case(
        "ids.nonzero(), ids.argwhere(), torch.stack(torch.where(ids), 1)",
        "3 * (torch.cat([F.pad(row.nonzero(), (1, 0), value=n) for n, row in enumerate(ids)]),)",
        reads="data",
    ),
]

NAMED = [
    Case("jagged.keep_where(x, ids > 2)", "[row[marks > 2] for row, marks in zip(x, ids)]", reads="data"),
    Case("jagged.slice_rows(x, cut - 2, -1)", "[row[n - 2 : -1] for row, n in zip(x, cut.tolist())]", reads="data"),
    Case(
        "jagged.split_rows(xt, cut)",
        "[row[:, :n] for row, n in zip(xt, cut)], [row[:, n:] for row, n in zip(xt, cut)]",
        reads="data",
    ),
    Case(
        "jagged.from_row_ids(x.values(), ids.values(), 6)",
        "[torch.cat(x)[torch.cat(ids) == row] for row in range(6)]",
        reads="data",
    ),
]

CASES = [*BATCH_AXIS, *RAGGED_AXIS, *MASKS, *NAMED]
