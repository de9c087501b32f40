"""Softmax and scans along the ragged axis."""

from tests.rules.cases._case import each
from tests.rules.cases._data import masked, tied, with_nans, with_zeros  # noqa: F401 (the expressions use them)

CASES = [
    *each("""
        x.softmax(1); torch.softmax(xt, -1); F.softmax(x * 1000, dim=-2); torch.special.softmax(x, 1)
        aten._softmax(x, 1, False); aten.softmax.int(masked(x), 1); aten._safe_softmax(masked(x), 1); F.softmin(x, 1)
        x.float().softmax(1, dtype=torch.float64); x.transpose(0, 1).softmax(0); x[..., 0].softmax(-1)
        x.log_softmax(1); F.log_softmax(xt, dim=2); torch.special.log_softmax(x * 1000, -2)
        aten._log_softmax(x, 1, False); ids.log_softmax(1, torch.float64)
        aten._softmax_backward_data(x, y, 1, x.dtype); aten._log_softmax_backward_data(xt, yt, -1, x.dtype)
        (x * c)[..., :1].softmax(1) * y; F.normalize(x); F.normalize(xt, p=1, dim=-1)
    """),
    *each("""
        x.cumsum(1); torch.cumsum(xt, dim=-1); aten.cumsum(ids, 1); (x > 0).cumsum(1); (x * 1).cumsum_(1)
        ids.to(torch.int32).cumsum(1, dtype=torch.float64); torch.complex(x, y).cumsum(1); x.transpose(0, 1).cumsum(0)
        x.cumprod(1); torch.cumprod(xt, -1); with_zeros(x).cumprod(1); ids.cumprod(1); (x * 1).cumprod_(-2)
        x.cummax(1); torch.cummax(tied(xt), -1); with_nans(x).cummax(1); x.cummin(1); aten.cummin(ids, 1)
        x.logcumsumexp(1); torch.logcumsumexp(xt * 100, -1); masked(x).logcumsumexp(1)
        aten._logcumsumexp(x.detach(), 1)
    """),
    *each("jagged.linear_scan(x.tanh(), y); jagged.linear_scan(v.tanh()[:, None], xt, -1, initial=c[:, 0])"),
]
