"""Operators on a tensor with two ragged axes."""

import re

import torch

from tests.rules.cases._case import Case, each


def outer(x, z):
    """`[B, j, k, 6]`"""
    return x[:, :, None] - z[:, None]


def scores(x, z):
    """`[B, 2, j, k]`"""
    return (x[:, :, None, :2] * z[:, None, :, 2:4]).permute(0, 3, 1, 2)


def positions(x):
    return torch.ones_like(x[..., 0], dtype=torch.int64).cumsum(1) - 1


def gaps(x, z):
    """Integers from 0 to 5, `[B, j, k]`."""
    return (positions(x)[:, :, None] - positions(z)[:, None]) % 6


def corner(dense, like):
    """The part of a dense operand that a dense model would take."""
    return dense[..., : like.size(-2), : like.size(-1)]


def joined(make, x, z):
    """From lists of rows: all the pairs that `make` gives, as `[pairs, *F]`."""
    rows = [make(a[None], b[None])[0] for a, b in zip(x, z, strict=True)]
    return torch.cat([(row.permute(1, 2, 0) if make is scores else row).flatten(0, 1) for row in rows])


def assigned(x, index, value):
    x = x * 1
    x[index] = value
    return x


ALL = slice(None)
SHORT = {"s": "scores(x, z)", "q": "scores(x, y)", "o": "outer(x, z)", "g": "gaps(x, z)"}


def _spelled(expression):
    return re.sub(r"(?<![\w.'])[sqog](?![\w='])", lambda name: SHORT[name[0]], expression)


def cases(expressions, expected=None, reads="lengths", **options):
    """In `expressions`, a letter of `SHORT` stands for its expression. The matrices of `q` are square."""
    return [Case(_spelled(case.expression), expected, pairs=True, reads=reads, **options) for case in each(expressions)]


