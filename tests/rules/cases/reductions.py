"""Reductions along the ragged axis, and over all real values."""

from math import inf, nan

import torch

from tests.rules.cases._case import Case, each
from tests.rules.cases._data import masked, tied, with_nans, with_zeros  # noqa: F401 (the expressions use them)

_INT64 = torch.iinfo(torch.int64)

CASES = [
    # Sums and products
    *each("""
        x.sum(1); torch.sum(xt, -1, True); xt.sum((1, 2), keepdim=True); aten.sum.dim_IntList(x, [-2]); ids.sum(1)
        (x > 0).sum(axis=1); x.float().sum(1, dtype=torch.float64); torch.complex(x, y).sum(1)
        x.mean(1); torch.mean(xt, dim=-1, keepdim=True); x.mean((1, 2)); aten.mean.dim(x, [1])
        x.transpose(0, 1).mean(0); x.unflatten(2, (2, 3)).mean((-1, 1))
        ids.mean(1, dtype=torch.float64); x - x.mean(1, keepdim=True)
        x.prod(1); torch.prod(xt, -1, keepdim=True); aten.prod.dim_int(x, 1); with_zeros(x).prod(1); ids.prod(1)
        with_nans(x).nansum(1); torch.nansum(with_nans(xt), (1, 2), keepdim=True); with_nans(x).nanmean(1)
        torch.nanmean(with_nans(xt), dim=(-1, -2)); torch.linalg.vecdot(x, y, dim=1); torch.linalg.vecdot(xt, yt)
    """),
    # Counts and truth
    *each("""
        (x > 0).any(1); torch.any(xt > 2, (1, 2), keepdim=True); aten.any.dim(ids, 1); (x > -1).all(1)
        torch.all(xt > -2, dim=(-1, 1)); aten.all.dim(ids, -1, True); ids.count_nonzero(1)
        torch.count_nonzero(with_zeros(x), (1, 2))
    """),
    # Extremes
    *each(
        "x.amax(1); torch.amax(xt, (1, 2), True); aten.amax(x, [-2]); tied(x).amax(1); with_nans(x).amax(1)", empty=-inf
    ),
    *each("x.amin(1); torch.amin(xt, -1, keepdim=True); tied(x).amin((2, 1))", empty=inf),
    *each("x.detach().aminmax(dim=1); torch.aminmax(xt.detach(), dim=-1, keepdim=True)", empty=(inf, -inf)),
    *each("x.max(1); torch.max(xt, dim=-1, keepdim=True); aten.max.dim(x, 1); tied(x).max(1)", empty=(-inf, -1)),
    *each("x.min(1); torch.min(xt, 2, True); aten.min.dim(x, -2); with_nans(x).min(1)", empty=(inf, -1)),
    *each("x.argmax(1); torch.argmax(xt, -1, keepdim=True); x.argmin(dim=1); aten.argmin(ids, 1)", empty=-1),
    Case("ids.max(1)", empty=(_INT64.min, -1)),
    Case("ids.amin(1)", empty=_INT64.max),
    Case("x.max(1).values * x.min(1).indices", min_len=1),
    # Spread
    *each("""
        x.var(1); torch.var(xt, -1, correction=0, keepdim=True); x.var((1, 2), unbiased=False); x.var(1, False, True)
        aten.var.correction(x, [1], correction=0.5); (x + 1e6).var(1, correction=0); torch.var_mean(x, 1, correction=0)
    """),
    *each(
        "x.std(1); torch.std(xt, dim=(1, -1), keepdim=True); aten.std.dim(x, [1]); torch.std_mean(xt, -1)",
        min_len=2,
    ),
    # Norms
    *each("""
        x.norm(dim=1); torch.norm(xt, 1, -1, True); x.norm('fro', (1, 2)); aten.norm.ScalarOpt_dim(x, 3, [1])
        torch.linalg.norm(x, dim=1); torch.linalg.norm(xt, 1, dim=-1, keepdim=True); torch.linalg.norm(x, dim=(1, 2))
        torch.linalg.vector_norm(x, dim=1); torch.linalg.vector_norm(xt, 0.5, (1, 2)); (x * 0).norm(dim=1)
        torch.linalg.vector_norm(with_zeros(x), 0, 1); torch.linalg.vector_norm(x.float(), dim=1, dtype=torch.float64)
        F.cosine_similarity(x, y); torch.cosine_similarity(xt, yt, dim=-1); F.cosine_similarity(x, d, dim=1)
    """),
    *each("x.norm(inf, 1); torch.linalg.vector_norm(tied(x), inf, (1, 2))", empty=0),
    *each("torch.linalg.vector_norm(x, -inf, 1); torch.linalg.norm(xt, -1, dim=2)", min_len=1),
    *each("""
        x.logsumexp(1); torch.logsumexp(xt, (1, 2), keepdim=True); torch.special.logsumexp(x * 1000, -2)
        aten.logsumexp(masked(x), [1])
    """),
    # Order statistics. They are few because the interpreter takes seconds for each; test_opinfo.py has more.
    *each("x.median(1); aten.nanmedian.dim(xt.float(), -1, True)", empty=(nan, -1)),
    *each("torch.median(with_nans(x).float(), 1).values; with_nans(x).float().nanmedian(1).values", empty=nan),
    *each("x.quantile(0.3, 1); torch.nanquantile(with_nans(xt).float(), 0.75, -1, interpolation='higher')", empty=nan),
    Case("x.float().kthvalue(2, 1)", min_len=2, reads="lengths"),
    Case(
        "x.float().quantile(v[:2].float().sigmoid(), 1, interpolation='lower').transpose(0, 1)", min_len=1, reads="data"
    ),
    # Down the batch axis. tests/rules/reductions/test_across_rows.py has the others.
    Case("x.mean(0)[0]", "torch.stack([row[0] for row in x]).mean(0)", min_len=1),
    # Over the batch and ragged axes together
    *each("x.sum(); x.mean(); x.norm(); x.prod(); (x > 0).all(); x.dist(y); x.mean((0, 1))", joined=True),
    *each(
        "x.std(); x.var(False); x.max(); x.argmin(); x.amax((1, 0), keepdim=True); xt.var((0, 2))",
        joined=True,
        min_len=2,
    ),
]
