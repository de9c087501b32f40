"""Operators that treat every element alone, with jagged, dense and scalar operands."""

from tests.cases._case import each

CASES = [
    *each("""
        x * 2 + y; 3 - x; 2 / (x * x + 1); -abs(x) ** 2; 2 ** x; x.detach() // 0.3; x % 0.7
        (x > y) & (x < 1) | ~(y > 0)
        x.add(c, alpha=2); torch.div(x, d, rounding_mode='floor'); torch.multiply(d, x); torch.rsub(x, c); x * v
        torch.where(x > 0, x, d); torch.where(condition=c > 0, input=x, other=y); x.where(y > 0, 0.5)
        x.clamp(min=c, max=d)
        torch.maximum(table, x); x.max(y); torch.lerp(x, d, c); torch.atan2(c, x); d.masked_fill(x > 0, 2.0)
        F.gelu(x, approximate='tanh'); F.silu(x); F.softplus(x); F.logsigmoid(x); F.hardswish(x)
        F.threshold(x, 0.1, 2.0)
        F.prelu(xt, v); F.dropout(x, 0.5, training=False); torch.special.expit(x); torch.isclose(x, y, atol=1)
        x[..., :1] * d; x[..., None] * d[..., None, :]; x * d[..., :1]; xt * c.mT; xt + table.T; ids * table[:, 0]
        aten.add.Tensor(x, d); aten.mul(c, x); torch.add(input=x, other=y); c.expand_as(x) * 1
        torch.broadcast_tensors(x[..., :1], c)[1] * 1; torch.complex(x, y).conj().imag; x.float().double() * 0
    """),
]