CASES = [
    # Outer broadcasting
    *cases("""
        x[:, :-1, None] - x[:, None, 1:]; positions(x)[:, :, None] >= positions(z)[:, None, :]
        z[:, None] / x[:, :, None].exp(), torch.where(x[:, :, None] > 0, z[:, None], c[:, None])
        torch.maximum(xt[..., None], z.mT[:, :, None]), torch.broadcast_tensors(x[:, :, None], z[:, None])[1] * 1
        F.cosine_similarity(x[:, :, None], z[:, None], -1), F.pairwise_distance(x[:, :, None], z[:, None])
    """),
    # Pointwise, with operands of every kind
    *cases("""
        F.silu(s) / 2 + 1, (s > 0) & (s < 1), F.dropout(s, 1.0), s.max(-s), 2 ** s; q + q.mT, q.mT * q.exp()
        s - xt[:, :2, :, None], xt[:, :1, :, None] / s.exp(), s.mT * xt[:, :2, None], s * z.mT[:, None, :1]
        s + corner(square, s), s.mT - corner(square, s.mT)[None, None], s.masked_fill(corner(square, s) > 0, 2.0)
        s * corner(grid, s), s.mT + corner(grid[:, :1], s.mT), s - corner(grid, s)[..., :1], s * corner(square, s)[:1]
        s + corner(grid, s)[:, :, :1], s * corner(square, s)[:, :1], s * v[:2, None, None], o * v + c[:, None]
        q * corner(square, q), corner(square, q).detach().float() * q.mT, q[:, 0] * (corner(square, q) > 0)
        q[:, :1].mT * corner(square, q), q + corner(square, q), gaps(x, y) * corner(square, q)
        (s * 1).masked_fill_(g[:, None] > 2, 0.5).mul_(xt[:, :2, :, None]), (q * 1).add_(q.mT).add_(corner(square, q))
        x[:, :, None].expand_as(o) * 1, c[:, None].expand_as(o) * 1, o[..., :1].expand_as(o), s.where(s > 0, 0.0)
        s.tril(), s.triu(1), s.mT.tril(-1), s.mT.triu(), (s * 1).tril_(2), (s * 1).triu_(-9), o.tril(), s.tril(99)
    """),
    # Along one ragged axis
    *cases("""
        s.softmax(-1), s.softmax(-2), F.log_softmax(s.mT, -1), F.softmin(s, 2), o.softmax(-1), F.normalize(s, dim=-1)
        torch.special.softmax(s, -1), torch.special.log_softmax(s, 2), aten._safe_softmax(s, -1)
        aten._softmax(s, -1, False), aten._log_softmax(s, 2, False), F.gumbel_softmax(s).sum(-1)
        s.cumsum(-1), s.cumprod(2), s.logcumsumexp(-1), s.cummax(2), s.cummin(-1), (s * 1).cumsum_(2).cumprod_(3)
        s.sum(-1), s.sum(-2, keepdim=True), s.sum((1, 3)), s.prod(2), s.logsumexp(-1), (s > 0).any(2), (s > 0).all(3)
        s.nansum(-1), s.count_nonzero(2), s.norm(dim=-1), torch.linalg.vector_norm(o, 1, 1), torch.linalg.vecdot(s, s)
        s.sort(-1), s.argsort(2), s.flip(-1), s.flip(2, 3)
    """),
    *cases(
        """
        s.mean(-1), s - s.mean(2, True), s.amax(-1), s.amin((1, 2)), s.max(2), s.min(-1), s.argmax(-1), o.argmin(1)
        s.detach().aminmax(dim=2), s.nanmean(3)
        torch.special.logsumexp(s, 2), s.median(-1), s.nanmedian(2), s.quantile(0.3, 3)
        s.nanquantile(0.5, 2), s.kthvalue(1), s.mode(1)
        s.mean((2, 3)), s.amax((1, 2, 3)), torch.linalg.matrix_norm(s), torch.linalg.norm(s, 1, (2, 3))
        s[:, :, 0], s[..., -1], s.mT[:, 1, -1], s[:, :, -1, 0], s.select(2, 0)
        """,
        min_len=1,
    ),
    *cases("s.var(-1), s.std(2), torch.var_mean(s, (2, 3)), torch.std_mean(s, 3), s.topk(2)", min_len=2),
    # New lengths along one ragged axis
    *cases("""
        torch.cat([s, s * 2], -1), torch.cat([s.sum(2, True), s], 2), torch.cat([q.mT, s.mT], 2), s.roll(1, 2)
        F.pad(s, (1, 2)), F.pad(s.mT, (0, 1, 2, 0), value=3), s.repeat(1, 1, 2, 1), s.repeat_interleave(2, 3)
        s.diff(), s.tensor_split(2, 2), s.flatten(2), s.mT.flatten(1), o.flatten(2)
    """),
    *cases("assigned(s, (ALL, ALL, 0), 1), s.unfold(3, 2, 1), s.narrow(2, 1, 1)", min_len=2),
    # Along both, and along features
    *cases("""
        s.sum((-1, -2)), s.mT.sum((2, 3), keepdim=True), s.mean(1), o.var(-1, keepdim=True), o.max(3), F.glu(o)
        F.linear(o, m, v), F.layer_norm(o, [6], v), F.rms_norm(o, [6]), o.index_select(3, picks), o[..., picks]
        F.embedding(g, m).permute(0, 3, 1, 2), m[g], m[:, g].movedim(0, 1), F.one_hot(g, 6), torch.isin(g, picks)
        torch.bucketize(o, v.detach().sort().values), aten.embedding(m, g), o.unflatten(3, (2, 3)).triu()
        torch.cat([s, s * 2], 1), torch.concat([o, o], -1), torch.concatenate([q, q.mT], 1), torch.stack([q, q.mT], -1)
    """),
    # Views, parts and copies
    *cases("""
        s.transpose(1, 3), s.unsqueeze(1).expand(-1, 3, -1, -1, -1), s[:, :1].squeeze(1), s[:, 1], s[..., None]
        o.view(*o.shape[:3], 2, 3).mT.reshape(o.shape), s[:, None].flatten(1, 2), s.view_as(s), o.narrow(3, 1, 2)
        o.reshape_as(o), o.chunk(2, -1), o.split(4, 3)[1], o.split_with_sizes([1, 5], 3)[0], o.tensor_split(2, 3)[0]
        s.unbind(1)[1], torch.view_as_complex(s.permute(0, 2, 3, 1).contiguous()).conj().imag, aten.alias(s)
        s[:, :, 1:], s[..., :-1], s[:, 0, ::2, 1:], s.diagonal(0, 2, 3), q.diagonal(0, 2, 3), o.diagonal(1, 2, 1)
        assigned(s, (ALL, 0), g), assigned(s, s > 0, 1.0), assigned(o, (..., slice(2)), 0)
        s.clone(), s.contiguous(), s.float().double() * 0, torch.zeros_like(s), torch.full_like(s.mT, 2), s.detach()
        F.mse_loss(s, s.exp(), reduction='none'), F.cross_entropy(o.permute(0, 3, 1, 2), g, reduction='none')
    """),
    *cases(
        """
        s[:, :, picks // 9], s.take_along_dim(s.sum(3, True).argsort(2), 2)
        s.gather(2, s.argsort(2)), s.gather(-1, s.argmax(-1, keepdim=True)), s.scatter(3, s.argsort(3), s)
        (s * 1).scatter_(3, s.topk(1).indices, 0), s.scatter_add(2, s.argsort(2), s).scatter_add_(3, s.argsort(3), s)
        F.cross_entropy(s[:, 0].mT, s[:, 1].argmax(-1), reduction='none')
        """,
        min_len=1,
        reads="data",
    ),
    *cases("F.cross_entropy(s[:, 0], s[:, 1].softmax(1), reduction='none')", min_len=1),
    # Across rows
    *cases("s.sum(), s.mean(), s.sum((0, 2, 3))", "(a := joined(scores, x, z)).sum(), a.mean(), a.sum(0)"),
    *cases(
        "s.flatten() * 1, o.view(-1, 6) * 1",
        "torch.cat([scores(i[None], j[None]).flatten() for i, j in zip(x, z)]), joined(outer, x, z)",
    ),
    *cases("o[g > 2]", "joined(outer, x, z)[joined(gaps, x, z) > 2]", reads="data"),
    *cases(
        "F.l1_loss(s, s * 2), F.cross_entropy(o.permute(0, 3, 1, 2), g), F.kl_div(s, s.exp(), reduction='batchmean')",
        "F.l1_loss(a := joined(scores, x, z), a * 2), F.cross_entropy(joined(outer, x, z), joined(gaps, x, z)), "
        "F.kl_div(a, a.exp(), reduction='sum') / len(x)",
    ),
    *cases(
        "s[1], s.mT[-1, 0], s[1:], s[torch.tensor([1, 1])], torch.cat([s, s]), s.flip(0)",
        "(a := [scores(i[None], j[None])[0] for i, j in zip(x, z)])[1], a[-1][0].T, a[1:], [a[1], a[1]], "
        "a + a, a[::-1]",
        min_rows=2,
    ),
]
