"""Matrix products whose matrices span a ragged axis, or differ from row to row."""

import torch

from tests.rules.cases._case import Case, each


def heads(t, count=2):
    return t.unflatten(-1, (count, -1)).transpose(1, 2)


def own(c):
    """A matrix for each row, `[B, 6, 6]`, that is not symmetric."""
    return c.mT * c.sin() + c


def weights(m):
    return torch.stack([m, m.T.sin(), m.cos()])


def chosen(cut):
    """Of three weights, the middle one goes unused."""
    return cut % 2 * 2


CASES = [
    *each("""
        x @ own(c); torch.bmm(x, own(c).mT); own(c) @ xt; xt @ y; heads(x).mT @ heads(y); x @ c.mT
        heads(x) @ heads(own(c))[:, :, :3]; heads(x) @ own(c)[:, None, :3]; heads(x) @ weights(m)[:2, :3]
        d.mT @ x; xt @ table; xt @ table[:, 0]; xt.__rmatmul__(m), v @ xt; x[..., None, :] @ own(c)[:, None]
        torch.baddbmm(c, x, own(c), beta=0.5, alpha=2); own(c).baddbmm(xt, y); (y * 1).baddbmm_(x, own(c))
        torch.mm(x[..., 0], table), torch.mv(x[..., 0], table[:, 0]); F.linear(xt, table.T, v)
        torch.inner(xt, table.T); torch.tensordot(x, table, ([1, 2], [0, 1]))
        torch.einsum('bjd,bde->bej', x, own(c)); torch.einsum('bjd,bjd->b', x, y); torch.einsum('bjd->bd', x)
        torch.einsum('bid,bjd,bje->bie', z, x, y)
    """),
    *each(
        """
        x @ z.mT; heads(x) @ heads(z).mT @ heads(z); (x @ z.mT).mT @ y; (x @ z.mT) @ (y @ z.mT).mT
        torch.einsum('bid,bjd->bji', x, z); torch.bmm(x, yt).bmm(d)
        """,
        pairs=True,
        reads="lengths",
    ),
    Case("torch.einsum('bjd,bje->de', x, y)", joined=True),
    Case("jagged.segment_matmul(x, own(c))", "[row @ matrix for row, matrix in zip(x, own(c))]"),
    Case(
        "jagged.segment_matmul(x, weights(m), chosen(cut))",
        "[row @ matrix for row, matrix in zip(x, weights(m)[chosen(cut)])]",
        reads="data",
    ),
]
