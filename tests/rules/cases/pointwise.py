"""Pointwise operators, with jagged, dense and scalar operands."""

import torch
from torch.overrides import handle_torch_function, has_torch_function

from tests.rules.cases._case import each


def unrenamed(names, x, *others):
    """Python's operators under their own names, as a tracer may pass them. Eager torch reports `__add__` as `add`."""
    methods = [getattr(torch.Tensor, f"__{name}__") for name in names.split()]
    if has_torch_function([x]):
        return tuple(handle_torch_function(method, [x], x * 1, *others) for method in methods)
    return tuple(method(x * 1, *others) for method in methods)


CASES = [
    *each("""
        x * 2 + y; 3 - x; 2 / (x * x + 1); -abs(x) ** 2; 2 ** x; x.detach() // 0.3; x % 0.7; +x - c; x * v
        (x > y) & (x < 1) | ~(y > 0); x.add(c, alpha=2); torch.div(x, d, rounding_mode='floor'); torch.multiply(d, x)
        torch.rsub(x, c); torch.where(x > 0, x, d); torch.where(condition=c > 0, input=x, other=y)
        x.where(y > 0, 0.5); x.clamp(min=c, max=d); torch.maximum(table, x); x.max(y); torch.lerp(x, d, c)
        torch.atan2(c, x); d.masked_fill(x > 0, 2.0); torch.isclose(x, y, atol=1)
        x.abs(), x.neg(), x.sin(), x.cos(), x.tanh(), x.exp(), x.sigmoid(), x.relu(), x.square(), x.abs().sqrt()
        x[..., :1] * d; x[..., None] * d[..., None, :]; x * d[..., :1]; xt * c.mT; xt + table.T; ids * table[:, 0]
        aten.add.Tensor(x, d); aten.mul(c, x); torch.add(input=x, other=y); c.expand_as(x) * 1
        torch.broadcast_tensors(x[..., :1], c)[1] * 1; torch.complex(x, y).conj().imag; x.float().double() * 0
    """),
    # Python's operators, with the JaggedTensor on either side
    *each("""
        ids == 2, ids != 2, ids <= 2, ids >= 2; ids << 1, ids >> 1, ids ^ 3; 3 << ids, 99 >> ids
        3 & ids, 3 | ids, 3 ^ ids; 7 // (ids + 1), 7 % (ids + 1)
        unrenamed('add radd sub mul rmul div truediv mod lt le gt ge ne iadd isub imul idiv imod', x, y)
        unrenamed('rand ror rxor ifloordiv', ids, 3); unrenamed('matmul', x, m)
    """),
    # Aliases and composites, which ATen does not tag
    *each("""
        x.absolute(), x.negative(), x.fix(), x.clip(-1, 1); x.subtract(y), x.divide(y), x.true_divide(y)
        x.tanh().arccos(), x.tanh().arcsin(), x.arctan(), x.arctan2(y)
        (x.exp() + 1).arccosh(), x.arcsinh(), x.tanh().arctanh(); x.exp().float_power(y), x.ldexp(ids[..., None])
        x.greater(y), x.greater_equal(y), x.less(y), x.less_equal(y), x.not_equal(y); x.isfinite(), x.isreal()
        x.detach().heaviside(y.detach()), ids.floor_divide(2); torch.polar(x.exp(), y).real; torch.fill(x, 2.0)
        torch.special.erf(x), torch.special.erfc(x), torch.special.erfinv(x.tanh()), torch.special.ndtr(x)
        torch.special.exp2(x), torch.special.expit(x), torch.special.expm1(x), torch.special.log1p(x.exp())
        torch.special.logit(x.sigmoid()), torch.special.round(x), torch.special.sinc(x), torch.special.i0(x)
        torch.special.digamma(x.exp()), torch.special.psi(x.exp()), torch.special.polygamma(1, x.exp())
        torch.special.gammaln(x.exp()), torch.special.multigammaln(x.exp() + 1, 2), torch.special.xlogy(x, y.exp())
        torch.special.gammainc(x.detach().exp(), y.exp()), torch.special.gammaincc(x.detach().exp(), y.exp())
    """),
    # Activations
    *each("""
        F.gelu(x, approximate='tanh'), F.silu(x), F.mish(x), F.softplus(x), F.logsigmoid(x), F.softsign(x)
        F.relu6(x * 6), F.leaky_relu(x), F.rrelu(x), F.elu(x), F.selu(x), F.celu(x), F.threshold(x, 0.1, 2.0)
        F.hardswish(x), F.hardsigmoid(x), F.hardtanh(x), F.hardshrink(x), F.softshrink(x), F.tanhshrink(x)
        F.prelu(xt, v); aten._prelu_kernel(x, v); torch.threshold(x, 0.1, 2.0)
    """),
    # What autograd issues for an activation that ran in dispatch
    *each("""
        aten.gelu_backward(x, y), aten.elu_backward(x, 1, 1, 1, False, y), aten.softplus_backward(x, y, 1, 20)
        aten.hardshrink_backward(x, y, 0.5), aten.softshrink_backward(x, y, 0.5), aten.hardtanh_backward(x, y, -1, 1)
        aten.leaky_relu_backward(x, y, 0.1, False), aten.native_dropout_backward(x, y > 0, 2.0)
        aten.hardswish_backward(x, y), aten.hardsigmoid_backward(x.detach(), y.detach())
        aten.mish_backward(x.detach(), y.detach())
    """),
    # Random draws, with parameters that leave nothing to chance
    *each("""
        F.dropout(x, 0.5, training=False), F.dropout(x, 1.0), F.alpha_dropout(x), aten.native_dropout(x, 0, True)[0]
        torch.bernoulli((x > 0).double()), torch.binomial(ids.double(), torch.ones_like(ids).double())
        torch.poisson(x.detach() * 0), torch.normal(x.detach(), 0.0), aten._standard_gamma(x.exp()) > 0
    """),
]
