"""Operators along feature axes."""

from tests.rules.cases._case import each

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
    *each("""
        x.repeat(1, 1, 2); x.tile(2); x.flip(-1); x.roll(2, dims=2); torch.matmul(x, m)
        F.linear(x.flatten(0, 1), m).relu_().unflatten(0, x.shape[:2]); x.prod(2), x.std(2), x.max(2), x.all(2)
        torch.linalg.matmul(x, m); torch.native_layer_norm(x, (6,), v, v, 1e-5)[0]; torch.constant_pad_nd(x, (2, -1))
        torch.linalg.vander(x), torch.linalg.vander(xt, N=3)
        x.diag_embed().triu(1); torch.bucketize(x, v.sort().values); torch.isin(ids, picks); x.cumsum(-1)
        x.index_copy(2, picks, y[..., :2]); x.index_fill(2, picks, 1.0); x.repeat_interleave(2, dim=2)
        x.scatter_add(2, y.argsort(2), y); x.scatter_reduce(2, y.argsort(2), y, 'prod')
        x.take_along_dim(y.argsort(2), 2); torch.linalg.cross(x[..., :3], y[..., 3:]); x.cummax(2); x.logcumsumexp(2)
        x.kthvalue(2); x.mode(); torch.linalg.vecdot(x, c); F.gumbel_softmax(x.detach(), hard=True).sum(-1)
        x.amin(2), x.argmin(2), x.detach().aminmax(dim=2), x.count_nonzero(2), x.nansum(2)
        x.nanmean(2), x.nanmedian(2)
        torch.var_mean(x, 2), torch.linalg.vector_norm(x, dim=2), torch.special.logsumexp(x, 2), x.cummin(2)
        F.softmin(x, 2), torch.special.softmax(x, 2), torch.special.log_softmax(x, 2), aten._safe_softmax(x, 2)
        aten._softmax(x, 2, False), aten._log_softmax(x, 2, False); aten._fused_rms_norm(x, [6], v, 1e-5)[0]
        aten._softmax_backward_data(x, y, 2, x.dtype), aten._log_softmax_backward_data(x, y, 2, x.dtype)
    """),
    *each(
        """
        torch.fft.fft(x), torch.fft.ifft(x), torch.fft.irfft(x), torch.fft.hfft(x), torch.fft.ihfft(x)
        torch.fft.fft2(x.unflatten(2, (2, 3))), torch.fft.ifft2(x.unflatten(2, (2, 3)))
        torch.fft.rfft2(x.unflatten(2, (2, 3))), torch.fft.irfft2(x.unflatten(2, (2, 3)))
        torch.fft.fftn(x, dim=[2]), torch.fft.ifftn(x, dim=[2])
        torch.fft.rfftn(x, dim=[2]), torch.fft.irfftn(x, dim=[2]); x.nanquantile(0.3, -1)
        """,
        min_len=1,
    ),
]
