"""Edits in place, also through views."""

import operator  # noqa: F401 (the expressions use it)

from tests.rules.cases._case import each


def edit(tensor, change):
    change(tensor)
    return tensor


CASES = [
    *each("""
        x.clone().mul_(c).add_(y).relu_(); x.clone().div_(d); F.relu(x * 1, inplace=True); x.clone().copy_(table)
        torch.zeros_like(x).addcmul_(y, c); x.clone().masked_fill_(y > 0, 0); x.clone().cumsum_(dim=2); x.clone().sgn_()
        edit(x * 1, lambda t: t[..., 1:3].mul_(y[..., :2])); edit(x * 1, lambda t: t.transpose(1, 2)[:, 0].exp_())
        edit(x * 1, lambda t: t.__setitem__((..., 0), y[..., 1]))
        edit(x * 1, lambda t: t.__setitem__((..., [0, 3]), 2.0))
        edit(torch.ones_like(x), lambda t: t[..., ::2].copy_(c[..., :3])); edit(xt * 1, lambda t: t[:, :2].zero_())
        edit(x * 1, lambda t: t.unflatten(2, (2, 3))[:, :, 1].add_(v[:3]))
        torch.neg(x.detach(), out=torch.empty_like(y))
    """),
    # Python's operators
    *each("""
        operator.iadd(x * 1, c), operator.isub(x * 1, y), operator.imul(x * 1, d), operator.itruediv(x * 1, y)
        operator.imod(x * 1, 0.7), operator.ipow(x * 1, 2), operator.ifloordiv(ids * 1, 2), operator.ixor(ids * 1, 3)
        operator.iand(ids * 1, 3), operator.ior(ids * 1, 3), operator.ilshift(ids * 1, 1), operator.irshift(ids * 1, 1)
    """),
    # Aliases and composites, which ATen does not tag
    *each("""
        (x * 1).absolute_(), (x * 1).negative_(), (x * 1).fix_(), (x * 1).clip_(-1, 1), (x * 1).fill_(2.0)
        (x * 1).subtract_(y), (x * 1).multiply_(y), (x * 1).divide_(y), (ids * 1).floor_divide_(2)
        (x / 9).arccos_(), (x / 9).arcsin_(), (x * 1).arctan_(), (x * 1).arctan2_(y)
        (ids + 1.0).arccosh_(), (ids + 0.0).arcsinh_(), (ids / 9).arctanh_(), (x + 9).float_power_(2)
        (ids * 1).greater_(2), (ids * 1).greater_equal_(2), (ids * 1).less_(2), (ids * 1).less_equal_(2)
        (ids * 1).not_equal_(2), (ids - 2).heaviside_(ids), ids.double().ldexp_(ids)
    """),
    # Activations
    *each("""
        F.celu_(x * 1), F.elu_(x * 1), F.selu_(x * 1), F.hardtanh_(x * 1), F.leaky_relu_(x * 1), F.rrelu_(x * 1)
        F.threshold_(x * 1, 0.1, 2.0), aten.gelu_(x * 1), aten.hardsigmoid_(x * 1), aten.hardswish_(x * 1)
        aten.mish_(x * 1), aten.relu6_(x * 6), aten.silu_(x * 1)
    """),
    # Random fills: where they draw, they must replace every value
    *each("""
        torch.dropout_(x * 1, 1.0, True), torch.alpha_dropout_(x * 1, 0.5, False), (ids * 1).random_(7, 8)
        (x * 1).bernoulli_(1.0), (x * 1).uniform_(2, 2), (x * 1).normal_(2, 0), (x * 0).cauchy_() != 0
        (x * 0).exponential_() > 0, (x * 0).geometric_(0.5) > 0, (x * 0).log_normal_() > 0
    """),
    # Along feature axes
    *each("""
        (x * 1).cumprod_(-1); (x * 1).index_fill_(2, picks, 0.0); (x * 1).scatter_(2, ids[..., None], y[..., :1])
        (x * 1).scatter_add_(2, ids[..., None], y[..., :1]); (x * 1).scatter_reduce_(2, y.argsort(2), y, 'amax')
    """),
]
