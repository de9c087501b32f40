"""Operators along feature axes."""

from tests.cases._case import each

CASES = [
    *each("""
        F.linear(x, m, v); x @ v; xt.mT @ m; F.layer_norm(x, (6,), v, v); F.rms_norm(x, (6,), v)
        F.embedding(ids, m); m[ids]
        torch.embedding(m, ids); F.one_hot(ids, 6); F.bilinear(x, y, m.expand(2, 6, 6)); F.pad(x, (1, 2)); F.glu(x)
        x[..., None] @ y[..., None, :]; x.diag_embed(1).tril(); F.softmax(x, dim=-1); xt.log_softmax(1); x.cumprod(2)
        x.sort().values; xt.topk(2, 1).indices; F.normalize(x, dim=-1); F.cosine_similarity(x, c, dim=2); x.diff()
        x.gather(2, y.argsort(-1)); x.scatter(-1, ids[..., None], 0.0); x.index_select(2, picks)
        x.index_add(2, picks, y[..., :2]); torch.cross(x[..., :3], c[..., 3:], dim=2)
        x.sum(dim=-1); xt.mean(1, keepdim=True); x.amax(axis=2); x.min(-1).values; x.argmax(-1); x.var(2, correction=0)
        torch.std_mean(x, -1)[0]; x.logsumexp(2); x.norm(1, dim=-1); torch.linalg.norm(xt, dim=1); (x > 0).any(-1)
        x.unflatten(2, (2, 3)).transpose(1, 2).sum((1, 3)); aten.mean.dim(x, [2]); x.median(2).values
    """),
    *each("torch.fft.rfft(x).real; x.quantile(0.3, -1)", min_len=1),
]
